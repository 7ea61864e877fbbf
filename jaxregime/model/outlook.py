"""Where a forecast begins: the next row's states, the rows before it, and the covariates after it."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxregime.kernels.semi_markov import ahead
from jaxregime.model import markov
from jaxregime.model.ages import over_enough_ages
from jaxregime.model.driver import unseen_drive
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.model.spells import dynamics, log_levels, to_spells
from jaxregime.model.walking import Past
from jaxregime.parts.emissions.base import Marginals
from jaxregime.parts.series import Series

Result = TypeVar("Result")


class Outlook(NamedTuple):
    states: Float[Array, "O S D"]  # NaN where the rows so far are impossible
    past: Past
    origins: Int[Array, " O"]  # rows of `past`
    future: Float[Array, "#O H X"]  # the covariates at each step


def covariate_rows(model: RegimeModel, steps: int) -> int:
    """For how many steps a forecast needs covariates. The last step's drive no move."""
    return steps if model.emission.regressors else (steps - 1) * bool(model.covariates)


def checked_future(model: RegimeModel, steps: int, covariates: ArrayLike | None) -> Float[Array, "#O H X"]:
    if steps < 1:
        raise ValueError(f"steps must be at least 1; got {steps}.")
    needed, dtype = covariate_rows(model, steps), model.transition.probs.dtype
    future = jnp.zeros((0, model.covariates), dtype) if covariates is None else jnp.asarray(covariates, dtype)
    if future.ndim < 2 or future.shape[-1] != model.covariates or future.shape[-2] < needed:
        raise ValueError(
            f"This forecast needs covariates of shape {(needed, model.covariates)}; got {future.shape}."
        )
    future = future[None] if future.ndim == 2 else jax.lax.collapse(future, 0, -2)
    return jnp.pad(future[:, :needed], ((0, 0), (0, steps - needed), (0, 0)))


@functools.partial(jax.jit, static_argnames="ages")
def _outlook(
    model: RegimeModel, series: Series, origins: Array, future: Array, ages: int
) -> tuple[Outlook, Array]:
    model, series = matched(model, series)
    if model.duration is None:
        (_, log_predictive, filtered), states = markov.next_states(model, series, origins)
        states, doubt = states[..., None], jnp.zeros((), states.dtype)
    else:
        (log_predictive, filtered, doubt, _), states = ahead.next_states(
            to_spells(model, series, ages), origins
        )
    impossible = ~jnp.isfinite(log_predictive)
    undefined = impossible.any() & (origins >= impossible.argmax())
    undefined |= jnp.isnan(series.covariates[origins, model.emission.regressors : model.covariates]).any(
        axis=1
    )
    past = Past(series.with_nan, series.covariates[:, : model.covariates], filtered, series.positions)
    return Outlook(
        jnp.where(undefined[:, None, None], jnp.nan, states), past, origins, future.astype(states.dtype)
    ), doubt


def from_outlook(
    function: Callable[[Outlook], tuple[Result, Float[Array, ""]]],
    model: RegimeModel,
    series: Series,
    steps: int,
    origins: Int[ArrayLike, "*origins"] | None,
    covariates: ArrayLike | None,
) -> Result:
    """`function` gives arrays by origin, and a doubt about the range of ages, which is widened as needed."""
    rows, future = len(series.valid), checked_future(model, steps, covariates)
    origins = jnp.asarray(rows - 1 - series.valid[::-1].argmax() if origins is None else origins)

    def attempt(ages: int) -> tuple[Result, Array]:
        outlook, doubt = _outlook(model, series, origins.ravel() % rows, future, ages)
        result, more_doubt = function(outlook)
        return result, doubt + more_doubt

    result = over_enough_ages(attempt, model, rows + steps)[0]
    return jax.tree.map(lambda x: x.reshape(*origins.shape, *x.shape[1:]) if x.ndim else x, result)


def states_ahead(
    model: RegimeModel, marginals: Marginals, outlook: Outlook
) -> tuple[Float[Array, "O H S"], Array]:
    """P(state) at each step, with each Z as its regime emits it, and the doubt about the range of ages."""
    steps, ages = outlook.future.shape[1], outlook.states.shape[-1]

    def from_origin(states: Float[Array, "S D"], future: Float[Array, "H X"]) -> tuple[Array, Array]:
        drive = unseen_drive(model, marginals, future if model.covariates else None)
        if model.duration is None:
            probs = markov.states_ahead(model, states.sum(axis=1), marginals, drive, steps)
            return probs, jnp.zeros((), probs.dtype)
        return ahead.regimes_ahead(
            dynamics(model, ages, drive).log_moves, log_levels(model, marginals), states, steps
        )

    probs, doubt = over_origins(from_origin, outlook.future, outlook.states)
    return probs, jnp.nan_to_num(doubt).max()


def over_origins(function: Callable[..., Result], future: Float[Array, "#O H X"], *arrays: Array) -> Result:
    """`function(*an origin's arrays, its future)`. What depends on a shared future alone is done once."""
    if len(future) > 1:
        return jax.vmap(function)(*arrays, future)
    return jax.vmap(lambda *own: function(*own, future[0]))(*arrays)
