"""The two ways to improve a model. Each evaluates the objective, then updates from what that left."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxregime.kernels import forward_backward
from jaxregime.kernels.semi_markov import smoothing
from jaxregime.learn.durations import maximise_duration
from jaxregime.learn.joint import maximise_jointly
from jaxregime.model import markov, semi_markov
from jaxregime.model.driver import drive_of
from jaxregime.model.expectations import Expectations
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.spells import dynamics, to_spells
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import Series
from jaxregime.parts.supports import constrain, unconstrain

Optimiser = Any  # an optax.GradientTransformation; optax is imported only by fits that use it


class Evaluation(NamedTuple):
    objective: Float[Array, ""]
    slope: Float[Array, ""] | float  # the largest derivative per row, where the step knows it
    doubt: Float[Array, ""]  # about the range of ages
    findings: PyTree


def choose(condition: Bool[Array, ""], if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def maximise(
    model: RegimeModel, series: Series, expected: Expectations, prior: Prior, search: Array | bool
) -> RegimeModel:
    """The M-step: equations 8 to 10 of the GBN-HMM paper, and its structure search."""
    old, drive, dwell = model, drive_of(model, series), None
    if expected.by_age is not None:
        model = model.replace(duration=maximise_duration(model, expected.by_age, drive, prior))
        if model.regimes > 2:  # two regimes have no choice of where to go
            dwell = dynamics(model, expected.by_age.starts.shape[1]).dwell
    moves = expected.moves if drive is None else expected.moves.sum(axis=0)
    initial, transition = model.initial.maximise(model.transition, expected.starts, moves, prior, dwell)
    if model.logit is not None and drive is not None:
        transition = model.logit.fitted(expected.moves, drive, prior)
    emission = model.emission.maximise(series, expected.weights, prior, search)
    proposal = model.replace(initial=initial, transition=transition, emission=emission)
    return maximise_jointly(old, proposal, series, expected, prior)


def log_likelihood_within(
    model: RegimeModel, series: Series, ages: int
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Of the standardised columns, and the doubt about that range of ages."""
    if model.duration is None:
        return forward_backward.log_likelihood(markov.to_chain(model, series)), jnp.zeros(())
    return smoothing.log_likelihood(to_spells(model, series, ages))


class EMStep(NamedTuple):
    series: Series
    prior: Prior
    ages: int

    def start(self, model: RegimeModel) -> None:
        return None

    def evaluate(self, model: RegimeModel, memory: None) -> Evaluation:
        model = model.for_training(self.prior)
        if model.duration is None:
            expected = markov.expect(model, self.series)
        else:
            expected = semi_markov.expect(model, self.series, self.ages)
        doubt = jnp.zeros(()) if expected.by_age is None else expected.by_age.doubt
        return Evaluation(expected.log_likelihood + model.log_prior(self.prior), 0.0, doubt, expected)

    def update(
        self, model: RegimeModel, memory: None, now: Evaluation, search: Array | bool
    ) -> tuple[RegimeModel, None]:
        return maximise(model, self.series, now.findings, self.prior, search), None


class _Descent(NamedTuple):
    free: PyTree
    state: PyTree


class GradientStep(NamedTuple):
    """Descends the negative objective per row, so that a learning rate suits any length."""

    series: Series
    prior: Prior
    ages: int
    optimiser: Optimiser

    def _loss(self, free: PyTree, model: RegimeModel) -> tuple[Float[Array, ""], Float[Array, ""]]:
        model = constrain(model, free).for_training(self.prior)
        fit, doubt = log_likelihood_within(model, self.series, self.ages)
        return -(fit + model.log_prior(self.prior)) / self.prior.rows, doubt

    def start(self, model: RegimeModel) -> _Descent:
        free = unconstrain(model)
        return _Descent(free, self.optimiser.init(free))

    def evaluate(self, model: RegimeModel, memory: _Descent) -> Evaluation:
        (loss, doubt), gradient = jax.value_and_grad(self._loss, has_aux=True)(memory.free, model)
        slope = jnp.stack([jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(gradient)]).max()
        return Evaluation(-loss * self.prior.rows, slope, doubt, (loss, gradient))

    def update(
        self, model: RegimeModel, memory: _Descent, now: Evaluation, search: Array | bool
    ) -> tuple[RegimeModel, _Descent]:
        import optax

        loss, gradient = now.findings
        changes, state = optax.with_extra_args_support(self.optimiser).update(
            gradient,
            memory.state,
            memory.free,
            value=loss,
            grad=gradient,
            value_fn=lambda free: self._loss(free, model)[0],
        )
        free = optax.apply_updates(memory.free, changes)
        descended = constrain(model, free), _Descent(free, state)
        if search is False:
            return descended

        def with_search() -> tuple[RegimeModel, _Descent]:
            """A graph has no gradient. If an EM step finds a better one, descend afresh from there."""
            em = EMStep(self.series, self.prior, self.ages)
            found, _ = em.update(model, None, em.evaluate(model, None), True)
            assert found.network is not None
            assert model.network is not None
            changed = (found.network.adjacency != model.network.adjacency).any()
            return choose(changed, (found, self.start(found)), descended)

        return jax.lax.cond(search, with_search, lambda: descended)
