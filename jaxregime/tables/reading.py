"""A table in a file, as people and data vendors save it."""

import collections
import csv
import datetime
import io
import itertools
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from jaxregime.tables.rows import by_date, naming
from jaxregime.tables.spellings import parse_dates, parse_numbers

MOST_BYTES = 2**30  # also once unpacked
MOST_COLUMNS = 10_000
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_SEPARATORS = "\t;|,"  # commas last, since they may be decimal marks
_SAMPLE_CHARACTERS = 50_000
_SAMPLE_LINES = 1000
_MISSING = {  # in any letter case
    "".join(letters)
    for word in ("", ".", "-", "na", "n/a", "#n/a", "nan", "null")
    for letters in itertools.product(*zip(word, word.upper(), strict=True))
}

# The cells of each line that has any, by its number. The garbage collector would keep visiting lists.
Lines = dict[int, tuple[str, ...]]


def _split(text: str, separator: str) -> Lines:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return {reader.line_num: cells for row in reader if any(cells := tuple(map(str.strip, row)))}  # noqa: B035


def _usual_width(lines: Lines) -> tuple[int, int]:
    """The commonest number of cells, and how many lines have it."""
    return max(
        collections.Counter(map(len, lines.values())).items(), key=lambda item: item[::-1], default=(0, 0)
    )


def _separator(text: str) -> str:
    def agreement(separator: str) -> int:
        width, count = _usual_width(_split(text[:_SAMPLE_CHARACTERS], separator))
        return count * (width > 1)

    return max(_SEPARATORS, key=agreement)


def _header(lines: Lines) -> int:
    """Its line. Titles above it fill few cells."""
    width, _ = _usual_width(lines)
    _check_size(columns=width)
    # The first cell of a header may be empty.
    filled = {number: 1 + sum(map(bool, row[1:width])) for number, row in lines.items()}
    most = max(filled.values(), default=0)
    headers = (number for number, count in filled.items() if 2 * count > most and len(lines[number]) >= most)
    if (top := next(headers, None)) is None or top == max(lines):
        raise ValueError("There are no rows under a header.")
    names = lines[top]
    numbered = [name for name in names if name] == [str(n) for n in range(sum(map(bool, names)))]
    if not numbered and not any(map(str.isalpha, "".join(names))):
        raise ValueError(f"Line {top} holds data where the header should be. Add a line of column names.")
    return top


def _cells(lines: Lines) -> pd.DataFrame:
    """Text under the header, indexed by line."""
    names = lines[top := _header(dict(itertools.islice(lines.items(), _SAMPLE_LINES)))]
    body = {number: row for number, row in lines.items() if number > top and row != names}
    for number, row in body.items():
        if len(row) > len(names) and any(row[len(names) :]):
            raise ValueError(f"Line {number} has {len(row)} cells, and the header has {len(names)}.")
    cells = pd.DataFrame([row[: len(names)] for row in body.values()], list(body), dtype=object)
    cells = cells.reindex(columns=range(len(names))).fillna("").set_axis(list(names), axis=1)
    if cells.iloc[:2, 0].str.lower().tolist() == [
        "ticker",
        "date",
    ]:  # yfinance heads the dates two lines lower
        tickers = cells.iloc[0, 1:].tolist()
        names = tuple(
            f"{ticker} {name}" if len(set(tickers)) > 1 else name
            for ticker, name in zip(tickers, names[1:], strict=True)
        )
        cells = cells.iloc[2:].set_axis(["Date", *names], axis=1)
    cells = cells.loc[:, (cells.columns != "") | (cells.to_numpy() != "").any(axis=0)]
    if cells.columns.has_duplicates:
        raise ValueError(f"More than one column is named {cells.columns[cells.columns.duplicated()][0]!r}.")
    return cells.mask(cells.isin(_MISSING))


def _typed(cells: pd.DataFrame, separator: str) -> pd.DataFrame:
    for name, column in cells.items():
        if (dates := parse_dates(column)) is not None:
            table = parse_numbers(cells.drop(columns=name), separator)
            return table.set_axis(pd.DatetimeIndex(dates, name=name or None)).sort_index(kind="stable")
    return parse_numbers(cells, separator).reset_index(drop=True)


def _check_size(size: int = 0, columns: int = 0) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"The table is past the limit of {MOST_BYTES:,} bytes.")
    if columns > MOST_COLUMNS:
        raise ValueError(f"The table has {columns:,} columns; the limit is {MOST_COLUMNS:,}.")


def _read_text(path: Path) -> pd.DataFrame:
    try:
        text = path.read_text(encoding="utf-8-sig")
        separator = _separator(text)
        return _typed(_cells(_split(text, separator)), separator)
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"The file is not a table in UTF-8 ({error}). Save it as CSV UTF-8.") from error


def _as_text(cell: object) -> str:
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell).strip()


def _read_spreadsheet(path: Path, sheet: str | None) -> pd.DataFrame:
    """Its cells go the way of a text file's, since people type numbers and dates as text there too."""
    from python_calamine import CalamineError

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_size(sum(entry.file_size for entry in archive.infolist()))
        sheets = pd.read_excel(
            path, [sheet] if sheet else None, header=None, dtype=object, na_filter=False, engine="calamine"
        )
    except (CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"The file is not a spreadsheet ({error}).") from error
    if len(filled := [name for name, cells in sheets.items() if cells.size]) > 1:
        raise ValueError(f"The sheets {', '.join(map(repr, filled))} all hold cells. Name one with sheet=.")
    rows = (tuple(map(_as_text, row)) for name in filled for row in sheets[name].fillna("").to_numpy())
    return _typed(_cells({number: row for number, row in enumerate(rows, 1) if any(row)}), ",")


def _read_parquet(path: Path) -> pd.DataFrame:
    """Its columns keep their types, apart from text that spells dates or numbers."""
    from pyarrow import parquet

    about = parquet.read_metadata(path)
    _check_size(8 * about.num_rows * about.num_columns, about.num_columns)
    table = pd.read_parquet(path)
    if table.index.dtype.kind != "M" and (table.index.nlevels > 1 or table.index.dtype.kind == "O"):
        table = table if isinstance(table.index, pd.PeriodIndex) else table.reset_index()
    text = [name for name, cells in table.items() if pd.api.types.infer_dtype(cells) == "string"]
    cells = table[text].astype(object).set_axis(np.arange(1, len(table) + 1))
    cells = cells.mask(cells.isin(_MISSING))
    dated = {name: dates for name in text if (dates := parse_dates(cells[name])) is not None}
    for name, column in {**dated, **parse_numbers(cells.drop(columns=list(dated)), ",")}.items():
        table[name] = column.array
    return by_date(table)


def read_table(path: str | os.PathLike[str], sheet: str | None = None) -> pd.DataFrame:
    """A CSV or TSV file in UTF-8, or by its ending a spreadsheet or a Parquet file.

    If a column holds dates, they are the index, oldest first. Only text files work without the `files` extra.
    """
    file = Path(path)
    with naming(file.name):
        _check_size(file.stat().st_size)
        try:
            if file.suffix.lower() in _SPREADSHEETS:
                return _read_spreadsheet(file, sheet)
            if sheet is not None:
                raise ValueError("Only a spreadsheet has sheets.")
            return _read_parquet(file) if file.suffix.lower() in (".parquet", ".pq") else _read_text(file)
        except ModuleNotFoundError as error:
            raise ImportError(
                f"Reading {file.name} needs {error.name}, which the extra 'files' installs."
            ) from error
