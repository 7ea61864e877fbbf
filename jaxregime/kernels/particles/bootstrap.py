"""The bootstrap filter: particles move as the model says, and are weighed by each row."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level, invert_cumulative, log_sum_exp, softmax
from jaxregime.kernels.particles.base import AbstractFilter, Cloud
from jaxregime.kernels.semi_markov.spells import Path, Rows, Spells, log_moves_from


def _systematic(weights: Float[Array, " N"], uniform: Float[Array, ""]) -> Int[Array, " N"]:
    """Ancestors, in linear time: each particle marks the slot at which its copies end."""
    cumulative = jnp.cumsum(weights)
    ends = jnp.ceil(len(weights) * cumulative / cumulative[-1] - uniform).astype(jnp.int32)
    return jnp.cumsum(jnp.zeros_like(ends).at[ends[:-1]].add(1, mode="drop"), dtype=jnp.int32)


class BootstrapFilter(AbstractFilter):
    """It resamples when the effective share of particles falls below `resample_below`: 0 never, 1 always.

    A run that keeps a path always resamples, independently for each particle.
    """

    particles: int = eqx.field(default=512, static=True)
    resample_below: float = eqx.field(default=0.5, static=True)

    def run(self, spells: Spells, key: PRNGKeyArray, kept: Path | None) -> tuple[Float[Array, " T"], Cloud]:
        count, dtype = self.particles, spells.log_initial.dtype
        initial = jnp.cumsum(jnp.exp(spells.log_initial).ravel())
        even = jnp.full(count, -jnp.log(count), dtype)

        def start(uniforms: Array) -> Cloud:
            return Cloud(*jnp.divmod(invert_cumulative(initial, uniforms[1:]), spells.ages), even)

        def resampled(cloud: Cloud, weights: Array, uniform: Array, key: PRNGKeyArray) -> Cloud:
            if kept is None:
                ancestors = _systematic(weights, uniform)
            else:
                ancestors = invert_cumulative(jnp.cumsum(weights), jax.random.uniform(key, (count,), dtype))
            return Cloud(cloud.regimes[ancestors], cloud.ages[ancestors], even)

        def move(cloud: Cloud, row: Rows, uniforms: Array, key: PRNGKeyArray) -> Cloud:
            weights = softmax(cloud.log_weights)
            uneven = (count * self.resample_below * jnp.sum(weights**2) > 1) | (kept is not None)
            regimes, ages, log_weights = lax.cond(
                uneven & (weights.sum() > 0), resampled, lambda *_: cloud, cloud, weights, uniforms[0], key
            )
            stay, jump = log_moves_from(spells.log_moves, row, regimes, ages)
            level = draw_level(uniforms[1:], jnp.exp(jnp.column_stack([stay, jump])))
            return Cloud(
                jnp.where(level == 0, regimes, level - 1), jnp.where(level == 0, ages + 1, 0), log_weights
            )

        def step(cloud: Cloud, given: tuple) -> tuple[Cloud, tuple[Array, Cloud]]:
            before, row, keys, state = given
            uniforms = jax.random.uniform(keys[0], (count + 1,), dtype)
            regimes, ages, log_weights = lax.cond(
                row.restart, lambda: start(uniforms), lambda: move(cloud, before, uniforms, keys[1])
            )
            if state is not None:
                regimes, ages = regimes.at[0].set(state.regimes), ages.at[0].set(state.ages)
            log_weights += row.emission[regimes]
            log_mass = log_sum_exp(log_weights)
            cloud = Cloud(regimes, ages, log_weights - jnp.where(log_mass > -jnp.inf, log_mass, 0))
            return cloud, (log_mass, cloud)

        rows = spells.rows
        before = jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), rows)
        keys = jax.random.split(key, (len(rows.end), 2))
        return lax.scan(step, start(jnp.zeros(count + 1, dtype)), (before, rows, keys, kept))[1]
