"""From a user's data and a spec to a `Posterior`."""

import contextlib
import os
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, get_args

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxregime.bayes import chains as running
from jaxregime.bayes import review
from jaxregime.bayes.chains import Draws, Method, Sampler
from jaxregime.bayes.priors import ModelPrior
from jaxregime.bayes.target import Target, make_target
from jaxregime.kernels.particles.base import AbstractFilter
from jaxregime.kernels.particles.bootstrap import BootstrapFilter
from jaxregime.kernels.particles.discrete import DiscreteFilter
from jaxregime.learn.devices import on_host
from jaxregime.model.ages import first_ages, fixed_ages, law_ages, uncapped_ages
from jaxregime.model.inference import QUANTILES, smooth_regimes
from jaxregime.parts.supports import count_parameters
from jaxregime.tables.checkpoint import Checkpoint
from jaxregime.tables.estimates import cell_names, free_cells
from jaxregime.tables.fitting import fit
from jaxregime.tables.frames import quantile_names
from jaxregime.tables.posterior import Posterior, in_users_units
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data
from jaxregime.tables.specs import Spec, check_count

# Beyond these many parameters gradients pay. They cost more where spells are long, and particles do not.
_MOST_FOR_PMMH, _MOST_FOR_PMMH_IF_LONG, _LONG_AGES = 10, 24, 256
_FILTERS = {"discrete": DiscreteFilter(), "bootstrap": BootstrapFilter()}
_MOST_PATH_CELLS, _FEWEST_PATHS = 2 * 10**7, 200


def _sampler(
    start: Fit, target: Target, method: Method | None, filter: Any, warmup: int, seed: int
) -> Sampler:
    model, size = start.parameters, int(count_parameters(start.parameters))
    rows = len(target.series.valid)
    ages = first_ages(model, rows)
    if method is None:
        few = size <= (_MOST_FOR_PMMH_IF_LONG if ages > _LONG_AGES else _MOST_FOR_PMMH)
        method = "pmmh" if few and not fixed_ages(model) and model.logit is None else "nuts"
    steps = {"pmmh": -(-size // 3), "gibbs": 1, "nuts": 1}[method]
    sampler = Sampler(
        method,
        _FILTERS.get(filter, filter),
        warmup,
        steps,
        ages,
        max(law_ages(model), 0 if model.logit else uncapped_ages(model, rows)),
    )
    return (
        running.with_enough_particles(target, sampler, seed)
        if filter in _FILTERS and method != "nuts"
        else sampler
    )


def _describe(sampler: Sampler, chains: int, draws: int) -> str:
    name = {"pmmh": "PMMH", "gibbs": "Particle Gibbs", "nuts": "NUTS"}[sampler.method]
    if sampler.method != "nuts":
        name += f" with {type(sampler.filter).__name__}({sampler.filter.particles})"
    return f"{name}, {chains} chain{'s' * (chains > 1)} of {draws:,} draws"


def _is_shared(prior: Any, parameter_dimensions: int) -> bool:
    """Whether a prior is the same for every regime."""
    return all(
        np.ptp(x) == 0 or (not prior.event_shape and np.ndim(x) < parameter_dimensions)
        for x in jax.tree.leaves(prior)
    )


def _interchangeable(start: Fit, target: Target, priors: Mapping[str, Any]) -> np.ndarray:
    """Which regimes may swap labels: none that the user told apart, and none whose networks differ."""
    dimensions = {site.name: len(site.prior.shape()) for site in target.prior.sites}
    if start.spec.names_regimes or not all(
        _is_shared(prior, dimensions[name]) for name, prior in priors.items()
    ):
        return np.eye(start.regimes, dtype=bool)
    edges = [set(graph.edges) for graph in start.graphs]
    return np.array([[one == other for other in edges] for one in edges])


def _estimates(start: Fit, standardised: dict[str, np.ndarray]) -> pd.DataFrame:
    """A row for each number that is free to vary."""
    cells = free_cells(start.parameters)
    by_name = in_users_units(start, standardised)
    values = np.concatenate([by_name[name][:, :, free] for name, free in cells.items()], axis=-1)
    quantiles = np.quantile(values, QUANTILES, axis=(0, 1))
    table = [values.mean(axis=(0, 1)), values.std(axis=(0, 1)), *quantiles, *review.diagnose(values)]
    return pd.DataFrame(
        np.column_stack(table), cell_names(cells), ["mean", "sd", *quantile_names(QUANTILES), "r_hat", "ess"]
    )


def _finish(
    start: Fit, index: pd.Index, sampler: str, found: Draws, orders: np.ndarray, stride: int
) -> Posterior:
    standardised = jax.device_get(review.reordered(start.parameters, found.parameters, orders))
    labels = np.argsort(orders[:, ::stride]).reshape(-1, start.regimes).astype(np.uint8)
    regimes, remaining = (np.reshape(x, (len(labels), -1))[:, : len(index)] for x in found[-2:])
    regimes = np.take_along_axis(labels, regimes, axis=1)
    probabilities = np.column_stack([(regimes == regime).mean(axis=0) for regime in range(start.regimes)])
    waits = [
        remaining.mean(axis=0, dtype=float),
        *np.quantile(remaining, QUANTILES, axis=0, method="inverted_cdf"),
    ]
    return Posterior(
        fit=start,
        sampler=sampler,
        standardised=standardised,
        estimates=_estimates(start, standardised),
        divergences=int(found.diverging.sum()),
        regime_probabilities=pd.DataFrame(probabilities, index, pd.RangeIndex(start.regimes, name="regime")),
        remaining_duration=pd.DataFrame(np.column_stack(waits), index, ["mean", *quantile_names(QUANTILES)]),
    )


def posterior(
    data: Data,
    spec: Spec,
    *,
    method: Method | None = None,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 1000,
    seed: int = 0,
    sequence: Hashable | None = None,
    priors: Mapping[str, Any] | None = None,
    filter: str | AbstractFilter = "discrete",
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Posterior:
    """Sample the parameters and the regimes. A `fit` first settles the number of regimes and the networks.

    Args:
        data: a DataFrame, a Series or an array, with a row per time step.
        spec: from a builder, such as `hsmm`.
        method: "pmmh", "nuts" or "gibbs". By default, the fastest for the model.
        chains: how many.
        warmup: the draws of each chain that tune the sampler, and are dropped.
        draws: the draws of each chain that are kept.
        seed: for the starts and the chains.
        sequence: the column that separates the series.
        priors: numpyro distributions, in the data's units, by the name of the parameter.
        filter: "discrete" or "bootstrap", whose particles are then counted out by a pilot run, or a filter.
        checkpoint: a file that keeps the chains' progress. The same call resumes from it.
        progress: whether to show a bar on standard error.
    """
    if method not in (None, *get_args(Method)):
        raise ValueError(f"method must be one of {', '.join(get_args(Method))}; got {method!r}.")
    if not isinstance(filter, AbstractFilter) and filter not in _FILTERS:
        raise ValueError(f"filter must be 'discrete', 'bootstrap' or such a filter; got {filter!r}.")
    chains, warmup = (
        check_count("chains", chains, most=4096),
        check_count("warmup", warmup, least=0, most=10**7),
    )
    draws, priors = check_count("draws", draws, least=4, most=10**7), dict(priors or {})
    start = fit(data, spec, sequence=sequence, seed=seed, progress=progress)
    rows = start.schema.arrange(data)
    paths = max(_MOST_PATH_CELLS // len(rows.first), _FEWEST_PATHS)
    stride = -(-chains * draws // paths)

    with on_host():
        series = start.schema.encode(rows, start.parameters)
        prior = ModelPrior(start.parameters, series, priors, start.schema.units)
        target = make_target(prior, series, smooth_regimes(start.parameters, series).smoothed)
        sampler = _sampler(start, target, method, filter, warmup, seed)
        settings: dict[str, Any] = {"chains": chains, "stride": stride, "seed": seed}
        call = (
            series,
            priors,
            repr((spec, sampler, settings, {name: type(p) for name, p in priors.items()})),
        )
        store = None if checkpoint is None else Checkpoint(checkpoint, call)
        runs = running.run_chains(
            target, sampler, draws=draws, resume=store.read() if store else None, **settings
        )
        with (
            contextlib.closing(store.following(runs) if store else runs) as watched,
            tqdm(
                desc="Sampling", total=warmup + draws, disable=not progress, leave=False, unit="draw"
            ) as bar,
        ):
            for run in watched:
                bar.update(min(run.done, bar.total) - bar.n)
        found = run.joined().pick(slice(draws), slice(-(-draws // stride)))
        orders = review.match(np.asarray(found.overlap), _interchangeable(start, target, priors))
        result = _finish(start, rows.frame.index, _describe(sampler, chains, draws), found, orders, stride)
    for caution in result.cautions:
        warnings.warn(caution, stacklevel=2)
    return result
