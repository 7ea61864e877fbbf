"""Figures of a model itself: its networks, its transitions and its durations."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from jaxregime.plots.style import (
    FAINT,
    INK,
    WIDTH,
    Figure,
    colour,
    legend,
    panels,
    plain,
    regime_keys,
    wrapped_panels,
)

_FEWEST_LABELLED = 0.12  # a thinner bar has no room for its number


def networks(nodes: Sequence[Hashable], links: np.ndarray) -> Figure:
    """`links` is [regime, node, node], with "->", "<-", "--" for an open direction, or "" for no edge."""
    side = 3.4 + 0.12 * len(nodes)
    figure, grid = wrapped_panels(len(links), (side + 0.5, side))
    angles = np.pi / 2 - 2 * np.pi * (np.arange(len(nodes)) + 0.5 * (len(nodes) % 2 == 0)) / len(nodes)
    places = np.column_stack([np.cos(angles), np.sin(angles)])
    opposed = (links == "->").any(axis=0) & (links == "<-").any(axis=0)
    shared = (links != "").all(axis=0) & ~opposed
    for regime, (axes, own) in enumerate(zip(grid, links, strict=True)):
        axes.scatter(*places.T, s=60, color=INK, zorder=3)
        for name, (x, y) in zip(nodes, places, strict=True):
            across = "center" if len(nodes) <= 4 or abs(x) < 0.1 else "left" if x > 0 else "right"
            offset = (7 * x * (across != "center"), 9 * (np.sign(y) if across == "center" else y))
            up = "center" if abs(y) < 0.5 and across != "center" else "bottom" if y > 0 else "top"
            axes.annotate(
                plain(name, 14), (x, y), offset, textcoords="offset points", ha=across, va=up, fontsize=9
            )
        for first, second in np.argwhere((own == "->") | np.triu(own == "--")):
            look = (
                {"color": FAINT, "lw": 1} if shared[first, second] else {"color": colour(regime), "lw": 2.4}
            )
            arrow = {"arrowstyle": "-|>" if own[first, second] == "->" else "-", "mutation_scale": 16}
            axes.annotate(
                "", places[second], places[first], arrowprops=arrow | look | {"shrinkA": 7, "shrinkB": 7}
            )
        axes.set(xlim=(-1.4, 1.4), ylim=(-1.3, 1.3), aspect="equal")
        axes.set_title(
            f"regime {regime}", bbox={"facecolor": colour(regime), "alpha": 0.3, "lw": 0, "pad": 3}
        )
        axes.set_axis_off()
    figure.supxlabel(
        "Thin and grey: in every regime. Thick: differs between regimes.\n"
        "No arrow: the data cannot tell the direction.",
        fontsize=9,
    )
    return figure


def transitions(table: pd.DataFrame) -> Figure:
    """A bar for each origin or, with Z, a panel for each origin and a bar for each level."""
    regimes, driven = table.shape[1], table.index.nlevels > 1
    if driven:
        bars = table.to_numpy().reshape(-1, regimes, regimes).swapaxes(0, 1)
        labels, about = [plain(level) for level, _ in table.index[::regimes]], plain(table.index.names[0], 24)
    else:
        bars, labels, about = table.to_numpy()[None], [f"regime {n}" for n in range(regimes)], "from"
    figure, grid = wrapped_panels(len(bars), (3.2, 1.2 + 0.4 * len(labels)), sharey=True)
    for origin, (axes, probs) in enumerate(zip(grid, bars, strict=True)):
        for target, (share, end) in enumerate(zip(probs.T, probs.cumsum(axis=1).T, strict=True)):
            drawn = axes.barh(range(len(labels)), share, left=end - share, color=colour(target))
            numbers = [f"{p:.2f}" * bool(p >= _FEWEST_LABELLED) for p in share]
            is_dark = colour(target) @ [0.3, 0.6, 0.1] < 0.45
            axes.bar_label(
                drawn, numbers, label_type="center", color="white" if is_dark else "black", fontsize=8
            )
        axes.set(
            xlim=(0, 1), ylim=(len(labels) - 0.5, -0.5), xticks=[0, 0.5, 1], xlabel="probability of the move"
        )
        axes.set_yticks(range(len(labels)), labels)
        axes.set_title(f"from regime {origin}" * driven)
        axes.set_ylabel(about * axes.get_subplotspec().is_first_col())
    legend(figure, regime_keys(range(regimes)), [f"to regime {n}" for n in range(regimes)])
    return figure


def durations(hazards: np.ndarray) -> Figure:
    """From [regime, age], the chance that a spell ends on the row of that age."""
    figure, (law, ending) = panels((WIDTH, 3.6), 1, 2, sharex=True)
    lengths = np.arange(1, hazards.shape[1] + 1)
    for regime, hazard in enumerate(hazards):
        reached = np.cumprod(np.append(1, 1 - hazard[:-1]))
        law.plot(lengths, reached * hazard, color=colour(regime), lw=2)
        ending.plot(lengths, np.where(reached > 1e-3, hazard, np.nan), color=colour(regime), lw=2)
    law.set(xlabel="length of a spell, in rows", ylabel="probability", ylim=(0, None), xlim=(0, None))
    ending.set(xlabel="rows so far", ylabel="chance that the spell ends here")
    ending.set_ylim(0, 1.08 * ending.get_ylim()[1])
    law.locator_params("x", integer=True)
    legend(figure, regime_keys(range(len(hazards))))
    return figure
