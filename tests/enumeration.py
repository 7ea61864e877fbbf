"""The truth for small problems: a sum over every path and every way to fill the gaps."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.special import logsumexp

import jaxregime as jxr


def all_paths(regimes, rows):
    return np.array(list(itertools.product(range(regimes), repeat=rows)))


def marginals(paths, weights):
    one_hot = paths[..., None] == np.arange(paths.max() + 1)
    return np.einsum("p,ptk->tk", weights / weights.sum(), one_hot)


def enumerate_chain(log_initial, log_transition, log_emission):
    """The log likelihood, the smoothed probabilities, and the paths with their log probabilities."""
    rows, regimes = log_emission.shape
    paths, steps = all_paths(regimes, rows), np.arange(rows)
    moves = np.broadcast_to(log_transition, (rows - 1, regimes, regimes))
    scores = log_initial[paths[:, 0]] + log_emission[steps, paths].sum(1)
    scores = scores + moves[steps[:-1], paths[:, :-1], paths[:, 1:]].sum(1)
    total = logsumexp(scores)
    return total, marginals(paths, np.exp(scores - total)), paths, scores


def row_probability(emission, regime, rows):
    """The probability of complete rows, [..., N], straight from the documented layout of the tables."""
    probability = 1.0
    for child in range(rows.shape[-1]):
        if isinstance(emission, jxr.Categorical):
            probability *= emission.probs[regime, child, rows[..., child]]
            continue
        counts = emission.counts[regime, child]
        parents = np.flatnonzero(np.asarray(emission.adjacency)[regime, :, child])
        table_row = rows[..., parents] @ counts.shape[-1] ** np.arange(len(parents))
        probability *= (counts / counts.sum(-1, keepdims=True))[table_row, rows[..., child]]
    return probability


def fillings_of(model, levels):
    gaps = np.argwhere(levels < 0)
    choices = [range(np.asarray(model.emission.cardinalities)[column]) for _, column in gaps]
    fillings = np.array(list(itertools.product(*choices)), int)
    filled = np.tile(levels, (len(fillings), 1, 1))
    filled[:, gaps[:, 0], gaps[:, 1]] = fillings
    return filled


def path_probabilities(model, levels):
    """p(path, observed cells) for each path. It can be differentiated with respect to the model."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))
    xp, model = (jnp, model) if traced else (np, jax.device_get(model))
    filled = fillings_of(model, levels)
    paths, steps = all_paths(model.regimes, len(levels)), np.arange(len(levels))
    emitted = xp.stack([row_probability(model.emission, k, filled) for k in range(model.regimes)], axis=-1)
    probs = model.transition.probs
    if model.transition.driver is None:
        moved = probs[paths[:, :-1], paths[:, 1:]][None]
    else:
        moved = probs[filled[:, None, :-1, model.transition.driver], paths[None, :, :-1], paths[None, :, 1:]]
    joint = emitted[:, steps, paths].prod(-1) * moved.prod(-1)
    return paths, model.initial.probs[paths[:, 0]] * joint.sum(0)


def duration_law(duration, ages):
    """P(X = age) and P(X >= age), [K, ages], for the count X that is one less than the duration."""
    duration, age = jax.device_get(duration), np.arange(ages)
    if isinstance(duration, jxr.DurationTable):
        hazards = duration.hazards[:, np.minimum(age, duration.hazards.shape[1] - 1)]
        at_least = np.cumprod(np.pad(1 - hazards[:, :-1], ((0, 0), (1, 0)), constant_values=1), axis=1)
        return at_least * hazards, at_least
    rates = duration.rates[:, None].astype(float)
    shapes = duration.shapes[:, None].astype(float) if isinstance(duration, jxr.NegativeBinomial) else 1
    law = (
        stats.poisson(rates)
        if isinstance(duration, jxr.Poisson)
        else stats.nbinom(shapes, shapes / (shapes + rates))
    )
    return law.pmf(age), law.sf(age - 1)


def spell_prior(model, paths, drivers=None, oldest=400):
    """P(path | Z) for each sequence of Z and each path, summed over the age at which the series starts."""
    model, rows = jax.device_get(model), paths.shape[1]
    exactly, at_least = duration_law(model.duration, oldest + rows)
    hazards = np.divide(exactly, at_least, out=np.ones_like(exactly), where=at_least > 1e-300).clip(0, 1)
    jumps = model.transition.probs.reshape(-1, model.regimes, model.regimes)
    shifts = np.zeros((model.regimes, 1)) if model.duration.shifts is None else model.duration.shifts
    drivers = np.zeros((1, rows), int) if drivers is None else drivers

    by_age = at_least[:, :oldest] if model.duration.censored else np.ones((model.regimes, 1))
    if isinstance(model.initial, jxr.StationaryStart):
        start = np.linalg.matrix_power((jumps[0] + np.eye(model.regimes)) / 2, 500)[0] * by_age.sum(1)
    else:
        start = model.initial.probs
    weight = ((start / start.sum())[:, None] * by_age / by_age.sum(1, keepdims=True))[paths[:, 0]][None]
    age = np.tile(np.arange(by_age.shape[1]), (len(paths), 1))
    for row in range(rows - 1):
        now, then, z = paths[:, row], paths[:, row + 1], drivers[:, row, None]
        raised = hazards[now[:, None], age] * np.exp(shifts[now, z])[..., None]
        hazard = raised / (raised + 1 - hazards[now[:, None], age])
        weight = weight * np.where(
            (now == then)[:, None], 1 - hazard, hazard * jumps[z, now, then][..., None]
        )
        age = np.where((now == then)[:, None], age + 1, 0)
    return weight.sum(-1)


def spell_path_probabilities(model, levels):
    """`path_probabilities` for a model with durations."""
    model = jax.device_get(model)
    filled, paths = fillings_of(model, levels), all_paths(model.regimes, len(levels))
    emitted = np.stack([row_probability(model.emission, k, filled) for k in range(model.regimes)], axis=-1)
    driver, prior = model.transition.driver, None
    if driver is None:
        prior = spell_prior(model, paths)
    else:
        distinct, which = np.unique(filled[..., driver], axis=0, return_inverse=True)
        prior = spell_prior(model, paths, distinct)[which.ravel()]
    return paths, (emitted[:, np.arange(len(levels)), paths].prod(-1) * prior).sum(0)
