"""Gibbs samplers for an unknown number of regimes: the sticky HDP-HMM and the HDP-HSMM, in the weak limit.

    weights ~ Dirichlet(diversity / L, ..., diversity / L), and a series starts from them
    moves out of j ~ Dirichlet(concentration * weights + stickiness * [k = j])

With durations there is no stickiness, and the entry for j itself is left out.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import add_all, expected_log, normalise
from jaxregime.kernels.particles.discrete import DiscreteFilter
from jaxregime.kernels.semi_markov.hazards import log_hazards, log_occupancy
from jaxregime.kernels.semi_markov.spells import Path, with_true_ages
from jaxregime.kernels.special import log_gamma
from jaxregime.learn.steps import choose
from jaxregime.model.ages import uncapped_ages
from jaxregime.model.inference import particle_filter, sample_spells
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.conjugate import draw_dirichlet
from jaxregime.parts.durations import AbstractDuration
from jaxregime.parts.emissions.base import Weights
from jaxregime.parts.initial import FreeStart
from jaxregime.parts.prior import DEFAULT_PRIOR, Prior
from jaxregime.parts.series import Series
from jaxregime.parts.supports import constrain, unconstrain

FILTER = DiscreteFilter(4)
_STEPS, _DURATION_STEPS = 8, 3
_MANY = 1e6  # counts beyond this take their asymptotic forms
_SEED_ROWS, _SEED_MOVE = 20, 1e-4


class Concentrations(NamedTuple):
    diversity: Float[Array, ""] | float  # gamma: how many regimes the weights are spread over
    concentration: Float[Array, ""] | float  # alpha: how closely each regime's moves follow the weights
    stickiness: Float[Array, ""] | float  # kappa: the imaginary moves from each regime to itself


# Of their gamma priors.
SHAPES = Concentrations(1.0, 1.0, 1.0)
RATES = Concentrations(1.0, 0.2, 0.02)


class HDPState(NamedTuple):
    model: RegimeModel  # its regimes are the truncation level, and its start holds the weights
    concentrations: Concentrations
    path: Path


def _count(rows: Bool[Array, " T"], cells: Int[Array, " T"], like: Array) -> Array:
    return jax.ops.segment_sum(rows.astype(like.dtype), cells, like.size).reshape(like.shape)


def _log_evidence(mass: Float[Array, "*rows L"], counts: Float[Array, "*rows L"]) -> Float[Array, ""]:
    """Of counts whose probabilities are drawn from Dirichlet(mass) and integrated out, up to a constant."""

    def log_rising(mass: Array, counts: Array) -> Array:
        ratio = jnp.where(
            counts > _MANY, mass * jnp.log(counts + mass / 2), log_gamma(mass + counts) - log_gamma(counts)
        )
        return jnp.where(counts > 0, ratio - log_gamma(mass), 0).sum()

    return log_rising(mass, counts) - log_rising(mass.sum(axis=-1), counts.sum(axis=-1))


def _metropolis(
    key: PRNGKeyArray, log_likelihood: Callable[[Array], Array], start: Array, which: slice
) -> Array:
    """Steps on the logs of some of the concentrations."""
    shapes, rates = (jnp.array(x[which], start.dtype) for x in (SHAPES, RATES))
    uniforms = jax.random.uniform(key, (_STEPS, 1 + len(start)), start.dtype).at[0].set(0.5)

    def step(carry: tuple[Array, Array], uniforms: Array) -> tuple[tuple[Array, Array], None]:
        trial = carry[0] * jnp.exp(2 * uniforms[1:] - 1)
        log_density = log_likelihood(trial) + jnp.sum(shapes * jnp.log(trial) - rates * trial)
        return choose(log_density - carry[1] > jnp.log(uniforms[0]), (trial, log_density), carry), None

    # The first step stays where it is, and so finds the density there.
    return jax.lax.scan(step, (start, jnp.array(-jnp.inf, start.dtype)), uniforms)[0][0]


def _tables(key: PRNGKeyArray, moves: Array, shared: Array, mass: Array, most: int) -> Array:
    """Seat each cell's moves in a Chinese restaurant of that `mass`, and count the `shared` part's tables."""
    ends, number = jnp.cumsum(moves.ravel().astype(jnp.int32)), jnp.arange(most)
    cell = jnp.searchsorted(ends, number, side="right")
    earlier = number - (ends - moves.ravel())[cell]
    uniforms = jax.random.uniform(key, (most,), mass.dtype)
    return _count(uniforms * (mass.ravel()[cell] + earlier) < shared.ravel()[cell], cell, mass)


def _draw_moves(state: HDPState, series: Series, key: PRNGKeyArray) -> tuple[RegimeModel, Concentrations]:
    """The concentrations, the weights and the transition, given the path."""
    (model, concentrations, (regimes, _)), keys = state, jax.random.split(key, 7)
    weights, rows, size = model.initial.probabilities(model.transition), len(regimes), model.regimes
    own = jnp.eye(size, dtype=weights.dtype)
    allowed, sticky = (1 + 0 * own, own) if model.duration is None else (1 - own, 0 * own)
    moves = allowed * _count(~series.ends, regimes * size + jnp.roll(regimes, -1), own)

    def mass(weights: Array, alpha: Array, kappa: Array | float) -> Float[Array, "L L"]:
        return alpha * weights[None] * allowed + kappa * sticky

    alpha, kappa = _metropolis(
        keys[0], lambda x: _log_evidence(mass(weights, *x), moves), jnp.stack(concentrations[1:]), slice(1, 3)
    )
    whole = mass(weights, alpha, kappa)
    served = _tables(keys[1], moves, mass(weights, alpha, 0.0), whole, rows).sum(axis=0)
    served += _count(series.first & series.valid, regimes, weights)
    if model.duration is not None:  # the tables that the moves from a regime to itself would have opened
        exits = moves.sum(axis=1)
        log_mass, log_exits = jax.random.loggamma(
            keys[2], jnp.stack([whole.sum(axis=1), jnp.maximum(exits, 1)])
        )
        rates = alpha * weights * jnp.where(exits > 0, jax.nn.softplus(log_exits - log_mass), 0)
        served += jnp.where(rates > _MANY, rates, jax.random.poisson(keys[3], jnp.minimum(rates, _MANY)))

    [gamma] = _metropolis(
        keys[4],
        lambda x: _log_evidence(jnp.repeat(x / size, size), served),
        jnp.stack(concentrations[:1]),
        slice(1),
    )
    weights = draw_dirichlet(keys[5], gamma / size + served)
    probs = draw_dirichlet(keys[6], mass(weights, alpha, kappa) + moves)
    model = model.replace(
        initial=model.initial.replace(probs=weights), transition=model.transition.replace(probs=probs)
    )
    return model, Concentrations(gamma, alpha, kappa)


def _draw_durations(state: HDPState, series: Series, key: PRNGKeyArray) -> AbstractDuration:
    """Metropolis steps on each parameter in turn. An empty regime draws from the prior."""
    law, (regimes, ages), size = state.model.duration, state.path, state.model.regimes
    assert law is not None
    free, structure = jax.tree.flatten(unconstrain(law))
    table = jnp.zeros((size, uncapped_ages(state.model, len(regimes))), free[0].dtype)
    cells, changes = (
        regimes * table.shape[1] + jnp.minimum(ages, table.shape[1] - 1),
        jnp.roll(regimes, -1) != regimes,
    )
    stays, leaves, starts = (
        _count(rows, cells, table)
        for rows in (~series.ends & ~changes, ~series.ends & changes, series.first & series.valid)
    )
    spells, empty = (starts + leaves).sum(axis=1), (starts + leaves + stays).sum(axis=1) == 0

    def law_at(free: list[Array]) -> AbstractDuration:
        return constrain(law, jax.tree.unflatten(structure, free))

    def log_density(free: list[Array]) -> Float[Array, " L"]:
        log_odds = law_at(free).log_odds(table.shape[1])
        terms = [*zip((stays, leaves), log_hazards(log_odds), strict=True)]
        terms += [(starts, jax.nn.log_softmax(log_occupancy(log_odds)))] * law.censored
        log_priors = [-0.5 * (x**2).reshape(size, -1).sum(axis=1) for x in free]
        return add_all([*log_priors, *(jax.vmap(expected_log)(*term) for term in terms)])

    def step(carry: tuple[list[Array], Array], given: tuple) -> tuple[tuple[list[Array], Array], None]:
        (free, old), (number, uniforms, normals) = carry, given
        # The posterior's width is unknown, so steps of many sizes are tried.
        width = (number > 0) * 6 * 30 ** -uniforms[0] / jnp.sqrt(jnp.maximum(spells, 1))
        trial = [
            jnp.where(empty, z.T, x.T + (number % len(free) == i) * width * z.T).T
            for i, (x, z) in enumerate(zip(free, normals, strict=True))
        ]
        new = log_density(trial)
        accepted = empty | (new - old > jnp.log(uniforms[1]))
        return jax.tree.map(lambda new, old: jnp.where(accepted, new.T, old.T).T, (trial, new), carry), None

    # The first step stays where it is, and so finds the density there.
    steps, keys = 1 + _DURATION_STEPS * len(free), jax.random.split(key, 1 + len(free))
    uniforms = jax.random.uniform(keys[0], (steps, 2, size), table.dtype)
    normals = [
        jax.random.normal(key, (steps, *x.shape), x.dtype) for key, x in zip(keys[1:], free, strict=True)
    ]
    start = (free, jnp.full_like(spells, -jnp.inf))
    return law_at(jax.lax.scan(step, start, (jnp.arange(steps), uniforms, normals))[0][0])


def _seeded(members: Float[Array, "T L"], series: Series, key: PRNGKeyArray) -> Float[Array, "T L"]:
    """Give each empty regime a random run of rows."""
    row = jnp.arange(len(members))[:, None]
    begin = jax.random.randint(key, (1, members.shape[1]), 0, jnp.maximum(series.valid.sum() - _SEED_ROWS, 1))
    window = (begin <= row) & (row < begin + _SEED_ROWS) & series.valid[:, None]
    return jnp.where(members.any(axis=0, keepdims=True), members, window)


def start_hdp(template: RegimeModel, series: Series, regimes: Array | int = 1) -> HDPState:
    """A state in which that many regimes take the rows in turn. The template's are the truncation level."""
    model, series = matched(template, series)
    even = jnp.full(model.regimes, 1 / model.regimes, series.values.dtype)
    row = jnp.arange(len(series.valid), dtype=even.dtype)
    path = jnp.minimum(row / series.valid.sum() * regimes, regimes - 1).astype(jnp.int32)
    means = (jnp.asarray(shape / rate, even.dtype) for shape, rate in zip(SHAPES, RATES, strict=True))
    return HDPState(
        model.replace(initial=FreeStart(even)),
        Concentrations(*means),
        with_true_ages(Path(path, 0 * path), ~series.continues),
    )


@jax.jit
def sweep_hdp(
    state: HDPState,
    series: Series,
    key: PRNGKeyArray,
    prior: Prior = DEFAULT_PRIOR,
    explore: Array | bool = False,
) -> HDPState:
    """Draw the parameters given the path, and then the path.

    With `explore`, empty regimes are fitted to random rows, which finds new ones much sooner than the prior
    does. Such sweeps do not keep the posterior, so they are for the start of warm-up.
    """
    keys = jax.random.split(key, 5)
    model, concentrations = _draw_moves(state, series, keys[0])
    probs = model.transition.probs
    members = jax.nn.one_hot(state.path.regimes, model.regimes, dtype=probs.dtype) * series.valid[:, None]
    members = jnp.where(explore, _seeded(members, series, keys[1]), members)
    model = model.replace(
        transition=model.transition.replace(probs=normalise(probs + explore * _SEED_MOVE * (probs > 0))),
        emission=model.emission.drawn(series, Weights(members), prior.scaled_to(series), keys[2]),
    )
    if model.duration is None:
        return HDPState(model, concentrations, sample_spells(model, series, keys[3]))
    model = model.replace(duration=_draw_durations(state, series, keys[4]))
    return HDPState(model, concentrations, particle_filter(model, series, keys[3], FILTER, state.path).path)
