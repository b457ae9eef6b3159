"""The pass over a CSV file that finds its rows, checks them and sums up its columns."""

from __future__ import annotations

from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from ..blobs import Blobs
from ..errors import CorruptRecordError, RowError
from ..features import Feature
from .csv_decode import Decoder, cells_of, texts_of
from .csv_header import Header, Options, read_header
from .csv_infer import Tally
from .csv_rows import find_rows
from .decoding import is_decodable
from .numbers import parse_numbers
from .scanning import Chunk, Scanner

TOTALS = "the last row holds the totals of the others"


class Choice(NamedTuple):
    """What the scan looks at.

    Attributes:
        inferred: the columns to infer, or None for all but `given`.
        texts: the columns that were given as str.
        tried: if damage is left out, the features that a row must fit.
    """

    inferred: list[str] | None
    given: list[str]
    texts: list[str]
    tried: dict[str, Feature] | None


class CsvScanner(Scanner):
    def __init__(self, options: Options, choice: Choice) -> None:
        self._options, self._choice = options, choice
        self._header: Header | None = None
        self._tally, self._has_totals = Tally([], options.encoding), False

    def find(self, chunk: Chunk) -> tuple[np.ndarray, int]:
        self._is_first, self._is_last = self._header is None, chunk.is_last
        header = self._header = self._header or read_header(chunk, self._options)
        if header is None:
            return np.empty(0, np.int64), 0
        if self._is_first:
            self._choose(header)
        rows, policy = find_rows(chunk, header.end if self._is_first else 0, header.dialect), self._options.empty_rows
        kept = ~rows.empty | ((rows.widths == len(header.names)) & (policy != "skip"))
        self._starts, self._widths, self._empty = rows.starts[kept], rows.widths[kept], rows.empty[kept]
        return self._starts, rows.end

    def _choose(self, header: Header) -> None:
        """Slots go to the columns to infer, then to those given as str, then to those without a name."""
        inferred, given = self._choice.inferred, {"", *self._choice.given}
        wanted = set(header.names) - given if inferred is None else set(inferred)
        self._tally = Tally([name for name in header.names if name in wanted], self._options.encoding)
        groups = wanted, set(self._choice.texts), {""}
        self._columns = [column for group in groups for column, name in enumerate(header.names) if name in group]
        slots = {column: slot for slot, column in enumerate(self._columns)}
        self._layout = header.dialect.layout([slots.get(column, -1) for column in range(len(header.names))])
        tried = {name: feature for name, feature in (self._choice.tried or {}).items() if name in header.names}
        self._trial = Decoder(tried, [self.summary()], self._options) if tried else None

    def inspect(self, records: Blobs, base: int) -> None:
        assert self._header
        header, first, files = self._header, self._starts.searchsorted(records.starts[0]), np.zeros_like(records.starts)
        widths, empty = self._widths[first : first + len(records)], self._empty[first : first + len(records)]
        if (misfits := widths != len(header.names)).any():
            row = misfits.argmax()
            cause = header.misfit(int(widths[row]), self._is_first and first + row < 10)
            raise RowError(row, cause, kind=CorruptRecordError)
        if self._options.empty_rows is None and empty.any():
            cause = "the row is empty; pass empty_rows='skip', or 'keep' if it is a record with every value missing"
            raise RowError(empty.argmax(), cause, kind=CorruptRecordError)
        if self._trial:
            self._trial(records, files)
        if not self._columns:
            return
        cells = cells_of(records, self._layout, files, len(self._columns), self._options)
        is_text = is_decodable(records.buffer[records.starts[0] : records.stops[-1]], self._options.encoding)
        for slot, column in enumerate(self._columns) if not is_text or "" in header.names else ():
            if header.names[column]:
                texts_of(cells, slot, header.names[column], self._options, "str")
            elif (filled := cells.stops[:, slot] > cells.starts[:, slot]).any():
                raise RowError(filled.argmax(), header.unnamed(column))
        if width := len(self._tally.names):
            parsed = parse_numbers(cells.blobs(slice(width)), header.dialect.point)
            is_end = self._is_last and first + len(records) == len(self._starts)
            if is_end and self._tally.end_in_totals(parsed, records.view(-1)):
                if self._choice.tried is not None:
                    raise RowError(len(records) - 1, TOTALS)
                self._has_totals, parsed = True, parsed.take(slice(-width))
            self._tally.add(parsed, base)

    def summary(self) -> Any:
        if not self._header:
            return None
        seen = {name: astuple(found) for name, found in self._tally.seen().items()}
        return {"dialect": self._header.dialect, "names": self._header.names, "seen": seen, "totals": self._has_totals}
