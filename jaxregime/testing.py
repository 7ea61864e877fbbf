"""A conformance test for emission families, yours or the package's."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxregime.learn.loop import Status, em
from jaxregime.model.inference import log_likelihood
from jaxregime.model.observations import make_series
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.simulation import simulate
from jaxregime.parts.emissions.base import AbstractEmission
from jaxregime.parts.emissions.family import AbstractFamily
from jaxregime.parts.emissions.product import blocks_of
from jaxregime.parts.initial import StationaryStart
from jaxregime.parts.newton import pack
from jaxregime.parts.series import Series, Units
from jaxregime.parts.supports import constrain, unconstrain
from jaxregime.parts.transitions import ConstantTransition
from jaxregime.tables import saving

_ROWS = 20_000
_MOST_ERRORS = 5.0  # standard errors


def _require(holds: object, failure: str) -> None:
    if not np.all(np.asarray(holds)):
        raise AssertionError(failure)


def _require_mean_zero(terms: np.ndarray, failure: str) -> None:
    _require(
        np.abs(terms.mean(axis=0)) <= _MOST_ERRORS * terms.std(axis=0) / len(terms) ** 0.5 + 1e-3, failure
    )


def _check_supports(emission: AbstractEmission) -> None:
    back = constrain(emission, unconstrain(emission))
    same = [np.allclose(*pair) for pair in zip(*map(jax.tree.leaves, (emission, back)), strict=True)]
    _require(same, "A parameter lies outside the support that `supports` gives it.")


def _check_score(emission: AbstractEmission, series: Series, states: Int[np.ndarray, " T"]) -> None:
    """Under a distribution's own draws, the derivatives of its log density have a mean of zero."""
    free, unpack = pack(unconstrain(emission), 1)

    def log_density(free: jax.Array) -> jax.Array:
        return constrain(emission, unpack(free)).log_prob(series)[np.arange(len(states)), states]

    _require(
        np.isfinite(jax.jit(log_density)(free)),
        "The density of one of the family's own draws is zero or NaN.",
    )
    scores = np.asarray(jax.jit(jax.jacfwd(log_density))(free))
    _require_mean_zero(
        scores, "The draws do not follow the density, or it lacks a term that a parameter enters."
    )


def _check_total(family: AbstractFamily, values: np.ndarray) -> None:
    """The density must give the middle half of the first regime's draws the share that they have."""
    one, (low, high) = (
        jax.tree.map(lambda x: x[0, 0], family),
        np.quantile(values, [0.25, 0.75], method="lower"),
    )
    inside, edges = (low < values) & (values <= high), np.linspace(low, high, 2001)
    points, step = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    if family.measure == "mass":
        inside, points, step = (low <= values) & (values <= high), np.arange(low, high + 1), 1
    total = step * np.exp(jax.vmap(one.log_density)(points)).sum()
    _require_mean_zero(inside - total, "The density does not add up to one.")


def _check_summaries(emission: AbstractEmission, series: Series, states: Int[np.ndarray, " T"]) -> None:
    rows, values = np.arange(len(states)), np.asarray(series.values)
    if series.unscored is not None:
        rows = rows[~np.asarray(series.unscored).any(axis=1)]
    given, values, own = (
        jax.tree.map(lambda x: x[rows], series.inputs),
        values[rows],
        (np.arange(len(rows)), states[rows]),
    )
    stated = jax.jit(jax.vmap(lambda given, _: emission.conditionals(given)[:3]))(given, rows)
    means, variances, probs = (None if x is None else np.asarray(x)[own] for x in stated)
    if probs is not None:
        drawn = np.asarray(series.levels)[rows, :, None] == np.arange(probs.shape[-1])
        _require_mean_zero(drawn - probs, "The draws do not have the stated probabilities.")
    if means is None or variances is None:
        return
    apart, angles = values - means, emission.marginals().circular
    circular = np.zeros(emission.width, bool) if angles is None else np.asarray(angles)
    with np.errstate(invalid="ignore"):
        first = np.where(circular, np.sin(apart), apart / variances**0.5)
        second = np.where(circular, np.cos(apart) - np.exp(-variances / 2), apart**2 / variances - 1)
    _require_mean_zero(
        np.where(np.isfinite(variances), [first, second], 0).swapaxes(0, 1),
        "The draws do not have the stated moments.",
    )
    for point in np.quantile(values, [0.1, 0.5, 0.9], axis=0):
        up_to = np.asarray(
            jax.jit(jax.vmap(lambda given, _, at=point: emission.cdf(at, given)))(given, rows)
        )[own]
        _require_mean_zero((values <= point) - up_to, "The draws do not follow the distribution function.")


def _check_units(model: RegimeModel, series: Series) -> None:
    shift, scale = np.full(model.emission.width, 0.7), np.full(model.emission.width, 2.5)
    for part, at in blocks_of(model.emission):
        if isinstance(part, AbstractFamily) and not (part.locations and part.measure == "density"):
            shift[at], scale[at] = 0, scale[at] if part.scales and part.measure == "density" else 1
    units = Units(shift, scale, np.full(model.covariates, -0.4), np.full(model.covariates, 1.5))
    covariates = 1.5 * series.covariates - 0.4 if model.covariates else None
    moved = make_series(
        model, shift[None] + scale[None] * series.values, series.levels, covariates=covariates
    )
    cells = len(series.valid) - (0 if series.unscored is None else series.unscored.sum(axis=0))
    change = log_likelihood(model.in_units(units), moved) - log_likelihood(model, series)
    _require(
        np.isclose(change, -np.sum(cells * np.log(scale)), atol=1e-6),
        "`locations` and `scales` do not undo a change of units.",
    )


def _check_fit(model: RegimeModel, series: Series, rng: np.random.Generator) -> None:
    rows = slice(_ROWS // 10)
    values, levels = (
        np.where(rng.random(x[rows].shape) < 0.1, gap, x[rows])
        for x, gap in ((series.values, np.nan), (series.levels, -1))
    )
    gappy = make_series(
        model, values, levels, covariates=series.covariates[rows] if model.covariates else None
    )
    result = em(model, gappy, max_iter=10, tol=0)
    _require(result.status != Status.FAILED, "A fit to data with gaps fails.")
    _require(np.diff(result.trace) >= -1e-9 * abs(result.objective), "An M-step lowers the objective.")
    _require(result.trace[-1] > result.trace[0], "The M-step does not move.")


def _check_saving(emission: AbstractEmission) -> None:
    with tempfile.TemporaryDirectory() as folder:
        saving.write(path := Path(folder) / "family.npz", {"emission": emission})
        opened = saving.read(path, lambda emission: emission)
    structures = {jax.tree.structure(opened), jax.tree.structure(emission)}
    _require(len(structures) == 1, "A saved family does not open whole.")


def check_family(emission: AbstractEmission, seed: int = 0) -> None:
    """Raise an AssertionError that says what is wrong, unless the family's methods agree with each other.

    `emission` holds typical parameters for two regimes or more.
    """
    if emission.regimes < 2:
        raise ValueError("Give the family's parameters for at least two regimes.")
    with jax.enable_x64(True):
        emission = jax.tree.map(lambda x: jnp.asarray(x, float if x.dtype.kind == "f" else None), emission)
        regimes, rng = emission.regimes, np.random.default_rng(seed)
        model = RegimeModel(
            StationaryStart(), ConstantTransition(0.9 * jnp.eye(regimes) + 0.1 / regimes), emission
        )
        covariates = jnp.asarray(rng.normal(size=(_ROWS, model.covariates))) if model.covariates else None
        path, series = simulate(model, jax.random.key(seed), _ROWS, covariates=covariates)
        states = sum(np.roll(path, back) * regimes**back for back in range(emission.memory + 1))
        _check_score(emission, series, np.asarray(states))
        if isinstance(emission, AbstractFamily):
            _check_total(emission, np.asarray(series.values)[np.asarray(path) == 0, 0])
        _check_summaries(emission, series, np.asarray(states))
        _check_supports(emission)
        _check_units(model, series)
        _check_fit(model, series, rng)
        _check_saving(emission)
