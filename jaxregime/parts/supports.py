"""The set that each parameter lives in: how to free it of its constraint, and how many numbers it holds."""

import abc
import collections
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import expit, logit
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, PyTree

from jaxregime.kernels.arithmetic import contract, normalise, softmax
from jaxregime.kernels.factors import factorise


class AbstractSupport(eqx.Module):
    @abc.abstractmethod
    def unconstrain(self, value: Array) -> Array: ...

    @abc.abstractmethod
    def constrain(self, free: Array, value: Array) -> Array:
        """The parameter for `free`. Entries that are not free keep their `value`."""

    @property
    def kind(self) -> "AbstractSupport":
        """The support before any restriction."""
        return self

    def varies(self, value: Array) -> Bool[Array, "..."]:
        """The entries that a fit can change, less those that only repeat another."""
        return jnp.ones(value.shape, bool)

    def count(self, varying: Bool[Array, "..."]) -> int | Array:
        """How many free numbers those entries hold."""
        return varying.sum()

    def imposed(self, new: Array, old: Array, shares: Array | None = None) -> Array:
        """`new`, made to keep the restrictions. A tie averages the regimes by `shares`, if given."""
        return new


class Real(AbstractSupport):
    def unconstrain(self, value: Array) -> Array:
        return value

    def constrain(self, free: Array, value: Array) -> Array:
        return free


class Angle(Real):
    def constrain(self, free: Array, value: Array) -> Array:
        return (free + math.pi) % (2 * math.pi) - math.pi


class Positive(AbstractSupport):
    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value)

    def constrain(self, free: Array, value: Array) -> Array:
        return jnp.exp(free)


class Auxiliary(Positive):
    """A number that a fit tunes, but that is no parameter: the likelihood does not depend on it."""

    def count(self, varying: Array) -> int:
        return 0


class AbstractScored(AbstractSupport):
    """A support that holds a weak prior: the free numbers are scaled to be standard normal under it."""


class Normal(AbstractScored):
    sd: float = eqx.field(static=True)

    def unconstrain(self, value: Array) -> Array:
        return value / self.sd

    def constrain(self, free: Array, value: Array) -> Array:
        return self.sd * free


class LogNormal(AbstractScored):
    median: float = eqx.field(static=True)
    log_sd: float = eqx.field(static=True)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value / self.median) / self.log_sd

    def constrain(self, free: Array, value: Array) -> Array:
        return self.median * jnp.exp(self.log_sd * free)


class Interval(AbstractScored):
    """Numbers between two bounds, of which the upper may be infinite."""

    low: float = eqx.field(default=0.0, static=True)
    high: float = eqx.field(default=1.0, static=True)
    sd: float = eqx.field(default=3.0, static=True)

    def unconstrain(self, value: Array) -> Array:
        tiny = jnp.finfo(value.dtype).tiny
        room = 1 if self.high == math.inf else jnp.maximum(self.high - value, tiny)
        return (jnp.log(jnp.maximum(value - self.low, tiny)) - jnp.log(room)) / self.sd

    def constrain(self, free: Array, value: Array) -> Array:
        if self.high == math.inf:
            return self.low + jnp.exp(self.sd * free)
        return self.low + (self.high - self.low) * expit(self.sd * free)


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

    def count(self, varying: Array) -> Array:
        return _less_one_per_row(varying)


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

    def varies(self, value: Array) -> Array:
        return (value > 0) & (value < 1)


class Covariance(AbstractSupport):
    """Through the Cholesky factor, with the log of its diagonal."""

    def unconstrain(self, value: Array) -> Array:
        factor, diagonal = factorise(value).root, np.eye(value.shape[-1], dtype=bool)
        return jnp.where(diagonal, jnp.log(jnp.where(diagonal, factor, 1)), factor)

    def constrain(self, free: Array, value: Array) -> Array:
        diagonal = np.eye(value.shape[-1], dtype=bool)
        factor = jnp.where(diagonal, jnp.exp(jnp.where(diagonal, free, 0)), jnp.tril(free))
        return contract("...ij,...kj->...ik", factor, factor)

    def varies(self, value: Array) -> Array:
        return jnp.tril(jnp.ones(value.shape, bool))


class Simplex(AbstractSupport):
    """Probabilities over the allowed entries of the last axis or, if not `normalised`, weights for them."""

    allowed: Bool[Array, "..."]
    normalised: bool = eqx.field(default=True, static=True)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(jnp.where(self.allowed, jnp.maximum(value, jnp.finfo(value.dtype).eps), 1))

    def constrain(self, free: Array, value: Array) -> Array:
        weights = softmax(jnp.where(self.allowed, free, -jnp.inf)) if self.normalised else jnp.exp(free)
        return jnp.where(self.allowed, weights, value)

    def varies(self, value: Array) -> Array:
        return self.allowed & (self.allowed.sum(axis=-1, keepdims=True) > 1)

    def count(self, varying: Array) -> Array:
        return _less_one_per_row(varying)


def _less_one_per_row(varying: Bool[Array, "..."]) -> Array:
    return varying.sum() - varying.any(axis=-1).sum()


class Restricted(AbstractSupport):
    """`fixed` entries keep their values. `tied` ones are the same along the first axis, of regimes."""

    base: AbstractSupport
    fixed: Bool[ArrayLike, "..."] = False
    tied: Bool[ArrayLike, "..."] = False

    @property
    def kind(self) -> AbstractSupport:
        return self.base.kind

    def _masks(self, value: Array) -> tuple[Array, Array]:
        return jnp.broadcast_to(self.fixed, value.shape), jnp.broadcast_to(self.tied, value.shape)

    def unconstrain(self, value: Array) -> Array:
        return self.base.unconstrain(value)

    def constrain(self, free: Array, value: Array) -> Array:
        return self.imposed(self.base.constrain(free, value), value)

    def imposed(self, new: Array, old: Array, shares: Array | None = None) -> Array:
        new, (fixed, tied) = self.base.imposed(new, old, shares), self._masks(old)
        averaged = shares is not None and len(shares) == len(new)
        new = jnp.where(tied, contract("k,k...->...", shares, new)[None] if averaged else new[:1], new)  # type: ignore[arg-type]
        if isinstance(self.kind, Simplex):
            left = 1 - jnp.where(fixed, old, 0).sum(axis=-1, keepdims=True)
            new = jnp.maximum(left, 0) * normalise(jnp.where(fixed, 0, new))
        return jnp.where(fixed, old, new)

    def varies(self, value: Array) -> Array:
        fixed, tied = self._masks(value)
        return self.base.varies(value) & ~fixed & ~tied.at[0].set(False)

    def count(self, varying: Array) -> int | Array:
        return self.base.count(varying)


def is_support(node: Any) -> bool:
    return isinstance(node, AbstractSupport)


def _map_parameters(function: Any, otherwise: Any, module: Any, *others: PyTree) -> PyTree:
    def visit(support: Any, value: Array, *rest: Any) -> Any:
        return function(support, *rest, value) if is_support(support) else otherwise(value)

    return jax.tree.map(visit, module.supports(), module, *others, is_leaf=is_support)


def unconstrain(module: Any) -> PyTree:
    """The module's parameters as free real numbers, with None in place of everything else."""
    return _map_parameters(lambda support, value: support.unconstrain(value), lambda _: None, module)


def constrain(module: Any, free: PyTree) -> Any:
    """The module with the parameters that `free` stands for."""
    return _map_parameters(lambda support, *given: support.constrain(*given), lambda x: x, module, free)


def imposed(new: Any, old: Any, shares: Array | None = None) -> Any:
    """The module `new`, with the ties that it should have, and with `old`'s values where those are fixed."""

    def visit(support: Any, new: Array, old: Array) -> Array:
        return support.imposed(new, old, shares) if is_support(support) else new

    return jax.tree.map(visit, old.supports(), new, old, is_leaf=is_support)


def locate(supports: Any) -> dict[str, tuple[int, AbstractSupport]]:
    """Each parameter's position among the leaves, and its support.

    A parameter has its field's name. Probabilities have their part's too, and repeats are numbered.
    """
    located, seen = {}, collections.Counter[str]()
    for position, (path, support) in enumerate(jax.tree.leaves_with_path(supports, is_leaf=is_support)):
        if is_support(support) and not isinstance(support, Auxiliary):
            name = field_name(path)
            name = f"{path[0].name}_probs" if name in ("probs", "counts") else name
            located[f"{name}_{seen[name]}" if seen[name] else name] = position, support
            seen[name] += 1
    return located


def field_name(path: tuple) -> str:
    return getattr(path[-1], "name", None) or path[-1].key


@jax.jit
def count_parameters(module: Any) -> Array:
    counts = _map_parameters(lambda support, value: support.count(support.varies(value)), lambda _: 0, module)
    return jnp.asarray(sum(jax.tree.leaves(counts)))
