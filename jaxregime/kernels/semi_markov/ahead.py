"""What follows a row, given the rows up to it.

The first move knows the row's Z. Later ones average over the Z that each regime emits.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import finite_log, fold_sum, log_sum_exp, normalise, row_sum, take_rows
from jaxregime.kernels.semi_markov import forward
from jaxregime.kernels.semi_markov.forward import SCALED, Arithmetic, Block, Summary
from jaxregime.kernels.semi_markov.smoothing import in_either_arithmetic
from jaxregime.kernels.semi_markov.spells import Moves, Path, Rows, Spells, log_moves_from

_ENDLESS = 2**30  # rows; a quantile beyond this is infinite


def _move(log_moves: Moves, states: Float[Array, "K D"], row: Rows) -> forward.Flows:
    """Of `row`, only what drives the move is read."""
    moves, driver = jax.tree.map(jnp.exp, (log_moves, row.driver))
    return forward.flows(SCALED, moves, states, jnp.ones_like(states[:, 0]), row._replace(driver=driver))


def _next_states(arithmetic: Arithmetic, spells: Spells, origins: Array) -> tuple[Summary, Array]:
    def visit(picked: Array, number: Array, block: Block) -> tuple[Array, None]:
        owner, position = jnp.divmod(origins, len(block.mass))
        return jnp.where((owner == number)[:, None, None], block.filtered(arithmetic)[position], picked), None

    nothing = jnp.zeros((len(origins), *spells.log_initial.shape), spells.log_initial.dtype)
    summary, filtered, _ = forward.run_forward(spells, forward.prepare(spells, arithmetic), visit, nothing)
    rows = jax.tree.map(lambda x: x[origins], spells.rows)
    return summary, jax.vmap(lambda *given: _move(spells.log_moves, *given).following)(filtered, rows)


def next_states(spells: Spells, origins: Int[Array, " O"]) -> tuple[Summary, Float[Array, "O K D"]]:
    """P(regime, age) on the row after each origin."""
    return in_either_arithmetic(_next_states)(spells, origins)


def regimes_ahead(
    log_moves: Moves, log_levels: Float[Array, "Z K"] | None, states: Float[Array, "K D"], steps: int
) -> tuple[Float[Array, "H K"], Float[Array, ""]]:
    """P(regime) at each step, from the first's, and the doubt. Without levels, each step has its moves."""

    def step(states: Array, number: Array) -> tuple[Array, tuple[Array, Array]]:
        regimes, choice = fold_sum(states), jnp.minimum(number, len(log_moves.jump) - 1)
        row = Rows(regimes, number, number, number, choice if log_levels is None else None, log_levels)
        return _move(log_moves, states / row_sum(regimes), row).following, (normalise(regimes), states[:, -1])

    regimes, oldest = lax.scan(step, states, jnp.arange(steps, dtype=jnp.int32))[1]
    return regimes, lax.stop_gradient(row_sum(oldest.sum(axis=0) * log_moves.drift))


class Wait(NamedTuple):
    """How much longer spells go on. `weights`, [B, K, D], are the chances of staying once, by present age."""

    log_stay: Float[Array, "K D"]

    @classmethod
    def of(cls, log_moves: Moves) -> "Wait":
        """From the log chances of each level of Z and of each move together."""
        log_stay = log_moves.stay
        # Rounding must not make an unending spell end, or grow.
        ending = (log_moves.leave > -jnp.inf).any(axis=0)
        return cls(jnp.where(ending, jnp.clip(log_sum_exp(jnp.moveaxis(log_stay, 0, -1)), -1e3, 0), 0))

    def _log_reach(self, ages: Int[Array, "*shape"]) -> Float[Array, "*shape K"]:
        oldest = self.log_stay.shape[1] - 1
        explicit = jnp.cumsum(jnp.pad(self.log_stay[:, :-1].T, ((1, 0), (0, 0))), axis=0)
        beyond = jnp.maximum(ages - oldest, 0)[..., None].astype(explicit.dtype)
        last = jnp.expand_dims(self.log_stay[:, -1], range(ages.ndim))
        return take_rows(explicit, jnp.minimum(ages, oldest)) + beyond * last

    def outlasts(self, weights: Array, more: Int[Array, "B #D"]) -> Float[Array, "B K"]:
        """The chance of each regime with over `more` rows to go."""
        ages = jnp.arange(1, self.log_stay.shape[1] + 1, dtype=more.dtype)[None]
        return fold_sum(weights * jnp.exp(self._log_reach(ages + more) - self._log_reach(ages)).mT)

    def mean(self, weights: Array) -> Float[Array, " B"]:
        def younger(rows: Array, log_stay: Array) -> tuple[Array, Array]:
            return 1 + jnp.exp(log_stay) * rows, rows

        ending = self.log_stay[:, -1] < 0
        oldest = -1 / jnp.expm1(jnp.where(ending, self.log_stay[:, -1], -1))
        rows = lax.scan(younger, oldest, self.log_stay.T, reverse=True)[1].T
        endless = row_sum(jnp.where(ending[None], 0, fold_sum(weights))) > 0
        return jnp.where(endless, jnp.inf, row_sum(fold_sum(weights * rows[None])))

    def quantile(self, weights: Array, level: Float[Array, " #B"]) -> Float[Array, " B"]:
        """By bisection, below Markov's bound."""

        def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            enough = row_sum(self.outlasts(weights, middle[:, None])) <= 1 - level
            return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

        high = jnp.fmin(self.mean(weights) / (1 - level) + 1, _ENDLESS).astype(jnp.int32)
        rows, _ = lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), halve, (0 * high, high))
        return jnp.where(rows == _ENDLESS, jnp.inf, rows.astype(weights.dtype))

    def draw(
        self, regimes: Int[Array, " B"], ages: Int[Array, " B"], log_chance: Array
    ) -> Float[Array, " B"]:
        """The fewest stays, from these states, that together are no likelier than `log_chance`."""
        oldest = self.log_stay.shape[1] - 1
        reach = self._log_reach(jnp.arange(oldest + 1))
        goal = self._log_reach(ages)[jnp.arange(len(regimes)), regimes] + log_chance

        def bisect(passed: Array, stride: Array) -> tuple[Array, None]:
            age = passed + stride - 1
            return passed + stride * (
                (age <= oldest) & (reach[jnp.minimum(age, oldest), regimes] > goal)
            ), None

        strides = 2 ** jnp.arange((oldest + 1).bit_length(), dtype=ages.dtype)
        within = lax.scan(bisect, 0 * ages, strides, reverse=True)[0]
        beyond = oldest + jnp.ceil((reach[-1, regimes] - goal) / jnp.abs(self.log_stay[regimes, -1]))
        return jnp.maximum(jnp.where(within > oldest, beyond, within) - ages, 0)


def _first_spell(wait: Wait, log_initial: Float[Array, "K D"]) -> Float[Array, "K D"]:
    """The log chance that a spell of unknown age stays, by how long the series has run."""
    at_least = lax.cumlogsumexp(finite_log(log_initial), axis=1, reverse=True)
    log_stay = jnp.column_stack([jnp.clip(jnp.diff(at_least), -1e3, 0), wait.log_stay[:, -1]])
    return jnp.where(wait.log_stay[:, -1:] < 0, log_stay, 0)


def remaining_on_path(
    spells: Spells, wait: Wait, path: Path, key: PRNGKeyArray, ignore_first_age: bool
) -> Float[Array, " T"]:
    """With `ignore_first_age`, a spell that spans its series goes on as one of unknown age would."""
    rows, (regimes, ages) = spells.rows, path
    number = jnp.arange(len(regimes), dtype=jnp.int32)
    log_stay = jax.vmap(functools.partial(log_moves_from, spells.log_moves))(rows, regimes, ages)[0]
    if ignore_first_age:  # its age on the path may be a lumped one
        position = spells.positions
        first = rows.end & rows.valid & (ages >= position)
        by_position = lax.cond(
            first.any(), _first_spell, lambda wait, _: wait.log_stay, wait, spells.log_initial
        )
        wait = Wait(jnp.vstack([wait.log_stay, by_position]))
        log_stay = jnp.where(first, by_position[regimes, jnp.minimum(position, spells.ages - 1)], log_stay)
        regimes, ages = regimes + first * len(by_position), jnp.where(first, position, ages)
    log_chance = -jax.random.exponential(key, number.shape, log_stay.dtype) - log_stay
    more = jnp.where(rows.end & (log_chance < 0), wait.draw(regimes, ages + 1, log_chance), 0)
    last = rows.end | (path.regimes != jnp.roll(path.regimes, -1))
    ending = lax.cummin(jnp.where(last, number, len(number)), reverse=True)
    return ending - number + more[ending]


class Remaining(NamedTuple):
    """How many more rows the spell lasts. That is zero on its last row, and infinite if it never ends."""

    mean: Float[Array, " T"]
    quantiles: Float[Array, "T Q"]
    probs: Float[Array, "T R"]  # of 0, 1, ..., R - 1 more rows


def staying(spells: Spells, states: Float[Array, "B K D"], rows: Rows) -> Float[Array, "B K D"]:
    """The weights that `Wait` takes."""
    return row_sum(jax.vmap(lambda *row: _move(spells.log_moves, *row).stays)(states, rows), axis=1)


def _remaining(
    steps: int, arithmetic: Arithmetic, spells: Spells, wait: Wait, levels: Array
) -> tuple[Summary, Remaining]:
    recursion = forward.prepare(spells, arithmetic)
    blocks = jax.tree.map(recursion.to_blocks, spells.rows)
    to_oldest = jnp.maximum(spells.ages - 2 - jnp.arange(spells.ages, dtype=jnp.int32), 0)[None]

    def visit(doubt: Array, number: Array, block: Block) -> tuple[Array, Remaining]:
        weights = staying(spells, block.filtered(arithmetic), jax.tree.map(lambda x: x[number], blocks))
        quantiles = lax.map(lambda level: wait.quantile(lax.stop_gradient(weights), level[None]), levels)
        more = jnp.arange(steps, dtype=jnp.int32)[:, None, None]
        longer = lax.map(lambda more: row_sum(wait.outlasts(weights, more)), more)
        probs = jnp.maximum(-jnp.diff(longer, axis=0, prepend=1), 0)
        lumped = jnp.where(
            block.rows.valid, row_sum(wait.outlasts(weights, to_oldest) * spells.log_moves.drift[None]), 0
        )
        return jnp.maximum(doubt, lumped.max()), Remaining(wait.mean(weights), quantiles.T, probs.T)

    summary, doubt, result = forward.run_forward(spells, recursion, visit, jnp.zeros((), levels.dtype))
    doubt = summary.doubt + lax.stop_gradient(doubt)
    return summary._replace(doubt=doubt), jax.tree.map(recursion.to_rows, result)


def remaining(
    spells: Spells, wait: Wait, levels: Float[Array, " Q"], steps: int
) -> tuple[Summary, Remaining]:
    return in_either_arithmetic(functools.partial(_remaining, steps))(spells, wait, levels)
