"""Particle Gibbs with backward sampling (Whiteley, Andrieu and Doucet, 2010)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, PRNGKeyArray
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import potential_energy

from jaxregime.bayes.distribution import WithPaths
from jaxregime.bayes.kernel import AbstractParticleKernel, Model, Paths, Sites
from jaxregime.model.inference import path_log_density


class GibbsState(NamedTuple):
    z: Sites  # unconstrained
    paths: Paths
    diverging: Bool[Array, ""]
    nuts: HMCState
    rng_key: PRNGKeyArray


def _given_paths(model: Model, paths: Paths) -> Callable[[Sites], Array]:
    @jax.jit
    def potential(z: Sites) -> Array:
        complete = WithPaths(model, lambda name, *given: (path_log_density(*given, paths[name]), paths[name]))
        return potential_energy(complete, (), {}, z)

    return potential


class ParticleGibbs(AbstractParticleKernel):
    """A kernel for `numpyro.infer.MCMC` that draws the paths and the parameters in turn.

    The paths come from a filter in which the present ones survive. The parameters come from a step of NUTS
    given the paths, so priors need not be conjugate.
    """

    default_fields = ("z", "diverging")  # type: ignore[assignment]

    def _start(self, model: Model, key: PRNGKeyArray, z: Sites, num_warmup: int) -> GibbsState:
        key, path_key, nuts_key = jax.random.split(key, 3)
        _, paths = self._estimate(model, path_key, z)
        start_nuts, self._step_nuts = hmc(potential_fn_gen=_given_paths)
        nuts = start_nuts(z, num_warmup, self.step_size, model_args=(model, paths), rng_key=nuts_key)
        return GibbsState(z, paths, nuts.diverging, nuts, key)

    def _step(self, model: Model, state: GibbsState) -> GibbsState:
        key, path_key, nuts_key = jax.random.split(state.rng_key, 3)
        _, paths = self._estimate(model, path_key, state.z, state.paths)
        energy, gradient = jax.value_and_grad(_given_paths(model, paths))(state.z)
        nuts = state.nuts._replace(potential_energy=energy, z_grad=gradient, rng_key=nuts_key)
        nuts = self._step_nuts(nuts, model_args=(model, paths))
        return GibbsState(nuts.z, paths, nuts.diverging, nuts, key)
