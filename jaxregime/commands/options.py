"""From the words of a command to columns, a spec and a fit."""

import dataclasses
import enum
import re
from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd

import jaxregime as jxr
from jaxregime.commands.output import tell
from jaxregime.studies.indicators import INDICATOR_CUTS
from jaxregime.studies.preparing import CHANGE, RETURN, Prepared, column_named, derived, prepare_columns
from jaxregime.tables import specs
from jaxregime.tables.rows import find_column


class Model(enum.StrEnum):
    HMM = "hmm"
    HSMM = "hsmm"
    SDO_HMM = "sdo-hmm"
    MULTI_HMM = "multi-hmm"
    GBN_HMM = "gbn-hmm"


def _regimes(text: str) -> specs.Regimes:
    if text.lower() == specs.UNKNOWN:
        return "unknown"
    if not (found := re.fullmatch(r"(\d{1,9})(?:\s*(?:-|\.\.|:)\s*(\d{1,9}))?", text.strip())):
        raise ValueError(f"--regimes takes a number, a range such as 1-4, or 'unknown'; got {text!r}.")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _listed(table: pd.DataFrame, given: Sequence[str]) -> list[Hashable]:
    """Commas part names, unless they belong to one."""
    parts = [[text] if find_column(table.columns, text) is not None else text.split(",") for text in given]
    return [column_named(table, name.strip()) for names in parts for name in names]


def choose_columns(
    table: pd.DataFrame,
    columns: Sequence[str],
    returns: Sequence[str],
    indicators: str | None,
    z: str | None,
    sequence: str | None,
) -> tuple[Prepared, Hashable | None, dict[Hashable, Any]]:
    """The columns, the one that `z` means, and the cuts of any indicators."""
    price = None if indicators is None else column_named(table, indicators)
    cuts: dict[Hashable, Any] = {
        derived(str(kind), price): rule for kind, rule in INDICATOR_CUTS.items() if indicators
    }
    names = [*_listed(table, columns), *(derived(RETURN, name) for name in _listed(table, returns)), *cuts]
    in_table = None if z is None else find_column(table.columns, z)
    owner = None if sequence is None else column_named(table, sequence)
    prepared = prepare_columns(table, names, owner, [] if in_table is None else [in_table])
    if z is None or (z == specs.AUTO and in_table is None):
        return prepared, z, cuts
    meant = [z, derived(z, price), derived(RETURN, z), derived(CHANGE, z)]
    found = next(
        (name for each in meant if (name := find_column(prepared.frame.columns, each)) is not None), z
    )
    return prepared, column_named(prepared.frame, found), cuts


def make_spec(model: Model | None, regimes: str, z: Hashable | None, **options: Any) -> specs.Spec:
    """By default the HMM or, with a Z, the SDO-HMM."""
    counts, model = _regimes(regimes), model or (Model.HMM if z is None else Model.SDO_HMM)
    match model:
        case Model.HSMM:
            return specs.hsmm(counts, z=z, **options)
        case Model.SDO_HMM | Model.GBN_HMM:
            build = specs.sdo_hmm if model == Model.SDO_HMM else specs.gbn_hmm
            return build(counts, specs.AUTO if z is None else z, **options)
    if z is not None:
        raise ValueError(f"The {model} has no Z. Leave out --z, or use sdo-hmm, gbn-hmm or hsmm.")
    return (specs.hmm if model == Model.HMM else specs.multi_hmm)(counts, **options)


def fit_as_asked(
    frame: pd.DataFrame, spec: specs.Spec, wants_several: bool, bayesian: bool, **options: Any
) -> Any:
    """Someone who gave no number came to see regimes, and is told if one would do as well."""
    found = None if bayesian and not wants_several else jxr.fit(frame, spec, **options)
    if found is not None and wants_several and found.regimes == 1:
        tell("Caution: one regime predicts held-out rows about as well as several, so these are tentative.")
        spec, found = dataclasses.replace(spec, regimes=spec.regimes[1:]), None
    return jxr.posterior(frame, spec, **options) if bayesian else found or jxr.fit(frame, spec, **options)
