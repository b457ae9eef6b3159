"""The system's zlib, for what Python's modules cannot do: stop between two blocks of a stream, and go on from there."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from typing import Any

import numpy as np

from .memory import address_of

RAW = -15
_BLOCK, _STREAM_END, _NO_PROGRESS = 5, 1, -5
_WINDOW = 1 << 15


class _Stream(ctypes.Structure):
    _fields_ = (
        *(("next_in", ctypes.c_void_p), ("avail_in", ctypes.c_uint), ("total_in", ctypes.c_ulong)),
        *(("next_out", ctypes.c_void_p), ("avail_out", ctypes.c_uint), ("total_out", ctypes.c_ulong)),
        *(("msg", ctypes.c_char_p), ("state", ctypes.c_void_p)),
        *(("zalloc", ctypes.c_void_p), ("zfree", ctypes.c_void_p), ("opaque", ctypes.c_void_p)),
        *(("data_type", ctypes.c_int), ("adler", ctypes.c_ulong), ("reserved", ctypes.c_ulong)),
    )


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libz.1.dylib" if sys.platform == "darwin" else "libz.so.1")


class Inflation:
    """One stream. To go on from between two blocks, it is `RAW` and has the last `bits` of a `byte` and a `window`."""

    def __init__(self, window_bits: int, bits: int = 0, byte: int = 0, window: bytes = b"") -> None:
        self._stream, zlib = _Stream(), _library()
        self._pointer = ctypes.byref(self._stream)
        if zlib.inflateInit2_(self._pointer, window_bits, b"1.2.8", ctypes.sizeof(_Stream)):
            raise MemoryError
        weakref.finalize(self, zlib.inflateEnd, self._pointer).atexit = False
        if bits:
            zlib.inflatePrime(self._pointer, bits, byte >> (8 - bits))
        if window:
            zlib.inflateSetDictionary(self._pointer, window, len(window))

    def run(self, data: np.ndarray, out: np.ndarray) -> tuple[int, int, bool]:
        """Up to the end of a block. Gives the bytes taken and made, and whether the stream has ended.

        Raises `ValueError` for damage.
        """
        stream = self._stream
        stream.next_in, stream.avail_in = address_of(data), len(data)
        stream.next_out, stream.avail_out = address_of(out), len(out)
        status = _library().inflate(self._pointer, _BLOCK)
        if status not in (0, _STREAM_END, _NO_PROGRESS):
            raise ValueError((stream.msg or b"zlib failed").decode())
        return len(data) - stream.avail_in, len(out) - stream.avail_out, status == _STREAM_END

    def between_blocks(self) -> tuple[int, bytes] | None:
        """If it has stopped there, the bits of the last byte that are still to be read, and the window."""
        if self._stream.data_type & 192 != 128:
            return None
        window, size = ctypes.create_string_buffer(_WINDOW), ctypes.c_uint()
        _library().inflateGetDictionary(self._pointer, window, ctypes.byref(size))
        return self._stream.data_type & 7, window.raw[: size.value]
