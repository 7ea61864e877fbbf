"""A prior, learned from the data, that lets the rows of a driven transition share what they know.

The row for level z and regime i is Dirichlet, and its count for regime j is

    even[z, i, j] + pulls[z, j] + stickiness * (i == j).

A fit climbs the variational bound on the evidence, so pulls and stickiness grow only where rows agree.
"""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import row_sum
from jaxregime.kernels.execution import stored
from jaxregime.kernels.special import digamma, log, log_gamma

_GIVEN_MOVES = 1000.0  # how much data a given row is taken to rest on
_FIRST_PULL, _FIRST_STICKINESS = 2.0, 5.0
_SHAPE = 0.02  # of the gamma prior on pulls and stickiness, less one; it keeps them off zero


def _with_totals(cells: Float[Array, "Z K K"]) -> Float[Array, "Z K K+1"]:
    """Each row with its sum as a last entry, so that one call to a special function serves both."""
    return jnp.concatenate([cells, row_sum(cells)[..., None]], axis=-1)


def _beside_prior(
    posterior: Float[Array, "Z K K"], prior: Float[Array, "Z K K"]
) -> Float[Array, "2 Z K K+1"]:
    """A forbidden move has a count of one in both, so it cancels."""
    counts = jnp.stack([_with_totals(posterior), _with_totals(prior)])
    return stored(jnp.where(counts > 0, counts, 1))


class Pool(eqx.Module):
    totals: Float[Array, "Z K"]  # times a row's probabilities, the counts of its Dirichlet posterior
    pulls: Float[Array, "Z K"]
    stickiness: Float[Array, ""]

    @classmethod
    def blank(cls, probs: Float[Array | np.ndarray, "Z K K"]) -> Self:
        totals, pulls = (np.full(probs.shape[:-1], x, probs.dtype) for x in (_GIVEN_MOVES, _FIRST_PULL))
        return cls(totals, pulls, np.array(_FIRST_STICKINESS, probs.dtype))  # type: ignore[arg-type]

    def counts(self, even: Float[Array, "Z K K"]) -> Float[Array, "Z K K"]:
        """The prior's imaginary moves. `even` is zero where a move is forbidden."""
        staying = self.stickiness * jnp.eye(even.shape[-1], dtype=even.dtype)[None]
        return jnp.where(even > 0, even + self.pulls[:, None] + staying, 0)

    def updated(self, moves: Float[Array, "Z K K"], even: Float[Array, "Z K K"], scale: ArrayLike) -> Self:
        """Minka's fixed-point step, which cannot lower the evidence of `moves`."""
        prior = self.counts(even)
        after, before = stored(digamma(_beside_prior(prior + moves, prior).ravel())).reshape(
            2, *even.shape[:2], -1
        )
        rise = after - before
        drawn, offered = rise[..., :-1], jnp.where(even > 0, rise[..., -1:], 0)

        def step(now: Array, drawn: Array, offered: Array) -> Array:
            return (now * jnp.maximum(drawn, 0) + _SHAPE) / (offered + 1 / scale)

        pulls = step(self.pulls, row_sum(drawn, axis=1), row_sum(offered, axis=1))
        stickiness = step(self.stickiness, *(jnp.trace(x, axis1=1, axis2=2).sum() for x in (drawn, offered)))
        return type(self)(self.totals, pulls, stickiness)

    def resting_on(self, counts: Float[Array, "Z K K"]) -> Self:
        totals = row_sum(counts)
        return type(self)(
            jnp.where(totals > 0, totals, 1), jnp.asarray(self.pulls), jnp.asarray(self.stickiness)
        )

    def bound(
        self, probs: Float[Array, "Z K K"], even: Float[Array, "Z K K"], scale: ArrayLike
    ) -> tuple[Float[Array, "Z K K"], Float[Array, ""]]:
        """E[log of each move's probability], and the term that completes the variational bound."""
        counts = _beside_prior(probs * self.totals[..., None], self.counts(even))
        posterior, prior = counts.reshape(2, -1)
        expected = stored(digamma(posterior))
        log_gammas = stored(log_gamma(counts.ravel())).reshape(2, -1)
        terms = (log_gammas[0] - log_gammas[1] - (posterior - prior) * expected).reshape(counts.shape[1:])
        divergence = jnp.sum(terms[..., -1] - row_sum(terms[..., :-1]))

        # Relative to the mode, where a pull that no move uses comes to rest.
        relative = jnp.append(self.pulls, self.stickiness) / (_SHAPE * scale)
        log_prior = _SHAPE * jnp.sum(log(relative) + 1 - relative)
        expected = expected.reshape(terms.shape)
        return expected[..., :-1] - expected[..., -1:], log_prior - divergence

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return type(self)(self.totals[:, regimes], self.pulls[:, regimes], self.stickiness)
