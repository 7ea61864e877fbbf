"""Normal columns whose means depend on their own lags and on regressors: switching regression, AR and VAR."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import (
    contract,
    cross_sum,
    long_sum,
    row_max,
    row_products,
    row_sum,
    safe_divide,
    times_rows,
)
from jaxregime.kernels.execution import by_columns, in_turn_on_cpu, stored, within_memory
from jaxregime.kernels.factors import factorise
from jaxregime.parts.base import as_floats, optional_floats
from jaxregime.parts.conjugate import draw_regression
from jaxregime.parts.emissions import gaussian
from jaxregime.parts.emissions.base import AbstractEmission, Marginals, Weights
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units
from jaxregime.parts.supports import Covariance, Real


class Regression(AbstractEmission):
    """The mean is `intercepts + ar[0] @ y(t - 1) + ar[1] @ y(t - 2) + ... + coefficients @ x(t)`.

    A row that lacks a lag or a regressor is conditioned on, and not scored.
    """

    intercepts: Float[Array, "K C"] = eqx.field(converter=as_floats)
    covariances: Float[Array, "K C C"] = eqx.field(converter=as_floats)
    ar: Float[Array, "K P C C"] | None = eqx.field(default=None, converter=optional_floats)
    coefficients: Float[Array, "K C R"] | None = eqx.field(default=None, converter=optional_floats)

    is_normal: ClassVar = True

    def __check_init__(self) -> None:
        regimes, width = self.intercepts.shape if self.intercepts.ndim == 2 else (0, 0)
        if (
            self.covariances.shape != (regimes, width, width)
            or not self.lags + self.regressors
            or (self.ar is not None and self.ar.shape != (regimes, self.lags, width, width))
            or (self.coefficients is not None and self.coefficients.shape[:-1] != (regimes, width))
        ):
            raise ValueError(
                "A Regression takes intercepts [K, C], covariances [K, C, C], and ar [K, P, C, C], "
                f"coefficients [K, C, R] or both; got {[x.shape for x in jax.tree.leaves(self)]}."
            )

    @property
    def regimes(self) -> int:
        return len(self.intercepts)

    @property
    def width(self) -> int:
        return self.intercepts.shape[1]

    @property
    def lags(self) -> int:
        return 0 if self.ar is None else self.ar.shape[1]

    @property
    def regressors(self) -> int:
        return 0 if self.coefficients is None else self.coefficients.shape[-1]

    def _design(self, given: Any) -> Float[Any, "*T F"]:
        """The lags and then the regressors, with NaN in their gaps."""
        blocks = [given.lags[..., lag, :] for lag in range(self.lags)]
        blocks += [given.covariates[..., : self.regressors]] if self.regressors else []
        return (np if all(isinstance(x, np.ndarray) for x in blocks) else jnp).concatenate(blocks, axis=-1)

    @property
    def _slopes(self) -> Float[Array, "K C F"]:
        blocks = [] if self.ar is None else [self.ar[:, lag] for lag in range(self.lags)]
        return jnp.concatenate(blocks + ([] if self.coefficients is None else [self.coefficients]), axis=-1)

    def _with_slopes(self, slopes: Float[Array, "K C F"]) -> Self:
        ar, coefficients = jnp.split(slopes, [self.lags * self.width], axis=-1)
        return self.replace(
            ar=ar.reshape(self.regimes, self.width, self.lags, self.width).swapaxes(1, 2)
            if self.lags
            else None,
            coefficients=coefficients if self.regressors else None,
        )

    def unscored(self, given: Inputs) -> Bool[Any, "*T 1"]:
        design = self._design(given)
        return (design != design).any(axis=-1, keepdims=True)

    def _usable(self, series: Series) -> tuple[Float[Array, "T F"], Bool[Array, " T"]]:
        design = self._design(series.inputs)
        return by_columns(jnp.where(jnp.isnan(design), 0, design)), ~row_max(jnp.isnan(design))

    def _cells_each(self, series: Series) -> int:
        return len(series.valid) * (self._slopes.shape[-1] + self.width**2)

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        design, scored = self._usable(series)

        def in_regime(parameters: tuple[Array, Array, Array]) -> Float[Array, " T"]:
            slopes, intercept, covariance = parameters
            unexplained = dataclasses.replace(series, values=series.values - times_rows(design, slopes))
            return jnp.where(scored, gaussian.log_density(unexplained, intercept, covariance), 0)

        parameters = (self._slopes, self.intercepts, self.covariances)
        return within_memory(jax.vmap(in_regime), parameters, cells_each=self._cells_each(series)).T

    def expected_log_prob(self, series: Series, weights: Float[Array, "T S"]) -> Float[Array, ""]:
        """From each regime's moments, so that its derivatives cost nothing for each row."""
        if series.value_gaps is not None and self.width > 1:
            return super().expected_log_prob(series, weights)
        design, scored = self._usable(series)
        cells, counted = jnp.hstack([series.values, design]), scored & series.observed[:, 0]

        def moments(weight: Float[Array, " T"]) -> tuple[Array, Array, Array]:
            mean = safe_divide(contract("t,tf->f", weight, cells), weight.sum())
            return weight.sum(), mean, cross_sum(weight[:, None] * (cells - mean[None]), cells - mean[None])

        totals, means, scatter = within_memory(
            jax.vmap(moments), weights.T * counted[None], cells_each=cells.size
        )
        whiten = factorise(self.covariances).whiten
        rows = jnp.concatenate([whiten, -contract("kij,kjf->kif", whiten, self._slopes)], axis=-1)
        offset = row_sum(rows * means[:, None]) - row_sum(whiten * self.intercepts[:, None])
        per_row = jnp.log(jnp.diagonal(whiten, 0, 1, 2)) - 0.5 * (offset**2 + math.log(2 * math.pi))
        return jnp.sum(totals[:, None] * per_row) - 0.5 * contract("kif,kfg,kig->", rows, scatter, rows)

    def _given(self, given: Inputs) -> gaussian.Gaussian:
        means = self.intercepts + row_sum(self._slopes * self._design(given)[None, None])
        return gaussian.Gaussian(means, self.covariances)

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        return self._given(given).sample(key, regime)

    def marginals(self) -> Marginals:
        return gaussian.Gaussian(self.intercepts, self.covariances).marginals()

    def conditionals(self, given: Inputs) -> Marginals:
        return self._given(given).marginals()

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        """Weighted least squares for the change, so that what the rows cannot tell stays as it is."""
        design, scored = self._usable(series)
        counted = scored & series.observed.any(axis=1)

        def in_regime(given: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array]:
            weight, slopes, intercept, covariance = given
            weight, total = weight * counted, jnp.sum(weight * counted)
            residuals, uncertainty = series.values - times_rows(design, slopes), jnp.zeros_like(covariance)
            if self.width > 1:
                unexplained = dataclasses.replace(series, values=residuals)
                residuals, uncertainty = gaussian.fill_gaps(unexplained, weight, intercept, covariance)
            blocks = (design.T, by_columns(residuals).T)
            centre, level = means = [safe_divide(long_sum(weight[None] * x), total) for x in blocks]
            centred = [x - mean[:, None] for x, mean in zip(blocks, means, strict=True)]
            cells = stored(jnp.sqrt(weight)[None] * jnp.vstack(centred))
            products, split = row_products(cells), len(centre)
            gram, moments, scatter = (
                products[:split, :split],
                products[:split, split:],
                products[split:, split:],
            )
            rounding = 100 * jnp.finfo(gram.dtype).eps
            ridge = rounding * (jnp.diagonal(gram) + total * centre**2)
            change = in_turn_on_cpu(jnp.linalg.solve)(
                gram + jnp.diag(jnp.where(ridge > 0, ridge, 1)), moments
            ).T
            # What the change explains is taken away, which must not round to less than nothing.
            scatter += rounding * jnp.diag(jnp.diagonal(scatter)) - contract("cf,fd->cd", change, moments)
            covariance = gaussian.estimate_covariance(scatter + uncertainty, total, prior)
            return slopes + change, level - row_sum(change * centre[None]), covariance

        given = (stored(weights.regimes.T), self._slopes, self.intercepts, self.covariances)
        slopes, intercepts, covariances = within_memory(
            jax.vmap(in_regime), given, cells_each=self._cells_each(series)
        )
        return self._with_slopes(slopes).replace(
            intercepts=intercepts, covariances=gaussian.unless_collapsed(covariances, prior)
        )

    def drawn(self, series: Series, weights: Weights, prior: Prior, key: PRNGKeyArray) -> Self:
        design, scored = self._usable(series)
        counted = scored & series.observed.any(axis=1)

        def in_regime(given: tuple[Array, ...]) -> tuple[Array, ...]:
            weight, slopes, intercept, covariance, keys = given
            explained = times_rows(design, slopes)
            unexplained = dataclasses.replace(series, values=series.values - explained)
            values = explained + gaussian.draw_gaps(keys[0], unexplained, intercept, covariance)
            return draw_regression(keys[1], design, values, weight * counted, prior)

        keys = jax.random.split(key, (self.regimes, 2))
        given = (weights.regimes.T, self._slopes, self.intercepts, self.covariances, keys)
        intercepts, slopes, covariances = within_memory(
            jax.vmap(in_regime), given, cells_each=self._cells_each(series)
        )
        return self._with_slopes(slopes).replace(intercepts=intercepts, covariances=covariances)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return gaussian.log_covariance_prior(self.covariances, prior)

    def in_units(self, units: Units) -> Self:
        shift, scale = (
            jnp.concatenate([*[own] * self.lags, given[: self.regressors]])[None, None]
            for own, given in zip(units[:2], units[2:], strict=True)
        )
        slopes = self._slopes * units.scale[None, :, None] / scale
        plain = gaussian.Gaussian(self.intercepts, self.covariances).in_units(units)
        return self._with_slopes(slopes).replace(
            intercepts=plain.means - row_sum(slopes * shift), covariances=plain.covariances
        )

    def supports(self) -> Self:
        return jax.tree.map(lambda _: Real(), self).replace(covariances=Covariance())
