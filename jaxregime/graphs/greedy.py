"""Greedy thick-thinning: add the best edge while one helps, then remove the worst while that helps."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxregime.graphs.dag import EdgeRules, reachability

# The score of a child with the given parents.
LocalScore = Callable[[Int[Array, ""], Bool[Array, " N"]], Float[Array, ""]]


class _Search(NamedTuple):
    adjacency: Bool[Array, "N N"]
    reaches: Bool[Array, "N N"]
    gains: Float[Array, "N N"]
    stale: Bool[Array, " N"]  # children whose gains must be worked out again
    thickening: Bool[Array, ""]
    done: Bool[Array, ""]


def _toggle_gains(
    score: LocalScore, child: Array, parents: Bool[Array, " N"], candidates: Bool[Array, " N"], zero: Array
) -> Float[Array, " N"]:
    """The gain from adding or removing each candidate as a parent."""
    nodes = jnp.arange(len(parents))

    def toggled(node: Array) -> Array:
        changed = parents ^ (nodes == node) & (node != child)
        return lax.cond(candidates[node] | (node == child), lambda: score(child, changed), lambda: zero)

    scores = lax.map(toggled, nodes)
    return scores - scores[child]


def greedy_search(
    score: LocalScore, rules: EdgeRules, max_parents: int, least_gain: Float[Array, ""]
) -> Bool[Array, "N N"]:
    """Search from the required edges. A change must gain more than `least_gain`, which covers rounding."""
    nodes = len(rules.required)

    def addable(search: _Search) -> Bool[Array, "N N"]:
        has_room = search.adjacency.sum(axis=0) < max_parents
        return search.thickening & has_room[None] & ~(search.adjacency | search.reaches.T | rules.forbidden)

    def removable(search: _Search) -> Bool[Array, "N N"]:
        return search.adjacency & ~rules.required

    def rescore(search: _Search) -> _Search:
        child = search.stale.argmax()
        candidates = addable(search) | removable(search)
        parents, zero = search.adjacency[:, child], jnp.zeros_like(least_gain)
        gains = _toggle_gains(score, child, parents, candidates[:, child], zero)
        return search._replace(
            gains=search.gains.at[:, child].set(gains), stale=search.stale.at[child].set(False)
        )

    def change(search: _Search) -> _Search:
        search = lax.while_loop(lambda search: search.stale.any(), rescore, search)
        gains = jnp.where(jnp.where(search.thickening, addable(search), removable(search)), search.gains, 0)
        parent, child = jnp.unravel_index(gains.argmax(), gains.shape)
        helps = gains.max() > least_gain
        return _Search(
            adjacency=search.adjacency.at[parent, child].set(search.adjacency[parent, child] ^ helps),
            reaches=search.reaches | helps & search.reaches[:, parent, None] & search.reaches[None, child],
            gains=search.gains,
            stale=search.stale.at[child].set(helps),
            thickening=search.thickening & helps,
            done=~search.thickening & ~helps,
        )

    start = _Search(
        adjacency=rules.required,
        reaches=reachability(rules.required),
        gains=jnp.zeros((nodes, nodes), least_gain.dtype),
        stale=jnp.ones(nodes, bool),
        thickening=jnp.array(True),
        done=jnp.array(False),
    )
    return lax.while_loop(lambda search: ~search.done, change, start).adjacency
