"""Forward-backward on scaled probabilities: fast, and able to tell when underflow may have mattered.

Underflow loses at most the smallest normal number from an entry. If every prediction stays far above that,
the loss is below rounding error. Each function returns its result and whether that held.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import SHORT_AXIS, cross_sum, finite_shift, long_sum, row_max, row_sum
from jaxregime.kernels.chain import Chain, Filtered, Smoothed
from jaxregime.kernels.execution import on_flat, stored
from jaxregime.kernels.special import log
from jaxregime.kernels.sweeps import Edges, Steps, sweep

# Multiplying out a block costs K times as much as a sweep, so it pays only for few states.
MOST_STATES_IN_LANES = 4
# Strides that are powers of two would crowd the cache, so this is not one, and blocks have an odd length.
LANES = 56
SHORTEST_BLOCK = 4
_PIECE_ROWS, _FEWEST_PIECES = 2**16, 4  # a piece's working arrays stay in the cache
_PADDING = 0b111  # as flags


class _Layout(NamedTuple):
    """Between [T, ...] and [L, ..., B], in which each lane holds a block of consecutive rows."""

    rows: int
    lanes: int

    @property
    def steps(self) -> int:
        return self.rows if self.lanes == 1 else -(-self.rows // self.lanes) | 1

    def to_lanes(self, x: Array, fill: int) -> Array:
        if self.lanes == 1:
            return stored(x)[..., None]
        spare = jnp.full((self.steps * self.lanes - self.rows, *x.shape[1:]), fill, x.dtype)
        blocks = jnp.concatenate([stored(x), spare]).reshape(self.lanes, -1, *x.shape[1:])
        return stored(jnp.moveaxis(blocks, 0, -1))

    def to_rows(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:-1])[: self.rows]


def _layout(chain: Chain) -> _Layout:
    rows, states = chain.log_emission.shape
    pays = chain.picks is None and states <= MOST_STATES_IN_LANES and rows >= LANES * SHORTEST_BLOCK
    return _Layout(rows, LANES if pays else 1)


def _flags(chain: Chain) -> Int[Array, " T"]:
    """`valid`, `restarts` and `ends` travel as one array, since a change of layout is dear."""
    return (1 * ~chain.valid + 2 * chain.restarts + 4 * chain.ends).astype(jnp.int32)


def _sums_pairs_in_loop(chain: Chain, layout: _Layout) -> bool:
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
    """XLA drops the backward sweep where only the filter is used."""

    filtered: Filtered
    smoothed: Smoothed
    trusted: Bool[Array, ""]


def _run_piece(chain: Chain, rows: tuple[Array, Array], edges: Edges) -> tuple[_Outcome, Edges]:
    """`rows` holds the log emissions and the flags of some or all of the chain's rows."""
    layout, transition = _layout(chain)._replace(rows=len(rows[0])), jnp.exp(chain.log_transition)
    flags = layout.to_lanes(rows[1], _PADDING)[:, None]
    valid, restarts, ends = flags & 1 == 0, flags & 2 > 0, flags & 4 > 0
    # A state that nothing moves into, such as padding, must not set the scale.
    never_entered = jnp.isneginf(chain.log_transition).reshape(-1, transition.shape[-1]).all(axis=0)
    at_start, afterwards = (
        chain.log_initial[None, :, None],
        jnp.where(never_entered, -jnp.inf, 0)[None, :, None],
    )
    log_evidence = jnp.where(valid, layout.to_lanes(rows[0], 0), 0)
    log_evidence += jnp.where(restarts, at_start, afterwards)
    shift = stored(finite_shift(row_max(log_evidence, axis=1))[:, None])
    evidence = on_flat(jnp.exp, log_evidence - shift)

    steps = Steps(evidence, ends[:, 0], chain.picks)
    joint, later, pairs, passed_on = sweep(
        transition, steps, edges, with_pairs=_sums_pairs_in_loop(chain, layout)
    )
    mass = row_sum(joint, axis=1)[:, None]
    log_predictive = jnp.where(valid, log(mass) + shift, 0)[:, 0]
    filtered = layout.to_rows(joint * stored(1 / mass))
    smoothed = layout.to_rows(stored(jnp.where(valid, joint * later, 0)))
    if pairs is None:
        ahead = layout.to_rows(jnp.where(restarts, 0, evidence * later))
        pairs = _sum_pairs(chain, filtered, jnp.roll(ahead, -1, axis=0))

    # The smallest normal number over this floor is still far below the floor's own rounding error.
    floor = float(jnp.finfo(mass.dtype).tiny) ** 0.4
    doubtful = row_max(~(joint >= floor * evidence), axis=1) | ~(mass[:, 0] >= floor)
    total = long_sum(stored(log_predictive).ravel())
    outcome = _Outcome(
        Filtered(total, layout.to_rows(log_predictive), filtered),
        Smoothed(total, filtered, smoothed, transition * pairs),
        long_sum(stored(doubtful.astype(mass.dtype)).ravel()) == 0,
    )
    return outcome, passed_on


def _run(chain: Chain) -> _Outcome:
    """A long chain is filtered a piece at a time, and each piece is filtered again on the way back."""
    (count, states), rows = chain.log_emission.shape, (chain.log_emission, _flags(chain))
    flat, pieces = jnp.ones((states, 1), chain.log_emission.dtype), -(-count // _PIECE_ROWS)
    if pieces < _FEWEST_PIECES or _layout(chain).lanes == 1:
        return _run_piece(chain, rows, Edges(flat, flat))[0]
    length = LANES * _Layout(-(-count // pieces), LANES).steps  # so that no lane ends in padding

    def piece_at(start: Array) -> tuple[Array, Array]:
        """The last piece's slice begins early, so that the whole chain is not copied to pad it."""
        early = jnp.maximum(start + length - count, 0)

        def cut(x: Array, fill: int) -> Array:
            own = jax.lax.dynamic_slice_in_dim(x, start - early, length)
            spare = jnp.full_like(own[: pieces * length - count], fill)
            return jax.lax.dynamic_slice_in_dim(stored(jnp.concatenate([own, spare])), early, length)

        return cut(rows[0], 0), cut(rows[1], _PADDING)

    def joined(x: Array) -> Array:
        return x.reshape(-1, *x.shape[2:])[:count]

    def forward(predicted: Array, start: Array) -> tuple[Array, tuple]:
        outcome, passed_on = _run_piece(chain, piece_at(start), Edges(predicted, flat))
        return passed_on.predicted, (outcome.filtered, outcome.trusted, predicted)

    def backward(ahead: Array, given: tuple) -> tuple[Array, tuple]:
        outcome, passed_on = _run_piece(chain, piece_at(given[0]), Edges(given[1], ahead))
        return passed_on.ahead, outcome.smoothed[2:]

    starts = length * jnp.arange(pieces)
    _, ((totals, log_predictive, filtered), trusted, entering) = jax.lax.scan(forward, flat, starts)
    _, (smoothed, moves) = jax.lax.scan(backward, flat, (starts, entering), reverse=True)
    return _Outcome(
        Filtered(totals.sum(), joined(log_predictive), joined(filtered)),
        Smoothed(totals.sum(), joined(filtered), joined(smoothed), moves.sum(axis=0)),
        trusted.all(),
    )


def run_filter(chain: Chain) -> tuple[Filtered, Bool[Array, ""]]:
    filtered, _, trusted = _run(chain)
    return filtered, trusted


def run_smoother(chain: Chain) -> tuple[Smoothed, Bool[Array, ""]]:
    _, smoothed, trusted = _run(chain)
    return smoothed, trusted
