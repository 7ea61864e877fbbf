"""From chains' draws to a `Posterior`."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxregime.bayes import review
from jaxregime.bayes.priors import ModelPrior
from jaxregime.model.inference import QUANTILES
from jaxregime.tables.estimates import cell_names, free_cells
from jaxregime.tables.frames import quantile_names
from jaxregime.tables.posterior import OTHER, Posterior, in_users_units
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Rows

STATISTICS = ["mean", "sd", *quantile_names(QUANTILES)]
_MOST_PATH_CELLS, _FEWEST_PATHS = 2 * 10**7, 200


def path_stride(draws: int, rows: int) -> int:
    """Every so many draws keep their rows."""
    return -(-draws // max(_MOST_PATH_CELLS // rows, _FEWEST_PATHS))


def describe(name: str, filter: Any, chains: int, draws: int) -> str:
    inside = "" if filter is None else f" with {type(filter).__name__}({filter.particles})"
    return f"{name}{inside}, {chains} chain{'s' * (chains > 1)} of {draws:,} draws"


def _is_shared(prior: Any, parameter_dimensions: int) -> bool:
    """Whether a prior is the same for every regime."""
    return all(
        np.ptp(x) == 0 or (not prior.event_shape and np.ndim(x) < parameter_dimensions)
        for x in jax.tree.leaves(prior)
    )


def interchangeable(start: Fit, prior: ModelPrior, replaced: Mapping[str, Any]) -> np.ndarray:
    """Which regimes may swap labels: none that the user told apart, and none whose networks differ."""
    dimensions = {site.name: len(site.prior.shape()) for site in prior.sites}
    if start.spec.names_regimes or not all(
        _is_shared(law, dimensions[name]) for name, law in replaced.items()
    ):
        return np.eye(start.regimes, dtype=bool)
    edges = [set(graph.edges) for graph in start.graphs]
    return np.array([[one == other for other in edges] for one in edges])


def free_numbers(fit: Fit, standardised: dict[str, np.ndarray]) -> tuple[list[str], np.ndarray]:
    """The name of each number that is free to vary, and its draws in the user's units."""
    cells, by_name = (
        free_cells(fit.parameters),
        in_users_units(fit.parameters, fit.schema.units, standardised),
    )
    return cell_names(cells), np.concatenate(
        [by_name[name][:, :, free] for name, free in cells.items()], axis=-1
    )


def estimates(names: list[str], values: np.ndarray) -> pd.DataFrame:
    quantiles = np.quantile(values, QUANTILES, axis=(0, 1))
    table = [values.mean(axis=(0, 1)), values.std(axis=(0, 1)), *quantiles, *review.diagnose(values)]
    return pd.DataFrame(np.column_stack(table), names, [*STATISTICS, "r_hat", "ess"])


def by_row(
    rows: Rows, count: int, paths: Any, remaining: Any, orders: np.ndarray, eligible: Any = True
) -> dict[str, pd.DataFrame]:
    """A `Posterior`'s tables, from the draws that kept their rows, and each one's order of regimes.

    The first `count` regimes have labels of their own. The segmentation is one of the `eligible` draws.
    """
    index, size = rows.frame.index, orders.shape[-1]
    labels = np.argsort(orders).reshape(-1, size).astype(np.uint8)
    paths, remaining = (np.reshape(x, (len(labels), -1))[:, : len(index)] for x in (paths, remaining))
    paths = np.take_along_axis(labels, paths, axis=1)
    names = (
        pd.RangeIndex(count, name="regime")
        if size == count
        else pd.Index([*range(count), OTHER], name="regime")
    )
    probabilities = np.column_stack([(np.minimum(paths, count) == k).mean(axis=0) for k in range(len(names))])
    agreement = [probabilities[np.arange(len(index)), np.minimum(path, count)].sum() for path in paths]
    segments = {
        "change_probability": (paths != np.roll(paths, 1, axis=1)).mean(axis=0) * ~rows.first,
        "regime": paths[np.argmax(np.where(np.ravel(eligible), agreement, -1))].astype(int),
    }
    waits = [
        remaining.mean(axis=0, dtype=float),
        *np.quantile(remaining, QUANTILES, axis=0, method="inverted_cdf"),
    ]
    return {
        "regime_probabilities": pd.DataFrame(probabilities, index, names),
        "remaining_duration": pd.DataFrame(
            np.column_stack(waits), index, ["mean", *quantile_names(QUANTILES)]
        ),
        "segments": pd.DataFrame(segments, index),
    }


def with_warnings(result: Posterior) -> Posterior:
    for caution in result.cautions:
        warnings.warn(caution, stacklevel=3)
    return result
