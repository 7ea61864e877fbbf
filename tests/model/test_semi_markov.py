import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import jaxregime as jxr
from jaxregime.kernels.semi_markov import forward
from jaxregime.kernels.semi_markov.hazards import log_hazards, log_occupancy
from jaxregime.parts.supports import constrain, unconstrain
from tests.enumeration import all_paths, duration_law, marginals, spell_path_probabilities
from tests.examples import random_model, two_normals, with_durations

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow


def small_case(kind, law, regimes, gaps, **options):
    rng = np.random.default_rng(regimes + len(law))
    model = with_durations(rng, random_model(rng, kind, regimes, (2, 2), max_parents=1), law, **options)
    levels = rng.integers(0, 2, (5, 2))
    if gaps:
        levels[1, 1] = levels[3] = levels[4, 1] = -1
    return model, levels


CASES = [
    pytest.param("hmm", "poisson", 3, False, {"stationary": True}, id="poisson"),
    pytest.param("gbn", "negative_binomial", 3, True, {}, id="gbn with gaps"),
    pytest.param("sdo", "table", 2, False, {}, id="table with Z"),
    pytest.param("multi", "geometric", 3, True, {"stationary": True}, marks=slow, id="geometric"),
    pytest.param("gbn", "poisson", 3, False, {"censored": False}, marks=slow, id="fresh start"),
]


@pytest.mark.parametrize(("kind", "law", "regimes", "gaps", "options"), CASES)
def test_inference_matches_enumeration(kind, law, regimes, gaps, options):
    model, levels = small_case(kind, law, regimes, gaps, **options)
    series, (paths, probs) = jxr.make_series(model, levels=levels), spell_path_probabilities(model, levels)
    result = jxr.smooth_regimes(model, series)
    np.testing.assert_allclose(result.log_likelihood, np.log(probs.sum()), atol=1e-9)
    np.testing.assert_allclose(result.smoothed, marginals(paths, probs), atol=1e-9)
    np.testing.assert_allclose(
        result.filtered[2], marginals(*spell_path_probabilities(model, levels[:3]))[-1], atol=1e-9
    )
    moves = np.zeros((regimes, regimes))
    np.add.at(moves, (paths[:, :-1], paths[:, 1:]), probs[:, None] / probs.sum())
    np.testing.assert_allclose(result.moves.reshape(-1, regimes, regimes).sum(0), moves, atol=1e-9)
    np.testing.assert_array_equal(jxr.viterbi(model, series), paths[probs.argmax()])


@slow
@pytest.mark.parametrize(("kind", "law", "regimes", "gaps", "options"), CASES)
def test_derivatives_paths_and_forecasts_match_enumeration(kind, law, regimes, gaps, options):
    model, levels = small_case(kind, law, regimes, gaps, **options)
    series, (paths, probs) = jxr.make_series(model, levels=levels), spell_path_probabilities(model, levels)
    free, rng = unconstrain(model), np.random.default_rng(0)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), free)

    def moved(by):
        return constrain(model, jax.tree.map(lambda x, d: x + by * d, free, direction))

    truth = [np.log(spell_path_probabilities(moved(by), levels)[1].sum()) for by in (-1e-4, 0, 1e-4)]
    slope = jax.grad(lambda by: jxr.log_likelihood(moved(by), series))
    np.testing.assert_allclose(jax.jit(slope)(0.0), (truth[2] - truth[0]) / 2e-4, atol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.grad(slope))(0.0), np.diff(truth, 2)[0] / 1e-8, atol=1e-3)

    keys = jax.random.split(jax.random.key(0), 4000)
    drawn = np.asarray(jax.jit(jax.vmap(lambda key: jxr.sample_path(model, series, key)))(keys))
    counts = np.bincount(drawn @ regimes ** np.arange(5)[::-1], minlength=len(paths))
    assert stats.binom.sf(counts - 1, 4000, probs / probs.sum()).min() > 1e-3 / len(paths)

    # The future is rows that are all gaps.
    paths, probs = spell_path_probabilities(model, np.vstack([levels[:3], np.full((3, 2), -1)]))
    np.testing.assert_allclose(
        jxr.forecast(model, series, 3, 2).regimes, marginals(paths, probs)[3:], atol=1e-8
    )
    more = np.cumprod(paths[:, 3:] == paths[:, 2:3], axis=1).sum(axis=1)
    remaining = jxr.remaining_duration(model, series, steps=300)
    np.testing.assert_allclose(remaining.probs[2, :3], np.bincount(more, probs)[:3] / probs.sum(), atol=1e-8)
    np.testing.assert_allclose(remaining.mean, remaining.probs @ np.arange(300), rtol=1e-5)
    below = np.cumsum(remaining.probs, axis=1)[:, None] < np.array([0.1, 0.5, 0.9])[:, None]
    np.testing.assert_array_equal(remaining.quantiles, below.sum(axis=-1))


@eqx.filter_jit
def hazards_and_mean(duration):
    log_odds = duration.log_odds(40)
    return log_hazards(log_odds)[1], jnp.exp(log_occupancy(log_odds)).sum(axis=1)


@given(st.floats(-4, 7), st.none() | st.floats(-3, 8))
def test_hazards_match_scipy(log_rate, log_shape):
    rates = np.exp([log_rate])
    duration = jxr.Poisson(rates) if log_shape is None else jxr.NegativeBinomial(rates, np.exp([log_shape]))
    (log_hazard, mean), (exactly, at_least) = hazards_and_mean(duration), duration_law(duration, 39)
    known = (exactly > 1e-280) & (at_least > 1e-280)
    np.testing.assert_allclose(
        np.asarray(log_hazard)[:, :-1][known], np.log(exactly[known] / at_least[known]), atol=1e-5
    )
    np.testing.assert_allclose(mean, 1 + rates, rtol=1e-9)


def test_a_self_transition_is_refused():
    model = two_normals(jxr.Poisson([3, 4]))
    with pytest.raises(ValueError, match="Regime 1 has a self-transition"):
        jxr.RegimeModel(
            model.initial, jxr.ConstantTransition([[0, 1], [0.9, 0.1]]), model.emission, model.duration
        )


def test_a_regime_that_cannot_emit_a_symbol():
    model = jxr.RegimeModel(
        jxr.FixedStart([0.5, 0.5]),
        jxr.ConstantTransition([[0, 1], [1, 0]]),
        jxr.Categorical([[[0.5, 0.5, 0]], [[0.2, 0.3, 0.5]]]),
        jxr.DurationTable.from_probs([[0.2, 0, 0.8], [0.5, 0.5, 0]]),
    )
    levels = np.array([0, 2, 2, 1, 0, 1, 2])[:, None]
    result, (paths, probs) = (
        jxr.smooth_regimes(model, jxr.make_series(model, levels=levels)),
        spell_path_probabilities(model, levels),
    )
    np.testing.assert_allclose(result.log_likelihood, np.log(probs.sum()))
    np.testing.assert_allclose(result.smoothed, marginals(paths, probs), atol=1e-12)
    impossible = jxr.make_series(model, levels=np.full((7, 1), 2))
    assert jxr.smooth_regimes(model, impossible).log_likelihood == -np.inf


def by_segments(rates, densities):
    """The log likelihood of two alternating regimes with Poisson durations, as a sum over segments."""
    rows, law = len(densities), stats.poisson(np.array(rates))
    exactly = law.logpmf(np.arange(2000)[:, None])
    at_least = np.logaddexp.accumulate(exactly[::-1])[::-1]
    first, whole = (
        x - np.log(2 + sum(rates)) for x in (at_least, np.logaddexp.accumulate(at_least[::-1])[::-1])
    )
    total, ends = np.vstack([[0, 0], np.cumsum(densities, axis=0)]), np.zeros((rows + 1, 2))
    for end in range(1, rows + 1):
        begins, (spell, opening) = np.arange(1, end), (at_least, whole) if end == rows else (exactly, first)
        later = ends[begins, ::-1] + spell[end - begins - 1] + total[end] - total[begins]
        ends[end] = logsumexp(np.vstack([opening[end - 1] + total[end], later]), axis=0)
    return logsumexp(ends[-1])


def long_spell(apart):
    path = np.repeat([0, 1, 0, 1, 0], [15, 20, 400, 25, 10])
    y = np.random.default_rng(0).normal(apart * path)
    model = two_normals(jxr.Poisson([20, 20]), (0.0, apart), (1.0, 1.0))
    return model, y, by_segments([20, 20], stats.norm.logpdf(y[:, None], [0, apart]))


@slow
def test_a_spell_of_400_rows_where_20_are_usual_needs_no_cap():
    model, y, truth = long_spell(30.0)
    series = jxr.make_series(model, y)
    np.testing.assert_allclose(jxr.log_likelihood(model, series), truth, rtol=1e-11)
    np.testing.assert_allclose(jax.jit(jxr.log_likelihood)(model, series), truth, rtol=1e-11)
    assert not jxr.ages_bind(model, series)
    assert jax.jit(jxr.ages_bind)(model.replace(duration=jxr.Poisson([20, 20], ages=128)), series)


@slow
@pytest.mark.parametrize("apart", [1.0, 8.0, 12.0, 30.0])
def test_underflow_changes_nothing_in_float32(apart):
    *_, y, truth = long_spell(apart)
    with jax.enable_x64(False):
        model = long_spell(apart)[0]
        result = jxr.smooth_regimes(model, jxr.make_series(model, y))
    assert result.smoothed.dtype == np.float32
    np.testing.assert_allclose(result.log_likelihood, truth, rtol=2e-5)
    np.testing.assert_allclose(result.smoothed.sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("kind", ["hmm", pytest.param("sdo", marks=slow)])
def test_geometric_durations_are_the_markov_model(kind):
    rng = np.random.default_rng(0)
    markov = random_model(rng, kind, 3)
    if kind == "hmm":
        markov = markov.replace(initial=jxr.StationaryStart())
    probs = np.asarray(markov.transition.probs)
    stay = np.diagonal(probs, axis1=-2, axis2=-1)
    odds = stay / (1 - stay)
    duration = jxr.Geometric(odds) if kind == "hmm" else jxr.Geometric(np.ones(3), shifts=-np.log(odds).T)
    jumps = markov.transition.replace(probs=jnp.asarray(probs * (1 - np.eye(3)) / (1 - stay[..., None])))
    model = jxr.RegimeModel(markov.initial, jumps, markov.emission, duration)
    levels = np.where(rng.random((80, 3)) < 0.1, -1, rng.integers(0, 2, (80, 3)))
    series = jxr.make_series(model, levels=levels, first=np.arange(80) == 30, length=90)
    for ours, theirs in zip(*(jxr.smooth_regimes(m, series)[::2] for m in (model, markov)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)
    np.testing.assert_array_equal(jxr.viterbi(model, series)[:80], jxr.viterbi(markov, series)[:80])


@slow
def test_blocks_series_and_padding_change_nothing(monkeypatch):
    model = two_normals(jxr.NegativeBinomial([5, 12], [3, 2], ages=16))
    y = np.random.default_rng(0).normal(size=100)
    parts = [jxr.make_series(model, part) for part in (y[:50], y[50:])]
    alone = [(jxr.smooth_regimes(model, s), jxr.viterbi(model, s), jxr.forecast(model, s, 2)) for s in parts]
    monkeypatch.setattr(forward, "_CELLS_IN_BLOCK", 1)
    both = jxr.make_series(model, y, first=np.arange(100) == 50, length=107)
    result = jxr.smooth_regimes(model, both)
    np.testing.assert_allclose(
        result.smoothed[:100], np.vstack([each[0].smoothed for each in alone]), atol=1e-12
    )
    np.testing.assert_allclose(result.log_likelihood, sum(each[0].log_likelihood for each in alone))
    np.testing.assert_array_equal(jxr.viterbi(model, both)[:100], np.hstack([each[1] for each in alone]))
    np.testing.assert_allclose(
        jxr.forecast(model, both, 2, [49, 99]).means, [each[2].means for each in alone]
    )
    keys = jax.random.split(jax.random.key(0), 3000)
    drawn = jax.vmap(lambda key: jxr.sample_path(model, both, key))(keys)
    np.testing.assert_allclose(drawn.mean(axis=0)[:100], result.smoothed[:100, 1], atol=0.04)


@slow
def test_a_million_rows_in_float32():
    y = np.random.default_rng(0).normal(size=10**6).astype(np.float32)
    with jax.enable_x64(False):
        model = two_normals(jxr.Poisson([10, 30]), (0.0, 0.0), (1.0, 1.0))
        result = jxr.smooth_regimes(model, jxr.make_series(model, y))
    np.testing.assert_allclose(result.log_likelihood, stats.norm.logpdf(y.astype(float)).sum(), rtol=1e-6)
    np.testing.assert_allclose(result.smoothed[:, 0], 11 / 42, atol=1e-4)


@pytest.mark.parametrize("kind", ["hmm", pytest.param("sdo", marks=slow)])
def test_simulated_series_have_the_models_probabilities(kind):
    rng = np.random.default_rng(1)
    model = with_durations(rng, random_model(rng, kind, 3, (1, 2)), "poisson")
    regimes, series = jax.device_get(
        jxr.simulate(model, jax.random.key(0), 60_000, np.arange(60_000) % 3 == 0)
    )
    cells = np.hstack([series.levels[:, 1].reshape(-1, 3), regimes.reshape(-1, 3)])
    counts = np.bincount(np.ravel_multi_index(cells.T, (2, 2, 2, 3, 3, 3)), minlength=216)
    probs = np.hstack(
        [spell_path_probabilities(model, np.column_stack([0 * z, z]))[1] for z in all_paths(2, 3)]
    )
    assert stats.binom.sf(counts - 1, 20_000, probs).min() > 1e-3 / 216
