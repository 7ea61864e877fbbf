"""Work that several processes share. Each calls the same functions in the same order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from jaxregime.kernels.sharding import ROWS
from jaxregime.model.observations import padded_length, taken_rows
from jaxregime.parts.series import Series


@contextlib.contextmanager
def _reaching_the_others() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(library in str(error).lower() for library in ("gloo", "nccl")):
            raise
        raise ConnectionError(
            "Another process has stopped, or cannot be reached. Start all of them again; "
            "with checkpoint=, they keep the fits that were finished."
        ) from error


def gather(message: bytes) -> list[bytes]:
    """Every process's message."""
    with _reaching_the_others():
        lengths = multihost_utils.process_allgather(np.array([len(message)]), tiled=True)
        padded = message.ljust(1 << int(lengths.max()).bit_length())  # few sizes, so few compilations
        messages = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8)[None], tiled=True)
    return [own[:length].tobytes() for own, length in zip(messages, lengths, strict=True)]


def _dealt(series: Series, devices: int) -> Int[np.ndarray, " slots"]:
    """The row in each slot, or -1. Each device has as many slots, and whole series of about as many rows."""
    rows = np.flatnonzero(series.valid)
    starts = np.flatnonzero(np.asarray(series.first)[rows])
    middles = (starts + np.append(starts[1:], len(rows))) / 2
    owners = np.repeat(middles * devices // len(rows), np.diff(starts, append=len(rows)))
    shares = np.split(rows, np.searchsorted(owners, np.arange(1, devices)))
    length = padded_length(max(map(len, shares)))
    return np.concatenate([np.pad(own, (0, length - len(own)), constant_values=-1) for own in shares])


def with_series_shared(function: Callable[..., Any], jobs: Sequence[tuple]) -> Iterator[Any]:
    """`function(model, series)` for each job in turn, with the series shared out among all devices.

    The E-step runs on each device's own series. XLA turns every sum over rows into a sum over devices, so
    no family needs code for this.
    """
    mesh, held = Mesh(np.array(jax.devices()), (ROWS,)), None

    def placed(x: Any, rows: int | None = None) -> jax.Array:
        by_row = np.shape(x)[:1] == (rows,)
        sharding = NamedSharding(mesh, PartitionSpec(*[ROWS] * by_row))
        return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

    for model, series in jobs:
        if held is None or held[0] is not series:  # a fit's starts share one
            slots = _dealt(series, mesh.size)
            leaves, structure = jax.tree.flatten(taken_rows(model, series, slots))
            held = series, jax.tree.unflatten(structure, [placed(leaf, len(slots)) for leaf in leaves])
        given = jax.tree.map(placed, model), held[1]
        with _reaching_the_others():
            with jax.default_device(None), jax.set_mesh(mesh):
                result = function(*given)
            result = jax.device_get(result)
        yield result
