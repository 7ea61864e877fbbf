"""Table 2 of the GBN-HMM paper, for any shares, with the two rules that need no model beside it."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxregime.studies import trading
from jaxregime.studies.backtest import backtest
from jaxregime.studies.bootstrap import intervals, resampled
from jaxregime.studies.preparing import prices_in
from jaxregime.tables.reading import read_table
from jaxregime.tables.rows import naming
from jaxregime.tables.specs import Regimes, four_models

HOLD, MACD_RULE, FULL_MODEL, MEAN = "buy and hold", "MACD rule", "GBN-HMM", "mean"
PAPER = pd.DataFrame.from_dict(
    {
        "AAPL": (0.844, 0.708, 0.849, 0.718),
        "AMZN": (0.466, 0.580, 0.449, 0.592),
        "GE": (0.0621, 0.362, -0.378, 0.419),
        "IBM": (0.713, 0.521, 0.699, 0.616),
        "MSFT": (0.091, -0.189, -0.307, 0.219),
        "NVDA": (0.113, 0.211, 0.262, 0.308),
        "RHT": (-0.198, 0.111, -0.780, -0.085),
    },
    orient="index",
    columns=["HMM", "SDO-HMM", "MULTI-HMM", "GBN-HMM"],
)


def read_prices(folder: str | os.PathLike[str]) -> dict[str, pd.Series]:
    """Each CSV file's adjusted closes or, failing those, its closes, under the file's name."""
    prices = {}
    for path in sorted(path for path in Path(folder).iterdir() if path.suffix.lower() == ".csv"):
        table = read_table(path)
        with naming(path.name):
            prices[path.stem] = prices_in(table)
    if not prices:
        raise ValueError(f"{folder} holds no .csv file.")
    return prices


def _by_month(daily: pd.Series) -> pd.Series:
    """Values whose mean is that of the days, though months differ in length."""
    excess = (daily - daily.mean()).resample("MS").sum(min_count=1)
    return daily.mean() + excess * excess.count() / len(daily)


def _compare(
    periods: pd.DataFrame, statistic: Callable[[np.ndarray], np.ndarray], seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The statistic of each (share, strategy) and its mean over shares; the GBN-HMM's leads in that mean."""
    values = resampled(periods, statistic, seed)
    means = values.T.groupby(level=1, sort=False).mean().T
    values = pd.concat([values, pd.concat({MEAN: means}, axis=1)], axis=1)
    leads = intervals(means.drop(columns=FULL_MODEL).rsub(means[FULL_MODEL], axis=0), len(periods))
    return (
        intervals(values.rename_axis(columns=["share", "strategy"]), len(periods)),
        leads.assign(noise=~((leads["low"] > 0) | (leads["high"] < 0))).rename_axis("strategy"),
    )


def _wide(table: pd.DataFrame, digits: int) -> str:
    cells = table.apply(lambda row: "{:.{n}f} [{:.{n}f}, {:.{n}f}]".format(*row, n=digits), axis=1)
    return cells.unstack(sort=False).to_string()


def _verdicts(leads: pd.DataFrame, digits: int) -> Iterator[str]:
    for rival, (lead, low, high, noise) in leads.iterrows():
        verdict = "noise" if noise else f"the {FULL_MODEL} is {'better' if lead > 0 else 'worse'}"
        yield f"  less {rival}: {lead:+.{digits}f} [{low:+.{digits}f}, {high:+.{digits}f}], so {verdict}"


@dataclass(frozen=True)
class StockStudy:
    """Tables of an `estimate` and the `low` and `high` ends of its 95% bootstrap interval."""

    sharpe: pd.DataFrame  # the annual Sharpe ratio, by share and strategy
    sharpe_leads: pd.DataFrame  # of the GBN-HMM over each other strategy; `noise` if zero is in the interval
    held_out: pd.DataFrame  # the log likelihood per test day, by share and model
    held_out_leads: pd.DataFrame
    returns: pd.DataFrame  # by test day, with a column per share and strategy
    windows: pd.DataFrame  # the regimes and the threshold, by share, model and test year

    def summary(self) -> str:
        days, chosen = (
            self.returns.index,
            self.windows.groupby("strategy", sort=False)[["regimes", "threshold"]],
        )
        sections = [
            f"Tested from {days[0]:%Y-%m-%d} to {days[-1]:%Y-%m-%d}. Brackets hold 95% bootstrap intervals.\n"
            "Each may miss, so among this many comparisons one that is not called noise may still be.",
            f"Annual Sharpe ratio\n{_wide(self.sharpe, 2)}",
            "\n".join([f"The {FULL_MODEL}'s mean Sharpe ratio", *_verdicts(self.sharpe_leads, 2)]),
            f"Held-out log likelihood per day\n{self.held_out['estimate'].unstack(sort=False).round(3)}",
            "\n".join([f"The {FULL_MODEL}'s mean log likelihood", *_verdicts(self.held_out_leads, 3)]),
            f"Mean choices on the training years\n{chosen.mean().round(2)}",
        ]
        return "\n\n".join(sections)


def stock_study(
    prices: Mapping[str, Any],
    regimes: Regimes = range(1, 7),
    *,
    cost: float = 0.0,
    seed: int = 0,
    **options: Any,
) -> StockStudy:
    """Backtest the four models on each share's `prices`. The `options` are those of `backtest`."""
    if not len(shares := dict(prices)) or MEAN in shares:
        raise ValueError(f"Give prices for at least one share, and none under the name {MEAN!r}.")
    returns, scores, windows = {}, {}, {}
    for share, closes in shares.items():
        for spec in four_models(regimes, "macd"):
            with naming(share):
                days, windows[share, spec.name], _ = backtest(closes, spec, cost=cost, seed=seed, **options)
                trading.annual_sharpe_ratio(days["return"])  # refuses too short a test, before more work
            returns[share, spec.name], scores[share, spec.name] = days["return"], days["log_predictive"]
        for rule, held in {HOLD: days["price"] > 0, MACD_RULE: days["macd"] > 0}.items():
            returns[share, rule] = trading.strategy_returns(days["price"], held, cost)

    years = pd.DataFrame({name: trading.annual_returns(daily) for name, daily in returns.items()})
    months = pd.DataFrame({name: _by_month(daily) for name, daily in scores.items()})
    return StockStudy(
        *_compare(years, trading.reward_to_risk, seed),
        *_compare(months, lambda x: np.ma.masked_invalid(x).mean(axis=-1).filled(np.nan), seed),
        pd.DataFrame(returns).rename_axis(columns=["share", "strategy"]),
        pd.concat(windows, names=["share", "strategy"]).drop(columns="model"),
    )
