"""The one start of a fit that goes on from an earlier fit, or from given values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxregime.learn.restarts import Settings
from jaxregime.learn.starts import forbids_moves, rough_start
from jaxregime.model.regime_model import RegimeModel
from jaxregime.parts.initial import FreeStart
from jaxregime.parts.supports import imposed
from jaxregime.tables.candidates import Candidate
from jaxregime.tables.columns import CategoricalColumn
from jaxregime.tables.given import GRAPHS, by_parameter, with_graphs, with_values
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Rows
from jaxregime.tables.schema import Schema

Start = Fit | Mapping[str, Any]


def with_given(model: RegimeModel, schema: Schema, params: Mapping[str, Any]) -> RegimeModel:
    if GRAPHS in params:
        model = with_graphs(model, params[GRAPHS])
    values = by_parameter(model, {name: value for name, value in params.items() if name != GRAPHS})
    return jax.device_get(imposed(with_values(model, values, schema.units), model))


def _layout(model: RegimeModel, schema: Schema) -> tuple:
    """What two models must share for one's numbers to serve the other. Cuts may have moved."""
    leaves, structure = jax.tree.flatten((model.transition, model.emission, model.duration))
    columns = [
        (
            c.name,
            (c.levels if c.cuts is None else len(c.cuts)) if isinstance(c, CategoricalColumn) else c.family,
        )
        for c in (*schema.columns, *schema.given)
    ]
    return (
        structure,
        list(map(np.shape, leaves)),
        columns,
        (model.transition.probs > 0).tolist(),
        str(model.z_level),
    )


def _from_fit(earlier: Fit, candidate: Candidate, rows: Rows, settings: Settings) -> RegimeModel:
    _, spec, schema, (blank, series, *_) = candidate
    rules = [(each.required, each.forbidden) for each in (spec, earlier.spec)]
    if _layout(earlier.parameters, earlier.schema) == _layout(blank, schema) and rules[0] == rules[1]:
        old = earlier.parameters.in_units(earlier.schema.units).in_units(schema.units.inverse)
        initial = (
            old.initial
            if isinstance(old.initial, FreeStart) and isinstance(blank.initial, FreeStart)
            else blank.initial
        )
        start = old.replace(initial=initial, fixed=blank.fixed, tied=blank.tied)
        return imposed(start, blank) if blank.fixed or blank.tied else start
    # Another kind of model begins from the earlier one's regimes.
    frame = rows.frame if earlier.schema.sequence is None else rows.frame.reset_index(level=0)
    known = np.full(len(series.valid), -1, np.int32)
    known[: len(frame)] = earlier.viterbi(frame)
    return rough_start(
        blank,
        dataclasses.replace(series, known=jax.numpy.asarray(known)),
        jax.random.key(settings.seed),
        0,
        settings.prior,
        False,
    )


def starting_from(start: Start, candidate: Candidate, rows: Rows, settings: Settings) -> Candidate:
    blank, series = candidate.problem[:2]
    if isinstance(start, Fit):
        model = _from_fit(start, candidate, rows, settings)
    else:
        rough = rough_start(
            blank, series, jax.random.key(settings.seed), 0, settings.prior, forbids_moves(blank)
        )
        model = with_given(rough, candidate.schema, start)
    return candidate._replace(problem=candidate.problem._replace(blank=jax.device_get(model), is_start=True))
