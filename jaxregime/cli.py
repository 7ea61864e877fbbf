"""The `jaxregime` command."""

import io
import os
from pathlib import Path
from typing import Annotated

import jax
import typer
from typer import Argument, Option

import jaxregime as jxr
from jaxregime.commands import reports
from jaxregime.commands.options import Model, choose_columns, fit_as_asked, make_spec
from jaxregime.commands.output import Format, command, tell
from jaxregime.studies.demo import apple_prices, report
from jaxregime.studies.preparing import Prepared, prepared_for, prices_in
from jaxregime.tables import saving
from jaxregime.tables.rows import naming, show

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

File = Annotated[
    Path, Argument(metavar="FILE", help="A CSV, TSV, Parquet or Excel file with a row per time step.")
]
Saved = Annotated[Path, Argument(metavar="MODEL", help="A file that `fit --save` wrote.")]
Regimes = Annotated[str, Option(help="A number, or a range to choose from.")]
Sheet = Annotated[str | None, Option(help="The sheet of a spreadsheet that has several.")]
Style = Annotated[
    Format | None, Option("--format", case_sensitive=False, help="By default a table, or as --output ends.")
]
Destination = Annotated[
    Path | None, Option("--output", "-o", help="Write the result here, and not to standard output.")
]
Plot = Annotated[
    Path | None, Option(help="A .png, .svg or .pdf file for the main figure, or a folder for all.")
]
Seed = Annotated[int, Option(help="For the starts and the chains.")]


@app.callback()
def main() -> None:
    """Find regimes in time series."""
    if (
        jax.config.values["jax_compilation_cache_dir"] is None
    ):  # each run is a new process, which would compile
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxregime"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@app.command()
def fit(
    file: File,
    model: Annotated[
        Model | None, Option(case_sensitive=False, help="By default hmm or, with --z, sdo-hmm.")
    ] = None,
    regimes: Annotated[
        str | None,
        Option(help="A number, a range such as 1-6 or, with --bayesian, 'unknown'. By default 2 to 4."),
    ] = None,
    columns: Annotated[
        list[str] | None, Option(help="Model these columns as they are; commas part them.")
    ] = None,
    returns: Annotated[list[str] | None, Option(help="Model the returns of these columns of prices.")] = None,
    indicators: Annotated[
        str | None, Option(help="Model MACD, RSI and their changes, from this column of prices.")
    ] = None,
    z: Annotated[str | None, Option(help="The column that drives the transitions, or 'auto'.")] = None,
    emission: Annotated[
        str | None, Option(help="A family for the columns, such as student_t or poisson.")
    ] = None,
    sequence: Annotated[str | None, Option(help="The column that tells several series apart.")] = None,
    bayesian: Annotated[bool, Option("--bayesian", help="Sample the posterior.")] = False,
    save: Annotated[Path | None, Option(help="Keep the model here, for predict and forecast.")] = None,
    plot: Plot = None,
    style: Style = None,
    destination: Destination = None,
    sheet: Sheet = None,
    seed: Seed = 0,
) -> None:
    """Find the regimes in a file. With no columns named, it chooses them and says how."""
    with command([file], style, destination, plot, save) as output:
        table = jxr.read_table(file, sheet)
        with naming(file.name):
            prepared, driver, cuts = choose_columns(
                table, columns or [], returns or [], indicators, z, sequence
            )
            tell(" ".join(prepared.notes))
            spec = make_spec(model, regimes or "1-4", driver, emission=emission, cuts=cuts or None)
            if not spec.regimes and not bayesian:
                raise ValueError("--regimes unknown needs --bayesian.")
            fitted = fit_as_asked(
                prepared.frame, spec, regimes is None, bayesian, sequence=prepared.sequence, seed=seed
            )
            reports.report_fit(output, fitted, prepared)
        if save is not None:
            saving.dump(saving.contents_of(fitted), contents := io.BytesIO())
            output.files[save] = contents.getvalue()


def _opened(saved: Path, file: Path, sheet: str | None) -> tuple[reports.Fitted, Prepared]:
    try:
        model = jxr.load(saved)
    except NameError as error:  # it holds a family of the user's own
        raise ValueError(f"{saved} opens only in Python. {error}") from error
    model, table = model.fit if isinstance(model, jxr.Live) else model, jxr.read_table(file, sheet)
    with naming(file.name):
        return model, prepared_for(model, table)


@app.command()
def predict(
    saved: Saved,
    file: File,
    smooth: Annotated[bool, Option("--smooth", help="Use later rows too, which looks ahead.")] = False,
    plot: Plot = None,
    style: Style = None,
    destination: Destination = None,
    sheet: Sheet = None,
) -> None:
    """Give each row's regime probabilities under a saved model."""
    with command([saved, file], style, destination, plot) as output:
        reports.report_regimes(output, *_opened(saved, file, sheet), smooth)


@app.command()
def forecast(
    saved: Saved,
    file: File,
    steps: Annotated[int, Option(help="How many rows to look ahead.")] = 10,
    plot: Plot = None,
    style: Style = None,
    destination: Destination = None,
    sheet: Sheet = None,
) -> None:
    """Forecast the regime and each column past the file's last row."""
    with command([saved, file], style, destination, plot) as output:
        reports.report_forecast(output, *_opened(saved, file, sheet), steps)


@app.command()
def backtest(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Daily prices, a file for each share.")],
    model: Annotated[Model, Option(case_sensitive=False)] = Model.GBN_HMM,
    regimes: Regimes = "1-4",
    price: Annotated[
        str | None, Option(help="The column of prices. By default, the adjusted closes or the closes.")
    ] = None,
    training_years: Annotated[int, Option(help="The years that each test year's model learns from.")] = 3,
    cost: Annotated[float, Option(help="The share of the capital that each trade costs.")] = 0.0,
    plot: Plot = None,
    style: Style = None,
    destination: Destination = None,
    sheet: Sheet = None,
    seed: Seed = 0,
) -> None:
    """Trade each share on forecasts of its MACD, year by year, beside buy and hold."""
    with command(files, style, destination, plot) as output:
        if len({file.stem for file in files}) < len(files):
            raise ValueError("Two files have the same name, so their results could not be told apart.")
        if len(files) > 1 and plot is not None and plot.suffix:
            raise ValueError("Each file has its own figure, so --plot takes a folder.")
        spec, shares = (
            make_spec(model, regimes, None if model in (Model.HMM, Model.MULTI_HMM) else "macd"),
            {},
        )
        for file in files:
            table = jxr.read_table(file, sheet)
            with naming(file.name):
                shares[file] = prices_in(table, price)
        results = {}
        for file, prices in shares.items():
            tell(f"{file.name}: trading {show(prices.name)}.")
            with naming(file.name):
                results[file.stem] = jxr.backtest(
                    prices, spec, training_years=training_years, cost=cost, seed=seed
                )
        reports.report_backtests(output, results)


@app.command()
def demo() -> None:
    """Fit a GBN-HMM to Apple's share price, compare it with three simpler models, and forecast."""
    try:
        prices = apple_prices()
    except ModuleNotFoundError:
        tell("The demo needs the examples extra. In the project's folder: pip install '.[examples]'")
        raise typer.Exit(1) from None
    for section in report(prices):
        typer.echo(f"{section}\n")
