"""The scaled forward and backward recursions, over L steps in each of B lanes.

A step waits for the one before, which leaves most of a processor idle when there are few states. The rows
are then cut into blocks that run side by side, each in its own lane. Multiplying out each block first gives
the exact message at its edges.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import SHORT_AXIS, add_all, add_at, contract, normalise, row_sum
from jaxregime.kernels.chain import pick, pick_rows
from jaxregime.kernels.execution import MOST_UNROLLED_STATES, single_kernel

_SHORTEST_HEAD, _LONGEST_HEAD = 64, 2048
_ROUNDINGS = 32


class Steps(NamedTuple):
    evidence: Float[Array, "L K B"]
    ends: Bool[Array, "L B"]
    picks: Int[Array, " L"] | None = None

    def run(self, loop: Callable[..., Any], *arrays: Any) -> Any:
        return single_kernel(loop, *arrays, states=self.evidence.shape[1], steps=len(self.evidence))


class Edges(NamedTuple):
    """The messages between some rows and those around them. Ones, where there are no others."""

    predicted: Float[Array, "K B"]  # which goes forward
    ahead: Float[Array, "K B"]  # which goes backward: a first row's evidence times its `later`


class Sweep(NamedTuple):
    joint: Float[Array, "L K B"]  # p(state t, row t | earlier rows), in the scale of the evidence
    later: Float[Array, "L K B"]  # p(later rows | state t), scaled so that joint * later is smoothed
    pairs: Float[Array, "*Z K K"] | None  # the expected moves, divided by their probabilities
    predicted: Float[Array, "K 1"]  # for the row after these


def _states(message: Float[Array, "*R K B"]) -> list[Float[Array, "*R 1 B"]]:
    return [message[..., state : state + 1, :] for state in range(message.shape[-2])]


def total(message: Float[Array, "*R K B"]) -> Float[Array, "*R 1 B"]:
    if message.shape[-2] > MOST_UNROLLED_STATES:
        return message.sum(axis=-2, keepdims=True)
    return add_all(_states(message))


def _move(message: Float[Array, "*R K B"], transition: Array, choice: Array | None) -> Float[Array, "*R K B"]:
    # Picking a matrix for a product copies it, so written-out terms stay ahead for longer.
    if message.shape[-2] > (2 * SHORT_AXIS if choice is None else MOST_UNROLLED_STATES):
        return contract("i,ij->j", message[:, 0], pick(transition, choice))[:, None]
    shape = (1,) * (message.ndim - 2) + (-1, 1)
    rows = zip(_states(message), pick_rows(transition, choice), strict=True)
    return add_all([origin * row.reshape(shape) for origin, row in rows])


def _forward(predicted: Float[Array, "K B"], transition: Array, steps: Steps) -> tuple[Array, Array]:
    def step(predicted: Array, row: Steps) -> tuple[Array, Array]:
        joint = predicted * row.evidence
        return jnp.where(row.ends[None], 1, _move(joint, transition, row.picks) * (1 / total(joint))), joint

    return lax.scan(step, predicted, steps)


def _backward(
    ahead: Float[Array, "K B"],
    transposed: Array,
    steps: Steps,
    before: tuple,
    joint: Array,
    pairs: Array | None,
) -> tuple[Array, Array | None]:
    def moved(ahead: Array, ends: Array, choice: Array | None) -> Array:
        return jnp.where(ends[None], 1, _move(ahead, transposed, choice))

    # A step hands on the next one's message. Else XLA would work it out again for each of its uses.
    def step(carry: tuple, given: tuple[Steps, tuple, Array]) -> tuple[tuple, Array]:
        (later, ahead, pairs), (row, before, joint) = carry, given
        scale = 1 / total(joint * later)
        if pairs is not None:
            pairs = add_at(
                pairs, row.picks, joint[:, None] * jnp.where(row.ends[None], 0, ahead * scale)[None]
            )
        ahead = row.evidence * (later * scale)
        return (moved(ahead, *before), ahead, pairs), later * scale

    last = moved(ahead, *jax.tree.map(lambda x: x[-1], steps[1:]))
    (*_, pairs), later = lax.scan(step, (last, ahead, pairs), (steps, before, joint), reverse=True)
    return later, pairs


def _multiply_out(
    identity: Float[Array, "K K B"], transposed: Float[Array, "K K"], steps: Steps
) -> Float[Array, "K K B"]:
    """Each lane's product of diag(evidence) A over its steps, transposed and up to a factor."""

    def step(product: Array, row: Steps) -> tuple[Array, None]:
        mass = total(product)
        moved = jnp.where(row.ends[None, None], mass, _move(product, transposed, None))
        return moved * (row.evidence / total(mass[:, 0]))[None], None

    return lax.scan(step, identity, steps, reverse=True)[0]


def _products(transition: Float[Array, "K K"], steps: Steps) -> Float[Array, "B K K"]:
    _, states, lanes = steps.evidence.shape
    identity = jnp.broadcast_to(jnp.eye(states, dtype=transition.dtype)[..., None], (states, states, lanes))
    return steps.run(_multiply_out, identity, transition.T, steps).T


def _have_rank_one(products: Float[Array, "B K K"]) -> Bool[Array, ""]:
    rank_one = row_sum(products)[:, :, None] * normalise(row_sum(products, axis=1))[:, None, :]
    return (jnp.abs(products - rank_one) <= _ROUNDINGS * jnp.finfo(products.dtype).eps * rank_one).all()


def _block_products(transition: Float[Array, "K K"], steps: Steps) -> Float[Array, "B K K"]:
    """A chain forgets. If the products of a block's head and tail have rank one, the middle only scales."""
    if (rows := min(len(steps.evidence) // 8, _LONGEST_HEAD)) < _SHORTEST_HEAD:
        return _products(transition, steps)
    parts = _products(transition, jax.tree.map(lambda x: jnp.concatenate([x[:rows], x[-rows:]], -1), steps))
    (heads, _), (_, tails) = jnp.split(row_sum(parts), 2), jnp.split(row_sum(parts, axis=1), 2)
    joined = normalise(heads)[:, :, None] * normalise(tails)[:, None, :]
    return lax.cond(_have_rank_one(parts), lambda: joined, lambda: _products(transition, steps))


def _sweep_from(edges: Edges, transition: Array, steps: Steps, *, with_pairs: bool) -> Sweep:
    first, last = edges
    lanes = first.shape[1]
    beyond, joint = steps.run(_forward, first, transition, steps)
    if lanes > 1:  # the edges gave each later lane's first prediction only up to a factor
        joint = joint.at[0].multiply(total(jnp.hstack([first[:, :1], beyond[:, :-1]])) / total(first))
    pairs = jnp.zeros((*transition.shape, lanes), transition.dtype) if with_pairs else None
    before = jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), steps[1:])
    later, pairs = steps.run(_backward, last, transition.mT, steps, before, joint, pairs)
    return Sweep(joint, later, None if pairs is None else pairs.sum(axis=-1), beyond[:, -1:])


def _sweep_blocks(transition: Float[Array, "K K"], steps: Steps, outer: Edges) -> Sweep:
    """The blocks form a short chain of their own."""
    _, states, lanes = steps.evidence.shape
    flat = jnp.ones((lanes, states, 1), transition.dtype)
    blocks = Steps(flat, jnp.zeros((lanes, 1), bool), jnp.arange(lanes, dtype=jnp.int32))
    return _sweep_from(outer, _block_products(transition, steps), blocks, with_pairs=False)


def ahead_of(
    transition: Float[Array, "K K"], steps: Steps, ahead: Float[Array, "K 1"]
) -> Float[Array, "K 1"]:
    """The message to the rows before these, from that of the rows after them."""
    return _sweep_blocks(transition, steps, Edges(jnp.ones_like(ahead), ahead)).later[0]


def ahead_of_head(
    transition: Float[Array, "K K"], head: Steps
) -> tuple[Float[Array, "K 1"], Bool[Array, ""]]:
    """`ahead_of` some rows in one lane, and whether it is the same whatever follows them."""
    product = _products(transition, head)
    return row_sum(product).T, _have_rank_one(product)


def sweep(transition: Float[Array, "*Z K K"], steps: Steps, edges: Edges, *, with_pairs: bool) -> Sweep:
    """Both recursions, from the messages around all lanes. Several lanes need a constant transition."""
    if steps.evidence.shape[-1] > 1:
        inner = _sweep_blocks(transition, steps, edges)
        edges = Edges(inner.joint[..., 0].T, jnp.hstack([inner.later[1:, :, 0].T, edges.ahead]))
    return _sweep_from(edges, transition, steps, with_pairs=with_pairs)
