"""How one regime follows another. A row is the origin, and a probability of zero stays zero in a fit."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import normalise
from jaxregime.parts.base import (
    AbstractPart,
    as_floats,
    check_probabilities,
    estimate_probabilities,
    log_dirichlet,
)
from jaxregime.parts.prior import Prior
from jaxregime.parts.supports import Simplex


def spread_evenly(total: float, probs: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    return total * normalise((probs > 0).astype(probs.dtype))


def refit(probs: Float[Array, "*rows K"], counts: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    """Shares of the counts. What was possible stays possible, so that zero always means forbidden."""
    shares = estimate_probabilities(counts, probs > 0)
    return jnp.where(probs > 0, jnp.maximum(shares, jnp.finfo(probs.dtype).tiny), 0)


class AbstractTransition(AbstractPart):
    probs: eqx.AbstractVar[Float[Array, "*Z K K"]]

    def __check_init__(self) -> None:
        dimensions = 2 if self.driver is None else 3
        if self.probs.ndim != dimensions or self.probs.shape[-1] != self.probs.shape[-2]:
            shape = "[K, K]" if self.driver is None else "[Z, K, K]"
            raise ValueError(f"{type(self).__name__} takes the shape {shape}; got {self.probs.shape}.")
        check_probabilities("Transition probabilities", self.probs)

    @property
    def driver(self) -> int | None:
        """The categorical column whose level at row t picks the move to row t + 1."""
        return None

    def with_prior(self, moves: Float[Array, "*Z K K"], prior: Prior) -> Float[Array, "*Z K K"]:
        return moves + spread_evenly(prior.transition, self.probs)

    def maximise(self, moves: Float[Array, "*Z K K"], prior: Prior) -> Self:
        return self.replace(probs=refit(self.probs, self.with_prior(moves, prior)))

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return log_dirichlet(self.probs, spread_evenly(prior.transition, self.probs))

    def supports(self) -> Self:
        return self.replace(probs=Simplex(self.probs > 0))

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(probs=self.probs[..., regimes, :][..., regimes])


class ConstantTransition(AbstractTransition):
    probs: Float[Array, "K K"] = eqx.field(converter=as_floats)


class DrivenTransition(AbstractTransition):
    """A matrix for each level of Z, which is the categorical column number `column`."""

    probs: Float[Array, "Z K K"] = eqx.field(converter=as_floats)
    column: int = eqx.field(default=0, static=True)

    @property
    def driver(self) -> int:
        return self.column
