import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxregime.graphs.dag import EdgeRules
from jaxregime.graphs.exact import exact_search
from jaxregime.graphs.greedy import greedy_search

pytestmark = pytest.mark.usefixtures("x64")

NODES = 4
BITS = 1 << np.arange(NODES)


def is_acyclic(adjacency):
    return nx.is_directed_acyclic_graph(nx.DiGraph(adjacency))


def all_dags():
    graphs = np.zeros((2**12, NODES, NODES), bool)
    graphs[:, ~np.eye(NODES, dtype=bool)] = list(itertools.product([False, True], repeat=12))
    return np.array([graph for graph in graphs if is_acyclic(graph)])


DAGS = all_dags()


def total(scores, graphs):
    return scores[np.arange(NODES), BITS @ graphs].sum(axis=-1)


def obeys(graphs, rules, cap):
    broken = np.where(graphs, rules.forbidden, rules.required).any(axis=(-1, -2))
    return ~broken & (graphs.sum(axis=-2).max(axis=-1) <= cap)


def problem(seed):
    rng = np.random.default_rng(seed)
    required = np.zeros((NODES, NODES), bool)
    required[*rng.permutation(NODES)[:2]] = rng.random() < 0.5
    return rng.normal(size=(NODES, 2**NODES)), EdgeRules(
        required, (rng.random(required.shape) < 0.2) & ~required
    )


@given(st.integers(0, 10**6), st.sampled_from([1, 3]))
def test_exact_search_finds_the_best_of_all_543_graphs(seed, cap):
    scores, rules = problem(seed)
    assert len(DAGS) == 543
    allowed = DAGS[obeys(DAGS, rules, cap)]
    found = jax.jit(exact_search, static_argnums=2)(scores, rules, cap)
    np.testing.assert_array_equal(found, allowed[total(scores, allowed).argmax()])


@jax.jit
def greedy(scores, rules, cap):
    return greedy_search(lambda child, parents: scores[child, BITS @ parents], rules, cap, jnp.array(1e-9))


@given(st.integers(0, 10**6), st.sampled_from([1, 3]))
def test_greedy_search_takes_the_steps_of_thick_thinning(seed, cap):
    scores, rules = problem(seed)
    graph = rules.required
    for adding in (True, False):
        while True:
            changed = (graph != DAGS).sum(axis=(1, 2)) == 1
            options = DAGS[
                changed & ((DAGS.sum(axis=(1, 2)) > graph.sum()) == adding) & obeys(DAGS, rules, cap)
            ]
            if not len(options) or total(scores, options).max() <= total(scores, graph):
                break
            graph = options[total(scores, options).argmax()]
    np.testing.assert_array_equal(greedy(scores, rules, cap), graph)
