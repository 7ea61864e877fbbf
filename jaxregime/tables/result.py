"""A fitted model, with the user's labels."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxregime.learn.devices import on_host
from jaxregime.model import forecasting, inference, residuals, semi_markov, simulation
from jaxregime.model import paths as drawing
from jaxregime.model.ages import law_ages
from jaxregime.model.observations import padded_length
from jaxregime.model.outlook import covariate_rows
from jaxregime.model.parameters import parameters
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.durations import NegativeBinomial
from jaxregime.parts.logit import Drive
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series
from jaxregime.parts.supports import count_parameters
from jaxregime.tables import edges, estimates, future, saving
from jaxregime.tables.figures import Figures
from jaxregime.tables.frames import (
    by_column,
    drawn_frame,
    forecast_frame,
    paths_frame,
    quantile_names,
    step_index,
)
from jaxregime.tables.given import GRAPHS
from jaxregime.tables.live import Live
from jaxregime.tables.rows import Data, Rows
from jaxregime.tables.schema import Schema
from jaxregime.tables.smoothing import review_rows
from jaxregime.tables.specs import Spec, check_count
from jaxregime.tables.summary import summarise

if TYPE_CHECKING:
    import networkx as nx

_MOST_ROLLING_FORECASTS = 10**7  # rows times steps


@jax.jit
def _markov_log_predictive(model: RegimeModel, series: Series) -> jax.Array:
    return inference.filter_regimes(model, series).log_predictive


def _log_predictive(model: RegimeModel, series: Series) -> jax.Array:
    if model.duration is None:  # compiled apart, so that the probabilities are never written out
        return _markov_log_predictive(model, series)
    return inference.filter_regimes(model, series).log_predictive


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Figures):
    """What `fit` returns. Methods that take data start a fresh filter on it, and answer oldest row first."""

    spec: Spec
    schema: Schema
    prior: Prior | None
    parameters: RegimeModel  # in NumPy and float64; `model` is the one to compute with
    log_likelihood: float  # of the training rows, with no prior term
    occupancy: np.ndarray  # the expected number of training rows in each regime
    trace: np.ndarray  # the objective at the chosen start and after each of its iterations
    starts: pd.DataFrame  # how each start ended
    selection: pd.DataFrame | None  # the score of each number of regimes, if there was a choice
    scored_rows: int  # the training rows with a cell that counts in the likelihood

    @property
    def regimes(self) -> int:
        return self.parameters.regimes

    @property
    def iterations(self) -> int:
        return len(self.trace) - 1

    @property
    def converged(self) -> bool:
        return bool((self.starts.loc[self.starts["chosen"], "status"] == "converged").all())

    @property
    def message(self) -> str:
        """Why the fit stopped."""
        if self.starts.empty:
            return "parameters given"
        if self.converged:
            return f"converged after {self.iterations} iterations"
        return f"not converged: stopped at max_iter={self.iterations}"

    @property
    def model(self) -> RegimeModel:
        """The equinox module, on standardised columns and in the caller's floating type."""
        return jax.tree.map(jnp.asarray, self.parameters)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """Each parameter in the user's units, as `from_parameters`, `start=` and `fixed=` take them."""
        with on_host():
            values = parameters(self.parameters.in_units(self.schema.units))
            if (network := self.parameters.network) is not None:
                values[GRAPHS] = network.adjacency
            return {name: np.array(value) for name, value in values.items()}

    def estimates(self, data: Data, level: float = 0.9) -> pd.DataFrame:
        """Each free parameter with its standard error and interval. `data` must be the training rows."""
        if not np.isclose(score := self.score(data), self.log_likelihood, rtol=1e-6):
            raise ValueError(
                "Standard errors need the rows that were fitted, whose log likelihood is "
                f"{self.log_likelihood:.3f}; these have {score:.3f}."
            )
        return estimates.with_intervals(self, self.schema.arrange(data), level)

    @property
    def parameter_count(self) -> int:
        """How many numbers were free to vary."""
        with on_host():
            return int(count_parameters(self.parameters))

    @property
    def aic(self) -> float:
        return 2 * self.parameter_count - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.scored_rows) * self.parameter_count - 2 * self.log_likelihood

    def encode(self, data: Data) -> Series:
        """The series that goes with `model`. Its log likelihood is in the user's units."""
        return jax.tree.map(
            jnp.asarray, self.schema.encode(self.schema.arrange(data), self.parameters, pad=False)
        )

    @property
    def graphs(self) -> list["nx.DiGraph"]:
        """Each regime's network over the columns."""
        import networkx as nx  # slow to import, and a fit does not need it

        graphs = [nx.DiGraph() for _ in range(self.regimes)]
        names, network = self.schema.nodes, self.parameters.network
        for regime, graph in enumerate(graphs):
            graph.add_nodes_from(self.schema.names)
            if network is not None:
                graph.add_edges_from((names[i], names[j]) for i, j in np.argwhere(network.adjacency[regime]))
        return graphs

    @property
    def edges(self) -> pd.DataFrame:
        """A row per edge. It is `directed` unless an equivalent network, which fits as well, reverses it."""
        return edges.list_edges(self)

    def compare_networks(self, one: int, other: int) -> pd.DataFrame:
        """A row per pair of columns that either regime links, with how the two differ."""
        one, other = (check_count("A regime", x, least=0, most=self.regimes - 1) for x in (one, other))
        return edges.compare_networks(self, one, other)

    def edge_confidence(
        self, data: Data, resamples: int = 200, *, seed: int = 0, progress: bool = True
    ) -> pd.DataFrame:
        """How often each pair is `linked`, and which way, in fits to resampled blocks of rows."""
        resamples = check_count("resamples", resamples, most=10**5)
        return edges.edge_confidence(self, self.schema.arrange(data), resamples, seed, progress)

    @property
    def transitions(self) -> pd.DataFrame:
        """The probability of each move, by level of Z. With durations, it is given that the spell ends.

        Covariates and a continuous Z are at their training means.
        """
        model, index = self.parameters, self._labels.rename("from")
        probs = model.transition.probs
        if model.z_level is not None:
            z = self.schema.categorical[model.z_level]
            if model.logit is not None:
                features = np.eye(len(z.levels), model.logit.slopes.shape[-1], -1)[:, None, None]
                with on_host():
                    probs = model.logit.matrices(Drive(jnp.asarray(features), jnp.ones((1, 1, 1))))
            index = pd.MultiIndex.from_product(
                [pd.Index(z.levels, tupleize_cols=False), index], names=[z.name, "from"]
            )
        return pd.DataFrame(np.array(probs).reshape(-1, self.regimes), index, self._labels.rename("to"))

    @property
    def marginals(self) -> pd.DataFrame:
        """Each column's mean and standard deviation, or the probability of each level, in each regime."""
        with on_host():
            marginals = jax.device_get(forecasting.marginals_of(self.parameters))
        return by_column(self.schema, marginals, self._labels)

    @property
    def durations(self) -> pd.DataFrame:
        """The mean and the quantiles of a spell's length in each regime, and the parameters of its law."""
        model, levels = self.parameters, np.array(inference.QUANTILES)
        with on_host():
            lengths = np.array(semi_markov.spell_lengths(model, levels, law_ages(model)))
        table = pd.DataFrame(lengths, self._labels, ["mean", *quantile_names(levels)])
        if isinstance(model.duration, NegativeBinomial):
            table["shape"] = model.duration.shapes
        if model.duration is not None and model.transition.driver is not None:
            z = self.schema.categorical[model.transition.driver]
            table[[f"shift at {z.name} = {level}" for level in z.levels]] = model.duration.shifts
        return table

    @property
    def stationary(self) -> pd.Series:
        """Each regime's share of the rows in the long run, with covariates at their training means."""
        with on_host():
            shares = np.array(semi_markov.long_run_shares(self.parameters, law_ages(self.parameters)))
        return pd.Series(shares, self._labels, name="probability")

    def summary(self) -> str:
        return summarise(self).as_text()

    def _repr_html_(self) -> str:
        return summarise(self).as_html()

    def __repr__(self) -> str:
        score = f"log likelihood {self.log_likelihood:.3f}"
        return f"<Fit: {self.spec.name}, {self.regimes} regimes, {score}, {self.message}>"

    def filter(self, data: Data) -> pd.DataFrame:
        """P(regime | this row and earlier ones)."""
        rows, result = self._run(inference.filter_regimes, data)
        rows.refuse_impossible(~np.isfinite(result.log_predictive))
        return pd.DataFrame(result.filtered[: len(rows.first)], rows.frame.index, self._labels, copy=True)

    def smooth(self, data: Data) -> pd.DataFrame:
        """P(regime | the whole series). It looks ahead."""
        rows, (total, smoothed) = self._run(review_rows, data)
        if not np.isfinite(total):
            self.filter(data)  # names the row
        return pd.DataFrame(smoothed[: len(rows.first)], rows.frame.index, self._labels, copy=True)

    def viterbi(self, data: Data) -> pd.Series:
        """The most probable path of regimes. It looks ahead."""
        rows, path = self._run(inference.viterbi, data)
        rows.refuse_impossible(path < 0)
        return pd.Series(path[: len(rows.first)].astype(int), rows.frame.index, name="regime", copy=False)

    def log_predictive(self, data: Data) -> pd.Series:
        """log p(row | earlier rows). To score held-out rows, pass the training rows too and sum the rest."""
        rows, scores = self._run(_log_predictive, data)
        return pd.Series(scores[: len(rows.first)], rows.frame.index, name="log_predictive", copy=True)

    def score(self, data: Data) -> float:
        """The log likelihood of the data."""
        return float(self._run(inference.log_likelihood, data)[1])

    def pseudo_residuals(self, data: Data) -> pd.DataFrame:
        """Each number's place in its one-step forecast. Under a true model they are standard normal."""
        rows, result = self._run(residuals.pseudo_residuals, data)
        table = pd.DataFrame(
            result[: len(rows.first)], rows.frame.index, [c.name for c in self.schema.continuous], copy=True
        )
        return table[[name for name in self.schema.names if name in table]]

    def forecast(
        self, data: Data, steps: int = 1, *, quantiles: Sequence[float] = (), covariates: Data = None
    ) -> pd.DataFrame:
        """The distribution of the regime and of each column, at each step past a series' last row.

        `covariates` holds the future rows of the regressors and covariates, if the model has any.
        """
        rows, result = self._from_ends(
            partial(forecasting.forecast, quantiles=quantiles), data, steps, covariates
        )
        if np.isnan(result.regimes).any():
            self.filter(data)  # names the row
        return forecast_frame(self.schema, step_index(rows.series_names, steps), result, quantiles)

    def sample_paths(
        self, data: Data, steps: int, paths: int = 1000, *, seed: int = 0, covariates: Data = None
    ) -> pd.DataFrame:
        """Draws of the rows that follow the data, with their regimes."""

        def draw(model: RegimeModel, series: Series, **ahead: Any) -> drawing.Paths:
            draws = future.check_draws(steps, paths, len(ahead["origins"]))
            return drawing.sample_paths(model, series, jax.random.key(seed), draws=draws, **ahead)

        rows, result = self._from_ends(draw, data, steps, covariates)
        if (result.regimes < 0).any():
            self.filter(data)  # names the row
        return paths_frame(self.schema, rows.series_names, result)

    def rolling_forecast(
        self, data: Data, steps: int = 1, *, quantiles: Sequence[float] = ()
    ) -> pd.DataFrame:
        """What `forecast` would have said on each row, about the row `steps` later."""

        def from_every_row(model: RegimeModel, series: Series) -> forecasting.Forecast:
            check_count("steps", steps, most=max(_MOST_ROLLING_FORECASTS // len(series.valid), 1))
            if covariate_rows(model, steps):
                raise ValueError(
                    "This forecast needs later rows' covariates, which would look ahead. Use forecast."
                )
            return forecasting.forecast(
                model, series, steps, np.arange(len(series.valid)), quantiles=quantiles
            )

        rows, result = self._run(from_every_row, data)
        if self.parameters.transition.covariates:
            future.refuse_undriven(self.schema, self.parameters, rows)
        result = jax.tree.map(lambda x: x[: len(rows.first), -1:] if x.ndim else x, result)
        rows.refuse_impossible(np.isnan(result.regimes).any(axis=(1, 2)))
        return forecast_frame(self.schema, rows.frame.index, result, quantiles)

    def live(self, data: Data = None) -> Live:
        """A filter that has seen `data`, and takes further rows at a constant cost each."""
        live = Live.starting(self)
        if data is not None:
            live.update(data)
        return live

    def remaining_duration(
        self, data: Data, quantiles: Sequence[float] = inference.QUANTILES, steps: int = 0
    ) -> pd.DataFrame:
        """How many more rows each row's spell lasts, given the rows up to it. It is 0 on a spell's last row.

        Columns 0 to `steps - 1` hold the probability of that many more rows.
        """
        steps = check_count("steps", steps, least=0, most=10**5)
        rows, result = self._run(
            partial(inference.remaining_duration, quantiles=quantiles, steps=steps), data
        )
        rows.refuse_impossible(np.isnan(result.mean))
        names = ["mean", *quantile_names(quantiles), *range(steps)]
        return pd.DataFrame(np.column_stack(result)[: len(rows.first)], rows.frame.index, names)

    def simulate(self, n: int, seed: int = 0, *, covariates: Data = None) -> pd.DataFrame:
        """A new series of `n` rows in the user's units, with the regime of each."""
        n, schema, given, cells = check_count("n", n, most=future.MOST_DRAWN_ROWS), self.schema, {}, None
        if schema.given:
            rows, [cells] = future.read_covariates(schema, covariates, n, by_series=False)
            given = {name: rows.frame[name].to_numpy()[:n] for name in schema.given_names}
            cells = np.pad(cells, ((0, padded_length(n) - n), (0, 0)))
        with on_host():
            regimes, series = jax.device_get(
                simulation.simulate(self.parameters, jax.random.key(seed), padded_length(n), covariates=cells)
            )
        frame = drawn_frame(schema, regimes[:n], series.values[:n], series.levels[:n])
        for name, values in given.items():
            frame.insert(frame.shape[1] - 1, name, values)
        if schema.sequence is not None:
            frame.insert(0, schema.sequence, 0)
        return frame

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to exactly this path. An interrupted save leaves the old file whole."""
        saving.write(path, saving.contents_of(self))

    @property
    def _labels(self) -> pd.Index:
        return pd.RangeIndex(self.regimes, name="regime")

    def _run(self, function: Callable[[RegimeModel, Series], Any], data: Data) -> tuple[Rows, Any]:
        rows = self.schema.arrange(data)
        with on_host():
            return rows, jax.device_get(function(self.parameters, self.schema.encode(rows, self.parameters)))

    def _from_ends(
        self, function: Callable[..., Any], data: Data, steps: int, covariates: Data
    ) -> tuple[Rows, Any]:
        rows = self.schema.arrange(data)
        ahead = future.future_of(self.schema, self.parameters, rows, steps, covariates)
        with on_host():
            series = self.schema.encode(rows, self.parameters)
            return rows, jax.device_get(
                function(self.parameters, series, steps=steps, origins=rows.ends, covariates=ahead)
            )
