"""Writing at file offsets in the background, so that encoding, copying and the disk all work at once."""

from __future__ import annotations

import collections
import ctypes
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._support.threads import Background, Job
from .atomic import PendingFiles

_WORTH_A_THREAD, _WORTH_A_HINT = 1 << 20, 256 << 10
_UNDER_WAY = 3
_VECTORS = 1024
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE


def _hint(name: str, *kinds: Any) -> Any:
    """A function of Linux's libc. Where there is none, or if it fails, writing is only slower."""
    function: Any = getattr(ctypes.CDLL(None), name, lambda *arguments: None)
    function.argtypes = kinds
    return function


_allocate = _hint("fallocate", ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
_sync_file_range = _hint("sync_file_range", ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


def give_back(descriptor: int, size: int) -> None:
    """Free the disk space of a file's first bytes, where the file system can."""
    _allocate(descriptor, _PUNCH_HOLE, 0, size)


class Extent(NamedTuple):
    """Bytes for one of the files, in pieces that nothing changes any more."""

    file: int
    offset: int
    pieces: list[Any]


class Spool:
    """A failed write raises from a later call, as an `OSError` with the file's path. No thread is kept waiting.

    Files that are not `lasting` need never reach the disk.
    """

    def __init__(self, files: PendingFiles, lasting: bool = True) -> None:
        self._files, self._lasting, self._background = files, lasting, Background(_UNDER_WAY)
        self._jobs: collections.deque[Job[None]] = collections.deque()

    def submit(self, extents: Sequence[Extent]) -> None:
        if sum(len(piece) for extent in extents for piece in extent.pieces) < _WORTH_A_THREAD:
            return self._write(extents)
        self.wait(_UNDER_WAY - 1)
        self._jobs.append(self._background.submit(self._write, extents))

    def wait(self, leave: int = 0) -> None:
        while len(self._jobs) > leave:
            self._jobs.popleft().result()

    def _write(self, extents: Sequence[Extent]) -> None:
        for file, start, pieces in extents:
            with self._files.naming(file), open(self._files.parts[file], "r+b", buffering=0) as out:
                stop, size = start, sum(map(len, pieces))
                if size >= _WORTH_A_HINT:
                    _allocate(out.fileno(), 0, start, size)
                for first in range(0, len(pieces), _VECTORS):
                    stop = _write_all(out.fileno(), stop, pieces[first : first + _VECTORS])
                if size >= _WORTH_A_HINT and self._lasting:  # Leaves the commit little to wait for.
                    _sync_file_range(out.fileno(), start, size, _START_WRITING)


def _write_all(descriptor: int, start: int, pieces: list[Any]) -> int:
    size, done = sum(map(len, pieces)), os.pwritev(descriptor, pieces, start)
    while done < size:
        done += os.pwrite(descriptor, b"".join(pieces)[done:], start + done)
    return start + size
