"""How well a graph explains weighted rows of levels, and the search for a better one."""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy
from jaxtyping import Array, Bool, Float, Int

from jaxregime.graphs.dag import EdgeRules
from jaxregime.graphs.exact import members
from jaxregime.graphs.families import family_cells, joint_index
from jaxregime.graphs.improving import improve_exactly, improve_greedily
from jaxregime.kernels.arithmetic import row_sum
from jaxregime.kernels.execution import stored
from jaxregime.kernels.special import log_gamma

Score = Literal["bd", "bic"]


def log_parent_sets(parents: Bool[Array, "*shape N"], like: Array) -> Float[Array, "*shape"]:
    """All numbers of parents are equally likely, or chance edges would multiply with the columns."""
    others = parents.shape[-1] - 1
    log_sets = [math.log(math.comb(others, size)) for size in range(others + 1)]
    return jnp.asarray(log_sets, like.dtype).at[parents.sum(axis=-1)].get(mode="clip")


def score_rounding(rows: Float[Array, ""]) -> Float[Array, ""]:
    """Scores closer than this are tied."""
    return jnp.finfo(rows.dtype).eps * rows * jnp.log(rows + 2) + 1e-7


class Scorer(NamedTuple):
    """A family's score is the sum of `term` over its table's cells, less that over its rows, less `cost`."""

    score: Score
    pseudo_count: float
    cardinalities: Int[Array, " N"]
    levels: int
    rows: Float[Array, ""]

    def term(self, counts: Array, cells: Array | int = 1) -> Array:
        """It is zero for a count of zero, so padding needs no mask."""
        alpha = self.pseudo_count * jnp.asarray(cells, counts.dtype)
        integral = log_gamma if self.score == "bd" else lambda x: xlogy(x, x)
        return jnp.where(counts == 0, 0, integral(counts + alpha) - integral(alpha))

    def cost(self, child_levels: Int[Array, "*shape"], parents: Bool[Array, "*shape N"]) -> Array:
        """The price of having these parents."""
        if self.score == "bd":
            return log_parent_sets(parents, self.rows)
        sizes = jnp.broadcast_to(self.cardinalities.astype(self.rows.dtype), parents.shape)
        return (
            0.5 * jnp.log(self.rows) * (child_levels - 1) * (jnp.where(parents, sizes, 1).prod(axis=-1) - 1)
        )

    @property
    def rounding(self) -> Float[Array, ""]:
        return score_rounding(self.rows)


def _with_margins(joint: Float[Array, "J K"], nodes: int, levels: int) -> Float[Array, " cells"]:
    """An extra level on each axis holds the sum over it, which puts every marginal table in one array."""
    for node in range(nodes):
        along = joint.reshape(levels ** (nodes - 1 - node), levels, -1)
        joint = stored(jnp.concatenate([along, row_sum(along, axis=1)[:, None]], axis=1))
    return joint.ravel()


def _sum_by_table(terms: Float[Array, " cells"], nodes: int, levels: int) -> Float[Array, "S rest"]:
    """Add up the cells of each marginal table, that is, for each set of nodes."""
    for done in range(nodes):
        along = stored(terms).reshape(2**done, levels + 1, -1)
        terms = jnp.stack([along[:, -1], row_sum(along[:, :-1], axis=1)], axis=1)
    return stored(terms).reshape(2**nodes, -1)


def _all_scores(scorer: Scorer, joint: Float[Array, "J K"]) -> Float[Array, "K N S"]:
    """Every child's score with every set of parents, from the joint counts."""
    nodes, levels, regimes = len(scorer.cardinalities), scorer.levels, joint.shape[1]
    margins = _with_margins(joint, nodes, levels)
    by_family = _sum_by_table(scorer.term(margins), nodes, levels).T

    summed = [
        margins.reshape((levels + 1) ** (nodes - 1 - child), levels + 1, -1)[:, -1] for child in range(nodes)
    ]
    row_counts = stored(jnp.stack([x.ravel() for x in summed]))
    row_terms = stored(scorer.term(row_counts, scorer.cardinalities[:, None])).reshape(nodes, -1, regimes)
    by_parents = _sum_by_table(row_terms.swapaxes(0, 1), nodes - 1, levels).reshape(-1, nodes, regimes).T

    sets, children = np.arange(2**nodes)[None], np.arange(nodes)[:, None]
    child_dropped = sets & ((1 << children) - 1) | sets >> (children + 1) << children
    scores = by_family[:, sets | 1 << children] - by_parents[:, children, child_dropped]
    return scores - scorer.cost(scorer.cardinalities[:, None], jnp.asarray(members(nodes))[None])[None]


def search_exactly(
    scorer: Scorer,
    columns: Int[Array, "N M"],
    weights: Float[Array, "K M"],
    adjacency: Bool[Array, "K N N"],
    rules: EdgeRules,
    max_parents: int,
) -> Bool[Array, "K N N"]:
    nodes = len(columns)
    joint = jax.ops.segment_sum(weights.T, joint_index(columns, scorer.levels), scorer.levels**nodes)

    def in_regime(scores: Float[Array, "N S"], current: Bool[Array, "N N"]) -> Bool[Array, "N N"]:
        return improve_exactly(scores, current, rules, max_parents, scorer.rounding)

    return jax.vmap(in_regime)(stored(_all_scores(scorer, joint)), adjacency)


def search_greedily(
    scorer: Scorer,
    columns: Int[Array, "N M"],
    weights: Float[Array, "K M"],
    adjacency: Bool[Array, "K N N"],
    rules: EdgeRules,
    max_parents: int,
) -> Bool[Array, "K N N"]:
    levels = scorer.levels

    def in_regime(given: tuple[Float[Array, " M"], Bool[Array, "N N"]]) -> Bool[Array, "N N"]:
        weight, current = given

        def score(child: Array, parents: Bool[Array, " N"]) -> Float[Array, ""]:
            cells = family_cells(columns, child, parents, levels, max_parents)
            counts = jax.ops.segment_sum(weight, cells, levels ** (max_parents + 1)).reshape(-1, levels)
            child_levels = scorer.cardinalities[child]
            fit = scorer.term(counts).sum() - scorer.term(counts.sum(axis=1), child_levels).sum()
            return fit - scorer.cost(child_levels, parents)

        return improve_greedily(score, current, rules, max_parents, scorer.rounding)

    return lax.map(in_regime, (weights, adjacency))
