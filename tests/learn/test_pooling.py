import jax
import numpy as np
import pytest
from scipy import stats

import jaxregime as jxr
from tests.examples import random_model

pytestmark = pytest.mark.usefixtures("x64")


def visible_regimes(probs, rows, seed=0):
    """Column 0 is a uniform Z, and column 1 shows the regime."""
    tables = np.stack([np.full((4, 4), 0.25), np.eye(4)], axis=1)
    model = jxr.RegimeModel(
        jxr.FixedStart(np.full(4, 0.25)), jxr.DrivenTransition(probs), jxr.Categorical(tables)
    )
    series = jxr.simulate(model, jax.random.key(seed), rows).series
    return model.replace(transition=jxr.DrivenTransition(np.full((4, 4, 4), 0.25))), series


def test_with_known_regimes_the_objective_is_the_evidence():
    start, series = visible_regimes(np.random.default_rng(0).dirichlet(np.ones(4), (4, 4)), 300)
    result = jxr.em(start, series, prior=jxr.Prior(table=0))
    (z, regime), pool = np.asarray(series.levels).T, result.model.transition.pool
    moves = np.zeros((4, 4, 4), int)
    np.add.at(moves, (z[:-1], regime[:-1], regime[1:]), 1)
    (pull, stickiness), targets = pool.weights, pool.targets / pool.targets.sum(axis=1, keepdims=True)
    alpha, totals = 0.25 + pull * targets[:, None] + stickiness * np.eye(4), moves.sum(axis=-1)

    in_any_order = stats.dirichlet_multinomial.logpmf(moves, np.asarray(alpha), totals)
    orders = stats.multinomial.logpmf(moves, totals, np.full(4, 0.25)) + totals * np.log(4)
    hyperprior = stats.gamma(1.02, scale=jxr.Prior().pooling)
    pooled = hyperprior.logpdf(pool.weights) - hyperprior.logpdf(0.02 * jxr.Prior().pooling)
    emitted = np.log(result.model.emission.probs[regime, 0, z]).sum()
    expected = np.log(0.25) + emitted + (in_any_order - orders).sum() + pooled.sum()
    expected += 0.02 * np.log(4 * targets).sum()
    np.testing.assert_allclose(result.objective, expected, rtol=1e-10)
    posterior = moves + alpha
    np.testing.assert_allclose(result.model.transition.probs, posterior / posterior.sum(-1, keepdims=True))


def test_pooling_helps_where_rows_agree_and_gives_way_where_they_do_not():
    def errors(probs):
        pairs = [visible_regimes(probs, 300, seed) for seed in range(10)]
        return [
            np.mean(
                [
                    stats.entropy(probs, jxr.em(*pair, prior=prior).model.transition.probs, axis=-1)
                    for pair in pairs
                ]
            )
            for prior in (jxr.Prior(table=0), jxr.Prior(table=0, pooling=0.0))
        ]

    pooled, apart = errors(0.7 * np.eye(4)[:, None] + 0.3 * np.eye(4)[None])
    assert pooled < 0.6 * apart
    pooled, apart = errors(np.random.default_rng(0).dirichlet(np.full(4, 0.4), (4, 4)))
    assert pooled < 1.1 * apart


def test_padded_regimes_and_levels_add_nothing():
    model = random_model(np.random.default_rng(0), "sdo")
    series = jxr.simulate(model, jax.random.key(0), 200).series
    probs = np.pad(model.transition.probs, [(0, 1), (0, 1), (0, 1)])
    probs[3], probs[:, 2] = [0.5, 0.5, 0], [0.5, 0.5, 0]
    padded = jxr.RegimeModel(
        jxr.FreeStart(np.append(model.initial.probs, 0)),
        jxr.DrivenTransition(probs, 1),
        model.emission.select(np.array([0, 1, 1])),
    )
    plain, wide = (jxr.em(each, series, max_iter=30, tol=0) for each in (model, padded))
    np.testing.assert_allclose(wide.trace[1:], plain.trace[1:], rtol=1e-10)
