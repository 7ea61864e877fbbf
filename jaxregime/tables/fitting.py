"""From a user's data and a spec to a `Fit`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd

from jaxregime.learn.batches import run_all
from jaxregime.learn.loop import MAX_ITER, TOLERANCE, Status
from jaxregime.learn.ordering import regime_order
from jaxregime.learn.restarts import Settings, best_start
from jaxregime.learn.selection import FOLDS
from jaxregime.learn.steps import Optimiser
from jaxregime.model.inference import smooth_regimes
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.prior import DEFAULT_PRIOR, NO_PRIOR, Prior
from jaxregime.parts.series import Series
from jaxregime.tables.candidates import Candidate, list_candidates
from jaxregime.tables.choosing import Choice, Criterion, choose_and_fit
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, arrange, naming
from jaxregime.tables.specs import Spec, as_list, check_count

RESTARTS = 8
_MOST_STARTS_HELD = 8192  # each keeps a model and a trace until its data set is done


def _review(model: RegimeModel, series: Series) -> tuple[jax.Array, jax.Array]:
    result = smooth_regimes(model, series)
    return result.log_likelihood, result.smoothed


def _finish(prior: Prior | None, choice: Choice) -> Fit:
    (_, spec, schema, problem), climbs, scores = choice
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
    spec: Spec | Sequence[Spec],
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
    specs = as_list(spec)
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
    with jax.enable_x64(True):
        for number, data in enumerate(datasets):
            with naming(names[number]):
                prepared.append(list_candidates(arrange(data, sequence), specs, sequence))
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
        restarts=restarts,
        prior=prior,
        method=method,
        criterion=criterion,
        max_iter=max_iter,
        tol=tol,
        seed=seed,
        progress=progress,
    )[0]
