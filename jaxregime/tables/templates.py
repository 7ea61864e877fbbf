"""The blank model that a spec and a schema call for."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxregime.model.parameters import restrict
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.durations import AbstractDuration, DurationTable, Geometric, NegativeBinomial, Poisson
from jaxregime.parts.initial import AbstractStart, FixedStart, FreeStart, StationaryStart
from jaxregime.parts.logit import LogitTransition
from jaxregime.parts.transitions import AbstractTransition, ConstantTransition, DrivenTransition
from jaxregime.tables.emission_templates import blank_emission
from jaxregime.tables.given import by_parameter, with_values
from jaxregime.tables.rows import show
from jaxregime.tables.schema import Schema
from jaxregime.tables.specs import MOST_Z_LEVELS, Spec

MOST_TABLE_AGES = 100
_FEWEST_TABLE_AGES = 4


def _allowed_moves(spec: Spec, active: np.ndarray) -> np.ndarray:
    """Padding moves to the active regimes, and nothing moves to it."""
    allowed = np.tile(active, (len(active), 1))
    if spec.is_left_to_right:
        allowed = np.where(active[:, None], np.triu(allowed), allowed)
    elif spec.allowed is not None:
        allowed = np.asarray(spec.allowed, bool)
    if np.shape(fixed := (spec.fixed or {}).get("transition_probs", 1)) == allowed.shape:
        allowed = allowed & (fixed != 0)
    if spec.duration is None:
        return allowed
    elsewhere = allowed & ~np.eye(len(allowed), dtype=bool)
    return np.where(elsewhere.any(axis=1, keepdims=True), elsewhere, allowed)


def _transition(spec: Spec, schema: Schema, allowed: np.ndarray) -> AbstractTransition:
    matrix = allowed / allowed.sum(axis=1, keepdims=True)
    by_level, by_value = (
        [column.name for column in group] for group in (schema.categorical, schema.continuous)
    )
    z: dict[str, int] = {}
    if spec.z is not None and spec.z in by_value:
        z = {"z_value": by_value.index(spec.z)}
    elif spec.z is not None:
        column = by_level.index(spec.z)
        if (levels := len(schema.categorical[column].levels)) > MOST_Z_LEVELS:
            raise ValueError(
                f"Column {show(spec.z)} has {levels} levels; the limit for Z is {MOST_Z_LEVELS}."
            )
        if not spec.covariates:
            return DrivenTransition(np.tile(matrix, (levels, 1, 1)), column)
        z = {"z_level": column, "z_levels": levels} if levels > 1 else {}
    features = len(spec.covariates) + ("z_value" in z) + z.get("z_levels", 1) - 1
    return (
        LogitTransition(matrix, np.zeros((*matrix.shape, features)), **z)
        if features
        else ConstantTransition(matrix)
    )


def _start(spec: Spec, even: np.ndarray, allowed: np.ndarray, many_series: bool) -> AbstractStart:
    if not isinstance(spec.initial, str | None):
        return FixedStart(np.asarray(spec.initial, float))
    driven, moves = spec.z is not None or bool(spec.covariates), allowed[even > 0][:, even > 0]
    mixes = np.linalg.matrix_power(moves | np.eye(len(moves), dtype=bool), len(moves)).all()
    if spec.initial == "stationary" and (not mixes or (driven and many_series)):
        raise ValueError(
            "A stationary start needs regimes that all lead to each other and, if anything drives "
            "the moves, one series."
        )
    if spec.initial == "free" or (spec.initial is None and many_series):
        return FreeStart(even)
    if spec.initial == "stationary" or (spec.initial is None and mixes and not driven):
        return StationaryStart()
    one_way = spec.initial is None and not np.tril(moves, -1).any()
    return FixedStart(np.eye(len(even))[0] if one_way else even)


def _restricted(blank: RegimeModel, spec: Spec, schema: Schema) -> RegimeModel:
    tied: dict[Any, Any] = (
        dict(spec.tied) if isinstance(spec.tied, Mapping) else dict.fromkeys(spec.tied, True)
    )
    if any(shared := [tied.pop(name, False) for name in spec.regressors]):
        tied["coefficients"] = np.array([shared]) | tied.get("coefficients", False)
    fixed = by_parameter(blank, spec.fixed or {})
    return restrict(
        with_values(blank, fixed, schema.units),
        fixed={name: ~np.isnan(x) for name, x in fixed.items()},
        tied=tied,
    )


def _duration(spec: Spec, regimes: int, rows: int) -> AbstractDuration | None:
    ones, ages = np.ones(regimes), min(max(rows // 10, _FEWEST_TABLE_AGES), MOST_TABLE_AGES)
    laws: dict[str, Any] = {
        "poisson": (Poisson, ones),
        "negative_binomial": (NegativeBinomial, ones, ones),
        "geometric": (Geometric, ones),
        "table": (DurationTable, np.full((regimes, ages), 0.5)),
    }
    if spec.duration is None:
        return None
    law, *parameters = laws[spec.duration]
    return law(*parameters, censored=spec.censored)


def blank_model(spec: Spec, schema: Schema, regimes: int, *, rows: int, many_series: bool) -> RegimeModel:
    """Padded to the spec's most regimes, so that every count shares one compilation."""
    active = np.arange(spec.regimes[-1]) < regimes
    allowed = _allowed_moves(spec, active)
    blank = RegimeModel(
        _start(spec, active / regimes, allowed, many_series),
        _transition(spec, schema, allowed),
        blank_emission(spec, schema, len(active)),
        _duration(spec, len(active), rows),
    )
    return jax.device_get(_restricted(blank, spec, schema) if spec.tied or spec.fixed else blank)
