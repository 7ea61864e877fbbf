"""The joint normal law of a network's continuous nodes, in one regime and at given levels."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxregime.kernels.arithmetic import contract, row_sum
from jaxregime.kernels.factors import factorise
from jaxregime.parts.series import Series


class Filled(NamedTuple):
    values: Float[Array, "M C"]  # with its conditional mean in each gap
    log_density: Float[Array, " M"]  # of the observed cells
    uncertainty: Float[Array, "G C C"] | None  # the gaps' conditional covariance, on the rows that have any


class LinearSystem(NamedTuple):
    """y = intercepts + coefficients @ y + noise, for each of M rows or for all alike."""

    intercepts: Float[Array, "#M C"]
    coefficients: Float[Array, "#M C C"]
    variances: Float[Array, "#M C"]

    def _log_density(self, values: Float[Array, "M C"]) -> Float[Array, " M"]:
        if len(self.coefficients) == 1:
            explained = contract("mp,cp->mc", values, self.coefficients[0])
        else:
            explained = row_sum(self.coefficients * values[:, None])
        squares = (values - self.intercepts - explained) ** 2 * (1 / self.variances)
        return -0.5 * row_sum(squares + jnp.log(2 * math.pi * self.variances))

    def _condition(
        self, values: Float[Array, " C"], observed: Bool[Array, " C"]
    ) -> tuple[Array, Array, Array]:
        """For one row: its filled values, the log of its gaps' volume, and their covariance."""
        identity, scale = jnp.eye(len(values), dtype=values.dtype), jax.lax.rsqrt(self.variances)
        whiten = scale[:, None] * (identity - self.coefficients)
        of_gaps = jnp.where(observed[None], 0, whiten)
        factors = factorise(contract("ci,cj->ij", of_gaps, of_gaps) + identity * observed[None])
        covariance = factors.solve(identity) * ~observed[None]
        pull = contract("ci,c->i", of_gaps, scale * self.intercepts - row_sum(whiten * values[None]))
        log_volume = jnp.where(
            observed, 0, 0.5 * math.log(2 * math.pi) - jnp.log(jnp.diagonal(factors.root))
        ).sum()
        return values + row_sum(covariance * pull[None]), log_volume, covariance

    def fill(self, series: Series) -> Filled:
        if series.value_gaps is None:
            return Filled(series.values, self._log_density(series.values), None)
        observed, rows = series.value_gaps
        own = jax.tree.map(lambda x: jnp.take(x, rows, axis=0, mode="clip"), (self, series.values, observed))
        filled, log_volume, uncertainty = jax.vmap(LinearSystem._condition)(*own)
        values = series.values.at[rows].set(filled, mode="drop")
        return Filled(values, self._log_density(values).at[rows].add(log_volume, mode="drop"), uncertainty)

    def solve(self, sources: Float[Array, "M C J"]) -> Float[Array, "M C J"]:
        """Pass the sources down the graph, in which no path is longer than the number of nodes."""

        def deeper(_: int, values: Array) -> Array:
            return sources + contract("mcp,mpj->mcj", self.coefficients, values)

        return jax.lax.fori_loop(1, sources.shape[1], deeper, sources)

    def moments(self) -> tuple[Float[Array, "M C"], Float[Array, "M C"]]:
        sources = jnp.dstack([self.intercepts, jax.vmap(jnp.diag)(jnp.sqrt(self.variances))])
        solved = self.solve(sources)
        return solved[..., 0], row_sum(solved[..., 1:] ** 2)
