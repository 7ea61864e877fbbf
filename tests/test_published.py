"""Figures that other programs published, on data that `JAXREGIME_DATA` points to."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxregime as jxr


def test_seqhmm_life_courses(data_folder, x64):
    """2,000 series of three categorical columns, under a left-to-right model with five regimes."""
    lives = pd.read_csv(data_folder / "classic/biofam3c.csv")
    published = pd.read_csv(data_folder / "classic/biofam3c_seqhmm_fit.csv").groupby("table")
    probs, levels = np.zeros((5, 3, 3)), []
    for position, name in enumerate(["married", "children", "left"]):
        table = published.get_group(name).pivot(index="state", columns="outcome", values="prob")
        probs[:, position, : table.shape[1]] = table
        levels.append(table.columns.get_indexer(lives[name]))
    model = jxr.RegimeModel(
        jxr.FreeStart(published.get_group("initial")["prob"].to_numpy()),
        jxr.ConstantTransition(published.get_group("transition")["prob"].to_numpy().reshape(5, 5)),
        jxr.Categorical(probs, [3, 2, 2]),
    )
    series = jxr.make_series(
        model, levels=np.stack(levels, axis=1), first=~lives["id"].duplicated().to_numpy()
    )
    np.testing.assert_allclose(jxr.log_likelihood(model, series), -14245.0023, atol=1e-3)
    np.testing.assert_allclose(jxr.em(model, series, prior=None).log_likelihood, -14245.0023, atol=1e-3)


def classic(folder, name):
    return pd.read_csv(folder / f"classic/{name}.csv")


def maximum(data, spec, **options):
    return jxr.fit(data, spec, prior=None, **options)


def agrees_with_statsmodels(fit, data, peer, names):
    """`names` are ours for the peer's parameters, at which it is evaluated. They must be its maximum too."""
    table = fit.estimates(data).loc[names]
    theirs = peer.smooth(table["estimate"].to_numpy(), cov_type="approx")
    np.testing.assert_allclose(fit.log_likelihood, theirs.llf, atol=1e-8)
    np.testing.assert_allclose(
        fit.filter(data)[-peer.nobs :], theirs.filtered_marginal_probabilities, atol=1e-8
    )
    np.testing.assert_allclose(
        fit.smooth(data)[-peer.nobs :], theirs.smoothed_marginal_probabilities, atol=1e-8
    )
    np.testing.assert_allclose(table["standard_error"], theirs.bse, rtol=1e-3)
    np.testing.assert_allclose([fit.aic, fit.bic], [theirs.aic, theirs.bic])
    np.testing.assert_allclose(fit.durations["mean"], theirs.expected_durations)


MOVES = ["transition_probs[0, 0]", "transition_probs[1, 0]"]
HAMILTON = {"lags": 4, "mean_adjusted": True, "tied": ["ar", "variances"]}


@pytest.mark.slow
def test_hamiltons_gnp(data_folder):
    from statsmodels.tsa.api import MarkovAutoregression

    table, spec = classic(data_folder, "hamilton_gnp"), jxr.hmm(2, **HAMILTON)
    data = table[["rgnp"]]
    published = {
        "transition_probs": [[0.754673, 0.245327], [0.095915, 0.904085]],
        "means": [-0.358811, 1.163516],
        "variances": np.exp(-0.262658) ** 2,
        "ar": [[0.013486, -0.057521, -0.246983, -0.212923]],
    }
    given = jxr.from_parameters(data, spec, published)
    np.testing.assert_allclose(given.log_likelihood, -181.26339, atol=1e-3)
    np.testing.assert_allclose(given.filter(data)[1][4:], table["ar4_filtered"][4:], atol=1e-5)
    np.testing.assert_allclose(given.smooth(data)[1][4:], table["ar4_smoothed"][4:], atol=1e-5)
    fit = maximum(data, spec)
    np.testing.assert_allclose(fit.log_likelihood, -181.26339, atol=1e-3)
    peer = MarkovAutoregression(data.to_numpy(), 2, order=4, switching_ar=False)
    names = [
        *MOVES,
        "means[0, 0]",
        "means[1, 0]",
        "covariances[0, 0, 0]",
        *(f"ar[0, {p}, 0, 0]" for p in range(4)),
    ]
    agrees_with_statsmodels(fit, data, peer, names)


@pytest.mark.slow
def test_filardos_leading_indicator(data_folder):
    table = classic(data_folder, "filardo")
    data = table[["dlip", "dmdlleading"]].assign(dlip=table["dlip"][1:])
    spec = jxr.hmm(2, **HAMILTON, covariates="dmdlleading", initial="stationary")
    published = {
        "transition_probs": expit([[4.35941747, -4.35941747], [-1.6493936, 1.6493936]]),
        "slopes": [[0, -1.7702123], [0.9945672, 0]],
        "means": [0.517298, -0.865888],
        "variances": np.exp(-0.362469) ** 2,
        "ar": [[0.189474, 0.079344, 0.110944, 0.122251]],
    }
    np.testing.assert_allclose(
        jxr.from_parameters(data, spec, published).log_likelihood, -586.5718, atol=1e-3
    )
    np.testing.assert_allclose(maximum(data, spec).log_likelihood, -586.5718, atol=1e-3)


@pytest.mark.slow
def test_the_federal_funds_rate(data_folder):
    from statsmodels.tsa.api import MarkovRegression

    table, stata = classic(data_folder, "fedfunds"), classic(data_folder, "fedfunds_stata_predictions")
    rate, data = table["fedfunds"], table[["fedfunds", "ogap", "inf"]]
    fit = maximum(rate, jxr.hmm(2, tied="variances"))
    np.testing.assert_allclose(fit.log_likelihood, -508.63592, atol=1e-3)
    np.testing.assert_allclose(fit.smooth(rate)[0], stata["const_sm1"], atol=1e-3)
    names = [*MOVES, "means[0, 0]", "means[1, 0]", "variances[0, 0]"]
    agrees_with_statsmodels(fit, rate, MarkovRegression(rate.to_numpy(), 2), names)
    np.testing.assert_allclose(
        maximum(rate, jxr.hmm(2, lags=1, tied="variances")).log_likelihood, -264.71069, atol=1e-3
    )

    fit = maximum(data, jxr.hmm(2, lags=1, regressors=["ogap", "inf"], tied="variances"))
    np.testing.assert_allclose(fit.log_likelihood, -229.25614, atol=1e-3)
    peer = MarkovRegression(rate[4:].to_numpy(), 2, exog=np.c_[rate.shift(), table[["ogap", "inf"]]][4:])
    slopes = ["intercepts[{}, 0]", "ar[{}, 0, 0, 0]", "coefficients[{}, 0, 0]", "coefficients[{}, 0, 1]"]
    names = [*MOVES, *(name.format(regime) for name in slopes for regime in (0, 1)), "covariances[0, 0, 0]"]
    agrees_with_statsmodels(fit, data, peer, names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("initial", "published"), [(None, [-342.3183, -329.4603]), ("free", [-341.8787, -328.5275])]
)
def test_zucchinis_earthquakes(data_folder, initial, published):
    spec = jxr.hmm([2, 3], emission="poisson", initial=initial)
    fit = maximum(classic(data_folder, "earthquakes")["count"], spec, criterion="aic")
    np.testing.assert_allclose(fit.selection["log_likelihood"], published, atol=1e-3)


@pytest.mark.slow
def test_depmixs_response_times(data_folder):
    table = classic(data_folder, "speed")
    published = {
        "initial_probs": [0, 1],
        "transition_probs": [[0.899, 0.101], [0.084, 0.916]],
        "means": [5.52, 6.39],
        "variances": [0.202**2, 0.24**2],
        "emission_probs": [[[0.528, 0.472]], [[0.902, 0.098]]],
    }
    spec = jxr.hmm(2, emission={"corr": "bernoulli"})
    given = jxr.from_parameters(table[["series", "rt", "corr"]], spec, published, sequence="series")
    np.testing.assert_allclose(given.log_likelihood, -296.115107, atol=1e-3)
    fit = maximum(table.drop(columns="prev"), jxr.hmm(2, covariates="Pacc"), sequence="series")
    np.testing.assert_allclose(fit.log_likelihood, -248.972219, atol=1e-3)


@pytest.mark.slow
def test_movehmms_elk(data_folder):
    elk = classic(data_folder, "elk_steps")
    elk["dist_water_std"] = elk.groupby("ID")["dist_water_std"].shift(-1)
    spec = jxr.hmm(
        2, emission={"step": "zero_inflated_gamma", "angle": "von_mises"}, covariates="dist_water_std"
    )
    assert -1887.4751 <= maximum(elk, spec, sequence="ID").log_likelihood < -1887


@pytest.mark.slow
def test_seqhmms_fit_is_the_maximum_given_its_zeros(data_folder):
    lives = classic(data_folder, "biofam3c").drop(columns="age")
    published = classic(data_folder, "biofam3c_seqhmm_fit").groupby("table")
    free = np.zeros((5, 3, 3), bool)
    for position, name in enumerate(["married", "children", "left"]):
        table = published.get_group(name).pivot(index="state", columns="outcome", values="prob")
        free[:, position, : table.shape[1]] = table > 0
    zeros = {"emission_probs": free, "initial_probs": published.get_group("initial")["prob"] > 0}
    spec = jxr.hmm(
        5,
        allowed=published.get_group("transition")["prob"].to_numpy().reshape(5, 5) > 0,
        fixed={name: np.where(cells, np.nan, 0) for name, cells in zeros.items()},
    )
    fit = maximum(lives, spec, sequence="id")
    np.testing.assert_allclose(fit.log_likelihood, -14245.0023, atol=1e-3)
    assert fit.parameter_count == 16

    # seqHMM's BIC also counts the probabilities that came out as zero.
    plain = jxr.fit(lives, jxr.hmm(5, allowed="left_to_right"), sequence="id", restarts=1, max_iter=0)
    np.testing.assert_allclose(
        plain.bic + 2 * (plain.log_likelihood - fit.log_likelihood), 28842.7, atol=0.05
    )
