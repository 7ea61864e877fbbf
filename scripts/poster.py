"""Reproduce the experiment and the figure of the Bayesian semi-Markov poster.

Usage: python scripts/poster.py [figure.png]. It needs the `plots` extra.
"""

import sys

import jaxregime as jxr
from jaxregime.studies.poster import PRIORS, poster_sample


def main(path="poster.png"):
    sample = poster_sample(1000, seed=0)
    posterior = jxr.posterior(sample["y"], jxr.hsmm(2, "poisson"), method="pmmh", priors=PRIORS)
    print(posterior.summary())
    right = posterior.regime_probabilities.idxmax(axis=1) == sample["regime"]
    covered = sample["remaining"].between(*(posterior.remaining_duration[end] for end in ("10%", "90%")))
    print(f"\nThe most probable regime is the true one on {right.mean():.1%} of rows.")
    print(f"The band holds the true remaining duration on {covered.mean():.1%} of rows.")
    posterior.plot(sample["y"], truth=sample).savefig(path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
