"""The experiment of Aschermayr's poster: two regimes, normal observations and Poisson durations.

The poster gives no parameters, so these are ours.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from numpyro import distributions as dist

from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.simulation import simulate
from jaxregime.parts.durations import Poisson
from jaxregime.parts.emissions.diagonal_gaussian import DiagonalGaussian
from jaxregime.parts.initial import StationaryStart
from jaxregime.parts.transitions import ConstantTransition

PRIORS = {
    "means": dist.Normal(0.0, 3.0),
    "variances": dist.LogNormal(0.0, 2.0),
    "rates": dist.LogNormal(3.0, 1.0),
}
_ROWS_UNSEEN = 200  # enough for the last spell to end


def poster_model(
    means: ArrayLike | tuple = (-1.0, 1.0),
    sds: ArrayLike | tuple = (2.0, 1.0),
    rates: ArrayLike | tuple = (10.0, 30.0),
) -> RegimeModel:
    emission = DiagonalGaussian(jnp.asarray(means)[:, None], jnp.asarray(sds)[:, None] ** 2)
    return RegimeModel(
        StationaryStart(), ConstantTransition(1 - jnp.eye(2)), emission, Poisson(jnp.asarray(rates))
    )


def poster_sample(rows: int, seed: int) -> pd.DataFrame:
    """The observations `y`, with each row's true `regime` and `remaining` duration."""
    regimes, series = jax.device_get(simulate(poster_model(), jax.random.key(seed), rows + _ROWS_UNSEEN))
    spell = pd.Series(np.cumsum(np.diff(regimes, prepend=0) != 0))
    remaining = spell.groupby(spell).cumcount(ascending=False)
    return pd.DataFrame({"y": series.values[:, 0], "regime": regimes, "remaining": remaining})[:rows]
