import equinox as eqx
import jax
import networkx as nx
import numpy as np
import optax
import pandas as pd
import pytest

import jaxregime as jxr
from jaxregime.learn import batches, restarts
from jaxregime.learn.loop import Climb
from jaxregime.learn.restarts import best_start
from jaxregime.learn.selection import expanding_folds, simplest_near_best
from jaxregime.tables import fitting
from tests.examples import dated, sticky_path, two_means, two_networks


def skeletons(fit):
    return [sorted(map(sorted, graph.edges)) for graph in fit.graphs]


def test_a_fit_finds_the_regimes_and_reports_in_the_users_units():
    frame = two_means(rows=380) * 100 + 5
    fit = jxr.fit(frame, jxr.hmm(2))
    assert fit.converged
    np.testing.assert_allclose(fit.marginals["x", "mean"], [-295, 305], atol=25)
    np.testing.assert_allclose(fit.marginals["y", "sd"], [100, 200], rtol=0.2)
    assert (fit.viterbi(frame) == (frame["x"] > 5)).mean() > 0.99
    assert fit.filter(frame).index.equals(frame.index)
    np.testing.assert_allclose([fit.score(frame), fit.log_predictive(frame).sum()], fit.log_likelihood)
    assert not jax.config.jax_enable_x64


def test_one_regime_without_a_prior_is_the_closed_form():
    frame = two_means()
    expected = -0.5 * len(frame) * (np.linalg.slogdet(2 * np.pi * frame.cov(ddof=0))[1] + 2)
    np.testing.assert_allclose(jxr.fit(frame, jxr.hmm(1), prior=None).log_likelihood, expected)


def test_later_rows_change_nothing_earlier():
    frame = two_networks()
    fit = jxr.fit(frame, jxr.gbn_hmm(2, z="a"))
    before = frame.iloc[:20]
    after = pd.concat([before.iloc[:15], 1 - before.iloc[15:] * [1, 0, 1]])
    for method in (fit.filter, fit.log_predictive):
        np.testing.assert_array_equal(method(before).iloc[:15], method(after).iloc[:15])
    assert not np.allclose(fit.smooth(before).iloc[:15], fit.smooth(after).iloc[:15])
    ahead = [jxr.forecast(fit.model, fit.encode(rows), 2, np.arange(15)).probs for rows in (before, after)]
    np.testing.assert_array_equal(*ahead)
    np.testing.assert_allclose(ahead[0][-1, :, 0], fit.forecast(before.iloc[:15], steps=2)["a"], atol=1e-6)
    rolling = fit.rolling_forecast(after, steps=2)
    assert rolling.index.equals(after.index)
    np.testing.assert_allclose(rolling.iloc[14], fit.forecast(before.iloc[:15], steps=2).loc[2])


@pytest.mark.parametrize("outlier", [1e3, 1e9])
def test_an_outlier_gets_a_regime_that_is_called_nearly_empty(outlier):
    y = np.append(np.random.default_rng(0).normal(size=50), outlier)
    fit = jxr.fit(y, jxr.hmm(2))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit.parameters))
    np.testing.assert_allclose(fit.transitions.sum(axis=1), 1)
    np.testing.assert_allclose(fit.marginals.loc[0, (0, "sd")], y[:50].std(), rtol=0.02)
    assert "Regime 1 is nearly empty" in fit.summary()


def test_no_variance_collapses_at_any_scale():
    y = np.append(np.zeros(30), np.random.default_rng(0).normal(size=30))
    sds = [jxr.fit(scale * y, jxr.hmm(2)).marginals[0, "sd"] / scale for scale in (1, 1e-8, 1e200)]
    assert sds[0].min() > 0.02
    np.testing.assert_allclose(sds[1:], [sds[0]] * 2, rtol=1e-6)


def test_without_a_prior_a_collapsed_variance_is_an_error():
    with pytest.raises(ValueError, match="variance collapsed"):
        jxr.fit(np.repeat([0.5, 9.5], 30), jxr.hmm(2), prior=None)


@pytest.mark.slow
def test_a_race_that_a_collapsing_start_wins_is_run_again_in_full(monkeypatch):
    def collapsing(groups, *given):
        ends = finish(groups, *given)
        return [
            [end._replace(status=jxr.Status.FAILED) for end in own] if len(own) == 1 else own for own in ends
        ]

    finish, expected = restarts._finish, jxr.fit(two_means(), jxr.hmm([2, 3])).selection["held_out"]
    monkeypatch.setattr(restarts, "_finish", collapsing)
    found = jxr.fit(two_means(), jxr.hmm([2, 3])).selection["held_out"]
    np.testing.assert_allclose(found[2], expected[2], atol=0.1)


def test_a_failed_start_cannot_win():
    ends = [(500.0, jxr.Status.FAILED), (-9.0, jxr.Status.CONVERGED), (-7.0, jxr.Status.MAX_ITER)]
    assert best_start([Climb(None, objective, None, 1, status) for objective, status in ends]) == 2


def test_distant_regimes_keep_their_own_noise():
    rng = np.random.default_rng(0)
    fit = jxr.fit(rng.normal(1e8 * sticky_path(rng, 380)), jxr.hmm(2))
    np.testing.assert_allclose(fit.marginals[0, "sd"], 1, rtol=0.15)


def test_units_and_offsets_change_no_probability():
    rng = np.random.default_rng(1)
    returns = rng.normal(0, 0.01 + 0.02 * sticky_path(rng, 380))
    first, *others = (jxr.fit(y, jxr.hmm(2)).smooth(y) for y in (returns, 100 * returns, returns + 1e6))
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-4)


def test_stopping_early_is_reported():
    fit = jxr.fit(two_networks(), jxr.gbn_hmm(2, z="a"), max_iter=2)
    assert (fit.converged, fit.iterations) == (False, 2)
    assert "max_iter=2" in fit.message
    assert fit.message in fit.summary()


def test_no_tolerance_runs_every_iteration():
    assert jxr.fit(two_means(), jxr.hmm(2), tol=0, max_iter=70).iterations == 70


def two_spreads():
    rng = np.random.default_rng(0)
    return pd.Series(rng.normal(0, 1 + 2 * sticky_path(rng, 380)))


@pytest.mark.parametrize(
    ("data", "spec"),
    [(two_means(), jxr.hmm(2)), (two_spreads(), jxr.hmm(2)), (two_networks(), jxr.multi_hmm(2))],
)
def test_every_seed_gives_one_order_of_regimes(data, spec):
    first, *others = (jxr.fit(data, spec, seed=seed) for seed in range(8))
    for other in others:
        np.testing.assert_allclose(other.smooth(data), first.smooth(data), atol=0.03)
        np.testing.assert_allclose(other.transitions, first.transitions, atol=0.01)
        assert skeletons(other) == skeletons(first)


def test_regimes_rise_in_mean_or_spread_unless_the_user_named_them():
    assert jxr.fit(two_spreads(), jxr.hmm(2)).marginals[0, "sd"].is_monotonic_increasing
    falling = -two_means()
    assert jxr.fit(falling, jxr.hmm(2)).marginals["x", "mean"].is_monotonic_increasing
    named = jxr.fit(falling, jxr.hmm(2, initial=[1, 0]))
    assert named.marginals["x", "mean"].is_monotonic_decreasing
    np.testing.assert_array_equal(named.model.initial.probs, [1, 0])


def test_each_start_differs_and_can_be_seen():
    fit = jxr.fit(two_means(), jxr.hmm(2), restarts=10)
    assert fit.starts["first_objective"].nunique() == 10
    assert (
        fit.starts.loc[fit.starts["chosen"], "objective"].item()
        == fit.starts["objective"].max()
        == fit.trace[-1]
    )


@pytest.mark.parametrize("criterion", ["cv", "bic"])
def test_the_number_of_regimes_is_chosen(criterion):
    frame = two_networks()
    fit = jxr.fit(frame, jxr.multi_hmm(range(1, 4)), criterion=criterion)
    assert fit.selection.index.tolist() == [1, 2, 3]
    assert fit.selection["chosen"].tolist() == [False, True, False]
    assert sorted(skeletons(fit)) == [[["a", "b"]], [["a", "c"]]]
    np.testing.assert_allclose(fit.score(frame), fit.log_likelihood)


def test_the_held_out_score_trains_on_earlier_rows_only():
    y = np.random.default_rng(0).normal(np.linspace(0, 5, 100))
    fit = jxr.fit(y, jxr.hmm([1, 2]), prior=None)
    expected = 0
    for end in range(50, 100, 10):
        mean, variance = y[:end].mean(), y[:end].var()
        expected -= 0.5 * np.sum(np.log(2 * np.pi * variance) + (y[end : end + 10] - mean) ** 2 / variance)
    np.testing.assert_allclose(fit.selection.loc[1, "held_out"], expected)


def test_folds_cut_each_series_in_time():
    first, valid = np.isin(np.arange(34), [0, 10]), np.arange(34) < 30
    fold = expanding_folds(first, valid)[1]
    assert np.flatnonzero(fold.train).tolist() == [*range(6), *range(10, 22)]
    assert np.flatnonzero(fold.test).tolist() == [6, 22, 23]


def test_a_lead_within_one_standard_error_does_not_win():
    noisy, steady = np.array([3.0, -2, 3, -2]), np.full(4, 0.5)
    assert simplest_near_best(np.stack([0 * noisy, noisy])).chosen == 0
    assert simplest_near_best(np.stack([0 * noisy, steady])).chosen == 1
    assert simplest_near_best(np.stack([0 * noisy, steady / 2])).chosen == 0


@pytest.mark.parametrize("search", ["exact", "greedy"])
@pytest.mark.slow
def test_edge_rules_are_kept(search):
    rules = {"required": [("b", "c")], "forbidden": [("a", "b"), ("b", "a")], "max_parents": 1}
    for graph in jxr.fit(two_networks(), jxr.multi_hmm(2, search=search, **rules)).graphs:
        assert graph.has_edge("b", "c")
        assert not graph.to_undirected().has_edge("a", "b")
        assert max(degree for _, degree in graph.in_degree) == 1


@pytest.mark.slow
def test_thirty_columns_with_gaps():
    rng = np.random.default_rng(0)
    path, cells = sticky_path(rng, 2000), rng.integers(0, 3, (2000, 30)).astype(float)
    for column in range(2, 30):  # one chain in the first regime, two interleaved in the second
        cells[:, column] = np.where(
            rng.random(2000) < 0.6, cells[np.arange(2000), column - 1 - path], cells[:, column]
        )
    cells[rng.random(cells.shape) < 0.005] = np.nan
    cells[100] = np.nan
    fit = jxr.fit(cells, jxr.multi_hmm(2), restarts=4)
    truth = [[[column - lag, column] for column in range(2, 30)] for lag in (2, 1)]
    for found, expected in zip(sorted(skeletons(fit)), truth, strict=True):
        assert sum(edge in found for edge in expected) == 28
        assert 28 / len(found) >= 0.8  # greedy search makes up for wrong directions with extra edges
    assert all(map(nx.is_directed_acyclic_graph, fit.graphs))
    assert 0 < fit.forecast(cells)["simulation", "standard_error"].item() < 0.002
    with pytest.raises(ValueError, match=r"30 missing cells at row 100 .* 65,536"):
        jxr.fit(cells, jxr.gbn_hmm(2, z=0))


@pytest.mark.slow
def test_series_of_unequal_length_are_independent():
    parts = {"b": two_means(1, 150), "a": two_means(2, 1), "c": two_means(3, 120)}
    frame = pd.concat(parts, names=["id"]).reset_index("id").sample(frac=1, random_state=0)
    fit = jxr.fit(frame, jxr.hmm(2), sequence="id")
    assert isinstance(fit.model.initial, jxr.FreeStart)
    smoothed, ahead = fit.smooth(frame), fit.forecast(frame, steps=2)
    for name, part in parts.items():
        np.testing.assert_allclose(smoothed.loc[name], fit.smooth(part.assign(id=0)), atol=1e-12)
        np.testing.assert_allclose(ahead.loc[name], fit.forecast(part.assign(id=0), steps=2))


@pytest.mark.parametrize("stacked_on", [None, "accelerators", pytest.param("cores", marks=pytest.mark.slow)])
def test_fit_many_gives_the_separate_fits(monkeypatch, stacked_on):
    frames = [two_means(seed, rows) for seed, rows in enumerate([100, 300, 40])]
    alone = [jxr.fit(frame, jxr.hmm(2), restarts=3) for frame in frames]
    if stacked_on == "cores":
        monkeypatch.setattr(restarts, "_FEWEST_STACKED", 3)
    if stacked_on == "accelerators":
        monkeypatch.setattr(batches, "accelerators", lambda: jax.devices()[:1] * 2)
        monkeypatch.setattr(batches, "_CELLS_FOR_ACCELERATOR", 0)
    monkeypatch.setattr(fitting, "_MOST_STARTS_HELD", 6)
    for fit, expected in zip(jxr.fit_many(frames, jxr.hmm(2), restarts=3), alone, strict=True):
        np.testing.assert_allclose(fit.marginals, expected.marginals, rtol=1e-6)
    with pytest.raises(ValueError, match="Data set 1: The data have no rows"):
        jxr.fit_many([frames[0], frames[0].iloc[:0]], jxr.hmm(2))


def test_long_work_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(batches, "_QUIET_SECONDS", 0)
    jxr.fit(two_means(), jxr.hmm(2), progress=False)
    assert not capsys.readouterr().err
    jxr.fit(two_means(), jxr.hmm(2))
    assert "Fitting" in capsys.readouterr().err


def test_an_optimiser_gives_the_same_fit():
    frame = two_means()
    fit = jxr.fit(frame, jxr.hmm(2), method=optax.adam(0.05), restarts=2)
    np.testing.assert_allclose(fit.trace[-1], jxr.fit(frame, jxr.hmm(2)).trace[-1], atol=0.01)


def mixed_frame():
    frame = two_networks(rows=380).assign(x=two_means(rows=380)["x"] * 1e-3 + 1e6)
    return frame.mask(np.random.default_rng(0).random(frame.shape) < 0.05)


@pytest.mark.slow
def test_the_model_and_its_series_work_in_float32():
    frame = mixed_frame()
    fit = jxr.fit(frame, jxr.gbn_hmm(2, z="a", emission={"x": "gaussian"}), restarts=2)
    model, series = fit.model, fit.encode(frame)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((model, series))} == {"float32", "int32", "bool"}
    np.testing.assert_allclose(
        jax.jit(lambda: jxr.log_likelihood(fit.model, fit.encode(frame)))(), fit.log_likelihood, rtol=1e-5
    )
    assert all(
        np.isfinite(leaf).all()
        for leaf in jax.tree.leaves(eqx.filter_grad(jxr.log_likelihood)(model, series))
    )
    twice = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)
    np.testing.assert_allclose(
        jax.vmap(jxr.log_likelihood, (0, None))(twice, series), fit.log_likelihood, rtol=1e-5
    )
    assert jxr.em(model, series).converged


def test_a_simulation_can_be_fitted_again():
    frame = two_means().assign(mood=lambda f: np.where(f["x"] > 0, "up", "down"))
    fit = jxr.fit(frame, jxr.sdo_hmm(2, z="mood", cuts={"y": 3}))
    drawn = fit.simulate(5000, seed=1)
    assert drawn.columns.tolist() == ["x", "y", "mood", "regime"]
    assert drawn.equals(fit.simulate(5000, seed=1))
    np.testing.assert_allclose(drawn.groupby("regime")["x"].mean(), fit.marginals["x", "mean"], atol=0.1)
    assert (fit.viterbi(drawn) == drawn["regime"]).mean() > 0.99


def test_a_column_named_regime_keeps_its_name():
    frame = dated({"regime": two_spreads()})
    fit = jxr.fit(frame, jxr.hmm(2))
    assert fit.forecast(frame).columns.tolist() == [
        ("regime_", 0),
        ("regime_", 1),
        ("regime", "mean"),
        ("regime", "sd"),
    ]


def test_fifty_lengths_compile_at_most_eight_times(compilations):
    y = np.random.default_rng(0).normal(size=5000)
    fit = jxr.fit(y[:60], jxr.hmm(2))
    compilations.clear()
    for rows in np.linspace(100, 5000, 50, dtype=int):
        fit.viterbi(y[:rows])
    assert 0 < len(compilations) <= 8
