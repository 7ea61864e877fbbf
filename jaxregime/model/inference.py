"""What a series says about its regimes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels import forward_backward, log_space
from jaxregime.kernels import viterbi as best_path
from jaxregime.kernels.arithmetic import contract, long_sum, safe_divide, safe_log
from jaxregime.kernels.chain import Chain, Filtered, Smoothed
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.emissions.base import Weights
from jaxregime.parts.series import Series


def _driver_probs(model: RegimeModel, series: Series) -> Float[Array, "T K L"] | None:
    """P(Z | regime, the row's observed cells), if Z may be missing."""
    driver, discrete = model.transition.driver, model.emission.discrete
    if driver is None or discrete is None or not series.has_level_gaps:
        return None
    return discrete.level_probs(series, driver)


def _resized(table: Float[Array, "Z K K"], levels: int) -> Float[Array, "L K K"]:
    """The transition and the emission may pad Z to different numbers of levels."""
    return jnp.pad(table[:levels], ((0, max(levels - len(table), 0)), (0, 0), (0, 0)))


def average_over_driver(model: RegimeModel, driver_probs: Float[Array, "*T K L"]) -> Float[Array, "*T K K"]:
    """The move from each regime when Z is not known."""
    return contract(
        "...iz,zij->...ij", driver_probs, _resized(model.transition.probs, driver_probs.shape[-1])
    )


def _chain(model: RegimeModel, series: Series, driver_probs: Float[Array, "T K L"] | None) -> Chain:
    probs, index, log_emission = model.transition.probs, None, model.emission.log_prob(series)
    if model.transition.driver is not None:
        level = series.levels[:, model.transition.driver]
        log_emission += jnp.where(level < len(probs), 0, jnp.nan)[:, None]
        if driver_probs is None:
            index = jnp.clip(level, 0, len(probs) - 1)
        else:
            probs = average_over_driver(model, driver_probs)
    return Chain(
        safe_log(model.start_probs), safe_log(probs), log_emission, series.first, series.valid, index
    )


def to_chain(model: RegimeModel, series: Series) -> Chain:
    model, series = matched(model, series)
    return _chain(model, series, _driver_probs(model, series))


@jax.jit
def log_likelihood(model: RegimeModel, series: Series) -> Float[Array, ""]:
    """log p(series), with gaps marginalised."""
    return forward_backward.log_likelihood(to_chain(model, series)) + long_sum(series.row_log_jacobian)


@jax.jit
def filter_regimes(model: RegimeModel, series: Series) -> Filtered:
    """Each row's `log_predictive` density and `filtered` regime probabilities. Neither looks ahead."""
    result = forward_backward.run_filter(to_chain(model, series))
    units = series.row_log_jacobian
    return Filtered(result.log_likelihood + long_sum(units), result.log_predictive + units, result.filtered)


@jax.jit
def smooth_regimes(model: RegimeModel, series: Series) -> Smoothed:
    """Regime probabilities given the whole series, and the expected `moves` between regimes."""
    result = forward_backward.run_smoother(to_chain(model, series))
    return result._replace(log_likelihood=result.log_likelihood + long_sum(series.row_log_jacobian))


@jax.jit
def viterbi(model: RegimeModel, series: Series) -> Int[Array, " T"]:
    """The most probable path of regimes."""
    return best_path.viterbi(to_chain(model, series))


@jax.jit
def sample_path(model: RegimeModel, series: Series, key: PRNGKeyArray) -> Int[Array, " T"]:
    """A path of regimes drawn from their posterior."""
    return log_space.sample_path(to_chain(model, series), key)


class Expectations(NamedTuple):
    log_likelihood: Float[Array, ""]  # of the standardised columns
    starts: Float[Array, " K"]
    moves: Float[Array, "*Z K K"]
    weights: Weights


def expect(model: RegimeModel, series: Series) -> Expectations:
    """The E-step: equations 11 to 14 of the GBN-HMM paper."""
    driver_probs = _driver_probs(model, series)
    chain = _chain(model, series, driver_probs)
    result = forward_backward.run_smoother(chain)
    moves, weights = result.moves, Weights(result.smoothed)
    if driver_probs is not None:
        # Each move is shared among the levels of Z that could have driven it.
        table = _resized(model.transition.probs, driver_probs.shape[-1])
        ratio = safe_divide(result.moves, average_over_driver(model, driver_probs))
        moves = _resized(table * contract("tiz,tij->zij", driver_probs, ratio), len(model.transition.probs))
        support = jnp.where(
            chain.ends[:, None, None], result.smoothed[..., None], contract("tij,zij->tiz", ratio, table)
        )
        weights = Weights(result.smoothed, model.transition.driver, driver_probs * support)
    return Expectations(
        result.log_likelihood, forward_backward.expected_starts(chain, result), moves, weights
    )
