"""From the spellings of `files` to a list of data files."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .._support.threads import LOOKUPS, in_threads
from ..errors import CorruptRecordError, Place
from .datafile import DataFile
from .remote import RemoteFile
from .retries import retrying, shown
from .sets import Found, check_sets, refuse_missing
from .sides import NOT_DATA, Sides
from .stores import Entry, Info, Location, Search, locate
from .swap import is_left_over

Files: TypeAlias = "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]"

_SHARDED = re.compile(r"(.*)@(\d{1,6})((?:\.[^/@]*)?)")
_URL = re.compile(r"(?:\w+::)*[A-Za-z][\w+.-]+://")
_MAGIC = re.compile(r"\*|\?|\[(?![\da-f:]*:[\da-f:]*\])")  # But not an IPv6 address.
_PARTITION = re.compile(r"\w+(=|%3D).*")
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(file: DataFile, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise CorruptRecordError("this is a Git LFS pointer, not the data; run `git lfs pull`", Place(file.path, 0, 0))


def shard_names(stem: str, count: int, suffix: str = "") -> list[str]:
    return [f"{stem}-{shard:05d}-of-{count:05d}{suffix}" for shard in range(count)]


def find_files(
    files: Files,
    not_data: Sequence[str] = NOT_DATA,
    storage_options: Mapping[str, object] | None = None,
    is_data: Callable[[DataFile], bool] | None = None,
    whole: bool = True,
) -> list[DataFile]:
    """The data files that paths, URLs, globs, directories and `name@N` stand for, in the same order on every machine.

    Globs and directories are sorted, and a list keeps its order. Finding nothing raises `FileNotFoundError`.

    Args:
        not_data: the names that a glob or a directory passes over, unless `is_data` claims the file.
        whole: raise if a glob or a directory lacks a shard or has it twice, or if a shard has been emptied.

    >>> [file.name for file in rio.formats.find_files("*.tfrecord")]
    ['train.tfrecord']
    """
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
    search = Search()

    def find(spelled: str) -> Found:
        if is_url(spelled):
            return _expand_url(locate(spelled, storage_options or {}, search), Sides(not_data, is_data))
        return _expand(os.path.expanduser(spelled), Sides(not_data, is_data))

    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    found = in_threads(find, spellings, LOOKUPS * any(map(is_url, spellings)))
    if whole:
        check_sets(found)
    return [file for entry in found for file in entry.files]


def is_url(spelled: str) -> bool:
    return bool(_URL.match(spelled))


def _expand(spelled: str, sides: Sides) -> Found:
    if os.path.isdir(spelled):
        with os.scandir(spelled) as listing:
            folders = {item.path: item.is_dir() for item in listing if not is_left_over(item.path)}
        return Found(_data_among(folders, spelled, sides, DataFile.at), spelled, "*")
    if os.path.lexists(spelled):
        return Found([DataFile.at(spelled)], spelled)
    if names := _shards(spelled):
        refuse_missing(spelled, len(names), [name for name in names if not os.path.exists(name)])
        return Found(list(map(DataFile.at, names)), spelled)
    folders = {path: os.path.isdir(path) for path in glob.glob(spelled, recursive=True) if not is_left_over(path)}
    if not folders and glob.glob(glob.escape(spelled) + "-00000-of-*"):
        raise FileNotFoundError(f"no file matches {spelled!r}; for its shards, use {spelled + '-*'!r}")
    files = _data_among(folders, spelled, sides.unless_asked(spelled), DataFile.at)
    return Found(files, spelled, os.path.basename(spelled))


def _expand_url(location: Location, sides: Sides) -> Found:
    spelled = location.split()[0]

    def look(place: Location) -> Info | None:
        try:
            return retrying(place, place.look)
        except FileNotFoundError:
            return None

    if names := _shards(spelled):
        places = list(map(location.moved, names))
        infos = in_threads(look, places, LOOKUPS)
        refuse_missing(shown(spelled), len(names), [shown(name) for name, info in zip(names, infos) if not info])
        return Found(list(map(RemoteFile.of, places, infos)), shown(spelled))
    info = None if "*" in spelled else look(location)
    if info and not info.is_folder:
        return Found([RemoteFile.of(location, info)], shown(spelled))
    if info:
        entries = _listing(location)
    else:
        fixed = spelled.rfind("/", 0, magic.start()) + 1 if (magic := _MAGIC.search(spelled)) else 0
        entries = _matching(location.moved(spelled[:fixed]), spelled[fixed:].split("/")) if fixed else []
        sides = sides.unless_asked(spelled)
    # In a bucket, a file and a folder may have one name.
    found = {entry.location.split()[0]: entry for entry in sorted(entries, key=lambda entry: not entry.is_folder)}
    folders = {url: entry.is_folder for url, entry in found.items()}
    files = _data_among(folders, shown(spelled), sides, lambda url: RemoteFile.of(found[url].location, found[url].info))
    return Found(files, shown(spelled), "*" if info else location.name)


def _listing(folder: Location, start: str = "") -> list[Entry]:
    try:
        return retrying(folder, lambda: folder.listing(start))
    except FileNotFoundError:
        return []


def _matching(folder: Location, parts: list[str]) -> list[Entry]:
    """As `glob` does. That of fsspec leaves out, without a word, a folder that it has failed to list."""
    first, found, deeper = parts[0], [], []
    entries = _listing(folder, re.split(r"[*?\[]", first)[0])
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


def _data_among(
    is_folder: Mapping[str, bool], spelled: str, sides: Sides, file_at: Callable[[str], DataFile]
) -> list[DataFile]:
    if not is_folder:
        raise FileNotFoundError(f"no file matches {spelled!r}")
    found = sides.data_among(sorted(path for path in is_folder if not is_folder[path]), spelled, file_at)
    names = {os.path.basename(path.rstrip("/")): folder for path, folder in sorted(is_folder.items())}
    partition = next((name for name, folder in names.items() if folder and _PARTITION.fullmatch(name)), None)
    deeper = spelled.rstrip("/") + "/**"
    # Beside other files, such a folder may be anything. Beside Spark's own, it is more of the same table.
    if partition and "**" not in spelled and (not found or any(name.startswith("part-") for name in names)):
        raise FileNotFoundError(
            f"{spelled!r} is partitioned into folders such as {partition!r}, and folders are not entered; read "
            f"{deeper!r}, or a glob of some partitions. The values in the folders' names do not become features"
        )
    if not found:
        hint = f"give one of the folders, or {deeper!r} for all" if any(names.values()) else "name the files to read"
        raise FileNotFoundError(
            f"{spelled!r} has no data files, only folders, metadata or indexes: {list(names)[:5]}; {hint}"
        )
    return in_threads(file_at, found, LOOKUPS * is_url(spelled))
