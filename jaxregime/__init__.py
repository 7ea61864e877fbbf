"""Find regimes in time series."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxregime.kernels.forward_backward import forward_backward
from jaxregime.kernels.particles.bootstrap import BootstrapFilter
from jaxregime.kernels.particles.discrete import DiscreteFilter
from jaxregime.learn.loop import Status, em
from jaxregime.learn.starts import draw_start
from jaxregime.model.forecasting import forecast
from jaxregime.model.inference import (
    ages_bind,
    filter_regimes,
    log_likelihood,
    particle_filter,
    remaining_duration,
    sample_path,
    smooth_regimes,
    viterbi,
)
from jaxregime.model.observations import make_series
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.simulation import simulate
from jaxregime.parts.durations import DurationTable, Geometric, NegativeBinomial, Poisson
from jaxregime.parts.emissions.categorical import Categorical
from jaxregime.parts.emissions.diagonal_gaussian import DiagonalGaussian
from jaxregime.parts.emissions.gaussian import Gaussian
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.emissions.product import Product
from jaxregime.parts.initial import FixedStart, FreeStart, StationaryStart
from jaxregime.parts.prior import Prior
from jaxregime.parts.transitions import ConstantTransition, DrivenTransition
from jaxregime.studies.backtest import backtest
from jaxregime.studies.generator import synthetic_sample
from jaxregime.studies.indicators import INDICATOR_CUTS, indicators, macd, rsi
from jaxregime.tables.fitting import fit, fit_many
from jaxregime.tables.posterior import Posterior, load
from jaxregime.tables.reading import read_table
from jaxregime.tables.result import Fit
from jaxregime.tables.specs import four_models, gbn_hmm, hmm, hsmm, multi_hmm, sdo_hmm

if TYPE_CHECKING:
    from jaxregime import bayes
    from jaxregime.tables.sampling import posterior

__all__ = [
    "INDICATOR_CUTS",
    "BootstrapFilter",
    "Categorical",
    "ConstantTransition",
    "DiagonalGaussian",
    "DiscreteFilter",
    "DrivenTransition",
    "DurationTable",
    "Fit",
    "FixedStart",
    "FreeStart",
    "Gaussian",
    "Geometric",
    "NegativeBinomial",
    "Network",
    "Poisson",
    "Posterior",
    "Prior",
    "Product",
    "RegimeModel",
    "StationaryStart",
    "Status",
    "ages_bind",
    "backtest",
    "bayes",
    "draw_start",
    "em",
    "filter_regimes",
    "fit",
    "fit_many",
    "forecast",
    "forward_backward",
    "four_models",
    "gbn_hmm",
    "hmm",
    "hsmm",
    "indicators",
    "load",
    "log_likelihood",
    "macd",
    "make_series",
    "multi_hmm",
    "particle_filter",
    "posterior",
    "read_table",
    "remaining_duration",
    "rsi",
    "sample_path",
    "sdo_hmm",
    "simulate",
    "smooth_regimes",
    "synthetic_sample",
    "viterbi",
]


def __getattr__(name: str) -> Any:
    """numpyro is slow to import, so only those who sample wait for it."""
    if name == "bayes":
        return importlib.import_module("jaxregime.bayes")
    if name == "posterior":
        return importlib.import_module("jaxregime.tables.sampling").posterior
    raise AttributeError(f"module 'jaxregime' has no attribute {name!r}")
