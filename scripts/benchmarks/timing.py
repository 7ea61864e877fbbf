"""How calls are timed."""

import time
from functools import partial, wraps

import jax

ROUNDS = 7


def best_times(calls, rounds=ROUNDS):
    """Each call's fastest run. Taking turns spreads the machine's moods over all of them."""
    times = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds[1:]) for name, seconds in times.items()}


def iteration_times(fits, iterations, rounds=ROUNDS):
    """The difference between a long and a short fit, which leaves out everyone's set-up."""
    counts = (2, 2 + iterations)
    times = best_times({(name, n): partial(fit, n) for name, fit in fits.items() for n in counts}, rounds)
    return {name: (times[name, counts[1]] - times[name, counts[0]]) / iterations for name in fits}


def in_float64(function):
    @wraps(function)
    def call(*arguments, **options):
        with jax.enable_x64(True):
            return function(*arguments, **options)

    return call
