"""Find regimes in time series."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxregime.kernels.forward_backward import forward_backward
from jaxregime.kernels.particles.bootstrap import BootstrapFilter
from jaxregime.kernels.particles.discrete import DiscreteFilter
from jaxregime.learn.batches import batched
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
from jaxregime.model.live import start_filter, update_filter
from jaxregime.model.observations import make_series
from jaxregime.model.parameters import restrict
from jaxregime.model.paths import sample_paths
from jaxregime.model.regime_model import RegimeModel
from jaxregime.model.residuals import pseudo_residuals
from jaxregime.model.simulation import simulate
from jaxregime.parts.durations import DurationTable, Geometric, NegativeBinomial, Poisson
from jaxregime.parts.emissions.categorical import Categorical
from jaxregime.parts.emissions.diagonal_gaussian import DiagonalGaussian
from jaxregime.parts.emissions.family import AbstractFamily
from jaxregime.parts.emissions.from_numpyro import FromNumpyro
from jaxregime.parts.emissions.gamma import Gamma, ZeroInflatedGamma
from jaxregime.parts.emissions.gaussian import Gaussian
from jaxregime.parts.emissions.linear_network import LinearNetwork
from jaxregime.parts.emissions.mean_adjusted import MeanAdjustedAR
from jaxregime.parts.emissions.mixture import GaussianMixture
from jaxregime.parts.emissions.network import Network
from jaxregime.parts.emissions.poisson import PoissonCounts
from jaxregime.parts.emissions.product import Product
from jaxregime.parts.emissions.regression import Regression
from jaxregime.parts.emissions.student_t import StudentT
from jaxregime.parts.emissions.von_mises import VonMises
from jaxregime.parts.initial import FixedStart, FreeStart, StationaryStart
from jaxregime.parts.logit import LogitTransition
from jaxregime.parts.prior import Prior
from jaxregime.parts.supports import Interval, Positive, Real
from jaxregime.parts.transitions import ConstantTransition, DrivenTransition
from jaxregime.studies.backtest import backtest
from jaxregime.studies.generator import synthetic_sample
from jaxregime.studies.indicators import INDICATOR_CUTS, indicators, macd, rsi
from jaxregime.studies.preparing import prepare
from jaxregime.tables.batch import BatchError
from jaxregime.tables.evidence import bayes_factors
from jaxregime.tables.fitting import fit, fit_many, from_parameters
from jaxregime.tables.live import Live
from jaxregime.tables.posterior import Posterior, load
from jaxregime.tables.reading import read_table
from jaxregime.tables.result import Fit
from jaxregime.tables.specs import four_models, gbn_hmm, hmm, hsmm, multi_hmm, sdo_hmm
from jaxregime.tables.walk_forward import WalkForward, walk_forward
from jaxregime.testing import check_family

if TYPE_CHECKING:
    from jaxregime import bayes
    from jaxregime.tables.sampling import posterior

__all__ = [
    "INDICATOR_CUTS",
    "AbstractFamily",
    "BatchError",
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
    "FromNumpyro",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "Geometric",
    "Interval",
    "LinearNetwork",
    "Live",
    "LogitTransition",
    "MeanAdjustedAR",
    "NegativeBinomial",
    "Network",
    "Poisson",
    "PoissonCounts",
    "Positive",
    "Posterior",
    "Prior",
    "Product",
    "Real",
    "RegimeModel",
    "Regression",
    "StationaryStart",
    "Status",
    "StudentT",
    "VonMises",
    "WalkForward",
    "ZeroInflatedGamma",
    "ages_bind",
    "backtest",
    "batched",
    "bayes",
    "bayes_factors",
    "check_family",
    "draw_start",
    "em",
    "filter_regimes",
    "fit",
    "fit_many",
    "forecast",
    "forward_backward",
    "four_models",
    "from_parameters",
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
    "prepare",
    "pseudo_residuals",
    "read_table",
    "remaining_duration",
    "restrict",
    "rsi",
    "sample_path",
    "sample_paths",
    "sdo_hmm",
    "simulate",
    "smooth_regimes",
    "start_filter",
    "synthetic_sample",
    "update_filter",
    "viterbi",
    "walk_forward",
]


def __getattr__(name: str) -> Any:
    """numpyro is slow to import, so only those who sample wait for it."""
    if name == "bayes":
        return importlib.import_module("jaxregime.bayes")
    if name == "posterior":
        return importlib.import_module("jaxregime.tables.sampling").posterior
    raise AttributeError(f"module 'jaxregime' has no attribute {name!r}")
