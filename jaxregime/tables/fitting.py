"""From a user's data and a spec to a `Fit`."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxregime.learn.batches import run_all
from jaxregime.learn.loop import MAX_ITER, TOLERANCE, Status
from jaxregime.learn.ordering import regime_order
from jaxregime.learn.restarts import Problem, Settings, best_start
from jaxregime.learn.selection import FOLDS
from jaxregime.learn.steps import Optimiser
from jaxregime.model.inference import smooth_regimes
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.prior import DEFAULT_PRIOR, NO_PRIOR, Prior
from jaxregime.parts.series import Series
from jaxregime.tables.choosing import Choice, Criterion, choose_and_fit
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, arrange
from jaxregime.tables.schema import Schema, learn_schema
from jaxregime.tables.specs import Spec, check_count
from jaxregime.tables.templates import blank_model

RESTARTS = 8
_MOST_STARTS_HELD = 8192  # each keeps a model and a trace until its data set is done


class _Prepared(NamedTuple):
    schema: Schema
    candidates: list[Problem]


def _prepare(data: Data, spec: Spec, sequence: Hashable | None) -> _Prepared:
    rows = arrange(data, sequence)
    count = len(rows.first)
    if spec.regimes[0] > count:
        raise ValueError(f"There are more regimes ({spec.regimes[0]}) than rows ({count}).")
    schema = learn_schema(rows, spec, sequence)
    possible = [regimes for regimes in spec.regimes if regimes <= count]
    blanks = [
        blank_model(spec, schema, regimes, rows=count, many_series=rows.first.sum() > 1)
        for regimes in possible
    ]
    series = schema.encode(rows, blanks[0])
    return _Prepared(
        schema, [Problem(blank, series, regimes) for blank, regimes in zip(blanks, possible, strict=True)]
    )


def _review(model: RegimeModel, series: Series) -> tuple[jax.Array, jax.Array]:
    result = smooth_regimes(model, series)
    return result.log_likelihood, result.smoothed


def _finish(spec: Spec, schema: Schema, prior: Prior | None, choice: Choice) -> Fit:
    problem, climbs, scores = choice
    winner = best_start(climbs)
    best = climbs[winner]
    if best.status == Status.FAILED:
        cause = "a regime's variance collapsed, so the likelihood has no maximum. "
        cause += "Use the default prior or fewer regimes"
        if prior is not None or not schema.continuous:
            cause = "the objective stopped being finite. With an optimiser, lower its learning rate"
        raise ValueError(f"Every start failed: {cause}.")
    [(log_likelihood, smoothed)] = run_all(_review, [(best.model, problem.series)])
    smoothed = smoothed[:, : problem.regimes]
    named_by_user = not isinstance(spec.initial, str | None)
    order = np.arange(problem.regimes) if named_by_user else regime_order(problem.series, smoothed)
    starts = {
        "first_objective": [float(end.trace[0]) for end in climbs],
        "objective": [float(end.objective) for end in climbs],
        "iterations": [int(end.iterations) for end in climbs],
        "status": [Status(int(end.status)).name.lower() for end in climbs],
        "chosen": np.arange(len(climbs)) == winner,
    }
    return Fit(
        spec=spec,
        schema=schema,
        prior=prior,
        parameters=best.model.select(order),
        log_likelihood=float(log_likelihood),
        occupancy=smoothed.sum(axis=0)[order],
        trace=np.array(best.trace[: best.iterations + 1]),
        starts=pd.DataFrame(starts, pd.Index(np.arange(len(climbs)), name="start")),
        selection=scores,
    )


def _optimiser(method: Any) -> Optimiser | None:
    if hasattr(method, "init") and hasattr(method, "update"):
        return method
    if method != "em":
        raise ValueError(
            f"method must be 'em' or an optax optimiser, such as optax.adam(0.05); got {method!r}."
        )
    return None


def fit_many(
    datasets: Iterable[Data],
    spec: Spec,
    *,
    sequence: Hashable | None = None,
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
    if not isinstance(spec, Spec):
        raise TypeError(f"spec must come from a builder, such as hmm(2); got {spec!r}.")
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
    datasets, prepared, fits = list(datasets), [], []
    starts_each = restarts * (len(spec.regimes) * FOLDS if len(spec.regimes) > 1 else 1)
    block = max(_MOST_STARTS_HELD // starts_each, 1)
    with jax.enable_x64(True):
        for number, data in enumerate(datasets):
            with _naming(number, len(datasets)):
                prepared.append(_prepare(data, spec, sequence))
        for first in range(0, len(prepared), block):
            candidates = [each.candidates for each in prepared[first : first + block]]
            for number, choice in enumerate(choose_and_fit(candidates, settings, criterion), first):
                with _naming(number, len(datasets)):
                    fits.append(_finish(spec, prepared[number].schema, prior, choice))
    return fits


@contextlib.contextmanager
def _naming(number: int, count: int) -> Iterator[None]:
    """Make an error say which of several data sets it is about."""
    try:
        yield
    except ValueError as error:
        if count == 1:
            raise
        raise ValueError(f"Data set {number}: {error}") from error


def fit(
    data: Data,
    spec: Spec,
    *,
    sequence: Hashable | None = None,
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
        spec: from `hmm`, `hsmm`, `sdo_hmm`, `multi_hmm` or `gbn_hmm`.
        sequence: the column that separates the series.
        restarts: the number of starts.
        prior: None is plain maximum likelihood.
        method: "em" or an optax optimiser.
        criterion: how to choose among numbers of regimes: "cv", "bic" or "aic".
        max_iter: the most iterations of a start.
        tol: a start has converged when an iteration gains at most this per row. Zero never stops early.
        seed: for the starts.
        progress: whether long work shows a bar on standard error.
    """
    return fit_many(
        [data],
        spec,
        sequence=sequence,
        restarts=restarts,
        prior=prior,
        method=method,
        criterion=criterion,
        max_iter=max_iter,
        tol=tol,
        seed=seed,
        progress=progress,
    )[0]
