"""Plain local copies, in the cache, of files that cannot be read at an offset where they are."""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from isal import isal_zlib

from ..errors import CorruptRecordError, Place, RecordError
from . import cache
from .compression import inflated, open_plain
from .datafile import DataFile
from .remote import RemoteFile

TRAILER = 4
"""A copy ends in the CRC-32 of the plain bytes."""
_CHUNK = 1 << 20
_START = 64 << 10

_verified: dict[Path, tuple[int, int]] = {}  # The inode and time of each copy that this process knows to be intact.


def needs_staging(file: DataFile, compression: str | None) -> bool:
    return compression is not None or file.is_remote


def staged_path(file: DataFile) -> Path:
    return cache.entry(cache.COPY, file)


def stage(
    file: DataFile,
    compression: str | None,
    size: int,
    crc: int | None = None,
    verify: bool = True,
    watch: Callable[[int], None] = lambda done: None,
) -> Path:
    """The path of the file's copy, which has its `size` plain bytes and a trailer, and is made now if need be.

    Args:
        crc: that of the plain bytes, if it is known.
        verify: read a copy through, once, before trusting it. A format with checksums of its own has no need to.
        watch: is told the bytes done so far while a copy is made, starting with 0. It may raise to stop.
    """
    path = staged_path(file)
    if not is_sound(path, size, crc, verify):
        _refuse_too_large(file, size)
        with cache.lock(path):
            if not is_sound(path, size, crc, verify):
                watch(0)
                _copy(file, compression, size, crc, path, watch)
    return path


def open_local(file: DataFile, verify: bool) -> BinaryIO:
    """An uncompressed file on a local disk: itself, or its copy, which can be read even once the cache removes it."""
    while file.is_remote:
        path = stage(file, None, file.size, None, verify)
        with contextlib.suppress(FileNotFoundError):
            return io.BufferedReader(_WithoutTrailer(path, file.size))
    return file.open()


class _WithoutTrailer(io.FileIO):
    def __init__(self, path: Path, size: int) -> None:
        super().__init__(path)
        self._size = size

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: max(self._size - self.tell(), 0)])


def is_sound(path: Path, size: int, crc: int | None, verify: bool) -> bool:
    """Whether the copy is there and whole. If so, it is marked as used."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as copy:
        found = os.fstat(copy.fileno())
        stored = int.from_bytes(os.pread(copy.fileno(), TRAILER, size), "little")
        if found.st_size != size + TRAILER or crc not in (None, stored):
            return False
        if verify and _verified.get(path) != (found.st_ino, found.st_mtime_ns):
            if checksum(copy, size) != stored:
                return False
            _verified[path] = found.st_ino, found.st_mtime_ns
        return cache.touch(path)
    return False


def checksum(stream: Any, size: int) -> int:
    """The CRC-32 of the stream's next `size` bytes."""
    crc, buffer = 0, memoryview(bytearray(min(size, _CHUNK)))
    while size and (got := stream.readinto(buffer[:size])):
        crc, size = isal_zlib.crc32(buffer[:got], crc), size - got
    return crc


def _copy(
    file: DataFile, compression: str | None, size: int, crc: int | None, path: Path, watch: Callable[[int], None]
) -> None:
    path.unlink(missing_ok=True)
    with cache.writing(path) as out:
        while not out.reserve(size + TRAILER):
            watch(1)
            time.sleep(0.02)
        found, buffer = 0, memoryview(bytearray(min(size + 1, _CHUNK)))
        with open_plain(file, compression, whole=True) as stream:
            while 0 < (got := stream.readinto1(buffer)) <= size - out.size:  # type: ignore[attr-defined]
                found = isal_zlib.crc32(buffer[:got], found)
                out.write(buffer[:got])
                watch(out.size)
        file.check_unchanged()
        if got or out.size != size or crc not in (None, found):
            cause = "the file is not the one that its index was made from; if that index is saved beside the data"
            raise CorruptRecordError(f"{cause}, call save_index() again, or else clear the cache", Place(file.path))
        publish(out, found, path)


def publish(out: cache.Part, crc: int, path: Path) -> None:
    out.write(crc.to_bytes(TRAILER, "little"))
    out.publish()
    with contextlib.suppress(FileNotFoundError):
        _verified[path] = (found := path.stat()).st_ino, found.st_mtime_ns


def _refuse_too_large(file: DataFile, size: int) -> None:
    if size + TRAILER > cache.limit():
        cause = f"its plain copy is larger than the cache's limit of {cache.limit()} bytes"
        raise RecordError(f"{cause}; raise TORCHREC_IO_CACHE_LIMIT", Place(file.path))


@dataclass
class Scanning:
    """A file's plain bytes, open for one pass. `size` is filled in when the pass is over."""

    stream: BinaryIO
    compression: str | None
    size: int


@contextlib.contextmanager
def open_with_start(file: DataFile, whole: bool) -> Iterator[tuple[DataFile, BinaryIO]]:
    """The file, such that a look at its start costs no second request, and its stored bytes."""
    with file.open(whole) as stored:
        if isinstance(file, RemoteFile):
            file = replace(file, start=stored.peek(_START))  # type: ignore[attr-defined]
        yield file, stored


@contextlib.contextmanager
def open_for_scan(
    file: DataFile,
    detect: Callable[[DataFile], str | None],
    seeks: bool,
    show: Callable[[memoryview], None],
    watch: Callable[[int], None],
) -> Iterator[Scanning]:
    """Reading the stream to its end also makes the copy that reading records will need, if there is room.

    For a scan that `seeks`, the copy is made first. Of any other, `show` is given the plain bytes in order. `watch` is
    told how many of the stored bytes are done.
    """
    fits = file.size + TRAILER <= cache.limit()
    if seeks:
        if file.is_remote and fits:
            stage(file, None, file.size, watch=watch)
        with open_local(file, verify=True) if fits else file.open() as stream:
            yield Scanning(stream, None, file.size)
        file.check_unchanged()
        return
    with open_with_start(file, whole=True) as (file, stored), contextlib.ExitStack() as stack:
        compression, crc, out = detect(file), 0, None
        if needs_staging(file, compression) and fits:
            stack.enter_context(cache.lock(path := staged_path(file)))
            out = stack.enter_context(cache.writing(path))

        def keep(data: memoryview) -> None:
            nonlocal crc, out
            show(data)
            watch(stored.tell())
            size = (tee.tell() + len(data) if compression else file.size) + TRAILER
            # Waiting for room could deadlock with other scans, whose copies grow too.
            if out and size <= cache.limit() and out.reserve(size):
                crc = isal_zlib.crc32(data, crc)
                out.write(data)
            elif out:
                out.close()
                out = None

        tee = Tee(inflated(stored, file.path, compression), keep)
        scanning = Scanning(io.BufferedReader(tee), compression, file.size)
        yield scanning
        while (compression or tee.tell() == file.size) and scanning.stream.read(_CHUNK):
            pass
        file.check_unchanged()
        scanning.size = tee.tell() if compression else file.size
        if out and tee.tell() == scanning.size:
            publish(out, crc, path)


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
