"""Bayesian inference with numpyro: a distribution over a whole series, priors, and samplers."""

from jaxregime.bayes.distribution import RegimeSeries, observe
from jaxregime.bayes.gibbs import ParticleGibbs
from jaxregime.bayes.hdp import HDPState, start_hdp, sweep_hdp
from jaxregime.bayes.pmmh import PMMH
from jaxregime.bayes.priors import ModelPrior

__all__ = [
    "PMMH",
    "HDPState",
    "ModelPrior",
    "ParticleGibbs",
    "RegimeSeries",
    "observe",
    "start_hdp",
    "sweep_hdp",
]
