"""Results for people and for programs. Files change only once a command has succeeded."""

import contextlib
import enum
import io
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import typer

from jaxregime.tables.files import replacing

_IMAGES = (".png", ".svg", ".pdf", ".jpg")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
_OPTIONS = re.compile(r"\b(sequence|sheet|columns|z)=(?=[.,]| |$)")  # of Python calls, in their messages


class Format(enum.StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


def _printable(text: str) -> str:
    """A user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def tell(message: object) -> None:
    typer.echo(_printable(_OPTIONS.sub(r"--\1", str(message))), err=True)


def flattened(table: pd.DataFrame) -> pd.DataFrame:
    """One row of headings, with the row labels as the first columns."""
    names = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in table.columns]
    unnamed = "date" if isinstance(table.index, pd.DatetimeIndex) else "row"
    labels = [unnamed if name is None else str(name) for name in table.index.names]
    return table.set_axis(names, axis=1).reset_index(names=labels, allow_duplicates=True)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def as_csv(table: pd.DataFrame) -> str:
    flat = flattened(table)
    return flat.map(_as_text).to_csv(
        index=False, header=list(map(_as_text, flat.columns)), lineterminator="\n"
    )


def records(table: pd.DataFrame) -> Any:
    """What JSON cannot hold, such as an endless spell, is null."""
    flat = flattened(table).map(lambda cell: str(cell) if isinstance(cell, pd.Period) else cell)
    return json.loads(flat.to_json(orient="records", date_format="iso", double_precision=15))


class Output:
    """What a command has to say and to save."""

    def __init__(self, style: Format, path: Path | None, plot: Path | None):
        self.style, self.path, self.plot = style, path, plot
        self.files: dict[Path, bytes] = {}
        self.printed = ""

    def result(
        self, for_people: Callable[[], str], table: pd.DataFrame, whole: Callable[[], Any] | None = None
    ) -> None:
        """`whole` is the JSON, if that holds more than the table."""
        match self.style:
            case Format.TABLE:
                text = _printable(for_people()) + "\n"
            case Format.CSV:
                text = as_csv(table)
            case Format.JSON:
                text = json.dumps(whole() if whole else records(table), indent=1) + "\n"
        if self.path is None:
            self.printed = text
        else:
            self.files[self.path] = text.encode()

    def figures(self, makers: Mapping[str, Callable[[], Any]]) -> None:
        """An image's path gets the first figure, and a folder gets them all."""
        if self.plot is None:
            return
        paths = [self.plot] if self.plot.suffix else [self.plot / f"{name}.png" for name in makers]
        for path, make in zip(paths, makers.values(), strict=False):
            make().savefig(image := io.BytesIO(), format=path.suffix[1:].lower(), dpi=130)
            self.files[path] = image.getvalue()


def _check_paths(inputs: Sequence[Path], files: Sequence[Path], plot: Path | None) -> None:
    """Before the work, so that none is lost."""
    if plot is not None:
        import jaxregime.plots.style  # noqa: F401 (it says how to get matplotlib)

        if plot.suffix.lower() not in ("", *_IMAGES) or (not plot.suffix and plot.is_file()):
            raise ValueError(
                f"--plot takes a folder, or a file that ends in {', '.join(_IMAGES)}; got {plot}."
            )
    taken = {path.resolve() for path in inputs}
    for path in [*files, *filter(None, [plot])]:
        if not path.resolve().parent.is_dir():
            raise ValueError(f"Cannot write {path}: there is no folder {path.parent}.")
        if path.resolve() in taken or (
            path.exists() and not path.is_file() and (path.suffix or path != plot)
        ):
            raise ValueError(f"Cannot write {path}: it is an input, another output, or not a plain file.")
        taken.add(path.resolve())


@contextlib.contextmanager
def command(
    inputs: Sequence[Path],
    style: Format | None,
    path: Path | None,
    plot: Path | None,
    save: Path | None = None,
) -> Iterator[Output]:
    """Bad input ends in one message and a status of 1. Without a style, the output's ending gives it."""
    by_ending = {".csv": Format.CSV, ".json": Format.JSON}.get(
        path.suffix.lower() if path else "", Format.TABLE
    )
    output = Output(style or by_ending, path, plot)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
            _check_paths(inputs, list(filter(None, [path, save])), plot)
            yield output
        with contextlib.ExitStack() as staged:  # all are written before any takes its place
            for file, contents in output.files.items():
                file.parent.mkdir(exist_ok=True)
                (opened := staged.enter_context(replacing(file))).write(contents)
                opened.flush()
    except (ValueError, OSError, ImportError) as error:
        tell(
            f"Error: {error.strerror}: {error.filename}"
            if isinstance(error, OSError) and error.filename
            else f"Error: {error}"
        )
        raise typer.Exit(1) from None
    typer.echo(output.printed, nl=False)
    if output.files:
        tell(f"Wrote {', '.join(map(str, output.files))}.")
