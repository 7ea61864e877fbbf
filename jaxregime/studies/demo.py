"""The four models of the GBN-HMM paper on a real share price."""

from collections.abc import Iterator

import pandas as pd

from jaxregime.studies.indicators import INDICATOR_CUTS, indicators
from jaxregime.tables.fitting import fit
from jaxregime.tables.specs import four_models

_REGIMES = range(1, 9)
_TRAINING_SHARE = 0.8


def example_prices() -> dict[str, pd.Series]:
    """Daily adjusted closes, 2000 to 2013: public-domain data from the `bokeh_sampledata` package."""
    from bokeh_sampledata.stocks import AAPL, IBM, MSFT

    return {
        share: pd.Series(data["adj_close"], pd.to_datetime(data["date"]).rename("date"), name="adj_close")
        for share, data in {"AAPL": AAPL, "IBM": IBM, "MSFT": MSFT}.items()
    }


def apple_prices() -> pd.Series:
    return example_prices()["AAPL"].rename("AAPL")


def report(prices: pd.Series) -> Iterator[str]:
    """The sections of the report, each as soon as it is ready."""
    frame = indicators(prices)
    train = frame.iloc[: int(_TRAINING_SHARE * len(frame))]
    held_out = frame.index[len(train) :]
    yield (
        f"{prices.name}: MACD, RSI and their daily changes. Training on {train.index[0]:%Y-%m-%d} to "
        f"{train.index[-1]:%Y-%m-%d}; the {len(held_out)} days after that are held out."
    )
    *simpler, full = four_models(_REGIMES, z="macd", cuts=INDICATOR_CUTS)
    gbn = fit(train, full)
    yield gbn.summary()

    fits = [*(fit(train, spec) for spec in simpler), gbn]
    scores = pd.DataFrame({each.spec.name: each.log_predictive(frame).loc[held_out] for each in fits})
    table = pd.DataFrame(
        {"regimes": [each.regimes for each in fits], "total": scores.sum(), "per day": scores.mean()}
    )
    yield f"Held-out log likelihood (higher is better)\n{table.round({'total': 1, 'per day': 3})}"

    today = gbn.filter(frame).tail(1)
    yield f"Regime probabilities on the last day\n{today.to_string(float_format='{:.3f}'.format)}"
    tomorrow = gbn.forecast(frame)["macd"].iloc[0]
    yield "MACD forecast for the next day\n" + "\n".join(
        f"P(macd {level}) = {p:.3f}" for level, p in tomorrow.items()
    )
