"""The regime of a series' first row."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import normalise, row_max, row_sum, safe_divide
from jaxregime.parts.base import AbstractPart, as_floats, check_probabilities, log_dirichlet
from jaxregime.parts.prior import Prior
from jaxregime.parts.supports import Simplex
from jaxregime.parts.transitions import AbstractTransition, refit, spread_evenly

Dwell = Float[Array, " K"] | None


class AbstractStart(AbstractPart):
    """`dwell` is each regime's mean duration, where a series is likelier to start within a long spell."""

    @abc.abstractmethod
    def probabilities(self, transition: AbstractTransition, dwell: Dwell = None) -> Float[Array, " K"]: ...

    def maximise(
        self,
        transition: AbstractTransition,
        starts: Float[Array, " K"],
        moves: Array,
        prior: Prior,
        dwell: Dwell,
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

    def probabilities(self, transition: AbstractTransition, dwell: Dwell = None) -> Float[Array, " K"]:
        return self.probs


class FixedStart(_AbstractGivenStart):
    """Probabilities that a fit leaves alone."""

    probs: Float[Array, " K"] = eqx.field(converter=as_floats)


class FreeStart(_AbstractGivenStart):
    """Probabilities that a fit learns, which takes many series."""

    probs: Float[Array, " K"] = eqx.field(converter=as_floats)

    def maximise(
        self,
        transition: AbstractTransition,
        starts: Float[Array, " K"],
        moves: Array,
        prior: Prior,
        dwell: Dwell,
    ) -> tuple[Self, AbstractTransition]:
        probs = refit(self.probs, starts + spread_evenly(prior.transition, self.probs))
        return self.replace(probs=probs), transition.maximise(moves, prior)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return log_dirichlet(self.probs, spread_evenly(prior.transition, self.probs))

    def supports(self) -> Self:
        return self.replace(probs=Simplex(self.probs > 0))


def _invert(matrix: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """Gauss-Jordan, for positive leading minors. A call to LAPACK costs more, at these sizes."""
    positions = jnp.arange(len(matrix))

    def eliminate(work: Array, k: Array) -> tuple[Array, None]:
        row, column = (
            jax.lax.dynamic_index_in_dim(work, k, axis, allow_negative_indices=False) for axis in (0, 1)
        )
        pivot = jax.lax.dynamic_index_in_dim(row, k, 1, allow_negative_indices=False)
        row = jnp.where(positions[None] == k, 1, row) / pivot
        return jnp.where(
            positions[:, None] == k, row, jnp.where(positions[None] == k, 0, work) - column * row
        ), None

    return jax.lax.scan(eliminate, matrix, positions)[0]


def _solve_balance(matrix: Float[Array, "K K"]) -> tuple[Float[Array, " K"], Float[Array, "K K"]]:
    """The stationary distribution p, and the matrix F for which dp = p dA F."""
    identity = jnp.eye(len(matrix), dtype=bool)
    # From the moves alone, since 1 - A[i, i] rounds to nothing in a very persistent chain.
    moves = jnp.where(identity, 0, matrix)
    leaving = row_sum(moves)
    rate = jnp.maximum(row_max(leaving), jnp.finfo(matrix.dtype).tiny)
    inverse = _invert(jnp.where(identity, leaving[:, None], -moves) / rate + 1)
    entered = row_max(matrix, axis=0) > 0
    return normalise(jnp.where(entered, jnp.maximum(row_sum(inverse, axis=0), 0), 0)), inverse / rate


def stationary_distribution(matrix: Float[Array, "K K"]) -> Float[Array, " K"]:
    return _solve_balance(matrix)[0]


def _by_time(by_spell: Float[Array, " K"], dwell: Dwell) -> Float[Array, " K"]:
    return by_spell if dwell is None else normalise(by_spell * dwell)


class StationaryStart(AbstractStart):
    """The long-run distribution of a constant transition."""

    def probabilities(self, transition: AbstractTransition, dwell: Dwell = None) -> Float[Array, " K"]:
        return _by_time(stationary_distribution(transition.probs), dwell)

    def maximise(
        self,
        transition: AbstractTransition,
        starts: Float[Array, " K"],
        moves: Array,
        prior: Prior,
        dwell: Dwell,
    ) -> tuple[Self, AbstractTransition]:
        """There is no closed form, so take a step whose fixed point is the maximum, if it gains."""
        matrix, counts = transition.probs, transition.with_prior(moves, prior)
        start, sensitivity = _solve_balance(matrix)
        slope = safe_divide(starts, start) - (
            0 if dwell is None else starts.sum() * dwell / (start * dwell).sum()
        )
        pull = row_sum(sensitivity * slope[None])
        # The start's gradient acts as extra counts. A constant per row changes no fixed point.
        least = jnp.where(matrix > 0, pull[None], jnp.inf).min(axis=1, keepdims=True)
        proposal = refit(matrix, counts + matrix * start[:, None] * (pull[None] - least))

        def gain(candidate: Float[Array, "K K"]) -> Float[Array, ""]:
            by_moves = xlogy(counts, safe_divide(candidate, matrix)).sum()
            ratio = safe_divide(_by_time(stationary_distribution(candidate), dwell), _by_time(start, dwell))
            return by_moves + xlogy(starts, ratio).sum()

        cautious = (proposal + 7 * matrix) / 8
        gains = jax.vmap(gain)(jnp.stack([proposal, cautious])) >= 0
        return self, transition.replace(
            probs=jnp.where(gains[0], proposal, jnp.where(gains[1], cautious, matrix))
        )
