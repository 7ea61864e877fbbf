"""The best graph of all, by dynamic programming over sets of nodes. A set is the bits of an integer."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxregime.graphs.dag import EdgeRules
from jaxregime.kernels.execution import stored

MOST_NODES = 10


def members(nodes: int) -> Bool[np.ndarray, "S N"]:
    """Whether node i is in set s."""
    return (np.arange(2**nodes)[:, None] >> np.arange(nodes) & 1).astype(bool)


def _allowed(rules: EdgeRules, max_parents: int) -> Bool[Array, "N S"]:
    inside = members(len(rules.required))
    broken = jnp.where(inside[None], rules.forbidden.T[:, None], rules.required.T[:, None]).any(axis=-1)
    return ~broken & ~inside.T & (inside.sum(axis=1) <= max_parents)[None]


def exact_search(scores: Float[Array, "N S"], rules: EdgeRules, max_parents: int) -> Bool[Array, "N N"]:
    """Maximise the sum over children of `scores[child, set of its parents]`. Ties go to the lower set."""
    nodes, count = scores.shape
    inside, sets, children = members(nodes), np.arange(count), np.arange(nodes)
    scores = stored(jnp.where(_allowed(rules, max_parents), scores, -jnp.inf))

    # best_within[child, s] is the child's best score with parents drawn from s.
    best_within = scores
    for node in range(nodes):
        halves = best_within.reshape(nodes, -1, 2, 1 << node)
        best_within = jnp.maximum(halves, halves[:, :, :1]).reshape(nodes, count)

    # The best graph on a set is the best graph on the set without some node, with that node last.
    without = sets[None] & ~(1 << children[:, None])
    as_last = stored(jnp.where(inside.T, stored(best_within)[children[:, None], without], -jnp.inf))
    best = jnp.zeros(count, scores.dtype)
    for _ in range(nodes):
        candidates = best[without] + as_last
        best = stored(jnp.where(sets == 0, 0, candidates.max(axis=0)))
    last = stored(candidates.argmax(axis=0).astype(jnp.int32))

    remaining, earlier = jnp.int32(count - 1), jnp.zeros(nodes, jnp.int32)
    for _ in range(nodes):
        child = last[remaining]
        remaining = remaining & ~(1 << child)
        earlier = jnp.where(children == child, remaining, earlier)
    parents = jnp.where(sets[None] & ~stored(earlier)[:, None] == 0, scores, -jnp.inf).argmax(axis=1)
    return (parents[None] >> children[:, None] & 1).astype(bool)
