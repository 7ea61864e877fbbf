"""The technical indicators of the GBN-HMM paper, section 6. None looks ahead."""

from collections.abc import Hashable
from types import MappingProxyType

import numpy as np
import pandas as pd

from jaxregime.tables.columns import as_numbers
from jaxregime.tables.cuts import CutRule
from jaxregime.tables.rows import Data, arrange

_RSI_DAYS = 14

# MACD is cut at zero, and the others at their mean and one standard deviation to each side.
INDICATOR_CUTS: MappingProxyType[Hashable, CutRule] = MappingProxyType(
    {"macd": (0.0,), "rsi": "sd", "macd_change": "sd", "rsi_change": "sd"}
)


def as_prices(prices: Data) -> pd.Series:
    """One column of positive numbers, oldest first."""
    rows = arrange(prices)
    if rows.frame.shape[1] != 1:
        raise ValueError(f"Expected one column of prices; got {rows.frame.shape[1]}.")
    name = rows.frame.columns[0]
    values = as_numbers(rows, name)
    rows.refuse(name, values <= 0, "which is not a positive price")
    return pd.Series(values, rows.frame.index)


def macd(prices: Data, short: int = 5, long: int = 10) -> pd.Series:
    """The difference between a short and a long moving average, relative to the long one."""
    closes = as_prices(prices)
    return (closes.rolling(short).mean() / closes.rolling(long).mean() - 1).rename("macd")


def rsi(prices: Data, days: int = _RSI_DAYS) -> pd.Series:
    """The rises' share of all movement over some days, from 0 to 100. It is 50 if nothing moved."""
    changes = as_prices(prices).diff()
    rises, movement = changes.clip(lower=0).rolling(days).mean(), changes.abs().rolling(days).mean()
    return (100 * rises / movement.replace(0, np.nan)).mask(movement == 0, 50.0).rename("rsi")


def indicators(prices: Data) -> pd.DataFrame:
    """The paper's four variables, from the first day that has them all. Use prices adjusted for splits."""
    levels = pd.concat([macd(prices), rsi(prices)], axis=1)
    if len(levels) <= _RSI_DAYS + 1:
        raise ValueError(f"The indicators need more than {_RSI_DAYS + 1} prices; got {len(levels)}.")
    return pd.concat([levels, levels.diff().add_suffix("_change")], axis=1).iloc[_RSI_DAYS + 1 :]
