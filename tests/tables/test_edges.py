import collections
import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxregime as jxr
from jaxregime.graphs.equivalence import compelled
from jaxregime.tables.edges import _resample
from jaxregime.tables.rows import arrange
from tests.examples import dated, equivalence_class, sticky_path, two_means, two_networks


def test_a_direction_is_compelled_if_every_equivalent_graph_has_it():
    classes = collections.defaultdict(list)
    for links in itertools.product([(0, 0), (1, 0), (0, 1)], repeat=6):
        graph = np.zeros((4, 4), bool)
        graph[np.triu_indices(4, 1)], graph.T[np.triu_indices(4, 1)] = np.transpose(links)
        if not np.linalg.matrix_power(graph, 4).any():
            skeleton, colliders = equivalence_class(graph)
            classes[str(skeleton), frozenset(colliders)].append(graph)
    assert len(classes) == 185
    for graphs in classes.values():
        for graph in graphs:
            np.testing.assert_array_equal(compelled(graph), np.all(graphs, axis=0))


def collider_then_pair(rows=600):
    """First c is a or b. Then it copies a, and b is apart."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2, (2, rows))
    return dated(
        {"a": a, "b": b, "c": np.where(np.arange(rows) < rows / 2, a | b, 1 - a) ^ (rng.random(rows) < 0.03)}
    )


@pytest.mark.slow
def test_directions_and_differences_are_reported():
    fit = jxr.fit(collider_then_pair(), jxr.multi_hmm(2, initial=[1, 0]))
    assert fit.edges.iloc[:2].to_numpy().tolist() == [[0, "a", "c", True], [0, "b", "c", True]]
    assert fit.edges.iloc[2:][["regime", "directed"]].to_numpy().tolist() == [[1, False]]
    assert "regime 0: a -> c, b -> c" in fit.summary()
    expected = [["a", "c", "->", "--", ""], ["b", "c", "->", "", "only in 0"]]
    assert fit.compare_networks(0, 1).to_numpy().tolist() == expected
    with pytest.raises(ValueError, match="from 0 to 1; got 2"):
        fit.compare_networks(0, 2)


@pytest.mark.slow
def test_real_edges_are_sure_and_others_are_not():
    frame = two_networks()
    fit = jxr.fit(frame, jxr.multi_hmm(2))
    table = fit.edge_confidence(frame, 50)
    real = table["fitted"] != ""
    assert (len(table), real.sum()) == (6, 2)
    assert table.loc[real, "linked"].min() > 0.95
    assert table.loc[~real, "linked"].mean() < 0.35
    np.testing.assert_allclose(table[["->", "<-", "--"]].sum(axis=1), table["linked"])
    assert table.equals(fit.edge_confidence(frame, 50))
    with pytest.raises(ValueError, match="The HMM has no networks"):
        jxr.fit(two_means(), jxr.hmm(2)).edge_confidence(two_means())


def test_a_resample_makes_up_no_move():
    rows = arrange(pd.DataFrame({"id": np.arange(50) // 20, "t": np.arange(50)}), "id")
    for seed in range(20):
        drawn = _resample(rows, np.random.default_rng(seed))
        time = drawn.frame["t"].to_numpy()
        assert len(time) == 50
        assert ((np.diff(time) == 1) & (time[1:] % 20 > 0) | drawn.first[1:]).all()
        assert drawn.first.mean() < 0.4


@pytest.mark.slow
def test_edge_confidence_with_gaps_durations_and_a_continuous_column():
    rng = np.random.default_rng(0)
    frame = (
        two_networks().assign(x=rng.normal(sticky_path(rng, 600, stay=1))).mask(rng.random((600, 4)) < 0.03)
    )
    spec = jxr.multi_hmm(2, emission={"x": "gaussian"}, duration="geometric", censored=False)
    table = jxr.fit(frame, spec).edge_confidence(frame, 20)
    sure = table[table["linked"] > 0.9]
    assert sorted(sure["first"] + sure["second"]) == ["ab", "ac"]
    assert sure["regime"].tolist() == [0, 1]


@pytest.mark.slow
def test_the_surer_an_edge_the_likelier_it_is_real():
    linked, real = [], []
    for seed in range(20):
        with jax.enable_x64(True):
            sample = jax.device_get(jxr.synthetic_sample(jax.random.key(seed), 0.8))
        frame = sample.to_frame()
        fit = jxr.fit(frame, jxr.gbn_hmm(4, z="z"))
        truth = sample.model.network.adjacency[
            (fit.smooth(frame).T @ np.eye(4)[sample.regimes]).idxmax(axis=1)
        ]
        linked += fit.edge_confidence(frame, 100)["linked"].tolist()
        real += (truth | truth.mT)[:, *np.triu_indices(4, 1)].ravel().tolist()
    shares = pd.Series(real).groupby(pd.cut(linked, [-1, 0.1, 0.5, 0.9, 1])).agg(["mean", "size"])
    print(shares)
    assert shares["mean"].is_monotonic_increasing
    assert shares["mean"].iloc[0] < 0.2
    assert shares["mean"].iloc[-1] > 0.9
