"""The smoother that ends a fit, which `Fit.smooth` shares so that it need not compile."""

import functools
from typing import Any

import jax

from jaxregime.kernels.execution import QUICK_TO_COMPILE, in_turn_on_cpu
from jaxregime.model import markov
from jaxregime.model.inference import smooth_regimes
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series

_MOST_CELLS_IN_LOGS = 2**16

Review = tuple[Any, Any]  # the log likelihood, and the smoothed probabilities


@in_turn_on_cpu
def _smoothed(model: RegimeModel, series: Series, in_logs: bool) -> Review:
    result = markov.smooth_regimes(model, series, in_logs=in_logs)
    return result.log_likelihood, result.smoothed


# Compiled apart from the smoother, so that the filtered probabilities are never written out.
_review_in_logs = jax.jit(functools.partial(_smoothed, in_logs=True), compiler_options=QUICK_TO_COMPILE)
_review_scaled = jax.jit(functools.partial(_smoothed, in_logs=False))


def review_rows(model: RegimeModel, series: Series) -> Review:
    if model.duration is not None:
        result = smooth_regimes(model, series)
        return result.log_likelihood, result.smoothed
    is_small = len(series.valid) * model.emission.states**2 <= _MOST_CELLS_IN_LOGS
    return (_review_in_logs if is_small else _review_scaled)(model, series)
