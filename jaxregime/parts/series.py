"""Observations as arrays."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import row_max, row_sum


class Row(NamedTuple):
    values: Float[Array, " C"]
    levels: Int[Array, " N"]


class ValueGaps(NamedTuple):
    observed: Bool[Array, "T C"]
    rows: Int[Array, " G"]  # those with a gap, padded with T


class Completions(NamedTuple):
    """Every way to fill the gaps of each distinct row of levels, which is called a pattern.

    Patterns are numbered below M. Pattern M is padding, or a row with nothing observed, which needs no work.
    """

    columns: Int[Array, "N M"]
    pattern: Int[Array, " M"]
    pattern_of_row: Int[Array, " T"]


class Series(eqx.Module):
    """One or more series, end to end. Build it with `make_series` or `Fit.encode`."""

    values: Float[Array, "T C"]  # the continuous columns; zero in a gap
    levels: Int[Array, "T N"]  # the categorical columns, from zero; -1 in a gap
    first: Bool[Array, " T"]  # rows at which a series starts
    valid: Bool[Array, " T"]  # false on padding, which may only follow the end of a series
    log_jacobian: Float[Array, " C"]  # takes each column's density back to the user's units
    value_gaps: ValueGaps | None = None
    completions: Completions | None = None
    has_level_gaps: bool = eqx.field(default=False, static=True)

    @property
    def observed(self) -> Bool[Array, "T C"]:
        return jnp.ones(self.values.shape, bool) if self.value_gaps is None else self.value_gaps.observed

    @property
    def continues(self) -> Bool[Array, " T"]:
        """Rows that a move leads into."""
        return self.valid & ~self.first

    @property
    def row_log_jacobian(self) -> Float[Array, " T"]:
        return jnp.where(self.valid, row_sum(jnp.where(self.observed, self.log_jacobian[None], 0)), 0)

    def value_columns(self, columns: slice) -> "Series":
        gaps = self.value_gaps and self.value_gaps._replace(observed=self.value_gaps.observed[:, columns])
        return dataclasses.replace(
            self, values=self.values[:, columns], log_jacobian=self.log_jacobian[columns], value_gaps=gaps
        )

    def nan_outside(self, cardinalities: Int[Array, " N"]) -> Float[Array, " T"]:
        """Zero, or NaN where a level is out of range. Traced input cannot be refused any other way."""
        outside = (self.levels < (-1 if self.has_level_gaps else 0)) | (self.levels >= cardinalities[None])
        return jnp.where(row_max(outside) & self.valid, jnp.nan, 0)
