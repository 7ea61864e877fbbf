"""How a recursion is handed to XLA. Nothing here changes a result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata

from jaxregime.kernels.sharding import is_sharded

# Beyond this a step is one matrix product, and long enough that dispatching it costs little.
MOST_UNROLLED_STATES = 64
MOST_CELLS_AT_ONCE = 2**22
_MOST_PARALLEL_STATES = 32
# For code that runs briefly. JAX 0.10 compiles twice as fast with its older emitters, which later ones lack.
QUICK_TO_COMPILE = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
_FEWEST_STEPS = 4  # XLA may unroll fewer, and there is then no loop


def on_cpu() -> bool:
    """Whether what is traced now is meant for a CPU."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def parallel_in_time(states: int) -> bool:
    """Whether to do K times the arithmetic, so that no row waits for the one before."""
    return states <= _MOST_PARALLEL_STATES and not on_cpu()


def single_kernel(loop: Callable[..., Any], start: Array, *arrays: Any, states: int, steps: int) -> Any:
    """`loop(start, *arrays)`, which XLA compiles whole on a CPU instead of dispatching each operation.

    XLA does so itself only for tiny bodies. The loop must hold no large reduction and must not be vmapped.
    """
    if states > MOST_UNROLLED_STATES or steps < _FEWEST_STEPS or not on_cpu():
        return loop(start, *arrays)

    # JAX 0.10 aborts the process if such a kernel has an argument that it does not read. So the start
    # depends on them all, in a way that never takes effect, and a barrier stops constants being moved inside.
    def reading_everything(start: Array, *arrays: Any) -> Any:
        corners = sum(x[(0,) * x.ndim].astype(start.dtype) for x in jax.tree.leaves(arrays))
        return loop(jnp.where(corners == jnp.finfo(start.dtype).max, jnp.nan, start), *arrays)

    result = jax.jit(reading_everything)(*lax.optimization_barrier((start, *arrays)))
    return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")


def stored(x: Array) -> Array:
    """Have XLA keep an array. On a CPU it would rather work each entry out again wherever it is read."""
    if not on_cpu() or is_sharded():  # flattening would move rows between devices
        return x
    return set_xla_metadata(_flatten(x), inlineable="false").reshape(x.shape)


@jax.jit
def _flatten(x: Array) -> Array:
    return x.ravel()  # which also settles the layout in memory


def by_columns(x: Array) -> Array:
    """A table stored a column at a time, so that loops over its rows vectorise."""
    return stored(x.T).T


def on_flat(function: Callable[[Array], Array], x: Array) -> Array:
    """An elementwise function as one long loop. XLA does not vectorise over a short last axis."""
    return stored(function(stored(x).ravel())).reshape(x.shape)


def within_memory(function: Callable[[Any], Any], batch: Any, *, cells_each: int) -> Any:
    """Apply a function of a batch to all members at once if their working arrays are small, else in turn."""
    if len(jax.tree.leaves(batch)[0]) * cells_each <= MOST_CELLS_AT_ONCE:
        return function(batch)
    return jax.tree.map(lambda x: x[:, 0], lax.map(function, jax.tree.map(lambda x: x[:, None], batch)))


def _broadcast(size: int, batched: Any, arrays: Any) -> Any:
    return jax.tree.map(lambda has, x: x if has else jnp.broadcast_to(x, (size, *x.shape)), batched, arrays)


def in_turn_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap` on a CPU, run members in turn, so that branches and loops stay real.

    Keyword arguments are static.
    """

    @functools.wraps(function)
    def call(*arrays: Any, **static: Any) -> Any:
        def member(*arrays: Any) -> Any:
            return function(*arrays, **static)

        return (sequential_vmap(member) if on_cpu() else member)(*arrays)

    return call


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """The flag or, under `vmap`, whether any member's is set. A `cond` on that runs one branch only."""
    return flag


@any_in_batch.def_vmap
def _any_member(size: int, batched: list, flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False


def with_fallback(fast: Callable[..., tuple[Any, Array]], exact: Callable[..., Any]) -> Callable[..., Any]:
    """Return what `fast` gives if it vouches for it, and otherwise what `exact` gives.

    A vmapped `cond` runs both branches. Here a batch takes one branch together.
    """

    def choose(*arrays: Any) -> Any:
        result, trusted = fast(*arrays)
        return lax.cond(trusted.all(), lambda: result, lambda: exact(*arrays))

    together = custom_vmap(choose)

    @together.def_vmap
    def batch(size: int, batched: list, *arrays: Any) -> tuple[Any, Any]:
        members = _broadcast(size, tuple(batched), arrays)
        if on_cpu():
            result = lax.map(lambda member: together(*member), members)
        else:
            result = with_fallback(jax.vmap(fast), jax.vmap(exact))(*members)
        return result, jax.tree.map(lambda _: True, result)

    return together
