"""Forward-backward and Viterbi's scores in parallel over time. Like `log_space`, exact for any input."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import (
    contract,
    finite_log,
    is_log_zero,
    log_sum_exp,
    normalise,
    row_max,
    row_sum,
    softmax,
)
from jaxregime.kernels.blocks import scan_in_blocks
from jaxregime.kernels.chain import Chain, Filtered, Smoothed, pick

Add = Callable[[Array], Array]  # over the last axis: `log_sum_exp` for all paths, `row_max` for the best


class _Span(NamedTuple):
    """Log weights from each state before some rows to each state after them, up to a constant.

    Each origin has its own scale, so that an outlier under it does not round away where it leads.
    """

    scale: Float[Array, " R"]
    targets: Float[Array, "R K"]


def _relative(x: Array) -> Array:
    return finite_log(x - row_max(x)[..., None])


def _join(add: Add, left: _Span, right: _Span) -> _Span:
    through = left.targets + right.scale[None]
    targets = add(_relative(through)[:, None, :] + right.targets.T[None])
    return _Span(_relative(left.scale + row_max(through)), finite_log(targets))


def _arriving(chain: Chain, add: Add) -> Float[Array, "T K"]:
    """The log weight of the paths into each state at each row, up to a constant per row."""
    states, log_transition = len(chain.log_initial), finite_log(chain.log_transition)

    def as_span(row: tuple) -> _Span:
        log_evidence, end, choice = row
        return _Span(_relative(log_evidence), jnp.where(end, 0, pick(log_transition, choice)))

    flat = jnp.zeros((1, states), chain.log_emission.dtype)
    rows = (finite_log(chain.log_evidence), chain.ends, chain.picks)
    leaving = scan_in_blocks(partial(_join, add), as_span, _Span(flat[:, 0], flat), rows)
    return jnp.where(chain.restarts[:, None], 0, jnp.roll(leaving.targets[:, 0], 1, axis=0))


def best_scores(chain: Chain) -> Float[Array, "T K"]:
    """Viterbi's scores. They are minus infinity from an impossible row to the end of its series."""
    scores, rows = _arriving(chain, row_max) + chain.log_evidence, jnp.arange(len(chain.first))
    last_impossible = jax.lax.cummax(jnp.where(is_log_zero(row_max(scores)), rows, -1))
    last_start = jax.lax.cummax(jnp.where(chain.restarts, rows, 0))
    return jnp.where((last_impossible >= last_start)[:, None], -jnp.inf, scores)


def forward(chain: Chain) -> tuple[Float[Array, " T"], Float[Array, "T K"]]:
    log_joint = _arriving(chain, log_sum_exp) + finite_log(chain.log_evidence)
    log_filtered = _relative(log_joint)
    log_filtered -= log_sum_exp(log_filtered)[:, None]

    # The scan dropped each row's constant, which one step from the row before gives back.
    log_moves = finite_log(pick(chain.log_transition, chain.picks)).reshape(
        -1, *chain.log_transition.shape[-2:]
    )
    log_predicted = jnp.roll(log_sum_exp(log_filtered[:, None, :] + log_moves.mT), 1, axis=0)
    log_predictive = log_sum_exp(jnp.where(chain.restarts[:, None], 0, log_predicted) + chain.log_evidence)
    log_predictive = jnp.where(is_log_zero(log_predictive), -jnp.inf, log_predictive)
    return jnp.where(chain.valid, log_predictive, 0), log_filtered


def run_filter(chain: Chain) -> Filtered:
    log_predictive, log_filtered = forward(chain)
    return Filtered(log_predictive.sum(), log_predictive, jnp.exp(log_filtered))


def _multiply(left: Float[Array, "R K"], right: Float[Array, "K K"]) -> Float[Array, "R K"]:
    return normalise(row_sum(left[:, None, :] * right.T[None]))


def run_smoother(chain: Chain) -> Smoothed:
    """Given the rows, the states run backwards as a Markov chain, whose probabilities need no logs."""
    log_predictive, log_filtered = forward(chain)
    log_transition = finite_log(chain.log_transition)

    def origin_given_next(row: tuple) -> Float[Array, "K K"]:
        log_now, end, choice = row
        return softmax(log_now[None] + jnp.where(end, 0, pick(log_transition, choice).T))

    rows, flat = (log_filtered, chain.ends, chain.picks), jnp.ones_like(log_filtered[:1])
    smoothed = scan_in_blocks(_multiply, origin_given_next, flat, rows, reverse=True)[:, 0]
    following = jnp.where(chain.ends[:, None], 0, jnp.roll(smoothed, -1, axis=0))
    moves = jax.vmap(origin_given_next)(rows).mT * following[:, None, :]
    if chain.choices is not None:
        moves = contract(
            "tz,tij->zij", jax.nn.one_hot(chain.choices, len(log_transition), dtype=moves.dtype), moves
        )
    elif log_transition.ndim == 2:
        moves = moves.sum(axis=0)
    smoothed = jnp.where(chain.valid[:, None], smoothed, 0)
    return Smoothed(log_predictive.sum(), jnp.exp(log_filtered), smoothed, moves)
