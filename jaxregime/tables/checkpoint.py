"""Keeping unfinished chains on disk."""

import hashlib
import os
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxregime.bayes.runs import Draws, Run
from jaxregime.tables import saving

_SECONDS_BETWEEN_SAVES = 30


class Checkpoint:
    """A file that belongs to one call: its data, priors and settings."""

    def __init__(self, path: str | os.PathLike[str], call: Any):
        self.path, digest = Path(path), hashlib.sha256()
        for leaf in jax.tree.leaves(call):
            digest.update(np.asarray(leaf).tobytes())
        self.call = digest.hexdigest()

    def read(self) -> Run | None:
        if not self.path.exists():
            return None
        saved: dict[str, Any] = saving.read(self.path, dict)
        if saved.get("call") != self.call:
            raise ValueError(
                f"{self.path} is not a checkpoint of this call: the data, the model or a setting differs. "
                "Give another path, or delete it."
            )
        size, done, states, pieces = saved["run"]
        return Run(size, done, list(map(list, states)), [Draws(*piece) for piece in pieces])

    def following(self, runs: Iterator[Run]) -> Generator[Run, None, None]:
        """Save at the start, now and then, and at the end, also if that is an interruption."""
        run, saved_at = None, -np.inf
        try:
            for run in runs:
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    self._write(run)
                    saved_at = time.monotonic()
                yield run
        finally:
            if run is not None:
                self._write(run)

    def _write(self, run: Run) -> None:
        saving.write(
            self.path, {"call": self.call, "run": run._replace(pieces=[run.joined()] if run.pieces else [])}
        )
