"""The link between a user's named columns and a model's arrays."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxregime.model.observations import aligned, host_series, lacking_covariates, padded_length
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series, Units
from jaxregime.tables.columns import (
    CategoricalColumn,
    Column,
    ContinuousColumn,
    as_numbers,
    continuous,
    learn_column,
)
from jaxregime.tables.families import FAMILIES, NODE, NORMAL
from jaxregime.tables.rows import Data, Rows, arrange, find_column, show
from jaxregime.tables.specs import Spec

MOST_ROWS_TIMES_REGIMES = 2 * 10**8


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    sequence: Hashable | None
    given: tuple[ContinuousColumn, ...] = ()  # the regressors, and then the covariates
    known: CategoricalColumn | None = None  # its levels are the regimes

    @property
    def names(self) -> list[Hashable]:
        """Of the columns that are modelled."""
        return [column.name for column in self.columns]

    @property
    def given_names(self) -> list[Hashable]:
        return list(dict.fromkeys(column.name for column in self.given))

    @property
    def nodes(self) -> list[Hashable]:
        """The columns in the order of a network's graphs."""
        columns = self.categorical + self.continuous
        return [column.name for column in columns if column.family in ("categorical", NODE)]

    @property
    def continuous(self) -> list[ContinuousColumn]:
        """In the order of `Series.values`, which keeps each family together."""
        found = [column for column in self.columns if isinstance(column, ContinuousColumn)]
        return sorted(
            found,
            key=lambda column: FAMILIES.index(column.family) if column.own_law is None else len(FAMILIES),
        )

    @property
    def categorical(self) -> list[CategoricalColumn]:
        """In the order of `Series.levels`."""
        return [column for column in self.columns if isinstance(column, CategoricalColumn)]

    @property
    def units(self) -> Units:
        """The change that undoes the standardising."""
        groups = (self.continuous, self.given)
        return Units(
            *(np.array([getattr(c, part) for c in group]) for group in groups for part in ("mean", "sd"))
        )

    def free_name(self, name: str) -> str:
        """A name for a column of ours that none of the user's has."""
        return self.free_name(name + "_") if name in [*self.names, *self.given_names, self.sequence] else name

    def arrange(self, data: Data) -> Rows:
        names = [*self.names, *self.given_names]
        # Columns that came without names have their positions as names.
        by_position = self.given and set(names) == set(range(len(names)))
        rows = arrange(data, self.sequence, list(range(len(names))) if by_position else names)
        if lacking := [name for name in names if name not in rows.frame.columns]:
            others = [name for name in rows.frame.columns if name not in names]
            found = {find_column(others, name): name for name in lacking}
            rows = dataclasses.replace(rows, frame=rows.frame.rename(columns=found))
            require_columns(rows, names, "the model")
        return rows

    def covariates(self, rows: Rows) -> np.ndarray:
        return np.column_stack([column.encode(rows) for column in self.given])

    def refuse_gaps(self, rows: Rows, gaps: np.ndarray, cause: str) -> None:
        """`gaps` has a column for each of `given`."""
        for column, missing in zip(self.given, gaps.T, strict=True):
            rows.refuse(column.name, missing, cause)

    def encode(self, rows: Rows, model: RegimeModel, *, pad: bool = True) -> Series:
        count = len(rows.first)
        length = padded_length(count) if pad else count
        if count * model.regimes > MOST_ROWS_TIMES_REGIMES:
            raise ValueError(
                f"{count:,} rows times {model.regimes} regimes "
                f"is past the limit of {MOST_ROWS_TIMES_REGIMES:,}."
            )

        def table(columns: list[Any], dtype: type) -> np.ndarray:
            cells = aligned((length, len(columns)), dtype)
            cells[count:] = 0
            for position, column in enumerate(columns):
                column.encode(rows, cells[:count, position])
            return cells

        covariates = known = None
        if self.given:
            covariates = self.covariates(rows)
            cause = "but the move to the next row depends on it. Fill the gap, or model the column as z"
            self.refuse_gaps(rows, lacking_covariates(model, covariates, rows.first), cause)
        if self.known is not None and self.known.name in rows.frame.columns:
            known = self.known.encode(rows)
        return host_series(
            model,
            table(self.continuous, np.float64),
            table(self.categorical, np.int32),
            rows.first,
            covariates=covariates,
            known=known,
            length=length,
            log_jacobian=-np.log([column.sd for column in self.continuous]),
            describe=rows.describe,
        )


def require_columns(rows: Rows, names: Any, needed_by: str) -> None:
    for name in names:
        if name not in rows.frame.columns:
            present = ", ".join(map(show, rows.frame.columns[:30]))
            raise ValueError(
                f"The data have no column {show(name)}, which {needed_by} needs. They have {present}."
            )


def _known_regimes(rows: Rows, spec: Spec) -> CategoricalColumn | None:
    """Numbers are the regimes' own. Other labels take the regimes in the order of their levels."""
    if spec.known is None:
        return None
    regimes = spec.regimes[0]
    if rows.frame[spec.known].dtype.kind in "iuf":
        cells = as_numbers(rows, spec.known)
        rows.refuse(
            spec.known,
            ~np.isnan(cells) & ~np.isin(cells, range(regimes)),
            f"which is no regime from 0 to {regimes - 1}",
        )
        return CategoricalColumn(spec.known, tuple(range(regimes)))
    column = learn_column(rows, spec.known, "categorical", None, None)
    assert isinstance(column, CategoricalColumn)
    if len(column.levels) > regimes:
        raise ValueError(
            f"Column {show(spec.known)} names {len(column.levels)} regimes; the model has {regimes}."
        )
    return column


def _column(rows: Rows, spec: Spec, name: Hashable) -> Column:
    families = spec.emission if isinstance(spec.emission, Mapping) else {}
    cut_rules = spec.cuts if isinstance(spec.cuts, Mapping) else {}
    # One family for all columns leaves out Z, which has its own role.
    family = families.get(
        name, None if isinstance(spec.emission, Mapping) or name == spec.z else spec.emission
    )
    if name in cut_rules and families.get(name, "categorical") != "categorical":
        raise ValueError(f"Column {show(name)} has cuts, so its emission cannot be {family!r}.")
    if family == NODE and not spec.networks:
        raise ValueError(f"Column {show(name)} can be {NODE!r} only in a multi_hmm or a gbn_hmm.")
    column = learn_column(
        rows, name, family, cut_rules.get(name), None if isinstance(spec.cuts, Mapping) else spec.cuts
    )
    if isinstance(column, CategoricalColumn):
        return column
    if name == spec.z and column.family not in NORMAL:
        raise ValueError(
            f"Column {show(name)} is Z, so it must be normal or categorical. Else list it in covariates=."
        )
    if spec.networks and family is None:
        return dataclasses.replace(column, family=NODE)
    # A move cannot depend on a column that itself depends on earlier regimes.
    return (
        dataclasses.replace(column, family="diagonal_gaussian")
        if name == spec.z and spec.mean_adjusted
        else column
    )


def _uncentred(columns: Iterable[Any]) -> tuple:
    return tuple(dataclasses.replace(c, mean=0.0) if isinstance(c, ContinuousColumn) else c for c in columns)


def learn_schema(
    rows: Rows, spec: Spec, sequence: Hashable | None, unmodelled: Iterable[Hashable] = ()
) -> Schema:
    """Types, levels, scales and cuts, all from these rows alone."""
    named = {
        "emission=": spec.emission if isinstance(spec.emission, Mapping) else (),
        "cuts=": spec.cuts if isinstance(spec.cuts, Mapping) else (),
        "z=": [spec.z] * (spec.z is not None),
        "an edge": [name for edge in (*spec.required, *spec.forbidden) for name in edge],
    }
    apart = {
        "regressors=": spec.regressors,
        "covariates=": spec.covariates,
        "known=": [spec.known] * (spec.known is not None),
    }
    for option, names in (named | apart).items():
        require_columns(rows, names, option)
    left_out = {*unmodelled, *(name for names in apart.values() for name in names)}
    for option, names in named.items():
        if both := [name for name in names if name in left_out]:
            raise ValueError(f"Column {show(both[0])} is given, not modelled, so {option} cannot name it.")
    columns = tuple(_column(rows, spec, name) for name in rows.frame.columns if name not in left_out)
    if not columns:
        raise ValueError("The data have no columns to model.")
    given = tuple(continuous(rows, name, "given") for name in (*spec.regressors, *spec.covariates))
    # Centring mixes slopes into an intercept, so a restriction on one would not carry over.
    restricted = {str(name).rstrip("_0123456789") for name in (*spec.tied, *(spec.fixed or ()))}
    regressed = (
        (spec.lags or spec.regressors) and not spec.mean_adjusted and restricted & {"intercepts", "means"}
    )
    if regressed or ("transition_probs" in restricted and (spec.covariates or spec.z is not None)):
        columns, given = _uncentred(columns), _uncentred(given)
    return Schema(columns, sequence, given, _known_regimes(rows, spec))
