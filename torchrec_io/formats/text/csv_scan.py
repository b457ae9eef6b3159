"""The pass over a CSV file that finds its rows, checks them and sums up its columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...columns.blobs import Blobs
from ...errors import CorruptRecordError, RowError
from ...features import Request
from .csv_decode import Decoder
from .csv_header import HEADER_OR_DATA, Header, Options, read_header
from .csv_infer import Tally
from .csv_rows import PLAIN_QUOTES, QUOTE_FAULTS, Cells, find_rows, matches
from .decoding import excerpt, is_decodable
from .numbers import parse_numbers
from .scanning import Chunk, Scanner, TextFault

_TITLE = "if there is a title above the header, pass skip= with its count of lines"


class CsvScanner(Scanner):
    """It refuses every row that could not be decoded, so that none raises in the middle of a pass."""

    def __init__(self, options: Options, request: Request, skips_damage: bool) -> None:
        self._options, self._request, self._skips_damage = options, request, skips_damage
        self._header: Header | None = None

    def find(self, chunk: Chunk) -> tuple[np.ndarray, int]:
        self._is_first, self._is_last = self._header is None, chunk.is_last
        header = self._header = self._header or read_header(chunk, self._options, self._request)
        if header is None:
            return np.empty(0, np.int64), 0
        if self._is_first:
            self._choose(header)
        rows, policy = find_rows(chunk, header.end if self._is_first else 0, header.dialect), self._options.empty_rows
        if not rows.is_spaced and self._options.trim is None and header.dialect.delimiter != " ":
            self._header = header._replace(dialect=header.dialect._replace(spaced=False))
        kept = ~rows.empty | ((rows.widths == len(header.names)) & (policy != "skip"))
        if chunk.is_last and not (policy or self._skips_damage):  # Spreadsheets leave rows such as ,, below a table.
            kept &= np.logical_or.accumulate(~rows.empty[::-1])[::-1]
        self._starts, self._widths, self._empty = rows.starts[kept], rows.widths[kept], rows.empty[kept]
        return self._starts, rows.end

    def _choose(self, header: Header) -> None:
        named, rest = self._request
        given = {name: feature for name in header.names if (feature := named.get(name))}
        inferred = [name for name in header.names if name and name not in given and (rest or name in named)]
        self._texts = inferred + [name for name, feature in given.items() if feature.dtype == "str"]
        self._unnamed = {f" {column}": column for column, name in enumerate(header.names) if not name}
        form = {"dialect": header.dialect, "names": [name or f" {column}" for column, name in enumerate(header.names)]}
        self._decoder = Decoder(given, [form], self._options, [*inferred, *self._unnamed])
        self._tally = Tally(inferred, self._options.encoding)

    def inspect(self, records: Blobs, base: int) -> None:
        assert self._header
        header, first = self._header, self._starts.searchsorted(records.starts[0])
        widths, empty = self._widths[first : first + len(records)], self._empty[first : first + len(records)]
        if (misfits := widths != len(header.names)).any():
            row, width = misfits.argmax(), int(widths[misfits][0])
            cause = f"the row has {width} field{'s' * (width != 1)} where {len(header.names)} are expected"
            cause += f", with {header.dialect.delimiter!r} as the delimiter"
            if width > len(header.names):
                cause += "; a value with that in it, such as a number with a decimal comma, needs quotes"
            cause += f"; {PLAIN_QUOTES}" * bool(header.dialect.quote and b'"' in bytes(records.view(row)))
            cause += f"; {_TITLE}" * bool(self._is_first and first + row < 10)
            raise RowError(row, QUOTE_FAULTS.get(width, cause), kind=CorruptRecordError)
        if self._options.empty_rows is None and empty.any():
            cause = "the row is empty; pass empty_rows='skip', or 'keep' if it is a record with every value missing"
            raise RowError(empty.argmax(), cause, kind=CorruptRecordError)
        cells = self._decoder.cells(records, np.zeros_like(records.starts))
        self._check_values(records, cells)
        if self._tally.names:
            parsed = parse_numbers(cells.blobs(slice(len(self._tally.names))), self._decoder.points)
            if header.is_guess:
                self._refuse_recurring_names(parsed.fields)
            if self._is_last and self._empty[first + len(records) :].all():
                self._tally.refuse_totals(parsed, records.view(-1))
            self._tally.add(parsed, base)

    def _check_values(self, records: Blobs, cells: Cells) -> None:
        for name, column in self._unnamed.items():
            if (filled := ~matches(cells.blobs(self._decoder.picks[name]), [b""])).any():
                cause = f"column {column} has values but no name in the header"
                raise RowError(filled.argmax(), f"{cause}; {_TITLE}, or else name them all in header=[...]")
        if not is_decodable(records.buffer[records.starts[0] : records.stops[-1]], self._options.encoding):
            for name in self._texts:
                self._decoder.texts(cells, name)
        self._decoder.check(cells)

    def _refuse_recurring_names(self, fields: Blobs) -> None:
        if (found := matches(fields, [name.encode(self._options.encoding) for name in self._tally.names])).any():
            cause = f"{excerpt(fields, int(found.argmax()))} recurs: the header is repeated, or the first row is data"
            raise TextFault(fields.starts[found.argmax()], f"{cause}; {HEADER_OR_DATA}")

    def summary(self) -> Any:
        if not self._header:
            return None
        dialect, names, *_ = self._header
        return {"dialect": dialect, "names": names, "seen": self._tally.seen(), "examples": self._tally.examples}
