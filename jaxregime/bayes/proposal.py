"""A Metropolis proposal that learns the posterior's shape, window by window, during warm-up.

It is a random walk or a fresh draw from a Student-t fit. Where that fit is good, most moves are fresh draws,
and successive states are nearly independent.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import row_sum

_WINDOW_ENDS = (0.03, 0.06, 0.1, 0.16, 0.25, 0.4, 0.6, 1.0)  # as shares of the warm-up
_SETTLED = 0.16  # from here the scale stays near theory's, as noise alone may hold acceptance down
_SETTLED_LOG_SCALES = (-0.9, 0.7)
_WALK_ACCEPTANCE = 0.2
_DEGREES = 7
_FRESH_SHARES = (0.1, 0.9)


class Move(NamedTuple):
    to: Float[Array, " P"]
    log_ratio: Float[Array, ""]  # of the chance to propose the way back, to that of the way there
    fresh: Bool[Array, ""]


class _Window(NamedTuple):
    steps: Float[Array, ""]
    accepted: Float[Array, ""]
    fresh_steps: Float[Array, ""]
    fresh_accepted: Float[Array, ""]
    mean: Float[Array, " P"]
    scatter: Float[Array, "P P"]


class Proposal(NamedTuple):
    mean: Float[Array, " P"]
    factor: Float[Array, "P P"]  # the covariance's Cholesky factor
    log_scale: Float[Array, ""]  # of the walk, relative to the best for a normal target
    fresh_share: Float[Array, ""]
    window: _Window

    @classmethod
    def around(
        cls, mean: Float[Array, " P"], factor: Float[Array, "P P"], fresh_share: float | Array = 0.0
    ) -> "Proposal":
        zero = jnp.zeros((), mean.dtype)
        window = _Window(zero, zero, zero, zero, mean, jnp.zeros_like(factor))
        return cls(mean, factor, zero, jnp.clip(zero + fresh_share, *_FRESH_SHARES), window)

    def draw(self, key: PRNGKeyArray, now: Float[Array, " P"]) -> Move:
        size = len(now)
        noise, extra, coin = jnp.split(
            jax.random.normal(key, (size + _DEGREES + 1,), now.dtype), [size, size + _DEGREES]
        )
        fresh = jax.scipy.special.ndtr(coin[0]) < self.fresh_share
        stretch = jnp.where(fresh, jnp.mean(extra**2) ** -0.5, jnp.exp(self.log_scale) * 2.38 / size**0.5)
        to = jnp.where(fresh, self.mean, now) + row_sum(self.factor * (stretch * noise)[None])
        back = solve_triangular(self.factor, now - self.mean, lower=True)
        there, here = (jnp.log(_DEGREES + jnp.sum(white**2)) for white in (stretch * noise, back))
        return Move(to, jnp.where(fresh, (_DEGREES + size) / 2 * (there - here), 0), fresh)

    def adapt(
        self, now: Array, fresh: Array, acceptance: Array, step: Int[Array, ""], warmup: Array
    ) -> "Proposal":
        """Learn from step number `step`, which counts from one and ended at `now`."""
        old, change = self.window, now - self.window.mean
        mean = old.mean + change / (old.steps + 1)
        window = _Window(
            old.steps + 1,
            old.accepted + acceptance,
            old.fresh_steps + fresh,
            old.fresh_accepted + fresh * acceptance,
            mean,
            old.scatter + jnp.outer(change, now - mean),
        )
        gain = jnp.where(fresh, 0, 2 / jnp.sqrt(4 + window.steps - window.fresh_steps))
        log_scale = self.log_scale + gain * (acceptance - _WALK_ACCEPTANCE)
        log_scale = jnp.where(step > _SETTLED * warmup, jnp.clip(log_scale, *_SETTLED_LOG_SCALES), log_scale)
        learnt = self._replace(log_scale=log_scale, window=window)
        ends = jnp.round(np.array(_WINDOW_ENDS) * warmup)
        return jax.lax.cond((step == ends).any(), Proposal._refitted, lambda same: same, learnt)

    def _refitted(self) -> "Proposal":
        """The window's covariance. The walk's own counts as one accepted move for each parameter."""
        window, size = self.window, len(self.mean)
        walk = jnp.exp(2 * self.log_scale) * row_sum(self.factor[:, None] * self.factor[None])
        covariance = (window.accepted * window.scatter / window.steps + size * walk) / (
            window.accepted + size
        )
        factor = jnp.linalg.cholesky(covariance)
        factor = jnp.where(jnp.isfinite(factor).all(), factor, self.factor)
        return Proposal.around(window.mean, factor, 3 * window.fresh_accepted / (window.fresh_steps + 1))
