"""Observations as arrays."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import row_max, row_sum


class Row(NamedTuple):
    values: Float[Array, " C"]
    levels: Int[Array, " N"]


class Inputs(NamedTuple):
    """What is given on a row, and not modelled there. NaN is a gap, or a lag from before the series."""

    lags: Float[Array, "*T P C"] | None = None  # the continuous columns, 1 to P rows earlier
    covariates: Float[Array, "*T X"] | None = None  # an emission reads the first few, a transition the last

    def value_columns(self, columns: slice) -> "Inputs":
        return self._replace(lags=None if self.lags is None else self.lags[..., columns])


NO_INPUTS = Inputs()


def lagged(values: Float[Any, "T C"], first: Bool[Any, " T"], count: int) -> Float[Any, "T P C"] | None:
    if not count:
        return None
    xp: Any = np if isinstance(values, np.ndarray) and isinstance(first, np.ndarray) else jnp
    lags = [values]
    for _ in range(count):
        lags.append(xp.where(first[:, None], np.nan, xp.roll(lags[-1], 1, axis=0)))
    return xp.stack(lags[1:], axis=1)


class Units(NamedTuple):
    """A change of units, to `shift + scale * column`."""

    shift: Float[np.ndarray, " C"]
    scale: Float[np.ndarray, " C"]
    covariate_shift: Float[np.ndarray, " X"] = np.zeros(0)
    covariate_scale: Float[np.ndarray, " X"] = np.zeros(0)

    @property
    def inverse(self) -> "Units":
        shift, scale, covariate_shift, covariate_scale = self
        return Units(-shift / scale, 1 / scale, -covariate_shift / covariate_scale, 1 / covariate_scale)

    @property
    def unshifted(self) -> "Units":
        return self._replace(shift=0 * self.shift, covariate_shift=0 * self.covariate_shift)

    def value_columns(self, columns: slice) -> "Units":
        return self._replace(shift=self.shift[columns], scale=self.scale[columns])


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
    inputs: Inputs = NO_INPUTS
    known: Int[Array, " T"] | None = None  # each row's regime, or -1
    unscored: Bool[Array, "T C"] | None = None  # cells whose regression lacks an input
    has_z_gaps: bool = eqx.field(default=False, static=True)  # in the Z of a logit

    @property
    def observed(self) -> Bool[Array, "T C"]:
        return jnp.ones(self.values.shape, bool) if self.value_gaps is None else self.value_gaps.observed

    @property
    def continues(self) -> Bool[Array, " T"]:
        """Rows that a move leads into."""
        return self.valid & ~self.first

    @property
    def covariates(self) -> Float[Array, "T X"]:
        return self.values[..., :0] if self.inputs.covariates is None else self.inputs.covariates

    @property
    def ends(self) -> Bool[Array, " T"]:
        """Rows that no move leads out of."""
        return ~jnp.roll(self.continues, -1)

    @property
    def positions(self) -> Int[Array, " T"]:
        """Each row's number within its series."""
        number = jnp.arange(len(self.first), dtype=jnp.int32)
        return number - jax.lax.cummax(jnp.where(self.first, number, 0))

    @property
    def with_nan(self) -> Float[Array, "T C"]:
        return jnp.where(self.observed, self.values, jnp.nan)

    @property
    def row_log_jacobian(self) -> Float[Array, " T"]:
        counted = self.observed if self.unscored is None else self.observed & ~self.unscored
        return jnp.where(self.valid, row_sum(jnp.where(counted, self.log_jacobian[None], 0)), 0)

    def value_columns(self, columns: slice) -> "Series":
        gaps = self.value_gaps and self.value_gaps._replace(observed=self.value_gaps.observed[:, columns])
        return dataclasses.replace(
            self,
            values=self.values[:, columns],
            log_jacobian=self.log_jacobian[columns],
            value_gaps=gaps,
            inputs=self.inputs.value_columns(columns),
            unscored=None if self.unscored is None else self.unscored[:, columns],
        )

    def nan_outside(self, cardinalities: Int[Array, " N"]) -> Float[Array, " T"]:
        """Zero, or NaN where a level is out of range. Traced input cannot be refused any other way."""
        outside = (self.levels < (-1 if self.has_level_gaps else 0)) | (self.levels >= cardinalities[None])
        return jnp.where(row_max(outside) & self.valid, jnp.nan, 0)
