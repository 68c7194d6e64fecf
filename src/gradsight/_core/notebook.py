"""Tables for a notebook. They set no colour of text or ground, and so suit any theme."""

from collections.abc import Iterable, Sequence
from html import escape

_CELL = "padding: 0.25em 0.7em; vertical-align: top; border-bottom: 1px solid #8884"


def paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def table(headings: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """Numbers are set to the right, and None leaves a cell empty."""
    body = [list(row) for row in rows]
    if not body:
        return ""
    sides = [
        "right" if any(isinstance(cell, int | float) for cell in column) else "left"
        for column in zip(*body, strict=True)
    ]

    def line(tag: str, cells: Sequence[str | float | None]) -> str:
        parts = (
            f'<{tag} style="{_CELL}; text-align: {side}">{_text(cell)}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return (
        '<table class="tex2jax_ignore mathjax_ignore" style="border-collapse: collapse">'
        f"<thead>{line('th', headings)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in body)}</tbody></table>"
    )


def _text(cell: str | float | None) -> str:
    if isinstance(cell, float):
        return f"{cell:.4g}"
    return "" if cell is None else escape(str(cell))
