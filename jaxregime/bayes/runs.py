"""Running chains in pieces that can be shown, saved and resumed."""

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxregime.learn.batches import run_all

_ROWS_IN_PIECE, _MOST_DRAWS_IN_PIECE = 110_000, 100

Size = tuple[int, ...]  # of what may turn out to be too small: the ages, or the regimes too


class Draws(NamedTuple):
    parameters: dict[str, Array]
    signature: Array  # what tells a draw's regimes apart
    diverging: Bool[Array, "*draws"]
    doubt: Array  # about the size
    regimes: Int[Array, "*draws T"]
    remaining: Float[Array, "*draws T"]

    def pick(self, by_draw: Any, by_row: Any) -> "Draws":
        """Some draws of each chain. The arrays over rows have their own selection, as they hold fewer."""
        kept = jax.tree.map(lambda x: x[:, by_draw], self[:-2])
        return Draws(*kept, self.regimes[:, by_row], self.remaining[:, by_row])  # type: ignore[call-arg]


class Chains(Protocol):
    """A sampler on its data."""

    @property
    def rows(self) -> int: ...

    @property
    def warmup(self) -> int: ...

    @property
    def size(self) -> Size: ...

    def resized(self, size: Size) -> Self: ...

    def start(self, key: np.ndarray, number: int) -> Any: ...

    def advance(self, state: Any, draws: int) -> tuple[Any, Draws]: ...

    def size_for(self, doubt: np.ndarray) -> Size:
        """The size that some draws of each chain call for."""


class Run(NamedTuple):
    """Chains so far. Warm-up leaves no draws, and only every few draws keep their rows."""

    size: Size
    done: int  # draws of each chain, warm-up included
    states: list[list[np.ndarray]]  # each chain's leaves
    pieces: list[Draws]  # each [chain, draw, ...]

    def joined(self) -> Draws:
        return jax.tree.map(lambda *x: np.concatenate(x, axis=1), *self.pieces)


def raw_keys(seed: int, stream: int, count: int) -> np.ndarray:
    """As plain integers, which can be saved."""
    return np.asarray(jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), stream), count))


def stacked(results: Any) -> Any:
    return jax.tree.map(lambda *x: np.stack(x), *results)


def run_chains(
    job: Chains, *, chains: int, draws: int, stride: int, seed: int, resume: Run | None
) -> Generator[Run, None, None]:
    """Yield the run after each piece. If its size binds after half of warm-up, it starts again, larger."""
    piece = int(np.clip(_ROWS_IN_PIECE // job.rows, 1, _MOST_DRAWS_IN_PIECE))
    job = job.resized(resume.size) if resume else job
    begun = run_all(job.start, [(key, number) for number, key in enumerate(raw_keys(seed, 1, chains))])
    structure = jax.tree.structure(begun[0])
    run = resume or Run(job.size, 0, [jax.tree.leaves(state) for state in begun], [])
    yield run
    while run.done < job.warmup + draws:
        jobs = [(jax.tree.unflatten(structure, leaves), piece) for leaves in run.states]
        states, outputs = zip(*run_all(job.advance, jobs), strict=True)
        new, number = stacked(outputs), run.done + np.arange(piece) - job.warmup
        if (late := 2 * number > -job.warmup).any() and (
            size := job.size_for(new.doubt[:, late])
        ) != job.size:
            yield from run_chains(
                job.resized(size), chains=chains, draws=draws, stride=stride, seed=seed, resume=None
            )
            return
        kept = number >= 0
        pieces = [*run.pieces, new.pick(kept, kept & (number % stride == 0))] if kept.any() else []
        run = Run(run.size, run.done + piece, [jax.tree.leaves(state) for state in states], pieces)
        yield run
