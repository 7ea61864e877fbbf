"""Bootstrap intervals from few periods, such as seven years."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

_RESAMPLES = 4000
_TAIL = 0.025


def resampled(
    periods: pd.DataFrame, statistic: Callable[[np.ndarray], np.ndarray], seed: int
) -> pd.DataFrame:
    """Each column's statistic, which works along the last axis: on the data in row 0, then on each resample.

    All columns draw the same periods, so their differences are paired.
    """
    drawn = np.random.default_rng(seed).integers(len(periods), size=(_RESAMPLES + 1, len(periods)))
    drawn[0] = np.arange(len(periods))
    return pd.DataFrame({name: statistic(column.to_numpy()[drawn]) for name, column in periods.items()})


def intervals(values: pd.DataFrame, periods: int) -> pd.DataFrame:
    """95% intervals. Plain percentiles of few periods are too narrow, so these widen as Student's t does."""
    tail = ndtr(stdtrit(periods - 1, _TAIL) * np.sqrt(periods / (periods - 1)))
    ends = {"low": values.iloc[1:].quantile(tail), "high": values.iloc[1:].quantile(1 - tail)}
    return pd.DataFrame({"estimate": values.iloc[0], **ends})
