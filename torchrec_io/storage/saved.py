"""Indexes saved beside the data, one hidden file for each folder, so that other machines need no scan."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._support.threads import REQUESTS, in_threads
from . import cache
from .arrays import Arrays, read_arrays, write_arrays
from .compression import WINDOW_BITS, open_plain
from .datafile import DataFile
from .staging import checksum, needs_staging, stage, staged_path

_TYPES = {"count": int, "size": int, "stored": int, "crc": int, "digest": str, "stamp": str, "summary": str}
_MOST_INFLATION = 1032  # That of DEFLATE itself.


class Saved:
    """The saved indexes, under the first of `keys` that a folder has. `sources` are the files that hold them.

    `width` is the number of parts of a record.
    """

    def __init__(self, keys: Sequence[Any], files: Sequence[DataFile], width: int) -> None:
        firsts = [group[0] for group in _by_folder(files).values()] if keys else []
        threads = REQUESTS * any(file.is_remote for file in firsts)
        found = in_threads(functools.partial(_find, keys), firsts, threads)
        self._sources = {file.folder: source for file, source in zip(firsts, found) if source}
        self.sources = list(self._sources.values())
        self._load, self._lock = functools.cache(functools.partial(_load, width=width)), threading.Lock()

    def get(self, file: DataFile) -> Arrays | None:
        """The file's note and offsets, if they are saved and it is the file that they were made from.

        A file that nothing has touched since is taken on trust. Any other, such as a copy, must match a checksum of all
        its bytes: now if it is read in place, and else when it is fetched or inflated.
        """
        source = self._sources.get(file.folder) if self._sources else None
        with self._lock:
            found = self._load(source).get(file.name) if source else None
        if not source or not found or found.note["stored"] != file.size:
            return None
        stamp = found.note["stamp"]
        # A clock that has not moved on by the time of saving would not show a change after it either.
        if stamp != file.stamp or not (file.is_remote or file.changed_ns < source.changed_ns):
            if file.is_remote and stamp.split(" ")[0] == file.stamp.split(" ")[0]:  # The same URL, so a new version.
                return None
            if not needs_staging(file, found.note["compression"]) and _crc(file, found.note) != found.note["crc"]:
                return None
        return found


def runs_of(note: Any) -> list[int]:
    """The records in each of a file's runs."""
    return note.get("runs", [note["count"]])


def save(
    key: Any, files: Sequence[DataFile], notes: Sequence[Any], offsets: Sequence[np.ndarray], width: int
) -> list[str]:
    """Add the files to their folders' saved indexes, and return the paths of those."""
    indexed, written = dict(zip(files, zip(notes, offsets))), []

    def described(file: DataFile) -> Arrays:
        note, own = indexed[file]
        crc = _crc(file, note) if note["crc"] is None else note["crc"]
        return Arrays({**note, "crc": crc, "stored": file.size, "stamp": file.stamp}, {"offsets": own})

    for group in _by_folder(files).values():
        source = _find([key], group[0])
        kept = _load(source, width) if source else {}
        kept.update(zip((file.name for file in group), in_threads(described, group, REQUESTS)))
        note = {name: found.note for name, found in kept.items()}
        arrays = {"offsets": [found.arrays["offsets"] for found in kept.values()]}
        written.append(group[0].write_sibling(_name(key), functools.partial(write_arrays, note=note, arrays=arrays)))
    return written


def _name(key: Any) -> str:
    return f".torchrec_io-{hashlib.sha256(repr((cache.VERSION, key)).encode()).hexdigest()[:12]}.index"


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


def _crc(file: DataFile, note: Any) -> int:
    with open_plain(file, note["compression"], whole=True) as stream:
        return checksum(stream, note["size"])


def _load(source: DataFile, width: int) -> dict[str, Arrays]:
    """What the file holds, by the data files' names. Nothing, if it is damaged: the data is then scanned."""
    if source.is_remote and source.size >= cache.limit():
        return {}
    path = stage(source, None, source.size) if source.is_remote else Path(source.path)
    try:
        content = read_arrays(path, source.size)
    except PermissionError:
        return {}
    if source.is_remote:  # The cache keeps the index that is made from it.
        staged_path(source).unlink(missing_ok=True)
    if not content or not isinstance(content.note, dict) or list(content.arrays) != ["offsets"]:
        return {}
    found, rest = {}, content.arrays["offsets"]
    for name, note in content.note.items():
        if not _is_note(note):
            return {}
        edges = list(itertools.accumulate((count + 1 for count in runs_of(note)), initial=0))
        if (size := edges[-1] * width) > len(rest):
            return {}
        own, rest = rest[:size], rest[size:]
        runs = (own.reshape(-1, width)[first:stop] for first, stop in itertools.pairwise(edges))
        if any(run[0].min() < 0 or run[-1].max() > note["size"] or (run[1:] < run[:-1]).any() for run in runs):
            return {}
        found[name] = Arrays(note, {"offsets": own})
    return {} if len(rest) else found


def _is_note(note: Any) -> bool:
    if not isinstance(note, dict) or any(type(note.get(name)) is not kind for name, kind in _TYPES.items()):
        return False
    if note.get("compression", "") not in (None, *WINDOW_BITS) or not note["digest"].isascii():
        return False
    if type(runs := runs_of(note)) is not list or any(type(count) is not int or count < 0 for count in runs):
        return False
    least, most = (0, note["stored"] * _MOST_INFLATION) if note["compression"] else (note["stored"],) * 2
    return sum(runs) == note["count"] and least <= note["size"] <= most
