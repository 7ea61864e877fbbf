"""Inference with durations. Each function takes a number of ages, and returns its result and its doubt."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import contract, long_sum, safe_divide, safe_log
from jaxregime.kernels.chain import Filtered, Smoothed
from jaxregime.kernels.semi_markov import ahead, paths, smoothing
from jaxregime.kernels.semi_markov.forward import Summary
from jaxregime.kernels.semi_markov.spells import Path, Spells
from jaxregime.model import markov
from jaxregime.model.driver import driver_probs, resized
from jaxregime.model.expectations import AgeCounts, Expectations
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.model.spells import to_spells, usual_moves
from jaxregime.parts.emissions.base import Weights
from jaxregime.parts.initial import stationary_distribution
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
    moves = counts.jump + jax.vmap(jnp.diag)(counts.stay.sum(axis=-1))
    moves = moves.sum(axis=0) if model.transition.driver is None else moves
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


def _regime_spells(model: RegimeModel, series: Series, ages: int) -> Spells:
    """Spells over regimes, not states, whose filter is the model's."""
    if not model.emission.memory:
        return to_spells(model, series, ages)
    _, log_predictive, filtered = markov.filter_regimes(model, series)
    spells = to_spells(model, series, ages, log_emission=safe_log(filtered) + log_predictive[:, None])
    return spells._replace(log_initial=jnp.zeros_like(spells.log_initial), first=spells.valid)


@functools.partial(jax.jit, static_argnames=("steps", "ages"))
def remaining_duration(
    model: RegimeModel, series: Series, quantiles: Float[Array, " Q"], steps: int, ages: int
) -> tuple[ahead.Remaining, Doubt]:
    model, series = matched(model, series)
    levels, wait = quantiles.astype(series.values.dtype), ahead.Wait.of(usual_moves(model, ages))
    summary, result = ahead.remaining(_regime_spells(model, series, ages), wait, levels, steps)
    possible = _possible_so_far(summary)
    return jax.tree.map(
        lambda x: jnp.where(possible.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.nan), result
    ), summary.doubt


def remaining_on_path(
    model: RegimeModel, series: Series, path: Path, key: PRNGKeyArray, ages: int
) -> Float[Array, " T"]:
    """The rows that each row's spell has left. How a series' last spell goes on is drawn from its law."""
    lumped_first = model.duration is not None and model.duration.censored and not model.duration.is_driven
    spells = to_spells(model, series, ages, log_emission=jnp.zeros((len(series.valid), model.regimes)))
    return ahead.remaining_on_path(spells, ahead.Wait.of(usual_moves(model, ages)), path, key, lumped_first)


@_compiled
def spell_lengths(model: RegimeModel, quantiles: Float[Array, " Q"], ages: int) -> Float[Array, "K 1+Q"]:
    """The mean and the quantiles of each regime's duration, under the Z that it emits."""
    wait = ahead.Wait.of(usual_moves(model, ages))
    newborn = jnp.zeros((model.regimes, *wait.log_stay.shape), wait.log_stay.dtype)
    weights = newborn.at[..., 0].set(jnp.diag(jnp.exp(wait.log_stay[:, 0])))
    by_level = jax.lax.map(lambda level: wait.quantile(weights, level[None]), quantiles)
    return 1 + jnp.column_stack([wait.mean(weights), by_level.T])


@_compiled
def usual_hazards(model: RegimeModel, ages: int) -> Float[Array, "K D"]:
    """The chance that a spell ends at each age, under the Z that its regime emits."""
    return -jnp.expm1(ahead.Wait.of(usual_moves(model, ages)).log_stay)


@_compiled
def long_run_shares(model: RegimeModel, ages: int) -> Float[Array, " K"]:
    """Those of the Markov chain in which each regime has the same flows per row."""
    log_moves = usual_moves(model, ages)
    log_stay = ahead.Wait.of(log_moves).log_stay
    reach = jnp.exp(jnp.cumsum(jnp.pad(log_stay[:, :-1], ((0, 0), (1, 0))), axis=1))
    rows = reach.at[:, -1].set(safe_divide(reach[:, -1], jnp.exp(log_moves.leave[..., -1]).sum(axis=0)))
    flows = contract("id,zid,zij->ij", rows, jnp.exp(log_moves.leave), jnp.exp(log_moves.jump))
    flows /= rows.sum(axis=1, keepdims=True)
    return stationary_distribution(flows + jnp.diag(1 - flows.sum(axis=1)))


def expect(model: RegimeModel, series: Series, ages: int) -> Expectations:
    spells = to_spells(model, series, ages)
    summary, smoothed, starts, moves, driver = smoothing.run_smoother(spells)
    weights = Weights(smoothed)
    if (probs := driver_probs(model, series)) is not None and driver is not None:
        # A last row's Z drives nothing, so only the row itself tells of it.
        driving = resized(driver.mT, probs.shape[-1], axis=-1)
        by_level = jnp.where(spells.rows.end[:, None, None], smoothed[..., None] * probs, driving)
        weights = Weights(smoothed, model.transition.driver, by_level)
    jumps = moves.jump.reshape(model.transition.probs.shape) if model.logit is None else moves.jump
    return Expectations(
        summary.log_predictive.sum(),
        starts.sum(axis=1),
        jumps,
        weights,
        (starts, moves, smoothed, driver),
        AgeCounts(starts, moves, summary.doubt),
    )
