"""The best of several starts, for many problems in one batch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxregime.learn.batches import run_all
from jaxregime.learn.loop import MAX_ITER, Climb, Status, climb
from jaxregime.learn.starts import draw_start
from jaxregime.learn.steps import Optimiser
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

    def run(blank: RegimeModel, series: Series, number: int) -> Climb:
        start = draw_start(blank, series, key, number, settings.prior)
        return climb(
            start,
            series,
            settings.prior,
            settings.max_iter,
            settings.tol,
            optimiser=settings.optimiser,
            capacity=capacity,
        )

    counts = [settings.restarts if problem.regimes > 1 else 1 for problem in problems]
    jobs = [
        (*problem[:2], number)
        for problem, count in zip(problems, counts, strict=True)
        for number in range(count)
    ]
    climbs = iter(run_all(run, jobs, progress=title if settings.progress else None))
    return [list(itertools.islice(climbs, count)) for count in counts]
