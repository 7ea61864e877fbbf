"""Comparing models by their marginal likelihoods."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from scipy.special import softmax

from jaxregime.tables.candidates import check_comparable
from jaxregime.tables.columns import CategoricalColumn, as_numbers
from jaxregime.tables.history import History
from jaxregime.tables.posterior import Posterior
from jaxregime.tables.rows import show


def _scored(posterior: Posterior, history: History) -> np.ndarray:
    """The modelled cells, with a flag on each row after the window that lacks a lag or a regressor."""
    schema, rows = posterior.fit.schema, posterior.fit.schema.arrange(history.data)
    unscored = schema.encode(rows, posterior.fit.parameters, pad=False).unscored
    lacking = (np.arange(len(rows.first)) >= history.window) & (
        unscored is not None and np.any(unscored, axis=1)
    )
    return np.array(
        [
            *(
                column.encode(rows)
                if isinstance(column, CategoricalColumn)
                else as_numbers(rows, column.name)
                for column in schema.columns
            ),
            lacking,
        ]
    )


def bayes_factors(posteriors: Mapping[Hashable, Posterior]) -> pd.DataFrame:
    """A row for each named posterior from method="smc". They must share their rows and their window.

    The Bayes factor is against the best of them, and the probability is for even odds beforehand.
    """
    histories = [each.history for each in posteriors.values() if each.history is not None]
    if not histories or len(histories) < len(posteriors):
        raise ValueError("Bayes factors need posteriors from method='smc'.")
    (name, first), *others = posteriors.items()
    for (other_name, other), history in zip(others, histories[1:], strict=True):
        same = history.window == histories[0].window and other.fit.schema.names == first.fit.schema.names
        if same:
            check_comparable([(each.fit.spec, each.fit.schema) for each in (first, other)])
        if not same or not np.array_equal(
            _scored(first, histories[0]), _scored(other, history), equal_nan=True
        ):
            raise ValueError(
                f"{show(name)} and {show(other_name)} differ in their window or in the cells that they score."
            )
    totals, errors = np.array([(each.log_evidence, each.standard_error) for each in histories]).T
    columns = {
        "log_evidence": totals,
        "standard_error": errors,
        "log_bayes_factor": totals - totals.max(),
        "probability": softmax(totals),
    }
    return pd.DataFrame(columns, pd.Index(list(posteriors), name="model", tupleize_cols=False))
