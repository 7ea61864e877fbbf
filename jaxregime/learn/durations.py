"""The M-step of any law of durations: one step of Fisher scoring, taken only if it gains."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import contract, finite_log
from jaxregime.kernels.factors import factorise
from jaxregime.model.expectations import AgeCounts
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.spells import dynamics
from jaxregime.parts.durations import AbstractDuration
from jaxregime.parts.logit import Drive
from jaxregime.parts.newton import pack
from jaxregime.parts.prior import Prior
from jaxregime.parts.supports import constrain, unconstrain

_STEP_SIZES = (0.0, 1.0, 0.3, 0.03)
_LONGEST_STEP = 0.5  # in standard deviations of the prior


def maximise_duration(
    model: RegimeModel, counts: AgeCounts, drive: Drive | None, prior: Prior
) -> AbstractDuration:
    """Regimes have their own parameters, so each gets its own information matrix."""
    duration, ages = model.duration, counts.starts.shape[1]
    assert duration is not None
    free, unpack = pack(unconstrain(duration), model.regimes)

    def law(free: Float[Array, "K P"]) -> AbstractDuration:
        return constrain(duration, unpack(free))

    def expected_log_joint(odds: tuple[Array, Array]) -> Float[Array, ""]:
        log_initial, log_moves, _ = dynamics(model, ages, drive, odds=odds)
        pairs = zip((counts.starts, *counts.moves[:2]), (log_initial, *log_moves[:2]), strict=True)
        return jnp.sum(jnp.stack([jnp.sum(count * finite_log(log)) for count, log in pairs]))

    def odds_at(shared: Float[Array, " P"]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return (law(free + shared[None]).shifted_log_odds(ages, drive),) * 2

    slopes, odds = jax.jacfwd(odds_at, has_aux=True)(jnp.zeros_like(free[0]))
    pulls = jax.grad(expected_log_joint)(odds)
    gradient = (pulls[0][..., None] * slopes[0]).sum(axis=1) + (pulls[1][..., None] * slopes[1]).sum(
        axis=(0, 2)
    )
    at_risk, hazard = counts.moves.stay + counts.moves.leave, jax.nn.sigmoid(odds[1])
    weighted = (at_risk * hazard * (1 - hazard))[..., None] * slopes[1]
    information = contract("zkap,zkaq->kpq", weighted, slopes[1])
    damping = prior.duration + jnp.finfo(free.dtype).eps ** 0.5 * (1 + jnp.diagonal(information, 0, 1, 2))
    factors = factorise(information + jax.vmap(jnp.diag)(damping))
    step = factors.solve((gradient - prior.duration * free)[..., None])[..., 0]
    step /= jnp.maximum(jnp.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP, 1)

    def objective(free: Float[Array, "K P"]) -> Float[Array, ""]:
        return expected_log_joint(law(free).shifted_log_odds(ages, drive)) - 0.5 * prior.duration * jnp.sum(
            free**2
        )

    candidates = jnp.stack([free + size * jnp.nan_to_num(step) for size in _STEP_SIZES])
    return law(candidates[jnp.nanargmax(jax.vmap(objective)(candidates))])
