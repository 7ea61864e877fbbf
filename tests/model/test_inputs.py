"""Lags, covariates, a continuous Z and known regimes, against sums over every path."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import expit, logsumexp, softmax

import jaxregime as jxr
from tests.enumeration import all_paths, duration_law, enumerate_chain, marginals
from tests.families import COVARIANCES, MEANS, column

pytestmark = pytest.mark.usefixtures("x64")

START, PROBS = np.array([0.4, 0.6]), np.array([[0.8, 0.2], [0.3, 0.7]])
SLOPES = np.array([[[0, 0], [0.8, -0.4]], [[-0.5, 1.0], [0, 0]]])
RNG = np.random.default_rng(0)
VALUES, X = RNG.normal(size=(7, 2)), RNG.normal(size=(7, 1))


def test_a_logit_in_z_and_a_covariate_with_gaps_in_z():
    model = jxr.RegimeModel(
        jxr.FixedStart(START), jxr.LogitTransition(PROBS, SLOPES, z_value=1), jxr.Gaussian(MEANS, COVARIANCES)
    )
    values, known = VALUES.copy(), np.array([-1, -1, -1, -1, 1, -1, -1])
    values[2, 1] = np.nan
    laws = [stats.multivariate_normal(*law) for law in zip(MEANS, COVARIANCES, strict=True)]
    log_emission = np.array([law.logpdf(VALUES) for law in laws]).T
    moves = softmax(np.log(PROBS) + np.einsum("ijf,tf->tij", SLOPES, np.c_[VALUES[:, 1], X]), axis=-1)
    for k, law in enumerate(laws):
        joint = integrate.quad_vec(
            lambda z, k=k, law=law: (
                law.pdf([values[2, 0], z]) * softmax(np.log(PROBS[k]) + SLOPES[k] @ [z, X[2, 0]])
            ),
            -20,
            20,
        )[0]
        log_emission[2, k], moves[2, k] = np.log(joint.sum()), joint / joint.sum()
    log_emission[4, 0] = -np.inf
    total, smoothed, *_ = enumerate_chain(np.log(START), np.log(moves[:-1]), log_emission)
    found = jxr.smooth_regimes(model, jxr.make_series(model, values, covariates=X, known=known))
    np.testing.assert_allclose(found.log_likelihood, total, atol=1e-6)
    np.testing.assert_allclose(found.smoothed, smoothed, atol=1e-6)


def test_covariates_shift_the_hazard():
    duration = jxr.Poisson([1.5, 3.0], hazard_slopes=[[0.9], [-0.6]], censored=False)
    emission = jxr.DiagonalGaussian(column(-1, 1), column(1, 1))
    model = jxr.RegimeModel(
        jxr.FixedStart(START), jxr.LogitTransition([[0, 1], [1, 0]], np.zeros((2, 2, 1))), emission, duration
    )
    exactly, at_least = duration_law(duration, 7)
    paths = all_paths(2, 7)
    weights, age = START[paths[:, 0]], np.zeros(len(paths), int)
    for row in range(6):
        now, stays = paths[:, row], paths[:, row] == paths[:, row + 1]
        odds = (exactly / (at_least - exactly))[now, age]
        hazard = expit(np.log(odds) + np.take([0.9, -0.6], now) * X[row, 0])
        weights, age = weights * np.where(stays, 1 - hazard, hazard), (age + 1) * stays
    weights = weights * stats.norm(2 * paths[:, :5] - 1).pdf(VALUES[:5, 0]).prod(axis=1)
    series = jxr.make_series(model, VALUES[:5, 0], covariates=X[:5])
    np.testing.assert_allclose(jxr.log_likelihood(model, series), np.log(weights.sum()))
    ahead = jxr.forecast(model, series, 2, covariates=X[5:])
    np.testing.assert_allclose(ahead.regimes, marginals(paths, weights)[5:])


def test_a_mean_adjusted_row_depends_on_earlier_regimes_and_a_missing_lag_is_not_scored():
    means, ar = np.array([-1.0, 1.5]), np.array([[0.5, -0.2], [0.1, 0.3]])
    emission = jxr.MeanAdjustedAR(means[:, None], [[[1.0]], [[0.5]]], ar[..., None, None])
    model = jxr.RegimeModel(jxr.FixedStart(START), jxr.ConstantTransition(PROBS), emission)
    values, paths = np.r_[VALUES[:4, 0], np.nan, VALUES[:4, 1]], all_paths(2, 9)
    apart = values - means[paths]
    noise = apart[:, 2:] - ar[paths[:, 2:], 0] * apart[:, 1:-1] - ar[paths[:, 2:], 1] * apart[:, :-2]
    scores = np.nansum(stats.norm(0, np.take([1, 0.5**0.5], paths[:, 2:])).logpdf(noise), axis=1)
    scores += np.log(START[paths[:, 0]] * PROBS[paths[:, :-1], paths[:, 1:]].prod(axis=1))
    found = jxr.smooth_regimes(model, jxr.make_series(model, values))
    np.testing.assert_allclose(found.log_likelihood, logsumexp(scores))
    np.testing.assert_allclose(found.smoothed, marginals(paths, np.exp(scores)))


@pytest.mark.slow
def test_an_autoregression_forecasts_as_its_closed_form_does_also_past_a_gap():
    emission = jxr.Regression([[1.0]], [[[4.0]]], [[[[0.6]]]])
    model = jxr.RegimeModel(jxr.StationaryStart(), jxr.ConstantTransition([[1.0]]), emission)
    series = jxr.make_series(model, [0.0, 5.0, np.nan])
    ahead = jxr.forecast(model, series, 3, [1, 2], quantiles=[0.05])
    steps = np.array([[1, 2, 3], [2, 3, 4]])
    means, sds = 2.5 + 2.5 * 0.6**steps, np.sqrt(4 * (1 - 0.36**steps) / 0.64)
    np.testing.assert_allclose(ahead.quantiles[0, 0, 0, 0], stats.norm(4, 2).ppf(0.05), 1e-12)
    np.testing.assert_array_less(np.abs(ahead.means[..., 0] - means), 4 * ahead.standard_error * sds)
    np.testing.assert_allclose(ahead.variances[..., 0], sds**2, 0.025)
    np.testing.assert_allclose(ahead.quantiles[..., 0, 0], stats.norm(means, sds).ppf(0.05), atol=0.08)


@pytest.mark.slow
def test_paths_follow_the_forecast():
    duration = jxr.NegativeBinomial([2.0, 5.0], [2.0, 3.0], hazard_slopes=[[0.7, 1.0], [-0.6, 0.5]])
    transition = jxr.LogitTransition([[0, 1], [1, 0]], np.zeros((2, 2, 2)), z_value=0)
    emission = jxr.Product(
        [jxr.DiagonalGaussian(column(-1, 1), column(1, 2)), jxr.PoissonCounts(column(2, 9))]
    )
    model = jxr.RegimeModel(jxr.FixedStart(START), transition, emission, duration)
    series = jxr.make_series(model, np.c_[VALUES[:3, 0], [2, 7, 3]], covariates=X[:3])
    ahead = jxr.forecast(model, series, 4, quantiles=[0.3], covariates=X[3:])
    paths = jxr.sample_paths(model, series, jax.random.key(0), 4, 100_000, covariates=X[3:])
    np.testing.assert_allclose(paths.regimes.mean(axis=1), ahead.regimes[:, 1], atol=0.007)
    np.testing.assert_allclose(paths.values.mean(axis=1), ahead.means, atol=0.06)
    counts = np.arange(30)[:, None]
    up_to = stats.poisson([2, 9]).cdf(counts) @ np.asarray(ahead.regimes).T
    np.testing.assert_array_equal(ahead.quantiles[:, 0, 1], (up_to >= 0.3).argmax(axis=0))
