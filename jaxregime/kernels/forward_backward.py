"""Exact filtering and smoothing, and their derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxregime.kernels import log_space, parallel, scaled
from jaxregime.kernels.arithmetic import long_sum
from jaxregime.kernels.chain import Chain, Filtered, Smoothed
from jaxregime.kernels.execution import parallel_in_time, stored, with_fallback
from jaxregime.kernels.layouts import is_in_threads
from jaxregime.kernels.sharding import is_sharded, on_each_device


def _settled(chain: Chain) -> Chain:
    """Else XLA works the emissions out for each of the two arithmetics."""
    return chain._replace(log_emission=stored(chain.log_emission))


def _run(chain: Chain, fast: Callable, in_parallel: Callable, in_turn: Callable) -> Any:
    """The scaled form where it suits the device, backed by one of the two forms in logs."""
    if not parallel_in_time(len(chain.log_initial)):
        return with_fallback(fast, in_turn)(_settled(chain))
    return with_fallback(fast, in_parallel)(chain) if is_in_threads(chain) else in_parallel(chain)


@jax.custom_jvp
def run_filter(chain: Chain) -> Filtered:
    return _run(chain, scaled.run_filter, parallel.run_filter, log_space.run_filter)


@run_filter.defjvp
def _filter_derivative(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Filtered, Filtered]:
    return jax.jvp(log_space.run_filter, primals, tangents)


@jax.custom_jvp
def run_smoother(chain: Chain) -> Smoothed:
    if is_sharded():
        by_row = chain.log_transition.ndim == 3 and chain.choices is None
        return on_each_device(
            run_smoother,
            chain,
            Chain._make([False, by_row, *[True] * 4]),
            Smoothed._make([False, True, True, by_row]),
        )
    return _run(chain, scaled.run_smoother, parallel.run_smoother, log_space.run_smoother)


@run_smoother.defjvp
def _smoother_derivative(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Smoothed, Smoothed]:
    result = run_smoother(*primals)
    _, change = jax.jvp(log_space.run_smoother, primals, tangents)
    return result, change._replace(log_likelihood=_likelihood_change(*primals, result, *tangents))


@jax.custom_jvp
def log_likelihood(chain: Chain) -> Float[Array, ""]:
    return run_filter(chain).log_likelihood


@log_likelihood.defjvp
def _likelihood_derivative(primals: tuple[Chain], tangents: tuple[Chain]) -> tuple[Array, Array]:
    result = run_smoother(*primals)
    return result.log_likelihood, _likelihood_change(*primals, result, *tangents)


def expected_starts(chain: Chain, result: Smoothed) -> Float[Array, " K"]:
    """How many series begin in each state."""
    return long_sum(jnp.where(chain.first[None], result.smoothed.T, 0))


def _likelihood_change(chain: Chain, result: Smoothed, change: Chain) -> Float[Array, ""]:
    """The derivative with respect to a log potential is the expected number of times that it is used."""
    return (
        jnp.sum(expected_starts(chain, result) * change.log_initial)
        + jnp.sum(result.moves * change.log_transition)
        + jnp.sum(result.smoothed * change.log_emission)
    )


class ForwardBackward(NamedTuple):
    log_likelihood: Float[Array, ""]
    filtered: Float[Array, "T K"]
    smoothed: Float[Array, "T K"]


@jax.jit
def forward_backward(
    log_initial: Float[ArrayLike, " K"],
    log_transition: Float[ArrayLike, "K K"] | Float[ArrayLike, "T-1 K K"],
    log_emission: Float[ArrayLike, "T K"],
) -> ForwardBackward:
    """The likelihood and state probabilities of one series. A transition's row is its origin."""
    dtype = jnp.result_type(log_initial, log_transition, log_emission, float)
    start, moves, emission = (jnp.asarray(x, dtype) for x in (log_initial, log_transition, log_emission))
    rows, states = emission.shape if emission.ndim == 2 else (0, 0)
    if not rows or start.shape != (states,) or moves.shape not in [(states,) * 2, (rows - 1, states, states)]:
        raise ValueError(
            "Expected the shapes [K], [K, K] or [T-1, K, K], and [T, K] with T > 0; "
            f"got {start.shape}, {moves.shape} and {emission.shape}."
        )
    if moves.ndim == 3:
        moves = jnp.pad(moves, ((0, 1), (0, 0), (0, 0)))
    result = run_smoother(Chain(start, moves, emission, jnp.arange(rows) == 0, jnp.ones(rows, bool)))
    return ForwardBackward(result.log_likelihood, result.filtered, result.smoothed)
