"""The discrete filter, which never holds a state twice and draws nothing that it can sum over.

Each regime has a few weighted ages. At each row all spells that end are pooled into one newborn particle
per regime. To make room, the two lightest are merged: one of them, drawn by weight, gets both weights.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import (
    finite_log,
    fold_sum,
    is_log_zero,
    is_short_reduction,
    log_sum_exp,
    safe_log,
    softmax,
)
from jaxregime.kernels.execution import single_kernel
from jaxregime.kernels.particles.base import AbstractFilter, Cloud
from jaxregime.kernels.semi_markov.spells import Moves, Path, Rows, Spells, chosen

_UNUSED = 2**30  # the age in a slot that has no weight


def _log_total(x: Array, factors: Array | None = None) -> Array:
    """The log of the sum of `factors * exp(x)` over the last axis, for finite numbers."""
    if x.shape[-1] == 1 and factors is None:
        return x[..., 0]
    top = x.max(axis=-1)
    return top + jnp.log(((1 if factors is None else factors) * jnp.exp(x - top[..., None])).sum(axis=-1))


def _lightest(log_weights: Float[Array, "K N"]) -> tuple[Float[Array, "K 1"], Bool[Array, "K N"]]:
    least, slots = (
        log_weights.min(axis=1, keepdims=True),
        lax.broadcasted_iota(jnp.int32, log_weights.shape, 1),
    )
    return least, slots == jnp.where(log_weights == least, slots, slots.size).min(axis=1, keepdims=True)


def _make_room(
    ages: Int[Array, "K N"], log_weights: Float[Array, "K N"], uniform: Array, kept_age: Array | None
) -> tuple[Array, Array]:
    """Merge two particles of each regime, and move its last one into the slot that this frees."""
    least, is_least = _lightest(log_weights)
    second, is_second = _lightest(jnp.where(is_least, jnp.inf, log_weights))
    ratio = jnp.exp(least - second)
    least_wins = uniform[:, None] * (1 + ratio) < ratio
    if kept_age is not None:
        must_win, must_lose = (
            ((ages == kept_age[:, None]) & which).any(axis=1, keepdims=True)
            for which in (is_least, is_second)
        )
        least_wins = must_win | least_wins & ~must_lose
    log_weights = jnp.where(is_least | is_second, second + jnp.log(1 + ratio), log_weights)
    freed = jnp.where(least_wins, is_second, is_least)[:, :-1]
    return jnp.where(freed, ages[:, -1:], ages[:, :-1]), jnp.where(
        freed, log_weights[:, -1:], log_weights[:, :-1]
    )


def _move(log_moves: Moves, row: Rows, ages: Int[Array, "K N"], log_weights: Array) -> tuple[Array, Array]:
    """The particles a row later, with the newborn last."""
    stay, leave, jump = chosen(log_moves, row)
    index = jnp.minimum(ages, stay.shape[-1] - 1)[None]
    log_weights = log_weights[None] + (0 if row.driver is None else row.driver[..., None])
    stays, leaves = (
        log_weights + jnp.take_along_axis(table, index, axis=2, mode="promise_in_bounds")
        for table in (stay, leave)
    )
    top = leaves.max(axis=-1, keepdims=True)
    born = _log_total(
        (top + jump).reshape(-1, len(ages)).T, jnp.exp(leaves - top).sum(axis=-1).reshape(1, -1)
    )
    log_weights = jnp.column_stack([_log_total(jnp.moveaxis(stays, 0, -1)), born])
    return jnp.pad(ages + 1, ((0, 0), (0, 1))), log_weights


def _at_first_rows(spells: Spells, count: int, key: PRNGKeyArray, kept: Path | None) -> tuple[Array, Array]:
    """For each series, a systematic sample of each regime's ages, placed so as to hit a kept age."""
    (rows, regimes), dtype = spells.log_emission.shape, spells.log_initial.dtype
    cumulative = jnp.cumsum(jnp.pad(softmax(spells.log_initial), ((0, 0), (1, 0))), axis=1)
    cumulative, slots = (
        count * cumulative / jnp.maximum(cumulative[:, -1:], 0.5),
        jnp.arange(count, dtype=dtype),
    )
    starts = jnp.where(spells.first & spells.valid, jnp.arange(rows, dtype=jnp.int32), rows)
    next_start = lax.cummin(jnp.append(starts[1:], jnp.int32(rows)), reverse=True)

    def sample(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row = carry[0]
        offset = jax.random.uniform(jax.random.fold_in(key, row), (regimes,), dtype)
        if kept is not None:
            regime, age = kept.regimes[row], kept.ages[row]
            hit = cumulative[regime, age] + offset[regime] * (
                cumulative[regime, age + 1] - cumulative[regime, age]
            )
            offset = offset.at[regime].set(hit % 1)
        points = slots[None] + offset[:, None]
        ages = jnp.sum(cumulative[:, None, 1:-1] <= points[..., None], axis=-1, dtype=jnp.int32)
        if kept is not None:  # whatever the rounding
            ages = ages.at[regime, jnp.minimum(hit.astype(jnp.int32), count - 1)].set(age)
        repeat = (ages == jnp.roll(ages, 1, axis=1)) & (slots > 0)[None]
        copies = jnp.where(repeat, 0, jnp.sum(ages[:, None] == ages[..., None], axis=-1, dtype=dtype))
        log_weights = finite_log(safe_log(copies / count) + log_sum_exp(spells.log_initial)[:, None])
        return (
            next_start[row],
            carry[1].at[row].set(jnp.where(repeat, _UNUSED, ages)),
            carry[2].at[row].set(log_weights),
        )

    blank = jnp.zeros((rows, regimes, count), dtype)
    _, ages, log_weights = lax.while_loop(
        lambda carry: carry[0] < rows, sample, (jnp.int32(0), blank.astype(jnp.int32), blank)
    )
    return ages, log_weights


class DiscreteFilter(AbstractFilter):
    """`particles` is the number in each regime."""

    particles: int = eqx.field(default=8, static=True)

    def run(self, spells: Spells, key: PRNGKeyArray, kept: Path | None) -> tuple[Float[Array, " T"], Cloud]:
        (count, regimes), (start_key, merge_key) = spells.log_emission.shape, jax.random.split(key)
        rows = spells.rows
        rows = rows._replace(emission=finite_log(rows.emission), driver=jax.tree.map(finite_log, rows.driver))
        uniforms = jax.random.uniform(merge_key, (count, regimes), rows.emission.dtype)
        kept_ages = None
        if kept is not None:
            kept_ages = jnp.where(kept.regimes[:, None] == jnp.arange(regimes)[None], kept.ages[:, None], -1)
            kept_ages = jnp.roll(kept_ages, -1, axis=0)

        def loop(log_weights: Array, ages: Array, log_moves: Moves, given: tuple) -> tuple:
            def step(carry: tuple[Array, Array], given: tuple) -> tuple[tuple, tuple]:
                row, fresh, uniform, kept_age = given
                ages, log_weights = (jnp.where(row.restart, *pair) for pair in zip(fresh, carry, strict=True))
                log_weights = log_weights + row.emission[:, None]
                top = log_weights.max(axis=1).max()
                following = _make_room(
                    *_move(log_moves, row, ages, finite_log(log_weights - top)), uniform, kept_age
                )
                return following, (ages, log_weights, top)

            return lax.scan(step, (ages, log_weights), given)[1]

        fresh = _at_first_rows(spells, self.particles, start_key, kept)
        arrays = (fresh[0][0], jax.tree.map(finite_log, spells.log_moves), (rows, fresh, uniforms, kept_ages))
        sources = regimes * (1 if rows.driver is None else rows.driver.shape[1])
        longest = max(sources, self.particles + 1)
        if is_short_reduction(longest, sources * longest):
            loop = functools.partial(single_kernel, loop, states=regimes, steps=count)
        ages, log_weights, top = loop(fresh[1][0], *arrays)
        ages, log_weights = ages.reshape(count, -1), log_weights.reshape(count, -1)
        # Each row was scaled by its heaviest particle, so the next one starts from this total weight.
        log_mass = jnp.log(fold_sum(jnp.exp(log_weights - top[:, None])))
        terms = top + log_mass - jnp.where(rows.restart, 0, jnp.roll(log_mass, 1))
        owners = jnp.repeat(jnp.arange(regimes, dtype=jnp.int32), self.particles)[None]
        return jnp.where(is_log_zero(terms), -jnp.inf, terms), Cloud(owners, ages, log_weights)
