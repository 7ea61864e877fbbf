"""Every emission, with every kind of transition and of duration, through the labelled level."""


import jax
import numpy as np
import pandas as pd
from numpyro import distributions as dist

import jaxregime as jxr
from tests.examples import LAWS
from tests.families import EMISSIONS, Weibull

ROWS = 60
OPTIONS = {
    "numpyro": {"emission": dist.Logistic(0.0, 1.0)},
    "numpyro_counts": {"emission": dist.NegativeBinomial2(5.0, 2.0)},
    "own": {"emission": Weibull(1.0, 1.0)},
    "regression": {"lags": 1, "regressors": "r"},
    "mean_adjusted": {"lags": 1, "mean_adjusted": True, "tied": "ar"},
    "per_column": {"emission": {"y0": "gamma", "y1": "von_mises"}},
    **{name: {} for name in EMISSIONS if name.endswith("network")},
}
TRANSITIONS = {
    "constant": ([], {}),
    "level": (["sign"], {"z": "sign"}),
    "value": (["size"], {"z": "size"}),
    "covariate": (["x"], {"covariates": "x"}),
}
DURATIONS = (None, *LAWS)


def sample(name):
    """Rows from the family's example, with gaps in every column that is modelled."""
    rng = np.random.default_rng(0)
    extra = pd.DataFrame(rng.normal(size=(ROWS, 3)), columns=["size", "x", "r"])
    with jax.enable_x64(True):
        transition = jxr.ConstantTransition([[0.85, 0.15], [0.15, 0.85]])
        model = jxr.RegimeModel(jxr.StationaryStart(), transition, EMISSIONS[name]())
        given = extra[["r"]].to_numpy() if model.covariates else None
        series = jax.device_get(jxr.simulate(model, jax.random.key(0), ROWS, covariates=given).series)
    own = pd.DataFrame(series.values).add_prefix("y").join(pd.DataFrame(series.levels).add_prefix("c"))
    frame = own.assign(size=extra["size"], sign=rng.choice(["up", "down"], ROWS))
    frame = frame.mask(rng.random(frame.shape) < 0.05)
    frame.iloc[[20, -2]] = np.nan
    return frame.join(extra[["x", "r"]]), [*own, *["r"] * model.covariates]


def specify(name, transition, duration):
    options = OPTIONS.get(name, {"emission": name}) | TRANSITIONS[transition][1] | {"duration": duration}
    builders = [[jxr.hmm, jxr.sdo_hmm], [jxr.multi_hmm, jxr.gbn_hmm]]
    return builders[name.endswith("network")]["z" in options](2, **options)
