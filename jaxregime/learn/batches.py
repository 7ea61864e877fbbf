"""Many independent jobs: on a thread per CPU core, or stacked on each accelerator."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxregime.kernels.execution import in_turn_on_cpu, on_cpu
from jaxregime.learn.devices import accelerators

# Of input; the working arrays are some tens of times larger.
_BYTES_PER_DEVICE, _BYTES_PER_CORE = 2**27, 2**22
_BLOCKS_PER_CORE, _JOBS_PER_CALL = 8, 16
_QUIET_SECONDS = 5
_CELLS_FOR_ACCELERATOR = 2**22  # per core; fewer are done before an accelerator has compiled

Advance = Callable[[int], object]  # told how many more jobs are done

_compiled_ahead: set[tuple] = set()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _with_these_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """JAX's settings belong to a thread."""
    wide, device = jax.dtypes.canonicalize_dtype(float) == np.float64, jax.default_device.value

    def run(*given: Any) -> Any:
        with jax.enable_x64(wide), jax.default_device(device):
            return function(*given)

    return run


def in_background(function: Callable[..., Any], *given: Any) -> None:
    threading.Thread(target=_with_these_settings(function), args=given).start()


def compile_ahead(function: Any, *given: Any, **static: Any) -> None:
    """Have another thread compile a jitted function, which JAX's cache then holds for its first call."""
    leaves, structure = jax.tree.flatten(given)
    if (call := (function, structure, *map(np.shape, leaves), *static.values())) not in _compiled_ahead:
        _compiled_ahead.add(call)
        in_background(function.lower(*given, **static).compile)


def _on_threads(
    function: Callable[..., Any], jobs: Sequence[tuple], advance: Advance, threads: int = 0
) -> list[Any]:
    run = _with_these_settings(lambda job: jax.device_get(function(*job)))
    pool = ThreadPoolExecutor(threads or cores())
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


def _on_the_host(x: Any) -> Any:
    """NumPy cannot hold random keys."""
    return (
        x
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        else np.asarray(x)
    )


def _block_length(batch: tuple, devices: list[Any]) -> int:
    leaves = jax.tree.leaves(batch)
    # A core takes several blocks, so that a slow one does not leave the others idle.
    share = -(-len(leaves[0]) // (len(devices) or _BLOCKS_PER_CORE * cores()))
    most_bytes, size = _BYTES_PER_DEVICE if devices else _BYTES_PER_CORE, sum(x[:1].nbytes for x in leaves)
    return min(1 << (share - 1).bit_length(), max(most_bytes // max(size, 1), 1))


def _in_blocks(
    function: Callable[..., Any], batch: tuple, devices: list[Any], advance: Advance, block: int = 0
) -> Any:
    """Apply a function of stacked members to a block at a time on each device or, with none, on each core."""
    batch = jax.tree.map(_on_the_host, batch)
    if len(counts := {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}) != 1 or min(counts) <= (0,):
        raise ValueError(f"Every array needs the members along its first axis; got the lengths {counts}.")
    [(count,)], block = counts, block or _block_length(batch, devices)
    idle: SimpleQueue[Any] = SimpleQueue()
    for device in devices or [jax.default_device.value] * cores():
        idle.put(device)

    def run(first: int) -> Any:
        members, device = np.resize(np.arange(first, min(first + block, count)), block), idle.get()
        try:  # a last block is filled up, so that it does not compile again
            with jax.default_device(device):
                return jax.device_get(function(*jax.tree.map(lambda x: x[members], batch)))
        finally:
            idle.put(device)

    jobs = [(first,) for first in range(0, count, block)]
    results = _on_threads(run, jobs, lambda blocks: advance(blocks * block), idle.qsize())
    return jax.tree.map(lambda *x: np.concatenate(x)[:count], *results)


def batched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jit(vmap(function))`, on all cores or all accelerators, in blocks that bound the memory.

    Every array among the arguments has the members along its first axis. The results are NumPy arrays. On
    a CPU each member stops when it is done, and does not wait for the others.
    """
    compiled = jax.jit(lambda *batch: jax.vmap(in_turn_on_cpu(function))(*batch))
    return lambda *batch: _in_blocks(compiled, batch, [] if on_cpu() else accelerators(), lambda _: None)


def _stacked(
    function: Callable[..., Any], jobs: Sequence[tuple], devices: list[Any], advance: Advance
) -> list[Any]:
    alike: dict[tuple, dict[int, list]] = defaultdict(dict)
    by_number: dict[int, Any] = {}
    block = 0 if devices else _JOBS_PER_CALL  # one length on a CPU, so that each shape compiles once
    for number, job in enumerate(jobs):
        leaves, structure = jax.tree.flatten(job)
        alike[structure, tuple(map(np.shape, leaves))][number] = leaves
    for (structure, _), members in alike.items():
        numbers, size = list(members), sum(np.asarray(leaf).nbytes for leaf in next(iter(members.values())))
        at_once = (len(devices) or 1) * max(_BYTES_PER_DEVICE // size, 1)
        for own in (numbers[first : first + at_once] for first in range(0, len(numbers), at_once)):
            batch = jax.tree.unflatten(structure, map(np.stack, zip(*(members[n] for n in own), strict=True)))
            results, shape = jax.tree.flatten(_in_blocks(jax.vmap(function), batch, devices, advance, block))
            by_number |= {n: jax.tree.unflatten(shape, [x[at] for x in results]) for at, n in enumerate(own)}
    return [by_number[number] for number in range(len(jobs))]


def progress_bar(title: str | None, total: int) -> tqdm:
    """It shows on standard error if it has a title, and the work is long."""
    return tqdm(
        desc=title, total=total, disable=not title, leave=False, delay=_QUIET_SECONDS, miniters=0, unit="fit"
    )


def run_all(
    function: Callable[..., Any],
    jobs: Sequence[tuple],
    *,
    progress: str | None = None,
    cells: int = 0,
    stacked: bool = False,
) -> list[Any]:
    """`function(*job)` for each job, as NumPy arrays. Long work shows a bar, titled `progress`.

    `cells` is the rows times states of all the jobs, for work that is parallel in time. With `stacked`, a
    core also takes several jobs in one call, under `vmap`.
    """
    devices = accelerators() if cells > _CELLS_FOR_ACCELERATOR * min(cores(), len(jobs)) else []
    stacked |= bool(devices)
    if len(jobs) <= 1 and not progress and not stacked:  # starting a thread may take longer than the job
        return [jax.device_get(function(*job)) for job in jobs]
    with progress_bar(progress, len(jobs)) as bar:
        return (
            _stacked(function, jobs, devices, bar.update)
            if stacked
            else _on_threads(function, jobs, bar.update)
        )
