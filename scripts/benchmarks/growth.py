"""How time, memory and compilations grow with the rows, and speed with the cores."""

import os
from functools import partial

import numpy as np
from benchmarks.processes import in_new_process, peak_bytes


def sample(rows, seed=0, regimes=4, columns=3):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, columns))
    values += (np.cumsum(rng.random(rows) < 0.05) % regimes)[:, None]
    return values


def long_fit(rows):
    """The seconds of a whole fit of 10 iterations, once compiled, and the process's peak in bytes."""
    from benchmarks.timing import best_times

    import jaxregime as jxr

    spec = jxr.hmm(4, emission="diagonal_gaussian")
    fit = partial(jxr.fit, sample(rows), spec, restarts=1, max_iter=10, tol=0, progress=False)
    return best_times({"fit": fit}, 2 if rows > 10**6 else 5)["fit"], peak_bytes()


def compilations_for_fifty_lengths():
    import jax

    import jaxregime as jxr

    names = []

    def record(event, duration, fun_name="", **_):
        names.extend([fun_name] * (event.endswith("backend_compile_duration") and "climb" in fun_name))

    jax.monitoring.register_event_duration_secs_listener(record)
    for rows in np.linspace(100, 5000, 50).astype(int):
        jxr.fit(sample(rows, columns=1), jxr.hmm(2), restarts=1, max_iter=2, progress=False)
    return len(names)


def batch_on(cores):
    """The process is held to these cores before JAX counts them."""
    os.sched_setaffinity(0, cores)
    from benchmarks.timing import best_times

    import jaxregime as jxr

    datasets = [sample(2000, seed) for seed in range(8)]
    fit = partial(jxr.fit_many, datasets, jxr.hmm(4), max_iter=100, tol=0, progress=False)
    return best_times({"fit": fit}, 4)["fit"]


def structure_peak():
    from benchmarks.markov import our_structure_step

    return our_structure_step()[1]


def table():
    def row(what, value, bound, unit="", at_least=False):
        met = value >= bound if at_least else value <= bound
        return [
            what,
            f"{value:.3g}{unit}",
            f"at {'least' if at_least else 'most'} {bound}{unit}" + ", missed" * (not met),
        ]

    yield ["what", "measured", "target"]
    sizes = (10**5, 10**6, 10**7)  # which take turns, since the machine's speed drifts between processes
    seconds, peaks = np.transpose([[in_new_process(long_fit, rows) for rows in sizes] for _ in range(3)])
    ends = dict(zip(sizes, zip(seconds.min(axis=1), peaks.max(axis=1), strict=True), strict=True))
    for rows in (10**6, 10**7):
        for what, now, before in zip(("time", "memory"), ends[rows], ends[rows // 10], strict=True):
            yield row(f"{what} of a fit, {rows:,} rows over {rows // 10:,}", now / before, 12, "x")
    yield row(
        f"memory of that fit to 10,000,000 rows, which takes {ends[10**7][0]:.0f} s",
        ends[10**7][1] / 1e9,
        4,
        " GB",
    )
    yield row("memory of the structure step", in_new_process(structure_peak) / 1e9, 4, " GB")
    yield row(
        "compilations of EM for 50 lengths from 100 to 5,000",
        in_new_process(compilations_for_fifty_lengths),
        8,
    )
    cores = sorted(os.sched_getaffinity(0))
    one, two = np.min(
        [[in_new_process(batch_on, cores[:count]) for count in (1, 2)] for _ in range(2)], axis=0
    )
    yield row("speed of a batch, two cores over one", one / two, 1.7, "x", at_least=True)
