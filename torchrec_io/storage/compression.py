"""GZIP and ZLIB streams."""

from __future__ import annotations

import io
from typing import Any, BinaryIO

from isal import isal_zlib

from ..errors import CorruptRecordError, Place
from .datafile import DataFile

WINDOW_BITS = {"gzip": 31, "zlib": 15}
_CHUNK = 1 << 18
_MOST_RATIO, _ANY_RATIO_BYTES = 200, 1 << 30


def compression_by_magic(start: bytes) -> str | None:
    """What the first bytes look like. Plain data can look the same, so a format checks its own reading first."""
    if start[:3] == b"\x1f\x8b\x08":
        return "gzip"
    if len(start) > 1 and start[0] & 0x8F == 8 and not start[1] & 0x20 and int.from_bytes(start[:2]) % 31 == 0:
        return "zlib"
    return None


def open_plain(file: DataFile, compression: str | None, whole: bool = False) -> BinaryIO:
    """The file's bytes as a stream, inflated if need be."""
    return inflated(file.open(whole), file.path, compression)


def inflated(stored: BinaryIO, path: str, compression: str | None) -> BinaryIO:
    """The plain bytes of an open stream, which closing them closes."""
    return io.BufferedReader(_Inflater(stored, path, compression)) if compression else stored


class _Inflater(io.RawIOBase):
    """Reads streams that follow one another as one. Unlike `gzip`, it takes ZLIB too and names the damaged place."""

    def __init__(self, stored: BinaryIO, path: str, compression: str) -> None:
        self._stored, self._path, self._compression = stored, path, compression
        self._stream: Any = None
        self._pending = b""
        self._inflated = 0

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._stored.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        while True:
            data = self._pending or self._stored.read(_CHUNK)
            if self._stream is None:
                if not data:
                    return 0
                self._stream = isal_zlib.decompressobj(WINDOW_BITS[self._compression])
            try:
                out = self._stream.decompress(data, len(buffer))
            except isal_zlib.IsalError as error:  # type: ignore[misc]
                raise self._error(f"is damaged, or followed by other bytes ({error})") from None
            self._pending = self._stream.unconsumed_tail
            if self._stream.eof:
                self._pending, self._stream = self._stream.unused_data, None
            elif not data and not out:
                raise self._error("is cut short")
            if out:
                buffer[: len(out)] = out
                self._inflated += len(out)
                if self._inflated > _ANY_RATIO_BYTES and self._inflated > _MOST_RATIO * self._stored.tell():
                    raise self._error(f"inflates more than {_MOST_RATIO}-fold; if it is real data, decompress it first")
                return len(out)

    def _error(self, cause: str) -> CorruptRecordError:
        return CorruptRecordError(f"the {self._compression} stream {cause}", Place(self._path, offset=self._inflated))
