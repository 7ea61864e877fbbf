"""From a law of durations to the chance of leaving at each age, precisely, however far out in its tails."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxregime.kernels.execution import stored
from jaxregime.kernels.special import log1p


def _running_total(x: Float[Array, "N K"]) -> Float[Array, "N K"]:
    """The sum of the entries before each. On a CPU a loop beats `cumsum`, and compiles faster."""
    return lax.scan(lambda total, term: (total + term, total), jnp.zeros_like(x[0]), x)[1]


def count_log_odds(
    log_p0: Float[Array, " K"], spread: Float[Array, " K"], mean: Float[Array, " K"], ages: int
) -> Float[Array, "K D"]:
    """For a count X with p(n + 1) / p(n) = mean (1 + spread n) / ((1 + spread mean) (n + 1)).

    That covers the Poisson and the negative binomial. The odds of staying, P(X > n) / p(n), follow from those
    at n + 1, so the recursion starts well past the ages wanted, where its first error dies out.
    """
    far, limits = ages + ages // 4 + 64, jnp.finfo(mean.dtype)
    n = jnp.arange(far, dtype=mean.dtype)[:, None]
    log_ratio = stored(jnp.log((mean / (1 + spread * mean))[None] * (1 + spread[None] * n) / (n + 1)))
    log_p = log_p0[None] + _running_total(log_ratio)

    # Far out the tail is nearly geometric. Where much mass is left, its complement is precise instead.
    log_geometric = log_ratio[-1] - jnp.log(-jnp.expm1(jnp.minimum(log_ratio[-1], -limits.eps)))
    heavy = (log_ratio[-1] >= 0) | (log_p[-1] + log_geometric > jnp.log(min(1e6 * limits.eps, 0.01)))
    p = jnp.exp(log_p)
    left = jnp.maximum(1 - p.sum(axis=0), limits.eps)

    def younger(log_odds: Array, log_ratio: Array) -> tuple[Array, Array]:
        return (log_ratio + jax.nn.softplus(log_odds),) * 2

    last = jnp.where(heavy, jnp.log(left) - log_p[-1], log_geometric)
    log_staying = lax.scan(younger, last, log_ratio[:-1], reverse=True)[1]

    # The lumped age's odds of staying are the mean number of rows that follow it.
    oldest = ages - 1
    log_survival = _running_total(-jax.nn.softplus(-log_staying[oldest:]))
    log_at_oldest = log_p[oldest] + jax.nn.softplus(log_staying[oldest])
    by_complement = jnp.maximum(mean - jnp.sum(n * p, axis=0) - (far - 2) * left + p[-1], left)
    log_rest = jnp.where(
        heavy,
        jnp.log(by_complement) - log_at_oldest,
        log_survival[-1]
        + log_staying[-1]
        - jax.nn.softplus(log_staying[-1])
        + jax.nn.softplus(log_geometric),
    )
    lumped = jax.nn.logsumexp(jnp.concatenate([log_survival[1:], log_rest[None]]), axis=0)
    return -jnp.concatenate([log_staying[:oldest], lumped[None]]).T


def log_hazards(log_odds: Array) -> tuple[Array, Array]:
    """The log chances of staying and of leaving, with finite derivatives where one is certain."""
    finite = jnp.where(jnp.isinf(log_odds), 0, log_odds)
    shared = stored(log1p(jnp.exp(jnp.where(finite > 0, -finite, finite))))
    shared = jnp.where(jnp.isinf(log_odds), 0, shared)
    return jnp.where(log_odds > 0, -log_odds, 0) - shared, jnp.where(log_odds > 0, 0, log_odds) - shared


def log_occupancy(log_odds: Float[Array, "K D"]) -> Float[Array, "K D"]:
    """The log of the rows that a spell spends at each age, on average."""
    log_stay, log_leave = log_hazards(log_odds)
    return _running_total(log_stay.T).T.at[:, -1].add(-log_leave[:, -1])
