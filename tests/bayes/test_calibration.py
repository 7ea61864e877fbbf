"""Simulation-based calibration: a draw from the prior has a uniform rank among its posterior draws."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.infer import MCMC
from scipy import stats

import jaxregime as jxr
from jaxregime.bayes import PMMH, ModelPrior, chains, observe
from jaxregime.bayes.target import make_target
from jaxregime.model.parameters import parameters, with_parameters
from tests.examples import two_normals

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

DATA_SETS, ROWS, FUTURE, RANKS = 200, 64, 200, 20
PRIORS = {
    "means": ((2, 1), dist.Normal, 0.0, 2.0),
    "variances": ((2, 1), dist.LogNormal, 0.0, 1.0),
    "rates": ((2,), dist.LogNormal, 2.0, 0.5),
}


def template():
    return two_normals(jxr.Poisson([7.0, 7.0]))


def from_priors(blank):
    sites = {
        name: numpyro.sample(name, law(a, b).expand(shape).to_event())
        for name, (shape, law, a, b) in PRIORS.items()
    }
    return with_parameters(blank, parameters(blank) | sites)


def label_free(values, regimes):
    """Order statistics, and what belongs to the regime of the middle row."""
    middle = jnp.take_along_axis(values["rates"], regimes[..., ROWS // 2, None].astype(int), axis=-1)
    ordered = [jnp.sort(values[name].reshape(*middle.shape[:-1], 2), axis=-1) for name in PRIORS]
    switches = (regimes[..., 1:] != regimes[..., :-1]).sum(axis=-1, keepdims=True)
    return jnp.concatenate([*ordered, middle, switches], axis=-1)


def assert_calibrated(sample, together=True):
    blank = template()

    def experiment(key):
        keys = jax.random.split(key, 3)
        truth = numpyro.handlers.seed(from_priors, keys[0])(blank)
        regimes, whole = jxr.simulate(truth, keys[1], ROWS + FUTURE)
        left = jnp.argmax(regimes[ROWS:] != regimes[ROWS - 1])
        true = jnp.append(label_free(parameters(truth), regimes[:ROWS]), left)
        return true, sample(keys[2], jxr.make_series(blank, whole.values[:ROWS]))

    keys = jax.random.split(jax.random.key(0), DATA_SETS)
    true, drawn = jax.device_get(
        jax.jit(jax.vmap(experiment))(keys) if together else jax.lax.map(experiment, keys)
    )
    assert drawn.shape[1] == RANKS - 1
    rng = np.random.default_rng(0)
    true, drawn = (
        x + 1e-9 * rng.random(x.shape) for x in (true[:, None, : drawn.shape[-1]], drawn)
    )  # breaks ties
    ranks = (drawn < true).sum(axis=1)
    p_values = [stats.chisquare(np.bincount(rank // 2, minlength=RANKS // 2)).pvalue for rank in ranks.T]
    print("p-values of uniform ranks:", np.round(p_values, 3))
    assert min(p_values) > 0.01 / len(p_values)


def test_pmmh_on_a_users_model():
    blank = template()

    def sample(key, series):
        kernel = PMMH(lambda: observe("y", from_priors(blank), series))
        mcmc = MCMC(kernel, num_warmup=1500, num_samples=100 * (RANKS - 1), thinning=100, progress_bar=False)
        mcmc.run(key, extra_fields=("paths",))
        return label_free(mcmc.get_samples(), mcmc.get_extra_fields()["paths"]["y"].regimes)

    assert_calibrated(sample)


@pytest.mark.parametrize(
    ("method", "warmup", "steps", "thinning"), [("pmmh", 500, 2, 45), ("nuts", 150, 1, 8)]
)
def test_the_default_samplers_from_their_own_starts(method, warmup, steps, thinning):
    """`posterior` takes PMMH for this model, and NUTS for larger ones."""
    blank = template()
    fixed = {name: law(a, b) for name, (_, law, a, b) in PRIORS.items()}
    prior = ModelPrior(blank, jxr.make_series(blank, np.arange(ROWS) % 3.0), fixed)
    sampler = chains.Sampler(method, jxr.DiscreteFilter(), warmup, steps, ages=ROWS, law_ages=128)

    def sample(key, series):
        start = jxr.em(jxr.draw_start(blank, series, key), series, max_iter=20).model
        centred = eqx.tree_at(lambda prior: prior.template, prior, start)
        target = make_target(centred, series, jxr.smooth_regimes(start, series).smoothed)
        _, draws = chains.advance(
            target, sampler, chains.start(target, sampler, key), warmup + thinning * (RANKS - 1)
        )
        draws = jax.tree.map(lambda x: x[warmup::thinning], draws)
        return jnp.column_stack([label_free(draws.parameters, draws.regimes), draws.remaining[:, -1]])

    assert_calibrated(sample, together=method == "pmmh")  # vmapped NUTS waits for its deepest tree
