"""Arrays as DataFrames, with the user's labels and units."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd

from jaxregime.model.forecasting import Forecast
from jaxregime.model.paths import Paths
from jaxregime.parts.emissions.base import Marginals
from jaxregime.tables.schema import Schema


def quantile_names(levels: Iterable[float]) -> list[str]:
    return [f"{100 * level:g}%" for level in levels]


def by_column(
    schema: Schema,
    marginals: Marginals,
    index: pd.Index,
    before: dict[Hashable, pd.DataFrame] | None = None,
    quantiles: dict[str, np.ndarray] | None = None,
) -> pd.DataFrame:
    """A block of columns for each of the user's: its mean and sd, or the probability of each level."""
    means, variances, probs = map(np.asarray, marginals[:3])
    blocks = {}
    for position, number in enumerate(schema.continuous):
        moments = {
            "mean": number.decode(means[:, position]),
            "sd": number.sd * np.sqrt(variances[:, position]),
        }
        moments |= {name: number.decode(values[:, position]) for name, values in (quantiles or {}).items()}
        blocks[number.name] = pd.DataFrame(moments, index)
    for position, category in enumerate(schema.categorical):
        blocks[category.name] = pd.DataFrame(
            probs[:, position, : len(category.levels)], index, category.levels
        )
    ordered = (before or {}) | {name: blocks[name] for name in schema.names}
    columns = pd.MultiIndex.from_tuples([(name, item) for name, block in ordered.items() for item in block])
    return pd.DataFrame(np.hstack(list(ordered.values())), index, columns)


def step_index(series_names: pd.Index | None, steps: int) -> pd.Index:
    """A row for each step past each series."""
    index = pd.RangeIndex(1, steps + 1, name="step")
    return index if series_names is None else pd.MultiIndex.from_product([series_names, index])


def forecast_frame(
    schema: Schema,
    index: pd.Index,
    forecast: Forecast,
    levels: Sequence[float] = (),
    labels: pd.Index | None = None,
) -> pd.DataFrame:
    """`index` labels each step from each origin, and `labels` the regimes."""
    regimes, *columns = (None if x is None else x.reshape(-1, *x.shape[2:]) for x in forecast[:4])
    marginals = Marginals(*columns)  # type: ignore[arg-type]
    quantiles = None
    if forecast.quantiles is not None:
        by_level = np.reshape(forecast.quantiles, (len(index), len(levels), -1)).swapaxes(0, 1)
        quantiles = dict(zip(quantile_names(levels), by_level, strict=True))
    table = by_column(
        schema,
        marginals,
        index,
        {schema.free_name("regime"): pd.DataFrame(regimes, index, labels)},
        quantiles,
    )
    if forecast.standard_error:
        table[schema.free_name("simulation"), "standard_error"] = float(forecast.standard_error)
    return table


def drawn_frame(schema: Schema, regimes: np.ndarray, values: np.ndarray, levels: np.ndarray) -> pd.DataFrame:
    """Drawn rows as a user would hold them, with the regime of each."""
    cells = {}
    for number, x in zip(schema.continuous, values.T, strict=True):
        cells[number.name] = x.astype(np.int64) if number.measure == "mass" else number.decode(x)
    cells |= {column.name: column.decode(x) for column, x in zip(schema.categorical, levels.T, strict=True)}
    return pd.DataFrame(
        {name: cells[name] for name in schema.names} | {schema.free_name("regime"): regimes.astype(int)}
    )


def paths_frame(schema: Schema, series_names: pd.Index | None, paths: Paths) -> pd.DataFrame:
    """A row for each step of each path from each series."""
    _, steps, draws = paths.regimes.shape
    axes = [pd.RangeIndex(draws, name="path"), pd.RangeIndex(1, steps + 1, name="step")]
    index = pd.MultiIndex.from_product(axes if series_names is None else [series_names, *axes])
    return drawn_frame(
        schema, *(np.swapaxes(x, 1, 2).reshape(len(index), *x.shape[3:]) for x in paths)
    ).set_axis(index)
