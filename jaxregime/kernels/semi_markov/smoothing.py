"""Filtering, smoothing and their derivatives. Scaled weights come first, and logs if those underflow."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import add_at, fold_sum, normalise, row_sum
from jaxregime.kernels.execution import with_fallback
from jaxregime.kernels.semi_markov import forward
from jaxregime.kernels.semi_markov.forward import LOGS, SCALED, Arithmetic, Block, Summary
from jaxregime.kernels.semi_markov.spells import Moves, Rows, Spells
from jaxregime.kernels.sharding import is_sharded, on_each_device


class Expected(NamedTuple):
    """The expected number of uses of each potential, given all rows."""

    summary: Summary
    smoothed: Float[Array, "T K"]
    starts: Float[Array, "K D"]
    moves: Moves
    driver: Float[Array, "T Z K"] | None  # on rows that a move leads out of


def in_either_arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(arithmetic, *arrays)` returns a `Summary`, or a tuple that starts with one.

    Derivatives go through logs.
    """

    def fast(*arrays: Any) -> tuple[Any, Array]:
        result = function(SCALED, *arrays)
        return result, (result if isinstance(result, Summary) else result[0]).trusted

    exact = functools.partial(function, LOGS)
    either = jax.custom_jvp(lambda *arrays: with_fallback(fast, exact)(*arrays))
    either.defjvp(functools.partial(jax.jvp, exact))
    return either


def _filter(arithmetic: Arithmetic, spells: Spells) -> Summary:
    return forward.run_forward(spells, forward.prepare(spells, arithmetic))[0]


def _step_back(arithmetic: Arithmetic, moves: Moves, later: Array, given: tuple) -> tuple[Array, Moves]:
    """Share the next row's smoothed probabilities among the moves that arrive there."""
    (row, predicted, factor), share = given, arithmetic.share
    flows = forward.flows(arithmetic, moves, predicted, factor, row)
    later = jnp.where(row.end, 0, later)

    def one_older(x: Array) -> Array:
        return jnp.concatenate([x[:, 1:], x[:, -1:]], axis=1)[None]

    jumps = share(flows.jumps, flows.following[None, None, :, 0]) * later[None, None, :, 0]
    leaves = share(flows.leaves, flows.exits[..., None]) * row_sum(jumps)[..., None]
    stays = share(flows.stays, one_older(flows.following)) * one_older(later)
    at_end = share(
        arithmetic.times(predicted, factor[:, None]), arithmetic.from_log(jnp.zeros((), later.dtype))
    )
    return jnp.where(row.end & row.valid, at_end, row_sum(stays + leaves, axis=0)), Moves(
        stays, leaves, jumps
    )


def _smooth(arithmetic: Arithmetic, spells: Spells) -> Expected:
    recursion = forward.prepare(spells, arithmetic)
    nothing = jax.tree.map(jnp.zeros_like, (spells.log_initial, spells.log_moves))

    def loop(later: Array, counts: tuple, moves: Moves, given: tuple) -> tuple:
        def step(carry: tuple, given: tuple) -> tuple[tuple, Array]:
            (later, (starts, counts)), row = carry, given[0]
            now, used = _step_back(arithmetic, moves, later, given)
            counts = jax.tree.map(lambda total, term: add_at(total, row.choice, term), counts, used)
            by_row = fold_sum(now)[None]
            if row.driver is not None:
                by_row = jnp.concatenate([by_row, fold_sum(used.stay + used.leave)])
            return (now, (starts + jnp.where(row.restart, now, 0), counts)), by_row

        return lax.scan(step, (later, counts), given, reverse=True)

    def visit(memory: tuple, _: Array, block: Block) -> tuple[tuple, Array]:
        given: tuple[Rows, Array, Array] = (block.rows, block.predicted, block.factor)
        # Each block counts from zero, which keeps float32 sums precise.
        (later, counts), by_row = recursion.run(loop, memory[0], nothing, recursion.moves, given)
        return (later, jax.tree.map(jnp.add, memory[1], counts)), by_row

    summary, (_, (starts, moves)), by_row = forward.run_backward(
        spells, recursion, visit, (nothing[0], nothing)
    )
    by_row = recursion.to_rows(by_row)
    driver = None if spells.log_driver is None else by_row[:, 1:]
    return Expected(summary, normalise(by_row[:, 0]), starts, moves, driver)


run_filter: Callable[[Spells], Summary] = in_either_arithmetic(_filter)
_run_smoother: Callable[[Spells], Expected] = in_either_arithmetic(_smooth)


def run_smoother(spells: Spells) -> Expected:
    # Tables for each row are picked by the row's number among all devices, so each device runs them all.
    if not is_sharded() or len(spells.log_moves.stay) >= len(spells.valid):
        return _run_smoother(spells)
    result_by_row = Expected._make([Summary._make([True, True, False, False]), True, False, False, True])
    return on_each_device(_run_smoother, spells, Spells._make([False, False, *[True] * 5]), result_by_row)


@jax.custom_jvp
def log_likelihood(spells: Spells) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The log likelihood, and the doubt."""
    summary = run_filter(spells)
    return summary.log_predictive.sum(), summary.doubt


@log_likelihood.defjvp
def _likelihood_derivative(primals: tuple[Spells], tangents: tuple[Spells]) -> tuple[tuple, tuple]:
    """The derivative with respect to a log potential is the expected number of times that it is used."""
    (summary, *uses), [change] = run_smoother(*primals), tangents
    changes = [change.log_emission, change.log_initial, change.log_moves, change.log_driver]
    total = sum(jax.tree.leaves(jax.tree.map(lambda count, by: jnp.sum(count * by), uses, changes)))
    return (summary.log_predictive.sum(), summary.doubt), (total, jnp.zeros_like(summary.doubt))
