"""Forward-backward on scaled probabilities: fast, and able to tell when underflow may have mattered.

Underflow loses at most the smallest normal number from an entry. If every message stays far above that,
the loss is below rounding error. Each function returns its result and whether that held.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxregime.kernels.arithmetic import cross_sum, finite_shift, long_sum, row_max, row_sum
from jaxregime.kernels.chain import Chain, Filtered, Smoothed
from jaxregime.kernels.messages import messages


class _Pass(NamedTuple):
    log_predictive: Float[Array, " T"]
    filtered: Float[Array, "T K"]
    evidence: Float[Array, "T K"]
    predicted: Float[Array, "T K"]
    later: Float[Array, "T K"]
    trusted: Bool[Array, ""]


def _floor(like: Array) -> float:
    # Its square is still a normal number, with room for the precision of the type.
    return float(jnp.finfo(like.dtype).tiny) ** 0.4


def _run(chain: Chain) -> _Pass:
    states = len(chain.log_initial)
    # A state that nothing moves into, such as padding, has a message of exactly zero, and rightly.
    entered = ~jnp.isneginf(chain.log_transition).reshape(-1, states).all(axis=0)[None]
    log_evidence = jnp.where(entered | chain.restarts[:, None], chain.log_evidence, -jnp.inf)
    shift = finite_shift(row_max(log_evidence))
    evidence = jnp.exp(log_evidence - shift[:, None])

    predicted, later = messages(jnp.exp(chain.log_transition), chain.picks, evidence, chain.restarts)
    joint = predicted * evidence
    total = row_sum(joint)
    log_predictive = jnp.where(chain.valid, jnp.log(total) + shift, 0)
    trusted = ((predicted >= _floor(total)) | ~entered).all() & (total >= _floor(total)).all()
    return _Pass(log_predictive, joint * (1 / total)[:, None], evidence, predicted, later, trusted)


def run_filter(chain: Chain) -> tuple[Filtered, Bool[Array, ""]]:
    result = _run(chain)
    return Filtered(result.log_predictive, result.filtered), result.trusted


def _sum_pairs(chain: Chain, origin: Float[Array, "T K"], target: Float[Array, "T K"]) -> Array:
    """Add up outer products, apart for each transition matrix."""
    if chain.log_transition.ndim == 2:
        return cross_sum(origin, target)
    if chain.index is None:
        return origin[:, :, None] * target[:, None, :]
    chosen = jax.nn.one_hot(chain.index, len(chain.log_transition), dtype=origin.dtype)
    by_level = (chosen[:, :, None] * origin[:, None, :]).reshape(len(origin), -1)
    return cross_sum(by_level, target).reshape(chain.log_transition.shape)


def run_smoother(chain: Chain) -> tuple[Smoothed, Bool[Array, ""]]:
    result = _run(chain)
    ahead = result.evidence * result.later
    overlap = row_sum(result.predicted * ahead)
    ratio = ahead * (chain.valid / overlap)[:, None]  # smoothed over predicted
    target = jnp.roll(jnp.where(chain.restarts[:, None], 0, ratio), -1, axis=0)
    moves = jnp.exp(chain.log_transition) * _sum_pairs(chain, result.filtered, target)
    smoothed = Smoothed(long_sum(result.log_predictive), result.filtered, result.predicted * ratio, moves)
    return smoothed, result.trusted & (overlap >= _floor(overlap) ** 2).all()
