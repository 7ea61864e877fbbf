"""The arrays that every recursion reads, and those that it returns."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import take_rows


class Chain(NamedTuple):
    """The log potentials of one or more series, laid end to end.

    `log_transition` has the origin in its rows. It is one matrix, a table of matrices from which
    `choices[t]` picks the move out of row t, or, without choices, a matrix for the move out of each row.
    """

    log_initial: Float[Array, " K"]
    log_transition: Float[Array, "K K"] | Float[Array, "Z K K"] | Float[Array, "T K K"]
    log_emission: Float[Array, "T K"]
    first: Bool[Array, " T"]  # rows at which a series starts; row 0 is one
    valid: Bool[Array, " T"]  # false on padding, which may only follow the end of a series
    choices: Int[Array, " T"] | None = None

    @property
    def restarts(self) -> Bool[Array, " T"]:
        """Rows that no move leads into. Each row of padding is a series of its own."""
        return self.first | ~self.valid

    @property
    def ends(self) -> Bool[Array, " T"]:
        """Rows that no move leads out of."""
        return jnp.roll(self.restarts, -1)

    @property
    def picks(self) -> Int[Array, " T"] | None:
        """What `pick` needs to find the move out of each row."""
        if self.log_transition.ndim == 2 or self.choices is not None:
            return self.choices
        return jnp.arange(len(self.first), dtype=jnp.int32)

    @property
    def log_evidence(self) -> Float[Array, "T K"]:
        """The log emissions, with the start folded into first rows and padding cleared."""
        log_emission = jnp.where(self.valid[:, None], self.log_emission, 0)
        return log_emission + jnp.where(self.restarts[:, None], self.log_initial[None], 0)


def pick(transition: Float[Array, "*Z K K"], choice: Int[Array, "*rows"] | None) -> Float[Array, "... K K"]:
    """The transition matrix for entries of `Chain.picks`."""
    return transition if choice is None else take_rows(transition, choice)


def pick_rows(transition: Float[Array, "*Z K K"], choice: Int[Array, ""] | None) -> list[Float[Array, " K"]]:
    """`pick`, a row at a time, which spares a loop from copying the matrix at each step."""
    states = transition.shape[-1]
    if choice is None:
        return [transition[i] for i in range(states)]
    starts = [(choice, jnp.int32(i), jnp.int32(0)) for i in range(states)]
    return [
        lax.dynamic_slice(transition, at, (1, 1, states), allow_negative_indices=False)[0, 0] for at in starts
    ]


class Filtered(NamedTuple):
    """What the rows up to t say about row t."""

    log_likelihood: Float[Array, ""]
    log_predictive: Float[Array, " T"]  # log p(row t | earlier rows); zero on padding
    filtered: Float[Array, "T K"]


class Smoothed(NamedTuple):
    """What a whole series says about each row."""

    log_likelihood: Float[Array, ""]
    filtered: Float[Array, "T K"]
    smoothed: Float[Array, "T K"]  # zero on padding
    moves: Float[Array, "*Z K K"]  # the expected uses of each entry of `log_transition`
