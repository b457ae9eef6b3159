"""Files behind URLs, each pinned to one version."""

from __future__ import annotations

import hashlib
import io
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, ClassVar

from .datafile import DataFile
from .retries import retrying, shown, without_user
from .stores import Info, Location
from .stores.download import FIRST_REQUEST, Download

__all__ = ["RemoteFile", "retrying", "shown"]

_UNSTAMPED = "unstamped-"


@dataclass(frozen=True)
class RemoteFile(DataFile):
    """`address` is a hash of the URL, whose query `path` leaves out. `start` holds first bytes that are at hand."""

    version: str
    address: str
    location: Location = field(repr=False, compare=False)
    start: bytes = field(default=b"", repr=False, compare=False)

    is_remote: ClassVar[bool] = True

    @classmethod
    def of(cls, location: Location, info: Info | None = None) -> RemoteFile:
        info = info or retrying(location, location.look)
        if info.is_folder:
            raise FileNotFoundError(f"{shown(location.url)!r} is a folder, not a file")
        # Where nothing would tell that the object has changed, no other dataset may use what is cached of it.
        version = info.stamp or _UNSTAMPED + uuid.uuid4().hex
        address = hashlib.sha256(without_user(location.url).encode(errors="replace")).hexdigest()[:16]
        return cls(shown(location.url), info.size, 0, 0, version, address, location)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def stamp(self) -> str:
        return f"{self.address} {self.version}"

    @property
    def has_ranges(self) -> bool:
        return self.location.has_ranges

    def sibling(self, name: str) -> DataFile:
        return RemoteFile.of(self.location.sibling(name))

    def write_sibling(self, name: str, write: Callable[[BinaryIO], None]) -> str:
        target = self.location.sibling(name)
        with tempfile.NamedTemporaryFile() as out:
            write(out)  # type: ignore[arg-type]
            out.flush()
            retrying(target, lambda: target.upload(out.name))
        return shown(target.url)

    def open(self, whole: bool = False) -> BinaryIO:
        return io.BufferedReader(self._download().span(0, self.size) if whole else self._download(), FIRST_REQUEST)

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        return self._download().span(start, stop).pieces()

    def check_unchanged(self) -> None:
        """Nothing to do: reading checks the version that it gets."""

    def _download(self) -> Download:
        expected = Info(self.size, "" if self.version.startswith(_UNSTAMPED) else self.version)
        return Download(self.location, expected, self.changed, self.start)
