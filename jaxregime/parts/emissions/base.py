"""What an emission family provides."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import expected_log
from jaxregime.parts.base import AbstractPart
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series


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
    circular: Bool[Array, " C"] | None = None  # angles; the variance is -2 log of the mean resultant length


def mixed_moments(
    weights: Float[Array, " M"], means: Float[Array, "M C"], variances: Array, circular: Array | None
) -> tuple[Float[Array, " C"], Float[Array, " C"]]:
    """The mean and the variance of a mixture."""

    def average(x: Array) -> Array:
        return jnp.where(weights[:, None] == 0, 0, weights[:, None] * x).sum(axis=0)

    mean = average(means)
    variance = average(variances + (means - mean[None]) ** 2)
    if circular is None:
        return mean, variance
    east, north = (average(jnp.exp(-variances / 2) * part(means)) for part in (jnp.cos, jnp.sin))
    return (
        jnp.where(circular, jnp.arctan2(north, east), mean),
        jnp.where(circular, -jnp.log(east**2 + north**2), variance),
    )


def tile(by_regime: Array, states: int, axis: int = -1) -> Array:
    """A copy for each history of earlier regimes. State s is in regime s % K."""
    return jnp.concatenate([by_regime] * (states // by_regime.shape[axis]), axis=axis)


class AbstractEmission(AbstractPart):
    """It has S states, which are its K regimes unless it has a `memory`."""

    is_normal: ClassVar[bool] = False  # given the state and the row's other cells

    @property
    @abc.abstractmethod
    def regimes(self) -> int: ...

    @property
    def width(self) -> int:
        """The number of continuous columns."""
        return 0

    @property
    def lags(self) -> int:
        """How many earlier rows it reads."""
        return 0

    @property
    def regressors(self) -> int:
        """How many covariates it reads."""
        return 0

    @property
    def memory(self) -> int:
        """On how many earlier regimes it depends."""
        return 0

    @property
    def states(self) -> int:
        return self.regimes ** (self.memory + 1)

    @property
    def network(self) -> Any:
        """The part that has graphs, over the categorical columns and then the first continuous ones."""
        return None

    @property
    def discrete(self) -> "AbstractDiscrete | None":
        """The part that models the categorical columns."""
        return None

    @abc.abstractmethod
    def log_prob(self, series: Series) -> Float[Array, "T S"]:
        """log p(a row's observed cells | state)."""

    def expected_log_prob(self, series: Series, weights: Float[Array, "T S"]) -> Float[Array, ""]:
        return expected_log(weights, self.log_prob(series))

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row: ...

    @abc.abstractmethod
    def marginals(self) -> Marginals:
        """By regime, with any inputs at zero."""

    def conditionals(self, given: Inputs) -> Marginals:
        """By state, given one row's inputs."""
        return self.marginals()

    def cdf(self, values: Float[Array, " C"], given: Inputs) -> Float[Array, "S C"]:
        """The distribution function of each continuous column. This one is for normal columns."""
        means, variances = map(jnp.asarray, self.conditionals(given)[:2])
        return ndtr((values[None] - means) * jax.lax.rsqrt(variances))

    def unscored(self, given: Inputs) -> Bool[Any, "*T #C"] | bool:
        """The continuous cells that lack an input, and so have no density."""
        return False

    @abc.abstractmethod
    def maximise(
        self, series: Series, weights: Weights, prior: Prior, search: Bool[Array, ""] | bool
    ) -> Self:
        """The M-step. With `search`, a family that has a structure looks for a better one."""

    def started(self, series: Series, weights: Weights, prior: Prior, random: Float[Array, " R"]) -> Self:
        """Starting values, whatever the present ones are. `random` holds uniform draws."""
        return self.maximise(series, weights, prior, True)

    def drawn(self, series: Series, weights: Weights, prior: Prior, key: PRNGKeyArray) -> Self:
        """A Gibbs step for the parameters, given each row's regime."""
        raise ValueError(
            "An unknown number of regimes needs Gaussian, autoregressive, categorical or Poisson columns; "
            f"got {type(self).__name__}. Compare numbers of regimes with method='smc' instead."
        )


class AbstractWithMeans(AbstractEmission):
    means: eqx.AbstractVar[Float[Array, "K C"]]

    @property
    def regimes(self) -> int:
        return len(self.means)

    @property
    def width(self) -> int:
        return self.means.shape[1]


class AbstractDiscrete(AbstractEmission):
    """A family for all of the categorical columns, any of which can drive the transitions."""

    cardinalities: eqx.AbstractVar[Int[Array, " N"]]  # each column's true number of levels

    @property
    def discrete(self) -> Self:
        return self

    @abc.abstractmethod
    def level_probs(self, series: Series, column: Int[Array, ""]) -> Float[Array, "T K L"]:
        """P(the column's level | regime, the row's observed cells)."""
