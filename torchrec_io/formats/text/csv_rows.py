"""CSV syntax: where rows and fields start and stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._native.delimiters import equal_bits, find_any
from ..._native.jit import I64, U8, I64Out, U8Out, helper, kernel
from ..._native.memory import drop_lowest_one, item, load8, set_item, store8, trailing_zeros
from ...columns.blobs import Blobs
from ...errors import CorruptRecordError, RowError
from .decoding import decoded
from .scanning import CR, LF, SPACE, TAB, Chunk

# In place of a row's count of fields.
UNCLOSED, STRAY, LONE = -1, -2, -3
PLAIN_QUOTES = "pass quote=None if quotes are plain text"
QUOTE_FAULTS = {
    UNCLOSED: f"a quote is never closed; write a quote in a quoted field twice, or {PLAIN_QUOTES}",
    STRAY: f"a quoted field has text after its closing quote; write a quote in it twice, or {PLAIN_QUOTES}",
    LONE: f"two lone quotes enclose lines that are whole rows; {PLAIN_QUOTES}, or quote='\"' if they enclose a value",
}
_FILLED, _TIGHT = 1, 2  # The marks of a row: it has a value; one without quotes touches its delimiter.

# A layout is these numbers, and then for each column its "pick": its number among those wanted, or -1.
_DELIMITER, _QUOTE, _SPACED, _WARY, _WIDTH, _PICKS = range(6)


class Dialect(NamedTuple):
    """How one file is written. If it is `spaced`, spaces in front of a field are not part of it."""

    delimiter: str
    quote: str | None
    spaced: bool = False
    decimal: str = "."

    def layout(self, picks: Sequence[int] = ()) -> np.ndarray:
        quote = ord(self.quote.replace("auto", '"')) if self.quote else -1
        is_wary = self.quote == "auto" and self.delimiter not in ",;"  # Other files are often written without quoting.
        return np.array([ord(self.delimiter), quote, self.spaced, is_wary, len(picks), *picks], np.int64)


class FoundRows(NamedTuple):
    """Each row's start, width and blankness; where the next starts; whether a space follows each delimiter."""

    starts: np.ndarray
    widths: np.ndarray
    empty: np.ndarray
    end: int
    is_spaced: bool


class Cells(NamedTuple):
    """Fields without their quotes, as `[rows, picks]` arrays. `escaped` is the quote if a field doubles it, or 0."""

    buffer: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    escaped: np.ndarray

    def blobs(self, picks: int | slice = slice(None)) -> Blobs:
        return Blobs(self.buffer, self.starts[:, picks].ravel(), self.stops[:, picks].ravel())


def texts_of(cells: Cells, which: Any, encoding: str | None) -> np.ndarray:
    """One row or column as `str`, or as `bytes` without an encoding. Raises `RowError`."""
    texts = decoded(Blobs(cells.buffer, cells.starts[which].ravel(), cells.stops[which].ravel()), encoding)
    for row in (escaped := cells.escaped[which]).nonzero()[0].tolist():
        quote = chr(escaped[row]) if encoding else bytes([escaped[row]])
        texts[row] = texts[row].replace(2 * quote, quote)
    return texts


def matches(fields: Blobs, words: list[bytes]) -> np.ndarray:
    """Which fields, without their outer spaces, are the word of their column. They are rows of `len(words)`."""
    found, held = np.zeros(len(fields), np.uint8), Blobs.of(words)
    _match(fields.buffer, fields.starts, fields.stops, held.buffer, held.starts, held.stops, found)
    return found.view(bool)


def find_rows(chunk: Chunk, at: int, dialect: Dialect, most: int | None = None) -> FoundRows:
    """The whole rows from `at` on. One with a fault in its quotes is one line. Line ends that end the file are none."""
    size = min(chunk.size - at, most or chunk.size)
    (starts, widths), marks = np.empty((2, size), np.int64), np.empty(size, np.uint8)
    count, end = _find_rows(chunk.buffer, at, chunk.size, chunk.is_last, dialect.layout(), starts, widths, marks)
    return FoundRows(starts[:count], widths[:count], marks[:count] == 0, end, not (marks[:count] & _TIGHT).any())


def split(records: Blobs, layouts: np.ndarray, which: np.ndarray, picks: int) -> Cells:
    """The fields of each record's first row, whose layout is at `which[row]` in `layouts`. Absent ones are empty."""
    starts, stops = np.zeros((2, len(records), picks), np.int64)
    escaped = np.zeros((len(records), picks), np.uint8)
    flat = starts.reshape(-1), stops.reshape(-1), escaped.reshape(-1)
    failed = _split(records.buffer, records.starts, records.stops, layouts, which, *flat)
    if failed >= 0:
        raise RowError(failed, "the row has changed since it was indexed", kind=CorruptRecordError)
    return Cells(records.buffer, starts, stops, escaped)


@helper
def _skip_spaces(buffer: U8, at: int, end: int, delimiter: int) -> int:
    while at < end and load8(buffer, at) == SPACE and delimiter != SPACE:
        at += 1
    return at


@helper
def _field_ends(buffer: U8, at: int, delimiter: int, other: int) -> int:
    """A bit for each of 32 bytes that is one of two delimiters or ends a line."""
    delimiters = equal_bits(buffer, at, delimiter) | equal_bits(buffer, at, other)
    return delimiters | equal_bits(buffer, at, LF) | equal_bits(buffer, at, CR)


@helper
def _row(
    buffer: U8, at: int, end: int, layouts: I64, layout: int, starts: I64Out, stops: I64Out, escaped: U8Out, first: int
) -> tuple[int, int, int]:
    """Store the wanted fields from `first` on. Gives where the row stops, its width, and its marks."""
    delimiter, quote = layouts[layout + _DELIMITER], layouts[layout + _QUOTE]
    is_spaced, known = layouts[layout + _SPACED], layouts[layout + _WIDTH]
    is_aligned = is_spaced and delimiter == SPACE
    other, width, marks = TAB if is_aligned else delimiter, 0, 0
    block, ends = at - 64, 0  # One search serves all the fields of a block, so that none waits for the one before.
    while True:
        start, inner, doubled = at, _skip_spaces(buffer, at, end, delimiter), False
        if inner < end and load8(buffer, inner) == quote:
            start = inner + 1
            stop = find_any(buffer, start, end, quote, quote, quote)
            while stop + 1 < end and load8(buffer, stop + 1) == quote:
                stop, doubled = find_any(buffer, stop + 2, end, quote, quote, quote), True
            if stop == end:
                return end, UNCLOSED, _FILLED
            following, is_blank = _skip_spaces(buffer, stop + 1, end, delimiter), False
            if following < end and load8(buffer, following) not in (delimiter, other, LF, CR):
                return following, STRAY, _FILLED
            block, ends = following + 1 - 64, 0
        else:
            while not ends and block + 64 < end:
                block += 64
                ends = _field_ends(buffer, block, delimiter, other)
                ends |= _field_ends(buffer, block + 32, delimiter, other) << 32
            stop = following = min(block + trailing_zeros(ends), end)
            ends, is_blank = drop_lowest_one(ends), stop == inner
            if is_spaced:
                start = inner
        marks |= (not is_blank) * (_FILLED | _TIGHT * ((start == at) & (inner == at) & (width > 0)))
        if not (is_aligned and is_blank):
            pick = item(layouts, layout + _PICKS + width) if width < known else -1
            if pick >= 0:
                set_item(starts, first + pick, start)
                set_item(stops, first + pick, stop)
                store8(escaped, first + pick, quote * doubled)
            width += 1
        if following == end or load8(buffer, following) not in (delimiter, other):
            return following, width, marks
        at = following + 1


@helper
def _has_whole_rows(buffer: U8, at: int, stop: int, delimiter: int, width: int) -> bool:
    """Whether a row has several lines, and each would have its width if quotes were plain text."""
    end = find_any(buffer, at, stop, LF, CR, CR)
    is_whole = end < stop
    while is_whole and at < stop:
        count = 1
        for i in range(at, end):
            count += load8(buffer, i) == delimiter
        is_whole = count == width or at == end
        at, end = end + 1, find_any(buffer, end + 1, stop, LF, CR, CR)
    return is_whole


@kernel
def _find_rows(
    buffer: U8, at: int, size: int, is_last: bool, layout: I64, starts: I64Out, widths: I64Out, marks: U8Out
) -> tuple[int, int]:
    """The layout has no picks, so `_row` stores nothing."""
    end, count = size, 0
    while end > at and (load8(buffer, end - 1) == LF or load8(buffer, end - 1) == CR):
        end -= 1
    while at < end and count < len(starts):
        stop, widths[count], marks[count] = _row(buffer, at, end, layout, 0, starts, starts, marks, 0)
        is_whole = stop < end or is_last
        if layout[_WARY] and is_whole and _has_whole_rows(buffer, at, stop, layout[_DELIMITER], widths[count]):
            widths[count] = LONE
        if widths[count] < 0 and is_whole:
            stop = find_any(buffer, at, end, LF, CR, CR)
        if stop == end and not is_last:
            break
        starts[count] = at
        count += 1
        at = stop
        while at < end and load8(buffer, at) == CR:
            at += 1
        at = size if at == end else at + (load8(buffer, at) == LF)
    return count, at


@kernel
def _split(
    buffer: U8, firsts: I64, ends: I64, layouts: I64, which: I64, starts: I64Out, stops: I64Out, escaped: U8Out
) -> int:
    picks = len(starts) // max(len(firsts), 1)
    for row in range(len(firsts)):
        width = _row(buffer, firsts[row], ends[row], layouts, which[row], starts, stops, escaped, row * picks)[1]
        if width != layouts[which[row] + _WIDTH]:
            return row
    return -1


@kernel
def _match(buffer: U8, starts: I64, stops: I64, words: U8, firsts: I64, lasts: I64, found: U8Out) -> None:
    for column in range(len(firsts)):
        for cell in range(column, len(starts), len(firsts)):
            at, stop, letter = _skip_spaces(buffer, starts[cell], stops[cell], 0), stops[cell], firsts[column]
            while at < stop and letter < lasts[column] and buffer[at] == words[letter]:
                at, letter = at + 1, letter + 1
            found[cell] = letter == lasts[column] and _skip_spaces(buffer, at, stop, 0) == stop
