"""Small array operations that must be exact at zero, precise on GPUs or quick on CPUs."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

# Up to this length, arithmetic written out term by term beats XLA's reductions and products.
SHORT_AXIS = 8


def contract(subscripts: str, *operands: ArrayLike) -> Array:
    """`einsum` at full precision. GPUs otherwise round float32 products to ten bits."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def safe_log(x: ArrayLike) -> Array:
    """`log`, with a derivative of zero at zero."""
    zero = jnp.asarray(x) == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, x)))


def safe_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`, for an `x` that is zero wherever `y` is."""
    return x / jnp.where(jnp.asarray(y) == 0, 1, y)


def _fold(combine: Callable[[Array, Array], Array], reduce: Callable[..., Array], x: Array) -> Array:
    if not 0 < x.shape[-1] <= SHORT_AXIS:
        return reduce(x, axis=-1)
    return functools.reduce(combine, jnp.unstack(x, axis=-1))


def row_sum(x: Array) -> Array:
    """The sum over the last axis."""
    return _fold(operator.add, jnp.sum, x)


def row_max(x: Array) -> Array:
    """The maximum over the last axis."""
    return _fold(jnp.maximum, jnp.max, x)


def normalise(weights: Array) -> Array:
    """Scale the last axis to sum to one. A row of zeros stays zero."""
    return safe_divide(weights, row_sum(weights)[..., None])


def finite_shift(largest: Array) -> Array:
    """A constant to subtract before `exp`, also where every entry is minus infinity."""
    return jax.lax.stop_gradient(jnp.where(jnp.isneginf(largest), 0, largest))
