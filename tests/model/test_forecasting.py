import jax
import numpy as np
import pytest

import jaxregime as jxr
from jaxregime.parts.emissions import network
from tests.enumeration import marginals, path_probabilities
from tests.examples import KINDS, random_gaussian, random_model

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("last_z", [2, -1], ids=["Z known", "Z missing"])
@pytest.mark.parametrize("kind", KINDS)
def test_forecasts_match_enumeration_of_the_future(kind, last_z):
    model = random_model(np.random.default_rng(4), kind)
    past = np.array([[0, 1, 1], [1, last_z, 0]])
    result = jxr.forecast(model, jxr.make_series(model, levels=past), steps=3)

    future = np.vstack([past, np.full((3, 3), -1)])
    paths, weights = path_probabilities(model, future)
    np.testing.assert_allclose(result.regimes, marginals(paths, weights)[2:], atol=1e-12)
    for column in range(3):
        known = future.copy()
        known[-1, column] = 1
        np.testing.assert_allclose(
            result.probs[-1, column, 1], path_probabilities(model, known)[1].sum() / weights.sum()
        )


def test_simulated_rows_have_the_probabilities_that_the_model_gives_them():
    model = random_model(np.random.default_rng(5), "gbn", cardinalities=(2, 2), max_parents=1)
    draws = jax.vmap(lambda key: jxr.simulate(model, key, 3).series.levels)(
        jax.random.split(jax.random.key(0), 100_000)
    )
    outcomes, counts = np.unique(np.asarray(draws), axis=0, return_counts=True)
    expected = len(draws) * np.array([path_probabilities(model, levels)[1].sum() for levels in outcomes])
    assert np.abs((counts - expected) / np.sqrt(expected)).max() < 4


@pytest.mark.parametrize("full", [False, True])
def test_the_distant_forecast_has_the_moments_of_a_long_simulation(full):
    model = random_gaussian(np.random.default_rng(6), regimes=3, full=full)
    regimes, series = jxr.simulate(model, jax.random.key(0), 400_000)
    result = jxr.forecast(model, series, steps=200)
    np.testing.assert_allclose(result.regimes[-1], np.bincount(regimes) / len(regimes), atol=0.01)
    np.testing.assert_allclose(result.means[-1], series.values.mean(axis=0), atol=0.04)
    np.testing.assert_allclose(result.variances[-1], series.values.var(axis=0), rtol=0.03)


def test_simulated_marginals_are_within_their_stated_error(monkeypatch):
    emission = random_model(np.random.default_rng(7), "gbn", cardinalities=(2, 3, 2, 3, 3)).emission
    exact = emission.marginals()
    monkeypatch.setattr(network, "MOST_JOINT_CELLS", 10)
    simulated = emission.marginals()
    assert exact.standard_error == 0
    assert 0 < np.abs(simulated.probs - exact.probs).max() < 4 * simulated.standard_error
