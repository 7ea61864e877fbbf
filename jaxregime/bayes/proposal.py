"""A Metropolis proposal that learns the posterior's shape during warm-up.

It first moves one coordinate at a time, to find each one's scale. After that it is a random walk or a fresh
draw from a Student-t, both refitted window by window. Where the fit is good, most moves are fresh draws, and
successive states are nearly independent.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxregime.kernels.arithmetic import row_sum

_SCALING = 0.25  # the share of the warm-up that moves one coordinate at a time
_WINDOW_ENDS = (0.35, 0.5, 0.7, 1.0)
_BEST_STEP = 2.38  # in standard deviations, over the root of the dimension (Gelman, Roberts and Gilks, 1996)
_COORDINATE_ACCEPTANCE, _WALK_ACCEPTANCE = 0.4, 0.2
_LOG_SCALES = (-1.5, 0.7)  # bounded, since noise alone may hold the acceptance down
_DEGREES, _WIDENING = 12, 1.12
_FRESH_SHARES = (0.1, 0.95)
_FRESH_PER_ACCEPTED = 4  # an accepted fresh draw is worth several steps of the walk


class Move(NamedTuple):
    to: Float[Array, " P"]
    log_ratio: Float[Array, ""]  # of the chance to propose the way back, to that of the way there
    fresh: Bool[Array, ""]


class _Window(NamedTuple):
    tried: Float[Array, " 2"]  # steps of the walk, and fresh draws
    accepted: Float[Array, " 2"]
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
    ) -> Self:
        zeros = jnp.zeros(2, mean.dtype)
        window = _Window(zeros, zeros, mean, jnp.zeros_like(factor))
        return cls(mean, factor, zeros[0], jnp.clip(zeros[0] + fresh_share, *_FRESH_SHARES), window)

    def draw(self, key: PRNGKeyArray, now: Float[Array, " P"], step: Array, warmup: Array) -> Move:
        """The move for step number `step`, which counts from one."""
        size, scaling = len(now), step <= _SCALING * warmup
        noise, extra, coin = jnp.split(
            jax.random.normal(key, (size + _DEGREES + 1,), now.dtype), [size, size + _DEGREES]
        )
        fresh = (ndtr(coin[0]) < self.fresh_share) & ~scaling
        walk = _BEST_STEP * jnp.where(scaling, _coordinate(step, size), jnp.exp(self.log_scale) / size**0.5)
        white = noise * jnp.where(fresh, _WIDENING / jnp.sqrt(jnp.mean(extra**2)), walk)
        back = solve_triangular(self.factor, now - self.mean, lower=True)
        there, here = (jnp.log(_DEGREES * _WIDENING**2 + jnp.sum(x**2)) for x in (white, back))
        to = jnp.where(fresh, self.mean, now) + row_sum(self.factor * white[None])
        return Move(to, jnp.where(fresh, (_DEGREES + size) / 2 * (there - here), 0), fresh)

    def adapt(self, now: Array, fresh: Array, acceptance: Array, step: Array, warmup: Array) -> "Proposal":
        """Learn from a step that ended at `now`. After warm-up nothing changes."""
        size = len(now)

        def scaled() -> Proposal:
            # Noise alone lowers the acceptance, so the target is a share of that of a move that stays put.
            sweeps, moved = 1 + step.astype(now.dtype) / (size + 1), _coordinate(step, size)
            change = jnp.where(moved.any(), moved, -_COORDINATE_ACCEPTANCE) * 2 * acceptance / sweeps**0.6
            mean = self.mean + (now - self.mean) * jnp.minimum(4 / (sweeps * size), 1)
            return Proposal.around(mean, self.factor * jnp.exp(change)[None], 0.5)

        def tallied() -> Proposal:
            old, change, kind = self.window, now - self.window.mean, jnp.stack([~fresh, fresh])
            mean = old.mean + change / (old.tried.sum() + 1)
            scatter = old.scatter + jnp.outer(change, now - mean)
            window = _Window(old.tried + kind, old.accepted + kind * acceptance, mean, scatter)
            log_scale = self.log_scale + ~fresh * (acceptance - _WALK_ACCEPTANCE) / jnp.sqrt(
                1 + window.tried[0]
            )
            return self._replace(log_scale=jnp.clip(log_scale, *_LOG_SCALES), window=window)

        ends = (step == jnp.round(np.array(_WINDOW_ENDS) * warmup)).any()
        phase = jnp.select([step > warmup, step <= _SCALING * warmup, ends], [0, 1, 2], 3)
        return jax.lax.switch(phase, [lambda: self, scaled, lambda: tallied()._refitted(), tallied])

    def _refitted(self) -> "Proposal":
        """Pool the window with the last fit, by how many independent draws each is worth."""
        (tried, accepted, mean, scatter), size = self.window, len(self.mean)
        worth = accepted[0] / size + accepted[1] / 2
        weight, shift = worth / (worth + size), mean - self.mean
        before = row_sum(self.factor[:, None] * self.factor[None])
        covariance = (
            weight * (scatter / tried.sum() + (1 - weight) * jnp.outer(shift, shift)) + (1 - weight) * before
        )
        factor = jnp.linalg.cholesky(covariance)
        factor = jnp.where(jnp.isfinite(factor).all(), factor, self.factor)
        return Proposal.around(
            self.mean + weight * shift, factor, _FRESH_PER_ACCEPTED * accepted[1] / (tried[1] + 1)
        )


def _coordinate(step: Array, size: int) -> Bool[Array, " P"]:
    """Each in turn, and then none."""
    return jnp.arange(size) == step % (size + 1)
