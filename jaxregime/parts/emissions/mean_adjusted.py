"""Hamilton's autoregression, in which each lag is measured from the mean of its own regime."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxregime.kernels.arithmetic import contract
from jaxregime.parts.base import as_floats
from jaxregime.parts.emissions.base import AbstractWithMeans, Marginals, Weights
from jaxregime.parts.emissions.gaussian import Gaussian, log_covariance_prior
from jaxregime.parts.emissions.regression import Regression
from jaxregime.parts.prior import Prior
from jaxregime.parts.series import NO_INPUTS, Inputs, Row, Series, Units
from jaxregime.parts.supports import Covariance, Real

MOST_STATES = 1024


class MeanAdjustedAR(AbstractWithMeans):
    """y(t) - means[s(t)] = ar[s(t), 0] @ (y(t - 1) - means[s(t - 1)]) + ... + noise.

    A row depends on P + 1 regimes. They make up its state, as the digits of a number in base K, latest last.
    """

    means: Float[Array, "K C"] = eqx.field(converter=as_floats)
    covariances: Float[Array, "K C C"] = eqx.field(converter=as_floats)
    ar: Float[Array, "K P C C"] = eqx.field(converter=as_floats)

    def __check_init__(self) -> None:
        Regression(self.means, self.covariances, self.ar)  # checks the shapes
        if self.states > MOST_STATES:
            raise ValueError(
                f"{self.regimes} regimes and {self.lags} mean-adjusted lags make {self.states:,} states, "
                f"which is past the limit of {MOST_STATES:,}. Use fewer of either, or plain lags."
            )

    @property
    def lags(self) -> int:
        return self.ar.shape[1]

    @property
    def memory(self) -> int:
        return self.lags

    @property
    def _plain(self) -> Gaussian:
        return Gaussian(self.means, self.covariances)

    @property
    def _by_state(self) -> Regression:
        history = np.arange(self.states)[:, None] // self.regimes ** np.arange(self.lags + 1) % self.regimes
        now, means = history[:, 0], jnp.asarray(self.means)[history]
        intercepts = means[:, 0] - contract("spij,spj->si", self.ar[now], means[:, 1:])
        return Regression(intercepts, self.covariances[now], self.ar[now])

    def unscored(self, given: Any) -> Bool[Any, "*T 1"]:
        lags = given.lags[..., : self.lags, :]
        return (lags != lags).any(axis=(-2, -1))[..., None]

    def log_prob(self, series: Series) -> Float[Array, "T S"]:
        return self._by_state.log_prob(series)

    def expected_log_prob(self, series: Series, weights: Float[Array, "T S"]) -> Float[Array, ""]:
        return self._by_state.expected_log_prob(series, weights)

    def sample(self, key: PRNGKeyArray, regime: Int[Array, ""], given: Inputs = NO_INPUTS) -> Row:
        return self._by_state.sample(key, regime, given)

    def marginals(self) -> Marginals:
        return self._plain.marginals()

    def conditionals(self, given: Inputs) -> Marginals:
        return self._by_state.conditionals(given)

    def maximise(self, series: Series, weights: Weights, prior: Prior, search: Array | bool) -> Self:
        """There is no closed form, so the model's numerical step does it all."""
        return self

    def started(self, series: Series, weights: Weights, prior: Prior, random: Array) -> Self:
        plain = self._plain.maximise(series, weights, prior, False)
        return self.replace(means=plain.means, covariances=plain.covariances, ar=0 * self.ar)

    def log_prior(self, prior: Prior) -> Float[Array, ""]:
        return log_covariance_prior(self.covariances, prior)

    def in_units(self, units: Units) -> Self:
        plain, ratio = self._plain.in_units(units), units.scale[:, None] / units.scale[None]
        return self.replace(means=plain.means, covariances=plain.covariances, ar=self.ar * ratio[None, None])

    def supports(self) -> Self:
        return self.replace(means=Real(), covariances=Covariance(), ar=Real())
