"""Inference without durations."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels import forward_backward, log_space, paths
from jaxregime.kernels.arithmetic import contract, long_sum, normalise, safe_divide, safe_log
from jaxregime.kernels.chain import Chain, Filtered, Smoothed, pick
from jaxregime.model import driver
from jaxregime.model.expectations import Expectations
from jaxregime.model.histories import by_regime, moves_by_regime, spread_moves, spread_start
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.emissions.base import Marginals, Weights
from jaxregime.parts.logit import Drive
from jaxregime.parts.series import Series


def _between_regimes(model: RegimeModel, series: Series, driver_probs: Float[Array, "T K L"] | None) -> Chain:
    """Its start and its moves are those of regimes, and its emissions those of states."""
    probs, (log_emission, index) = model.transition.probs, driver.log_emissions(model, series)
    transition = model.transition
    if driver_probs is not None:
        probs, index = driver.average_over_driver(model, driver_probs), None
    elif model.logit is not None:
        probs = model.logit.matrices(driver.drive_of(model, series))  # type: ignore[arg-type]
        transition = transition.replace(probs=probs[0])
    log_start = safe_log(model.initial.probabilities(transition))
    return Chain(log_start, safe_log(probs), log_emission, series.first, series.valid, index)


def _chain(model: RegimeModel, series: Series, driver_probs: Float[Array, "T K L"] | None) -> Chain:
    chain, states = _between_regimes(model, series, driver_probs), model.emission.states
    if states == model.regimes:
        return chain
    return chain._replace(
        log_initial=safe_log(spread_start(jnp.exp(chain.log_initial), states)),
        log_transition=spread_moves(chain.log_transition, states, -jnp.inf),
    )


def to_chain(model: RegimeModel, series: Series) -> Chain:
    model, series = matched(model, series)
    return _chain(model, series, driver.driver_probs(model, series))


def potentials(model: RegimeModel, series: Series) -> tuple:
    """The logs of the start and of the moves, whose expected uses `expect` counts."""
    return _between_regimes(model, series, driver.driver_probs(model, series))[:2]


@jax.jit
def log_likelihood(model: RegimeModel, series: Series) -> Float[Array, ""]:
    return forward_backward.log_likelihood(to_chain(model, series)) + long_sum(series.row_log_jacobian)


@jax.jit
def filter_regimes(model: RegimeModel, series: Series) -> Filtered:
    result = forward_backward.run_filter(to_chain(model, series))
    units = series.row_log_jacobian
    filtered = by_regime(result.filtered, model.regimes)
    return Filtered(result.log_likelihood + long_sum(units), result.log_predictive + units, filtered)


@functools.partial(jax.jit, static_argnames="in_logs")
def smooth_regimes(model: RegimeModel, series: Series, in_logs: bool = False) -> Smoothed:
    """In logs it is slower, but compiles in a quarter of the time."""
    total, filtered, smoothed, moves = (log_space if in_logs else forward_backward).run_smoother(
        to_chain(model, series)
    )
    return Smoothed(
        total + long_sum(series.row_log_jacobian),
        by_regime(filtered, model.regimes),
        by_regime(smoothed, model.regimes),
        moves_by_regime(moves if model.logit is None else moves.sum(axis=0), model.regimes),
    )


def _regimes_on(model: RegimeModel, path: Int[Array, " T"]) -> Int[Array, " T"]:
    return jnp.where(path < 0, path, path % model.regimes) if model.emission.memory else path


@jax.jit
def viterbi(model: RegimeModel, series: Series) -> Int[Array, " T"]:
    return _regimes_on(model, paths.viterbi(to_chain(model, series)))


@jax.jit
def sample_path(model: RegimeModel, series: Series, key: PRNGKeyArray) -> Int[Array, " T"]:
    return _regimes_on(model, paths.sample_path(to_chain(model, series), key))


def _moved(chain: Chain, result: Filtered, origins: Int[Array, " O"]) -> Float[Array, "O S"]:
    move = jnp.exp(pick(chain.log_transition, None if chain.picks is None else chain.picks[origins]))
    return contract("...i,...ij->...j", result.filtered[origins], move)


def next_states(
    model: RegimeModel, series: Series, origins: Int[Array, " O"]
) -> tuple[Filtered, Float[Array, "O S"]]:
    """The filter, and P(the next row's state | the rows up to each origin)."""
    chain = to_chain(model, series)
    result = forward_backward.run_filter(chain)
    return result._replace(filtered=by_regime(result.filtered, model.regimes)), _moved(chain, result, origins)


def predicted_states(model: RegimeModel, series: Series) -> Float[Array, "T S"]:
    """P(each row's state | the earlier rows)."""
    chain = to_chain(model, series)
    moved = _moved(chain, forward_backward.run_filter(chain), jnp.arange(len(chain.first)) - 1)
    return jnp.where(chain.restarts[:, None], jnp.exp(chain.log_initial)[None], moved)


def states_ahead(
    model: RegimeModel, states: Float[Array, " S"], marginals: Marginals, drive: Drive | None, steps: int
) -> Float[Array, "H S"]:
    """From the first step's. Later moves average over the Z that each regime emits."""
    moves = model.transition.probs
    if model.logit is not None and drive is not None:
        moves = model.logit.matrices(drive)
    elif model.transition.driver is not None and marginals.probs is not None:
        moves = driver.average_over_driver(model, marginals.probs[:, model.transition.driver])

    def step(states: Array, number: Array) -> tuple[Array, Array]:
        move = moves if drive is None else moves[jnp.minimum(number, len(moves) - 1)]
        return normalise(contract("i,ij->j", states, spread_moves(move, len(states)))), states

    return jax.lax.scan(step, states, jnp.arange(steps))[1]


def expect(model: RegimeModel, series: Series) -> Expectations:
    """The E-step: equations 11 to 14 of the GBN-HMM paper."""
    driver_probs = driver.driver_probs(model, series)
    chain = _chain(model, series, driver_probs)
    result = forward_backward.run_smoother(chain)
    starts, smoothed = (
        forward_backward.expected_starts(chain, result),
        by_regime(result.smoothed, model.regimes),
    )
    moves, weights = moves_by_regime(result.moves, model.regimes), Weights(smoothed)
    uses = (by_regime(starts, model.regimes), moves, result.smoothed)
    if driver_probs is not None:
        # Each move is shared among the levels of Z that could have driven it.
        table = driver.resized(model.transition.probs, driver_probs.shape[-1])
        ratio = safe_divide(moves, driver.average_over_driver(model, driver_probs))
        moves = driver.resized(
            table * contract("tiz,tij->zij", driver_probs, ratio), len(model.transition.probs)
        )
        support = jnp.where(
            chain.ends[:, None, None], smoothed[..., None], contract("tij,zij->tiz", ratio, table)
        )
        weights = Weights(smoothed, model.transition.driver, driver_probs * support)
    return Expectations(result.log_likelihood, uses[0], moves, weights, uses)
