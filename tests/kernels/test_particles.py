import jax
import numpy as np
import pytest

import jaxregime as jxr
from tests.examples import poster_frame, random_model, two_normals, with_durations

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow


def ten_rows():
    model = two_normals(jxr.Poisson([2.0, 4.0]))
    return model, jxr.make_series(model, np.random.default_rng(0).normal(0, 1.5, 10))


def every_feature():
    """Three regimes, a Z with gaps, two series and padding."""
    rng = np.random.default_rng(0)
    model = with_durations(rng, random_model(rng, "sdo", 3, (2, 2)), "negative_binomial", ages=24)
    levels = np.where(np.arange(10)[:, None] % 4 == 1, -1, rng.integers(0, 2, (10, 2)))
    return model, jxr.make_series(model, levels=levels, first=np.arange(10) == 6, length=12)


def assert_mean(samples, truth, most_error):
    error = samples.std(axis=0) / np.sqrt(len(samples))
    assert error.max() < most_error
    assert (np.abs(samples.mean(axis=0) - truth) <= 4.5 * error + 1e-3).all()


@pytest.mark.parametrize(
    ("problem", "filter"),
    [
        (ten_rows, jxr.DiscreteFilter(2)),
        (ten_rows, jxr.BootstrapFilter(8, resample_below=0.5)),
        pytest.param(ten_rows, jxr.BootstrapFilter(8, resample_below=0), marks=slow),
        pytest.param(ten_rows, jxr.BootstrapFilter(8, resample_below=1), marks=slow),
        pytest.param(every_feature, jxr.DiscreteFilter(2), marks=slow),
        pytest.param(every_feature, jxr.BootstrapFilter(8), marks=slow),
    ],
)
def test_the_likelihood_and_the_weighted_path_are_unbiased(problem, filter):
    model, series = problem()
    exact, keys = jxr.smooth_regimes(model, series), jax.random.split(jax.random.key(0), 30_000)
    estimates, paths = jax.device_get(
        jax.vmap(lambda key: jxr.particle_filter(model, series, key, filter))(keys)
    )
    ratio = np.exp(estimates - float(exact.log_likelihood))
    assert ratio.std() > 0.05  # so the mean of the log would not pass
    assert_mean(ratio, 1, 0.02)
    assert_mean(ratio[:, None] * (paths.regimes[:, :10] == 1), np.asarray(exact.smoothed[:10, 1]), 0.02)


@pytest.mark.parametrize(
    ("problem", "filter"),
    [
        (ten_rows, jxr.DiscreteFilter(2)),
        pytest.param(ten_rows, jxr.DiscreteFilter(16), marks=slow),
        pytest.param(ten_rows, jxr.BootstrapFilter(16), marks=slow),
        pytest.param(every_feature, jxr.DiscreteFilter(2), marks=slow),
        pytest.param(every_feature, jxr.BootstrapFilter(4), marks=slow),
    ],
)
def test_particle_gibbs_has_the_exact_marginals(problem, filter):
    model, series = problem()

    def update(path, key):
        path = jxr.particle_filter(model, series, key, filter, path).path
        return path, path.regimes[:10]

    start = jxr.particle_filter(model, series, jax.random.key(1), filter).path
    regimes = np.asarray(jax.lax.scan(update, start, jax.random.split(jax.random.key(0), 40_000))[1])
    batches = (regimes == 1).reshape(100, -1, 10).mean(axis=1)
    assert_mean(batches, np.asarray(jxr.smooth_regimes(model, series).smoothed[:10, 1]), 0.015)


@slow
def test_eight_discrete_particles_beat_five_hundred_bootstrap_ones():
    model = two_normals(jxr.Poisson([10.0, 30.0]))
    series, keys = (
        jxr.make_series(model, poster_frame(rows=1000)[0].to_numpy()),
        jax.random.split(jax.random.key(0), 60),
    )
    discrete, bootstrap = (
        np.var([jxr.particle_filter(model, series, key, filter).log_likelihood for key in keys])
        for filter in (jxr.DiscreteFilter(8), jxr.BootstrapFilter(500))
    )
    assert 3 * discrete < bootstrap


def test_a_noisy_likelihood_has_no_gradient():
    model, series = ten_rows()
    with pytest.raises(TypeError, match="NUTS and SVI would be wrong"):
        jax.grad(lambda model: jxr.particle_filter(model, series, jax.random.key(0)).log_likelihood)(model)
