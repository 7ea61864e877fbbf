import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxregime as jxr
from jaxregime.cli import app
from jaxregime.studies.demo import apple_prices

ROWS = 360
WILD = np.arange(ROWS) // 60 % 2 == 1


def run(*words, status=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def quotes():
    close = 100 * np.exp(np.random.default_rng(0).normal(0, np.where(WILD, 0.04, 0.005)).cumsum())
    columns = {"High": 1.01 * close, "Low": 0.99 * close, "Close": close, "Volume": 7}
    return pd.DataFrame(columns, pd.bdate_range("2020-01-01", periods=ROWS, name="Date"))


@pytest.fixture
def saved(tmp_path):
    quotes().iloc[:-1].to_csv(tmp_path / "prices.csv")
    return run("fit", tmp_path / "prices.csv", "--regimes", 2, "--save", tmp_path / "model.npz")


def test_fit_says_what_it_modelled_and_predict_follows_a_later_file(saved, tmp_path):
    assert "'Close' is a price" in saved.stderr
    assert "Not used: 'High', 'Low', 'Volume'" in saved.stderr
    assert "% return of Close: gaussian" in saved.stdout
    later = quotes().iloc[::-1].rename(columns=str.upper)
    later.to_csv(tmp_path / "later.csv", sep=";", decimal=",", date_format="%d.%m.%Y")
    given = (tmp_path / "model.npz", tmp_path / "later.csv")

    table = pd.read_csv(io.StringIO(run("predict", *given, "--format", "csv").stdout), index_col=0)
    fit, returns = jxr.load(given[0]), 100 * np.log(quotes()["Close"]).diff().dropna()
    np.testing.assert_allclose(table.iloc[:, 1:], fit.filter(returns.to_numpy()), atol=1e-9)
    assert np.mean(table["regime"] == WILD[1:]) > 0.95
    assert f"{quotes().index[-1]:%Y-%m-%d}" in run("predict", *given).stdout.splitlines()[-1]

    ahead = json.loads(run("forecast", *given, "--steps", 3, "--format", "json").stdout)
    expected = fit.forecast(returns.to_numpy(), 3)["% return of Close", "sd"]
    np.testing.assert_allclose([row["% return of Close sd"] for row in ahead], expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--columns", "Open"], "No column is named 'Open'"),
        (["--regimes", "two"], "--regimes takes a number"),
        (["--regimes", "300"], "from 1 to 256"),
        (["--regimes", "unknown"], "needs --bayesian"),
        (["--model", "hmm", "--z", "volume"], "has no Z"),
        (["--emission", "poisson"], "at row 2020-01-02"),
        (["--plot", "missing/regimes.png"], "there is no folder missing"),
        (["--plot", "regimes.doc"], "--plot takes a folder"),
        (["--output", "prices.csv"], "it is an input"),
    ],
)
def test_bad_input_gets_a_message_and_changes_no_file(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    quotes().to_csv("prices.csv")
    (tmp_path / "model.npz").write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run("fit", "prices.csv", "--save", "model.npz", *words, status=1)
    assert message in result.stderr
    assert not result.stdout
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_late_failure_leaves_every_output_as_it_was(saved, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full)
    (table := tmp_path / "regimes.csv").write_text("earlier")
    run(
        "predict",
        tmp_path / "model.npz",
        tmp_path / "prices.csv",
        "-o",
        table,
        "--plot",
        tmp_path / "r.png",
        status=1,
    )
    assert table.read_text() == "earlier"
    assert "damaged" in run("predict", table, tmp_path / "prices.csv", status=1).stderr
    assert "No such file" in run("fit", tmp_path / "absent.csv", status=1).stderr


def test_names_stay_text_in_tables_and_in_the_terminal(tmp_path):
    name = "=1+1\x1b[2J"
    frame = pd.DataFrame({name: np.random.default_rng(0).normal(4 * WILD)}, quotes().index.rename("@day"))
    frame.to_csv(file := tmp_path / "odd.csv")
    result = run("fit", file, "--regimes", 2, "--save", tmp_path / "model.npz")
    assert r"=1+1\x1b[2J" in result.stdout
    run("forecast", tmp_path / "model.npz", file, "-o", tmp_path / "ahead.csv")
    run("predict", tmp_path / "model.npz", file, "-o", tmp_path / "regimes.csv")
    assert f"'{name} mean" in next(csv.reader((tmp_path / "ahead.csv").read_text().splitlines()))
    assert (tmp_path / "regimes.csv").read_text().startswith("'@day,regime,")


@pytest.mark.slow
def test_each_vendors_file_gives_a_sensible_fit_with_no_options(data_folder):
    for path in sorted((data_folder / "exports").iterdir()):
        result = json.loads(run("fit", path, "--format", "json").stdout)
        [name] = result["columns"]
        assert name.startswith("% return of")
        assert result["converged"]
        returns, regimes = jxr.prepare(jxr.read_table(path))[name], pd.DataFrame(result["by_regime"])
        assert len(regimes) > 1
        assert regimes["share of rows"].min() > 0.01
        assert regimes[f"{name} sd"].min() < returns.std() < regimes[f"{name} sd"].max()


@pytest.mark.slow
def test_a_posterior_serves_every_command(tmp_path):
    quotes().to_csv(file := tmp_path / "prices.csv")
    model, figures = tmp_path / "model.npz", tmp_path / "figures"
    assert (
        "r_hat" in run("fit", file, "--regimes", 2, "--bayesian", "--save", model, "--plot", figures).stdout
    )
    assert {"regimes.png", "posterior.png", "forecast.png"} <= {path.name for path in figures.iterdir()}
    rows = pd.DataFrame(json.loads(run("predict", model, file, "--format", "json").stdout))
    assert np.mean(rows["regime"] == WILD[1:]) > 0.95
    assert "95%" in run("forecast", model, file).stdout


@pytest.mark.slow
def test_backtest_gives_the_librarys_figures(tmp_path):
    prices = apple_prices().loc["2008-11":"2012"]
    prices.rename("Adj Close").to_csv(file := tmp_path / "AAPL.csv")
    result = run("backtest", file, "--regimes", 2, "--format", "json", "--plot", tmp_path / "equity.png")
    rule, held = json.loads(result.stdout)
    days = jxr.backtest(prices, jxr.gbn_hmm(2, "macd")).days
    assert rule["total return"] == pytest.approx((1 + days["return"]).prod() - 1)
    assert held["total return"] == pytest.approx(prices.iloc[-1] / prices.loc["2012"].iloc[0] - 1)
    assert (tmp_path / "equity.png").stat().st_size > 10_000
