"""One very long series and very many short ones, beside dynamax on the same GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks.markov import GaussianProblem
from benchmarks.timing import best_times, in_float64, iteration_times

import jaxregime as jxr

LONG = 10**7
SEQUENTIAL = 20_000  # dynamax's loops cost the same for each row, and would take minutes for them all


def per_row(times, rows):
    return {
        name: 1e9 * seconds / (SEQUENTIAL if name == "dynamax" else rows) for name, seconds in times.items()
    }


def long_smoother(rows=LONG):
    from dynamax.hidden_markov_model import hmm_smoother, parallel_hmm_smoother

    p = GaussianProblem(4, 100, 1)
    densities = np.random.default_rng(0).normal(size=(rows, 4))
    logs = in_float64(jax.device_put)((np.log(p.start), np.log(p.moves), densities))
    start, moves, single = jax.device_put((p.start, p.moves, densities))
    calls = {
        "array": partial(in_float64(jxr.forward_backward), *logs),
        "dynamax": partial(jax.jit(hmm_smoother), start, moves, single[:SEQUENTIAL]),
        "dynamax in parallel": partial(jax.jit(parallel_hmm_smoother), start, moves, single),
    }
    return per_row(best_times(calls), rows)


def long_em(rows=LONG):
    p = GaussianProblem(4, rows, 3)
    short = p.single[:SEQUENTIAL]
    fits = {
        "array": in_float64(lambda n: jxr.em(p.model, p.series, max_iter=n, tol=0)),
        "dynamax": lambda n: p.dynamax_em(n, p.parameters, short),
    }
    times = iteration_times(fits, 4, rounds=2)
    labelled = partial(jxr.fit, p.frame, p.spec, restarts=1, tol=0, progress=False)
    return per_row(times | iteration_times({"labelled": lambda n: labelled(max_iter=n)}, 200, rounds=1), rows)


def long_viterbi(rows=LONG):
    p = GaussianProblem(4, rows, 3)
    calls = {
        "array": partial(in_float64(jxr.viterbi), p.model, p.series),
        "dynamax": partial(jax.jit(p.dynamax.most_likely_states), p.parameters, p.single[:SEQUENTIAL]),
    }
    return per_row(best_times(calls), rows)


def small_fits(members=10_000, rows=500, iterations=50):
    p = GaussianProblem(3, rows, 1)
    keys = jax.random.split(jax.random.key(0), members)
    series = in_float64(jax.jit(jax.vmap(lambda key: jxr.simulate(p.model, key, rows).series)))(keys)
    ours = jax.jit(jax.vmap(lambda one: jxr.em(p.model, one, max_iter=iterations, tol=0).model))
    theirs = jax.jit(jax.vmap(lambda values: p.dynamax_em(iterations, p.parameters, values)))
    calls = {
        "array": partial(in_float64(ours), series),
        "dynamax": partial(theirs, jnp.asarray(np.array(series.values))),
    }
    return {name: 1e3 * seconds for name, seconds in best_times(calls, 3).items()}


ROWS = [
    ("smoother, K=4, T=10,000,000", "ns/step", 2, long_smoother),
    ("Viterbi, K=4, T=10,000,000", "ns/step", 2, long_viterbi),
    ("10,000 fits of 50 iterations, K=3, T=500", "ms", 2, small_fits),
    ("EM iteration, K=4, T=10,000,000, 3 columns", "ns/step", 2, long_em),
]
