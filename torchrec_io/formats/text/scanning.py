"""What the text formats share: one pass over a file in bounded memory, and line numbers for errors."""

from __future__ import annotations

import codecs
import contextlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from ..._native.mapping import map_file
from ..._native.memory import SLACK
from ..._support.lazy import lazy
from ...columns.blobs import Blobs
from ...errors import CorruptRecordError, Place, RecordError, RowError
from ...storage import cache
from ...storage.compression import open_plain
from ...storage.index import FileScan
from ...storage.paths import DataFile
from ..files import FileSource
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
        """Check and sum up a run of the records just found, whose buffer lies at `base` in the file.

        If it raises `RowError` it has summed up nothing, and may be given the other records again.
        """

    @abstractmethod
    def summary(self) -> Any:
        """What to keep of the file, as JSON values."""


class TextSource(FileSource):
    """A record's range runs to the next record, so it includes the lines after it that were left out."""

    encoding: str | None = "utf-8"

    @property
    @abstractmethod
    def scanner_key(self) -> Any:
        """The format, its version and every option that the scanner depends on."""

    @abstractmethod
    def scanner(self) -> Scanner: ...

    @property
    def index_key(self) -> Any:
        return (self.scanner_key, self.skip_damaged) if self.skip_damaged else self.scanner_key

    @lazy
    def summaries(self) -> list[Any]:
        """The scanner's summary of each file."""
        return [summary["intact"] if self.skip_damaged else summary for summary in self.index.each_summary()]

    def compression(self, file: DataFile) -> str | None:
        return detect_compression(file)

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        scanner, crc, count, base = self.scanner(), 0, 0, 0
        faults: list[tuple[int, RowError]] = []

        def show(data: Any) -> None:
            nonlocal crc
            crc = isal_zlib.crc32(data, crc)

        with tempfile.SpooledTemporaryFile(_OFFSETS_IN_MEMORY, dir=None if most else str(cache.directory())) as offsets:
            for starts, end in self.records_in(file, stream, scanner, faults, CHUNK, show):
                offsets.write(starts.data)
                count, base = count + len(starts), end
                if most is not None and count >= most:
                    break
            offsets.write(np.array([base], np.int64).data)
            digest, summary = f"{crc:x}-{base}-{count}", scanner.summary()
            if self.skip_damaged:
                faults.sort(key=lambda fault: fault[0])
                digest += "".join(f"-{error.row}" for _, error in faults)
                summary = {"intact": summary, "damaged": [[str(error), 1] for error in self._placed(file, faults)]}
            return FileScan(_contents(offsets), digest, summary)

    def records_in(
        self,
        file: DataFile,
        stream: BinaryIO,
        scanner: Scanner,
        faults: list[tuple[int, RowError]],
        size: int,
        show: Callable[[Any], None] = lambda data: None,
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Where the records of each `size` bytes start, and where the last ends. `show` sees all that is read.

        `faults` gains those that `skip_damaged` allows, each with its offset, and its row among all of the file's.
        """
        show(start := stream.read(4))
        base, codec = byte_order_mark(start) if self.encoding or start.startswith(codecs.BOM_UTF8) else (0, None)
        rest, count, is_last = np.frombuffer(start, np.uint8)[base:], 0, False
        try:
            scanner.begin(codec)
            while not is_last:
                if len(rest) > MAX_RECORD:
                    cause = f"the record is over the limit of {MAX_RECORD >> 20} MiB"
                    raise TextFault(0, f"{cause}; is a line end or a closing quote missing?")
                chunk = _extended(rest, stream, base, size)
                show(chunk.buffer[len(rest) : chunk.size].data)
                starts, used = scanner.find(chunk)
                records, first = Blobs(chunk.buffer, starts, np.append(starts[1:], used)), count + len(faults)
                for error in _refused(scanner, records, base, first):
                    faults.append((base + int(starts[error.row - first]), error))
                    if len(faults) > self.skip_damaged:
                        self.check_damage(len(faults), *self._placed(file, faults[-1:]))
                starts = np.delete(starts, [error.row - first for _, error in faults[first - count :]])
                yield starts + base, base + used
                count, base, is_last = count + len(starts), base + used, chunk.is_last
                rest = chunk.buffer[used : chunk.size]
        except TextFault as fault:
            raise CorruptRecordError(fault.cause, self.place_at(file, base + fault.at)) from None

    def _placed(self, file: DataFile, faults: list[tuple[int, RowError]]) -> list[RecordError]:
        lines = self._line_numbers(file, [offset for offset, _ in faults])
        return [error.at(Place(file.path, error.row, offset, line)) for (offset, error), line in zip(faults, lines)]

    def place(self, record: int) -> Place:
        found = super().place(record)
        file = next(file for file in self.files if file.path == found.path)
        return self.place_at(file, found.offset or 0, found.record)

    def place_at(self, file: DataFile, offset: int, record: int | None = None) -> Place:
        return Place(file.path, record, offset, *self._line_numbers(file, [offset]))

    def _line_numbers(self, file: DataFile, offsets: Sequence[int]) -> Iterator[int | None]:
        """The lines of ascending offsets. Only messages need them, so the index does not hold them."""
        decoder = codecs.getincrementaldecoder(self.encoding or "latin-1")("replace")
        feeds = returns = at = done = 0
        with contextlib.suppress(OSError, RecordError, UnicodeError), open_plain(file, self.compression(file)) as plain:
            for offset in offsets:
                for start in range(at, offset, CHUNK):
                    text = decoder.decode(plain.read(min(CHUNK, offset - start)))
                    feeds += text.count("\n")
                    returns += 0 if feeds else text.count("\r")
                at, done = offset, done + 1
                yield 1 + (feeds or returns)
        yield from [None] * (len(offsets) - done)


def _refused(scanner: Scanner, records: Blobs, base: int, first: int) -> Iterator[RowError]:
    """Have the scanner inspect the records in order, and give their faults, with rows counted from `first`."""
    try:
        if len(records):
            scanner.inspect(records, base)
    except RowError as error:
        row, middle = error.row, (error.row + 1 + len(records)) // 2  # In halves, or many faults take square time.
        yield RowError(first + row, error.cause, error.feature, error.kind)
        yield from _refused(scanner, records[:row], base, first)
        yield from _refused(scanner, records[row + 1 : middle], base, first + row + 1)
        yield from _refused(scanner, records[middle:], base, first + middle)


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


def _extended(rest: np.ndarray, stream: Any, base: int, more: int) -> Chunk:
    """`rest` and more of the stream. A long record gets more at a time, or finding its end would take square time."""
    wanted = len(rest) + max(more, len(rest) // 4)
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
