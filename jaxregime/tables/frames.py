"""Arrays as DataFrames, with the user's labels and units."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from jaxregime.model.forecasting import Forecast
from jaxregime.parts.emissions.base import Marginals
from jaxregime.tables.rows import Rows
from jaxregime.tables.schema import Schema


def quantile_names(levels: Iterable[float]) -> list[str]:
    return [f"{100 * level:g}%" for level in levels]


def by_column(
    schema: Schema, marginals: Marginals, index: pd.Index, before: dict[Hashable, pd.DataFrame] | None = None
) -> pd.DataFrame:
    """A block of columns for each of the user's: its mean and sd, or the probability of each level."""
    means, variances, probs = map(np.asarray, marginals[:3])
    blocks = {}
    for position, number in enumerate(schema.continuous):
        moments = {
            "mean": number.decode(means[:, position]),
            "sd": number.sd * np.sqrt(variances[:, position]),
        }
        blocks[number.name] = pd.DataFrame(moments, index)
    for position, category in enumerate(schema.categorical):
        blocks[category.name] = pd.DataFrame(
            probs[:, position, : len(category.levels)], index, category.levels
        )
    ordered = (before or {}) | {name: blocks[name] for name in schema.names}
    columns = pd.MultiIndex.from_tuples([(name, item) for name, block in ordered.items() for item in block])
    return pd.DataFrame(np.hstack(list(ordered.values())), index, columns)


def step_index(rows: Rows, steps: int) -> pd.Index:
    """A row for each step past each series."""
    index = pd.RangeIndex(1, steps + 1, name="step")
    return index if rows.series_names is None else pd.MultiIndex.from_product([rows.series_names, index])


def forecast_frame(schema: Schema, index: pd.Index, forecast: Forecast) -> pd.DataFrame:
    """`index` labels each step from each origin."""
    regimes, *columns = (None if x is None else x.reshape(-1, *x.shape[2:]) for x in forecast[:4])
    marginals = Marginals(*columns)  # type: ignore[arg-type]
    table = by_column(schema, marginals, index, {schema.free_name("regime"): pd.DataFrame(regimes, index)})
    if forecast.standard_error:
        table[schema.free_name("simulation"), "standard_error"] = float(forecast.standard_error)
    return table
