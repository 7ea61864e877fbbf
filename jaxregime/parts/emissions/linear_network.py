"""A Bayesian network in each regime, with continuous nodes that are normal and linear in their parents."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.graphs.dag import EdgeRules
from jaxregime.graphs.exact import MOST_NODES
from jaxregime.graphs.families import joint_cells, joint_index, used_rows
from jaxregime.kernels.arithmetic import cross_sum, row_sum, safe_divide, softmax
from jaxregime.kernels.execution import within_memory
from jaxregime.parts.base import as_floats
from jaxregime.parts.emissions import completions as completed
from jaxregime.parts.emissions.base import AbstractDiscrete, Marginals, Weights, mixed_moments
from jaxregime.parts.emissions.diagonal_gaussian import collapsed, log_variance_prior
from jaxregime.parts.emissions.linear_families import Layout, Moments
from jaxregime.parts.emissions.linear_system import LinearSystem
from jaxregime.parts.emissions.network import Network, Search
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units, ValueGaps
from jaxregime.parts.supports import Positive, Real, Restricted

MOST_COMBINATIONS = 2**14  # of levels, for exact marginals; beyond that, this many are drawn


class LinearNetwork(AbstractDiscrete):
    """`parents[regime, node, child]`, in which the nodes are `categorical`'s columns and then the continuous.

    A child has a regression for each combination of its categorical parents' levels, numbered as the rows of
    a `Network`'s tables. `coefficients[regime, child, combination, parent]` counts only where there is an
    edge. No edge leads from a continuous node to a categorical one.
    """

    parents: Bool[Array, "K N+C C"]
    intercepts: Float[Array, "K C Q"]
    coefficients: Float[Array, "K C Q C"]
    variances: Float[Array, "K C Q"]
    categorical: Network | None
    required: Bool[Array, "N+C C"]
    forbidden: Bool[Array, "N+C C"]
    max_parents: int = eqx.field(static=True)
    search: Search = eqx.field(static=True)

    is_normal: ClassVar = True

    def __init__(
        self,
        parents: ArrayLike,
        intercepts: ArrayLike,
        coefficients: ArrayLike,
        variances: ArrayLike,
        categorical: Network | None = None,
        *,
        required: ArrayLike = False,
        forbidden: ArrayLike = False,
        max_parents: int = 3,
        search: Search = "auto",
    ):
        self.parents, self.categorical = jnp.asarray(parents, bool), categorical
        self.intercepts, self.coefficients, self.variances = map(
            as_floats, (intercepts, coefficients, variances)
        )
        shape = self.parents.shape[1:]
        self.required, self.forbidden = (
            jnp.broadcast_to(jnp.asarray(x, bool), shape) for x in (required, forbidden)
        )
        self.max_parents = min(max_parents, shape[0] - 1)
        self.search = search if search != "auto" else "exact" if shape[0] <= MOST_NODES else "greedy"

    def __check_init__(self) -> None:
        (regimes, *_, width), layout = self.parents.shape, self._layout
        nodes, table = len(layout.cardinalities) + width, (regimes, width, layout.levels**layout.slots)
        wanted = [(regimes, nodes, width), table, (*table, width), table]
        if (shapes := [x.shape for x in jax.tree.leaves(self)[:4]]) != wanted:
            raise ValueError(f"This LinearNetwork takes the shapes {wanted}; got {shapes}.")
        if self.search not in ("greedy", "none") and (self.search != "exact" or nodes > MOST_NODES):
            raise ValueError(
                f"search must be 'auto', 'greedy', 'none' or, up to {MOST_NODES} columns, 'exact'; "
                f"got {self.search!r} and {nodes} columns."
            )
        if not isinstance(self.parents, jax.core.Tracer):
            graphs = np.asarray(self.parents)
            if graphs.sum(axis=1).max() > self.max_parents:
                raise ValueError(f"A node has more parents than max_parents, which is {self.max_parents}.")
            if np.linalg.matrix_power(graphs[:, -width:], width).any():
                raise ValueError("A network's edges must not form a cycle.")

    @property
    def regimes(self) -> int:
        return len(self.parents)

    @property
    def width(self) -> int:
        return self.parents.shape[-1]

    @property  # type: ignore[misc]
    def cardinalities(self) -> Int[Array, " N"]:  # type: ignore[override]
        return jnp.zeros(0, jnp.int32) if self.categorical is None else self.categorical.cardinalities

    @property
    def discrete(self) -> Any:
        return self.categorical and self

    @property
    def network(self) -> Self:
        return self

    @property
    def is_cheap_to_search(self) -> bool:
        return False

    @property
    def _layout(self) -> Layout:
        levels = 1 if self.categorical is None else self.categorical.levels
        return Layout(jnp.asarray(self.cardinalities), levels, self.max_parents)

    def _square(
        self, into_values: Bool[Array, "... N+C C"], fill: bool = False
    ) -> Bool[Array, "... N+C N+C"]:
        before = jnp.full((*into_values.shape[:-1], len(self.cardinalities)), fill)
        return jnp.concatenate([before, into_values], axis=-1)

    @property
    def adjacency(self) -> Bool[Array, "K N+C N+C"]:
        graphs, count = self._square(self.parents), len(self.cardinalities)
        return (
            graphs
            if self.categorical is None
            else graphs.at[:, :count, :count].set(self.categorical.adjacency)
        )

    def with_adjacency(self, adjacency: Bool[Array, "K N+C N+C"]) -> Self:
        count = len(self.cardinalities)
        categorical = self.categorical and self.categorical.with_adjacency(adjacency[:, :count, :count])
        return self.replace(parents=adjacency[..., count:], categorical=categorical)

    @property
    def _slopes(self) -> Float[Array, "K C Q C"]:
        return jnp.where(self.parents[:, -self.width :].mT[:, :, None], self.coefficients, 0)

    def _system(self, regime: Int[Array, ""], columns: Int[Array, "N M"]) -> LinearSystem:
        layout, parents = self._layout, jnp.asarray(self.parents)[regime]
        rows = jax.vmap(layout.table_rows, (None, 1), 1)(columns if layout.slots else columns[:, :1], parents)
        tables = (self.intercepts, self._slopes, self.variances)
        return LinearSystem(
            *(jnp.asarray(table)[regime, jnp.arange(self.width)[None], rows] for table in tables)
        )

    def _by_regime(self, function: Any, series: Series) -> Any:
        cells = series.values.size * (self.width if self.categorical or series.value_gaps else 1)
        return within_memory(jax.vmap(function), jnp.arange(self.regimes), cells_each=cells)

    def _completed(self, series: Series) -> tuple[completed.DistinctRows, Series]:
        """A row for each way to fill each row's missing levels."""
        if self.categorical is None:  # any levels belong to another part
            series = dataclasses.replace(series, levels=series.levels[:, :0], has_level_gaps=False)
        if self.categorical is None or not series.has_level_gaps:
            return completed.DistinctRows(series.levels.T, None, None), series
        rows = completed.distinct_rows(series, self.categorical.levels)
        assert rows.pattern is not None
        values, valid = (
            jnp.take(x, rows.pattern, axis=0, fill_value=0) for x in (series.values, series.valid)
        )
        observed = jnp.take(series.observed, rows.pattern, axis=0, fill_value=True)
        gaps = series.value_gaps and ValueGaps(observed, jnp.arange(len(valid)))
        return rows, Series(values, rows.columns.T, valid, valid, series.log_jacobian, gaps)

    def _log_joint(self, complete: Series) -> Float[Array, "K M"]:
        by_values = self._by_regime(
            lambda k: self._system(k, complete.levels.T).fill(complete).log_density, complete
        )
        return by_values if self.categorical is None else by_values + self.categorical.log_prob(complete).T

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        rows, complete = self._completed(series)
        return completed.log_marginal(rows, self._log_joint(complete))

    def level_probs(self, series: Series, column: Int[Array, ""]) -> Float[Array, "T K L"]:
        rows, complete = self._completed(series.value_columns(slice(self.width)))
        return softmax(
            completed.log_marginal_by_level(rows, self._log_joint(complete), column, self._layout.levels)
        )

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        level_key, noise_key = jax.random.split(key)
        levels = (
            self.cardinalities
            if self.categorical is None
            else self.categorical.sample(level_key, regime).levels
        )
        system = self._system(regime, levels[:, None])
        noise = jnp.sqrt(system.variances) * jax.random.normal(
            noise_key, (1, self.width), system.variances.dtype
        )
        return Row(system.solve((system.intercepts + noise)[..., None])[0, :, 0], levels)

    @property
    def _lists_levels(self) -> bool:
        return self._layout.levels ** len(self.cardinalities) <= MOST_COMBINATIONS

    def _mixture(self, regime: Int[Array, ""]) -> tuple[Float[Array, " J"], Array, Array]:
        """The weights, means and variances of the normal laws that the continuous columns mix."""
        columns, weights = jnp.zeros((0, 1), jnp.int32), jnp.ones(1, self.variances.dtype)
        if (network := self.categorical) is not None and self._lists_levels:
            columns = joint_cells(len(self.cardinalities), network.levels)
            weights = jnp.exp(network.log_joint(columns)[regime])
        elif network is not None:
            keys = jax.random.split(jax.random.key(0), MOST_COMBINATIONS)
            columns = jax.vmap(network.sample, (0, None))(keys, regime).levels.T
            weights = jnp.repeat(weights / len(keys), len(keys))
        means, variances = (
            jnp.broadcast_to(x, (len(weights), self.width)) for x in self._system(regime, columns).moments()
        )
        return weights, means, variances

    def marginals(self) -> Marginals:
        means, variances = jax.lax.map(
            lambda k: mixed_moments(*self._mixture(k), None), jnp.arange(self.regimes)
        )
        probs = None if self.categorical is None else self.categorical.marginals().probs
        return Marginals(means, variances, probs, 0.0 if self._lists_levels else MOST_COMBINATIONS**-0.5)

    def cdf(self, values: Float[Array, " C"], given: Inputs) -> Float[Array, "K C"]:
        weights, means, variances = jax.vmap(self._mixture)(jnp.arange(self.regimes))
        return jnp.sum(
            weights[..., None] * ndtr((values[None, None] - means) * jax.lax.rsqrt(variances)), axis=1
        )

    def _moments(self, regime: Array, complete: Series, weight: Array, prior: Prior) -> tuple[Array, Moments]:
        """About the regime's mean, since raw moments cancel when regimes lie far apart."""
        layout, columns = self._layout, complete.levels.T
        values, _, uncertainty = self._system(regime, columns).fill(complete)
        centre = safe_divide(cross_sum(weight[:, None], values)[0], weight.sum())
        terms = jnp.pad(values - centre[None], ((0, 0), (1, 0)), constant_values=1)
        group = jnp.arange(len(weight))
        if not layout.slots:
            columns, group, products = (
                columns[:, :1],
                0 * group,
                cross_sum(weight[:, None] * terms, terms)[None],
            )
        else:
            if layout.levels ** len(columns) <= len(weight):
                columns, group = joint_cells(len(columns), layout.levels), joint_index(columns, layout.levels)
            outer = weight[:, None, None] * terms[:, :, None] * terms[:, None]
            products = jax.ops.segment_sum(outer, group, columns.shape[1])
        if uncertainty is not None and complete.value_gaps is not None:
            group, weight = (jnp.take(x, complete.value_gaps.rows, fill_value=0) for x in (group, weight))
            products = products.at[group, 1:, 1:].add(weight[:, None, None] * uncertainty)
        return centre, Moments(layout, columns, products, prior)

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        rows, complete = self._completed(series)
        shares = completed.share_out(
            rows, self.for_training(prior)._log_joint(complete), weights, self._layout.levels
        )
        rules = EdgeRules(self._square(self.required), self._square(self.forbidden, True))

        def in_regime(regime: Int[Array, ""]) -> tuple[Array, Array, Array, Array]:
            centre, moments = self._moments(regime, complete, shares[regime], prior)
            graph = self._square(self.parents[regime])
            if self.search != "none" and search is not False:
                exactly = self.search == "exact"
                graph = jax.lax.cond(search, lambda x: moments.search(x, rules, exactly), lambda x: x, graph)
            parents = graph[:, -self.width :]
            intercepts, slopes, variances, _ = jax.vmap(moments.regress)(jnp.arange(self.width), parents.T)
            intercepts += centre[:, None] - row_sum(slopes * centre[None, None])
            return parents, intercepts, slopes, jnp.where(collapsed(variances.T, prior).T, jnp.nan, variances)

        parents, intercepts, coefficients, variances = jax.lax.map(in_regime, jnp.arange(self.regimes))
        categorical = self.categorical and self.categorical.maximise(
            complete, Weights(shares.T), prior, search
        )
        return self.replace(
            parents=parents,
            intercepts=intercepts,
            coefficients=coefficients,
            variances=variances,
            categorical=categorical,
        )

    def for_training(self, prior: Prior) -> Self:
        return self.replace(categorical=self.categorical and self.categorical.for_training(prior))

    @property
    def _used(self) -> Bool[Array, "K C Q"]:
        cardinalities, levels, _ = layout = self._layout
        if not layout.slots:
            return jnp.ones(self.variances.shape, bool)
        by_child = jax.vmap(lambda parents: used_rows(parents, cardinalities, levels, layout.slots))
        return jax.vmap(by_child)(self.parents[:, : -self.width].mT)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        """The imaginary rows of noise are independent, so they also hold the coefficients back."""
        noise = prior.noise_variance
        ridge = 0.5 * prior.variance * row_sum(self._slopes**2 * noise[None, None, None]) / self.variances
        terms = log_variance_prior(self.variances, noise[None, :, None], prior) - ridge
        cost = jax.vmap(jax.vmap(lambda parents: self._layout.cost(parents, jnp.asarray(prior.rows))))(
            self.parents.mT
        )
        by_levels = 0.0 if self.categorical is None else self.categorical.log_prior(prior)
        return jnp.where(self._used, terms, 0).sum() - cost.sum() + by_levels

    def in_units(self, units: Units) -> Self:
        shift, scale = units.shift[None, :, None], units.scale[None, :, None]
        slopes = self._slopes * scale[..., None] / units.scale[None, None, None]
        intercepts = shift + scale * self.intercepts - row_sum(slopes * units.shift[None, None, None])
        return self.replace(intercepts=intercepts, coefficients=slopes, variances=scale**2 * self.variances)

    def supports(self) -> Self:
        used, edges = self._used, self.parents[:, -self.width :].mT[:, :, None]
        return self.replace(
            intercepts=Restricted(Real(), ~used),
            coefficients=Restricted(Real(), ~(used[..., None] & edges)),
            variances=Restricted(Positive(), ~used),
            categorical=self.categorical and self.categorical.supports(),
        )

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        tables = {
            name: getattr(self, name)[regimes]
            for name in ("parents", "intercepts", "coefficients", "variances")
        }
        return self.replace(**tables, categorical=self.categorical and self.categorical.select(regimes))
