"""A model's parameters by name, as its supports list them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.emissions.linear_network import LinearNetwork
from jaxregime.parts.supports import AbstractSupport, Covariance, Simplex, imposed, locate

Names = str | Iterable[str] | Mapping[str, ArrayLike]

_SYNONYMS = {
    "variances": "covariances",
    "covariances": "variances",
    "means": "intercepts",
    "intercepts": "means",
}


def supports(model: RegimeModel) -> dict[str, AbstractSupport]:
    return {name: support for name, (_, support) in locate(model.supports()).items()}


def parameters(model: RegimeModel) -> dict[str, Any]:
    """Each parameter by name. Weights, such as a network's counts, come as probabilities."""
    leaves, found = jax.tree.leaves(model), {}
    for name, (position, support) in locate(model.supports()).items():
        value, weights = leaves[position], isinstance(support.kind, Simplex) and not support.kind.normalised
        found[name] = value / value.sum(axis=-1, keepdims=True).clip(1e-30) if weights else value
    return found


def with_parameters(model: RegimeModel, values: Mapping[str, Array | np.ndarray]) -> RegimeModel:
    """A copy with these values. Parameters that are not named stay."""
    leaves, structure = jax.tree.flatten(model)
    for name, (position, _) in locate(model.supports()).items():
        leaves[position] = values.get(name, leaves[position])
    return jax.tree.unflatten(structure, leaves)


def resolve(model: RegimeModel, name: str) -> list[str]:
    """The parameters that a user's name stands for: one, or the same one in each part of the emission."""
    known = list(supports(model))
    own = list(locate(model.emission.supports()))
    meant = [
        each for each in own if each in known and re.sub(r"_\d+$", "", each) in (name, _SYNONYMS.get(name))
    ]
    if not meant and name not in known:
        raise ValueError(f"The model has no parameter {name!r}. It has {', '.join(known)}.")
    return meant or [name]


def spread_over(name: str, given: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """An array with too few axes counts from the regimes' axis, and is the same along the others."""
    array = np.asarray(given)
    spare = () if name == "transition_probs" else (1,) * (len(shape) - array.ndim)
    try:
        return np.broadcast_to(array.reshape(*array.shape, *spare), shape)
    except ValueError as error:
        raise ValueError(f"{name!r} has the shape {shape}; got {array.shape}.") from error


def _masks(model: RegimeModel, names: Names, tying: bool) -> dict[str, np.ndarray]:
    values, kinds = parameters(model), supports(model)
    masks: dict[str, np.ndarray] = {}
    listed = (
        names
        if isinstance(names, Mapping)
        else dict.fromkeys([names] if isinstance(names, str) else names, True)
    )
    for given, cells in listed.items():
        for name in resolve(model, given):
            shape = values[name].shape
            # A tie's mask has no axis of regimes.
            mask = spread_over(
                name, np.asarray(cells, bool)[None] if tying else cells, (1, *shape[1:]) if tying else shape
            )
            mask, kind = mask.astype(bool), kinds[name].kind
            whole = (
                (-2, -1) if isinstance(kind, Covariance) else (-1,) * (tying and isinstance(kind, Simplex))
            )
            if (mask.any(axis=whole) != mask.all(axis=whole)).any():
                raise ValueError(f"{name!r} can be restricted only a whole matrix or distribution at a time.")
            if tying and name in ("initial_probs", "transition_probs", "slopes"):
                raise ValueError(f"{name!r} cannot be tied between regimes.")
            if _of_network(model, name):
                raise ValueError(f"{name!r} belongs to a network, whose parameters cannot be fixed or tied.")
            masks[name] = mask | masks.get(name, False)
    return masks


def _of_network(model: RegimeModel, name: str) -> bool:
    if model.network is None:
        return False
    linear = isinstance(model.network, LinearNetwork) and name in ("intercepts", "coefficients", "variances")
    return linear or (name == "emission_probs" and model.network.discrete is not None)


def restrict(model: RegimeModel, *, fixed: Names = (), tied: Names = ()) -> RegimeModel:
    """The model with parameters that a fit leaves `fixed` at their values, or keeps `tied` between regimes.

    Each is a list of names, or a mapping from a name to a mask of its cells.
    """
    free = model.replace(fixed=None, tied=None)
    masks = {"fixed": _masks(free, fixed, False) or None, "tied": _masks(free, tied, True) or None}
    for name in (masks["fixed"] or {}).keys() & (masks["tied"] or {}).keys():
        if (masks["fixed"][name] & masks["tied"][name]).any():  # type: ignore[index]
            raise ValueError(f"{name!r} cannot be both fixed and tied.")
    restricted = free.replace(**masks)
    return imposed(restricted, restricted)
