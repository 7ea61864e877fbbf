"""An example of each emission, with two regimes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from numpyro import distributions as dist

import jaxregime as jxr


class Weibull(jxr.AbstractFamily):
    """A family as a user would write it, with no more than is required."""

    lengths: jax.Array
    powers: jax.Array

    scales = ("lengths",)
    domain = "positive"

    def allows(self, x):
        return x > 0

    def log_density(self, x):
        z = x / self.lengths
        return jnp.log(self.powers / self.lengths) + (self.powers - 1) * jnp.log(z) - z**self.powers

    def draw(self, key):
        return self.lengths * jax.random.exponential(key) ** (1 / self.powers)

    def spread(self):
        first, second = jnp.exp(gammaln(1 + jnp.array([1, 2]) / self.powers))
        return self.lengths**2 * (second - first**2)

    def supports(self):
        return self.replace(lengths=jxr.Positive(), powers=jxr.Positive())


def column(*values):
    return np.array(values, float)[:, None]


COVARIANCES = np.array([[[1.0, 0.6], [0.6, 2.0]], [[0.5, -0.2], [-0.2, 0.4]]])
MEANS = np.array([[-1.0, 0.5], [2.0, -1.0]])
AR = np.array([[[[0.5, 0.1], [-0.2, 0.3]]], [[[-0.3, 0.0], [0.4, 0.6]]]])


def network():
    tables = np.array([[[0.3, 0.7]] * 2, [[0.9, 0.1], [0.2, 0.8]]]), np.array([[[0.6, 0.4]] * 2] * 2)
    return jxr.Network([[[0, 1], [0, 0]], [[0, 0], [0, 0]]], np.stack(tables))


def linear_network(mixed, seed=0):
    """Three continuous nodes: a chain in one regime and a collider in the other. Mixed, two levels lead."""
    rng, count = np.random.default_rng(seed), 2 * mixed
    parents = np.zeros((2, count + 3, 3), bool)
    parents[0, count + np.array([0, 1]), [1, 2]] = parents[1, count + np.array([0, 2]), 1] = True
    if mixed:
        parents[0, 0, 1] = parents[1, 0, 0] = parents[1, 1, 0] = True
    shape = (2, 3, 4 if mixed else 1)
    slopes = rng.choice([-1, 1], (*shape, 3)) * rng.uniform(0.6, 1.2, (*shape, 3))
    given = (parents, 1.5 * rng.normal(size=shape), slopes, rng.uniform(0.5, 1.5, shape))
    return jxr.LinearNetwork(*given, network() if mixed else None)


def mixture(**spread):
    return jxr.GaussianMixture([[0.3, 0.7], [0.5, 0.5]], np.stack([MEANS - 2, MEANS + 2]), **spread)


EMISSIONS = {
    "gaussian": lambda: jxr.Gaussian(MEANS, COVARIANCES),
    "diagonal_gaussian": lambda: jxr.DiagonalGaussian(MEANS, [[1.0, 2.0], [0.5, 0.4]]),
    "categorical": lambda: jxr.Categorical([[[0.2, 0.3, 0.5]], [[0.7, 0.2, 0.1]]]),
    "bernoulli": lambda: jxr.Categorical([[[0.2, 0.8]], [[0.9, 0.1]]]),
    "student_t": lambda: jxr.StudentT(column(-1, 2), column(1, 0.5), column(6, 12)),
    "poisson": lambda: jxr.PoissonCounts(column(2, 15)),
    "gamma": lambda: jxr.Gamma(column(0.5, 4), column(0.8, 5)),
    "zero_inflated_gamma": lambda: jxr.ZeroInflatedGamma(column(0.5, 4), column(2, 5), column(0.1, 0.02)),
    "von_mises": lambda: jxr.VonMises(column(3, 0.2), column(0.7, 6)),
    "gaussian_mixture": lambda: mixture(covariances=np.stack([COVARIANCES] * 2)),
    "diagonal_gaussian_mixture": lambda: mixture(variances=np.full((2, 2, 2), 0.8)),
    "numpyro": lambda: jxr.FromNumpyro(dist.Logistic(column(-1, 2), column(1, 0.5))),
    "numpyro_counts": lambda: jxr.FromNumpyro(dist.NegativeBinomial2(column(2, 15), column(3, 8))),
    "own": lambda: Weibull(column(1, 5), column(1.5, 4)),
    "regression": lambda: jxr.Regression(MEANS, COVARIANCES, AR, MEANS[..., None]),
    "mean_adjusted": lambda: jxr.MeanAdjustedAR(MEANS, COVARIANCES, AR),
    "network": network,
    "linear_network": lambda: linear_network(False),
    "mixed_network": lambda: linear_network(True),
    "per_column": lambda: jxr.Product([EMISSIONS[name]() for name in ("gamma", "von_mises", "categorical")]),
}
