"""Where a fit begins: a rough clustering of the rows, and one M-step on it.

Regimes may differ in level, in spread, in how columns move together or in the Z that led to them, and may
last for one row or hundreds. Successive starts look for different ones of these.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import contract, cross_sum, normalise, row_sum, safe_divide
from jaxregime.learn.loop import ROUGH_TOLERANCE, climb
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.emissions.base import Weights
from jaxregime.parts.prior import DEFAULT_PRIOR, Prior
from jaxregime.parts.series import Series
from jaxregime.parts.transitions import refit

# By start: the rows averaged together, then the weight on level, on spread and on the previous row's Z.
_STYLES = ((1, 1.0, 0.0, 6.0), (12, 0.5, 1.0, 0.0), (1, 1.0, 0.3, 6.0), (4, 1.0, 0.0, 0.0),
           (1, 1.0, 0.0, 2.0), (40, 1.0, 1.0, 0.0), (2, 1.0, 0.5, 6.0), (6, 0.0, 1.0, 0.0))  # fmt: skip
WARM_UP = 40
_PROJECTIONS = 6
_TRIALS = 8
_CLUSTER_STEPS = 3
_MARKOV_ITERATIONS = (30, 10, 3)


def _standardised(features: Float[Array, "T F"], known: Bool[Array, "T #F"]) -> Float[Array, "T F"]:
    def mean(x: Array) -> Array:
        return safe_divide(jnp.where(known, x, 0).sum(0, keepdims=True), known.sum(0, x.dtype, keepdims=True))

    centred = jnp.where(known, features - mean(features), 0)
    return safe_divide(centred, jnp.sqrt(mean(centred**2)))


def _features(
    model: RegimeModel, series: Series, style: Array, random: Float[Array, " R"]
) -> Float[Array, "T F"]:
    rows, valid = len(series.valid), series.valid[:, None]
    level = _standardised(series.values, series.observed & valid)
    if model.emission.discrete is not None:
        # Each level of each column stands for a fixed random vector.
        columns = series.levels.shape[1]
        entries = (jnp.maximum(series.levels, 0) * columns + jnp.arange(columns)[None]) % (
            len(random) // _PROJECTIONS
        )
        embedded = row_sum(random.reshape(-1, _PROJECTIONS)[entries].mT)
        level = jnp.hstack([level, _standardised(embedded, valid)])
    directions = jnp.resize(random[::-1] - 0.5, (level.shape[1], min(2 * level.shape[1] - 1, _PROJECTIONS)))
    spread = jnp.abs(contract("tf,fp->tp", level, directions))

    block = (jnp.arange(rows) / style[0] + random[0]).astype(jnp.int32)
    sums = jax.ops.segment_sum(jnp.where(valid, jnp.hstack([valid, level, spread]), 0), block, rows + 1)[
        block
    ]
    averaged = _standardised(safe_divide(sums[:, 1:], sums[:, :1]), valid)
    groups = jnp.split(averaged, [level.shape[1]], axis=1)
    weighted = [
        weight * group / group.shape[1] ** 0.5 for weight, group in zip(style[1:3], groups, strict=True)
    ]
    if model.transition.driver is not None:
        weighted.append(style[3] * jnp.roll(_driver_levels(model, series), 1, axis=0))
    return jnp.hstack(weighted)


def _driver_levels(model: RegimeModel, series: Series) -> Float[Array, "T Z"]:
    level = series.levels[:, model.transition.driver]
    return jax.nn.one_hot(level, len(model.transition.probs), dtype=series.values.dtype)


def _cluster(
    features: Float[Array, "T F"], weight: Float[Array, " T"], active: Array, random: Array
) -> Array:
    """Weighted k-means++, as a [T, K] array with each row's weight in its cluster's column."""

    def distances(centres: Float[Array, "J F"]) -> Float[Array, "T J"]:
        products = contract("tf,jf->tj", features, centres)
        return jnp.maximum(row_sum(features**2)[:, None] - 2 * products + row_sum(centres**2)[None], 0)

    def seed(nearest: Float[Array, " T"], uniforms: Array) -> tuple[Array, Array]:
        """Of a few far rows, take the one that brings all rows closest."""
        mass = jnp.cumsum(weight * jnp.where(jnp.isinf(nearest), 1, nearest + 1e-9))
        trials = features[jnp.sum(mass[None] <= uniforms[:, None] * mass[-1], axis=1)]
        closer = jnp.minimum(nearest[:, None], distances(trials))
        best = contract("t,tj->j", weight, closer).argmin()
        return closer[:, best], trials[best]

    def assign(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        nearest = jnp.where(active[None], distances(carry[0]), jnp.inf).argmin(axis=1)
        members = weight[:, None] * jax.nn.one_hot(nearest, len(active), dtype=weight.dtype)
        moved = safe_divide(contract("tk,tf->kf", members, features), members.sum(axis=0)[:, None])
        return (moved, members), None

    _, centres = jax.lax.scan(
        seed, jnp.full_like(weight, jnp.inf), jnp.resize(random, (len(active), _TRIALS))
    )
    empty = jnp.zeros((len(weight), len(active)), weight.dtype)
    return jax.lax.scan(assign, (centres, empty), length=_CLUSTER_STEPS)[0][1]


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
    active = (probs > 0).reshape(-1, model.regimes).any(axis=0) | (
        model.initial.probabilities(model.transition) > 0
    )
    staying = jnp.broadcast_to(jnp.diag(active), probs.shape)
    return model.replace(transition=model.transition.replace(probs=normalise(probs + staying)), duration=None)


def _with_durations(model: RegimeModel, markov: RegimeModel, rows: Array) -> RegimeModel:
    """`model`, with the emissions, the moves and the mean durations of an HMM."""
    assert model.duration is not None
    probs, diagonal = markov.transition.probs, jnp.eye(model.regimes, dtype=bool)
    jumps = jnp.where(jnp.broadcast_to(diagonal, probs.shape), 0, probs)
    stay, leave = (x.reshape(-1, model.regimes) for x in (row_sum(probs - jumps), row_sum(jumps)))
    log_rates = jnp.log(jnp.clip(jnp.where(leave > 0, safe_divide(stay, leave), 1), 0.01, rows))
    duration = model.duration.with_rates(jnp.exp(log_rates.mean(axis=0)))
    if duration.shifts is not None:
        duration = duration.replace(shifts=(log_rates.mean(axis=0, keepdims=True) - log_rates).T)
    transition = model.transition.replace(probs=refit(model.transition.probs, jumps))
    return markov.replace(transition=transition, duration=duration)


@jax.jit
def rough_start(
    model: RegimeModel, series: Series, key: PRNGKeyArray, number: Int[Array, ""] | int, prior: Prior | None
) -> RegimeModel:
    model, series = matched(model, series)
    if model.duration is not None:
        # Rigid laws such as the Poisson hardly move from a rough clustering's short spells.
        start = rough_start(_without_durations(model), series, key, number, prior)
        iterations = jnp.asarray(_MARKOV_ITERATIONS)[number % len(_MARKOV_ITERATIONS)]
        markov = _settled(start, series, prior, iterations)
        return _with_durations(model, markov, series.valid.sum(dtype=series.values.dtype))
    rows, dtype, probs = len(series.valid), series.values.dtype, model.transition.probs
    random = jax.random.uniform(jax.random.fold_in(key, number), (_PROJECTIONS * 257 + rows,), dtype)
    random, weight = random[:-rows], (0.5 + random[-rows:]) * series.valid
    style = jnp.asarray(_STYLES, dtype)[number % len(_STYLES)]
    active = (probs > 0).reshape(-1, model.regimes).any(axis=0)
    members = _cluster(_features(model, series, style, random), weight, active, random[1:])

    origins = members
    if model.transition.driver is not None:
        origins = (_driver_levels(model, series)[:, :, None] * members[:, None]).reshape(rows, -1)
    moves = cross_sum(origins, jnp.roll(members * series.continues[:, None], -1, axis=0)).reshape(probs.shape)

    smoothing = _smoothing(prior, 4.0).scaled_to(series)
    return model.replace(
        transition=model.transition.maximise(moves, smoothing),
        emission=model.emission.maximise(series, Weights(members), smoothing, True),
    )


def warm_up(model: RegimeModel, number: Int[Array, ""] | int) -> Int[Array, ""] | int | None:
    """The iterations without pooling that a rough start needs, if its model needs any.

    Pooling at once locks in the clustering's idea of what Z does. That may be right, so some starts try it.
    """
    if model.transition.driver is None or model.duration is not None:
        return None
    return WARM_UP * (number % 4 != 2)


@jax.jit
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
    start = rough_start(model, series, key, number, prior)
    iterations = warm_up(model, number)
    return start if iterations is None else _settled(start, series, prior, iterations)
