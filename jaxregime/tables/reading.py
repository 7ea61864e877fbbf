"""A delimited text file, as people and data vendors save it."""

import collections
import csv
import io
import os
from pathlib import Path

import pandas as pd

from jaxregime.tables.rows import naming
from jaxregime.tables.spellings import parse_dates, parse_numbers

MOST_BYTES = 2**30
_SEPARATORS = "\t;|,"  # commas last, since they may be decimal marks
_SAMPLE_CHARACTERS = 50_000
_MISSING = ("", ".", "-", "na", "n/a", "#n/a", "nan", "null")

Lines = dict[int, list[str]]  # the cells of each line that has any, by its number


def _split(text: str, separator: str) -> Lines:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return {reader.line_num: [cell.strip() for cell in row] for row in reader if "".join(row).strip()}  # noqa: B035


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


def _cells(lines: Lines) -> pd.DataFrame:
    """Text under the header, indexed by line. Titles above the header fill few cells."""
    width, _ = _usual_width(lines)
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
    body = {number: row for number, row in lines.items() if number > top and row != names}
    for number, row in body.items():
        if any(row[len(names) :]):
            raise ValueError(f"Line {number} has {len(row)} cells, and the header has {len(names)}.")
    cells = pd.DataFrame([row[: len(names)] for row in body.values()], list(body), dtype=object)
    cells = cells.reindex(columns=range(len(names))).fillna("").set_axis(names, axis=1)
    if cells.iloc[:2, 0].tolist() == ["Ticker", "Date"]:  # yfinance heads the dates two lines lower
        cells = cells.iloc[2:].set_axis(["Date", *names[1:]], axis=1)
    cells = cells.loc[:, (cells.columns != "") | (cells != "").any().to_numpy()]
    if cells.columns.has_duplicates:
        raise ValueError(f"More than one column is named {cells.columns[cells.columns.duplicated()][0]!r}.")
    return cells.mask(cells.map(str.lower).isin(_MISSING))


def read_table(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A CSV or TSV file in UTF-8. If a column holds dates, they are the index, oldest first."""
    with naming(Path(path).name):
        if Path(path).stat().st_size > MOST_BYTES:
            raise ValueError(f"The file is past the limit of {MOST_BYTES:,} bytes.")
        try:
            text = Path(path).read_text(encoding="utf-8-sig")
            separator = _separator(text)
            cells = _cells(_split(text, separator))
        except (UnicodeDecodeError, csv.Error) as error:
            raise ValueError(f"The file is not a table in UTF-8 ({error}). Save it as CSV UTF-8.") from error
        for name, column in cells.items():
            if (dates := parse_dates(column)) is not None:
                table = parse_numbers(cells.drop(columns=name), separator)
                return table.set_axis(pd.DatetimeIndex(dates, name=name or None)).sort_index(kind="stable")
        return parse_numbers(cells, separator).reset_index(drop=True)
