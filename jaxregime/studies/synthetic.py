"""Table 1 of the GBN-HMM paper: the four models on held-out rows of synthetic samples."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxregime.learn.devices import on_host
from jaxregime.model.inference import filter_regimes
from jaxregime.studies.generator import synthetic_sample
from jaxregime.tables.fitting import fit_many
from jaxregime.tables.specs import Spec, check_count, four_models

POWERS = (0.6, 0.7, 0.8, 0.9)
MODELS = MappingProxyType({spec.name: spec for spec in four_models(range(1, 7), "z")})
TRUTH, FULL_MODEL = "generating model", "GBN-HMM"
PAPER = pd.DataFrame(
    [
        (-1546.438, -1537.453, -1558.732, -1536.529),
        (-1538.541, -1526.940, -1550.820, -1518.590),
        (-1535.269, -1509.830, -1546.112, -1506.726),
        (-1513.058, -1476.529, -1526.843, -1475.436),
    ],
    pd.Index(POWERS, name="power"),
    ["HMM", "SDO-HMM", "MULTI-HMM", "GBN-HMM"],
)


def _by_power(values: pd.DataFrame) -> pd.DataFrame:
    """Means and their standard errors, for each power and over all of them."""
    groups = values.groupby("power")
    means, errors = groups.mean(), groups.sem()
    means.loc["all"], errors.loc["all"] = means.mean(), np.sqrt((errors**2).sum(skipna=False)) / len(errors)
    return pd.concat({"mean": means, "standard_error": errors}, axis=1)


def _leads(scores: pd.DataFrame) -> pd.DataFrame:
    return scores.drop(columns=FULL_MODEL).rsub(scores[FULL_MODEL], axis=0)


def _cells(table: pd.DataFrame) -> str:
    return (table["mean"].map("{:.1f}".format) + table["standard_error"].map(" ({:.1f})".format)).to_string()


@dataclass(frozen=True)
class SyntheticStudy:
    scores: pd.DataFrame  # the held-out log likelihood, by power and sample, with a column per model
    regimes: pd.DataFrame  # the number that each model chose

    @property
    def means(self) -> pd.DataFrame:
        return _by_power(self.scores)

    @property
    def leads(self) -> pd.DataFrame:
        """The GBN-HMM's score less each other model's, paired by sample."""
        return _by_power(_leads(self.scores))

    def summary(self) -> str:
        chosen = self.regimes.apply(pd.Series.value_counts).fillna(0).astype(int).rename_axis("regimes")
        sections = {
            "Held-out log likelihood: mean (standard error)": _cells(self.means),
            f"The {FULL_MODEL}'s lead, paired by sample": _cells(self.leads),
            "The paper's means. Its samples differ, so only leads compare": PAPER.round(1),
            "The paper's leads": _leads(PAPER).round(1),
            "Samples by the number of regimes chosen": chosen,
        }
        return "\n\n".join(f"{title}\n{table}" for title, table in sections.items())


def synthetic_study(
    samples: int = 50,
    powers: Sequence[float] = POWERS,
    models: Mapping[str, Spec] = MODELS,
    *,
    rows: int = 1000,
    variables: int = 4,
    concentration: float = 1.0,
    seed: int = 0,
    **options: Any,
) -> SyntheticStudy:
    """Fit the first two thirds of `samples` samples for each power, and score the rest.

    `rows`, `variables` and `concentration` go to `synthetic_sample`, and `options` to `fit`.
    """
    if not (len(powers) and all(0 <= power <= 1 for power in powers) and concentration > 0):
        raise ValueError(
            f"powers must be from 0 to 1, and concentration above 0; got {powers} and {concentration}."
        )
    pairs = list(itertools.product(powers, range(check_count("samples", samples))))
    training = round(2 * check_count("rows", rows, least=3) / 3)
    frames, truth = [], []
    with on_host():
        for power, number in pairs:
            # A sample does not depend on which others are drawn.
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), round(1000 * power)), number)
            sample = synthetic_sample(key, power, rows, variables, concentration)
            frames.append(sample.to_frame())
            truth.append(
                np.asarray(filter_regimes(sample.model, sample.series).log_predictive)[training:].sum()
            )

    scores, chosen = {}, {}
    for name, spec in models.items():
        fits = fit_many([frame.iloc[:training] for frame in frames], spec, **options)
        scores[name] = [
            fit.log_predictive(frame).iloc[training:].sum() for fit, frame in zip(fits, frames, strict=True)
        ]
        chosen[name] = [fit.regimes for fit in fits]
    index = pd.MultiIndex.from_tuples(pairs, names=["power", "sample"])
    return SyntheticStudy(pd.DataFrame(scores | {TRUTH: truth}, index), pd.DataFrame(chosen, index))
