"""Figures over time."""

import numpy as np
import pandas as pd

from jaxregime.plots.style import (
    DASHES,
    FAINT,
    INK,
    WIDTH,
    Axes,
    Figure,
    legend,
    panels,
    plain,
    regime_keys,
    shade,
    stack,
    time_axis,
)

MOST_PANELS = 6
FAN = (0.05, 0.25, 0.5, 0.75, 0.95)
_MOST_LEVELS_NAMED, _MOST_SPELLS = 8, 150


def _column(axes: Axes, time: np.ndarray, name: object, cells: pd.Series) -> None:
    axes.set_ylabel(plain(name))
    if not isinstance(cells.dtype, pd.CategoricalDtype):
        axes.plot(time, cells, color=INK, lw=0.7)
        alone = cells.notna() & cells.shift().isna() & cells.shift(-1).isna()  # a line would not show these
        axes.plot(time[alone], cells[alone], ".", color=INK, ms=2)
        return
    axes.plot(time, cells.cat.codes.where(cells.notna()), "|", color=INK, ms=5, mew=0.6)
    if len(levels := cells.cat.categories) <= _MOST_LEVELS_NAMED:
        axes.set_yticks(range(len(levels)), [plain(level, 28) for level in levels])
        axes.set_ylim(-0.5, len(levels) - 0.5)


def _band(axes: Axes, time: np.ndarray, remaining: pd.DataFrame, middle: str, label: str) -> list:
    band = axes.fill_between(
        time, remaining["10%"], remaining["90%"], color=INK, alpha=0.2, lw=0, label="10% to 90%"
    )
    axes.set_ylabel("rows left in the spell")
    return [band, *axes.plot(time, remaining[middle], color=INK, lw=0.9, label=label)]


def _latest(probabilities: pd.DataFrame, last: int | None) -> tuple[int, str]:
    """How many rows to draw, and a title that says so. Too many spells would blur into one colour."""
    changes = np.flatnonzero(np.diff(probabilities.to_numpy().argmax(axis=1)))
    count = last or len(probabilities) - (changes[-_MOST_SPELLS] + 1 if len(changes) > _MOST_SPELLS else 0)
    return count, f"the last {count:,} of {len(probabilities):,} rows" * bool(count < len(probabilities))


def regimes(columns: pd.DataFrame, probabilities: pd.DataFrame, given: str, last: int | None) -> Figure:
    """The first few columns, shaded by regime, over the regimes' probabilities."""
    rows, title = _latest(probabilities, last)
    columns, probabilities = columns.tail(rows), probabilities.tail(rows)
    count = min(columns.shape[1], MOST_PANELS)
    heights = [*[max(3.6 / count, 1.4)] * count, 1.2]
    figure, (*above, below) = panels(
        (WIDTH, sum(heights) + 0.6), count + 1, sharex=True, height_ratios=heights
    )
    time = time_axis(below, probabilities.index)
    for axes, (name, cells) in zip(above, columns.items(), strict=False):
        shade(axes, time, probabilities)
        _column(axes, time, name, cells)
        axes.margins(x=0)
    stack(below, time, probabilities)
    below.set_ylabel(f"probability,\ngiven {given}")
    below.set_xlabel(title or below.get_xlabel())
    legend(above[0], regime_keys(probabilities.columns))
    figure.align_ylabels()
    return figure


def remaining_duration(remaining: pd.DataFrame, probabilities: pd.DataFrame, last: int | None) -> Figure:
    rows, title = _latest(probabilities, last)
    figure, (axes, below) = panels((WIDTH, 4.4), 2, sharex=True, height_ratios=[3, 1])
    time = time_axis(below, probabilities.index[-rows:])
    legend(
        axes, _band(axes, time, remaining.tail(rows), "50%", "median") + regime_keys(probabilities.columns)
    )
    axes.set_ylim(bottom=0)
    axes.margins(x=0)
    stack(below, time, probabilities.tail(rows))
    below.set(ylabel="probability", xlabel=title or below.get_xlabel())
    figure.align_ylabels()
    return figure


def three_panels(
    observations: pd.DataFrame,
    probabilities: pd.DataFrame,
    remaining: pd.DataFrame,
    truth: pd.DataFrame | None,
) -> Figure:
    """Those of the semi-Markov poster: the remaining duration, the regime and the observations."""
    figure, (duration, regime, observed) = panels((WIDTH + 1, 7), 3, sharex=True)
    time, numbers = time_axis(observed, probabilities.index), np.arange(probabilities.shape[1])
    durations = _band(duration, time, remaining, "mean", "posterior mean")
    shade(regime, time, probabilities)
    keys = regime.plot(time, probabilities.to_numpy() @ numbers, color=INK, lw=0.9, label="posterior mean")
    regime.set(ylabel="regime", yticks=numbers, yticklabels=probabilities.columns)
    if truth is not None:
        durations += duration.plot(time, truth["remaining"], color="black", lw=1, ls=":", label="truth")
        keys += regime.step(time, truth["regime"], color="black", lw=1, ls=":", where="mid", label="truth")
    shade(observed, time, probabilities)
    lines = [
        observed.plot(time, cells, lw=0.6, color=(INK, FAINT)[n % 2], ls=DASHES[n // 2 % 4])[0]
        for n, (_, cells) in enumerate(observations.items())
    ]
    observed.set_ylabel("observations")
    legend(duration, durations)
    legend(regime, keys + regime_keys(probabilities.columns))
    if lines:
        legend(observed, lines, map(plain, observations.columns))
    for axes in (duration, regime):
        axes.margins(x=0)
    figure.align_ylabels()
    return figure


def _fan(axes: Axes, past: np.ndarray, cells: pd.Series, ahead: pd.DataFrame) -> list:
    steps = np.append(ahead.index - 0.5, len(ahead) + 0.5)
    axes.plot(past, cells, color=INK, lw=0.8)
    keys = [
        axes.stairs(
            ahead[high],
            steps,
            baseline=ahead[low],
            fill=True,
            color=INK,
            alpha=alpha,
            lw=0,
            label=f"{low} to {high}",
        )
        for low, high, alpha in (("5%", "95%", 0.15), ("25%", "75%", 0.35))
    ]
    keys.append(axes.stairs(ahead["50%"], steps, baseline=None, color=INK, ls="--", label="median"))
    axes.use_sticky_edges = False
    return keys


def _levels_ahead(axes: Axes, past: np.ndarray, cells: pd.Series, ahead: pd.DataFrame) -> list:
    """The past levels as marks, and each level's probability as the size of a dot."""
    _column(axes, past, cells.name, cells)
    steps, levels = np.meshgrid(ahead.index, range(ahead.shape[1]), indexing="ij")
    dots = axes.scatter(
        steps, levels, s=90 * ahead.to_numpy(), color=INK, lw=0, label="the area is the probability"
    )
    return [dots]


def forecast(columns: pd.DataFrame, probabilities: pd.DataFrame, ahead: pd.DataFrame) -> Figure:
    """`ahead` is a forecast with the quantiles `FAN`, whose first block holds the regimes."""
    count, past = min(columns.shape[1], MOST_PANELS), np.arange(1.0 - len(columns), 1)
    heights = [*[max(3.2 / count, 1.6)] * count, 1.3]
    figure, (*above, below) = panels(
        (WIDTH, sum(heights) + 0.8), count + 1, sharex=True, height_ratios=heights
    )
    blocks = [block.droplevel(0, axis=1) for block in _blocks(ahead)]
    keys = {}
    for axes, (name, cells), block in zip(above, columns.items(), blocks[1:], strict=False):
        draw = _levels_ahead if isinstance(cells.dtype, pd.CategoricalDtype) else _fan
        keys[draw] = draw(axes, past, cells, block)
        axes.set_ylabel(plain(name))
    legend(above[0], [key for own in keys.values() for key in own])
    stack(below, np.append(past, ahead.index), pd.DataFrame(np.vstack([probabilities, blocks[0]])))
    legend(below, regime_keys(probabilities.columns))
    below.set(xlabel="rows after the last one", ylabel="probability", xlim=(past[0] - 0.5, len(ahead) + 0.5))
    for axes in (*above, below):
        axes.axvline(0.5, color=INK, lw=0.8, ls=":")
    figure.align_ylabels()
    return figure


def _blocks(table: pd.DataFrame) -> list[pd.DataFrame]:
    """By position, since a user's name may be anything."""
    codes = table.columns.codes[0]
    return [table.iloc[:, codes == code] for code in pd.unique(codes)]


def equity(returns: pd.DataFrame, held: pd.Series) -> Figure:
    """The growth of capital under each column's daily returns."""
    figure, [axes] = panels((WIDTH, 4))
    time = time_axis(axes, returns.index)
    keys = [
        axes.plot(time, (1 + daily).cumprod(), color=shade, lw=1.1, label=str(name))[0]
        for (name, daily), shade in zip(returns.items(), (INK, FAINT), strict=True)
    ]
    where = {"transform": axes.get_xaxis_transform(), "step": "post"}
    keys.append(
        axes.fill_between(time, 0, 0.03 * held, color=INK, alpha=0.5, lw=0, label="in the market", **where)
    )
    axes.set(yscale="log", ylabel="capital, from 1")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(
        lambda x, _: f"{x:g}" if np.ptp(np.log10(axes.get_ylim())) < 1 or f"{x:e}"[0] in "25" else ""
    )
    legend(axes, keys)
    return figure
