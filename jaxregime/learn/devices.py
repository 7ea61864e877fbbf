"""Where the labelled level computes: in float64 on the CPU, with an accelerator kept for large batches.

A short series is a chain of tiny steps, which a CPU finishes before a GPU has started them.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax

from jaxregime.kernels.execution import on_cpu

_set_aside: ContextVar[Any] = ContextVar("accelerators", default=())


def _default_devices() -> list[Any]:
    """The one that the caller has made the default, or else all of this process's."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def accelerators() -> list[Any]:
    """The caller's default devices, unless those are CPUs."""
    return list(_set_aside.get()) if on_cpu() else _default_devices()


def _host() -> Any:
    platforms = jax.config.values["jax_platforms"]
    has_cpu = not platforms or "cpu" in platforms
    return jax.local_devices(backend="cpu")[0] if has_cpu else _default_devices()[0]


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    token = _set_aside.set(accelerators())
    try:
        with jax.enable_x64(True), contextlib.nullcontext() if on_cpu() else jax.default_device(_host()):
            yield
    finally:
        _set_aside.reset(token)
