"""From a user's data and a spec to a `Fit`."""

import dataclasses
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd

from jaxregime.learn.devices import on_host
from jaxregime.learn.loop import MAX_ITER, TOLERANCE
from jaxregime.learn.restarts import Settings, are_many_and_small, is_brief
from jaxregime.learn.selection import FOLDS
from jaxregime.learn.steps import Optimiser
from jaxregime.parts.prior import DEFAULT_PRIOR, NO_PRIOR, Prior
from jaxregime.tables.batch import all_fits, check_same_call, run_batch
from jaxregime.tables.candidates import Blanks, Candidate, list_candidates
from jaxregime.tables.choosing import Criterion, choose_and_fit
from jaxregime.tables.estimates import free_cells
from jaxregime.tables.finishing import finish, given_fit
from jaxregime.tables.given import GRAPHS, by_parameter
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, arrange, naming
from jaxregime.tables.saving import digest
from jaxregime.tables.specs import Spec, as_list, check_count
from jaxregime.tables.starting import Start, starting_from, with_given

RESTARTS = 8
_MOST_STARTS_HELD = 8192  # each keeps a model and a trace until its data set is done
_MOST_CELLS_HELD = 2**27  # of results by row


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


def _fit_each(
    datasets: list[Data],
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
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    is_batch: bool,
) -> list[Fit]:
    """Processes share out a batch's data sets, or else the series of the one data set."""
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
        distributed=distributed and not is_batch,
    )
    if (is_shared := distributed or checkpoint is not None) and settings.optimiser is not None:
        raise ValueError("checkpoint= and distributed= go with method='em'.")
    with on_host():
        prepared, blanks = [], Blanks()
        for number, data in enumerate(datasets):
            with naming(f"Data set {number}" if len(datasets) > 1 else None):
                rows = arrange(data, sequence)
                if settings.distributed and len(rows.ends) == 1:
                    raise ValueError("distributed=True shares out several series. Name them with sequence=.")
                offered = list_candidates(rows, specs, sequence, blanks)
                prepared.append(
                    offered if start is None else [starting_from(start, _only(offered), rows, settings)]
                )

        options = (prior, criterion, settings._replace(progress=False, distributed=False))
        keys = [_key(candidates, options) if is_shared else "" for candidates in prepared]
        if distributed:
            check_same_call(keys)

        problems = [each.problem for offered in prepared for each in offered]
        settings = settings._replace(
            brief=not distributed and is_brief(problems),
            stacked=len(problems) == len(prepared) and are_many_and_small(problems),
        )

        def work(numbers: list[int]) -> list[Fit | str]:
            return finish(
                choose_and_fit([prepared[n] for n in numbers], settings, criterion), prior, settings.stacked
            )

        if is_batch:
            most = _most_at_once(prepared, restarts)
            return all_fits(
                run_batch(work, keys, most, checkpoint=checkpoint, spread=distributed, progress=progress)
            )
        if isinstance(outcome := work([0])[0], str):
            raise ValueError(outcome)
        return [outcome]


def _key(candidates: list[Candidate], options: tuple) -> str:
    """From everything that settles a data set's fit."""
    return digest(options, [(each.spec, each.schema, jax.tree.leaves(each.problem)) for each in candidates])


def _most_at_once(datasets: list[list[Candidate]], restarts: int) -> int:
    most = max(map(len, datasets), default=1)
    cells = max((len(each.problem.series.valid) * each.problem.regimes for *_, each in datasets), default=1)
    folds = most * FOLDS if most > 1 else 1
    return max(min(_MOST_STARTS_HELD // (restarts * folds), _MOST_CELLS_HELD // (cells * folds)), 1)


def fit_many(
    datasets: Iterable[Data],
    spec: Spec | Sequence[Spec],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    **options: Any,
) -> list[Fit]:
    """What `fit` would give for each data set, computed as one batch.

    If some have no fit, the rest are still finished, and the `BatchError` holds them.

    Args:
        datasets: each a DataFrame, a Series or an array.
        spec: as for `fit`.
        checkpoint: a folder that keeps finished fits. A later call takes those that it needs from there.
        distributed: whether the processes of `jax.distributed` share out the data sets. Each gets all fits.
        options: those of `fit`.
    """
    if isinstance(datasets, pd.DataFrame | pd.Series | Mapping):
        raise TypeError(f"fit_many takes a list of data sets; got one {type(datasets).__name__}.")
    return _fit_each(
        list(datasets), spec, checkpoint=checkpoint, distributed=distributed, is_batch=True, **options
    )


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
    distributed: bool = False,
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
        distributed: whether the processes of `jax.distributed` share out the series that `sequence` names.
    """
    return _fit_each(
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
        distributed=distributed,
        is_batch=False,
    )[0]
