"""The regime of a series' first row."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import normalise, row_sum, safe_divide
from jaxregime.parts.base import AbstractPart, as_floats, check_probabilities, log_dirichlet
from jaxregime.parts.prior import Prior
from jaxregime.parts.supports import Simplex
from jaxregime.parts.transitions import AbstractTransition, refit, spread_evenly


class AbstractStart(AbstractPart):
    @abc.abstractmethod
    def probabilities(self, transition: AbstractTransition) -> Float[Array, " K"]: ...

    def maximise(
        self, transition: AbstractTransition, starts: Float[Array, " K"], moves: Array, prior: Prior
    ) -> tuple[Self, AbstractTransition]:
        """The M-step of the start and the transition, which a stationary start ties together."""
        return self, transition.maximise(moves, prior)

    def log_prior(self, prior: Prior) -> Float[Array, ""] | float:
        return 0.0

    def supports(self) -> Self:
        return self


class _AbstractGivenStart(AbstractStart):
    probs: eqx.AbstractVar[Float[Array, " K"]]

    def __check_init__(self) -> None:
        check_probabilities("Start probabilities", self.probs)

    def probabilities(self, transition: AbstractTransition) -> Float[Array, " K"]:
        return self.probs


class FixedStart(_AbstractGivenStart):
    """Probabilities that a fit leaves alone."""

    probs: Float[Array, " K"] = eqx.field(converter=as_floats)


class FreeStart(_AbstractGivenStart):
    """Probabilities that a fit learns, which takes many series."""

    probs: Float[Array, " K"] = eqx.field(converter=as_floats)

    def maximise(
        self, transition: AbstractTransition, starts: Float[Array, " K"], moves: Array, prior: Prior
    ) -> tuple[Self, AbstractTransition]:
        probs = refit(self.probs, starts + spread_evenly(prior.transition, self.probs))
        return self.replace(probs=probs), transition.maximise(moves, prior)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return log_dirichlet(self.probs, spread_evenly(prior.transition, self.probs))

    def supports(self) -> Self:
        return self.replace(probs=Simplex(self.probs > 0))


def _fundamental(matrix: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """Its columns sum to the stationary distribution p, which changes by p dA times this."""
    return jnp.linalg.inv(jnp.eye(len(matrix), dtype=matrix.dtype) - matrix + 1)


def stationary_distribution(matrix: Float[Array, "K K"]) -> Float[Array, " K"]:
    entered = (matrix > 0).any(axis=0)
    return normalise(jnp.where(entered, jnp.maximum(row_sum(_fundamental(matrix).T), 0), 0))


class StationaryStart(AbstractStart):
    """The long-run distribution of a constant transition."""

    def probabilities(self, transition: AbstractTransition) -> Float[Array, " K"]:
        return stationary_distribution(transition.probs)

    def maximise(
        self, transition: AbstractTransition, starts: Float[Array, " K"], moves: Array, prior: Prior
    ) -> tuple[Self, AbstractTransition]:
        """There is no closed form, so take a step whose fixed point is the maximum, if it gains."""
        matrix, counts = transition.probs, transition.with_prior(moves, prior)
        start = stationary_distribution(matrix)
        pull = row_sum(_fundamental(matrix) * safe_divide(starts, start)[None])
        # The start's gradient acts as extra counts. A constant per row changes no fixed point.
        least = jnp.where(matrix > 0, pull[None], jnp.inf).min(axis=1, keepdims=True)
        proposal = refit(matrix, counts + matrix * start[:, None] * (pull[None] - least))

        def gain(candidate: Float[Array, "K K"]) -> Float[Array, ""]:
            return xlogy(counts, candidate).sum() + xlogy(starts, stationary_distribution(candidate)).sum()

        candidates = jnp.stack([proposal, (proposal + 7 * matrix) / 8, matrix])
        gains = jax.vmap(gain)(candidates)
        return self, transition.replace(
            probs=candidates[jnp.where(jnp.isnan(gains), -jnp.inf, gains).argmax()]
        )
