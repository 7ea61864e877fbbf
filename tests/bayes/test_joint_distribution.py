"""Geweke's test: from a draw of the parameters and the data, Gibbs steps and new data keep their law.

The draws to compare with are made in NumPy, from the priors that the manual states.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxregime as jxr
from jaxregime.bayes import HDPState, sweep_hdp
from jaxregime.bayes.hdp import Concentrations
from jaxregime.model.inference import sample_spells
from jaxregime.parts.emissions.base import Weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

NOISE = 2.0
PRIOR = jxr.Prior(scale=np.array(NOISE))
REGIMES, ROWS, CHAINS, SWEEPS = 3, 24, 4000, 25


def least_p_value(found, expected):
    """Of two-sample tests on each column, corrected for their number."""
    p_values = stats.ks_2samp(np.asarray(found), np.asarray(expected), method="asymp").pvalue
    print("p-values:", np.round(p_values, 3))
    return p_values.min() * len(p_values)


def dirichlet(rng, mass):
    with np.errstate(divide="ignore"):
        logs = np.log(rng.gamma(mass + 1)) + np.log(rng.random(mass.shape)) / mass
    return np.where(mass > 0, np.maximum(special.softmax(logs, axis=-1), 1e-90), 0)


def normal_regime(rng, columns, features=0):
    """Intercepts, slopes and a covariance."""
    covariance = np.atleast_2d(stats.invwishart(columns + 1, 0.2 * NOISE**2 * np.eye(columns)).rvs(1, rng))
    drawn = rng.multivariate_normal(np.zeros(columns), covariance / NOISE**2, 1 + features)
    return 5 * drawn[0], drawn[1:].T, covariance


def from_prior(rng, durations):
    """The parameters, and rows in two series."""
    gamma, alpha, kappa = rng.exponential([1, 5, 50])
    weights, own = dirichlet(rng, np.full(REGIMES, gamma / REGIMES)), np.eye(REGIMES)
    moves = dirichlet(rng, alpha * weights * (1 - own) if durations else alpha * weights + kappa * own)
    rates, shapes = np.exp(rng.normal(np.log([[20], [2]]), [[2], [1.5]], (2, REGIMES)))
    variances = 0.1 * NOISE**2 / rng.exponential(size=(REGIMES, 1))
    means = rng.normal(0, 5 * np.sqrt(variances) / NOISE)

    def series(rows):
        path, k = [], rng.choice(REGIMES, p=weights)
        success = shapes / (shapes + rates)
        # A series starts within a spell, which is picked in proportion to its length.
        longer = int(rng.random() < rates[k] / (1 + rates[k]))
        length = rng.integers(1, 2 + longer + rng.negative_binomial(shapes[k] + longer, success[k]))
        while len(path) < rows:
            path += [k] * (min(length, rows) if durations else 1)
            k = rng.choice(REGIMES, p=moves[k])
            length = 1 + rng.negative_binomial(shapes[k], success[k])
        return path[:rows]

    path = np.array(series(ROWS - 6) + series(6))
    values = rng.normal(means[path], np.sqrt(variances[path]))
    return (gamma, alpha, kappa), weights, moves, means, variances, rates, shapes, path, values


def statistics(concentrations, model, path, values):
    first, middle = path[0], path[ROWS // 2]
    logs = [
        *concentrations,
        *model.initial.probs[jnp.array([0, first, middle])],
        *model.transition.probs[jnp.array([0, first, first]), jnp.array([1, middle, (first + 1) % REGIMES])],
        model.emission.variances[middle, 0],
    ]
    if model.duration is not None:
        logs += [x[k] for x in (model.duration.rates, model.duration.shapes) for k in (0, first, middle)]
    residuals = (values - model.emission.means[path]) ** 2 / model.emission.variances[path]
    others = [model.emission.means[first, 0], residuals.sum(), (path[1:] != path[:-1]).sum()]
    return jnp.array([*jnp.log(jnp.clip(jnp.array(logs), 1e-12, None)).round(9), *others])


@pytest.mark.parametrize("durations", [False, True], ids=["hmm", "hsmm"])
def test_sweeps_keep_the_joint_distribution(durations):
    rng = np.random.default_rng(0)

    def draws():
        return jax.tree.map(lambda *x: np.stack(x), *(from_prior(rng, durations) for _ in range(CHAINS)))

    def unpack(drawn):
        concentrations, weights, moves, means, variances, rates, shapes, path, values = drawn
        model = jxr.RegimeModel(
            jxr.FreeStart(weights),
            jxr.ConstantTransition(moves),
            jxr.DiagonalGaussian(means, variances),
            jxr.NegativeBinomial(rates, shapes, ages=ROWS) if durations else None,
        )
        return Concentrations(*concentrations), model, path, values

    def chain(drawn, key, explore):
        concentrations, model, _, values = unpack(drawn)
        series = jxr.make_series(model, values, first=np.isin(np.arange(ROWS), [0, ROWS - 6]))

        def step(carry, keys):
            state = sweep_hdp(carry[0], dataclasses.replace(series, values=carry[1]), keys[0], PRIOR, explore)
            emission, path = state.model.emission, state.path.regimes
            noise = jax.random.normal(keys[1], values.shape)
            return (state, emission.means[path] + jnp.sqrt(emission.variances[path]) * noise), None

        keys = jax.random.split(key, (SWEEPS + 1, 2))
        start = HDPState(model, concentrations, sample_spells(model, series, keys[0, 0]))
        (state, values), _ = jax.lax.scan(step, (start, values), keys[1:])
        return statistics(state.concentrations, state.model, state.path.regimes, values)

    run = jax.jit(lambda given, explore: jax.lax.map(lambda each: chain(*each, explore), given))
    starts = (draws(), jax.random.split(jax.random.key(0), CHAINS))
    expected = jax.vmap(lambda drawn: statistics(*unpack(drawn)))(draws())
    assert least_p_value(run(starts, False), expected) > 0.01
    assert least_p_value(run(starts, True), expected) < 1e-6  # exploring does not keep it


def normal_case(rng, kind):
    columns, features = (1, 0) if kind == "diagonal" else (2, 3 * (kind == "regression"))
    regimes = [normal_regime(rng, columns, features) for _ in range(2)]
    means, slopes, covariances = map(np.stack, zip(*regimes, strict=True))
    covariates, values = rng.normal(size=(8, 1)), np.zeros((8, columns))
    for row in range(len(values)):
        design = np.append(values[row - 1], covariates[row])[:features]
        values[row] = rng.multivariate_normal(means[row % 2] + slopes[row % 2] @ design, covariances[row % 2])
    if kind == "regression":
        return (means, covariances, slopes[:, None, :, :2], slopes[..., 2:]), values, covariates
    return (means, covariances[..., 0] if kind == "diagonal" else covariances), values, None


def case(rng, kind):
    """A family's parameters, and eight rows that take turns between two regimes."""
    if kind == "poisson":
        means = rng.gamma(0.5, 20 * NOISE**2, (2, 1))
        return (means,), rng.poisson(np.tile(means, (4, 1))).astype(float), None
    if kind == "categorical":
        probs = rng.dirichlet(np.ones(3), (2, 1))
        return (probs,), rng.multinomial(1, np.tile(probs, (4, 1, 1))).argmax(axis=-1), None
    return normal_case(rng, kind)


FAMILIES = {
    "diagonal": jxr.DiagonalGaussian,
    "gaussian": jxr.Gaussian,
    "regression": jxr.Regression,
    "poisson": jxr.PoissonCounts,
    "categorical": jxr.Categorical,
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_familys_draw_keeps_the_joint_distribution(kind):
    rng, weights = np.random.default_rng(1), Weights(jnp.eye(2)[np.arange(8) % 2])

    def series_of(drawn):
        parameters, cells, covariates = drawn
        model = jxr.RegimeModel(
            jxr.StationaryStart(), jxr.ConstantTransition(np.full((2, 2), 0.5)), FAMILIES[kind](*parameters)
        )
        cells = cells.copy()
        cells[-1, 0] = -1 if kind == "categorical" else np.nan
        given = {"levels" if kind == "categorical" else "values": cells}
        return model.emission, jxr.make_series(model, covariates=covariates, **given)

    def draws():
        return jax.tree.map(lambda *x: np.stack(x), *(series_of(case(rng, kind)) for _ in range(CHAINS // 2)))

    def summary(emission, series):
        fits = (weights.regimes * emission.log_prob(series)).sum(axis=0)
        return jnp.concatenate([fits, *(x[1].ravel() for x in jax.tree.leaves(emission))])

    def redrawn(emission, series, key):
        def step(emission, key):
            return emission.drawn(series, weights, PRIOR.scaled_to(series), key), None

        return summary(jax.lax.scan(step, emission, jax.random.split(key, 3))[0], series)

    found = jax.jit(jax.vmap(redrawn))(*draws(), jax.random.split(jax.random.key(0), CHAINS // 2))
    assert least_p_value(found, jax.jit(jax.vmap(summary))(*draws())) > 0.01 / len(FAMILIES)
