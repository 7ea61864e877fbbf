"""Running chains on a target, in pieces that can be shown, saved and resumed."""

import dataclasses
import functools
import threading
from collections.abc import Generator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpyro import distributions as dist
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy

from jaxregime.bayes.distribution import observe
from jaxregime.bayes.gibbs import ParticleGibbs
from jaxregime.bayes.pmmh import PMMH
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
_ROWS_IN_PIECE, _MOST_DRAWS_IN_PIECE = 110_000, 100
_MOST_DENSE_PARAMETERS = 30


@dataclasses.dataclass(frozen=True)
class Sampler:
    method: Method
    filter: AbstractFilter
    warmup: int
    steps: int  # of the kernel, for each draw
    ages: int  # for the exact likelihood
    law_ages: int


class Draws(NamedTuple):
    parameters: dict[str, Array]
    overlap: Float[Array, "*draws K K"]  # the rows in each of the draw's regimes, by the reference's
    diverging: Bool[Array, "*draws"]
    doubt: Float[Array, "*draws"]
    regimes: Int[Array, "*draws T"]
    remaining: Float[Array, "*draws T"]

    def pick(self, by_draw: Any, by_row: Any) -> "Draws":
        """Some draws of each chain. The arrays over rows have their own selection, as they hold fewer."""
        kept = jax.tree.map(lambda x: x[:, by_draw], self[:-2])
        return Draws(*kept, self.regimes[:, by_row], self.remaining[:, by_row])  # type: ignore[call-arg]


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


def _raw_keys(seed: int, stream: int, count: int) -> np.ndarray:
    """As plain integers, which can be saved."""
    return np.asarray(jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), stream), count))


def estimate_variance(target: Target, sampler: Sampler, seed: int) -> float:
    """Of the log likelihood's estimate, at the template's parameters."""
    pilot = dataclasses.replace(sampler, method="pmmh")
    jobs = [(key,) for key in _raw_keys(seed, 0, _PILOT_RUNS)]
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


class Run(NamedTuple):
    """Chains so far. Warm-up leaves no draws, and only every few draws keep their rows."""

    ages: int
    done: int  # draws of each chain, warm-up included
    states: list[list[np.ndarray]]  # each chain's leaves
    pieces: list[Draws]  # each [chain, draw, ...]

    def joined(self) -> Draws:
        return jax.tree.map(lambda *x: np.concatenate(x, axis=1), *self.pieces)


def run_chains(
    target: Target, sampler: Sampler, *, chains: int, draws: int, stride: int, seed: int, resume: Run | None
) -> Generator[Run, None, None]:
    """Yield the run after each piece. If the range of ages binds, it starts again with more."""
    rows, template = len(target.series.valid), target.prior.template
    piece = int(np.clip(_ROWS_IN_PIECE // rows, 1, _MOST_DRAWS_IN_PIECE))
    sampler = dataclasses.replace(sampler, ages=resume.ages) if resume else sampler
    begun = run_all(
        lambda key: start(target, sampler, key, _SCATTER), [(key,) for key in _raw_keys(seed, 1, chains)]
    )
    structure = jax.tree.structure(begun[0])
    run = resume or Run(sampler.ages, 0, [jax.tree.leaves(state) for state in begun], [])
    yield run
    while run.done < sampler.warmup + draws:
        jobs = [(jax.tree.unflatten(structure, leaves),) for leaves in run.states]
        states, outputs = zip(
            *run_all(lambda state: advance(target, sampler, state, piece), jobs), strict=True
        )
        new = jax.tree.map(lambda *x: np.stack(x), *outputs)
        number = run.done + np.arange(piece) - sampler.warmup
        if (
            sampler.ages < uncapped_ages(template, rows)
            and (new.doubt[:, 2 * number > -sampler.warmup] > _MOST_DOUBT).any()
        ):
            wider = dataclasses.replace(sampler, ages=more_ages(template, rows, sampler.ages))
            yield from run_chains(
                target, wider, chains=chains, draws=draws, stride=stride, seed=seed, resume=None
            )
            return
        kept = number >= 0
        pieces = [*run.pieces, new.pick(kept, kept & (number % stride == 0))] if kept.any() else []
        run = Run(run.ages, run.done + piece, [jax.tree.leaves(state) for state in states], pieces)
        yield run
