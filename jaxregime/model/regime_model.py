"""A model is a start, a transition, an emission and, if spells are not geometric, a law of durations."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxregime.parts.base import AbstractPart
from jaxregime.parts.durations import AbstractDuration
from jaxregime.parts.emissions.base import AbstractEmission
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.initial import AbstractStart, StationaryStart
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series
from jaxregime.parts.transitions import AbstractTransition


class RegimeModel(AbstractPart):
    initial: AbstractStart
    transition: AbstractTransition
    emission: AbstractEmission
    duration: AbstractDuration | None = None

    def __post_init__(self) -> None:
        # Without shifts to learn, Z would do nothing to two regimes with durations.
        driven = isinstance(self.transition, AbstractTransition) and self.transition.driver is not None
        if driven and isinstance(self.duration, AbstractDuration) and self.duration.shifts is None:
            self.duration = self.duration.replace(shifts=jnp.zeros_like(self.transition.probs[:, 0].T))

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
        if (driver := self.transition.driver) is not None:
            discrete = self.emission.discrete
            known = not isinstance(driver, jax.core.Tracer)
            if discrete is None or (known and not 0 <= int(driver) < len(discrete.cardinalities)):
                raise ValueError(
                    f"The transition is driven by categorical column {driver}; the emission lacks it."
                )
            if isinstance(self.initial, StationaryStart):
                raise ValueError("A stationary start needs a constant transition.")
        if self.duration is not None:
            self._check_duration(self.duration)

    def _check_duration(self, duration: AbstractDuration) -> None:
        if not isinstance(duration, AbstractDuration):
            raise TypeError(f"duration must be an AbstractDuration or None; got {type(duration).__name__}.")
        probs = self.transition.probs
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
    def network(self) -> Network | None:
        discrete = self.emission.discrete
        return discrete if isinstance(discrete, Network) else None

    def for_training(self, prior: Prior) -> Self:
        return self.replace(**{name: part.for_training(prior) for name, part in self._parts().items()})

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return jnp.asarray(sum(part.log_prior(prior) for part in self._parts().values()))

    def supports(self) -> Self:
        # One regime is one unending spell, so its durations mean nothing.
        free = {name: part for name, part in self._parts().items() if name != "duration" or self.regimes > 1}
        return self.replace(**{name: part.supports() for name, part in free.items()})

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(**{name: part.select(regimes) for name, part in self._parts().items()})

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
    dtype = jnp.result_type(*(x for x in jax.tree.leaves((model, series)) if x.size))

    def cast(x: Array) -> Array:
        return jnp.asarray(x, dtype if jnp.issubdtype(x.dtype, jnp.floating) else None)

    return jax.tree.map(cast, (model, series))
