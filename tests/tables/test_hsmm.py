import functools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxregime as jxr
from tests.examples import dated, poster_frame, two_means, two_networks

slow = pytest.mark.slow
POISSON = jxr.hsmm(2, "poisson")


@functools.cache
def poster_fit():
    frame, path = poster_frame(rows=760)
    return frame, path, jxr.fit(frame, POISSON)


@pytest.mark.slow
def test_a_fit_finds_the_regimes_and_their_durations():
    frame, path, fit = poster_fit()
    assert fit.converged
    assert (fit.viterbi(frame) == path).mean() > 0.93
    np.testing.assert_allclose(fit.durations["mean"], [11, 31], rtol=0.2)
    rates = fit.parameters.duration.rates
    np.testing.assert_array_equal(fit.durations["90%"], 1 + stats.poisson(rates).ppf(0.9))
    np.testing.assert_allclose(fit.log_predictive(frame).sum(), fit.log_likelihood)
    assert "Durations, in rows" in fit.summary()


@pytest.mark.slow
def test_the_remaining_duration_is_calibrated_and_never_looks_ahead():
    *_, fit = poster_fit()
    frame, path = poster_frame(seed=1, rows=760)
    remaining = fit.remaining_duration(frame)
    truth = np.array([np.argmax(path[row:] != path[row]) - 1 for row in range(700)])
    assert 0.7 < ((remaining["10%"][:700] <= truth) & (truth <= remaining["90%"][:700])).mean() < 0.95
    changed = frame.copy()
    changed.iloc[-5:] += 10
    for method in (fit.remaining_duration, fit.filter):
        pd.testing.assert_frame_equal(method(changed)[:-5], method(frame)[:-5], check_exact=True)


def test_units_do_not_matter():
    frame, _, fit = poster_fit()
    for changed in (frame / 100, frame + 1e6):
        np.testing.assert_allclose(jxr.fit(changed, POISSON).smooth(changed), fit.smooth(frame), atol=1e-6)


def test_a_short_fit_says_that_it_has_not_converged():
    fit = jxr.fit(poster_fit()[0], POISSON, max_iter=2, restarts=10)
    assert (fit.converged, fit.iterations) == (False, 2)
    assert fit.starts["first_objective"].nunique() > 5


def test_an_unknown_law_is_refused():
    with pytest.raises(ValueError, match="Unknown duration 'gamma'"):
        jxr.hsmm(2, "gamma")


@slow
def test_an_hmm_has_geometric_remaining_durations():
    frame = two_means()
    fit = jxr.fit(frame, jxr.hmm(2))
    stay, filtered = np.diag(fit.transitions), fit.filter(frame).to_numpy()
    remaining = fit.remaining_duration(frame, quantiles=[0.25], steps=2)
    assert list(remaining) == ["mean", "25%", 0, 1]
    np.testing.assert_allclose(remaining["mean"], filtered @ (stay / (1 - stay)))
    np.testing.assert_allclose(remaining[1], filtered @ (stay * (1 - stay)))


@slow
@pytest.mark.parametrize("z", [None, "z"])
def test_geometric_durations_reach_the_markov_models_maximum(z):
    rng = np.random.default_rng(0)
    level, path = rng.integers(0, 2, 600), [0]
    for row in range(599):
        path.append(path[-1] ^ (rng.random() < [0.03, 0.2][level[row]]))
    frame = dated({"y": rng.normal(3 * np.array(path)), "z": level})
    specs = (jxr.hsmm(2, "geometric", z=z), jxr.sdo_hmm(2, z) if z else jxr.hmm(2))
    ours, markov = (jxr.fit(frame, spec, prior=None, tol=1e-12) for spec in specs)
    np.testing.assert_allclose(ours.log_likelihood, markov.log_likelihood, atol=1e-6)
    np.testing.assert_allclose(ours.forecast(frame, 3), markov.forecast(frame, 3), atol=1e-4)


@slow
def test_outliers_constant_stretches_and_one_regime():
    noise = np.random.default_rng(0).normal(size=50)
    outlier = jxr.fit(np.append(noise, 1000), POISSON)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outlier.parameters))
    assert "nearly empty" in outlier.summary()
    assert jxr.fit(np.append(np.zeros(30), noise[:30]), POISSON).marginals[0]["sd"].min() > 0.01
    single = jxr.fit(noise, jxr.hsmm(1, "poisson"), prior=None)
    np.testing.assert_allclose(
        single.log_likelihood, stats.norm.logpdf(noise, noise.mean(), noise.std()).sum()
    )
    assert np.isinf(single.remaining_duration(noise)).all(axis=None)


@slow
def test_a_fit_with_a_spell_far_longer_than_the_rest():
    path = np.repeat([0, 1] * 8 + [0, 1, 0], [20] * 16 + [400, 20, 20])
    y = np.random.default_rng(0).normal(40 * path)
    fit = jxr.fit(y, POISSON)
    assert fit.converged
    np.testing.assert_array_equal(fit.viterbi(y), path)
    np.testing.assert_allclose(fit.trace[-1], fit.log_likelihood, atol=2)


@slow
def test_the_number_of_regimes_is_chosen_and_padding_changes_nothing():
    frame = poster_frame(rows=380, means=(-3, 3))[0]
    chosen = jxr.fit(frame, jxr.hsmm(range(1, 4), "poisson"), criterion="bic", tol=1e-11)
    assert chosen.selection["parameters"].tolist() == [2, 6, 12]
    np.testing.assert_allclose(
        chosen.smooth(frame), jxr.fit(frame, POISSON, tol=1e-11).smooth(frame), atol=1e-4
    )


@slow
@pytest.mark.parametrize("law", ["negative_binomial", "table"])
def test_a_gbn_hmm_with_durations_and_gaps_is_saved_whole(law, tmp_path):
    frame = two_networks().astype(float).mask(np.random.default_rng(0).random((600, 3)) < 0.02)
    fit = jxr.fit(frame, jxr.gbn_hmm(2, z="a", duration=law))
    assert {frozenset(*graph.edges) for graph in fit.graphs} == {frozenset("ab"), frozenset("ac")}
    fit.save(tmp_path / "fit")
    loaded = jxr.load(tmp_path / "fit")
    assert loaded.summary() == fit.summary()
    assert loaded.simulate(50).equals(fit.simulate(50))


@pytest.mark.parametrize(
    ("apart", "y", "truth"), [(20, [20, 20, 20], -205.059401), (60, [0, 60, 0, 0, 0], -1805.016135)]
)
@slow
def test_a_regime_that_underflows_and_one_that_never_ends(apart, y, truth):
    model = jxr.RegimeModel(
        jxr.FixedStart([1, 0]),
        jxr.ConstantTransition([[0, 1], [0, 1]]),
        jxr.DiagonalGaussian([[0], [apart]], [[1], [1]]),
        jxr.NegativeBinomial([9, 1], [1, 1]),
    )
    result = jxr.smooth_regimes(model, jxr.make_series(model, y))
    np.testing.assert_allclose(result.log_likelihood, truth, rtol=1e-6)
    np.testing.assert_allclose(result.smoothed.sum(axis=1), 1, rtol=1e-6)
