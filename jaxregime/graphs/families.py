"""Where a child and its parents fall in a padded probability table.

Every column is padded to L levels. The child's level is the last digit of a cell's number in base L, and
its parents, in the order of their columns, are the digits before it, from the right.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxregime.kernels.arithmetic import add_all


def parent_slots(parents: Bool[Array, " N"], slots: int) -> tuple[Int[Array, " P"], Bool[Array, " P"]]:
    """The column in each slot, and whether the slot is used."""
    nodes = jnp.arange(len(parents), dtype=jnp.int32)
    rank = jnp.sum(parents[None] & (nodes[None] < nodes[:, None]), axis=1)
    matches = parents[None] & (rank[None] == jnp.arange(slots)[:, None])
    return jnp.sum(matches * nodes[None], axis=1, dtype=jnp.int32), matches.any(axis=1)


def family_cells(
    columns: Int[Array, "N *M"], child: Int[Array, ""], parents: Bool[Array, " N"], levels: int, slots: int
) -> Int[Array, "*M"]:
    def column(node: Array) -> Array:
        return lax.dynamic_index_in_dim(columns, node, keepdims=False, allow_negative_indices=False)

    nodes, used = parent_slots(parents, slots)
    digits = [column(nodes[slot]) * (used[slot] * jnp.int32(levels ** (slot + 1))) for slot in range(slots)]
    return add_all([column(child), *digits])


def network_cells(
    columns: Int[Array, "N M"], adjacency: Bool[Array, "N N"], levels: int, slots: int
) -> Array:
    """`family_cells` of every child, as positions in the children's tables laid end to end."""
    children = jnp.arange(len(adjacency), dtype=jnp.int32)
    cells = jax.vmap(lambda child, parents: family_cells(columns, child, parents, levels, slots))
    return cells(children, adjacency.T) + children[:, None] * levels ** (slots + 1)


def used_rows(parents: Bool[Array, " N"], cardinalities: Int[Array, " N"], levels: int, slots: int) -> Array:
    """Which rows of a child's table belong to real levels of its parents."""
    nodes, used = parent_slots(parents, slots)
    digits = jnp.arange(levels**slots)[:, None] // levels ** jnp.arange(slots)[None] % levels
    return jnp.all(digits < jnp.where(used, cardinalities[nodes], 1)[None], axis=1)


def joint_cells(nodes: int, levels: int) -> Int[Array, "N J"]:
    """Every combination of levels. The first column changes fastest."""
    return jnp.indices((levels,) * nodes, dtype=jnp.int32).reshape(nodes, -1)[::-1]


def joint_index(columns: Int[Array, "N M"], levels: int) -> Int[Array, " M"]:
    """The position of each row among `joint_cells`."""
    return add_all([columns[node] * levels**node for node in range(len(columns))])
