"""The link between a user's named columns and a model's arrays."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxregime.model.observations import host_series, padded_length
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series
from jaxregime.tables.columns import FAMILIES, CategoricalColumn, Column, ContinuousColumn, learn_column
from jaxregime.tables.rows import Data, Rows, arrange, show
from jaxregime.tables.specs import Spec

MOST_ROWS_TIMES_REGIMES = 2 * 10**8


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    sequence: Hashable | None

    @property
    def names(self) -> list[Hashable]:
        return [column.name for column in self.columns]

    @property
    def continuous(self) -> list[ContinuousColumn]:
        """In the order of `Series.values`, which keeps each family together."""
        found = [column for column in self.columns if isinstance(column, ContinuousColumn)]
        return sorted(found, key=lambda column: FAMILIES.index(column.family))

    @property
    def categorical(self) -> list[CategoricalColumn]:
        """In the order of `Series.levels`."""
        return [column for column in self.columns if isinstance(column, CategoricalColumn)]

    @property
    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """The shift and the scale that undo the standardising."""
        return np.array([c.mean for c in self.continuous]), np.array([c.sd for c in self.continuous])

    def free_name(self, name: str) -> str:
        """A name for a column of ours that none of the user's has."""
        return self.free_name(name + "_") if name in [*self.names, self.sequence] else name

    def arrange(self, data: Data) -> Rows:
        rows = arrange(data, self.sequence, self.names)
        require_columns(rows, self.names, "the model")
        return rows

    def encode(self, rows: Rows, model: RegimeModel, *, pad: bool = True) -> Series:
        count = len(rows.first)
        length = padded_length(count) if pad else count
        if count * model.regimes > MOST_ROWS_TIMES_REGIMES:
            raise ValueError(
                f"{count:,} rows times {model.regimes} regimes "
                f"is past the limit of {MOST_ROWS_TIMES_REGIMES:,}."
            )

        def table(columns: list[Any], dtype: type) -> np.ndarray:
            cells: np.ndarray = np.zeros((length, len(columns)), dtype)
            for position, column in enumerate(columns):
                cells[:count, position] = column.encode(rows)
            return cells

        return host_series(
            model,
            table(self.continuous, np.float64),
            table(self.categorical, np.int32),
            rows.first,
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


def learn_schema(rows: Rows, spec: Spec, sequence: Hashable | None) -> Schema:
    """Types, levels, scales and cuts, all from these rows alone."""
    if not rows.frame.shape[1]:
        raise ValueError("The data have no columns to model.")
    families = spec.emission if isinstance(spec.emission, Mapping) else {}
    cut_rules = spec.cuts if isinstance(spec.cuts, Mapping) else {}
    require_columns(rows, families, "emission=")
    require_columns(rows, cut_rules, "cuts=")
    require_columns(rows, [] if spec.z is None else [spec.z], "z=")
    require_columns(rows, [name for edge in (*spec.required, *spec.forbidden) for name in edge], "an edge")

    columns = []
    for name in rows.frame.columns:
        # One family for all columns leaves out Z, which drives the transition by its level.
        shared = spec.emission if isinstance(spec.emission, str) and name != spec.z else None
        family = families.get(name, shared)
        if name in cut_rules and families.get(name, "categorical") != "categorical":
            raise ValueError(f"Column {show(name)} has cuts, so its emission cannot be {family!r}.")
        fallback = None if isinstance(spec.cuts, Mapping) else spec.cuts
        column = learn_column(rows, name, family, cut_rules.get(name), fallback)
        if isinstance(column, ContinuousColumn) and (name == spec.z or (spec.networks and family is None)):
            role = "Z" if name == spec.z else "a node of a network"
            raise ValueError(
                f"Column {show(name)} is continuous, and {role} must be categorical. "
                f"Say where to cut it, for example with cuts='sd' or cuts={{{show(name)}: [0]}}."
            )
        columns.append(column)
    return Schema(tuple(columns), sequence)
