"""A search that keeps the current graph unless it finds one that is better by more than `rounding`."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxregime.graphs.dag import EdgeRules
from jaxregime.graphs.exact import exact_search
from jaxregime.graphs.greedy import LocalScore, greedy_search


def _keep_unless_better(
    graphs: Bool[Array, "2 N N"], scores: Float[Array, "2 N"], rules: EdgeRules, rounding: Array
) -> Bool[Array, "N N"]:
    current, found = graphs
    breaks_rules = jnp.where(current, rules.forbidden, rules.required).any()
    return jnp.where(breaks_rules | (jnp.sum(scores[1] - scores[0]) > rounding), found, current)


def improve_exactly(
    scores: Float[Array, "N S"],
    current: Bool[Array, "N N"],
    rules: EdgeRules,
    max_parents: int,
    rounding: Array,
) -> Bool[Array, "N N"]:
    nodes = len(current)
    # Rounding breaks ties between equivalent graphs, and it differs between batch layouts.
    coarse = jnp.round((scores - scores[:, :1]) / rounding)
    graphs = jnp.stack([current, exact_search(coarse, rules, max_parents)])
    sets = jnp.sum(graphs * (1 << np.arange(nodes, dtype=np.int32))[None, :, None], axis=1)
    return _keep_unless_better(graphs, scores[np.arange(nodes)[None], sets], rules, rounding)


def improve_greedily(
    score: LocalScore, current: Bool[Array, "N N"], rules: EdgeRules, max_parents: int, rounding: Array
) -> Bool[Array, "N N"]:
    nodes = len(current)
    graphs = jnp.stack([current, greedy_search(score, rules, max_parents, rounding)])
    families = (jnp.tile(jnp.arange(nodes), 2), graphs.mT.reshape(-1, nodes))
    scores = lax.map(lambda family: score(*family), families).reshape(2, nodes)
    return _keep_unless_better(graphs, scores, rules, rounding)
