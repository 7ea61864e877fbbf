import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import distributions as dist
from scipy import special, stats

import jaxregime as jxr
from jaxregime.bayes import smc
from tests.examples import dated, poster_frame, sticky_path, two_normals

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|draws)")

WINDOW = 20
FRAME = poster_frame(rows=300, rates=(15, 15), means=(-1, 1.5), sds=(1, 1))[0]
PRIORS = {"means": dist.Normal(0, 2), "variances": dist.LogNormal(0, 1)}


def sequential(data, spec, **options):
    return jxr.posterior(data, spec, **{"method": "smc", "window": WINDOW, "progress": False} | options)


@functools.cache
def two_regimes(rows=300):
    return sequential(FRAME[:rows], jxr.hmm(2, emission="diagonal_gaussian"), priors=PRIORS)


def assert_evidence(history, truth):
    print(f"{history}; the truth is {truth:.2f}")
    assert history.standard_error < 0.1
    assert abs(history.log_evidence - truth) < 3 * history.standard_error


def test_a_row_is_taken_in_only_as_far_as_the_weights_can_bear():
    gains = -1e12 * np.random.default_rng(0).exponential(size=(2, 50))
    part = smc._tolerable_part(np.zeros((2, 50)), gains)
    assert smc.effective_share(part * gains) == pytest.approx(0.5, abs=0.01)


@slow
def test_the_marginal_likelihood_is_the_integral_over_four_parameters():
    rng = np.random.default_rng(0)
    y = rng.normal(2.5 * sticky_path(rng, 60, stay=0.85) - 1)
    nodes, shares = np.polynomial.legendre.leggauss(16)
    grid = np.linspace(-7, 7, 113)
    low, high, stay_low, stay_high = np.ix_(grid, grid, (nodes + 1) / 2, (nodes + 1) / 2)
    mass = stats.norm.pdf(low, 0, 2) * stats.norm.pdf(high, 0, 2) * np.outer(shares, shares)
    in_low, in_high, totals = mass / 2, mass / 2, []
    for value in y:
        in_low, in_high = in_low * stats.norm.pdf(value, low), in_high * stats.norm.pdf(value, high)
        totals.append(np.log(in_low.sum() + in_high.sum()))
        in_low, in_high = (
            in_low * stay_low + in_high * (1 - stay_high),
            in_low * (1 - stay_low) + in_high * stay_high,
        )

    spec = jxr.hmm(2, emission="diagonal_gaussian", fixed={"variances": 1}, initial="uniform")
    history = sequential(y, spec, priors={"means": PRIORS["means"]}).history
    assert_evidence(history, totals[-1] - totals[WINDOW - 1])
    np.testing.assert_allclose(history.log_predictive, np.diff(totals)[WINDOW - 1 :], atol=0.1)


@slow
@pytest.mark.parametrize("filter", ["exact", jxr.DiscreteFilter(3)], ids=["exact", "particles"])
def test_the_marginal_likelihood_with_durations_is_the_integral(filter, x64):
    y = poster_frame(rows=60, rates=(4, 8))[0]
    grid = np.linspace(-1, 5, 61)
    log_rates = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2)

    def scores(log_rates):
        model = two_normals(jxr.Poisson(jax.numpy.exp(log_rates), ages=64))
        return jxr.filter_regimes(model, jxr.make_series(model, y.to_numpy())).log_predictive.cumsum()

    log_prior = stats.norm.logpdf(log_rates, 2, 0.7).sum(axis=1, keepdims=True)
    totals = special.logsumexp(log_prior + jax.lax.map(scores, log_rates), axis=0)
    fixed = {"means": [[-1], [1]], "variances": [[4], [1]]}
    spec = jxr.hsmm(2, "poisson", emission="diagonal_gaussian", fixed=fixed)
    posterior = sequential(y, spec, priors={"rates": dist.LogNormal(2, 0.7)}, filter=filter)
    assert posterior.sampler.startswith("SMC," if filter == "exact" else "SMC² with DiscreteFilter(3)")
    assert_evidence(posterior.history, totals[-1] - totals[WINDOW - 1])


def assert_alike(one, other):
    """To a fifth of a posterior sd, which is about four Monte Carlo errors."""
    gaps = (one.estimates - other.estimates)[["mean", "sd", "50%"]].div(one.estimates["sd"], axis=0)
    print(f"The largest gap is {gaps.abs().max(axis=None):.2f} sd")
    assert (gaps.abs() < 0.2).all(axis=None)
    np.testing.assert_allclose(one.regime_probabilities, other.regime_probabilities, atol=0.06)


@slow
def test_the_last_posterior_is_that_of_nuts():
    spec = jxr.hmm(2, emission="diagonal_gaussian")
    assert_alike(two_regimes(), jxr.posterior(FRAME, spec, method="nuts", priors=PRIORS, progress=False))


@slow
def test_two_batches_through_a_file_agree_with_one(tmp_path):
    two_regimes(200).save(tmp_path / "posterior")
    whole, updated = two_regimes(), jxr.load(tmp_path / "posterior").update(FRAME[200:], progress=False)
    pd.testing.assert_frame_equal(updated.estimates, whole.estimates)
    assert updated.history.log_evidence == pytest.approx(whole.history.log_evidence, abs=1e-6)
    assert updated.history.filtered.index.equals(FRAME.index[WINDOW:])
    with pytest.raises(ValueError, match="has seen the rows up to 2020-10-26"):
        updated.update(FRAME[-1:])


@slow
def test_the_history_never_looks_ahead():
    short, long = two_regimes(200).history, two_regimes().history
    for name in ("log_predictive", "filtered", "estimates"):
        np.testing.assert_allclose(getattr(short, name), getattr(long, name)[: 200 - WINDOW], atol=1e-8)


@slow
def test_bayes_factors_find_the_second_regime_and_need_the_same_rows():
    spec = jxr.hmm(1, emission="diagonal_gaussian")
    table = jxr.bayes_factors({"one": sequential(FRAME, spec, priors=PRIORS), "two": two_regimes()})
    assert table["log_bayes_factor"]["one"] < -50
    assert table["probability"].to_list() == pytest.approx([0, 1])
    for other in (two_regimes(200), sequential(FRAME, spec, window=30, priors=PRIORS)):
        with pytest.raises(ValueError, match="differ in their window or in the cells"):
            jxr.bayes_factors({"a": two_regimes(), "b": other})


@slow
def test_an_outlier_and_a_gap_in_new_rows_are_taken_in():
    new = pd.DataFrame({"y": [np.nan, 60.0]}, pd.date_range("2020-10-27", periods=2, name="date"))
    updated = two_regimes().update(new, progress=False)
    assert updated.history.log_predictive.iloc[-2] == pytest.approx(0, abs=1e-9)
    assert -1800 < updated.history.log_predictive.iloc[-1] < -20
    assert updated.draws["variances"].max(axis=2).mean() > 10


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (jxr.hmm([2, 3]), {}, "one spec with one number of regimes"),
        (jxr.hmm(2), {"window": 5}, "none is left to score"),
        (jxr.hmm(2), {"checkpoint": "file"}, "checkpoint= does not go with method='smc'"),
        (jxr.hmm(2), {"method": "nuts"}, "window= does not go with any method but"),
        (jxr.hmm("unknown"), {}, "method= does not go with an unknown number"),
    ],
)
def test_options_that_do_not_fit_are_named(spec, options, message):
    with pytest.raises(ValueError, match=message):
        sequential(dated({"y": np.arange(5.0)}), spec, **options)
