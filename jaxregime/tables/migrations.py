"""From the header of an older saved file to the present format's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxregime.parts.pooling import Pool

# Renaming, adding or removing a field of a part or a record is a new version, and needs a migration.
FORMAT_VERSION = 4
# By version: the fields that it added, and what they are in an older file.
_ADDED_FIELDS: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "RegimeModel": {"duration": None},
        "Prior": {"duration": 1.0},
        "Spec": {"duration": None, "censored": True},
    },
    3: {"Prior": {"pooling": 0.0}, "DrivenTransition": {"training_term": None}},
    4: {
        "RegimeModel": {"fixed": None, "tied": None},
        **{
            law: {"hazard_slopes": None}
            for law in ("Geometric", "Poisson", "NegativeBinomial", "DurationTable")
        },
        "Spec": {
            **{"lags": 0, "mean_adjusted": False, "regressors": [], "covariates": [], "components": 2},
            **{"tied": [], "fixed": None, "allowed": None, "known": None},
        },
        "Schema": {"given": [], "known": None},
        "ContinuousColumn": {"own_law": None},
    },
}


def _named_items(described: dict[str, Any]) -> list[list]:
    return [item for item in described.get("mapping", []) if isinstance(item[0], str)]


def _rows_of(occupancy: dict[str, str], arrays: dict[str, np.ndarray]) -> int:
    return round(arrays[occupancy["array"]].sum())


def migrate(described: Any, version: int, arrays: dict[str, np.ndarray], describe: Callable[..., Any]) -> Any:
    """A header's contents, from that format version to the present one. `describe` adds a value."""
    if isinstance(described, list):
        return [migrate(item, version, arrays, describe) for item in described]
    if not isinstance(described, dict):
        return described
    described = {key: migrate(value, version, arrays, describe) for key, value in described.items()}
    if version == 1 and list(described) == ["table"]:  # a mapping from name to cells, with the index first
        (name, labels), *columns = described["table"]["mapping"]
        names, cells = map(list, zip(*columns, strict=True))
        return {"frame": [{"index": [labels, "int64", name]}, {"index": [names, "str", None]}, cells]}
    if version < 3 and described.get("class") == "DrivenTransition":
        fields = described["fields"]
        name = fields["probs"]["array"]
        fields["column"] = describe(np.array(fields["column"], np.int32), f"{name}.column", arrays)
        fields["pool"] = describe(Pool.blank(arrays[name]), f"{name}.pool", arrays)
    if version < 4 and "occupancy" in described:
        described["scored_rows"] = _rows_of(described["occupancy"], arrays)
    if version < 4 and {"occupancy", "parameters"} <= (inner := dict(_named_items(described))).keys():
        described["mapping"].append(["scored_rows", _rows_of(inner["occupancy"], arrays)])
    for later in range(version + 1, FORMAT_VERSION + 1):
        if added := _ADDED_FIELDS[later].get(described.get("class", "")):
            described["fields"] |= added
    return described
