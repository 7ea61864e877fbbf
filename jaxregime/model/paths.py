"""Draws of what follows a row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import invert_cumulative
from jaxregime.model import walking
from jaxregime.model.outlook import Outlook, from_outlook, states_ahead
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.walking import REPLAYED_ROWS, Walker
from jaxregime.parts.series import Series


class Paths(NamedTuple):
    regimes: Int[Array, "*origins H draws"]  # -1 where the rows so far are impossible
    values: Float[Array, "*origins H draws C"]
    levels: Int[Array, "*origins H draws N"]


def walk_from(
    model: RegimeModel,
    outlook: Outlook,
    number: Int[Array, ""],
    key: PRNGKeyArray,
    draws: int,
    keep: Callable[[Paths], Any],
) -> Any:
    """What `keep` makes of each step's draws, from the origin with this number."""
    states, count = outlook.states[number], model.emission.lags
    future = outlook.future[jnp.minimum(number, len(outlook.future) - 1)]
    start_key, replay_key, key = jax.random.split(key, 3)
    uniforms = jax.random.uniform(start_key, (draws,), states.dtype)
    by_regime = states.reshape(-1, model.regimes, states.shape[1]).swapaxes(0, 1)
    regime, history, age = jnp.unravel_index(
        invert_cumulative(jnp.cumsum(by_regime), uniforms), by_regime.shape
    )
    recent = outlook.past.back_from(outlook.origins[number], count + REPLAYED_ROWS)
    lags = jnp.broadcast_to(recent.values[None, :count], (draws, count, model.emission.width))
    if count:
        replay = jax.vmap(functools.partial(walking.replay, model, recent))
        lags = jax.lax.cond(
            walking.lacks_lags(model, lags[0]),
            lambda: replay(uniforms, jax.random.split(replay_key, draws)),
            lambda: lags,
        )
    log_odds = None if model.duration is None else model.duration.log_odds(states.shape[1])
    move = jax.vmap(functools.partial(walking.step, model, log_odds), (0, None, 0))
    undefined = jnp.isnan(states).any()

    def step(walkers: Walker, given: tuple[Array, PRNGKeyArray]) -> tuple[Walker, Any]:
        walkers, (regimes, rows) = move(walkers, given[0], jax.random.split(given[1], draws))
        return walkers, keep(
            Paths(jnp.where(undefined, -1, regimes), jnp.where(undefined, jnp.nan, rows.values), rows.levels)
        )

    walkers = Walker((regime + model.regimes * history).astype(jnp.int32), age.astype(jnp.int32), lags)
    return jax.lax.scan(step, walkers, (future, jax.random.split(key, len(future))))[1]


@functools.partial(jax.jit, static_argnames="draws")
def paths_from(
    model: RegimeModel, outlook: Outlook, key: PRNGKeyArray, draws: int
) -> tuple[Paths, Float[Array, ""]]:
    def from_origin(number: Array) -> Paths:
        return walk_from(model, outlook, number, jax.random.fold_in(key, number), draws, lambda paths: paths)

    doubt = (
        jnp.zeros(())
        if model.duration is None
        else states_ahead(model, model.emission.marginals(), outlook)[1]
    )
    return jax.lax.map(from_origin, jnp.arange(len(outlook.origins))), doubt


def sample_paths(
    model: RegimeModel,
    series: Series,
    key: PRNGKeyArray,
    steps: int,
    draws: int,
    origins: Int[ArrayLike, "*origins"] | None = None,
    *,
    covariates: Float[ArrayLike, "*origins H X"] | None = None,
) -> Paths:
    """Draws of the rows after each row in `origins`, by default the last, given the rows up to it."""
    return from_outlook(
        lambda outlook: paths_from(model, outlook, key, draws), model, series, steps, origins, covariates
    )
