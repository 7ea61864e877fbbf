"""Weighted particles over the parameters, and what the rows say of each."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.bayes import review
from jaxregime.bayes.runs import stacked
from jaxregime.bayes.target import Target
from jaxregime.kernels.arithmetic import cross_sum
from jaxregime.kernels.particles.base import AbstractFilter
from jaxregime.learn.batches import run_all
from jaxregime.model import inference
from jaxregime.model.ages import uncapped_ages
from jaxregime.model.histories import by_regime
from jaxregime.model.parameters import parameters
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.semi_markov import remaining_on_path
from jaxregime.model.spells import to_spells

ROWS_AHEAD = 512


class Particles(NamedTuple):
    """A particle filter's noise is part of a particle, so its estimate can be worked out again."""

    free: Float[np.ndarray, "*batch P"]
    keys: Int[np.ndarray, "*batch 2"]
    orders: Int[np.ndarray, "*batch K"]  # the labels that its regimes had when the key was drawn


class Reading(NamedTuple):
    log_prior: Float[np.ndarray, "*batch"]
    total: Float[np.ndarray, "*batch"]  # the log likelihood so far
    overlap: Float[np.ndarray, "*batch K K"]  # the rows in each of its regimes, by the reference's
    log_predictive: Float[np.ndarray, "*batch H"]  # from the present row on
    filtered: Float[np.ndarray, "*batch H K"]


def _as_drawn(target: Target, particles: Particles) -> tuple[RegimeModel, Float[Array, " N"]]:
    models, log_prior = jax.vmap(target.at)(particles.free)
    return jax.vmap(lambda model, order: model.select(jnp.argsort(order)))(
        models, particles.orders
    ), log_prior


def _tie_breaker(model: RegimeModel) -> Float[Array, "K K"]:
    """Regimes that explain no rows still need one order, or their states would be counted twice."""
    cells = [x.reshape(model.regimes, -1) for x in parameters(model.emission).values()]  # type: ignore[arg-type]
    return 1e-5 * jnp.outer(jnp.sin(jnp.hstack(cells)).mean(axis=1), jnp.arange(model.regimes))


@functools.partial(jax.jit, static_argnames="filter")
def _read(
    target: Target, filter: AbstractFilter | None, particles: Particles, row: int, fraction: float
) -> Reading:
    series, (models, log_prior) = target.series, _as_drawn(target, particles)
    rows = len(series.valid)
    counted = jnp.clip(row - jnp.arange(rows) + fraction, 0, 1)
    ahead = jnp.minimum(row + jnp.arange(min(ROWS_AHEAD, rows)), rows - 1)

    def read(given: tuple[RegimeModel, PRNGKeyArray, Array]) -> tuple[Array, ...]:
        model, key, order = given
        if filter is None:
            _, scores, filtered = inference.filter_regimes(model, series)
        else:
            _, scores, filtered = filter.filter_regimes(
                to_spells(model, series, uncapped_ages(model, rows)), key
            )
            scores, filtered = scores + series.row_log_jacobian, by_regime(filtered, model.regimes)
        scores, filtered = jnp.where(jnp.isnan(scores), -jnp.inf, scores), jnp.nan_to_num(filtered)
        overlap = cross_sum(filtered, target.reference) + _tie_breaker(model)
        total = jnp.where(counted > 0, counted * scores, 0).sum()
        return total, overlap[order], scores[ahead], filtered[ahead][:, order]

    return Reading(cast(Any, log_prior), *jax.lax.map(read, (models, particles.keys, particles.orders)))


def by_chain(function: Any, particles: Particles) -> Any:
    return stacked(run_all(function, [(Particles(*own),) for own in zip(*particles, strict=True)]))


def read(
    target: Target, filter: AbstractFilter | None, particles: Particles, row: int, fraction: float
) -> Reading:
    """Of the rows before `row`, and that fraction of it. Without a filter the likelihood is exact."""
    return by_chain(lambda own: _read(target, filter, own, row, fraction), particles)


@jax.jit
def from_prior(target: Target, keys: PRNGKeyArray) -> Float[Array, "chains N P"]:
    def draw(key: PRNGKeyArray) -> Array:
        sites = zip(target.prior.sites, jax.random.split(key, len(target.prior.sites)), strict=True)
        return target.free({site.name: site.prior.sample(key) for site, key in sites})

    return jax.vmap(jax.vmap(draw))(keys)


def _without_rows(target: Target) -> Any:
    """So that what reads no rows compiles once."""
    return target._replace(series=None, reference=None)  # type: ignore[arg-type]


@jax.jit
def _selected(target: Target, free: Array, orders: Array) -> Array:
    def select(free: Array, order: Array) -> Array:
        return target.free(target.prior.values(target.at(free)[0].select(order)))

    return jax.vmap(jax.vmap(select))(free, orders)


def relabelled(
    target: Target, particles: Particles, overlap: np.ndarray, allowed: Bool[np.ndarray, "K K"]
) -> Particles:
    """With the labels that agree best with the reference."""
    orders = review.match(overlap, allowed)
    same = (orders == np.arange(len(allowed))).all(axis=-1, keepdims=True)
    free = np.where(same, particles.free, _selected(_without_rows(target), particles.free, orders))
    return Particles(free, particles.keys, np.take_along_axis(particles.orders, orders, axis=-1))


@jax.jit
def _parameters(target: Target, free: Array) -> dict[str, Array]:
    return jax.vmap(jax.vmap(lambda free: parameters(target.at(free)[0])))(free)


def parameters_of(target: Target, particles: Particles) -> dict[str, np.ndarray]:
    return jax.device_get(_parameters(_without_rows(target), particles.free))


@functools.partial(jax.jit, static_argnames=("filter", "ages"))
def draw_paths(
    target: Target, filter: AbstractFilter | None, ages: int, particles: Particles, keys: PRNGKeyArray
) -> tuple[Array, Array]:
    """Each particle's regimes, and the rows that each of its spells has left."""

    def draw(given: tuple[RegimeModel, PRNGKeyArray, Array, PRNGKeyArray]) -> tuple[Array, Array]:
        model, own_key, order, key = given
        if filter is None:
            path = inference.sample_spells(model, target.series, jax.random.fold_in(key, 1))
        else:
            path = inference.particle_filter(model, target.series, own_key, filter).path
            path = path._replace(regimes=path.regimes % model.regimes)
        remaining = remaining_on_path(model, target.series, path, key, ages)
        return jnp.argsort(order)[path.regimes].astype(jnp.uint8), remaining.astype(jnp.float32)

    return jax.lax.map(draw, (_as_drawn(target, particles)[0], particles.keys, particles.orders, keys))
