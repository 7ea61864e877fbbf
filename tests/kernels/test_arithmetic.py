import jax
import numpy as np
import pytest

from jaxregime.kernels.arithmetic import for_each_row, long_sum

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("rows", [5, 1003, 2**17 + 4096, 140_001])
def test_long_sums_count_each_row_once(rows):
    x = np.random.default_rng(rows).integers(1, 1000, (2, 3, rows)).astype(float)
    np.testing.assert_array_equal(jax.jit(long_sum)(x), x.sum(axis=-1))


@pytest.mark.parametrize("rows", [5, 4096, 5003])
def test_a_parameter_for_each_row_has_the_derivatives_of_a_broadcast(rows):
    x, mean = np.random.default_rng(rows).normal(size=(2, rows)), np.array([0.5, -1.0])

    def squares(mean):
        return ((x - for_each_row(mean, rows)) ** 2).sum() / 2

    np.testing.assert_allclose(jax.jit(jax.grad(squares))(mean), rows * mean - x.sum(axis=1))
    np.testing.assert_allclose(jax.jit(jax.hessian(squares))(mean), rows * np.eye(2))
