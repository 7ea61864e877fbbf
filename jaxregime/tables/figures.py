"""A fit's figures. Each is a matplotlib figure, and needs the `plots` extra."""

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxregime.learn.devices import on_host
from jaxregime.model import semi_markov
from jaxregime.model.ages import law_ages
from jaxregime.tables import edges
from jaxregime.tables.columns import CategoricalColumn, as_numbers
from jaxregime.tables.rows import Data, Rows, arrange
from jaxregime.tables.schema import Schema
from jaxregime.tables.specs import check_count

if TYPE_CHECKING:
    from jaxregime.plots.style import Figure

_LONGEST_SPELL_DRAWN = 10_000


def _plots(module: str) -> Any:
    return importlib.import_module(f"jaxregime.plots.{module}")


def _checked(last: int | None) -> int | None:
    return None if last is None else check_count("last", last)


def _drawable(schema: Schema, rows: Rows, cut: bool) -> pd.DataFrame:
    """The modelled columns, as floats or as the model's levels. Numbers become levels only if `cut`."""
    cells = [
        pd.Categorical.from_codes(column.encode(rows), pd.Index(column.levels, tupleize_cols=False))
        if isinstance(column, CategoricalColumn)
        and (cut or column.cuts is None or rows.frame[column.name].dtype.kind not in "iuf")
        else as_numbers(rows, column.name)
        for column in schema.columns
    ]
    return pd.DataFrame(dict(enumerate(cells))).set_axis(pd.Index(schema.names, tupleize_cols=False), axis=1)


def regimes_figure(
    schema: Schema,
    data: Data,
    probabilities: pd.DataFrame,
    show: Data,
    smooth: bool = False,
    last: int | None = None,
) -> "Figure":
    columns = _drawable(schema, schema.arrange(data), cut=False)
    if show is not None and np.size(show):
        others = arrange(show).frame
        if not probabilities.index.isin(others.index).any():
            raise ValueError("show= has none of the data's row labels, so it cannot be drawn beside them.")
        others = others.reindex(probabilities.index).astype(float).reset_index(drop=True)
        columns = pd.concat([others, columns], axis=1)
    return _plots("series").regimes(
        columns, probabilities, "all rows" if smooth else "rows so far", _checked(last)
    )


class Figures:
    """The methods of `Fit` that draw."""

    def plot(
        self: Any, data: Data, *, smooth: bool = False, show: Data = None, last: int | None = None
    ) -> "Figure":
        """The columns shaded by regime, over the regimes' probabilities. Only `smooth` looks ahead.

        `show` holds other columns to draw on top, such as the prices behind returns. `last` is how
        many rows to draw: by default, those of the latest 150 spells.
        """
        probabilities = self.smooth(data) if smooth else self.filter(data)
        return regimes_figure(self.schema, data, probabilities, show, smooth, last)

    def plot_networks(self: Any) -> "Figure":
        """Each regime's network, with the edges marked that not all of them share."""
        return _plots("structure").networks(self.schema.nodes, edges.links_by_regime(self))

    def plot_transitions(self: Any) -> "Figure":
        """`transitions`, as bars."""
        return _plots("structure").transitions(self.transitions)

    def plot_durations(self: Any) -> "Figure":
        """Each regime's law of durations, and its hazard."""
        longest = self.durations["90%"].replace(np.inf, np.nan).max()
        ages = np.arange(min(int(1.5 * np.nan_to_num(longest)) + 5, _LONGEST_SPELL_DRAWN))
        with on_host():
            hazards = np.array(semi_markov.usual_hazards(self.parameters, law_ages(self.parameters)))
        return _plots("structure").durations(hazards.take(ages, axis=1, mode="clip"))

    def plot_remaining_duration(self: Any, data: Data, *, last: int | None = None) -> "Figure":
        """`remaining_duration` with its band, over the regimes' probabilities."""
        return _plots("series").remaining_duration(
            self.remaining_duration(data), self.filter(data), _checked(last)
        )

    def plot_forecast(self: Any, data: Data, steps: int = 20, *, covariates: Data = None) -> "Figure":
        """The last rows of one series, and the fan of `forecast`."""
        return forecast_figure(self, self.schema, data, steps, covariates)

    def plot_residuals(self: Any, data: Data) -> "Figure":
        """`pseudo_residuals` against normal quantiles, with their autocorrelations and their squares'."""
        if not self.schema.continuous:
            raise ValueError("Residuals are of numeric columns, and the model has none.")
        return _plots("checks").residuals(self.pseudo_residuals(data))

    def plot_scores(self: Any) -> "Figure":
        """`selection`, by the number of regimes."""
        if self.selection is None:
            raise ValueError(
                "This fit was not chosen among others. Give a range of regimes, or several specs."
            )
        return _plots("checks").scores(self.selection)


def forecast_figure(result: Any, schema: Schema, data: Data, steps: int, covariates: Data) -> "Figure":
    """Of a `Fit` or a `Posterior`."""
    if len((rows := schema.arrange(data)).ends) > 1:
        raise ValueError(f"A forecast's figure is of one series; got {len(rows.ends)}.")
    series = _plots("series")
    ahead = result.forecast(
        data, steps, quantiles=series.FAN if schema.continuous else (), covariates=covariates
    )
    shown = max(3 * steps, 30)
    return series.forecast(
        _drawable(schema, rows, cut=True).tail(shown), result.filter(data).tail(shown), ahead
    )
