"""Tables as plain text and as HTML. Whatever is not `Markup` stays text in both."""

from __future__ import annotations

import html
from collections.abc import Sequence

from ..errors import printable

# No colour is named, so that the text takes the theme's own, and grey is translucent.
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border-bottom:1px solid rgba(128,128,128,.3)"
_CODE = "font-family:monospace;font-size:12px;white-space:pre-wrap;overflow-wrap:break-word"


class Markup(str):
    """HTML that we made."""


def escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))


def lines(*parts: str) -> Markup:
    return Markup("<br>".join(escaped(part) for part in parts if part))


def faint(text: str) -> Markup:
    return Markup(f'<span style="opacity:.75">{escaped(text)}</span>')


def unbroken(text: str) -> Markup:
    return Markup(f'<span style="white-space:nowrap">{escaped(text)}</span>')


def html_page(title: str, summary: str, notes: Sequence[str], header: Sequence[str], rows: list[list[str]]) -> str:
    """A heading, a few lines and a table. The classes keep Jupyter from typesetting data between dollar signs."""
    table = ""
    if rows:
        head = "".join(f'<th style="{_CELL};white-space:nowrap">{escaped(cell)}</th>' for cell in header)
        cell = f'<td style="{_CELL};{_CODE};max-width:28em">'
        body = "".join(f"<tr>{''.join(f'{cell}{escaped(text)}</td>' for text in row)}</tr>" for row in rows)
        style = "border-collapse:collapse;table-layout:auto;margin:6px 0;color:inherit"
        table = f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    heading = lines(Markup(f"<b>{escaped(title)}</b> {escaped(summary)}"), *map(faint, notes))
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto"><div>{heading}</div>{table}</div>'


def text_page(title: str, summary: str, notes: Sequence[str], header: Sequence[str], rows: list[list[str]]) -> str:
    """The same as `html_page`, for a terminal."""
    table = [list(map(printable, row)) for row in [list(header), *rows]] if rows else []
    widths = [max(map(len, column)) for column in zip(*table)]
    body = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([printable(f"{title} {summary}"), *map(printable, notes), *[""] * bool(rows), *body])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(size: float) -> str:
    if size < 1000:
        return counted(int(size), "byte")
    power = next((power for power in range(1, 5) if size < 999.5 * 1000**power), 5)
    return f"{size / 1000**power:.3g} {'kMGTP'[power - 1]}B"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
