"""Z, the column that drives the moves, where it is known and where it is not."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import contract
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series


def log_emissions(model: RegimeModel, series: Series) -> tuple[Float[Array, "T K"], Int[Array, " T"] | None]:
    """The emissions, which are NaN where the transition lacks Z's level, and that level."""
    log_emission, levels = model.emission.log_prob(series), len(model.transition.probs)
    if model.transition.driver is None:
        return log_emission, None
    level = series.levels[:, model.transition.driver]
    return log_emission + jnp.where(level < levels, 0, jnp.nan)[:, None], jnp.clip(level, 0, levels - 1)


def driver_probs(model: RegimeModel, series: Series) -> Float[Array, "T K L"] | None:
    """P(Z | regime, the row's observed cells), if Z may be missing."""
    driver, discrete = model.transition.driver, model.emission.discrete
    if driver is None or discrete is None or not series.has_level_gaps:
        return None
    return discrete.level_probs(series, driver)


def resized(table: Array, levels: int, axis: int = 0) -> Array:
    """The transition and the emission may pad Z to different numbers of levels."""
    table = jnp.moveaxis(table, axis, 0)[:levels]
    spare = jnp.zeros((levels - len(table), *table.shape[1:]), table.dtype)
    return jnp.moveaxis(jnp.concatenate([table, spare]), 0, axis)


def average_over_driver(model: RegimeModel, probs: Float[Array, "*T K L"]) -> Float[Array, "*T K K"]:
    """The move from each regime when Z is not known."""
    return contract("...iz,zij->...ij", probs, resized(model.transition.probs, probs.shape[-1]))
