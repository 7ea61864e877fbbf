"""The covariates that a user gives for rows that are yet to come."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxregime.model.outlook import covariate_rows
from jaxregime.model.regime_model import RegimeModel
from jaxregime.tables.rows import Data, Rows, arrange, show
from jaxregime.tables.schema import Schema, require_columns
from jaxregime.tables.specs import check_count

MOST_DRAWN_ROWS = 10**8


def read_covariates(schema: Schema, covariates: Data, steps: int, by_series: bool) -> tuple[Rows, np.ndarray]:
    if covariates is None:
        raise ValueError(
            f"The model reads {show(tuple(schema.given_names))}. Give covariates= for {steps} rows."
        )
    covariates = pd.DataFrame(covariates) if isinstance(covariates, Mapping) else covariates
    rows = arrange(covariates, schema.sequence if by_series else None, schema.given_names)
    require_columns(rows, schema.given_names, "covariates=")
    if (fewest := np.diff(rows.ends, prepend=-1).min()) < steps:
        raise ValueError(f"covariates= needs {steps} rows{' for each series' * by_series}; got {fewest}.")
    starts = np.flatnonzero(rows.first)
    cells, used = schema.covariates(rows), starts[:, None] + np.arange(steps)
    schema.refuse_gaps(
        rows, np.isnan(cells) & np.isin(np.arange(len(cells)), used)[:, None], "but it is needed"
    )
    return rows, cells[used]


def future_covariates(
    schema: Schema,
    model: RegimeModel,
    covariates: Data,
    steps: int,
    series_names: pd.Index | None,
    last_dates: Sequence[pd.Timestamp | None],
) -> np.ndarray | None:
    """As [series, step, covariate], if the forecast needs any."""
    if covariates is not None and not schema.given:
        raise ValueError("The model has no regressors or covariates, so a forecast takes none.")
    if not (needed := covariate_rows(model, check_count("steps", steps, most=10**6))):
        return None
    rows, future = read_covariates(schema, covariates, needed, series_names is not None)
    order = np.zeros(1, int)
    if series_names is not None and rows.series_names is not None:
        order = rows.series_names.get_indexer(series_names)
        if (order < 0).any():
            raise ValueError(f"covariates= has no rows for the series {show(series_names[order.argmin()])}.")
    for row, last in zip(np.flatnonzero(rows.first)[order], last_dates, strict=True):
        if last is not None and (first := rows.instant(row)) is not None and first <= last:
            raise ValueError(
                f"covariates= must begin after the data's last row, {show(last)}; got {rows.describe(row)}."
            )
    return future[order]


def future_of(
    schema: Schema, model: RegimeModel, rows: Rows, steps: int, covariates: Data
) -> np.ndarray | None:
    """`future_covariates`, for forecasts from the end of each series."""
    if model.transition.covariates:
        refuse_undriven(schema, model, rows)
    return future_covariates(
        schema, model, covariates, steps, rows.series_names, list(map(rows.instant, rows.ends))
    )


def refuse_undriven(schema: Schema, model: RegimeModel, rows: Rows) -> None:
    gaps = np.isnan(schema.covariates(rows))
    gaps[:, : model.emission.regressors] = False
    schema.refuse_gaps(rows, gaps, "but the move to the next row depends on it")


def check_draws(steps: int, draws: int, series: int) -> int:
    return check_count("paths", draws, most=max(MOST_DRAWN_ROWS // (steps * series), 1))
