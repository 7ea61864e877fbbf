"""The M-step of whatever has no closed form: a step of Newton's method, taken only as far as it gains."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxregime.kernels.arithmetic import contract, row_sum
from jaxregime.kernels.execution import in_turn_on_cpu
from jaxregime.parts.supports import constrain, unconstrain

_RADIUS = 2.0  # about the longest step from zero
_SHRINK = 0.3
_SHORTEST = 1e-9


def pack(free: PyTree, blocks: int) -> tuple[Float[Array, "B P"], Callable[[Array], PyTree]]:
    """The leaves side by side, with their leading axes cut into `blocks` rows, and the way back."""
    leaves, structure = jax.tree.flatten(free)
    edges = np.cumsum([leaf.size // blocks for leaf in leaves])[:-1]

    def unpack(packed: Float[Array, "B P"]) -> PyTree:
        parts = zip(jnp.split(packed, edges, axis=1), leaves, strict=True)
        return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in parts])

    return jnp.hstack([leaf.reshape(blocks, -1) for leaf in leaves]), unpack


def _direction(gradient: Float[Array, "B P"], information: Float[Array, "B P P"], free: Array) -> Array:
    """Curvature counts by its size, whatever its sign. The damping fades with the gradient."""
    diagonal = jnp.abs(jnp.diagonal(information, 0, 1, 2))
    damping = jnp.abs(gradient) / (_RADIUS + jnp.abs(free))
    scale = jax.lax.rsqrt(jnp.where(diagonal + damping > 0, diagonal + damping, 1))
    sizes, axes = jax.vmap(in_turn_on_cpu(jnp.linalg.eigh))(information * scale[:, None] * scale[..., None])
    sizes = jnp.abs(sizes) + contract("bp,bpq->bq", damping * scale**2, axes**2)
    along = contract("bp,bpq->bq", scale * gradient, axes) / (sizes + jnp.finfo(free.dtype).eps ** 0.5)
    return jnp.nan_to_num(scale * contract("bpq,bq->bp", axes, along))


class _Search(NamedTuple):
    size: Float[Array, ""]
    best: Float[Array, "B P"]
    searching: Array


def newton_step(
    objective: Callable[[Array], Float[Array, " B"]], free: Float[Array, "B P"], kinks: Array | None = None
) -> Float[Array, "B P"]:
    """Raise B objectives that each depend on their own row. `kinks` stands in for a curvature of zero."""

    def slope(free: Array) -> tuple[Array, Array]:
        values, pull = jax.vjp(objective, free)
        return pull(jnp.ones_like(values))[0], values

    gradient, curvature, values = jax.linearize(slope, free, has_aux=True)
    identity = jnp.eye(free.shape[1], dtype=free.dtype)
    information = -jax.lax.map(lambda axis: curvature(jnp.broadcast_to(axis, free.shape)), identity)
    information = jnp.nan_to_num(information.swapaxes(0, 1))
    if kinks is not None:
        information = jnp.where((identity[None] > 0) & (information == 0), kinks[:, None, None], information)
    step = _direction(jnp.nan_to_num(gradient), information, free)
    promise, rounding = row_sum(step * gradient), jnp.finfo(free.dtype).eps * (1 + jnp.abs(values))

    def shorter(search: _Search) -> _Search:
        trial = free + search.size * step
        gains = search.searching & (objective(trial) >= values + 0.1 * search.size * promise)
        size = search.size * _SHRINK
        searching = search.searching & ~gains & (size * promise > rounding) & (size > _SHORTEST)
        return _Search(size, jnp.where(gains[:, None], trial, search.best), searching)

    start = _Search(jnp.ones((), free.dtype), free, promise > rounding)
    return jax.lax.while_loop(lambda search: search.searching.any(), shorter, start).best


def improve(part: Any, objective: Callable[[Any], Array], blocks: int, kinks: Array | None = None) -> Any:
    """The part after one step. Its parameters' leading axes, and the objective, fall into `blocks`."""
    free, unpack = pack(unconstrain(part), blocks)
    moved = newton_step(lambda free: objective(constrain(part, unpack(free))).ravel(), free, kinks)
    return constrain(part, unpack(moved))
