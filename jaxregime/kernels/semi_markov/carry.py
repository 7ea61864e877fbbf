"""The filter in logs, a row at a time, from a given state to the next row's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import finite_log
from jaxregime.kernels.semi_markov.forward import LOGS, flows
from jaxregime.kernels.semi_markov.spells import Rows, Spells


class Carried(NamedTuple):
    log_next: Float[Array, "K D"]  # of the row after the last valid one
    predicted: Float[Array, "T K"]  # given the earlier rows
    filtered: Float[Array, "T K"]
    log_predictive: Float[Array, " T"]


def carry(spells: Spells) -> Carried:
    initial, moves = jax.tree.map(finite_log, (spells.log_initial, spells.log_moves))

    def step(before: Array, row: Rows) -> tuple[Array, tuple]:
        row = row._replace(emission=finite_log(row.emission), driver=jax.tree.map(finite_log, row.driver))
        predicted = jnp.where(row.restart, initial, before)
        by_regime = LOGS.total(predicted)
        mass = LOGS.total(by_regime + row.emission)
        following = finite_log(flows(LOGS, moves, predicted, row.emission - mass, row).following)
        by_row = jnp.exp(by_regime), jax.nn.softmax(by_regime + row.emission), LOGS.to_log(mass)
        return jnp.where(row.valid, following, before), by_row

    log_next, (predicted, filtered, log_predictive) = jax.lax.scan(step, initial, spells.rows)
    return Carried(log_next, predicted, filtered, jnp.where(spells.valid, log_predictive, 0))
