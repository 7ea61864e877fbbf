"""A model's free parameters as a table, with what each is about and how sure it is."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from jaxregime.learn.devices import on_host
from jaxregime.learn.uncertainty import standard_errors
from jaxregime.model.parameters import parameters, supports
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts import supports as kinds
from jaxregime.parts.emissions.mixture import GaussianMixture
from jaxregime.parts.emissions.product import blocks_of
from jaxregime.parts.prior import NO_PRIOR
from jaxregime.tables.frames import quantile_names
from jaxregime.tables.rows import Rows

if TYPE_CHECKING:
    from jaxregime.tables.result import Fit


def free_cells(model: RegimeModel) -> dict[str, np.ndarray]:
    """Each parameter's cells that a fit can change. Of tied ones, that is the first regime's."""
    values = parameters(model)
    return {name: np.asarray(support.varies(values[name])) for name, support in supports(model).items()}


def cell_names(cells: dict[str, np.ndarray]) -> list[str]:
    return [f"{name}{cell.tolist()}" for name, free in cells.items() for cell in np.argwhere(free)]


def _parents_levels(fit: "Fit", regime: int, node: Any, row: int) -> list[str]:
    network, columns = fit.parameters.network, fit.schema.categorical
    assert network is not None
    parents = np.flatnonzero(
        np.asarray(network.adjacency)[regime, : len(columns), fit.schema.nodes.index(node)]
    )
    levels = max((len(column.levels) for column in columns), default=1)
    return [
        f"given {columns[parent].name} = {columns[parent].levels[row // levels**slot % levels]}"
        for slot, parent in enumerate(parents)
    ]


def _about_emission(fit: "Fit", name: str, part: Any, columns: Sequence[Any], cell: list[int]) -> list[str]:
    regime, *rest = cell
    if name == "emission_probs":
        column = fit.schema.categorical[rest[0]]
        given = _parents_levels(fit, regime, column.name, rest[1]) if len(rest) > 2 else []
        return [f"{column.name} = {column.levels[rest[-1]]}", *given]
    if part.network is not None:
        on = [f"on {columns[parent]}" for parent in rest[2:]]
        return [str(columns[rest[0]]), *on, *_parents_levels(fit, regime, columns[rest[0]], rest[1])]
    if isinstance(part, GaussianMixture):
        return [f"component {rest[0]}", *(str(columns[each]) for each in rest[1:])]
    if name.startswith("ar") and part.lags:
        return [f"{columns[rest[1]]} on {columns[rest[2]]}", f"lag {rest[0] + 1}"]
    if name.startswith("coefficients") and part.regressors:
        return [f"{columns[rest[0]]} on {fit.spec.regressors[rest[1]]}"]
    return list(dict.fromkeys(str(columns[each]) for each in rest))


def _about_moves(fit: "Fit", name: str, cell: list[int]) -> list[str]:
    z = next((column for column in fit.schema.categorical if column.name == fit.spec.z), None)
    levels = [] if z is None else [f"{z.name} = {level}" for level in z.levels]
    features = [*(levels[1:] if z or fit.spec.z is None else [fit.spec.z]), *fit.spec.covariates]
    match name, cell:
        case "transition_probs", [*level, origin, target]:
            return [f"{origin} to {target}", *(levels[each] for each in level)]
        case "slopes", [origin, target, feature]:
            return [f"{origin} to {target}", f"on {features[feature]}"]
        case "hazard_slopes", [regime, feature]:
            return [f"regime {regime}", f"on {features[feature]}"]
        case "shifts", [regime, level]:
            return [f"regime {regime}", levels[level]]
    return [f"regime {cell[0]}", *(f"age {age}" for age in cell[1:])]


def _about(fit: "Fit", cells: dict[str, np.ndarray]) -> Iterator[str]:
    model, names = fit.parameters, [column.name for column in fit.schema.continuous]
    leaves = jax.tree.leaves(model)
    owners = {
        id(leaf): (part, names[at])
        for part, at in blocks_of(model.emission)
        for leaf in jax.tree.leaves(part)
    }
    for name, (position, _) in kinds.locate(model.supports()).items():
        tied = np.broadcast_to((model.tied or {}).get(name, False), cells[name].shape)
        for cell in np.argwhere(cells[name]).tolist():
            if (owner := owners.get(id(leaves[position]))) is None:
                yield ", ".join(_about_moves(fit, name, cell))
            else:
                regime = "all regimes" if tied[*cell] else f"regime {cell[0]}"
                yield ", ".join([regime, *_about_emission(fit, name, *owner, cell)])


def point_estimates(fit: "Fit") -> pd.DataFrame:
    with on_host():
        values, cells = fit.params, free_cells(fit.parameters)
        about = list(_about(fit, cells))
    estimates = np.concatenate([np.zeros(0), *(values[name][free] for name, free in cells.items())])
    return pd.DataFrame({"about": about, "estimate": estimates}, cell_names(cells))


def _bounds(support: kinds.AbstractSupport, value: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """`value + reach`, taken on a scale on which it cannot leave the support."""
    if isinstance(support, kinds.Simplex | kinds.SmoothProbabilities):
        support = kinds.Interval()
    elif isinstance(support, kinds.Positive | kinds.LogNormal):
        support = kinds.Interval(0, np.inf)
    elif isinstance(support, kinds.Covariance):
        return np.where(np.eye(value.shape[-1]), _bounds(kinds.Positive(), value, reach), value + reach)
    if not isinstance(support, kinds.Interval):
        return value + reach
    above, width = value - support.low, support.high - support.low
    if width == np.inf:
        return support.low + above * np.exp(reach / above)
    return support.low + width * expit(logit(above / width) + reach / (above * (1 - above / width)))


def with_intervals(fit: "Fit", rows: Rows, level: float) -> pd.DataFrame:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1; got {level!r}.")
    model, values, table = fit.parameters, fit.params, point_estimates(fit)
    with on_host():
        series, cells, supported = fit.schema.encode(rows, model), free_cells(model), supports(model)
        errors = standard_errors(model, series, fit.prior or NO_PRIOR, fit.schema.units)

    def listed(by_name: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(by_name[name][free] for name, free in cells.items())])

    table["standard_error"] = listed(errors)
    ends = [(1 - level) / 2, (1 + level) / 2]
    with np.errstate(all="ignore"):
        for title, end in zip(quantile_names(ends), ndtri(ends), strict=True):
            table[title] = listed(
                {name: _bounds(supported[name].kind, values[name], end * errors[name]) for name in cells}
            )
    return table
