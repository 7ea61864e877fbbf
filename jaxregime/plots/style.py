"""What all figures share: a colour for each regime, time axes, and names that stay text."""

import io
import textwrap
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

try:
    from matplotlib import colors, dates, figure
except ModuleNotFoundError as error:
    raise ImportError("Figures need matplotlib, which the extra 'plots' installs.") from error
from matplotlib.axes import Axes
from matplotlib.patches import Patch

# Okabe and Ito's, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#555555")
INK, FAINT = "#222222", "#999999"
DASHES = ("-", "--", ":", "-.")
WIDTH = 10
_MOST_POINTS = 4000  # beyond this, several rows share a pixel


class Figure(figure.Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows it, whether or not pyplot was imported."""
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def panels(
    size: tuple[float, float], rows: int = 1, columns: int = 1, **options: Any
) -> tuple[Figure, np.ndarray]:
    made = Figure(figsize=size, layout="constrained")
    grid = made.subplots(rows, columns, squeeze=False, **options).ravel()
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    return made, grid


def wrapped_panels(count: int, each: tuple[float, float], **options: Any) -> tuple[Figure, np.ndarray]:
    rows = -(-count // 4)
    columns = -(-count // rows)
    made, grid = panels((max(each[0] * columns, 6), each[1] * rows + 0.6), rows, columns, **options)
    for spare in grid[count:]:
        spare.remove()
    return made, grid[:count]


def colour(regime: int) -> Any:
    """Past eight regimes the colours come again, each time paler."""
    turn, position = divmod(regime, len(_COLOURS))
    return 1 - (1 - np.array(colors.to_rgb(_COLOURS[position]))) * 0.55**turn


def plain(name: Hashable, width: int = 18) -> str:
    """A user's name, wrapped, and never read as mathematics."""
    return "\n".join(textwrap.wrap(str(name), width, max_lines=3, placeholder="...")).replace("$", r"\$")


def legend(owner: Axes | Figure, handles: Sequence[Any], labels: Iterable[str] = ()) -> None:
    """Above an axes or below a figure, where it hides nothing."""
    place: dict[str, Any] = {"loc": "outside lower center"}
    if isinstance(owner, Axes):
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
    # Blank labels first, since matplotlib drops one that starts with an underscore.
    made = owner.legend(handles, [" "] * len(handles), ncols=min(len(handles), 6), frameon=False, **place)
    for text, label in zip(
        made.get_texts(), list(labels) or [each.get_label() for each in handles], strict=True
    ):
        text.set_text(label)


def regime_keys(labels: Iterable[Hashable]) -> list[Patch]:
    return [Patch(color=colour(number), label=f"regime {label}") for number, label in enumerate(labels)]


def time_axis(axes: Axes, index: pd.Index) -> np.ndarray:
    """Where each row lies: at its date or its number, or else at its position."""
    index = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    axes.margins(x=0)
    if isinstance(index, pd.DatetimeIndex):
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator())
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
        return dates.date2num(index.tz_localize(None).to_numpy())
    axes.set_xlabel("row")
    is_time = index.dtype.kind in "iuf" and index.is_monotonic_increasing
    return index.to_numpy(float) if is_time else np.arange(len(index), dtype=float)


def thinned(time: np.ndarray, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The edges of at most a few thousand runs of rows, and the table's means within them."""
    starts = np.arange(0, len(time), -(-len(time) // _MOST_POINTS))
    means = np.add.reduceat(table.to_numpy(float), starts) / np.diff(starts, append=len(time))[:, None]
    half = np.median(np.diff(time)) / 2 if len(time) > 1 else 0.5
    return np.append(time[starts] - half, time[-1] + half), means


def shade(axes: Axes, time: np.ndarray, probabilities: pd.DataFrame) -> None:
    """Colour the background by each row's most probable regime."""
    edges, means = thinned(time, probabilities)
    likeliest = means.argmax(axis=1)
    starts = np.flatnonzero(np.diff(likeliest, prepend=-1))
    spans = list(zip(edges[starts], np.diff(edges[starts], append=edges[-1]), strict=True))
    shades = np.array([colour(regime) for regime in likeliest[starts]])
    axes.broken_barh(spans, (0, 1), color=shades, alpha=0.3, lw=0, transform=axes.get_xaxis_transform())


def stack(axes: Axes, time: np.ndarray, probabilities: pd.DataFrame) -> None:
    edges, means = thinned(time, probabilities)
    shades = [colour(regime) for regime in range(means.shape[1])]
    axes.stackplot(edges, np.vstack([means, means[-1:]]).T, colors=shades, step="post", lw=0)
    axes.set(ylim=(0, 1), yticks=[0, 0.5, 1])
