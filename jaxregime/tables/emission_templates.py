"""The blank emission that a spec and a schema call for."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxregime.parts.emissions.base import AbstractEmission
from jaxregime.parts.emissions.categorical import Categorical
from jaxregime.parts.emissions.diagonal_gaussian import DiagonalGaussian
from jaxregime.parts.emissions.gaussian import Gaussian
from jaxregime.parts.emissions.linear_network import LinearNetwork
from jaxregime.parts.emissions.mean_adjusted import MeanAdjustedAR
from jaxregime.parts.emissions.mixture import GaussianMixture
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.emissions.product import Product
from jaxregime.parts.emissions.regression import Regression
from jaxregime.tables.columns import ContinuousColumn
from jaxregime.tables.families import MIXTURES, NODE
from jaxregime.tables.rows import show
from jaxregime.tables.schema import Schema
from jaxregime.tables.specs import Edge, Spec

DEFAULT_MAX_PARENTS = 3
MOST_NETWORK_CELLS = 2 * 10**7
_USUAL_TABLE_CELLS = 15_000


def _edge_mask(schema: Schema, edges: Iterable[Edge]) -> np.ndarray:
    nodes = schema.nodes
    mask = np.zeros((len(nodes),) * 2, bool)
    for edge in edges:
        if outside := [name for name in edge if name not in nodes]:
            raise ValueError(f"Column {show(outside[0])} has a family of its own, so it cannot have an edge.")
        mask[nodes.index(edge[0]), nodes.index(edge[1])] = True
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


def _even_levels(schema: Schema, regimes: int) -> tuple[np.ndarray, np.ndarray]:
    cardinalities = np.array([len(column.levels) for column in schema.categorical], int)
    even = (np.arange(cardinalities.max(initial=1)) < cardinalities[:, None]) / cardinalities[:, None]
    return np.tile(even, (regimes, 1, 1)), cardinalities


def _network(spec: Spec, schema: Schema, regimes: int) -> Network | LinearNetwork:
    if not schema.nodes:
        raise ValueError("A network needs columns that emission= gives no family of their own.")
    if both := [edge for edge in spec.required if edge in spec.forbidden]:
        raise ValueError(f"The edge {show(both[0])} is both required and forbidden.")
    import networkx as nx  # slow to import, and only networks need it

    if cycle := next(nx.simple_cycles(nx.DiGraph(spec.required)), None):
        raise ValueError(f"The required edges form a cycle through {show(tuple(cycle))}.")
    even, cardinalities = _even_levels(schema, regimes)
    required, forbidden = (_edge_mask(schema, edges) for edges in (spec.required, spec.forbidden))
    (count, levels), width = even.shape[1:], len(required) - len(cardinalities)
    if required[count:, :count].any():
        raise ValueError(
            "A required edge leads from a continuous column to a categorical one. Turn it round."
        )
    cap = _max_parents(spec, required, levels)
    table_rows, regressions = levels ** min(cap, max(count - 1, 0)), levels ** min(cap, count)
    if count and regimes * (count * table_rows * levels + regressions * width**2) > MOST_NETWORK_CELLS:
        widest = schema.categorical[cardinalities.argmax()].name
        raise ValueError(
            f"Column {show(widest)} has {levels} levels, so with {cap} parents the networks' tables "
            f"are past the limit of {MOST_NETWORK_CELLS:,} cells. Lower max_parents, or merge levels."
        )
    graphs, network = np.tile(required, (regimes, 1, 1)), None
    if count:
        network = Network(
            graphs[:, :count, :count],
            np.repeat(even[:, :, None], table_rows, axis=2),
            cardinalities,
            required=required[:count, :count],
            forbidden=forbidden[:count, :count],
            score=spec.score,
            search=spec.search,
        )
    if network is not None and not width:
        return network
    shape = (regimes, width, regressions)
    return LinearNetwork(
        graphs[..., count:],
        np.zeros(shape),
        np.zeros((*shape, width)),
        np.ones(shape),
        network,
        required=required[:, count:],
        forbidden=forbidden[:, count:],
        max_parents=cap,
        search=spec.search,
    )


def _identities(*shape: int) -> np.ndarray:
    return np.tile(np.eye(shape[-1]), (*shape[:-1], 1, 1))


def _regression(spec: Spec, regimes: int, width: int, mean_adjusted: bool) -> AbstractEmission:
    means, covariances = np.zeros((regimes, width)), _identities(regimes, width)
    ar = np.zeros((regimes, spec.lags, width, width)) if spec.lags else None
    if mean_adjusted:
        return MeanAdjustedAR(means, covariances, ar)
    return Regression(
        means, covariances, ar, np.zeros((regimes, width, len(spec.regressors))) if spec.regressors else None
    )


def _mixture(spec: Spec, regimes: int, width: int, diagonal: bool) -> GaussianMixture:
    shape = (regimes, spec.components, width)
    spread = {"variances": np.ones(shape)} if diagonal or width == 1 else {"covariances": _identities(*shape)}
    return GaussianMixture(np.full(shape[:2], 1 / spec.components), np.zeros(shape), **spread)


def _tiled(law: Any, regimes: int, width: int) -> AbstractEmission:
    return jax.tree.map(lambda value: np.full((regimes, width), value, float), law)


def _continuous_parts(
    spec: Spec, columns: list[ContinuousColumn], regimes: int
) -> Iterator[AbstractEmission]:
    regressed, full = spec.lags or spec.regressors, sum(column.family == "gaussian" for column in columns)

    def part_of(column: ContinuousColumn) -> tuple[str, Any]:
        if column.own_law is not None or (regressed and column.family == "diagonal_gaussian"):
            return column.family, column.name
        # One column is its own diagonal, which is faster.
        return (
            "diagonal_gaussian"
            if column.family == "gaussian" and full == 1 and not regressed
            else column.family,
            None,
        )

    for (family, _), group in itertools.groupby(columns, part_of):
        first, width = (members := list(group))[0], len(members)
        if first.law is not None:
            yield _tiled(first.law, regimes, width)
        elif family in MIXTURES:
            yield _mixture(spec, regimes, width, family.startswith("diagonal"))
        elif regressed:
            yield _regression(spec, regimes, width, spec.mean_adjusted and first.name != spec.z)
        elif family == "gaussian":
            yield Gaussian(np.zeros((regimes, width)), _identities(regimes, width))
        else:
            yield DiagonalGaussian(np.zeros((regimes, width)), np.ones((regimes, width)))


def blank_emission(spec: Spec, schema: Schema, regimes: int) -> AbstractEmission:
    columns = [column for column in schema.continuous if column.family != NODE]
    parts = list(_continuous_parts(spec, columns, regimes))
    if spec.networks:
        network = _network(spec, schema, regimes)
        parts.insert(0 if network.width else len(parts), network)
    elif schema.categorical:
        parts.append(Categorical(*_even_levels(schema, regimes)))
    emission = parts[0] if len(parts) == 1 else Product(tuple(parts))
    if (spec.lags or spec.regressors) and not emission.lags + emission.regressors:
        raise ValueError(
            "lags= and regressors= act on columns whose emission is 'gaussian' or 'diagonal_gaussian', "
            "and there are none. Name that emission for the columns that they should explain."
        )
    return emission
