"""Several families side by side."""

import itertools
from collections.abc import Iterator
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import add_all
from jaxregime.parts.emissions.base import AbstractDiscrete, AbstractEmission, Marginals, Weights
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Row, Series


class Product(AbstractEmission):
    """Parts that are independent within a regime.

    At most one is categorical. The others take the continuous columns in turn, as many as each is wide.
    """

    parts: tuple[AbstractEmission, ...] = eqx.field(converter=tuple)

    def __check_init__(self) -> None:
        if len({part.regimes for part in self.parts}) != 1:
            raise ValueError("A Product needs parts that all have the same number of regimes.")
        if sum(part.discrete is not None for part in self.parts) > 1:
            raise ValueError("A Product takes one part for all of the categorical columns.")

    @property
    def regimes(self) -> int:
        return self.parts[0].regimes

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def discrete(self) -> AbstractDiscrete | None:
        return next((part.discrete for part in self.parts if part.discrete is not None), None)

    def _blocks(self) -> Iterator[tuple[AbstractEmission, slice]]:
        ends = itertools.accumulate(part.width for part in self.parts)
        return ((part, slice(end - part.width, end)) for part, end in zip(self.parts, ends, strict=True))

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        return add_all([part.log_prob(series.value_columns(block)) for part, block in self._blocks()])

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""]) -> Row:
        rows = [part.sample(jax.random.fold_in(key, i), regime) for i, part in enumerate(self.parts)]
        return jax.tree.map(lambda *cells: jnp.concatenate(cells), *rows)

    def marginals(self) -> Marginals:
        discrete = Marginals() if self.discrete is None else self.discrete.marginals()
        moments = [part.marginals()[:2] for part in self.parts if part.width]
        if not moments:
            return discrete
        means, variances = (jnp.concatenate(blocks, axis=1) for blocks in zip(*moments, strict=True))  # type: ignore[arg-type]
        return discrete._replace(means=means, variances=variances)

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        return self.replace(
            parts=tuple(
                part.maximise(series.value_columns(block), weights, prior.value_columns(block), search)
                for part, block in self._blocks()
            )
        )

    def for_training(self, prior: Prior) -> Self:
        return self.replace(parts=tuple(part.for_training(prior) for part in self.parts))

    def log_prior(self, prior: Prior) -> Float[Array, ""] | float:
        return sum(part.log_prior(prior.value_columns(block)) for part, block in self._blocks())

    def in_units(self, shift: Float[np.ndarray, " C"], scale: Float[np.ndarray, " C"]) -> Self:
        return self.replace(
            parts=tuple(part.in_units(shift[block], scale[block]) for part, block in self._blocks())
        )

    def supports(self) -> Self:
        return self.replace(parts=tuple(part.supports() for part in self.parts))

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(parts=tuple(part.select(regimes) for part in self.parts))
