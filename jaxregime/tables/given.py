"""Parameters that a user gives, in the data's units."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxregime.model.parameters import parameters, resolve, spread_over, supports, with_parameters
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Units
from jaxregime.parts.supports import AbstractSupport, Angle, Simplex

GRAPHS = "adjacency"  # beside the parameters, where a model has networks


def by_parameter(model: RegimeModel, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Under the model's own names, and in its shapes."""
    shapes = {name: value.shape for name, value in parameters(model).items()}
    return {
        name: spread_over(name, np.asarray(value, float), shapes[name])
        for key, value in given.items()
        for name in resolve(model, key)
    }


def with_graphs(model: RegimeModel, adjacency: Any) -> RegimeModel:
    if (network := model.network) is None or np.shape(adjacency) != network.adjacency.shape:
        raise ValueError(
            f"{GRAPHS!r} takes the shape [regimes, parent, child], and needs a model with networks."
        )
    changed = network.with_adjacency(jnp.asarray(adjacency, bool))
    changed.__check_init__()
    return jax.tree.map(
        lambda node: changed if node is network else node, model, is_leaf=lambda node: node is network
    )


def _completed(name: str, support: AbstractSupport, given: np.ndarray, present: np.ndarray) -> np.ndarray:
    """NaN keeps the present value, or its share of what a row of probabilities has left."""
    free, kind = np.isnan(given), support.kind
    value = np.where(free, present, given)
    if isinstance(kind, Simplex):
        rest, left = (free * present).sum(-1, keepdims=True), 1 - np.nansum(given, -1, keepdims=True)
        value = np.where(free, present * left.clip(0) / np.where(rest > 0, rest, 1), given)
        allowed = np.asarray(kind.allowed)
        wrong = ((value < 0) | (value > 0) & ~allowed).any(axis=-1) | (np.abs(value.sum(axis=-1) - 1) > 1e-4)
        if (wrong := wrong & allowed.any(axis=-1)).any():
            raise ValueError(
                f"Each row of {name!r} must sum to one, with no probability below zero or on what the model "
                f"forbids; got {given[wrong][0].tolist()}."
            )
    elif not isinstance(kind, Angle):
        kept = np.asarray(kind.constrain(kind.unconstrain(jnp.asarray(value)), jnp.asarray(value)))
        possible = np.isfinite(kind.unconstrain(jnp.asarray(value))).all() and np.allclose(kept, value)
        if not possible:
            raise ValueError(f"{name!r} cannot be {given.tolist()}.")
    return value


def with_values(model: RegimeModel, values: Mapping[str, np.ndarray], units: Units) -> RegimeModel:
    """`model` is for standardised columns, and `units` lead from those to the values'."""
    users = model.in_units(units)
    present, kinds = parameters(users), supports(users)
    completed = {
        name: _completed(name, kinds[name], x, np.asarray(present[name])) for name, x in values.items()
    }
    return with_parameters(users, completed).in_units(units.inverse)
