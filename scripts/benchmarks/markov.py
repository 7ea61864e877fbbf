"""Models without durations, beside hmmlearn, dynamax and pgmpy."""

import time
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from benchmarks.processes import peak_bytes
from benchmarks.timing import best_times, in_float64, iteration_times

import jaxregime as jxr


class GaussianProblem:
    """One sample, and the same parameters in each library. dynamax runs in float32, the others in float64."""

    def __init__(self, regimes, rows, columns):
        from dynamax.hidden_markov_model import DiagonalGaussianHMM

        rng = np.random.default_rng(0)
        self.regimes, self.start = regimes, np.full(regimes, 1 / regimes)
        self.moves = 0.9 * np.eye(regimes) + 0.1 * rng.dirichlet(np.ones(regimes), regimes)
        self.means, self.variances = (
            rng.normal(0, 2, (regimes, columns)),
            rng.uniform(0.5, 2, (regimes, columns)),
        )
        with jax.enable_x64(True):
            emission = jxr.DiagonalGaussian(self.means, self.variances)
            self.model = jxr.RegimeModel(
                jxr.FreeStart(self.start), jxr.ConstantTransition(self.moves), emission
            )
            self.series = jxr.simulate(self.model, jax.random.key(0), rows).series
        self.values = np.array(self.series.values)
        self.frame, self.spec = pd.DataFrame(self.values), jxr.hmm(regimes, emission="diagonal_gaussian")
        self.dynamax, self.single = DiagonalGaussianHMM(regimes, columns), jnp.asarray(self.values)
        self.parameters, self.properties = self.dynamax.initialize(
            initial_probs=jnp.asarray(self.start),
            transition_matrix=jnp.asarray(self.moves),
            emission_means=jnp.asarray(self.means),
            emission_scale_diags=jnp.sqrt(self.variances),
        )

    @partial(jax.jit, static_argnums=(0, 1))
    def dynamax_em(self, iterations, parameters, values):
        return self.dynamax.fit_em(parameters, self.properties, values, num_iters=iterations, verbose=False)

    def hmmlearn(self, iterations=1):
        from hmmlearn.hmm import GaussianHMM

        peer = GaussianHMM(
            self.regimes, n_iter=iterations, tol=-np.inf, init_params="", implementation="scaling"
        )
        peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = (
            self.start,
            self.moves,
            self.means,
            self.variances,
        )
        return peer


def gaussian_em(regimes, rows, columns, iterations):
    p = GaussianProblem(regimes, rows, columns)
    fits = {
        "array": in_float64(lambda n: jxr.em(p.model, p.series, max_iter=n, tol=0)),
        "labelled": lambda n: jxr.fit(p.frame, p.spec, restarts=1, max_iter=n, tol=0, progress=False),
        "hmmlearn": lambda n: p.hmmlearn(n).fit(p.values),
        "dynamax": lambda n: p.dynamax_em(n, p.parameters, p.single),
    }
    return {name: 1e9 * seconds / rows for name, seconds in iteration_times(fits, iterations).items()}


def inference(task, rows=100_000):
    from dynamax.hidden_markov_model import hmm_filter

    p = GaussianProblem(4, rows, 3)
    if task == "gradient":
        densities = np.random.default_rng(0).normal(size=(rows, 4))
        theirs = jax.jit(jax.value_and_grad(lambda *x: hmm_filter(*x).marginal_loglik, (0, 1, 2)))
        ours = jax.jit(jax.value_and_grad(lambda *x: jxr.forward_backward(*x).log_likelihood, (0, 1, 2)))
        logs = in_float64(jax.device_put)((np.log(p.start), np.log(p.moves), densities))
        calls = {
            "array": partial(in_float64(ours), *logs),
            "dynamax": partial(theirs, *jax.device_put((p.start, p.moves, densities))),
        }
    else:
        fit, peer = jxr.fit(p.frame, p.spec, restarts=1, max_iter=20, progress=False), p.hmmlearn()
        array, labelled, hmmlearn, dynamax = {
            "score": (jxr.log_likelihood, fit.score, peer.score, p.dynamax.marginal_log_prob),
            "viterbi": (jxr.viterbi, fit.viterbi, peer.predict, p.dynamax.most_likely_states),
        }[task]
        calls = {
            "array": partial(in_float64(array), p.model, p.series),
            "labelled": partial(labelled, p.frame),
            "hmmlearn": partial(hmmlearn, p.values),
            "dynamax": partial(jax.jit(dynamax), p.parameters, p.single),
        }
    return {name: 1e9 * seconds / rows for name, seconds in best_times(calls, 30).items()}


def random_gbn(rng, cardinalities, levels, edge_share, regimes=4, max_parents=3):
    """Z is column 0."""
    nodes = len(cardinalities)
    graphs, tables = (
        np.zeros((regimes, nodes, nodes), bool),
        np.zeros((regimes, nodes, levels**max_parents, levels)),
    )
    for graph, table in zip(graphs, tables, strict=True):
        order = rng.permutation(nodes)
        for position, child in enumerate(order):
            graph[
                rng.permutation(order[:position])[rng.random(position) < edge_share][:max_parents], child
            ] = True
            table[child, :, : cardinalities[child]] = rng.dirichlet(
                np.ones(cardinalities[child]), table.shape[1]
            )
    moves = 0.3 * np.eye(regimes) + 0.7 * np.eye(regimes)[np.arange(cardinalities[0]) % regimes, None]
    start, transition = (
        jxr.FixedStart(np.full(regimes, 1 / regimes)),
        jxr.DrivenTransition(0.96 * moves + 0.01),
    )
    return jxr.RegimeModel(start, transition, jxr.Network(graphs, tables, cardinalities))


def gbn_iteration(members=32, rows=667):
    """Samples like the paper's: Z with four levels, and three more columns with two to five."""
    from hmmlearn.hmm import CategoricalHMM

    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        models = [random_gbn(rng, (4, *rng.integers(2, 6, 3)), 5, 0.5) for _ in range(members)]
        pairs = [(m, jxr.simulate(m, jax.random.key(i), rows).series) for i, m in enumerate(models)]
    samples = [np.array(series.levels) for _, series in pairs]
    frames = [pd.DataFrame(sample) for sample in samples]
    symbols = [np.unique(sample, axis=0, return_inverse=True)[1].reshape(-1, 1) for sample in samples]

    def hmmlearn(n):
        for column in symbols:
            CategoricalHMM(4, n_iter=n, tol=-np.inf, implementation="scaling", random_state=0).fit(column)

    @cache
    def batched(n):
        return jxr.batched(partial(jxr.em, max_iter=n, tol=0))

    spec, batch = jxr.gbn_hmm(4, z=0), in_float64(jax.tree.map)(lambda *x: jnp.stack(x), *pairs)
    fits = {
        "array": in_float64(lambda n: batched(n)(*batch)),
        "labelled": lambda n: jxr.fit_many(frames, spec, restarts=1, max_iter=n, tol=0, progress=False),
        "hmmlearn": hmmlearn,
    }
    return {name: 1e6 * seconds / members for name, seconds in iteration_times(fits, 200).items()}


def structure_sample(rows=50_000):
    with jax.enable_x64(True):
        model = random_gbn(np.random.default_rng(0), (3,) * 30, 3, 0.1)
        regimes, series = jxr.simulate(model, jax.random.key(0), rows)
    return model, series, np.asarray(regimes)


@in_float64
def our_structure_step():
    """A whole iteration from empty graphs, E-steps included, with soft weights on every row."""
    truth, series, regimes = structure_sample()
    margins = np.array(
        [
            [np.bincount(column, minlength=3) for column in np.asarray(series.levels)[regimes == k].T]
            for k in range(4)
        ]
    )
    tables = np.repeat((margins / margins.sum(axis=-1, keepdims=True))[:, :, None], 27, axis=2)
    start = jxr.RegimeModel(truth.initial, truth.transition, jxr.Network(np.zeros((4, 30, 30)), tables))
    return best_times({"array": lambda: jxr.em(start, series, max_iter=1)}, 3)["array"], peak_bytes()


def structure_step():
    from pgmpy.estimators import HillClimbSearch

    ours, _ = our_structure_step()
    _, series, regimes = structure_sample()
    frame = pd.DataFrame(np.asarray(series.levels)).add_prefix("x").astype("category")
    start = time.perf_counter()
    for regime in range(4):
        HillClimbSearch(frame[regimes == regime]).estimate("k2", max_indegree=3, show_progress=False)
    return {"array": 1e3 * ours, "pgmpy": 1e3 * (time.perf_counter() - start)}


ROWS = [
    ("EM iteration, K=2, T=2,500, 1 column", "ns/step", 4, partial(gaussian_em, 2, 2500, 1, 900)),
    ("EM iteration, K=4, T=100,000, 3 columns", "ns/step", 4, partial(gaussian_em, 4, 100_000, 3, 30)),
    ("EM iteration, K=16, T=20,000, 3 columns", "ns/step", 4, partial(gaussian_em, 16, 20_000, 3, 20)),
    ("EM iteration, K=64, T=5,000, 3 columns", "ns/step", 2.5, partial(gaussian_em, 64, 5000, 3, 15)),
    ("score, K=4, T=100,000", "ns/step", 3, partial(inference, "score")),
    ("Viterbi, K=4, T=100,000", "ns/step", 3, partial(inference, "viterbi")),
    ("likelihood with gradient, K=4, T=100,000", "ns/step", 2, partial(inference, "gradient")),
    ("GBN-HMM iteration with search, K=4, T=667, per member", "µs", 2, gbn_iteration),
    ("structure step, 30 variables, K=4, T=50,000", "ms", 10, structure_step),
]
