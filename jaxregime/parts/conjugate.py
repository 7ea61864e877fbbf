"""Draws from conjugate posteriors. With no rows, each is a draw from the prior."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxregime.kernels.arithmetic import contract, cross_sum, softmax, times_rows
from jaxregime.kernels.factors import factorise
from jaxregime.parts.prior import Prior

MEAN_SD = 5.0  # in standard deviations of the column
VARIANCE_FLOOR = 0.1  # the inverse gamma's scale, as a share of the noise variance


def draw_dirichlet(key: PRNGKeyArray, counts: Float[Array, "*rows L"]) -> Float[Array, "*rows L"]:
    """An entry is zero exactly where its count is. Tiny counts are safe, since the draws are logs."""
    log_gamma = jax.random.loggamma(key, jnp.where(counts > 0, counts, 1))
    probs = softmax(jnp.where(counts > 0, jnp.maximum(log_gamma, jnp.finfo(counts.dtype).min), -jnp.inf))
    # Smaller probabilities would push the recursions into logs.
    return jnp.where(counts > 0, jnp.maximum(probs, float(jnp.finfo(probs.dtype).tiny) ** 0.3), 0)


def draw_regression(
    key: PRNGKeyArray,
    design: Float[Array, "T F"],
    values: Float[Array, "T C"],
    weight: Float[Array, " T"],
    prior: Prior,
) -> tuple[Float[Array, " C"], Float[Array, "C F"], Float[Array, "C C"]]:
    """The intercepts, the slopes and the covariance, under a matrix-normal inverse-Wishart prior."""
    (_, features), (_, width), noise = design.shape, values.shape, prior.noise_variance
    design = jnp.pad(design, ((0, 0), (1, 0)), constant_values=1)
    precision = noise.min() * jnp.ones(1 + features, noise.dtype).at[0].set(MEAN_SD**-2)
    weighted = weight[:, None] * design
    gram = factorise(cross_sum(weighted, design) + jnp.diag(precision))
    mean = gram.solve(cross_sum(weighted, values))
    # A second pass, since raw moments cancel when regimes lie far apart.
    residuals = values - times_rows(design, mean.T)
    scatter = cross_sum(weight[:, None] * residuals, residuals) + cross_sum(precision[:, None] * mean, mean)
    scatter += jnp.diag(2 * VARIANCE_FLOOR * noise)

    # Bartlett's decomposition, with C + 1 degrees of freedom before the rows.
    chi_key, normal_key = jax.random.split(key)
    normals = jax.random.normal(normal_key, (1 + features + width, width), noise.dtype)
    chi_squared = 2 * jax.random.gamma(
        chi_key, (weight.sum() + width + 1 - jnp.arange(width)) / 2, dtype=noise.dtype
    )
    bartlett = jnp.tril(normals[:width], -1) + jnp.diag(jnp.sqrt(chi_squared))
    wishart = factorise(contract("ik,jk->ij", bartlett, bartlett))
    root = contract("ik,jk->ij", factorise(scatter).root, wishart.whiten)
    drawn = mean + contract("gf,gd,cd->fc", gram.whiten, normals[width:], root)
    return drawn[0], drawn[1:].T, contract("ik,jk->ij", root, root)
