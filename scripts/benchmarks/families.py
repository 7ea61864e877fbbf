"""Each family beside the peers that have it, and whole fits beside statsmodels."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from benchmarks.timing import ROUNDS, best_times, in_float64, iteration_times

import jaxregime as jxr

REGIMES, LENGTH, COLUMNS = 3, 20_000, 2


def sticky_path(rng, regimes, rows):
    return np.cumsum(np.where(rng.random(rows) < 0.95, 0, rng.integers(1, regimes, rows))) % regimes


def draw(family):
    rng = np.random.default_rng(0)
    level = sticky_path(rng, REGIMES, LENGTH)[:, None] + np.zeros(COLUMNS)
    noise = rng.normal(size=level.shape)
    if family == "lags":
        for row in range(1, LENGTH):
            noise[row] += level[row] + 0.3 * level[row] * noise[row - 1]
        return noise
    return {
        "poisson": rng.poisson(2 + 5 * level),
        "bernoulli": rng.binomial(1, 0.1 + 0.4 * level),
        "gamma": rng.gamma(2 + level, 1 + 2 * level)[:, :1],
    }.get(family, 3 * level + noise + 2 * rng.integers(2, size=level.shape))


def peers_of(family, values):
    """hmmlearn's maker and data, and dynamax's model and inputs."""
    from dynamax import hidden_markov_model as dx
    from hmmlearn import hmm

    shape = (REGIMES, COLUMNS)
    match family:
        case "poisson":
            return (hmm.PoissonHMM, values), dx.PoissonHMM(*shape), None
        case "bernoulli":
            return (hmm.CategoricalHMM, values @ [[1], [2]]), dx.BernoulliHMM(*shape), None
        case "gamma":
            return None, dx.GammaHMM(REGIMES), None
        case "gaussian_mixture":
            return (
                (partial(hmm.GMMHMM, n_mix=2, covariance_type="full"), values),
                dx.GaussianMixtureHMM(REGIMES, 2, COLUMNS),
                None,
            )
        case "diagonal_gaussian_mixture":
            return (
                (partial(hmm.GMMHMM, n_mix=2), values),
                dx.DiagonalGaussianMixtureHMM(REGIMES, 2, COLUMNS),
                None,
            )
    model = dx.LinearAutoregressiveHMM(*shape, num_lags=2)
    return None, model, model.compute_inputs(jnp.asarray(values))


def our_fits(values, spec):
    frame = pd.DataFrame(values)
    start = jxr.fit(frame, spec, restarts=1, max_iter=0, progress=False)
    model, series = in_float64(lambda: (start.model, start.encode(frame)))()
    return {
        "array": in_float64(lambda n: jxr.em(model, series, max_iter=n, tol=0)),
        "labelled": lambda n: jxr.fit(frame, spec, restarts=1, max_iter=n, tol=0, progress=False),
    }


def family_em(family, iterations=40):
    values = draw(family)
    spec = jxr.hmm(REGIMES, **({"lags": 2} if family == "lags" else {"emission": family}))
    plain, peer, inputs = peers_of(family, values)
    parameters, properties = peer.initialize(jax.random.PRNGKey(0))
    single = jnp.asarray(values[:, 0] if family == "gamma" else values, jnp.float32)

    @partial(jax.jit, static_argnums=0)
    def dynamax(n, parameters, values, inputs):
        return peer.fit_em(parameters, properties, values, inputs, num_iters=n, verbose=False)

    fits = our_fits(values, spec) | {"dynamax": lambda n: dynamax(n, parameters, single, inputs)}
    if plain is not None:
        options = {"tol": -np.inf, "implementation": "scaling", "random_state": 0}
        fits["hmmlearn"] = lambda n: plain[0](REGIMES, n_iter=n, **options).fit(plain[1])
    # A call takes a tenth of a second, so a few rounds may all fall in a busy spell of the machine.
    times = iteration_times(fits, iterations, rounds=ROUNDS if plain else 5 * ROUNDS)
    return {name: 1e9 * seconds / LENGTH for name, seconds in times.items()}


def student_em():
    """pomegranate holds the degrees of freedom fixed, and is slow enough to be timed on fewer rows."""
    import torch
    from pomegranate.distributions import StudentT
    from pomegranate.hmm import DenseHMM

    values = draw("student_t")
    short = torch.tensor(values[None, :2000], dtype=torch.float32)
    even = torch.full((REGIMES, REGIMES), 1 / REGIMES)

    def pomegranate(n):
        laws = [StudentT(5, [3.0 * k] * COLUMNS, [1.0] * COLUMNS) for k in range(REGIMES)]
        peer = DenseHMM(laws, edges=even, starts=even[0])
        for _ in range(n):  # its `fit` cannot be kept from stopping early
            peer.summarize(short)
            peer.from_summaries()

    ours = iteration_times(our_fits(values, jxr.hmm(REGIMES, emission="student_t")), 20)
    theirs = iteration_times({"pomegranate": pomegranate}, 5, rounds=3)["pomegranate"] / short.shape[1]
    return {name: 1e9 * seconds / LENGTH for name, seconds in ours.items()} | {"pomegranate": 1e9 * theirs}


RETURNS = "from arch.data import sp500; y = 100 * sp500.load()['Adj Close'].pct_change().dropna(); "
WHOLE_FITS = {
    "labelled": "import jaxregime as jxr; jxr.fit(y, jxr.hmm(3), progress=False)",
    "statsmodels": "from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression; "
    "MarkovRegression(y.to_numpy(), 3, switching_variance=True).fit()",
}


SMALL = "import numpy as np; y = np.random.default_rng(0).normal(np.arange(500)[:, None] // 20 % 2 * 3); "
FIRST_FITS = {
    "labelled": "import jaxregime as jxr; jxr.fit(y, jxr.hmm(2))",
    "dynamax": "import jax; from dynamax.hidden_markov_model import GaussianHMM; peer = GaussianHMM(2, 1); "
    "start = peer.initialize(jax.random.PRNGKey(0), method='kmeans', emissions=y); "
    "jax.block_until_ready(peer.fit_em(*start, jax.numpy.asarray(y), verbose=False))",
}


def run_alone(code):
    return subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True).returncode


def first_fit():
    calls = {name: partial(run_alone, SMALL + code) for name, code in FIRST_FITS.items()}
    return {name: 1e3 * seconds for name, seconds in best_times(calls, 3).items()}


def whole_fit(new_process):
    def run(code):
        return run_alone(code) if new_process else exec(code, data)

    data = {}
    exec(RETURNS, data)
    calls = {name: partial(run, RETURNS * new_process + code) for name, code in WHOLE_FITS.items()}
    return {name: 1e3 * seconds for name, seconds in best_times(calls, 3).items()}


def econometric_fit(kind, rows=500):
    from statsmodels.tsa.api import MarkovAutoregression, MarkovRegression

    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, rows))
    for row in range(1, rows):
        noise[row] += 0.3 * noise[row - 1]
    path = sticky_path(rng, 2, rows)
    frame = pd.DataFrame({"y": 2.5 * path + noise + (kind == "regression") * path * x, "x": x})
    y, before = frame["y"].to_numpy(), np.c_[np.ones(rows), np.roll(x, 1)]
    hamilton = {"lags": 4, "mean_adjusted": True, "tied": ["ar", "variances"]}
    options, peer = {
        "regression": ({"regressors": "x", "tied": "variances"}, MarkovRegression(y, 2, exog=x)),
        "covariate": ({"covariates": "x"}, MarkovRegression(y, 2, switching_variance=True, exog_tvtp=before)),
        "hamilton": (hamilton, MarkovAutoregression(y, 2, 4, switching_ar=False)),
    }[kind]
    data = frame[["y"]] if kind == "hamilton" else frame
    calls = {
        "labelled": lambda: jxr.fit(data, jxr.hmm(2, **options), prior=None, progress=False).log_likelihood,
        "statsmodels": lambda: peer.fit().llf,
    }
    return {name: 1e3 * seconds for name, seconds in best_times(calls, 3).items()}


def family_rows(**titles):
    return [
        (f"family: {title}, EM iteration", "ns/step", 2, partial(family_em, name))
        for name, title in titles.items()
    ]


MIXTURES = family_rows(
    gaussian_mixture="Gaussian mixture", diagonal_gaussian_mixture="diagonal Gaussian mixture"
)
ROWS = [
    *family_rows(poisson="Poisson", bernoulli="Bernoulli", gamma="gamma", lags="VAR(2)"),
    ("family: Student-t, EM iteration", "ns/step", 2, student_em),
    ("whole fit: switching regression", "ms", 2, partial(econometric_fit, "regression")),
    ("whole fit: a covariate drives the moves", "ms", 2, partial(econometric_fit, "covariate")),
    ("whole fit: Hamilton's AR(4)", "ms", 2, partial(econometric_fit, "hamilton")),
    ("whole fit: S&P 500, K=3", "ms", 20, partial(whole_fit, False)),
    ("whole fit: S&P 500, K=3, new process", "ms", 1, partial(whole_fit, True)),
    ("import and first small fit, new process", "ms", 1, first_fit),
]
