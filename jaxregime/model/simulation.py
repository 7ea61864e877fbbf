"""Drawing a series from a model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level, invert_cumulative
from jaxregime.kernels.paths import follow
from jaxregime.model import walking
from jaxregime.model.ages import uncapped_ages
from jaxregime.model.driver import unseen_drive
from jaxregime.model.observations import make_series
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.spells import dynamics
from jaxregime.model.walking import Walker
from jaxregime.parts.series import Row, Series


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


def _in_sequence(model: RegimeModel, key: PRNGKeyArray, first: Array, covariates: Array) -> tuple[Array, Row]:
    ages, (start_key, key) = uncapped_ages(model, len(first)), jax.random.split(key)
    log_odds = None if model.duration is None else model.duration.log_odds(ages)
    drive = None if model.logit is None else unseen_drive(model, model.emission.marginals(), covariates[:1])
    start = jnp.exp(dynamics(model, ages, drive).log_initial)
    cells = invert_cumulative(
        jnp.cumsum(start.ravel()), jax.random.uniform(start_key, first.shape, start.dtype)
    )
    lags = jnp.zeros((model.emission.lags, model.emission.width), start.dtype)

    def step(walker: Walker, given: tuple) -> tuple[Walker, tuple[Array, Row]]:
        first, cell, covariates, key = given
        regime, age = jnp.divmod(cell, ages)
        always = sum(regime * model.regimes**back for back in range(model.emission.memory + 1))
        walker = jax.tree.map(
            functools.partial(jnp.where, first), Walker(jnp.asarray(always), age, lags), walker
        )
        return walking.step(model, log_odds, walker, covariates, key)

    rows = (first, cells, covariates, jax.random.split(key, len(first)))
    return jax.lax.scan(step, Walker(cells[0], cells[0], lags), rows)[1]


@functools.partial(jax.jit, static_argnames="n")
def simulate(
    model: RegimeModel,
    key: PRNGKeyArray,
    n: int,
    first: Bool[Array, " n"] | None = None,
    *,
    covariates: Float[Array, "n X"] | None = None,
) -> Simulation:
    """`n` rows and their regimes. `first` marks the rows at which a new series starts, from lags of zero."""
    if n < 1:
        raise ValueError(f"n must be at least 1; got {n}.")
    first = (jnp.arange(n) == 0) | (False if first is None else first)
    if (shape := (n, 0) if covariates is None else covariates.shape) != (n, model.covariates):
        raise ValueError(f"The model needs covariates of shape {(n, model.covariates)}; got {shape}.")
    if model.emission.lags or model.covariates or model.logit is not None:
        given = jnp.zeros((n, 0)) if covariates is None else jnp.nan_to_num(covariates)
        regimes, rows = _in_sequence(model, key, first, given.astype(model.transition.probs.dtype))
        return Simulation(regimes, make_series(model, *rows, covariates=covariates, first=first))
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
    regimes = (_markov_path if model.duration is None else _semi_markov_path)(model, levels, uniform, first)
    rows = draw_rows(row_keys, regimes)
    return Simulation(regimes, make_series(model, rows.values, rows.levels, first=first))
