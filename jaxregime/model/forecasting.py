"""The distribution of the regime and of each column, some steps past a row."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import contract
from jaxregime.model import markov, semi_markov
from jaxregime.model.ages import over_enough_ages
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.emissions.base import Marginals
from jaxregime.parts.series import Series


class Forecast(NamedTuple):
    """None stands for a kind of column that the model lacks."""

    regimes: Float[Array, "*origins H K"]
    means: Float[Array, "*origins H C"] | None
    variances: Float[Array, "*origins H C"] | None
    probs: Float[Array, "*origins H N L"] | None
    standard_error: Float[Array, ""]  # zero, unless a large network's marginals are simulated


@jax.jit
def marginals_of(model: RegimeModel) -> Marginals:
    return model.emission.marginals()


def forecast(
    model: RegimeModel, series: Series, steps: int = 1, origins: Int[ArrayLike, "*origins"] | None = None
) -> Forecast:
    """Look ahead from each row in `origins`, by default the last, using the rows up to it and no others."""
    if steps < 1:
        raise ValueError(f"steps must be at least 1; got {steps}.")
    rows, marginals = len(series.valid), marginals_of(model)
    origins = jnp.asarray(rows - 1 - series.valid[::-1].argmax() if origins is None else origins)
    given = (model, series, marginals, origins, steps)
    if model.duration is None:
        return mix(markov.forecast_regimes(*given), marginals)
    function = functools.partial(semi_markov.forecast_regimes, *given)
    return mix(over_enough_ages(function, model, rows + steps)[0], marginals)


@jax.jit
def mix(regimes: Float[Array, "*origins H K"], marginals: Marginals) -> Forecast:
    """The columns' distribution under these probabilities of the regimes."""

    def mixed(by_regime: Array | None) -> Array | None:
        return None if by_regime is None else jnp.tensordot(regimes, by_regime, 1, precision="highest")

    means, variances = mixed(marginals.means), mixed(marginals.variances)
    if means is not None and marginals.means is not None:
        apart = (jnp.expand_dims(marginals.means, range(means.ndim - 1)) - means[..., None, :]) ** 2
        variances += contract("...k,...kc->...c", regimes, apart)  # type: ignore[operator]
    return Forecast(regimes, means, variances, mixed(marginals.probs), jnp.asarray(marginals.standard_error))
