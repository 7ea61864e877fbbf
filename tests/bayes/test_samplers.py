import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from scipy import stats

import jaxregime as jxr
from jaxregime.bayes import PMMH, ModelPrior, ParticleGibbs, RegimeSeries, observe
from tests.examples import poster_frame, random_model, two_normals, with_gaps

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow

ROWS = 60
Y = poster_frame(rows=ROWS, rates=(4, 8))[0].to_numpy()


def of_two_parameters(mean, log_rate):
    return two_normals(jxr.Poisson(jnp.stack([4.0, jnp.exp(log_rate)])), means=jnp.stack([-1.0, mean]))


def two_parameters(y=None):
    mean, log_rate = (
        numpyro.sample("mean", dist.Normal(1, 1)),
        numpyro.sample("log_rate", dist.Normal(2, 0.7)),
    )
    numpyro.deterministic("rate", jnp.exp(log_rate))
    numpyro.sample("y", RegimeSeries(of_two_parameters(mean, log_rate), ROWS), obs=y)


def statistics(mean, log_rate, regimes):
    return np.stack([mean, log_rate, (mean - 1) ** 2, (log_rate - 2) ** 2, *regimes], axis=-1)


@functools.cache
def quadrature():
    grid = np.stack(np.meshgrid(np.linspace(-2, 4, 121), np.linspace(-1.5, 5.5, 141))).reshape(2, -1)

    def smooth(point):
        model = of_two_parameters(*point)
        return jxr.smooth_regimes(model, jxr.make_series(model, Y))

    result = jax.device_get(jax.lax.map(smooth, grid.T))
    weights = np.exp(result.log_likelihood) * stats.norm.pdf(grid.T, [1, 2], [1, 0.7]).prod(axis=1)
    return weights @ statistics(*grid, result.smoothed[:, ::20, 1].T) / weights.sum()


def standard_errors_off(kernel, draws, **options):
    """How far the posterior means of the parameters, their squares and some regimes are from quadrature."""
    mcmc, paths = (
        MCMC(kernel, num_warmup=1000, num_samples=draws, progress_bar=False, **options),
        not isinstance(kernel, NUTS),
    )
    mcmc.run(jax.random.key(0), Y, extra_fields=("paths",) * paths)
    found = mcmc.get_samples(group_by_chain=True)
    np.testing.assert_allclose(found["rate"], np.exp(found["log_rate"]))
    regimes = (
        np.moveaxis(mcmc.get_extra_fields(True)["paths"]["y"].regimes[..., ::20], -1, 0) if paths else []
    )
    values = statistics(found["mean"], found["log_rate"], regimes)
    effective = effective_sample_size(values)
    assert effective[:4].min() > 500
    errors = values.std(axis=(0, 1)) / np.sqrt(effective)
    return np.abs(values.mean(axis=(0, 1)) - quadrature()[: values.shape[-1]]) / errors


FEW = jxr.BootstrapFilter(14)


@slow
@pytest.mark.parametrize(
    ("kernel", "draws", "options"),
    [
        pytest.param(
            PMMH(two_parameters), 10_000, {"num_chains": 2, "chain_method": "vectorized"}, id="discrete"
        ),
        pytest.param(PMMH(two_parameters, jxr.BootstrapFilter(100)), 15_000, {}, id="bootstrap"),
        pytest.param(PMMH(two_parameters, jxr.DiscreteFilter(2)), 40_000, {}, id="two discrete particles"),
        pytest.param(PMMH(two_parameters, FEW), 150_000, {}, id="few bootstrap particles"),
        pytest.param(
            ParticleGibbs(two_parameters), 5000, {"num_chains": 2, "chain_method": "vectorized"}, id="gibbs"
        ),
        pytest.param(NUTS(two_parameters), 5000, {}, id="nuts"),
    ],
)
def test_each_sampler_agrees_with_quadrature(kernel, draws, options):
    assert standard_errors_off(kernel, draws, **options).max() < 4


class Reestimating(PMMH):
    """The usual mistake: the present state's likelihood is estimated afresh at each step."""

    def _step(self, model, state):
        energy, _ = self._estimate(model, jax.random.fold_in(state.rng_key, 99), state.z)
        return super()._step(model, state._replace(potential_energy=energy))


@slow
def test_so_few_particles_would_show_a_mistake():
    assert standard_errors_off(Reestimating(two_parameters, FEW), 20_000).max() > 8


def noisy(y):
    """x is N(y / 2, 1 / 2). The estimate is unbiased, and noisier for a larger x."""
    x = numpyro.sample("x", dist.Normal(0, 1))
    sd = 1.5 * jax.nn.sigmoid(2 * x)
    noise = sd * jax.random.normal(numpyro.prng_key()) - sd**2 / 2
    numpyro.factor("estimate", dist.Normal(x, 1).log_prob(y) + noise)


def test_an_estimate_of_the_users_own_under_vmap_over_data_sets():
    def run(key, y):
        mcmc = MCMC(PMMH(noisy), num_warmup=500, num_samples=40_000, progress_bar=False)
        mcmc.run(key, y)
        return mcmc.get_samples()["x"]

    draws = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 2), jnp.array([1.0, -2.0]))
    np.testing.assert_allclose(draws.mean(axis=1), [0.5, -1], atol=0.03)
    np.testing.assert_allclose(draws.var(axis=1), 0.5, atol=0.03)


@slow
def test_the_proposal_adapts_in_warm_up_only_and_a_run_resumes():
    def sampler(draws):
        return MCMC(
            PMMH(noisy),
            num_warmup=200,
            num_samples=draws,
            num_chains=2,
            chain_method="sequential",
            progress_bar=False,
        )

    whole, halves = sampler(60), sampler(30)
    whole.run(jax.random.key(0), 1.0, extra_fields=("proposal.factor", "proposal.log_scale"))
    for values in whole.get_extra_fields(True).values():
        assert np.ptp(values, axis=1).max() == 0
    assert (whole.last_state.proposal.factor > 0.3).all()
    halves.run(jax.random.key(0), 1.0)
    halves.post_warmup_state = halves.last_state
    halves.run(halves.post_warmup_state.rng_key, 1.0)
    np.testing.assert_allclose(halves.get_samples(True)["x"], whole.get_samples(True)["x"][:, 30:])


@slow
def test_parallel_chains_equal_sequential_ones():
    code = """
import jax, numpy as np
from tests.bayes.test_samplers import MCMC, PMMH, Y, two_parameters
assert jax.device_count() == 2
jax.config.update("jax_enable_x64", True)
runs = [MCMC(PMMH(two_parameters), num_warmup=50, num_samples=50, num_chains=2, chain_method=method)
        for method in ("parallel", "sequential")]
for run in runs:
    run.run(jax.random.key(0), Y)
np.testing.assert_allclose(*(run.get_samples()["mean"] for run in runs), rtol=1e-6)
"""
    environment, root = (
        os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        Path(__file__).parents[2],
    )
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@slow
def test_svi_and_predictive_use_the_distribution():
    guide = autoguide.AutoNormal(two_parameters)
    fitted = SVI(two_parameters, guide, numpyro.optim.Adam(0.01), Trace_ELBO()).run(
        jax.random.key(0), 3000, Y, progress_bar=False
    )
    centre = guide.median(fitted.params)
    np.testing.assert_allclose([centre["mean"], centre["log_rate"]], quadrature()[:2], atol=0.1)
    given = {"mean": jnp.full(2000, 3.0), "log_rate": jnp.full(2000, np.log(14))}
    drawn = Predictive(two_parameters, given)(jax.random.key(1))["y"]
    assert drawn.shape == (2000, ROWS, 1)
    np.testing.assert_allclose(drawn.mean(), (5 * -1 + 15 * 3) / 20, atol=0.03)


def test_the_distribution_keeps_gaps_and_refuses_other_shapes():
    model = jxr.RegimeModel(
        jxr.FixedStart([0.5, 0.5]),
        jxr.ConstantTransition([[0.9, 0.1], [0.2, 0.8]]),
        jxr.DiagonalGaussian([[0], [3]], [[1], [1]]),
    )
    y = np.array([[0.5], [np.nan], [2.5], [3]])
    given = jnp.asarray(y)
    np.testing.assert_allclose(
        jax.jit(lambda m: RegimeSeries(m, 4).log_prob(given))(model), -5.487472, atol=1e-6
    )
    layout = RegimeSeries(model, jxr.make_series(model, y))
    np.testing.assert_allclose(jax.jit(layout.log_prob)(np.stack([y, y])), [-5.487472] * 2, atol=1e-6)
    with pytest.raises(ValueError, match=r"rows by columns, \(4, 1\)"):
        layout.log_prob(y[:3])


@slow
def test_a_gbn_hmm_with_given_networks_gets_a_posterior():
    rng = np.random.default_rng(3)
    truth = random_model(rng, "gbn", search="none")
    levels = with_gaps(rng, jxr.simulate(truth, jax.random.key(0), 1500).series.levels, 0.03)
    series = jxr.make_series(truth, levels=levels)
    prior = ModelPrior(truth, series)
    kernel = NUTS(
        lambda: observe("y", prior.sample(), series),
        init_strategy=numpyro.infer.init_to_value(values=prior.values()),
    )
    mcmc = MCMC(kernel, num_warmup=200, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0))
    for name, true in prior.values().items():
        draws = mcmc.get_samples()[name]
        assert (np.abs(draws.mean(axis=0) - true) < 4 * draws.std(axis=0)).all()
        assert name == "initial_probs" or np.median(draws.std(axis=0)) < 0.15
