"""The best of several starts, for many problems in one batch."""

import itertools
import statistics
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeVar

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

Item = TypeVar("Item")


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


class _Job(NamedTuple):
    start: RegimeModel
    series: Series
    ages: int


def _climb_all(jobs: Sequence[_Job], settings: Settings, title: str | None) -> list[Climb]:
    capacity = 1 << max(settings.max_iter, MAX_ITER).bit_length()  # so that max_iter rarely recompiles

    def run(start: RegimeModel, series: Series, *, ages: int) -> Climb:
        given = (start, series, settings.prior, settings.max_iter, settings.tol)
        return climb(*given, optimiser=settings.optimiser, capacity=capacity, ages=ages)

    ends = {
        ages: iter(
            run_all(partial(run, ages=ages), [job[:2] for job in jobs if job.ages == ages], progress=title)
        )
        for ages in sorted({job.ages for job in jobs})
    }
    return [next(ends[job.ages]) for job in jobs]


def _split(items: Sequence[Item], counts: Sequence[int]) -> list[list[Item]]:
    remaining = iter(items)
    return [list(itertools.islice(remaining, count)) for count in counts]


def climb_from_starts(problems: Sequence[Problem], settings: Settings, title: str) -> list[list[Climb]]:
    """Each problem's result from each start. One regime needs only one."""
    key, bar = jax.random.key(settings.seed), title if settings.progress else None
    counts = [settings.restarts if problem.regimes > 1 else 1 for problem in problems]
    drawn = run_all(
        lambda blank, series, number: draw_start(blank, series, key, number, settings.prior),
        [
            (*problem[:2], number)
            for problem, count in zip(problems, counts, strict=True)
            for number in range(count)
        ],
        progress=bar,
    )
    jobs = []
    for starts, (_, series, _) in zip(_split(drawn, counts), problems, strict=True):
        ages = statistics.median_high(first_ages(start, len(series.valid)) for start in starts)
        jobs += [_Job(start, series, ages) for start in starts]
    climbs = _climb_all(jobs, settings, bar)

    # Where the range of ages binds, only a start that leads is worth going on from with more.
    groups = _split(range(len(jobs)), counts)
    while True:
        leaders = (group[best_start([climbs[number] for number in group])] for group in groups)
        if not (bound := [number for number in leaders if climbs[number].status == Status.AGES_BIND]):
            return _split(climbs, counts)
        for number in bound:
            model, (_, series, ages) = climbs[number].model, jobs[number]
            jobs[number] = _Job(model, series, more_ages(model, len(series.valid), ages))
        for number, end in zip(bound, _climb_all([jobs[n] for n in bound], settings, bar), strict=True):
            climbs[number] = end
