"""Walking forward: each year is traded with a model and a threshold from the years before it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from jaxregime.studies import trading
from jaxregime.studies.indicators import INDICATOR_CUTS, as_prices, indicators
from jaxregime.tables.fitting import fit_many
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data
from jaxregime.tables.specs import Spec, as_list, check_count

TRAINING_YEARS = 3


class Backtest(NamedTuple):
    days: pd.DataFrame  # by test day: price, macd, log_predictive, positive, signal, position and return
    windows: pd.DataFrame  # by test year: the model, its regimes and the threshold
    fits: dict[int, Fit]  # by test year

    @property
    def returns(self) -> pd.DataFrame:
        """Each test day's, under the rule and under buy and hold."""
        held = trading.strategy_returns(self.days["price"], self.days["price"] > 0)
        return pd.DataFrame({"trading rule": self.days["return"], "buy and hold": held})

    def plot(self) -> Any:
        """A matplotlib figure of the two equity curves. It needs the `plots` extra."""
        from jaxregime.plots.series import equity

        return equity(self.returns, self.days["position"])


def _dated_prices(prices: Data) -> pd.Series:
    """A day without a price is a day without trading."""
    closes = as_prices(prices).dropna()
    index = closes.index.to_timestamp() if isinstance(closes.index, pd.PeriodIndex) else closes.index
    if index.dtype.kind in "iuf":
        raise ValueError("A backtest needs dates, and the prices have none. Index them by date.")
    return closes.set_axis(pd.DatetimeIndex(index, name="date"))


def _with_cuts(spec: Spec) -> Spec:
    return spec if spec.cuts is not None else dataclasses.replace(spec, cuts=INDICATOR_CUTS)


def _positive_tomorrow(fit: Fit, frame: pd.DataFrame) -> pd.Series:
    if not any(column.name == "macd" and column.cuts == (0,) for column in fit.schema.categorical):
        raise ValueError("The trading rule needs MACD cut at zero, as INDICATOR_CUTS or {'macd': [0]} does.")
    return fit.rolling_forecast(frame)["macd"].iloc[:, 1].rename("positive")


def backtest(
    prices: Data,
    spec: Spec | Sequence[Spec],
    *,
    start: int | None = None,
    end: str | None = None,
    training_years: int = TRAINING_YEARS,
    cost: float = 0.0,
    **options: Any,
) -> Backtest:
    """Trade one share by the GBN-HMM paper's rule.

    Args:
        prices: daily closes by date, adjusted for splits and dividends.
        spec: a model of `indicators(prices)`, or a list to choose from. Its cuts default to the paper's.
        start: the first training year. Earlier prices only warm up the indicators.
        end: the last day.
        training_years: how many years before each test year its model and its threshold see.
        cost: the share of the capital that each purchase and each sale costs.
        options: for `fit`.
    """
    span, closes = check_count("training_years", training_years), _dated_prices(prices).loc[:end]
    trading.check_cost(cost)
    frame = indicators(closes)
    year = frame.index.year
    whole = [each for each in trading.whole_years(frame.index) if start is None or each >= start]
    years = [each for each in year.unique().tolist() if set(range(each - span, each)) <= set(whole)]
    if not years:
        raise ValueError(
            f"A backtest needs {span} whole calendar years to train on, and a day after them. The indicators "
            f"run from {frame.index[0]:%Y-%m-%d} to {frame.index[-1]:%Y-%m-%d}"
            + ("." if start is None else f", and start is {start}.")
        )
    training = [frame[(each - span <= year) & (year < each)] for each in years]
    fits = dict(zip(years, fit_many(training, list(map(_with_cuts, as_list(spec))), **options), strict=True))

    tested, windows = [], {}
    for (each, fit), train in zip(fits.items(), training, strict=True):
        seen = pd.concat([train, frame[year == each]])  # the filter carries on from the training days
        positive = _positive_tomorrow(fit, seen)
        threshold = trading.choose_threshold(closes, positive.loc[train.index], cost)
        columns = [closes.loc[seen.index].rename("price"), seen["macd"], fit.log_predictive(seen), positive]
        tested.append(pd.concat([*columns, trading.signals(positive, threshold)], axis=1).iloc[len(train) :])
        windows[each] = {"model": fit.spec.name, "regimes": fit.regimes, "threshold": threshold}
    days = pd.concat(tested)
    days["position"] = trading.positions(days["signal"])
    days["return"] = trading.strategy_returns(closes, days["position"], cost)
    return Backtest(days, pd.DataFrame.from_dict(windows, orient="index").rename_axis("year"), fits)
