"""Where to cut a continuous column into levels."""

import itertools
import numbers
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np

from jaxregime.tables.rows import show

# "sd" cuts at the mean and one standard deviation to each side; a count makes that many quantile bins.
CutRule = Literal["sd"] | int | Sequence[float]


def learn_cuts(name: Hashable, values: np.ndarray, rule: CutRule) -> tuple[float, ...]:
    if isinstance(rule, str) and rule == "sd":
        cuts = values.mean() + values.std(ddof=min(len(values) - 1, 1)) * np.array([-1, 0, 1])
    elif isinstance(rule, numbers.Integral) and 2 <= int(rule) <= len(values):
        cuts = np.quantile(values, np.linspace(0, 1, int(rule) + 1)[1:-1])
    else:
        cuts = np.asarray(rule)
        if cuts.ndim != 1 or cuts.dtype.kind not in "iuf" or not cuts.size or not np.isfinite(cuts).all():
            raise ValueError(
                f"The cuts of column {show(name)} must be 'sd', a number of quantile bins from 2 to the "
                f"number of rows, or a list of cut points such as [0]; got {rule!r}."
            )
    return tuple(np.unique(cuts).astype(float).tolist())


def interval_names(cuts: Sequence[float]) -> tuple[str, ...]:
    """A value on a cut belongs to the level below it."""
    for digits in range(3, 18):
        points = [f"{cut:.{digits}g}" for cut in cuts]
        if len(set(points)) == len(points):
            break
    between = [f"({low}, {high}]" for low, high in itertools.pairwise(points)]
    return (f"<= {points[0]}", *between, f"> {points[-1]}")
