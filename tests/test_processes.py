"""Two real processes, joined by jax.distributed on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import jaxregime as jxr
from tests import processes

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(tmp_path):
    started = []

    def both(job):
        with socket.create_server(("localhost", 0)) as free:
            port = free.getsockname()[1]
        for number in "01":
            started.append(
                subprocess.Popen(
                    [sys.executable, "-m", "tests.processes", job, str(port), number, tmp_path],
                    cwd=Path(__file__).parents[1],
                    env=os.environ | {"JAX_PLATFORMS": "cpu"},
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
        return started[-2:]

    yield both
    for process in started:
        process.kill()


def assert_same(fit, expected):
    np.testing.assert_allclose(fit.trace, expected.trace, rtol=1e-9)
    for name, value in expected.params.items():
        np.testing.assert_allclose(fit.params[name], value, rtol=1e-6, atol=1e-8)


def test_em_over_two_processes_gives_the_single_fit(launch, tmp_path):
    errors = [process.communicate(timeout=500)[1] for process in launch("shared")]
    for error in errors:
        assert "Processes 0 and 1 differ in their data" in error
    for name, (spec, columns) in processes.SHARED.items():
        alone = jxr.fit(processes.panel(columns), spec, **processes.OPTIONS)
        for number in "01":
            assert_same(jxr.load(tmp_path / f"{number}-{name}.npz"), alone)


def test_a_killed_process_ends_the_other_and_a_rerun_resumes(launch, tmp_path):
    survivor, victim = launch("stall")
    while not (tmp_path / "stalled").exists():
        assert victim.poll() is None, victim.stderr.read()
        time.sleep(0.1)
    victim.kill()
    assert "ConnectionError: Another process has stopped" in survivor.communicate(timeout=200)[1]
    assert survivor.returncode != 0

    def fitted():
        return [len((tmp_path / f"fitted-{number}").read_text()) for number in "01"]

    before = fitted()
    assert 0 < before[1] < 6
    for process in launch("resume"):
        error = process.communicate(timeout=300)[1]
        assert process.returncode == 0, error
    assert np.add(before, fitted()).tolist() == [6, 6]
    for position, alone in enumerate(jxr.fit_many(processes.datasets(), jxr.hmm(2))):
        for number in "01":
            assert_same(jxr.load(tmp_path / f"{number}-{position}.npz"), alone)
