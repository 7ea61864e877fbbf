import functools

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import distributions as dist
from scipy import stats

import jaxregime as jxr
from jaxregime.bayes import chains, review
from jaxregime.model import semi_markov
from jaxregime.model.parameters import parameters
from tests.examples import dated, poster_frame, random_model, sticky_path, two_networks, with_durations

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|draws)")

POISSON = jxr.hsmm(2, "poisson")
FRAME = 100 + poster_frame(rows=380)[0] / 50
SHORT = {"warmup": 200, "draws": 300, "progress": False}


@functools.cache
def sampled(method=None):
    return jxr.posterior(FRAME, POISSON, method=method, **SHORT)


@slow
def test_a_posterior_is_in_the_users_units_and_is_saved_whole(tmp_path):
    posterior = sampled()
    assert posterior.sampler.startswith("PMMH with DiscreteFilter")
    assert {name: x.shape for name, x in posterior.draws.items()} == {
        "transition_probs": (4, 300, 2, 2),
        "means": (4, 300, 2, 1),
        "variances": (4, 300, 2, 1),
        "rates": (4, 300, 2),
    }
    truth = [100 - 1 / 50, 100 + 1 / 50, 4 / 2500, 1 / 2500, 10, 30]
    assert (np.abs(posterior.estimates["mean"] - truth) < 3 * posterior.estimates["sd"]).all()
    assert posterior.regime_probabilities.index.equals(FRAME.index)
    assert posterior.regime_count.to_dict() == {2: 1}
    np.testing.assert_array_equal(posterior.to_arviz().posterior["rates"], posterior.draws["rates"])

    posterior.save(tmp_path / "posterior")
    loaded = jxr.load(tmp_path / "posterior")
    assert loaded.summary() == posterior.summary()
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.draws, posterior.draws))
    pd.testing.assert_frame_equal(loaded.remaining_duration, posterior.remaining_duration, check_freq=False)


@slow
def test_an_interrupted_run_resumes_to_the_same_draws(tmp_path, monkeypatch):
    whole, advance, calls = sampled(), chains.advance, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 14:
            raise KeyboardInterrupt
        return advance(*arguments)

    monkeypatch.setattr(chains, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jxr.posterior(FRAME, POISSON, checkpoint=tmp_path / "run", **SHORT)
    resumed = jxr.posterior(FRAME, POISSON, checkpoint=tmp_path / "run", **SHORT)
    assert len(calls) <= 24  # four chains of five pieces, and the round that was lost
    assert jax.tree.all(jax.tree.map(np.array_equal, resumed.draws, whole.draws))
    assert resumed.remaining_duration.equals(whole.remaining_duration)
    with pytest.raises(ValueError, match="not a checkpoint of this call"):
        jxr.posterior(FRAME, POISSON, checkpoint=tmp_path / "run", seed=1, **SHORT)


@slow
def test_too_few_draws_get_a_plain_warning():
    with pytest.warns(UserWarning, match="independent ones"):
        posterior = jxr.posterior(FRAME, POISSON, **SHORT | {"draws": 20})
    assert "Raise draws" in posterior.summary()


@slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hmc"}, "method must be one of pmmh, nuts, gibbs"),
        ({"draws": 0}, "draws must be a whole number"),
        (
            {"priors": {"sd": dist.Normal()}},
            "no prior for 'sd' to replace. There are means, variances, rates",
        ),
        (
            {"priors": {"rates": dist.Exponential(np.ones(3))}},
            r"'rates' must be a numpyro distribution of shape \(2,\)",
        ),
        ({"priors": {"variances": dist.Normal()}}, "'variances' allows values that it cannot have"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jxr.posterior(FRAME, POISSON, **options)


def test_swapped_labels_are_matched_in_every_parameter():
    rng = np.random.default_rng(0)
    model = jax.device_get(with_durations(rng, random_model(rng, "sdo", 3), "negative_binomial"))
    swaps = np.array([[0, 1, 2], [1, 2, 0], [2, 1, 0]])
    draws = jax.tree.map(lambda *x: np.stack(x)[None], *(parameters(model.select(swap)) for swap in swaps))
    orders = review.match(np.eye(3)[swaps][None] + 0.3 * rng.random((1, 3, 3, 3)), np.ones((3, 3), bool))
    for name, values in review.reordered(model, draws, orders).items():
        np.testing.assert_array_equal(values, np.broadcast_to(parameters(model)[name], values.shape))


@slow
@pytest.mark.parametrize("method", ["nuts", "gibbs"])
def test_the_methods_agree(method):
    ours, other = jxr.posterior(FRAME, POISSON, progress=False), sampled(method)
    assert not ours.cautions
    errors = np.sqrt(sum(p.estimates["sd"] ** 2 / p.estimates["ess"] for p in (ours, other)))
    assert (np.abs(ours.estimates["mean"] - other.estimates["mean"]) < 4 * errors).all()
    np.testing.assert_allclose(ours.regime_probabilities, other.regime_probabilities, atol=0.09)
    np.testing.assert_allclose(
        ours.remaining_duration["mean"], other.remaining_duration["mean"], atol=0.09 * 35
    )


@slow
def test_nuts_widens_a_range_of_ages_that_binds():
    path = np.repeat([0, 1] * 10 + [0, 1], [10] * 20 + [170, 10])
    y = np.random.default_rng(0).normal(30 * path)
    rates = jxr.posterior(y, POISSON, method="nuts", chains=1, warmup=100, draws=100).draws["rates"][..., 0]
    # Nine whole spells of 10 rows and one of 170. The first says little, since any long spell could hold it.
    np.testing.assert_allclose(rates.mean(), (9 * 9 + 169) / 10, atol=1)


@slow
def test_the_last_row_agrees_with_the_exact_filter_and_the_forecast():
    posterior = sampled()
    forecast, fitted = posterior.forecast(FRAME, steps=40), posterior.fit.forecast(FRAME, steps=40)
    np.testing.assert_allclose(forecast["regime"], fitted["regime"], atol=0.1)
    np.testing.assert_allclose(forecast["y"]["sd"], fitted["y"]["sd"], rtol=0.15)
    exact = posterior.fit.remaining_duration(FRAME).iloc[-1]
    np.testing.assert_allclose(posterior.remaining_duration.iloc[-1], exact, atol=2)
    np.testing.assert_allclose(posterior.log_predictive(FRAME).sum(), posterior.fit.log_likelihood, atol=3)


@slow
def test_one_regime_with_a_replaced_prior_has_the_closed_form():
    y = 1000 + 5 * np.random.default_rng(0).normal(size=20)
    priors = {"means": dist.Normal(1004, 1), "variances": dist.Uniform(24.99, 25.01)}
    means = jxr.posterior(y, jxr.hmm(1), priors=priors, progress=False).draws["means"]
    precision = 1 + 20 / 25
    np.testing.assert_allclose(
        [means.mean(), means.std()], [(1004 + y.sum() / 25) / precision, precision**-0.5], atol=0.05
    )


@slow
@pytest.mark.parametrize("spec", [jxr.hmm(2), POISSON], ids=["hmm", "hsmm"])
def test_regimes_have_one_order_across_seeds_chains_and_draws(spec):
    by_mean, by_sd = (
        poster_frame(1, 380, (30, 30), *moments)[0] for moments in ([(3, -3), (1, 1)], [(0, 0), (3, 1)])
    )
    for seed in range(8):
        for frame, name in ((by_mean, "means"), (by_sd, "variances")):
            draws = jxr.posterior(frame, spec, seed=seed, warmup=200, draws=50, progress=False).draws[name]
            assert (draws[:, :, 0] < draws[:, :, 1]).all()


@slow
def test_networks_keep_their_order():
    frame = two_networks()
    results = [
        jxr.posterior(frame, jxr.multi_hmm(2), seed=seed, warmup=150, draws=50, progress=False)
        for seed in range(8)
    ]
    for posterior in results:
        assert (posterior.regime_probabilities - results[0].fit.smooth(frame)).abs().mean(axis=None) < 0.05
        assert posterior.estimates["r_hat"].max() < 1.2


@slow
def test_many_short_series_with_covariances_gaps_and_a_z(tmp_path):
    rng = np.random.default_rng(0)
    path = sticky_path(rng, 360, stay=0.9)
    shared = rng.normal(size=360)
    columns = {"$a$": 5 * path + shared, "b": shared + rng.normal(size=360), "z": rng.choice(["u", "v"], 360)}
    frame = (
        dated(columns)
        .tz_localize("Europe/Berlin")
        .mask(rng.random((360, 3)) < 0.03)
        .assign(who=np.arange(360) // 12)
    )
    posterior = jxr.posterior(frame, jxr.hsmm(2, "geometric", z="z"), sequence="who", **SHORT)
    covariances = posterior.draws["covariances"]
    assert (
        np.abs(covariances.mean(axis=(0, 1)) - [[1, 1], [1, 2]]) < 3.5 * covariances.std(axis=(0, 1))
    ).all()
    assert (posterior.regime_probabilities.idxmax(axis=1) == path).mean() > 0.97
    assert len(posterior.forecast(frame, 2, draws=5)) == 60
    posterior.plot(frame).savefig(tmp_path / "figure.svg")
    posterior.save(tmp_path / "saved")
    loaded = jxr.load(tmp_path / "saved").regime_probabilities
    assert loaded.equals(posterior.regime_probabilities)
    assert loaded.index.dtypes.equals(posterior.regime_probabilities.index.dtypes)


@slow
@pytest.mark.parametrize(("law", "z"), [("poisson", None), ("negative_binomial", None), ("poisson", "z")])
def test_a_last_spell_goes_on_as_the_exact_filter_says(law, z, x64):
    """Spells are long beside the series, so many began before it."""
    rng = np.random.default_rng(0)
    model = with_durations(rng, random_model(rng, "sdo" if z else "hmm"), law)
    model = model.replace(duration=model.duration.with_rates(jax.numpy.array([4.0, 15.0])))
    series = jxr.make_series(model, levels=rng.integers(0, 2, (6, 3)))

    def left(key):
        first, second = jax.random.split(key)
        return semi_markov.remaining_on_path(
            model, series, semi_markov.sample_path(model, series, first, 512 if z else 6)[0], second, 512
        )[-1]

    drawn = np.asarray(jax.jit(jax.vmap(left))(jax.random.split(jax.random.key(0), 5000)), int)
    probs = np.asarray(jxr.remaining_duration(model, series, steps=20).probs[-1])
    counts = np.bincount(drawn.clip(max=20), minlength=21)
    assert stats.binom.sf(counts - 1, 5000, np.append(probs, 1 - probs.sum())).min() > 1e-4
