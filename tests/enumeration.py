"""The truth for small problems: a sum over every path and every way to fill the gaps."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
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


def path_probabilities(model, levels):
    """p(path, observed cells) for each path. It can be differentiated with respect to the model."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model))
    xp, model = (jnp, model) if traced else (np, jax.device_get(model))
    gaps = np.argwhere(levels < 0)
    choices = [range(np.asarray(model.emission.cardinalities)[column]) for _, column in gaps]
    fillings = np.array(list(itertools.product(*choices)), int)
    filled = np.tile(levels, (len(fillings), 1, 1))
    filled[:, gaps[:, 0], gaps[:, 1]] = fillings

    paths, steps = all_paths(model.regimes, len(levels)), np.arange(len(levels))
    emitted = xp.stack([row_probability(model.emission, k, filled) for k in range(model.regimes)], axis=-1)
    probs = model.transition.probs
    if model.transition.driver is None:
        moved = probs[paths[:, :-1], paths[:, 1:]][None]
    else:
        moved = probs[filled[:, None, :-1, model.transition.driver], paths[None, :, :-1], paths[None, :, 1:]]
    joint = emitted[:, steps, paths].prod(-1) * moved.prod(-1)
    return paths, model.initial.probs[paths[:, 0]] * joint.sum(0)
