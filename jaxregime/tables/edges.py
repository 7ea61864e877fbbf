"""What a fit's networks say: which directions are known, how sure each edge is, and how regimes differ."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxregime.graphs.equivalence import compelled
from jaxregime.learn.batches import run_all
from jaxregime.learn.devices import on_host
from jaxregime.learn.loop import ROUGH_TOLERANCE, em
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.initial import FixedStart
from jaxregime.parts.series import Series
from jaxregime.tables.rows import Rows

if TYPE_CHECKING:
    from jaxregime.tables.result import Fit

_MOST_CELLS_HELD = 10**7  # of resampled data


def _adjacency(fit: "Fit") -> Bool[np.ndarray, "K N N"]:
    network, nodes = fit.parameters.network, len(fit.schema.nodes)
    return np.zeros((fit.regimes, nodes, nodes), bool) if network is None else np.asarray(network.adjacency)


def _names(fit: "Fit", positions: np.ndarray) -> list[Hashable]:
    nodes = fit.schema.nodes
    return [nodes[position] for position in positions]


def _links(adjacency: Bool[np.ndarray, "N N"]) -> np.ndarray:
    """For each pair: "->" or "<-", "--" if the direction is open, or "" if there is no edge."""
    known = compelled(adjacency)
    return np.select([known, known.T, adjacency | adjacency.T], ["->", "<-", "--"], "")


def links_by_regime(fit: "Fit") -> np.ndarray:
    if fit.parameters.network is None:
        raise ValueError(f"The {fit.spec.name} has no networks. Fit a multi_hmm or a gbn_hmm.")
    return np.array(list(map(_links, _adjacency(fit))))


def list_edges(fit: "Fit") -> pd.DataFrame:
    adjacency = _adjacency(fit)
    regimes, parents, children = np.nonzero(adjacency)
    directed = np.array(list(map(compelled, adjacency)))[adjacency]
    return pd.DataFrame(
        {
            "regime": regimes,
            "parent": _names(fit, parents),
            "child": _names(fit, children),
            "directed": directed,
        }
    )


def compare_networks(fit: "Fit", one: int, other: int) -> pd.DataFrame:
    here, there = (_links(_adjacency(fit)[regime]) for regime in (one, other))
    pairs = np.nonzero(np.triu((here != "") | (there != "")))
    here, there = here[pairs], there[pairs]
    # An open direction agrees with any other.
    opposed = (here != there) & (here != "--") & (there != "--")
    difference = np.select(
        [there == "", here == "", opposed], [f"only in {one}", f"only in {other}", "reversed"], ""
    )
    columns = {"first": _names(fit, pairs[0]), "second": _names(fit, pairs[1])}
    return pd.DataFrame(columns | {f"regime {one}": here, f"regime {other}": there, "difference": difference})


def _resample(rows: Rows, rng: np.random.Generator) -> Rows:
    """The circular block bootstrap. Each block is a series of its own, so no move is made up."""
    count = len(rows.first)
    length = math.isqrt(count)
    picked = (rng.integers(count, size=(-(-count // length), 1)) + np.arange(length)).ravel()[:count] % count
    return Rows(rows.frame.iloc[picked], rows.first[picked] | (np.arange(count) % length == 0), None)


def edge_confidence(fit: "Fit", rows: Rows, resamples: int, seed: int, progress: bool) -> pd.DataFrame:
    fitted = links_by_regime(fit)

    def relearn(model: RegimeModel, series: Series) -> jax.Array:
        network = em(model, series, prior=fit.prior, tol=ROUGH_TOLERANCE).model.network
        assert network is not None
        return network.adjacency

    rng = np.random.default_rng(seed)
    graphs: list[np.ndarray] = []
    with on_host():
        # A block starts anywhere, also within a spell.
        duration = fit.parameters.duration and fit.parameters.duration.replace(censored=True)
        start = fit.parameters.replace(
            initial=FixedStart(fit.occupancy / fit.occupancy.sum()), duration=duration
        )
        while len(graphs) < resamples:
            held = min(max(_MOST_CELLS_HELD // rows.frame.size, 2), resamples - len(graphs))
            jobs = [(start, fit.schema.encode(_resample(rows, rng), start)) for _ in range(held)]
            graphs += run_all(relearn, jobs, progress="Resampling" if progress else None)

    links = np.array([list(map(_links, each)) for each in graphs])
    regimes, first, second = cells = np.nonzero(np.triu(np.ones(fitted.shape, bool), 1))
    shares = {mark: (links == mark).mean(axis=0)[cells] for mark in ("->", "<-", "--")}
    columns = {
        "regime": regimes,
        "first": _names(fit, first),
        "second": _names(fit, second),
        "fitted": fitted[cells],
    }
    return pd.DataFrame(columns | {"linked": (links != "").mean(axis=0)[cells]} | shares)
