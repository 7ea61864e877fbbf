"""The forward and backward messages, scaled, from one recursion.

A step waits for the one before, which leaves most of a processor idle when there are few states. The
rows are then cut into blocks that run side by side, each in its own lane. Multiplying out each block
first gives the exact message at its edge.
"""

import os
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import add_all, contract
from jaxregime.kernels.chain import pick, pick_rows
from jaxregime.kernels.execution import MOST_UNROLLED_STATES, single_kernel

# Multiplying out a block costs K times as much as a sweep, so it pays only for few states.
MOST_STATES_IN_LANES = int(os.environ.get("MS", 4))
LANES = int(os.environ.get("LANES", 32))
SHORTEST_BLOCK = 4


class _Steps(NamedTuple):
    """L steps in each of B lanes."""

    evidence: Float[Array, "L K B"]
    cuts: Bool[Array, "L B"]  # the step leaves its series
    picks: Int[Array, " L"] | None = None


def _move(joint: Float[Array, "R K B"], transition: Array, cut: Array, choice: Array | None) -> Array:
    """Carry R messages, which share one scale, over a transition. Across a cut they become flat."""
    states = joint.shape[1]
    if states <= MOST_UNROLLED_STATES:
        origins = [joint[:, i : i + 1] for i in range(states)]
        rows = pick_rows(transition, choice)
        mass = add_all(origins)
        moved = add_all([origin * row[None, :, None] for origin, row in zip(origins, rows, strict=True)])
    else:
        mass = joint.sum(axis=1, keepdims=True)
        moved = contract("rib,ij->rjb", joint, pick(transition, choice))
    total = add_all([mass[r : r + 1] for r in range(len(mass))])
    return jnp.where(cut[None, None], mass, moved) * (1 / total)


def _sweep(start: Float[Array, "R K B"], transition: Array, steps: _Steps, *, reverse: bool) -> Array:
    """The message that reaches each step or, for several starts, only those that leave the last."""
    keep_all = len(start) == 1

    def loop(start: Array, transition: Array, steps: _Steps) -> Array:
        def step(message: Array, row: _Steps) -> tuple[Array, Array | None]:
            moved = _move(message * row.evidence[None], transition, row.cuts, row.picks)
            return moved, message[0] if keep_all else None

        last, messages = lax.scan(step, start, steps, reverse=reverse)
        return messages if keep_all else last

    return single_kernel(loop, states=start.shape[1])(start, transition.mT if reverse else transition, steps)


def _block_edges(transition: Array, into: _Steps) -> tuple[Float[Array, "1 K B"], Float[Array, "1 K B"]]:
    """The forward message at each block's first row and the backward message at its last."""
    _, states, lanes = into.evidence.shape
    ones = jnp.ones((lanes, states, 1), transition.dtype)
    identity = jnp.broadcast_to(jnp.eye(states, dtype=transition.dtype)[..., None], (states, states, lanes))
    products = _sweep(identity, transition, into, reverse=True).T
    blocks = _Steps(ones, jnp.zeros((lanes, 1), bool), jnp.arange(lanes, dtype=jnp.int32))
    before, after = (_sweep(ones[:1], products, blocks, reverse=back).T for back in (False, True))
    return _move(before, transition, into.cuts[0], None), after


def messages(
    transition: Float[Array, "*Z K K"],
    picks: Int[Array, " T"] | None,
    evidence: Float[Array, "T K"],
    restarts: Bool[Array, " T"],
) -> tuple[Float[Array, "T K"], Float[Array, "T K"]]:
    """p(state t | earlier rows), which is one at a restart, and p(later rows | state t) up to a factor."""
    rows, states = evidence.shape
    in_lanes = picks is None and 1 < states <= MOST_STATES_IN_LANES and rows >= LANES * SHORTEST_BLOCK
    lanes = LANES if in_lanes else 1

    def to_lanes(x: Array) -> Array:
        x = jnp.pad(x, [(0, -rows % lanes)] + [(0, 0)] * (x.ndim - 1), constant_values=1)
        return jnp.moveaxis(x.reshape(lanes, -1, *x.shape[1:]), 0, -1)

    def from_lanes(x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0).reshape(-1, states)[:rows]

    evidence = to_lanes(evidence)
    out_of = _Steps(evidence, to_lanes(jnp.roll(restarts, -1)), picks)
    into = _Steps(evidence, to_lanes(restarts), None if picks is None else jnp.roll(picks, 1))
    flat = jnp.ones((1, states, 1), evidence.dtype)
    first, last = _block_edges(transition, into) if in_lanes else (flat, flat)
    forward = _sweep(first, transition, out_of, reverse=False)
    backward = _sweep(last, transition, into, reverse=True)
    return from_lanes(forward), from_lanes(backward)
