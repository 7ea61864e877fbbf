"""How one regime follows another. A row is the origin, and a probability of zero stays zero in a fit."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import normalise
from jaxregime.parts.base import (
    AbstractPart,
    as_floats,
    as_integers,
    check_probabilities,
    estimate_probabilities,
    log_dirichlet,
)
from jaxregime.parts.pooling import Pool
from jaxregime.parts.prior import Prior
from jaxregime.parts.supports import Auxiliary, Simplex


def spread_evenly(total: float, probs: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    return total * normalise((probs > 0).astype(probs.dtype))


def _keeping_zeros(old: Float[Array, "*rows K"], new: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    """What was possible stays possible, so that zero always means forbidden."""
    return jnp.where(old > 0, jnp.maximum(new, jnp.finfo(old.dtype).tiny), 0)


def refit(probs: Float[Array, "*rows K"], counts: Float[Array, "*rows K"]) -> Float[Array, "*rows K"]:
    return _keeping_zeros(probs, estimate_probabilities(counts, probs > 0))


class AbstractTransition(AbstractPart):
    probs: eqx.AbstractVar[Float[Array, "*Z K K"]]

    def __check_init__(self) -> None:
        dimensions = 2 if self.driver is None else 3
        if self.probs.ndim != dimensions or self.probs.shape[-1] != self.probs.shape[-2]:
            shape = "[K, K]" if self.driver is None else "[Z, K, K]"
            raise ValueError(f"{type(self).__name__} takes the shape {shape}; got {self.probs.shape}.")
        check_probabilities("Transition probabilities", self.probs)

    @property
    def driver(self) -> Int[Array, ""] | None:
        """The categorical column whose level at row t picks the move to row t + 1."""
        return None

    @property
    def covariates(self) -> int:
        """How many covariates it reads."""
        return 0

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

    probs: Float[Array, "Z K K"]
    column: Int[Array, ""]
    pool: Pool
    training_term: Float[Array, ""] | None  # set only by `for_training`

    def __init__(self, probs: ArrayLike, column: ArrayLike = 0):
        self.probs, self.column, self.training_term = as_floats(probs), as_integers(column), None
        self.pool = jax.tree.map(jnp.asarray, Pool.blank(self.probs))

    @property
    def driver(self) -> Int[Array, ""]:
        return self.column

    def for_training(self, prior: Prior) -> Self:
        def pooled(even: Array) -> tuple[Array, Array]:
            log_probs, term = self.pool.bound(self.probs, even, prior.pooling)
            return _keeping_zeros(self.probs, jnp.exp(log_probs)), term

        probs, term = self._if_pooled(
            prior, pooled, lambda even: (self.probs, log_dirichlet(self.probs, even))
        )
        return self.replace(probs=probs, training_term=term)

    def maximise(self, moves: Float[Array, "Z K K"], prior: Prior) -> Self:
        def pooled(even: Array) -> tuple[Pool, Array]:
            pool = self.pool.updated(moves, even, prior.pooling)
            return pool, even + pool.shared(even)

        pool, added = self._if_pooled(prior, pooled, lambda even: (Pool.blank(self.probs), even))
        counts = moves + added
        return self.replace(probs=refit(self.probs, counts), pool=pool.resting_on(counts))

    def _if_pooled(self, prior: Prior, pooled: Callable[[Array], Any], apart: Callable[[Array], Any]) -> Any:
        """Both branches take the imaginary moves that are spread evenly."""
        even = spread_evenly(prior.transition, self.probs)
        return jax.lax.cond(prior.pooling > 0, pooled, apart, even) if prior.transition else apart(even)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        assert self.training_term is not None, "call for_training first"
        return self.training_term

    def supports(self) -> Self:
        return super().supports().replace(pool=jax.tree.map(lambda _: Auxiliary(), self.pool))

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return super().select(regimes).replace(pool=self.pool.select(regimes))
