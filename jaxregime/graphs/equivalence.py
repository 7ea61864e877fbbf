"""Which directions a DAG shares with every DAG that states the same independences."""

import numpy as np
from jaxtyping import Bool


def compelled(adjacency: Bool[np.ndarray, "N N"]) -> Bool[np.ndarray, "N N"]:
    """The edges of unshielded colliders, and those that Meek's three rules orient from them."""
    apart = ~(adjacency | adjacency.T | np.eye(len(adjacency), dtype=bool))
    directed = adjacency & (apart @ adjacency)
    while True:
        free = adjacency & ~directed
        # Reversed, these would make a new collider or a cycle.
        forced = free & (directed.T @ apart | directed @ directed)
        for parent, child in np.argwhere(free):
            between = (free[parent] | free[:, parent]) & directed[:, child]
            forced[parent, child] |= apart[np.ix_(between, between)].any()
        if not forced.any():
            return directed
        directed |= forced
