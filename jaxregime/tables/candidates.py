"""Every model that a call of `fit` offers for one data set: each spec, with each Z and number of regimes."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxregime.learn.restarts import Problem
from jaxregime.model.regime_model import RegimeModel
from jaxregime.tables.columns import CategoricalColumn, Column
from jaxregime.tables.families import NORMAL
from jaxregime.tables.rows import Rows, show
from jaxregime.tables.schema import Schema, learn_schema
from jaxregime.tables.specs import AUTO, MOST_Z_LEVELS, Spec
from jaxregime.tables.templates import blank_model


class Candidate(NamedTuple):
    label: str  # of the spec
    spec: Spec
    schema: Schema
    problem: Problem


def _sharing_cuts(specs: Sequence[Spec]) -> list[Spec]:
    """A spec that says nothing about the columns takes the first cuts that another gives."""
    cuts = next((spec.cuts for spec in specs if spec.cuts is not None), None)
    return [
        dataclasses.replace(spec, cuts=cuts) if spec.cuts is None and spec.emission is None else spec
        for spec in specs
    ]


def _with_each_z(
    rows: Rows, spec: Spec, sequence: Hashable | None, given: set[Hashable]
) -> list[tuple[Spec, Schema]]:
    if spec.z != AUTO or AUTO in rows.frame.columns:
        return [(spec, learn_schema(rows, spec, sequence, given))]
    schema = learn_schema(rows, dataclasses.replace(spec, z=None), sequence, given)
    drivers = [column.name for column in schema.categorical if 1 < len(column.levels) <= MOST_Z_LEVELS]
    drivers += [
        column.name for column in schema.continuous if column.family in NORMAL and not spec.mean_adjusted
    ]
    if not drivers:
        raise ValueError(
            f"z='auto' needs a normal column, or a categorical one with 2 to {MOST_Z_LEVELS} levels, and the "
            "data have none."
        )
    return [(dataclasses.replace(spec, z=z), schema) for z in [None, *drivers]]


def _kind(column: Column) -> Any:
    return column if isinstance(column, CategoricalColumn) else column.measure


def check_comparable(offered: Sequence[tuple[Spec, Schema]]) -> None:
    """A density cannot be compared with a mass, nor one set of levels with another."""
    first, shared = offered[0]
    for spec, schema in offered[1:]:
        if spec.known != first.known:
            raise ValueError("Specs that are compared need the same known=.")
        for one, other in zip(shared.columns, schema.columns, strict=True):
            if _kind(one) != _kind(other):
                raise ValueError(
                    f"The {first.name} and the {spec.name} treat column {show(one.name)} differently, so "
                    "their scores cannot be compared. Give them the same cuts= and emission= for it."
                )


def shared_rows(candidates: Sequence[Candidate]) -> np.ndarray:
    """The rows that all can score alike, since none lacks a lag or a regressor there."""
    masks = [each.problem.series.unscored for each in candidates]
    differ = any(not np.array_equal(np.asarray(mask), np.asarray(masks[0])) for mask in masks)
    lacking = [np.asarray(mask).any(axis=1) for mask in masks if mask is not None and differ]
    return np.asarray(candidates[0].problem.series.valid) & ~np.any(lacking, axis=0)


def _labels(specs: Sequence[Spec]) -> list[str]:
    labels, seen = [], collections.Counter[str]()
    for spec in specs:
        traits = [spec.duration, None if spec.z is None else f"z={spec.z}", spec.lags and f"lags={spec.lags}"]
        label = ", ".join(map(str, filter(None, [spec.name, *traits])))
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return labels


class Blanks(dict[str, RegimeModel]):
    """Blank models for a batch. Most data sets share theirs, which takes longer to build than to fit."""

    def get_for(self, spec: Spec, schema: Schema, regimes: int, rows: int, many_series: bool) -> RegimeModel:
        kinds = [(c.name, c.family, len(getattr(c, "levels", ()))) for c in schema.columns]
        units, length = schema if spec.fixed else None, rows * (spec.duration == "table")
        if (key := repr((spec, kinds, units, regimes, length, many_series))) not in self:
            self[key] = blank_model(spec, schema, regimes, rows=rows, many_series=many_series)
        return self[key]


def list_candidates(
    rows: Rows, specs: Sequence[Spec], sequence: Hashable | None, blanks: Blanks | None = None
) -> list[Candidate]:
    """Spec by spec, with the fewest regimes first."""
    count, many_series = len(rows.first), rows.first.sum() > 1
    if (fewest := min(spec.regimes[0] for spec in specs)) > count:
        raise ValueError(f"There are more regimes ({fewest}) than rows ({count}).")
    given = {name for spec in specs for name in (*spec.regressors, *spec.covariates)}
    pairs = (pair for spec in _sharing_cuts(specs) for pair in _with_each_z(rows, spec, sequence, given))
    offered = list({repr(pair[0]): pair for pair in pairs}.values())  # by text, since options may be arrays
    check_comparable(offered)

    candidates, blanks = [], Blanks() if blanks is None else blanks
    for label, (spec, schema) in zip(_labels([spec for spec, _ in offered]), offered, strict=True):
        series = None
        for regimes in filter(lambda regimes: regimes <= count, spec.regimes):
            blank = blanks.get_for(spec, schema, regimes, count, many_series)
            series = series or schema.encode(rows, blank)
            if series.unscored is not None and not (series.valid & ~series.unscored.any(axis=1)).any():
                raise ValueError("No row has all of its lags and regressors, so there is nothing to fit.")
            candidates.append(Candidate(label, spec, schema, Problem(blank, series, regimes)))
    return candidates
