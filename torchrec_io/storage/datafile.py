"""A data file, pinned to the state that it had when the dataset was made."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from ..errors import CorruptRecordError, Place
from .atomic import PendingFiles

_PIECE = 1 << 20


@dataclass(frozen=True)
class DataFile:
    """A local file. Its `repr` is its key in the cache, and `path` is what messages show."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int

    is_remote: ClassVar[bool] = False

    @staticmethod
    def at(path: str) -> DataFile:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise ValueError(f"{path!r} is not a regular file; records are read in place, so a pipe cannot be used")
        return DataFile(os.path.abspath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def folder(self) -> tuple[str, str]:
        """The folder's path, and the rest of a chained URL."""
        first, _, rest = self.path.partition("::") if self.is_remote else (self.path, "", "")
        return first.rpartition("/")[0], rest

    @property
    def stamp(self) -> str:
        """Changes when the file does, and is the same on every machine that sees the file.

        Archives and images fix the time of modification, but no program can set that of the last change.
        """
        return f"{self.modified_ns}-{self.changed_ns}"

    @property
    def has_ranges(self) -> bool:
        """False if `pieces` costs all that comes before them, as in a compressed archive."""
        return True

    def sibling(self, name: str) -> DataFile:
        """The file of this name in the same folder. Raises `FileNotFoundError` if there is none."""
        return DataFile.at(os.path.join(os.path.dirname(self.path), name))

    def sibling_if_any(self, name: str) -> DataFile | None:
        try:
            return self.sibling(name)
        except FileNotFoundError:
            return None

    def write_sibling(self, name: str, write: Callable[[BinaryIO], None]) -> str:
        """Make or replace a file in the same folder, and return its path."""
        path = os.path.join(os.path.dirname(self.path), name)
        with PendingFiles([path], overwrite=True) as pending, open(pending.parts[0], "wb") as out:
            write(out)
        return path

    def open(self, whole: bool = False) -> BinaryIO:
        """The stored bytes, seekable. `whole` says that all of them will be read."""
        self.check_unchanged()
        return open(self.path, "rb")

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """The stored bytes from `start` to `stop`. A store is asked for just these."""
        with self.open() as stream:
            stream.seek(start)
            for at in range(start, stop, _PIECE):
                yield stream.read(min(_PIECE, stop - at))

    def check_unchanged(self) -> None:
        try:
            now = os.stat(self.path)
        except FileNotFoundError:
            raise self.changed(None) from None
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise self.changed(now.st_size)

    def changed(self, size: int | None) -> CorruptRecordError:
        """The error for a file that now has this size, or is gone."""
        if size is None:
            return CorruptRecordError("the file has vanished since the dataset was made", Place(self.path))
        cause = f"the file has changed since the dataset was made (it had {self.size} bytes and has {size})"
        return CorruptRecordError(f"{cause}; make the dataset again to read it as it is now", Place(self.path))
