"""From a user's data and a spec to a `Posterior`."""

import os
from collections.abc import Hashable, Mapping
from typing import Any, Literal, get_args

import jax
import numpy as np

from jaxregime.bayes import review
from jaxregime.bayes.chains import Method, Sampler, TargetChains, with_enough_particles
from jaxregime.bayes.priors import ModelPrior
from jaxregime.bayes.target import Target, make_target
from jaxregime.kernels.particles.base import AbstractFilter
from jaxregime.kernels.particles.bootstrap import BootstrapFilter
from jaxregime.kernels.particles.discrete import DiscreteFilter
from jaxregime.learn.devices import on_host
from jaxregime.model.ages import first_ages, fixed_ages, path_ages
from jaxregime.model.inference import smooth_regimes
from jaxregime.parts.supports import count_parameters
from jaxregime.tables import draws as drawn
from jaxregime.tables.fitting import fit
from jaxregime.tables.posterior import Posterior
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, Rows, arrange, naming
from jaxregime.tables.running import Settings, sample
from jaxregime.tables.sequential import sequential_posterior
from jaxregime.tables.specs import Spec, check_count
from jaxregime.tables.unknown import unknown_posterior

WINDOW = 100
# Beyond these many parameters gradients pay. They cost more where spells are long, and particles do not.
_MOST_FOR_PMMH, _MOST_FOR_PMMH_IF_LONG, _LONG_AGES = 10, 24, 256
_FILTERS = {"discrete": DiscreteFilter(), "bootstrap": BootstrapFilter()}
_NAMES = {"pmmh": "PMMH", "gibbs": "Particle Gibbs", "nuts": "NUTS"}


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
    sampler = Sampler(method, _FILTERS.get(filter, filter), warmup, steps, ages, path_ages(model, rows))
    return (
        with_enough_particles(target, sampler, seed) if filter in _FILTERS and method != "nuts" else sampler
    )


def _by_chains(start: Fit, rows: Rows, method: Method | None, filter: Any, settings: Settings) -> Posterior:
    model, series = start.parameters, start.schema.encode(rows, start.parameters)
    prior = ModelPrior(model, series, settings.priors, start.schema.units)
    target = make_target(prior, series, smooth_regimes(model, series).smoothed)
    sampler = _sampler(start, target, method, filter, settings.warmup, settings.seed)
    stride = drawn.path_stride(settings.chains * settings.draws, len(rows.first))
    found, _ = sample(TargetChains(target, sampler), settings, stride, series, (start.spec, sampler))

    orders = review.match(np.asarray(found.signature), drawn.interchangeable(start, prior, settings.priors))
    standardised = jax.device_get(review.reordered(model, found.parameters, orders))
    inside = None if sampler.method == "nuts" else sampler.filter
    return Posterior(
        fit=start,
        sampler=drawn.describe(_NAMES[sampler.method], inside, settings.chains, settings.draws),
        standardised=standardised,
        estimates=drawn.estimates(*drawn.free_numbers(start, standardised)),
        divergences=int(found.diverging.sum()),
        **drawn.by_row(rows, start.regimes, found.regimes, found.remaining, orders[:, ::stride]),  # type: ignore[arg-type]
    )


def _by_smc(rows: Rows, spec: Spec, window: int, filter: Any, settings: Settings) -> Posterior:
    if not isinstance(spec, Spec) or len(spec.regimes) != 1:
        raise ValueError(
            "method='smc' takes one spec with one number of regimes. Compare with bayes_factors."
        )
    if check_count("window", window, least=2) >= len(rows.first):
        raise ValueError(f"The first {window:,} rows fix the prior, so none is left to score. Lower window=.")
    with naming(f"In the first {window:,} rows, which window= sets"):
        start = fit(rows.frame.iloc[:window], spec, seed=settings.seed, progress=settings.progress)
    filter = filter or ("exact" if fixed_ages(start.parameters) else "discrete")
    return sequential_posterior(
        start, rows, None if filter == "exact" else _FILTERS.get(filter, filter), settings
    )


def _refuse(options: Mapping[str, Any], reason: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"{given[0]}= does not go with {reason}.")


def posterior(
    data: Data,
    spec: Spec,
    *,
    method: Method | Literal["smc"] | None = None,
    chains: int | None = None,
    warmup: int = 500,
    draws: int | None = None,
    seed: int = 0,
    sequence: Hashable | None = None,
    priors: Mapping[str, Any] | None = None,
    filter: str | AbstractFilter | None = None,
    window: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Posterior:
    """Sample the parameters and the regimes, and their number too if the spec has it as "unknown".

    Args:
        data: a DataFrame, a Series or an array, with a row per time step.
        spec: from a builder, such as `hsmm`.
        method: "pmmh", "nuts", "gibbs" or "smc". By default, the fastest for the model.
        chains: how many: 4, or 8 for "smc".
        warmup: the draws of each chain that tune the sampler, and are dropped.
        draws: the draws of each chain that are kept: 1,000, or 250 for "smc".
        seed: for the starts and the chains.
        sequence: the column that separates the series.
        priors: numpyro distributions, in the data's units, by the name of the parameter.
        filter: "discrete" or "bootstrap", whose particles are then counted out by a pilot run, or a filter.
            "smc" also takes "exact".
        window: for "smc", the first rows, which fix the prior and are not scored. It is 100 by default.
        checkpoint: a file that keeps the chains' progress. The same call resumes from it.
        progress: whether to show a bar on standard error.
    """
    methods, is_smc = (*get_args(Method), "smc"), method == "smc"
    if method not in (None, *methods):
        raise ValueError(f"method must be one of {', '.join(methods)}; got {method!r}.")
    if not isinstance(filter, AbstractFilter | None) and filter not in [*_FILTERS, *["exact"] * is_smc]:
        raise ValueError(
            f"filter must be 'discrete', 'bootstrap', such a filter or, for 'smc', 'exact'; got {filter!r}."
        )
    settings = Settings(
        check_count(
            "chains", (8 if is_smc else 4) if chains is None else chains, least=1 + is_smc, most=4096
        ),
        check_count("warmup", warmup, least=0, most=10**7),
        check_count("draws", (250 if is_smc else 1000) if draws is None else draws, least=4, most=10**7),
        check_count("seed", seed, least=0, most=2**63 - 1),
        dict(priors or {}),
        checkpoint,
        progress,
    )
    rows = arrange(data, sequence)
    with on_host():
        if isinstance(spec, Spec) and not spec.regimes:
            unused = {
                "method": None if method == "gibbs" else method,
                "priors": priors or None,
                "filter": filter,
                "window": window,
            }
            _refuse(unused, "an unknown number of regimes, which has its own Gibbs sampler")
            result = unknown_posterior(rows, spec, sequence, settings)
        elif method == "smc":
            _refuse(
                {"sequence": sequence, "checkpoint": checkpoint},
                "method='smc', which follows one series and can be saved and updated",
            )
            result = _by_smc(rows, spec, WINDOW if window is None else window, filter, settings)
        else:
            _refuse({"window": window}, "any method but 'smc'")
            start = fit(data, spec, sequence=sequence, seed=seed, progress=progress)
            result = _by_chains(start, rows, method, filter or "discrete", settings)
    return drawn.with_warnings(result)
