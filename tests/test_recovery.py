"""Default fits against the model that made the data. docs/accuracy.md states the design."""

import itertools

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import entr

import jaxregime as jxr
from tests.enumeration import row_probability
from tests.examples import equivalence_class, random_dag, random_tables

ROWS = 20_000
LEAST_EDGE_STRENGTH = 0.03  # I(child; parent | the other parents), in nats
LEAST_SHARE = 0.1
POWER = 0.7


def weakest_edge(network, sizes):
    cells = np.array(list(itertools.product(*map(range, sizes))))
    joint = row_probability(network, 0, cells).reshape(sizes)

    def entropy(nodes):
        return entr(joint.sum(axis=tuple(set(range(4)) - nodes))).sum()

    def uncertainty(child, given):
        return entropy(given | {child}) - entropy(given)

    parents = [set(np.flatnonzero(column).tolist()) for column in network.adjacency[0].T]
    edges = np.argwhere(network.adjacency[0]).tolist()
    return min((uncertainty(c, parents[c] - {p}) - uncertainty(c, parents[c]) for p, c in edges), default=0)


def strong_network(rng, sizes):
    graph = np.zeros((4, 4), bool)
    while not graph.any():
        graph = random_dag(rng, 4, max_parents=3, density=0.5)
    while True:
        tables = random_tables(rng, (1, 4, 125), sizes, 5)
        if (
            weakest_edge(jax.device_get(jxr.Network(graph[None], tables, sizes)), sizes)
            >= LEAST_EDGE_STRENGTH
        ):
            return graph, tables[0]


def draw_sample(seed):
    """Z is column 0. With probability POWER the next regime is Z modulo their number; otherwise it stays."""
    rng, regimes = np.random.default_rng(seed), 2 + seed % 3
    sizes = (4, *rng.integers(2, 6, 3))
    probs = (1 - POWER) * np.eye(regimes) + POWER * np.eye(regimes)[np.arange(4) % regimes, None]
    while True:
        graphs, tables = map(
            np.stack, zip(*(strong_network(rng, sizes) for _ in range(regimes)), strict=True)
        )
        start, transition = jxr.FixedStart(np.eye(regimes)[0]), jxr.DrivenTransition(probs)
        model = jxr.RegimeModel(start, transition, jxr.Network(graphs, tables, sizes))
        path, series = jax.device_get(jxr.simulate(model, jax.random.key(seed), ROWS))
        if np.bincount(path, minlength=regimes).min() >= LEAST_SHARE * ROWS:
            frame = pd.DataFrame(
                {j: pd.Categorical(series.levels[:, j], range(size)) for j, size in enumerate(sizes)}
            )
            return model, path, frame


def recovered(seed):
    """Whether the fit has the number of regimes, the networks and the transitions."""
    with jax.enable_x64(True):
        truth, path, frame = draw_sample(seed)
    fit = jxr.fit(frame, jxr.gbn_hmm(range(1, 7), z=0), progress=False)
    if fit.regimes != truth.regimes:
        return False, False, False
    _, ours = linear_sum_assignment(np.eye(fit.regimes)[path].T @ fit.smooth(frame).to_numpy(), maximize=True)
    networks = [equivalence_class(nx.to_numpy_array(fit.graphs[regime])) for regime in ours]
    visits = pd.crosstab(frame[0], path, dropna=False).to_numpy()
    errors = np.abs(fit.parameters.select(ours).transition.probs - np.asarray(truth.transition.probs)).max(
        axis=-1
    )
    return (
        True,
        networks == list(map(equivalence_class, truth.emission.adjacency)),
        errors[visits >= 500].max() <= 0.1,
    )


@pytest.mark.slow
def test_nine_samples_in_ten_are_recovered(full):
    outcomes = np.array([recovered(seed) for seed in range(20 if full else 2)])
    print("regimes, networks, transitions:", outcomes.sum(axis=0), "all three:", outcomes.all(axis=1).sum())
    assert outcomes.all(axis=1).mean() >= 0.9
