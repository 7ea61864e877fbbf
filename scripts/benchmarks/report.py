"""Figures as Markdown, and the page that holds them."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(value, target):
    """Rounded down, so that a miss never reads as its target."""
    shown = (
        f"{int(10 * value) / 10}x"
        if value >= 1
        else f"{value:.1g}x"
        if value < 0.1
        else f"{int(100 * value) / 100}x"
    )
    return f" ({shown}, missed)" if target and value < target else f" ({shown})"


def markdown(rows):
    """Each line is printed as soon as it is measured."""
    lines = []
    for row in rows:
        new = ["| " + " | ".join(row) + " |"] + ["|---" * len(row) + "|"] * (not lines)
        print(*new, sep="\n", flush=True)
        lines += new
    print()
    return "\n".join(lines)


def write(sections):
    text = PAGE.read_text()
    for name, content in sections.items():
        between = re.search(f"<!-- {name} -->(.*)<!-- end of {name} -->", text, re.DOTALL)
        text = f"{text[: between.start(1)]}\n{content}\n{text[between.end(1) :]}"
    PAGE.write_text(text)
