"""Intervals and networks on data drawn without the package. docs/accuracy.md states the designs."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxregime as jxr
from tests.examples import equivalence_class, random_dag, sticky_path

pytestmark = pytest.mark.slow

TRUTH = {
    "transition_probs": [[0.92, 0.08], [0.12, 0.88]],
    "slopes": [[[0], [0.8]], [[-0.6], [0]]],
    "intercepts": [[-1], [2]],
    "covariances": [[[1]], [[2]]],
    "ar": [[[[0.5]]], [[[0.2]]]],
    "means": [[3], [6]],
}


def draw(seed, rows):
    rng, regime, y, drawn = np.random.default_rng(seed), 0, 0.0, []
    for x in rng.normal(size=rows):
        y = rng.normal([-1, 2][regime] + [0.5, 0.2][regime] * y, [1, 2**0.5][regime])
        drawn.append((y, rng.poisson([3, 6][regime]), x))
        regime ^= rng.random() < expit([np.log(0.08 / 0.92) + 0.8 * x, np.log(0.12 / 0.88) - 0.6 * x][regime])
    return pd.DataFrame(drawn, columns=["y", "count", "x"])


def test_intervals_cover_nine_times_in_ten():
    samples = [draw(seed, 605) for seed in range(200)]
    spec = jxr.hmm(2, lags=1, covariates="x", emission={"count": "poisson"})
    fits = jxr.fit_many([sample[:600] for sample in samples], spec, restarts=2)
    parameters, forecasts = [], []
    for fit, sample in zip(fits, samples, strict=True):
        table = fit.estimates(sample[:600])
        truth = [
            np.array(TRUTH[name])[*map(int, cell[:-1].split(","))]
            for name, cell in table.index.str.split("[")
        ]
        parameters.append((table["5%"] < truth) & (truth < table["95%"]))
        ahead = fit.forecast(sample[:600], 5, quantiles=[0.05, 0.95], covariates=sample[600:])["y"]
        forecasts.append(
            sample["y"][600:].between(ahead["5%"].to_numpy(), ahead["95%"].to_numpy()).to_numpy()
        )
    for covered in (np.mean(parameters, axis=0), np.mean(forecasts, axis=0)):
        print(f"{covered.mean():.3f}, from {covered.min():.3f} to {covered.max():.3f}")
        np.testing.assert_allclose(covered, 0.9, atol=3.5 * 0.3 / 200**0.5)
        np.testing.assert_allclose(covered.mean(), 0.9, atol=0.03)


def weakest_edge(slopes):
    """The smallest partial correlation between a parent and its child, given any of the other columns."""
    spread = np.linalg.inv(np.eye(5) - slopes)
    covariance, found = spread.T @ spread, [1.0]
    for pair in np.argwhere(slopes):
        for mask in itertools.product([False, True], repeat=3):
            kept = [*pair, *np.setdiff1d(range(5), pair)[list(mask)]]
            precision = np.linalg.inv(covariance[kept][:, kept])
            found.append(abs(precision[0, 1]) / np.sqrt(precision[0, 0] * precision[1, 1]))
    return min(found)


def faithful_slopes(rng):
    """Where paths nearly cancel, another graph gives nearly the same law, and no method can tell."""
    graph = random_dag(rng, 5, 2, 0.5)
    while weakest_edge(slopes := graph * rng.choice([-1, 1], (5, 5)) * rng.uniform(0.5, 1.2, (5, 5))) < 0.15:
        pass
    return slopes


def linear_sample(seed, mixed, rows=3000):
    """Each regime has a random graph on five columns. If mixed, a coin is also the parent of one of them."""
    rng = np.random.default_rng([mixed, seed])
    path, coin = sticky_path(rng, rows, stay=0.98), rng.integers(2, size=rows)
    graphs, values = np.zeros((2, 6, 6), bool), np.zeros((rows, 5))
    for regime, graph in enumerate(graphs):
        slopes = faithful_slopes(rng)
        graph[1:, 1:], graph[0, 1 + rng.integers(5)] = slopes != 0, mixed
        noise = rng.normal(size=(rows, 5)) + 1.5 * np.outer(coin, graph[0, 1:])
        drawn = noise @ np.linalg.inv(np.eye(5) - slopes)
        values[path == regime] = drawn[path == regime]
    frame = (
        pd.DataFrame(values, columns=list("abcde"))
        .assign(coin=coin)
        .mask(rng.random((rows, 6)) < 0.01 * mixed)
    )
    return (frame, graphs) if mixed else (frame.drop(columns="coin"), graphs[:, 1:, 1:])


@pytest.mark.parametrize("mixed", [False, True])
def test_continuous_networks_are_recovered(mixed, full):
    frames, truths = zip(
        *(linear_sample(seed, mixed) for seed in range(20 if full or not mixed else 4)), strict=True
    )
    recovered = 0
    for fit, truth in zip(jxr.fit_many(frames, jxr.multi_hmm(2), restarts=8), truths, strict=True):
        found, true = (list(map(equivalence_class, graphs)) for graphs in (fit.params["adjacency"], truth))
        recovered += found in (true, true[::-1])
    print(f"{recovered} of {len(frames)}")
    assert recovered >= 0.9 * len(frames)
