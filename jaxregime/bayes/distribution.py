"""A whole series as one numpyro site, with the regimes summed out."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import distributions
from numpyro.primitives import Messenger

from jaxregime.kernels.semi_markov.spells import Path
from jaxregime.model.inference import log_likelihood
from jaxregime.model.observations import make_series, with_inputs
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.simulation import simulate
from jaxregime.parts.base import is_traced
from jaxregime.parts.series import Series


class RegimeSeries(distributions.Distribution):
    """Arrays of shape [rows, columns], with the continuous columns first and then the categorical levels.

    `rows` is a number, or a `Series` whose gaps, boundaries, covariates and units every value shares.
    """

    support = distributions.constraints.independent(distributions.constraints.real, 2)
    pytree_data_fields = ("model", "layout")

    def __init__(self, model: RegimeModel, rows: int | Series):
        self.model, self.layout = model, rows if isinstance(rows, Series) else None
        length, discrete = len(rows.valid) if isinstance(rows, Series) else rows, model.emission.discrete
        columns = model.emission.width + (0 if discrete is None else len(discrete.cardinalities))
        super().__init__(event_shape=(length, columns), validate_args=False)

    def series(self, value: Float[ArrayLike, "T columns"]) -> Series:
        cells: Any = (
            value if is_traced(value) else np.asarray(value)
        )  # so that gaps are found under `jit` too
        if jnp.shape(cells) != self.event_shape:
            raise ValueError(f"Expected rows by columns, {self.event_shape}; got {jnp.shape(cells)}.")
        values, levels = cells[:, : self.model.emission.width], cells[:, self.model.emission.width :]
        if self.layout is None:
            return make_series(self.model, values, levels)
        levels = jnp.where(self.layout.levels < 0, -1, levels).astype(jnp.int32)
        series = dataclasses.replace(
            self.layout, values=jnp.where(self.layout.observed, values, 0), levels=levels
        )
        return with_inputs(self.model, series, series.inputs.covariates)

    def log_prob(self, value: Any, intermediates: Any = None) -> Float[Array, "*samples"]:
        if jnp.ndim(value) > 2:
            return jax.vmap(self.log_prob)(value)
        return log_likelihood(self.model, self.series(value))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*samples T columns"]:
        first, covariates = (
            (None, None) if self.layout is None else (self.layout.first, self.layout.inputs.covariates)
        )

        def draw(key: PRNGKeyArray) -> Array:
            return _cells(simulate(self.model, key, self.event_shape[0], first, covariates=covariates).series)

        return jax.vmap(draw)(jax.random.split(key, math.prod(sample_shape))).reshape(
            self.shape(sample_shape)
        )


def _cells(series: Series) -> Float[Array, "T columns"]:
    return jnp.hstack([series.values, series.levels.astype(series.values.dtype)])


def observe(name: str, model: RegimeModel, series: Series) -> None:
    """Condition a numpyro model on a series."""
    numpyro.sample(name, RegimeSeries(model, series), obs=_cells(series))


class WithPaths(Messenger):
    """Replace each observed series' likelihood by `score(name, model, series)`, and collect its path."""

    def __init__(
        self, fn: Callable[..., Any], score: Callable[[str, RegimeModel, Series], tuple[Array, Path]]
    ):
        self.score, self.paths = score, dict[str, Path]()
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        # A scaled site stays exact, since a power of an unbiased estimate is biased.
        if isinstance(msg.get("fn"), RegimeSeries) and msg["is_observed"] and msg["scale"] is None:
            name, distribution = msg["name"], msg["fn"]
            log_density, self.paths[name] = self.score(
                name, distribution.model, distribution.series(msg["value"])
            )
            msg["fn"], msg["value"] = distributions.Unit(log_density, validate_args=False), jnp.empty(0)
