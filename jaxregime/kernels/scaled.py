"""Forward-backward on scaled probabilities: fast, and able to tell when underflow may have mattered.

Underflow loses at most the smallest normal number from an entry. If every prediction stays far above that,
the loss is below rounding error. Each function returns its result and whether that held.
"""

import os

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxregime.kernels.arithmetic import cross_sum, finite_shift, row_max, row_sum
from jaxregime.kernels.chain import Chain, Filtered, Smoothed
from jaxregime.kernels.execution import stored
from jaxregime.kernels.special import log
from jaxregime.kernels.sweeps import Steps, sweep

# Multiplying out a block costs K times as much as a sweep, so it pays only for few states.
MOST_STATES_IN_LANES = int(os.environ.get("MS", 4))
LANES = int(os.environ.get("LANES", 64))
SHORTEST_BLOCK = 4


def _lanes(chain: Chain) -> int:
    rows, states = chain.log_emission.shape
    pays = chain.picks is None and states <= MOST_STATES_IN_LANES and rows >= LANES * SHORTEST_BLOCK
    return LANES if pays else 1


def _sum_pairs(chain: Chain, origin: Float[Array, "T K"], target: Float[Array, "T K"]) -> Array:
    """Add up outer products, apart for each transition matrix."""
    if chain.log_transition.ndim == 2:
        return cross_sum(origin, target)
    if chain.index is None:
        return origin[:, :, None] * target[:, None, :]
    chosen = jax.nn.one_hot(chain.index, len(chain.log_transition), dtype=origin.dtype)
    by_level = (chosen[:, :, None] * origin[:, None, :]).reshape(len(origin), -1)
    return cross_sum(by_level, target).reshape(chain.log_transition.shape)


def _run(chain: Chain) -> tuple[Filtered, Smoothed, Bool[Array, ""]]:
    """XLA drops the backward sweep where only the filter is used."""
    (rows, states), lanes = chain.log_emission.shape, _lanes(chain)

    def to_lanes(x: Array, fill: bool | int) -> Array:
        x = jnp.pad(x, [(0, -rows % lanes)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return stored(jnp.moveaxis(x.reshape(lanes, -1, *x.shape[1:]), 0, -1))

    def from_lanes(x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:-1])[:rows]

    # Three flags in one array, because each change of layout costs as much as a sweep's arithmetic.
    flags = to_lanes(stored(sum(flag.astype(jnp.int32) << bit for bit, flag in enumerate((~chain.valid, chain.restarts, chain.ends)))), 0b111)
    valid, restarts, ends = (flags & 1 == 0)[:, None], (flags & 2 > 0)[:, None], flags & 4 > 0
    # A state that nothing moves into, such as padding, must not set the scale.
    entered = ~jnp.isneginf(chain.log_transition).reshape(-1, states).all(axis=0)
    offset = jnp.where(restarts, chain.log_initial[None, :, None], jnp.where(entered, 0, -jnp.inf)[None, :, None])
    log_evidence = jnp.where(valid, to_lanes(stored(chain.log_emission), 0), 0) + offset
    shift = finite_shift(row_max(log_evidence, axis=1))[:, None]
    evidence, transition = jnp.exp(log_evidence - shift), jnp.exp(chain.log_transition)

    joint, later, pairs = sweep(transition, Steps(evidence, ends, chain.picks))
    mass = row_sum(joint, axis=1)[:, None]
    log_predictive = jnp.where(valid, log(mass) + shift, 0)[:, 0]
    filtered = from_lanes(joint * stored(1 / mass))
    if pairs is None:
        ahead = jnp.roll(jnp.where(restarts, 0, evidence * later), -1, axis=0)
        pairs = _sum_pairs(chain, filtered, ahead[..., 0])
    else:
        pairs = pairs.sum(axis=-1)

    floor = float(jnp.finfo(mass.dtype).tiny) ** 0.4  # its square is normal, with the type's precision to spare
    trusted = (row_max(~(joint >= floor * evidence), axis=1) | ~(mass[:, 0] >= floor)).sum(dtype=jnp.int32) == 0
    return (
        Filtered(from_lanes(log_predictive), filtered),
        Smoothed(log_predictive.sum(), filtered, from_lanes(stored(jnp.where(valid, joint * later, 0))), transition * pairs),
        trusted,
    )


def run_filter(chain: Chain) -> tuple[Filtered, Bool[Array, ""]]:
    filtered, _, trusted = _run(chain)
    return filtered, trusted


def run_smoother(chain: Chain) -> tuple[Smoothed, Bool[Array, ""]]:
    _, smoothed, trusted = _run(chain)
    return smoothed, trusted
