"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxregime.bayes.kernel import AbstractParticleKernel, Model, Paths, Sites
from jaxregime.bayes.proposal import Proposal
from jaxregime.learn.steps import choose


class PMMHState(NamedTuple):
    i: Int[Array, ""]
    num_warmup: Int[Array, ""]
    z: Sites  # unconstrained
    potential_energy: Float[Array, ""]  # as estimated when `z` was accepted, and never again
    paths: Paths  # drawn with that estimate
    accept_prob: Float[Array, ""]
    mean_accept_prob: Float[Array, ""]
    proposal: Proposal
    rng_key: PRNGKeyArray


class PMMH(AbstractParticleKernel):
    """A kernel for `numpyro.infer.MCMC` that is exact for any number of particles.

    Each observed `RegimeSeries` is scored by the particle filter. So is any unbiased estimate that the model
    makes itself from `numpyro.prng_key()`. Ask for `extra_fields=("paths",)` to get the accepted paths.
    """

    def _start(self, model: Model, key: PRNGKeyArray, z: Sites, num_warmup: int) -> PMMHState:
        key, estimate_key = jax.random.split(key)
        energy, paths = self._estimate(model, estimate_key, z)
        flat, zero = ravel_pytree(z)[0], jnp.zeros_like(energy)
        proposal = Proposal.around(flat, self.step_size * jnp.eye(len(flat), dtype=flat.dtype))
        energy = jnp.where(jnp.isnan(energy), jnp.inf, energy)
        return PMMHState(jnp.int32(0), jnp.int32(num_warmup), z, energy, paths, zero, zero, proposal, key)

    def _step(self, model: Model, state: PMMHState) -> PMMHState:
        key, move_key, estimate_key, accept_key = jax.random.split(state.rng_key, 4)
        now, unravel = ravel_pytree(state.z)
        step = state.i + 1
        move = state.proposal.draw(move_key, now, step, state.num_warmup)
        energy, paths = self._estimate(model, estimate_key, unravel(move.to))

        ratio = jnp.exp(jnp.minimum(state.potential_energy - energy + move.log_ratio, 0))
        acceptance = jnp.where(jnp.isfinite(energy), ratio, 0)
        accepted = jax.random.uniform(accept_key, dtype=acceptance.dtype) < acceptance
        now, energy, paths = choose(
            accepted, (move.to, energy, paths), (now, state.potential_energy, state.paths)
        )

        proposal = state.proposal.adapt(now, move.fresh, acceptance, step, state.num_warmup)
        counted = jnp.where(step > state.num_warmup, step - state.num_warmup, step).astype(acceptance.dtype)
        mean = state.mean_accept_prob + (acceptance - state.mean_accept_prob) / counted
        return PMMHState(step, state.num_warmup, unravel(now), energy, paths, acceptance, mean, proposal, key)

    def get_diagnostics_str(self, state: PMMHState) -> str:
        return f"acc. prob={state.mean_accept_prob:.2f}"
