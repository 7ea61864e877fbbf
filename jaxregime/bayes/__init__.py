"""Bayesian inference with numpyro: a distribution over a whole series, priors, and particle MCMC."""

from jaxregime.bayes.distribution import RegimeSeries, observe
from jaxregime.bayes.gibbs import ParticleGibbs
from jaxregime.bayes.pmmh import PMMH
from jaxregime.bayes.priors import ModelPrior

__all__ = ["PMMH", "ModelPrior", "ParticleGibbs", "RegimeSeries", "observe"]
