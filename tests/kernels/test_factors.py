import re

import jax
import numpy as np
import pytest

import jaxregime as jxr
from jaxregime.kernels.factors import factorise
from tests.examples import with_gaps
from tests.families import EMISSIONS


@pytest.mark.parametrize("size", [1, 3, 20])
def test_factors_and_their_derivatives_are_lapacks(x64, size):
    draws = np.random.default_rng(size).normal(size=(2, 5, size, 2 * size))
    matrices, change = draws @ draws.mT

    def reference(matrices):
        root = jax.numpy.linalg.cholesky(matrices)
        return root, jax.numpy.linalg.inv(root)

    found, expected = (jax.jvp(jax.jit(f), (matrices,), (change,)) for f in (factorise, reference))
    np.testing.assert_allclose(found, expected, atol=1e-9)
    assert np.isnan(jax.jit(factorise)(-matrices).root[:, 0, 0]).all()


def test_a_fit_makes_no_batched_call_to_lapack():
    wide = jxr.Gaussian(np.zeros((2, 20)), np.tile(np.eye(20), (2, 1, 1)))
    parts = [EMISSIONS[name]() for name in ("linear_network", "gaussian", "regression", "student_t")]
    emission, rng = jxr.Product([*parts, wide]), np.random.default_rng(0)
    model = jxr.RegimeModel(jxr.StationaryStart(), jxr.ConstantTransition(np.full((2, 2), 0.5)), emission)
    values, covariates = rng.normal(size=(30, emission.width)), rng.normal(size=(30, model.covariates))
    series = jxr.make_series(model, with_gaps(rng, values), covariates=covariates)
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(jxr.em).lower(model, series).as_text()
    assert set(re.findall(r'@lapack.*num_batch_dims = "(\d+)"', text)) == {"0"}
