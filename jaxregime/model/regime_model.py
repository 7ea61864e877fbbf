"""A model is a start, a transition, an emission and, if spells are not geometric, a law of durations."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxregime.parts.base import AbstractPart
from jaxregime.parts.durations import AbstractDuration
from jaxregime.parts.emissions.base import AbstractEmission
from jaxregime.parts.emissions.linear_network import LinearNetwork
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.emissions.product import blocks_of
from jaxregime.parts.initial import AbstractStart, StationaryStart
from jaxregime.parts.logit import LogitTransition
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series, Units
from jaxregime.parts.supports import Restricted, is_support, locate
from jaxregime.parts.transitions import AbstractTransition


class RegimeModel(AbstractPart):
    initial: AbstractStart
    transition: AbstractTransition
    emission: AbstractEmission
    duration: AbstractDuration | None = None
    # Masks by the name of the parameter, which `restrict` sets.
    fixed: dict[str, Bool[Array, "..."]] | None = eqx.field(default=None, kw_only=True)
    tied: dict[str, Bool[Array, "1 ..."]] | None = eqx.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # Without shifts to learn, Z would do nothing to two regimes with durations.
        driven = isinstance(self.transition, AbstractTransition) and self.transition.driver is not None
        if driven and isinstance(self.duration, AbstractDuration) and self.duration.shifts is None:
            self.duration = self.duration.replace(shifts=jnp.zeros_like(self.transition.probs[:, 0].T))
        if isinstance(self.transition, LogitTransition):
            self.transition = self.transition.replace(between_spells=self.duration is not None)
            if isinstance(self.duration, AbstractDuration) and self.duration.hazard_slopes is None:
                self.duration = self.duration.replace(hazard_slopes=jnp.zeros_like(self.transition.slopes[0]))

    def __check_init__(self) -> None:
        kinds = {"initial": AbstractStart, "transition": AbstractTransition, "emission": AbstractEmission}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(
                    f"{name} must be an {kind.__name__}; got {type(getattr(self, name)).__name__}."
                )
        if {self.emission.regimes, *map(len, jax.tree.leaves(self.initial))} != {self.regimes}:
            raise ValueError(
                f"The transition has {self.regimes} regimes, and the start or the emission has not."
            )
        if (driver := self.z_level) is not None:
            discrete = self.emission.discrete
            known = not isinstance(driver, jax.core.Tracer)
            if discrete is None or (known and not 0 <= int(driver) < len(discrete.cardinalities)):
                raise ValueError(
                    f"The transition is driven by categorical column {driver}; the emission lacks it."
                )
        if self.transition.driver is not None and isinstance(self.initial, StationaryStart):
            raise ValueError("A stationary start needs a constant transition, or a logit.")
        if (z := self.z_value) is not None and not any(
            part.is_normal and z in range(block.start or 0, block.stop)
            for part, block in blocks_of(self.emission)
        ):
            raise ValueError(f"Z is continuous column {z}, which must be normal. Else make it a covariate.")
        if self.duration is not None:
            self._check_duration(self.duration)

    def _check_duration(self, duration: AbstractDuration) -> None:
        if not isinstance(duration, AbstractDuration):
            raise TypeError(f"duration must be an AbstractDuration or None; got {type(duration).__name__}.")
        if self.emission.memory:
            raise ValueError("A mean-adjusted autoregression cannot have durations. Use plain lags.")
        probs = self.transition.probs
        if duration.hazard_slopes is not None and (
            self.logit is None or duration.hazard_slopes.shape != self.logit.slopes.shape[1:]
        ):
            raise ValueError("hazard_slopes take the shape [regimes, features], and need a LogitTransition.")
        if set(map(len, jax.tree.leaves(duration))) != {self.regimes}:
            raise ValueError(f"The transition has {self.regimes} regimes, and the duration has not.")
        if duration.shifts is not None and duration.shifts.shape[::-1] != probs.shape[:-1]:
            raise ValueError(
                "Shifts take the shape [regimes, levels of Z], and need a DrivenTransition; "
                f"got {duration.shifts.shape} beside a transition of shape {probs.shape}."
            )
        if not isinstance(probs, jax.core.Tracer):
            stay = np.diagonal(probs, axis1=-2, axis2=-1).reshape(-1, self.regimes)
            if (wrong := (stay > 0).any(axis=0) & (stay < 1).any(axis=0)).any():
                raise ValueError(
                    f"Regime {wrong.argmax()} has a self-transition, but its durations say when it ends. "
                    "Make the transition's diagonal 0, or 1 for a regime that never ends."
                )

    @property
    def regimes(self) -> int:
        """The number of regimes, padding included."""
        return self.transition.probs.shape[-1]

    @property
    def network(self) -> Network | LinearNetwork | None:
        return self.emission.network

    @property
    def logit(self) -> LogitTransition | None:
        return self.transition if isinstance(self.transition, LogitTransition) else None

    @property
    def z_level(self) -> Int[Array, ""] | int | None:
        """Z's place among the categorical columns, if it is one of them."""
        return self.transition.driver if self.logit is None else self.logit.z_level

    @property
    def z_value(self) -> int | None:
        """Z's place among the continuous columns, if it is one of them."""
        return None if self.logit is None else self.logit.z_value

    @property
    def covariates(self) -> int:
        """A series needs this many: the emission's regressors, and then the transition's covariates."""
        return self.emission.regressors + self.transition.covariates

    def for_training(self, prior: Prior) -> Self:
        return self.replace(**{name: part.for_training(prior) for name, part in self._parts().items()})

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return jnp.asarray(sum(part.log_prior(prior) for part in self._parts().values()))

    def supports(self) -> Self:
        # One regime is one unending spell, so its durations mean nothing.
        free = {name: part for name, part in self._parts().items() if name != "duration" or self.regimes > 1}
        supports = self.replace(**{name: part.supports() for name, part in free.items()})
        leaves, structure = jax.tree.flatten(supports, is_leaf=is_support)
        fixed, tied = self.fixed or {}, self.tied or {}
        for name, (position, support) in locate(supports).items():
            if name in fixed or name in tied:
                leaves[position] = Restricted(support, fixed.get(name, False), tied.get(name, False))
        return jax.tree.unflatten(structure, leaves)

    def in_units(self, units: Units) -> Self:
        """A law of durations stays as it is, so it holds wherever the features were zero before."""
        duration = self.duration
        if duration is not None and duration.hazard_slopes is not None and self.logit is not None:
            duration = duration.replace(
                hazard_slopes=duration.hazard_slopes / self.logit.feature_units(units)[1][None]
            )
        return self.replace(
            transition=self.transition.in_units(units),
            emission=self.emission.in_units(units),
            duration=duration,
        )

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        def of_regimes(name: str, mask: Array) -> Array:
            if name == "transition_probs":
                return mask[..., regimes, :][..., regimes]
            return mask[regimes][:, regimes] if name == "slopes" else mask[regimes]

        fixed = self.fixed and {name: of_regimes(name, mask) for name, mask in self.fixed.items()}
        return self.replace(
            fixed=fixed, **{name: part.select(regimes) for name, part in self._parts().items()}
        )

    def _parts(self) -> dict[str, AbstractPart]:
        parts = {"initial": self.initial, "transition": self.transition, "emission": self.emission}
        return parts if self.duration is None else parts | {"duration": self.duration}


def matched(model: RegimeModel, series: Series) -> tuple[RegimeModel, Series]:
    """Both as JAX arrays of one floating type, after checking that they have the same columns."""
    discrete = model.emission.discrete
    expected = (model.emission.width, 0 if discrete is None else len(discrete.cardinalities))
    if (found := (series.values.shape[-1], series.levels.shape[-1])) != expected:
        raise ValueError(
            f"The model has {expected} continuous and categorical columns; the series has {found}."
        )
    wanted = (model.emission.lags, model.covariates)
    given = (0 if (lags := series.inputs.lags) is None else lags.shape[-2], series.covariates.shape[-1])
    if any(need and need != have for need, have in zip(wanted, given, strict=True)):
        raise ValueError(f"The model reads {wanted} lags and covariates; the series has {given}.")
    dtype = jnp.result_type(*(x for x in jax.tree.leaves((model, series)) if x.size))

    def cast(x: Array) -> Array:
        return jnp.asarray(x, dtype if jnp.issubdtype(x.dtype, jnp.floating) else None)

    return jax.tree.map(cast, (model, series))
