import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxregime as jxr
from jaxregime.bayes.hdp_chains import is_used, match_to
from tests.examples import dated, poster_frame, sticky_path

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:The (chains|draws)")

SHORT = {"chains": 2, "warmup": 300, "draws": 200, "progress": False}


def test_a_regime_counts_from_two_percent_of_the_rows():
    assert is_used(np.array([0, 19, 20, 961])).tolist() == [False, False, True, True]


def test_labels_are_matched_by_shared_rows_and_spare_regimes_come_last():
    reference, draw = np.array([0, 0, 1, 1, 1, -1]), np.array([3, 3, 1, 1, 0, 2])
    orders, agreeing = match_to(reference, np.ones(6, bool), draw[None], 4)
    assert orders[0, :2].tolist() == [3, 1]
    assert agreeing == 4


def test_what_cannot_go_with_an_unknown_number_is_named():
    with pytest.raises(ValueError, match="is for posterior"):
        jxr.fit(np.arange(9.0), jxr.hmm("unknown"))
    with pytest.raises(ValueError, match="goes with hmm or hsmm"):
        jxr.multi_hmm("unknown")
    with pytest.raises(ValueError, match="got StudentT"):
        jxr.posterior(np.arange(9.0), jxr.hmm("unknown", emission="student_t"), progress=False)


@slow
def test_the_mode_is_the_true_number_whatever_the_start(full):
    script = Path(__file__).parents[2] / "scripts" / "regime_count.py"
    sets = 60 if full else 6
    output = subprocess.run(
        [sys.executable, script, f"--sets={sets}"], capture_output=True, text=True, check=True
    ).stdout
    print(output)
    right, agreeing = map(int, re.findall(r"in (\d+) of", output))
    assert right >= 0.9 * sets
    assert agreeing >= 0.9 * sets


@slow
def test_summaries_of_mixed_columns_with_gaps_are_right_and_are_saved(tmp_path):
    rng = np.random.default_rng(0)
    path = sticky_path(rng, 600, regimes=3)
    frame = dated(
        {
            "x": rng.normal(100 + 5 * path),
            "n": rng.poisson(np.take([1, 9, 3], path)).astype(float),
            "c": np.where(rng.random(600) < np.take([0.1, 0.5, 0.9], path), "a", "b"),
        }
    )
    frame.iloc[::17, 0], frame.iloc[::23, 1] = np.nan, np.nan
    posterior = jxr.posterior(frame, jxr.hmm("unknown", emission={"n": "poisson"}), **SHORT)
    assert posterior.regime_count.idxmax() == posterior.fit.regimes == 3
    assert (posterior.segmentation == path).mean() > 0.98
    assert np.abs(posterior.change_points - (np.diff(path, prepend=path[0]) != 0)).mean() < 0.01
    np.testing.assert_allclose(posterior.regime_probabilities.sum(axis=1), 1)
    assert posterior.forecast(frame, draws=20).columns[:4].get_level_values(1).tolist() == [0, 1, 2, "other"]

    posterior.save(tmp_path / "posterior")
    loaded = jxr.load(tmp_path / "posterior")
    assert loaded.summary() == posterior.summary()
    pd.testing.assert_series_equal(loaded.segmentation, posterior.segmentation, check_freq=False)
    assert loaded.log_predictive(frame, draws=5).equals(posterior.log_predictive(frame, draws=5))
    assert loaded.to_arviz().posterior["regime_count"].shape == (2, 200)
    assert len(loaded.plot(frame).axes) == 3


@slow
def test_autoregressions_that_differ_only_in_their_slope_are_told_apart():
    rng = np.random.default_rng(0)
    y, path = [0.0], sticky_path(rng, 600, stay=0.98)
    for regime in path:
        y.append((-0.7, 0.7)[regime] * y[-1] + rng.normal())
    posterior = jxr.posterior(np.array(y), jxr.hmm("unknown", lags=1), **SHORT)
    assert posterior.regime_count.idxmax() == 2
    slopes = [np.polyfit(np.array(y[:-1])[path == k], np.array(y[1:])[path == k], 1)[0] for k in (0, 1)]
    np.testing.assert_allclose(np.sort(posterior.fit.params["ar"].ravel()), slopes, atol=0.05)


@slow
def test_durations_are_learned_with_the_number():
    frame = poster_frame(rows=600, means=(-3, 3))[0]
    posterior = jxr.posterior(frame, jxr.hsmm("unknown", "poisson"), **SHORT)
    assert posterior.regime_count.idxmax() == 2
    np.testing.assert_allclose(posterior.fit.params["rates"], [10, 30], rtol=0.2)


@slow
def test_the_truncation_grows_when_it_binds_and_a_checkpoint_keeps_it(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.normal(10 * np.repeat(np.tile(np.arange(14), 2), 21))
    jxr.posterior(y, jxr.hmm("unknown"), checkpoint=tmp_path / "run", **SHORT | {"draws": 100})
    posterior = jxr.posterior(y, jxr.hmm("unknown"), checkpoint=tmp_path / "run", **SHORT)
    assert posterior.draws["regime_count"].shape == (2, 200)
    assert "up to 24 regimes" in posterior.sampler
    assert posterior.regime_count.idxmax() == 14
