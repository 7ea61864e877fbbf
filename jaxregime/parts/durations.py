"""How long a regime's spells last: one row, plus a count drawn from the named law."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import row_sum, safe_log
from jaxregime.kernels.semi_markov.hazards import count_log_odds
from jaxregime.parts.base import AbstractPart, as_floats, check_probabilities, optional_floats
from jaxregime.parts.logit import SLOPE_SD, Drive
from jaxregime.parts.prior import Prior
from jaxregime.parts.supports import Contrasts, LogNormal, Normal, SmoothProbabilities, unconstrain

MOST_DRIVEN_CELLS = 10**8
_RATE = LogNormal(median=20.0, log_sd=2.0)
_SHAPE = LogNormal(median=2.0, log_sd=1.5)
_SHIFT = Contrasts(sd=1.5)
_SLOPE = Normal(sd=SLOPE_SD)
_HAZARDS = SmoothProbabilities(first_log_odds=-3.0, first_sd=2.0, step_sd=0.5)


class AbstractDuration(AbstractPart):
    """A law for each regime, with options that all laws share.

    `shifts[regime, level]` is added to the log odds of leaving after a row with that level of Z, and beside
    a `LogitTransition` so is `hazard_slopes[regime] @ features`. `ages` fixes how many ages the recursions
    tell apart. Unless `censored` is false, a series starts within a spell.
    """

    shifts: Float[Array, "K Z"] | None = eqx.field(default=None, kw_only=True, converter=optional_floats)
    hazard_slopes: Float[Array, "K F"] | None = eqx.field(
        default=None, kw_only=True, converter=optional_floats
    )
    ages: int | None = eqx.field(default=None, kw_only=True, static=True)
    censored: bool = eqx.field(default=True, kw_only=True, static=True)

    def __check_init__(self) -> None:
        if self.ages is not None and not (isinstance(self.ages, int) and self.ages >= 2):
            raise ValueError(f"ages must be None or a whole number of at least 2; got {self.ages!r}.")

    @property
    def exact_ages(self) -> int | None:
        """A number of ages whose last two have the hazard of all older ones, if there is one."""
        return None

    @property
    def is_driven(self) -> bool:
        return self.shifts is not None or self.hazard_slopes is not None

    @abc.abstractmethod
    def log_odds(self, ages: int) -> Float[Array, "K D"]:
        """The log odds of leaving at each age. The last lumps all older ones, and keeps the law's mean."""

    def shifted_log_odds(
        self, ages: int, drive: Drive | None
    ) -> tuple[Float[Array, "K D"], Float[Array, "Z K D"]]:
        """`log_odds`, and the same after a row with each level of Z, or after each row of `drive`."""
        log_odds = self.log_odds(ages)
        if drive is None or self.hazard_slopes is None:
            return log_odds, log_odds[None] + (0 if self.shifts is None else self.shifts.T[..., None])
        if (cells := log_odds.size * drive.features.shape[0]) > MOST_DRIVEN_CELLS:
            raise ValueError(
                f"Rows times regimes times ages is {cells:,}, past the limit of {MOST_DRIVEN_CELLS:,} for "
                "durations with covariates or a continuous Z. Use fewer rows, or cut Z into levels."
            )
        shifted = (
            log_odds[None, :, None] + row_sum(drive.features * self.hazard_slopes[None, :, None])[..., None]
        )
        if shifted.shape[2] == 1:
            return log_odds, shifted[:, :, 0]
        leave, stay = (safe_log(drive.average(jax.nn.sigmoid(x))) for x in (shifted, -shifted))
        return log_odds, leave - stay

    def long_spell(self) -> float:
        """The mean length of the spell that a row lies in, in the slowest regime. It guides the ages."""
        return 1.0

    @abc.abstractmethod
    def with_rates(self, rates: Float[Array, " K"]) -> Self:
        """A starting point at which spells last `1 + rates` rows on average."""

    def log_prior(self, prior: Prior) -> Float[Array, ""] | float:
        return -0.5 * prior.duration * sum(jnp.sum(free**2) for free in jax.tree.leaves(unconstrain(self)))

    def supports(self) -> Self:
        return self.replace(
            shifts=None if self.shifts is None else _SHIFT,
            hazard_slopes=None if self.hazard_slopes is None else _SLOPE,
        )


class _AbstractCount(AbstractDuration):
    """A law whose count has the mean `rates`."""

    rates: eqx.AbstractVar[Float[Array, " K"]]

    def __check_init__(self) -> None:
        self._check_positive("Rates", self.rates)

    def _check_positive(self, name: str, values: Array) -> None:
        if values.ndim != 1 or values.shape != self.rates.shape:
            raise ValueError(f"{name} take the shape [regimes]; got {values.shape}.")
        if not isinstance(values, jax.core.Tracer) and not all(0 < x < np.inf for x in values.tolist()):
            raise ValueError(f"{name} must be positive and finite; got {values.tolist()}.")

    def long_spell(self) -> float:
        return 1 + float(np.asarray(self.rates).max())

    def with_rates(self, rates: Float[Array, " K"]) -> Self:
        return self.replace(rates=rates)

    def supports(self) -> Self:
        return super().supports().replace(rates=_RATE)


class Geometric(_AbstractCount):
    """The same hazard at every age, as in an HMM: 1 / (1 + rates)."""

    rates: Float[Array, " K"] = eqx.field(converter=as_floats)

    @property
    def exact_ages(self) -> int:
        return 2

    def log_odds(self, ages: int) -> Float[Array, "K D"]:
        return jnp.broadcast_to(-jnp.log(self.rates)[:, None], (len(self.rates), ages))


class Poisson(_AbstractCount):
    """The count has the mean and the variance `rates`."""

    rates: Float[Array, " K"] = eqx.field(converter=as_floats)

    def log_odds(self, ages: int) -> Float[Array, "K D"]:
        return count_log_odds(-self.rates, jnp.zeros_like(self.rates), self.rates, ages)


class NegativeBinomial(_AbstractCount):
    """The count has the mean `rates` and the variance `rates + rates**2 / shapes`. Shape 1 is geometric."""

    rates: Float[Array, " K"] = eqx.field(converter=as_floats)
    shapes: Float[Array, " K"] = eqx.field(converter=as_floats)

    def __check_init__(self) -> None:
        self._check_positive("Shapes", self.shapes)

    def log_odds(self, ages: int) -> Float[Array, "K D"]:
        log_p0 = -self.shapes * jnp.log1p(self.rates / self.shapes)
        return count_log_odds(log_p0, 1 / self.shapes, self.rates, ages)

    def long_spell(self) -> float:
        return 1 + float((np.asarray(self.rates) * (1 + 1 / np.asarray(self.shapes))).max())

    def supports(self) -> Self:
        return super().supports().replace(shapes=_SHAPE)


class DurationTable(AbstractDuration):
    """`hazards[regime, age]` is the chance of leaving at that age. The last holds at all older ages too."""

    hazards: Float[Array, "K L"] = eqx.field(converter=as_floats)

    def __check_init__(self) -> None:
        if self.hazards.ndim != 2:
            raise ValueError(f"Hazards take the shape [regimes, ages]; got {self.hazards.shape}.")
        if self.ages is not None and self.ages < self.hazards.shape[1]:
            raise ValueError(f"The table has {self.hazards.shape[1]} ages, so ages cannot be {self.ages}.")
        if not isinstance(self.hazards, jax.core.Tracer):
            hazards = np.asarray(self.hazards)
            if not (((hazards >= 0) & (hazards <= 1)).all() and (hazards[:, -1] > 0).all()):
                raise ValueError("Hazards must lie from 0 to 1, and each regime's last must be above 0.")

    @classmethod
    def from_probs(cls, probs: Float[ArrayLike, "K L"]) -> Self:
        """From the chances that a spell lasts 1, 2, ..., L rows."""
        probs = as_floats(probs)
        check_probabilities("Duration probabilities", probs)
        at_least = jax.lax.cumsum(probs, axis=probs.ndim - 1, reverse=True)
        return cls(jnp.where(at_least > 0, probs / jnp.where(at_least > 0, at_least, 1), 1))

    @property
    def exact_ages(self) -> int:
        return self.hazards.shape[1] + 1

    def log_odds(self, ages: int) -> Float[Array, "K D"]:
        free = (self.hazards > 0) & (self.hazards < 1)
        log_odds = jnp.where(
            free, logit(jnp.where(free, self.hazards, 0.5)), jnp.where(self.hazards > 0, jnp.inf, -jnp.inf)
        )
        return jnp.pad(log_odds, ((0, 0), (0, ages - log_odds.shape[1])), mode="edge")

    def with_rates(self, rates: Float[Array, " K"]) -> Self:
        free = (self.hazards > 0) & (self.hazards < 1)
        return self.replace(hazards=jnp.where(free, 1 / (1 + rates[:, None]), self.hazards))

    def supports(self) -> Self:
        return super().supports().replace(hazards=_HAZARDS)
