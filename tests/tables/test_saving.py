import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxregime as jxr
from tests.examples import dated

VERSION_1 = Path(__file__).with_name("version_1.npz")


def every_kind_of_column():
    time = np.arange(60)
    wave, jitter = np.sign(np.sin(time / 5)), np.sin(time**2)
    return dated(
        {
            "up": wave > 0,
            "mood ☂": np.where(jitter > 0, "<b>", "=1+1"),
            ("x", 1): wave + jitter / 3,
            7: np.cos(time**2),
            "d": np.sin(time**3),
            "cut": jitter + wave,
            "bin": pd.cut(jitter, [-2, 0, 2]),
        }
    )


def fit_every_kind():
    families = {("x", 1): "gaussian", 7: "gaussian", "d": "diagonal_gaussian"}
    spec = jxr.gbn_hmm([2, 3], z="up", emission=families, cuts={"cut": "sd"}, required=[("up", "cut")])
    return jxr.fit(every_kind_of_column(), spec, criterion="bic", restarts=2)


def test_a_saved_fit_opens_whole(tmp_path):
    fit, frame = fit_every_kind(), every_kind_of_column()
    fit.save(tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    loaded = jxr.load(tmp_path / "model")
    assert (loaded.spec, loaded.schema, loaded.summary()) == (fit.spec, fit.schema, fit.summary())
    assert loaded.starts.equals(fit.starts)
    assert loaded.selection.equals(fit.selection)
    assert loaded.forecast(frame, steps=2).equals(fit.forecast(frame, steps=2))
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.parameters, fit.parameters))


def test_a_file_of_format_version_1_still_opens():
    fit = jxr.load(VERSION_1)
    np.testing.assert_allclose(fit.score(every_kind_of_column()), fit.log_likelihood, rtol=1e-10)
    assert all(graph.has_edge("up", "cut") for graph in fit.graphs)
    assert "GBN-HMM with 2 regimes on 60 rows" in fit.summary()
    assert (fit.starts.index.name, fit.selection["chosen"].to_dict()) == ("start", {2: True, 3: False})
    assert (fit.prior.duration, fit.spec.duration, fit.parameters.duration) == (1, None, None)


def posterior_with_durations():
    frame = every_kind_of_column()[["up", ("x", 1)]].to_period()
    return jxr.posterior(frame, jxr.hsmm(2, z="up"), chains=2, warmup=50, draws=10)


def test_a_file_of_format_version_2_still_opens():
    """It holds `posterior_with_durations()`."""
    posterior, frame = jxr.load(VERSION_1.with_name("version_2.npz")), every_kind_of_column().to_period()
    np.testing.assert_allclose(posterior.fit.score(frame), posterior.fit.log_likelihood, rtol=1e-9)
    assert posterior.remaining_duration.index.equals(frame.index)
    assert posterior.draws["shifts"].shape == (2, 10, 2, 2)
    assert "Posterior: SDO-HSMM with 2 regimes on 60 rows" in posterior.summary()


def test_a_file_of_format_version_3_still_opens():
    """It holds `fit_every_kind()`."""
    fit, older = jxr.load(VERSION_1.with_name("version_3.npz")), jxr.load(VERSION_1)
    np.testing.assert_allclose(fit.score(every_kind_of_column()), fit.log_likelihood, rtol=1e-10)
    assert (fit.prior.pooling, older.prior.pooling) == (30, 0)
    assert jax.tree.map(np.shape, older.model.transition) == jax.tree.map(np.shape, fit.model.transition)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(file, **arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    path = tmp_path / "model.npz"
    path.write_bytes(b"old")
    monkeypatch.setattr(np, "savez_compressed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jxr.load(VERSION_1).save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@given(st.floats(0, 0.999), st.booleans())
def test_damage_is_reported_or_harmless(tmp_path, where, truncate):
    content = bytearray(VERSION_1.read_bytes())
    position = int(where * len(content))
    content[position] ^= 0xFF
    (tmp_path / "model.npz").write_bytes(content[:position] if truncate else content)
    try:
        outcome = jxr.load(tmp_path / "model.npz").summary()
    except ValueError as error:
        outcome = str(error)
    assert "is damaged" in outcome or outcome == jxr.load(VERSION_1).summary()


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    np.savez(tmp_path / "new.npz", header=np.frombuffer(json.dumps({"version": 99}).encode(), np.uint8))
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        jxr.load(tmp_path / "new.npz")


def test_another_programs_archive_is_refused(tmp_path):
    np.savez(tmp_path / "other.npz", header=np.array([{}], object))
    with pytest.raises(ValueError, match="not a model that jaxregime saved"):
        jxr.load(tmp_path / "other.npz")
