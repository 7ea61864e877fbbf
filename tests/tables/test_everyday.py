"""Restrictions, given parameters, reports and live use, through the labelled level."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpyro import distributions as dist
from scipy import stats

import jaxregime as jxr
from tests.examples import dated, sticky_path, two_means
from tests.families import Weibull

PLAIN = {"transition_probs": [[0.9, 0.1], [0.2, 0.8]], "means": [-3, 3], "variances": [1, 2]}
FRAME = two_means()
slow = pytest.mark.slow


def test_given_parameters_have_their_closed_forms():
    x = FRAME[["x"]]
    fit = jxr.from_parameters(x, jxr.hmm(2), PLAIN)
    np.testing.assert_allclose(fit.params["variances"], [[1], [2]])
    np.testing.assert_allclose(fit.stationary, [2 / 3, 1 / 3])
    np.testing.assert_allclose(fit.bic, 6 * np.log(300) - 2 * fit.score(x))
    laws, before = stats.norm([-3, 3], [1, 2**0.5]), fit.filter(x).to_numpy() @ PLAIN["transition_probs"]
    up_to = (before[:-1] * laws.cdf(x[1:])).sum(axis=1)
    np.testing.assert_allclose(fit.pseudo_residuals(x)["x"][1:], stats.norm.ppf(up_to), atol=1e-8)
    risk = fit.forecast(x, quantiles=[0.01]).loc[1, ("x", "1%")]
    np.testing.assert_allclose(before[-1] @ laws.cdf(risk), 0.01)
    assert "parameters given" in fit.summary()


def with_cell(name, value, frame=FRAME):
    return frame.assign(**{name: frame[name].where(np.arange(len(frame)) != 4, value)})


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            with_cell("x", 2.5, FRAME.abs().round()),
            {"emission": "poisson"},
            "'x' holds 2.5 at row 2020-01-05.*whole",
        ),
        (
            with_cell("y", 0, FRAME.abs()),
            {"emission": "gamma"},
            "'y' holds 0.0 at row 2020-01-05.*zero_inflated",
        ),
        (with_cell("y", 90), {"emission": {"y": "von_mises"}}, "'y' holds 90.0 at row 2020-01-05.*radians"),
        (
            with_cell("y", 2, FRAME.gt(0) * 1),
            {"emission": "bernoulli"},
            "'y' holds 2 at row 2020-01-05.*0 or 1",
        ),
        (with_cell("y", np.nan), {"covariates": "y"}, "'y' holds nan at row 2020-01-05.*move"),
        (FRAME, {"regressors": "w"}, "no column 'w'"),
        (FRAME, {"emission": "student_t", "lags": 1}, "lags= and regressors= act on"),
        (FRAME[:2], {"lags": 2}, "No row has all of its lags"),
        (FRAME, {"tied": "slopes"}, "no parameter 'slopes'"),
        (FRAME[["x"]], {"fixed": {"variances": -1}}, "'variances' cannot be"),
        (FRAME, {"fixed": {"transition_probs": [[0.9, 0.3], [np.nan] * 2]}}, "must sum to one"),
        (
            with_cell("y", 2, FRAME.assign(y=np.nan)),
            {"known": "y"},
            "'y' holds 2.0 at row 2020-01-05.*no regime",
        ),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        jxr.fit(data, jxr.hmm(2, **options))


def test_missing_parameters_are_named():
    with pytest.raises(ValueError, match="lacks values for transition_probs, variances"):
        jxr.from_parameters(FRAME[["x"]], jxr.hmm(2), {"means": [0, 1]})


def market(rows=200):
    rng = np.random.default_rng(0)
    path, news = sticky_path(rng, rows, stay=0.9), rng.normal(size=rows)
    y = 50 + 4 * path + rng.normal(size=rows)
    frame = dated({"y": y, "news": news, "size": rng.weibull(2, rows) * (1 + path)})
    return frame.assign(y=frame["y"].mask(np.isin(np.arange(rows), [50, rows - 2])))


def with_every_option():
    spec = jxr.hsmm(2, "poisson", lags=2, covariates="news", emission={"size": Weibull(1.0, 1.0)})
    params = {
        "intercepts": [25, 30],
        "ar": [[0.3, 0.2], [0.4, 0.05]],
        "variances": [1, 2],
        "lengths": [1, 2],
        "powers": 2,
        "rates": [8, 12],
        "hazard_slopes": [0.5, -0.3],
    }
    return jxr.from_parameters(market(), spec, params)


@slow
def test_a_live_filter_is_the_batch_filter_across_a_save(tmp_path):
    frame, fit = market(), with_every_option()
    live = fit.live(frame[:150])
    live.save(tmp_path / "live")
    live = jxr.load(tmp_path / "live")
    found = pd.concat([live.update(row) for _, row in frame[150:].iterrows()])
    np.testing.assert_allclose(found, fit.filter(frame)[150:], atol=1e-9)
    np.testing.assert_allclose(live.log_likelihood, fit.score(frame))
    ahead = {"steps": 2, "quantiles": [0.05], "covariates": {"news": [1.0]}}
    np.testing.assert_allclose(live.forecast(**ahead), fit.forecast(frame, **ahead), 1e-3)
    with pytest.raises(ValueError, match="has seen the rows up to 2020-07-18"):
        live.update(frame[-1:])
    assert live.rows == 200
    with pytest.raises(ValueError, match="must begin after"):
        fit.forecast(frame, 2, covariates=frame[-1:])
    with pytest.raises(ValueError, match="look ahead"):
        fit.rolling_forecast(frame, 2)


@slow
def test_a_file_of_format_version_4_still_opens():
    """It holds `with_every_option().live(market()[:150])`."""
    live = jxr.load(Path(__file__).with_name("version_4.npz"))
    live.update(market()[150:])
    np.testing.assert_allclose(live.log_likelihood, live.fit.log_likelihood)


@slow
def test_a_live_spell_may_outlast_the_first_range_of_ages():
    frame = pd.DataFrame({"x": np.r_[np.full(5, 3.0), np.full(700, -3.0), 3.1]})
    fit = jxr.from_parameters(frame, jxr.hsmm(2, "poisson"), {"means": [-3, 3], "variances": 1, "rates": 3})
    np.testing.assert_allclose(fit.live(frame).log_likelihood, fit.log_likelihood)


@slow
def test_fixed_and_tied_parameters_hold_and_the_rest_is_a_maximum():
    x, fixed = FRAME[["x"]], {"means": [3.5, np.nan], "transition_probs": [[0.9, 0.1], [np.nan] * 2]}
    fit = jxr.fit(x, jxr.hmm(2, fixed=fixed, tied="variances"), prior=None, tol=1e-12)
    params = fit.params
    np.testing.assert_allclose([params["means"][0, 0], params["transition_probs"][0, 0]], [3.5, 0.9])
    weights = fit.smooth(x).to_numpy()
    pooled = np.sum(weights * (x.to_numpy() - params["means"].T) ** 2) / 300
    np.testing.assert_allclose(params["variances"], pooled, 1e-5)
    assert fit.parameter_count == 3


@slow
def test_a_left_to_right_chain_finds_change_points():
    rng = np.random.default_rng(0)
    path = np.repeat([0, 1, 2], [100, 60, 140])
    x = rng.normal(np.take([4, 0, 4], path))
    fit = jxr.fit(x, jxr.hmm([2, 3, 4], allowed="left_to_right"), criterion="bic")
    assert (fit.viterbi(x) != path).sum() <= 2
    assert not np.tril(fit.transitions, -1).any()


@slow
def test_known_regimes_name_the_regimes():
    labels = pd.Series(np.where(FRAME["x"] > 0, "boom", "slump"), FRAME.index).where(np.arange(300) % 15 == 0)
    fit = jxr.fit(FRAME.assign(phase=labels), jxr.hmm(2, known="phase"))
    assert (fit.smooth(FRAME)[0] > 0.5).eq(FRAME["x"] > 0).mean() > 0.98
    wrong = FRAME.assign(phase=labels.map({"boom": "slump", "slump": "boom"}))
    np.testing.assert_allclose(fit.smooth(wrong)[0][labels == "boom"], 0)
    assert "boom is regime 0" in fit.summary()


def test_a_fit_goes_on_from_an_earlier_one():
    earlier, fresh = jxr.fit(FRAME[:250], jxr.hmm(2)), jxr.fit(FRAME, jxr.hmm(2))
    first = jxr.fit(FRAME, jxr.hmm(2), start=earlier, max_iter=0)
    np.testing.assert_allclose(first.log_likelihood, earlier.score(FRAME))
    np.testing.assert_allclose(
        jxr.fit(FRAME, jxr.hmm(2), start=earlier).log_likelihood, fresh.log_likelihood, 1e-6
    )


def test_walking_forward_never_looks_ahead():
    changed = FRAME.mask(FRAME.index.to_series() >= FRAME.index[220], 3 * FRAME + 1, axis=0)
    one, other = (jxr.walk_forward(data, jxr.hmm(2), train=150, step=60) for data in (FRAME, changed))
    assert one.filter().index.equals(FRAME.index[150:])
    for method in (jxr.WalkForward.filter, jxr.WalkForward.log_predictive):
        assert method(one)[:70].equals(method(other)[:70])
        assert not method(one)[70:].equals(method(other)[70:])
    second = jxr.fit(FRAME[:210], jxr.hmm(2)).log_predictive(FRAME[:270])[210:]
    np.testing.assert_allclose(one.log_predictive()[60:120], second)


@slow
def test_a_posterior_keeps_restrictions_and_agrees_with_the_standard_errors():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": 10 + rng.laplace(6 * sticky_path(rng, 300), 1.5)})
    posterior = jxr.posterior(data, jxr.hmm(2, emission=dist.Logistic(0.0, 1.0), tied="scale"), chains=2)
    np.testing.assert_array_equal(*np.moveaxis(posterior.draws["scale"], 2, 0))
    errors = posterior.fit.estimates(data)["standard_error"]
    np.testing.assert_allclose(posterior.estimates["sd"], errors, rtol=0.2)
    ahead = posterior.forecast(data, quantiles=[0.5])["y"]
    np.testing.assert_allclose(
        ahead["50%"], posterior.fit.forecast(data, quantiles=[0.5])["y"]["50%"], atol=0.1
    )
