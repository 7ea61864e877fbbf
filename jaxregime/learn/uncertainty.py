"""Standard errors, from the curvature of the objective."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxregime.learn.steps import log_likelihood_within
from jaxregime.model.inference import enough_ages
from jaxregime.model.parameters import parameters
from jaxregime.model.regime_model import RegimeModel, matched
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series, Units
from jaxregime.parts.supports import Contrasts, Simplex, locate

MOST_PARAMETERS = 2000
_FLAT = 1e-9  # a curvature, where each parameter's own is one

Cells = dict[int, Any]  # by a leaf's position: which of its free numbers are coordinates


def _coordinates(model: RegimeModel) -> Cells:
    """No two coordinates do the same, and each does something."""
    leaves, cells = jax.tree.leaves(model), {}
    for position, support in locate(model.supports()).values():
        value = np.asarray(leaves[position])
        varies = np.array(support.varies(jnp.asarray(value)))
        if isinstance(support.kind, Simplex):
            np.put_along_axis(varies, np.where(varies, value, -1).argmax(axis=-1)[..., None], False, axis=-1)
        cells[position] = np.flatnonzero(varies[..., 1:] if isinstance(support.kind, Contrasts) else varies)
    return cells


def _moved(model: RegimeModel, cells: Cells, change: Float[Array, " P"]) -> RegimeModel:
    (leaves, structure), done = jax.tree.flatten(model), 0
    for position, support in locate(model.supports()).values():
        free, own = support.unconstrain(leaves[position]), cells[position]
        free = free.ravel().at[own].add(change[done : done + len(own)]).reshape(free.shape)
        leaves[position], done = support.constrain(free, leaves[position]), done + len(own)
    return jax.tree.unflatten(structure, leaves)


def _with_point_tables(model: RegimeModel) -> RegimeModel:
    def visit(node: Any) -> Any:
        return node.replace(score="bic") if isinstance(node, Network) else node

    return jax.tree.map(visit, model, is_leaf=lambda node: isinstance(node, Network))


def _along_axes(function: Callable[[Array], Any], origin: Float[Array, " P"]) -> Any:
    return jax.lax.map(
        lambda axis: jax.jvp(function, (origin,), (axis,))[1], jnp.eye(len(origin), dtype=origin.dtype)
    )


@partial(jax.jit, static_argnames="ages")
def _information(
    model: RegimeModel, series: Series, prior: Prior, cells: Cells, ages: int
) -> Float[Array, "P P"]:
    model, series = matched(_with_point_tables(model), series)
    prior = prior.scaled_to(series)

    def loss(change: Float[Array, " P"]) -> Float[Array, ""]:
        near = _moved(model, cells, change).for_training(prior)
        return -log_likelihood_within(near, series, ages)[0] - near.log_prior(prior)

    return _along_axes(jax.grad(loss), jnp.zeros(sum(map(len, cells.values())), series.values.dtype))


@jax.jit
def _slopes(model: RegimeModel, cells: Cells, units: Units) -> dict[str, Array]:
    """Of each parameter, in these units, along each coordinate."""
    origin = jnp.zeros(sum(map(len, cells.values())))
    return _along_axes(lambda change: parameters(_moved(model, cells, change).in_units(units)), origin)


def standard_errors(model: RegimeModel, series: Series, prior: Prior, units: Units) -> dict[str, np.ndarray]:
    """Of each parameter in these units, by the delta method. NaN where the objective has no peak in it."""
    cells = _coordinates(model)
    if (size := sum(map(len, cells.values()))) > MOST_PARAMETERS:
        raise ValueError(
            f"The model has {size:,} parameters; the limit for standard errors is {MOST_PARAMETERS:,}."
        )
    if not size:
        return {name: np.zeros(value.shape) for name, value in parameters(model).items()}
    information = np.nan_to_num(
        np.array(_information(model, series, prior.unpooled, cells, enough_ages(model, series)))
    )
    scale = np.abs(np.diagonal(information)) ** 0.5
    scale = 1 / np.where(scale > 0, scale, 1)
    sizes, axes = np.linalg.eigh((information + information.T) / 2 * np.outer(scale, scale))
    errors = {}
    for name, slope in jax.device_get(_slopes(model, cells, units)).items():
        squares = np.tensordot(axes.T * scale, slope, 1) ** 2
        unknown = squares[sizes <= _FLAT].sum(axis=0) > 1e-6 * squares.sum(axis=0)
        errors[name] = np.where(
            unknown, np.nan, np.tensordot(1 / sizes[sizes > _FLAT], squares[sizes > _FLAT], 1) ** 0.5
        )
    return errors
