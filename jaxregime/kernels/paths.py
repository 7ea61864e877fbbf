"""Paths of states: the most probable one, and draws from the posterior."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels import log_space, parallel, scaled
from jaxregime.kernels.arithmetic import (
    combine_all,
    draw_level,
    is_short_reduction,
    row_max,
    softmax,
    take_rows,
)
from jaxregime.kernels.blocks import scan_in_blocks
from jaxregime.kernels.chain import Chain, pick, pick_rows
from jaxregime.kernels.execution import (
    MOST_UNROLLED_STATES,
    in_turn_on_cpu,
    on_cpu,
    parallel_in_time,
    single_kernel,
    with_fallback,
)


def _larger(a: Array, b: Array) -> Array:
    return jnp.where(a > b, a, b)  # one instruction, where `maximum` takes several to pass NaN on


def _best_scores(chain: Chain) -> Float[Array, "T K"]:
    """The log probability of the best path into each state at each row, up to a constant per row."""
    states = len(chain.log_initial)
    if parallel_in_time(states):
        return parallel.best_scores(chain)

    def loop(start: Array, log_transition: Array, rows: tuple) -> Array:
        def step(arriving: Array, row: tuple) -> tuple[Array, Array]:
            log_evidence, end, choice = row
            score = arriving + log_evidence
            if states <= MOST_UNROLLED_STATES:
                origins = [score[i] for i in range(states)]
                moves = zip(origins, pick_rows(log_transition, choice), strict=True)
                leaving = combine_all(_larger, [origin + move for origin, move in moves])
                best = combine_all(_larger, origins)
            else:
                leaving, best = (score[:, None] + pick(log_transition, choice)).max(axis=0), score.max()
            # Unshifted scores would grow until float32 could not tell paths apart.
            return jnp.where(end, 0, leaving - best), arriving

        # A left-over row would be joined on by threads, which XLA fails to compile within one kernel.
        return lax.scan(step, start, rows, unroll=2 if states <= 4 and len(chain.first) % 2 == 0 else 1)[1]

    rows = (chain.log_evidence, chain.ends, chain.picks)
    start = jnp.zeros_like(chain.log_initial)
    arriving = single_kernel(loop, start, chain.log_transition, rows, states=states, steps=len(chain.first))
    return arriving + chain.log_evidence


def follow(pointers: Int[Array, "T K"], *, reverse: bool) -> Int[Array, " T"]:
    """The path on which `pointers[t, k]` is the state at row t when the one visited before was k."""
    if not on_cpu():
        first = jnp.zeros(1, pointers.dtype)
        return scan_in_blocks(
            lambda a, b: take_rows(b, a), lambda row: row, first, pointers, reverse=reverse
        )[:, 0]

    def step(previous: Array, row: Array) -> tuple[Array, Array]:
        state = lax.dynamic_index_in_dim(row, previous, keepdims=False, allow_negative_indices=False)
        return state, state

    return lax.scan(step, jnp.int32(0), pointers, reverse=reverse)[1]


def _better(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    wins = right[0] > left[0]
    return jnp.where(wins, right[0], left[0]), jnp.where(wins, right[1], left[1])


@in_turn_on_cpu
def viterbi(chain: Chain) -> Int[Array, " T"]:
    """Ties go to the lower state. A row that no path can reach gets -1."""
    scores = _best_scores(chain)
    states = scores.shape[1]

    def through(origin: int) -> tuple[Array, Array]:
        log_move = pick(chain.log_transition[..., origin, :], chain.picks)
        log_move = jnp.where(chain.ends[:, None], 0, log_move.reshape(-1, states))
        return scores[:, origin, None] + log_move, jnp.int32(origin)

    _, pointers = combine_all(_better, [through(origin) for origin in range(states)])
    path = follow(jnp.broadcast_to(pointers, scores.shape), reverse=True)
    return jnp.where(row_max(scores) > -jnp.inf, path, -1)


def _draw_origin(log_transition: Array, following: Int[Array, ""], row: tuple) -> Int[Array, ""]:
    log_filtered, uniform, end, choice = row
    log_move = jnp.where(end, 0, pick(log_transition, choice)[:, following])
    return draw_level(uniform, softmax(log_filtered + log_move))


def _draw_scaled_origin(transposed: Array, following: Int[Array, ""], row: tuple) -> Int[Array, ""]:
    filtered, uniform, end, choice = row
    return draw_level(uniform, filtered * jnp.where(end, 1, take_rows(pick(transposed, choice), following)))


def _draw_backwards(draw: Callable[..., Array], transition: Array, rows: tuple) -> Int[Array, " T"]:
    def step(following: Array, row: tuple) -> tuple[Array, Array]:
        return (draw(transition, following, row),) * 2

    return lax.scan(step, jnp.int32(0), rows, reverse=True)[1]


def _scaled_path(chain: Chain, uniforms: Float[Array, " T"]) -> tuple[Int[Array, " T"], Array]:
    (result, trusted), states = scaled.run_filter(chain), len(chain.log_initial)
    loop = functools.partial(_draw_backwards, _draw_scaled_origin)
    if is_short_reduction(states, states**2):
        loop = functools.partial(single_kernel, loop, states=states, steps=len(uniforms))
    rows = (result.filtered, uniforms, chain.ends, chain.picks)
    return loop(jnp.exp(chain.log_transition.mT), rows), trusted


def _path_in_logs(chain: Chain, uniforms: Float[Array, " T"]) -> Int[Array, " T"]:
    rows = (log_space.forward(chain)[1], uniforms, chain.ends, chain.picks)
    return _draw_backwards(_draw_origin, chain.log_transition, rows)


@in_turn_on_cpu
def sample_path(chain: Chain, key: PRNGKeyArray) -> Int[Array, " T"]:
    """One draw from the posterior, last row first."""
    count, states = chain.log_emission.shape
    uniforms = jax.random.uniform(key, (count,), chain.log_emission.dtype)
    if not parallel_in_time(states):
        return with_fallback(_scaled_path, _path_in_logs)(chain, uniforms)
    draw = jax.vmap(jax.vmap(_draw_origin, (None, 0, None)), (None, None, 0))
    rows = (parallel.forward(chain)[1], uniforms, chain.ends, chain.picks)
    return follow(draw(chain.log_transition, jnp.arange(states), rows), reverse=True)
