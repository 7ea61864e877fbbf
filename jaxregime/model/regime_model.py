"""A model is a start, a transition and an emission."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxregime.parts.base import AbstractPart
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
            if discrete is None or not 0 <= driver < len(discrete.cardinalities):
                raise ValueError(
                    f"The transition is driven by categorical column {driver}; the emission lacks it."
                )
            if isinstance(self.initial, StationaryStart):
                raise ValueError("A stationary start needs a constant transition.")

    @property
    def regimes(self) -> int:
        """The number of regimes, padding included."""
        return self.transition.probs.shape[-1]

    @property
    def start_probs(self) -> Float[Array, " K"]:
        return self.initial.probabilities(self.transition)

    @property
    def network(self) -> Network | None:
        discrete = self.emission.discrete
        return discrete if isinstance(discrete, Network) else None

    def for_training(self, prior: Prior) -> Self:
        return self.replace(emission=self.emission.for_training(prior))

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return (
            self.transition.log_prior(prior) + self.initial.log_prior(prior) + self.emission.log_prior(prior)
        )

    def supports(self) -> Self:
        return self.replace(**{name: part.supports() for name, part in self._parts().items()})

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(**{name: part.select(regimes) for name, part in self._parts().items()})

    def _parts(self) -> dict[str, AbstractPart]:
        return {"initial": self.initial, "transition": self.transition, "emission": self.emission}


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
