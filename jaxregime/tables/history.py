"""What a sequential posterior said on each row, and what it needs to go on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from jaxregime.kernels.particles.base import AbstractFilter


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """Its tables have a row for each one after the window, and none of them looks ahead."""

    filtered: pd.DataFrame  # the regime probabilities
    estimates: pd.DataFrame  # each parameter's mean, sd and quantiles
    by_chain: np.ndarray  # the log marginal likelihood up to each row
    data: pd.DataFrame  # the window included
    priors: dict[str, Any]
    filter: AbstractFilter | None
    seed: int
    state: tuple

    @property
    def window(self) -> int:
        """The first rows, which fixed the prior and are not scored."""
        return len(self.data) - len(self.filtered)

    @property
    def log_predictive(self) -> pd.Series:
        """log p(row | earlier rows), with the parameters integrated out."""
        totals = logsumexp(self.by_chain, axis=1, b=1 / self.by_chain.shape[1])
        return pd.Series(np.diff(totals, prepend=0), self.filtered.index, name="log_predictive")

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of the rows after the window, given the window."""
        return float(self.log_predictive.sum())

    @property
    def standard_error(self) -> float:
        """Of `log_evidence`, from the spread of the chains."""
        return float(self.by_chain[-1].std(ddof=1) / np.sqrt(self.by_chain.shape[1]))

    def __repr__(self) -> str:
        return (
            f"log marginal likelihood {self.log_evidence:.2f} ± {self.standard_error:.2f} "
            f"of {len(self.filtered):,} rows, given the first {self.window:,}"
        )
