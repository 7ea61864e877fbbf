"""The forward recursion, written once for two arithmetics, and run in blocks that bound its memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxregime.kernels.arithmetic import (
    SHORT_AXIS,
    finite_log,
    fold_sum,
    is_log_zero,
    is_short_reduction,
    long_sum,
    row_max,
    row_sum,
    safe_divide,
    safe_log,
)
from jaxregime.kernels.execution import single_kernel
from jaxregime.kernels.semi_markov.spells import Moves, Rows, Spells, chosen

_CELLS_IN_BLOCK = 2**19


class Arithmetic(NamedTuple):
    """How weights are held."""

    from_log: Callable[[Array], Array]
    to_log: Callable[[Array], Array]
    times: Callable[[Array, Array], Array]
    inverse: Callable[[Array], Array]
    plus: Callable[[Array, Array], Array]
    total: Callable[[Array], Array]  # over the last axis
    share: Callable[[Array, Array], Array]  # of a part in a whole, as a plain probability


SCALED = Arithmetic(jnp.exp, safe_log, jnp.multiply, jnp.reciprocal, jnp.add, fold_sum, safe_divide)
LOGS = Arithmetic(
    from_log=finite_log,
    to_log=lambda x: jnp.where(is_log_zero(x), -jnp.inf, x),
    times=lambda x, y: finite_log(x + y),
    inverse=jnp.negative,
    plus=jnp.logaddexp,
    total=lambda x: jax.nn.logsumexp(x, axis=-1),
    share=lambda part, whole: jnp.exp(part - whole),
)


class Flows(NamedTuple):
    """The weight of each move out of a row."""

    stays: Float[Array, "Z K D"]
    leaves: Float[Array, "Z K D"]
    exits: Float[Array, "Z K"]  # `leaves`, over all ages
    jumps: Float[Array, "Z K K"]
    following: Float[Array, "K D"]  # where they all arrive


class Summary(NamedTuple):
    log_predictive: Float[Array, " T"]
    filtered: Float[Array, "T K"]
    doubt: Float[Array, ""]  # roughly, the most by which lumping the old ages changes the log likelihood
    trusted: Bool[Array, ""]  # underflow cannot have mattered


class Recursion(NamedTuple):
    """A chain in one arithmetic, with its rows cut into blocks: [blocks, rows of a block, ...]."""

    arithmetic: Arithmetic
    initial: Float[Array, "K D"]
    moves: Moves
    blocks: Rows
    shift: Float[Array, " T"]  # taken out of each row's log emissions

    def to_blocks(self, x: Array) -> Array:
        return _cut(x, self.blocks.valid.shape, 0)

    def to_rows(self, x: Array) -> Array:
        return lax.collapse(x, 0, 2)[: len(self.shift)]

    def run(self, loop: Callable[..., Any], start: Array, *arrays: Any) -> Any:
        states, levels = len(self.initial), 1 if self.blocks.driver is None else len(self.moves.jump)
        if (
            self.arithmetic is LOGS
            or levels > SHORT_AXIS
            or not is_short_reduction(states, levels * states**2)
        ):
            return loop(start, *arrays)
        return single_kernel(loop, start, *arrays, states=states, steps=self.blocks.valid.shape[1])


def _cut(x: Array, shape: tuple[int, ...], fill: int) -> Array:
    spare = jnp.full((math.prod(shape) - len(x), *x.shape[1:]), fill, x.dtype)
    return jnp.concatenate([x, spare]).reshape(*shape, *x.shape[1:])


def _possible(spells: Spells) -> Bool[Array, " K"]:
    """False for a regime that is padding."""
    entered = (spells.log_moves.jump > -jnp.inf).any(axis=(0, 1))
    return entered | (spells.log_initial > -jnp.inf).any(axis=1)


def prepare(spells: Spells, arithmetic: Arithmetic) -> Recursion:
    rows, count = spells.rows, len(spells.first)
    log_emission = jnp.where(_possible(spells)[None], rows.emission, -jnp.inf)
    shift = lax.stop_gradient(finite_log(row_max(log_emission)))
    initial, moves, emission, driver = jax.tree.map(
        arithmetic.from_log,
        (spells.log_initial, spells.log_moves, log_emission - shift[:, None], rows.driver),
    )
    blocks = -(-count // max(_CELLS_IN_BLOCK // initial.size, math.isqrt(count)))
    shape = (blocks, -(-count // blocks))
    cut = jax.tree.map(lambda x: _cut(x, shape, 1), rows._replace(emission=emission, driver=driver))
    cut = cut._replace(
        valid=_cut(rows.valid, shape, 0), choice=jax.tree.map(lambda x: _cut(x, shape, 0), rows.choice)
    )
    return Recursion(arithmetic, initial, moves, cut, shift)


def flows(arithmetic: Arithmetic, moves: Moves, predicted: Array, factor: Array, row: Rows) -> Flows:
    """The moves out of one row, whose states weigh `predicted`, [K, D], times `factor`, [K]."""
    times, total = arithmetic.times, arithmetic.total
    stay, leave, jump = chosen(moves, row)
    factor = factor[None] if row.driver is None else times(factor[None], row.driver)
    leaving = times(predicted[None], leave)
    exits = times(total(leaving), factor)
    jumps = times(exits[..., None], jump)
    stays = times(times(predicted[None], stay), factor[..., None])
    born, older = total(jumps.reshape(-1, jumps.shape[-1]).T), total(jnp.moveaxis(stays, 0, -1))
    oldest = arithmetic.plus(older[:, -2:-1], older[:, -1:])
    following = jnp.concatenate([born[:, None], older[:, :-2], oldest], axis=1)
    return Flows(stays, times(leaving, factor[..., None]), exits, jumps, following)


def _weigh(arithmetic: Arithmetic, by_regime: Array, emission: Array) -> tuple[Array, Array, Array]:
    """The factor that makes each regime's prediction filtered, each regime's weight, and their total."""
    joint = arithmetic.times(by_regime, emission)
    mass = arithmetic.total(joint)
    return arithmetic.times(emission, arithmetic.inverse(mass)[..., None]), joint, mass


class Block(NamedTuple):
    """p(regime, age | earlier rows) for a block of rows, and the factor that takes in the row itself."""

    rows: Rows
    predicted: Float[Array, "B K D"]
    factor: Float[Array, "B K"]
    regimes: Float[Array, "B K"]  # filtered, as plain probabilities
    mass: Float[Array, " B"]
    exits: Float[Array, "B K"]  # the filtered weight that leaves each regime
    oldest_exits: Float[Array, "B K"]  # the part of it from the lumped age

    def filtered(self, arithmetic: Arithmetic) -> Float[Array, "B K D"]:
        weights = arithmetic.times(self.predicted, self.factor[..., None])
        return arithmetic.share(weights, arithmetic.from_log(jnp.zeros((), weights.dtype)))


def advance(recursion: Recursion, predicted: Float[Array, "K D"], rows: Rows) -> tuple[Array, Block]:
    """Run over one block. The first result is the prediction for the row after it."""
    arithmetic = recursion.arithmetic

    def loop(predicted: Array, initial: Array, moves: Moves, rows: Rows) -> tuple[Array, tuple]:
        def step(predicted: Array, row: Rows) -> tuple[Array, tuple]:
            by_regime = arithmetic.total(predicted)
            moved = flows(arithmetic, moves, predicted, _weigh(arithmetic, by_regime, row.emission)[0], row)
            exits = (arithmetic.total(moved.exits.T), arithmetic.total(moved.leaves[..., -1].T))
            return jnp.where(row.end, initial, moved.following), (predicted, jnp.stack([by_regime, *exits]))

        return lax.scan(step, predicted, rows)

    beyond, (predictions, totals) = recursion.run(loop, predicted, recursion.initial, recursion.moves, rows)
    by_regime, exits, oldest = jnp.unstack(totals, axis=1)
    factor, joint, mass = _weigh(arithmetic, by_regime, rows.emission)
    return beyond, Block(
        rows, predictions, factor, arithmetic.share(joint, mass[:, None]), mass, exits, oldest
    )


def _underflow_was_harmless(recursion: Recursion, factor: Array, mass: Array, outflow: Array) -> Array:
    """Weight that was lost grows no faster than if it never left, and must stay far below each outflow."""
    rows = jax.tree.map(recursion.to_rows, recursion.blocks)

    def grow(lost: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        lost = jnp.maximum(lost * row[0], row[1])
        return lost, lost

    newly = jnp.maximum(factor, 1 / mass[:, None])
    _, lost = lax.scan(grow, newly[0], (jnp.where(rows.restart[:, None], 0, factor), newly))
    harmless = lost * float(jnp.finfo(lost.dtype).tiny) ** 0.7 <= outflow
    return (harmless | ~rows.valid[:, None]).all()


def run_forward(
    spells: Spells,
    recursion: Recursion,
    visit: Callable[[Any, Array, Block], tuple[Any, Any]] = lambda *_: (None, None),
    memory: Any = None,
) -> tuple[Summary, Any, Any]:
    """Filter. `visit(memory, the block's number, block)` gives a new memory, and a result to be stacked."""
    arithmetic = recursion.arithmetic

    def in_block(carry: tuple[Array, Any], given: tuple[Array, Rows]) -> tuple[tuple, tuple]:
        beyond, block = advance(recursion, carry[0], given[1])
        memory, result = visit(carry[1], given[0], block)
        return (beyond, memory), (block[2:], result)

    numbered = (jnp.arange(len(recursion.blocks.valid)), recursion.blocks)
    (_, memory), (by_row, results) = lax.scan(in_block, (recursion.initial, memory), numbered)
    factor, filtered, mass, exits, oldest_exits = map(recursion.to_rows, by_row)
    trusted = jnp.array(True)
    if arithmetic is SCALED:
        ending = (spells.log_moves.leave > -jnp.inf).any(axis=(0, 2))
        outflow = jnp.where(ending[None], exits, jnp.where(_possible(spells)[None], filtered, jnp.inf))
        trusted = _underflow_was_harmless(recursion, factor, mass, outflow)
    log_predictive = jnp.where(spells.valid, arithmetic.to_log(mass) + recursion.shift, 0)
    # Whatever follows an exit is in doubt by the lumped age's share of it, however unlikely the exit is now.
    counted = spells.valid[:, None] & (arithmetic.to_log(exits) > -jnp.inf)
    if (
        len(spells.log_moves.stay) == 1
    ):  # without Z, a first spell is lumped exactly until a later one could be
        counted &= (spells.positions >= spells.ages - 1)[:, None]
    doubt = lax.stop_gradient(
        row_sum(
            long_sum(jnp.where(counted, arithmetic.share(oldest_exits, exits), 0).T) * spells.log_moves.drift
        )
    )
    return (
        Summary(jnp.where(is_log_zero(log_predictive), -jnp.inf, log_predictive), filtered, doubt, trusted),
        memory,
        results,
    )


def run_backward(
    spells: Spells, recursion: Recursion, visit: Callable[[Any, Array, Block], tuple[Any, Any]], memory: Any
) -> tuple[Summary, Any, Any]:
    """`run_forward`, but blocks are visited last first. If there are several, each is filtered twice."""
    if len(recursion.blocks.valid) == 1:
        return run_forward(spells, recursion, visit, memory)

    def in_block(memory: Any, given: tuple[Array, Array, Rows]) -> tuple[Any, Any]:
        return visit(memory, given[0], advance(recursion, *given[1:])[1])

    summary, _, edges = run_forward(spells, recursion, lambda _, __, block: (None, block.predicted[0]))
    return summary, *lax.scan(
        in_block, memory, (jnp.arange(len(edges)), edges, recursion.blocks), reverse=True
    )
