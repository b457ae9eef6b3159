"""CSV syntax: where rows and fields start and stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..blobs import Blobs
from ..errors import CorruptRecordError, RowError
from ..native.delimiters import equal_bits, find_any
from ..native.jit import I64, U8, I64Out, U8Out, helper, kernel
from ..native.memory import drop_lowest_one, item, load8, set_item, store8, trailing_zeros
from .scanning import CR, LF, SPACE, Chunk

# In place of a row's count of fields.
UNCLOSED, STRAY = -1, -2
_QUOTE_FAULTS = {UNCLOSED: "a quote is never closed", STRAY: "a quoted field has text after its closing quote"}

# A layout is these numbers, and then for each column its slot among those wanted, or -1.
_DELIMITER, _QUOTE, _SPACED, _WIDTH, _SLOTS = range(5)
_NOWHERE, _NO_FLAGS = np.empty(0, np.int64), np.empty(0, np.uint8)


class Dialect(NamedTuple):
    """How one file is written. `spaced` means that spaces after a delimiter are not part of a field."""

    delimiter: str
    quote: str | None
    spaced: bool = False
    decimal: str = "."

    @property
    def point(self) -> np.ndarray:
        return np.frombuffer(self.decimal.encode(), np.uint8)

    def layout(self, slots: Sequence[int] = ()) -> np.ndarray:
        quote = ord(self.quote) if self.quote else -1
        return np.array([ord(self.delimiter), quote, self.spaced, len(slots), *slots], np.int64)


class Rows(NamedTuple):
    """Each row's start, its count of fields, and whether all of them are blank. `end` is where the next row starts."""

    starts: np.ndarray
    widths: np.ndarray
    empty: np.ndarray
    end: int


class Cells(NamedTuple):
    """Fields without their quotes, as `[rows, slots]` arrays. `escaped` marks those with doubled quotes in them."""

    buffer: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    escaped: np.ndarray

    def blobs(self, slots: int | slice) -> Blobs:
        return Blobs(self.buffer, self.starts[:, slots].ravel(), self.stops[:, slots].ravel())

    def blank_out(self, word: bytes) -> None:
        """Make the fields that are `word` empty."""
        starts, stops = self.starts.reshape(-1), self.stops.reshape(-1)
        found = np.flatnonzero(stops - starts == len(word))
        for at, byte in enumerate(word):
            found = found[self.buffer[starts[found] + at] == byte]
        stops[found] = starts[found]


def find_rows(chunk: Chunk, at: int, dialect: Dialect, most: int | None = None) -> Rows:
    """The whole rows from `at` on. One with a fault in its quotes is one line. Line ends that end the file are none."""
    size = min(chunk.size - at, most or chunk.size)
    (starts, widths), empty = np.empty((2, size), np.int64), np.empty(size, np.uint8)
    count, end = _find_rows(
        chunk.buffer, at, chunk.size, chunk.is_last, dialect.layout(), starts, widths, empty, _NOWHERE, _NO_FLAGS
    )
    return Rows(starts[:count], widths[:count], empty[:count].view(bool), end)


def split(records: Blobs, layouts: np.ndarray, which: np.ndarray, slots: int) -> Cells:
    """The fields of each record's first row, whose layout is at `which[row]` in `layouts`. Absent ones are empty."""
    starts, stops = np.empty((2, len(records), slots), np.int64)
    escaped = np.zeros((len(records), slots), np.uint8)
    flat = starts.reshape(-1), stops.reshape(-1), escaped.reshape(-1)
    failed = _split(records.buffer, records.starts, records.stops, layouts, which, *flat)
    if failed >= 0:
        raise RowError(failed, "the row has changed since it was indexed", kind=CorruptRecordError)
    return Cells(records.buffer, starts, stops, escaped)


def quote_fault(width: int) -> str:
    return f"{_QUOTE_FAULTS[width]}; write a quote in a quoted field twice, or pass quote=None if quotes are plain text"


@helper
def _skip_spaces(buffer: U8, at: int, end: int, delimiter: int) -> int:
    while at < end and load8(buffer, at) == SPACE and delimiter != SPACE:
        at += 1
    return at


@helper
def _field_ends(buffer: U8, at: int, delimiter: int) -> int:
    """A bit for each of 64 bytes that is a delimiter or ends a line."""
    low = equal_bits(buffer, at, delimiter) | equal_bits(buffer, at, LF) | equal_bits(buffer, at, CR)
    high = equal_bits(buffer, at + 32, delimiter) | equal_bits(buffer, at + 32, LF) | equal_bits(buffer, at + 32, CR)
    return low | high << 32


@helper
def _row(
    buffer: U8, at: int, end: int, layouts: I64, layout: int, starts: I64Out, stops: I64Out, escaped: U8Out, first: int
) -> tuple[int, int, bool]:
    """Store the wanted fields from `first` on. Gives where the row stops, its width, and whether it is all blank."""
    delimiter, quote = layouts[layout + _DELIMITER], layouts[layout + _QUOTE]
    is_spaced, known = layouts[layout + _SPACED], layouts[layout + _WIDTH]
    width, is_empty = 0, True
    block, ends = at - 64, 0  # One search serves all the fields of a block, so that none waits for the one before.
    while True:
        start, inner, doubled = at, _skip_spaces(buffer, at, end, delimiter), False
        if inner < end and load8(buffer, inner) == quote:
            start = inner + 1
            stop = find_any(buffer, start, end, quote, quote, quote)
            while stop + 1 < end and load8(buffer, stop + 1) == quote:
                stop, doubled = find_any(buffer, stop + 2, end, quote, quote, quote), True
            if stop == end:
                return end, UNCLOSED, False
            at, is_empty = _skip_spaces(buffer, stop + 1, end, delimiter), False
            if at < end and load8(buffer, at) != delimiter and load8(buffer, at) != LF and load8(buffer, at) != CR:
                return at, STRAY, False
            block, ends = at + 1 - 64, 0
        else:
            while not ends and block + 64 < end:
                block, ends = block + 64, _field_ends(buffer, block + 64, delimiter)
            stop = at = min(block + trailing_zeros(ends), end)
            ends = drop_lowest_one(ends)
            is_empty &= stop == inner
            if is_spaced:
                start = inner
        slot = item(layouts, layout + _SLOTS + width) if width < known else -1
        if slot >= 0:
            set_item(starts, first + slot, start)
            set_item(stops, first + slot, stop)
            store8(escaped, first + slot, doubled)
        width += 1
        if at == end or load8(buffer, at) != delimiter:
            return at, width, is_empty
        at += 1


@kernel
def _find_rows(
    buffer: U8,
    at: int,
    size: int,
    is_last: bool,
    layout: I64,
    starts: I64Out,
    widths: I64Out,
    empty: U8Out,
    nowhere: I64Out,
    no_flags: U8Out,
) -> tuple[int, int]:
    end, count = size, 0
    while end > at and (load8(buffer, end - 1) == LF or load8(buffer, end - 1) == CR):
        end -= 1
    while at < end and count < len(starts):
        stop, widths[count], empty[count] = _row(buffer, at, end, layout, 0, nowhere, nowhere, no_flags, 0)
        if widths[count] == STRAY or (widths[count] == UNCLOSED and is_last):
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
    slots = len(starts) // max(len(firsts), 1)
    for cell in range(len(starts)):
        starts[cell] = stops[cell] = 0
    for row in range(len(firsts)):
        width = _row(buffer, firsts[row], ends[row], layouts, which[row], starts, stops, escaped, row * slots)[1]
        if width != layouts[which[row] + _WIDTH]:
            return row
    return -1
