import numpy as np
import pandas as pd
import pytest

import jaxregime as jxr
from tests.examples import dated

PRICES = dated({"close": 100 * np.exp(np.random.default_rng(0).normal(0, 0.02, 60).cumsum())})["close"]


def test_the_last_row_by_hand():
    def on(day):
        closes = PRICES.to_numpy()[: day + 1]
        changes = np.diff(closes)[-14:]
        strength = changes[changes > 0].sum() / -changes[changes < 0].sum()
        return np.array([closes[-5:].mean() / closes[-10:].mean() - 1, 100 - 100 / (1 + strength)])

    frame = jxr.indicators(PRICES)
    assert frame.columns.tolist() == list(jxr.INDICATOR_CUTS)
    assert frame.notna().all(axis=None)
    np.testing.assert_allclose(frame.iloc[-1], [*on(59), *(on(59) - on(58))])


def test_later_prices_and_the_order_of_rows_change_nothing():
    pd.testing.assert_frame_equal(
        jxr.indicators(PRICES.iloc[39::-1]), jxr.indicators(PRICES).iloc[:25], check_freq=False
    )


def test_flat_prices_are_neutral():
    assert jxr.indicators(np.full(20, 7.1)).iloc[-1].tolist() == [0, 50, 0, 0]


def test_a_price_that_is_not_positive_is_named():
    with pytest.raises(ValueError, match=r"'close' holds 0\.0 at row 2020-01-04"):
        jxr.indicators(PRICES.mask(np.arange(60) == 3, 0))
