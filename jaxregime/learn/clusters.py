"""A rough clustering of the rows.

Regimes may differ in level, in spread, in how columns move together or in the Z that led to them, and may
last for one row or hundreds. Successive starts look for different ones of these.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import contract, cross_sum, row_sum, safe_divide
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series

# By start: the rows averaged together, then the weight on level, on spread and on the previous row's Z.
_STYLES = ((1, 1.0, 0.0, 6.0), (12, 0.5, 1.0, 0.0), (1, 1.0, 0.3, 6.0), (4, 1.0, 0.0, 0.0),
           (1, 1.0, 0.0, 2.0), (40, 1.0, 1.0, 0.0), (2, 1.0, 0.5, 6.0), (6, 0.0, 1.0, 0.0))  # fmt: skip
_PROJECTIONS = 6
_TRIALS = 8
_CLUSTER_STEPS = 3
_MOST_SWAPPED = 16  # regimes
UNIFORMS = _PROJECTIONS * 257  # that a clustering takes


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
        weighted.append(style[3] * jnp.roll(driver_levels(model, series), 1, axis=0))
    return jnp.hstack(weighted)


def active_regimes(model: RegimeModel) -> Bool[Array, " K"]:
    """False for a regime that is padding."""
    entered = (model.transition.probs > 0).reshape(-1, model.regimes).any(axis=0)
    return entered | (model.initial.probabilities(model.transition) > 0)


def _elapsed(series: Series) -> Float[Array, "T 1"]:
    return _standardised(series.positions[:, None].astype(series.values.dtype), series.valid[:, None])


def driver_levels(model: RegimeModel, series: Series) -> Float[Array, "T Z"]:
    level = series.levels[:, model.transition.driver]
    return jax.nn.one_hot(level, len(model.transition.probs), dtype=series.values.dtype)


def _cluster(
    features: Float[Array, "T F"],
    weight: Float[Array, " T"],
    active: Array,
    known: Array | None,
    random: Array,
) -> Array:
    """Weighted k-means++, as a [T, K] array with each row's weight in its cluster's column."""

    def gather(nearest: Int[Array, " T"]) -> tuple[Float[Array, "K F"], Float[Array, "T K"]]:
        members = weight[:, None] * jax.nn.one_hot(nearest, len(active), dtype=weight.dtype)
        return safe_divide(contract("tk,tf->kf", members, features), members.sum(axis=0)[:, None]), members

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
        return gather(nearest if known is None else jnp.where(known < 0, nearest, known)), None

    _, centres = jax.lax.scan(
        seed, jnp.full_like(weight, jnp.inf), jnp.resize(random, (len(active), _TRIALS))
    )
    if known is not None:
        labelled, members = gather(known)
        centres = jnp.where(members.any(axis=0)[:, None], labelled, centres)
    empty = jnp.zeros((len(weight), len(active)), weight.dtype)
    return jax.lax.scan(assign, (centres, empty), length=_CLUSTER_STEPS)[0][1]


def cluster_rows(
    model: RegimeModel,
    series: Series,
    number: Array | int,
    random: Array,
    weight: Float[Array, " T"],
    by_time: Array | None,
) -> Float[Array, "T K"]:
    """In the style of the start with this number. `by_time` is how much a row's position counts."""
    features = _features(model, series, jnp.asarray(_STYLES, weight.dtype)[number % len(_STYLES)], random)
    if by_time is not None:
        features = jnp.hstack([features, by_time * _elapsed(series)])
    return _cluster(features, weight, active_regimes(model), series.known, random[1:])


def following(members: Float[Array, "T K"], series: Series) -> Float[Array, "T K"]:
    return jnp.roll(members * series.continues[:, None], -1, axis=0)


def in_allowed_order(model: RegimeModel, series: Series, members: Float[Array, "T K"]) -> Float[Array, "T K"]:
    """Number the clusters by time, and then swap them while that makes fewer of their moves forbidden."""
    rows, active, count = members.sum(axis=0), active_regimes(model), model.regimes
    order = jnp.argsort(
        jnp.where(active, safe_divide(cross_sum(_elapsed(series), members)[0], rows), jnp.inf)
    )
    if not 1 < count <= _MOST_SWAPPED:
        return members[:, order]
    moves, starts = (
        cross_sum(members, following(members, series)),
        jnp.where(series.first[:, None], members, 0).sum(axis=0),
    )
    forbidden = (model.transition.probs == 0).reshape(-1, count, count).all(axis=0)
    swaps = np.tile(np.arange(count), (1 + count * (count - 1) // 2, 1))
    for swap, pair in zip(swaps[1:], itertools.combinations(range(count), 2), strict=True):
        swap[list(pair)] = pair[::-1]

    def broken(order: Int[Array, " K"]) -> Float[Array, ""]:
        by_start = jnp.sum(starts[order] * (model.initial.probabilities(model.transition) == 0))
        return jnp.where(
            (active[order] == active).all(), jnp.sum(moves[order][:, order] * forbidden) + by_start, jnp.inf
        )

    def swap_best(_: int, order: Int[Array, " K"]) -> Int[Array, " K"]:
        return order[swaps][jax.vmap(broken)(order[swaps]).argmin()]

    return members[:, jax.lax.fori_loop(0, 2 * count, swap_best, order)]
