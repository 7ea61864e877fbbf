"""Dates and numbers from text. Cells are indexed by their line in a file, and are NaN where missing."""

import contextlib

import pandas as pd

_SAMPLE = 1000  # cells that tell what a column holds
_TIME = r"(?:[ T]\s*(\d{1,2}:\d\d.*))?"
_NUMERIC_DATE = rf"(\d{{1,4}})[-/.] ?(\d{{1,2}})[-/.] ?(\d{{1,4}}){_TIME}"
_ISO_DATE = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d[-+:.\dZ]*)?"
_QUARTER = r"(\d{4})[- :]?[Qq]([1-4])"
_MONTH_NAME = r"(?i)(?=.*\d)(?:.*[^a-z])?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\W.*\d"
_MIDNIGHT_IN_A_ZONE = r"[ T]00:00:00(?:Z|[-+]\d\d:?\d\d)$"
_ZONE = r":\d\d(?:\.\d+)?\s*(?:Z|[-+]\d\d:?\d\d)$"
_DECORATION = r"[$€£¥%\s'’]"  # noqa: RUF001
_NUMBER = r"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
_GROUPED_BY = {".": ",", ",": "."}  # by decimal mark


def _refuse(cells: pd.Series, wrong: pd.Series, cause: str) -> None:
    if wrong.any():
        line = wrong.idxmax()
        held = "nothing" if pd.isna(cells[line]) else repr(cells[line])
        raise ValueError(f"Column {cells.name!r} holds {held} on line {line}, {cause}.")


def _mostly(cells: pd.Series, pattern: str) -> bool:
    known = cells.dropna()
    return bool(known.iloc[:: len(known) // _SAMPLE + 1].str.fullmatch(pattern).mean() > 0.5)


def _timestamps(text: pd.Series, format: str) -> pd.Series:
    # Daily rows keep their own date, whatever their zone.
    text = text.str.replace(_MIDNIGHT_IN_A_ZONE, "", regex=True)
    return pd.to_datetime(
        text, format=format, errors="coerce", utc=bool(text.dropna().str.contains(_ZONE).any())
    )


def _numeric_dates(cells: pd.Series) -> pd.Series:
    first, second, third, time = (part for _, part in cells.str.extract(f"^{_NUMERIC_DATE}$").items())

    def read(year: pd.Series, month: pd.Series, day: pd.Series) -> pd.Series:
        century = year.str.fullmatch("69|[7-9].", na=False).map({True: "19", False: "20"})  # as strptime does
        date = (century + year).str[-4:] + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)
        valid = pd.to_datetime(date, format="%Y-%m-%d", errors="coerce")
        timed = (date + (" " + time).fillna("")).where(valid.notna())
        return _timestamps(timed, "mixed") if time.notna().any() else valid

    if _mostly(first, r"\d{4}"):
        return read(first, second, third)
    day_first, month_first = read(third, second, first), read(third, first, second)
    if day_first.count() == month_first.count():
        swapped = day_first.notna() & (day_first != month_first)
        _refuse(cells, swapped, "which may have the day or the month first. Write dates as year-month-day")
    return max(day_first, month_first, key=pd.Series.count)


def parse_dates(cells: pd.Series) -> pd.Series | None:
    """The dates, if the column holds such. Day and month are never guessed."""
    if cells.isna().all():
        return None
    if _mostly(cells, _NUMERIC_DATE) and not _mostly(cells, r"\d{1,3}\.\d{3}\.\d{3}"):
        is_iso = cells.str.fullmatch(_ISO_DATE, na=True).all()  # which pandas reads many times faster
        dates = _timestamps(cells, "ISO8601") if is_iso else _numeric_dates(cells)
    elif _mostly(cells, _MONTH_NAME) or _mostly(cells, r"\d{4}-\d\d"):
        dates = _timestamps(cells, "mixed")
    elif _mostly(cells, _QUARTER):
        year, quarter = (part for _, part in cells.str.extract(f"^{_QUARTER}$").items())
        dates = _timestamps(year + quarter.map({"1": "-01", "2": "-04", "3": "-07", "4": "-10"}), "%Y-%m")
    elif "date" in str(cells.name).lower() and _mostly(cells, r"\d{8}"):
        dates = _timestamps(cells, "%Y%m%d")
    elif str(cells.name).lower() == "date" and _mostly(cells, r"\d{5}"):  # a spreadsheet's count of days
        dates = pd.to_datetime(pd.to_numeric(cells, errors="coerce"), unit="D", origin="1899-12-30")
    else:
        return None
    _refuse(cells, dates.isna(), "which is not a date like the others")
    return dates


def _as_floats(bare: pd.Series, mark: str) -> pd.Series:
    readable = bare.str.fullmatch(_NUMBER.format(mark=mark, group=_GROUPED_BY[mark]), na=False)
    return bare.where(readable).str.replace(_GROUPED_BY[mark], "").str.replace(mark, ".").astype(float)


def parse_numbers(cells: pd.DataFrame, separator: str) -> pd.DataFrame:
    """Columns that mostly hold numbers become floats. The whole file has one decimal mark."""
    if separator != ";":
        with contextlib.suppress(ValueError):  # plain numbers throughout leave nothing in doubt
            return cells.astype(float)
    bare = cells.replace({_DECORATION: "", "\N{MINUS SIGN}": "-", r"^\((.*)\)$": r"-\1"}, regex=True).astype(
        object
    )
    points, commas = (
        pd.DataFrame({name: _as_floats(bare[name], mark) for name in bare}, cells.index) for mark in ".,"
    )
    lead = points.count().sum() - commas.count().sum()
    numbers, table = points if lead >= 0 else commas, cells.copy()
    for name, column in cells.items():
        if numbers[name].count() >= column.count() / 2:
            _refuse(column, column.notna() & numbers[name].isna(), "which is not a number like the others")
            # Without evidence, a point is a decimal mark unless semicolons suggest otherwise.
            unsure = (
                column.notna()
                & (points[name] != commas[name])
                & (column.str.contains(",") | (separator == ";"))
            )
            if lead == 0 and separator != ",":
                _refuse(
                    column, unsure, "whose mark may be for decimals or for thousands. Leave out the latter"
                )
            table[name] = numbers[name]
    return table.infer_objects()
