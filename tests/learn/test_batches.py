import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxregime as jxr
from jaxregime.learn import restarts
from jaxregime.tables import fitting


def sample(seed, rows=300):
    return pd.DataFrame({"x": np.random.default_rng(seed).normal(4 * (np.arange(rows) // 50 % 2))})


@pytest.mark.parametrize("members", [1, 7, 100])
def test_batched_is_vmap_in_blocks_of_one_shape(members, compilations):
    x, y = np.arange(3.0 * members).reshape(members, 3), np.arange(members)
    result = jxr.batched(lambda x, y: {"total": x.sum() + y, "sines": jnp.sin(x)})(x, y)
    np.testing.assert_allclose(result["total"], x.sum(axis=1) + y)
    np.testing.assert_allclose(result["sines"], np.sin(x), atol=1e-5)
    assert len(compilations) <= 1
    with pytest.raises(ValueError, match="members along its first axis"):
        jxr.batched(jnp.add)(x, np.ones(members + 1))


def test_batched_takes_random_keys():
    keys = jax.random.split(jax.random.key(0), 5)
    np.testing.assert_array_equal(jxr.batched(jax.random.bits)(keys), jax.vmap(jax.random.bits)(keys))


def test_each_device_takes_a_share():
    code = """
import threading, jax, numpy as np
from jaxregime.learn import batches
all_three = threading.Barrier(3)
def where(x):
    all_three.wait(20)
    return x + jax.numpy.zeros(1).devices().pop().id
assert set(batches._in_blocks(where, (np.zeros(12),), jax.devices(), print)) == {0, 1, 2}
"""
    three = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    assert subprocess.run([sys.executable, "-c", code], env=three, check=False).returncode == 0


def test_a_data_set_that_fails_loses_none_of_the_others(monkeypatch):
    datasets, choose = [sample(0), sample(1).gt(2), sample(2)], fitting.choose_and_fit

    def failing_for_levels(offered, *rest):
        if any(candidates[0].schema.categorical for candidates in offered):
            raise ValueError("No luck.")
        return choose(offered, *rest)

    monkeypatch.setattr(fitting, "choose_and_fit", failing_for_levels)
    with pytest.raises(jxr.BatchError, match=r"Data set 1: No luck.*2 of 3") as caught:
        jxr.fit_many(datasets, jxr.hmm(2))
    assert caught.value.causes == {1: "No luck."}
    assert caught.value.fits[1] is None
    assert caught.value.fits[2].log_likelihood == jxr.fit(datasets[2], jxr.hmm(2)).log_likelihood


def test_a_checkpoint_serves_only_the_same_data_and_options(tmp_path, monkeypatch):
    fitted, finish = [], fitting.finish
    monkeypatch.setattr(
        fitting, "finish", lambda choices, *rest: fitted.extend(choices) or finish(choices, *rest)
    )

    def new_fits(datasets, **options):
        fitted.clear()
        fits = jxr.fit_many(datasets, jxr.hmm(2), checkpoint=tmp_path / "kept", **options)
        return len(fitted), [fit.summary() for fit in fits]

    count, first = new_fits([sample(0), sample(1)])
    assert count == 2
    assert new_fits([sample(1), sample(0)]) == (0, first[::-1])
    assert new_fits([sample(0), sample(1) + 1, sample(1).iloc[::-1]])[0] == 2
    assert new_fits([sample(0)], seed=1)[0] == 1
    assert new_fits([sample(0)], prior=jxr.Prior(transition=2))[0] == 1


def test_distributed_needs_its_processes():
    with pytest.raises(ValueError, match=r"jax\.distributed\.initialize"):
        jxr.fit_many([sample(0)], jxr.hmm(2), distributed=True)


@pytest.mark.slow
def test_starts_from_runs_of_a_long_series_reach_the_same_fit(monkeypatch):
    frame = sample(0, 2000).mask(np.arange(2000)[:, None] % 37 == 0)
    whole = jxr.fit(frame, jxr.hmm(2))
    monkeypatch.setattr(restarts, "_SAMPLED_RUNS", 8)
    monkeypatch.setattr(restarts, "_RUN", 48)
    sampled = jxr.fit(frame, jxr.hmm(2))
    assert sampled.trace[0] != whole.trace[0]
    np.testing.assert_allclose(sampled.marginals, whole.marginals, rtol=1e-3, atol=1e-4)
