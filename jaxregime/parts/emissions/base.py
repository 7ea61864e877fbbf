"""What an emission family provides."""

import abc
from typing import NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.parts.base import AbstractPart
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Row, Series


class Weights(NamedTuple):
    """The posterior weight of each row for each regime and, where Z has gaps, for each of Z's levels."""

    regimes: Float[Array, "T K"]
    driver: Int[Array, ""] | None = None
    driver_levels: Float[Array, "T K L"] | None = None


class Marginals(NamedTuple):
    """Each column's distribution in each regime. A family leaves out the kind of column that it lacks."""

    means: Float[Array, "K C"] | None = None
    variances: Float[Array, "K C"] | None = None
    probs: Float[Array, "K N L"] | None = None
    standard_error: float = 0.0  # a bound for `probs`, where they are simulated


class AbstractEmission(AbstractPart):
    @property
    @abc.abstractmethod
    def regimes(self) -> int: ...

    @property
    def width(self) -> int:
        """The number of continuous columns."""
        return 0

    @property
    def discrete(self) -> "AbstractDiscrete | None":
        """The part that models the categorical columns."""
        return None

    @abc.abstractmethod
    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        """log p(a row's observed cells | regime)."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""]) -> Row: ...

    @abc.abstractmethod
    def marginals(self) -> Marginals: ...

    @abc.abstractmethod
    def maximise(
        self, series: Series, weights: Weights, prior: Prior, search: Bool[Array, ""] | bool
    ) -> Self:
        """The M-step. With `search`, a family that has a structure looks for a better one."""

    def in_units(self, shift: Float[np.ndarray, " C"], scale: Float[np.ndarray, " C"]) -> Self:
        """The emission of `shift + scale * column`, for each continuous column."""
        return self


class AbstractDiscrete(AbstractEmission):
    """A family for all of the categorical columns, any of which can drive the transitions."""

    cardinalities: eqx.AbstractVar[Int[Array, " N"]]  # each column's true number of levels

    @property
    def discrete(self) -> Self:
        return self

    @abc.abstractmethod
    def level_probs(self, series: Series, column: Int[Array, ""]) -> Float[Array, "T K L"]:
        """P(the column's level | regime, the row's observed cells)."""
