"""The three panels of the semi-Markov poster."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

_ESTIMATE, _SECOND, _TRUTH = "#0072B2", "#E69F00", "black"  # safe for the colour-blind


def three_panels(
    observations: pd.DataFrame,
    probabilities: pd.DataFrame,
    remaining: pd.DataFrame,
    truth: pd.DataFrame | None,
) -> Figure:
    """The remaining duration, the regime and the observations of one series."""
    index = probabilities.index
    time = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    time = time if time.dtype.kind in "iufM" else np.arange(len(index))
    numbers = np.arange(probabilities.shape[1])
    figure = Figure(figsize=(11, 7), layout="constrained")
    duration, regime, observed = figure.subplots(3, sharex=True)

    duration.fill_between(
        time, remaining["10%"], remaining["90%"], color=_ESTIMATE, alpha=0.25, lw=0, label="10% to 90%"
    )
    duration.plot(time, remaining["mean"], color=_ESTIMATE, lw=1, label="posterior mean")
    duration.set_ylabel("rows left in the spell")

    regime.step(
        time, probabilities.to_numpy().argmax(axis=1), color=_SECOND, lw=3, where="mid", label="most probable"
    )
    regime.plot(
        time,
        probabilities.to_numpy() @ numbers,
        color=_ESTIMATE,
        lw=1,
        label="posterior mean",
    )
    regime.set(ylabel="regime", yticks=numbers, yticklabels=probabilities.columns)
    if truth is not None:
        duration.plot(time, truth["remaining"], color=_TRUTH, lw=0.8, ls="--", label="truth")
        regime.step(time, truth["regime"], color=_TRUTH, lw=0.8, ls="--", where="mid", label="truth")

    lines = [observed.plot(time, column, lw=0.6)[0] for _, column in observations.items()]
    observed.set_ylabel("observations")
    names = list(map(str, observations.columns))
    for axes, entries in ((duration, ()), (regime, ()), (observed, (lines, names))):
        legend = axes.legend(
            *entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False, borderaxespad=0
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        axes.margins(x=0)
    return figure
