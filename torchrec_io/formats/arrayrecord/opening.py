"""Opening a file with the package, which takes only a local path: all of the file, or just its two ends."""

from __future__ import annotations

import contextlib
import hashlib
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

from ...storage.paths import DataFile
from ...storage.staging import TRAILER, stage, staged_path
from . import chunks
from .package import OpenFile

_HEADERS = 128  # Covers the signature, or a chunk's header with a block's in it.


@dataclass(frozen=True)
class Trimmed(DataFile):
    """A remote file less its last bytes, which are padding.

    The package finds the index by the file's size, and a copy in the cache has a trailer. That of this file has the
    size of the original.
    """

    whole: DataFile

    is_remote: ClassVar[bool] = True

    def open(self, whole: bool = False) -> BinaryIO:
        return io.BufferedReader(_Start(self.whole.open(whole), self.size))

    def check_unchanged(self) -> None:
        self.whole.check_unchanged()


class _Start(io.RawIOBase):
    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto1(memoryview(buffer)[: self._size - self._stream.tell()])

    def close(self) -> None:
        self._stream.close()
        super().close()


def as_copied(file: DataFile) -> DataFile:
    return Trimmed(file.path, max(file.size - TRAILER, 0), 0, 0, file) if file.is_remote else file


def local_path(file: DataFile) -> str:
    """The file itself, or where its copy is when the cache has one."""
    return str(staged_path(as_copied(file))) if file.is_remote else file.path


class Opened(NamedTuple):
    """`group` is the number of records that are compressed together, and `digest` is the same for a copy."""

    records: OpenFile
    group: int
    digest: str


def open_whole(file: DataFile, fetch: Callable[[], Path] | None = None) -> Opened:
    """`fetch` makes a remote file's copy, which can be read even once the cache removes it."""
    while file.is_remote:
        path = fetch() if fetch else stage(copied := as_copied(file), None, copied.size, verify=False)
        with contextlib.suppress(FileNotFoundError):
            return _open_at(str(path), file)
    file.check_unchanged()
    try:
        return _open_at(file.path, file)
    finally:
        file.check_unchanged()


def open_ends(file: DataFile, records: int = 0) -> Opened:
    """To read just the first `records`. A remote file's stand-in has those, the index, and a hole between them."""
    if not file.is_remote:
        return open_whole(file)
    with tempfile.NamedTemporaryFile(prefix="torchrec_io-") as out, file.open() as stream:
        chunks.check_start(file, stream)
        stop = min(_HEADERS, file.size)
        for chunk in chunks.chunks(stream, 0, file.size):
            stop = max(stop, chunk.stop if records else chunk.start + _HEADERS)
            if (records := records - chunk.records) <= 0:
                break
        stream.seek(0)
        out.write(stream.read(stop))
        footer = chunks.footer_offset(file, stream)
        out.seek(footer)
        out.writelines(file.pieces(footer, file.size - chunks.BLOCK + chunks.POSTSCRIPT))
        out.truncate(file.size)
        out.flush()
        return _open_at(out.name, file)


def _open_at(path: str, file: DataFile) -> Opened:
    with open(path, "rb") as stream:
        chunks.check_start(file, stream)
        footer = chunks.footer_offset(file, stream)
        first, table = (next(chunks.chunks(stream, at, file.size), None) for at in (0, footer))
    records = OpenFile(path, file.path)
    digest = hashlib.sha256(b"".join(chunk.digest for chunk in (first, table) if chunk)).hexdigest()[:16]
    # The table has a record for each group and one more. It has been checked, but the first group's header has not.
    group, groups = first.records if first else 1, max(table.records - 1 if table else 1, 1)
    return Opened(records, group if -(-records.count // group) == groups else -(-records.count // groups) or 1, digest)


def offset_of(file: DataFile, record: int) -> int | None:
    """Where a record's group starts, if that can be told without a request."""
    with contextlib.suppress(OSError), open(local_path(file), "rb") as stream:
        return chunks.offset_of(stream, file.size, record)
    return None
