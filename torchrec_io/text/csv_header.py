"""The start of a CSV file: its delimiter, its decimal mark and the names of its columns."""

from __future__ import annotations

import collections
import re
from typing import NamedTuple

import numpy as np

from ..blobs import Blobs
from ..errors import RowError
from .csv_rows import Cells, Dialect, Rows, find_rows, quote_fault, split
from .decoding import decoded, excerpt
from .numbers import FLOAT, INTEGER, TEXT, parse_numbers
from .scanning import Chunk, TextFault

MAX_COLUMNS = 1_000_000
SAMPLE = 1 << 18
_SAMPLED_ROWS = 100
_DELIMITERS = "\t;,|"  # Where several fit, the earlier is less likely to be part of a value.
_TITLE = "if there is a title above the header, pass skip= with its count of lines"

_LINE = re.compile(rb"[^\r\n]*(?:\r*\n|\r)")
_EXCEL_HINT = re.compile(rb"sep=([ -~\t])\r?\n")
_NUMBER = re.compile(rb"[-+]?[\d.]+(?:[eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(rb"\s*[-+]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+(?:[eE][-+]?\d+)?\s*")
_DECIMAL_POINT = re.compile(rb"\s*[-+]?(?![1-9]\d{0,2}\.\d{3}\s*$)\d*\.\d+\s*")


class Options(NamedTuple):
    """The arguments of `CsvDataset` that decide how a file is split."""

    header: bool | tuple[str, ...] | None
    delimiter: str | None
    quote: str | None
    decimal: str | None
    skip: int
    encoding: str
    na_values: tuple[str, ...]
    empty_rows: str | None


class Header(NamedTuple):
    """A column without a name has "". `end` is where the rows of data start."""

    dialect: Dialect
    names: list[str]
    end: int

    def misfit(self, width: int, is_early: bool) -> str:
        """Why a row of this width is refused."""
        if width < 0:
            return quote_fault(width)
        counts = f"the row has {width} field{'s' * (width != 1)} where {len(self.names)} are expected"
        cause = f"{counts}, with {self.dialect.delimiter!r} as the delimiter"
        if width > len(self.names):
            cause += "; a value with that in it, such as a number with a decimal comma, needs quotes"
        return f"{cause}; {_TITLE}" if is_early else cause

    def unnamed(self, column: int) -> str:
        return f"column {column} has values but no name in the header; {_TITLE}, or else name them all in header=[...]"


def read_header(chunk: Chunk, options: Options) -> Header | None:
    """None if the chunk, which starts the file, does not have the whole first row. Raises `TextFault`."""
    at = 0
    for _ in range(options.skip):
        if not (line := _LINE.match(chunk.buffer.data, at, chunk.size - (not chunk.is_last))):
            return None
        at = line.end()
    if chunk.size < at + SAMPLE and not chunk.is_last:
        return None
    if hint := _EXCEL_HINT.match(chunk.buffer.data, at, chunk.size):
        at, options = hint.end(), options._replace(delimiter=options.delimiter or bytes(hint[1]).decode())
    dialect = Dialect(options.delimiter or _delimiter(chunk, at, options.quote), options.quote)
    rows = _sample(chunk, at, dialect)
    if not len(rows.starts) and chunk.is_last and not isinstance(options.header, bool | None):
        return Header(dialect, list(options.header), at)
    if not len(rows.starts):
        return None
    first, width = int(rows.starts[0]), int(rows.widths[0])
    if not 0 < width <= MAX_COLUMNS:
        raise TextFault(first, quote_fault(width) if width < 0 else f"the row has over {MAX_COLUMNS} columns")
    cells = _cells(chunk, rows.starts[rows.widths == width], dialect, width)
    if width == 1 and not options.delimiter and _is_split_by_spaces(cells.blobs(0).objects()):
        cause = "the columns seem to be separated by spaces; pass delimiter=' ', or ',' to read them as one"
        raise TextFault(first, cause)
    is_spaced = width > 1 and bool((chunk.buffer[cells.starts[0, 1:]] == ord(" ")).all())
    dialect = dialect._replace(spaced=is_spaced, decimal=options.decimal or _decimal(cells, dialect))
    if options.header is False:  # Without a header, empty rows at the start are data like any other.
        return Header(dialect, [f"column_{i}" for i in range(width)], at)
    if isinstance(options.header, tuple):
        return Header(dialect, list(options.header), at)
    if options.header is None:
        _refuse_doubtful(cells, dialect)
    header = Header(dialect, _names(cells, options, first), find_rows(chunk, first, dialect, 1).end)
    for column, name in enumerate(header.names):
        if not name and (cells.stops[1:, column] > cells.starts[1:, column]).any():
            raise TextFault(first, header.unnamed(column))
    return header


def _sample(chunk: Chunk, at: int, dialect: Dialect) -> Rows:
    """The first rows that are not blank."""
    while True:
        rows = find_rows(chunk, at, dialect, _SAMPLED_ROWS)
        if not len(rows.starts) or not rows.empty.all():
            return Rows(rows.starts[~rows.empty], rows.widths[~rows.empty], rows.empty[~rows.empty], rows.end)
        at = rows.end


def _delimiter(chunk: Chunk, at: int, quote: str | None) -> str:
    """The one that splits the first row, and most others alike. Else one that splits most rows, under a title."""

    def merit(delimiter: str) -> tuple[bool, float]:
        widths = _sample(chunk, at, Dialect(delimiter, quote)).widths
        if len(widths) and widths[0] > 1:
            return True, float((widths == widths[0]).mean())
        alike = max(collections.Counter(widths[widths > 1].tolist()).values(), default=0)
        return False, alike if alike > 1 and 2 * alike >= len(widths) and delimiter != "|" else delimiter == ","

    return max(_DELIMITERS, key=merit)


def _cells(chunk: Chunk, starts: np.ndarray, dialect: Dialect, width: int) -> Cells:
    records = Blobs(chunk.buffer, starts, np.full_like(starts, chunk.size))
    return split(records, dialect.layout(range(width)), np.zeros_like(starts), width)


def _decimal(cells: Cells, dialect: Dialect) -> str:
    """Semicolons go with decimal commas, but 1,234 alone proves nothing."""
    values = cells.blobs(slice(None))[:10_000].objects() if dialect.delimiter == ";" else ()
    return "," if any(map(_DECIMAL_COMMA.fullmatch, values)) and not any(map(_DECIMAL_POINT.fullmatch, values)) else "."


def _is_split_by_spaces(lines: np.ndarray) -> bool:
    rows = [line.split() for line in lines]
    is_table = len(rows) > 1 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)
    return is_table and any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows[1:]))


def _refuse_doubtful(cells: Cells, dialect: Dialect) -> None:
    """Taking the wrong row as the header would lose a record, or turn columns of numbers into text."""
    parsed = parse_numbers(cells.blobs(slice(None)), dialect.point)
    numeric = ((parsed.kinds & (INTEGER | FLOAT) != 0) & np.isfinite(parsed.floats)).reshape(cells.starts.shape)
    if numeric[0].any():
        cause = f"the first row has the number {excerpt(parsed.fields, int(numeric[0].argmax()))}, so it may be data"
        raise TextFault(cells.starts[0, 0], f"{cause}; pass header=False if it is, or header=True if it is the header")
    if len(numeric) > 3 and not numeric[1].any():
        headed = (parsed.kinds.reshape(numeric.shape)[1] == TEXT) & numeric[2:].all(axis=0)
        if headed.any():
            cause = "the row has words above columns of numbers, like a second header"
            advice = "pass skip= to leave out a title, skip= and header=[...] to replace both, or header=True for data"
            raise TextFault(cells.starts[1, 0], f"{cause}; {advice}")


def _names(cells: Cells, options: Options, at: int) -> list[str]:
    try:
        texts = decoded(Blobs(cells.buffer, cells.starts[0], cells.stops[0]), options.encoding)
    except RowError as error:
        raise TextFault(at, f"the header {error.cause}") from None
    quote, escaped = options.quote or "", cells.escaped[0]
    names = [(text.replace(2 * quote, quote) if doubled else text).strip() for text, doubled in zip(texts, escaped)]
    if any("\0" in name for name in names):
        raise TextFault(at, "the header has NUL bytes, so the file is binary or UTF-16; save it as UTF-8 text")
    names[0] = names[0] or "column_0"  # The index of a data frame.
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise TextFault(at, f"{count} columns are named {name!r}; pass skip=1 and new names in header=[...]")
    return names
