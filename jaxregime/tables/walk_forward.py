"""Refitting as time goes on, so that each row is judged by a fit that has not seen it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
import scipy

from jaxregime.learn.devices import on_host
from jaxregime.tables.fitting import fit_many
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, arrange
from jaxregime.tables.specs import Spec, check_count


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class WalkForward:
    """What `walk_forward` returns. Each method is `Fit`'s, on the rows after the first training window."""

    data: pd.DataFrame
    fits: list[Fit]
    windows: pd.DataFrame  # by position: each fit learnt from `train` to `test`, and judges up to `end`

    def __repr__(self) -> str:
        return f"<WalkForward: {len(self.fits)} fits, {len(self.data):,} rows>"

    def filter(self) -> pd.DataFrame:
        return self._held_out(Fit.filter).fillna(0)

    def log_predictive(self) -> pd.Series:
        return self._held_out(Fit.log_predictive)

    def pseudo_residuals(self) -> pd.DataFrame:
        return self._held_out(Fit.pseudo_residuals)

    def rolling_forecast(self, steps: int = 1, *, quantiles: Sequence[float] = ()) -> pd.DataFrame:
        return self._held_out(lambda fit, rows: fit.rolling_forecast(rows, steps, quantiles=quantiles))

    def _held_out(self, method: Callable[[Fit, pd.DataFrame], Any]) -> Any:
        windows = zip(self.fits, self.windows.to_numpy(), strict=True)
        return pd.concat(
            [
                method(fit, self.data.iloc[train:end]).iloc[test - train :]
                for fit, (train, test, end) in windows
            ]
        )


def _numbered_as(earlier: Fit, fit: Fit, shared: pd.DataFrame) -> Fit:
    """Match the regimes on rows that both were trained on."""
    if fit.spec.names_regimes or fit.regimes != earlier.regimes or shared.empty:
        return fit
    order = scipy.optimize.linear_sum_assignment(
        earlier.smooth(shared).T.to_numpy() @ fit.smooth(shared).to_numpy(), maximize=True
    )[1]
    with on_host():
        return dataclasses.replace(
            fit, parameters=jax.device_get(fit.parameters.select(order)), occupancy=fit.occupancy[order]
        )


def walk_forward(
    data: Data, spec: Spec | Sequence[Spec], *, train: int, step: int, expanding: bool = True, **options: Any
) -> WalkForward:
    """Fit to the first `train` rows of one series, and again after every `step` rows.

    Each fit learns from all rows so far or, unless `expanding`, from the last `train`. That goes for its
    scales, cuts and choice of model too. `options` are those of `fit`.
    """
    if options.get("sequence") is not None:
        raise ValueError("walk_forward follows one series. Call it for each.")
    frame = arrange(data).frame
    tests = np.arange(check_count("train", train, most=len(frame) - 1), len(frame), check_count("step", step))
    windows = pd.DataFrame(
        {
            "train": 0 if expanding else tests - train,
            "test": tests,
            "end": np.minimum(tests + step, len(frame)),
        }
    )
    fits = fit_many([frame.iloc[begin:test] for begin, test, _ in windows.to_numpy()], spec, **options)
    for number in range(1, len(fits)):
        shared = frame.iloc[windows["train"][number] : tests[number - 1]]
        fits[number] = _numbered_as(fits[number - 1], fits[number], shared)
    return WalkForward(frame, fits, windows)
