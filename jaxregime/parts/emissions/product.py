"""Several families side by side."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import add_all
from jaxregime.parts.emissions.base import AbstractDiscrete, AbstractEmission, Marginals, Weights, tile
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units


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
        if any(part.network is not None and part.width for part in self.parts[1:]):
            raise ValueError("A LinearNetwork must be a Product's first part.")

    @property
    def regimes(self) -> int:
        return self.parts[0].regimes

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def discrete(self) -> AbstractDiscrete | None:
        return next((part.discrete for part in self.parts if part.discrete is not None), None)

    @property
    def network(self) -> Any:
        return next((part.network for part in self.parts if part.network is not None), None)

    @property
    def lags(self) -> int:
        return max(part.lags for part in self.parts)

    @property
    def regressors(self) -> int:
        return max(part.regressors for part in self.parts)

    @property
    def memory(self) -> int:
        return max(part.memory for part in self.parts)

    def blocks(self) -> Iterator[tuple[AbstractEmission, slice]]:
        ends = itertools.accumulate(part.width for part in self.parts)
        return ((part, slice(end - part.width, end)) for part, end in zip(self.parts, ends, strict=True))

    def log_prob(self, series: Series) -> Float[Array, "T S"]:
        return add_all(
            [tile(part.log_prob(series.value_columns(block)), self.states) for part, block in self.blocks()]
        )

    def expected_log_prob(self, series: Series, weights: Float[Array, "T S"]) -> Float[Array, ""]:
        return add_all(
            [
                part.expected_log_prob(
                    series.value_columns(block), weights.reshape(len(weights), -1, part.states).sum(axis=1)
                )
                for part, block in self.blocks()
            ]
        )

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        rows = [
            part.sample(jax.random.fold_in(key, i), regime % part.states, given.value_columns(block))
            for i, (part, block) in enumerate(self.blocks())
        ]
        return jax.tree.map(lambda *cells: jnp.concatenate(cells), *rows)

    def marginals(self) -> Marginals:
        return _side_by_side([part.marginals() for part in self.parts], self.regimes)

    def conditionals(self, given: Inputs) -> Marginals:
        each = [part.conditionals(given.value_columns(block)) for part, block in self.blocks()]
        return _side_by_side(each, self.states)

    def cdf(self, values: Float[Array, " C"], given: Inputs) -> Float[Array, "S C"]:
        each = (part.cdf(values[at], given.value_columns(at)) for part, at in self.blocks() if part.width)
        return jnp.hstack([tile(probs, self.states, axis=0) for probs in each])

    def unscored(self, given: Inputs) -> Bool[Array, "*T C"]:
        cells = jax.tree.leaves(given)[0]
        rows = cells.shape[: -1 if given.lags is None else -2]
        xp: Any = np if isinstance(cells, np.ndarray) else jnp
        each = ((part.unscored(given.value_columns(block)), part.width) for part, block in self.blocks())
        return xp.concatenate([xp.broadcast_to(flags, (*rows, width)) for flags, width in each], axis=-1)

    def _each(self, step: str, series: Series, weights: Weights, prior: Prior, options: Any) -> Self:
        """`options` holds the last argument for each part."""
        return self.replace(
            parts=tuple(
                getattr(part, step)(series.value_columns(block), weights, prior.value_columns(block), option)
                for (part, block), option in zip(self.blocks(), options, strict=True)
            )
        )

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        return self._each("maximise", series, weights, prior, [search] * len(self.parts))

    def started(self, series: Series, weights: Weights, prior: Prior, random: Array) -> Self:
        return self._each("started", series, weights, prior, [random] * len(self.parts))

    def drawn(self, series: Series, weights: Weights, prior: Prior, key: PRNGKeyArray) -> Self:
        return self._each("drawn", series, weights, prior, jax.random.split(key, len(self.parts)))

    def for_training(self, prior: Prior) -> Self:
        return self.replace(parts=tuple(part.for_training(prior) for part in self.parts))

    def log_prior(self, prior: Prior) -> Float[Array, ""] | float:
        return sum(part.log_prior(prior.value_columns(block)) for part, block in self.blocks())

    def in_units(self, units: Units) -> Self:
        return self.replace(parts=tuple(part.in_units(units.value_columns(at)) for part, at in self.blocks()))

    def supports(self) -> Self:
        return self.replace(parts=tuple(part.supports() for part in self.parts))

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(parts=tuple(part.select(regimes) for part in self.parts))


def _side_by_side(each: Sequence[Marginals], states: int) -> Marginals:
    joined = next((part for part in each if part.probs is not None), Marginals())
    if joined.probs is not None:
        joined = joined._replace(probs=tile(joined.probs, states, axis=0))
    continuous: list[Any] = [part for part in each if part.means is not None]
    if not continuous:
        return joined
    means, variances = (jnp.hstack([tile(part[i], states, axis=0) for part in continuous]) for i in (0, 1))
    circular = None
    if any(part.circular is not None for part in continuous):
        circular = jnp.concatenate(
            [jnp.full(part.means.shape[1], part.circular is not None) for part in continuous]
        )
    return joined._replace(means=means, variances=variances, circular=circular)


def blocks_of(emission: AbstractEmission) -> list[tuple[AbstractEmission, slice]]:
    """Each part of any emission, with its continuous columns."""
    return list(emission.blocks()) if isinstance(emission, Product) else [(emission, slice(emission.width))]
