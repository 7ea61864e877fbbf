"""Normal columns with a full covariance matrix in each regime."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import (
    add_all,
    contract,
    cross_sum,
    for_each_row,
    long_sum,
    row_sum,
    safe_divide,
    times_rows,
)
from jaxregime.kernels.execution import MOST_CELLS_AT_ONCE, by_columns, stored, within_memory
from jaxregime.kernels.factors import Factors, factorise
from jaxregime.parts.base import as_floats
from jaxregime.parts.conjugate import draw_regression
from jaxregime.parts.emissions.base import AbstractWithMeans, Marginals, Weights
from jaxregime.parts.emissions.diagonal_gaussian import collapsed
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units
from jaxregime.parts.supports import Covariance, Real

_MOST_WRITTEN_OUT = 5  # columns


def _observed_factor(covariance: Float[Array, "C C"], observed: Bool[Array, " C"]) -> Factors:
    """Of the observed block, with the identity in place of the rest."""
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return factorise(jnp.where(observed[:, None] & observed[None], covariance, identity))


def _over_gap_rows(
    function: Callable[..., tuple[Array, Any]], series: Series, *arrays: Array
) -> tuple[Array, Any]:
    """Apply `function(observed, *rows)` to each row with a gap. Stack one result and add up the other."""
    assert series.value_gaps is not None
    observed, rows = series.value_gaps
    block = math.gcd(len(rows), 2 ** (MOST_CELLS_AT_ONCE // observed.shape[1] ** 2).bit_length())

    def in_block(rows: Int[Array, " block"]) -> tuple[Array, Any]:
        taken = [jnp.take(x, rows, axis=0, fill_value=0) for x in (observed, *arrays)]
        stacked, terms = jax.vmap(function)(*taken)
        return stacked, jax.tree.map(lambda x: x.sum(axis=0), terms)

    stacked, sums = jax.lax.map(in_block, rows.reshape(-1, block))
    return stacked.reshape(len(rows), *stacked.shape[2:]), jax.tree.map(lambda x: x.sum(axis=0), sums)


def _distance(values: Float[Array, "T C"], mean: Float[Array, " C"], whiten: Float[Array, "C C"]) -> Array:
    """The squared Mahalanobis distance. A few columns are written out, which also speeds up gradients."""
    if len(mean) > _MOST_WRITTEN_OUT:
        return row_sum(times_rows(values - mean[None], whiten) ** 2)
    residuals = [values[:, j] - for_each_row(mean[j], len(values)) for j in range(len(mean))]
    white = [
        add_all([for_each_row(whiten[i, j], len(values)) * residuals[j] for j in range(i + 1)])
        for i in range(len(mean))
    ]
    return add_all([column**2 for column in white])


def log_density(series: Series, mean: Float[Array, " C"], covariance: Float[Array, "C C"]) -> Array:
    whiten = factorise(covariance).whiten
    log_constant = jnp.log(jnp.diagonal(whiten)).sum() - 0.5 * len(mean) * math.log(2 * math.pi)
    density = for_each_row(log_constant, len(series.values)) - 0.5 * _distance(series.values, mean, whiten)
    if len(mean) == 1:
        return jnp.where(series.observed[:, 0], density, 0)
    if series.value_gaps is None:
        return density

    def marginal(observed: Array, values: Array) -> tuple[Array, None]:
        whiten = _observed_factor(covariance, observed).whiten
        white = row_sum(whiten * jnp.where(observed, values - mean, 0)[None])
        terms = 0.5 * (white**2 + math.log(2 * math.pi)) - jnp.log(jnp.diagonal(whiten))
        return -jnp.where(observed, terms, 0).sum(), None

    with_gaps, _ = _over_gap_rows(marginal, series, series.values)
    return density.at[series.value_gaps.rows].set(with_gaps, mode="drop")


def fill_gaps(series: Series, weight: Array, mean: Array, covariance: Array) -> tuple[Array, Array]:
    """The values with each gap's conditional mean, and the weighted sum of conditional covariances."""
    if series.value_gaps is None:
        return series.values, jnp.zeros_like(covariance)

    def conditional(observed: Array, values: Array, weight: Array) -> tuple[Array, Array]:
        known = jnp.where(observed[:, None], covariance, 0)
        slopes = _observed_factor(covariance, observed).solve(known)
        filled = jnp.where(observed, values, mean + contract("i,ij->j", values - mean, slopes))
        left = covariance - contract("ij,ik->jk", known, slopes)
        return filled, jnp.where(observed[:, None] | observed[None], 0, weight * left)

    filled, uncertainty = _over_gap_rows(conditional, series, series.values, weight)
    return series.values.at[series.value_gaps.rows].set(filled, mode="drop"), uncertainty


def draw_gaps(key: PRNGKeyArray, series: Series, mean: Array, covariance: Array) -> Float[Array, "T C"]:
    """The values, with each gap drawn given its row's other cells."""
    if series.value_gaps is None or len(mean) == 1:
        return series.values
    normals = jax.random.normal(key, series.values.shape, mean.dtype)
    noise = times_rows(normals, factorise(covariance).root)
    shifted = dataclasses.replace(series, values=series.values - noise)
    return noise + fill_gaps(shifted, jnp.zeros_like(noise[:, 0]), mean, covariance)[0]


def estimate_covariance(scatter: Float[Array, "C C"], total: Float[Array, ""], prior: Prior) -> Array:
    noise = jnp.diag(prior.noise_variance)
    covariance = ((scatter + scatter.T) / 2 + prior.variance * noise) / (total + prior.variance)
    return jnp.where(total > 0, covariance, noise)


def unless_collapsed(covariances: Float[Array, "K C C"], prior: Prior) -> Float[Array, "K C C"]:
    if prior.variance:
        return covariances
    unexplained = jnp.diagonal(factorise(covariances).root, axis1=1, axis2=2) ** 2
    return jnp.where(collapsed(unexplained, prior).any(), jnp.nan, covariances)


def log_covariance_prior(covariances: Float[Array, "K C C"], prior: Prior) -> Float[Array, ""]:
    ratio = factorise(covariances).whiten ** 2 * prior.noise_variance[None, None]
    diagonal = jnp.diagonal(ratio, axis1=1, axis2=2)
    return 0.5 * prior.variance * (jnp.log(diagonal).sum() - ratio.sum() + diagonal.size)


class Gaussian(AbstractWithMeans):
    means: Float[Array, "K C"] = eqx.field(converter=as_floats)
    covariances: Float[Array, "K C C"] = eqx.field(converter=as_floats)

    is_normal: ClassVar = True

    def __check_init__(self) -> None:
        if self.means.ndim != 2 or self.covariances.shape != (*self.means.shape, self.width):
            raise ValueError(
                "Means and covariances take the shapes [regimes, columns] and [regimes, columns, columns]; "
                f"got {self.means.shape} and {self.covariances.shape}."
            )

    def _cells_each(self, series: Series) -> int:
        return series.values.size * (1 if series.value_gaps is None else self.width)

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        parameters = (self.means, self.covariances)
        return within_memory(
            jax.vmap(lambda p: log_density(series, *p)), parameters, cells_each=self._cells_each(series)
        ).T

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        noise = jax.random.normal(key, (self.width,), self.means.dtype)
        factor = factorise(self.covariances).root[regime]
        return Row(self.means[regime] + row_sum(factor * noise[None]), jnp.zeros(0, jnp.int32))

    def marginals(self) -> Marginals:
        return Marginals(self.means, jnp.diagonal(self.covariances, axis1=1, axis2=2))

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        def in_regime(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            weight = given[0]
            values, uncertainty = fill_gaps(series, *given)
            values, total = by_columns(values), long_sum(weight)
            mean = safe_divide(cross_sum(weight[:, None], values)[0], total)
            scatter = cross_sum(weight[:, None] * (values - mean[None]), values - mean[None])
            return mean, estimate_covariance(scatter + uncertainty, total, prior)

        given = (stored(weights.regimes.T), self.means, self.covariances)
        means, covariances = within_memory(jax.vmap(in_regime), given, cells_each=self._cells_each(series))
        return self.replace(means=means, covariances=unless_collapsed(covariances, prior))

    def drawn(self, series: Series, weights: Weights, prior: Prior, key: PRNGKeyArray) -> Self:
        def in_regime(given: tuple[Array, Array, Array, Array]) -> tuple[Array, ...]:
            weight, mean, covariance, keys = given
            values = draw_gaps(keys[0], series, mean, covariance)
            return draw_regression(
                keys[1], values[:, :0], values, weight * series.observed.any(axis=1), prior
            )

        given = (weights.regimes.T, self.means, self.covariances, jax.random.split(key, (self.regimes, 2)))
        means, _, covariances = within_memory(jax.vmap(in_regime), given, cells_each=self._cells_each(series))
        return self.replace(means=means, covariances=covariances)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return log_covariance_prior(self.covariances, prior)

    def in_units(self, units: Units) -> Self:
        shift, scale = units[:2]
        covariances = (scale[:, None] * scale[None])[None] * self.covariances
        return self.replace(means=shift[None] + scale[None] * self.means, covariances=covariances)

    def supports(self) -> Self:
        return self.replace(means=Real(), covariances=Covariance())
