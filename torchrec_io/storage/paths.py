"""From the spellings of `files` to a list of data files."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ..errors import CorruptRecordError, Place
from .datafile import DataFile
from .parallel import REQUESTS, in_threads
from .remote import RemoteFile, retrying, shown
from .stores import Entry, Info, Location, locate

Files: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"

NOT_DATA = (
    *(".*", "_SUCCESS*", "_started_*", "_committed_*", "_metadata", "_common_metadata", "*_$folder$", "Thumbs.db"),
    *("README*", "LICENSE*", "*.md", "*.json", "*.yaml", "*.yml", "*.crc", "*.md5", "*.sha256", "*.lock"),
    *("*.idx", "*.index", "*.tfindex", "*.tfidx"),
)
"""Markers, metadata and indexes, which a directory or a glob passes over. Only the name decides."""

_SHARDED = re.compile(r"(.*)@(\d{1,6})((?:\.[^/@]*)?)")
_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_MAGIC = re.compile(r"\*|\?|\[(?![\da-f:]*:[\da-f:]*\])")  # But not an IPv6 address.
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(file: DataFile, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CorruptRecordError("this is a Git LFS pointer, not the data; run `git lfs pull`", Place(file.path, 0, 0))


def shard_names(stem: str, count: int, suffix: str = "") -> list[str]:
    return [f"{stem}-{shard:05d}-of-{count:05d}{suffix}" for shard in range(count)]


def find_files(files: Files, not_data: Sequence[str] = NOT_DATA, storage_options: Any = None) -> list[DataFile]:
    """Expand paths, URLs, globs, directories and `name@N`. Globs and directories are sorted; a list keeps its order."""
    if isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable) or hasattr(files, "read"):
        entries: list[Any] = [files]
    else:
        entries = sorted(files) if isinstance(files, set | frozenset) else list(files)
    if not entries:
        raise FileNotFoundError("the list of files is empty")
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(f"files must be a path, a glob or a list of those, but it has {entry!r}")
    spellings = [os.fsdecode(entry).removeprefix("file://") for entry in entries]

    def find(spelled: str) -> list[DataFile]:
        if is_url(spelled):
            return _expand_url(locate(spelled, storage_options or {}), not_data)
        return [DataFile.at(path) for path in _expand(os.path.expanduser(spelled), not_data)]

    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    return [file for found in in_threads(find, spellings, REQUESTS * any(map(is_url, spellings))) for file in found]


def is_url(spelled: str) -> bool:
    return bool(_URL.match(spelled))


def _expand(spelled: str, not_data: Sequence[str]) -> list[str]:
    if os.path.isdir(spelled):
        with os.scandir(spelled) as listing:
            folders = {item.path: item.is_dir() for item in listing}
        return _data_among(list(folders), folders.__getitem__, spelled, not_data)
    if os.path.lexists(spelled):
        return [spelled]
    if names := _shards(spelled):
        _refuse_missing(spelled, names, [name for name in names if not os.path.exists(name)])
        return names
    paths = glob.glob(spelled, recursive=True)
    if not paths and glob.glob(glob.escape(spelled) + "-00000-of-*"):
        raise FileNotFoundError(f"no file matches {spelled!r}; for its shards, use {spelled + '-*'!r}")
    return _data_among(paths, os.path.isdir, spelled, _unless_asked(spelled, not_data))


def _expand_url(location: Location, not_data: Sequence[str]) -> list[DataFile]:
    spelled, rest = location.split()

    def look(place: Location) -> Info | None:
        try:
            return retrying(place, place.info)
        except FileNotFoundError:
            return None

    if names := _shards(spelled):
        places = [locate(name + rest, location.options) for name in names]
        infos = in_threads(look, places, REQUESTS)
        _refuse_missing(shown(spelled), names, [shown(name) for name, info in zip(names, infos) if not info])
        return list(map(RemoteFile.of, places, infos))
    info = None if "*" in spelled else look(location)
    if info and not info.is_folder:
        return [RemoteFile.of(location, info)]
    if info:
        entries = _listing(location)
    else:
        fixed = spelled.rfind("/", 0, magic.start()) + 1 if (magic := _MAGIC.search(spelled)) else 0
        entries = _matching(location.moved(spelled[:fixed]), spelled[fixed:].split("/")) if fixed else []
        not_data = _unless_asked(spelled, not_data)
    found = {entry.location.split()[0]: entry for entry in entries}
    urls = _data_among(list(found), lambda url: found[url].is_folder, shown(spelled), not_data)
    return in_threads(lambda url: RemoteFile.of(found[url].location, found[url].info), urls, REQUESTS)


def _listing(folder: Location) -> list[Entry]:
    try:
        return retrying(folder, folder.listing)
    except FileNotFoundError:
        return []


def _matching(folder: Location, parts: list[str]) -> list[Entry]:
    """As `glob` does. That of fsspec leaves out, without a word, a folder that it has failed to list."""
    entries, first = _listing(folder), parts[0]
    found, deeper = [], []
    if first == "**":
        deeper = [(entry, parts) for entry in entries if entry.is_folder and not entry.location.name.startswith(".")]
        parts = parts[1:] or ["*"]
    for entry in entries:
        name = entry.location.name
        if fnmatch.fnmatchcase(name, folder.meant(parts[0])) and (parts[0][:1] == "." or name[:1] != "."):
            if len(parts) == 1:
                found.append(entry)
            elif entry.is_folder:
                deeper.append((entry, parts[1:]))
    return found + [match for entry, rest in deeper for match in _matching(entry.location, rest)]


def _shards(spelled: str) -> list[str]:
    sharded = _SHARDED.fullmatch(spelled)
    return shard_names(sharded[1], int(sharded[2]), sharded[3]) if sharded else []


def _refuse_missing(spelled: str, names: list[str], missing: list[str]) -> None:
    if missing:
        raise FileNotFoundError(f"{spelled!r} lacks {len(missing)} of its {len(names)} shards: {missing[:3]}")


def _unless_asked(spelled: str, not_data: Sequence[str]) -> list[str]:
    """A pattern such as "*.json" asks for those names, so they are not passed over."""
    return [pattern for pattern in not_data if not fnmatch.fnmatchcase(os.path.basename(spelled), pattern)]


def _data_among(paths: list[str], is_folder: Callable[[str], bool], spelled: str, not_data: Sequence[str]) -> list[str]:
    skip = re.compile("|".join(map(fnmatch.translate, not_data)) or "$^").match
    found = sorted(path for path in paths if not skip(os.path.basename(path)) and not is_folder(path))
    if found:
        return found
    if paths:
        names = sorted(os.path.basename(path.rstrip("/")) for path in paths)[:5]
        raise FileNotFoundError(f"{spelled!r} has no data files, only folders, metadata or indexes: {names}")
    raise FileNotFoundError(f"no file matches {spelled!r}")
