"""Named int64 arrays and a JSON note in one checksummed file, read by memory mapping. Nothing in it is evaluated."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from .._native.mapping import map_file

_MAGIC = b"rio\x01"
_CHUNK = 1 << 22
_MAPPED = 1 << 18  # Larger files are mapped, and smaller ones read, since a process may have only so many maps.


class Arrays(NamedTuple):
    note: Any
    arrays: dict[str, np.ndarray]


def write_arrays(out: Any, note: Any, arrays: Mapping[str, np.ndarray | Iterable[np.ndarray]]) -> None:
    """Write the arrays (each whole or in pieces), the JSON, its size, a checksum and the magic bytes."""
    crc, lengths = 0, dict.fromkeys(arrays, 0)
    for name, pieces in arrays.items():
        for piece in [pieces] if isinstance(pieces, np.ndarray) else pieces:
            data = np.ascontiguousarray(piece, np.int64).data
            crc = isal_zlib.crc32(data, crc)
            lengths[name] += len(piece)
            out.write(data)
    footer = json.dumps([note, lengths]).encode()
    footer += len(footer).to_bytes(8, "little")
    out.write(footer + isal_zlib.crc32(footer, crc).to_bytes(4, "little") + _MAGIC)


def made_once(path: Path, lock: AbstractContextManager[Any], make: Callable[[], None]) -> Arrays:
    """The content of the file. If it is absent or damaged, whoever gets the lock first makes it for all."""
    if found := read_arrays(path):
        return found
    with lock:
        while not (found := read_arrays(path)):
            make()
    return found


def read_arrays(path: Path, size: int | None = None) -> Arrays | None:
    """The content of the file (or of its first `size` bytes), or None if it is absent or damaged."""
    try:
        with open(path, "rb") as file:
            size, crc = os.fstat(file.fileno()).st_size if size is None else size, 0
            if size < 16:
                return None
            for at in range(0, size - 8, _CHUNK):
                crc = isal_zlib.crc32(file.read(min(_CHUNK, size - 8 - at)), crc)
            if file.read(8) != crc.to_bytes(4, "little") + _MAGIC:
                return None
            file.seek(0)
            data = map_file(file.fileno(), size) if size > _MAPPED else np.frombuffer(file.read(size), np.uint8)
    except FileNotFoundError:
        return None
    try:
        end = size - 16 - int.from_bytes(data[-16:-8].tobytes(), "little")
        note, lengths = json.loads(data[max(end, 0) : -16].tobytes())
        if any(type(length) is not int or length < 0 for length in lengths.values()):
            return None
    except (ValueError, TypeError, AttributeError, RecursionError):  # Its checksum is right, but we did not write it.
        return None
    if 8 * sum(lengths.values()) != end:
        return None
    bounds = itertools.pairwise(itertools.accumulate(lengths.values(), initial=0))
    return Arrays(note, {name: data[8 * a : 8 * b].view(np.int64) for name, (a, b) in zip(lengths, bounds)})
