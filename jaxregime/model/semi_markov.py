"""Inference with durations. Each function takes a number of ages, and returns its result and its doubt."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import long_sum
from jaxregime.kernels.chain import Filtered, Smoothed
from jaxregime.kernels.semi_markov import ahead, paths, smoothing
from jaxregime.kernels.semi_markov.forward import Summary
from jaxregime.kernels.semi_markov.spells import Path
from jaxregime.model.driver import driver_probs, resized
from jaxregime.model.expectations import AgeCounts, Expectations
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.model.spells import dynamics, log_levels, to_spells
from jaxregime.parts.emissions.base import Marginals, Weights
from jaxregime.parts.series import Series

Doubt = Float[Array, ""]

_compiled = functools.partial(jax.jit, static_argnames="ages")


@_compiled
def log_likelihood(model: RegimeModel, series: Series, ages: int) -> tuple[Float[Array, ""], Doubt]:
    total, doubt = smoothing.log_likelihood(to_spells(model, series, ages))
    return total + long_sum(series.row_log_jacobian), doubt


@_compiled
def filter_regimes(model: RegimeModel, series: Series, ages: int) -> tuple[Filtered, Doubt]:
    summary = smoothing.run_filter(to_spells(model, series, ages))
    log_predictive = summary.log_predictive + series.row_log_jacobian
    return Filtered(log_predictive.sum(), log_predictive, summary.filtered), summary.doubt


@_compiled
def smooth_regimes(model: RegimeModel, series: Series, ages: int) -> tuple[Smoothed, Doubt]:
    summary, smoothed, _, counts, _ = smoothing.run_smoother(to_spells(model, series, ages))
    moves = (counts.jump + jax.vmap(jnp.diag)(counts.stay.sum(axis=-1))).reshape(model.transition.probs.shape)
    total = jnp.sum(summary.log_predictive + series.row_log_jacobian)
    return Smoothed(total, summary.filtered, smoothed, moves), summary.doubt


@_compiled
def viterbi(model: RegimeModel, series: Series, ages: int) -> tuple[Int[Array, " T"], Doubt]:
    spells = to_spells(model, series, ages)
    return paths.viterbi(spells), smoothing.run_filter(spells).doubt


@_compiled
def sample_path(model: RegimeModel, series: Series, key: PRNGKeyArray, ages: int) -> tuple[Path, Doubt]:
    summary, path = paths.sample_path(to_spells(model, series, ages), key)
    return path, summary.doubt


def _possible_so_far(summary: Summary) -> Array:
    return jnp.cumsum(~jnp.isfinite(summary.log_predictive)) == 0


@functools.partial(jax.jit, static_argnames=("steps", "ages"))
def forecast_regimes(
    model: RegimeModel,
    series: Series,
    marginals: Marginals,
    origins: Int[Array, "*origins"],
    steps: int,
    ages: int,
) -> tuple[Float[Array, "*origins H K"], Doubt]:
    spells, flat = to_spells(model, series, ages), origins.ravel() % len(series.valid)
    summary, regimes = ahead.forecast_regimes(spells, log_levels(model, marginals), flat, steps)
    regimes = jnp.where(_possible_so_far(summary)[flat, None, None], regimes, jnp.nan)
    return regimes.reshape(*origins.shape, steps, -1), summary.doubt


@functools.partial(jax.jit, static_argnames=("steps", "ages"))
def remaining_duration(
    model: RegimeModel, series: Series, quantiles: Float[Array, " Q"], steps: int, ages: int
) -> tuple[ahead.Remaining, Doubt]:
    model, series = matched(model, series)
    levels = quantiles.astype(series.values.dtype)
    summary, result = ahead.remaining(to_spells(model, series, ages), log_levels(model), levels, steps)
    possible = _possible_so_far(summary)
    return jax.tree.map(
        lambda x: jnp.where(possible.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.nan), result
    ), summary.doubt


def remaining_on_path(
    model: RegimeModel, series: Series, path: Path, key: PRNGKeyArray, ages: int
) -> Float[Array, " T"]:
    """The rows that each row's spell has left. How a series' last spell goes on is drawn from its law."""
    lumped_first = model.duration is not None and model.duration.censored and model.duration.shifts is None
    return ahead.remaining_on_path(to_spells(model, series, ages), log_levels(model), path, key, lumped_first)


@_compiled
def spell_lengths(model: RegimeModel, quantiles: Float[Array, " Q"], ages: int) -> Float[Array, "K 1+Q"]:
    """The mean and the quantiles of each regime's duration, under the Z that it emits."""
    wait = ahead.Wait.of(dynamics(model, ages).log_moves, log_levels(model))
    newborn = jnp.zeros((model.regimes, *wait.log_stay.shape), wait.log_stay.dtype)
    weights = newborn.at[..., 0].set(jnp.diag(jnp.exp(wait.log_stay[:, 0])))
    by_level = jax.lax.map(lambda level: wait.quantile(weights, level[None]), quantiles)
    return 1 + jnp.column_stack([wait.mean(weights), by_level.T])


def expect(model: RegimeModel, series: Series, ages: int) -> Expectations:
    spells = to_spells(model, series, ages)
    summary, smoothed, starts, moves, driver = smoothing.run_smoother(spells)
    weights = Weights(smoothed)
    if (probs := driver_probs(model, series)) is not None and driver is not None:
        # A last row's Z drives nothing, so only the row itself tells of it.
        driving = resized(driver.mT, probs.shape[-1], axis=-1)
        by_level = jnp.where(spells.rows.end[:, None, None], smoothed[..., None] * probs, driving)
        weights = Weights(smoothed, model.transition.driver, by_level)
    jumps = moves.jump.reshape(model.transition.probs.shape)
    return Expectations(
        summary.log_predictive.sum(),
        starts.sum(axis=1),
        jumps,
        weights,
        AgeCounts(starts, moves, summary.doubt),
    )
