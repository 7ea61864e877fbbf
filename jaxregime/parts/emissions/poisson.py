"""Columns of counts."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaincc
from jaxtyping import Array, Float, PRNGKeyArray

from jaxregime.kernels.arithmetic import safe_divide
from jaxregime.kernels.execution import stored
from jaxregime.kernels.special import log_gamma
from jaxregime.parts.emissions.base import Weights
from jaxregime.parts.emissions.family import AbstractFamily, Scalar
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series
from jaxregime.parts.supports import Positive


class PoissonCounts(AbstractFamily):
    """The prior's imaginary rows each hold a count as large as the noise."""

    means: Float[Array, "K C"]

    measure: ClassVar = "mass"
    domain: ClassVar = "a whole number of zero or more"

    def allows(self, x: Any) -> Any:
        return (x >= 0) & (x.round() == x)

    def log_density(self, x: Scalar) -> Scalar:
        rate = jnp.maximum(self.means, jnp.finfo(x.dtype).tiny)
        return x * stored(jnp.log(rate)) - rate - stored(log_gamma(x + 1))

    def draw(self, key: PRNGKeyArray) -> Scalar:
        return jax.random.poisson(key, self.means)

    def moments(self) -> tuple[Scalar, Scalar]:
        return self.means, self.means

    def probability_up_to(self, x: Scalar) -> Scalar:
        return jnp.where(x < 0, 0, gammaincc(jnp.floor(jnp.maximum(x, 0)) + 1, self.means))

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        _, _, total, mean, _ = self._weighted(series, weights)
        counted = total * mean + prior.variance * jnp.sqrt(prior.noise_variance)[None]
        means = safe_divide(counted, total + prior.variance)
        return self.replace(means=jnp.maximum(means, jnp.finfo(means.dtype).tiny))

    def started(self, series: Series, weights: Weights, prior: Prior, random: Array) -> Self:
        return self.maximise(series, weights, prior, False)

    def drawn(self, series: Series, weights: Weights, prior: Prior, key: PRNGKeyArray) -> Self:
        """The prior is a gamma with shape one half, whose mean is ten times the noise variance."""
        _, _, total, mean, _ = self._weighted(series, weights)
        means = jax.random.gamma(key, 0.5 + total * mean) / (total + 0.05 / prior.noise_variance[None])
        return self.replace(means=jnp.maximum(means, jnp.finfo(means.dtype).tiny))

    def log_prior(self, prior: Prior) -> Scalar:
        count = jnp.sqrt(prior.noise_variance)[None]
        return prior.variance * jnp.sum(count * (jnp.log(self.means) - jnp.log(count)) - self.means + count)

    def supports(self) -> Self:
        return self.replace(means=Positive())
