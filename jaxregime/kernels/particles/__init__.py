"""Particle filters over regimes and ages, with an unbiased likelihood and a sampled path."""
