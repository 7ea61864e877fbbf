"""One reproducible order of regimes, from the rows that each explains."""

import numpy as np
from jaxtyping import Float, Int

from jaxregime.parts.series import Series

_CLEAR_DIFFERENCE = 0.4  # in standard deviations for a mean, and in logs for a standard deviation
NEARLY_EMPTY_ROWS = 5


def regime_order(series: Series, smoothed: Float[np.ndarray, "T K"]) -> Int[np.ndarray, " K"]:
    """Sort by the first column whose mean or, failing that, whose spread clearly differs between regimes.

    If there is none, the regime that the data visit earlier on average comes first. Empty regimes come last.
    """
    rows = smoothed.sum(axis=0)
    values, levels = np.asarray(series.values), np.asarray(series.levels)
    observed = (
        np.ones(values.shape, bool) if series.value_gaps is None else np.asarray(series.value_gaps.observed)
    )
    columns = [*zip(values.T, observed.T, strict=True), *((level, level >= 0) for level in levels.T)]
    filled = rows >= min(NEARLY_EMPTY_ROWS, rows.max())
    key = np.arange(len(smoothed)) @ smoothed / np.maximum(rows, 1e-300)
    for column, known in columns:
        total, mean, square = np.stack([known, known * column, known * column**2]) @ smoothed
        mean, square = (moment / np.maximum(total, 1e-300) for moment in (mean, square))
        spread = np.sqrt(np.maximum(square - mean**2, 1e-24))
        if np.ptp(mean[filled]) > _CLEAR_DIFFERENCE * spread[filled].mean():
            key = mean
            break
        if np.ptp(np.log(spread[filled])) > _CLEAR_DIFFERENCE:
            key = spread
            break
    return np.lexsort((key, ~filled))
