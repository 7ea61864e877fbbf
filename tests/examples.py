"""Random models and samples for the tests."""

import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxregime as jxr

KINDS = ("hmm", "sdo", "multi", "gbn")


def random_dag(rng, nodes, max_parents, density=0.6):
    order, adjacency = rng.permutation(nodes), np.zeros((nodes, nodes), bool)
    for position, child in enumerate(order):
        earlier = rng.permutation(order[:position])
        adjacency[earlier[rng.random(position) < density][:max_parents], child] = True
    return adjacency


def random_tables(rng, shape, cardinalities, levels, concentration=1.0):
    """[K, N, ..., L], with zeros past each column's cardinality."""
    tables = np.zeros((*shape, levels))
    for column, size in enumerate(cardinalities):
        tables[:, column, ..., :size] = rng.dirichlet(
            np.full(size, concentration), tables[:, column].shape[:-1]
        )
    return tables


def random_model(rng, kind, regimes=2, cardinalities=(2, 3, 2), levels=None, max_parents=2, **network):
    """One of the paper's four models. Z is column 1."""
    nodes, levels = len(cardinalities), levels or max(cardinalities)
    if kind in ("hmm", "sdo"):
        emission = jxr.Categorical(random_tables(rng, (regimes, nodes), cardinalities, levels), cardinalities)
    else:
        graphs = np.stack([random_dag(rng, nodes, max_parents) for _ in range(regimes)])
        tables = random_tables(rng, (regimes, nodes, levels**max_parents), cardinalities, levels)
        emission = jxr.Network(graphs, tables, cardinalities, **network)
    probs = 0.5 * np.eye(regimes) + 0.5 * rng.dirichlet(np.ones(regimes), (levels, regimes))
    transition = (
        jxr.DrivenTransition(probs, 1) if kind in ("sdo", "gbn") else jxr.ConstantTransition(probs[0])
    )
    return jxr.RegimeModel(jxr.FreeStart(rng.dirichlet(np.full(regimes, 3))), transition, emission)


def random_gaussian(rng, regimes=2, columns=2, full=True):
    means = 2 * rng.normal(size=(regimes, columns))
    roots = rng.normal(size=(regimes, columns, columns))
    covariances = roots @ roots.mT / columns + 0.3 * np.eye(columns)
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    return jxr.RegimeModel(
        jxr.FreeStart(rng.dirichlet(np.full(regimes, 3))),
        jxr.ConstantTransition(0.7 * np.eye(regimes) + 0.3 * rng.dirichlet(np.ones(regimes), regimes)),
        jxr.Gaussian(means, covariances) if full else jxr.DiagonalGaussian(means, variances),
    )


def with_gaps(rng, cells, share=0.1):
    """Single cells, and a few whole rows."""
    cells = np.array(cells)
    missing = (rng.random(cells.shape) < share) | (rng.random((len(cells), 1)) < share / 4)
    return np.where(missing, np.nan if cells.dtype.kind == "f" else -1, cells)


def sticky_path(rng, rows, regimes=2, stay=0.96):
    return np.cumsum(np.where(rng.random(rows) < stay, 0, rng.integers(1, regimes, rows))) % regimes


def dated(columns):
    frame = pd.DataFrame(columns)
    return frame.set_axis(pd.date_range("2020-01-01", periods=len(frame), name="date"))


def two_means(seed=0, rows=300):
    rng = np.random.default_rng(seed)
    path = sticky_path(rng, rows)
    return dated({"x": rng.normal(6 * path - 3), "y": rng.normal(0, 1 + path)})


def two_networks(seed=0, rows=600):
    """Every column is a fair coin in both regimes. In one, b copies a; in the other, c does."""
    rng = np.random.default_rng(seed)
    path = sticky_path(rng, rows, stay=0.98)
    a, coin = rng.integers(0, 2, (2, rows))
    copy = a ^ (rng.random(rows) < 0.05)
    return dated({"a": a, "b": np.where(path == 0, copy, coin), "c": np.where(path == 1, copy, coin)})


def equivalence_class(adjacency):
    """The skeleton and the unshielded colliders, which settle Markov equivalence."""
    adjacency = np.asarray(adjacency, bool)
    linked = adjacency | adjacency.T
    colliders = {
        (a, child, b)
        for child in range(len(adjacency))
        for a, b in itertools.combinations(np.flatnonzero(adjacency[:, child]).tolist(), 2)
        if not linked[a, b]
    }
    return linked.tolist(), colliders


LAWS = ("poisson", "negative_binomial", "geometric", "table")


def with_durations(rng, model, law, stationary=False, **options):
    """The same model with short random durations, and with shifts if it has a Z."""
    regimes, probs = model.regimes, np.array(model.transition.probs)
    jumps = probs * (1 - np.eye(regimes))
    if model.transition.driver is not None:
        options["shifts"] = rng.normal(size=(regimes, len(probs)))
    rates = rng.uniform(0.5, 4, regimes)
    duration = {
        "poisson": lambda: jxr.Poisson(rates, **options),
        "negative_binomial": lambda: jxr.NegativeBinomial(rates, rng.uniform(0.5, 4, regimes), **options),
        "geometric": lambda: jxr.Geometric(rates, **options),
        "table": lambda: jxr.DurationTable(rng.uniform(0.1, 0.8, (regimes, 3)), **options),
    }[law]()
    transition = model.transition.replace(probs=jnp.asarray(jumps / jumps.sum(-1, keepdims=True)))
    return jxr.RegimeModel(
        jxr.StationaryStart() if stationary else model.initial, transition, model.emission, duration
    )


def two_normals(duration, means=(-1.0, 1.0), sds=(2.0, 1.0)):
    emission = jxr.DiagonalGaussian(jnp.asarray(means)[:, None], jnp.asarray(sds)[:, None] ** 2)
    return jxr.RegimeModel(
        jxr.StationaryStart(), jxr.ConstantTransition([[0, 1], [1, 0]]), emission, duration
    )


def poster_frame(seed=0, rows=400, rates=(10, 30), means=(-1, 1), sds=(2, 1)):
    """Two normal regimes with Poisson durations, drawn without the package, and the true path."""
    rng = np.random.default_rng(seed)
    regimes = np.arange(rows) % 2
    path = np.repeat(regimes, 1 + rng.poisson(np.take(rates, regimes)))[:rows]
    return dated({"y": rng.normal(np.take(means, path), np.take(sds, path))}), path
