"""The distribution of the regime and of each column, some steps past a row."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxregime.kernels.arithmetic import contract, normalise
from jaxregime.kernels.chain import pick
from jaxregime.kernels.forward_backward import run_filter
from jaxregime.model.inference import average_over_driver, to_chain
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series


class Forecast(NamedTuple):
    """None stands for a kind of column that the model lacks."""

    regimes: Float[Array, "*origins H K"]
    means: Float[Array, "*origins H C"] | None
    variances: Float[Array, "*origins H C"] | None
    probs: Float[Array, "*origins H N L"] | None
    standard_error: Float[Array, ""]  # zero, unless a large network's marginals are simulated


@functools.partial(jax.jit, static_argnames="steps")
def forecast(
    model: RegimeModel, series: Series, steps: int = 1, origins: Int[Array, "*origins"] | None = None
) -> Forecast:
    """Look ahead from each row in `origins`, by default the last, using the rows up to it and no others."""
    if steps < 1:
        raise ValueError(f"steps must be at least 1; got {steps}.")
    if origins is None:
        origins = len(series.valid) - 1 - series.valid[::-1].argmax()
    chain, marginals = to_chain(model, series), model.emission.marginals()
    # The first move knows the origin's Z. Later ones average over the Z that each regime emits.
    first_move = jnp.exp(pick(chain.log_transition, None if chain.picks is None else chain.picks[origins]))
    later_move = model.transition.probs
    if model.transition.driver is not None and marginals.probs is not None:
        later_move = average_over_driver(model, marginals.probs[:, model.transition.driver])

    def step(regimes: Array, _: None) -> tuple[Array, Array]:
        return normalise(contract("...i,ij->...j", regimes, later_move)), regimes

    _, log_predictive, filtered = run_filter(chain)
    impossible = ~jnp.isfinite(log_predictive)
    undefined = jnp.asarray(impossible.any() & (origins >= impossible.argmax()))[..., None]
    following = contract("...i,...ij->...j", jnp.where(undefined, jnp.nan, filtered[origins]), first_move)
    regimes = jnp.moveaxis(jax.lax.scan(step, following, length=steps)[1], 0, -2)

    def mixed(by_regime: Array | None) -> Array | None:
        return None if by_regime is None else jnp.tensordot(regimes, by_regime, 1, precision="highest")

    means, variances = mixed(marginals.means), mixed(marginals.variances)
    if means is not None and marginals.means is not None:
        apart = (jnp.expand_dims(marginals.means, range(means.ndim - 1)) - means[..., None, :]) ** 2
        variances += contract("...k,...kc->...c", regimes, apart)  # type: ignore[operator]
    return Forecast(regimes, means, variances, mixed(marginals.probs), jnp.asarray(marginals.standard_error))
