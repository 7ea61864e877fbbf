"""Drawing a series from a model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level, invert_cumulative
from jaxregime.kernels.viterbi import follow
from jaxregime.model.ages import uncapped_ages
from jaxregime.model.observations import make_series
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.spells import dynamics
from jaxregime.parts.series import Series


class Simulation(NamedTuple):
    regimes: Int[Array, " T"]
    series: Series


def _markov_path(model: RegimeModel, levels: Array | None, uniform: Array, first: Array) -> Int[Array, " T"]:
    def following(regime: Int[Array, ""]) -> Int[Array, " T"]:
        return draw_level(uniform, model.transition.probs[None if levels is None else levels[regime], regime])

    pointers = jnp.roll(jax.lax.map(following, jnp.arange(model.regimes, dtype=jnp.int32)).T, 1, axis=0)
    starts = draw_level(jnp.roll(uniform, 1), model.initial.probabilities(model.transition)[None])
    return follow(jnp.where(first[:, None], starts[:, None], pointers), reverse=False)


def _semi_markov_path(model: RegimeModel, levels: Array | None, uniform: Array, first: Array) -> Array:
    log_initial, log_moves, _ = dynamics(model, uncapped_ages(model, len(first)))
    cumulative, ages = jnp.cumsum(jnp.exp(log_initial).ravel()), log_initial.shape[1]
    starts = invert_cumulative(cumulative, jnp.roll(uniform, 1))
    _, leave, jump = jax.tree.map(jnp.exp, log_moves)

    def step(state: Array, given: tuple) -> tuple[Array, Array]:
        first, start, uniform, levels = given
        regime, age = jnp.divmod(jnp.where(first, start, state), ages)
        level = 0 if levels is None else levels[regime]
        hazard = leave[level, regime, age]
        newborn = ages * draw_level(
            uniform / hazard, jump[level, regime]
        )  # given that it is below the hazard
        return jnp.where(uniform < hazard, newborn, regime * ages + jnp.minimum(age + 1, ages - 1)), regime

    return jax.lax.scan(step, starts[0], (first, starts, uniform, None if levels is None else levels.T))[1]


@functools.partial(jax.jit, static_argnames="n")
def simulate(
    model: RegimeModel, key: PRNGKeyArray, n: int, first: Bool[Array, " n"] | None = None
) -> Simulation:
    """`n` rows and their regimes. `first` marks the rows at which a new series starts."""
    if n < 1:
        raise ValueError(f"n must be at least 1; got {n}.")
    move_key, row_key = jax.random.split(key)
    row_keys, driver = jax.random.split(row_key, n), model.transition.driver
    draw_rows, levels = jax.vmap(model.emission.sample), None
    if driver is not None:
        # Z feeds back into the path. Drawing each row as if in each regime leaves only a lookup in sequence.
        regimes = jnp.arange(model.regimes, dtype=jnp.int32)
        levels = jax.lax.map(
            lambda regime: draw_rows(row_keys, jnp.full(n, regime)).levels[:, driver], regimes
        )
    uniform = jax.random.uniform(move_key, (n,), model.transition.probs.dtype)
    first = (jnp.arange(n) == 0) | (False if first is None else first)
    regimes = (_markov_path if model.duration is None else _semi_markov_path)(model, levels, uniform, first)
    rows = draw_rows(row_keys, regimes)
    return Simulation(regimes, make_series(model, rows.values, rows.levels, first=first))
