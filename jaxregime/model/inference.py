"""What a series says about its regimes, for a model with or without durations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.chain import Filtered, Smoothed
from jaxregime.kernels.particles.base import AbstractFilter, Estimate
from jaxregime.kernels.particles.discrete import DiscreteFilter
from jaxregime.kernels.semi_markov.ahead import Remaining
from jaxregime.kernels.semi_markov.spells import Path, log_joint
from jaxregime.model import markov, semi_markov
from jaxregime.model.ages import MOST_AGES, over_enough_ages, uncapped_ages
from jaxregime.model.forecasting import check_quantiles
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.spells import to_spells
from jaxregime.parts.series import Series

QUANTILES = (0.1, 0.5, 0.9)
MOST_REMAINING_CELLS = 2 * 10**8
DEFAULT_FILTER = DiscreteFilter()


def _with_ages(
    function: Callable[..., Any], model: RegimeModel, series: Series, *more: Any
) -> tuple[Any, Array]:
    return over_enough_ages(functools.partial(function, model, series, *more), model, len(series.valid))


def log_likelihood(model: RegimeModel, series: Series) -> Float[Array, ""]:
    """log p(series), with gaps marginalised."""
    if model.duration is None:
        return markov.log_likelihood(model, series)
    return _with_ages(semi_markov.log_likelihood, model, series)[0]


def ages_bind(model: RegimeModel, series: Series) -> Bool[Array, ""]:
    """Whether the likelihood would change if the recursion told more ages apart."""
    return jnp.asarray(_with_ages(semi_markov.log_likelihood, model, series)[1])


def enough_ages(model: RegimeModel, series: Series) -> int:
    """The range of ages on which `log_likelihood` settles, outside `jit`."""

    def attempt(ages: int) -> tuple[int, Array]:
        return ages, jnp.zeros(()) if model.duration is None else semi_markov.log_likelihood(
            model, series, ages
        )[1]

    return over_enough_ages(attempt, model, len(series.valid))[0]


def filter_regimes(model: RegimeModel, series: Series) -> Filtered:
    """Each row's `log_predictive` density and `filtered` regime probabilities. Neither looks ahead."""
    if model.duration is None:
        return markov.filter_regimes(model, series)
    return _with_ages(semi_markov.filter_regimes, model, series)[0]


def smooth_regimes(model: RegimeModel, series: Series) -> Smoothed:
    """Regime probabilities given the whole series, and the expected `moves` from one row to the next."""
    if model.duration is None:
        return markov.smooth_regimes(model, series)
    return _with_ages(semi_markov.smooth_regimes, model, series)[0]


def viterbi(model: RegimeModel, series: Series) -> Int[Array, " T"]:
    """The most probable path of regimes."""
    if model.duration is None:
        return markov.viterbi(model, series)
    return _with_ages(semi_markov.viterbi, model, series)[0]


def sample_spells(model: RegimeModel, series: Series, key: PRNGKeyArray) -> Path:
    """`sample_path`, with the ages, which are zero without durations."""
    if model.duration is None:
        regimes = markov.sample_path(model, series, key)
        return Path(regimes, 0 * regimes)
    return _with_ages(semi_markov.sample_path, model, series, key)[0]


def sample_path(model: RegimeModel, series: Series, key: PRNGKeyArray) -> Int[Array, " T"]:
    """A path of regimes drawn from their posterior."""
    return sample_spells(model, series, key).regimes


def remaining_duration(
    model: RegimeModel, series: Series, quantiles: Sequence[float] = QUANTILES, steps: int = 0
) -> Remaining:
    """How many more rows each row's spell lasts, given the rows up to it.

    `.probs` holds the chances of 0, 1, ... `steps - 1` more rows.
    """
    levels = check_quantiles(quantiles)
    if not 0 <= steps * len(series.valid) <= MOST_REMAINING_CELLS:
        raise ValueError(f"Rows times steps must be from 0 to {MOST_REMAINING_CELLS:,}; got {steps:,} steps.")
    function = functools.partial(semi_markov.remaining_duration, model, series, jnp.asarray(levels), steps)
    return over_enough_ages(function, model, len(series.valid) + 4 * MOST_AGES)[0]


@jax.jit
def path_log_density(model: RegimeModel, series: Series, path: Path) -> Float[Array, ""]:
    """log p(path, series)."""
    spells = to_spells(model, series, uncapped_ages(model, len(series.valid)))
    return log_joint(spells, path) + series.row_log_jacobian.sum()


@jax.jit
def particle_filter(
    model: RegimeModel,
    series: Series,
    key: PRNGKeyArray,
    filter: AbstractFilter = DEFAULT_FILTER,
    kept: Path | None = None,
) -> Estimate:
    """The log of an unbiased estimate of p(series), and a path. Given `kept`, particle Gibbs updates it."""
    total, path = filter(to_spells(model, series, uncapped_ages(model, len(series.valid))), key, kept)
    return Estimate(total + series.row_log_jacobian.sum(), path)
