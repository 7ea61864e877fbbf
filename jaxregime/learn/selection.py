"""Time-ordered cross-validation, and the rule that chooses from its scores."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxregime.parts.series import Series

FOLDS = 5
_BLOCKS_PER_FOLD = 6
# A fit that leaves a regime empty is nearly its smaller twin, so a trifling lead has a tiny error.
_LEAST_LEAD = 2.0


def scored_rows(series: Series) -> Bool[np.ndarray, " T"]:
    """The rows with a cell that counts in the likelihood."""
    cells = (
        np.ones(series.values.shape, bool)
        if series.value_gaps is None
        else np.asarray(series.value_gaps.observed)
    )
    cells = cells if series.unscored is None else cells & ~np.asarray(series.unscored)
    return np.asarray(series.valid) & (cells.any(axis=1) | (np.asarray(series.levels) >= 0).any(axis=1))


class Fold(NamedTuple):
    train: Bool[np.ndarray, " T"]
    test: Bool[np.ndarray, " T"]


def expanding_folds(first: Bool[np.ndarray, " T"], valid: Bool[np.ndarray, " T"]) -> list[Fold]:
    """Cut the second half of each series into folds, each scored after training on all before it."""
    series = np.cumsum(first) - 1
    position = np.arange(len(first)) - np.flatnonzero(first)[series]
    elapsed = position / np.bincount(series, valid)[series]
    edges = np.linspace(0.5, 1, FOLDS + 1)
    folds = [
        Fold(valid & (elapsed < start), valid & (start <= elapsed) & (elapsed < end))
        for start, end in itertools.pairwise(edges)
    ]
    return [fold for fold in folds if fold.test.any()]


def block_scores(log_predictive: Float[np.ndarray, " T"], fold: Fold) -> Float[np.ndarray, " blocks"]:
    """Sums over runs of held-out rows, which are much closer to independent than single rows."""
    scores = log_predictive[fold.test]
    return np.array([block.sum() for block in np.array_split(scores, min(_BLOCKS_PER_FOLD, len(scores)))])


class Comparison(NamedTuple):
    totals: Float[np.ndarray, " candidates"]
    standard_errors: Float[np.ndarray, " candidates"]  # of the paired difference from the best
    chosen: int


def simplest_near_best(scores: Float[np.ndarray, "candidates blocks"]) -> Comparison:
    """The first candidate within one standard error, or a trifle, of the best. The simplest come first."""
    totals = np.nan_to_num(scores.sum(axis=1), nan=-np.inf, neginf=-np.inf)
    best, blocks = totals.argmax(), scores.shape[1]
    with np.errstate(invalid="ignore"):
        errors = np.sqrt(blocks) * np.std(scores - scores[best], axis=1, ddof=min(blocks - 1, 1))
        behind = totals[best] - totals
        near = (behind <= errors + 1e-9 * abs(totals[best])) | (behind < _LEAST_LEAD)
    return Comparison(totals, errors, int(near.argmax()))
