"""Normal columns that are independent within a regime."""

import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import SHORT_AXIS, for_each_row, long_sum, row_sum, safe_divide
from jaxregime.kernels.execution import stored, within_memory
from jaxregime.parts.base import as_floats
from jaxregime.parts.conjugate import draw_regression
from jaxregime.parts.emissions.base import AbstractWithMeans, Marginals, Weights
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units
from jaxregime.parts.supports import Positive, Real


def collapsed(variances: Float[Array, "K C"], prior: Prior) -> Array:
    """Without a prior the likelihood is unbounded, and a variance at rounding error is a failed fit."""
    return (variances < 100 * jnp.finfo(variances.dtype).eps * prior.noise_variance[None]) & (
        prior.variance == 0
    )


def log_variance_prior(variances: Array, noise: Array, prior: Prior) -> Array:
    """The log density of the imaginary rows of noise, less its value at the mode."""
    ratio = noise / variances
    return 0.5 * prior.variance * (jnp.log(ratio) - ratio + 1)


class DiagonalGaussian(AbstractWithMeans):
    means: Float[Array, "K C"] = eqx.field(converter=as_floats)
    variances: Float[Array, "K C"] = eqx.field(converter=as_floats)

    is_normal: ClassVar = True

    def __check_init__(self) -> None:
        if self.means.ndim != 2 or self.variances.shape != self.means.shape:
            raise ValueError(
                "Means and variances take the shape [regimes, columns]; "
                f"got {self.means.shape} and {self.variances.shape}."
            )

    def _cells_each(self, series: Series) -> int:
        """The terms of a few columns are added up as they are made, and take no memory."""
        return series.values.size * (self.width > SHORT_AXIS)

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        def in_regime(parameters: tuple[Array, Array, Array]) -> Float[Array, " T"]:
            mean, precision, log_constant = (for_each_row(x, len(series.values)).T for x in parameters)
            terms = log_constant + precision * (series.values - mean) ** 2
            return -0.5 * row_sum(jnp.where(series.observed, terms, 0))

        parameters = (self.means, 1 / self.variances, jnp.log(2 * math.pi * self.variances))
        return within_memory(jax.vmap(in_regime), parameters, cells_each=self._cells_each(series)).T

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        noise = jax.random.normal(key, (self.width,), self.means.dtype)
        return Row(self.means[regime] + jnp.sqrt(self.variances[regime]) * noise, jnp.zeros(0, jnp.int32))

    def marginals(self) -> Marginals:
        return Marginals(self.means, self.variances)

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        columns, noise = stored(series.values.T)[None], prior.noise_variance[None]

        def in_regimes(weight: Float[Array, "K T"]) -> tuple[Array, Array]:
            weight = (
                weight[:, None] if series.value_gaps is None else weight[:, None] * series.observed.T[None]
            )
            total = long_sum(weight)
            mean = safe_divide(long_sum(weight * columns), total)
            # A second pass, since raw moments cancel when regimes lie far apart.
            scatter = long_sum(weight * (columns - mean[..., None]) ** 2)
            variance = (scatter + prior.variance * noise) / (total + prior.variance)
            return mean, jnp.where(total > 0, variance, noise)

        means, variances = within_memory(
            in_regimes, stored(weights.regimes.T), cells_each=self._cells_each(series)
        )
        return self.replace(means=means, variances=jnp.where(collapsed(variances, prior), jnp.nan, variances))

    def drawn(self, series: Series, weights: Weights, prior: Prior, key: PRNGKeyArray) -> Self:
        def draw(cell: tuple[Array, Array, PRNGKeyArray]) -> tuple[Array, Array]:
            regime, column, key = cell
            weight = weights.regimes[:, regime] * series.observed[:, column]
            own = prior.value_columns(column[None])
            mean, _, variance = draw_regression(
                key, series.values[:, :0], series.values[:, column, None], weight, own
            )
            return mean, variance

        cells = (*jnp.indices(self.means.shape).reshape(2, -1), jax.random.split(key, self.means.size))
        means, variances = within_memory(jax.vmap(draw), cells, cells_each=len(series.valid))
        return self.replace(
            means=means.reshape(self.means.shape), variances=variances.reshape(self.means.shape)
        )

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return log_variance_prior(self.variances, prior.noise_variance[None], prior).sum()

    def in_units(self, units: Units) -> Self:
        shift, scale = units[:2]
        return self.replace(
            means=shift[None] + scale[None] * self.means, variances=scale[None] ** 2 * self.variances
        )

    def supports(self) -> Self:
        return self.replace(means=Real(), variances=Positive())
