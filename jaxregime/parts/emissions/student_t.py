"""Columns with heavy tails."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import betainc, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from jaxregime.kernels.special import log
from jaxregime.parts.emissions.family import AbstractFamily, Scalar
from jaxregime.parts.supports import LogNormal, Positive, Real

_DEGREES = LogNormal(median=10.0, log_sd=1.5)
_NORMAL_DEGREES = 1e6  # beyond this the log-gammas would cancel to noise, and the law is normal anyway


class StudentT(AbstractFamily):
    centres: Float[Array, "K C"]
    widths: Float[Array, "K C"]
    degrees: Float[Array, "K C"]  # of freedom

    locations: ClassVar = ("centres",)
    scales: ClassVar = ("widths",)

    def log_density(self, x: Scalar) -> Scalar:
        most = _NORMAL_DEGREES if x.dtype == jnp.float64 else math.sqrt(_NORMAL_DEGREES)
        degrees = jnp.minimum(self.degrees, most)
        squared_width = degrees * self.widths**2
        constant = gammaln((degrees + 1) / 2) - gammaln(degrees / 2) - 0.5 * jnp.log(math.pi * squared_width)
        return constant - (degrees + 1) / 2 * log(1 + (x - self.centres) ** 2 * (1 / squared_width))

    def draw(self, key: PRNGKeyArray) -> Scalar:
        """Bailey's polar method, which needs no rejection."""
        radius, turn = jax.random.uniform(key, (2,), self.centres.dtype)
        length = jnp.sqrt(self.degrees * jnp.expm1(-2 / self.degrees * jnp.log1p(-radius)))
        return self.centres + self.widths * length * jnp.cos(2 * math.pi * turn)

    def moments(self) -> tuple[Scalar, Scalar]:
        inflation = jnp.where(self.degrees > 2, self.degrees / (self.degrees - 2), jnp.inf)
        return self.centres, self.widths**2 * inflation

    def probability_up_to(self, x: Scalar) -> Scalar:
        t, degrees = (x - self.centres) / self.widths, jnp.minimum(self.degrees, _NORMAL_DEGREES)
        tail = 0.5 * betainc(degrees / 2, 0.5, degrees / (degrees + t**2))
        return jnp.where(t < 0, tail, 1 - tail)

    def supports(self) -> Self:
        return self.replace(centres=Real(), widths=Positive(), degrees=_DEGREES)
