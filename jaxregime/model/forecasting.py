"""The distribution of the regime and of each column, some steps past a row."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import contract
from jaxregime.model.histories import by_regime
from jaxregime.model.outlook import Outlook, from_outlook, over_origins, states_ahead
from jaxregime.model.paths import Paths, walk_from
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.walking import lacks_lags
from jaxregime.parts.emissions.base import AbstractEmission, Marginals, mixed_moments
from jaxregime.parts.series import Inputs, Series

MOST_PATHS, FEWEST_PATHS = 2**16, 2**10
_SIMULATED_ROWS = 2**25
_REACH = 40.0  # of the search for a quantile, as an inverse hyperbolic sine


class Forecast(NamedTuple):
    """None stands for a kind of column that the model lacks, or for quantiles that were not asked for."""

    regimes: Float[Array, "*origins H K"]
    means: Float[Array, "*origins H C"] | None
    variances: Float[Array, "*origins H C"] | None
    probs: Float[Array, "*origins H N L"] | None
    standard_error: Float[Array, ""]  # of what is simulated: of a probability, or of a mean in its own sds
    quantiles: Float[Array, "*origins H Q C"] | None = None


@jax.jit
def marginals_of(model: RegimeModel) -> Marginals:
    return model.emission.marginals()


def check_quantiles(quantiles: Sequence[float]) -> Float[np.ndarray, " Q"]:
    levels = np.asarray(quantiles, float)
    if levels.ndim != 1 or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must be a list of numbers between 0 and 1; got {quantiles!r}.")
    return levels


def _quantile(
    emission: AbstractEmission, states: Float[Array, " S"], given: Inputs, level: Array
) -> Float[Array, " C"]:
    """The least value whose probability reaches the level, by bisection on a scale that suits any units."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = contract("s,sc->c", states, emission.cdf(jnp.sinh(middle), given)) >= level
        return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    reach, bits = jnp.full(emission.width, _REACH, states.dtype), jnp.finfo(states.dtype).nmant
    low, high = map(jnp.sinh, jax.lax.fori_loop(0, bits + 8, halve, (-reach, reach)))
    whole, slack = jnp.round(high), 8 * jnp.finfo(states.dtype).eps * jnp.abs(high)
    return jnp.where((low - slack <= whole) & (whole <= high + slack), whole + 0, high)  # counts stay whole


def _exact(model: RegimeModel, marginals: Marginals, outlook: Outlook, states: Array, levels: Array) -> tuple:
    """The continuous columns' means, variances and quantiles, at steps whose inputs are all known."""
    emission = model.emission

    def at_step(lags: Array, states: Float[Array, " S"], covariates: Float[Array, " X"]) -> tuple:
        given = Inputs(lags, covariates)
        own = emission.conditionals(given) if emission.lags or emission.regressors else marginals
        moments = mixed_moments(states, jnp.asarray(own.means), jnp.asarray(own.variances), own.circular)
        quantiles = (
            jax.vmap(functools.partial(_quantile, emission, states, given))(levels) if len(levels) else None
        )
        return *moments, quantiles

    def from_origin(origin: Array, states: Float[Array, "H S"], future: Float[Array, "H X"]) -> tuple:
        lags = outlook.past.back_from(origin, emission.lags).values
        return jax.vmap(functools.partial(at_step, lags))(states, future[: len(states)])

    return over_origins(from_origin, outlook.future, outlook.origins, states)


def _summarise(model: RegimeModel, marginals: Marginals, levels: Array, paths: Paths) -> tuple:
    weights = jnp.full(len(paths.values), 1 / len(paths.values), paths.values.dtype)
    quantiles = jnp.quantile(paths.values, levels, axis=0, method="nearest") if len(levels) else None
    moments = mixed_moments(weights, paths.values, 0 * paths.values, marginals.circular)
    return jax.ops.segment_sum(weights, paths.regimes, model.regimes), (*moments, quantiles)


@jax.jit
def forecast_from(
    model: RegimeModel, marginals: Marginals, outlook: Outlook, levels: Float[Array, " Q"]
) -> tuple[Forecast, Float[Array, ""]]:
    """It is exact, except where a step's row or its move depends on values that are not known yet."""
    states, doubt = states_ahead(model, marginals, outlook)
    (origins, steps, _), levels, emission = states.shape, levels.astype(states.dtype), model.emission
    regimes, error = by_regime(states, model.regimes), jnp.asarray(marginals.standard_error, states.dtype)
    mixed_z = model.network is not None and model.network.discrete is not None and model.network.width > 0
    simulated = emission.lags > 0 or (model.z_value is not None and mixed_z)
    columns: tuple = (None, None, None)
    if emission.width:
        columns = _exact(model, marginals, outlook, states[:, :1] if simulated else states, levels)
    if simulated:
        draws = int(np.clip(_SIMULATED_ROWS // (origins * steps), FEWEST_PATHS, MOST_PATHS))
        keep = functools.partial(_summarise, model, marginals, levels)

        def from_origin(given: tuple) -> tuple:
            number, regimes, first = given
            lacking = lacks_lags(model, outlook.past.back_from(outlook.origins[number], emission.lags).values)

            def drawn() -> tuple:
                shares, columns = walk_from(model, outlook, number, jax.random.key(0), draws, keep)
                columns = jax.tree.map(
                    lambda x, exact: x.at[:1].set(jnp.where(lacking, x[:1], exact)), columns, first
                )
                return regimes if model.z_value is None else regimes.at[1:].set(shares[1:]), columns

            return (drawn() if steps > 1 else jax.lax.cond(lacking, drawn, lambda: (regimes, first))), lacking

        (regimes, columns), lacking = jax.lax.map(from_origin, (jnp.arange(origins), regimes, columns))
        error = jnp.maximum(error, (lacking.any() | (steps > 1)) * draws**-0.5)
    probs = None if marginals.probs is None else contract("ohk,knl->ohnl", regimes, marginals.probs)
    return Forecast(regimes, columns[0], columns[1], probs, error, columns[2]), doubt


def forecast(
    model: RegimeModel,
    series: Series,
    steps: int = 1,
    origins: Int[ArrayLike, "*origins"] | None = None,
    *,
    quantiles: Sequence[float] = (),
    covariates: Float[ArrayLike, "*origins H X"] | None = None,
) -> Forecast:
    """Look ahead from each row in `origins`, by default the last, using the rows up to it and no others.

    `covariates` holds their values at each step, if the model has any.
    """
    levels, marginals = check_quantiles(quantiles), marginals_of(model)
    function = functools.partial(forecast_from, model, marginals, levels=jnp.asarray(levels))
    return from_outlook(function, model, series, steps, origins, covariates)
