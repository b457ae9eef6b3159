"""Plain copies, in the cache, of parts of remote and compressed files: those that a pass has said it will read."""

from __future__ import annotations

import atexit
import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from .._support.machine import local_ranks, usable_cores
from .._support.threads import REQUESTS, Background, in_threads
from ..errors import CorruptRecordError, Place, RecordError
from . import cache
from .datafile import DataFile
from .entries import CRC_PAGE
from .inflating import Inflater
from .staging import TRAILER, is_sound, publish

FILE_SHIFT = 44
_MOST_EXTENTS, _MOST_INFLATERS = 1 << 16, 128
_MOST_TIMES = 4  # That an extent may be made, from one notice to the next.


@dataclass(eq=False)
class Extent:
    """`stop` may lie past the end of a compressed file. `ready` is whatever its reader knows of the copy, and
    `kept` has all that it ever was, since a kernel may still be using it.
    """

    file: int
    start: int
    stop: int
    path: Path
    made: int = 0
    queued: int = -1
    is_due: bool = True
    was_there: bool = False
    is_suspect: bool = False
    ready: Any = None
    kept: dict[int, Any] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Known(NamedTuple):
    """Extents in the order of their `keys`. Of the first i + 1, number `longest[i]` reaches furthest, to `reach[i]`."""

    extents: list[Extent]
    keys: np.ndarray
    reach: np.ndarray
    longest: np.ndarray

    def holding(self, files: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """An extent that holds each range, or -1."""
        keys = (files << FILE_SHIFT) + starts
        found = self.keys.searchsorted(keys, "right") - 1
        return np.where((found >= 0) & (self.reach[found] >= keys + sizes), self.longest[found], -1)


@functools.cache
def _background(pid: int, threads: int) -> Background:
    """All the datasets of a process share it, or a mix of many would have hundreds of requests under way."""
    atexit.register((background := Background(threads)).stop)
    return background


class Extents:
    """Thread-safe.

    Args:
        crcs, verify: as `staging.stage` takes them.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        compression_of: Callable[[int], str | None],
        crcs: Sequence[int | None],
        verify: bool,
    ) -> None:
        self._files, self._compression_of, self._crcs, self._verify = files, compression_of, crcs, verify
        self.threads = 2 * REQUESTS if any(file.is_remote for file in files) else min(usable_cores(), 8)
        self.known: Known | None = None
        self.page_crcs: Callable[[int, int, int], np.ndarray | None] = lambda file, first, stop: None
        """As `Index.page_crcs`. Extents of a file that has them are made of whole pages."""
        self.most_bytes: int | None = None
        """How much to know of, if less than the cache can hold."""
        self._pid = 0

    def _own(self) -> None:
        """A forked child starts afresh, since its parent's threads may have held locks."""
        if self._pid != os.getpid():
            self._lock, self._stops = threading.Lock(), 0
            self._live: collections.OrderedDict[tuple[int, int, int], Extent] = collections.OrderedDict()
            self._inflaters: collections.OrderedDict[int, Inflater] = collections.OrderedDict()
            self._running: dict[int, int] = {}  # For each thread of the background, the stops before its job.
            self._turns: dict[int, threading.Lock] = {}
            self._size, self.known, self._pid = 0, None, os.getpid()

    def current(self) -> Known | None:
        return self.known if self._pid == os.getpid() else None

    def add(self, ranges: Sequence[tuple[int, int, int]]) -> list[Extent]:
        """Know the extents with these files, starts and stops. The oldest ones are forgotten."""
        self._own()
        with self._lock:
            found, is_changed = [], False
            for key in ranges:
                if key not in self._live:
                    self._live[key] = Extent(*key, cache.entry(cache.COPY, self._files[key[0]], *key[1:]))
                    self._size, is_changed = self._size + key[2] - key[1], True
                self._live.move_to_end(key)
                found.append(self._live[key])
            most = self.most_bytes or 2 * cache.limit()
            while len(self._live) > len(found) and (self._size > most or len(self._live) > _MOST_EXTENTS):
                _, start, stop = self._live.popitem(last=False)[0]
                self._size -= stop - start
            if is_changed:
                keys = sorted(self._live)
                files, starts, stops = np.array(keys, np.int64).T
                reach = np.maximum.accumulate(ends := (files << FILE_SHIFT) + stops)
                longest = np.maximum.accumulate(np.arange(len(keys)) * (ends == reach))
                self.known = Known([self._live[key] for key in keys], (files << FILE_SHIFT) + starts, reach, longest)
        return found

    def expect(self, ranges: Sequence[tuple[int, int, int]]) -> None:
        """These will be read, after those expected before. It does not wait."""
        extents = self.add(ranges)
        for extent in extents:
            extent.made, extent.is_due, extent.queued = 0, True, self._stops
        for extent in extents:
            self.ahead(self.make, extent)

    def ahead(self, fn: Callable[..., Any], *arguments: Any) -> None:
        """Call in the background. Reading will meet any fault again, and raise it in its place."""
        self._own()
        stops = self._stops

        def run() -> None:
            self._running[threading.get_ident()] = stops
            try:
                self._check_wanted()
                fn(*arguments)
            finally:
                del self._running[threading.get_ident()]

        _background(os.getpid(), self.threads).submit(run)

    def _check_wanted(self) -> None:
        if self._running.get(threading.get_ident(), self._stops) != self._stops:
            raise InterruptedError

    def stop(self) -> None:
        """End what runs in the background, and wait a little for that."""
        if self._pid == os.getpid():
            self._stops, deadline = self._stops + 1, time.monotonic() + 2
            while self._running and threading.get_ident() not in self._running and time.monotonic() < deadline:
                time.sleep(0.001)
            _background(os.getpid(), self.threads).join(0.02)

    def make_all(self, extents: Sequence[Extent]) -> None:
        """Those that the background is about to make need no more threads."""
        is_queued = all(extent.queued == self._stops for extent in extents)
        in_threads(self.make, extents, 0 if is_queued else self.threads)

    def distrust(self, file: int) -> bool:
        """Remove a file's extents, once, in case they are what is damaged. Says whether it has any."""
        own = [extent for extent in known.extents if extent.file == file] if (known := self.current()) else []
        for extent in own:
            if not extent.is_suspect or not self._is_there(extent, verify=True):
                extent.path.unlink(missing_ok=True)
            extent.ready, extent.is_suspect, extent.made, extent.was_there = None, True, 0, False
        return bool(own)

    def _is_there(self, extent: Extent, verify: bool) -> bool:
        try:
            size = os.stat(extent.path).st_size - TRAILER
        except FileNotFoundError:
            return False
        is_whole = size == extent.stop - extent.start
        return size >= 0 and is_sound(extent.path, size, None, verify or not is_whole)

    def make(self, extent: Extent) -> None:
        """See that it is in the cache. Those of a compressed file are made in the file's order."""
        if compression := self._compression_of(extent.file):
            with self._turns.setdefault(extent.file, threading.Lock()):
                known = self.known
                assert known
                first, stop = known.keys.searchsorted(np.array([0, extent.start]) + (extent.file << FILE_SHIFT))
                for each in [*(earlier for earlier in known.extents[first:stop] if earlier.is_due), extent]:
                    self._make(each, self._inflater(extent.file, compression).read)
        else:
            self._make(extent, lambda start, stop, write: [*map(write, self._files[extent.file].pieces(start, stop))])

    def _inflater(self, file: int, compression: str) -> Inflater:
        with self._lock:
            found = self._inflaters.pop(file, None) or Inflater(self._files[file], compression, self._crcs[file])
            self._inflaters[file] = found
            if len(self._inflaters) > _MOST_INFLATERS:
                self._inflaters.popitem(last=False)
        return found

    def _make(self, extent: Extent, read: Callable[[int, int, Callable[[Any], None]], Any]) -> None:
        with extent.lock:
            extent.is_due = extent.was_there = False
            self._bring(extent, read)
            extent.was_there = True

    def _bring(self, extent: Extent, read: Callable[[int, int, Callable[[Any], None]], Any]) -> None:
        if self._is_there(extent, self._verify):
            return
        with cache.lock(extent.path):
            if self._is_there(extent, self._verify):
                return
            self._refuse_thrashing(extent)

            def keep(data: Any) -> None:
                self._check_wanted()
                pieces.append(data if type(data) is bytes else bytes(data))

            file, crc, pieces = self._files[extent.file], 0, list[bytes]()
            read(extent.start, extent.stop, keep)
            file.check_unchanged()
            with cache.writing(extent.path) as out:
                while not out.reserve(sum(map(len, pieces)) + TRAILER):
                    time.sleep(0.02)
                for piece in pieces:
                    crc = isal_zlib.crc32(piece, crc)
                    out.write(piece)
                self._check(extent, pieces, crc)
                publish(out, crc, extent.path)
            extent.made += 1

    def _check(self, extent: Extent, pieces: list[bytes], crc: int) -> None:
        file, expected = self._files[extent.file], self._crcs[extent.file]
        is_whole = not extent.start and extent.stop == file.size and not self._compression_of(extent.file)
        is_wrong = is_whole and expected not in (None, crc)
        if (crcs := self.page_crcs(extent.file, extent.start // CRC_PAGE, -(-extent.stop // CRC_PAGE))) is not None:
            data = memoryview(b"".join(pieces))
            is_wrong = crcs.tolist() != [
                isal_zlib.crc32(data[at : at + CRC_PAGE]) for at in range(0, len(data), CRC_PAGE)
            ]
        if is_wrong:
            cause = "the file is not the one that its index was made from; call save_index() again"
            raise CorruptRecordError(cause, Place(file.path))

    def _refuse_thrashing(self, extent: Extent) -> None:
        if extent.made >= _MOST_TIMES or extent.stop - extent.start + TRAILER > cache.limit():
            raise RecordError(
                f"the cache's limit of {cache.limit()} bytes is too small for the windows in use. "
                f"Raise TORCHREC_IO_CACHE_LIMIT, or use window_bytes={cache.limit() // 4 // local_ranks()} or less",
                Place(self._files[extent.file].path),
            )
