"""A Bayesian network over the categorical columns in each regime."""

from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.graphs.dag import EdgeRules, topological_order
from jaxregime.graphs.exact import MOST_NODES
from jaxregime.graphs.families import family_cells, joint_cells, used_rows
from jaxregime.kernels.arithmetic import draw_level, normalise, row_sum, softmax
from jaxregime.parts.base import as_floats, as_integers, check_probabilities
from jaxregime.parts.emissions import completions as completed
from jaxregime.parts.emissions.base import AbstractDiscrete, Marginals, Weights
from jaxregime.parts.emissions.network_scores import Score, Scorer, search_exactly, search_greedily
from jaxregime.parts.emissions.network_tables import (
    LogTables,
    count_families,
    expected_tables,
    log_joint,
    point_tables,
)
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series
from jaxregime.parts.supports import Simplex

Search = Literal["auto", "exact", "greedy", "none"]

MOST_MARGIN_CELLS = 50_000  # for exact search, which scores (levels + 1) ** columns cells
MOST_JOINT_CELLS = 2**20  # for exact marginals
MARGINAL_DRAWS = 250_000
_CHEAP_SEARCH_CELLS = 2500
_GIVEN_TABLE_ROWS = 1000.0  # how much data a given table is taken to rest on


def can_search_exactly(nodes: int, levels: int) -> bool:
    return nodes <= MOST_NODES and (levels + 1) ** nodes <= MOST_MARGIN_CELLS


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
    training_tables: LogTables | None  # set only by `for_training`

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
                "A Network takes the shapes [regimes, columns, columns] and "
                f"[regimes, columns, rows, levels]; got {self.adjacency.shape} and {tables.shape}."
            )
        check_probabilities("The rows of a table", tables)
        _, nodes, _, levels = tables.shape
        known = tables if isinstance(tables, jax.core.Tracer) else np.asarray(tables)
        self.counts = jnp.asarray(known * _GIVEN_TABLE_ROWS)
        self.cardinalities = as_integers(np.full(nodes, levels) if cardinalities is None else cardinalities)
        no_edges = np.zeros((nodes, nodes), bool)
        self.required = jnp.asarray(no_edges if required is None else required, bool)
        self.forbidden = jnp.asarray(no_edges if forbidden is None else forbidden, bool)
        self.score, self.training_tables = score, None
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
    def network(self) -> Self:
        return self

    @property
    def is_cheap_to_search(self) -> bool:
        return self.search == "exact" and (self.levels + 1) ** len(self.cardinalities) <= _CHEAP_SEARCH_CELLS

    def with_adjacency(self, adjacency: Bool[Array, "K N N"]) -> Self:
        return self.replace(adjacency=adjacency)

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
        return (self.cardinalities[:, None] > np.arange(self.levels)[None])[None, :, None]

    def _scorer(self, prior: Prior) -> Scorer:
        assert prior.rows is not None, "call scaled_to first"
        score = self.score if prior.table else "bic"  # the Bayesian-Dirichlet score needs a prior
        return Scorer(score, prior.table, self.cardinalities, self.levels, prior.rows)

    def for_training(self, prior: Prior) -> Self:
        scorer = self._scorer(prior)
        prepare = expected_tables if scorer.score == "bd" else point_tables
        tables = prepare(self.counts, self.adjacency, self.cardinalities, self.max_parents, prior.table)
        cost = scorer.cost(self.cardinalities[None], self.adjacency.mT).sum()
        return self.replace(training_tables=tables._replace(log_prior=tables.log_prior - cost))

    def log_joint(self, columns: Int[Array, "N M"]) -> Float[Array, "K M"]:
        tables = self.training_tables or point_tables(
            self.counts, self.adjacency, self.cardinalities, self.max_parents, 0.0
        )
        return log_joint(tables, self.adjacency, columns, self.max_parents)

    def log_prob(self, series: Series) -> Float[Array, "T K"]:
        rows = completed.distinct_rows(series, self.levels)
        log_prob = completed.log_marginal(rows, self.log_joint(rows.columns))
        return log_prob + series.nan_outside(self.cardinalities)[:, None]

    def level_probs(self, series: Series, column: Int[Array, ""]) -> Float[Array, "T K L"]:
        rows = completed.distinct_rows(series, self.levels)
        log_probs = self.log_joint(rows.columns)
        return softmax(completed.log_marginal_by_level(rows, log_probs, column, self.levels))

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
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
            joints = jnp.exp(self.log_joint(columns))
            return Marginals(probs=lax.map(lambda joint: tally(columns, joint), joints))

        def simulated(regime: Array) -> Float[Array, "N L"]:
            keys = jax.random.split(jax.random.key(0), MARGINAL_DRAWS)
            draws = lax.map(lambda key: self.sample(key, regime).levels, keys, batch_size=10_000)
            return tally(draws.T, jnp.ones(MARGINAL_DRAWS, self.counts.dtype)) / MARGINAL_DRAWS

        probs = lax.map(simulated, jnp.arange(self.regimes))
        return Marginals(probs=probs, standard_error=0.5 / MARGINAL_DRAWS**0.5)

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        rows = completed.distinct_rows(series, self.levels)
        log_probs = self.for_training(prior).log_joint(rows.columns)
        weight = completed.share_out(rows, log_probs, weights, self.levels)
        adjacency = self.adjacency
        if self.search != "none" and search is not False:
            scorer = self._scorer(prior)
            method = search_exactly if self.search == "exact" else search_greedily
            given = (rows.columns, weight, self.adjacency, EdgeRules(self.required, self.forbidden))

            def searched() -> Bool[Array, "K N N"]:
                return method(scorer, *given, self.max_parents)

            adjacency = searched() if search is True else lax.cond(search, searched, lambda: self.adjacency)

        counts = count_families(adjacency, rows.columns, weight, self.levels, self.max_parents)
        added = prior.table or (row_sum(counts) == 0)[..., None]  # an unseen row is uniform
        return self.replace(adjacency=adjacency, counts=jnp.where(self._real_levels, counts + added, 0))

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        assert self.training_tables is not None, "call for_training first"
        return self.training_tables.log_prior

    def supports(self) -> Self:
        def used(parents: Bool[Array, " N"]) -> Bool[Array, " Q"]:
            return used_rows(parents, jnp.asarray(self.cardinalities), self.levels, self.max_parents)

        allowed = jax.vmap(jax.vmap(used))(self.adjacency.mT)[..., None] & self._real_levels
        return self.replace(counts=Simplex(allowed, normalised=False))

    def select(self, regimes: Int[np.ndarray, " kept"]) -> Self:
        return self.replace(adjacency=self.adjacency[regimes], counts=self.counts[regimes])
