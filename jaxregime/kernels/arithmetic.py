"""Small array operations that must be exact at zero, precise on GPUs or quick on CPUs."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxregime.kernels.execution import on_cpu, stored
from jaxregime.kernels.sharding import is_sharded

# Up to this length, arithmetic written out term by term beats XLA's reductions and products.
SHORT_AXIS = 8
_MOST_WRITTEN_OUT = 32  # products for each row
_MOST_CACHED_ROWS, _RUN = 2**17, 2**12

Term = TypeVar("Term")


def contract(subscripts: str, *operands: ArrayLike) -> Array:
    """`einsum` at full precision. GPUs otherwise round float32 products to ten bits."""
    plain, highest = (functools.partial(jnp.einsum, subscripts, precision=p) for p in ("default", "highest"))
    # A CPU is precise anyway, and slower when asked to be, as it is once dynamax has been imported.
    return jax.lax.platform_dependent(*operands, cpu=plain, default=highest)


def safe_log(x: ArrayLike) -> Array:
    """`log`, with a derivative of zero at zero."""
    zero = jnp.asarray(x) == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, x)))


def _log_zero(like: Array) -> float:
    return float(jnp.finfo(like.dtype).min) / 16


def finite_log(x: Array) -> Array:
    """A log with a finite stand-in for minus infinity, whose derivatives are not NaN."""
    return jnp.maximum(x, _log_zero(x))


def expected_log(uses: Array, log: Array) -> Float[Array, ""]:
    """The sum of the products, in which what is never used adds nothing."""
    return jnp.where(uses > 0, uses * finite_log(log), 0).sum()


def is_log_zero(x: Array) -> Array:
    return x < _log_zero(x) / 2


def safe_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`, for an `x` that is zero wherever `y` is."""
    return jnp.divide(x, jnp.where(jnp.asarray(y) == 0, 1, y))


def combine_all(combine: Callable[[Term, Term], Term], terms: Sequence[Term]) -> Term:
    """Combine terms in pairs, so that few operations wait for each other."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(combine_all(combine, terms[:half]), combine_all(combine, terms[half:]))


def add_all(terms: Sequence[Array]) -> Array:
    return combine_all(jnp.add, terms)


def _reduce(
    combine: Callable[[Array, Array], Array], reduce: Callable[..., Array], x: Array, axis: int
) -> Array:
    if not 0 < x.shape[axis] <= SHORT_AXIS:
        return reduce(x, axis=axis)
    return combine_all(
        combine, [jax.lax.index_in_dim(x, i, axis % x.ndim, False) for i in range(x.shape[axis])]
    )


def row_sum(x: Array, axis: int = -1) -> Array:
    """The sum over an axis that is usually short."""
    return _reduce(jnp.add, jnp.sum, x, axis)


def row_max(x: Array, axis: int = -1) -> Array:
    """The maximum over an axis that is usually short."""
    return _reduce(jnp.maximum, jnp.max, x, axis)


def is_short_reduction(length: int, cells: int) -> bool:
    """Whether XLA leaves a reduction as it is, as one in a `single_kernel` loop must be."""
    return length <= 32 and cells <= 1024


def fold_sum(x: Array) -> Array:
    """A sum over the last axis, as sums of slices until what is left is a short reduction."""
    length = x.shape[-1] // SHORT_AXIS
    if x.shape[-1] <= SHORT_AXIS or is_short_reduction(x.shape[-1], x.size):
        return row_sum(x)
    folded = fold_sum(add_all([x[..., i * length : (i + 1) * length] for i in range(SHORT_AXIS)]))
    return folded + row_sum(x[..., SHORT_AXIS * length :]) if x.shape[-1] % SHORT_AXIS else folded


def long_sum(x: Float[Array, "*rest T"]) -> Float[Array, "*rest"]:
    """The sum over a long last axis. Adding slices first lets XLA fuse the terms instead of storing them."""
    length = x.shape[-1] // SHORT_AXIS
    if length < SHORT_AXIS or is_sharded():
        return x.sum(axis=-1)
    if x.ndim > 1 and x.shape[-1] > _MOST_CACHED_ROWS and on_cpu():
        return _sum_by_runs(x)
    folded = add_all([x[..., i * length : (i + 1) * length] for i in range(SHORT_AXIS)])
    return stored(folded).sum(axis=-1) + x[..., SHORT_AXIS * length :].sum(axis=-1)


def _sum_by_runs(x: Float[Array, "*rest T"]) -> Float[Array, "*rest"]:
    """All sums take one run of rows before the next, so that the factors that they share are read once."""
    whole = x.shape[-1] - x.shape[-1] % _RUN
    runs = x[..., :whole].reshape(*x.shape[:-1], -1, SHORT_AXIS, _RUN // SHORT_AXIS)
    folded = jnp.moveaxis(row_sum(runs, axis=-2), -2, 0)
    return stored(folded).sum(axis=-1).sum(axis=0) + x[..., whole:].sum(axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def for_each_row(x: Float[Array, "*rest"], rows: int) -> Float[Array, "*rest T"]:
    """A parameter along a new last axis. Its gradient is added up in slices, as `long_sum` would."""
    return jnp.broadcast_to(x[..., None], (*x.shape, rows))


@for_each_row.defjvp
def _in_slices(rows: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if rows < _RUN or is_sharded() or not on_cpu():
        return for_each_row(*primals, rows), for_each_row.fun(*tangents, rows)
    part, rest = (for_each_row.fun(*tangents, length) for length in divmod(rows, SHORT_AXIS))
    return for_each_row(*primals, rows), jnp.concatenate([stored(part)] * SHORT_AXIS + [rest], axis=-1)


def cross_sum(left: Float[Array, "T I"], right: Float[Array, "T J"]) -> Float[Array, "I J"]:
    """The sum over rows of outer products."""
    if left.shape[1] * right.shape[1] <= 2 * SHORT_AXIS:
        return long_sum(left.T[:, None] * right.T[None])
    return contract("ti,tj->ij", left, right)


def row_products(x: Float[Array, "F T"]) -> Float[Array, "F F"]:
    """`x @ x.T`. For a few long rows, sums of slices beat the library, and skip the lower triangle."""
    if len(x) > SHORT_AXIS:
        return contract("it,jt->ij", x, x)
    upper = jnp.stack([jnp.pad(long_sum(x[i][None] * x[i:]), (i, 0)) for i in range(len(x))])
    return upper + jnp.triu(upper, 1).T


def times_rows(rows: Float[Array, "T F"], matrix: Float[Array, "C F"]) -> Float[Array, "T C"]:
    """The matrix times each row."""
    if not 0 < matrix.size <= _MOST_WRITTEN_OUT:
        return contract("tf,cf->tc", rows, matrix)
    return add_all([matrix[:, f, None] * rows[None, :, f] for f in range(rows.shape[1])]).T


def take_rows(table: Array, index: Array) -> Array:
    """`table[index]` for an index that is known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(table: Array, choice: Array | None, term: Array) -> Array:
    """Add to the table or, given a choice, to that entry of its first axis."""
    if choice is None:
        return table + term
    entry = jax.lax.dynamic_index_in_dim(table, choice, allow_negative_indices=False)
    updated = entry + term.reshape(entry.shape)
    return jax.lax.dynamic_update_index_in_dim(table, updated, choice, 0, allow_negative_indices=False)


def normalise(weights: Array) -> Array:
    """Scale the last axis to sum to one. A row of zeros stays zero."""
    return safe_divide(weights, row_sum(weights)[..., None])


def finite_shift(largest: Array) -> Array:
    """A constant to subtract before `exp`, also where every entry is minus infinity."""
    return jax.lax.stop_gradient(jnp.where(jnp.isneginf(largest), 0, largest))


def log_sum_exp(x: Array) -> Array:
    """`logsumexp` over the last axis, with finite derivatives where every entry is minus infinity."""
    shift = finite_shift(row_max(x))
    return shift + safe_log(row_sum(jnp.exp(x - shift[..., None])))


def softmax(x: Array) -> Array:
    """`softmax` over the last axis, and zeros where every entry is minus infinity."""
    return normalise(jnp.exp(x - finite_shift(row_max(x))[..., None]))


def draw_level(uniform: Float[Array, "*rest"], probs: Float[Array, "*rest L"]) -> Array:
    """The level at which the distribution function passes a uniform draw."""
    levels = probs.shape[-1]
    if is_short_reduction(levels, levels * probs.size):  # XLA splits a running total of over 16 terms
        counted = jnp.broadcast_to(jnp.tri(levels, dtype=bool).T, (*probs.shape, levels))
        cumulative = jnp.where(counted, probs[..., None], 0).sum(axis=-2)
    else:
        cumulative = jnp.cumsum(probs, axis=-1)
    return jnp.sum(cumulative <= uniform[..., None] * cumulative[..., -1:], axis=-1, dtype=jnp.int32)


def invert_cumulative(cumulative: Float[Array, " L"], uniforms: Float[Array, " N"]) -> Array:
    """`draw_level` for many draws from one long distribution function."""
    found = jnp.searchsorted(cumulative, uniforms * cumulative[-1], side="right")
    return jnp.minimum(found, len(cumulative) - 1).astype(jnp.int32)
