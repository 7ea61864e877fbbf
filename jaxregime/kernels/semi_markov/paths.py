"""Paths of regimes: the most probable one, and draws from the posterior."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level, finite_shift, log_sum_exp, softmax
from jaxregime.kernels.execution import in_turn_on_cpu
from jaxregime.kernels.semi_markov import forward
from jaxregime.kernels.semi_markov.forward import Arithmetic, Block, Summary
from jaxregime.kernels.semi_markov.smoothing import in_either_arithmetic
from jaxregime.kernels.semi_markov.spells import Path, Rows, Spells, chosen, log_moves_from, with_true_ages


def _sample_path(arithmetic: Arithmetic, spells: Spells, key: PRNGKeyArray) -> tuple[Summary, Path]:
    recursion, oldest = forward.prepare(spells, arithmetic), spells.ages - 1
    regimes, ages = jnp.indices(spells.log_initial.shape, jnp.int32)
    uniforms = recursion.to_blocks(jax.random.uniform(key, spells.first.shape, spells.log_initial.dtype))

    def visit(state: Array, number: Array, block: Block) -> tuple[Array, Array]:
        def draw_origin(state: Array, position: Array) -> Array:
            row, predicted, factor = jax.tree.map(lambda x: x[position], block[:3])
            regime, age = jnp.divmod(state, spells.ages)
            log_row = row._replace(driver=jax.tree.map(arithmetic.to_log, row.driver))
            stay, jump = log_moves_from(spells.log_moves, log_row, regimes, ages)
            leads_here = (regimes == regime) & (ages >= oldest - 1)
            move = jnp.where(age == 0, jump[..., regime], jnp.where(leads_here, stay, -jnp.inf))
            weights = arithmetic.to_log(arithmetic.times(predicted, factor[:, None])) + jnp.where(
                row.end, 0, move
            )
            return draw_level(uniforms[number, position], softmax(weights.ravel()))

        def step(state: Array, position: Array) -> tuple[Array, Array]:
            age = state % spells.ages
            in_doubt = block.rows.end[position] | (age == 0) | (age == oldest)
            state = lax.cond(in_doubt, draw_origin, lambda state, _: state - 1, state, position)
            return state, state

        return lax.scan(step, state, jnp.arange(len(block.mass)), reverse=True)

    summary, _, states = forward.run_backward(spells, recursion, visit, jnp.int32(0))
    return summary, with_true_ages(
        Path(*jnp.divmod(recursion.to_rows(states), spells.ages)), spells.rows.restart
    )


def sample_path(spells: Spells, key: PRNGKeyArray) -> tuple[Summary, Path]:
    """Draw one path from the posterior, last row first."""
    return in_either_arithmetic(_sample_path)(spells, key)


def _best_exits(spells: Spells, row: Rows, best: Array, first: Array) -> tuple[Array, Array, Array]:
    """The best score of each jump, [K, K], its age or D for a first spell, and the log chance to stay."""

    def best_of(
        later_spells: Float[Array, "K J D"], first_spell: Float[Array, "K J D"]
    ) -> tuple[Array, Array]:
        options = jnp.concatenate([later_spells, log_sum_exp(first_spell)[..., None]], axis=-1)
        return options.max(axis=-1), options.argmax(axis=-1).astype(jnp.int32)

    if row.driver is None:
        stay, leave, jump = (table[0] for table in chosen(spells.log_moves, row))
        leave = leave[:, None]
    else:  # summing over Z ties a spell's age to where it leads
        stay, jumping = log_moves_from(spells.log_moves, row, *jnp.indices(best.shape, jnp.int32))
        leave, jump = jumping.mT, jnp.zeros((len(best), len(best)), best.dtype)
    leave, jump = jnp.where(row.end, 0, leave), jnp.where(row.end, 0, jump)
    score, age = best_of(best[:, None] + leave, first[:, None] + leave)
    return score + jump, jnp.broadcast_to(age, jump.shape), stay


@in_turn_on_cpu
def viterbi(spells: Spells) -> Int[Array, " T"]:
    """A row that no path can reach gets -1.

    The age at which a series starts is no part of a path of regimes, so first spells are kept apart, and
    summed over it.
    """
    nothing, (states, ages) = jnp.full_like(spells.log_initial, -jnp.inf), spells.log_initial.shape

    def step(carry: tuple, row: Rows) -> tuple[tuple, tuple]:
        best, first, oldest_age, elapsed = carry
        best = jnp.where(row.restart, nothing, best) + row.emission[:, None]
        first = jnp.where(row.restart, spells.log_initial, first) + row.emission[:, None]
        top, elapsed = jnp.maximum(best, first).max(), jnp.where(row.restart, 0, elapsed + 1)
        best, first = best - finite_shift(top), first - finite_shift(top)

        scores, exit_ages, stay = _best_exits(spells, row, best, first)
        origin = scores.argmax(axis=0).astype(jnp.int32)
        age = exit_ages[origin, jnp.arange(states)]
        age = jnp.select([age == ages, age == ages - 1], [elapsed, oldest_age[origin]], age)

        best, first = best + stay, first + stay
        oldest_age = jnp.where(best[:, -1] > best[:, -2], oldest_age + 1, ages - 1)
        best = jnp.column_stack([scores.max(axis=0), best[:, :-2], best[:, -2:].max(axis=1)])
        first = jnp.column_stack([nothing[:, 0], first[:, :-2], log_sum_exp(first[:, -2:])])
        return (best, first, oldest_age, elapsed), (origin, age, top > -jnp.inf)

    start = (nothing, nothing, jnp.zeros(states, jnp.int32), jnp.int32(0))
    _, (origins, exit_ages, reached) = lax.scan(step, start, spells.rows)

    def back(later: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        regime, age = later
        regime, age = (
            jnp.where(age == 0, row[0][regime], regime),
            jnp.where(age == 0, row[1][regime], age - 1),
        )
        return (regime, age), regime

    _, path = lax.scan(back, (jnp.int32(0), jnp.int32(0)), (origins, exit_ages), reverse=True)
    return jnp.where(reached, path, -1)
