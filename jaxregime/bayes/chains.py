"""Chains of PMMH, NUTS or particle Gibbs on a target."""

import dataclasses
import functools
import threading
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, PRNGKeyArray
from numpyro import distributions as dist
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy

from jaxregime.bayes.distribution import observe
from jaxregime.bayes.gibbs import ParticleGibbs
from jaxregime.bayes.pmmh import PMMH
from jaxregime.bayes.runs import Draws, Size, raw_keys
from jaxregime.bayes.target import Target
from jaxregime.kernels.particles.base import AbstractFilter
from jaxregime.kernels.semi_markov.spells import Path
from jaxregime.learn.batches import run_all
from jaxregime.model import markov, semi_markov
from jaxregime.model.ages import more_ages, uncapped_ages
from jaxregime.model.parameters import parameters
from jaxregime.model.regime_model import RegimeModel

Method = Literal["pmmh", "nuts", "gibbs"]

# Chains run on threads, which share numpyro's stack of handlers. Compiled code no longer touches it.
_TRACING = threading.Lock()
_FREE, _SITE = "free", "series"
_SCATTER = 3.0  # of the chains' starts, in the target's scales
_MOST_VARIANCE = 0.5  # of the log likelihood's estimate
_PILOT_RUNS = 40
_MOST_DOUBT = 1e-3  # far below Monte Carlo error
_MOST_DENSE_PARAMETERS = 30


@dataclasses.dataclass(frozen=True)
class Sampler:
    method: Method
    filter: AbstractFilter
    warmup: int
    steps: int  # of the kernel, for each draw
    ages: int  # for the exact likelihood
    law_ages: int


def _limited(model: RegimeModel, sampler: Sampler) -> RegimeModel:
    if sampler.method != "nuts" or model.duration is None:
        return model
    return model.replace(duration=model.duration.replace(ages=sampler.ages))


def _begin(target: Target, sampler: Sampler, key: PRNGKeyArray, scatter: Array | float) -> tuple[Any, Any]:
    """The kernel, and its state near the template's parameters."""
    key, noise_key = jax.random.split(key)
    shape, dtype = jnp.shape(target.scales), target.reference.dtype

    def model() -> None:
        anywhere = dist.ImproperUniform(dist.constraints.real_vector, (), shape)
        regime_model, log_prior = target.at(numpyro.sample(_FREE, anywhere))
        numpyro.factor("prior", log_prior)
        observe(_SITE, _limited(regime_model, sampler), target.series)

    kernel: Any
    if sampler.method == "nuts":
        potential = jax.jit(functools.partial(potential_energy, model, (), {}))
        kernel = NUTS(potential_fn=potential, dense_mass=shape[0] <= _MOST_DENSE_PARAMETERS)
    else:
        kernel = {"pmmh": PMMH, "gibbs": ParticleGibbs}[sampler.method](model, sampler.filter, step_size=1.0)
    start = {_FREE: scatter * jax.random.normal(noise_key, shape, dtype)}
    return kernel, kernel.init(key, sampler.warmup * sampler.steps, start, (), {})


@functools.partial(jax.jit, static_argnames="sampler")
def start(target: Target, sampler: Sampler, key: PRNGKeyArray, scatter: Array | float = _SCATTER) -> Any:
    with _TRACING:
        return _begin(target, sampler, key, scatter)[1]


def _record(target: Target, sampler: Sampler, state: Any) -> Draws:
    model, series = target.at(state.z[_FREE])[0], target.series
    path_key, wait_key = jax.random.split(jax.random.fold_in(state.rng_key, 100))
    doubt = jnp.zeros(())
    if sampler.method != "nuts":
        path = state.paths[_SITE]
        path = path._replace(regimes=path.regimes % model.regimes)
    elif model.duration is None:
        regimes = markov.sample_path(model, series, path_key)
        path = Path(regimes, 0 * regimes)
    else:
        path, doubt = semi_markov.sample_path(model, series, path_key, sampler.ages)
    return Draws(
        parameters(model),
        jax.ops.segment_sum(target.reference, path.regimes, model.regimes),
        getattr(state, "diverging", jnp.array(False)),
        doubt,
        path.regimes.astype(jnp.uint8),
        semi_markov.remaining_on_path(model, series, path, wait_key, sampler.law_ages).astype(jnp.float32),
    )


@functools.partial(jax.jit, static_argnames=("sampler", "draws"))
def advance(target: Target, sampler: Sampler, state: Any, draws: int) -> tuple[Any, Draws]:
    def draw(state: Any, _: None) -> tuple[Any, Draws]:
        state = jax.lax.fori_loop(0, sampler.steps, lambda _, state: kernel.sample(state, (), {}), state)
        return state, _record(target, sampler, state)

    with _TRACING:
        kernel, _ = _begin(target, sampler, state.rng_key, 0.0)
        return jax.lax.scan(draw, state, length=draws)


def estimate_variance(target: Target, sampler: Sampler, seed: int) -> float:
    """Of the log likelihood's estimate, at the template's parameters."""
    pilot = dataclasses.replace(sampler, method="pmmh")
    jobs = [(key,) for key in raw_keys(seed, 0, _PILOT_RUNS)]
    energies = run_all(lambda key: start(target, pilot, key, 0.0).potential_energy, jobs)
    return float(np.var(energies, ddof=1)) if np.isfinite(energies).all() else np.inf


def with_enough_particles(target: Target, sampler: Sampler, seed: int) -> Sampler:
    while (variance := estimate_variance(target, sampler, seed)) > _MOST_VARIANCE:
        # From 8 that gives 15 and 29, which still compile to one kernel.
        particles = 1 + (sampler.filter.particles - 1) * (2 if variance < 4 * _MOST_VARIANCE else 4)
        sampler = dataclasses.replace(
            sampler, filter=dataclasses.replace(sampler.filter, particles=particles)
        )
    return sampler


class TargetChains(NamedTuple):
    target: Target
    sampler: Sampler

    @property
    def rows(self) -> int:
        return len(self.target.series.valid)

    @property
    def warmup(self) -> int:
        return self.sampler.warmup

    @property
    def size(self) -> Size:
        return (self.sampler.ages,)

    def resized(self, size: Size) -> "TargetChains":
        return self._replace(sampler=dataclasses.replace(self.sampler, ages=size[0]))

    def start(self, key: np.ndarray, number: int) -> Any:
        return start(*self, key, _SCATTER)

    def advance(self, state: Any, draws: int) -> tuple[Any, Draws]:
        return advance(*self, state, draws)

    def size_for(self, doubt: np.ndarray) -> Size:
        template, ages = self.target.prior.template, self.sampler.ages
        binds = ages < uncapped_ages(template, self.rows) and (doubt > _MOST_DOUBT).any()
        return (more_ages(template, self.rows, ages),) if binds else self.size
