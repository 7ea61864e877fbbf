"""A report of titled sections, as text or for a notebook."""

import html
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd


class Table(NamedTuple):
    frame: pd.DataFrame
    options: Mapping[str, Any]  # that pandas takes for text and for HTML alike


def table(frame: pd.DataFrame, numbers: str = "{:.3f}", **options: Any) -> Table:
    return Table(frame, {"float_format": numbers.format, **options})


class Report(NamedTuple):
    head: str
    sections: Mapping[str, str | Table | None]  # by title; an empty one is left out

    def as_text(self) -> str:
        parts = [self.head]
        for title, body in self.sections.items():
            if body:
                parts.append(
                    f"{title}\n{body if isinstance(body, str) else body.frame.to_string(**body.options)}"
                )
        return "\n\n".join(parts)

    def as_html(self) -> str:
        def lines(text: str) -> str:
            return f"<p>{html.escape(text)}</p>".replace("\n", "<br>")

        first, _, rest = self.head.partition("\n")
        parts = [f"<h4>{html.escape(first)}</h4>", lines(rest)]
        for title, body in self.sections.items():
            if body:
                parts.append(f"<p><strong>{html.escape(title)}</strong></p>")
                parts.append(lines(body) if isinstance(body, str) else body.frame.to_html(**body.options))
        # A notebook would typeset what lies between two dollar signs.
        text = "".join(parts).replace("$", "<span>$</span>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{text}</div>'
