"""Choosing among candidates, for several data sets at once, with the table of scores."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxregime.learn.batches import run_all
from jaxregime.learn.loop import ROUGH_TOLERANCE, Climb, Status
from jaxregime.learn.restarts import (
    Problem,
    Settings,
    best_start,
    climb_from_starts,
    race_starts,
)
from jaxregime.learn.selection import Fold, block_scores, expanding_folds, scored_rows, simplest_near_best
from jaxregime.model.inference import filter_regimes
from jaxregime.parts.series import Series
from jaxregime.parts.supports import count_parameters
from jaxregime.tables.candidates import Candidate, shared_rows

Criterion = Literal["cv", "bic", "aic"]


class Choice(NamedTuple):
    candidate: Candidate
    climbs: list[Climb]
    scores: pd.DataFrame | None


def _log_predictives(problems: Sequence[Problem], ends: Sequence[Climb]) -> list[np.ndarray]:
    """Of each problem's rows, or NaN if its fit failed."""
    jobs = [(end.model, problem.series) for problem, end in zip(problems, ends, strict=True)]
    scores = run_all(lambda *job: filter_regimes(*job).log_predictive, jobs)
    return [
        score + (np.nan if end.status == Status.FAILED else 0)
        for score, end in zip(scores, ends, strict=True)
    ]


def _sizes(candidates: Sequence[Candidate], ends: Sequence[Climb]) -> np.ndarray:
    models = (
        end.model.select(np.arange(each.problem.regimes)) for each, end in zip(candidates, ends, strict=True)
    )
    return np.array(list(map(count_parameters, models)))


def _table(candidates: Sequence[Candidate], columns: dict[str, object]) -> pd.DataFrame:
    index = pd.MultiIndex.from_tuples(
        [(each.label, each.problem.regimes) for each in candidates], names=["model", "regimes"]
    )
    return pd.DataFrame(columns, index if index.levshape[0] > 1 else index.droplevel("model"))


def _fit(winners: Sequence[Candidate], settings: Settings) -> list[list[Climb]]:
    return climb_from_starts([winner.problem for winner in winners], settings, "Fitting")


def _folds(series: Series) -> list[Fold]:
    if not (folds := expanding_folds(np.asarray(series.first), np.asarray(series.valid))):
        raise ValueError("Cross-validation needs a series of two rows or more. Use criterion='bic'.")
    return folds


def _compare(candidates: Sequence[Candidate], blocks: np.ndarray, latest: Sequence[Climb]) -> pd.DataFrame:
    """From each candidate's held-out scores, and its fit to the longest window."""
    table, order = _table(candidates, {}), np.arange(len(candidates))
    if table.index.nlevels > 1:
        table["parameters"] = _sizes(candidates, latest)
        # More regimes never count as simpler, and a network without edges yields to no network.
        sizes = table["parameters"].groupby("model").cummax()
        order = np.lexsort(([each.spec.networks for each in candidates], sizes))
    totals, errors, chosen = simplest_near_best(blocks[order])
    if not np.isfinite(totals).any():
        raise ValueError(
            "No number of regimes gives the held-out rows a positive probability. "
            "Use a prior, or criterion='bic'."
        )
    rank = np.argsort(order)
    return table.assign(
        held_out=totals[rank],
        behind_best=totals.max() - totals[rank],
        standard_error=errors[rank],
        chosen=rank == chosen,
    )


def _by_cross_validation(datasets: Sequence[Sequence[Candidate]], settings: Settings) -> list[Choice]:
    folds = [_folds(first.problem.series) for first, *_ in datasets]
    pairs = [
        (candidate.problem, fold)
        for candidates, own in zip(datasets, folds, strict=True)
        for candidate, fold in itertools.product(candidates, own)
    ]
    windows = [
        problem._replace(series=dataclasses.replace(problem.series, valid=fold.train))
        for problem, fold in pairs
    ]
    quick = settings._replace(tol=max(settings.tol, ROUGH_TOLERANCE) if settings.tol else 0.0)
    ends = race_starts(windows, quick, "Cross-validating")
    # Filtering a whole series carries the training rows into the held-out ones, and never looks ahead.
    results = zip(_log_predictives([problem for problem, _ in pairs], ends), ends, strict=True)

    winners, tables = [], []
    for candidates, own in zip(datasets, folds, strict=True):
        by_fold = [[next(results) for _ in own] for _ in candidates]
        shared = shared_rows(candidates)
        blocks = [
            np.concatenate(
                [
                    block_scores(np.where(shared, scores, 0), fold)
                    for (scores, _), fold in zip(row, own, strict=True)
                ]
            )
            for row in by_fold
        ]
        tables.append(_compare(candidates, np.array(blocks), [row[-1][1] for row in by_fold]))
        winners.append(candidates[tables[-1]["chosen"].argmax()])
    return list(map(Choice, winners, _fit(winners, settings), tables))


def _by_information(
    datasets: Sequence[Sequence[Candidate]], settings: Settings, criterion: Criterion
) -> list[Choice]:
    everyone = list(itertools.chain(*datasets))
    climbs = _fit(everyone, settings)
    best = [ends[best_start(ends)] for ends in climbs]
    results = zip(climbs, best, _log_predictives([each.problem for each in everyone], best), strict=True)
    choices = []
    for candidates in datasets:
        ends, leaders, predictives = zip(*itertools.islice(results, len(candidates)), strict=True)
        shared = shared_rows(candidates)
        sizes, fits = _sizes(candidates, leaders), np.sum(predictives, axis=1, where=shared)
        rows = np.sum(scored_rows(candidates[0].problem.series) & shared)
        scores = sizes * (np.log(rows) if criterion == "bic" else 2) - 2 * fits
        chosen = int(np.nan_to_num(scores, nan=np.inf).argmin())
        table = _table(candidates, {"log_likelihood": fits, "parameters": sizes, criterion: scores})
        choices.append(
            Choice(candidates[chosen], ends[chosen], table.assign(chosen=np.arange(len(table)) == chosen))
        )
    return choices


def choose_and_fit(
    datasets: Sequence[Sequence[Candidate]], settings: Settings, criterion: Criterion
) -> list[Choice]:
    if all(len(candidates) == 1 for candidates in datasets):
        winners = [candidates[0] for candidates in datasets]
        return [Choice(*pair, None) for pair in zip(winners, _fit(winners, settings), strict=True)]
    if criterion == "cv":
        return _by_cross_validation(datasets, settings)
    return _by_information(datasets, settings, criterion)
