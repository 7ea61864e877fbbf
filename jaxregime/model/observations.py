"""From plain arrays, which may have gaps, to the series that a model reads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.emissions.completions import list_completions
from jaxregime.parts.series import Series, ValueGaps

_SHORT_LENGTHS = (64, 384, 768, 1024, 1536, 2048, 2560, 3584, 5120)


def padded_length(rows: int) -> int:
    """One of few lengths, so that new data rarely compile. Long series grow by a sixteenth at most."""
    step = 1 << max(rows.bit_length() - 5, 0)
    return next((length for length in _SHORT_LENGTHS if length >= rows), -(-rows // step) * step)


def _pad(x: Any, length: int) -> Any:
    if len(x) == length:
        return x
    xp = np if isinstance(x, np.ndarray) else jnp
    return xp.concatenate([x, xp.zeros((length - len(x), *x.shape[1:]), x.dtype)])


def host_series(
    model: RegimeModel,
    values: Float[np.ndarray, "rows C"],
    levels: Int[np.ndarray, "rows N"],
    first: Bool[np.ndarray, " rows"],
    *,
    length: int,
    log_jacobian: Float[np.ndarray, " C"],
    describe: Callable[[int], str],
) -> Series:
    """A series of NumPy arrays, from checked input in which NaN and -1 are gaps."""
    valid = np.arange(length) < len(first)
    values, levels, first = (_pad(x, length) for x in (values, levels, first))
    value_gaps = completions = None
    if (missing := np.isnan(values)).any():
        rows = np.flatnonzero(missing.any(axis=1)).astype(np.int32)
        rows = np.pad(rows, (0, padded_length(len(rows)) - len(rows)), constant_values=length)
        values, value_gaps = np.where(missing, 0, values), ValueGaps(~missing, rows)  # type: ignore[arg-type]
    has_level_gaps = bool(levels.min(initial=0) < 0)
    if has_level_gaps and model.network is not None:
        # An empty row has probability one, but Z's distribution in it takes the whole network.
        needed = valid if model.transition.driver is not None else valid & (levels >= 0).any(axis=1)
        completions = list_completions(levels, np.asarray(model.network.cardinalities), needed, describe)
    return Series(values, levels, first, valid, log_jacobian, value_gaps, completions, has_level_gaps)  # type: ignore[arg-type]


def _refuse_cells(wrong: np.ndarray, cells: np.ndarray, name: str, cause: str) -> None:
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(f"Column {column} of {name} holds {cells[row, column]} at row {row}, which {cause}.")


def make_series(
    model: RegimeModel,
    values: Float[ArrayLike, "T C"] | None = None,
    levels: Int[ArrayLike, "T N"] | None = None,
    *,
    first: Bool[ArrayLike, " T"] | None = None,
    length: int | None = None,
) -> Series:
    """The series for `model`, from continuous `values` and from categorical `levels` that count from zero.

    NaN and -1 are gaps. `first` marks the rows at which a series starts, and `length` pads to that many rows.
    Under `jit` or `vmap` the data must be complete, and a gap makes the likelihood NaN.
    """
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((model, values, levels, first)))
    xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in (values, levels, first)) else np
    given = [xp.asarray(x) for x in (values, levels, first) if x is not None]
    if (values is None and levels is None) or len({len(x) for x in given}) != 1 or not len(given[0]):
        raise ValueError("Give values, levels or both, with the same number of rows, which is at least one.")
    rows = len(given[0])
    length = rows if length is None else length
    if length < rows:
        raise ValueError(f"{rows} rows do not fit in a length of {length}.")

    numbers, codes = (
        xp.zeros((rows, 0), "int8") if x is None else xp.asarray(x).reshape(rows, -1)
        for x in (values, levels)
    )
    numbers = numbers.astype(numbers.dtype if numbers.dtype.kind == "f" else model.transition.probs.dtype)
    starts = (xp.arange(rows) == 0) | (False if first is None else xp.asarray(first, bool))
    log_jacobian = np.zeros(numbers.shape[1], numbers.dtype)
    if xp is jnp:
        padded = (_pad(x, length) for x in (numbers, codes.astype(jnp.int32), starts, jnp.ones(rows, bool)))
        return Series(*padded, jnp.asarray(log_jacobian))  # type: ignore[call-arg]

    _refuse_cells(np.isinf(numbers), numbers, "values", "is not finite")
    codes = np.where(np.isnan(codes), -1, codes)
    discrete = model.emission.discrete
    known = discrete is not None and not traced and len(discrete.cardinalities) == codes.shape[1]
    limits = np.asarray(discrete.cardinalities) if discrete and known else np.inf
    _refuse_cells(
        (codes < -1) | (codes >= limits) | (codes % 1 != 0), codes, "levels", "is not one of its levels"
    )
    series = host_series(
        model,
        numbers,
        codes.astype(np.int32),
        starts,
        length=length,
        log_jacobian=log_jacobian,
        describe="row {}".format,
    )
    return jax.tree.map(jnp.asarray, series)
