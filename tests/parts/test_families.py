import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import jaxregime as jxr
from tests.families import COVARIANCES, EMISSIONS, MEANS, Weibull, column, linear_network

pytestmark = pytest.mark.usefixtures("x64")
positive = st.floats(0.05, 50)


def log_prob(emission, values, levels=None):
    model = jxr.RegimeModel(jxr.StationaryStart(), jxr.ConstantTransition(np.full((2, 2), 0.5)), emission)
    return np.asarray(emission.log_prob(jxr.make_series(model, values, levels)))


@given(positive, positive, positive)
def test_densities_are_scipys(a, b, x):
    pairs = [
        (jxr.StudentT(a, b, a + b), x, stats.t(a + b, a, b)),
        (jxr.Gamma(a, b), x, stats.gamma(b, scale=a / b)),
        (jxr.VonMises(a % 6 - 3, b), x % 6 - 3, stats.vonmises(b, a % 6 - 3)),
    ]
    for family, value, law in pairs:
        np.testing.assert_allclose(family.log_density(jnp.asarray(value)), law.logpdf(value), 1e-9, 1e-11)
    counts = jxr.PoissonCounts(a).log_density(jnp.floor(x))
    np.testing.assert_allclose(counts, stats.poisson(a).logpmf(x // 1), 1e-9, 1e-11)


def test_zeros_have_their_own_probability():
    found = log_prob(EMISSIONS["zero_inflated_gamma"](), [0.0, 1.5, np.nan, -1.0])[:, 0]
    expected = [np.log(0.1), np.log(0.9) + stats.gamma(2, scale=0.25).logpdf(1.5), 0, -np.inf]
    np.testing.assert_allclose(found, expected)


def test_a_mixture_adds_up_its_components():
    values, mixture = np.array([[0.3, -1.0], [2.0, np.nan]]), EMISSIONS["gaussian_mixture"]()
    laws = [(MEANS[m] - 2, COVARIANCES[m]) for m in range(2)]
    whole = [stats.multivariate_normal(*law).logpdf(values[0]) for law in laws]
    part = [stats.norm(mean[0], covariance[0, 0] ** 0.5).logpdf(2.0) for mean, covariance in laws]
    np.testing.assert_allclose(log_prob(mixture, values)[:, 0], logsumexp([whole, part], 1, [0.3, 0.7]))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_linear_network_is_a_mixture_of_joint_normals(mixed):
    network = linear_network(mixed)
    values = np.array([[0.5, -1, 2], [np.nan, 1, 0.2], [1, np.nan, np.nan], [np.nan] * 3])
    levels = np.array([[1, 0], [-1, 1], [0, -1], [-1, -1]])[:, : 2 * mixed]
    expected = np.zeros((4, 2))
    for (row, regime), _ in np.ndenumerate(expected):
        parents, seen = np.asarray(network.parents[regime]), ~np.isnan(values[row])
        for filled in map(np.array, np.ndindex(*[2] * (2 * mixed))):
            if ((levels[row] >= 0) & (levels[row] != filled)).any():
                continue
            at = regime, range(3), [int(filled[own] @ 2 ** np.arange(own.sum())) for own in parents[:-3].T]
            spread = np.linalg.inv(np.eye(3) - np.asarray(network.coefficients)[at] * parents[-3:].T)
            mean = spread @ np.asarray(network.intercepts)[at]
            covariance = (spread * np.asarray(network.variances)[at] @ spread.T)[seen][:, seen]
            density = (
                stats.multivariate_normal(mean[seen], covariance).pdf(values[row, seen]) if seen.any() else 1
            )
            weight = np.exp(log_prob(network.categorical, None, [filled])[0, regime]) if mixed else 1
            expected[row, regime] += weight * density
    np.testing.assert_allclose(log_prob(network, values, levels), np.log(expected), atol=1e-10)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", EMISSIONS)
def test_every_family_conforms(name):
    jxr.check_family(EMISSIONS[name]())


class Unnormalised(Weibull):
    def log_density(self, x):
        return super().log_density(x) + 0.1


class WrongDraws(Weibull):
    def draw(self, key):
        return 1.1 * super().draw(key)


class WrongMoments(Weibull):
    def moments(self):
        return self.lengths, self.spread()


class WrongUnits(Weibull):
    scales = ("powers",)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    ("kind", "failure"),
    [
        (Unnormalised, "add up"),
        (WrongDraws, "follow the density"),
        (WrongMoments, "moments"),
        (WrongUnits, "units"),
    ],
)
def test_a_faulty_family_does_not(kind, failure):
    with pytest.raises(AssertionError, match=failure):
        jxr.check_family(kind(column(1, 5), column(1.5, 4)))
