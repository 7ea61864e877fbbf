"""Reading and counting into the networks' padded probability tables."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxregime.graphs.families import network_cells, packed_rows
from jaxregime.kernels.arithmetic import long_sum, normalise, row_sum, safe_log, take_rows
from jaxregime.kernels.execution import stored, within_memory
from jaxregime.kernels.special import digamma, log_gamma
from jaxregime.parts.base import log_dirichlet


class LogTables(NamedTuple):
    """The rows that can be in use, and their term in the objective."""

    rows: Float[Array, "K R L"]
    starts: Int[Array, "K N"]  # each child's first row
    log_prior: Float[Array, ""]


def _offsets(count: int, size: int) -> Int[np.ndarray, "count 1"]:
    return (np.arange(count, dtype=np.int32) * size)[:, None]


def _pack(counts: Float[Array, "K N Q L"], adjacency: Array, max_parents: int) -> tuple[Array, Array, Array]:
    """The rows that can be in use, the child that each belongs to, and where each child's begin."""
    regimes, nodes, table_rows, levels = counts.shape
    children, within, starts = packed_rows(adjacency, levels, max_parents)
    rows = children * table_rows + within[None] + _offsets(regimes, nodes * table_rows)
    return take_rows(counts.reshape(-1, levels), rows), children, starts


def _real_levels(
    cardinalities: Int[Array, " N"], children: Int[Array, "K R"], levels: int
) -> Bool[Array, "K R L"]:
    return take_rows(cardinalities, children)[..., None] > np.arange(levels)[None, None]


def point_tables(
    counts: Float[Array, "K N Q L"],
    adjacency: Array,
    cardinalities: Array,
    max_parents: int,
    pseudo_count: float,
) -> LogTables:
    """The log of each table's mean, with the log density of its prior."""
    rows, children, starts = _pack(counts, adjacency, max_parents)
    probs, real = normalise(stored(rows)), _real_levels(cardinalities, children, counts.shape[-1])
    return LogTables(
        stored(safe_log(probs)), starts, log_dirichlet(probs, pseudo_count * real.astype(probs.dtype))
    )


def expected_tables(
    counts: Float[Array, "K N Q L"],
    adjacency: Array,
    cardinalities: Array,
    max_parents: int,
    pseudo_count: float,
) -> LogTables:
    """The expected log of each entry, with minus the divergence of the Dirichlet posteriors from their prior.

    With these, EM climbs the variational bound whose structure term is the Bayesian-Dirichlet score.
    """
    rows, children, starts = _pack(counts, adjacency, max_parents)
    real = _real_levels(cardinalities, children, counts.shape[-1])
    rows = stored(jnp.where(rows > 0, rows, pseudo_count))  # padding sits at the prior, so it adds nothing
    row_prior = pseudo_count * cardinalities.astype(rows.dtype)

    def terms(posterior: Array, prior: Array, log_gamma_prior: Array) -> tuple[Array, Array]:
        flat = posterior.ravel()
        expected = stored(digamma(flat))
        return expected.reshape(posterior.shape), stored(
            log_gamma(flat) - log_gamma_prior - (flat - prior) * expected
        )

    cell_prior = jnp.asarray(pseudo_count, rows.dtype)
    by_cell, cell_terms = terms(rows, cell_prior, stored(log_gamma(cell_prior)))
    priors = (take_rows(x, children.ravel()) for x in (row_prior, stored(log_gamma(row_prior))))
    by_row, row_terms = terms(stored(row_sum(jnp.where(real, rows, 0))), *priors)
    log_tables = stored(jnp.where(real, by_cell - by_row[..., None], -jnp.inf))
    return LogTables(log_tables, starts, long_sum(cell_terms) - long_sum(row_terms))


def log_joint(
    tables: LogTables, adjacency: Bool[Array, "K N N"], columns: Int[Array, "N M"], max_parents: int
) -> Array:
    """The log probability of each complete row in each regime, as [K, M]."""
    levels = tables.rows.shape[-1]

    def in_regimes(given: tuple[Array, Array, Array]) -> Float[Array, "K M"]:
        graphs, rows, starts = given
        starts = stored(starts * levels + _offsets(len(graphs), rows[0].size))
        cells = network_cells(columns, graphs, levels, max_parents) + starts[..., None]
        return row_sum(take_rows(rows.ravel(), cells), axis=1)

    return stored(within_memory(in_regimes, (adjacency, tables.rows, tables.starts), cells_each=columns.size))


def count_families(
    adjacency: Bool[Array, "K N N"],
    columns: Int[Array, "N M"],
    weights: Float[Array, "K M"],
    levels: int,
    max_parents: int,
) -> Float[Array, "K N Q L"]:
    nodes, size = len(columns), levels ** (max_parents + 1)

    def in_regimes(given: tuple[Array, Array]) -> Float[Array, "K N Q L"]:
        graphs, weight = given
        families = len(graphs) * nodes
        cells = network_cells(columns, graphs, levels, max_parents) + _offsets(families, size).reshape(
            -1, nodes, 1
        )
        shares = jnp.broadcast_to(weight[:, None], cells.shape)
        counts = jax.ops.segment_sum(stored(shares).ravel(), stored(cells).ravel(), families * size)
        return counts.reshape(len(graphs), nodes, -1, levels)

    return within_memory(in_regimes, (adjacency, weights), cells_each=columns.size)
