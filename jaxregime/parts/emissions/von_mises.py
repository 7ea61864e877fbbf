"""Columns of angles, in radians."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import i0e, i1e
from jaxtyping import Array, Float, PRNGKeyArray

from jaxregime.kernels.execution import stored
from jaxregime.parts.emissions.base import Marginals, Weights
from jaxregime.parts.emissions.family import AbstractFamily, Scalar
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series
from jaxregime.parts.supports import Angle, Positive

_GRID = 4097
_WIDTHS = 8.0  # how many standard deviations the grid reaches, if that is less than half a turn


def _wrapped(angle: Array) -> Array:
    return Angle().constrain(angle, angle)


class VonMises(AbstractFamily):
    """Draws and quantiles lie from -pi to pi."""

    directions: Float[Array, "K C"]
    concentrations: Float[Array, "K C"]

    domain: ClassVar = "an angle in radians, from -2 pi to 2 pi"

    def allows(self, x: Any) -> Any:
        return abs(x) <= 2 * math.pi + 0.01  # which leaves room for rounding in a file

    def log_density(self, x: Scalar) -> Scalar:
        # Expanded, so that the rows' sines and cosines are taken once for all regimes.
        east, north = (stored(part(x)) * stored(part(self.directions)) for part in (jnp.cos, jnp.sin))
        return self.concentrations * (east + north - 1) - stored(
            jnp.log(2 * math.pi * i0e(self.concentrations))
        )

    def _table(self) -> tuple[Float[Array, " G"], Float[Array, " G"]]:
        """The distribution function of the angle from the direction, which has no closed form."""
        reach = jnp.minimum(_WIDTHS * jax.lax.rsqrt(self.concentrations), math.pi)
        angles = reach * jnp.linspace(-1, 1, _GRID, dtype=reach.dtype)
        mass = jnp.cumsum(jnp.exp(self.concentrations * (jnp.cos((angles[1:] + angles[:-1]) / 2) - 1)))
        return angles, jnp.pad(mass / mass[-1], (1, 0))

    def draw(self, key: PRNGKeyArray) -> Scalar:
        from numpyro.distributions.util import von_mises_centered

        return _wrapped(
            self.directions + von_mises_centered(key, self.concentrations, (), self.directions.dtype)
        )

    def probability_up_to(self, x: Scalar) -> Scalar:
        angles, probs = self._table()

        def unwound(angle: Scalar) -> Scalar:
            return jnp.round((angle - _wrapped(angle)) / (2 * math.pi)) + jnp.interp(
                _wrapped(angle), angles, probs
            )

        return unwound(jnp.clip(x, -math.pi, math.pi) - self.directions) - unwound(-math.pi - self.directions)

    def moments(self) -> tuple[Scalar, Scalar]:
        return _wrapped(self.directions), -2 * jnp.log(i1e(self.concentrations) / i0e(self.concentrations))

    def marginals(self) -> Marginals:
        return super().marginals()._replace(circular=jnp.ones(self.width, bool))

    def spread(self) -> Scalar:
        return 1 / self.concentrations

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        values, weight, *_ = self._weighted(series, weights)
        east, north = ((weight * stored(part(values))[None]).sum(axis=-1) for part in (jnp.cos, jnp.sin))
        turned = self.replace(directions=jnp.arctan2(north, east))
        return AbstractFamily.maximise(turned, series, weights, prior, search)

    def supports(self) -> Self:
        return self.replace(directions=Angle(), concentrations=Positive())
