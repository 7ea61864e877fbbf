"""Forward-backward on scaled probabilities: fast, and able to tell when underflow may have mattered.

Underflow loses at most the smallest normal number from an entry. If every prediction stays far above that,
the loss is below rounding error. Each function returns its result and whether that held.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels import parallel_sweeps
from jaxregime.kernels.arithmetic import SHORT_AXIS, cross_sum, finite_shift, long_sum, row_max, row_sum
from jaxregime.kernels.chain import Chain, Filtered, Smoothed
from jaxregime.kernels.execution import on_flat, stored
from jaxregime.kernels.layouts import Layout, inner_rows, is_in_threads, layout_of, padded_rows, piece_length
from jaxregime.kernels.special import log
from jaxregime.kernels.sweeps import Edges, Steps, ahead_of, ahead_of_head, sweep

_PADDING = 0b111  # as flags
_HEADS_IN_PIECE = 56  # a head is about a thousand rows, in which most chains forget their start


def _flags(chain: Chain) -> Int[Array, " T"]:
    """`valid`, `restarts` and `ends` travel as one array, since a change of layout is dear."""
    return (1 * ~chain.valid + 2 * chain.restarts + 4 * chain.ends).astype(jnp.int32)


def _sums_pairs_in_loop(chain: Chain, layout: Layout) -> bool:
    """That is cheapest for few states, as long as a running sum stays precise."""
    per_row = chain.log_transition.ndim == 3 and chain.choices is None
    precise = layout.steps * jnp.finfo(chain.log_emission.dtype).eps < 1e-3
    return len(chain.log_initial) <= SHORT_AXIS and precise and not per_row


def _sum_pairs(chain: Chain, origin: Float[Array, "T K"], target: Float[Array, "T K"]) -> Array:
    """Add up outer products, apart for each transition matrix."""
    if chain.log_transition.ndim == 2:
        return cross_sum(origin, target)
    if chain.choices is None:
        return origin[:, :, None] * target[:, None, :]
    chosen = jax.nn.one_hot(chain.choices, len(chain.log_transition), dtype=origin.dtype)
    by_level = (chosen[:, :, None] * origin[:, None, :]).reshape(len(origin), -1)
    return cross_sum(by_level, target).reshape(chain.log_transition.shape)


class _Outcome(NamedTuple):
    """XLA drops the backward sweep where only the filter is used. The likelihood is NaN if in doubt."""

    filtered: Filtered
    smoothed: Smoothed


class _Piece(NamedTuple):
    """Some or all of a chain's rows, in lanes."""

    layout: Layout
    steps: Steps
    shift: Float[Array, "L 1 B"]  # the log of the evidence's scale
    valid: Bool[Array, "L 1 B"]
    restarts: Bool[Array, "L 1 B"]


def _piece(
    chain: Chain, layout: Layout, log_emission: Float[Array, "T K"], flags: Int[Array, " T"]
) -> _Piece:
    flags = layout.to_lanes(flags, _PADDING)[:, None]
    valid, restarts, ends = flags & 1 == 0, flags & 2 > 0, flags & 4 > 0
    # A state that nothing moves into, such as padding, must not set the scale.
    never_entered = jnp.isneginf(chain.log_transition).reshape(-1, len(chain.log_initial)).all(axis=0)
    at_start, afterwards = (
        chain.log_initial[None, :, None],
        jnp.where(never_entered, -jnp.inf, 0)[None, :, None],
    )
    log_evidence = jnp.where(valid, layout.to_lanes(log_emission, 0), 0)
    log_evidence += jnp.where(restarts, at_start, afterwards)
    shift = stored(finite_shift(row_max(log_evidence, axis=1))[:, None])
    evidence = on_flat(jnp.exp, log_evidence - shift)
    picks = (
        layout.to_lanes(chain.picks, 0) if chain.picks is not None and is_in_threads(chain) else chain.picks
    )
    return _Piece(layout, Steps(evidence, ends[:, 0], picks), shift, valid, restarts)


def _run_piece(chain: Chain, piece: _Piece, edges: Edges) -> tuple[Float[Array, "K 1"], _Outcome]:
    """The prediction for the row after the piece, and the results for its own."""
    (layout, steps, shift, valid, restarts), transition = piece, jnp.exp(chain.log_transition)
    joint, later, pairs, predicted = (
        parallel_sweeps.sweep(transition, steps, with_pairs=chain.picks is None)
        if is_in_threads(chain)
        else sweep(transition, steps, edges, with_pairs=_sums_pairs_in_loop(chain, layout))
    )
    mass = row_sum(joint, axis=1)[:, None]
    filtered = layout.to_rows(joint * stored(1 / mass))
    smoothed = layout.to_rows(stored(jnp.where(valid, joint * later, 0)))
    if pairs is None:
        ahead = layout.to_rows(jnp.where(restarts, 0, steps.evidence * later))
        pairs = _sum_pairs(chain, filtered, jnp.roll(ahead, -1, axis=0))

    # The smallest normal number over this floor is still far below the floor's own rounding error.
    floor = float(jnp.finfo(mass.dtype).tiny) ** 0.4 * jnp.maximum(transition.max(), 1)
    doubtful = row_max(~(joint >= floor * steps.evidence), axis=1) | ~(mass[:, 0] >= floor)
    log_predictive = jnp.where(doubtful, jnp.nan, jnp.where(valid, log(mass) + shift, 0)[:, 0])
    total = long_sum(stored(log_predictive).ravel())
    return predicted, _Outcome(
        Filtered(total, layout.to_rows(log_predictive), filtered),
        Smoothed(total, filtered, smoothed, transition * pairs),
    )


def _run(chain: Chain) -> _Outcome:
    """A long chain runs a piece at a time, once a pass backwards has found the message that ends each."""
    (count, states), rows = chain.log_emission.shape, (chain.log_emission, _flags(chain))
    flat, length = jnp.ones((states, 1), chain.log_emission.dtype), piece_length(chain)
    layout, head = layout_of(chain, length), length // _HEADS_IN_PIECE
    if length == count:
        return _run_piece(chain, _piece(chain, layout, *rows), Edges(flat, flat))[1]

    def piece_at(start: Array) -> _Piece:
        return _piece(chain, layout, *padded_rows(rows, (0, _PADDING), start, length))

    def joined(x: Array) -> Array:
        return x.reshape(-1, *x.shape[2:])[:count]

    def backward(ahead: Array, start: Array) -> tuple[Array, Array]:
        """A chain forgets, so a piece's first rows usually settle the message."""
        transition = jnp.exp(chain.log_transition)
        first = _piece(chain, Layout(head, head, 1), *inner_rows(rows, start, head))
        quick, is_settled = ahead_of_head(transition, first.steps)
        is_settled &= start + head <= count

        def from_all_rows() -> Array:
            return ahead_of(transition, piece_at(start).steps, ahead)

        return jax.lax.cond(is_settled, lambda: quick, from_all_rows), ahead

    def forward(predicted: Array, given: tuple) -> tuple[Array, tuple]:
        predicted, outcome = _run_piece(chain, piece_at(given[0]), Edges(predicted, given[1]))
        return predicted, (*outcome.filtered, *outcome.smoothed[2:])

    starts = jnp.arange(0, count, length)
    _, ends = jax.lax.scan(backward, flat, starts, reverse=True)
    _, (totals, log_predictive, filtered, smoothed, moves) = jax.lax.scan(forward, flat, (starts, ends))
    return _Outcome(
        Filtered(totals.sum(), joined(log_predictive), joined(filtered)),
        Smoothed(totals.sum(), joined(filtered), joined(smoothed), moves.sum(axis=0)),
    )


def run_filter(chain: Chain) -> tuple[Filtered, Bool[Array, ""]]:
    result = _run(chain).filtered
    return result, ~jnp.isnan(result.log_likelihood)


def run_smoother(chain: Chain) -> tuple[Smoothed, Bool[Array, ""]]:
    result = _run(chain).smoothed
    return result, ~jnp.isnan(result.log_likelihood)
