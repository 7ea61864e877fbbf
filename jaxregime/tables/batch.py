"""Many data sets, in blocks that can be kept on disk and shared among processes."""

import io
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxregime.learn.batches import cores, progress_bar
from jaxregime.learn.processes import gather
from jaxregime.tables import saving
from jaxregime.tables.result import Fit

_SECONDS_PER_BLOCK = 30  # about the most work that a stopped process loses

Outcome = Fit | str  # or why there is none
Outcomes = dict[Any, Outcome]
Work = Callable[[list[int]], list[Outcome]]  # from the numbers of some data sets


class BatchError(ValueError):
    """Some data sets have no fit. `fits` holds the others', and None for those; `causes` says why."""

    def __init__(self, message: str, fits: Sequence[Fit | None] = (), causes: dict[int, str] | None = None):
        super().__init__(message)
        self.fits, self.causes = list(fits), causes or {}


def all_fits(outcomes: Sequence[Outcome]) -> list[Fit]:
    fits = [each if isinstance(each, Fit) else None for each in outcomes]
    if causes := {number: each for number, each in enumerate(outcomes) if isinstance(each, str)}:
        number, cause = min(causes.items())
        kept = f" This error's .fits holds the {len(fits) - len(causes)} of {len(fits)} fits that succeeded."
        raise BatchError(f"Data set {number}: {cause}{kept}" if len(fits) > 1 else cause, fits, causes)
    return [fit for fit in fits if fit is not None]


def _packed(outcomes: Outcomes) -> dict[str, Any]:
    return {"outcomes": {key: vars(x) if isinstance(x, Fit) else x for key, x in outcomes.items()}}


def _unpacked(outcomes: dict[Any, Any]) -> Outcomes:
    return {key: x if isinstance(x, str) else Fit(**x) for key, x in outcomes.items()}


def _attempt(work: Work, numbers: list[int]) -> list[Outcome]:
    """An error in a block is narrowed down to the data sets that cause it."""
    try:
        return work(numbers)
    except ValueError as error:
        if not (half := len(numbers) // 2):
            return [str(error)]
    return _attempt(work, numbers[:half]) + _attempt(work, numbers[half:])


def _blocks(work: Work, numbers: list[int], size: int, most: int) -> Iterator[Outcomes]:
    """They grow from `size` data sets while they are quick."""
    while numbers:
        block, numbers, began = numbers[: min(size, most)], numbers[min(size, most) :], time.monotonic()
        outcomes = dict(zip(block, _attempt(work, block), strict=True))
        size *= 2 if size < most and time.monotonic() - began < _SECONDS_PER_BLOCK / 2 else 1
        yield outcomes


def _kept(folder: Path, keys: Sequence[str], work: Work, numbers: list[int], most: int) -> Iterator[Outcomes]:
    """What the folder holds, and then the rest, each block of which is written as soon as it is done."""
    folder.mkdir(parents=True, exist_ok=True)
    saved: Outcomes = {}
    for path in sorted(folder.glob("fits-*.npz")):
        saved |= saving.read(path, _unpacked)
    yield {number: saved[keys[number]] for number in numbers if keys[number] in saved}
    for block in _blocks(work, [number for number in numbers if keys[number] not in saved], cores(), most):
        by_key: Outcomes = {
            keys[number]: outcome for number, outcome in block.items() if isinstance(outcome, Fit)
        }
        saving.write(folder / f"fits-{uuid.uuid4().hex}.npz", _packed(by_key))
        yield block


def _with_the_others(blocks: Iterator[Outcomes], count: int) -> Iterator[Outcomes]:
    """After each block, so that no process waits long, and one that has stopped is soon missed."""
    while count:
        saving.dump(_packed(next(blocks, {})), message := io.BytesIO())
        for process, received in enumerate(gather(message.getvalue())):
            block = saving.parse(io.BytesIO(received), _unpacked, f"The message from process {process}")
            count -= len(block)
            yield block


def check_same_call(keys: Sequence[str]) -> None:
    if jax.process_count() == 1 and not jax.distributed.is_initialized():
        raise ValueError(
            "distributed=True needs a call of jax.distributed.initialize first, in each process."
        )
    calls = gather(saving.digest(keys).encode())
    if differing := [process for process, call in enumerate(calls) if call != calls[0]]:
        raise ValueError(
            f"Processes 0 and {differing[0]} differ in their data, spec or options. Each needs the same call."
        )


def run_batch(
    work: Work,
    keys: Sequence[str],
    most: int,
    *,
    checkpoint: str | os.PathLike[str] | None,
    spread: bool,
    progress: bool,
) -> list[Outcome]:
    """At most `most` data sets are worked on at once. A key tells a data set's fit from any other's."""
    numbers = list(range(len(keys)))
    own = numbers[jax.process_index() :: jax.process_count()] if spread else numbers
    if checkpoint is None:
        blocks = _blocks(work, own, cores() if spread else most, most)
    else:
        blocks = _kept(Path(checkpoint), keys, work, own, most)
    outcomes: Outcomes = {}
    with progress_bar("Data sets" if progress and len(keys) > 1 else None, len(keys)) as bar:
        for block in _with_the_others(blocks, len(keys)) if spread else blocks:
            outcomes |= block
            bar.update(len(block))
    return [outcomes[number] for number in numbers]
