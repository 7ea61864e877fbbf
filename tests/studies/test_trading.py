import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxregime as jxr
from jaxregime.studies import bootstrap, stocks, trading
from tests.examples import dated

SMALL = {"training_years": 1, "restarts": 2}


def random_prices(seed=0, end="2003-12-31"):
    days = pd.bdate_range("2000-12-01", end)
    return pd.Series(100 * np.exp(np.random.default_rng(seed).normal(0, 0.02, len(days)).cumsum()), days)


def test_a_week_worked_out_by_hand():
    week = dated(
        {"price": [100, 110, 121, 96.8, 48.4, 60.5, 66.55], "p": [0.6, 0.8, 0.5, 0.1, 0.7, 0.9, 0.1]}
    )
    signals = trading.signals(week["p"], 0.7)
    assert signals.tolist() == [0, 1, 0, -1, 0, 1, -1]
    held = trading.positions(signals)
    assert held.tolist() == [False, True, True, False, False, True, False]

    # Bought at 110 and sold at 96.8; bought at 60.5 and sold at 66.55.
    returns = trading.strategy_returns(week["price"], held)
    np.testing.assert_allclose(returns, [0, 0, 0.1, -0.2, 0, 0, 0.1], atol=1e-12)
    charged = trading.strategy_returns(week["price"], held, cost=0.01)
    np.testing.assert_allclose(charged, [0, 0, 0.089, -0.2, -0.01, 0, 0.089], atol=1e-12)
    # These sum to -0.032, and their squares to 0.055942.
    sd = np.sqrt((0.055942 - 0.032**2 / 7) / 6)
    assert trading.sharpe_ratio(charged) == pytest.approx(-0.032 / 7 / sd * np.sqrt(365.25))


@given(st.lists(st.tuples(st.floats(1, 100), st.sampled_from([-1, 0, 1])), min_size=1), st.floats(0, 0.1))
def test_returns_compound_to_a_ledger_of_cash_and_shares(days, cost):
    cash, shares = 1.0, 0.0
    for price, signal in days[:-1]:
        if signal > 0 and cash:
            cash, shares = 0, cash * (1 - cost) / price
        elif signal < 0 and shares:
            cash, shares = shares * price * (1 - cost), 0
    prices, signals = map(pd.Series, zip(*days, strict=True))
    returns = trading.strategy_returns(prices, trading.positions(signals), cost)
    assert (1 + returns).prod() == pytest.approx(cash + shares * days[-1][0])


def test_the_annual_sharpe_ratio_worked_out_by_hand():
    days = ["2001-01-02", "2001-12-31", "2002-01-02", "2002-12-31", "2003-01-02", "2003-12-31", "2004-01-02"]
    returns = pd.Series([0.1, 0, 0.5, -0.2, 1, -0.35, 9], pd.to_datetime(days))
    assert trading.annual_returns(returns).to_dict() == pytest.approx({2001: 0.1, 2002: 0.2, 2003: 0.3})
    assert trading.annual_sharpe_ratio(returns) == pytest.approx(2)
    assert trading.annual_sharpe_ratio(0 * returns) == 0
    with pytest.raises(ValueError, match="two whole years of returns; got 1"):
        trading.annual_sharpe_ratio(returns[:3])


def test_the_threshold_is_the_lowest_that_skips_the_false_alarms():
    days = dated({"price": np.cumprod(np.tile([1, 1.1, 1, 0.8], 10)), "p": np.tile([0.9, 0, 0.72, 0], 10)})
    assert trading.choose_threshold(days["price"], days["p"]) == 0.75


@pytest.mark.parametrize("date", ["2001-12-31", "2002-07-15"])
def test_later_prices_change_no_earlier_signal_cut_or_threshold(date):
    prices = random_prices()
    changed = prices.where(prices.index <= date, 3 * random_prices(seed=1) ** 2)
    before, after = (jxr.backtest(each, jxr.sdo_hmm([2, 3], z="macd"), **SMALL) for each in (prices, changed))
    assert before.windows.index.tolist() == [2002, 2003]
    pd.testing.assert_frame_equal(before.days[:date], after.days[:date], check_exact=True)
    assert before.windows.loc[2002].equals(after.windows.loc[2002])
    assert before.fits[2002].schema == after.fits[2002].schema
    assert before.fits[2002].selection.equals(after.fits[2002].selection)
    assert before.fits[2003].schema != after.fits[2003].schema
    assert not before.days["signal"].equals(after.days["signal"])


def test_a_days_signal_comes_from_that_days_forecast():
    prices = random_prices()
    result, frame = jxr.backtest(prices, jxr.sdo_hmm([2, 3], z="macd"), **SMALL), jxr.indicators(prices)
    ahead = result.fits[2003].forecast(frame.loc["2002":"2003-05-06"])
    assert result.days.loc["2003-05-06", "positive"] == pytest.approx(ahead["macd", "> 0"].item())
    earned = result.days["position"].shift(fill_value=False) * prices.pct_change()["2002":]
    np.testing.assert_allclose(result.days["return"], earned, atol=1e-12)


@pytest.mark.parametrize(
    ("prices", "options", "message"),
    [
        (random_prices().to_numpy(), {}, "needs dates"),
        (random_prices(), {}, "needs 3 whole calendar years .* 2003-12-31"),
        (random_prices(), {"cost": 5}, "cost is a share of the capital"),
        (-random_prices(), {}, "at row 2000-12-01, which is not a positive price"),
    ],
)
def test_a_backtest_that_cannot_run_says_why(prices, options, message):
    with pytest.raises(ValueError, match=message):
        jxr.backtest(prices, jxr.hmm(2), **options)


def test_intervals_from_seven_years_cover_about_95_percent():
    years = pd.DataFrame(np.random.default_rng(0).normal(0.08, 0.2, (7, 400)))
    ratios = bootstrap.resampled(years, trading.reward_to_risk, seed=0)
    levels = bootstrap.intervals(ratios, 7)
    differences = bootstrap.intervals(ratios.diff(axis=1).iloc[:, 1:], 7)
    np.testing.assert_allclose(levels["estimate"], years.mean() / years.std())
    for table, truth in ((levels, 0.4), (differences, 0)):
        assert 0.9 < ((table["low"] < truth) & (truth < table["high"])).mean() < 0.99


def test_a_folder_gives_adjusted_prices_where_it_has_them(tmp_path):
    (tmp_path / "A.csv").write_text("Date,Close,Adj Close\n2020-01-03,8,4\n2020-01-02,6,3\n")
    (tmp_path / "B.CSV").write_text("date;open;CLOSE\n13.01.2020;1,5;2,5\n")
    assert {name: x.tolist() for name, x in stocks.read_prices(tmp_path).items()} == {"A": [3, 4], "B": [2.5]}
    (tmp_path / "C.csv").write_text("Date,High,Low\n2020-01-02,2,1\n")
    with pytest.raises(ValueError, match=r"C\.csv: No column is named Adj Close"):
        stocks.read_prices(tmp_path)


@pytest.mark.slow
def test_the_study_pairs_its_strategies():
    prices = {"one": random_prices(end="2006-12-31"), "two": random_prices(1, "2005-03-01")}
    study = stocks.stock_study(prices, 2, **SMALL)
    for share, closes in prices.items():
        ends = pd.concat(
            [closes["2002":][:1], closes[: "2004" if share == "two" else None]["2002":].resample("YE").last()]
        )
        years = ends.pct_change().dropna()
        assert study.sharpe.loc[(share, "buy and hold"), "estimate"] == pytest.approx(
            years.mean() / years.std()
        )
    estimates = study.sharpe["estimate"].unstack()
    np.testing.assert_allclose(estimates.loc["mean"], estimates.loc[["one", "two"]].mean())
    lead = study.sharpe_leads.loc["HMM"]
    assert lead["estimate"] == pytest.approx(estimates.loc["mean", "GBN-HMM"] - estimates.loc["mean", "HMM"])
    assert study.sharpe_leads["noise"].all()  # nothing predicts a random walk
    assert not study.held_out_leads.loc["HMM", "noise"]  # but its indicators depend on each other
    assert "so the GBN-HMM is better" in study.summary()
