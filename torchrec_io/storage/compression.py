"""GZIP and ZLIB streams."""

from __future__ import annotations

import io
import os
import struct
from typing import Any, BinaryIO

from isal import isal_zlib

from ..errors import CorruptRecordError, Place
from .datafile import DataFile

WINDOW_BITS = {"gzip": 31, "zlib": 15}
_CHUNK = 1 << 18
_CODECS = {
    b"\xff\x06\0\0sNaPpY": "Snappy",
    b"\x82SNAPPY\0": "Snappy",
    b"\x04\x22\x4d\x18": "LZ4",
    b"LZ4Block\x25": "LZ4",
    b"\x89LZO\0": "LZO",
}
_HADOOP_CODECS = {".snappy": "Snappy", ".lz4": "LZ4", ".lzo_deflate": "LZO"}
_MOST_RATIO, _ANY_RATIO_BYTES = 200, 1 << 30


def compression_by_magic(start: bytes) -> str | None:
    """What the first bytes look like. Plain data can look the same, so a format checks its own reading first."""
    if start[:3] == b"\x1f\x8b\x08":
        return "gzip"
    if len(start) > 1 and start[0] & 0x8F == 8 and not start[1] & 0x20 and int.from_bytes(start[:2]) % 31 == 0:
        return "zlib"
    return None


def plain_start(file: DataFile, size: int) -> bytes | None:
    """The first plain bytes of a file that proves to be compressed, or else None."""
    with file.open() as stream:
        compression = compression_by_magic(stream.read(3))
        stream.seek(0)
        try:
            return inflated(stream, file.path, compression).read(size) if compression else None
        except CorruptRecordError:
            return None


def is_compressed(file: DataFile) -> bool:
    """Plain data that starts like a stream does not go on like one."""
    return plain_start(file, 1 << 14) is not None


def refuse_other_codecs(file: DataFile, start: bytes) -> None:
    """Name the codecs of Hadoop, Spark and Beam that are not read, so that such files do not pass for damaged."""
    codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
    way = "decompress it"
    if not codec and (codec := _hadoop_codec(file, start)):
        codec, way = f"Hadoop's {codec}", "decompress it with `hadoop fs -text`"
    if codec:
        cause = f"the file is compressed with {codec}, and only gzip and zlib can be read"
        raise CorruptRecordError(f"{cause}; {way}, or write it with gzip (Spark's GzipCodec)", Place(file.path))


def _hadoop_codec(file: DataFile, start: bytes) -> str | None:
    """These have no magic. Each block starts with its plain and its stored size, and an empty file is one zero."""
    named = _HADOOP_CODECS.get(os.path.splitext(file.name)[1])
    if named and len(start) >= 4 and start[0] < 4:
        return named
    if not (size := _hadoop_block(start)) or size > file.size:
        return None
    with file.open() as stream:
        stream.seek(size)
        after = stream.read(9)
    return "Snappy or LZ4" if after in (b"", bytes(4)) or _hadoop_block(after) else None


def _hadoop_block(start: bytes) -> int:
    """The size of the block that may start with these bytes, or 0."""
    plain, stored, first = struct.unpack_from(">IIB", start) if len(start) > 8 else (0, 0, 0)
    return 8 + stored if first and 0 < plain < 1 << 24 and 0 < stored <= min(plain * 7 // 6 + 32, 1 << 19) else 0


def refuse_bomb(path: str, compression: str, plain: int, stored: int) -> None:
    if plain > _ANY_RATIO_BYTES and plain > _MOST_RATIO * stored:
        cause = (
            f"the {compression} stream inflates more than {_MOST_RATIO}-fold; if it is real data, decompress it first"
        )
        raise CorruptRecordError(cause, Place(path, offset=plain))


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
                refuse_bomb(self._path, self._compression, self._inflated, self._stored.tell())
                return len(out)

    def _error(self, cause: str) -> CorruptRecordError:
        return CorruptRecordError(f"the {self._compression} stream {cause}", Place(self._path, offset=self._inflated))
