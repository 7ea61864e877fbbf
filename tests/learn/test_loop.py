import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

import jaxregime as jxr
from jaxregime.parts.supports import constrain, count_parameters, unconstrain
from tests.examples import (
    KINDS,
    equivalence_class,
    random_gaussian,
    random_model,
    two_networks,
    with_durations,
    with_gaps,
)

pytestmark = pytest.mark.usefixtures("x64")


def sample(model, rows, rng=None):
    drawn = jxr.simulate(model, jax.random.key(0), rows).series
    cells = (drawn.values, drawn.levels)
    return jxr.make_series(model, *(cells if rng is None else (with_gaps(rng, x) for x in cells)))


def assert_climbs(result):
    trace = np.asarray(result.trace[: result.iterations + 1])
    assert trace[-1] > trace[0]
    assert (np.diff(trace) >= -1e-9 * np.abs(trace[1:])).all()


def mixed_model(rng):
    discrete, full, diagonal = (
        random_model(rng, "gbn"),
        random_gaussian(rng),
        random_gaussian(rng, full=False),
    )
    emission = jxr.Product([full.emission, discrete.emission, diagonal.emission])
    return jxr.RegimeModel(discrete.initial, discrete.transition, emission)


def stationary(model):
    return jxr.RegimeModel(jxr.StationaryStart(), model.transition, model.emission)


MODELS = {
    "hmm": lambda rng: stationary(random_model(rng, "hmm")),
    "sdo": lambda rng: random_model(rng, "sdo"),
    "multi, BIC": lambda rng: random_model(rng, "multi", score="bic"),
    "gbn": lambda rng: random_model(rng, "gbn"),
    "gbn, greedy": lambda rng: random_model(rng, "gbn", search="greedy"),
    "mixed": mixed_model,
}


@pytest.mark.parametrize("gaps", [False, True], ids=["complete", "gaps"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("quick_compiles")
def test_the_objective_never_falls(name, gaps):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        truth, start = MODELS[name](rng), MODELS[name](rng)
        assert_climbs(jxr.em(start, sample(truth, 200, rng if gaps else None), max_iter=80, tol=0))


@pytest.mark.parametrize(
    "build",
    [
        *(lambda rng, kind=kind: random_model(rng, kind) for kind in ("sdo", "gbn")),
        lambda rng: stationary(random_gaussian(rng)),
        lambda rng: random_gaussian(rng, full=False),
    ],
    ids=["sdo", "gbn", "full, stationary", "diagonal"],
)
@pytest.mark.slow
def test_em_with_gaps_ends_where_the_gradient_vanishes(build):
    rng = np.random.default_rng(1)
    model = build(rng)
    series = sample(model, 300, rng)
    result = jxr.em(model, series, tol=1e-14, max_iter=20_000)
    assert result.converged
    prior = jxr.Prior().scaled_to(series)

    def objective(free):
        model = constrain(result.model, free).for_training(prior)
        return jxr.log_likelihood(model, series) + model.log_prior(prior)

    value, gradient = jax.jit(jax.value_and_grad(objective))(unconstrain(result.model))
    np.testing.assert_allclose(value, result.objective, rtol=1e-12)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)) < 1e-4


def test_a_stationary_start_reaches_the_maximum_that_scipy_finds():
    y = np.random.default_rng(0).normal(np.repeat([3.0, 0, 3, 0], [2, 20, 6, 12]))

    def loss(x):
        leave = special.expit(x[:2])
        matrix, message, total = (
            np.array([[1 - leave[0], leave[0]], [leave[1], 1 - leave[1]]]),
            leave[::-1] / leave.sum(),
            0,
        )
        for value in y:
            joint = (
                message * np.exp(-0.5 * ((value - x[2:4]) / np.exp(x[4:])) ** 2 - x[4:]) / np.sqrt(2 * np.pi)
            )
            total, message = total + np.log(joint.sum()), joint @ matrix / joint.sum()
        return -total

    transition = jxr.ConstantTransition([[0.9, 0.1], [0.1, 0.9]])
    model = jxr.RegimeModel(jxr.StationaryStart(), transition, jxr.DiagonalGaussian([[0], [3]], [[1], [1]]))
    result = jxr.em(model, jxr.make_series(model, y), prior=None)
    np.testing.assert_allclose(
        result.log_likelihood, -optimize.minimize(loss, [-2, -2, 0, 3, 0, 0]).fun, atol=1e-5
    )


@pytest.mark.parametrize("search", ["exact", "greedy"])
@pytest.mark.parametrize("score", ["bd", "bic"])
def test_with_one_regime_the_objective_is_the_graphs_score(score, search):
    model = random_model(np.random.default_rng(2), "multi", 1, (2, 4, 3, 2), score=score, search=search)
    series = sample(model, 500)
    empty = eqx.tree_at(lambda m: m.emission.adjacency, model, jnp.zeros((1, 4, 4), bool))
    result = jxr.em(empty, series, prior=jxr.Prior() if score == "bd" else None)
    levels, sizes, expected = np.asarray(series.levels), np.array([2, 4, 3, 2]), 0
    for child, parents in enumerate(np.asarray(result.model.emission.adjacency[0]).T):
        counts = np.zeros([*sizes[parents], sizes[child]])
        np.add.at(counts, (*levels.T[parents], levels[:, child]), 1)
        totals = counts.sum(-1)
        if score == "bd":
            expected += special.gammaln(counts + 1).sum() - np.log(special.comb(3, parents.sum()))
            expected -= (special.gammaln(totals + sizes[child]) - special.gammaln(sizes[child])).sum()
        else:
            expected += special.xlogy(counts, counts).sum() - special.xlogy(totals, totals).sum()
            expected -= 0.5 * np.log(500) * (sizes[child] - 1) * (totals.size - 1)
    np.testing.assert_allclose(result.objective, expected, rtol=1e-10)
    found, truth = (equivalence_class(m.emission.adjacency[0])[0] for m in (result.model, model))
    assert np.any(found)
    assert not (np.array(found) & ~np.array(truth)).any()


@pytest.mark.slow
def test_fifty_samples_in_one_batch_compile_once_and_match_separate_fits(compilations):
    def member(seed):
        rng = np.random.default_rng(seed)
        sizes = (rng.integers(2, 6), 4, *rng.integers(2, 6, 2))
        truth, start = (random_model(rng, "gbn", 3, sizes, levels=5, max_parents=3) for _ in range(2))
        return start, jxr.simulate(truth, jax.random.key(seed), 500).series

    def stack(members):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *members)

    members = [member(seed) for seed in range(50)]
    batched = jax.jit(jax.vmap(jxr.em))
    compilations.clear()
    batched(*stack(members[::-1]))
    together = batched(*stack(members))
    assert len(compilations) == 1
    for position, (start, series) in enumerate(members):
        alone = jxr.em(start, series)
        np.testing.assert_allclose(together.log_likelihood[position], alone.log_likelihood, rtol=1e-9)
        for one, other in zip(
            together.model.emission.adjacency[position], alone.model.emission.adjacency, strict=True
        ):
            assert equivalence_class(one) == equivalence_class(other)


def test_a_failed_member_does_not_stop_its_batch():
    model = random_gaussian(np.random.default_rng(0), columns=1, full=False)
    good = sample(model, 60)
    values = jnp.stack([good.values, good.values.at[7].set(jnp.nan)])
    results = jax.vmap(lambda values: jxr.em(model, jxr.make_series(model, values)))(values)
    assert results.status.tolist() == [jxr.Status.CONVERGED, jxr.Status.FAILED]
    np.testing.assert_allclose(results.log_likelihood[0], jxr.em(model, good).log_likelihood)


@pytest.mark.parametrize("optimiser", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
@pytest.mark.slow
def test_gradient_steps_reach_the_maximum_of_em(optimiser):
    model = stationary(random_gaussian(np.random.default_rng(3)))
    series = sample(model, 300)
    result = jxr.em(model, series, optimiser=optimiser)
    assert result.converged
    assert_climbs(result)
    np.testing.assert_allclose(result.objective, jxr.em(model, series).objective, atol=2e-3)


@pytest.mark.slow
def test_gradient_steps_learn_the_networks_of_em():
    blank = random_model(np.random.default_rng(0), "multi", cardinalities=(2, 2, 2))
    series = jxr.make_series(blank, levels=two_networks().to_numpy())
    by_em = jxr.em(jxr.draw_start(blank, series, jax.random.key(0), 1), series)
    graphs = by_em.model.emission.adjacency
    assert graphs[1].any()
    start = eqx.tree_at(lambda m: m.emission.adjacency, by_em.model, graphs.at[1].set(False))
    result = jxr.em(start, series, optimiser=optax.lbfgs())
    assert_climbs(result)
    assert list(map(equivalence_class, result.model.emission.adjacency)) == list(
        map(equivalence_class, graphs)
    )
    np.testing.assert_allclose(result.objective, by_em.objective, atol=0.1)


def test_an_optimiser_that_barely_moves_has_not_converged():
    model = random_gaussian(np.random.default_rng(3), full=False)
    result = jxr.em(model, sample(model, 100), optimiser=optax.sgd(1e-12), max_iter=20)
    assert result.status == jxr.Status.MAX_ITER


def test_forbidden_moves_stay_forbidden():
    transition = jxr.ConstantTransition([[0.9, 0.1], [0, 1]])
    model = jxr.RegimeModel(jxr.FixedStart([1, 0]), transition, jxr.DiagonalGaussian([[0], [1]], [[1], [1]]))
    y = np.random.default_rng(0).normal(np.repeat([0, 50], 30))
    result = jxr.em(model, jxr.make_series(model, y), prior=None)
    np.testing.assert_allclose(result.model.transition.probs, [[29 / 30, 1 / 30], [0, 1]], atol=1e-9)


@pytest.mark.parametrize(("kind", "transitions"), list(zip(KINDS, [2, 6, 2, 6], strict=True)))
def test_parameter_counts(kind, transitions):
    model, sizes = random_model(np.random.default_rng(0), kind), np.array([2, 3, 2])
    graphs = np.asarray(getattr(model.emission, "adjacency", np.zeros((2, 3, 3), bool)))
    tables = sum(
        (sizes[child] - 1) * sizes[parents].prod()
        for graph in graphs
        for child, parents in enumerate(graph.T)
    )
    assert count_parameters(model) == 1 + transitions + tables


@pytest.mark.parametrize("law", [None, "negative_binomial"])
def test_lowering_for_cuda_has_full_precision_and_no_callbacks(monkeypatch, law):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.enable_x64(False), jax.numpy_rank_promotion("raise"):
        model = mixed_model(np.random.default_rng(0))
        model = with_durations(np.random.default_rng(0), model, law) if law else model
        series = jxr.make_series(model, np.ones((33, 4)), np.zeros((33, 3), int))
        text = jax.jit(jxr.em).trace(model, series).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    assert "callback" not in text
    assert "f64" not in text
