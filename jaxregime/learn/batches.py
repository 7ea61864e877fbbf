"""Many independent jobs: on a thread per CPU core, or stacked on an accelerator."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxregime.kernels.execution import on_cpu

_STACKED_BYTES = 2**26  # of input; the working arrays are some tens of times larger
_MOST_STACKED = 1024
_QUIET_SECONDS = 3


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_threads(function: Callable[..., Any], jobs: Sequence[tuple]) -> Iterator[tuple[int, Any]]:
    wide = jax.config.jax_enable_x64

    def run(job: tuple) -> Any:
        with jax.enable_x64(wide):  # the setting belongs to a thread
            return jax.device_get(function(*job))

    if len(jobs) == 1:
        yield 0, run(jobs[0])
        return
    pool = ThreadPoolExecutor(_cores())
    try:
        yield from enumerate(pool.map(run, jobs))
    finally:
        pool.shutdown(cancel_futures=True)


def _stacked(function: Callable[..., Any], jobs: Sequence[tuple]) -> Iterator[tuple[int, Any]]:
    alike = defaultdict(list)
    for number, job in enumerate(jobs):
        leaves, structure = jax.tree.flatten(job)
        alike[structure, tuple(map(np.shape, leaves))].append(number)
    for numbers in alike.values():
        size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(jobs[numbers[0]]))
        block = min(1 << (len(numbers) - 1).bit_length(), _MOST_STACKED, max(_STACKED_BYTES // size, 1))
        for start in range(0, len(numbers), block):
            wanted = numbers[start : start + block]
            members = [jobs[number] for number in np.resize(wanted, block)]  # a full block does not recompile
            results = jax.device_get(jax.vmap(function)(*jax.tree.map(lambda *x: np.stack(x), *members)))
            for position, number in enumerate(wanted):
                yield number, jax.tree.map(functools.partial(np.take, indices=position, axis=0), results)


def run_all(function: Callable[..., Any], jobs: Sequence[tuple], *, progress: str | None = None) -> list[Any]:
    """`function(*job)` for each job, as NumPy arrays. Long work shows a bar, titled `progress`."""
    results = (_on_threads if on_cpu() else _stacked)(function, jobs)
    if progress:
        results = tqdm(results, progress, len(jobs), leave=False, delay=_QUIET_SECONDS, unit="fit")
    by_number = dict(results)
    return [by_number[number] for number in range(len(jobs))]
