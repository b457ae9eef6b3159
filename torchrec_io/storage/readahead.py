"""Asking the operating system for the parts of files that will be read soon, if they are not in its page cache."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numba import types

from .._native.jit import I64, U8Out, kernel
from .._native.memory import address, address_of, c_function, store64
from .._support.threads import Background
from ..columns import column as columns

Ranges: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Files, starts and sizes."""

_LINUX = sys.platform == "linux"
_PROBES = 12
_PIECE_BITS, _FILE_SHIFT = 17, 32  # Linux may ignore all but the first 128 KiB of a piece of advice.
_PIECES_AT_ONCE = 512
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_RWF_NOWAIT, _WILLNEED = 8, 3

_open = c_function("open", 2, types.int32)
_close = c_function("close", 1, types.int32)
_preadv2 = c_function("preadv2", 5)
_fadvise = c_function("posix_fadvise", 4, types.int32)


class ReadAhead:
    """Shuffled reads would reach the disk one by one; the same pieces, asked for in order, come at its full speed."""

    def __init__(self, count: int, path_of: Callable[[int], str]) -> None:
        self._path_of, self._paths = path_of, np.zeros(count, np.int64)
        self._names: dict[int, np.ndarray] = {}
        self._background: Background | None = None
        self._asked = np.empty(0, np.int64)

    def expect(self, ids: np.ndarray, ranges: Callable[[np.ndarray], Ranges]) -> None:
        if not _LINUX or not len(ids):
            return
        files, starts, _ = ranges(ids[:: len(ids) // _PROBES + 1])
        if _any_absent(self._addresses(files), starts, np.empty(32, np.uint8)):
            if not (self._background and self._background.is_live):
                self._background, self._asked = Background(1), np.empty(0, np.int64)
            self._background.submit(functools.partial(self._ask, ids, ranges, self._background))

    def stop(self) -> None:
        if self._background:
            self._background.stop()

    def _ask(self, ids: np.ndarray, ranges: Callable[[np.ndarray], Ranges], background: Background) -> None:
        files, starts, sizes = ranges(ids)
        firsts = starts >> _PIECE_BITS
        counts = ((starts + sizes) >> _PIECE_BITS) - firsts + 1
        pieces = np.sort(columns.ranges((files << _FILE_SHIFT) + firsts, counts)[0])
        pieces = pieces[np.diff(pieces, prepend=-1) > 0]
        new, self._asked = pieces[~np.isin(pieces, self._asked, assume_unique=True)], pieces
        for at in range(0, len(new), _PIECES_AT_ONCE):
            if not background.stopped:
                files, places = np.divmod(new[at : at + _PIECES_AT_ONCE], 1 << _FILE_SHIFT)
                _advise(self._addresses(files), places << _PIECE_BITS, 1 << _PIECE_BITS)

    def _addresses(self, files: np.ndarray) -> np.ndarray:
        for file in set(files[self._paths[files] == 0].tolist()):
            name = np.frombuffer(os.fsencode(self._path_of(file)) + b"\0", np.uint8)
            self._paths[file] = address_of(self._names.setdefault(file, name))
        return self._paths[files]


@kernel
def _any_absent(paths: I64, starts: I64, work: U8Out) -> bool:
    """Whether a byte at any of these places cannot be had without waiting. Files that cannot be opened do not count."""
    store64(work, 0, address(work, 16, 1))
    store64(work, 8, 1)
    for i in range(len(paths)):
        descriptor = _open(paths[i], _OPEN_FLAGS)
        if descriptor >= 0:
            got = _preadv2(descriptor, address(work, 0, 16), 1, starts[i], _RWF_NOWAIT)
            _close(descriptor)
            if got < 0:
                return True
    return False


@kernel
def _advise(paths: I64, starts: I64, size: int) -> None:
    i = 0
    while i < len(paths):
        path = paths[i]
        descriptor = _open(path, _OPEN_FLAGS)
        while i < len(paths) and paths[i] == path:
            _fadvise(descriptor, starts[i], size, _WILLNEED)
            i += 1
        if descriptor >= 0:
            _close(descriptor)
