"""Between the rows of a series and the complete rows on which a network works.

A gap is marginalised exactly by listing its completions. Complete data list each combination of levels
once, if there are fewer of those than rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxregime.graphs.families import joint_cells, joint_index
from jaxregime.kernels.arithmetic import finite_shift, safe_log
from jaxregime.parts.emissions.base import Weights
from jaxregime.parts.series import Completions, Series

MOST_COMPLETIONS_OF_A_ROW = 2**16
MOST_ADDED_CELLS = 10**8


def list_completions(
    levels: Int[np.ndarray, "T N"],
    cardinalities: Int[np.ndarray, " N"],
    needed: np.ndarray,
    describe: Callable[[int], str],
    by_row: bool = False,
) -> Completions:
    """Runs on the host, because the size of the result depends on the gaps. Other rows get no pattern.

    With `by_row`, equal rows are patterns of their own, as they must be if their values count too.
    """
    rows = np.flatnonzero(needed)
    as_bytes = np.ascontiguousarray(levels[rows]).view(f"V{levels.shape[1] * levels.itemsize}").ravel()
    _, examples, inverse = np.unique(rows if by_row else as_bytes, return_index=True, return_inverse=True)
    patterns = levels[rows[examples]]
    choices = np.where(patterns < 0, cardinalities, 1)
    with np.errstate(over="ignore"):
        counts = choices.prod(axis=1, dtype=float)
    if counts.max(initial=0) > MOST_COMPLETIONS_OF_A_ROW:
        row = rows[(counts > MOST_COMPLETIONS_OF_A_ROW)[inverse].argmax()]
        raise ValueError(
            f"The {(levels[row] < 0).sum()} missing cells at {describe(row)} can be filled in more than "
            f"{MOST_COMPLETIONS_OF_A_ROW:,} ways, which is the limit for a network. "
            "Leave out the columns with most gaps, or use a model without a network."
        )
    if (counts - 1).sum() * levels.shape[1] > MOST_ADDED_CELLS:
        raise ValueError(
            f"Filling every gap in every way adds more than {MOST_ADDED_CELLS:,} cells, which is the "
            f"limit for a network. Most come from rows like {describe(rows[examples[counts.argmax()]])}."
        )

    counts = counts.astype(np.int64)
    pattern = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(pattern)) - (counts.cumsum() - counts)[pattern]
    size = max(64, 1 << len(pattern).bit_length())  # few sizes, so few compilations
    columns = np.zeros((levels.shape[1], size), np.int32)
    for column, known, choice in zip(columns, patterns.T, choices.T, strict=True):
        number, digit = np.divmod(number, choice[pattern])
        column[: len(pattern)] = np.maximum(known[pattern], digit)
    pattern_of_row = np.full(len(levels), size, np.int32)
    pattern_of_row[rows] = inverse
    pattern = np.pad(pattern.astype(np.int32), (0, size - len(pattern)), constant_values=size)
    return Completions(columns, pattern, pattern_of_row)  # type: ignore[arg-type]


class DistinctRows(NamedTuple):
    """`Completions`, with None where patterns are the completions themselves, or the rows."""

    columns: Int[Array, "N M"]
    pattern: Int[Array, " M"] | None
    pattern_of_row: Int[Array, " T"] | None


def distinct_rows(series: Series, levels: int) -> DistinctRows:
    if series.completions is not None:
        return DistinctRows(*series.completions)
    if series.has_level_gaps:
        raise ValueError("This series has gaps and was made for a model without a network. Make it again.")
    rows, nodes = series.levels.shape
    if levels**nodes <= rows:
        return DistinctRows(joint_cells(nodes, levels), None, joint_index(series.levels.T, levels))
    return DistinctRows(series.levels.T, None, None)


def _log_sum_by(group: Int[Array, " M"], log_joint: Float[Array, "M K"], groups: int) -> Float[Array, "G K"]:
    shift = finite_shift(jax.ops.segment_max(log_joint, group, groups))
    return shift + safe_log(jax.ops.segment_sum(_exp_within(group, log_joint, shift), group, groups))


def _exp_within(group: Int[Array, " M"], log_joint: Float[Array, "M K"], shift: Float[Array, "G K"]) -> Array:
    return jnp.exp(log_joint - jnp.take(shift, group, axis=0, fill_value=jnp.inf))


def _to_rows(rows: DistinctRows, by_pattern: Array) -> Array:
    if rows.pattern_of_row is None:
        return by_pattern
    return jnp.take(by_pattern, rows.pattern_of_row, axis=0, fill_value=0)


def log_marginal(rows: DistinctRows, log_joint: Float[Array, "K M"]) -> Float[Array, "T K"]:
    """log p(each row's observed cells | regime)."""
    if rows.pattern is None:
        return _to_rows(rows, log_joint.T)
    return _to_rows(rows, _log_sum_by(rows.pattern, log_joint.T, len(rows.pattern)))


def log_marginal_by_level(
    rows: DistinctRows, log_joint: Float[Array, "K M"], column: Int[Array, ""], levels: int
) -> Float[Array, "T K L"]:
    """log p(each row's observed cells, the column's level | regime)."""
    regimes, size = log_joint.shape
    pattern = jnp.arange(size) if rows.pattern is None else rows.pattern
    by_level = _log_sum_by(pattern * levels + rows.columns[column], log_joint.T, size * levels)
    return _to_rows(rows, by_level.reshape(size, levels, regimes)).mT


def share_out(rows: DistinctRows, log_joint: Float[Array, "K M"], weights: Weights, levels: int) -> Array:
    """Each completion's part of the rows' weights, as [K, M]."""
    regimes, size = log_joint.shape
    if rows.pattern_of_row is None:
        return weights.regimes.T
    if rows.pattern is None:
        return jax.ops.segment_sum(weights.regimes, rows.pattern_of_row, size).T
    group, by_row = rows.pattern, weights.regimes
    if weights.driver_levels is not None:
        group, by_row = group * levels + rows.columns[weights.driver], weights.driver_levels.mT
    totals = jax.ops.segment_sum(by_row, rows.pattern_of_row, size).reshape(-1, regimes)
    shares = _exp_within(group, log_joint.T, finite_shift(_log_sum_by(group, log_joint.T, len(totals))))
    return (shares * jnp.take(totals, group, axis=0, fill_value=0)).T
