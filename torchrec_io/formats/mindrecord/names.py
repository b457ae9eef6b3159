"""The names of a set's files."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

from ...storage.atomic import local_path
from ...storage.datafile import DataFile
from .header import read_header

_FORBIDDEN = "\\:*?\"<>|`&';"
_MAX_SHARDS = 1000


def shard_paths(file_name: str | os.PathLike[str], count: int) -> list[str]:
    path = local_path(file_name)
    name = os.path.basename(path)
    if not name or name != name.strip(" ") or set(name) & set(_FORBIDDEN):
        raise ValueError(f"MindSpore cannot open {name!r}: it needs a name without {_FORBIDDEN} or a space at an end")
    if count > _MAX_SHARDS:
        raise ValueError(f"a set has at most {_MAX_SHARDS} shards, not {count}")
    return _numbered(os.path.abspath(path), count)


def older_files(paths: Sequence[str], listed: set[str]) -> set[str]:
    """Of the names in a folder, those at these paths, and those of any set that was written under the same name.

    Only its header says whether `x1` is a shard of `x`, a set of its own, or something else.
    """
    folder, first = os.path.split(paths[0])
    stem = first if len(paths) == 1 else first[: -len(str(len(paths) - 1))]
    ours, others = set(map(os.path.basename, paths)), set()
    for name in filter(re.compile(rf"{re.escape(stem)}[0-9]{{0,4}}").fullmatch, listed):
        with contextlib.suppress(OSError, ValueError):
            members = read_header(DataFile.at(os.path.join(folder, name))).addresses
            if name in members and list(members) == _numbered(stem, len(members)):
                ours.update(members)
            else:
                others.add(name)
    ours -= others.difference(map(os.path.basename, paths))
    return listed & {*ours, *(f"{name}.db" for name in ours)}


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{shard:0{len(str(count - 1))}d}" for shard in range(count)]
