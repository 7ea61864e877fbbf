"""What drives the moves: Z, where it is known and where it is not, and the covariates."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import contract
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.emissions.base import Marginals
from jaxregime.parts.logit import Drive
from jaxregime.parts.series import Inputs, Series

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


def log_emissions(model: RegimeModel, series: Series) -> tuple[Float[Array, "T S"], Int[Array, " T"] | None]:
    """The emissions, which are NaN where the transition lacks Z's level, and that level."""
    log_emission, levels = model.emission.log_prob(series), len(model.transition.probs)
    if series.known is not None:
        known, regimes = series.known[:, None], jnp.arange(log_emission.shape[1])[None] % model.regimes
        log_emission += jnp.where((known < 0) | (known == regimes), 0, -jnp.inf)
    if model.transition.driver is None:
        return log_emission, None
    level = series.levels[:, model.transition.driver]
    return log_emission + jnp.where(level < levels, 0, jnp.nan)[:, None], jnp.clip(level, 0, levels - 1)


def driver_probs(model: RegimeModel, series: Series) -> Float[Array, "T K L"] | None:
    """P(Z | regime, the row's observed cells), if Z picks a matrix and may be missing."""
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


def _with_covariates(model: RegimeModel, z: Drive, covariates: Float[Array, "T X"]) -> Drive:
    own = covariates[:, None, None, covariates.shape[1] - model.transition.covariates :]
    shape = (len(own), *z.features.shape[1:-1])
    return z._replace(
        features=jnp.concatenate([jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in (z.features, own)], -1)
    )


def _by_level(model: RegimeModel, probs: Float[Array, "T K L"]) -> Drive:
    assert model.logit is not None
    levels = model.logit.z_levels
    return Drive(jnp.eye(levels, dtype=probs.dtype)[None, None, :, 1:], resized(probs, levels, axis=-1))


def _normal(means: Float[Array, "T K"], sds: Float[Array, "T K"]) -> Drive:
    """Gauss-Hermite quadrature."""
    nodes, weights = (jnp.asarray(x, means.dtype)[None, None] for x in (_NODES, _WEIGHTS / _WEIGHTS.sum()))
    return Drive((means[..., None] + sds[..., None] * nodes)[..., None], weights)


def _normal_given_row(model: RegimeModel, series: Series, z: int) -> Drive:
    """A normal log density is a parabola in Z, so three points of it give Z's law given the other cells.

    Where a row has no such parabola, for want of an input or of a level, Z has its regime's law.
    """
    assert series.value_gaps is not None
    means, variances = (jnp.asarray(x)[None, :, z] for x in model.emission.marginals()[:2])
    centre, step = jax.lax.stop_gradient((means.mean(), jnp.sqrt(variances.mean())))
    gaps = series.value_gaps._replace(observed=series.observed.at[:, z].set(True))

    def log_density(value: Float[Array, ""]) -> Float[Array, "T K"]:
        probe = dataclasses.replace(series, values=series.values.at[:, z].set(value), value_gaps=gaps)
        return model.emission.log_prob(probe)[:, : model.regimes]

    low, middle, high = jax.lax.map(log_density, centre + step * jnp.arange(-1, 2, dtype=step.dtype))
    bend = 2 * middle - low - high
    usable = jnp.isfinite(bend) & (bend > 0)
    if model.network is not None and z < model.network.width:
        usable &= (series.levels >= 0).all(axis=1, keepdims=True)
    bend, slope = jnp.where(usable, bend, 1), jnp.where(usable, (high - low) / 2, 0)
    means = jnp.where(usable, centre + step * slope / bend, means)
    sds = jnp.sqrt(jnp.where(usable, step**2 / bend, variances))
    observed = series.observed[:, z, None]
    return _normal(jnp.where(observed, series.values[:, z, None], means), jnp.where(observed, 0, sds))


def known_drive(
    model: RegimeModel, values: Float[Array, "T C"], levels: Int[Array, "T N"], covariates: Array
) -> Drive:
    """For rows whose Z is known."""
    logit, z = model.logit, values[:, :0]
    assert logit is not None
    if logit.z_value is not None:
        z = values[:, logit.z_value, None]
    elif logit.z_level is not None:
        level = levels[:, logit.z_level, None]
        indicators = (level == jnp.arange(1, logit.z_levels)[None]).astype(values.dtype)
        z = jnp.where((level >= 0) & (level < logit.z_levels), indicators, jnp.nan)
    return _with_covariates(model, Drive(z[:, None, None], jnp.ones((1, 1, 1), z.dtype)), covariates)


def drive_of(model: RegimeModel, series: Series) -> Drive | None:
    """What drives a logit on each row. A covariate may be missing only where no move follows."""
    if model.logit is None:
        return None
    covariates = jnp.where(series.ends[:, None] & jnp.isnan(series.covariates), 0, series.covariates)
    if not series.has_z_gaps:
        return known_drive(model, series.with_nan, series.levels, covariates)
    if model.z_value is not None:
        return _with_covariates(model, _normal_given_row(model, series, model.z_value), covariates)
    assert model.emission.discrete is not None
    probs = model.emission.discrete.level_probs(series, jnp.asarray(model.z_level))
    return _with_covariates(model, _by_level(model, probs), covariates)


def unseen_drive(
    model: RegimeModel, marginals: Marginals, covariates: Float[Array, "H X"] | None = None
) -> Drive | None:
    """For rows that are yet to come, whose Z is as each regime emits it. Covariates default to zero."""
    if model.logit is None:
        return None
    dtype = model.transition.probs.dtype
    covariates = jnp.zeros((1, model.covariates), dtype) if covariates is None else covariates
    z = Drive(jnp.zeros((1, 1, 1, 0), dtype), jnp.ones((1, 1, 1), dtype))
    if model.z_level is not None:
        z = _by_level(model, jnp.asarray(marginals.probs)[None, :, model.z_level])
    elif model.z_value is not None:
        lags = jnp.zeros((model.emission.lags, model.emission.width), dtype)
        moments = jax.vmap(lambda row: model.emission.conditionals(Inputs(lags, row))[:2])(covariates)
        means, variances = (jnp.asarray(x)[:, : model.regimes, model.z_value] for x in moments)
        z = _normal(means, jnp.sqrt(variances))
    return _with_covariates(model, z, covariates)
