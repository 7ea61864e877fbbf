"""Each feature through each interface, small and large, cold and warm, with its memory."""

import sys
import time

import numpy as np
from benchmarks.features import FEATURES, Sample
from benchmarks.processes import in_new_process, peak_bytes
from benchmarks.report import figure, ratio

OURS = ("labelled", "array", "numpyro", "command line")
SMALL, TARGET = 600, 2
_SECONDS_WARM = 0.5


def _seconds(call):
    start = time.perf_counter()
    result = call()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    return time.perf_counter() - start


def measure(feature, who, sizes, seed):
    """For each size in turn: the seconds of a first call and of the fastest later one, and the peak bytes."""
    results = []
    for rows in sizes:
        sample, start = Sample.draw(rows, seed), time.perf_counter()
        call = FEATURES[feature][1][who](sample)
        cold = time.perf_counter() - start + _seconds(call)
        warm = [_seconds(call)]
        while sum(warm) < _SECONDS_WARM:
            warm.append(_seconds(call))
        results.append((cold, min(warm), peak_bytes()))
    return results


def table(wanted, seed):
    yield ["feature", "rows", "interface", "cold, s", "warm, ms", "peak, MB", "fastest peer, warm"]
    rng = np.random.default_rng(seed)
    for feature, (large, contenders) in FEATURES.items():
        sizes = [int(size * rng.uniform(0.7, 1.4)) for size in (SMALL, large)]
        if not wanted(feature):
            continue
        found = {who: in_new_process(measure, feature, who, sizes, seed) for who in contenders}
        for position, rows in enumerate(sizes):
            peers = {who: each[position] for who, each in found.items() if who not in OURS}
            best = np.min(list(peers.values()), axis=0) if peers else [None] * 3
            for who in filter(found.__contains__, OURS):
                cells = [
                    figure(unit * ours) + ("" if theirs is None else ratio(theirs / ours, target))
                    for ours, theirs, unit, target in zip(
                        found[who][position], best, (1, 1e3, 1e-6), (None, TARGET, None), strict=True
                    )
                ]
                yield [
                    feature,
                    f"{rows:,}",
                    who,
                    *cells,
                    min(peers, key=lambda peer: peers[peer][1], default=""),
                ]
