"""The posterior of a model whose number of regimes is unknown."""

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np

from jaxregime.bayes import hdp, review
from jaxregime.bayes.hdp_chains import COUNT, HDPChains, is_used, match_to
from jaxregime.bayes.runs import Draws
from jaxregime.learn.ordering import regime_order
from jaxregime.model.parameters import parameters, with_parameters
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.series import Series
from jaxregime.tables import draws
from jaxregime.tables.candidates import Candidate, list_candidates
from jaxregime.tables.finishing import given_fit
from jaxregime.tables.posterior import Posterior
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Rows
from jaxregime.tables.running import Settings, sample
from jaxregime.tables.specs import Spec
from jaxregime.tables.templates import blank_model


def _used_regimes(path: np.ndarray, series: Series) -> np.ndarray:
    """The path with its regimes in a fit's order, and -1 in place of those that do not count."""
    members = (path[:, None] == np.arange(path.max() + 1)) & series.valid[:, None]
    members = members[:, is_used(members.sum(axis=0))]
    return np.where(members.any(axis=1), members[:, regime_order(series, 1.0 * members)].argmax(axis=1), -1)


def _orders(found: Draws, typical: np.ndarray, series: Series, size: int) -> tuple[np.ndarray, int]:
    """Matched to the chain whose last typical draw agrees best with all draws; and that one's count."""
    paths = [own[kept][-1] for own, kept in zip(found.regimes, typical, strict=True) if kept.any()]
    references = [_used_regimes(np.asarray(path), series) for path in paths[:4]]
    matches = [
        match_to(path, np.asarray(series.valid), np.asarray(found.signature), size) for path in references
    ]
    best = int(np.argmax([agreement for _, agreement in matches]))
    return matches[best][0], int(references[best].max()) + 1


def _mean_fit(candidate: Candidate, matched: dict[str, np.ndarray], typical: np.ndarray) -> Fit:
    means = {name: x[typical].mean(axis=0) for name, x in matched.items()}
    moves = means["transition_probs"] if len(means["transition_probs"]) > 1 else np.ones((1, 1))
    means["transition_probs"] = moves / moves.sum(axis=1, keepdims=True)
    return given_fit(candidate, with_parameters(candidate.problem.blank, means))


def unknown_posterior(rows: Rows, spec: Spec, sequence: Hashable | None, settings: Settings) -> Posterior:
    def with_count(count: int, initial: str = "uniform") -> Spec:
        return dataclasses.replace(spec, regimes=(count,), initial=initial)  # type: ignore[arg-type]

    def blank(count: int) -> RegimeModel:
        return blank_model(with_count(count, "free"), schema, count, rows=len(rows.first), many_series=True)

    [(_, _, schema, problem)] = list_candidates(rows, [with_count(1)], sequence)
    series, stride = problem.series, draws.path_stride(settings.chains * settings.draws, len(rows.first))
    found, (size, _) = sample(
        HDPChains(blank, jax.device_put(series), settings.warmup), settings, stride, series, spec
    )

    values = {name: np.asarray(x) for name, x in found.parameters.items()}
    counts, template = values[COUNT], blank(size)
    distance = np.abs(counts - np.bincount(counts.ravel()).argmax())[:, ::stride]
    orders, count = _orders(found, typical := distance == distance.min(), series, size)
    own = {name: values[name] for name in parameters(template)}
    ordered, matched = (
        jax.device_get(review.reordered(template, own, x)) for x in (orders, orders[..., :count])
    )
    fit = _mean_fit(list_candidates(rows, [with_count(count)], sequence)[0], matched, counts == count)

    shown = hdp.Concentrations._fields[: 3 if spec.duration is None else 2]
    names, numbers = draws.free_numbers(fit, matched)
    name = "Gibbs for the sticky HDP-HMM" if spec.duration is None else "Gibbs for the HDP-HSMM"
    return Posterior(
        fit=fit,
        sampler=draws.describe(f"{name} of up to {size} regimes", None, settings.chains, settings.draws),
        standardised=ordered | {name: values[name] for name in (*shown, COUNT)},
        estimates=draws.estimates([*names, *shown], np.dstack([numbers, *(values[name] for name in shown)])),
        divergences=0,
        truncated=template,
        **draws.by_row(rows, count, found.regimes, found.remaining, orders[:, ::stride], typical),  # type: ignore[arg-type]
    )
