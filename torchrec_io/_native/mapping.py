"""Memory files, and memory maps that, unlike Python's own, hold no file descriptor."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable

import numpy as np

from .._support.machine import PORTABLE
from .memory import SLACK, address_of

_POPULATE_WRITE, _CLOSE_ON_EXEC, _FIXED = 23, 1, 0x10
_LONGEST_READ = 1 << 30

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class _Mapping:
    __slots__ = ("_room", "_size", "_start", "_writable")  # There may be one for each of many thousand files.

    def __init__(self, start: int, size: int, room: int, writable: bool) -> None:
        self._start, self._size, self._room, self._writable = start, size, room, writable

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"data": (self._start, not self._writable), "shape": (self._size,), "typestr": "|u1", "version": 3}

    def __del__(self, unmap: Callable[[int, int], int] = _libc.munmap) -> None:
        unmap(self._start, self._room)


def map_file(descriptor: int, size: int, writable: bool = False) -> np.ndarray:
    """The first `size` bytes of a file. They stay mapped while the array, or any view of it, lives.

    In portable mode, bytes that are not to be written are read into memory instead. Otherwise the `SLACK` bytes
    after them can be loaded too.
    """
    if PORTABLE and not writable:
        pieces = (os.pread(descriptor, min(size - at, _LONGEST_READ), at) for at in range(0, size, _LONGEST_READ))
        return np.frombuffer(b"".join(pieces), np.uint8)
    access = mmap.PROT_READ | writable * mmap.PROT_WRITE
    if writable or -size % mmap.PAGESIZE >= SLACK:
        start = _checked(_libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0))
        return np.asarray(_Mapping(start, size, size, writable))
    start = _checked(_libc.mmap(None, size + SLACK, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
    mapping = _Mapping(start, size, size + SLACK, writable)
    _checked(_libc.mmap(start, size, access, mmap.MAP_SHARED | _FIXED, descriptor, 0))
    return np.asarray(mapping)


def memory_file() -> int:
    """The descriptor of a new file in memory, on Linux. Some of conda's Pythons lack `os.memfd_create`."""
    return _checked(_libc.memfd_create(b"torchrec_io", _CLOSE_ON_EXEC))


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def drop_pages(mapped: np.ndarray) -> None:
    """Take a mapped file's pages out of this process's resident set. They stay in the page cache."""
    _libc.madvise(address_of(mapped), len(mapped), mmap.MADV_DONTNEED)


def populate(mapped: np.ndarray) -> None:
    """Make the pages at the start of a map ready to write in one call, instead of by a fault each. Only a hint."""
    _libc.madvise(address_of(mapped), len(mapped), _POPULATE_WRITE)
