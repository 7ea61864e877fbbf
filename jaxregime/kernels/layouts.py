"""How the scaled recursions cut a chain's rows into blocks that run side by side."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxregime.kernels.chain import Chain
from jaxregime.kernels.execution import parallel_in_time, stored
from jaxregime.kernels.parallel_sweeps import FUSED_STEPS

# Multiplying out a block costs K times as much as a sweep, so it pays only for few states.
_MOST_STATES_IN_LANES = 4
# Strides that are powers of two would crowd a CPU's cache, so this is not one, and blocks have an odd length.
_LANES, _SHORTEST_BLOCK = 56, 4
_PIECE_ROWS, _FEWEST_PIECES = 2**16, 4  # a piece's working arrays stay in the cache
# On an accelerator, longer blocks take more kernels, and more lanes take longer to join.
_FEWEST_KERNELS, _ROWS_PER_KERNEL = 8, 2**19


class Layout(NamedTuple):
    """Between [T, ...] and [L, ..., B], in which each lane holds a block of consecutive rows."""

    rows: int
    steps: int
    lanes: int

    def to_lanes(self, x: Array, fill: int) -> Array:
        if self.steps == self.rows and self.lanes == 1:
            return stored(x)[..., None]
        spare = jnp.full((self.steps * self.lanes - self.rows, *x.shape[1:]), fill, x.dtype)
        blocks = jnp.concatenate([stored(x), spare]).reshape(self.lanes, -1, *x.shape[1:])
        return stored(jnp.moveaxis(blocks, 0, -1))

    def to_rows(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:-1])[: self.rows]


def is_in_threads(chain: Chain) -> bool:
    """Whether each lane gets one of an accelerator's threads."""
    return parallel_in_time(states := len(chain.log_initial)) and states <= _MOST_STATES_IN_LANES


def layout_of(chain: Chain, rows: int) -> Layout:
    """For that many of the chain's rows."""
    if is_in_threads(chain):
        steps = FUSED_STEPS * max(_FEWEST_KERNELS, -(-rows // _ROWS_PER_KERNEL))
        return Layout(rows, steps, -(-rows // steps))
    is_simple = chain.picks is None and len(chain.log_initial) <= _MOST_STATES_IN_LANES
    if is_simple and rows >= _LANES * _SHORTEST_BLOCK:
        return Layout(rows, -(-rows // _LANES) | 1, _LANES)
    return Layout(rows, rows, 1)


def piece_length(chain: Chain) -> int:
    """How many rows to take at a time. Only the last piece's lanes may end in padding."""
    count = len(chain.first)
    pieces = -(-count // _PIECE_ROWS)
    _, steps, lanes = layout_of(chain, -(-count // pieces))
    return count if pieces < _FEWEST_PIECES or lanes == 1 or is_in_threads(chain) else steps * lanes


def inner_rows(arrays: tuple[Array, ...], start: Array, length: int) -> list[Array]:
    """Rows that would run past the end are taken from earlier."""
    return [lax.dynamic_slice_in_dim(x, start, length) for x in arrays]


def padded_rows(arrays: tuple[Array, ...], fills: tuple[int, ...], start: Array, length: int) -> list[Array]:
    """A piece. Only the last is padded, so that the whole chain is not copied."""
    count = len(arrays[0])
    left = count % length

    def last_rows(_: Array) -> list[Array]:
        return [
            jnp.pad(x[count - left :], [(0, length - left)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
            for x, fill in zip(arrays, fills, strict=True)
        ]

    return lax.cond(start + length > count, last_rows, lambda start: inner_rows(arrays, start, length), start)
