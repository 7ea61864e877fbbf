"""Models with durations, beside gaussian-hsmm and particles."""

import functools
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from benchmarks.timing import best_times, in_float64, iteration_times
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

import jaxregime as jxr
from jaxregime.studies.poster import PRIORS, poster_model, poster_sample

ROWS_OF_POSTER = 1000
PEER_STEPS = 4000


@in_float64
def poster_series():
    return np.array(poster_sample(ROWS_OF_POSTER, seed=0)[["y"]])


def em_iteration():
    from gaussian_hsmm import GaussianHSMM

    y, model = poster_series(), in_float64(poster_model)()
    series = in_float64(jxr.make_series)(model, y)
    fits = {
        "array": in_float64(lambda n: jxr.em(model, series, max_iter=n, tol=0)),
        "labelled": lambda n: jxr.fit(
            y, jxr.hsmm(2, "poisson"), restarts=1, max_iter=n, tol=0, progress=False
        ),
    }
    peer = {
        "gaussian-hsmm": lambda n: GaussianHSMM(2, max_duration=80, n_iter=n, tol=1e-300, random_state=0).fit(
            y
        )
    }
    return {name: 1e3 * t for name, t in (iteration_times(fits, 200) | iteration_times(peer, 2)).items()}


def free_numbers(draws):
    """[chain, draw, 6]: the means, the log standard deviations and the log rates."""
    columns = (draws["means"][..., 0], np.log(draws["variances"][..., 0]) / 2, np.log(draws["rates"]))
    return np.concatenate(columns, axis=-1)


def poster_posterior(seed, method=None):
    spec = jxr.hsmm(2, "poisson")
    return free_numbers(
        jxr.posterior(poster_series(), spec, method=method, priors=PRIORS, seed=seed, progress=False).draws
    )


def peer_chain(seed, y, pilot):
    """The poster's sampler, from the posterior mean, with a proposal tuned to its covariance."""
    import particles
    from particles import distributions, mcmc

    np.random.seed(seed)  # noqa: NPY002 (particles draws from NumPy's global generator)
    rng, names = np.random.default_rng(seed), [f"x{i}" for i in range(6)]

    class Bootstrap(particles.FeynmanKac):
        """A particle is a regime and its remaining duration."""

        def __init__(self, ssm, data):
            self.T, self.data = len(data), data
            self.means, self.log_sds, log_rates = np.reshape([ssm[name] for name in names], (3, 2))
            self.rates = np.exp(log_rates)
            self.log_density = -0.5 * ((data - self.means) / np.exp(self.log_sds)) ** 2 - self.log_sds

        def M0(self, N):
            regime = (rng.random(N) * (2 + self.rates.sum()) > 1 + self.rates[0]).astype(int)
            rate = self.rates[regime]
            length = 1 + rng.poisson(rate) + (rng.random(N) * (1 + rate) > 1)  # a long spell is likelier
            return np.column_stack([regime, rng.integers(length)])

        def M(self, t, xp):
            x, ended = xp - np.array([0, 1]), np.flatnonzero(xp[:, 1] == 0)
            x[ended, 0] = regime = 1 - xp[ended, 0]
            x[ended, 1] = rng.poisson(self.rates[regime])
            return x

        def logG(self, t, xp, x):
            return self.log_density[t, x[:, 0]]

    laws = [distributions.Normal(*moments) for moments in [(0, 3)] * 2 + [(0, 1)] * 2 + [(3, 1)] * 2]

    class ScalarPrior(distributions.StructDist):
        def logpdf(self, theta):
            return super().logpdf(theta).item()  # NumPy 2.4 no longer does this for particles

    prior = ScalarPrior(dict(zip(names, laws, strict=True)))
    options = {
        "ssm_cls": dict,
        "fk_cls": Bootstrap,
        "prior": prior,
        "data": y,
        "Nx": 1000,
        "theta0": np.array([tuple(pilot.mean(axis=0))], prior.dtype),
        "adaptive": False,
        "rw_cov": 2.38**2 / 6 * np.cov(pilot.T),
    }
    mcmc.PMMH(niter=2, **options).run()  # compiles its resampling
    sampler, start = mcmc.PMMH(niter=PEER_STEPS, **options), time.perf_counter()
    sampler.run()
    return np.column_stack([sampler.chain.theta[name] for name in names]), time.perf_counter() - start


def per_effective_draw(draws, seconds):
    return 1e3 * seconds / effective_sample_size(draws).min()


@functools.cache
def peer_cost():
    """A chain on each core, and no charge for warm-up."""
    pilot, cores = poster_posterior(0).reshape(-1, 6), len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        chain = functools.partial(peer_chain, y=poster_series(), pilot=pilot)
        draws, seconds = map(np.array, zip(*pool.map(chain, range(cores)), strict=True))
    off = np.abs(draws.mean(axis=(0, 1)) - pilot.mean(axis=0)) / pilot.std(axis=0)
    print(f"particles' posterior means are within {off.max():.2f} sd of ours.", file=sys.stderr)
    return per_effective_draw(draws, seconds.max())


def median_cost(run):
    """Over three seeds, after a run that compiles. Warm-up counts."""
    costs = []
    for seed in range(4):
        start = time.perf_counter()
        draws = run(seed)
        costs.append(per_effective_draw(draws, time.perf_counter() - start))
    return np.median(costs[1:])


def pmmh():
    y = poster_series()

    def model():
        shapes = {"means": (2, 1), "variances": (2, 1), "rates": (2,)}
        means, variances, rates = (numpyro.sample(name, PRIORS[name].expand(shapes[name])) for name in shapes)
        hsmm = poster_model(means[:, 0], jnp.sqrt(variances[:, 0]), rates)
        numpyro.sample("y", jxr.bayes.RegimeSeries(hsmm, len(y)), obs=y)

    @in_float64
    @jax.jit
    def chain(seed):
        mcmc = MCMC(jxr.bayes.PMMH(model), num_warmup=3000, num_samples=10_000, progress_bar=False)
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples(group_by_chain=True)

    return {
        "array": median_cost(lambda seed: free_numbers(jax.device_get(chain(seed)))),
        "labelled": median_cost(functools.partial(poster_posterior, method="pmmh")),
        "particles": peer_cost(),
    }


def default_sampler():
    return {"labelled": median_cost(poster_posterior), "particles": peer_cost()}


ROWS = [
    ("HSMM EM iteration, K=2, T=1,000", "ms", 500, em_iteration),
    ("PMMH, poster's model, per effective draw", "ms", 200, pmmh),
    ("default sampler, poster's model, per effective draw", "ms", 500, default_sampler),
]


def costs(rows, regimes, spell):
    """Spells are negative binomial with shape 4, and neighbouring means lie 1.5 standard deviations apart."""
    model = jxr.RegimeModel(
        jxr.StationaryStart(),
        jxr.ConstantTransition((1 - np.eye(regimes)) / (regimes - 1)),
        jxr.DiagonalGaussian(1.5 * np.arange(regimes)[:, None], np.ones((regimes, 1))),
        jxr.NegativeBinomial(np.full(regimes, spell - 1.0), np.full(regimes, 4.0)),
    )
    series, keys = (
        jxr.simulate(model, jax.random.key(0), rows).series,
        jax.random.split(jax.random.key(1), 30),
    )
    filters = {"discrete": jxr.DiscreteFilter(8), "bootstrap": jxr.BootstrapFilter(512)}
    gradient = jax.jit(jax.value_and_grad(jxr.log_likelihood))
    calls = {"exact": lambda: jxr.log_likelihood(model, series), "gradient": lambda: gradient(model, series)}
    calls |= {
        name: functools.partial(jxr.particle_filter, model, series, keys[0], f) for name, f in filters.items()
    }
    cells = {name: f"{1e3 * seconds:,.1f}" for name, seconds in best_times(calls, 3).items()}
    for name, f in filters.items():
        variance = np.var([jxr.particle_filter(model, series, key, f).log_likelihood for key in keys], ddof=1)
        cells[name] += f" ({variance:.2g})"
    return cells.values()


def cost_table():
    yield ["T", "K", "mean spell", "exact", "exact with gradient", "discrete, 8", "bootstrap, 512"]
    for size in [(1000, 2, 10), (10_000, 2, 10), (10_000, 8, 10), (10_000, 2, 60), (10_000, 2, 400)]:
        yield [*(f"{n:,}" for n in size), *in_float64(costs)(*size)]
