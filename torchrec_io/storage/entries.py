"""What an index keeps of one file: a small note, and its arrays in pages. It is the same in every place it is kept."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from .compression import WINDOW_BITS
from .pages import Holder, Packing, pack

OFFSETS, CRCS = "\0offsets", "\0crcs"
OTHERS = "\0others"
"""The column that stands for every name that has none of its own."""

CRC_PAGE = 64 << 10
_TYPES = {"count": int, "size": int, "packed": int, "digest": str, "summary": str, "columns": str}
_MOST_INFLATION = 1032  # That of DEFLATE itself.


class FileScan(NamedTuple):
    """Where every record of a file lies, as one pass over it found.

    Attributes:
        offsets: where each record starts in the plain bytes, and then where the last one ends.
        digest: a hash of the content, the same for any copy of the file.
        summary: anything else that the format wants to keep, as JSON values.
        runs: if there are gaps between records, how many are in each run without one. `offsets` then has those of
            each run in turn, and a column for each part if a record is in several.
        columns: by name, a count for each record, such as a feature's length. `Index.column` gives them back.

    >>> found = rio.formats.FileScan(np.array([0, 8, 20]), digest="5f3a")
    >>> np.diff(found.offsets).tolist()  # The size of each record.
    [8, 12]
    """

    offsets: np.ndarray
    digest: str
    summary: object = None
    runs: Sequence[int] | None = None
    columns: Mapping[str, np.ndarray] | None = None


class Sums:
    """The CRC-32 of a file's plain bytes, and that of each `CRC_PAGE` of them, or else of just the first."""

    def __init__(self, by_page: bool) -> None:
        self.by_page, self.size, self.crc, self.pages = by_page, 0, 0, list[int]()

    def add(self, data: Any) -> None:
        self.crc, at, rest = isal_zlib.crc32(data, self.crc), self.size, memoryview(data)
        self.size += len(rest)
        while rest and (self.by_page or at < CRC_PAGE):
            room = CRC_PAGE - at % CRC_PAGE
            self.pages.append(isal_zlib.crc32(rest[:room], self.pages.pop() if at % CRC_PAGE else 0))
            at, rest = at + room, rest[room:]


class Entry(NamedTuple):
    """The packed bytes lie in `holder` from `at`. One that `is_doubted` was saved for another copy of the file."""

    note: dict[str, Any]
    holder: Holder
    at: int = 0
    is_doubted: bool = False

    @classmethod
    def of(cls, found: FileScan, compression: str | None, size: int, width: int) -> Entry:
        note, packed = note_of(found, compression, size), bytearray()
        seed = _seed(note)
        note["offsets"] = list(pack(found.offsets.reshape(-1), width, seed, packed))
        given = {} if found.columns is None else found.columns
        columns = {name: pack(given[name], 0, seed, packed) for name in given}
        return cls._holding(note, columns, packed)

    @classmethod
    def _holding(cls, note: dict[str, Any], columns: Mapping[str, Any], packed: bytearray) -> Entry:
        packed += bytes(-len(packed) % 8)  # The cache holds words.
        note = {**note, "columns": json.dumps(columns), "packed": len(packed)}
        return cls(note, Holder(np.frombuffer(packed, np.uint8)))

    def with_sums(self, sums: Sums) -> Entry:
        note = {**self.note, "crc": sums.crc, "head": (sums.pages or [0])[0]}
        if not sums.by_page:
            return Entry(note, self.holder, self.at)
        columns, packed = json.loads(note["columns"]), bytearray(self.packed())
        columns[CRCS] = pack(np.array(sums.pages, np.int64), 0, self.seed, packed)
        return self._holding(note, columns, packed)

    @property
    def seed(self) -> int:
        return _seed(self.note)

    def packed(self) -> Any:
        return self.holder.read(self.at, self.at + self.note["packed"])

    def packing(self, name: str) -> Packing | None:
        note = self.note
        if name == OFFSETS:
            return Packing(*note["offsets"])
        try:
            columns = json.loads(note["columns"])
            found = Packing.checked(columns.get(name, columns.get(OTHERS) if name != CRCS else None), note["packed"])
        except (ValueError, AttributeError, RecursionError):
            return None
        length = -(-note["size"] // CRC_PAGE) if name == CRCS else note["count"]
        return found if found and found.length == length and not found.step and found.low >= 0 else None

    def values(self, packing: Packing, first: int = 0, stop: int | None = None) -> np.ndarray | None:
        """Those of some pages, or None if they are damaged."""
        stop = packing.pages if stop is None else stop
        data = self.holder.read(self.at + packing.start_of(first), self.at + packing.start_of(stop))
        return packing.unpack(first, stop, data, self.seed)


def note_of(found: FileScan, compression: str | None, size: int) -> dict[str, Any]:
    """The summary and the columns are kept as text: as objects, those of many files would keep the collector busy."""
    note: dict[str, Any] = {"count": len(found.offsets) - 1, "size": size, "compression": compression, "crc": None}
    if found.runs is not None:
        note.update(count=sum(found.runs), runs=list(found.runs))
    return {**note, "digest": found.digest, "summary": json.dumps(found.summary)}


def runs_of(note: Any) -> list[int]:
    """The records in each of a file's runs."""
    return note.get("runs", [note["count"]])


def is_note(note: Any, stored: int, width: int) -> bool:
    """Whether a JSON value from elsewhere can be the note of a file of so many bytes."""
    if not isinstance(note, dict) or any(type(note.get(name)) is not kind for name, kind in _TYPES.items()):
        return False
    if note.get("compression", "") not in (None, *WINDOW_BITS) or not note["digest"].isascii():
        return False
    if type(runs := runs_of(note)) is not list or any(type(count) is not int or count < 0 for count in runs):
        return False
    least, most = (0, stored * _MOST_INFLATION) if note["compression"] else (stored, stored)
    offsets = Packing.checked(note.get("offsets"), note["packed"])
    if not offsets or offsets.length != (note["count"] + len(runs)) * width or offsets.step not in (0, width):
        return False
    return sum(runs) == note["count"] and max(least, offsets.high, note["count"]) <= note["size"] <= most


def _seed(note: Any) -> int:
    return isal_zlib.crc32(note["digest"].encode())
