"""A fit's filter, kept up to date as rows arrive."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxregime.learn.devices import on_host
from jaxregime.model import forecasting
from jaxregime.model import paths as drawing
from jaxregime.model.ages import fixed_ages, more_ages
from jaxregime.model.live import FilterState, start_filter, update_filter
from jaxregime.model.outlook import Outlook, checked_future
from jaxregime.model.walking import Past
from jaxregime.tables import future, saving
from jaxregime.tables.frames import forecast_frame, paths_frame, step_index
from jaxregime.tables.rows import Data, Rows, as_rows, show

if TYPE_CHECKING:
    from jaxregime.tables.result import Fit

_ROWS_AT_ONCE = 64  # with durations, so that the ages can grow before a spell outlasts them
_NEGLIGIBLE = 1e-12


@dataclasses.dataclass(eq=False, repr=False)
class Live:
    """What `Fit.live` returns. It follows one series, and holds only its last few rows."""

    fit: "Fit"
    state: FilterState
    log_likelihood: float = 0.0  # of the rows so far
    last_date: pd.Timestamp | None = None

    @classmethod
    def starting(cls, fit: "Fit") -> "Live":
        with on_host():
            return cls(fit, jax.device_get(start_filter(fit.parameters)))

    @classmethod
    def from_saved(cls, fit: "Fit", state: tuple, **rest: Any) -> "Live":
        return cls(fit, FilterState(state[0], Past(*state[1])), **rest)

    @property
    def rows(self) -> int:
        """How many it has seen."""
        return int(self.state.recent.positions[-1]) + 1

    @property
    def regime_probabilities(self) -> pd.Series:
        """On the last row, given the rows so far."""
        labels = pd.RangeIndex(self.fit.regimes, name="regime")
        return pd.Series(np.array(self.state.recent.filtered[-1]), labels, name="probability")

    def __repr__(self) -> str:
        return f"<Live: {self.fit.spec.name}, {self.fit.regimes} regimes, after {self.rows:,} rows>"

    def update(self, data: Data) -> pd.DataFrame:
        """Take in the next row or rows, and give their regime probabilities. An error changes nothing."""
        model, schema, rows = self.fit.parameters, self.fit.schema, self._arrange(data)
        if self.last_date is not None and (first := rows.instant(0)) is not None and first <= self.last_date:
            raise ValueError(
                f"The filter has seen the rows up to {show(self.last_date)}; got {rows.describe(0)}."
            )
        if model.transition.covariates:
            future.refuse_undriven(schema, model, rows)
        count, state, results = len(rows.first), self.state, []
        size = count if fixed_ages(model) else _ROWS_AT_ONCE
        with on_host():
            for begin in range(0, count, size):
                block = Rows(
                    rows.frame.iloc[begin : begin + size], np.arange(min(size, count - begin)) == 0, None
                )
                series = schema.encode(block, model, pad=count > 1)
                state, result = jax.device_get(update_filter(model, self._with_room(state), series))
                block.refuse_impossible(~np.isfinite(result.log_predictive))
                results.append((result.log_likelihood, result.filtered[: len(block.first)]))
        totals, filtered = zip(*results, strict=True)
        self.state, self.last_date = state, rows.instant(-1) or self.last_date
        self.log_likelihood += float(sum(totals))
        return pd.DataFrame(
            np.concatenate(filtered), rows.frame.index, pd.RangeIndex(model.regimes, name="regime")
        )

    def forecast(
        self, steps: int = 1, *, quantiles: Sequence[float] = (), covariates: Data = None
    ) -> pd.DataFrame:
        """What `Fit.forecast` would say of the rows so far."""
        model, levels = self.fit.parameters, forecasting.check_quantiles(quantiles)
        with on_host():
            outlook = self._outlook(steps, covariates)
            result, _ = forecasting.forecast_from(model, forecasting.marginals_of(model), outlook, levels)
            return forecast_frame(self.fit.schema, step_index(None, steps), jax.device_get(result), quantiles)

    def sample_paths(
        self, steps: int, paths: int = 1000, *, seed: int = 0, covariates: Data = None
    ) -> pd.DataFrame:
        """Draws of the rows to come, with their regimes."""
        with on_host():
            outlook, draws = self._outlook(steps, covariates), future.check_draws(steps, paths, 1)
            result, _ = drawing.paths_from(self.fit.parameters, outlook, jax.random.key(seed), draws)
            return paths_frame(self.fit.schema, None, jax.device_get(result))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the filter and its fit to this path. An interrupted save leaves the old file whole."""
        saving.write(path, saving.contents_of(self))

    def _outlook(self, steps: int, covariates: Data) -> Outlook:
        if not self.rows:
            raise ValueError("The filter has seen no rows yet, so there is nothing to look ahead from.")
        model = self.fit.parameters
        ahead = future.future_covariates(self.fit.schema, model, covariates, steps, None, [self.last_date])
        return self.state.outlook(checked_future(model, steps, ahead))

    def _arrange(self, data: Data) -> Rows:
        schema = self.fit.schema
        data = as_rows(data, [*schema.names, *schema.given_names])
        if schema.sequence not in [
            *getattr(data, "columns", ()),
            *getattr(getattr(data, "index", 0), "names", ()),
        ]:
            schema = dataclasses.replace(schema, sequence=None)
        rows = schema.arrange(data)
        if len(rows.ends) > 1:
            raise ValueError(f"A live filter follows one series; got {len(rows.ends)}. Keep one for each.")
        return rows

    def _with_room(self, state: FilterState) -> FilterState:
        model, ages = self.fit.parameters, state.log_next.shape[1]
        ending = np.diagonal(model.transition.probs, 0, -2, -1).reshape(-1, model.regimes)[0] < 1
        if fixed_ages(model) or state.recent.positions[-1] < 0:
            return state
        if np.exp(state.log_next[ending, -_ROWS_AT_ONCE - 1 :]).sum() < _NEGLIGIBLE:
            return state
        more = more_ages(model, 2**30, ages) - ages
        return state._replace(log_next=jnp.pad(state.log_next, ((0, 0), (0, more)), constant_values=-np.inf))
