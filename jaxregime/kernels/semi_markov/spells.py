"""A chain whose state is a regime and the age of its spell, which is zero on the spell's first row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import finite_log, log_sum_exp


class Moves(NamedTuple):
    """What can follow a row, for each level of Z. The last age stands for all older ones too."""

    stay: Float[Array, "Z K D"]
    leave: Float[Array, "Z K D"]
    jump: Float[Array, "Z K K"]  # where a spell that ends leads

    @property
    def drift(self) -> Float[Array, " K"]:
        """Of logs: how much the chance of staying still changes where the ages are lumped."""
        return jnp.abs(jnp.diff(finite_log(self.stay[..., -2:]))).max(axis=(0, 2))


class Rows(NamedTuple):
    emission: Float[Array, "*T K"]
    valid: Bool[Array, "*T"]
    restart: Bool[Array, "*T"]
    end: Bool[Array, "*T"]
    choice: Int[Array, "*T"] | None
    driver: Float[Array, "*T Z K"] | None


class Spells(NamedTuple):
    """Log potentials, with rows as in `Chain`. Z is absent, picked by `choices`, or summed out."""

    log_initial: Float[Array, "K D"]
    log_moves: Moves
    log_emission: Float[Array, "T K"]
    first: Bool[Array, " T"]
    valid: Bool[Array, " T"]
    choices: Int[Array, " T"] | None = None
    log_driver: Float[Array, "T Z K"] | None = None  # log P(Z | regime, the row's observed cells)

    @property
    def ages(self) -> int:
        return self.log_initial.shape[1]

    @property
    def restarts(self) -> Bool[Array, " T"]:
        return self.first | ~self.valid

    @property
    def positions(self) -> Int[Array, " T"]:
        """Each row's number within its series."""
        number = jnp.arange(len(self.first), dtype=jnp.int32)
        return number - lax.cummax(jnp.where(self.restarts, number, 0))

    @property
    def rows(self) -> Rows:
        restart = self.restarts
        log_emission = jnp.where(self.valid[:, None], self.log_emission, 0)
        return Rows(log_emission, self.valid, restart, jnp.roll(restart, -1), self.choices, self.log_driver)


class Path(NamedTuple):
    regimes: Int[Array, " T"]
    ages: Int[Array, " T"]  # a first spell that is censored starts above zero


def chosen(moves: Moves, row: Rows) -> Moves:
    """The tables for the levels of Z that one row may have."""
    if row.choice is None:
        return moves
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, row.choice, allow_negative_indices=False), moves
    )


def log_moves_from(log_moves: Moves, row: Rows, regimes: Array, ages: Array) -> tuple[Array, Array]:
    """For some states, the log probability of staying, [...], and of jumping to each regime, [..., K]."""
    stay, leave, jump = chosen(log_moves, row)
    ages = jnp.minimum(ages, stay.shape[-1] - 1)

    def at(table: Array, *index: Array) -> Array:
        return table.at[:, *index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    staying, jumping = at(stay, regimes, ages), at(leave, regimes, ages)[..., None] + at(jump, regimes)
    if row.driver is None:
        return staying[0], jumping[0]
    driver = at(row.driver, regimes)
    return (
        log_sum_exp(jnp.moveaxis(staying + driver, 0, -1)),
        log_sum_exp(jnp.moveaxis(jumping + driver[..., None], 0, -1)),
    )


def log_joint(spells: Spells, path: Path) -> Float[Array, ""]:
    """log p(path, rows)."""

    def of_row(row: Rows, regime: Array, age: Array, following: Array) -> Array:
        stay, jump = log_moves_from(spells.log_moves, row, regime, age)
        start = spells.log_initial[regime, jnp.minimum(age, spells.ages - 1)]
        move = jnp.where(row.end, 0, jnp.where(following == regime, stay, jump[following]))
        return jnp.where(row.valid, jnp.where(row.restart, start, 0) + row.emission[regime] + move, 0)

    return jax.vmap(of_row)(spells.rows, *path, jnp.roll(path.regimes, -1)).sum()


def with_true_ages(path: Path, restart: Bool[Array, " T"]) -> Path:
    """Count the ages from the regimes and from the age at which each series starts."""
    row = jnp.arange(len(restart), dtype=jnp.int32)
    began = lax.cummax(jnp.where(restart | (path.regimes != jnp.roll(path.regimes, 1)), row, 0))
    return Path(path.regimes, row - began + jnp.where(restart, path.ages, 0)[began])
