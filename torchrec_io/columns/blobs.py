"""Byte strings that still lie in the buffer they were read into."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from .._native.jit import I64, U8, I64Out, U8Out, gil_kernel, kernel
from .._native.memory import address, address_of, bytes_at, c_function, copy, load64, store64
from .memory import empty

_new_bytes = c_function("PyBytes_FromStringAndSize", 2)
_new_str = c_function("PyUnicode_DecodeUTF8", 3)
_bytes_content = c_function("PyBytes_AsString", 1)
_release = c_function("Py_DecRef", 1, types.void)
_clear_error = c_function("PyErr_Clear", 0, types.void)
_madvise = c_function("madvise", 3, types.int32)

_LARGE = 4096  # Values of this mean size are copied with the GIL released.
_HUGE, _HUGE_PAGES = (32 << 20 if sys.platform == "linux" else 1 << 62), 14
_NONE, _NO_BYTES = np.empty(0, np.int64), np.empty(0, np.uint8)


@dataclass(slots=True)
class Blobs:
    """Value i is `buffer[starts[i]:stops[i]]`. They keep the whole buffer alive, so columns get copies."""

    buffer: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, values: list[bytes]) -> Blobs:
        bounds = np.cumsum([0, *map(len, values)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(values), np.uint8), bounds[:-1], bounds[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: Any) -> Blobs:
        return Blobs(self.buffer, np.ascontiguousarray(self.starts[which]), np.ascontiguousarray(self.stops[which]))

    def view(self, i: int) -> memoryview:
        return self.buffer[self.starts[i] : self.stops[i]].data

    def join(self) -> tuple[np.ndarray, np.ndarray]:
        """All values end to end in a new array, and their offsets in it."""
        offsets = np.empty(len(self) + 1, np.int64)
        out = empty((_measure(self.starts, self.stops, offsets),), self.buffer.dtype)
        _join(self.buffer, self.starts, self.stops, out)
        return out, offsets

    def objects(self, text: bool = False) -> np.ndarray:
        """An object array of `bytes`, or of `str`. Bad UTF-8 raises `UndecodableError`."""
        out = np.empty(len(self), object)
        deferred = not text and len(self) > 0 and (self.stops - self.starts).sum() > _LARGE * len(self)
        contents = np.empty(len(self), np.int64) if deferred else _NONE
        failed = _create(self.buffer, self.starts, self.stops, text, address_of(out), contents)
        if failed >= 0:
            try:
                if text:
                    str(self.view(failed), "utf-8")
            except UnicodeDecodeError as error:
                raise UndecodableError(failed, f"is not UTF-8 text ({error.reason} at byte {error.start})") from None
            raise MemoryError
        if deferred:
            _fill(self.buffer, self.starts, self.stops, contents)
        return out


def blank_bytes(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An object array of `bytes` of these sizes, and the address of each one's content, which the caller must fill."""
    out, contents = np.empty(len(sizes), object), np.empty(len(sizes), np.int64)
    if _create(_NO_BYTES, np.zeros(len(sizes), np.int64), sizes, False, address_of(out), contents) >= 0:
        raise MemoryError
    return out, contents


class UndecodableError(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause


@gil_kernel
def _measure(starts: I64, stops: I64, offsets: I64Out) -> int:
    offsets[0] = 0
    for i in range(len(starts)):
        offsets[i + 1] = offsets[i] + stops[i] - starts[i]
    return offsets[len(starts)]


@kernel
def _join(buffer: U8, starts: I64, stops: I64, out: U8Out) -> None:
    to = 0
    for i in range(len(starts)):
        copy(out, to, buffer, starts[i], stops[i] - starts[i])
        to += stops[i] - starts[i]


@gil_kernel
def _create(buffer: U8, starts: I64, stops: I64, text: bool, out: int, contents: I64Out) -> int:
    """Make the objects of the object array at `out`, unfilled if `contents` is to take their addresses."""
    items = bytes_at(out, 8 * len(starts))
    for i in range(len(starts)):
        size = stops[i] - starts[i]
        source = 0 if len(contents) else address(buffer, starts[i], size)
        made = _new_str(source, size, 0) if text else _new_bytes(source, size)
        if not made:
            _clear_error()
            return i
        if len(contents):
            contents[i] = _bytes_content(made)
        _release(load64(items, 8 * i))
        store64(items, 8 * i, made)
    return -1


@kernel
def _fill(buffer: U8, starts: I64, stops: I64, contents: I64) -> None:
    for i in range(len(starts)):
        size = stops[i] - starts[i]
        if size >= _HUGE:  # Faulting its pages in one by one would take longer than the copy. NumPy does the same.
            _madvise(contents[i] & -4096, size, _HUGE_PAGES)
        copy(bytes_at(contents[i], size), 0, buffer, starts[i], size)
