"""What kind of column each is, and how its cells become numbers."""

import numbers
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxregime.tables.cuts import CutRule, interval_names, learn_cuts
from jaxregime.tables.rows import Rows, show

FAMILIES = ("gaussian", "diagonal_gaussian", "categorical")
MOST_WHOLE_NUMBER_LEVELS = 10
MOST_LEVELS = 10_000


def as_numbers(rows: Rows, name: Hashable) -> np.ndarray:
    """The column in float64, with NaN in its gaps."""
    cells = rows.frame[name]
    if cells.dtype.kind not in "biuf":
        converted = pd.to_numeric(cells.astype(object), errors="coerce")
        rows.refuse(name, (converted.isna() & cells.notna()).to_numpy(), "which is not a number")
        rows.refuse(name, np.iscomplex(converted.to_numpy()), "which is not a real number")
        cells = converted
    values = cells.to_numpy(float)
    rows.refuse(name, np.isinf(values), "which is not finite; use NaN for a missing value")
    return values


@dataclass(frozen=True)
class ContinuousColumn:
    name: Hashable
    family: str
    mean: float
    sd: float

    def encode(self, rows: Rows) -> np.ndarray:
        centred = as_numbers(rows, self.name) - self.mean
        return np.multiply(centred, 1 / self.sd, out=centred)

    def decode(self, standardised: np.ndarray) -> np.ndarray:
        return self.mean + self.sd * standardised


@dataclass(frozen=True)
class CategoricalColumn:
    name: Hashable
    levels: tuple[Hashable, ...]
    cuts: tuple[float, ...] | None = None
    family = "categorical"

    def encode(self, rows: Rows) -> np.ndarray:
        """Each cell's level, or -1 in a gap. A column with cuts takes numbers, or the names of its levels."""
        cells = rows.frame[self.name]
        if self.cuts is not None and (cells.dtype.kind in "biuf" or not cells.isin(self.levels).any()):
            values = as_numbers(rows, self.name)
            return np.where(np.isnan(values), -1, np.searchsorted(self.cuts, values))
        positions, found = pd.factorize(cells)
        known = {level: code for code, level in enumerate(self.levels)}
        codes = np.array([*(known.get(level, -2) for level in found), -1])[positions]
        listed = ", ".join(map(show, self.levels[:12])) + ", ..." * (len(self.levels) > 12)
        advice = "to allow for a level that training rows lack, declare it in a pandas Categorical"
        rows.refuse(self.name, codes == -2, f"which is not one of its levels ({listed}); {advice}")
        return codes

    def decode(self, codes: np.ndarray) -> Any:
        if self.cuts is None and all(isinstance(level, numbers.Number) for level in self.levels):
            return np.asarray(self.levels)[codes]
        return pd.Categorical.from_codes(codes, pd.Index(self.levels, tupleize_cols=False))


Column = ContinuousColumn | CategoricalColumn


def _continuous(name: Hashable, values: np.ndarray, family: str) -> ContinuousColumn:
    if values.min() == values.max():
        raise ValueError(
            f"Column {show(name)} is constant at {values[0]}, so it has no density. Leave it out."
        )
    size = np.abs(values).max()  # squares of the raw values could overflow
    return ContinuousColumn(
        name, family, float(size * (values / size).mean()), float(size * (values / size).std())
    )


def _categorical(name: Hashable, levels: list) -> CategoricalColumn:
    if len(levels) > MOST_LEVELS:
        raise ValueError(f"Column {show(name)} has {len(levels):,} levels; the limit is {MOST_LEVELS:,}.")
    return CategoricalColumn(name, tuple(x.item() if isinstance(x, np.generic) else x for x in levels))


def _few_whole_numbers(values: np.ndarray) -> bool:
    return all(
        (part % 1 == 0).all() and len(np.unique(part)) <= MOST_WHOLE_NUMBER_LEVELS
        for part in (values[:100], values)
    )


def _text_levels(rows: Rows, name: Hashable, insisted: bool) -> list:
    cells = rows.frame[name].dropna()
    levels = cells.unique().tolist()
    if not insisted:
        numeric = pd.to_numeric(pd.Series(levels, dtype=object), errors="coerce").dropna().to_numpy(float)
        if len(numeric) > len(levels) / 2 and not _few_whole_numbers(numeric):
            as_numbers(rows, name)  # names the stray word, if there is one
            raise ValueError(f"Column {show(name)} holds numbers as text. Convert it, or give its emission.")
        if len(levels) == len(cells) > 2 * MOST_WHOLE_NUMBER_LEVELS:
            raise ValueError(
                f"Column {show(name)} has different text in every row, like an identifier. Leave it out."
            )
    return sorted(levels, key=lambda level: (type(level).__name__, str(level)))


def learn_column(
    rows: Rows,
    name: Hashable,
    family: str | None,
    cut_rule: CutRule | None,
    cut_if_continuous: CutRule | None,
) -> Column:
    """Text, booleans, pandas categoricals and a few whole numbers are categorical, unless `family` says."""
    cells = rows.frame[name]
    if cells.isna().all():
        raise ValueError(f"Column {show(name)} has no values. Leave it out.")
    if cells.dtype.kind in "Mmc" or isinstance(cells.dtype, pd.PeriodDtype):
        raise ValueError(
            f"Column {show(name)} is of type {cells.dtype}, which no family models. Leave it out."
        )
    if cut_rule is None and family in (None, "categorical"):
        if isinstance(cells.dtype, pd.CategoricalDtype):
            return _categorical(name, cells.cat.categories.tolist())
        content = pd.api.types.infer_dtype(cells, skipna=True)
        if content == "boolean":
            return _categorical(name, [False, True])
        if content not in ("integer", "floating", "mixed-integer-float", "integer-na", "decimal"):
            return _categorical(name, _text_levels(rows, name, insisted=family is not None))

    values = as_numbers(rows, name)
    values = values[~np.isnan(values)]
    few = cut_rule is None and family in (None, "categorical") and _few_whole_numbers(values)
    if cut_rule is None and not few and family in (None, "categorical"):
        cut_rule = cut_if_continuous
    if cut_rule is not None:
        cuts = learn_cuts(name, values, cut_rule)
        return CategoricalColumn(name, interval_names(cuts), cuts)
    if few or family == "categorical":
        return _categorical(name, [int(x) if x % 1 == 0 else x for x in sorted(cells.dropna().unique())])
    return _continuous(name, values, family or "gaussian")
