"""Where a child and its parents fall in a padded probability table.

Every column is padded to L levels. The child's level is the last digit of a cell's number in base L, and
its parents, in the order of their columns, are the digits before it, from the right.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxregime.kernels.arithmetic import add_all, contract, row_sum
from jaxregime.kernels.execution import stored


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

    nodes, used = map(stored, parent_slots(parents, slots))
    digits = [column(nodes[slot]) * (used[slot] * jnp.int32(levels ** (slot + 1))) for slot in range(slots)]
    return add_all([column(child), *digits])


def network_cells(
    columns: Int[Array, "N M"], adjacency: Bool[Array, "K N N"], levels: int, slots: int
) -> Int[Array, "K N M"]:
    """`family_cells` of every child in every graph, as one product. Tables are small enough for float32."""
    regimes, nodes, _ = adjacency.shape
    earlier = np.triu(np.ones((nodes, nodes), np.float32))
    slot = contract("kpc,pq->kcq", adjacency.astype(jnp.float32), earlier).astype(jnp.int32)
    strides = jnp.asarray(levels ** np.arange(slots + 1), jnp.float32).at[slot].get(mode="clip")
    strides = jnp.where(adjacency.mT, strides, np.eye(nodes, dtype=np.float32)[None])
    cells = contract("fp,pm->fm", strides.reshape(-1, nodes), columns.astype(jnp.float32))
    return cells.astype(jnp.int32).reshape(regimes, nodes, -1)


def packed_rows(
    adjacency: Bool[Array, "K N N"], levels: int, slots: int
) -> tuple[Int[Array, "K R"], Int[np.ndarray, " R"], Int[Array, "K N"]]:
    """The child and the position of each row that can be in use, and where each child's rows begin.

    In a DAG, the node with the i-th fewest parents has at most i. With few nodes that leaves out most rows.
    """
    nodes = adjacency.shape[-1]
    sizes = levels ** np.minimum(np.arange(nodes), slots)
    starts, owner = np.cumsum(sizes) - sizes, np.repeat(np.arange(nodes), sizes)
    key = row_sum(adjacency.astype(jnp.int32), axis=1) * nodes + np.arange(nodes, dtype=np.int32)[None]
    rank = stored(jnp.sum(key[:, None, :] < key[:, :, None], axis=-1, dtype=jnp.int32))
    child = stored(jnp.argmax(rank[:, None, :] == np.arange(nodes)[None, :, None], axis=-1).astype(jnp.int32))
    within = (np.arange(len(owner)) - starts[owner]).astype(np.int32)
    return stored(child[:, owner]), within, jnp.asarray(starts, jnp.int32)[rank]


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
