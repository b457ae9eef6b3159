"""Named int64 arrays and a JSON note in one checksummed file, read by memory mapping. Nothing in it is evaluated."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib

from .mapping import map_file

_MAGIC = b"rio\x01"
_CHUNK = 1 << 22


class Arrays(NamedTuple):
    note: Any
    arrays: dict[str, np.ndarray]


def write_arrays(out: BinaryIO, note: Any, arrays: Mapping[str, np.ndarray | Iterable[np.ndarray]]) -> None:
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


def read_arrays(path: Path) -> Arrays | None:
    """The file's content, or None if it is absent or damaged."""
    try:
        with open(path, "rb") as file:
            size, crc = os.fstat(file.fileno()).st_size, 0
            if size < 16:
                return None
            for at in range(0, size - 8, _CHUNK):
                crc = isal_zlib.crc32(file.read(min(_CHUNK, size - 8 - at)), crc)
            if file.read() != crc.to_bytes(4, "little") + _MAGIC:
                return None
            file.seek(0)
            data = map_file(file.fileno(), size) if size > _CHUNK else np.frombuffer(file.read(), np.uint8)
    except FileNotFoundError:
        return None
    note, lengths = json.loads(data[-16 - int.from_bytes(data[-16:-8].tobytes(), "little") : -16].tobytes())
    arrays, at = {}, 0
    for name, length in lengths.items():
        arrays[name] = data[at : at + 8 * length].view(np.int64)
        at += 8 * length
    return Arrays(note, arrays)
