"""Any of numpyro's distributions over one number, as a family."""

import inspect
import math
from collections.abc import Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxregime.parts.base import as_floats
from jaxregime.parts.emissions.family import AbstractFamily, Scalar
from jaxregime.parts.supports import AbstractSupport, Interval, Positive, Real


def descendants(kind: type) -> Iterator[type]:
    """Newest first, so that a class that a notebook defines again takes the old one's place."""
    children: list[type] = type.__subclasses__(kind)
    for child in reversed(children):
        yield child
        yield from descendants(child)


def _support(name: str, constraint: Any) -> AbstractSupport | None:
    """None for a whole number, which a fit leaves alone."""
    from numpyro.distributions import constraints

    if constraints.is_dependent(constraint) or constraint.event_dim:
        raise ValueError(f"The argument {name!r} is not a number with fixed bounds, so it cannot be fitted.")
    if constraint.is_discrete:
        return None
    low, high = (
        float(getattr(constraint, "lower_bound", -math.inf)),
        float(getattr(constraint, "upper_bound", math.inf)),
    )
    return Real() if low == -math.inf else Positive() if (low, high) == (0, math.inf) else Interval(low, high)


class FromNumpyro(AbstractFamily):
    """`distribution` has the batch shape [regimes, columns], or none if it is only to name the family."""

    arguments: dict[str, Float[Array, "K C"]]
    kind: str = eqx.field(static=True)
    on_real_line: bool = eqx.field(static=True)
    counts: bool = eqx.field(static=True)

    def __init__(self, distribution: Any):
        from numpyro.distributions import constraints

        self.kind = type(distribution).__name__
        accepted = inspect.signature(type(distribution).__init__).parameters
        names = [name for name in distribution.arg_constraints if name in accepted]
        if (
            distribution.event_shape
            or not names
            or set(accepted) - {"self", "validate_args", "is_sparse", *names}
        ):
            raise ValueError(
                f"{self.kind} is not a distribution over one number with numbers as its only arguments. "
                "Write it as an AbstractFamily."
            )
        self.arguments = {
            name: jnp.broadcast_to(as_floats(getattr(distribution, name)), distribution.batch_shape)
            for name in sorted(names)
        }
        self.on_real_line = distribution.support is constraints.real and {"loc", "scale"} <= set(names)
        self.counts = bool(distribution.support.is_discrete)
        self.supports()  # refuses what cannot be fitted

    @property
    def locations(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("loc",) * self.on_real_line

    @property
    def scales(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("scale",) * self.on_real_line

    @property
    def measure(self) -> str:  # type: ignore[override]
        return "mass" if self.counts else "density"

    @property
    def domain(self) -> str:  # type: ignore[override]
        return f"in the support of {self.kind}"

    def _class(self) -> Any:
        from numpyro.distributions import Distribution

        for kind in descendants(Distribution):
            if kind.__name__ == self.kind:
                return kind
        raise ValueError(f"The model needs the numpyro distribution {self.kind}. Define or import it first.")

    def _distribution(self) -> Any:
        kind, arguments = self._class(), dict(self.arguments)
        for name, value in arguments.items():
            if kind.arg_constraints[name].is_discrete:
                arguments[name] = value.astype(int)
        return kind(**arguments, validate_args=False)

    def allows(self, x: Any) -> Any:
        return self._distribution().support(x)

    def log_density(self, x: Scalar) -> Scalar:
        return self._distribution().log_prob(x.astype(int) if self.counts else x)

    def draw(self, key: PRNGKeyArray) -> Scalar:
        return self._distribution().sample(key)

    def moments(self) -> tuple[Scalar, Scalar]:
        try:
            distribution = self._distribution()
            return distribution.mean, distribution.variance
        except NotImplementedError:
            return super().moments()

    def probability_up_to(self, x: Scalar) -> Scalar:
        distribution, x = self._distribution(), jnp.floor(x) if self.counts else x
        try:
            return jnp.where(self.allows(x), distribution.cdf(x), x > self.draw(jax.random.key(0)))
        except NotImplementedError:
            return super().probability_up_to(x)

    def spread(self) -> Scalar | None:
        if self.on_real_line:
            return super().spread()
        try:
            variance = self._distribution().variance
        except NotImplementedError:
            return None
        return jnp.where(jnp.isfinite(variance), variance, 1)

    def supports(self) -> Self:
        bounds = self._class().arg_constraints
        return self.replace(
            arguments={name: _support(name, bounds[name]) or value for name, value in self.arguments.items()}
        )
