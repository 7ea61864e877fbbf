"""Forward-backward in log space: exact for any input and differentiable to any order, but slow."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import finite_log, is_log_zero
from jaxregime.kernels.chain import Chain, Filtered, Smoothed, pick


def forward(chain: Chain) -> tuple[Float[Array, " T"], Float[Array, "T K"]]:
    """Each row's log predictive density and log filtered probabilities."""
    log_transition = finite_log(chain.log_transition)

    def step(log_predicted: Array, row: tuple) -> tuple[Array, tuple]:
        log_evidence, restart, choice = row
        log_joint = jnp.where(restart, 0, log_predicted) + log_evidence
        log_filtered = finite_log(jax.nn.log_softmax(log_joint))
        log_next = jax.nn.logsumexp(log_filtered[:, None] + pick(log_transition, choice), axis=0)
        return log_next, (jax.nn.logsumexp(log_joint), log_filtered)

    rows = (finite_log(chain.log_evidence), chain.restarts, chain.picks)
    _, (log_predictive, log_filtered) = lax.scan(step, jnp.zeros_like(chain.log_initial), rows)
    log_predictive = jnp.where(is_log_zero(log_predictive), -jnp.inf, log_predictive)
    return jnp.where(chain.valid, log_predictive, 0), log_filtered


def run_filter(chain: Chain) -> Filtered:
    log_predictive, log_filtered = forward(chain)
    return Filtered(log_predictive.sum(), log_predictive, jnp.exp(log_filtered))


def run_smoother(chain: Chain) -> Smoothed:
    log_predictive, log_filtered = forward(chain)
    log_transition = finite_log(chain.log_transition)

    def step(carry: tuple[Array, Array], row: tuple) -> tuple[tuple[Array, Array], Array]:
        (smoothed_next, sums), (log_now, end, choice) = carry, row
        origin_given_next = jax.nn.softmax(log_now[:, None] + pick(log_transition, choice), axis=0)
        pair = jnp.where(end, 0, origin_given_next * smoothed_next[None])
        smoothed = jnp.where(end, jnp.exp(log_now), pair.sum(axis=1))
        smoothed = smoothed / smoothed.sum()  # rounding would otherwise build up over a long series

        # Kahan's summation, for the same reason.
        where = ... if choice is None else choice
        moves, lost = jnp.unstack(sums[where], axis=-1)
        added = moves + (pair + lost)
        return (
            smoothed,
            sums.at[where].set(jnp.stack([added, (pair + lost) - (added - moves)], -1)),
        ), smoothed

    start = (jnp.zeros_like(chain.log_initial), jnp.zeros((*log_transition.shape, 2), log_transition.dtype))
    (_, sums), smoothed = lax.scan(step, start, (log_filtered, chain.ends, chain.picks), reverse=True)
    smoothed = jnp.where(chain.valid[:, None], smoothed, 0)
    return Smoothed(log_predictive.sum(), jnp.exp(log_filtered), smoothed, sums[..., 0])
