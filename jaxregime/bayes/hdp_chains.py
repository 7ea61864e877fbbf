"""Chains of the HDP's sweeps, and what their draws say whatever the labels."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxregime.bayes import review
from jaxregime.bayes.hdp import HDPState, start_hdp, sweep_hdp
from jaxregime.bayes.runs import Draws, Size
from jaxregime.model.ages import more_ages, uncapped_ages
from jaxregime.model.parameters import parameters
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.semi_markov import remaining_on_path
from jaxregime.parts.series import Series

FIRST_SIZE = (12, 512)  # regimes and ages
MOST_REGIMES = 96
LEAST_SHARE = 0.02  # of the rows, for a regime to count
COUNT = "regime_count"
_SPARE_REGIMES, _MOST_CROWDED = 2, 0.1  # the truncation binds if that share of the draws has fewer to spare
_EXPLORING = 0.2  # of warm-up
_SIGNATURE_ROWS = 2048


def is_used(rows: Array | np.ndarray) -> Array | np.ndarray:
    """From the rows in each regime. The largest always counts."""
    return (rows >= LEAST_SHARE * rows.sum()) | (rows == rows.max())


def _signature(path: Int[Array, " T"], valid: Array) -> Int[Array, " rows"]:
    return jnp.where(valid, path, -1)[:: -(-len(path) // _SIGNATURE_ROWS)].astype(jnp.int8)


class _State(NamedTuple):
    hdp: HDPState
    key: PRNGKeyArray
    done: Int[Array, ""]


def _record(state: HDPState, series: Series, key: PRNGKeyArray) -> Draws:
    model, concentrations, path = state
    rows = jax.ops.segment_sum(series.valid.astype(jnp.int32), path.regimes, model.regimes)
    ages = uncapped_ages(model, len(series.valid))
    ended = ~series.ends & (path.regimes != jnp.roll(path.regimes, -1))
    longest = jnp.where(ended, jnp.minimum(path.ages, series.positions), 0).max()
    return Draws(
        parameters(model) | concentrations._asdict() | {COUNT: is_used(rows).sum()},
        _signature(path.regimes, series.valid),
        jnp.array(False),
        jnp.array([(rows == 0).sum() < _SPARE_REGIMES, longest >= ages - 1]),
        path.regimes.astype(jnp.uint8),
        remaining_on_path(model, series, path, key, ages).astype(jnp.float32),
    )


@functools.partial(jax.jit, static_argnames="draws")
def _advance(state: _State, series: Series, exploring: float, draws: int) -> tuple[_State, Draws]:
    def draw(state: _State, _: None) -> tuple[_State, Draws]:
        sweep_key, record_key = jax.random.split(jax.random.fold_in(state.key, state.done))
        hdp = sweep_hdp(state.hdp, series, sweep_key, explore=state.done < exploring)
        return _State(hdp, state.key, state.done + 1), _record(hdp, series, record_key)

    return jax.lax.scan(draw, state, length=draws)


_start = jax.jit(start_hdp)


class HDPChains(NamedTuple):
    """Chains start in turn with one regime and with all of them."""

    blank: Callable[[int], RegimeModel]  # for a number of regimes
    series: Series
    warmup: int
    size: Size = FIRST_SIZE

    @property
    def rows(self) -> int:
        return len(self.series.valid)

    def resized(self, size: Size) -> "HDPChains":
        return self._replace(size=size)

    def start(self, key: np.ndarray, number: int) -> _State:
        model = self.blank(self.size[0])
        if model.duration is not None and not model.duration.exact_ages:
            model = model.replace(duration=model.duration.replace(ages=self.size[1]))
        return _State(
            _start(model, self.series, model.regimes if number % 2 else 1), jnp.asarray(key), jnp.int32(0)
        )

    def advance(self, state: _State, draws: int) -> tuple[_State, Draws]:
        return _advance(state, self.series, _EXPLORING * self.warmup, draws)

    def size_for(self, doubt: np.ndarray) -> Size:
        (regimes, ages), (crowded, too_long) = self.size, doubt.mean(axis=(0, 1)) > _MOST_CROWDED
        if crowded and regimes >= MOST_REGIMES:
            raise ValueError(
                f"The data call for over {MOST_REGIMES} regimes, which is the limit. "
                "If a column trends, model its changes instead."
            )
        if too_long and (model := self.blank(regimes)).duration is not None and not model.duration.exact_ages:
            ages = more_ages(model, self.rows, ages)
        return regimes * (2 if crowded else 1), ages


def match_to(
    reference: Int[np.ndarray, " T"], valid: np.ndarray, signatures: np.ndarray, size: int
) -> tuple[Int[np.ndarray, "*draws L"], float]:
    """Each draw's order of regimes, and how many rows then agree. Rows of no regime are -1 in `reference`."""
    labels, count = np.asarray(_signature(jnp.asarray(reference), jnp.asarray(valid))), reference.max() + 1
    shared = labels >= 0
    cells = size * signatures[..., shared].astype(np.int16) + labels[shared]
    overlap = np.apply_along_axis(np.bincount, -1, cells, minlength=size**2).reshape(
        *cells.shape[:-1], size, size
    )
    # A regime that shares no row with one of the reference's must not take its place.
    spare = 0.5 * overlap.any(axis=-1, keepdims=True) * (np.arange(size) >= count)
    orders = review.match(overlap + spare, np.ones((size, size), bool))
    return orders, float(np.take_along_axis(overlap, orders[..., None, :], axis=-2).sum())
