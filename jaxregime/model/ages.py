"""How many ages the exact recursions tell apart. The last stands for all older ones, which may bind."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxregime.kernels.execution import any_in_batch
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.base import is_traced
from jaxregime.parts.durations import AbstractDuration

MOST_AGES = 2**17
MOST_AGES_IN_JIT = 8192
_FEWEST_AGES = 128
_GROWTH, _GROWTH_IN_JIT = 4, 8  # inside `jit` each range is compiled, whether or not it runs
_SPELLS_COVERED = 2
_AGES_BEFORE_SERIES = 1024

Result = TypeVar("Result")


def fixed_ages(model: RegimeModel) -> int | None:
    """The number of ages, if the user or the law settles it."""
    return 2 if model.duration is None else model.duration.ages or model.duration.exact_ages


def _covering(duration: AbstractDuration, rows: int) -> int:
    """With this many ages no spell that begins in the series is lumped, and the first is lumped exactly.

    Under Z that holds only roughly, so the ages then reach back before the series too.
    """
    return max(rows, 2) + _AGES_BEFORE_SERIES * (duration.is_driven and duration.censored)


def uncapped_ages(model: RegimeModel, rows: int) -> int:
    """The range that cannot bind, unless the model fixes another."""
    return fixed_ages(model) or _covering(model.duration, rows)  # type: ignore[arg-type]


def _capped(ages: int, most: int) -> int:
    return most if 2 * ages > most else ages


def first_ages(model: RegimeModel, rows: int) -> int:
    """The range to try first."""
    ages = _FEWEST_AGES
    if model.duration is not None and not is_traced(model.duration):
        while ages < min(_SPELLS_COVERED * model.duration.long_spell(), MOST_AGES):
            ages *= _GROWTH
    return fixed_ages(model) or _capped(ages, uncapped_ages(model, rows))


def law_ages(model: RegimeModel) -> int:
    """Enough to hold the laws themselves, whatever the series."""
    longest = 1.0 if model.duration is None else model.duration.long_spell()
    return fixed_ages(model) or min(1 << int(_FEWEST_AGES + 16 * longest).bit_length(), MOST_AGES)


def path_ages(model: RegimeModel, rows: int) -> int:
    """Enough for how a path's last spell goes on. With a logit each row has a table, so it gets fewer."""
    return max(law_ages(model), 0 if model.logit else uncapped_ages(model, rows))


def more_ages(model: RegimeModel, rows: int, ages: int) -> int:
    if ages >= MOST_AGES:
        raise ValueError(
            f"A spell may last over {MOST_AGES:,} rows, which is the limit for Poisson and negative binomial "
            "durations. Use coarser rows, geometric durations or fewer regimes."
        )
    return _capped(_GROWTH * ages, uncapped_ages(model, rows))


def binds(model: RegimeModel, rows: int, ages: int, doubt: Float[Array, ""]) -> Any:
    """Whether more ages would change the log likelihood by over the square root of the rounding unit."""
    if model.duration is None or model.duration.exact_ages or ages >= _covering(model.duration, rows):
        return np.False_
    return (doubt if is_traced(doubt) else np.asarray(doubt)) > float(jnp.finfo(doubt.dtype).eps) ** 0.5


def over_enough_ages(
    function: Callable[[int], tuple[Result, Float[Array, ""]]], model: RegimeModel, rows: int
) -> tuple[Result, Bool[Array, ""]]:
    """`function(ages)` gives a result and its doubt. Return the first result that does not bind, and False.

    A range that the model fixes is the only one tried, so the flag may be True. Inside `jit` it may also be
    True because the ranges ran out, and the result is then NaN.
    """
    most_in_jit = min(uncapped_ages(model, rows), MOST_AGES_IN_JIT)

    def attempt(ages: int) -> tuple[Result, Array]:
        result, doubt = function(ages)
        bound = binds(model, rows, ages, doubt)
        if fixed_ages(model):
            return result, bound
        if not is_traced(bound):
            return attempt(more_ages(model, rows, ages)) if bound else (result, bound)
        if ages >= most_in_jit:
            return jax.tree.map(lambda x: jnp.where(bound, _undefined(x), x), result), bound
        wider = _capped(_GROWTH_IN_JIT * ages, most_in_jit)
        return jax.lax.cond(any_in_batch(bound), lambda: attempt(wider), lambda: (result, bound))

    return attempt(first_ages(model, rows))


def _undefined(like: Array) -> float:
    return jnp.nan if jnp.issubdtype(like.dtype, jnp.floating) else -1
