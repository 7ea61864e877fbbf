"""How surprising each value was, on the scale of a standard normal."""

import functools

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import contract
from jaxregime.kernels.semi_markov import smoothing
from jaxregime.kernels.semi_markov.carry import carry
from jaxregime.model import markov
from jaxregime.model.ages import over_enough_ages
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.model.spells import to_spells
from jaxregime.parts.series import Inputs, Series
from jaxregime.parts.supports import Angle

_ROWS_AT_ONCE = 1024


@functools.partial(jax.jit, static_argnames="ages")
def _residuals(model: RegimeModel, series: Series, ages: int) -> tuple[Float[Array, "T C"], Float[Array, ""]]:
    model, series = matched(model, series)
    if model.duration is None:
        predicted, doubt = markov.predicted_states(model, series), jnp.zeros(())
    else:
        spells = to_spells(model, series, ages)
        predicted, doubt = carry(spells).predicted, smoothing.run_filter(spells).doubt
    limits, values = jnp.finfo(series.values.dtype), series.values
    if (circular := model.emission.marginals().circular) is not None:
        values = jnp.where(circular[None], Angle().constrain(values, values), values)

    def of_row(row: tuple[Array, Array, Inputs]) -> Float[Array, " C"]:
        states, values, given = row
        just_below = values - jnp.maximum(2 * limits.eps * jnp.abs(values), limits.tiny**0.5)
        below, up_to = jax.vmap(model.emission.cdf, (0, None))(jnp.stack([just_below, values]), given)
        return contract("s,sc->c", states, (below + up_to) / 2)

    probs = jax.lax.map(of_row, (predicted, values, series.inputs), batch_size=_ROWS_AT_ONCE)
    scored = series.observed & series.valid[:, None] & (True if series.unscored is None else ~series.unscored)
    return jnp.where(scored, ndtri(jnp.clip(probs, limits.eps, 1 - limits.eps)), jnp.nan), doubt


def pseudo_residuals(model: RegimeModel, series: Series) -> Float[Array, "T C"]:
    """The normal quantile of P(a value up to this one | the earlier rows), for each continuous cell.

    A value that has a probability of its own, such as a count, takes half of it.
    """
    if not model.emission.width:
        raise ValueError("Pseudo-residuals need a numeric column, and the model has only categorical ones.")
    return over_enough_ages(functools.partial(_residuals, model, series), model, len(series.valid))[0]
