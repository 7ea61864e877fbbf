"""The trading rule of the GBN-HMM paper, section 6: all in or all out, on a forecast of MACD's sign."""

import statistics

import numpy as np
import pandas as pd
from jaxtyping import Float

THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
_YEAR = pd.Timedelta(days=365.25)
_DAYS_SHUT_AT_YEAR_END = 7
_ROUNDING = 1e-12


def signals(positive: pd.Series, threshold: float) -> pd.Series:
    """1 to buy, -1 to sell and 0 to wait, from each day's probability of a positive MACD next day."""
    if not 0.5 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0.5 to 1; got {threshold!r}.")
    return ((positive > threshold).astype(int) - (1 - positive > threshold)).rename("signal")


def positions(signals: pd.Series) -> pd.Series:
    """Whether the share is held after each day's close. It is not, until the first buy signal."""
    return (signals.mask(signals == 0).ffill() > 0).rename("position")


def check_cost(cost: float) -> None:
    if not 0 <= cost < 1:
        raise ValueError(f"cost is a share of the capital, from 0 to below 1; got {cost!r}.")


def strategy_returns(prices: pd.Series, positions: pd.Series, cost: float = 0.0) -> pd.Series:
    """A trade at day t's close earns from day t + 1 on, and pays the share `cost` of the capital then."""
    check_cost(cost)
    held = positions.astype(float).shift(fill_value=0)
    traded = (held - held.shift(fill_value=0)).abs()
    change = prices.loc[positions.index].pct_change().fillna(0)
    return ((1 - cost * traded) * (1 + held * change) - 1).rename("return")


def reward_to_risk(returns: Float[np.ndarray, "*rest periods"]) -> Float[np.ndarray, "*rest"]:
    """The mean over the standard deviation, skipping NaN. It is zero for staying out throughout."""
    periods = np.ma.masked_invalid(returns)
    mean, sd = (np.ma.filled(x, np.nan) for x in (periods.mean(axis=-1), periods.std(axis=-1, ddof=1)))
    return np.where(mean == 0, 0, mean / np.where(sd > _ROUNDING, sd, np.nan))


def sharpe_ratio(returns: pd.Series) -> float:
    """Of daily returns, scaled to a year by their dates, with no risk-free rate."""
    days_a_year = (len(returns) - 1) / ((returns.index[-1] - returns.index[0]) / _YEAR)
    return float(reward_to_risk(returns.to_numpy()) * np.sqrt(days_a_year))


def whole_years(dates: pd.DatetimeIndex) -> list[int]:
    """The calendar years that have a date in January, and one in the last week of December."""
    started = dates[dates.month == 1].year
    ended = dates[(dates.month == 12) & (dates.day > 31 - _DAYS_SHUT_AT_YEAR_END)].year
    return sorted(set(started.tolist()) & set(ended.tolist()))


def annual_returns(returns: pd.Series) -> pd.Series:
    """Compounded over each whole calendar year."""
    growth = (1 + returns).groupby(returns.index.year.rename("year")).prod()
    return growth.loc[whole_years(returns.index)] - 1


def annual_sharpe_ratio(returns: pd.Series) -> float:
    """The paper's measure: the mean of the annual returns over their standard deviation."""
    if len(years := annual_returns(returns)) < 2:
        raise ValueError(f"An annual Sharpe ratio needs two whole years of returns; got {len(years)}.")
    return float(reward_to_risk(years.to_numpy()))


def choose_threshold(prices: pd.Series, positive: pd.Series, cost: float = 0.0) -> float:
    """The one with the best Sharpe ratio, averaged over the years of `positive`. Ties go to the lowest."""

    def merit(threshold: float) -> float:
        returns = strategy_returns(prices, positions(signals(positive, threshold)), cost)
        years = [year for _, year in returns.groupby(returns.index.year) if len(year) > 1]
        return statistics.fmean(map(sharpe_ratio, years))

    return max(THRESHOLDS, key=merit)
