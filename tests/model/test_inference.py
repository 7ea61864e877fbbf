import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hmmlearn import hmm
from jax.flatten_util import ravel_pytree
from scipy import stats

import jaxregime as jxr
from jaxregime.model.markov import predicted_states
from jaxregime.parts.supports import constrain, unconstrain
from tests.enumeration import enumerate_chain, marginals, path_probabilities
from tests.examples import KINDS, random_gaussian, random_model, with_gaps

pytestmark = pytest.mark.usefixtures("x64")

COMPLETE = np.array([[0, 2, 1], [1, 0, 0], [1, 1, 1], [0, 2, 0], [1, 0, 1]])
# A missing Z, a whole row, another cell, and Z again in the last row.
GAPPY = np.array([[0, -1, 1], [1, 0, 0], [-1, -1, -1], [-1, 2, 0], [1, -1, 1]])


@pytest.mark.parametrize("levels", [COMPLETE, GAPPY], ids=["complete", "gaps"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_four_models_match_enumeration(kind, levels):
    for seed in range(3):
        model = random_model(np.random.default_rng(seed), kind, regimes=3)
        series = jxr.make_series(model, levels=levels)
        paths, weights = path_probabilities(model, levels)
        np.testing.assert_allclose(jxr.log_likelihood(model, series), np.log(weights.sum()), rtol=1e-12)
        np.testing.assert_allclose(
            jxr.smooth_regimes(model, series).smoothed, marginals(paths, weights), atol=1e-12
        )
        np.testing.assert_array_equal(jxr.viterbi(model, series), paths[weights.argmax()])
        filtered = marginals(*path_probabilities(model, levels[:4]))[-1]
        np.testing.assert_allclose(jxr.filter_regimes(model, series).filtered[3], filtered, atol=1e-12)

    def gradient(function):
        return ravel_pytree(
            jax.jit(jax.grad(lambda free: function(constrain(model, free))))(unconstrain(model))
        )[0]

    expected = gradient(lambda changed: jnp.log(path_probabilities(changed, levels)[1].sum()))
    np.testing.assert_allclose(
        gradient(lambda changed: jxr.log_likelihood(changed, series)), expected, atol=1e-11
    )


def test_sampled_paths_follow_the_posterior():
    model = random_model(np.random.default_rng(0), "gbn")
    series = jxr.make_series(model, levels=GAPPY)
    _, weights = path_probabilities(model, GAPPY)
    draws = jax.vmap(jxr.sample_path, (None, None, 0))(
        model, series, jax.random.split(jax.random.key(0), 40_000)
    )
    shares = np.bincount(np.asarray(draws) @ 2 ** np.arange(5)[::-1], minlength=32) / len(draws)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=4 * 0.5 / 200)


def test_z_drives_the_move_out_of_its_row():
    stay_or_switch = jxr.DrivenTransition([np.eye(2), 1 - np.eye(2)])
    model = jxr.RegimeModel(
        jxr.FixedStart([1, 0]), stay_or_switch, jxr.Categorical([[[0.7, 0.3]], [[0.4, 0.6]]])
    )
    series = jxr.make_series(model, levels=[0, 1, 0])
    np.testing.assert_array_equal(jxr.viterbi(model, series), [0, 0, 1])
    np.testing.assert_allclose(jxr.log_likelihood(model, series), np.log(0.7 * 0.3 * 0.4))


def test_a_gap_keeps_its_row_and_finite_gradients():
    transition = jxr.ConstantTransition([[0.9, 0.1], [0.2, 0.8]])
    model = jxr.RegimeModel(
        jxr.FixedStart([0.5, 0.5]), transition, jxr.DiagonalGaussian([[0], [3]], [[1], [1]])
    )
    value, gradient = jax.value_and_grad(jxr.log_likelihood)(
        model, jxr.make_series(model, [0.5, np.nan, 2.5, 3])
    )
    np.testing.assert_allclose(value, -5.487472, atol=1e-6)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_missing_cells_of_correlated_normals_are_marginalised():
    rng = np.random.default_rng(1)
    model = random_gaussian(rng, columns=3)
    values = rng.normal(size=(6, 3))
    values[[0, 2, 2, 4, 4, 4], [1, 0, 2, 0, 1, 2]] = np.nan

    def density(row, mean, covariance):
        seen = ~np.isnan(row)
        return (
            stats.multivariate_normal.logpdf(row[seen], mean[seen], covariance[seen][:, seen])
            if seen.any()
            else 0
        )

    regimes = list(zip(np.asarray(model.emission.means), np.asarray(model.emission.covariances), strict=True))
    densities = np.array([[density(row, *regime) for regime in regimes] for row in values])
    total, *_ = enumerate_chain(np.log(model.initial.probs), np.log(model.transition.probs), densities)
    value, gradient = jax.value_and_grad(jxr.log_likelihood)(model, jxr.make_series(model, values))
    np.testing.assert_allclose(value, total, rtol=1e-12)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("family", ["diag", "full", "categorical"])
def test_inference_and_em_match_hmmlearn(family):
    rng, lengths = np.random.default_rng(2), [250, 1, 149]
    if family == "categorical":
        model = random_model(rng, "hmm", regimes=3, cardinalities=(5,))
        peer = hmm.CategoricalHMM(3, n_iter=5, tol=-np.inf, init_params="")
        peer.emissionprob_ = np.array(model.emission.probs[:, 0])
    else:
        model = random_gaussian(rng, regimes=3, full=family == "full")
        peer = hmm.GaussianHMM(
            3, family, n_iter=5, tol=-np.inf, init_params="", covars_prior=0, covars_weight=0
        )
        peer.means_, peer.covars_ = map(np.array, jax.tree.leaves(model.emission))
    peer.startprob_, peer.transmat_ = np.array(model.initial.probs), np.array(model.transition.probs)
    drawn = jxr.simulate(model, jax.random.key(0), sum(lengths)).series
    series = jxr.make_series(
        model, drawn.values, drawn.levels, first=np.isin(np.arange(400), np.cumsum(lengths))
    )
    cells = np.array(drawn.levels if family == "categorical" else drawn.values)

    np.testing.assert_allclose(jxr.log_likelihood(model, series), peer.score(cells, lengths), rtol=1e-11)
    np.testing.assert_allclose(
        jxr.smooth_regimes(model, series).smoothed, peer.predict_proba(cells, lengths), atol=1e-9
    )
    np.testing.assert_array_equal(jxr.viterbi(model, series), peer.predict(cells, lengths))
    result = jxr.em(model, series, prior=None, max_iter=5, tol=0)
    np.testing.assert_allclose(
        result.log_likelihood, peer.fit(cells, lengths).score(cells, lengths), rtol=1e-9
    )
    np.testing.assert_allclose(result.model.transition.probs, peer.transmat_, atol=1e-8)


def padded_copy(model):
    """Two regimes become four, and two levels five."""
    network, probs = model.emission, np.zeros((5, 4, 4))
    probs[..., :2] = 0.5
    probs[:2, :2, :2] = model.transition.probs
    tables = np.zeros((4, 3, 5, 5, 5))
    tables[..., :2] = 0.5
    tables[:2, :, :2, :2, :2] = network.tables.reshape(2, 3, 2, 2, 2)
    return jxr.RegimeModel(
        jxr.FreeStart(np.pad(model.initial.probs, (0, 2))),
        jxr.DrivenTransition(probs, 1),
        jxr.Network(
            np.pad(network.adjacency, ((0, 2), (0, 0), (0, 0))), tables.reshape(4, 3, 25, 5), [2, 2, 2]
        ),
    )


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.slow
def test_padding_changes_nothing(share):
    rng = np.random.default_rng(3)
    model = random_model(rng, "gbn", cardinalities=(2, 2, 2))
    levels = with_gaps(rng, jxr.simulate(model, jax.random.key(0), 150).series.levels, share)
    large = padded_copy(model)
    plain = jxr.em(model, jxr.make_series(model, levels=levels), max_iter=8, tol=0)
    padded = jxr.em(large, jxr.make_series(large, levels=levels, length=200), max_iter=8, tol=0)
    np.testing.assert_allclose(padded.trace[1:], plain.trace[1:], rtol=1e-10)
    np.testing.assert_allclose(padded.log_likelihood, plain.log_likelihood, rtol=1e-10)
    np.testing.assert_array_equal(padded.model.emission.adjacency[:2], plain.model.emission.adjacency)


def test_what_padding_rows_hold_is_ignored():
    model = random_gaussian(np.random.default_rng(0), columns=1, full=False)
    plain, padded = (jxr.make_series(model, [0.1, 2.0, -1.0], length=length) for length in (3, 5))
    padded = eqx.tree_at(lambda series: series.values, padded, padded.values.at[3:].set(99))
    fits = [jxr.em(model, series, max_iter=3) for series in (plain, padded)]
    np.testing.assert_allclose(fits[0].trace, fits[1].trace, rtol=1e-12)
    np.testing.assert_array_equal(jxr.viterbi(model, plain), jxr.viterbi(model, padded)[:3])
    np.testing.assert_allclose(jxr.forecast(model, plain).means, jxr.forecast(model, padded).means)


@pytest.mark.parametrize("kind", ["sdo", "gbn"])
@pytest.mark.parametrize("level", [-1, 2, 7])
def test_a_traced_level_out_of_range_is_never_silent(kind, level):
    model = random_model(np.random.default_rng(0), kind)
    score = jax.jit(lambda levels: jxr.log_likelihood(model, jxr.make_series(model, levels=levels)))
    assert np.isnan(score(np.array([[0, 0, 0], [level, 0, 0]])))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: jxr.make_series(m, levels=[[0, 0, 0], [2, 0, 0]]), "Column 0 of levels holds 2 at row 1"),
        (lambda m: jxr.make_series(m, [0, np.inf]), "holds inf at row 1"),
        (lambda m: jxr.log_likelihood(m, jxr.make_series(m, [0.0, 1.0])), r"model has \(0, 3\)"),
        (lambda m: jxr.ConstantTransition([[0.5, 0.6], [0.5, 0.5]]), r"sum to one; got \[0.5, 0.6\]"),
        (lambda m: jxr.RegimeModel(jxr.FixedStart([1.0]), m.transition, m.emission), "2 regimes"),
        (lambda m: jxr.RegimeModel(jxr.StationaryStart(), m.transition, m.emission), "constant transition"),
        (lambda m: jxr.Network([[[0, 1], [1, 0]]], np.full((1, 2, 2, 2), 0.5)), "cycle"),
    ],
)
def test_bad_arrays_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(random_model(np.random.default_rng(0), "gbn"))


@pytest.mark.parametrize("levels", [COMPLETE, GAPPY], ids=["complete", "gaps"])
def test_a_predicted_state_is_that_of_an_empty_row_after_the_earlier_ones(levels):
    model = random_model(np.random.default_rng(0), "gbn", regimes=3)
    twice = jxr.make_series(model, levels=np.tile(levels, (2, 1)), first=np.arange(10) == 5)
    predicted = np.reshape(jax.jit(predicted_states)(model, twice), (2, 5, 3))
    for row in range(5):
        paths, weights = path_probabilities(model, np.vstack([levels[:row], [-1, -1, -1]]))
        expected = np.bincount(paths[:, -1], weights) / weights.sum()
        np.testing.assert_allclose(predicted[:, row], [expected] * 2, atol=1e-12)
