"""Any model and a series, as a chain over regimes and ages."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import log_sum_exp, normalise, row_sum, safe_log
from jaxregime.kernels.semi_markov.hazards import log_hazards, log_occupancy
from jaxregime.kernels.semi_markov.spells import Moves, Spells
from jaxregime.model.driver import driver_probs, log_emissions, resized
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.emissions.base import Marginals
from jaxregime.parts.initial import Dwell
from jaxregime.parts.series import Series


class Dynamics(NamedTuple):
    log_initial: Float[Array, "K D"]
    log_moves: Moves
    dwell: Dwell


def dynamics(model: RegimeModel, ages: int, odds: tuple[Array, Array] | None = None) -> Dynamics:
    """How series start and move. `odds` stands in for what the duration's `shifted_log_odds` would give."""
    probs, duration = model.transition.probs.reshape(-1, model.regimes, model.regimes), model.duration
    elsewhere = jnp.where(jnp.eye(model.regimes, dtype=bool)[None], 0, probs)
    leaving, dwell = row_sum(elsewhere)[..., None], None
    log_age = jnp.where(jnp.arange(ages) == 0, 0, -jnp.inf).astype(probs.dtype)[None]
    if duration is None:
        staying = jnp.diagonal(probs, axis1=1, axis2=2)[..., None]
        log_stay, log_leave = (jnp.repeat(safe_log(x), ages, axis=-1) for x in (staying, leaving))
    else:
        log_odds, shifted = odds or duration.shifted_log_odds(ages)
        log_stay, log_leave = log_hazards(jnp.where(leaving > 0, shifted, -jnp.inf))
        if duration.censored:
            log_rows = jnp.where((leaving > 0).any(axis=0), log_occupancy(log_odds), log_age)
            log_dwell = log_sum_exp(log_rows)
            log_age, dwell = log_rows - log_dwell[:, None], jnp.exp(log_dwell)
    log_start = safe_log(model.initial.probabilities(model.transition, dwell))
    # With durations the rows are the jumps already. In a pooled fit they sum to less than one, on purpose.
    jumps = normalise(elsewhere) if duration is None else elsewhere
    return Dynamics(log_start[:, None] + log_age, Moves(log_stay, log_leave, safe_log(jumps)), dwell)


def _by_level(model: RegimeModel, probs: Float[Array, "*T K L"]) -> Float[Array, "*T Z K"]:
    return safe_log(resized(probs, len(model.transition.probs), axis=-1).mT)


def to_spells(model: RegimeModel, series: Series, ages: int) -> Spells:
    model, series = matched(model, series)
    log_emission, choices = log_emissions(model, series)
    spells = Spells(*dynamics(model, ages)[:2], log_emission, series.first, series.valid, choices)
    if (probs := driver_probs(model, series)) is None:
        return spells
    return spells._replace(choices=None, log_driver=_by_level(model, probs))


def log_levels(model: RegimeModel, marginals: Marginals | None = None) -> Float[Array, "Z K"] | None:
    """log P(Z | regime), if there is a Z."""
    if model.transition.driver is None:
        return None
    probs = (marginals or model.emission.marginals()).probs
    assert probs is not None
    return _by_level(model, probs[:, model.transition.driver])
