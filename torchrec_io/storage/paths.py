"""From the spellings of `files` to a list of data files."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeAlias

from ..errors import CorruptRecordError, Place

Files: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"

NOT_DATA = (
    *(".*", "_SUCCESS*", "_started_*", "_committed_*", "_metadata", "_common_metadata", "*_$folder$", "Thumbs.db"),
    *("README*", "LICENSE*", "*.md", "*.json", "*.yaml", "*.yml", "*.crc", "*.md5", "*.sha256", "*.lock"),
    *("*.idx", "*.index", "*.tfindex", "*.tfidx"),
)
"""Markers, metadata and indexes, which a directory or a glob passes over. Only the name decides."""

_SHARDED = re.compile(r"(.*)@(\d{1,6})((?:\.[^/@]*)?)")
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class DataFile:
    """A file as it was when the dataset was made."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def at(cls, path: str) -> DataFile:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise ValueError(f"{path!r} is not a regular file; records are read in place, so a pipe cannot be used")
        return cls(os.path.abspath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    def open(self) -> BinaryIO:
        """The stored bytes."""
        self.check_unchanged()
        return open(self.path, "rb")

    def check_unchanged(self) -> None:
        try:
            now = DataFile.at(self.path)
        except FileNotFoundError:
            raise CorruptRecordError("the file has vanished since the dataset was made", Place(self.path)) from None
        if (now.size, now.modified_ns) != (self.size, self.modified_ns):
            cause = f"the file has changed since the dataset was made (it had {self.size} bytes and has {now.size})"
            raise CorruptRecordError(f"{cause}; make the dataset again to read it as it is now", Place(self.path))


def refuse_lfs_pointer(file: DataFile, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CorruptRecordError("this is a Git LFS pointer, not the data; run `git lfs pull`", Place(file.path, 0, 0))


def shard_names(stem: str, count: int, suffix: str = "") -> list[str]:
    return [f"{stem}-{shard:05d}-of-{count:05d}{suffix}" for shard in range(count)]


def find_files(files: Files, not_data: Sequence[str] = NOT_DATA, storage_options: Any = None) -> list[DataFile]:
    """Expand paths, globs, directories and `name@N`. Globs and directories are sorted; a list keeps its order."""
    if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable) or hasattr(files, "read"):
        entries: list[Any] = [files]
    else:
        entries = sorted(files) if isinstance(files, set | frozenset) else list(files)
    if not entries:
        raise FileNotFoundError("the list of files is empty")
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(f"files must be a path, a glob or a list of those, but it has {entry!r}")
    return [DataFile.at(path) for entry in entries for path in _expand(os.path.expanduser(entry), not_data)]


def _expand(spelled: str, not_data: Sequence[str]) -> list[str]:
    if os.path.isdir(spelled):
        return _data_among([os.path.join(spelled, name) for name in os.listdir(spelled)], spelled, not_data)
    if os.path.lexists(spelled):
        return [spelled]
    if sharded := _SHARDED.fullmatch(spelled):
        names = shard_names(sharded[1], int(sharded[2]), sharded[3])
        missing = [name for name in names if not os.path.exists(name)]
        if missing or not names:
            raise FileNotFoundError(f"{spelled!r} lacks {len(missing)} of its {len(names)} shards: {missing[:3]}")
        return names
    # A pattern such as "*.json" asks for those names, so they are not passed over.
    not_data = [pattern for pattern in not_data if not fnmatch.fnmatchcase(os.path.basename(spelled), pattern)]
    return _data_among(glob.glob(spelled, recursive=True), spelled, not_data)


def _data_among(paths: list[str], spelled: str, not_data: Sequence[str]) -> list[str]:
    skip = re.compile("|".join(map(fnmatch.translate, not_data)) or "$^").match
    found = sorted(path for path in paths if not skip(os.path.basename(path)) and not os.path.isdir(path))
    if found:
        return found
    if paths:
        names = sorted(map(os.path.basename, paths))[:5]
        raise FileNotFoundError(f"{spelled!r} has no data files, only folders, metadata or indexes: {names}")
    shards = glob.glob(glob.escape(spelled) + "-00000-of-*")
    hint = f"; for its shards, use {spelled + '-*'!r}" if shards else ""
    raise FileNotFoundError(f"no file matches {spelled!r}{hint}")
