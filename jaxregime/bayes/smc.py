"""Sequential Monte Carlo over the parameters: Chopin's IBIS, or SMC² on a particle filter.

Rows are taken in until the weights grow uneven, which may be part of the way through a row. Each chain then
resamples its particles, and moves them. The chains keep in step, and their spread gives the error.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logsumexp, softmax

from jaxregime.bayes import review, swarm
from jaxregime.bayes.runs import raw_keys
from jaxregime.bayes.swarm import Particles, Reading
from jaxregime.bayes.target import Target
from jaxregime.kernels.particles.base import AbstractFilter

_LEAST_EFFECTIVE = 0.5  # share of the particles
_MOST_MOVES, _MOST_CORRELATION = 30, 0.25
_DEGREES = 6.0  # of the independent proposal
_ACCEPTANCE = 0.25  # at which the random walk aims


class State(NamedTuple):
    particles: Particles
    totals: Float[np.ndarray, "chains N"]  # each particle's log likelihood so far
    log_weights: Float[np.ndarray, "chains N"]  # a chain's weights add up to its marginal likelihood
    row: int = 0
    fraction: float = 0.0  # of that row, that has been taken in
    renewals: int = 0
    step: float = 0.5  # of the random walk, in the particles' own spread


class Stage(NamedTuple):
    """The posterior after each of some rows."""

    particles: Particles
    weights: Float[np.ndarray, "rows chains N"]  # they add up to one on each row
    filtered: Float[np.ndarray, "rows K"]
    log_evidence: Float[np.ndarray, "rows chains"]
    state: State  # from which to go on


def effective_share(log_weights: Float[np.ndarray, "*rows chains N"]) -> Float[np.ndarray, "*rows"]:
    """A chain with no weight left makes it NaN."""
    with np.errstate(invalid="ignore"):
        return (1 / (softmax(log_weights, axis=-1) ** 2).sum(axis=-1)).mean(axis=-1) / log_weights.shape[-1]


def _tolerable_part(log_weights: np.ndarray, gains: np.ndarray) -> float:
    """How much of the gains the weights can take. An outlier allows very little, so the search is in logs."""
    low, high = -100.0, 0.0
    for _ in range(20):
        middle = (low + high) / 2
        enough = effective_share(log_weights + np.exp(middle) * gains) >= _LEAST_EFFECTIVE
        low, high = (middle, high) if enough else (low, middle)
    return float(np.exp(low))


class SMC(NamedTuple):
    target: Target  # its reference is zero on the rows that are still to come
    filter: AbstractFilter | None
    allowed: Bool[np.ndarray, "K K"]  # which regimes may swap labels
    seed: int

    def _fresh(self, rng: np.random.Generator, free: np.ndarray) -> Particles:
        batch, orders = free.shape[:-1], np.arange(len(self.allowed))
        return Particles(
            free, rng.integers(2**32, size=(*batch, 2), dtype=np.uint32), np.tile(orders, (*batch, 1))
        )

    def start(self, chains: int, count: int) -> State:
        keys = raw_keys(self.seed, 2, chains * count).reshape(chains, count, 2)
        particles = self._fresh(
            np.random.default_rng(self.seed), np.asarray(swarm.from_prior(self.target, keys))
        )
        return State(particles, np.zeros((chains, count)), np.full((chains, count), -np.log(count)))

    def read(self, particles: Particles, state: State) -> Reading:
        return swarm.read(self.target, self.filter, particles, state.row, state.fraction)

    def resampled(self, state: State, reading: Reading) -> tuple[State, np.ndarray]:
        """Systematically, and with the reference's labels. The second result is each one's log prior."""
        chains, count = state.log_weights.shape
        points = (
            np.random.default_rng([self.seed, state.renewals, 0]).random((chains, 1)) + np.arange(count)
        ) / count
        cumulative = softmax(state.log_weights, axis=1).cumsum(axis=1)
        picked = np.array([np.searchsorted(c / c[-1], p) for c, p in zip(cumulative, points, strict=True)])
        particles, totals, overlap, log_prior = jax.tree.map(
            lambda x: x[np.arange(chains)[:, None], picked],
            (state.particles, state.totals, reading.overlap, reading.log_prior),
        )
        even = logsumexp(state.log_weights, axis=1, keepdims=True) - np.full(count, np.log(count))
        particles = swarm.relabelled(self.target, particles, overlap, self.allowed)
        return state._replace(particles=particles, totals=totals, log_weights=even), log_prior

    def _renewed(self, state: State, reading: Reading) -> State:
        """Resample, and take Metropolis steps until the particles have forgotten where they were."""
        state, log_prior = self.resampled(state, reading)
        rng, origin = np.random.default_rng([self.seed, state.renewals, 1]), state.particles.free
        particles, totals, step = state.particles, state.totals, state.step
        proposal = _Proposal.around(origin)
        for _ in range(_MOST_MOVES):
            walks = rng.random(totals.shape) < 0.5
            free, log_ratio = proposal.draw(rng, particles.free, walks, step)
            found = self.read(candidates := self._fresh(rng, free), state)
            # Only one of the posterior's mirror images is sampled, so that one proposal can fit it.
            same_labels = (review.match(found.overlap, self.allowed) == candidates.orders).all(axis=-1)
            with np.errstate(invalid="ignore"):
                gain = found.total + found.log_prior - totals - log_prior + log_ratio
            accepted = same_labels & (gain > -rng.exponential(size=gain.shape))
            particles, totals, log_prior = jax.tree.map(
                lambda new, old, accepted=accepted: np.where(accepted.T, new.T, old.T).T,
                (candidates, found.total, found.log_prior),
                (particles, totals, log_prior),
            )
            step *= float(np.exp(2 * (accepted[walks].sum() / max(walks.sum(), 1) - _ACCEPTANCE)))
            if np.mean((particles.free - origin) ** 2 / origin.var(axis=(0, 1))) > 2 * (
                1 - _MOST_CORRELATION
            ):
                break
        return state._replace(particles=particles, totals=totals, renewals=state.renewals + 1, step=step)

    def stage(self, state: State, end: int) -> Stage | None:
        """Take in rows before `end`, up to the next renewal. None if the next row is impossible."""
        reading = self.read(state.particles, state)
        # A filter's estimate changes with the range of ages. The weights follow, and the evidence does not.
        with np.errstate(invalid="ignore"):
            log_weights = state.log_weights + np.nan_to_num(reading.total - state.totals, nan=-np.inf)
        log_weights += logsumexp(state.log_weights, 1, keepdims=True) - logsumexp(
            log_weights, 1, keepdims=True
        )

        gains = np.moveaxis(reading.log_predictive, -1, 0)[: end - state.row].copy()
        gains[0] *= 1 - state.fraction
        gained = np.concatenate([np.zeros_like(gains[:1]), gains.cumsum(axis=0)])
        rows = int(np.cumprod(effective_share(log_weights + gained[1:]) >= _LEAST_EFFECTIVE).sum())
        after = log_weights + gained[1 : rows + 1]
        weights = softmax(after, axis=-1) / len(log_weights)
        filtered = np.einsum("rcn,cnrk->rk", weights, reading.filtered[:, :, :rows])

        gain, fraction = gained[rows], 0.0 if rows else state.fraction
        if uneven := rows < len(gains):
            if not np.isfinite(log_weights + gained[rows + 1]).any(axis=1).all():
                return None
            part = _tolerable_part(log_weights + gain, gains[rows])
            gain, fraction = gain + part * gains[rows], fraction + part * (1 - fraction)
        reached = state._replace(
            totals=reading.total + gain,
            log_weights=log_weights + gain,
            row=state.row + rows,
            fraction=fraction,
        )
        return Stage(
            state.particles,
            weights,
            filtered,
            logsumexp(after, axis=-1),
            self._renewed(reached, reading) if uneven else reached,
        )


class _Proposal(NamedTuple):
    """Each chain's is fitted to the other chains, since one fitted to its own would bias its evidence."""

    mean: Float[np.ndarray, "chains 1 P"]
    root: Float[np.ndarray, "chains P P"]

    @classmethod
    def around(cls, free: Float[np.ndarray, "chains N P"]) -> "_Proposal":
        size = free.shape[-1]
        others = [np.delete(free, chain, axis=0).reshape(-1, size) for chain in range(len(free))]
        covariance = np.array([np.cov(x.T).reshape(size, size) for x in others])
        root = np.linalg.cholesky(covariance + np.eye(size) * (1e-6 * covariance + 1e-20))
        return cls(np.array([x.mean(axis=0, keepdims=True) for x in others]), root)

    def _log_density(self, free: np.ndarray) -> np.ndarray:
        distance = (((free - self.mean) @ np.linalg.inv(self.root).mT) ** 2).sum(axis=-1)
        return -(_DEGREES + free.shape[-1]) / 2 * np.log1p(distance / _DEGREES)

    def draw(
        self, rng: np.random.Generator, free: np.ndarray, walks: np.ndarray, step: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """A step of a random walk or else a draw from a Student-t, and the log of Hastings' ratio."""
        noise = rng.normal(size=free.shape) @ self.root.mT
        drawn = self.mean + noise * np.sqrt(_DEGREES / rng.chisquare(_DEGREES, (*walks.shape, 1)))
        log_ratio = np.where(walks, 0, self._log_density(free) - self._log_density(drawn))
        return np.where(walks[..., None], free + step * noise, drawn), log_ratio
