"""The M-step of parameters that restrictions, or a shared term, keep from being fitted on their own."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import expected_log, normalise
from jaxregime.model import markov
from jaxregime.model.expectations import Expectations
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.spells import to_spells
from jaxregime.parts.emissions.product import blocks_of
from jaxregime.parts.initial import StationaryStart
from jaxregime.parts.newton import newton_step, pack
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series
from jaxregime.parts.supports import imposed, locate


def _entangled_parts(model: RegimeModel, series: Series) -> list[Any]:
    leaves, located = jax.tree.leaves(model), locate(model.supports()) if model.fixed or model.tied else {}
    restricted = {
        id(leaves[at])
        for name, (at, _) in located.items()
        if name in [*(model.fixed or ()), *(model.tied or ())]
    }
    blocks = blocks_of(model.emission)
    everyone = [model.initial, model.transition, model.duration, *(part for part, _ in blocks)]
    parts = [part for part in everyone if restricted & set(map(id, jax.tree.leaves(part)))]
    parts += [part for part, _ in blocks if part.memory]
    if model.logit is not None and isinstance(model.initial, StationaryStart):
        parts += [model.transition, model.duration]
    if series.has_z_gaps:  # the move out of a gap depends on what the emission says of Z
        z = model.z_value
        parts += [part for part, at in blocks if (part.discrete if z is None else z in range(at.stop)[at])]
    return parts


def _expected_log_joint(
    model: RegimeModel, series: Series, expected: Expectations, prior: Prior
) -> Float[Array, ""]:
    model = model.for_training(prior)
    starts, moves, states, *driver = expected.uses
    potentials: tuple
    if expected.by_age is None:
        potentials = markov.potentials(model, series)
    else:
        spells = to_spells(model, series, expected.by_age.starts.shape[1])
        potentials = (spells.log_initial, spells.log_moves, spells.log_driver)
    by_moves = sum(jax.tree.leaves(jax.tree.map(expected_log, (starts, moves, *driver), potentials)))
    return by_moves + model.emission.expected_log_prob(series, states) + model.log_prior(prior)


def maximise_jointly(
    old: RegimeModel, proposal: RegimeModel, series: Series, expected: Expectations, prior: Prior
) -> RegimeModel:
    """Take the parts' own M-steps as far as they gain, and then one Newton step in the entangled ones."""
    if not (parts := _entangled_parts(old, series)):
        return proposal

    def objective(model: RegimeModel) -> Float[Array, ""]:
        return _expected_log_joint(model, series, expected, prior)

    before, structure = jax.tree.flatten(old)
    entangled, of_network = (set(map(id, jax.tree.leaves(tree))) for tree in (parts, old.network))
    proposed = jax.tree.leaves(imposed(proposal, old, normalise(expected.weights.regimes.sum(axis=0))))
    choices = [
        jnp.stack([new, was if id(was) in entangled else new, was])
        for new, was in zip(proposed, before, strict=True)
    ]
    best = jnp.nanargmax(
        jax.lax.map(lambda leaves: objective(jax.tree.unflatten(structure, leaves)), choices)
    )
    leaves = [choice[best] for choice in choices]

    # A network's padded tables are too many for Newton's method.
    located = locate(jax.tree.unflatten(structure, leaves).supports()).values()
    moving = {at: support for at, support in located if id(before[at]) in entangled - of_network}
    if not moving:
        return jax.tree.unflatten(structure, leaves)
    free, unpack = pack({at: support.unconstrain(leaves[at]) for at, support in moving.items()}, 1)

    def model_at(free: Float[Array, "1 P"]) -> RegimeModel:
        moved = {at: moving[at].constrain(value, leaves[at]) for at, value in unpack(free).items()}
        return jax.tree.unflatten(structure, [moved.get(at, leaf) for at, leaf in enumerate(leaves)])

    return model_at(newton_step(lambda free: objective(model_at(free))[None], free))
