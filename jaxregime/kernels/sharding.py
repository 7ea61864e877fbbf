"""A recursion over series that lie on several devices, each of which holds whole series."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

ROWS = "rows_of_series"  # the axis of the mesh


def is_sharded() -> bool:
    """Whether what is traced now sees all devices' rows as one array."""
    return ROWS in jax.sharding.get_abstract_mesh().auto_axes


def on_each_device(kernel: Callable[[Any], Any], given: Any, given_by_row: Any, result_by_row: Any) -> Any:
    """Run on each device's own rows, and add up the results that are not by row: the expected counts.

    The last two arguments are prefixes of `given` and of the result, with True for arrays of rows.
    """

    def add_up(by_row: bool, part: Any) -> Any:
        return part if by_row else jax.tree.map(lambda x: jax.lax.psum(x, ROWS).astype(x.dtype), part)

    def placed(by_row: Any) -> Any:
        return jax.tree.map(lambda flag: PartitionSpec(*[ROWS] * flag), by_row)

    return jax.shard_map(
        lambda own: jax.tree.map(add_up, result_by_row, kernel(own)),
        in_specs=(placed(given_by_row),),
        out_specs=placed(result_by_row),
        check_vma=False,
    )(given)
