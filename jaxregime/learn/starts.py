"""Where a fit begins: a rough clustering of the rows, and one M-step on it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import cross_sum, normalise, row_sum, safe_divide
from jaxregime.learn.clusters import (
    UNIFORMS,
    active_regimes,
    cluster_rows,
    driver_levels,
    following,
    in_allowed_order,
)
from jaxregime.learn.loop import ROUGH_TOLERANCE, climb
from jaxregime.model import markov
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.base import is_traced
from jaxregime.parts.emissions.base import Weights
from jaxregime.parts.initial import FixedStart
from jaxregime.parts.prior import DEFAULT_PRIOR, Prior
from jaxregime.parts.series import Series
from jaxregime.parts.supports import imposed
from jaxregime.parts.transitions import refit

WARM_UP = 40
_MARKOV_ITERATIONS = (30, 10, 3)


def _smoothing(prior: Prior | None, moves: float) -> Prior:
    """Whatever the fit's prior, a start must not rule anything out."""
    given = prior or DEFAULT_PRIOR
    return dataclasses.replace(given, transition=moves, table=given.table or 1.0, variance=1.0, pooling=0.0)


def _settled(start: RegimeModel, series: Series, prior: Prior | None, iterations: Array | int) -> RegimeModel:
    given = (start, series, _smoothing(prior, 1.0), iterations, ROUGH_TOLERANCE)
    return climb(*given, optimiser=None, capacity=1, ages=2).model


def _without_durations(model: RegimeModel) -> RegimeModel:
    """The HMM with the same moves between spells."""
    probs = model.transition.probs
    transition = model.transition.replace(
        probs=normalise(probs + jnp.broadcast_to(jnp.diag(active_regimes(model)), probs.shape))
    )
    if model.logit is not None:
        transition = transition.replace(between_spells=False)
    return model.replace(transition=transition, duration=None, fixed=None, tied=None)


def _with_durations(model: RegimeModel, plain: RegimeModel, rows: Array) -> RegimeModel:
    """`model`, with the emissions, the moves and the mean durations of an HMM."""
    assert model.duration is not None
    probs, diagonal = plain.transition.probs, jnp.eye(model.regimes, dtype=bool)
    jumps = jnp.where(jnp.broadcast_to(diagonal, probs.shape), 0, probs)
    stay, leave = (x.reshape(-1, model.regimes) for x in (row_sum(probs - jumps), row_sum(jumps)))
    log_rates = jnp.log(jnp.clip(jnp.where(leave > 0, safe_divide(stay, leave), 1), 0.01, rows))
    duration = model.duration.with_rates(jnp.exp(log_rates.mean(axis=0)))
    if duration.shifts is not None:
        duration = duration.replace(shifts=(log_rates.mean(axis=0, keepdims=True) - log_rates).T)
    transition = model.transition.replace(probs=refit(model.transition.probs, jumps))
    start = model.replace(
        initial=plain.initial, transition=transition, emission=plain.emission, duration=duration
    )
    return _restricted(start, model)


def _restricted(start: RegimeModel, model: RegimeModel) -> RegimeModel:
    if not (model.fixed or model.tied):
        return start
    return imposed(start, model, normalise(active_regimes(model).astype(model.transition.probs.dtype)))


def _from_members(
    model: RegimeModel, series: Series, members: Float[Array, "T K"], prior: Prior | None, random: Array
) -> RegimeModel:
    origins, probs = members, model.transition.probs
    if model.transition.driver is not None:
        origins = (driver_levels(model, series)[:, :, None] * members[:, None]).reshape(len(members), -1)
    moves = cross_sum(origins, following(members, series)).reshape(probs.shape)
    smoothing = _smoothing(prior, 4.0).scaled_to(series)
    start = model.replace(
        transition=model.transition.maximise(jnp.where(probs > 0, moves, 0), smoothing),
        emission=model.emission.started(series, Weights(members), smoothing, random[2:]),
    )
    return _restricted(start, model)


def _with_any_move(model: RegimeModel) -> RegimeModel:
    even = normalise(active_regimes(model).astype(model.transition.probs.dtype))
    transition = model.transition.replace(probs=jnp.broadcast_to(even, model.transition.probs.shape))
    return model.replace(initial=FixedStart(even), transition=transition, fixed=None, tied=None)


@functools.partial(jax.jit, static_argnames="forbids")
def rough_start(
    model: RegimeModel,
    series: Series,
    key: PRNGKeyArray,
    number: Array | int,
    prior: Prior | None,
    forbids: bool,
) -> RegimeModel:
    model, series = matched(model, series)
    rows, dtype = len(series.valid), series.values.dtype
    if model.duration is not None:
        # Rigid laws such as the Poisson hardly move from a rough clustering's short spells.
        start = rough_start(_without_durations(model), series, key, number, prior, forbids)
        iterations = jnp.asarray(_MARKOV_ITERATIONS)[number % len(_MARKOV_ITERATIONS)]
        return _with_durations(
            model, _settled(start, series, prior, iterations), series.valid.sum(dtype=dtype)
        )
    random = jax.random.uniform(jax.random.fold_in(key, number), (UNIFORMS + rows,), dtype)
    random, weight = random[:-rows], (0.5 + random[-rows:]) * series.valid
    if not forbids or series.known is not None:
        return _from_members(
            model, series, cluster_rows(model, series, number, random, weight, None), prior, random
        )

    # Some starts cut the series by time. The others first find regimes that may follow each other freely.
    by_time = number % 3 == 2
    members = cluster_rows(model, series, number, random, weight, by_time * (1 + 4 * random[1]))
    free = _settled(
        _from_members(_with_any_move(model), series, members, prior, random), series, prior, WARM_UP
    )
    members = jnp.where(by_time, members, markov.smooth_regimes(free, series).smoothed)
    return _from_members(model, series, in_allowed_order(model, series, members), prior, random)


def forbids_moves(model: RegimeModel) -> bool:
    """Between regimes that are not padding, as far as is known before the call is compiled."""
    if is_traced(model.transition):
        return False
    allowed = (np.asarray(model.transition.probs) > 0).reshape(-1, model.regimes, model.regimes).any(axis=0)
    active = allowed.any(axis=0) | (np.arange(model.regimes) == 0)
    return not (allowed | np.eye(model.regimes, dtype=bool))[active][:, active].all()


def warm_up(model: RegimeModel, number: Int[Array, ""] | int) -> Int[Array, ""] | int | None:
    """The iterations without pooling that a rough start needs, if its model needs any.

    Pooling at once locks in the clustering's idea of what Z does. That may be right, so some starts try it.
    """
    if model.transition.driver is None or model.duration is not None:
        return None
    return WARM_UP * (number % 4 != 2)


def draw_start(
    model: RegimeModel,
    series: Series,
    key: PRNGKeyArray,
    number: Int[Array, ""] | int = 0,
    prior: Prior | None = None,
) -> RegimeModel:
    """Starting values in the shape of `model`, which also gives the forbidden moves and the padding.

    `number` counts the starts that share `key`.
    """
    start = rough_start(model, series, key, number, prior, forbids_moves(model))
    iterations = warm_up(model, number)
    return start if iterations is None else _settled(start, series, prior, iterations)
