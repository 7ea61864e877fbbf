"""Drawing one row after another, as a model with lags or a logit needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import draw_level, normalise, row_sum
from jaxregime.model.driver import known_drive
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Inputs, Row

REPLAYED_ROWS = 32


class Walker(NamedTuple):
    """Where a path stands before it draws a row."""

    state: Int[Array, ""]
    age: Int[Array, ""]
    lags: Float[Array, "P C"]

    def after(self, values: Float[Array, " C"]) -> "Walker":
        return self._replace(lags=jnp.vstack([values, self.lags])[:-1])


def entering(model: RegimeModel, state: Int[Array, ""], regime: Int[Array, ""]) -> Int[Array, ""]:
    return (regime + model.regimes * state) % model.emission.states


def step(
    model: RegimeModel,
    log_odds: Float[Array, "K D"] | None,
    walker: Walker,
    covariates: Float[Array, " X"],
    key: PRNGKeyArray,
) -> tuple[Walker, tuple[Int[Array, ""], Row]]:
    """Draw a row, and the move out of it. `log_odds` are those of the durations, if there are any."""
    row_key, move_key = jax.random.split(key)
    row = model.emission.sample(row_key, walker.state, Inputs(walker.lags, covariates))
    regime, probs, duration = walker.state % model.regimes, model.transition.probs, model.duration
    shift: Array | float = 0.0
    if model.logit is not None:
        drive = known_drive(model, row.values[None], row.levels[None], covariates[None])
        probs = model.logit.matrices(drive)[0]
        if duration is not None and duration.hazard_slopes is not None:
            shift = row_sum(duration.hazard_slopes[regime] * drive.features[0, 0, 0])
    elif (driver := model.transition.driver) is not None:
        probs = probs[row.levels[driver]]
        if duration is not None and duration.shifts is not None:
            shift = duration.shifts[regime, row.levels[driver]]
    probs = probs[regime]
    if log_odds is not None:
        hazard = jax.nn.sigmoid(log_odds[regime, jnp.minimum(walker.age, log_odds.shape[1] - 1)] + shift)
        probs = (hazard * normalise(probs)).at[regime].add(1 - hazard)
    following = draw_level(jax.random.uniform(move_key, (), probs.dtype), probs)
    moved = Walker(
        entering(model, walker.state, following), (walker.age + 1) * (following == regime), walker.lags
    )
    return moved.after(row.values), (regime, row)


class Past(NamedTuple):
    """Rows that a forecast may look back on, with NaN in their gaps."""

    values: Float[Array, "T C"]
    covariates: Float[Array, "T X"]
    filtered: Float[Array, "T K"]
    positions: Int[Array, " T"]  # within the series

    def back_from(self, origin: Int[Array, ""], rows: int) -> "Past":
        """That many rows, latest first. Those before the series are gaps, in the regime of its first row."""
        back = jnp.arange(rows)
        within = back <= self.positions[origin]
        taken = jax.tree.map(lambda x: x[origin - jnp.minimum(back, self.positions[origin])], self)
        return taken._replace(values=jnp.where(within[:, None], taken.values, jnp.nan))


def replay(
    model: RegimeModel, recent: Past, uniform: Float[Array, ""], key: PRNGKeyArray
) -> Float[Array, "P C"]:
    """The lags that follow `recent`, with each gap drawn from the model given the rows before it.

    Each row's regime comes from its filtered probabilities. One uniform draw serves all, so regimes persist.
    """

    def draw(walker: Walker, given: tuple[Past, PRNGKeyArray]) -> tuple[Walker, None]:
        row, key = given
        state = entering(model, walker.state, draw_level(uniform, row.filtered))
        drawn = model.emission.sample(key, state, Inputs(walker.lags, jnp.nan_to_num(row.covariates))).values
        return walker._replace(state=state).after(jnp.where(jnp.isnan(row.values), drawn, row.values)), None

    start = Walker(jnp.int32(0), jnp.int32(0), jnp.zeros_like(recent.values[: model.emission.lags]))
    return jax.lax.scan(draw, start, (recent, jax.random.split(key, len(recent.values))), reverse=True)[
        0
    ].lags


def lacks_lags(model: RegimeModel, lags: Float[Array, "P C"]) -> Bool[Array, ""]:
    if not model.emission.lags:
        return jnp.array(False)
    return jnp.any(model.emission.unscored(Inputs(lags, jnp.zeros(model.covariates, lags.dtype))))
