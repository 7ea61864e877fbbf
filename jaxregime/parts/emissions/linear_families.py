"""The regression of a continuous node on its parents, from one regime's weighted moments.

Nodes are the N categorical columns and then the C continuous ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxregime.graphs.dag import EdgeRules
from jaxregime.graphs.exact import members
from jaxregime.graphs.families import family_cells, parent_slots
from jaxregime.graphs.improving import improve_exactly, improve_greedily
from jaxregime.kernels.arithmetic import safe_divide
from jaxregime.kernels.execution import MOST_CELLS_AT_ONCE
from jaxregime.parts.emissions.network_scores import log_parent_sets, score_rounding
from jaxregime.parts.prior import Prior


class Layout(NamedTuple):
    cardinalities: Int[Array, " N"]
    levels: int
    max_parents: int

    @property
    def slots(self) -> int:
        """For categorical parents."""
        return min(self.max_parents, len(self.cardinalities))

    def table_rows(self, columns: Int[Array, "N M"], parents: Bool[Array, " N+C"]) -> Int[Array, " M"]:
        """Which of a node's regressions each combination of levels picks."""
        if not self.slots:
            return jnp.zeros(columns.shape[1], jnp.int32)
        return (
            family_cells(columns, jnp.int32(0), parents[: len(columns)], self.levels, self.slots)
            // self.levels
        )

    def cost(self, parents: Bool[Array, " N+C"], rows: Float[Array, ""]) -> Float[Array, ""]:
        """The price of having these parents: BIC's, and that of picking them."""
        by_levels, by_values = jnp.split(parents, [len(self.cardinalities)])
        regressions = jnp.where(by_levels, self.cardinalities, 1).astype(rows.dtype).prod()
        added = regressions * (2 + by_values.sum(dtype=rows.dtype)) - 2
        return 0.5 * jnp.log(rows) * added + log_parent_sets(parents, rows)


class Fitted(NamedTuple):
    """A regression for each combination of the categorical parents' levels."""

    intercepts: Float[Array, " Q"]
    coefficients: Float[Array, "Q C"]
    variances: Float[Array, " Q"]
    totals: Float[Array, " Q"]  # of the weights, imaginary rows included


def _eliminate(matrices: Float[Array, "Q n n"], used: Bool[Array, " n-1"]) -> Float[Array, "Q n"]:
    """Gauss-Jordan. The last column is left with the coefficients, and then the residual sum of squares."""
    floor = 100 * jnp.finfo(matrices.dtype).eps * jnp.diagonal(matrices, 0, 1, 2)
    for p in range(len(used)):
        usable = (used[p] & (matrices[:, p, p] > floor[:, p]))[:, None]
        row = jnp.where(usable, safe_divide(matrices[:, p], matrices[:, p, p, None]), 0)
        matrices = (matrices - matrices[:, :, p, None] * row[:, None]).at[:, p].set(row)
    return matrices[:, :, -1]


class Moments(NamedTuple):
    """Weighted sums of the products of 1 and the continuous columns, by combination of levels."""

    layout: Layout
    columns: Int[Array, "N J"]
    products: Float[Array, "J 1+C 1+C"]
    prior: Prior

    def regress(self, child: Int[Array, ""], parents: Bool[Array, " N+C"]) -> Fitted:
        """`child` counts among the continuous columns."""
        layout, noise = self.layout, self.prior.noise_variance
        nodes, used = parent_slots(parents[len(self.columns) :], min(layout.max_parents, len(noise) - 1))
        picked = jnp.concatenate([jnp.zeros(1, jnp.int32), 1 + nodes, 1 + child[None].astype(jnp.int32)])
        products = jax.ops.segment_sum(
            self.products[:, picked[:, None], picked[None]],
            layout.table_rows(self.columns, parents),
            layout.levels**layout.slots,
        )
        imaginary = jnp.diag(self.prior.variance * jnp.pad(noise, (1, 0))[picked])
        solved = _eliminate(products + imaginary[None], jnp.pad(used, (1, 0), constant_values=True))
        totals = products[:, 0, 0] + self.prior.variance
        return Fitted(
            solved[:, 0],
            jnp.zeros((len(solved), len(noise)), solved.dtype).at[:, nodes].add(solved[:, 1:-1]),
            jnp.where(totals > 0, safe_divide(solved[:, -1], totals), noise[child]),
            totals,
        )

    def score(self, node: Int[Array, ""], parents: Bool[Array, " N+C"]) -> Float[Array, ""]:
        """The node's part of the objective, less what no parents change. A categorical node has none."""
        assert self.prior.rows is not None
        child = jnp.maximum(node - len(self.columns), 0)
        *_, variances, totals = self.regress(child, parents)
        left = jnp.maximum(variances / self.prior.noise_variance[child], jnp.finfo(totals.dtype).eps)
        fit = -0.5 * jnp.sum(totals * jnp.log(left)) - self.layout.cost(parents, self.prior.rows)
        return jnp.where(node < len(self.columns), 0, fit)

    def search(
        self, current: Bool[Array, "N+C N+C"], rules: EdgeRules, exactly: bool
    ) -> Bool[Array, "N+C N+C"]:
        assert self.prior.rows is not None
        nodes, cap, rounding = len(current), self.layout.max_parents, score_rounding(self.prior.rows)
        if not exactly:
            return improve_greedily(self.score, current, rules, cap, rounding)
        inside = members(nodes)
        possible = (~inside & (inside.sum(axis=1, keepdims=True) <= cap)).T
        children, sets = np.nonzero(possible & (np.arange(nodes) >= len(self.columns))[:, None])
        batch = MOST_CELLS_AT_ONCE // ((len(self.products) + self.layout.levels**cap) * (cap + 2) ** 2)
        scores = jax.lax.map(
            lambda family: self.score(*family),
            (children, inside[sets]),
            batch_size=None if batch < len(sets) else len(sets),
        )
        table = jnp.zeros(possible.shape, scores.dtype).at[children, sets].set(scores)
        return improve_exactly(table, current, rules, cap, rounding)
