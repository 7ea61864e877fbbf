"""What kind of column each is, and how its cells become numbers."""

import numbers
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxregime.parts.emissions.family import AbstractFamily
from jaxregime.tables.cuts import CutRule, interval_names, learn_cuts
from jaxregime.tables.families import Family, family_name, prototype
from jaxregime.tables.rows import Rows, show

MOST_WHOLE_NUMBER_LEVELS = 10
MOST_LEVELS = 10_000


def as_numbers(rows: Rows, name: Hashable) -> np.ndarray:
    """The column in float64, with NaN in its gaps."""
    cells = rows.column(name)
    if cells.dtype.kind not in "biuf":
        converted = pd.to_numeric(cells.astype(object), errors="coerce")
        rows.refuse(name, (converted.isna() & cells.notna()).to_numpy(), "which is not a number")
        rows.refuse(name, np.iscomplex(converted.to_numpy()), "which is not a real number")
        cells = converted
    values = cells.to_numpy(float)
    rows.refuse(name, np.isinf(values), "which is not finite; use NaN for a missing value")
    return values


def _refuse_impossible(rows: Rows, name: Hashable, values: np.ndarray, law: AbstractFamily | None) -> None:
    if law is not None:
        rows.refuse(
            name, ~(np.isnan(values) | np.asarray(law.allows(values))), f"but it must be {law.domain}"
        )


@dataclass(frozen=True)
class ContinuousColumn:
    name: Hashable
    family: str
    mean: float
    sd: float
    own_law: AbstractFamily | None = None  # a family that the user brought

    @property
    def law(self) -> AbstractFamily | None:
        return self.own_law or prototype(self.family)

    @property
    def measure(self) -> str:
        return "density" if self.law is None else self.law.measure

    def encode(self, rows: Rows, out: np.ndarray | None = None) -> np.ndarray:
        values = as_numbers(rows, self.name)
        _refuse_impossible(rows, self.name, values, self.law)
        return np.multiply(values - self.mean, 1 / self.sd, out=out)

    def decode(self, standardised: np.ndarray) -> np.ndarray:
        return self.mean + self.sd * standardised


@dataclass(frozen=True)
class CategoricalColumn:
    name: Hashable
    levels: tuple[Hashable, ...]
    cuts: tuple[float, ...] | None = None
    family = "categorical"

    def encode(self, rows: Rows, out: np.ndarray | None = None) -> np.ndarray:
        return np.positive(self._codes(rows), out=out, dtype=np.int32, casting="unsafe")

    def _codes(self, rows: Rows) -> np.ndarray:
        """Each cell's level, or -1 in a gap. A column with cuts takes numbers, or the names of its levels."""
        cells = rows.column(self.name)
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


def continuous(rows: Rows, name: Hashable, family: Family) -> ContinuousColumn:
    """It is standardised as far as its family's parameters can undo that."""
    values = as_numbers(rows, name)
    own = None if isinstance(family, str) else family
    law = ContinuousColumn(name, family_name(family), 0.0, 1.0, own).law
    _refuse_impossible(rows, name, values, law)
    if not len(values := values[~np.isnan(values)]):
        raise ValueError(f"Column {show(name)} has no values. Leave it out.")
    if values.min() == values.max() and (law is None or law.measure != "mass"):
        cause = "it explains nothing" if family == "given" else "it has no density"
        raise ValueError(f"Column {show(name)} is constant at {values[0]}, so {cause}. Leave it out.")
    size = np.abs(values).max() or 1.0  # squares of the raw values could overflow
    shrunk = values / size
    mean, sd = float(size * shrunk.mean()), float(size * shrunk.std())
    if law is not None:
        scalable = law.measure == "density" and bool(law.locations or law.scales)
        mean, sd = mean if scalable and law.locations else 0.0, sd if scalable else 1.0
    return ContinuousColumn(name, family_name(family), mean, sd, own)


def _categorical(name: Hashable, levels: list) -> CategoricalColumn:
    if len(levels) > MOST_LEVELS:
        raise ValueError(f"Column {show(name)} has {len(levels):,} levels; the limit is {MOST_LEVELS:,}.")
    return CategoricalColumn(name, tuple(x.item() if isinstance(x, np.generic) else x for x in levels))


def _few_whole_numbers(values: np.ndarray) -> bool:
    return all(
        (part == np.rint(part)).all() and len(np.unique(part)) <= MOST_WHOLE_NUMBER_LEVELS
        for part in (values[:100], values)
    )


def distinct(rows: Rows, name: Hashable) -> list:
    cells = rows.column(name)
    try:
        return cells.dropna().unique().tolist()
    except TypeError:
        rows.refuse(name, ~cells.map(pd.api.types.is_hashable).to_numpy(bool), "which is not a single value")
        raise


def _text_levels(rows: Rows, name: Hashable, insisted: bool) -> list:
    cells, levels = rows.column(name).dropna(), distinct(rows, name)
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


def _bernoulli(rows: Rows, name: Hashable) -> Column:
    cells = rows.column(name)
    if cells.dtype.kind in "iuf":
        rows.refuse(name, (cells.notna() & ~cells.isin([0, 1])).to_numpy(), "but it must be 0 or 1")
        return CategoricalColumn(name, (0, 1))
    column = learn_column(rows, name, "categorical", None, None)
    if isinstance(column, CategoricalColumn) and len(column.levels) > 2:
        raise ValueError(f"Column {show(name)} has {len(column.levels)} levels, and 'bernoulli' takes two.")
    return column


def learn_column(
    rows: Rows,
    name: Hashable,
    family: Family | None,
    cut_rule: CutRule | None,
    cut_if_continuous: CutRule | None,
) -> Column:
    """Text, booleans, pandas categoricals and a few whole numbers are categorical, unless `family` says."""
    cells = rows.column(name)
    if pd.isna(cells.array).all():
        raise ValueError(f"Column {show(name)} has no values. Leave it out.")
    if cells.dtype.kind in "Mmc" or isinstance(cells.dtype, pd.PeriodDtype):
        raise ValueError(
            f"Column {show(name)} is of type {cells.dtype}, which no family models. Leave it out."
        )
    if family == "bernoulli":
        return _bernoulli(rows, name)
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
    return continuous(rows, name, family or "gaussian")
