"""The `jaxregime` command."""

import typer

from jaxregime.studies.demo import apple_prices, report

app = typer.Typer(add_completion=False, no_args_is_help=True)


@app.callback()
def main() -> None:
    """Find regimes in time series."""


@app.command()
def demo() -> None:
    """Fit a GBN-HMM to Apple's share price, compare it with three simpler models, and forecast."""
    try:
        prices = apple_prices()
    except ModuleNotFoundError:
        typer.echo(
            "The demo needs the examples extra. In the project's folder: pip install '.[examples]'", err=True
        )
        raise typer.Exit(1) from None
    for section in report(prices):
        typer.echo(f"{section}\n")
