"""A prior, learned from the data, that lets the rows of a driven transition share what they know.

The row for level z and regime i is Dirichlet, and its count for regime j is

    even[z, i, j] + pull * targets[z, j] + stickiness * (i == j).

A fit climbs the variational bound on the evidence, so pull and stickiness grow only where rows agree.
`even` is zero where a move is forbidden.
"""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxregime.kernels.arithmetic import normalise, row_max, row_sum
from jaxregime.kernels.execution import on_flat, stored
from jaxregime.kernels.special import digamma, log, log_gamma
from jaxregime.parts.base import log_dirichlet

Moves = Float[Array, "Z K K"]

_GIVEN_MOVES = 1000.0  # how much data a given row is taken to rest on
_FIRST_WEIGHTS = (8.0, 5.0)
_FLOOR = 0.02  # imaginary uses of each target and each weight, which keep them off zero
_STRETCHES = np.exp([0, -0.2, -0.025, 0.025, 0.2])


def _with_totals(counts: Float[Array, "*rows K"]) -> Float[Array, "*rows K+1"]:
    """Each row and its sum, for one call to a special function. Forbidden moves count one, and cancel."""
    return jnp.concatenate(
        [jnp.where(counts > 0, counts, 1), jnp.maximum(row_sum(counts), 1e-20)[..., None]], -1
    )


def _cells_less_totals(terms: Float[Array, "*rest Z K K+1"]) -> Float[Array, "*rest"]:
    return (row_sum(terms[..., :-1]) - terms[..., -1]).sum(axis=(-2, -1))


def _entered(even: Moves) -> Bool[Array, "Z K"]:
    return row_max(even, axis=1) > 0


def _log_prior(weights: Float[Array, "*rest 2"], scale: ArrayLike) -> Float[Array, "*rest"]:
    """A gamma density that is nearly exponential, less its value at the mode."""
    relative = weights / (_FLOOR * scale)
    return _FLOOR * row_sum(log(relative) + 1 - relative)


class Pool(eqx.Module):
    totals: Float[Array, "Z K"]  # times a row's probabilities, the counts of its Dirichlet posterior
    targets: Float[Array, "Z K"]  # in proportion; padded regimes are ignored
    weights: Float[Array, " 2"]  # the pull and the stickiness

    @classmethod
    def blank(cls, probs: Float[Array | np.ndarray, "Z K K"]) -> Self:
        ones = np.ones(probs.shape[:-1], probs.dtype)
        return cls(_GIVEN_MOVES * ones, ones, np.array(_FIRST_WEIGHTS, probs.dtype))  # type: ignore[arg-type]

    def _targets(self, even: Moves) -> Float[Array, "Z K"]:
        return normalise(jnp.where(_entered(even), self.targets, 0))

    def shared(self, even: Moves) -> Moves:
        """The imaginary moves that pooling adds."""
        (pull, stickiness), staying = self.weights, jnp.eye(even.shape[-1], dtype=even.dtype)[None]
        return stored(jnp.where(even > 0, pull * self._targets(even)[:, None] + stickiness * staying, 0))

    def updated(self, moves: Moves, even: Moves, scale: ArrayLike) -> Self:
        """Two steps, neither of which can lower the evidence of `moves`."""
        return self._stepped(moves, even, scale)._stretched(moves, even, scale)

    def _stepped(self, moves: Moves, even: Moves, scale: ArrayLike) -> Self:
        """Minka's fixed-point step. A forbidden move is taken to be drawn as often as it is offered."""
        prior = even + self.shared(even)
        after, before = on_flat(digamma, _with_totals(jnp.stack([prior + moves, prior])))
        rise = jnp.maximum(after - before, 0)
        offered = rise[..., -1:]
        drawn = jnp.where(even > 0, rise[..., :-1], offered)
        pulled = self.weights[0] * self._targets(even) * row_sum(drawn, axis=1)
        stayed = self.weights[1] * jnp.trace(drawn, axis1=1, axis2=2).sum()
        weights = (jnp.stack([pulled.sum(), stayed]) + _FLOOR) / (offered.sum() + 1 / scale)
        return type(self)(self.totals, stored(pulled + _FLOOR), stored(weights))

    def _stretched(self, moves: Moves, even: Moves, scale: ArrayLike) -> Self:
        """The best of a few multiples of both weights. In that direction the fixed point crawls."""
        stretches = jnp.asarray(_STRETCHES, even.dtype)
        priors = even[None] + stretches[:, None, None, None] * self.shared(even)[None]
        after, before = on_flat(log_gamma, _with_totals(jnp.stack([priors + moves[None], priors])))
        weights = stretches[:, None] * self.weights[None]
        best = jnp.argmax(_cells_less_totals(after - before) + _log_prior(weights, scale))
        return type(self)(self.totals, self.targets, weights[best])

    def resting_on(self, counts: Moves) -> Self:
        totals = row_sum(counts)
        return type(self)(
            jnp.where(totals > 0, totals, 1), jnp.asarray(self.targets), jnp.asarray(self.weights)
        )

    def bound(self, probs: Moves, even: Moves, scale: ArrayLike) -> tuple[Moves, Float[Array, ""]]:
        """E[log of each move's probability], and the term that completes the variational bound."""
        counts = stored(_with_totals(jnp.stack([probs * self.totals[..., None], even + self.shared(even)])))
        (posterior, prior), (after, before) = counts, on_flat(log_gamma, counts)
        expected = on_flat(digamma, posterior)
        divergence = -_cells_less_totals(after - before - (posterior - prior) * expected)
        by_targets = log_dirichlet(self._targets(even), _FLOOR * _entered(even).astype(even.dtype))
        return expected[..., :-1] - expected[..., -1:], by_targets + _log_prior(
            self.weights, scale
        ) - divergence

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return type(self)(self.totals[:, regimes], self.targets[:, regimes], self.weights)
