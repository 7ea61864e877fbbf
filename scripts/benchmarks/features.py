"""Each feature, as a user of each library would call it. Nothing is imported before the clock starts.

A contender takes a `Sample`, does what a user does once, and returns the call that is timed again.
"""

import contextlib
import io
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

REGIMES, COLUMNS, ITERATIONS = 3, 2, 20
START, MOVES = np.full(REGIMES, 1 / REGIMES), 0.91 * np.eye(REGIMES) + 0.03
MEANS, COVARIANCES = (
    2.0 * np.arange(REGIMES)[:, None] + np.zeros(COLUMNS),
    np.tile(np.eye(COLUMNS), (REGIMES, 1, 1)),
)
ONE_START = {"restarts": 1, "max_iter": ITERATIONS, "tol": 0, "progress": False}
WARM_UP = 40  # the iterations that our start takes where there is a Z
SMALL_FIT = 200  # rows


class Sample(NamedTuple):
    normal: np.ndarray
    counts: np.ndarray
    levels: np.ndarray

    @classmethod
    def draw(cls, rows, seed):
        rng = np.random.default_rng(seed)
        regime = (np.cumsum(rng.random(rows) < 0.06) % REGIMES)[:, None] + np.zeros(COLUMNS, int)
        return cls(rng.normal(2 * regime), rng.poisson(2 + 5 * regime), rng.binomial(3, 0.2 + 0.3 * regime))

    def of(self, family):
        return {"poisson": self.counts, "categorical": self.levels[:, :1], "network": self.levels}.get(
            family, self.normal
        )


def package(x64=False):
    import jax

    import jaxregime

    jax.config.update("jax_enable_x64", x64)
    return jaxregime


def frame(values):
    import pandas as pd

    return pd.DataFrame(values, pd.date_range("2001", periods=len(values), freq="min")).add_prefix("x")


def spec_of(jxr, family):
    named = {
        "lags": jxr.hmm(REGIMES, lags=2),
        "network": jxr.gbn_hmm(REGIMES, "x0"),
        "durations": jxr.hsmm(REGIMES, "poisson"),
    }
    return named.get(family) or jxr.hmm(REGIMES, emission=family)


def array_model(jxr, family="gaussian", means=MEANS):
    ones, even = np.ones_like(MEANS), partial(np.full, fill_value=0.25)
    emission = {
        "poisson": lambda: jxr.PoissonCounts(ones),
        "student_t": lambda: jxr.StudentT(means, ones, 5 * ones),
        "categorical": lambda: jxr.Categorical(even((REGIMES, 1, 4))),
        "lags": lambda: jxr.Regression(means, COVARIANCES, np.zeros((REGIMES, 2, COLUMNS, COLUMNS))),
        "network": lambda: jxr.Network(np.zeros((REGIMES, COLUMNS, COLUMNS)), even((REGIMES, COLUMNS, 4, 4))),
    }.get(family, lambda: jxr.Gaussian(means, COVARIANCES))()
    if family == "durations":
        jumps = jxr.ConstantTransition((1 - np.eye(REGIMES)) / (REGIMES - 1))
        return jxr.RegimeModel(jxr.FixedStart(START), jumps, emission, jxr.Poisson(50 * START))
    moves = jxr.DrivenTransition([MOVES] * 4) if family == "network" else jxr.ConstantTransition(MOVES)
    return jxr.RegimeModel(jxr.FixedStart(START), moves, emission)


def labelled_fit(family, sample):
    jxr = package()
    return partial(jxr.fit, frame(sample.of(family)), spec_of(jxr, family), **ONE_START)


def array_fit(family, sample):
    import jax

    jxr = package(x64=True)
    model, key = array_model(jxr, family), jax.random.key(0)
    series = jxr.make_series(model, **{"levels" if model.emission.discrete else "values": sample.of(family)})
    return lambda: jxr.em(jxr.draw_start(model, series, key), series, max_iter=ITERATIONS, tol=0)


def hmmlearn_fit(family, sample):
    from hmmlearn import hmm

    kinds = {"gaussian": partial(hmm.GaussianHMM, covariance_type="full"), "poisson": hmm.PoissonHMM}
    values = sample.levels @ [[1], [4]] if family == "network" else sample.of(family)
    iterations = ITERATIONS + WARM_UP * (family == "network")
    options = {"n_iter": iterations, "tol": -np.inf, "implementation": "scaling", "random_state": 0}
    return lambda: kinds.get(family, hmm.CategoricalHMM)(REGIMES, **options).fit(values)


def dynamax_em(family):
    """From a random start, which spares it the clustering."""
    import jax
    from dynamax import hidden_markov_model as dx

    peer = {
        "gaussian": dx.GaussianHMM(REGIMES, COLUMNS),
        "poisson": dx.PoissonHMM(REGIMES, COLUMNS),
        "categorical": dx.CategoricalHMM(REGIMES, 1, 4),
        "lags": dx.LinearAutoregressiveHMM(REGIMES, COLUMNS, num_lags=2),
    }[family]
    start = peer.initialize(jax.random.PRNGKey(0))

    def fit(values):
        inputs = peer.compute_inputs(values) if family == "lags" else None
        return peer.fit_em(*start, values, inputs, num_iters=ITERATIONS, verbose=False)

    return fit


def dynamax_fit(family, sample):
    import jax

    return partial(jax.jit(dynamax_em(family)), jax.numpy.asarray(sample.of(family)))


def labelled_call(task, sample):
    jxr, data = package(), frame(sample.normal)
    params = {"means": MEANS, "covariances": COVARIANCES, "transition_probs": MOVES}
    fit = jxr.from_parameters(data.head(100), jxr.hmm(REGIMES), params)
    if task == "live":
        return partial(fit.live(data).update, sample.normal[0])
    given = {"simulate": (len(data),), "forecast": (data, 20)}.get(task, (data,))
    return partial(getattr(fit, task), *given)


def array_call(task, sample):
    import jax

    jxr = package(x64=True)
    model = array_model(jxr)
    series = jxr.make_series(model, sample.normal)
    if task == "live":
        state, _ = jxr.update_filter(model, jxr.start_filter(model), series)
        return partial(jxr.update_filter, model, state, jxr.make_series(model, sample.normal[:1]))
    name = {"score": "log_likelihood", "filter": "filter_regimes", "smooth": "smooth_regimes"}.get(task, task)
    given = {"simulate": (jax.random.key(0), len(sample.normal)), "forecast": (series, 20)}.get(
        task, (series,)
    )
    return partial(getattr(jxr, name), model, *given)


def hmmlearn_call(task, sample):
    from hmmlearn.hmm import GaussianHMM

    peer = GaussianHMM(REGIMES, "full", implementation="scaling")
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = START, MOVES, MEANS, COVARIANCES
    if task == "simulate":
        return partial(peer.sample, len(sample.normal))
    return partial(
        {"score": peer.score, "smooth": peer.predict_proba, "viterbi": peer.predict}[task], sample.normal
    )


def dynamax_model(means=MEANS):
    import jax.numpy as jnp
    from dynamax.hidden_markov_model import GaussianHMM

    peer = GaussianHMM(REGIMES, COLUMNS)
    given = {
        "initial_probs": START,
        "transition_matrix": MOVES,
        "emission_means": means,
        "emission_covariances": COVARIANCES,
    }
    return peer, peer.initialize(**{name: jnp.asarray(x) for name, x in given.items()})[0]


def dynamax_call(task, sample):
    import jax

    peer, parameters = dynamax_model()
    if task == "simulate":
        return partial(
            jax.jit(peer.sample, static_argnums=2), parameters, jax.random.PRNGKey(0), len(sample.normal)
        )
    name = {"score": "marginal_log_prob", "smooth": "smoother", "viterbi": "most_likely_states"}.get(
        task, task
    )
    return partial(jax.jit(getattr(peer, name)), parameters, jax.numpy.asarray(sample.normal))


def numpyro_gradient(ours, sample):
    """What each step of NUTS costs."""
    import jax
    import numpyro
    from numpyro.infer.util import potential_energy

    jxr = package(x64=True) if ours else None
    if not ours:
        dynamax_model()  # its import makes random keys, so it must come before the tracing

    def model(values):
        means = numpyro.sample("means", numpyro.distributions.Normal(0, 5).expand(MEANS.shape))
        if ours:
            numpyro.sample(
                "y", jxr.bayes.RegimeSeries(array_model(jxr, means=means), len(values)), obs=values
            )
        else:
            peer, parameters = dynamax_model(means)
            numpyro.factor("y", peer.marginal_log_prob(parameters, values))

    slope = jax.jit(jax.grad(lambda means, values: potential_energy(model, (values,), {}, {"means": means})))
    return partial(slope, *jax.device_put((MEANS, sample.normal)))


def many_fits(who, sample):
    stacked = sample.normal[: len(sample.normal) // SMALL_FIT * SMALL_FIT].reshape(-1, SMALL_FIT, COLUMNS)
    if who == "hmmlearn":
        fits = [hmmlearn_fit("gaussian", sample._replace(normal=values)) for values in stacked]
        return lambda: [fit() for fit in fits]
    import jax

    if who == "dynamax":
        return partial(jax.jit(jax.vmap(dynamax_em("gaussian"))), jax.numpy.asarray(stacked))
    jxr = package(x64=who == "array")
    if who == "labelled":
        return partial(jxr.fit_many, list(map(frame, stacked)), jxr.hmm(REGIMES), **ONE_START)
    model = array_model(jxr)
    fit = jxr.batched(
        lambda values: jxr.em(model, jxr.make_series(model, values), max_iter=ITERATIONS, tol=0)
    )
    return partial(fit, stacked)


def standard_errors(ours, sample):
    y = sample.normal[:, 0]
    if ours:
        jxr = package()
        return lambda: jxr.fit(y, jxr.hmm(2), prior=None, progress=False).estimates(y)
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    return lambda: MarkovRegression(y, 2, switching_variance=True).fit().bse


def posterior(regimes, sample):
    jxr = package()
    return partial(
        jxr.posterior, sample.normal[:, 0], jxr.hmm(regimes), warmup=200, draws=200, progress=False
    )


def from_file(who, sample):
    """From a CSV file to a summary of two regimes. hmmlearn gets as many starts as we take."""
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name) / "returns.csv"
    frame(sample.normal).rename_axis("date").to_csv(path)

    os.environ["XDG_CACHE_HOME"] = folder.name  # an empty compilation cache

    def command():
        from jaxregime.cli import app

        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            app(["fit", str(path), "--regimes", "2"], standalone_mode=False)
        return folder

    def script():
        import pandas as pd
        from hmmlearn.hmm import GaussianHMM

        table = pd.read_csv(path, index_col=0, parse_dates=True)
        options = {"n_iter": 1000, "tol": 1e-8 * len(table), "implementation": "scaling"}
        fits = [GaussianHMM(2, "full", random_state=seed, **options).fit(table) for seed in range(8)]
        return max(fits, key=lambda fit: fit.monitor_.history[-1]).predict_proba(table), folder

    return command if who == "command line" else script


def _fits(family, *peers):
    ways = {"labelled": labelled_fit, "array": array_fit, "hmmlearn": hmmlearn_fit, "dynamax": dynamax_fit}
    return {who: partial(ways[who], family) for who in ("labelled", "array", *peers)}


def _calls(task, *peers):
    ways = {
        "labelled": labelled_call,
        "array": array_call,
        "hmmlearn": hmmlearn_call,
        "dynamax": dynamax_call,
    }
    return {who: partial(ways[who], task) for who in ("labelled", "array", *peers)}


BOTH = ("hmmlearn", "dynamax")

# By feature: about how many rows a large input has, and the contenders.
FEATURES = {
    "fit, Gaussian": (100_000, _fits("gaussian", *BOTH)),
    "fit, categorical": (100_000, _fits("categorical", *BOTH)),
    "fit, Poisson": (100_000, _fits("poisson", *BOTH)),
    "fit, VAR(2)": (100_000, _fits("lags", "dynamax")),
    "fit, Student-t": (20_000, _fits("student_t")),
    "fit, GBN-HMM": (100_000, _fits("network", "hmmlearn")),
    "fit, HSMM": (10_000, _fits("durations")),
    "fits of 200 rows": (40_000, {who: partial(many_fits, who) for who in ("labelled", "array", *BOTH)}),
    "score": (500_000, _calls("score", *BOTH)),
    "filter": (500_000, _calls("filter", "dynamax")),
    "smooth": (500_000, _calls("smooth", *BOTH)),
    "Viterbi": (500_000, _calls("viterbi", *BOTH)),
    "simulate": (200_000, _calls("simulate", "dynamax")),
    "forecast": (500_000, _calls("forecast")),
    "remaining duration": (100_000, _calls("remaining_duration")),
    "pseudo-residuals": (100_000, _calls("pseudo_residuals")),
    "one more row, live": (100_000, _calls("live")),
    "fit with standard errors": (
        3000,
        {"labelled": partial(standard_errors, True), "statsmodels": partial(standard_errors, False)},
    ),
    "gradient for NUTS": (
        100_000,
        {"numpyro": partial(numpyro_gradient, True), "dynamax": partial(numpyro_gradient, False)},
    ),
    "posterior": (3000, {"labelled": partial(posterior, 2)}),
    "posterior, unknown regimes": (2000, {"labelled": partial(posterior, "unknown")}),
    "fit from a file": (20_000, {who: partial(from_file, who) for who in ("command line", "hmmlearn")}),
}
