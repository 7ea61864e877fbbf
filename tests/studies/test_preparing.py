import numpy as np
import pandas as pd
import pytest

import jaxregime as jxr
from jaxregime.studies.preparing import prepare_columns

DAYS = pd.bdate_range("2020-01-01", periods=400, name="Date")


@pytest.mark.parametrize("seed", range(10))
def test_levels_that_wander_are_differenced_and_regimes_are_not(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(4, len(DAYS)))
    table = pd.DataFrame(
        {
            "level": 50 * np.exp(0.02 * noise[0].cumsum()),
            "spread": noise[1].cumsum() - noise[1].cumsum().mean(),
            "regimes": 20 + 10 * (np.arange(len(DAYS)) // 100 % 2) + noise[2],
            "short spells": 8 * (np.cumsum(rng.random(len(DAYS)) < 0.06) % 3) + noise[2],
            "one step": 10 * (np.arange(len(DAYS)) > 200) + noise[3],
            "id": np.arange(len(DAYS)),
            "ticker": "X",
            "note": [f"n{n}" for n in range(len(DAYS))],
            "mood": rng.choice(["up", "down"], len(DAYS)),
        },
        DAYS,
    )
    frame = jxr.prepare(table)
    assert frame.columns.tolist() == [
        "% return of level",
        "change of spread",
        "regimes",
        "short spells",
        "one step",
        "mood",
    ]
    np.testing.assert_allclose(frame["% return of level"], 2 * noise[0, 1:], atol=1e-9)
    np.testing.assert_allclose(frame["change of spread"], noise[1, 1:], atol=1e-9)


def test_a_return_spans_a_holiday_but_not_a_long_gap():
    prices = pd.DataFrame({"p": np.exp([0, 1, np.nan, 3, *[np.nan] * 4, 4, 6])})
    found = prepare_columns(prices, ["% return of p"]).frame.iloc[:, 0]
    np.testing.assert_allclose(found, [100, np.nan, 200, *[np.nan] * 5, 200])


def test_a_return_never_spans_two_series():
    table = pd.DataFrame({"share": list("abab"), "p": np.exp([0, 5, 1, 7])}, DAYS[[0, 0, 1, 1]])
    frame = prepare_columns(table, ["% return of p"], "share").frame
    assert frame.set_index("share").iloc[:, 0].round(9).to_dict() == {"a": 100, "b": 200}


def test_levels_that_differ_only_in_case_are_not_guessed_at():
    with pytest.raises(ValueError, match="'mood' holds both 'up' and 'Up'"):
        jxr.prepare(pd.DataFrame({"mood": ["up", "down", "Up", "up"] * 5}))


@pytest.mark.parametrize(
    "labels", [("Year", [2003, 2002, 2001]), ("quarter", ["2002 Q1", "2001Q4", "2001-Q3"])]
)
def test_years_and_quarters_put_the_rows_in_order(tmp_path, labels):
    pd.DataFrame({labels[0]: labels[1], "x": [0.5, 9.5, 1.5]}).to_csv(tmp_path / "old.csv", index=False)
    assert jxr.prepare(jxr.read_table(tmp_path / "old.csv")).to_dict("list") == {"x": [1.5, 9.5, 0.5]}


def test_several_series_are_not_run_together_unasked():
    with pytest.raises(ValueError, match="'ID' seems to tell series apart"):
        jxr.prepare(pd.DataFrame({"ID": [1, 1, 2, 2], "x": [0.5, 3, 1, 2]}))
