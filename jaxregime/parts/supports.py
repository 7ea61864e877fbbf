"""The set that each parameter lives in: how to free it of its constraint, and how many numbers it holds."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.scipy.special import expit, logit
from jaxtyping import Array, Bool, PyTree

from jaxregime.kernels.arithmetic import contract, softmax


class AbstractSupport(eqx.Module):
    @abc.abstractmethod
    def unconstrain(self, value: Array) -> Array: ...

    @abc.abstractmethod
    def constrain(self, free: Array, value: Array) -> Array:
        """The parameter for `free`. Entries that are not free keep their `value`."""

    def count(self, value: Array) -> int | Array:
        return value.size


class Real(AbstractSupport):
    def unconstrain(self, value: Array) -> Array:
        return value

    def constrain(self, free: Array, value: Array) -> Array:
        return free


class Positive(AbstractSupport):
    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value)

    def constrain(self, free: Array, value: Array) -> Array:
        return jnp.exp(free)


class Auxiliary(Positive):
    """A number that a fit tunes, but that is no parameter: the likelihood does not depend on it."""

    def count(self, value: Array) -> int:
        return 0


class AbstractScored(AbstractSupport):
    """A support that holds a weak prior: the free numbers are scaled to be standard normal under it."""


class LogNormal(AbstractScored):
    median: float = eqx.field(static=True)
    log_sd: float = eqx.field(static=True)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value / self.median) / self.log_sd

    def constrain(self, free: Array, value: Array) -> Array:
        return self.median * jnp.exp(self.log_sd * free)


class Contrasts(AbstractScored):
    """Real numbers that keep their mean over the last axis."""

    sd: float = eqx.field(static=True)

    def _basis(self, value: Array) -> Array:
        return jnp.asarray(scipy.linalg.helmert(value.shape[-1]) / self.sd, value.dtype)

    def unconstrain(self, value: Array) -> Array:
        return contract("...l,fl->...f", value, self._basis(value))

    def constrain(self, free: Array, value: Array) -> Array:
        spread = contract("...f,fl->...l", self.sd**2 * free, self._basis(value))
        return value.mean(axis=-1, keepdims=True) + spread

    def count(self, value: Array) -> int:
        return value.size - value.size // value.shape[-1]


class SmoothProbabilities(AbstractScored):
    """Probabilities whose log odds take a random walk along the last axis. Zeros and ones are fixed."""

    first_log_odds: float = eqx.field(static=True)
    first_sd: float = eqx.field(static=True)
    step_sd: float = eqx.field(static=True)

    def _sds(self, value: Array) -> Array:
        sds = np.where(np.arange(value.shape[-1]) == 0, self.first_sd, self.step_sd)
        return jnp.broadcast_to(sds.astype(value.dtype), value.shape)

    def unconstrain(self, value: Array) -> Array:
        free = (value > 0) & (value < 1)
        log_odds = jnp.where(free, logit(jnp.where(free, value, 0.5)) - self.first_log_odds, 0)
        return jnp.diff(log_odds, prepend=0) / self._sds(value)

    def constrain(self, free: Array, value: Array) -> Array:
        probs, limits = (
            expit(self.first_log_odds + jnp.cumsum(free * self._sds(value), -1)),
            jnp.finfo(free.dtype),
        )
        return jnp.where((value > 0) & (value < 1), jnp.clip(probs, limits.tiny, 1 - limits.eps), value)

    def count(self, value: Array) -> Array:
        return jnp.sum((value > 0) & (value < 1))


class Covariance(AbstractSupport):
    """Through the Cholesky factor, with the log of its diagonal."""

    def unconstrain(self, value: Array) -> Array:
        factor, diagonal = jnp.linalg.cholesky(value), np.eye(value.shape[-1], dtype=bool)
        return jnp.where(diagonal, jnp.log(jnp.where(diagonal, factor, 1)), factor)

    def constrain(self, free: Array, value: Array) -> Array:
        diagonal = np.eye(value.shape[-1], dtype=bool)
        factor = jnp.where(diagonal, jnp.exp(jnp.where(diagonal, free, 0)), jnp.tril(free))
        return contract("...ij,...kj->...ik", factor, factor)

    def count(self, value: Array) -> int:
        return value.size // value.shape[-1] * (value.shape[-1] + 1) // 2


class Simplex(AbstractSupport):
    """Probabilities over the allowed entries of the last axis or, if not `normalised`, weights for them."""

    allowed: Bool[Array, "..."]
    normalised: bool = eqx.field(default=True, static=True)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(jnp.where(self.allowed, jnp.maximum(value, jnp.finfo(value.dtype).eps), 1))

    def constrain(self, free: Array, value: Array) -> Array:
        weights = softmax(jnp.where(self.allowed, free, -jnp.inf)) if self.normalised else jnp.exp(free)
        return jnp.where(self.allowed, weights, value)

    def count(self, value: Array) -> Array:
        return self.allowed.sum() - self.allowed.any(axis=-1).sum()


def _is_support(node: Any) -> bool:
    return isinstance(node, AbstractSupport)


def _map_parameters(function: Any, otherwise: Any, module: Any, *others: PyTree) -> PyTree:
    def visit(support: Any, value: Array, *rest: Any) -> Any:
        return function(support, *rest, value) if _is_support(support) else otherwise(value)

    return jax.tree.map(visit, module.supports(), module, *others, is_leaf=_is_support)


def unconstrain(module: Any) -> PyTree:
    """The module's parameters as free real numbers, with None in place of everything else."""
    return _map_parameters(lambda support, value: support.unconstrain(value), lambda _: None, module)


def constrain(module: Any, free: PyTree) -> Any:
    """The module with the parameters that `free` stands for."""
    return _map_parameters(lambda support, *given: support.constrain(*given), lambda x: x, module, free)


@jax.jit
def count_parameters(module: Any) -> Array:
    counts = _map_parameters(lambda support, value: support.count(value), lambda _: 0, module)
    return jnp.asarray(sum(jax.tree.leaves(counts)))
