"""Transitions whose log odds are linear in Z and in covariates."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import finite_log, row_sum, safe_log, softmax
from jaxregime.parts.base import as_floats
from jaxregime.parts.newton import improve
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Units
from jaxregime.parts.supports import Real, Restricted
from jaxregime.parts.transitions import AbstractTransition, spread_evenly

SLOPE_SD = 2.5  # of the prior, for features with a standard deviation of one


class Drive(NamedTuple):
    """What drives the move out of each row, from each regime. An unknown Z is one of N weighted values."""

    features: Float[Array, "T #K N F"]
    weights: Float[Array, "#T #K N"]

    def average(self, by_value: Float[Array, "T K N J"]) -> Float[Array, "T K J"]:
        return row_sum(self.weights[..., None] * by_value, axis=2)


class LogitTransition(AbstractTransition):
    """P(i to j) is proportional to `probs[i, j] * exp(slopes[i, j] @ features)`, with the features of row t.

    The features are Z, if there is one, and then the series' last covariates. Z is the continuous column
    `z_value`, or an indicator for each level but the first of the categorical column `z_level`, which has
    `z_levels`. A fit leaves alone the slopes of staying or, if that is forbidden, of the first allowed move.
    """

    probs: Float[Array, "K K"] = eqx.field(converter=as_floats)
    slopes: Float[Array, "K K F"] = eqx.field(converter=as_floats)
    z_value: int | None = eqx.field(default=None, kw_only=True, static=True)
    z_level: int | None = eqx.field(default=None, kw_only=True, static=True)
    z_levels: int = eqx.field(default=1, kw_only=True, static=True)
    # With durations Z shifts the hazard alone, since a gap in it could not be summed out otherwise.
    between_spells: bool = eqx.field(default=False, kw_only=True, static=True)

    def __check_init__(self) -> None:
        if self.slopes.shape[:-1] != self.probs.shape or self.covariates < 0 or not self.slopes.size:
            raise ValueError(f"Slopes take the shape [K, K, features]; got {self.slopes.shape}.")
        if (self.z_level is None) != (self.z_levels == 1) or None not in (self.z_value, self.z_level):
            raise ValueError("Z is either the column z_value, or the column z_level with its z_levels.")

    @property
    def z_features(self) -> int:
        return self.z_levels - 1 if self.z_value is None else 1

    @property
    def covariates(self) -> int:
        return self.slopes.shape[-1] - self.z_features

    @property
    def _reference(self) -> Bool[Any, "K K"]:
        allowed = self.probs > 0
        staying = allowed & np.eye(len(allowed), dtype=bool)
        return staying | (allowed & (allowed.cumsum(axis=1) == 1) & ~staying.any(axis=1, keepdims=True))

    @property
    def _acting(self) -> Bool[np.ndarray, "1 1 F"]:
        return np.arange(self.slopes.shape[-1])[None, None] >= self.z_features * self.between_spells

    def matrices(self, drive: Drive) -> Float[Array, "T K K"]:
        slopes = jnp.where(self._acting, self.slopes, 0)
        shifts = row_sum(drive.features[:, :, :, None] * slopes[None, :, None])
        return drive.average(softmax(safe_log(self.probs)[None, :, None] + shifts))

    def fitted(self, moves: Float[Array, "T K K"], drive: Drive, prior: Prior) -> Self:
        """The M-step. Each origin is a multinomial regression of its own."""

        def objective(transition: Self) -> Float[Array, " K"]:
            terms = moves * finite_log(safe_log(transition.matrices(drive)))
            return row_sum(terms.sum(axis=0)) + transition._log_priors(prior)

        return improve(self, objective, len(self.probs))

    def maximise(self, moves: Float[Array, "K K"], prior: Prior) -> Self:
        """The fit in which nothing drives the moves."""
        return super().maximise(moves, prior).replace(slopes=0 * self.slopes)

    def _log_priors(self, prior: Prior) -> Float[Array, " K"]:
        counts = spread_evenly(prior.transition, self.probs)
        relative = jnp.where(counts > 0, self.probs * (counts > 0).sum(1, self.probs.dtype, keepdims=True), 1)
        ridge = bool(prior.transition) * 0.5 * jnp.sum((self.slopes / SLOPE_SD) ** 2, axis=(1, 2))
        return row_sum(counts * jnp.log(relative)) - ridge

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return self._log_priors(prior).sum()

    def feature_units(self, units: Units) -> tuple[Float[Array, " F"], Float[Array, " F"]]:
        def listed(own: np.ndarray, given: np.ndarray, neutral: float) -> Array:
            z = jnp.full(self.z_features, neutral if self.z_value is None else own[self.z_value])
            return jnp.concatenate([z, given[len(given) - self.covariates :]])

        return listed(units.shift, units.covariate_shift, 0), listed(units.scale, units.covariate_scale, 1)

    def in_units(self, units: Units) -> Self:
        shift, scale = self.feature_units(units)
        slopes = self.slopes / scale[None, None]
        probs = softmax(safe_log(self.probs) - row_sum(slopes * shift * self._acting))
        probs = jnp.where(self.probs > 0, jnp.maximum(probs, jnp.finfo(probs.dtype).tiny), 0)
        return self.replace(probs=probs, slopes=slopes)

    def supports(self) -> Self:
        fixed = (self._reference | (self.probs == 0))[..., None] | ~self._acting
        return super().supports().replace(slopes=Restricted(Real(), fixed))

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        kept, slopes = super().select(regimes), self.slopes[regimes][:, regimes]
        slopes = slopes - (slopes * kept._reference[..., None]).sum(axis=1, keepdims=True)
        return kept.replace(slopes=slopes * (kept.probs > 0)[..., None])
