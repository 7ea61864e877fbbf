"""Chains with a progress bar and a checkpoint."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tqdm import tqdm

from jaxregime.bayes.runs import Chains, Draws, Size, run_chains
from jaxregime.tables.checkpoint import Checkpoint


class Settings(NamedTuple):
    chains: int
    warmup: int
    draws: int
    seed: int
    priors: Mapping[str, Any]
    checkpoint: str | os.PathLike[str] | None
    progress: bool


def sample(job: Chains, settings: Settings, stride: int, arrays: Any, what: Any) -> tuple[Draws, Size]:
    """`arrays` and the text of `what` tell this call's checkpoint from another's."""
    chains, warmup, draws, seed, priors, checkpoint, progress = settings
    kinds = {name: type(prior) for name, prior in priors.items()}
    call = (arrays, priors, repr((what, chains, warmup, stride, seed, kinds)))
    store = None if checkpoint is None else Checkpoint(checkpoint, call)
    runs = run_chains(
        job, chains=chains, draws=draws, stride=stride, seed=seed, resume=store.read() if store else None
    )
    with (
        contextlib.closing(store.following(runs) if store else runs) as watched,
        tqdm(desc="Sampling", total=warmup + draws, disable=not progress, leave=False, unit="draw") as bar,
    ):
        for run in watched:
            bar.update(min(run.done, bar.total) - bar.n)
    return run.joined().pick(slice(draws), slice(-(-draws // stride))), run.size
