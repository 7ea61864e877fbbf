"""A model's parameters by name, as its supports list them."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.supports import AbstractSupport, Auxiliary, Simplex


def _located(model: RegimeModel) -> dict[str, tuple[int, AbstractSupport]]:
    """A parameter has its field's name. Probabilities have their part's too, and repeats are numbered."""
    leaves = jax.tree.leaves_with_path(model.supports(), is_leaf=lambda x: isinstance(x, AbstractSupport))
    located, seen = {}, collections.Counter[str]()
    for position, (path, support) in enumerate(leaves):
        if isinstance(support, AbstractSupport) and not isinstance(support, Auxiliary):
            name = f"{path[0].name}_probs" if isinstance(support, Simplex) else path[-1].name
            located[f"{name}_{seen[name]}" if seen[name] else name] = position, support
            seen[name] += 1
    return located


def supports(model: RegimeModel) -> dict[str, AbstractSupport]:
    return {name: support for name, (_, support) in _located(model).items()}


def parameters(model: RegimeModel) -> dict[str, Any]:
    """Weights, such as a network's counts, come as probabilities."""
    leaves, found = jax.tree.leaves(model), {}
    for name, (position, support) in _located(model).items():
        value, weights = leaves[position], isinstance(support, Simplex) and not support.normalised
        found[name] = value / value.sum(axis=-1, keepdims=True).clip(1e-30) if weights else value
    return found


def with_parameters(model: RegimeModel, values: Mapping[str, Array | np.ndarray]) -> RegimeModel:
    leaves, structure = jax.tree.flatten(model)
    for name, (position, _) in _located(model).items():
        leaves[position] = values[name]
    return jax.tree.unflatten(structure, leaves)


def in_units(
    model: RegimeModel, shift: Float[np.ndarray, " C"], scale: Float[np.ndarray, " C"]
) -> RegimeModel:
    """The model for `shift + scale * column`."""
    return model.replace(emission=model.emission.in_units(shift, scale))
