import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import jaxregime as jxr
from jaxregime.kernels import blocks, execution, layouts, log_space, parallel, paths, scaled
from jaxregime.kernels.chain import Chain
from jaxregime.kernels.paths import viterbi
from jaxregime.kernels.special import digamma, log_gamma
from tests.enumeration import enumerate_chain


def log(x):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(x, float))


def normal_chain(start, transition, means, y):
    return log(start), log(transition), stats.norm.logpdf(np.array(y, float)[:, None], means)


class Kernels(NamedTuple):
    forward_backward: Callable
    viterbi: Callable


@contextlib.contextmanager
def form_for(platform):
    """The GPU's form runs on whatever there is. The CPU's needs a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution.jax, "default_backend", lambda: platform)
        with jax.default_device(jax.devices("cpu")[0] if platform == "cpu" else None):
            yield


@pytest.fixture(params=["cpu", "gpu"])
def platform(request):
    with form_for(request.param):
        yield


@pytest.fixture
def kernels(platform):
    """New functions are traced afresh."""
    return Kernels(jax.jit(lambda *x: jxr.forward_backward.__wrapped__(*x)), jax.jit(lambda x: viterbi(x)))


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([1, 30, 2000]), st.sampled_from([0, 0.4]))
def test_any_potentials_match_enumeration(x64, kernels, seed, varying, spread, forbidden):
    rng = np.random.default_rng(seed)
    moves = rng.normal(size=(4, 3, 3) if varying else (3, 3)) * rng.choice([1, spread])
    moves = np.where((rng.random(moves.shape) < forbidden) & ~np.eye(3, dtype=bool), -np.inf, moves)
    start = np.where(rng.random(3) < [0, forbidden, forbidden], -np.inf, rng.normal(size=3))
    emission = spread * rng.normal(size=(5, 3))
    total, smoothed, paths, scores = enumerate_chain(start, moves, emission)

    result = kernels.forward_backward(start, moves, emission)
    np.testing.assert_allclose(result.log_likelihood, total, rtol=1e-11, atol=1e-11)
    np.testing.assert_allclose(result.smoothed, smoothed, atol=1e-10)
    filtered = enumerate_chain(start, moves[:2] if varying else moves, emission[:3])[1][-1]
    np.testing.assert_allclose(result.filtered[2], filtered, atol=1e-10)

    padded = np.concatenate([moves, moves[:1]]) if varying else moves
    path = kernels.viterbi(Chain(start, padded, emission, np.arange(5) == 0, np.ones(5, bool)))
    np.testing.assert_allclose(scores[(paths == np.asarray(path)).all(axis=1)], scores.max(), rtol=1e-12)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("means", "y", "expected"),
    [([0, 20], [20, 20, 20], -205.059401), ([0, 60], [0, 60, 0, 0, 0], -1805.016135)],
    ids=["the likelier regime is out of reach", "a regime underflows and is needed again"],
)
def test_zero_transitions(kernels, wide, means, y, expected):
    with jax.enable_x64(wide):
        result = kernels.forward_backward(*normal_chain([1, 0], [[0.9, 0.1], [0, 1]], means, y))
    assert result.log_likelihood.dtype == (np.float64 if wide else np.float32)
    np.testing.assert_allclose(result.log_likelihood, expected, rtol=1e-8 if wide else 1e-6)
    np.testing.assert_allclose(np.sum([result.filtered, result.smoothed], axis=-1), 1, rtol=1e-6)


def test_a_path_that_underflows_in_both_directions_is_found(x64, kernels):
    # Two regimes that never meet. The second is 800 behind at each end and wins by 1,400.
    gains = np.concatenate([np.full(80, -10.0), np.full(300, 10.0), np.full(80, -10.0)])
    result = kernels.forward_backward(log([0.5, 0.5]), log(np.eye(2)), np.stack([0 * gains, gains], axis=1))
    np.testing.assert_allclose(result.log_likelihood, 1400 + np.log(0.5))
    np.testing.assert_allclose(result.smoothed[:, 1], 1)


@pytest.mark.parametrize("transition", [[[0.9, 0.1], [0.2, 0.8]], [[0.9, 0.1], [0, 1]]])
def test_a_million_rows_in_float32(kernels, transition):
    densities = stats.norm.logpdf(np.random.default_rng(0).normal(size=10**6))
    result = kernels.forward_backward(log([0.5, 0.5]), log(transition), np.stack([densities] * 2, axis=1))
    assert result.smoothed.dtype == np.float32
    np.testing.assert_allclose(result.log_likelihood, densities.sum(), rtol=1e-6)
    np.testing.assert_allclose(np.sum(result.smoothed, axis=1), 1, rtol=1e-5)
    moves = jax.grad(
        lambda a: kernels.forward_backward(log([0.5, 0.5]), a, np.zeros((10**6, 2))).log_likelihood
    )
    np.testing.assert_allclose(moves(log(transition)).sum(), 10**6, rtol=1e-4)


def test_impossible_data_have_no_likelihood(x64, kernels):
    result = kernels.forward_backward(log([1, 0]), log(np.eye(2)), log([[1, 0], [0, 1], [1, 1]]))
    assert result.log_likelihood == -np.inf
    emission, first = log([[1, 0], [0, 1], [1, 1], [1, 1]]), np.array([True, False, False, True])
    path = kernels.viterbi(Chain(log([1, 0]), log(np.eye(2)), emission, first, np.ones(4, bool)))
    assert path[1:].tolist() == [-1, -1, 0]


def test_an_outlier_does_not_round_away_the_rows_after_it(kernels):
    y = np.random.default_rng(0).normal(1, 1, 40)
    y[[11, 24]] = -1e5  # far likelier in the first regime, which is out of reach
    chain = normal_chain([0, 0.5, 0.5], [[1, 0, 0], [0, 0.9, 0.1], [0, 0.2, 0.8]], [-50, 0, 2], y)
    with jax.enable_x64(True):
        expected = log_space.run_smoother(Chain(*chain, np.arange(40) == 0, np.ones(40, bool))).smoothed
    np.testing.assert_allclose(kernels.forward_backward(*chain).smoothed, expected, atol=1e-5)


@pytest.mark.parametrize("transition", [[[0.9, 0.1], [0.2, 0.8]], [[0.9, 0.1], [0, 1]]])
def test_derivatives_of_sharp_densities_match_finite_differences(x64, transition):
    rng = np.random.default_rng(0)
    y = 0.03 * rng.normal(size=(200, 1, 6)) + 0.02 * (np.arange(200) > 120)[:, None, None]

    def likelihood(free):
        means, moves = 0.03 * free[:12].reshape(1, 2, 6), log(transition) + free[12:16].reshape(2, 2)
        densities = jax.scipy.stats.norm.logpdf(y, means, 0.03).sum(-1)
        return jxr.forward_backward(log([0.5, 0.5]) + free[16:], moves, densities).log_likelihood

    at, steps = 0.2 * rng.normal(size=18), 1e-5 * np.eye(18)
    gradient = jax.jit(jax.grad(likelihood))
    for function, derivative in [
        (jax.jit(likelihood), gradient),
        (gradient, jax.jit(jax.hessian(likelihood))),
    ]:
        differences = [(function(at + step) - function(at - step)) / 2e-5 for step in steps]
        np.testing.assert_allclose(derivative(at), np.array(differences), rtol=1e-5, atol=1e-5)


def long_chain(rng, states, rows, driven):
    first = rng.random(rows) < 0.02
    first[0] = True
    moves = rng.normal(size=(3, states, states) if driven else (states, states))
    index = rng.integers(0, 3, rows, dtype=np.int32) if driven else None
    valid = np.arange(rows) < rows - 9
    return Chain(rng.normal(size=states), moves, 2 * rng.normal(size=(rows, states)), first, valid, index)


@pytest.mark.parametrize(
    ("backend", "states", "rows", "driven"),
    [
        ("cpu", 1, 200, False),
        ("cpu", 2, 1024, False),
        ("cpu", 3, 2001, False),
        ("cpu", 4, 515, False),
        ("cpu", 4, 300, True),
        ("cpu", 12, 300, True),
        ("cpu", 70, 100, False),
        ("gpu", 1, 20, False),
        ("gpu", 3, 2001, True),
        ("gpu", 4, 5015, False),
        ("gpu", 70, 100, False),
    ],
)
def test_each_scaled_layout_agrees_with_log_space(x64, backend, states, rows, driven):
    chain = long_chain(np.random.default_rng(states), states, rows, driven)
    for name in ("run_filter", "run_smoother"):
        with form_for(backend):
            fast, trusted = jax.jit(lambda chain, name=name: getattr(scaled, name)(chain))(chain)
        assert trusted
        for found, expected in zip(fast, jax.jit(getattr(log_space, name))(chain), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def test_rare_moves_keep_the_scaled_form_in_float32(platform):
    # Every product of two blocks is small, so one that was not scaled up again would underflow.
    rows, rare = 2**15, 1e-7
    emission = -40.0 * np.eye(2)[np.arange(rows) // 32 % 2]
    moves = log([[1 - rare, rare], [rare, 1 - rare]])
    chain = Chain(log([0.5, 0.5]), moves, emission, np.arange(rows) == 0, np.ones(rows, bool))
    found, trusted = jax.jit(lambda chain: scaled.run_smoother(chain))(chain)
    assert trusted
    np.testing.assert_allclose(found.smoothed, emission == 0, atol=1e-5)
    np.testing.assert_allclose(found.log_likelihood, np.log(0.5) + (rows // 32 - 1) * np.log(rare), rtol=1e-5)


@pytest.mark.parametrize(
    ("states", "rows", "driven"), [(1, 20, False), (2, 1024, False), (3, 2001, True), (12, 300, True)]
)
def test_the_parallel_form_agrees_with_the_sequential_one(x64, monkeypatch, states, rows, driven):
    chain = long_chain(np.random.default_rng(states), states, rows, driven)
    monkeypatch.setattr(blocks, "_MOST_BLOCKS", 100)

    def run(form, backend):
        def drawn(chain):
            return paths.sample_path(chain, jax.random.key(0))

        with form_for(backend):
            return jax.jit(lambda x: [*form.run_filter(x), *form.run_smoother(x), viterbi(x), drawn(x)])(
                chain
            )

    for found, expected in zip(run(parallel, "gpu"), run(log_space, "cpu"), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("most_parallel", [0, 2])
def test_a_batch_may_mix_easy_and_hard_members(x64, monkeypatch, kernels, most_parallel):
    monkeypatch.setattr(execution, "_MOST_PARALLEL_STATES", most_parallel)
    chains = [normal_chain([1, 0], [[0.9, 0.1], [0, 1]], [0, far], [0, far, 0, 0, 0]) for far in (1, 60, 2)]
    start, moves, _ = chains[0]

    def likelihood(emission):
        return kernels.forward_backward(start, moves, emission).log_likelihood

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(likelihood)))(
        np.stack([chain[2] for chain in chains])
    )
    for value, gradient, chain in zip(values, gradients, chains, strict=True):
        total, smoothed, *_ = enumerate_chain(*chain)
        np.testing.assert_allclose(value, total)
        np.testing.assert_allclose(gradient, smoothed, atol=1e-10)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\[T-1, K, K\].*\(5, 2, 2\)"):
        jxr.forward_backward(jnp.zeros(2), jnp.zeros((5, 2, 2)), jnp.zeros((5, 2)))


def test_gamma_functions_match_scipy(x64):
    x = np.geomspace(1e-6, 1e9, 400)
    np.testing.assert_allclose(log_gamma(x), special.gammaln(x), rtol=1e-13, atol=1e-12)
    np.testing.assert_allclose(digamma(x), special.digamma(x), rtol=1e-13, atol=1e-12)


@pytest.mark.parametrize(
    ("states", "rows", "levels"), [(1, 1, 1), (2, 64, 1), (2, 64, 2), (9, 300, 2), (17, 5, 1)]
)
@form_for("cpu")
def test_constant_and_degenerate_arguments_compile(states, rows, levels):
    # XLA simplifies these until a loop no longer reads some of its arguments.
    even = np.full((levels, states, states), -np.log(states), np.float32)
    flags = np.arange(rows) == 0, np.ones(rows, bool), np.zeros(rows, np.int32)
    chain = Chain(even[0, 0], even, np.zeros((rows, states), np.float32), *flags)

    def run(chain):
        return scaled.run_smoother(chain)[0].smoothed, viterbi(chain)

    for smoothed, path in (jax.jit(run)(chain), jax.jit(lambda: run(chain))()):
        np.testing.assert_allclose(smoothed, 1 / states, rtol=1e-5)
        assert not path.any()


@pytest.mark.parametrize(
    ("stay", "spread"), [(0.9, 3), (0.9999, 0.05)], ids=["blocks forget their start", "they remember it"]
)
@form_for("cpu")
def test_long_blocks_give_what_the_plain_recursion_does(x64, stay, spread):
    rng, rows = np.random.default_rng(0), 40_000
    moves = stay * np.eye(3) + (1 - stay) * rng.dirichlet(np.ones(3), 3)
    first = np.isin(np.arange(rows), [0, 5, 1000, 1400])  # in a block's head, middle and tail
    chain = Chain(
        log([0.2, 0.3, 0.5]), log(moves), spread * rng.normal(size=(rows, 3)), first, np.ones(rows, bool)
    )
    found, trusted = jax.jit(lambda chain: scaled.run_smoother(chain))(chain)
    assert trusted
    for ours, plain in zip(found, jax.jit(log_space.run_smoother)(chain), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-9)


@form_for("cpu")
def test_viterbi_on_a_long_series_of_odd_length(x64):
    best = np.random.default_rng(0).integers(3, size=541_783)
    first, valid = np.arange(len(best)) == 0, np.ones(len(best), bool)
    chain = Chain(log(np.full(3, 1 / 3)), log(np.full((3, 3), 1 / 3)), np.eye(3)[best], first, valid)
    np.testing.assert_array_equal(jax.jit(viterbi)(chain), best)


@pytest.mark.parametrize(
    ("stay", "rows"),
    [(0.9, 1400), (0.9999, 1390), (0.01, 1390), (0.01, 1150)],
    ids=["whole pieces", "a long memory", "a short memory", "a last piece shorter than a head"],
)
@form_for("cpu")
def test_pieces_of_a_long_chain_give_what_the_plain_recursion_does(x64, monkeypatch, stay, rows):
    monkeypatch.setattr(layouts, "_PIECE_ROWS", 240)  # which rounds up to five pieces of 280 rows
    monkeypatch.setattr(scaled, "_HEADS_IN_PIECE", 4)
    rng, row = np.random.default_rng(0), np.arange(rows)
    moves = 0.97 * (stay * np.eye(3) + (1 - stay) * rng.dirichlet(np.ones(3), 3))  # as a pooled fit's are
    first, valid = np.isin(row, [0, 100, 560]), row < rows - 20  # one series starts with a piece
    chain = Chain(log([0, 0.4, 0.6]), log(moves), rng.normal(size=(len(row), 3)), first, valid)
    for kernel in ("run_filter", "run_smoother"):
        found, trusted = jax.jit(lambda chain, kernel=kernel: getattr(scaled, kernel)(chain))(chain)
        assert trusted
        for ours, plain in zip(found, getattr(log_space, kernel)(chain), strict=True):
            np.testing.assert_allclose(ours, plain, rtol=1e-9, atol=1e-14)
