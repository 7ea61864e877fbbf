"""What the filters share: their interface, and drawing a path backwards through the particles."""

import abc
import functools
from typing import NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level, fold_sum, is_short_reduction, softmax
from jaxregime.kernels.chain import Filtered
from jaxregime.kernels.execution import in_turn_on_cpu, single_kernel
from jaxregime.kernels.semi_markov.spells import Moves, Path, Spells, log_moves_from, with_true_ages

MOST_PARTICLE_ROWS = 2 * 10**8


class Cloud(NamedTuple):
    """Weighted particles for p(regime, age | the rows up to t). Weights need not be normalised."""

    regimes: Int[Array, "#T M"]
    ages: Int[Array, "T M"]
    log_weights: Float[Array, "T M"]


class Estimate(NamedTuple):
    log_likelihood: Float[Array, ""]  # the log of an unbiased estimate
    path: Path


class AbstractFilter(eqx.Module):
    particles: eqx.AbstractVar[int]

    def __check_init__(self) -> None:
        if not isinstance(self.particles, int) or self.particles < 2:
            raise ValueError(f"particles must be a whole number of at least 2; got {self.particles!r}.")

    @abc.abstractmethod
    def run(self, spells: Spells, key: PRNGKeyArray, kept: Path | None) -> tuple[Float[Array, " T"], Cloud]:
        """Each row's log predictive density, and the particles. With `kept`, that path always survives."""

    def filter_regimes(self, spells: Spells, key: PRNGKeyArray) -> Filtered:
        """The run from which a call with this key draws its path."""
        log_predictive, cloud = self.run(spells, jax.random.split(key)[0], None)
        log_predictive = jnp.where(spells.valid, log_predictive, 0)
        owned = cloud.regimes[:, None] == jnp.arange(len(spells.log_initial))[None, :, None]
        filtered = fold_sum(jnp.where(owned, softmax(cloud.log_weights)[:, None], 0))
        return Filtered(log_predictive.sum(), log_predictive, filtered)

    def __call__(self, spells: Spells, key: PRNGKeyArray, kept: Path | None = None) -> Estimate:
        if (size := self.particles * spells.log_emission.size) > MOST_PARTICLE_ROWS:
            raise ValueError(
                f"Rows times regimes times particles is {size:,}, past the limit of {MOST_PARTICLE_ROWS:,}."
            )

        @jax.custom_jvp
        @in_turn_on_cpu
        def estimate(spells: Spells, key: PRNGKeyArray, kept: Path | None) -> Estimate:
            filter_key, path_key = jax.random.split(key)
            log_predictive, cloud = self.run(spells, filter_key, kept)
            total = jnp.where(spells.valid, log_predictive, 0).sum()
            return Estimate(total, _draw_path(spells, cloud, path_key))

        @estimate.defjvp
        def refuse(*_: object) -> NoReturn:
            raise TypeError(
                "A particle filter's likelihood is noisy and has no gradient, so NUTS and SVI would be wrong "
                "on it. Sample with jaxregime.bayes.PMMH, or use the exact likelihood."
            )

        return estimate(spells, key, kept)


def _draw_path(spells: Spells, cloud: Cloud, key: PRNGKeyArray) -> Path:
    """A particle's age says where its spell began, so there is one draw for each spell."""
    rows = spells.rows
    number = jnp.arange(len(rows.end), dtype=jnp.int32)
    uniforms = jax.random.uniform(key, number.shape, cloud.log_weights.dtype)
    last = jnp.max(jnp.where(rows.valid, number, 0))

    def loop(uniforms: Array, last: Array, log_moves: Moves, arrays: tuple) -> Array:
        def earlier_spell(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            end, following, marks = carry
            row, cloud, position = jax.tree.map(lambda x: x[jnp.minimum(end, len(x) - 1)], arrays)
            log_jump = log_moves_from(log_moves, row, cloud.regimes, cloud.ages)[1][:, following]
            picked = draw_level(uniforms[end], softmax(cloud.log_weights + jnp.where(row.end, 0, log_jump)))
            regime, age = cloud.regimes[picked], cloud.ages[picked]
            began = end - jnp.minimum(age, position)
            mark = jnp.stack([regime, age - (end - began)])
            return began - 1, regime, lax.dynamic_update_index_in_dim(marks, mark, began, 0)

        blank = jnp.full((len(uniforms), 2), -1, jnp.int32)
        return lax.while_loop(lambda carry: carry[0] >= 0, earlier_spell, (last, jnp.int32(0), blank))[2]

    size, regimes = cloud.ages.shape[1], len(spells.log_initial)
    if is_short_reduction(size, size * spells.log_moves.jump[..., 0].size):
        loop = functools.partial(single_kernel, loop, states=regimes, steps=len(number))
    marks = loop(uniforms, last, spells.log_moves, (rows, cloud, spells.positions))
    began = lax.cummax(jnp.where(marks[:, 0] >= 0, number, 0))
    return with_true_ages(Path(*marks[began].T), rows.restart)
