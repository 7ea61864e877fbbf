"""A filter that takes new rows at a cost that does not grow with the rows before them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.chain import Filtered
from jaxregime.kernels.semi_markov.carry import carry
from jaxregime.model.ages import law_ages
from jaxregime.model.histories import by_regime
from jaxregime.model.observations import with_inputs
from jaxregime.model.outlook import Outlook
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.model.spells import to_spells
from jaxregime.model.walking import REPLAYED_ROWS, Past
from jaxregime.parts.series import Series


class FilterState(NamedTuple):
    log_next: Float[Array, "S D"]  # log P(the next row's state and age | the rows so far)
    recent: Past  # its last row's position is -1 before any row has come

    def outlook(self, future: Float[Array, "1 H X"]) -> Outlook:
        last = jnp.full(1, len(self.recent.values) - 1)
        return Outlook(jnp.exp(self.log_next)[None], self.recent, last, future)


def start_filter(model: RegimeModel, ages: int | None = None) -> FilterState:
    """The state before a series' first row. By default it has enough ages to hold the laws of durations."""
    rows, dtype = model.emission.lags + REPLAYED_ROWS, model.transition.probs.dtype
    blanks = (
        jnp.full((rows, width), jnp.nan, dtype)
        for width in (model.emission.width, model.covariates, model.regimes)
    )
    recent = Past(*blanks, jnp.full(rows, -1, jnp.int32))  # type: ignore[call-arg]
    return FilterState(jnp.zeros((model.emission.states, ages or law_ages(model)), dtype), recent)


@jax.jit
def update_filter(model: RegimeModel, state: FilterState, series: Series) -> tuple[FilterState, Filtered]:
    """Take in the rows that come next, which are one series."""
    model, series = matched(model, series)
    recent, count = state.recent, series.valid.sum(dtype=jnp.int32)
    series = with_inputs(model, series, series.inputs.covariates, recent.values)
    spells = to_spells(model, series, state.log_next.shape[1])
    start = jnp.where(recent.positions[-1] < 0, spells.log_initial, state.log_next)
    log_next, _, filtered, log_predictive = carry(spells._replace(log_initial=start))
    filtered, log_predictive = by_regime(filtered, model.regimes), log_predictive + series.row_log_jacobian

    positions = recent.positions[-1] + 1 + jnp.arange(len(series.valid), dtype=jnp.int32)
    new = Past(series.with_nan, series.covariates, filtered, positions)
    recent = jax.tree.map(
        lambda old, new: jax.lax.dynamic_slice_in_dim(jnp.concatenate([old, new]), count, len(old)),
        recent,
        new,
    )
    undriven = jnp.isnan(recent.covariates[-1, model.emission.regressors :]).any()
    state = FilterState(jnp.where(undriven | ~jnp.isfinite(log_predictive).all(), jnp.nan, log_next), recent)
    return state, Filtered(log_predictive.sum(), log_predictive, filtered)
