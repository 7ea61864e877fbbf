"""From the best start's model to a `Fit`, with its regimes in order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxregime.learn.batches import run_all
from jaxregime.learn.loop import Climb, Status
from jaxregime.learn.ordering import regime_order
from jaxregime.learn.restarts import best_start
from jaxregime.learn.selection import scored_rows
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.prior import Prior
from jaxregime.tables.candidates import Candidate
from jaxregime.tables.choosing import Choice
from jaxregime.tables.result import Fit
from jaxregime.tables.smoothing import Review, review_rows


def _as_fit(candidate: Candidate, model: RegimeModel, review: Review, **record: Any) -> Fit:
    _, spec, schema, problem = candidate
    smoothed = np.asarray(review[1])[:, : problem.regimes]
    named_by_user = spec.names_regimes or problem.is_start
    order = np.arange(problem.regimes) if named_by_user else regime_order(problem.series, smoothed)
    return Fit(
        spec=spec,
        schema=schema,
        parameters=model.select(order),
        log_likelihood=float(review[0]),
        occupancy=(np.ones(len(smoothed)) @ smoothed)[order],
        scored_rows=int(scored_rows(problem.series).sum()),
        **record,
    )


def _starts(columns: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(columns, pd.RangeIndex(len(columns["chosen"]), name="start"))


def _failure(candidate: Candidate, best: Climb, prior: Prior | None) -> str:
    cause = "a regime's variance collapsed, so the likelihood has no maximum. "
    cause += "Use the default prior or fewer regimes"
    if prior is not None or not candidate.schema.continuous:
        cause = "the objective stopped being finite. With an optimiser, lower its learning rate"
    if not np.isfinite(best.trace[0]) and (candidate.spec.names_regimes or candidate.spec.fixed):
        cause = "the data are impossible under known=, allowed=, initial= or fixed="
    return f"Every start failed: {cause}."


def _finish(choice: Choice, winner: int, review: Review, prior: Prior | None) -> Fit:
    candidate, climbs, scores = choice
    starts = {
        "first_objective": np.array([end.trace[0] for end in climbs]),
        "objective": np.array([end.objective for end in climbs]),
        "iterations": np.array([end.iterations for end in climbs], int),
        "status": [Status(int(end.status)).name.lower() for end in climbs],
        "chosen": np.arange(len(climbs)) == winner,
    }
    best = climbs[winner]
    trace = np.array(best.trace[: best.iterations + 1])
    return _as_fit(
        candidate, best.model, review, prior=prior, trace=trace, starts=_starts(starts), selection=scores
    )


def finish(choices: Sequence[Choice], prior: Prior | None, stacked: bool) -> list[Fit | str]:
    """Each choice's fit, or why it has none."""
    winners = [best_start(choice.climbs) for choice in choices]
    ends = [(choice.candidate, choice.climbs[n]) for choice, n in zip(choices, winners, strict=True)]
    jobs = [(end.model, each.problem.series) for each, end in ends if end.status != Status.FAILED]
    reviews = iter(run_all(review_rows, jobs, stacked=stacked))
    return [
        _failure(*end, prior) if end[1].status == Status.FAILED else _finish(choice, n, next(reviews), prior)
        for choice, n, end in zip(choices, winners, ends, strict=True)
    ]


def given_fit(candidate: Candidate, model: RegimeModel) -> Fit:
    candidate = candidate._replace(problem=candidate.problem._replace(is_start=True))
    review = review_rows(model, candidate.problem.series)
    starts = _starts({"objective": np.zeros(0), "status": [], "chosen": np.zeros(0, bool)})
    return _as_fit(
        candidate, model, review, prior=None, trace=np.array([review[0]]), starts=starts, selection=None
    )
