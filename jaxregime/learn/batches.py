"""Many independent jobs: on a thread per CPU core, or stacked on an accelerator."""

import operator
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxregime.learn.devices import accelerator

_STACKED_BYTES = 2**26  # of input; the working arrays are some tens of times larger
_MOST_STACKED = 1024
_QUIET_SECONDS = 5
_CELLS_FOR_ACCELERATOR = 2**22  # per core; fewer are done before an accelerator has compiled

Advance = Callable[[int], object]  # told how many more jobs are done

_compiled_ahead: set[tuple] = set()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _with_these_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's settings belong to a thread."""
    wide, device = jax.dtypes.canonicalize_dtype(float) == np.float64, jax.default_device.value

    def run(*given: Any) -> Any:
        with jax.enable_x64(wide), jax.default_device(device):
            return function(*given)

    return run


def compile_ahead(function: Any, *given: Any, **static: Any) -> None:
    """Have another thread compile a jitted function, which JAX's cache then holds for its first call."""
    leaves, structure = jax.tree.flatten(given)
    if (call := (function, structure, *map(np.shape, leaves), *static.values())) not in _compiled_ahead:
        _compiled_ahead.add(call)
        threading.Thread(target=_with_these_settings(function.lower(*given, **static).compile)).start()


def _on_threads(function: Callable[..., Any], jobs: Sequence[tuple], advance: Advance) -> list[Any]:
    run = _with_these_settings(lambda job: jax.device_get(function(*job)))
    pool = ThreadPoolExecutor(_cores())
    try:
        futures = [pool.submit(run, job) for job in jobs]
        for future in futures:
            while not wait([future], timeout=1).done:
                advance(0)  # the bar's clock runs during one long job
            future.result()  # an error ends the batch at once
            advance(1)
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _stacked(function: Callable[..., Any], jobs: Sequence[tuple], advance: Advance) -> list[Any]:
    alike, by_number = defaultdict(list), {}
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
                by_number[number] = jax.tree.map(operator.itemgetter(position), results)
            advance(len(wanted))
    return [by_number[number] for number in range(len(jobs))]


def run_all(
    function: Callable[..., Any], jobs: Sequence[tuple], *, progress: str | None = None, cells: int = 0
) -> list[Any]:
    """`function(*job)` for each job, as NumPy arrays. Long work shows a bar, titled `progress`.

    `cells` is the rows times states of all the jobs, for work that is parallel in time.
    """
    device = accelerator() if cells > _CELLS_FOR_ACCELERATOR * min(_cores(), len(jobs)) else None
    with tqdm(
        desc=progress,
        total=len(jobs),
        disable=not progress,
        leave=False,
        delay=_QUIET_SECONDS,
        miniters=0,
        unit="fit",
    ) as bar:
        if device is None:
            return _on_threads(function, jobs, bar.update)
        with jax.default_device(device):
            return _stacked(function, jobs, bar.update)
