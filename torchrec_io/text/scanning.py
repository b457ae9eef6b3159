"""What the text formats share: one pass over a file in bounded memory, and line numbers for errors."""

from __future__ import annotations

import codecs
import contextlib
import tempfile
from abc import ABC, abstractmethod
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from ..blobs import Blobs
from ..errors import CorruptRecordError, Place, RecordError, RowError
from ..mapping import map_file
from ..native.memory import SLACK
from ..sources.files import FileSource
from ..storage import cache
from ..storage.compression import open_plain
from ..storage.index import FileScan
from ..storage.paths import DataFile
from .decoding import byte_order_mark, detect_compression

MAX_RECORD = 256 << 20
CHUNK = 1 << 20
_OFFSETS_IN_MEMORY = 8 << 20

LF, CR, TAB, SPACE = b"\n\r\t "


class Chunk(NamedTuple):
    """The first `size` bytes of `buffer`, which lie at `base` in the file. They start where a record may."""

    buffer: np.ndarray
    size: int
    base: int
    is_last: bool


class TextFault(Exception):
    """A fault at an offset of a chunk."""

    def __init__(self, at: Any, cause: str) -> None:
        super().__init__(at, cause)
        self.at, self.cause = int(at), cause


class Scanner(ABC):
    """One format's state during the pass over one file."""

    def begin(self, codec: str | None) -> None:
        """Take note of the codec that the file's byte-order mark names. Raises `TextFault`."""
        if codec not in (None, "utf-8"):
            raise TextFault(0, f"the file is {str(codec)[:6].upper()} text; save it as UTF-8")

    @abstractmethod
    def find(self, chunk: Chunk) -> tuple[np.ndarray, int]:
        """Where the chunk's whole records start, and how many of its bytes are dealt with. Raises `TextFault`."""

    @abstractmethod
    def inspect(self, records: Blobs, base: int) -> None:
        """Check and sum up the records just found, whose buffer lies at `base` in the file. Raises `RowError`."""

    @abstractmethod
    def summary(self) -> Any:
        """What to keep of the file, as JSON values."""


class TextSource(FileSource):
    """A record's range runs to the next record, so it includes any comments and blank lines that follow it."""

    encoding: str | None = "utf-8"

    @abstractmethod
    def scanner(self) -> Scanner: ...

    def compression(self, file: DataFile) -> str | None:
        return detect_compression(file)

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        scanner, start = self.scanner(), stream.read(4)
        base, codec = byte_order_mark(start) if self.encoding or start.startswith(codecs.BOM_UTF8) else (0, None)
        rest, crc, count, is_last = np.frombuffer(start, np.uint8)[base:], isal_zlib.crc32(start), 0, False
        with tempfile.SpooledTemporaryFile(_OFFSETS_IN_MEMORY, dir=None if most else str(cache.directory())) as offsets:
            try:
                scanner.begin(codec)
                while not is_last and (most is None or count < most):
                    if len(rest) > MAX_RECORD:
                        cause = f"the record is over the limit of {MAX_RECORD >> 20} MiB"
                        raise TextFault(0, f"{cause}; is a line end or a closing quote missing?")
                    chunk = _extended(rest, stream, base)
                    crc = isal_zlib.crc32(chunk.buffer[len(rest) : chunk.size].data, crc)
                    starts, used = scanner.find(chunk)
                    if len(starts):
                        scanner.inspect(Blobs(chunk.buffer, starts, np.append(starts[1:], used)), base)
                        offsets.write((starts + base).data)
                    count, base, is_last = count + len(starts), base + used, chunk.is_last
                    rest = chunk.buffer[used : chunk.size]
            except TextFault as fault:
                raise CorruptRecordError(fault.cause, self.place_at(file, base + fault.at)) from None
            except RowError as error:
                raise error.at(self.place_at(file, base + int(starts[error.row]), count + error.row)) from None
            offsets.write(np.array([base], np.int64).data)
            return FileScan(_contents(offsets), f"{crc:x}-{base}-{count}", scanner.summary())

    def place(self, record: int) -> Place:
        found = super().place(record)
        file = next(file for file in self.files if file.path == found.path)
        return self.place_at(file, found.offset or 0, found.record)

    def place_at(self, file: DataFile, offset: int, record: int | None = None) -> Place:
        """Counts the lines up to `offset`. Only messages need that, so the index does not hold them."""
        decoder = codecs.getincrementaldecoder(self.encoding or "latin-1")("replace")
        feeds = returns = 0
        with contextlib.suppress(OSError, RecordError, UnicodeError), open_plain(file, self.compression(file)) as plain:
            for at in range(0, offset, CHUNK):
                text = decoder.decode(plain.read(min(CHUNK, offset - at)))
                feeds += text.count("\n")
                returns += 0 if feeds else text.count("\r")
            return Place(file.path, record, offset, 1 + (feeds or returns))
        return Place(file.path, record, offset)


def whole_lines(chunk: Chunk, codec: str = "utf-8") -> tuple[np.ndarray, int]:
    """Where each of the chunk's whole lines starts, and where the last one ends. Raises `TextFault`."""
    width = len("\n".encode(codec))
    units = chunk.buffer[: chunk.size - chunk.size % width].view(f"u{width}")
    feed, carriage_return = np.frombuffer("\n\r".encode(codec), units.dtype)
    ends = (np.flatnonzero(units == feed) + 1) * width
    if not len(ends) and chunk.base <= 4:
        if ((units[:-1] == carriage_return) & (units[1:] != carriage_return)).any():
            raise TextFault(0, "the lines end in CR alone, as on a classic Mac; save the file with LF or CRLF")
    bounds = np.concatenate([[0], ends])
    return (bounds, chunk.size) if chunk.is_last and bounds[-1] < chunk.size else (bounds[:-1], int(bounds[-1]))


def _extended(rest: np.ndarray, stream: Any, base: int) -> Chunk:
    """`rest` and more of the stream. A long record gets more at a time, or finding its end would take square time."""
    wanted = len(rest) + max(CHUNK, len(rest) // 4)
    buffer = np.empty(wanted + SLACK, np.uint8)
    buffer[: len(rest)] = rest
    size = len(rest)
    while size < wanted and (got := stream.readinto(buffer[size:wanted].data)):
        size += got
    buffer[size : size + SLACK] = 0
    return Chunk(buffer[: size + SLACK], size, base, size < wanted)


def _contents(offsets: Any) -> np.ndarray:
    size = offsets.tell()
    offsets.seek(0)
    data = map_file(offsets.fileno(), size) if size > _OFFSETS_IN_MEMORY else offsets.read()
    return np.frombuffer(data, np.int64)
