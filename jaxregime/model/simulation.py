"""Drawing a series from a model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level
from jaxregime.kernels.viterbi import follow
from jaxregime.model.observations import make_series
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series


class Simulation(NamedTuple):
    regimes: Int[Array, " T"]
    series: Series


@functools.partial(jax.jit, static_argnames="n")
def simulate(model: RegimeModel, key: PRNGKeyArray, n: int) -> Simulation:
    """`n` rows and their regimes."""
    if n < 1:
        raise ValueError(f"n must be at least 1; got {n}.")
    move_key, row_key = jax.random.split(key)
    row_keys, probs = jax.random.split(row_key, n), model.transition.probs
    draw_rows = jax.vmap(model.emission.sample)
    uniform = jax.random.uniform(move_key, (n,), probs.dtype)

    # Z feeds back into the path. Drawing each row as if in each regime leaves only a lookup in sequence.
    def following(regime: Int[Array, ""]) -> Int[Array, " T"]:
        if model.transition.driver is None:
            return draw_level(uniform, probs[None, regime])
        level = draw_rows(row_keys, jnp.full(n, regime)).levels[:, model.transition.driver]
        return draw_level(uniform, probs[level, regime])

    pointers = jnp.roll(jax.lax.map(following, jnp.arange(model.regimes, dtype=jnp.int32)).T, 1, axis=0)
    regimes = follow(pointers.at[0].set(draw_level(uniform[-1], model.start_probs)), reverse=False)
    rows = draw_rows(row_keys, regimes)
    return Simulation(regimes, make_series(model, rows.values, rows.levels))
