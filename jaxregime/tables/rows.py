"""A user's data in the order that a model reads it: series by series, oldest row first."""

import contextlib
import datetime
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

Data = Any  # a DataFrame, a Series or an array

_ISO_DATE = re.compile(r"\d{4}-\d{2}(-\d{2}([ T].*)?)?")
_OTHER_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|.*\b[A-Z][a-z]{2,8}\b.*\b(19|20)\d\d")


def show(label: Any) -> str:
    """A label as a user would write it."""
    if isinstance(label, tuple):
        return f"({', '.join(map(show, label))})"
    if isinstance(label, pd.Timestamp):
        return str(label.date() if label == label.normalize() else label)
    return repr(label) if isinstance(label, str) else str(label)


@contextlib.contextmanager
def naming(source: str | None) -> Iterator[None]:
    """Make an error say which of several sources of data it is about."""
    try:
        yield
    except ValueError as error:
        if source is None:
            raise
        raise ValueError(f"{source}: {error}") from error


@dataclass(frozen=True)
class Rows:
    frame: pd.DataFrame  # without the sequence column; its index labels the results
    first: np.ndarray  # rows at which a series starts
    series_names: pd.Index | None
    dates: pd.Index | None = None
    _columns: dict[Hashable, pd.Series] = field(default_factory=dict, init=False, repr=False)

    def column(self, name: Hashable) -> pd.Series:
        """It is kept, since pandas takes longer to hand one out than a short one takes to check."""
        if name not in self._columns:
            self._columns[name] = self.frame[name]
        return self._columns[name]

    @property
    def ends(self) -> np.ndarray:
        """The last row of each series."""
        return np.flatnonzero(np.roll(self.first, -1))

    def instant(self, row: int) -> pd.Timestamp | None:
        """The row's date, in a form that compares with any other."""
        if self.dates is None:
            return None
        date = self.dates[row]
        date = date.to_timestamp() if isinstance(date, pd.Period) else date
        return date if date.tz is None else date.tz_convert(None)

    def describe(self, row: int) -> str:
        return f"row {show(self.frame.index[row])}"

    def refuse(self, name: Hashable, wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            cell = show(self.frame[name].iloc[row])
            raise ValueError(f"Column {show(name)} holds {cell} at {self.describe(row)}, {cause}.")

    def refuse_impossible(self, impossible: np.ndarray) -> None:
        if impossible.any():
            row = self.describe(int(impossible.argmax()))
            raise ValueError(f"The model gives {row} a probability of zero, so it has no regime.")


def as_rows(data: Data, names: Sequence[Hashable]) -> Data:
    """Data as they are, or a table for one row that came as a number, a list, a mapping or a Series."""
    if isinstance(data, pd.Series) and set(names) <= set(data.index[: 2**16]) and data.name not in names:
        return pd.DataFrame([data.to_dict()], [data.name])
    if isinstance(data, Mapping):
        return pd.DataFrame([data])
    if np.ndim(data) == 0 or (np.shape(data) == (len(names),) and not isinstance(data, pd.Series)):
        is_float = isinstance(data, float | np.ndarray) and np.asarray(data).dtype.kind == "f"
        return np.asanyarray(data, None if is_float else object).reshape(1, -1)  # objects are slow to check
    return data


def _as_frame(data: Data, names: Sequence[Hashable] | None) -> pd.DataFrame:
    """Data without column names take `names` by position."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        if data.name is not None:
            return data.to_frame()
        frame = data.to_frame()
    else:
        array = np.ma.filled(data.astype(float), np.nan) if np.ma.isMaskedArray(data) else np.asarray(data)
        if array.dtype.kind == "U":  # NumPy would turn numbers and gaps among text into text
            array = np.asarray(data, dtype=object)
        if array.ndim not in (1, 2):
            raise ValueError(
                f"Expected a DataFrame, a Series or an array of rows; "
                f"got {type(data).__name__} of shape {array.shape}."
            )
        frame = pd.DataFrame(array, copy=False)
    if names is None:
        return frame
    if frame.shape[1] != len(names):
        raise ValueError(
            f"The model has the columns {show(tuple(names))}; the data have {frame.shape[1]} without names."
        )
    return frame.set_axis(list(names), axis=1)


def _as_dates(labels: pd.Index | pd.Series, where: str) -> pd.Index | None:
    """The labels as something to sort by, if they are dates."""
    if labels.dtype.kind == "M" or isinstance(labels.dtype, pd.PeriodDtype):
        return pd.Index(labels)
    if labels.dtype.kind != "O" or isinstance(labels.dtype, pd.CategoricalDtype):
        return None
    example = next((label for label in labels if not pd.isna(label)), None)
    if isinstance(example, datetime.date) or (isinstance(example, str) and _ISO_DATE.fullmatch(example)):
        dates = pd.Index(pd.to_datetime(labels, format="ISO8601", errors="coerce", utc=True))
        if (unread := dates.isna() & np.asarray(pd.notna(labels))).any():
            position = unread.argmax()
            label = np.asarray(labels)[position]
            raise ValueError(f"{where} holds dates, but {label!r} at position {position} is not one.")
        return dates
    if isinstance(example, str) and _OTHER_DATE.fullmatch(example):
        raise ValueError(
            f"{where} holds dates as text, such as {example!r}, so the order of rows is unknown. "
            "Convert them with pandas.to_datetime, giving their format."
        )
    return None


def _dated(frame: pd.DataFrame, names: Sequence[Hashable] | None) -> tuple[pd.DataFrame, pd.Index | None]:
    """The dates of the rows, from the index or else from a column, which then becomes the index."""
    for level in range(frame.index.nlevels):
        if (dates := _as_dates(frame.index.get_level_values(level), "The index")) is not None:
            return frame, dates
    for name, dtype in zip(frame.columns, frame.dtypes.to_numpy(), strict=True):
        candidate = dtype.kind in "MO" and name not in (names or ())
        if candidate and (dates := _as_dates(frame[name], f"Column {show(name)}")) is not None:
            return frame.set_index(name), dates
    return frame, None


def by_date(frame: pd.DataFrame) -> pd.DataFrame:
    """Indexed by its dates, if it has any, and then oldest row first."""
    frame, dates = _dated(frame, None)
    return frame if dates is None else frame.set_axis(dates).sort_index(kind="stable")


def find_column(columns: Iterable[Hashable], name: Hashable) -> Hashable | None:
    """The column of that name or, failing that, the only one that differs from it just in letter case."""
    if name in (columns := list(columns)):
        return name
    alike = [each for each in columns if str(each).casefold() == str(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def _split_off(frame: pd.DataFrame, sequence: Hashable) -> tuple[pd.DataFrame, pd.Index]:
    if sequence in frame.columns:
        owners, frame = pd.Index(frame[sequence]), frame.drop(columns=[sequence])
    elif sequence in frame.index.names:
        owners = frame.index.get_level_values(sequence)
        frame = frame.reset_index(level=sequence, drop=True)
    else:
        raise ValueError(f"The data have no column {show(sequence)}, which should separate the series.")
    if owners.hasnans:
        raise ValueError(
            f"Column {show(sequence)} names no series at row {show(frame.index[owners.isna().argmax()])}."
        )
    return frame, owners


def arrange(data: Data, sequence: Hashable | None = None, names: Sequence[Hashable] | None = None) -> Rows:
    """Rows without dates keep their order. `names` are the columns of a fitted model."""
    frame = _as_frame(data, names if sequence is None else None)
    if not len(frame):
        raise ValueError("The data have no rows.")
    if frame.columns.has_duplicates:
        raise ValueError(
            f"More than one column is named {show(frame.columns[frame.columns.duplicated()][0])}."
        )
    owner, series_names = np.zeros(len(frame), np.int8), None
    if sequence is not None:
        frame, owners = _split_off(frame, sequence)
        owner, series_names = owners.factorize()
        series_names = series_names.rename(sequence)
    frame, dates = _dated(frame, names)
    if dates is not None and dates.hasnans:
        raise ValueError(f"The row at position {dates.isna().argmax()} has no date.")
    if sequence is not None:
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
        frame = frame.set_axis(pd.MultiIndex.from_arrays([owners, *levels]))

    if sequence is not None or not (dates is None or (dates.is_monotonic_increasing and dates.is_unique)):
        time = np.arange(len(frame)) if dates is None else dates.asi8
        order = np.lexsort((time, owner))
        frame, owner, dates = frame.iloc[order], owner[order], None if dates is None else dates[order]
        if (repeated := (np.diff(time[order]) == 0) & (np.diff(owner) == 0)).any():
            raise ValueError(
                f"The date {show(frame.index[repeated.argmax()])} occurs more than once. "
                "If the rows belong to several series, name the column that separates them with sequence=."
            )
    return Rows(frame, np.concatenate([[True], owner[1:] != owner[:-1]]), series_names, dates)
