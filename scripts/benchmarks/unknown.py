"""A sweep for an unknown number of regimes, beside an iteration of hmmlearn."""

import jax
import numpy as np
from benchmarks.markov import GaussianProblem
from benchmarks.timing import in_float64, iteration_times

import jaxregime as jxr

REGIMES, LENGTH = 20, 2000


@in_float64
def sweep(durations):
    p = GaussianProblem(REGIMES, LENGTH, 1)
    model = p.model
    if durations:
        law = jxr.NegativeBinomial(np.full(REGIMES, 20.0), np.full(REGIMES, 2.0), ages=512)
        jumps = jxr.ConstantTransition((1 - np.eye(REGIMES)) / (REGIMES - 1))
        model = jxr.RegimeModel(model.initial, jumps, model.emission, law)
    start = jxr.bayes.start_hdp(model, p.series, REGIMES)

    def sweeps(count):
        state = start
        for key in keys[:count]:
            state = jxr.bayes.sweep_hdp(state, p.series, key)
        return state

    keys = list(jax.random.split(jax.random.key(0), 42))
    fits = {"array": sweeps, "hmmlearn": lambda n: p.hmmlearn(n).fit(p.values)}
    return {name: 1e3 * seconds for name, seconds in iteration_times(fits, 40).items()}


ROWS = [
    ("HDP-HMM sweep, 20 regimes, T=2,000", "ms", 1, lambda: sweep(False)),
    ("HDP-HSMM sweep, 20 regimes, T=2,000", "ms", None, lambda: sweep(True)),
]
