"""The best of several starts, for many problems in one batch."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxregime.kernels.execution import QUICK_TO_COMPILE, in_turn_on_cpu
from jaxregime.learn.batches import compile_ahead, in_background, run_all
from jaxregime.learn.loop import MAX_ITER, ROUGH_TOLERANCE, Climb, Status, climb
from jaxregime.learn.processes import with_series_shared
from jaxregime.learn.starts import WARM_UP, forbids_moves, rough_start, warm_up
from jaxregime.learn.steps import Optimiser
from jaxregime.model.ages import first_ages, more_ages
from jaxregime.model.observations import taken_rows
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series

_HEATS = ((10, 3), (WARM_UP - 10, 1))  # iterations, and how many starts then go on

_SAMPLED_RUNS, _RUN = 256, 512
_FEWEST_STACKED, _MOST_STACKED_CELLS = 100, 2**12
_rough_start = jax.jit(
    in_turn_on_cpu(rough_start), static_argnames="forbids", compiler_options=QUICK_TO_COMPILE
)
_QUICK_CELLS = 2**15  # a batch of fewer is done in less time than the better code takes to compile
_quick_climb = jax.jit(
    climb, static_argnames=("optimiser", "capacity", "ages"), compiler_options=QUICK_TO_COMPILE
)


class Settings(NamedTuple):
    restarts: int
    prior: Prior
    optimiser: Optimiser | None
    max_iter: int
    tol: float
    seed: int
    progress: bool
    distributed: bool = False  # whether all processes share each climb, by series
    brief: bool = False  # whether compiling takes longer than climbing
    stacked: bool = False  # whether climbs are so many and small that a call should take several


class Problem(NamedTuple):
    blank: RegimeModel
    series: Series
    regimes: int  # without padding
    is_start: bool = False  # whether `blank` is the one start to climb from


def _ranking(climbs: Sequence[Climb]) -> np.ndarray:
    """A start that failed is last, since its objective may have been on its way to infinity."""
    losses = [np.inf if end.status == Status.FAILED else -float(end.objective) for end in climbs]
    return np.argsort(losses, kind="stable")


def best_start(climbs: Sequence[Climb]) -> int:
    return int(_ranking(climbs)[0])


class _Job(NamedTuple):
    start: RegimeModel
    series: Series
    ages: int


def _fit_all(
    function: Callable[..., Any], jobs: Sequence[tuple], settings: Settings, title: str | None
) -> Iterator[Any]:
    """For jobs that begin with a model and a series. Recursions over ages are not parallel in time."""
    cells = sum(len(series.valid) * model.regimes for model, series, *_ in jobs if model.duration is None)
    return iter(run_all(function, jobs, progress=title, cells=cells, stacked=settings.stacked))


def _climb(
    start: RegimeModel, series: Series, *, settings: Settings, ages: int, ahead: bool = False
) -> Climb:
    capacity = 1 << max(settings.max_iter, MAX_ITER).bit_length()  # so that max_iter rarely recompiles
    given = (start, series, settings.prior, settings.max_iter, settings.tol)
    compiled: Any = _quick_climb if settings.brief else climb
    run: Any = partial(compile_ahead, compiled) if ahead else compiled
    return run(*given, optimiser=settings.optimiser, capacity=capacity, ages=ages)


def _climb_all(groups: Sequence[Sequence[_Job]], settings: Settings, title: str | None) -> list[list[Climb]]:
    jobs = list(itertools.chain(*groups))
    run_each = (
        with_series_shared if settings.distributed else partial(_fit_all, settings=settings, title=title)
    )
    ends = {
        ages: run_each(
            partial(_climb, settings=settings, ages=ages), [job[:2] for job in jobs if job.ages == ages]
        )
        for ages in sorted({job.ages for job in jobs})
    }
    return [[next(ends[job.ages]) for job in group] for group in groups]


def _is_long(series: Series) -> bool:
    return len(series.valid) > 2 * _SAMPLED_RUNS * _RUN


def _sampled(blank: RegimeModel, series: Series, seed: int, number: int) -> Series:
    """Runs of rows from all over a long series, which are enough for a start. Each start has its own."""
    if not _is_long(series) or series.known is not None:
        return series
    rows = np.flatnonzero(series.valid)
    if (stride := len(rows) // _SAMPLED_RUNS) <= _RUN:
        return series
    offsets = np.random.default_rng([seed, number]).integers(stride - _RUN + 1, size=(_SAMPLED_RUNS, 1))
    return taken_rows(
        blank, series, rows[(stride * np.arange(_SAMPLED_RUNS)[:, None] + offsets + np.arange(_RUN)).ravel()]
    )


def _rough_starts(problems: Sequence[Problem], settings: Settings, title: str | None) -> list[list[_Job]]:
    """One regime needs only one."""
    key = np.array(divmod(settings.seed, 2**32), np.uint32)  # what jax.random.key would compile for
    numbers = [
        range(0 if each.is_start else settings.restarts if each.regimes > 1 else 1) for each in problems
    ]
    forbids = any(forbids_moves(problem.blank) for problem in problems)

    def draw(batch: Sequence[tuple[Problem, range]]) -> Iterator[RegimeModel]:
        jobs = [
            (blank, series if forbids else _sampled(blank, series, settings.seed, number), number)
            for (blank, series, *_), own in batch
            for number in own
        ]
        return _fit_all(
            lambda *job: _rough_start(*job[:2], key, job[2], settings.prior, forbids=forbids),
            jobs,
            settings,
            title,
        )

    pairs = list(zip(problems, numbers, strict=True))
    one_by_one = any(_is_long(problem.series) for problem in problems)  # so that few samples are held
    drawn = itertools.chain.from_iterable(map(draw, [[pair] for pair in pairs] if one_by_one else [pairs]))
    groups = []
    for (blank, series, *_), own in pairs:
        starts = [next(drawn) for _ in own] or [blank]
        ages = statistics.median_high(first_ages(start, len(series.valid)) for start in starts)
        groups.append([_Job(start, series, ages) for start in starts])
    return groups


def _heat(
    groups: Sequence[Sequence[_Job]], settings: Settings, iterations: int, title: str | None
) -> list[list[tuple[_Job, Climb]]]:
    """Each start after a few iterations of EM without pooling."""
    short = settings._replace(
        prior=settings.prior.unpooled, optimiser=None, max_iter=iterations, tol=ROUGH_TOLERANCE
    )
    return [
        [(job._replace(start=end.model), end) for job, end in zip(group, ends, strict=True)]
        for group, ends in zip(groups, _climb_all(groups, short, title), strict=True)
    ]


def _finish(groups: list[list[_Job]], settings: Settings, title: str | None) -> list[list[Climb]]:
    climbs = _climb_all(groups, settings, title)
    # Where the range of ages binds, only a start that leads is worth going on from with more.
    while True:
        leaders = enumerate(map(best_start, climbs))
        if not (bound := [(g, n) for g, n in leaders if climbs[g][n].status == Status.AGES_BIND]):
            return climbs
        for g, n in bound:
            model, (_, series, ages) = climbs[g][n].model, groups[g][n]
            groups[g][n] = _Job(model, series, more_ages(model, len(series.valid), ages))
        wider = _climb_all([[groups[g][n]] for g, n in bound], settings, title)
        for (g, n), [end] in zip(bound, wider, strict=True):
            climbs[g][n] = end


def _compile_climb_ahead(problems: Sequence[Problem], settings: Settings) -> None:
    """While the starts compile. The blank has their shapes and, without durations, their ages."""
    if not problems or problems[0].blank.duration is not None or settings.distributed:
        return
    if settings.stacked:  # what `vmap` calls cannot be compiled without running it
        no_steps = partial(_climb, settings=settings._replace(max_iter=0), ages=2)
        in_background(_fit_all, no_steps, [problems[0][:2]], settings, None)
    else:
        _climb(*problems[0][:2], settings=settings, ages=2, ahead=True)


def is_brief(problems: Sequence[Problem]) -> bool:
    cells = sum(len(series.valid) * blank.regimes for blank, series, *_ in problems)
    return cells <= _QUICK_CELLS and all(problem.blank.duration is None for problem in problems)


def are_many_and_small(problems: Sequence[Problem]) -> bool:
    """Then Python takes longer to start a climb than a core takes to run it."""
    return len(problems) >= _FEWEST_STACKED and all(
        len(series.valid) * blank.regimes <= _MOST_STACKED_CELLS and blank.duration is None
        for blank, series, *_ in problems
    )


def climb_from_starts(problems: Sequence[Problem], settings: Settings, title: str) -> list[list[Climb]]:
    """Each problem's result from each start."""
    bar = title if settings.progress else None
    _compile_climb_ahead(problems, settings)
    groups = _rough_starts(problems, settings, bar)
    cold = [
        (g, n)
        for g, group in enumerate(groups)
        for n, job in enumerate(group)
        if warm_up(job.start, n) and not problems[g].is_start
    ]
    for (g, n), [(job, _)] in zip(
        cold, _heat([[groups[g][n]] for g, n in cold], settings, WARM_UP, bar), strict=True
    ):
        groups[g][n] = job
    return _finish(groups, settings, bar)


def race_starts(problems: Sequence[Problem], settings: Settings, title: str) -> list[Climb]:
    """Each problem's result from the start that leads after a few iterations, for a fraction of the cost."""
    bar = title if settings.progress else None
    _compile_climb_ahead(problems, settings)
    groups = _rough_starts(problems, settings, bar)
    for iterations, kept in _HEATS:
        heats = _heat(groups, settings, iterations, bar)
        groups = [[heat[n][0] for n in _ranking([end for _, end in heat])[:kept]] for heat in heats]
    ends = [end for [end] in _finish(groups, settings, bar)]
    # A variance on its way to collapse leads the heats, where another start would have done.
    failed = [number for number, end in enumerate(ends) if end.status == Status.FAILED]
    for number, climbs in zip(
        failed, climb_from_starts([problems[n] for n in failed], settings, title), strict=True
    ):
        ends[number] = climbs[best_start(climbs)]
    return ends
