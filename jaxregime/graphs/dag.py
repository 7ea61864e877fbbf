"""Properties of a graph, and the rules that a search must keep."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import contract

_TOGGLES_PER_PAIR = 100


class EdgeRules(NamedTuple):
    required: Bool[Array, "N N"]
    forbidden: Bool[Array, "N N"]


def reachability(adjacency: Bool[Array, "N N"]) -> Bool[Array, "N N"]:
    """Whether a directed path, which may be empty, leads from i to j."""
    reaches = adjacency | jnp.eye(len(adjacency), dtype=bool)
    for _ in range(len(adjacency).bit_length()):
        paths = reaches.astype(jnp.float32)
        reaches = contract("ij,jk->ik", paths, paths) > 0
    return reaches


def topological_order(adjacency: Bool[Array, "N N"]) -> Int[Array, " N"]:
    """The nodes, parents first. A child has more ancestors than any of its parents."""
    return jnp.argsort(reachability(adjacency).sum(axis=0))


def uniform_dag(key: PRNGKeyArray, nodes: int) -> Bool[Array, "N N"]:
    """Melançon's chain, which toggles a random edge unless that closes a cycle. Its limit is uniform."""

    def toggle(adjacency: Bool[Array, "N N"], pair: Int[Array, " 2"]) -> tuple[Bool[Array, "N N"], None]:
        parent, child = pair
        added = ~adjacency[parent, child] & ~reachability(adjacency)[child, parent]
        return adjacency.at[parent, child].set(added), None

    pairs = jax.random.randint(key, (_TOGGLES_PER_PAIR * nodes**2, 2), 0, nodes)
    return jax.lax.scan(toggle, jnp.zeros((nodes, nodes), bool), pairs)[0]
