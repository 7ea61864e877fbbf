"""The synthetic samples of the GBN-HMM paper, section 5.1."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.graphs.dag import uniform_dag
from jaxregime.kernels.arithmetic import softmax
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.simulation import simulate
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.initial import FixedStart
from jaxregime.parts.series import Series
from jaxregime.parts.transitions import DrivenTransition

REGIMES = 4  # Z has a level for each
FEWEST_LEVELS, MOST_LEVELS = 2, 5
MOST_VARIABLES = 8  # a node may have all the others as parents, so its table has 5 ** variables cells


class Sample(NamedTuple):
    model: RegimeModel  # the one that generated the rows
    regimes: Int[Array, " T"]
    series: Series

    def to_frame(self) -> pd.DataFrame:
        """The columns `z`, `x1`, `x2` and so on. Each declares its levels, since a rare one may not occur."""
        assert self.model.network is not None
        columns = zip(
            np.asarray(self.series.levels).T, np.asarray(self.model.network.cardinalities), strict=True
        )
        return pd.DataFrame(
            {
                f"x{number}" if number else "z": pd.Categorical.from_codes(codes, range(size))
                for number, (codes, size) in enumerate(columns)
            }
        )


def random_gbn_hmm(
    key: PRNGKeyArray,
    power: Float[ArrayLike, ""],
    variables: int = 4,
    concentration: Float[ArrayLike, ""] = 1.0,
) -> RegimeModel:
    """With probability `power` the next regime is the level of Z, which is column 0. Otherwise it stays.

    Each row of each table is Dirichlet with this `concentration`: 1 is uniform, and less is sharper.
    """
    if not 1 <= variables <= MOST_VARIABLES:
        raise ValueError(f"variables must be from 1 to {MOST_VARIABLES}; got {variables}.")
    level_key, graph_key, table_key = jax.random.split(key, 3)
    sizes = jax.random.randint(level_key, (variables,), FEWEST_LEVELS, MOST_LEVELS + 1).at[0].set(REGIMES)
    graphs = jax.vmap(lambda key: uniform_dag(key, variables))(jax.random.split(graph_key, REGIMES))
    shape = (REGIMES, variables, MOST_LEVELS ** (variables - 1), MOST_LEVELS)
    real = jnp.arange(MOST_LEVELS)[None] < sizes[:, None]
    tables = softmax(
        jnp.where(real[None, :, None], jax.random.loggamma(table_key, concentration, shape), -jnp.inf)
    )
    regime = jnp.eye(REGIMES)
    moves = power * regime[:, None] + (1 - power) * regime[None]
    return RegimeModel(FixedStart(regime[0]), DrivenTransition(moves), Network(graphs, tables, sizes))


@functools.partial(jax.jit, static_argnames=("rows", "variables"))
def synthetic_sample(
    key: PRNGKeyArray,
    power: Float[ArrayLike, ""],
    rows: int = 1000,
    variables: int = 4,
    concentration: Float[ArrayLike, ""] = 1.0,
) -> Sample:
    """A random GBN-HMM, and a series from it. Samples have one shape, so `vmap` takes keys and powers."""
    model_key, row_key = jax.random.split(key)
    model = random_gbn_hmm(model_key, power, variables, concentration)
    return Sample(model, *simulate(model, row_key, rows))
