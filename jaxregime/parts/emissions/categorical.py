"""Categorical columns that are independent within a regime."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level, long_sum, safe_log
from jaxregime.kernels.execution import stored
from jaxregime.parts.base import (
    as_floats,
    as_integers,
    check_probabilities,
    estimate_probabilities,
    log_dirichlet,
)
from jaxregime.parts.conjugate import draw_dirichlet
from jaxregime.parts.emissions.base import AbstractDiscrete, Marginals, Weights
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series
from jaxregime.parts.supports import Simplex

_FEW_LEVELS = 4  # up to this many, comparing with each beats indexing


class Categorical(AbstractDiscrete):
    """`probs[regime, column, level]`, padded with zeros past each column's cardinality."""

    probs: Float[Array, "K N L"]
    cardinalities: Int[Array, " N"]

    def __init__(self, probs: ArrayLike, cardinalities: ArrayLike | None = None):
        self.probs = as_floats(probs)
        if self.probs.ndim != 3:
            raise ValueError(
                f"Categorical takes the shape [regimes, columns, levels]; got {self.probs.shape}."
            )
        check_probabilities("Level probabilities", self.probs)
        _, columns, levels = self.probs.shape
        self.cardinalities = as_integers(np.full(columns, levels) if cardinalities is None else cardinalities)

    @property
    def regimes(self) -> int:
        return len(self.probs)

    @property
    def _allowed(self) -> Bool[Array, "K N L"]:
        real = np.arange(self.probs.shape[-1])[None] < self.cardinalities[:, None]
        return jnp.broadcast_to(real, self.probs.shape)

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        def add_column(total: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
            log_table, level = column
            if len(log_table) <= _FEW_LEVELS:
                return total + sum(
                    jnp.where(level[:, None] == n, row[None], 0) for n, row in enumerate(log_table)
                ), None
            return total + jnp.where(level[:, None] < 0, 0, jnp.take(log_table, level, 0, mode="clip")), None

        zero = jnp.zeros((len(series.levels), self.regimes), self.probs.dtype)
        columns = (stored(safe_log(self.probs).transpose(1, 2, 0)), series.levels.T)
        total, _ = jax.lax.scan(add_column, zero, columns, unroll=8)
        return total + series.nan_outside(self.cardinalities)[:, None]

    def level_probs(self, series: Series, column: Int[Array, ""]) -> Float[Array, "T K L"]:
        level = series.levels[:, column][:, None]
        known = jax.nn.one_hot(level, self.probs.shape[-1], dtype=self.probs.dtype)
        return jnp.where(level[..., None] < 0, self.probs[:, column][None], known)

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        uniform = jax.random.uniform(key, self.cardinalities.shape, self.probs.dtype)
        return Row(uniform[:0], draw_level(uniform, self.probs[regime]))

    def marginals(self) -> Marginals:
        return Marginals(probs=self.probs)

    def _counts(self, series: Series, weights: Weights, prior: Prior) -> Float[Array, "K N L"]:
        """Of the rows with each level, imaginary ones included. A gap matches no level."""
        levels = self.probs.shape[-1]

        def count(level: Int[Array, " T"]) -> Float[Array, "L K"]:
            if levels > _FEW_LEVELS:
                return jax.ops.segment_sum(weights.regimes, level, levels)
            return long_sum(
                jnp.where(level[None, None] == np.arange(levels)[:, None, None], weights.regimes.T[None], 0)
            )

        counts = jax.lax.map(count, series.levels.T).transpose(2, 0, 1)
        if weights.driver_levels is not None:
            counts = counts.at[:, weights.driver].set(weights.driver_levels.sum(axis=0))
        return jnp.where(self._allowed, counts + prior.table, 0)

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        return self.replace(probs=estimate_probabilities(self._counts(series, weights, prior), self._allowed))

    def drawn(self, series: Series, weights: Weights, prior: Prior, key: PRNGKeyArray) -> Self:
        return self.replace(probs=draw_dirichlet(key, self._counts(series, weights, prior)))

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return log_dirichlet(self.probs, prior.table * self._allowed.astype(self.probs.dtype))

    def supports(self) -> Self:
        return self.replace(probs=Simplex(self._allowed))

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(probs=self.probs[regimes])
