"""Plain local copies, in the cache, of files that cannot be read at an offset where they are."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import Place, RecordError
from . import cache
from .compression import open_plain
from .paths import DataFile

_CHUNK = 1 << 20


def needs_staging(file: DataFile, compression: str | None) -> bool:
    return compression is not None or file.is_remote


def staged_path(file: DataFile) -> Path:
    return cache.entry("plain", file)


def stage(file: DataFile, compression: str | None, size: int) -> Path:
    """The path of the file's plain copy of `size` bytes, made now if it is absent."""
    path = staged_path(file)
    if not _is_whole(path, size):
        with cache.lock(path):
            if not _is_whole(path, size):
                with _copying(file, compression, path) as stream:
                    buffer = bytearray(_CHUNK)
                    while stream.readinto(buffer):  # type: ignore[attr-defined]
                        pass
    return path


@contextlib.contextmanager
def open_for_scan(file: DataFile, compression: str | None) -> Iterator[BinaryIO]:
    """The file's plain bytes. They must be read to the end, which makes the copy that reading records will need."""
    if not needs_staging(file, compression):
        with file.open() as stream:
            yield stream
        return
    path = staged_path(file)
    with cache.lock(path), _copying(file, compression, path) as stream:
        yield stream


def _is_whole(path: Path, size: int) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return cache.touch(path) and path.stat().st_size == size
    return False


@contextlib.contextmanager
def _copying(file: DataFile, compression: str | None, path: Path) -> Iterator[BinaryIO]:
    def keep(data: memoryview) -> None:
        if out.tell() + len(data) > cache.limit():
            cause = f"its plain copy is larger than the cache's limit of {cache.limit()} bytes"
            raise RecordError(f"{cause}; raise TORCHREC_IO_CACHE_LIMIT", Place(file.path))
        cache.make_room(len(data))
        out.write(data)

    with open_plain(file, compression) as stream, cache.publishing(path) as out:
        yield io.BufferedReader(Tee(stream, keep))


class Tee(io.RawIOBase):
    """A stream that shows all that is read from it to `keep`."""

    def __init__(self, stream: Any, keep: Callable[[memoryview], Any]) -> None:
        self._stream, self._keep, self._position = stream, keep, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto1(buffer)
        self._keep(memoryview(buffer)[:size])
        self._position += size
        return size
