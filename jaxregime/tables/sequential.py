"""The posterior row by row, which new rows can update."""

import dataclasses
from typing import Any

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from jaxregime.bayes import swarm
from jaxregime.bayes.priors import ModelPrior
from jaxregime.bayes.runs import raw_keys
from jaxregime.bayes.smc import SMC, Stage, State, effective_share
from jaxregime.bayes.swarm import Particles
from jaxregime.bayes.target import Target
from jaxregime.kernels.particles.base import AbstractFilter
from jaxregime.learn.devices import on_host
from jaxregime.model.ages import MOST_AGES_IN_JIT, fixed_ages, path_ages
from jaxregime.model.inference import QUANTILES
from jaxregime.model.observations import padded_length
from jaxregime.tables import draws
from jaxregime.tables.estimates import cell_names, free_cells
from jaxregime.tables.history import History
from jaxregime.tables.posterior import Posterior
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, Rows, as_rows, show
from jaxregime.tables.running import Settings

MOST_ROWS, MOST_PARAMETERS = 100_000, 200
_SHORTER_LENGTHS = (64, 384, 1536, 6144, 24576)  # early moves read only this many rows


def head(rows: Rows, count: int) -> Rows:
    return Rows(rows.frame.iloc[:count], rows.first[:count], None)


def _statistics(stage: Stage, values: np.ndarray) -> np.ndarray:
    """Of each number on each row, as [rows, numbers * statistics]."""
    weights, columns = stage.weights.reshape(len(stage.weights), -1), []
    for drawn in values.reshape(-1, values.shape[-1]).T:
        order = np.argsort(drawn)
        cumulative, centre = weights[:, order].cumsum(axis=1), np.median(drawn)
        mean, square = weights @ (drawn - centre), weights @ (drawn - centre) ** 2
        quantiles = [drawn[order[(cumulative < level).sum(axis=1)]] for level in QUANTILES]
        columns += [centre + mean, np.sqrt(np.maximum(square - mean**2, 0)), *quantiles]
    return np.column_stack(columns)


class _Walk:
    """Through the rows, from where a history ends or else from the prior."""

    def __init__(self, fit: Fit, rows: Rows, window: int, past: History):
        model, self.count = fit.parameters, len(rows.first)
        most = MOST_ROWS if past.filter or fixed_ages(model) else MOST_AGES_IN_JIT
        if self.count > most:
            raise ValueError(
                f"method='smc' takes up to {most:,} rows with this likelihood; got {self.count:,}."
            )
        self.whole = fit.schema.encode(rows, model)  # refuses a bad row before any work
        prior = ModelPrior(model, fit.schema.encode(head(rows, window), model), past.priors, fit.schema.units)
        allowed = draws.interchangeable(fit, prior, past.priors)
        if model.logit is not None and model.duration is not None:  # its slopes' prior depends on the labels
            allowed = np.eye(model.regimes, dtype=bool)
        self.fit, self.rows, self.window = fit, rows, window
        # Labels follow the window's fit, and then the filtered probabilities so far.
        self.reference: Any = np.zeros((padded_length(self.count), model.regimes))
        self.reference[:window] = fit.smooth(rows.frame.iloc[:window])
        self.reference[window : window + len(past.filtered)] = past.filtered
        self.smc = SMC(Target(prior, self.whole, self.reference, 1.0), past.filter, allowed, past.seed)  # type: ignore[arg-type]

    def up_to(self, end: int) -> SMC:
        series = (
            self.whole
            if end == self.count
            else self.fit.schema.encode(head(self.rows, end), self.fit.parameters)
        )
        target = self.smc.target._replace(series=series, reference=self.reference[: len(series.valid)].copy())
        return self.smc._replace(target=target)

    def run(self, state: State, bar: tqdm) -> tuple[State, list[tuple[np.ndarray, ...]]]:
        """The last state, and the filtered probabilities, the statistics and the evidence of each stage."""
        results: list[tuple[np.ndarray, ...]] = []
        while (row := state.row) < self.count:
            read = min(length for length in (*_SHORTER_LENGTHS, self.count) if length > row)
            smc = self.up_to(read)
            stage = smc.stage(state, min(read, self.window) if row < self.window else read)
            if stage is None:
                self.rows.refuse_impossible(np.arange(self.count) == self._first_impossible(smc, state))
            assert stage is not None
            state = stage.state
            if row < self.window == state.row:
                state = state._replace(log_weights=state.log_weights - stage.log_evidence[-1][:, None])
            elif state.row > row >= self.window:
                self.reference[row : state.row] = stage.filtered
                _, values = draws.free_numbers(self.fit, swarm.parameters_of(smc.target, stage.particles))
                results.append((stage.filtered, _statistics(stage, values), stage.log_evidence))
            bar.update(state.row - row)
        return state, results

    def _first_impossible(self, smc: SMC, state: State) -> int:
        alive = np.isfinite(smc.read(state.particles, state).log_predictive.cumsum(axis=-1))
        return state.row + int(alive.any(axis=1).all(axis=0).argmin())

    def posterior(self, state: State, history: History) -> Posterior:
        smc, (chains, count) = self.up_to(self.count), state.totals.shape
        particles = smc.resampled(state, smc.read(state.particles, state))[0].particles
        standardised, stride = (
            swarm.parameters_of(smc.target, particles),
            draws.path_stride(chains * count, self.count),
        )
        kept = jax.tree.map(lambda x: x[:, ::stride], particles)
        keys, ages = (
            raw_keys(smc.seed, 3, kept.free.shape[1]),
            path_ages(self.fit.parameters, len(self.reference)),
        )
        paths, remaining = swarm.by_chain(
            lambda own: swarm.draw_paths(smc.target, smc.filter, ages, own, keys ^ own.keys), kept
        )
        table = draws.estimates(*draws.free_numbers(self.fit, standardised))
        return Posterior(
            fit=self.fit,
            sampler=draws.describe("SMC" if smc.filter is None else "SMC²", smc.filter, chains, count),
            standardised=standardised,
            estimates=table.assign(ess=chains * count * effective_share(state.log_weights)),
            divergences=0,
            history=history,
            **draws.by_row(self.rows, self.fit.regimes, paths, remaining, np.sort(kept.orders)),  # type: ignore[arg-type]
        )


def _continued(
    fit: Fit, rows: Rows, window: int, past: History, shape: tuple[int, int], progress: bool
) -> Posterior:
    walk = _Walk(fit, rows, window, past)
    state = State(Particles(*past.state[0]), *past.state[1:]) if past.state else walk.smc.start(*shape)
    with tqdm(
        desc="Updating", total=walk.count, initial=state.row, disable=not progress, leave=False, unit="row"
    ) as bar:
        state, results = walk.run(state, bar)
    earlier = [(past.filtered, past.estimates, past.by_chain)] * bool(past.state)
    filtered, statistics, by_chain = map(np.concatenate, zip(*earlier, *results, strict=True))
    index, names = rows.frame.index[window:], cell_names(free_cells(fit.parameters))
    history = dataclasses.replace(
        past,
        filtered=pd.DataFrame(filtered, index, pd.RangeIndex(fit.regimes, name="regime")),
        estimates=pd.DataFrame(statistics, index, pd.MultiIndex.from_product([names, draws.STATISTICS])),
        by_chain=by_chain,
        data=rows.frame.copy(),
        state=state,
    )
    return walk.posterior(state, history)


def sequential_posterior(
    fit: Fit, rows: Rows, filter: AbstractFilter | None, settings: Settings
) -> Posterior:
    """`fit` is of the window, with which the rows begin."""
    if not 0 < fit.parameter_count <= MOST_PARAMETERS:
        raise ValueError(
            f"method='smc' takes 1 to {MOST_PARAMETERS} parameters; got {fit.parameter_count:,}."
        )
    nothing = pd.DataFrame(np.zeros((0, fit.regimes)))
    past = History(nothing, nothing, np.zeros(0), nothing, dict(settings.priors), filter, settings.seed, ())
    return _continued(
        fit, rows, round(fit.occupancy.sum()), past, (settings.chains, settings.draws), settings.progress
    )


def _appended(old: Rows, new: Rows) -> pd.DataFrame:
    frame = new.frame[[name for name in old.frame.columns if name in new.frame.columns]]
    if (old.dates is None) != (new.dates is None):
        raise ValueError("New rows need dates if the earlier rows had them, and otherwise none.")
    if old.dates is None and frame.index.equals(pd.RangeIndex(len(frame))):  # they came without labels
        repeated = len(frame) >= len(old.frame) and frame[: len(old.frame)].equals(old.frame)
        if old.frame.index.dtype.kind == "i":
            frame = frame.set_axis(frame.index + old.frame.index[-1] + 1)
    elif (first := new.instant(0)) is not None and (last := old.instant(-1)) is not None:
        repeated = first <= last
    else:
        repeated = frame.index.isin(old.frame.index).any()
    if repeated:
        raise ValueError(
            f"The posterior has seen the rows up to {show(old.frame.index[-1])}; got {new.describe(0)}."
        )
    return pd.concat([old.frame, frame])


def updated(posterior: Posterior, data: Data, progress: bool) -> Posterior:
    if (past := posterior.history) is None:
        raise ValueError("Only a posterior from method='smc' can be updated.")
    schema = posterior.fit.schema
    new = schema.arrange(as_rows(data, [*schema.names, *schema.given_names]))
    rows = schema.arrange(_appended(schema.arrange(past.data), new))
    with on_host():
        return draws.with_warnings(_continued(posterior.fit, rows, past.window, past, (0, 0), progress))
