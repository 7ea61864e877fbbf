"""Between regimes and states. They differ if a row depends on earlier regimes too: see `MeanAdjustedAR`."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import row_sum
from jaxregime.parts.emissions.base import tile


def spread_start(probs: Float[Array, " K"], states: int) -> Float[Array, " S"]:
    """Any regimes before a series will do, since no row that depends on them is scored."""
    return probs if states == len(probs) else tile(probs, states) / (states // len(probs))


def spread_moves(probs: Float[Array, "*Z K K"], states: int, impossible: float = 0) -> Float[Array, "*Z S S"]:
    regimes, number = probs.shape[-1], np.arange(states)
    if states == regimes:
        return probs
    follows = number[:, None] % (states // regimes) == number[None] // regimes
    tiled = tile(tile(probs, states), states, axis=-2)
    return jnp.where(jnp.broadcast_to(follows, tiled.shape), tiled, impossible)


def by_regime(by_state: Float[Array, "*rest S"], regimes: int) -> Float[Array, "*rest K"]:
    if by_state.shape[-1] == regimes:
        return by_state
    return row_sum(by_state.reshape(*by_state.shape[:-1], -1, regimes), axis=-2)


def moves_by_regime(moves: Float[Array, "*Z S S"], regimes: int) -> Float[Array, "*Z K K"]:
    return by_regime(by_regime(moves, regimes).mT, regimes).mT
