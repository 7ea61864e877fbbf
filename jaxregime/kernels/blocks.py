"""A recursion over time as an associative scan over blocks, for devices that do many things at once.

A row is a map from one message to the next. Each block's maps are joined, the blocks are joined by doubling,
and then every block is swept from its first message. The code has the same size for any length.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

_SHORTEST_BLOCK = 8
_MOST_BLOCKS = 2**18  # enough to fill a GPU; more only add to the doubling


def _in_lanes(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """With the blocks on the last axis, neighbouring threads read neighbouring memory."""
    return jax.vmap(function, in_axes=-1, out_axes=-1)


def join_earlier(join: Callable[[PyTree, PyTree], PyTree], maps: PyTree, blocks: int) -> PyTree:
    """Each block's map, joined to those of all the blocks before it."""

    def double(level: Array, maps: PyTree) -> PyTree:
        earlier = jnp.arange(blocks) - 2**level
        joined = _in_lanes(join)(jax.tree.map(lambda x: x.take(earlier, -1, mode="clip"), maps), maps)
        return jax.tree.map(lambda new, old: jnp.where(earlier >= 0, new, old), joined, maps)

    return lax.fori_loop(0, (blocks - 1).bit_length(), double, maps)


def scan_in_blocks(
    join: Callable[[PyTree, PyTree], PyTree],
    as_map: Callable[[PyTree], PyTree],
    first: PyTree,
    rows: PyTree,
    *,
    reverse: bool = False,
) -> PyTree:
    """The message that leaves each row, if `first` enters the first one.

    `join(a, b)` is the map a followed by the map b, and a message is a map with a single origin.
    """
    length = len(jax.tree.leaves(rows)[0])
    steps = max(_SHORTEST_BLOCK, -(-length // _MOST_BLOCKS))
    blocks = -(-length // steps)

    def to_lanes(x: Array) -> Array:
        spare = [(0, blocks * steps - length)] + [(0, 0)] * (x.ndim - 1)
        padded = jnp.pad(x[::-1] if reverse else x, spare)  # what follows the last row changes nothing
        return jnp.moveaxis(padded.reshape(blocks, steps, *x.shape[1:]), 0, -1)

    def to_rows(x: Array) -> Array:
        x = jnp.moveaxis(x, -1, 0).reshape(blocks * steps, *x.shape[1:-1])[:length]
        return x[::-1] if reverse else x

    def step(so_far: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        joined = _in_lanes(lambda so_far, row: join(so_far, as_map(row)))(so_far, row)
        return joined, joined

    lanes = jax.tree.map(to_lanes, rows)
    head, tail = (jax.tree.map(lambda x, at=at: x[at], lanes) for at in (0, slice(1, None)))
    maps, _ = lax.scan(lambda so_far, row: (step(so_far, row)[0], None), _in_lanes(as_map)(head), tail)
    leaving = _in_lanes(lambda whole: join(first, whole))(join_earlier(join, maps, blocks))
    entering = jax.tree.map(lambda a, b: jnp.concatenate([a[..., None], b[..., :-1]], -1), first, leaving)
    return jax.tree.map(to_rows, lax.scan(step, entering, lanes)[1])
