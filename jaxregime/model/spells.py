"""Any model and a series, as a chain over regimes and ages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import log_sum_exp, normalise, row_sum, safe_log
from jaxregime.kernels.semi_markov.hazards import log_hazards, log_occupancy
from jaxregime.kernels.semi_markov.spells import Moves, Spells
from jaxregime.model.driver import drive_of, driver_probs, log_emissions, resized, unseen_drive
from jaxregime.model.histories import spread_moves, spread_start
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.emissions.base import Marginals, tile
from jaxregime.parts.initial import Dwell
from jaxregime.parts.logit import Drive
from jaxregime.parts.series import Series


class Dynamics(NamedTuple):
    log_initial: Float[Array, "S D"]
    log_moves: Moves  # for each level of Z or, with a logit, for each row of its drive
    dwell: Dwell


def dynamics(
    model: RegimeModel,
    ages: int,
    drive: Drive | None = None,
    *,
    odds: tuple[Array, Array] | None = None,
    states: int | None = None,
) -> Dynamics:
    """How series start and move. `odds` stands in for what the duration's `shifted_log_odds` would give."""
    transition, duration, states = model.transition, model.duration, states or model.regimes
    probs = transition.probs.reshape(-1, model.regimes, model.regimes)
    if model.logit is not None and drive is not None:
        probs = model.logit.matrices(drive)
        transition = transition.replace(probs=probs[0])
    probs = spread_moves(probs, states)
    elsewhere = jnp.where(jnp.eye(states, dtype=bool)[None], 0, probs)
    leaving, dwell = row_sum(elsewhere)[..., None], None
    log_age = jnp.where(jnp.arange(ages) == 0, 0, -jnp.inf).astype(probs.dtype)[None]
    if duration is None:
        staying = jnp.diagonal(probs, axis1=1, axis2=2)[..., None]
        log_stay, log_leave = (jnp.repeat(safe_log(x), ages, axis=-1) for x in (staying, leaving))
    else:
        log_odds, shifted = odds or duration.shifted_log_odds(ages, drive)
        log_stay, log_leave = log_hazards(jnp.where(leaving == 0, -jnp.inf, shifted))
        if duration.censored:
            log_rows = jnp.where((leaving > 0).any(axis=0), log_occupancy(log_odds), log_age)
            log_dwell = log_sum_exp(log_rows)
            log_age, dwell = log_rows - log_dwell[:, None], jnp.exp(log_dwell)
    log_start = safe_log(spread_start(model.initial.probabilities(transition, dwell), states))
    # With durations the rows are the jumps already. In a pooled fit they sum to less than one, on purpose.
    jumps = normalise(elsewhere) if duration is None else elsewhere
    return Dynamics(log_start[:, None] + log_age, Moves(log_stay, log_leave, safe_log(jumps)), dwell)


def _by_level(model: RegimeModel, probs: Float[Array, "*T K L"]) -> Float[Array, "*T Z K"]:
    return safe_log(resized(probs, len(model.transition.probs), axis=-1).mT)


def to_spells(model: RegimeModel, series: Series, ages: int, *, log_emission: Array | None = None) -> Spells:
    """`log_emission`, [T, K], stands in for the model's, and then regimes stand in for its states."""
    model, series = matched(model, series)
    own, choices = log_emissions(model, series)
    log_emission, drive = own if log_emission is None else log_emission, drive_of(model, series)
    states = log_emission.shape[1]
    if drive is not None:
        choices = jnp.arange(len(series.valid), dtype=jnp.int32)
    spells = Spells(
        *dynamics(model, ages, drive, states=states)[:2], log_emission, series.first, series.valid, choices
    )
    if (probs := driver_probs(model, series)) is None:
        return spells
    return spells._replace(choices=None, log_driver=tile(_by_level(model, probs), states))


def log_levels(model: RegimeModel, marginals: Marginals | None = None) -> Float[Array, "Z K"] | None:
    """log P(Z | regime), if Z picks a matrix."""
    if model.transition.driver is None:
        return None
    probs = (marginals or model.emission.marginals()).probs
    assert probs is not None
    return _by_level(model, probs[:, model.transition.driver])


def usual_moves(model: RegimeModel, ages: int) -> Moves:
    """The log chances of each level of Z and each move, on a row to come with its covariates at zero."""
    model = jax.tree.map(jnp.asarray, model)
    drive = None if model.logit is None else unseen_drive(model, model.emission.marginals())
    log_moves, levels = dynamics(model, ages, drive).log_moves, log_levels(model)
    if levels is None:
        return log_moves
    return log_moves._replace(
        stay=log_moves.stay + levels[..., None], leave=log_moves.leave + levels[..., None]
    )
