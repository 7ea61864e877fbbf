"""A posterior distribution, with the user's labels."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import logsumexp

from jaxregime.learn.batches import run_all
from jaxregime.learn.devices import on_host
from jaxregime.model import forecasting, inference
from jaxregime.model.parameters import parameters, with_parameters
from jaxregime.model.paths import sample_paths
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.emissions.base import mixed_moments
from jaxregime.parts.series import Series, Units
from jaxregime.tables import future, saving
from jaxregime.tables.display import Report, Table, table
from jaxregime.tables.figures import forecast_figure
from jaxregime.tables.frames import forecast_frame, step_index
from jaxregime.tables.history import History
from jaxregime.tables.live import Live
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, Rows
from jaxregime.tables.specs import check_count

MOST_R_HAT = 1.01
FEWEST_EFFECTIVE_DRAWS = 400
MOST_EVIDENCE_ERROR = 0.5
OTHER = "other"  # the regimes of a draw that match none of the fit's
PREDICTIVE_DRAWS = 200
_QUANTILE_PATHS = 2**16
_MOST_SHOWN = 60


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What `posterior` returns. Regimes are numbered as in `fit`, from which the chains started."""

    fit: Fit
    sampler: str  # a description
    standardised: dict[str, np.ndarray]  # `draws`, for the columns as `fit.model` has them
    estimates: pd.DataFrame  # each number's mean, sd, quantiles, R-hat and effective sample size
    divergences: int
    regime_probabilities: pd.DataFrame  # smoothed: each row's, given all rows
    remaining_duration: pd.DataFrame  # smoothed: the mean and the quantiles of the rows that a spell has left
    segments: pd.DataFrame | None = None  # `change_points` and `segmentation`
    truncated: RegimeModel | None = None  # with an unknown number of regimes, the model that the draws fill
    history: History | None = None  # with method="smc"

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """Each parameter as [chain, draw, ...], in the user's units."""
        return in_users_units(self._template, self.fit.schema.units, self.standardised)

    @property
    def regime_count(self) -> pd.Series:
        """The probability of each number of regimes that hold at least 2% of the rows."""
        counts = pd.Series(np.ravel(self._counts), name="regimes")
        return counts.value_counts(normalize=True).sort_index().rename("probability")

    @property
    def change_points(self) -> pd.Series:
        """The probability that each row's regime differs from the one before. It looks ahead."""
        return self._segments["change_probability"]

    @property
    def segmentation(self) -> pd.Series:
        """The drawn path of regimes that agrees best with the others. It looks ahead."""
        return self._segments["regime"]

    def update(self, data: Data, *, progress: bool = True) -> "Posterior":
        """The posterior after the rows that come next. This one stays as it is. It needs method="smc"."""
        from jaxregime.tables.sequential import updated

        return updated(self, data, progress)

    @property
    def cautions(self) -> list[str]:
        """Reasons not to trust the draws."""
        r_hat, effective = self.estimates["r_hat"].fillna(np.inf), self.estimates["ess"].fillna(0)
        modes = [int(np.bincount(counts).argmax()) for counts in self._counts]
        error = 0.0 if self.history is None else self.history.standard_error
        longer = "warmup and draws" if self.history is None else "draws"
        found = {
            f"The chains' likeliest numbers of regimes differ: {modes}. Raise warmup and draws.": len(
                set(modes)
            )
            > 1,
            f"The log marginal likelihood has a standard error of {error:.2f}. Raise draws.": error
            > MOST_EVIDENCE_ERROR,
            f"The chains disagree: R-hat is {r_hat.max():.3f} for {r_hat.idxmax()}, and should be "
            f"at most {MOST_R_HAT}. Raise {longer}, or try fewer regimes.": r_hat.max() > MOST_R_HAT,
            f"The draws of {effective.idxmin()} are worth {effective.min():.0f} independent ones, and "
            f"should be worth {FEWEST_EFFECTIVE_DRAWS}. Raise draws.": effective.min()
            < FEWEST_EFFECTIVE_DRAWS,
            f"{self.divergences} draws diverged, so part of the posterior may be missed. "
            "Try fewer regimes or firmer priors.": self.divergences > 0,
        }
        return [text for text, applies in found.items() if applies]

    def summary(self) -> str:
        return self._report().as_text()

    def _repr_html_(self) -> str:
        return self._report().as_html()

    def _report(self) -> Report:
        rows, last = self.regime_probabilities, self.remaining_duration.iloc[-1]
        head = [
            f"Posterior: {self.fit.spec.name} with {self.fit.regimes} "
            f"regime{'s' * (self.fit.regimes > 1)} on {len(rows):,} rows",
            self.sampler,
            *([str(self.history).capitalize()] if self.history else []),
        ]
        counts = ", ".join(
            f"{count} with probability {share:.3f}" for count, share in self.regime_count.items()
        )
        formats = {"r_hat": "{:.3f}".format, "ess": "{:.0f}".format}
        today = ", ".join(f"regime {regime} {share:.3f}" for regime, share in rows.iloc[-1].items())
        sections: dict[str, str | Table | None] = {
            "Regimes that hold 2% of the rows": counts if self.truncated else None,
            "Parameters": table(self.estimates, "{:.4g}", formatters=formats, max_rows=_MOST_SHOWN),
            "At the last row": f"{today}\nRows that its spell has left: median {last['50%']:.0f}, "
            f"80% between {last['10%']:.0f} and {last['90%']:.0f}\n"
            "regime_probabilities and remaining_duration are smoothed: earlier rows look ahead.",
            "Cautions": "\n".join(self.cautions),
        }
        return Report("\n".join(head), sections)

    def __repr__(self) -> str:
        return f"<Posterior: {self.fit.spec.name}, {self.fit.regimes} regimes; {self.sampler}>"

    def forecast(
        self,
        data: Data,
        steps: int = 1,
        draws: int = PREDICTIVE_DRAWS,
        *,
        quantiles: Sequence[float] = (),
        covariates: Data = None,
    ) -> pd.DataFrame:
        """`Fit.forecast`, averaged over this many draws of the parameters. Quantiles are simulated."""
        schema, levels = self.fit.schema, forecasting.check_quantiles(quantiles)
        rows = schema.arrange(data)
        ahead: dict[str, Any] = {"steps": steps, "origins": rows.ends}
        ahead["covariates"] = future.future_of(schema, self.fit.parameters, rows, steps, covariates)
        each = self._over_draws(
            lambda model, series, _: forecasting.forecast(model, series, **ahead), rows, draws
        )
        if np.isnan(each.regimes).any():
            self.fit.filter(data)  # names the row
        mixed, count = jax.tree.map(lambda x: x.mean(axis=0), each), len(each.regimes)
        if each.means is not None:
            with on_host():
                circular = forecasting.marginals_of(self.fit.parameters).circular
                mix = partial(mixed_moments, jnp.full(count, 1 / count), circular=circular)
                means, variances = jax.device_get(jax.vmap(jax.vmap(mix, 1), 1)(each.means, each.variances))
            mixed = mixed._replace(means=means, variances=variances)
        if each.means is not None and len(levels):
            paths = future.check_draws(steps, -(-_QUANTILE_PATHS // count), count * len(rows.ends))

            def draw(model: RegimeModel, series: Series, number: int) -> jax.Array:
                return sample_paths(model, series, jax.random.key(number), draws=paths, **ahead).values

            found = np.quantile(
                self._over_draws(draw, rows, draws), levels, axis=(0, 3), method="inverted_cdf"
            )
            error = max(mixed.standard_error, _QUANTILE_PATHS**-0.5)
            mixed = mixed._replace(quantiles=np.moveaxis(found, 0, 2), standard_error=error)
        labels = self.regime_probabilities.columns
        mixed = mixed._replace(regimes=np.add.reduceat(mixed.regimes, np.arange(len(labels)), axis=-1))
        return forecast_frame(schema, step_index(rows.series_names, steps), mixed, quantiles, labels)

    def filter(self, data: Data, draws: int = PREDICTIVE_DRAWS) -> pd.DataFrame:
        """`Fit.filter`, averaged over draws. New rows do not update the parameters."""
        rows, labels = self.fit.schema.arrange(data), self.regime_probabilities.columns
        scores, each = self._over_draws(lambda *given: inference.filter_regimes(*given[:2])[1:], rows, draws)
        rows.refuse_impossible(~np.isfinite(scores).all(axis=0))
        mean = np.add.reduceat(each.mean(axis=0), np.arange(len(labels)), axis=-1)
        return pd.DataFrame(mean[: len(rows.first)], rows.frame.index, labels)

    def log_predictive(self, data: Data, draws: int = PREDICTIVE_DRAWS) -> pd.Series:
        """log p(row | earlier rows), averaged over draws. New rows do not update the parameters."""
        rows = self.fit.schema.arrange(data)
        each = self._over_draws(
            lambda *given: inference.filter_regimes(*given[:2]).log_predictive, rows, draws
        )
        scores = logsumexp(each[:, : len(rows.first)], axis=0) - np.log(len(each))
        return pd.Series(scores, rows.frame.index, name="log_predictive")

    def plot(self, data: Data, truth: pd.DataFrame | None = None) -> Any:
        """A matplotlib figure of the remaining duration and the regime, over the sampled data's columns.

        `truth` has the columns `regime` and `remaining`. It needs the `plots` extra.
        """
        from jaxregime.plots.series import three_panels

        frame = self.fit.schema.arrange(data).frame
        if len(frame) != len(self.regime_probabilities):
            raise ValueError(
                f"The posterior is of {len(self.regime_probabilities):,} rows; got {len(frame):,}."
            )
        numbers = frame[[column.name for column in self.fit.schema.continuous]].astype(float)
        return three_panels(numbers, self.regime_probabilities, self.remaining_duration, truth)

    def plot_forecast(self, data: Data, steps: int = 20, *, covariates: Data = None) -> Any:
        """A matplotlib figure of the last rows of one series, and the fan of `forecast`."""
        return forecast_figure(self, self.fit.schema, data, steps, covariates)

    def to_arviz(self) -> Any:
        """The draws as arviz holds them. It needs the `arviz` extra."""
        import arviz

        if int(arviz.__version__.split(".")[0]) < 1:
            return arviz.from_dict(posterior=self.draws)
        return arviz.from_dict({"posterior": self.draws})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the posterior to exactly this path. An interrupted save leaves the old file whole."""
        saving.write(path, saving.contents_of(self))

    @property
    def _template(self) -> RegimeModel:
        return self.truncated or self.fit.parameters

    @property
    def _counts(self) -> np.ndarray:
        return self.standardised.get("regime_count", np.full((1, 1), self.fit.regimes))

    @property
    def _segments(self) -> pd.DataFrame:
        if self.segments is None:
            raise ValueError(
                "This posterior was saved without change points or a segmentation. Sample it again."
            )
        return self.segments

    def _over_draws(self, function: Callable[[RegimeModel, Series, int], Any], rows: Rows, draws: int) -> Any:
        flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in self.standardised.items()}
        total = len(next(iter(flat.values())))
        spread = np.linspace(0, total - 1, min(check_count("draws", draws), total)).astype(int)
        with on_host():
            template = self._template
            series = jax.device_put(self.fit.schema.encode(rows, template))
            models = [
                (with_parameters(template, {name: x[i] for name, x in flat.items()}), i) for i in spread
            ]
            return jax.tree.map(
                lambda *x: np.stack(x),
                *run_all(lambda model, number: function(model, series, number), models),
            )


@jax.jit
def _converted(template: RegimeModel, units: Units, draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return jax.vmap(jax.vmap(lambda values: parameters(with_parameters(template, values).in_units(units))))(
        draws
    )


def in_users_units(
    template: RegimeModel, units: Units, draws: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The template's parameters first. Anything else that was drawn has no units."""
    with on_host():
        own = {name: draws[name] for name in parameters(template)}
        return {name: np.array(x) for name, x in (own | draws | _converted(template, units, own)).items()}


def _rebuild(**contents: Any) -> Fit | Posterior | Live:
    if "fit" not in contents:
        return Fit(**contents)
    return (Live.from_saved if "state" in contents else Posterior)(Fit(**contents.pop("fit")), **contents)


def load(path: str | os.PathLike[str]) -> Any:
    """Open a `Fit`, a `Posterior` or a `Live` filter that `save` wrote."""
    return saving.read(path, _rebuild)
