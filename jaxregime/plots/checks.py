"""Figures that judge a fit: its residuals, and the scores that it was chosen by."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxregime.plots.series import MOST_PANELS
from jaxregime.plots.style import DASHES, FAINT, INK, WIDTH, Axes, Figure, legend, panels, plain

_LAGS = 20


def _autocorrelations(axes: Axes, cells: pd.Series, title: str) -> None:
    centred, lags = (cells - cells.mean()).fillna(0).to_numpy(), np.arange(1, _LAGS + 1)
    products = np.array([centred[lag:] @ centred[:-lag] for lag in lags])
    noise = 1.96 / np.sqrt(max(cells.count(), 1))
    axes.axhspan(-noise, noise, color=FAINT, alpha=0.3, lw=0)
    axes.bar(lags, products / (centred @ centred or 1), 0.5, color=INK)
    axes.set(
        xlabel="lag; 95% of noise stays in the band", ylabel="autocorrelation", xticks=[1, 5, 10, 15, 20]
    )
    axes.set_title(title, fontsize=10)


def residuals(table: pd.DataFrame) -> Figure:
    """Under a true model each column is independent and standard normal."""
    count = min(table.shape[1], MOST_PANELS)
    figure, grid = panels((WIDTH + 1, 3 * count), count, 3)
    for (normal, level, spread), (name, cells) in zip(grid.reshape(-1, 3), table.items(), strict=False):
        found = np.sort(cells.dropna())
        normal.plot(
            ndtri((np.arange(len(found)) + 0.5) / len(found)), found, ".", color=INK, ms=3, rasterized=True
        )
        normal.axline((0, 0), slope=1, color=FAINT, lw=1)
        normal.set(xlabel="normal quantile", ylabel="pseudo-residual")
        normal.set_title(plain(name, 36), fontsize=10)
        _autocorrelations(level, cells, "residuals")
        _autocorrelations(spread, cells**2, "squared residuals")
    return figure


def scores(selection: pd.DataFrame) -> Figure:
    """A line for each model, over the number of regimes."""
    figure, [axes] = panels((7.5, 4))
    held_out = "held_out" in selection
    score = "held_out" if held_out else "bic" if "bic" in selection else "aic"
    groups = selection.groupby(level=0, sort=False) if selection.index.nlevels > 1 else [("", selection)]
    keys, labels = [], []
    for number, (model, own) in enumerate(groups):
        look = {
            "color": (INK, FAINT)[number // 4 % 2],
            "ls": DASHES[number % 4],
            "marker": "osv^"[number % 4],
        }
        counts, errors = own.index.get_level_values(-1), own["standard_error"] if held_out else None
        keys.append(
            axes.errorbar(counts, own[score], errors, ms=4, lw=1, elinewidth=0.6, capsize=2, **look)[0]
        )
        labels.append(plain(model, 24) or score.upper().replace("HELD_OUT", "score"))
    chosen = selection[selection["chosen"]]
    keys += axes.plot(chosen.index.get_level_values(-1), chosen[score], "o", ms=14, mfc="none", color=INK)
    meaning = (
        "held-out log likelihood (higher is better)" if held_out else f"{score.upper()} (lower is better)"
    )
    axes.set(
        xlabel="regimes" + "; bars are standard errors of the gap to the best" * held_out, ylabel=meaning
    )
    axes.set_xticks(selection.index.unique(-1))
    figure.set_figwidth(max(7.5, 1.9 * min(len(keys), 6)))
    legend(figure, keys, [*labels, "chosen"])
    return figure
