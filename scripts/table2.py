"""Reproduce Table 2 of the GBN-HMM paper: trading shares with the four models."""

from pathlib import Path
from typing import Annotated

import typer

from jaxregime.studies.demo import example_prices
from jaxregime.studies.stocks import PAPER, read_prices, stock_study


def main(
    folder: Annotated[Path | None, typer.Argument(exists=True, file_okay=False)] = None,
    paper_years: bool = False,
    most_regimes: int = 6,
    cost: float = 0.0,
):
    """FOLDER holds a CSV file of daily prices per share. Without it, the three example shares are used.

    --paper-years trains from 2003 and stops on 2012-12-28. --cost is a share of the capital, per trade.
    """
    years = {"start": 2003, "end": "2012-12-28"} if paper_years else {}
    try:
        prices = example_prices() if folder is None else read_prices(folder)
        print(
            "Prices:", ", ".join(f"{share} ({closes.name})" for share, closes in prices.items()), end="\n\n"
        )
        print(stock_study(prices, range(1, most_regimes + 1), cost=cost, **years).summary())
    except ValueError as error:
        raise SystemExit(str(error)) from None
    print(f"\nThe paper's annual Sharpe ratios, 2006 to 2012\n{PAPER.round(2)}")


if __name__ == "__main__":
    typer.run(main)
