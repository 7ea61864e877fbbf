"""A mixture of normal components within each regime."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import (
    contract,
    draw_level,
    finite_shift,
    long_sum,
    row_max,
    row_sum,
    safe_divide,
    safe_log,
)
from jaxregime.kernels.execution import stored
from jaxregime.kernels.special import log
from jaxregime.parts.base import as_floats, check_probabilities, log_dirichlet, optional_floats
from jaxregime.parts.emissions.base import AbstractEmission, Marginals, Weights, mixed_moments
from jaxregime.parts.emissions.diagonal_gaussian import DiagonalGaussian
from jaxregime.parts.emissions.gaussian import Gaussian
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units
from jaxregime.parts.supports import Covariance, Positive, Real, Simplex
from jaxregime.parts.transitions import refit, spread_evenly


class GaussianMixture(AbstractEmission):
    """Give `variances`, for components with independent columns, or else `covariances`."""

    weights: Float[Array, "K M"] = eqx.field(converter=as_floats)
    means: Float[Array, "K M C"] = eqx.field(converter=as_floats)
    variances: Float[Array, "K M C"] | None = eqx.field(default=None, converter=optional_floats)
    covariances: Float[Array, "K M C C"] | None = eqx.field(default=None, converter=optional_floats)

    def __check_init__(self) -> None:
        shapes = [x.shape for x in jax.tree.leaves(self)]
        spread = self.means.shape + self.means.shape[-1:] * (self.variances is None)
        if self.means.ndim != 3 or shapes != [self.means.shape[:2], self.means.shape, spread]:
            raise ValueError(
                "A GaussianMixture takes weights [K, M], means [K, M, C], and either variances [K, M, C] "
                f"or covariances [K, M, C, C]; got {shapes}."
            )
        check_probabilities("A mixture's weights", self.weights)

    @property
    def regimes(self) -> int:
        return len(self.weights)

    @property
    def width(self) -> int:
        return self.means.shape[-1]

    @property
    def _components(self) -> AbstractEmission:
        """Every regime's components, as the regimes of one emission."""
        _, means, spread = (jnp.reshape(x, (-1, *x.shape[2:])) for x in jax.tree.leaves(self))
        return (Gaussian if self.variances is None else DiagonalGaussian)(means, spread)

    def _with(self, weights: Array, components: AbstractEmission) -> Self:
        folded = [x.reshape(*weights.shape, *x.shape[1:]) for x in jax.tree.leaves(components)]
        return jax.tree.unflatten(jax.tree.structure(self), [weights, *folded])

    def _shares(self, series: Series) -> tuple[Float[Array, "K T"], Float[Array, "K M T"]]:
        """Each row's log density, and each component's share of it."""
        log_joint = self._components.log_prob(series).T.reshape(*self.weights.shape, -1)
        log_joint = stored(log_joint + stored(safe_log(self.weights))[..., None])
        shift = finite_shift(row_max(log_joint, axis=1))
        joint = stored(jnp.exp(log_joint - shift[:, None]))
        total = row_sum(joint, axis=1)
        return jnp.where(total > 0, shift + log(total), -jnp.inf), safe_divide(joint, total[:, None])

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        return stored(self._shares(series)[0]).T

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        pick_key, row_key = jax.random.split(key)
        component = draw_level(jax.random.uniform(pick_key, (), self.weights.dtype), self.weights[regime])
        return self._components.sample(row_key, regime * self.weights.shape[1] + component)

    def marginals(self) -> Marginals:
        variances = jnp.reshape(jnp.asarray(self._components.marginals().variances), self.means.shape)
        return Marginals(*jax.vmap(mixed_moments)(self.weights, self.means, variances, None))

    def cdf(self, values: Float[Array, " C"], given: Inputs) -> Float[Array, "K C"]:
        each = self._components.cdf(values, given).reshape(self.means.shape)
        return row_sum(self.weights[..., None] * each, axis=1)

    def _fitted(self, series: Series, weight: Float[Array, "K M T"], prior: Prior) -> Self:
        counts = long_sum(weight) + spread_evenly(prior.transition, self.weights)
        by_component = Weights(weight.reshape(self.weights.size, -1).T)
        return self._with(
            refit(self.weights, counts), self._components.maximise(series, by_component, prior, False)
        )

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        return self._fitted(series, stored(weights.regimes.T[:, None] * self._shares(series)[1]), prior)

    def started(self, series: Series, weights: Weights, prior: Prior, random: Array) -> Self:
        """Cut each regime's rows into slices, along a random direction or by their distance along it."""
        weight, count = weights.regimes.T, self.weights.shape[1]
        total = weight.sum(axis=1, keepdims=True)
        along = contract("tc,c->t", series.values, jnp.resize(random[1:], (self.width,)) - 0.5)[None]
        along -= safe_divide((weight * along).sum(axis=1, keepdims=True), total)
        rank = ndtr(
            safe_divide(along, jnp.sqrt(safe_divide((weight * along**2).sum(1, keepdims=True), total)))
        )
        rank = jnp.where(random[0] < 0.7, rank, jnp.abs(2 * rank - 1))
        slices = jax.nn.one_hot(
            jnp.minimum(rank * count, count - 1).astype(int), count, axis=1, dtype=rank.dtype
        )
        return self._fitted(series, weight[:, None] * slices, prior)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        by_weights = log_dirichlet(self.weights, spread_evenly(prior.transition, self.weights))
        return by_weights + self._components.log_prior(prior)

    def in_units(self, units: Units) -> Self:
        return self._with(self.weights, self._components.in_units(units))

    def supports(self) -> Self:
        spread = {"covariances": Covariance()} if self.variances is None else {"variances": Positive()}
        return self.replace(weights=Simplex(self.weights > 0), means=Real(), **spread)
