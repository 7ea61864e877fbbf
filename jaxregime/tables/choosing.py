"""Choosing the number of regimes, for several data sets at once, with the table of scores."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxregime.learn.batches import run_all
from jaxregime.learn.loop import Climb, Status
from jaxregime.learn.restarts import Problem, Settings, best_start, climb_from_starts
from jaxregime.learn.selection import block_scores, expanding_folds, simplest_near_best
from jaxregime.model.inference import filter_regimes
from jaxregime.parts.supports import count_parameters

Criterion = Literal["cv", "bic", "aic"]

_FOLD_TOLERANCE = 1e-5  # per row; far below the standard error of a held-out score


class Choice(NamedTuple):
    problem: Problem
    climbs: list[Climb]
    scores: pd.DataFrame | None


def _log_predictives(problems: Sequence[Problem], climbs: Sequence[Sequence[Climb]]) -> list[np.ndarray]:
    """Of each problem's rows under its best start, or NaN if every start failed."""
    best = [ends[best_start(ends)] for ends in climbs]
    jobs = [(end.model, problem.series) for problem, end in zip(problems, best, strict=True)]
    scores = run_all(lambda *job: filter_regimes(*job).log_predictive, jobs)
    return [
        score + (np.nan if end.status == Status.FAILED else 0)
        for score, end in zip(scores, best, strict=True)
    ]


def _table(candidates: Sequence[Problem], columns: dict[str, object], chosen: int) -> pd.DataFrame:
    index = pd.Index([problem.regimes for problem in candidates], name="regimes")
    return pd.DataFrame({**columns, "chosen": np.arange(len(index)) == chosen}, index)


def _by_cross_validation(datasets: Sequence[Sequence[Problem]], settings: Settings) -> list[Choice]:
    folds = [
        expanding_folds(np.asarray(first.series.first), np.asarray(first.series.valid))
        for first, *_ in datasets
    ]
    if not all(folds):
        raise ValueError("Cross-validation needs a series of two rows or more. Use criterion='bic'.")
    pairs = [
        pair
        for candidates, own in zip(datasets, folds, strict=True)
        for pair in itertools.product(candidates, own)
    ]
    windows = [
        problem._replace(series=dataclasses.replace(problem.series, valid=fold.train))
        for problem, fold in pairs
    ]
    quick = settings._replace(tol=max(settings.tol, _FOLD_TOLERANCE) if settings.tol else 0.0)
    # Filtering a whole series carries the training rows into the held-out ones, and never looks ahead.
    predictives = _log_predictives(
        [problem for problem, _ in pairs], climb_from_starts(windows, quick, "Cross-validating")
    )
    blocks = (block_scores(scores, fold) for scores, (_, fold) in zip(predictives, pairs, strict=True))

    winners, tables = [], []
    for candidates, own in zip(datasets, folds, strict=True):
        totals, errors, chosen = simplest_near_best(
            np.array([np.concatenate([next(blocks) for _ in own]) for _ in candidates])
        )
        if not np.isfinite(totals).any():
            raise ValueError(
                "No number of regimes gives the held-out rows a positive probability. "
                "Use a prior, or criterion='bic'."
            )
        columns = {"held_out": totals, "behind_best": totals.max() - totals, "standard_error": errors}
        winners.append(candidates[chosen])
        tables.append(_table(candidates, columns, chosen))
    return list(map(Choice, winners, climb_from_starts(winners, settings, "Fitting"), tables))


def _by_information(
    datasets: Sequence[Sequence[Problem]], settings: Settings, criterion: Criterion
) -> list[Choice]:
    problems = list(itertools.chain(*datasets))
    climbs = climb_from_starts(problems, settings, "Fitting")
    results = zip(climbs, _log_predictives(problems, climbs), strict=True)
    choices = []
    for candidates in datasets:
        ends, predictives = zip(*itertools.islice(results, len(candidates)), strict=True)
        models = [
            own[best_start(own)].model.select(np.arange(problem.regimes))
            for problem, own in zip(candidates, ends, strict=True)
        ]
        sizes = np.array([jax.jit(count_parameters)(model) for model in models])
        fits, series = np.sum(predictives, axis=1), candidates[0].series
        observed = np.asarray(series.observed).any(axis=1) | (series.levels >= 0).any(axis=1)
        scores = sizes * (np.log(np.sum(observed & series.valid)) if criterion == "bic" else 2) - 2 * fits
        chosen = int(np.nan_to_num(scores, nan=np.inf).argmin())
        table = _table(candidates, {"log_likelihood": fits, "parameters": sizes, criterion: scores}, chosen)
        choices.append(Choice(candidates[chosen], ends[chosen], table))
    return choices


def choose_and_fit(
    datasets: Sequence[Sequence[Problem]], settings: Settings, criterion: Criterion
) -> list[Choice]:
    """Each data set comes as a problem per number of regimes, fewest first."""
    if all(len(candidates) == 1 for candidates in datasets):
        problems = [candidates[0] for candidates in datasets]
        climbs = climb_from_starts(problems, settings, "Fitting")
        return [Choice(problem, ends, None) for problem, ends in zip(problems, climbs, strict=True)]
    if criterion == "cv":
        return _by_cross_validation(datasets, settings)
    return _by_information(datasets, settings, criterion)
