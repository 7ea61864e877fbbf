import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxregime as jxr
from jaxregime.parts.supports import constrain, unconstrain
from tests.examples import poster_frame, random_model, two_normals, with_durations, with_gaps

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "law", "regimes"),
    [
        ("hmm", "negative_binomial", 3),
        pytest.param("sdo", "poisson", 2, marks=slow),
        pytest.param("sdo", "table", 3, marks=slow),
        pytest.param("gbn", "geometric", 2, marks=slow),
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_em_never_falls_and_ends_where_the_gradient_vanishes(kind, law, regimes):
    rng = np.random.default_rng(0)
    base = random_model(rng, kind, regimes, (3, 2, 3, 3), **{"score": "bic"} if kind == "gbn" else {})
    model = with_durations(rng, base, law, stationary=kind == "hmm", ages=24)
    first = np.arange(600) % 30 == 0  # many series, so that the start's term matters
    levels = with_gaps(rng, jxr.simulate(model, jax.random.key(0), 600, first).series.levels, 0.05)
    series = jxr.make_series(model, levels=levels, first=first)
    result = jxr.em(model, series, max_iter=2500, tol=1e-14)
    trace = np.asarray(result.trace[: result.iterations + 1])
    assert np.diff(trace).min() > 1e-9 * trace[0]

    def objective(free):
        prior = jxr.Prior().scaled_to(series)
        moved = constrain(result.model, free).for_training(prior)
        return jxr.log_likelihood(moved, series) + moved.log_prior(prior)

    value, gradient = jax.jit(jax.value_and_grad(objective))(unconstrain(result.model))
    np.testing.assert_allclose(value, result.objective)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 1e-3


@slow
def test_an_optimiser_reaches_the_same_fit():
    model = two_normals(jxr.Poisson([8.0, 20.0]))
    series = jxr.make_series(model, poster_frame()[0].to_numpy())
    by_em, by_gradient = (
        jxr.em(model, series, tol=1e-12),
        jxr.em(model, series, tol=1e-12, optimiser=optax.lbfgs()),
    )
    assert by_gradient.converged
    np.testing.assert_allclose(by_gradient.model.duration.rates, by_em.model.duration.rates, rtol=1e-4)


@slow
def test_ages_grow_outside_jit_and_set_a_status_inside():
    model = two_normals(jxr.Poisson([20.0, 20.0]), (0.0, 30.0), (1.0, 1.0))
    paths = [np.repeat([0, 1, 0, 1, 0], lengths) for lengths in ([15, 20, 300, 25, 10], [70, 80, 70, 80, 70])]
    long, short = (jxr.make_series(model, np.random.default_rng(0).normal(30 * path)) for path in paths)
    uncapped = jxr.em(model.replace(duration=jxr.Poisson([20.0, 20.0], ages=370)), long, tol=1e-12)
    grown = jxr.em(model, long, tol=1e-12)
    assert grown.converged
    np.testing.assert_allclose(grown.objective, uncapped.objective)
    batch = jax.tree.map(lambda *x: jnp.stack(x), long, short)
    statuses = jax.jit(jax.vmap(jxr.em, (None, 0)))(model, batch).status
    assert statuses.tolist() == [jxr.Status.AGES_BIND, jxr.Status.CONVERGED]
