"""The index of a stream, which grows as the files are read."""

from __future__ import annotations

import collections
import io
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from .._support.threads import in_threads
from ..columns.blobs import Blobs
from ..columns.column import cut, offsets_of
from ..errors import Place
from . import cache
from .arrays import read_arrays
from .datafile import DataFile
from .extents import FILE_SHIFT, Extents
from .gather import NO_CHECKSUMS, Checksums, Reader
from .readahead import Ranges
from .staging import TRAILER

FILE_BITS = 32
"""A record's number is that of its file, shifted by this, and its own in the file."""

_OPEN_FILES, _HELD_OFFSETS = 64, 1 << 24

Walk = Callable[[DataFile, BinaryIO, int], Iterator[np.ndarray]]
"""Gives the starts of a file's next records and the end of the last, and reads about so many bytes at a time."""


class _Reading:
    """One file as far as it has been read. `bounds` has the start of each record, and the end of the last."""

    def __init__(self, pieces: Iterator[np.ndarray]) -> None:
        self.pieces, self.lock, self.is_over = pieces, threading.Lock(), False
        self.bounds = np.empty(0, np.int64)

    def extend(self, is_enough: Callable[[int, int], bool]) -> None:
        """Read on until `is_enough`, which is given the records so far and their end."""
        with self.lock:
            parts, count = [self.bounds], max(len(self.bounds) - 1, 0)
            while not self.is_over and not is_enough(count, int(parts[-1][-1]) if count else 0):
                if (piece := next(self.pieces, None)) is None:
                    break
                parts[-1:], count = [parts[-1][:-1], piece], count + len(piece) - 1
            self.bounds = np.concatenate(parts) if len(parts) > 1 else self.bounds
            self.is_over = self.is_over or not is_enough(count, int(self.bounds[-1]) if count else 0)


class GrowingIndex:
    """Stands in for an `Index`. A record's number is that of its file, shifted by `FILE_BITS`, and its own there.

    Args:
        key: tells the ways to `walk` apart.
        counts: the records of each file, if they are known.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        compression: Callable[[DataFile], str | None],
        walk: Walk,
        key: object,
        verify: bool,
        counts: Sequence[int] | None,
    ) -> None:
        self.files, self._detect, self._walk, self._key, self._counts = files, compression, walk, key, counts
        self.firsts = np.arange(len(files) + 1) << FILE_BITS
        self.compressions = [None if file.is_remote else compression(file) for file in files]
        self._detected = [not file.is_remote for file in files]
        self.reader = _Reader(files, self.compressions, verify, self._compression)
        self._pid = 0

    def _compression(self, file: int) -> str | None:
        if not self._detected[file]:
            self.compressions[file], self._detected[file] = self._detect(self.files[file]), True
        return self.compressions[file]

    def _extended(self, file: int, is_enough: Callable[[int, int], bool]) -> _Reading:
        if self._pid != os.getpid():  # A forked child starts afresh, since its parent's threads may have held locks.
            self._lock, self._open = threading.Lock(), collections.OrderedDict[int, _Reading]()
            self._pid = os.getpid()
        with self._lock:
            if (reading := self._open.pop(file, None)) is None:
                reading = _Reading(self._pieces(file))
                held = sum(len(other.bounds) + 1024 for other in self._open.values()) if not file % 8 else 0
                while held > _HELD_OFFSETS and len(self._open) > _OPEN_FILES:
                    held -= len(self._open.popitem(last=False)[1].bounds) + 1024
            self._open[file] = reading
        try:
            reading.extend(is_enough)
        except BaseException:
            reading.pieces, reading.bounds = self._pieces(file), reading.bounds[:0]  # A generator would seem finished.
            raise
        return reading

    def _pieces(self, file: int) -> Iterator[np.ndarray]:
        count, described = 0, self.files[file]
        with io.BufferedReader(_Plain(self.reader, file, described)) as stream:
            for piece in self._walk(described, stream, min(self.reader.grid, 1 << 20)):
                count += len(piece) - 1
                yield piece
        if self._counts is None:
            cache.arrays(cache.entry("count", self._key, described), lambda: (count, {}))

    def known_count(self, file: int) -> int | None:
        if self._counts is not None:
            return self._counts[file]
        found = read_arrays(cache.entry("count", self._key, self.files[file]))
        return found.note if found else None

    def reach(self, files: Sequence[int], stop: int, then: tuple[Sequence[int], int]) -> list[tuple[int, bool]]:
        """For each file, the records that start before a plain byte, and whether they are all. `then` is asked next."""

        def reach(file: int, stop: int = stop) -> tuple[int, bool]:
            reading = self._extended(file, lambda count, end: end > stop)
            is_over, bounds = reading.is_over, reading.bounds
            count = int(bounds[:-1].searchsorted(stop))
            return count, is_over and count >= len(bounds) - 1

        extents = self.reader.extents
        self._expect(files, stop)
        found = in_threads(reach, files, extents.threads)
        self._expect(*then)
        for file in then[0]:
            extents.ahead(reach, file, then[1])
        return found

    def _expect(self, files: Sequence[int], stop: int) -> None:
        readings, ranges = self._open if self._pid == os.getpid() else {}, []
        for file in files:
            reading = readings.get(file)
            if self.reader.staged[file] and not (reading and reading.is_over):
                start = int(reading.bounds[-1]) if reading and len(reading.bounds) else 0
                # A compressed file's plain size is not known, so only reading finds extents past its stored size.
                ranges += [
                    self.reader.extent(file, at)
                    for at in range(start, min(stop, self.files[file].size), self.reader.grid)
                ]
        self.reader.extents.expect(ranges)

    def ranges(self, ids: np.ndarray, parts: Sequence[int] | None = None) -> Ranges:
        """The file, start and size of each record."""
        files, numbers = ids >> FILE_BITS, ids & (1 << FILE_BITS) - 1
        order = files.argsort(kind="stable")
        starts, stops = np.empty((2, len(ids)), np.int64)
        for rows in np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if len(ids) else ():
            most = int((own := numbers[rows]).max())
            bounds = self._extended(int(files[rows[0]]), lambda count, end, most=most: count > most).bounds  # type: ignore[misc]
            starts[rows], stops[rows] = bounds[own], bounds[own + 1]
        return files, starts, stops - starts

    def gather(self, ids: np.ndarray, checksums: Checksums = NO_CHECKSUMS) -> Blobs:
        return self.reader.gather(*self.ranges(ids), checksums)

    def place(self, record: int, part: int = 0) -> Place:
        (file,), (start,), _ = self.ranges(np.array([record]))
        return Place(self.files[file].path, record & (1 << FILE_BITS) - 1, int(start))

    def prefetch(self, ids: np.ndarray) -> None:
        """Nothing to do: finding the records has fetched them."""

    def fetch(self, firsts: np.ndarray, stops: np.ndarray, total: int) -> None:
        """Nor here."""

    def end_lap(self, last: bool) -> None:
        self.reader.end_lap(last)


class _Reader(Reader):
    """Reads files that are not in place from extents of `grid` bytes, at any point of which a record may start."""

    def __init__(
        self,
        files: Sequence[DataFile],
        compressions: Sequence[str | None],
        verify: bool,
        compression_of: Callable[[int], str | None],
    ) -> None:
        super().__init__(files, compressions, [file.size for file in files], 0, [None] * len(files), verify)
        self.extents, self.grid = Extents(files, compression_of, [None] * len(files), verify), 4 << 20

    def extent(self, file: int, at: int) -> tuple[int, int, int]:
        return file, at - at % self.grid, at - at % self.grid + self.grid

    def gather(
        self, files: np.ndarray, starts: np.ndarray, sizes: np.ndarray, checksums: Checksums = NO_CHECKSUMS
    ) -> Blobs:
        if not (is_staged := self.staged[files]).any():
            return super().gather(files, starts, sizes, checksums)
        firsts = (files << FILE_SHIFT) + starts
        lows = firsts - starts % self.grid
        counts = -((starts % self.grid + sizes) // -self.grid) * is_staged
        edges = np.unique(
            lows.repeat(counts) + (np.arange(counts.sum()) - offsets_of(counts)[:-1].repeat(counts)) * self.grid
        )
        self.extents.add([self.extent(*divmod(edge, 1 << FILE_SHIFT)) for edge in edges.tolist()])
        _, _, low, high = cut(firsts, firsts + sizes, np.concatenate([[-1], edges, [1 << 62]]))
        found = super().gather(low >> FILE_SHIFT, low & (1 << FILE_SHIFT) - 1, high - low)
        return Blobs(found.buffer, (bounds := offsets_of(sizes))[:-1], bounds[1:])


class _Plain(io.RawIOBase):
    """A file's plain bytes. It holds nothing open."""

    def __init__(self, reader: _Reader, number: int, file: DataFile) -> None:
        self._reader, self._number, self._file, self._at = reader, number, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._reader.staged[self._number]:
            with self._file.open() as stream:
                self._at += (size := os.preadv(stream.fileno(), [buffer], self._at))
            return size
        (extent,) = self._reader.extents.add([self._reader.extent(self._number, self._at)])
        while True:
            try:
                with open(extent.path, "rb", buffering=0) as copy:
                    left = os.fstat(copy.fileno()).st_size - TRAILER - (self._at - extent.start)
                    if not extent.is_due:
                        self._at += (
                            size := os.preadv(
                                copy.fileno(), [memoryview(buffer)[: max(left, 0)]], self._at - extent.start
                            )
                        )
                        return size
            except FileNotFoundError:
                pass
            self._reader.extents.make(extent)
