"""Members of zip and tar archives. An archive's directory is read once, and a member remembers where it lies."""

from __future__ import annotations

import contextlib
import functools
import io
import lzma
import posixpath
import struct
import tarfile
import uuid
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from fsspec.compression import compr
from fsspec.utils import infer_compression
from isal import isal_zlib

from .. import cache
from ..retries import Changed, is_told, retrying, without_user
from .base import FOLDER, Entry, Info, Location, Search
from .download import FIRST_REQUEST, Download
from .replies import PIECE

_UNPACKED = cache.COPY + "tar"  # A kind of its own, as it is made under the lock of a member's copy.
_ZIP_HEADER = struct.Struct("<4s22xHH")
_DAMAGE: Any = (zipfile.BadZipFile, tarfile.TarError, EOFError, OSError, lzma.LZMAError, zlib.error, isal_zlib.error)
_MOST_LINKS = 8


class _Archive(NamedTuple):
    """One version of an archive. `compression` is that of a tar as a whole."""

    location: Location
    info: Info
    version: str
    compression: str | None

    def download(self) -> Download:
        return Download(self.location, self.info, Changed)

    def span(self, start: int, stop: int) -> BinaryIO:
        return io.BufferedReader(self.download().span(start, stop), FIRST_REQUEST)


class _Member(NamedTuple):
    """`place` is a zip's entry, or the offset in the plain tar."""

    info: Info
    archive: _Archive
    place: Any


class ArchiveLocation(Location):
    _member: _Member | None = None
    _zip_start = 0  # That of the member's bytes, which only its own header tells.

    def __init__(self, url: str, options: Mapping[str, Any], search: Search, outer: Location) -> None:
        super().__init__(url, options, search)
        self._outer = outer

    def moved(self, head: str) -> Self:
        other = super().moved(head)
        other._member, other._zip_start = None, 0
        return other

    @property
    def has_ranges(self) -> bool:
        if self._member and self._member.archive.compression:
            return False
        entry = self._member.place if self._member else None
        return self._outer.has_ranges and not (isinstance(entry, zipfile.ZipInfo) and entry.compress_type)

    def info(self) -> Info:
        folders, path = self._folders(), self._path()
        folder, _, name = path.rpartition("/")
        self._member = folders.get(folder, {}).get(name)
        if not self._member and path not in folders:
            raise FileNotFoundError("the archive has no such member")
        return self._member.info if self._member else FOLDER

    def listing(self, start: str = "") -> list[Entry]:
        members = self._folders().get(self._path(), {})
        head = self.split()[0].removesuffix("/") + "/"
        entries = [Entry(self.moved(head + name), not m, m.info if m else FOLDER) for name, m in members.items()]
        for entry, member in zip(entries, members.values()):
            vars(entry.location)["_member"] = member
        return entries

    def read(self, start: int, stop: int, expected: Info) -> Generator[bytes, None, None]:
        assert self._member
        info, archive, place = self._member
        try:
            with _naming_damage():
                if isinstance(place, zipfile.ZipInfo):
                    yield from self._read_zip(archive, place, start, stop)
                elif place is None:
                    raise ValueError("the member is sparse, or a link that leads to no file; unpack the archive")
                elif not archive.compression:
                    yield from archive.download().span(place + start, place + stop).pieces()
                else:
                    with _plain_tar(archive) as stream:
                        yield from _pieces(stream, place + start, place + info.size)
        except Changed as change:
            raise Changed(change.args[0] and info.size) from None

    def upload(self, local: str) -> None:
        raise PermissionError("an archive is read-only")

    def _read_zip(self, archive: _Archive, entry: zipfile.ZipInfo, start: int, stop: int) -> Iterator[bytes]:
        if entry.flag_bits & 1:
            raise ValueError("the member is encrypted; unpack the archive")
        if not self._zip_start:
            with archive.span(entry.header_offset, after := entry.header_offset + _ZIP_HEADER.size) as stream:
                magic, *sizes = _ZIP_HEADER.unpack(stream.read().ljust(_ZIP_HEADER.size))
            if magic != b"PK\3\4":
                raise zipfile.BadZipFile("the member has no header")
            self._zip_start = after + sum(sizes)
        first = self._zip_start
        if entry.compress_type == zipfile.ZIP_STORED and stop - start < entry.file_size:
            yield from archive.download().span(first + start, first + stop).pieces()
            return
        # This goes on past `stop`, so that reading on does not start anew, and it checks the CRC in the end.
        with (
            archive.span(first, first + entry.compress_size) as stored,
            zipfile.ZipExtFile(stored, "r", entry) as plain,
        ):
            for at in range(0, start, PIECE):
                plain.read(min(PIECE, start - at))
            yield from iter(functools.partial(plain.read, PIECE), b"")

    def _path(self) -> str:
        return _normal(self.split()[0].partition("://")[2])

    def _folders(self) -> dict[str, dict[str, _Member | None]]:
        """What each folder holds, with None for a folder."""
        return self.search.once((self.url[:3], self._outer.url), self._read_folders)

    def _read_folders(self) -> dict[str, dict[str, _Member | None]]:
        info = retrying(self._outer, self._outer.look)
        if info.is_folder:
            raise IsADirectoryError("the archive is a folder")
        archive = _Archive(self._outer, info, info.stamp or uuid.uuid4().hex, None)
        try:
            with _naming_damage():
                members = _zip_members(archive) if self.url[:3] == "zip" else _tar_members(self._packed(archive))
        except Changed:
            raise ConnectionError("the archive changed while it was opened") from None
        folders: dict[str, dict[str, _Member | None]] = {"": {}}
        for whole, member in members.items():
            path = whole
            while path:
                folder, _, name = path.rpartition("/")
                folders.setdefault(folder, {})[name], path = member if path == whole else None, folder
        return folders

    def _packed(self, archive: _Archive) -> _Archive:
        named = self._own_options().get("compression") or infer_compression(self._outer.name)
        return archive._replace(compression=named or ("gzip" if self._outer.name.endswith(".tgz") else None))


def _normal(path: str) -> str:
    return posixpath.normpath(f"/./{path}").lstrip("/")


def _zip_members(archive: _Archive) -> dict[str, _Member]:
    with io.BufferedReader(archive.download()) as stream:
        entries = zipfile.ZipFile(stream).infolist()
    return {_normal(e.filename): _Member(Info(e.file_size, str(e.CRC)), archive, e) for e in entries if not e.is_dir()}


def _tar_members(archive: _Archive) -> dict[str, _Member]:
    with _plain_tar(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        entries = {_normal(entry.name): entry for entry in tar}
    members = {}
    for path, entry in entries.items():
        for _ in range(_MOST_LINKS):
            if entry.issym() or entry.islnk():
                folder = posixpath.dirname(entry.name) if entry.issym() else ""
                entry = entries.get(_normal(posixpath.join(folder, entry.linkname)), entry)
        if entry.isfile() or entry.issym() or entry.islnk():
            place = entry.offset_data if entry.isfile() and not entry.issparse() else None
            members[path] = _Member(Info(entry.size if entry.isfile() else 1, archive.info.stamp), archive, place)
    return members


@contextlib.contextmanager
def _plain_tar(archive: _Archive) -> Iterator[BinaryIO]:
    """A compressed tar has no ranges, so it is unpacked into the cache if it fits, and else read from its start."""
    if archive.compression and (copy := _unpacked(archive)):
        with copy:
            yield copy
        return
    with io.BufferedReader(archive.download(), FIRST_REQUEST) as stored:
        yield compr[archive.compression](stored, mode="rb") if archive.compression else stored


_sound: dict[Path, tuple[int, int]] = {}  # The inode and time of each unpacked tar that this process has checked.
_too_large: set[tuple[Path, int]] = set()


def _unpacked(archive: _Archive) -> BinaryIO | None:
    path, most = cache.entry(_UNPACKED, without_user(archive.location.url), archive.version), cache.limit() // 2
    if archive.info.size > most:
        return None
    if copy := _opened(path):
        return copy
    with cache.lock(path):
        if (copy := _opened(path)) or (path, most) in _too_large:
            return copy
        crc = 0
        with cache.writing(path) as out, archive.span(0, archive.info.size) as stored:
            plain = compr[archive.compression](stored, mode="rb")
            while piece := plain.read(PIECE):
                if out.size + len(piece) > most:
                    _too_large.add((path, most))
                if (path, most) in _too_large or not out.reserve(out.size + len(piece) + 4):
                    return None
                crc = isal_zlib.crc32(piece, crc)
                out.write(piece)
            out.write(crc.to_bytes(4, "little"))
            out.publish()
        return _opened(path)


def _opened(path: Path) -> BinaryIO | None:
    """The unpacked tar, if it is there and intact. Bytes that end in their own CRC all have the same one."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as closing:
        copy, found = closing.enter_context(open(path, "rb")), path.stat()
        if _sound.get(path) != (found.st_ino, found.st_mtime_ns):
            crc = functools.reduce(lambda crc, piece: isal_zlib.crc32(piece, crc), _pieces(copy, 0, found.st_size), 0)
            if crc != isal_zlib.crc32(bytes(4)):
                return None
            _sound[path] = found.st_ino, found.st_mtime_ns
        cache.touch(path)
        copy.seek(0)
        closing.pop_all()
        return copy
    return None


def _pieces(stream: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    stream.seek(start)
    while start < stop and (piece := stream.read(min(PIECE, stop - start))):
        start += len(piece)
        yield piece


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        for link in (error, error.__context__):  # zipfile takes any failure to read for damage.
            if link and (is_told(link) or getattr(link, "errno", None)):
                raise link from None
        raise ValueError(f"the archive is damaged or of another kind ({error})") from None
