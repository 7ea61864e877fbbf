"""What a fit's summary says."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxregime.learn.ordering import NEARLY_EMPTY_ROWS
from jaxregime.tables.columns import CategoricalColumn, Column
from jaxregime.tables.display import Report, Table, table
from jaxregime.tables.estimates import point_estimates

if TYPE_CHECKING:
    from jaxregime.tables.result import Fit

_NEARLY_EMPTY_SHARE = 0.001
_MOST_PARAMETERS = 80
_SAME_OBJECTIVE = 0.05


def _family(column: Column) -> str:
    if not isinstance(column, CategoricalColumn):
        return column.family
    cut = "" if column.cuts is None else f", cut at {', '.join(f'{cut:.4g}' for cut in column.cuts)}"
    return f"categorical, {len(column.levels)} levels{cut}"


def _columns(fit: "Fit") -> str:
    roles = [(column.name, _family(column)) for column in fit.schema.columns]
    roles += [(name, "regressor") for name in fit.spec.regressors]
    roles += [(name, "covariate") for name in fit.spec.covariates]
    if (known := fit.schema.known) is not None:
        roles.append(
            (known.name, ", ".join(f"{label} is regime {n}" for n, label in enumerate(known.levels)))
        )
    return "\n".join(f"{name}: {role}" for name, role in roles)


def _parameters(fit: "Fit") -> Table | None:
    """For models that the other sections do not spell out."""
    spec = fit.spec
    plain = all(column.family in ("gaussian", "diagonal_gaussian") for column in fit.schema.continuous)
    if plain and not (spec.lags or spec.regressors or fit.parameters.logit):
        return None
    every = point_estimates(fit)
    shown = every[~every.index.str.match("emission_probs|hazards|transition_probs")]
    return table(shown, "{:.5g}", max_rows=_MOST_PARAMETERS)


def _by_regime(fit: "Fit") -> Table:
    marginals, continuous = fit.marginals, [column.name for column in fit.schema.continuous]
    labels, lines = (
        [("share of rows", "")],
        [[f"{share:.3f}" for share in fit.occupancy / fit.occupancy.sum()]],
    )
    # pandas takes False for 0, if another column has that level.
    levels = {column.name: {level: level for level in column.levels} for column in fit.schema.categorical}
    for (name, item), values in zip(marginals.columns, marginals.to_numpy().T, strict=True):
        labels.append((str(name), str(levels.get(name, {}).get(item, item))))
        lines.append([f"{x:.5g}" if name in continuous else f"{x:.3f}" for x in values])
    return table(pd.DataFrame(lines, pd.MultiIndex.from_tuples(labels), marginals.index), max_rows=200)


def _edges(fit: "Fit") -> str:
    listed: list[list[str]] = [[] for _ in range(fit.regimes)]
    for regime, parent, child, directed in fit.edges.itertuples(index=False):
        listed[regime].append(f"{parent} {'->' if directed else '--'} {child}")
    return "\n".join(f"regime {regime}: {', '.join(own) or 'no edges'}" for regime, own in enumerate(listed))


def _cautions(fit: "Fit") -> list[str]:
    least = max(NEARLY_EMPTY_ROWS, _NEARLY_EMPTY_SHARE * fit.occupancy.sum())
    cautions = [
        f"Regime {regime} is nearly empty: it explains about {rows:.1f} rows. "
        "Look for outliers, or try fewer regimes."
        for regime, rows in enumerate(fit.occupancy)
        if rows < least
    ]
    if not fit.converged:
        cautions.append("The objective was still changing. Raise max_iter.")
    if fit.selection is not None and fit.spec.regimes[0] < fit.regimes == fit.spec.regimes[-1]:
        cautions.append("The largest number of regimes that was offered won. Try a wider range.")
    return cautions


def summarise(fit: "Fit") -> Report:
    objectives = fit.starts["objective"].to_numpy()
    agreeing = np.sum(np.abs(objectives - fit.trace[-1]) <= _SAME_OBJECTIVE)
    head = (
        f"{fit.spec.name} with {fit.regimes} regime{'s' * (fit.regimes > 1)} "
        f"on {fit.occupancy.sum():,.0f} rows\n"
        f"Log likelihood {fit.log_likelihood:.3f}; {fit.message}"
        f"{f'; {agreeing} of {len(objectives)} starts reached this fit' * bool(len(objectives))}\n"
        f"{fit.parameter_count} parameters; AIC {fit.aic:.1f}; BIC {fit.bic:.1f}"
    )
    model = fit.parameters
    driven = "" if model.z_level is None else f", by the level of {fit.spec.z} in the row before"
    if at_means := [*[fit.spec.z] * (model.z_value is not None), *fit.spec.covariates]:
        driven += f", with {', '.join(map(str, at_means))} at the mean"
    regressed = ", with lags and regressors at their means" * bool(fit.spec.lags or fit.spec.regressors)
    driven = driven if fit.spec.duration is None else f" when a spell ends{driven}"
    several = fit.selection is not None and fit.selection.index.nlevels > 1
    sections: dict[str, str | Table | None] = {
        "Columns": _columns(fit),
        f"Regimes{regressed * (not fit.spec.mean_adjusted)}": _by_regime(fit),
        "Parameters": _parameters(fit),
        "Networks, with -- where the data cannot tell the direction": _edges(fit)
        if fit.spec.networks
        else None,
        "Durations, in rows": None if fit.spec.duration is None else table(fit.durations, "{:.2f}"),
        f"Transitions{driven}": table(fit.transitions),
        "Choice of model" if several else "Number of regimes": None
        if fit.selection is None
        else table(fit.selection, "{:.1f}"),
        "Cautions": "\n".join(_cautions(fit)),
    }
    return Report(head, sections)
