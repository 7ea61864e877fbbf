"""From a user's data and a spec to a `Fit`."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd

from jaxregime.kernels.execution import QUICK_TO_COMPILE
from jaxregime.learn.batches import run_all
from jaxregime.learn.devices import on_host
from jaxregime.learn.loop import MAX_ITER, TOLERANCE, Status
from jaxregime.learn.ordering import regime_order
from jaxregime.learn.restarts import Settings, best_start
from jaxregime.learn.selection import FOLDS, scored_rows
from jaxregime.learn.steps import Optimiser
from jaxregime.model import markov
from jaxregime.model.inference import smooth_regimes
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.prior import DEFAULT_PRIOR, NO_PRIOR, Prior
from jaxregime.parts.series import Series
from jaxregime.tables.candidates import Candidate, list_candidates
from jaxregime.tables.choosing import Choice, Criterion, choose_and_fit
from jaxregime.tables.estimates import free_cells
from jaxregime.tables.given import GRAPHS, by_parameter
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, arrange, naming
from jaxregime.tables.specs import Spec, as_list, check_count
from jaxregime.tables.starting import Start, starting_from, with_given

RESTARTS = 8
_MOST_CELLS_IN_LOGS = 2**16
_MOST_STARTS_HELD = 8192  # each keeps a model and a trace until its data set is done


@functools.partial(jax.jit, compiler_options=QUICK_TO_COMPILE)
def _review_in_logs(model: RegimeModel, series: Series) -> tuple[jax.Array, jax.Array]:
    result = markov.smooth_regimes(model, series, in_logs=True)
    return result.log_likelihood, result.smoothed


def _review(model: RegimeModel, series: Series) -> tuple[jax.Array, jax.Array]:
    if model.duration is None and len(series.valid) * model.emission.states**2 <= _MOST_CELLS_IN_LOGS:
        return _review_in_logs(model, series)
    result = smooth_regimes(model, series)
    return result.log_likelihood, result.smoothed


def _as_fit(
    candidate: Candidate,
    model: RegimeModel,
    prior: Prior | None,
    trace: np.ndarray,
    starts: dict[str, Any],
    scores: pd.DataFrame | None,
) -> Fit:
    _, spec, schema, problem = candidate
    [(log_likelihood, smoothed)] = run_all(_review, [(model, problem.series)])
    smoothed = smoothed[:, : problem.regimes]
    named_by_user = spec.names_regimes or problem.is_start
    order = np.arange(problem.regimes) if named_by_user else regime_order(problem.series, smoothed)
    return Fit(
        spec=spec,
        schema=schema,
        prior=prior,
        parameters=model.select(order),
        log_likelihood=float(log_likelihood),
        occupancy=smoothed.sum(axis=0)[order],
        trace=trace,
        starts=pd.DataFrame(starts, pd.Index(np.arange(len(starts["chosen"])), name="start")),
        selection=scores,
        scored_rows=int(scored_rows(problem.series).sum()),
    )


def _finish(prior: Prior | None, choice: Choice) -> Fit:
    (_, spec, schema, _), climbs, scores = choice
    winner = best_start(climbs)
    best = climbs[winner]
    if best.status == Status.FAILED:
        cause = "a regime's variance collapsed, so the likelihood has no maximum. "
        cause += "Use the default prior or fewer regimes"
        if prior is not None or not schema.continuous:
            cause = "the objective stopped being finite. With an optimiser, lower its learning rate"
        if not np.isfinite(best.trace[0]) and (spec.names_regimes or spec.fixed):
            cause = "the data are impossible under known=, allowed=, initial= or fixed="
        raise ValueError(f"Every start failed: {cause}.")
    starts = {
        "first_objective": [float(end.trace[0]) for end in climbs],
        "objective": [float(end.objective) for end in climbs],
        "iterations": [int(end.iterations) for end in climbs],
        "status": [Status(int(end.status)).name.lower() for end in climbs],
        "chosen": np.arange(len(climbs)) == winner,
    }
    return _as_fit(
        choice.candidate, best.model, prior, np.array(best.trace[: best.iterations + 1]), starts, scores
    )


def _optimiser(method: Any) -> Optimiser | None:
    if hasattr(method, "init") and hasattr(method, "update"):
        return method
    if method != "em":
        raise ValueError(
            f"method must be 'em' or an optax optimiser, such as optax.adam(0.05); got {method!r}."
        )
    return None


def _one_model(spec: Spec | Sequence[Spec], start: Start) -> Spec:
    if not isinstance(start, Fit | Mapping):
        raise TypeError(f"Expected a Fit, or values by the name of the parameter; got {start!r}.")
    first, *others = as_list(spec)
    regimes = (start.regimes,) if isinstance(start, Fit) else first.regimes
    if others or len(regimes) > 1 or regimes[0] not in first.regimes:
        raise ValueError("Given parameters or an earlier fit need one spec, with their number of regimes.")
    return dataclasses.replace(first, regimes=regimes)


def _only(candidates: list[Candidate]) -> Candidate:
    if len(candidates) > 1:
        raise ValueError("Given parameters, or an earlier fit, go with one Z, not with z='auto'.")
    return candidates[0]


def given_fit(candidate: Candidate, model: RegimeModel) -> Fit:
    candidate = candidate._replace(problem=candidate.problem._replace(is_start=True))
    starts = {"objective": np.zeros(0), "status": [], "chosen": np.zeros(0, bool)}
    result = _as_fit(candidate, model, None, np.zeros(1), starts, None)
    return dataclasses.replace(result, trace=np.array([result.log_likelihood]))


def from_parameters(
    data: Data, spec: Spec, params: Mapping[str, Any], *, sequence: Hashable | None = None
) -> Fit:
    """The model with these parameters, named as in `Fit.params`. `data` gives the columns and levels."""
    with on_host():
        candidate = _only(list_candidates(arrange(data, sequence), [_one_model(spec, params)], sequence))
        model = with_given(candidate.problem.blank, candidate.schema, params)
        given = by_parameter(model, {name: value for name, value in params.items() if name != GRAPHS})
        cells = free_cells(model)
        if lacking := [
            name for name, free in cells.items() if (free & np.isnan(given.get(name, np.nan))).any()
        ]:
            raise ValueError(
                f"params lacks values for {', '.join(lacking)}. To fit them, use fit(start=params)."
            )
        return given_fit(candidate, model)


def fit_many(
    datasets: Iterable[Data],
    spec: Spec | Sequence[Spec],
    *,
    sequence: Hashable | None = None,
    start: Start | None = None,
    restarts: int = RESTARTS,
    prior: Prior | None = DEFAULT_PRIOR,
    method: Literal["em"] | Optimiser = "em",
    criterion: Criterion = "cv",
    max_iter: int = MAX_ITER,
    tol: float = TOLERANCE,
    seed: int = 0,
    progress: bool = True,
) -> list[Fit]:
    """What `fit` would give for each data set, computed as one batch."""
    if isinstance(datasets, pd.DataFrame | pd.Series | Mapping):
        raise TypeError(f"fit_many takes a list of data sets; got one {type(datasets).__name__}.")
    specs = as_list(spec) if start is None else [_one_model(spec, start)]
    if not isinstance(prior, Prior | None):
        raise TypeError(f"prior must be a jaxregime.Prior or None; got {prior!r}.")
    if criterion not in ("cv", "bic", "aic"):
        raise ValueError(f"criterion must be 'cv', 'bic' or 'aic'; got {criterion!r}.")
    if not tol >= 0:
        raise ValueError(f"tol must be zero or more; got {tol!r}.")
    settings = Settings(
        restarts=check_count("restarts", restarts),
        prior=prior or NO_PRIOR,
        optimiser=_optimiser(method),
        max_iter=check_count("max_iter", max_iter, least=0, most=10**7),
        tol=float(tol),
        seed=check_count("seed", seed, least=0, most=2**63 - 1),
        progress=progress,
    )
    datasets, prepared = list(datasets), []
    fits: list[Fit] = []
    names = [f"Data set {number}" if len(datasets) > 1 else None for number in range(len(datasets))]
    with on_host():
        for number, data in enumerate(datasets):
            with naming(names[number]):
                rows = arrange(data, sequence)
                offered = list_candidates(rows, specs, sequence)
                prepared.append(
                    offered if start is None else [starting_from(start, _only(offered), rows, settings)]
                )
        for block in _blocks(prepared, restarts):
            for choice in choose_and_fit(block, settings, criterion):
                with naming(names[len(fits)]):
                    fits.append(_finish(prior, choice))
    return fits


def _blocks(datasets: list[list[Candidate]], restarts: int) -> list[list[list[Candidate]]]:
    most = max(map(len, datasets), default=1)
    size = max(_MOST_STARTS_HELD // (restarts * (most * FOLDS if most > 1 else 1)), 1)
    return [datasets[first : first + size] for first in range(0, len(datasets), size)]


def fit(
    data: Data,
    spec: Spec | Sequence[Spec],
    *,
    sequence: Hashable | None = None,
    start: Start | None = None,
    restarts: int = RESTARTS,
    prior: Prior | None = DEFAULT_PRIOR,
    method: Literal["em"] | Optimiser = "em",
    criterion: Criterion = "cv",
    max_iter: int = MAX_ITER,
    tol: float = TOLERANCE,
    seed: int = 0,
    progress: bool = True,
) -> Fit:
    """Fit a model.

    Args:
        data: a DataFrame, a Series or an array, with a row per time step.
        spec: from `hmm`, `hsmm`, `sdo_hmm`, `multi_hmm` or `gbn_hmm`, or a list to choose from.
        sequence: the column that separates the series.
        start: an earlier `Fit`, or values by the name of the parameter. It is then the only start.
        restarts: the number of starts.
        prior: None is plain maximum likelihood.
        method: "em" or an optax optimiser.
        criterion: how to choose among models and numbers of regimes: "cv", "bic" or "aic".
        max_iter: the most iterations of a start.
        tol: a start has converged when an iteration gains at most this per row. Zero never stops early.
        seed: for the starts.
        progress: whether long work shows a bar on standard error.
    """
    return fit_many(
        [data],
        spec,
        sequence=sequence,
        start=start,
        restarts=restarts,
        prior=prior,
        method=method,
        criterion=criterion,
        max_iter=max_iter,
        tol=tol,
        seed=seed,
        progress=progress,
    )[0]
