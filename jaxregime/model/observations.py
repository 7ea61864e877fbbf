"""From plain arrays, which may have gaps, to the series that a model reads."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.base import is_traced
from jaxregime.parts.emissions.completions import list_completions
from jaxregime.parts.series import Inputs, Series, ValueGaps, lagged

_ALIGNMENT = 64
_SHORT_LENGTHS = (64, 384, 768, 1024, 1536, 2048, 2560, 3584, 5120)


def padded_length(rows: int) -> int:
    """One of few lengths, so that new data rarely compile. Long series grow by a sixteenth at most."""
    step = 1 << max(rows.bit_length() - 5, 0)
    return next((length for length in _SHORT_LENGTHS if length >= rows), -(-rows // step) * step)


def aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """An empty array that JAX can read in place on a CPU."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _pad(x: Any, length: int) -> Any:
    if x is None or len(x) == length:
        return x
    xp = np if isinstance(x, np.ndarray) else jnp
    return xp.concatenate([x, xp.zeros((length - len(x), *x.shape[1:]), x.dtype)])


def with_inputs(
    model: RegimeModel,
    series: Series,
    covariates: Float[Any, "T X"] | None,
    earlier: Float[Any, "W C"] | None = None,
) -> Series:
    """The series with its lags and covariates. `earlier` holds rows that came just before it."""
    if not (count := model.emission.lags) and covariates is None:
        return series
    xp: Any = np if isinstance(series.values, np.ndarray) else jnp
    values = (
        series.values
        if series.value_gaps is None
        else xp.where(series.value_gaps.observed, series.values, np.nan)
    )
    first, rows = series.first, len(values)
    if earlier is not None:
        values = xp.concatenate([earlier, values])
        first = xp.arange(len(values)) == 0
    lags = lagged(values, first, count)
    inputs = Inputs(None if lags is None else lags[-rows:], covariates)
    unscored = xp.broadcast_to(model.emission.unscored(inputs), series.values.shape)
    return dataclasses.replace(series, inputs=inputs, unscored=unscored)


def _has_z_gaps(model: RegimeModel, missing: Bool[np.ndarray, "T C"], levels: Int[np.ndarray, "T N"]) -> bool:
    if model.logit is None or not model.logit.z_features:
        return False
    return bool((levels[:, model.z_level] < 0 if model.z_value is None else missing[:, model.z_value]).any())


def host_series(
    model: RegimeModel,
    values: Float[np.ndarray, "rows C"],
    levels: Int[np.ndarray, "rows N"],
    first: Bool[np.ndarray, " rows"],
    *,
    covariates: Float[np.ndarray, "rows X"] | None,
    known: Int[np.ndarray, " rows"] | None,
    length: int,
    log_jacobian: Float[np.ndarray, " C"],
    describe: Callable[[int], str],
) -> Series:
    """A series of NumPy arrays, from checked input in which NaN and -1 are gaps."""
    valid = _pad(np.ones(len(first), bool), length)
    values, levels, first, covariates, known = (
        _pad(x, length) for x in (values, levels, first, covariates, known)
    )
    value_gaps = completions = None
    if (missing := np.isnan(values)).any():
        rows = np.flatnonzero(missing.any(axis=1)).astype(np.int32)
        rows = np.pad(rows, (0, padded_length(len(rows)) - len(rows)), constant_values=length)
        values, value_gaps = np.where(missing, 0, values), ValueGaps(~missing, rows)  # type: ignore[arg-type]
    has_level_gaps, network = bool(levels.min(initial=0) < 0), model.network
    if has_level_gaps and network is not None and network.discrete is not None:
        # An empty row has probability one, but Z's distribution in it takes the whole network.
        needed = valid if model.z_level is not None or network.width else valid & (levels >= 0).any(axis=1)
        cardinalities = np.asarray(network.cardinalities)
        completions = list_completions(levels, cardinalities, needed, describe, by_row=network.width > 0)
    arrays: Any = (values, levels, first, valid, log_jacobian, value_gaps, completions, has_level_gaps)
    series = Series(*arrays, known=known, has_z_gaps=_has_z_gaps(model, missing, levels))  # type: ignore[misc, arg-type]
    return with_inputs(model, series, covariates)


def taken_rows(model: RegimeModel, series: Series, rows: Int[np.ndarray, " taken"]) -> Series:
    """Some rows of a series on the host, with -1 for padding. A new series starts wherever they jump."""
    at = np.maximum(rows, 0)
    given = (series.values, series.levels, series.first, series.inputs.covariates, series.known)
    values, levels, first, covariates, known = jax.tree.map(lambda x: np.asarray(x)[at], given)
    if series.value_gaps is not None:
        values[~np.asarray(series.value_gaps.observed)[at]] = np.nan
    first |= np.diff(rows, prepend=-2) != 1
    whole = host_series(
        model,
        values,
        levels,
        first,
        covariates=covariates,
        known=known,
        length=len(rows),
        log_jacobian=np.asarray(series.log_jacobian),
        describe="row {}".format,
    )
    valid: Any = rows >= 0
    return dataclasses.replace(whole, first=first & valid, valid=valid)


def _refuse_cells(wrong: np.ndarray, cells: np.ndarray, name: str, cause: str) -> None:
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(f"Column {column} of {name} holds {cells[row, column]} at row {row}, which {cause}.")


def lacking_covariates(
    model: RegimeModel, covariates: np.ndarray, first: np.ndarray
) -> Bool[np.ndarray, "T X"]:
    """The gaps that leave a move without a probability. No move follows a series' last row."""
    drives = np.arange(covariates.shape[1]) >= model.emission.regressors
    return np.isnan(covariates) & drives & ~np.roll(first, -1)[:, None]


def _check(model: RegimeModel, numbers: np.ndarray, codes: np.ndarray) -> None:
    discrete = model.emission.discrete
    checkable = (
        discrete is not None and not is_traced(model) and len(discrete.cardinalities) == codes.shape[1]
    )
    limits = np.asarray(discrete.cardinalities) if discrete and checkable else np.inf
    _refuse_cells(np.isinf(numbers), numbers, "values", "is not finite")
    _refuse_cells(
        (codes < -1) | (codes >= limits) | (codes % 1 != 0), codes, "levels", "is not one of its levels"
    )


def make_series(
    model: RegimeModel,
    values: Float[ArrayLike, "T C"] | None = None,
    levels: Int[ArrayLike, "T N"] | None = None,
    *,
    covariates: Float[ArrayLike, "T X"] | None = None,
    known: Int[ArrayLike, " T"] | None = None,
    first: Bool[ArrayLike, " T"] | None = None,
    length: int | None = None,
) -> Series:
    """The series for `model`, from continuous `values` and from categorical `levels` that count from zero.

    NaN and -1 are gaps. `covariates` holds the emission's regressors and then the transition's covariates,
    and `known` each row's regime, or -1. `first` marks the rows at which a series starts, and `length` pads
    to that many rows. Under `jit` or `vmap` the data must be complete, and a gap makes the likelihood NaN.
    """
    xp: Any = jnp if is_traced(values, levels, covariates, known, first) else np
    given = [xp.asarray(x) for x in (values, levels, covariates, known, first) if x is not None]
    if (values is None and levels is None) or len({len(x) for x in given}) != 1 or not len(given[0]):
        raise ValueError("Give values, levels or both, with the same number of rows, which is at least one.")
    rows = len(given[0])
    length = rows if length is None else length
    if length < rows:
        raise ValueError(f"{rows} rows do not fit in a length of {length}.")

    numbers, codes, inputs = (
        xp.zeros((rows, 0), "int8") if x is None else xp.asarray(x).reshape(rows, -1)
        for x in (values, levels, covariates)
    )
    if inputs.shape[1] != model.covariates:
        raise ValueError(f"The model reads {model.covariates} covariates; got {inputs.shape[1]}.")
    numbers = numbers.astype(numbers.dtype if numbers.dtype.kind == "f" else model.transition.probs.dtype)
    inputs = inputs.astype(numbers.dtype) if model.covariates else None
    starts = (xp.arange(rows) == 0) | (False if first is None else xp.asarray(first, bool))
    log_jacobian = np.zeros(numbers.shape[1], numbers.dtype)
    if xp is jnp:
        padded = (_pad(x, length) for x in (numbers, codes.astype(jnp.int32), starts, jnp.ones(rows, bool)))
        regimes = None if known is None else _pad(jnp.asarray(known, jnp.int32), length)
        series = Series(*padded, jnp.asarray(log_jacobian), known=regimes)  # type: ignore[call-arg, misc]
        return with_inputs(model, series, _pad(inputs, length))

    codes = np.where(np.isnan(codes), -1, codes)
    _check(model, numbers, codes)
    if inputs is not None:
        _refuse_cells(np.isinf(inputs), inputs, "covariates", "is not finite")
        _refuse_cells(lacking_covariates(model, inputs, starts), inputs, "covariates", "a move depends on")
    if known is not None:
        known = np.nan_to_num(np.asarray(known), nan=-1)
        _refuse_cells(
            ~np.isin(known, range(-1, model.regimes))[:, None], known[:, None], "known", "is no regime"
        )
    series = host_series(
        model,
        numbers,
        codes.astype(np.int32),
        starts,
        covariates=inputs,
        known=None if known is None else known.astype(np.int32),
        length=length,
        log_jacobian=log_jacobian,
        describe="row {}".format,
    )
    return jax.tree.map(jnp.asarray, series)
