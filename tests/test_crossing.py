"""Every emission with every kind of transition and of duration.

Families sit side by side in a few models, since each model takes long to compile.
"""

import itertools

import jax
import numpy as np
import optax
import pytest

import jaxregime as jxr
from jaxregime.bayes.priors import ModelPrior
from jaxregime.bayes.target import make_target
from jaxregime.tables import saving
from tests.examples import LAWS, with_durations, with_gaps
from tests.families import EMISSIONS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64", "quick_compiles")]

ROWS = 60
GROUPS = [
    ("student_t", "poisson", "gamma", "zero_inflated_gamma", "categorical", "diagonal_gaussian"),
    ("von_mises", "numpyro", "numpyro_counts", "own", "network", "gaussian"),
    ("mixed_network", "regression"),
    ("linear_network", "gaussian_mixture", "diagonal_gaussian_mixture", "bernoulli"),
    ("mean_adjusted", "bernoulli", "diagonal_gaussian"),
]
TRANSITIONS = ("constant", "level", "value", "covariate")
DURATIONS = (None, *LAWS)
# Each group meets each transition and each duration, and so does each transition meet each duration.
CASES = [
    (group, TRANSITIONS[(g + d) % 4], duration)
    for (g, group), (d, duration) in itertools.product(enumerate(GROUPS[:-1]), enumerate(DURATIONS))
] + [(GROUPS[-1], transition, None) for transition in TRANSITIONS]
FEWER_CASES = CASES[::3]


def build(group, transition, duration):
    rng, parts = np.random.default_rng(0), [EMISSIONS[name]() for name in group]
    emission, probs = jxr.Product(parts), np.array([[0.8, 0.2], [0.3, 0.7]])
    z = 0 if parts[0].is_normal else emission.width - 1
    slopes, levels = np.array([[[0], [0.8]], [[-0.5], [0]]]), int(emission.discrete.cardinalities[0])
    moves = {
        "constant": lambda: jxr.ConstantTransition(probs),
        "level": lambda: jxr.DrivenTransition(rng.dirichlet([4, 4], (levels, 2))),
        "value": lambda: jxr.LogitTransition(probs, slopes, z_value=z),
        "covariate": lambda: jxr.LogitTransition(probs, slopes),
    }[transition]()
    model = jxr.RegimeModel(jxr.FreeStart([0.5, 0.5]), moves, emission)
    return model if duration is None else with_durations(rng, model, duration)


def sample(model, group):
    """With gaps in every column that is modelled. The moves are the group's plain ones."""
    rng, plain = np.random.default_rng(1), build(group, "constant", None)
    covariates = rng.normal(size=(ROWS, model.covariates))
    given = covariates[:, : plain.covariates] if plain.covariates else None
    drawn = jxr.simulate(plain, jax.random.key(0), ROWS, covariates=given).series
    return jxr.make_series(
        model, with_gaps(rng, drawn.values), with_gaps(rng, drawn.levels), covariates=covariates
    )


def test_nothing_is_left_out():
    assert [set(each) for each in zip(*FEWER_CASES, strict=True)] == [{*GROUPS}, {*TRANSITIONS}, {*DURATIONS}]
    assert {name for group in GROUPS for name in group} == set(EMISSIONS) - {"per_column"}


@pytest.mark.parametrize(
    ("group", "transition", "duration"), CASES, ids=lambda x: x[0] if type(x) is tuple else x
)
def test_it_fits_forecasts_and_saves(group, transition, duration, tmp_path, full):
    if not full and (group, transition, duration) not in FEWER_CASES:
        pytest.skip("it runs with --full")
    model = build(group, transition, duration)
    series = sample(model, group)
    result = jxr.em(model, series, max_iter=4, tol=0)
    assert np.diff(result.trace).min() > -1e-9
    assert result.trace[-1] > result.trace[0] + 1

    saving.write(tmp_path / "model.npz", {"model": result.model})
    opened = saving.read(tmp_path / "model.npz", lambda model: model)
    jax.tree.map(np.testing.assert_array_equal, opened, result.model)

    ahead = jxr.forecast(opened, series, 2, covariates=np.zeros((2, model.covariates)))
    np.testing.assert_allclose(ahead.regimes.sum(axis=1), 1)
    assert np.isfinite(ahead.means).all()


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group[0])
def test_optax_and_the_samplers_take_it(group):
    model = build(group, "covariate", None)
    model = model if model.network is None else build(group, "constant", None)
    series = sample(model, group)
    if model.network is None:
        result = jxr.em(model, series, optimiser=optax.adam(0.02), max_iter=5, tol=0)
        assert result.objective > result.trace[0]

    target = make_target(ModelPrior(model, series), series, np.full((ROWS, 2), 0.5))

    def log_posterior(free):
        drawn, log_prior = target.at(free)
        return log_prior + jxr.log_likelihood(drawn, series)

    slope = jax.jit(jax.grad(log_posterior))(0 * target.scales)
    assert len(slope) == jxr.parts.supports.count_parameters(model)
    assert np.isfinite(slope).all()
