"""The best of several starts, for many problems in one batch."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxregime.learn.batches import run_all
from jaxregime.learn.loop import MAX_ITER, Climb, Status, climb
from jaxregime.learn.starts import draw_start
from jaxregime.learn.steps import Optimiser
from jaxregime.model.ages import first_ages, more_ages
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series


class Settings(NamedTuple):
    restarts: int
    prior: Prior
    optimiser: Optimiser | None
    max_iter: int
    tol: float
    seed: int
    progress: bool


class Problem(NamedTuple):
    blank: RegimeModel
    series: Series
    regimes: int  # without padding


def best_start(climbs: Sequence[Climb]) -> int:
    """A start that failed is last, since its objective may have been on its way to infinity."""
    return int(
        np.argmax([-np.inf if end.status == Status.FAILED else float(end.objective) for end in climbs])
    )


def climb_from_starts(problems: Sequence[Problem], settings: Settings, title: str) -> list[list[Climb]]:
    """Each problem's result from each start. One regime needs only one."""
    capacity = 1 << max(settings.max_iter, MAX_ITER).bit_length()  # so that max_iter rarely recompiles
    key = jax.random.key(settings.seed)
    title = title if settings.progress else ""

    def run(start: RegimeModel, series: Series, *, ages: int) -> Climb:
        limits = (settings.max_iter, settings.tol)
        return climb(
            start, series, settings.prior, *limits, optimiser=settings.optimiser, capacity=capacity, ages=ages
        )

    def draw(blank: RegimeModel, series: Series, number: int) -> RegimeModel:
        return draw_start(blank, series, key, number, settings.prior)

    counts = [settings.restarts if problem.regimes > 1 else 1 for problem in problems]
    owners = [problem for problem, count in zip(problems, counts, strict=True) for _ in range(count)]
    numbers = itertools.chain(*map(range, counts))
    starts = run_all(
        draw,
        [(*problem[:2], number) for problem, number in zip(owners, numbers, strict=True)],
        progress=title,
    )
    pending = {
        job: (start, first_ages(start, len(problem.series.valid)))
        for job, (start, problem) in enumerate(zip(starts, owners, strict=True))
    }
    groups = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
    climbs: dict[int, Climb] = {}
    used: dict[int, int] = {}
    while pending:
        for ages in sorted({ages for _, ages in pending.values()}):
            jobs = {job: (start, owners[job].series) for job, (start, own) in pending.items() if own == ages}
            ends = run_all(functools.partial(run, ages=ages), list(jobs.values()), progress=title)
            climbs.update(zip(jobs, ends, strict=True))
            used.update(dict.fromkeys(jobs, ages))
        # Only a start that leads is worth the cost of more ages.
        leaders = (group[best_start([climbs[job] for job in group])] for group in groups)
        pending = {
            job: (climbs[job].model, more_ages(climbs[job].model, len(owners[job].series.valid), used[job]))
            for job in leaders
            if climbs[job].status == Status.AGES_BIND
        }
    return [[climbs[job] for job in group] for group in groups]
