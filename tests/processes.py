"""What each process of tests/test_processes.py runs: python -m tests.processes JOB PORT NUMBER FOLDER."""

import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxregime as jxr
from jaxregime.tables import batch, fitting

SHARED = {
    "gaps and Z": (jxr.gbn_hmm(2, z="z"), ["z", "x"]),
    "lags and a covariate": (jxr.hmm(2, lags=1, covariates="w"), ["x", "w"]),
    "durations": (jxr.hsmm(2, "poisson"), ["x"]),
}
OPTIONS = {"sequence": "unit", "restarts": 1, "max_iter": 12, "progress": False}


def sample(seed, rows=120):
    rng = np.random.default_rng(seed)
    regime = np.cumsum(rng.random(rows) < 0.1) % 2
    x = np.where(rng.random(rows) < 0.05, np.nan, 3 * regime + rng.normal(size=rows))
    return pd.DataFrame({"x": x, "z": rng.random(rows) < 0.3 + 0.4 * regime, "w": rng.normal(size=rows)})


def datasets():
    return [sample(seed)[["x"]] for seed in range(12)]


def panel(columns):
    return pd.concat(
        {unit: sample(unit, 40 + 30 * unit)[columns] for unit in range(5)}, names=["unit", "row"]
    )


def many(number, folder, stalls):
    """It logs each data set that it fits. If it `stalls`, it waits in its second block to be killed."""
    log, finish = folder / f"fitted-{number}", fitting.finish
    log.write_text("")

    def logged(choices, *rest):
        if stalls and log.read_text():
            (folder / "stalled").touch()
            time.sleep(600)
        log.write_text(log.read_text() + "x" * len(choices))
        return finish(choices, *rest)

    fitting.finish, batch.cores = logged, lambda: 2  # blocks of the same size on any machine
    fits = jxr.fit_many(datasets(), jxr.hmm(2), checkpoint=folder / "kept", distributed=True, progress=False)
    for position, fit in enumerate(fits):
        fit.save(folder / f"{number}-{position}.npz")


def main(job, port, number, folder):
    jax.distributed.initialize(
        f"localhost:{port}",
        2,
        number,
        coordinator_bind_address=f"localhost:{port}",
        heartbeat_timeout_seconds=10,
    )
    if job == "shared":
        for name, (spec, columns) in SHARED.items():
            jxr.fit(panel(columns), spec, distributed=True, **OPTIONS).save(folder / f"{number}-{name}.npz")
        jxr.fit_many([sample(number)], jxr.hmm(2), distributed=True)  # the processes' data differ
    else:
        many(number, folder, stalls=job == "stall" and number == 1)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
