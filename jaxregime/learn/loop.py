"""The fitting loop."""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxregime.kernels.execution import in_turn_on_cpu
from jaxregime.learn.steps import EMStep, GradientStep, Optimiser, choose
from jaxregime.model import markov, semi_markov
from jaxregime.model.ages import binds, first_ages, fixed_ages, more_ages
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.base import is_traced
from jaxregime.parts.prior import DEFAULT_PRIOR, NO_PRIOR, Prior
from jaxregime.parts.series import Series

MAX_ITER = 1000
TOLERANCE = 1e-8
ROUGH_TOLERANCE = 1e-5  # per row; far below the standard error of a held-out score
_SEARCH_PERIOD = 10  # iterations between searches that cost much more than an iteration


class Status(enum.IntEnum):
    CONVERGED = 0
    MAX_ITER = 1  # the objective was still changing
    FAILED = 2  # the objective stopped being finite; the model is the last for which it was
    AGES_BIND = 3  # more ages would change the likelihood


_RUNNING = -1


class Climb(NamedTuple):
    model: RegimeModel
    objective: Float[Array, ""]
    trace: Float[Array, " capacity"]
    iterations: Int[Array, ""]
    status: Int[Array, ""]


class _State(NamedTuple):
    best: Climb
    model: RegimeModel
    memory: PyTree
    previous: Float[Array, ""]
    searched: Bool[Array, ""]  # the update that made `model` had every chance to change its graphs


def _search_period(model: RegimeModel, by_gradient: bool) -> int | None:
    network = model.network
    if network is None or network.search == "none":
        return None
    return 1 if network.is_cheap_to_search and not by_gradient else _SEARCH_PERIOD


@functools.partial(jax.jit, static_argnames=("optimiser", "capacity", "ages"))
@in_turn_on_cpu
def climb(
    model: RegimeModel,
    series: Series,
    prior: Prior,
    max_iter: Int[Array, ""] | int,
    tol: Float[Array, ""] | float,
    *,
    optimiser: Optimiser | None,
    capacity: int,
    ages: int,
) -> Climb:
    """Raise the objective, recording up to `capacity` values of it."""
    model, series = matched(model, series)
    prior, dtype = prior.scaled_to(series), series.values.dtype
    step = EMStep(series, prior, ages) if optimiser is None else GradientStep(series, prior, ages, optimiser)
    period = _search_period(model, optimiser is not None)
    log_jacobian, rows = series.row_log_jacobian.sum(), series.valid.sum(dtype=dtype)

    def iterate(state: _State) -> _State:
        iteration = state.best.iterations + 1
        now = step.evaluate(state.model, state.memory)
        finite = jnp.isfinite(now.objective)
        rounding = 4 * jnp.finfo(dtype).eps * jnp.abs(now.objective)
        still = jnp.abs(now.objective - state.previous) <= jnp.maximum(tol * rows, rounding)
        stalled = (tol > 0) & still & (now.slope**2 <= tol)
        reasons = [~finite, stalled & state.searched, iteration >= max_iter]
        status = jnp.select(
            reasons, [Status.FAILED.value, Status.CONVERGED.value, Status.MAX_ITER.value], _RUNNING
        )
        bound = binds(model, len(series.valid), ages, now.doubt) & finite & (status != _RUNNING)
        status = jnp.where(bound, Status.AGES_BIND.value, status)

        # EM cannot go down, so a fall must show in its record. An optimiser can, and its best is kept.
        objective = now.objective + log_jacobian
        keep = (iteration == 0) | finite & ((optimiser is None) | (objective > state.best.objective))
        kept, objective = choose(keep, (state.model, objective), state.best[:2])
        best = Climb(
            kept,
            objective,
            state.best.trace.at[iteration].set(objective),
            iteration,
            status.astype(jnp.int32),
        )

        search: Array | bool = period is not None
        if period is not None and period > 1:
            search = (status == _RUNNING) & (stalled | (iteration % period == 0))
        following, memory = step.update(state.model, state.memory, now, search)
        return _State(best, following, memory, now.objective, jnp.asarray(search | (period is None)))

    nothing = jnp.array(-jnp.inf, dtype)
    blank = Climb(model, nothing, jnp.full(capacity, jnp.nan, dtype), jnp.int32(-1), jnp.int32(_RUNNING))
    start = _State(blank, model, step.start(model), nothing, jnp.array(False))
    return jax.lax.while_loop(lambda state: state.best.status == _RUNNING, iterate, start).best


class Result(NamedTuple):
    model: RegimeModel
    log_likelihood: Float[Array, ""]  # with no prior term
    objective: Float[Array, ""]
    trace: Float[Array, " max_iter+1"]  # the objective at the start and after each iteration, then NaN
    iterations: Int[Array, ""]
    status: Int[Array, ""]  # a `Status`

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED


@functools.partial(jax.jit, static_argnames=("max_iter", "optimiser", "ages"))
def _em(
    model: RegimeModel,
    series: Series,
    prior: Prior,
    tol: float,
    max_iter: int,
    optimiser: Optimiser | None,
    ages: int,
) -> Result:
    end = climb(model, series, prior, max_iter, tol, optimiser=optimiser, capacity=max_iter + 1, ages=ages)
    if model.duration is None:
        return Result(end.model, markov.log_likelihood(end.model, series), *end[1:])
    return Result(end.model, semi_markov.log_likelihood(end.model, series, ages)[0], *end[1:])


def em(
    model: RegimeModel,
    series: Series,
    *,
    prior: Prior | None = DEFAULT_PRIOR,
    max_iter: int = MAX_ITER,
    tol: float = TOLERANCE,
    optimiser: Optimiser | None = None,
) -> Result:
    """Fit from `model` by structural EM or, given an optax `optimiser`, by gradient steps.

    The fit has converged when an iteration changes the objective by at most `tol` per row. `tol=0` runs all
    `max_iter` iterations, and `prior=None` is maximum likelihood. Where a range of ages binds, the fit goes
    on with more of them or, inside `jit`, ends with that status.
    """
    ages = first_ages(model, len(series.valid))
    while True:
        result = _em(model, series, prior or NO_PRIOR, tol, max_iter, optimiser, ages)
        if fixed_ages(model) or is_traced(result) or result.status != Status.AGES_BIND:
            return result
        model, ages = result.model, more_ages(model, len(series.valid), ages)
