"""Inference without durations."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels import forward_backward, log_space
from jaxregime.kernels import viterbi as best_path
from jaxregime.kernels.arithmetic import contract, long_sum, normalise, safe_divide, safe_log
from jaxregime.kernels.chain import Chain, Filtered, Smoothed, pick
from jaxregime.model import driver
from jaxregime.model.expectations import Expectations
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.emissions.base import Marginals, Weights
from jaxregime.parts.series import Series


def _chain(model: RegimeModel, series: Series, driver_probs: Float[Array, "T K L"] | None) -> Chain:
    probs, (log_emission, index) = model.transition.probs, driver.log_emissions(model, series)
    if driver_probs is not None:
        probs, index = driver.average_over_driver(model, driver_probs), None
    log_start = safe_log(model.initial.probabilities(model.transition))
    return Chain(log_start, safe_log(probs), log_emission, series.first, series.valid, index)


def to_chain(model: RegimeModel, series: Series) -> Chain:
    model, series = matched(model, series)
    return _chain(model, series, driver.driver_probs(model, series))


@jax.jit
def log_likelihood(model: RegimeModel, series: Series) -> Float[Array, ""]:
    return forward_backward.log_likelihood(to_chain(model, series)) + long_sum(series.row_log_jacobian)


@jax.jit
def filter_regimes(model: RegimeModel, series: Series) -> Filtered:
    result = forward_backward.run_filter(to_chain(model, series))
    units = series.row_log_jacobian
    return Filtered(result.log_likelihood + long_sum(units), result.log_predictive + units, result.filtered)


@jax.jit
def smooth_regimes(model: RegimeModel, series: Series) -> Smoothed:
    result = forward_backward.run_smoother(to_chain(model, series))
    return result._replace(log_likelihood=result.log_likelihood + long_sum(series.row_log_jacobian))


@jax.jit
def viterbi(model: RegimeModel, series: Series) -> Int[Array, " T"]:
    return best_path.viterbi(to_chain(model, series))


@jax.jit
def sample_path(model: RegimeModel, series: Series, key: PRNGKeyArray) -> Int[Array, " T"]:
    return log_space.sample_path(to_chain(model, series), key)


@functools.partial(jax.jit, static_argnames="steps")
def forecast_regimes(
    model: RegimeModel, series: Series, marginals: Marginals, origins: Int[Array, "*origins"], steps: int
) -> Float[Array, "*origins H K"]:
    chain = to_chain(model, series)
    # The first move knows the origin's Z. Later ones average over the Z that each regime emits.
    first_move = jnp.exp(pick(chain.log_transition, None if chain.picks is None else chain.picks[origins]))
    later_move = model.transition.probs
    if model.transition.driver is not None and marginals.probs is not None:
        later_move = driver.average_over_driver(model, marginals.probs[:, model.transition.driver])

    def step(regimes: Array, _: None) -> tuple[Array, Array]:
        return normalise(contract("...i,ij->...j", regimes, later_move)), regimes

    _, log_predictive, filtered = forward_backward.run_filter(chain)
    impossible = ~jnp.isfinite(log_predictive)
    undefined = jnp.asarray(impossible.any() & (origins >= impossible.argmax()))[..., None]
    following = contract("...i,...ij->...j", jnp.where(undefined, jnp.nan, filtered[origins]), first_move)
    return jnp.moveaxis(jax.lax.scan(step, following, length=steps)[1], 0, -2)


def expect(model: RegimeModel, series: Series) -> Expectations:
    """The E-step: equations 11 to 14 of the GBN-HMM paper."""
    driver_probs = driver.driver_probs(model, series)
    chain = _chain(model, series, driver_probs)
    result = forward_backward.run_smoother(chain)
    moves, weights = result.moves, Weights(result.smoothed)
    if driver_probs is not None:
        # Each move is shared among the levels of Z that could have driven it.
        table = driver.resized(model.transition.probs, driver_probs.shape[-1])
        ratio = safe_divide(result.moves, driver.average_over_driver(model, driver_probs))
        moves = driver.resized(
            table * contract("tiz,tij->zij", driver_probs, ratio), len(model.transition.probs)
        )
        support = jnp.where(
            chain.ends[:, None, None], result.smoothed[..., None], contract("tij,zij->tiz", ratio, table)
        )
        weights = Weights(result.smoothed, model.transition.driver, driver_probs * support)
    return Expectations(
        result.log_likelihood, forward_backward.expected_starts(chain, result), moves, weights
    )
