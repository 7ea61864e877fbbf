"""A posterior over one free vector, which is zero at the template and has roughly unit scales."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from numpyro.distributions import biject_to

from jaxregime.bayes.priors import ModelPrior
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.emissions.base import tile
from jaxregime.parts.series import Series

_WIDEST_SCALE = 0.2

Unravel = Callable[[Array], dict[str, Array]]


class Target(NamedTuple):
    prior: ModelPrior
    series: Series
    reference: Float[Array, "T K"]  # the regime probabilities to which draws are matched
    scales: Float[Array, " P"] | float

    @jax.jit
    def at(self, free: Float[Array, " P"]) -> tuple[RegimeModel, Float[Array, ""]]:
        """The model, and the prior's log density in these coordinates, up to a constant."""
        centre, unravel = _centre(self.prior)
        unconstrained, draws, terms = unravel(centre + self.scales * free), {}, []
        for site in self.prior.sites:
            onto, point = biject_to(site.prior.support), unconstrained[site.name]
            draws[site.name] = value = onto(point)
            terms.append(site.prior.log_prob(value).sum() + onto.log_abs_det_jacobian(point, value).sum())
        return self.prior.model(draws), jnp.sum(jnp.stack(terms))

    def free(self, values: dict[str, Array]) -> Float[Array, " P"]:
        """The coordinates at which the sites have these values."""
        return (_unconstrained(self.prior, values)[0] - _centre(self.prior)[0]) / self.scales


def _unconstrained(prior: ModelPrior, values: dict[str, Array]) -> tuple[Float[Array, " P"], Unravel]:
    return ravel_pytree(
        {site.name: biject_to(site.prior.support).inv(values[site.name]) for site in prior.sites}
    )


def _centre(prior: ModelPrior) -> tuple[Float[Array, " P"], Unravel]:
    flat, unravel = _unconstrained(prior, prior.values())
    return jnp.where(jnp.isfinite(flat), flat, 0), unravel  # a replaced prior may rule the template out


@jax.jit
def make_target(prior: ModelPrior, series: Series, reference: Float[Array, "T K"]) -> Target:
    """Scales follow from the number of rows, unless the emissions' curvature shows a finer one."""
    unscaled, origin = Target(prior, series, reference, 1.0), jnp.zeros_like(_centre(prior)[0])

    def given_regimes(free: Float[Array, " P"]) -> Float[Array, ""]:
        emission = unscaled.at(free)[0].emission
        weights = tile(reference, emission.states) * (emission.regimes / emission.states)
        return jnp.sum(weights * jnp.where(weights > 0, emission.log_prob(series), 0))

    def curvature(direction: Float[Array, " P"]) -> Float[Array, ""]:
        def slope(free: Array) -> Array:
            return jax.jvp(given_regimes, (free,), (direction,))[1]

        return jax.jvp(slope, (origin,), (direction,))[1]

    usual = jnp.minimum(2 / jnp.sqrt(reference.sum()), _WIDEST_SCALE)
    curvatures = jax.lax.map(curvature, jnp.eye(len(origin), dtype=origin.dtype))
    return unscaled._replace(scales=jnp.fmin(usual, jnp.abs(curvatures) ** -0.5))
