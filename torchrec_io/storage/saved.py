"""Saved indexes, so that other machines need no scan: a hidden file beside the data, or one at a place of its own.

Such a file has the packed bytes of each entry in turn, and then a compressed table, with a row for each of them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import os
import struct
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from .._support.machine import usable_cores
from .._support.progress import progress_bar
from .._support.threads import REQUESTS, in_threads
from . import cache
from .compression import open_plain
from .datafile import DataFile
from .entries import CRC_PAGE, Entry, is_note
from .pages import Holder
from .paths import is_url
from .remote import RemoteFile, retrying
from .staging import checksum, needs_staging
from .stores import Info, locate

VERSION = 2
_MAGIC = b"rio\x02"
_FOOTER = struct.Struct("<QI4s")  # The table's size and CRC-32, and the magic bytes.
_LEAST_END, _MOST_END, _END_SHARE = 64 << 10, 1 << 20, 1000
_LARGEST_TABLE = 1 << 30
_PIECE = 16 << 20


class Row(NamedTuple):
    """`key` stands for the format and its options. `folder` is empty for that of the index itself."""

    key: str
    folder: str
    name: str
    stored: int
    stamp: str
    entry: Entry


class Where:
    """A path or URL that the user has named for an index: that of a file, or of a folder to hold one."""

    def __init__(self, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"an index is named by the path or URL of one file or folder, not {path!r}")
        spelled = os.fsdecode(path).removeprefix("file://")
        self._location = locate(spelled, storage_options or {}) if is_url(spelled) else None
        if self._location:
            head = self._location.split()[0]
            self._itself: DataFile = RemoteFile.of(self._location, Info(0, "-"))
            self._inside: DataFile = RemoteFile.of(self._location.moved(head.removesuffix("/") + "/-"), Info(0, "-"))
        else:
            head, full = spelled, os.path.abspath(os.path.expanduser(spelled))
            self._itself, self._inside = DataFile(full, 0, 0, 0), DataFile(os.path.join(full, "-"), 0, 0, 0)
        self._has_slash, self.path = head.endswith("/"), self._itself.path

    def file(self) -> DataFile | None:
        """The file at that very path, if there is one."""
        if self._has_slash or (not self._location and os.path.isdir(self.path)):
            return None
        return self._itself.sibling_if_any(self._itself.name)

    def find(self, keys: Sequence[Any]) -> DataFile | None:
        """The saved index, if there is one. That in a folder must be for one of these keys."""
        if found := self.file():
            return found if _is_index(found) else None
        return _find(keys, self._inside)

    def require(self, keys: Sequence[Any]) -> DataFile:
        if found := self.find(keys):
            return found
        way = f"write one with save_index({self.path!r}), on a dataset without `index` that has the same options"
        if self.file():
            raise ValueError(f"{self.path!r} is not a saved index, or is cut short or from an older release; {way}")
        raise FileNotFoundError(f"there is no saved index for this dataset at {self.path!r}; {way}")

    def target(self, key: Any) -> tuple[DataFile, str]:
        """Where to write, as a neighbour and a name."""
        found = self.file()
        if found and found.size and not _is_index(found):
            raise FileExistsError(f"{self.path!r} exists and is not a saved index; remove it, or choose another path")
        is_folder = not found and (self._has_slash or self._is_folder())
        beside, name = (self._inside, _name(key)) if is_folder else (self._itself, self._itself.name)
        if not self._location:
            os.makedirs(os.path.dirname(beside.path), exist_ok=True)
        return beside, name

    def _is_folder(self) -> bool:
        if not self._location:
            return os.path.isdir(self.path)
        with contextlib.suppress(FileNotFoundError):
            return retrying(self._location, self._location.info).is_folder
        return False


class Saved:
    """The saved indexes for some files: the one at `where`, or else that under the first of `keys` in each folder.

    `sources` are the files that hold them. `width` is the number of parts of a record.
    """

    def __init__(self, keys: Sequence[Any], files: Sequence[DataFile], width: int, where: Where | None = None) -> None:
        self._keys, self._files, self._width, self._where = list(map(_hashed, keys)), files, width, where
        self._groups = list(_by_folder(files).values()) if keys else []
        self._threads = REQUESTS * any(file.is_remote for file in files)
        if where and keys:
            self._found: list[DataFile | None] = [where.require(keys)] * len(self._groups)
        else:
            self._found = in_threads(functools.partial(_find, keys), [g[0] for g in self._groups], self._threads)
        self.sources = list(dict.fromkeys(filter(None, self._found)))

    def entries(self) -> dict[DataFile, Entry]:
        """Those of the files that are saved and are the files that they were made from. Only the tables are read.

        A file that nothing has touched since is taken on trust. Any other, such as a copy, must match a checksum of all
        its bytes: now if it is read in place, and else when it is fetched or inflated.
        """
        found = self._candidates()
        copies = [
            f for f, entry in found.items() if entry.is_doubted and not needs_staging(f, entry.note["compression"])
        ]
        for file, is_same in zip(copies, _compared(copies, [found[file].note["crc"] for file in copies])):
            entry = found.pop(file)
            if is_same:
                found[file] = entry._replace(is_doubted=False)
        if self._where and (lacking := [file for file in self._files if file not in found and self._keys]):
            warnings.warn(
                f"the index {self._where.path!r} does not serve {len(lacking)} of the {len(self._files)} files, "
                f"such as {lacking[0].path!r}, so they are scanned. They are new or have changed, or it is damaged or "
                "was saved with other options; call save_index() again",
                stacklevel=2,
            )
        return found

    def vouches_for_all(self) -> bool:
        """Whether every file is saved, and untouched since."""
        return sum(not entry.is_doubted for entry in self._candidates().values()) == len(set(self._files))

    def _candidates(self) -> dict[DataFile, Entry]:
        worth = sum(file.size for file in self._files) // _END_SHARE // max(len(self.sources), 1)
        tables = dict(zip(self.sources, in_threads(lambda s: self._table(s, worth), self.sources, self._threads)))
        work = [(group, source, tables[source]) for group, source in zip(self._groups, self._found) if source]
        parts = in_threads(lambda each: self._matched(*each), work, self._threads)
        return {file: entry for part in parts for file, entry in part.items()}

    def _table(self, source: DataFile, worth: int) -> dict[tuple[str, int], dict[str, Row]]:
        """The best row for each name and size, in each folder."""
        table: dict[tuple[str, int], dict[str, Row]] = collections.defaultdict(dict)
        rows = [row for row in read_rows(source, worth) if row.key in self._keys]
        for row in sorted(rows, key=lambda row: -self._keys.index(row.key)):
            if is_note(row.entry.note, row.stored, self._width):
                table[row.name, row.stored][row.folder] = row
        return dict(table)

    def _matched(self, group: list[DataFile], source: DataFile, table: Mapping[Any, Any]) -> dict[DataFile, Entry]:
        rows = {file: table.get((file.name, file.size), {}) for file in group}
        folder: str | None = _folder(group[0], source)
        if not any(folder in each for each in rows.values()):
            sample = max(group, key=lambda file: (bool(rows[file]), file.size))
            folder = _original_folder(sample, rows[sample].values())
        found = {}
        for file, each in rows.items():
            if row := each.get(folder):
                # A clock that has not moved on by the time of saving would not show a change after it either.
                is_same = row.stamp == file.stamp and (file.is_remote or file.changed_ns < source.changed_ns)
                is_new_version = file.is_remote and row.stamp.split(" ")[0] == file.stamp.split(" ")[0]
                if is_same or not is_new_version:
                    found[file] = row.entry._replace(is_doubted=not is_same)
        return found


def _original_folder(file: DataFile, rows: Iterable[Row]) -> str | None:
    """Among the saved files with this one's name and size, the folder of the one that it is a copy of."""

    @functools.cache
    def head(compression: str | None) -> int | None:
        with contextlib.suppress(ValueError), open_plain(file, compression) as stream:
            return isal_zlib.crc32(stream.read(CRC_PAGE))
        return None

    def likeness(row: Row) -> int:
        pairs = zip(row.folder.split("/")[::-1], "::".join(filter(None, file.folder)).split("/")[::-1])
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    alike = [row for row in rows if head(row.entry.note["compression"]) == row.entry.note["head"]]
    most = max(map(likeness, alike), default=0)
    best = [row for row in alike if likeness(row) == most]
    return best[0].folder if len({row.entry.note["crc"] for row in best}) == 1 else None


def _compared(files: Sequence[DataFile], crcs: Sequence[int]) -> list[bool]:
    """Whether each file has its checksum. They are read once for all processes that share the cache."""

    def compare() -> tuple[Any, Any]:
        def crc_of(file: DataFile) -> int:
            with file.open(whole=True) as stream:
                found = checksum(stream, file.size)
            progress.update(file.size)
            return found

        with progress_bar("Comparing with the saved index", sum(file.size for file in files), "B") as progress:
            return in_threads(crc_of, files, min(usable_cores(), 16)), {}

    found = cache.arrays(cache.entry("crcs", list(files)), compare).note if files else []
    return [one == other for one, other in zip(found, crcs)]


def save(key: Any, entries: Mapping[DataFile, Entry], where: Where | None) -> list[str]:
    """Add the files to the index at `where`, or else to those of their folders, and return the paths written."""
    written = []
    for group in [list(entries)] if where else _by_folder(list(entries)).values():
        beside, name = where.target(key) if where else (group[0], _name(key))
        source = beside.sibling_if_any(name) if where else _find([key], beside)
        new = [Row(_hashed(key), _folder(f, beside), f.name, f.size, f.stamp, entries[f]) for f in group]
        rows = {row[:3]: row for row in (*(read_rows(source) if source else ()), *new)}
        written.append(beside.write_sibling(name, functools.partial(write_rows, rows.values())))
    return written


def forget(path: Path, names: Collection[str]) -> None:
    """Remove the entries of these files from the saved index beside them."""
    with contextlib.suppress(FileNotFoundError):
        source = DataFile.at(str(path))
        rows = read_rows(source)
        kept = [row for row in rows if row.folder or row.name not in names]
        if len(kept) < len(rows):
            source.write_sibling(path.name, functools.partial(write_rows, kept)) if kept else path.unlink()


def write_rows(rows: Iterable[Row], out: BinaryIO) -> None:
    """Rows whose bytes have gone meanwhile, as another process has replaced the file that held them, are left out."""
    table = []

    @functools.lru_cache(1)
    def piece(holder: Holder, number: int) -> Any:
        assert holder.file
        return holder.read(number * _PIECE, min((number + 1) * _PIECE, holder.file.size))

    for row in rows:
        entry, size = row.entry, row.entry.note["packed"]
        number, at = divmod(entry.at, _PIECE)
        data = (
            piece(entry.holder, number)[at : at + size] if entry.holder.file and at + size <= _PIECE else entry.packed()
        )
        if len(data) == size:
            out.write(data)
            table.append([*row[:-1], entry.note])
    write_table(table, out)


def write_table(table: Any, out: BinaryIO) -> None:
    packed = isal_zlib.compress(json.dumps(table).encode(), 2)
    out.write(packed + _FOOTER.pack(len(packed), isal_zlib.crc32(packed), _MAGIC))


def read_rows(source: DataFile, worth: int = 0) -> list[Row]:
    """Nothing, if the table is damaged: the data is then scanned. One of up to `worth` bytes is read whole."""
    guess = source.size if source.size <= min(worth, _MOST_END) or not source.has_ranges else _LEAST_END
    try:
        if source.is_remote:  # One process fetches it for all that share the cache.
            size, words = cache.arrays(cache.entry("table", source), lambda: _as_words(_end_of(source, guess)))
            end = words["end"].view(np.uint8)[:size]
        else:
            end = np.frombuffer(_end_of(source, guess), np.uint8)
        size = _FOOTER.unpack(end[-_FOOTER.size :].data)[0]
        text = isal_zlib.decompressobj().decompress(end[-_FOOTER.size - size : -_FOOTER.size].data, _LARGEST_TABLE)
        holder, rows, at = Holder(end, source), [], 0
        for *fields, note in json.loads(text):
            numbers = [note["packed"], note["crc"], note["head"]]
            if list(map(type, fields + numbers)) != [str, str, str, int, str, int, int, int] or numbers[0] < 0:
                return []
            rows.append(Row._make([*fields, Entry(note, holder, at)]))
            at += note["packed"]
    except (PermissionError, ValueError, TypeError, KeyError, RecursionError, isal_zlib.IsalError):  # type: ignore[misc]
        return []
    return rows if at + size + _FOOTER.size == source.size else []


def _end_of(source: DataFile, guess: int) -> bytes:
    """The file's last bytes, with all of the table. Raises `ValueError` if that is damaged."""

    def before(size: int, have: bytes) -> bytes:
        return b"".join([*source.pieces(max(source.size - size, 0), source.size - len(have)), have])

    end = before(guess, b"")
    size, crc, magic = _FOOTER.unpack(end[-_FOOTER.size :].rjust(_FOOTER.size))
    if magic == _MAGIC and len(end) < size + _FOOTER.size <= min(source.size, _LARGEST_TABLE):
        end = before(size + _FOOTER.size, end)
    if magic != _MAGIC or isal_zlib.crc32(end[-_FOOTER.size - size : -_FOOTER.size]) != crc:
        raise ValueError("the table is damaged")
    return end


def _as_words(end: bytes) -> tuple[int, Any]:
    return len(end), {"end": np.frombuffer(end + bytes(-len(end) % 8), np.int64)}


def _is_index(file: DataFile) -> bool:
    return b"".join(file.pieces(max(file.size - len(_MAGIC), 0), file.size)) == _MAGIC


def _hashed(key: Any) -> str:
    return hashlib.sha256(repr((VERSION, key)).encode()).hexdigest()[:12]


def _name(key: Any) -> str:
    return f".torchrec_io-{_hashed(key)}.index"


def _folder(file: DataFile, index: DataFile) -> str:
    return "" if file.folder == index.folder else "::".join(filter(None, file.folder)) or "/"


def _by_folder(files: Sequence[DataFile]) -> dict[Any, list[DataFile]]:
    groups: dict[Any, list[DataFile]] = {}
    for file in files:
        groups.setdefault(file.folder, []).append(file)
    return groups


def _find(keys: Sequence[Any], beside: DataFile) -> DataFile | None:
    try:
        for key in keys:
            with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
                return beside.sibling(_name(key))
    except ConnectionError as error:
        warnings.warn(f"going on without a saved index, as looking for one failed: {error}", stacklevel=2)
    return None
