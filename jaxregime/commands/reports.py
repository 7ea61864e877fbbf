"""The tables and the figures that the commands give."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from jaxregime.commands.output import Output, flattened, records
from jaxregime.studies import trading
from jaxregime.studies.backtest import Backtest
from jaxregime.studies.preparing import Prepared
from jaxregime.tables.figures import regimes_figure
from jaxregime.tables.posterior import Posterior
from jaxregime.tables.result import Fit

Fitted = Fit | Posterior
_SPELLS_SHOWN, _ROWS_SHOWN = 8, 10
_QUANTILES = (0.05, 0.5, 0.95)
_DECIMALS = "{:.3f}".format


def _point(model: Fitted) -> Fit:
    return model if isinstance(model, Fit) else model.fit


def _with_likeliest(probabilities: pd.DataFrame) -> pd.DataFrame:
    table = probabilities.add_prefix("P(regime ").add_suffix(")").rename_axis(columns=None)
    table.insert(0, "regime", probabilities.idxmax(axis=1))
    return table


def _spells(path: pd.Series) -> pd.DataFrame:
    rows = flattened(path.to_frame("regime")).set_axis(["at", "regime"], axis=1)
    runs = rows.groupby((rows["regime"].diff() != 0).cumsum())
    return runs.agg(
        regime=("regime", "first"), first=("at", "first"), last=("at", "last"), rows=("at", "size")
    )


def _now(model: Fitted, frame: pd.DataFrame, filtered: pd.DataFrame) -> str:
    """Each series' last row."""

    def ends(table: pd.DataFrame) -> pd.DataFrame:
        return table.groupby(level=0, sort=False).tail(1) if table.index.nlevels > 1 else table.tail(1)

    last = _with_likeliest(ends(filtered))
    if isinstance(model, Fit) and model.regimes > 1:
        left = ends(model.remaining_duration(frame))[["10%", "50%", "90%"]]
        last[["rows left: 10%", "median", "90%"]] = left.map("{:.0f}".format).to_numpy()
    return f"Now\n{flattened(last).to_string(index=False, float_format=_DECIMALS, max_rows=4 * _ROWS_SHOWN)}"


def _figures(model: Fitted, prepared: Prepared, filtered: pd.DataFrame) -> dict[str, Callable[[], Any]]:
    fit, frame = _point(model), prepared.frame
    makers: dict[str, Any] = {
        "regimes": partial(regimes_figure, fit.schema, frame, filtered, prepared.sources),
        "posterior": isinstance(model, Posterior) and partial(model.plot, frame),
        "networks": fit.spec.networks and fit.plot_networks,
        "transitions": fit.regimes > 1 and fit.plot_transitions,
        "durations": fit.regimes > 1 and fit.plot_durations,
        "remaining_duration": fit.regimes > 1 and partial(fit.plot_remaining_duration, frame),
        "forecast": fit.schema.sequence is None and partial(model.plot_forecast, frame),
        "residuals": fit.schema.continuous and partial(fit.plot_residuals, frame),
        "scores": fit.selection is not None and fit.plot_scores,
    }
    return {name: make for name, make in makers.items() if make}


def report_fit(output: Output, model: Fitted, prepared: Prepared) -> None:
    fit, frame = _point(model), prepared.frame
    filtered = model.filter(frame)
    table = fit.marginals.copy()
    table.insert(0, ("share", "of rows"), fit.occupancy / fit.occupancy.sum())
    table["spell", "mean"] = fit.durations["mean"]

    def for_people() -> str:
        parts = [model.summary()]
        if fit.regimes > 1 and filtered.index.nlevels == 1:
            path = fit.viterbi(frame) if isinstance(model, Fit) else model.segmentation
            spells = _spells(path).tail(_SPELLS_SHOWN).to_string(index=False)
            parts.append(f"The latest spells, with hindsight\n{spells}")
        return "\n\n".join([*parts, _now(model, frame, filtered)])

    def whole() -> dict[str, Any]:
        head = {
            "model": fit.spec.name,
            "regimes": fit.regimes,
            "log_likelihood": fit.log_likelihood,
            "converged": fit.converged,
        }
        tables = {
            "by_regime": table,
            "transitions": fit.transitions,
            "edges": fit.edges.set_index("regime"),
            "last_row": _with_likeliest(filtered.tail(1)),
        }
        if isinstance(model, Posterior):
            tables["posterior"] = model.estimates
        return (
            head
            | {"columns": list(map(str, fit.schema.names))}
            | {name: records(x) for name, x in tables.items()}
        )

    output.result(for_people, table if isinstance(model, Fit) else model.estimates, whole)
    output.figures(_figures(model, prepared, filtered))


def report_regimes(output: Output, model: Fitted, prepared: Prepared, smooth: bool) -> None:
    fit, frame = _point(model), prepared.frame
    if smooth and isinstance(model, Posterior):
        raise ValueError("--smooth takes a model that was fitted without --bayesian.")
    probabilities = fit.smooth(frame) if smooth else model.filter(frame)
    table = _with_likeliest(probabilities)

    def for_people() -> str:
        given = "all rows, which looks ahead" if smooth else "the rows up to each"
        shown = flattened(table.tail(_ROWS_SHOWN)).to_string(index=False, float_format=_DECIMALS)
        title = f"The last of {len(table):,} rows, given {given}. --format csv gives them all."
        return f"{title}\n{shown}\n\n{_now(model, frame, probabilities)}"

    output.result(for_people, table)
    output.figures(
        {"regimes": partial(regimes_figure, fit.schema, frame, probabilities, prepared.sources, smooth)}
    )


def report_forecast(output: Output, model: Fitted, prepared: Prepared, steps: int) -> None:
    table = model.forecast(
        prepared.frame, steps, quantiles=_QUANTILES if _point(model).schema.continuous else ()
    )
    output.result(
        partial(
            table.to_string,
            float_format=lambda x: f"{x:.3f}" if abs(x) >= 0.01 or abs(x) < 1e-12 else f"{x:.2g}",
        ),
        table,
    )
    output.figures({"forecast": partial(model.plot_forecast, prepared.frame, steps)})


def report_backtests(output: Output, results: dict[str, Backtest]) -> None:
    lines = {
        (name, strategy): {
            "first": daily.index[0],
            "last": daily.index[-1],
            "total return": (1 + daily).prod() - 1,
            "Sharpe ratio": trading.sharpe_ratio(daily) if len(daily) > 1 else float("nan"),
            "days held": result.days["position"].mean() if position == 0 else 1.0,
        }
        for name, result in results.items()
        for position, (strategy, daily) in enumerate(result.returns.items())
    }
    table = pd.DataFrame.from_dict(lines, orient="index").rename_axis(["file", "strategy"])
    output.result(partial(table.to_string, float_format="{:.2f}".format), table)
    output.figures({name: result.plot for name, result in results.items()})
