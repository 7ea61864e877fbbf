"""A Bayesian network over the categorical columns in each regime."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.graphs.dag import EdgeRules, topological_order
from jaxregime.graphs.exact import MOST_NODES
from jaxregime.graphs.families import family_cells, joint_cells, network_cells, packed_rows, used_rows
from jaxregime.kernels.arithmetic import draw_level, normalise, row_sum, safe_log, softmax, take_rows
from jaxregime.kernels.execution import stored, within_memory
from jaxregime.kernels.special import digamma
from jaxregime.parts.base import as_floats, as_integers, check_probabilities, log_dirichlet
from jaxregime.parts.emissions import completions as completed
from jaxregime.parts.emissions.base import AbstractDiscrete, Marginals, Weights
from jaxregime.parts.emissions.network_scores import Score, Scorer, search_exactly, search_greedily
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Row, Series
from jaxregime.parts.supports import Simplex

Search = Literal["auto", "exact", "greedy", "none"]

MOST_MARGIN_CELLS = 50_000  # for exact search, which scores (levels + 1) ** columns cells
MOST_JOINT_CELLS = 2**20  # for exact marginals
MARGINAL_DRAWS = 250_000
_GIVEN_TABLE_ROWS = 1000.0  # how much data a given table is taken to rest on


def can_search_exactly(nodes: int, levels: int) -> bool:
    return nodes <= MOST_NODES and (levels + 1) ** nodes <= MOST_MARGIN_CELLS


class _Packed(NamedTuple):
    """The rows of the tables that can be in use."""

    counts: Float[Array, "K R L"]
    log_tables: Float[Array, "K R L"]
    child_levels: Int[Array, "K R"]
    starts: Int[Array, "K N"]  # each child's first cell


def _offsets(count: int, size: int) -> Int[np.ndarray, "count 1"]:
    return (np.arange(count, dtype=np.int32) * size)[:, None]


def _on_flat(function: Callable[[Array], Array], x: Array) -> Array:
    """A short last axis would stop XLA from vectorising."""
    return stored(function(x.ravel())).reshape(x.shape)


class Network(AbstractDiscrete):
    """`adjacency[regime, parent, child]` and `tables[regime, child, parents' levels, child's level]`.

    With L the padded number of levels and P the cap on parents, a table has L ** P rows. The row for parents
    at levels a, b, c, in the order of their columns, is a + b L + c L ** 2. Tables are kept as `counts`, the
    parameters of their Dirichlet posterior, because the Bayesian-Dirichlet objective depends on those.
    """

    adjacency: Bool[Array, "K N N"]
    counts: Float[Array, "K N Q L"]
    cardinalities: Int[Array, " N"]
    required: Bool[Array, "N N"]
    forbidden: Bool[Array, "N N"]
    score: Score = eqx.field(static=True)
    search: Search = eqx.field(static=True)
    variational: bool = eqx.field(static=True)  # set only by `for_training`

    def __init__(
        self,
        adjacency: ArrayLike,
        tables: ArrayLike,
        cardinalities: ArrayLike | None = None,
        *,
        required: ArrayLike | None = None,
        forbidden: ArrayLike | None = None,
        score: Score = "bd",
        search: Search = "auto",
    ):
        tables = as_floats(tables)
        self.adjacency = jnp.asarray(adjacency, bool)
        if tables.ndim != 4 or self.adjacency.shape != (*tables.shape[:2], tables.shape[1]):
            raise ValueError(
                "A Network takes the shapes [regimes, columns, columns] and [regimes, columns, rows, levels]; "
                f"got {self.adjacency.shape} and {tables.shape}."
            )
        check_probabilities("The rows of a table", tables)
        _, nodes, _, levels = tables.shape
        known = tables if isinstance(tables, jax.core.Tracer) else np.asarray(tables)
        self.counts = jnp.asarray(known * _GIVEN_TABLE_ROWS)
        self.cardinalities = as_integers(np.full(nodes, levels) if cardinalities is None else cardinalities)
        no_edges = np.zeros((nodes, nodes), bool)
        self.required = jnp.asarray(no_edges if required is None else required, bool)
        self.forbidden = jnp.asarray(no_edges if forbidden is None else forbidden, bool)
        self.score, self.variational = score, False
        self.search = (
            search if search != "auto" else "exact" if can_search_exactly(nodes, levels) else "greedy"
        )

    def __check_init__(self) -> None:
        _, nodes, rows, levels = self.counts.shape
        if self.score not in ("bd", "bic"):
            raise ValueError(f"score must be 'bd' or 'bic'; got {self.score!r}.")
        if self.search not in ("exact", "greedy", "none"):
            raise ValueError(f"search must be 'auto', 'exact', 'greedy' or 'none'; got {self.search!r}.")
        if self.search == "exact" and not can_search_exactly(nodes, levels):
            raise ValueError(
                f"Exact search takes at most {MOST_NODES} columns, and (levels + 1) ** columns of at most "
                f"{MOST_MARGIN_CELLS:,}; got {nodes} columns of up to {levels} levels. Use search='greedy'."
            )
        if rows != levels**self.max_parents:
            raise ValueError(f"A table's rows must number a power of its {levels} levels; got {rows}.")
        if not isinstance(self.adjacency, jax.core.Tracer):
            for graph in np.asarray(self.adjacency):
                if graph.sum(axis=0).max() > self.max_parents:
                    raise ValueError(f"The tables have room for {self.max_parents} parents; a node has more.")
                if np.linalg.matrix_power(graph, nodes).any():
                    raise ValueError("A network's edges must not form a cycle.")

    @property
    def regimes(self) -> int:
        return len(self.counts)

    @property
    def levels(self) -> int:
        return self.counts.shape[-1]

    @property
    def max_parents(self) -> int:
        if self.levels == 1:
            return len(self.cardinalities) - 1
        return round(np.log(self.counts.shape[2]) / np.log(self.levels))

    @property
    def tables(self) -> Float[Array, "K N Q L"]:
        return normalise(self.counts)

    @property
    def _real_levels(self) -> Bool[Array, "1 N 1 L"]:
        return (np.arange(self.levels)[None] < self.cardinalities[:, None])[None, :, None]

    def _scorer(self, prior: Prior) -> Scorer:
        assert prior.rows is not None, "call scaled_to first"
        score = self.score if prior.table else "bic"  # the Bayesian-Dirichlet score needs a prior
        return Scorer(score, prior.table, self.cardinalities, self.levels, prior.rows)

    def for_training(self, prior: Prior) -> Self:
        return self.replace(variational=self._scorer(prior).score == "bd")

    def _packed(self) -> _Packed:
        regimes, _, table_rows, levels = self.counts.shape
        rows, starts = packed_rows(self.adjacency, levels, self.max_parents)
        counts = stored(take_rows(self.counts.reshape(-1, levels), rows + _offsets(regimes, self.counts[0].size // levels)))
        totals = stored(row_sum(counts))
        if self.variational:  # the bound uses the expected log of each entry
            log_tables = _on_flat(digamma, jnp.where(counts > 0, counts, 1)) - stored(digamma(totals))[..., None]
        else:
            log_tables = safe_log(counts / totals[..., None])
        child_levels = take_rows(self.cardinalities, rows // table_rows)
        return _Packed(counts, stored(jnp.where(counts > 0, log_tables, -jnp.inf)), child_levels, starts * levels)

    def _log_joint(self, columns: Int[Array, "N M"]) -> Float[Array, "K M"]:
        def in_regimes(given: tuple[Array, Array, Array]) -> Float[Array, "K M"]:
            adjacency, log_tables, starts = given
            starts += _offsets(len(adjacency), log_tables[0].size)
            cells = network_cells(columns, adjacency, self.levels, self.max_parents) + starts[..., None]
            return row_sum(take_rows(log_tables.ravel(), cells), axis=1)

        packed = self._packed()
        return stored(within_memory(in_regimes, (self.adjacency, packed.log_tables, packed.starts), cells_each=columns.size))

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        rows = completed.distinct_rows(series, self.levels)
        log_prob = completed.log_marginal(rows, self._log_joint(rows.columns))
        return log_prob + series.nan_outside(self.cardinalities)[:, None]

    def level_probs(self, series: Series, column: int) -> Float[Array, "T K L"]:
        rows = completed.distinct_rows(series, self.levels)
        return softmax(
            completed.log_marginal_by_level(rows, self._log_joint(rows.columns), column, self.levels)
        )

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""]) -> Row:
        order, tables = jax.vmap(topological_order)(self.adjacency)[regime], self.tables

        def draw(row: Int[Array, " N"], given: tuple[Array, Array]) -> tuple[Array, None]:
            child, uniform = given
            cell = family_cells(row, child, self.adjacency[regime, :, child], self.levels, self.max_parents)
            return row.at[child].set(draw_level(uniform, tables[regime, child, cell // self.levels])), None

        uniform = jax.random.uniform(key, order.shape, tables.dtype)
        return Row(uniform[:0], lax.scan(draw, jnp.zeros(len(order), jnp.int32), (order, uniform))[0])

    def marginals(self) -> Marginals:
        nodes = len(self.cardinalities)

        def tally(columns: Int[Array, "N M"], weight: Float[Array, " M"]) -> Float[Array, "N L"]:
            return lax.map(lambda column: jax.ops.segment_sum(weight, column, self.levels), columns)

        if self.levels**nodes <= MOST_JOINT_CELLS:
            columns = joint_cells(nodes, self.levels)
            return Marginals(
                probs=lax.map(lambda joint: tally(columns, joint), jnp.exp(self._log_joint(columns)))
            )

        def simulated(regime: Array) -> Float[Array, "N L"]:
            keys = jax.random.split(jax.random.key(0), MARGINAL_DRAWS)
            draws = lax.map(lambda key: self.sample(key, regime).levels, keys, batch_size=10_000)
            return tally(draws.T, jnp.ones(MARGINAL_DRAWS, self.counts.dtype)) / MARGINAL_DRAWS

        return Marginals(
            probs=lax.map(simulated, jnp.arange(self.regimes)), standard_error=0.5 / MARGINAL_DRAWS**0.5
        )

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        rows = completed.distinct_rows(series, self.levels)
        log_joint = self.for_training(prior)._log_joint(rows.columns)
        weight = completed.share_out(rows, log_joint, weights, self.levels)
        adjacency = self.adjacency
        if self.search != "none" and search is not False:
            scorer = self._scorer(prior)
            method = search_exactly if self.search == "exact" else search_greedily
            given = (rows.columns, weight, self.adjacency, EdgeRules(self.required, self.forbidden))

            def searched() -> Bool[Array, "K N N"]:
                return method(scorer, *given, self.max_parents)

            adjacency = searched() if search is True else lax.cond(search, searched, lambda: self.adjacency)

        def count(given: tuple[Array, Array]) -> Float[Array, "K cells"]:
            cells, size = network_cells(rows.columns, given[0], self.levels, self.max_parents), self.counts[0, 0].size
            families = cells.shape[0] * cells.shape[1]
            cells += _offsets(families, size).reshape(*cells.shape[:2], 1)
            shares = jnp.broadcast_to(given[1][:, None], cells.shape)
            return jax.ops.segment_sum(shares.ravel(), cells.ravel(), families * size).reshape(len(cells), -1)

        counts = within_memory(count, (adjacency, weight), cells_each=rows.columns.size)
        counts = counts.reshape(self.counts.shape)
        added = prior.table or (row_sum(counts) == 0)[..., None]  # an unseen row is uniform
        return self.replace(adjacency=adjacency, counts=jnp.where(self._real_levels, counts + added, 0))

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        scorer, (counts, log_tables, child_levels, _) = self._scorer(prior), self.for_training(prior)._packed()
        cost = scorer.cost(self.cardinalities[None], self.adjacency.mT).sum()
        if scorer.score == "bic":
            real = np.arange(self.levels)[None, None] < child_levels[..., None]
            return log_dirichlet(normalise(counts), prior.table * real.astype(counts.dtype)) - cost
        # Minus the divergence of each table's posterior from its prior.
        seen = jnp.where(counts > 0, counts - prior.table, 0)
        by_cell = scorer.term(seen.ravel()) - (seen * jnp.where(counts > 0, log_tables, 0)).ravel()
        return by_cell.sum() - scorer.term(stored(row_sum(seen)), stored(child_levels)).sum() - cost

    def supports(self) -> Self:
        used = jax.vmap(
            jax.vmap(lambda parents: used_rows(parents, self.cardinalities, self.levels, self.max_parents))
        )
        return self.replace(
            counts=Simplex(used(self.adjacency.mT)[..., None] & self._real_levels, normalised=False)
        )

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(adjacency=self.adjacency[regimes], counts=self.counts[regimes])
