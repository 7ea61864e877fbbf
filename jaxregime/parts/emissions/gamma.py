"""Positive columns, such as step lengths or rainfall, with or without exact zeros."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import gammainc, gammaln
from jaxtyping import Array, Float, PRNGKeyArray

from jaxregime.kernels.execution import stored
from jaxregime.kernels.special import log
from jaxregime.parts.emissions.family import AbstractFamily, Scalar
from jaxregime.parts.supports import Interval, Positive


class _AbstractGamma(AbstractFamily):
    means: eqx.AbstractVar[Float[Array, "K C"]]
    shapes: eqx.AbstractVar[Float[Array, "K C"]]

    scales: ClassVar = ("means",)

    def log_density(self, x: Scalar) -> Scalar:
        rate = self.shapes / self.means
        constant = stored(self.shapes * jnp.log(rate) - gammaln(self.shapes))
        return constant + (self.shapes - 1) * stored(log(x)) - rate * x

    def draw(self, key: PRNGKeyArray) -> Scalar:
        value = jax.random.gamma(key, self.shapes, dtype=self.means.dtype) * self.means / self.shapes
        return jnp.maximum(value, jnp.finfo(value.dtype).tiny)

    def spread(self) -> Scalar:
        return self.means**2 / self.shapes

    def moments(self) -> tuple[Scalar, Scalar]:
        return self.means, self.spread()

    def probability_up_to(self, x: Scalar) -> Scalar:
        return gammainc(self.shapes, jnp.maximum(x, 0) * self.shapes / self.means)

    def supports(self) -> Self:
        return self.replace(means=Positive(), shapes=Positive())


class Gamma(_AbstractGamma):
    """The variance is `means**2 / shapes`."""

    means: Float[Array, "K C"]
    shapes: Float[Array, "K C"]

    domain: ClassVar = "positive; for exact zeros use 'zero_inflated_gamma'"

    def allows(self, x: Any) -> Any:
        return x > 0


class ZeroInflatedGamma(_AbstractGamma):
    """Zero with the probability `zero_probs`, and otherwise gamma."""

    means: Float[Array, "K C"]
    shapes: Float[Array, "K C"]
    zero_probs: Float[Array, "K C"]

    measure: ClassVar = "mixed"
    domain: ClassVar = "zero or more"

    def allows(self, x: Any) -> Any:
        return x >= 0

    def log_density(self, x: Scalar) -> Scalar:
        zero = jnp.maximum(self.zero_probs, jnp.finfo(x.dtype).tiny)
        positive = stored(jnp.log1p(-zero)) + super().log_density(jnp.where(x > 0, x, 1))
        return jnp.where(x > 0, positive, stored(jnp.log(zero)))

    def draw(self, key: PRNGKeyArray) -> Scalar:
        zero_key, size_key = jax.random.split(key)
        return jnp.where(jax.random.bernoulli(zero_key, self.zero_probs), 0, super().draw(size_key))

    def moments(self) -> tuple[Scalar, Scalar]:
        positive = 1 - self.zero_probs
        return positive * self.means, positive * (self.spread() + self.zero_probs * self.means**2)

    def probability_up_to(self, x: Scalar) -> Scalar:
        return jnp.where(x < 0, 0, self.zero_probs + (1 - self.zero_probs) * super().probability_up_to(x))

    def supports(self) -> Self:
        return super().supports().replace(zero_probs=Interval())
