"""Properties of a graph, and the rules that a search must keep."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxregime.kernels.arithmetic import contract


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
