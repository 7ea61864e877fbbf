"""Cholesky factors, without batched calls to LAPACK.

JAX 0.10 spreads such a batch over the CPU's threads and waits on one of them. With a fit on each core, none
is left to do the work, and the process hangs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxregime.kernels.arithmetic import contract
from jaxregime.kernels.execution import in_turn_on_cpu

_MOST_BY_ELIMINATION = 12  # up to this size, a loop over the whole batch beats a call for each matrix


class Factors(NamedTuple):
    """Of a positive definite matrix. They are NaN for any other."""

    root: Float[Array, "*batch n n"]  # lower triangular; root @ root.T is the matrix
    whiten: Float[Array, "*batch n n"]  # its inverse

    def solve(self, right: Float[Array, "*batch n m"]) -> Float[Array, "*batch n m"]:
        """The matrix's inverse times `right`."""
        return contract("...ki,...kj->...ij", self.whiten, contract("...ik,...kj->...ij", self.whiten, right))


def _by_elimination(matrix: Float[Array, "n n"]) -> Factors:
    size = len(matrix)

    def step(left: Float[Array, "n 2n"], pivot: Array) -> tuple[Array, Array]:
        row = left[pivot] * jax.lax.rsqrt(left[pivot, pivot])
        return left - row[:size, None] * row[None], row

    _, rows = jax.lax.scan(step, jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)]), jnp.arange(size))
    return Factors(jnp.tril(rows[:, :size].T), jnp.tril(rows[:, size:]))


@in_turn_on_cpu
def _by_lapack(matrix: Float[Array, "n n"]) -> Factors:
    root = jnp.linalg.cholesky(matrix)
    return Factors(root, solve_triangular(root, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True))


@jax.custom_jvp
def _factorise(matrix: Float[Array, "n n"]) -> Factors:
    return (_by_elimination if len(matrix) <= _MOST_BY_ELIMINATION else _by_lapack)(matrix)


@_factorise.defjvp
def _derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Factors, Factors]:
    root, whiten = factors = _factorise(*primals)
    change = contract("ik,kl,jl->ij", whiten, (tangents[0] + tangents[0].T) / 2, whiten)
    change = jnp.tril(change) - jnp.diag(jnp.diagonal(change)) / 2
    return factors, Factors(contract("ik,kj->ij", root, change), -contract("ik,kj->ij", change, whiten))


def factorise(matrices: Float[Array, "*batch n n"]) -> Factors:
    if matrices.shape[-1] == 1:
        return Factors(jnp.sqrt(matrices), jax.lax.rsqrt(matrices))
    return _factorise(jnp.asarray(matrices)) if matrices.ndim == 2 else jax.vmap(factorise)(matrices)
