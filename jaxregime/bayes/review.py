"""Making sense of draws: one order of regimes, and whether the chains agree."""

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.optimize import linear_sum_assignment
from scipy.special import ndtri

from jaxregime.model.parameters import parameters, with_parameters
from jaxregime.model.regime_model import RegimeModel


def match(
    overlap: Float[np.ndarray, "*draws K K"], allowed: Bool[np.ndarray, "K K"]
) -> Int[np.ndarray, "*draws K"]:
    """For each of the reference's regimes, the draw's that takes its place. Ties keep the draw's order."""
    gains = np.where(allowed, overlap + 1e-9 * np.eye(len(allowed)), -np.inf).reshape(-1, *allowed.shape)
    orders = gains.argmax(axis=1)  # right, unless it names a regime twice
    for draw in np.flatnonzero((np.sort(orders) != np.arange(len(allowed))).any(axis=1)):
        orders[draw] = linear_sum_assignment(gains[draw].T, maximize=True)[1]
    return orders.reshape(overlap.shape[:-1])


@jax.jit
def reordered(
    template: RegimeModel, draws: dict[str, np.ndarray], orders: Int[np.ndarray, "*draws K"]
) -> dict[str, np.ndarray]:
    def select(values: dict, order: np.ndarray) -> dict:
        return parameters(with_parameters(template, values).select(order))

    return jax.vmap(jax.vmap(select))(draws, orders)


def diagnose(
    values: Float[np.ndarray, "chains draws P"],
) -> tuple[Float[np.ndarray, " P"], Float[np.ndarray, " P"]]:
    """Split R-hat and the effective sample size, on the ranks' normal scores, so tails do not matter."""
    ranks = pd.DataFrame(values.reshape(-1, values.shape[-1])).rank().to_numpy()
    scores = ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(values.shape)
    with np.errstate(all="ignore"):
        return split_gelman_rubin(scores), effective_sample_size(scores)
