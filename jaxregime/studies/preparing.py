"""From a table as downloaded to the columns that are worth modelling.

A derived column's name says where it comes from, so a saved model needs nothing else to read a later file.
"""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxregime.studies.indicators import INDICATOR_CUTS, as_prices, indicators
from jaxregime.tables.columns import MOST_WHOLE_NUMBER_LEVELS, as_numbers, distinct
from jaxregime.tables.posterior import Posterior
from jaxregime.tables.result import Fit
from jaxregime.tables.rows import Data, Rows, arrange, by_date, find_column, show

RETURN, CHANGE = "% return", "change"
_DERIVED = re.compile(f"({'|'.join([RETURN, CHANGE, *map(str, INDICATOR_CUTS)])}) of (.*)", re.DOTALL)
_CLOSES = ("adjclose", "adjustedclose", "close", "closelast", "price")  # the first one found is used
_LONGEST_CLOSURE = 3  # rows without a value that a return or a change still spans
_SPAN = 16  # rows, over which a random walk moves four times as far as over one
_TRENDING = 0.9
_SERIES_NAMES = ("id", "series", "sequence", "subject", "ticker", "symbol")


class Prepared(NamedTuple):
    frame: pd.DataFrame  # what a model takes
    sources: pd.DataFrame  # the columns that others were derived from, to draw beside them
    notes: list[str]  # what became of each column
    sequence: Hashable | None  # the column of `frame` that separates its series


def derived(kind: str, name: Hashable) -> str:
    return f"{kind} of {name}"


def column_named(table: pd.DataFrame, name: Hashable) -> Hashable:
    if (found := find_column(table.columns, name)) is None:
        raise ValueError(
            f"No column is named {show(name)}. There are {', '.join(map(show, table.columns[:30]))}."
        )
    return found


def closing_prices(table: pd.DataFrame) -> Hashable | None:
    """The column of adjusted closes or, failing those, of closes."""
    plain = {"".join(filter(str.isalpha, str(name).lower())): name for name in table.columns}
    return next((plain[name] for name in _CLOSES if name in plain), None)


def prices_in(table: pd.DataFrame, name: Hashable | None = None) -> pd.Series:
    name = closing_prices(table) if name is None else column_named(table, name)
    if name is None and table.shape[1] != 1:
        raise ValueError(f"No column is named Adj Close, Close or Price. There are {table.columns.tolist()}.")
    name = table.columns[0] if name is None else name
    return as_prices(table[name]).rename(name)


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    """By its dates or, failing those, by a column of years."""
    table = by_date(table)
    years = find_column(table.columns, "year") if isinstance(table.index, pd.RangeIndex) else None
    if years is None or table[years].dtype.kind not in "iuf" or (table[years] % 1 != 0).any():
        return table
    return table.astype({years: int}).set_index(years).sort_index() if table[years].is_unique else table


def _wanders(values: np.ndarray) -> bool:
    """Whether a level drifts like a price. Medians overlook the jumps between regimes."""
    if len(values) < _SPAN or values.min() == values.max():
        return False
    values = values / np.abs(values).max()
    if abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > _TRENDING:
        return True
    if len(values) <= 2 * _SPAN:
        return False
    step, few, many = (np.median(np.abs(values[rows:] - values[:-rows])) for rows in (1, _SPAN // 4, _SPAN))
    # Half of a walk's steps turn back, and two thirds of those of noise around a level.
    turns = np.diff(np.sign(np.diff(values)[np.diff(values) != 0])) != 0
    is_noise = turns.size and turns.mean() > max(0.58, 0.5 + 1.25 / np.sqrt(turns.size))
    return bool(step > 0 and few > 1.5 * step and many > 2.4 * step and not is_noise)


def _role(rows: Rows, name: Hashable) -> tuple[Hashable | None, str]:
    """The column to model for this one, if any, and why."""
    cells = rows.frame[name].dropna()
    if (count := len(distinct(rows, name))) < 2:
        return None, "it never changes"
    if str(name).casefold() in _SERIES_NAMES and count < len(cells):
        raise ValueError(
            f"Column {show(name)} seems to tell series apart. Name it with sequence=, or use columns=."
        )
    if cells.dtype.kind == "M":
        return None, "it holds other dates"
    if cells.dtype.kind not in "iuf":
        if count > max(len(cells) / 2, MOST_WHOLE_NUMBER_LEVELS):
            return None, "its text is mostly different in each row"
        spellings = cells.drop_duplicates().astype(str)
        if (alike := spellings[spellings.str.casefold().duplicated(keep=False)]).size:
            first, second = alike.sort_values(key=lambda x: x.str.casefold()).iloc[:2]
            raise ValueError(
                f"Column {show(name)} holds both {first!r} and {second!r}. Spell them alike or, if they "
                "differ, name the column in columns=."
            )
        return name, ""
    numbers = as_numbers(rows, name)
    longest = max(np.split(numbers, np.flatnonzero(rows.first)[1:]), key=len)
    longest = longest[~np.isnan(longest)]
    if len(steps := np.diff(longest)) > 2 and steps[0] and np.allclose(steps, steps[0], 1e-6, 0):
        return None, "it counts the rows"
    if count > MOST_WHOLE_NUMBER_LEVELS and _wanders(longest):
        return derived(RETURN if cells.min() > 0 else CHANGE, name), "its level trends or wanders"
    return name, ""


def _chosen(rows: Rows) -> tuple[list[Hashable], list[str]]:
    table, close = rows.frame, closing_prices(rows.frame)
    is_quote = all(find_column(table.columns, name) is not None for name in ("high", "low"))
    if close is not None and (is_quote or _role(rows, close)[0] == derived(RETURN, close)):
        return [derived(RETURN, close)], [f"{show(close)} is a price, so its returns are modelled."]
    roles = {name: _role(rows, name) for name in table.columns}
    notes = [
        f"{show(name)} is {'left out' if used is None else f'modelled as {show(used)}'}, since {why}."
        for name, (used, why) in roles.items()
        if why
    ]
    return [used for used, _ in roles.values() if used is not None], notes


def _source(table: pd.DataFrame, name: Hashable) -> tuple[str | None, Hashable]:
    """How a column is derived, if it is not in the table, and from which."""
    match = _DERIVED.fullmatch(str(name)) if find_column(table.columns, name) is None else None
    return (match[1], column_named(table, match[2])) if match else (None, column_named(table, name))


def _derive(kind: str, cells: pd.Series) -> pd.Series:
    """For one series. Its first rows, which have nothing before them, are left out."""
    if kind in INDICATOR_CUTS:
        return indicators(as_prices(cells).dropna())[kind]
    if len(cells) < 2:
        raise ValueError(
            f"The {derived(kind, show(cells.name))} needs two rows or more. Include the earlier rows."
        )
    level = (
        100 * np.log(as_prices(cells))
        if kind == RETURN
        else pd.Series(as_numbers(arrange(cells), cells.name), cells.index)
    )
    return (level - level.ffill(limit=_LONGEST_CLOSURE).shift()).iloc[1:]


def _built(table: pd.DataFrame, sources: dict[Hashable, tuple[str | None, Hashable]]) -> pd.DataFrame:
    table = table if table.index.is_unique else table.reset_index(drop=True)
    columns = [
        table[source] if kind is None else _derive(kind, table[source]) for kind, source in sources.values()
    ]
    return pd.concat(columns, axis=1, join="inner").set_axis(
        pd.Index(list(sources), tupleize_cols=False), axis=1
    )


def prepare_columns(
    table: pd.DataFrame,
    names: Sequence[Hashable] = (),
    sequence: Hashable | None = None,
    also: Sequence[Hashable] = (),
) -> Prepared:
    """The named columns, derived where the table lacks them. With none, those that `prepare` would choose."""
    table = _in_order(table)
    owner = None if sequence is None else column_named(table, sequence)
    if owner is not None and table[owner].dtype.kind == "f" and (table[owner] % 1 == 0).all():
        table = table.astype({owner: int})  # a file's numbers are read as floats
    rows = arrange(table, owner)
    names, notes = (list(names), []) if names else _chosen(rows)
    if not names:
        raise ValueError(" ".join(["No column is left to model.", *notes]))
    sources = {name: _source(rows.frame, name) for name in names}
    used = [source for _, source in sources.values()]
    sources |= {name: (None, found) for name in also if (found := column_named(table, name)) not in used}
    used = [source for _, source in sources.values()]
    if owner is None:
        frame = _built(rows.frame, sources)
    else:
        parts = {key: _built(own, sources) for key, own in table.groupby(owner, sort=False)}
        frame = pd.concat(parts, names=[sequence]).reset_index(level=0)
    notes.append(f"Modelled: {', '.join(map(show, sources))}.")
    if unused := [name for name in rows.frame.columns if name not in used]:
        notes.append(f"Not used: {', '.join(map(show, unused))}.")
    behind = dict.fromkeys(source for kind, source in sources.values() if kind and owner is None)
    return Prepared(frame, rows.frame[list(behind)], notes, sequence)


def prepared_for(model: Fit | Posterior, table: pd.DataFrame) -> Prepared:
    schema = (model if isinstance(model, Fit) else model.fit).schema
    known = [] if schema.known is None else [schema.known.name]
    known = [name for name in known if find_column(table.columns, name) is not None]
    return prepare_columns(table, [*schema.names, *schema.given_names], schema.sequence, known)


def prepare(table: Data, like: Fit | Posterior | None = None) -> pd.DataFrame:
    """The columns that the command line would model: returns for prices, and no counters or identifiers.

    That choice looks at all rows. For later rows, pass the fit as `like` to get the columns that it has.
    """
    frame = pd.DataFrame(table)
    return (prepare_columns(frame) if like is None else prepared_for(like, frame)).frame
