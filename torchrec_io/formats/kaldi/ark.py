"""Reading Kaldi archives of matrices and vectors.

Files are opened here, and never by Kaldi's code, which would run a name that ends in `|`. It only ever gets a copy of
one compressed matrix whose size has been checked.
"""

from __future__ import annotations

import os
import re
import struct
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._native.memory import with_slack
from ...columns.blobs import Blobs
from ...errors import CorruptRecordError, Place, RowError
from ...storage.compression import open_plain
from ...storage.paths import DataFile
from ..text.decoding import byte_order_mark, detect_compression
from ..text.numbers import parse_numbers

MAX_ENTRY = 1 << 30
_MAX_KEY = 4096
_PLAIN = {b"FM ": ("<f4", 2), b"DM ": ("<f8", 2), b"FV ": ("<f4", 1), b"DV ": ("<f8", 1)}
_COMPRESSED = {b"CM ": (8, 1), b"CM2 ": (0, 2), b"CM3 ": (0, 1)}  # Bytes for each column, and for each value.
_SIZED_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])
_SCRIPT = re.compile(rb".*(:\d+(\[.*\])?|\||\.wav|\.flac)\s*")


class Entry(NamedTuple):
    """A vector of floats is one step, and a vector of integers has one value a step."""

    key: str
    matrix: np.ndarray
    place: Place


def read_archive(file: DataFile) -> Iterator[Entry]:
    with open_plain(file, detect_compression(file)) as stream:
        yield from _Reader(file.path, stream).entries()


class _Reader:
    def __init__(self, path: str, stream: Any) -> None:
        self._stream, self._offset, self._line = stream, 0, 1
        self._key, self._place = "", Place(path, 0, 0)

    def entries(self) -> Iterator[Entry]:
        size, codec = byte_order_mark(self._stream.peek(4)[:4])
        if codec not in (None, "utf-8"):
            raise self._error(f"the file is {str(codec)[:6].upper()} text; save it as UTF-8")
        self._read(size)
        record = 0
        while self._next_key(record):
            if self._stream.peek(1)[:1] == b"\0":
                matrix = self._binary()
            else:
                self._place = self._place._replace(line=self._line)
                matrix = self._text()
            yield Entry(self._key, matrix, self._place)
            record += 1

    def _error(self, cause: str, line: int | None = None) -> CorruptRecordError:
        place = self._place if line is None else self._place._replace(line=line)
        return CorruptRecordError(f"utterance {self._key!r} {cause}" if self._key else cause, place)

    def _read(self, size: int) -> bytes:
        """In pieces, so that a false size allocates nothing."""
        if not 0 <= size <= MAX_ENTRY:
            raise self._error(f"claims {size} bytes, and the limit is {MAX_ENTRY}")
        pieces = []
        while size:
            if not (piece := self._stream.read(min(size, 1 << 24))):
                raise self._error("is cut short")
            pieces.append(piece)
            size, self._offset = size - len(piece), self._offset + len(piece)
        return b"".join(pieces)

    def _next_key(self, record: int) -> bool:
        """Read up to the blank after the next id, but not past the end of its line."""
        while self._stream.peek(1)[:1].isspace():
            self._line += self._read(1) == b"\n"
        self._key, self._place, key = "", Place(self._place.path, record, self._offset), b""
        while (byte := self._stream.peek(1)[:1]) > b" " and len(key) < _MAX_KEY:
            key += self._read(1)
        if not key and not byte:
            return False
        if byte not in b" \t\r\n" or not (byte or self._line > 1):
            raise self._error("an utterance id and a space are expected here; is this a Kaldi archive?")
        self._read(int(byte in (b" ", b"\t")))
        try:
            self._key = key.decode()
        except UnicodeDecodeError:
            raise self._error(f"the utterance id {key[:60]!r} is not UTF-8 text") from None
        if not self._stream.peek(1):
            raise self._error("is cut short")
        return True

    def _binary(self) -> np.ndarray:
        if self._read(2) != b"\0B":
            raise self._error("is neither text nor marked as binary")
        if self._stream.peek(1)[:1] == b"\4":
            items = np.frombuffer(self._read(5 * self._size()), _SIZED_INTEGER)
            if (items["size"] != 4).any():
                raise self._error("is not a vector of 32-bit integers")
            return items["value"][:, None]
        kind = self._read(3)
        kind += self._read(1) if kind in (b"CM2", b"CM3") else b""
        if kind in _COMPRESSED:
            return self._compressed(kind)
        if kind not in _PLAIN:
            raise self._error(f"is of the kind {kind!r}; only matrices and vectors can be converted")
        dtype, axes = _PLAIN[kind]
        rows, columns = self._size() if axes == 2 else 1, self._size()
        values = np.frombuffer(self._read(rows * columns * np.dtype(dtype).itemsize), dtype)
        return values.reshape(rows if columns else 0, columns)

    def _size(self) -> int:
        width, size = struct.unpack("<bi", self._read(5))
        if width != 4 or size < 0:
            raise self._error("has a damaged size")
        return size

    def _compressed(self, kind: bytes) -> np.ndarray:
        header = self._read(16)
        (rows, columns), (per_column, per_value) = struct.unpack("<8xii", header), _COMPRESSED[kind]
        if min(rows, columns) < 0:
            raise self._error("has a damaged size")
        data = self._read(columns * (per_column + rows * per_value))
        if not rows * columns:
            # Kaldi writes an empty compressed matrix with four more bytes than it reads.
            self._read(4 * (self._stream.peek(1)[:1] == b"\0"))
            return np.empty((0, 0), np.float32)
        try:
            import kaldi_native_io
        except ImportError:
            raise ImportError("compressed Kaldi matrices need: pip install 'torchrec_io[kaldi]'") from None
        with tempfile.NamedTemporaryFile(suffix=".matrix") as copy:
            copy.write(b"\0B" + kind + header + data)
            copy.flush()
            matrix = kaldi_native_io.FloatMatrix.read(os.path.abspath(copy.name))
        return np.array(matrix.numpy())

    def _text(self) -> np.ndarray:
        first, lines = self._line, [self._next_line(0)]
        is_matrix = lines[0].lstrip().startswith(b"[")
        if is_matrix:
            lines[0] = lines[0].lstrip()[1:]
            while b"]" not in lines[-1]:
                lines.append(self._next_line(self._offset - (self._place.offset or 0)))
                if not lines[-1] or b"[" in lines[-1]:
                    raise self._error("has no closing ], so it is cut short")
            lines[-1], _, after = lines[-1].partition(b"]")
            if after.strip():
                raise self._error("has text after its closing ]", self._line - after.endswith(b"\n"))
        elif _SCRIPT.fullmatch(lines[0]):
            raise self._error("names another file, as in an .scp list; pass the archives themselves")
        fields, owners = _words(lines)
        try:
            values = parse_numbers(fields).values(np.dtype(np.float64 if is_matrix else np.int64))
        except RowError as error:
            raise self._error(error.cause, first + int(owners[error.row])) from None
        if not is_matrix or not len(values):
            return values[:, None]
        filled, widths = np.unique(owners, return_counts=True)
        if (widths != widths[0]).any():
            row = (widths != widths[0]).argmax()
            raise self._error(f"has a row of {widths[row]} values after rows of {widths[0]}", first + int(filled[row]))
        return values.reshape(len(widths), -1)

    def _next_line(self, used: int) -> bytes:
        line = self._stream.readline(MAX_ENTRY - used + 1)
        if used + len(line) > MAX_ENTRY:
            raise self._error(f"is over the limit of {MAX_ENTRY} bytes")
        if b"\r" in line.strip():
            raise self._error("has lines that end in CR alone; save the file with LF or CRLF")
        self._offset, self._line = self._offset + len(line), self._line + line.endswith(b"\n")
        return line


def _words(lines: list[bytes]) -> tuple[Blobs, np.ndarray]:
    """What lies between white space, and the line of each."""
    buffer = with_slack(b" ", *lines)
    edges = np.flatnonzero(np.diff(buffer > ord(" "))) + 1
    starts, stops = edges[::2].copy(), edges[1::2].copy()
    return Blobs(buffer, starts, stops), np.cumsum([len(line) for line in lines]).searchsorted(starts)
