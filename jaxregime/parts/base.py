"""What every part has."""

import abc
import copy
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import normalise
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Units


class AbstractPart(eqx.Module):
    # equinox makes a module of each method that is looked up, which took a tenth of a first fit.
    __getattribute__ = object.__getattribute__

    @abc.abstractmethod
    def supports(self) -> Self:
        """A copy with each parameter replaced by its support."""

    @abc.abstractmethod
    def log_prior(self, prior: Prior) -> Float[Array, ""] | float:
        """The part's term in the objective. It is zero where no data reach, so padding adds nothing."""

    def for_training(self, prior: Prior) -> Self:
        """The part whose likelihood and prior term make up the objective."""
        return self

    def in_units(self, units: Units) -> Self:
        """The same part, for columns in other units."""
        return self

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        """The part for some of the regimes, in the order given."""
        return jax.tree.map(lambda parameter: parameter[regimes], self)

    def replace(self, **fields: Any) -> Self:
        """A copy with other fields, which are neither converted nor checked."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_floats(x: ArrayLike) -> Array:
    array = jnp.asarray(x)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def optional_floats(x: ArrayLike | None) -> Array | None:
    return None if x is None else as_floats(x)


def as_integers(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.int32)


def check_probabilities(name: str, probs: Array) -> None:
    """Refuse rows that are no distribution, where the numbers are known."""
    if isinstance(probs, jax.core.Tracer):
        return
    rows = np.asarray(probs)
    wrong = ~((rows >= 0).all(axis=-1) & (np.abs(rows.sum(axis=-1) - 1) < 1e-4))
    if wrong.any():
        raise ValueError(f"{name} must be zero or more and sum to one; got {rows[wrong][0].tolist()}.")


def estimate_probabilities(counts: Float[Array, "*rows L"], allowed: Bool[Array, "*rows L"]) -> Array:
    """Shares of the counts, and equal shares where there are none."""
    return normalise(jnp.where(counts.sum(axis=-1, keepdims=True) > 0, counts, allowed))


def log_dirichlet(probs: Float[Array, "*rows L"], pseudo_counts: Float[Array, "*rows L"]) -> Float[Array, ""]:
    """The log density that even pseudo-counts stand for, less its value at the mode."""
    counted = pseudo_counts > 0
    relative = jnp.where(counted, probs * counted.sum(axis=-1, keepdims=True, dtype=probs.dtype), 1)
    return jnp.sum(pseudo_counts * jnp.log(relative))
