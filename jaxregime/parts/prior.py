"""Weak conjugate priors, stated as imaginary observations."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import safe_divide
from jaxregime.parts.series import Series

# The geometric mean of |x - y| for independent standard normals.
_STEP_OF_UNIT_NOISE = 0.7493


class Prior(eqx.Module):
    """How many imaginary observations each estimate starts from.

    `transition` moves leave each regime, spread evenly. Each cell of a probability table holds `table`
    rows. Each regime has `variance` rows of noise with the standard deviation `scale`, which by default
    comes from the data. `duration` multiplies the log density of the durations' weak normal priors. With Z,
    a fit learns more imaginary moves, which the transition's rows share. `pooling` is about how many it
    expects, and zero keeps the rows apart.
    """

    transition: float = eqx.field(default=1.0, static=True)
    table: float = eqx.field(default=1.0, static=True)
    variance: float = eqx.field(default=0.1, static=True)
    scale: Float[Array, " C"] | None = None
    rows: Float[Array, ""] | None = None  # the sample size, for BIC; `scaled_to` sets it
    duration: float = eqx.field(default=1.0, static=True)
    pooling: Float[Array, ""] | float = (
        30.0  # not static, so that one compiled fit serves with and without it
    )

    def __check_init__(self) -> None:
        for name in ("transition", "table", "variance", "duration", "pooling"):
            value = getattr(self, name)
            if not isinstance(value, jax.core.Tracer) and not 0 <= value < float("inf"):
                raise ValueError(f"The prior's {name} must be zero or more; got {value}.")

    @property
    def unpooled(self) -> "Prior":
        return dataclasses.replace(self, pooling=0.0)

    @property
    def noise_variance(self) -> Float[Array, " C"]:
        assert self.scale is not None, "call scaled_to first"
        return self.scale**2

    def scaled_to(self, series: Series) -> "Prior":
        scale = noise_scale(series) if self.scale is None else jnp.asarray(self.scale, series.values.dtype)
        rows = series.valid.sum(dtype=series.values.dtype)
        scale, pooling = (
            jnp.broadcast_to(scale, series.values.shape[1:]),
            jnp.asarray(self.pooling, rows.dtype),
        )
        return dataclasses.replace(self, scale=scale, rows=rows, pooling=pooling)

    def value_columns(self, columns: slice | Array) -> "Prior":
        return dataclasses.replace(self, scale=None if self.scale is None else self.scale[columns])


DEFAULT_PRIOR = Prior()
NO_PRIOR = Prior(transition=0.0, table=0.0, variance=0.0, duration=0.0, pooling=0.0)


def noise_scale(series: Series) -> Float[Array, " C"]:
    """The typical change from row to row, which neither outliers nor distant regimes inflate."""
    observed = series.observed & series.valid[:, None]
    steps = jnp.abs(jnp.diff(series.values, axis=0))
    counted = observed[1:] & observed[:-1] & series.continues[1:, None] & (steps > 0)
    mean_log = safe_divide(jnp.log(jnp.where(counted, steps, 1)).sum(axis=0), counted.sum(0, steps.dtype))

    rows = observed.sum(0, steps.dtype)
    mean = safe_divide(jnp.where(observed, series.values, 0).sum(axis=0), rows)
    spread = safe_divide(jnp.where(observed, jnp.abs(series.values - mean[None]), 0).sum(axis=0), rows)
    without_neighbours = jnp.where(spread > 0, spread, 1)
    return jnp.where(counted.any(axis=0), jnp.exp(mean_log) / _STEP_OF_UNIT_NOISE, without_neighbours)
