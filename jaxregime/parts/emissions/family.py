"""A family of distributions for one column. A subclass gives a density and a sampler, and gets the rest."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import long_sum, row_sum, safe_divide
from jaxregime.kernels.execution import stored
from jaxregime.parts.base import as_floats
from jaxregime.parts.emissions.base import AbstractEmission, Marginals, Weights
from jaxregime.parts.emissions.diagonal_gaussian import collapsed, log_variance_prior
from jaxregime.parts.newton import improve
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units
from jaxregime.parts.supports import AbstractScored, field_name, is_support

Scalar = Float[Array, ""]

SIMULATED_DRAWS = 2**16
_FIRST_STEPS = 10


class AbstractFamily(AbstractEmission):
    """Columns that are independent within a regime. Each field has the shape [regimes, columns].

    The methods down to `spread` are for one regime and one column, so there each field is a scalar.
    """

    locations: ClassVar[tuple[str, ...]] = ()  # the fields that shift and stretch with the column
    scales: ClassVar[tuple[str, ...]] = ()  # those that only stretch
    measure: ClassVar[str] = "density"  # or "mass", or "mixed"; only the same kind can be compared
    domain: ClassVar[str] = "possible"  # what `allows` asks of a value, for error messages

    def __check_init__(self) -> None:
        # Converting here spares each subclass a converter on each field.
        for field in dataclasses.fields(self):
            if not field.metadata.get("static") and not isinstance(value := getattr(self, field.name), dict):
                object.__setattr__(self, field.name, as_floats(value))
        shapes = {leaf.shape for leaf in jax.tree.leaves(self)}
        if len(shapes) != 1 or len(min(shapes)) not in (0, 2):
            raise ValueError(
                f"{type(self).__name__}'s fields take one shape, [regimes, columns]; got {sorted(shapes)}."
            )

    @abc.abstractmethod
    def log_density(self, x: Scalar) -> Scalar: ...

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray) -> Scalar: ...

    def allows(self, x: Any) -> Bool[Any, "..."]:
        """Whether values are possible, whatever the parameters. It takes NumPy arrays too."""
        return x == x

    def moments(self) -> tuple[Scalar, Scalar]:
        """The mean and the variance."""
        draws = self._many_draws()
        return draws.mean(), draws.var()

    def probability_up_to(self, x: Scalar) -> Scalar:
        draws = self._many_draws()
        below = jnp.searchsorted(jnp.sort(draws), x, side="right").astype(draws.dtype)
        return (below + 0.5) / (len(draws) + 1)

    def spread(self) -> Scalar | None:
        """A variance, or the like, which the prior keeps from collapsing."""
        named = {field_name(path): leaf for path, leaf in jax.tree.leaves_with_path(self)}
        return named[self.scales[0]] ** 2 if self.scales else None

    def _many_draws(self) -> Float[Array, " draws"]:
        keys = jax.random.split(jax.random.key(0), SIMULATED_DRAWS)
        return jax.vmap(self.draw)(keys).astype(self._first.dtype)

    @property
    def _first(self) -> Float[Array, "K C"]:
        return jax.tree.leaves(self)[0]

    @property
    def regimes(self) -> int:
        return len(self._first)

    @property
    def width(self) -> int:
        return self._first.shape[1]

    def _each(self, method: Callable[..., Any], *by_column: Array) -> Any:
        """`method(one regime's and column's family, ...)`, as [K, C, ...]."""
        return jax.vmap(lambda regime: jax.vmap(method)(regime, *by_column))(self)

    def _cells(self, series: Series) -> tuple[Float[Array, "C T"], Bool[Array, "C T"]]:
        """A gap takes another row's value, since a zero there could make a derivative NaN."""
        values, observed = series.values.T, (series.observed & series.valid[:, None]).T
        example = jnp.take_along_axis(values, observed.argmax(axis=1, keepdims=True), axis=1)
        return jnp.where(observed, values, jnp.where(observed.any(1, keepdims=True), example, 1)), observed

    def _log_densities(self, values: Float[Array, "C T"]) -> Float[Array, "K C T"]:
        def in_column(family: Self, column: Float[Array, " T"]) -> Float[Array, " T"]:
            return jax.vmap(lambda x: jnp.where(family.allows(x), family.log_density(x), -jnp.inf))(column)

        return self._each(in_column, values)

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        values, observed = self._cells(series)
        return row_sum(jnp.where(observed[None], self._log_densities(values), 0), axis=1).T

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        own = jax.tree.map(lambda parameter: jnp.asarray(parameter)[regime], self)
        values = jax.vmap(type(self).draw)(own, jax.random.split(key, self.width))
        return Row(values.astype(self._first.dtype), jnp.zeros(0, jnp.int32))

    def marginals(self) -> Marginals:
        return Marginals(*self._each(type(self).moments))

    def cdf(self, values: Float[Array, " C"], given: Inputs) -> Float[Array, "K C"]:
        return self._each(type(self).probability_up_to, values)

    def _log_priors(self, prior: Prior) -> Float[Array, "K C"]:
        total = jnp.zeros_like(self._first)
        if not prior.variance:
            return total
        supports = jax.tree.leaves(self.supports(), is_leaf=is_support)
        for support, value in zip(supports, jax.tree.leaves(self), strict=True):
            if isinstance(support, AbstractScored):
                total -= 0.5 * support.unconstrain(value) ** 2
        if (spread := self._each(type(self).spread)) is not None:
            total += log_variance_prior(spread, prior.noise_variance[None], prior)
        return total

    def log_prior(self, prior: Prior) -> Scalar:
        return self._log_priors(prior).sum()

    def _weighted(self, series: Series, weights: Weights) -> tuple[Array, Array, Array, Array, Array]:
        """The values, [C, T], their weights, [K, C, T], and the total, mean and variance, [K, C]."""
        values, observed = self._cells(series)
        weight = stored(weights.regimes.T)[:, None] * observed[None]
        total = long_sum(weight)
        mean = safe_divide(long_sum(weight * values[None]), total)
        variance = safe_divide(long_sum(weight * (values[None] - mean[..., None]) ** 2), total)
        return values, weight, total, mean, variance

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        values, weight, total, _, variance = self._weighted(series, weights)

        def objective(family: Self) -> Float[Array, "K C"]:
            terms = jnp.where(weight > 0, weight * family._log_densities(values), 0)
            return terms.sum(axis=-1) + family._log_priors(prior)

        family = improve(self, objective, total.size, kinks=safe_divide(total, variance).ravel())
        if self.measure == "mass" or (spread := family._each(type(self).spread)) is None:
            return family
        return jax.tree.map(lambda x: jnp.where(collapsed(spread, prior), jnp.nan, x), family)

    def _by_role(self, location: Callable[[Array], Array], scale: Callable[[Array], Array]) -> Self:
        def visit(path: tuple, value: Array) -> Array:
            name = field_name(path)
            return (
                location(value) if name in self.locations else scale(value) if name in self.scales else value
            )

        return jax.tree.map_with_path(visit, self)

    def started(self, series: Series, weights: Weights, prior: Prior, random: Array) -> Self:
        *_, total, mean, variance = self._weighted(series, weights)
        sd = jnp.sqrt((total * variance + prior.noise_variance[None]) / (total + 1))
        rough = self._by_role(lambda _: mean, lambda _: sd)
        return jax.lax.fori_loop(
            0, _FIRST_STEPS, lambda _, family: family.maximise(series, weights, prior, False), rough
        )

    def in_units(self, units: Units) -> Self:
        shift, scale = units.shift[None], units.scale[None]
        return self._by_role(lambda x: shift + scale * x, lambda x: scale * x)
