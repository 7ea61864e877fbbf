"""The file format: an .npz archive of named arrays, with a JSON header that says where each belongs."""

import dataclasses
import datetime
import hashlib
import inspect
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import jax
import numpy as np
import pandas as pd

from jaxregime.kernels.particles.bootstrap import BootstrapFilter
from jaxregime.kernels.particles.discrete import DiscreteFilter
from jaxregime.learn.devices import on_host
from jaxregime.parts.base import AbstractPart
from jaxregime.parts.emissions.from_numpyro import descendants
from jaxregime.parts.pooling import Pool
from jaxregime.parts.prior import Prior
from jaxregime.tables.columns import CategoricalColumn, ContinuousColumn
from jaxregime.tables.files import replacing
from jaxregime.tables.history import History
from jaxregime.tables.migrations import FORMAT_VERSION, migrate
from jaxregime.tables.schema import Schema
from jaxregime.tables.specs import Spec

_RECORDS = (
    Pool,
    Prior,
    Spec,
    Schema,
    CategoricalColumn,
    ContinuousColumn,
    History,
    DiscreteFilter,
    BootstrapFilter,
)

Loaded = TypeVar("Loaded")


def _class_named(name: str) -> type:
    """One of the package's or else, for a family of the user's own, the newest that Python knows."""
    found = [kind for kind in (*_RECORDS, *descendants(AbstractPart)) if kind.__name__ == name]
    if not found:
        raise NameError(
            f"The file holds a {name}, which is not part of jaxregime. Define or import it first."
        )
    return min(found, key=lambda kind: not _is_ours(kind))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("jaxregime.")


def _labels(index: pd.Index) -> Any:
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
        return index.asi8
    plain = isinstance(index.dtype, np.dtype) and index.dtype.kind != "O"
    return index.to_numpy() if plain else [None if x is pd.NA else x for x in index.tolist()]


def _index(labels: Any, dtype: str, name: Any) -> pd.Index:
    if dtype.startswith("period"):
        return pd.PeriodIndex.from_ordinals(labels, freq=pd.PeriodDtype(dtype).freq, name=name)
    return pd.Index(labels, dtype=dtype, name=name, tupleize_cols=False)


def _distribution(kind: str, arguments: Mapping[str, Any]) -> Any:
    from numpyro import distributions

    if not issubclass(law := vars(distributions)[kind], distributions.Distribution):
        raise TypeError(kind)
    with on_host():
        return law(**arguments)


def _arguments(prior: Any) -> tuple[str, dict[str, Any]]:
    """What makes a numpyro distribution, if numbers alone do."""
    if set(inspect.signature(type(prior)).parameters) - {"validate_args"} != set(prior.arg_constraints):
        raise TypeError(
            f"Cannot save a prior of the kind {type(prior).__name__}. Use a plain one, such as Normal."
        )
    return type(prior).__name__, {name: getattr(prior, name) for name in prior.arg_constraints}


def _describe(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON. Its arrays go into `arrays`, under names that start with `name`."""

    def within(part: Any, key: object) -> Any:
        return _describe(part, f"{name}.{key}", arrays)

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name] = np.asarray(value)
        return {"array": name}
    if isinstance(value, tuple | list | range):
        return [within(item, position) for position, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {"mapping": _describe(list(value.items()), name, arrays)}
    if isinstance(value, pd.DataFrame):
        cells = [_labels(pd.Index(column)) for _, column in value.items()]
        return {"frame": _describe((value.index, value.columns, cells), name, arrays)}
    if isinstance(value, pd.MultiIndex):
        return {"levels": _describe([value.get_level_values(n) for n in range(value.nlevels)], name, arrays)}
    if isinstance(value, pd.Index):
        return {"index": _describe((_labels(value), str(value.dtype), value.name), name, arrays)}
    if isinstance(value, pd.Interval):
        return {"interval": _describe((value.left, value.right, value.closed), name, arrays)}
    if isinstance(value, datetime.date):
        return {"timestamp" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
    if isinstance(value, (AbstractPart, *_RECORDS)):
        if _is_ours(_class_named(type(value).__name__)) != _is_ours(type(value)):
            raise TypeError(
                f"Cannot save your {type(value).__name__}, since jaxregime has one too. Rename it."
            )
        parts = {
            field.name: within(getattr(value, field.name), field.name) for field in dataclasses.fields(value)
        }
        return {"class": type(value).__name__, "fields": parts}
    if type(value).__module__.startswith("numpyro.distributions"):
        return {"distribution": _describe(_arguments(value), name, arrays)}
    raise TypeError(
        f"Cannot save {value!r} at {name}. Names and levels must be text, numbers, dates or intervals."
    )


def _rebuild(described: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match described:
        case list():
            return tuple(_rebuild(item, arrays) for item in described)
        case {"array": name}:
            return arrays[name]
        case {"mapping": items}:
            return dict(_rebuild(items, arrays))
        case {"frame": parts}:
            index, columns, cells = _rebuild(parts, arrays)
            return pd.DataFrame(dict(enumerate(cells)), index).set_axis(columns, axis=1)
        case {"levels": levels}:
            return pd.MultiIndex.from_arrays(_rebuild(levels, arrays))
        case {"index": parts}:
            return _index(*_rebuild(parts, arrays))
        case {"distribution": parts}:
            return _distribution(*_rebuild(parts, arrays))
        case {"interval": ends}:
            return pd.Interval(*_rebuild(ends, arrays))
        case {"timestamp": text}:
            return pd.Timestamp(text)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"class": name, "fields": parts}:
            # Constructors would convert the arrays to the caller's floating type.
            value: Any = object.__new__(_class_named(name))
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, _rebuild(parts[field.name], arrays))
            return value
        case dict():
            raise KeyError(", ".join(described))
    return described


def _entries(contents: Mapping[str, Any]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    described = {name: _describe(value, name, arrays) for name, value in contents.items()}
    header = json.dumps({"format": "jaxregime", "version": FORMAT_VERSION, "contents": described})
    return {"header": np.frombuffer(header.encode(), np.uint8), **arrays}


def digest(*contents: Any) -> str:
    """The same in any process for the same contents."""
    found = hashlib.sha256()
    for array in _entries({"contents": contents}).values():
        found.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return found.hexdigest()


def contents_of(result: Any) -> dict[str, Any]:
    """The fields of a `Fit`, or of what holds one."""
    return {name: vars(value) if name == "fit" else value for name, value in vars(result).items()}


def dump(contents: Mapping[str, Any], file: BinaryIO) -> None:
    np.savez_compressed(file, **_entries(contents))


def write(path: str | os.PathLike[str], contents: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        dump(contents, file)


def parse(file: BinaryIO, build: Callable[..., Loaded], source: object) -> Loaded:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if archive.zip is None or archive.zip.testzip() is not None:
                raise zipfile.BadZipFile
            header = json.loads(archive["header"].tobytes())
            if (version := header["version"]) <= FORMAT_VERSION:
                arrays = dict(archive)
                contents = migrate(header["contents"], version, arrays, _describe)
                return build(**{name: _rebuild(value, arrays) for name, value in contents.items()})
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{source} is damaged, or is not a model that jaxregime saved.") from error
    raise ValueError(
        f"{source} has format version {version}, from a newer jaxregime; "
        f"this one reads up to {FORMAT_VERSION}. Upgrade to open it."
    )


def read(path: str | os.PathLike[str], build: Callable[..., Loaded]) -> Loaded:
    with Path(path).open("rb") as file:
        return parse(file, build, path)
