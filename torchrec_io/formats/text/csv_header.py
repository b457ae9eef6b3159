"""The start of a CSV file: its delimiter, its decimal mark and the names of its columns."""

from __future__ import annotations

import collections
import re
from typing import NamedTuple

import numpy as np

from ...columns.blobs import Blobs
from ...errors import RowError
from ...features import Request
from .csv_rows import QUOTE_FAULTS, Cells, Dialect, FoundRows, find_rows, split, texts_of
from .numbers import FLOAT, INTEGER, TEXT, parse_numbers
from .scanning import Chunk, TextFault

MAX_COLUMNS = 1_000_000
SAMPLE = 1 << 18
_SAMPLED_ROWS = 100
HEADER_OR_DATA = "pass header=False if it is, or header=True if it is the header"

_LINE = re.compile(rb"[^\r\n]*(?:\r*\n|\r)")
_EXCEL_HINT = re.compile(rb"sep=([ -~\t])\r?\n")
_NUMBER = re.compile(rb"\s*[-+]?[\d.,]*\d\.?(?:[eE][-+]?\d+)?\s*")
_DECIMAL_COMMA = re.compile(rb"\s*[-+]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+(?:[eE][-+]?\d+)?\s*")
_DECIMAL_POINT = re.compile(rb"\s*[-+]?(?![1-9]\d{0,2}\.\d{3}\s*$)\d*\.\d+\s*")


class Options(NamedTuple):
    """The arguments of `CsvDataset` that decide how a file is split."""

    header: bool | tuple[str, ...] | None
    delimiter: str | None
    quote: str | None
    trim: bool | None
    decimal: str | None
    skip: int
    encoding: str
    na_values: tuple[str, ...]
    empty_rows: str | None


class Header(NamedTuple):
    """A column without a name has "". `end` is where the data starts. `is_guess` if the names may be data as well."""

    dialect: Dialect
    names: list[str]
    end: int
    is_guess: bool = False


def read_header(chunk: Chunk, options: Options, asked: Request) -> Header | None:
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
    names = list(options.header) if isinstance(options.header, tuple) else []
    dialect = Dialect(options.delimiter or _delimiter(chunk, at, options, names), options.quote, bool(options.trim))
    if dialect.delimiter == " " and options.trim is None:
        dialect = dialect._replace(spaced=_is_aligned(chunk, at, dialect, names))
    if len((rows := _sample(chunk, at, dialect)).starts):
        return _header(chunk, at, rows, dialect, options, asked)
    return Header(dialect, names, at) if names and chunk.is_last else None


def _header(chunk: Chunk, end: int, rows: FoundRows, dialect: Dialect, options: Options, asked: Request) -> Header:
    """From the first rows. Taking the wrong one for names would lose a record or hide numbers."""
    first, width = int(rows.starts[0]), int(rows.widths[0])
    if not 0 < width <= MAX_COLUMNS:
        raise TextFault(first, QUOTE_FAULTS.get(width, f"the row has over {MAX_COLUMNS} columns"))
    starts = rows.starts[rows.widths == width]
    records = Blobs(chunk.buffer, starts, np.full_like(starts, chunk.size))
    cells = split(records, dialect.layout(range(width)), np.zeros_like(starts), width)
    decimal = options.decimal or _decimal(cells, dialect)
    parsed = parse_numbers(cells.blobs(), np.frombuffer(decimal.encode(), np.uint8))
    numeric = ((parsed.kinds & (INTEGER | FLOAT) != 0) & np.isfinite(parsed.floats)).reshape(-1, width)
    if has_names := options.header in (None, True):
        names, end = _names(cells, options.encoding, first), find_rows(chunk, first, dialect, 1).end
    else:
        names = list(options.header) if isinstance(options.header, tuple) else [f"column_{i}" for i in range(width)]
    is_confirmed = len(names) == width and (isinstance(options.header, tuple) or bool(asked.named.keys() & names))
    if width == 1 and not (options.delimiter or is_confirmed) and _is_split_by_spaces(cells.blobs().objects()):
        cause = "the columns seem to be separated by spaces; pass delimiter=' ', or ',' to read them as one"
        raise TextFault(first, cause)
    is_guess = options.header is None and not is_confirmed
    if is_guess and numeric[0].any():
        cause = f"the first row has the number {names[numeric[0].argmax()]!r}, so it may be data"
        raise TextFault(first, f"{cause}; {HEADER_OR_DATA}")
    if options.header is None and len(numeric) > 3 and not numeric[1].any():
        headed = (parsed.kinds[width : 2 * width] == TEXT) & numeric[2:].all(axis=0)
        if any(not asked.named.get(names[column]) for column in np.flatnonzero(headed)):
            cause = "the row has words above columns of numbers, like a second header"
            advice = "pass skip= to leave out a title, skip= and header=[...] to replace both, or header=True for data"
            raise TextFault(starts[1], f"{cause}; {advice}")
    if has_names and (most := collections.Counter(filter(None, names)).most_common(1)[0])[1] > 1:
        raise TextFault(first, f"{most[1]} columns are named {most[0]!r}; pass skip=1 and new names in header=[...]")
    if options.trim is None and dialect.delimiter not in " \t":  # A space before a name or a number is no content.
        is_layout = (has_names and any(names[1:])) or bool(numeric[:, 1:].any())
        dialect = dialect._replace(spaced=rows.is_spaced and is_layout)
    return Header(dialect._replace(decimal=decimal), names, end, is_guess and not numeric[1:].all(axis=0).any())


def _sample(chunk: Chunk, at: int, dialect: Dialect) -> FoundRows:
    """The first rows that are not blank."""
    while True:
        rows = find_rows(chunk, at, dialect, _SAMPLED_ROWS)
        if not len(rows.starts) or not rows.empty.all():
            return rows._replace(starts=rows.starts[~rows.empty], widths=rows.widths[~rows.empty])
        at = rows.end


def _delimiter(chunk: Chunk, at: int, options: Options, names: list[str]) -> str:
    """The one that splits the first row, and most others alike. Else one that splits most rows, under a title."""

    def merit(delimiter: str) -> tuple[int, float]:
        widths = _sample(chunk, at, Dialect(delimiter, options.quote)).widths
        if len(widths) and widths[0] > 1:
            return 1 + (widths[0] == len(names)), float((widths == widths[0]).mean())
        alike = max(collections.Counter(widths[widths > 1].tolist()).values(), default=0)
        return 0, alike if alike > 1 and 2 * alike >= len(widths) and delimiter != "|" else delimiter == ","

    merits = {delimiter: merit(delimiter) for delimiter in ("," if len(names) == 1 else "\t;,|")}
    best = [delimiter for delimiter in merits if merits[delimiter] == max(merits.values())]
    if len(best) == 1 or best[0] == "\t" or not merits[best[0]][0]:
        return best[0]
    lines = bytes(chunk.buffer[at : chunk.size][:10_000]).splitlines()[:_SAMPLED_ROWS]
    clean = [delimiter for delimiter in best if not _strands_a_number(lines, delimiter.encode())]
    if len(clean) != 1 and best[0] == ";":
        raise TextFault(at, f"the rows can be split at {best[0]!r} or at {best[1]!r}; pass one as delimiter=")
    return (clean or best)[0]


def _strands_a_number(lines: list[bytes], delimiter: bytes) -> bool:
    """Whether it leaves a field such as `1,cat`, in which another delimiter sets off a number."""
    texts = (field for line in lines for field in line.split(delimiter) if not _NUMBER.fullmatch(field))
    return any(_NUMBER.fullmatch(part) for text in texts for part in re.split(rb"[;,|]", text))


def _is_aligned(chunk: Chunk, at: int, dialect: Dialect, names: list[str]) -> bool:
    """Whether the rows have runs of spaces, and agree no better if those enclose empty fields."""
    readings = (find_rows(chunk, at, dialect._replace(spaced=spaced)) for spaced in (False, True))
    single, runs = (set(rows.widths[~rows.empty].tolist()) for rows in readings)
    return single not in (runs, {len(names)}) and len(runs) <= len(single)


def _decimal(cells: Cells, dialect: Dialect) -> str:
    """Semicolons go with decimal commas, but 1,234 alone proves nothing."""
    values = cells.blobs()[:10_000].objects() if dialect.delimiter == ";" else ()
    return "," if any(map(_DECIMAL_COMMA.fullmatch, values)) and not any(map(_DECIMAL_POINT.fullmatch, values)) else "."


def _is_split_by_spaces(lines: np.ndarray) -> bool:
    rows = [re.findall(rb'"[^"]*"|\S+', line) for line in lines]
    is_table = len(rows) > 1 and len(rows[0]) > 1 and all(len(row) == len(rows[0]) for row in rows)
    return is_table and any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows[1:]))


def _names(cells: Cells, encoding: str, at: int) -> list[str]:
    try:
        names = [text.strip() for text in texts_of(cells, 0, encoding)]
    except RowError as error:
        raise TextFault(at, f"the header {error.cause}") from None
    if any("\0" in name for name in names):
        raise TextFault(at, "the header has NUL bytes, so the file is binary or UTF-16; save it as UTF-8 text")
    return [names[0] or "column_0", *names[1:]]  # The index of a data frame has no name.
