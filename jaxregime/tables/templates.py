"""The blank model that a spec and a schema call for."""

from collections.abc import Iterable
from typing import Any

import jax
import networkx as nx
import numpy as np

from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.durations import AbstractDuration, DurationTable, Geometric, NegativeBinomial, Poisson
from jaxregime.parts.emissions.base import AbstractEmission
from jaxregime.parts.emissions.categorical import Categorical
from jaxregime.parts.emissions.diagonal_gaussian import DiagonalGaussian
from jaxregime.parts.emissions.gaussian import Gaussian
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.emissions.product import Product
from jaxregime.parts.initial import AbstractStart, FixedStart, FreeStart, StationaryStart
from jaxregime.parts.transitions import AbstractTransition, ConstantTransition, DrivenTransition
from jaxregime.tables.rows import show
from jaxregime.tables.schema import Schema
from jaxregime.tables.specs import MOST_Z_LEVELS, Edge, Spec

DEFAULT_MAX_PARENTS = 3
MOST_NETWORK_CELLS = 2 * 10**7
MOST_TABLE_AGES = 100
_FEWEST_TABLE_AGES = 4
_USUAL_TABLE_CELLS = 15_000


def _position(schema: Schema, name: object) -> int:
    names = [column.name for column in schema.categorical]
    if name not in names:
        raise ValueError(f"Column {show(name)} is not categorical, so it cannot have an edge.")
    return names.index(name)


def _edge_mask(schema: Schema, edges: Iterable[Edge]) -> np.ndarray:
    mask = np.zeros((len(schema.categorical),) * 2, bool)
    for parent, child in edges:
        mask[_position(schema, parent), _position(schema, child)] = True
    return mask


def _max_parents(spec: Spec, required: np.ndarray, levels: int) -> int:
    needed = int(required.sum(axis=0).max())
    if spec.max_parents is None:
        usual = [
            cap
            for cap in range(DEFAULT_MAX_PARENTS + 1)
            if cap <= 1 or levels ** (cap + 1) <= _USUAL_TABLE_CELLS
        ]
        return max(min(usual[-1], len(required) - 1), needed)
    if needed > spec.max_parents:
        raise ValueError(
            f"The required edges give a column {needed} parents, but max_parents is {spec.max_parents}."
        )
    return min(spec.max_parents, len(required) - 1)


def _network(spec: Spec, schema: Schema, even: np.ndarray, cardinalities: np.ndarray) -> Network:
    if both := [edge for edge in spec.required if edge in spec.forbidden]:
        raise ValueError(f"The edge {show(both[0])} is both required and forbidden.")
    if cycle := next(nx.simple_cycles(nx.DiGraph(spec.required)), None):
        raise ValueError(f"The required edges form a cycle through {show(tuple(cycle))}.")
    regimes, nodes, levels = even.shape
    required = _edge_mask(schema, spec.required)
    cap = _max_parents(spec, required, levels)
    if regimes * nodes * levels ** (cap + 1) > MOST_NETWORK_CELLS:
        widest = schema.categorical[cardinalities.argmax()].name
        raise ValueError(
            f"Column {show(widest)} has {levels} levels, so with {cap} parents the networks' tables "
            f"are past the limit of {MOST_NETWORK_CELLS:,} cells. Lower max_parents, or merge levels."
        )
    return Network(
        np.broadcast_to(required, (regimes, nodes, nodes)),
        np.repeat(even[:, :, None], levels**cap, axis=2),
        cardinalities,
        required=required,
        forbidden=_edge_mask(schema, spec.forbidden),
        score=spec.score,
        search=spec.search,
    )


def _emission(spec: Spec, schema: Schema, regimes: int) -> AbstractEmission:
    parts: list[AbstractEmission] = []
    full = sum(column.family == "gaussian" for column in schema.continuous)
    full = full if full > 1 else 0  # one column is its own diagonal, which is faster
    if full:
        parts.append(Gaussian(np.zeros((regimes, full)), np.tile(np.eye(full), (regimes, 1, 1))))
    if diagonal := len(schema.continuous) - full:
        parts.append(DiagonalGaussian(np.zeros((regimes, diagonal)), np.ones((regimes, diagonal))))
    if schema.categorical:
        cardinalities = np.array([len(column.levels) for column in schema.categorical])
        even = (np.arange(cardinalities.max()) < cardinalities[:, None]) / cardinalities[:, None]
        even = np.tile(even, (regimes, 1, 1))
        parts.append(
            _network(spec, schema, even, cardinalities) if spec.networks else Categorical(even, cardinalities)
        )
    elif spec.networks:
        raise ValueError("A network needs categorical columns, and the data have none. Give cuts=.")
    return parts[0] if len(parts) == 1 else Product(tuple(parts))


def _transition(spec: Spec, schema: Schema, even: np.ndarray) -> AbstractTransition:
    matrix = np.tile(even, (len(even), 1))
    if spec.duration is not None and even[0] < 1:
        np.fill_diagonal(matrix, 0)
        matrix /= matrix.sum(axis=1, keepdims=True)
    if spec.z is None:
        return ConstantTransition(matrix)
    column = _position(schema, spec.z)
    if (levels := len(schema.categorical[column].levels)) > MOST_Z_LEVELS:
        raise ValueError(f"Column {show(spec.z)} has {levels} levels; the limit for Z is {MOST_Z_LEVELS}.")
    return DrivenTransition(np.tile(matrix, (levels, 1, 1)), column)


def _start(spec: Spec, even: np.ndarray, many_series: bool) -> AbstractStart:
    if not isinstance(spec.initial, str | None):
        return FixedStart(np.asarray(spec.initial, float))
    kind = spec.initial or ("free" if many_series else "stationary" if spec.z is None else "uniform")
    return (
        StationaryStart() if kind == "stationary" else FreeStart(even) if kind == "free" else FixedStart(even)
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
    even = (np.arange(spec.regimes[-1]) < regimes) / regimes
    parts = (
        _start(spec, even, many_series),
        _transition(spec, schema, even),
        _emission(spec, schema, len(even)),
        _duration(spec, len(even), rows),
    )
    return jax.device_get(RegimeModel(*parts))
