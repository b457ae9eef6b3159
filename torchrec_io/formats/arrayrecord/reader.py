"""The payloads of ArrayRecord files by number.

Records that are compressed alone or in small groups are read in place. A shuffled pass would decompress a large group
once for each of its records, so those are unpacked into the cache, a piece of a few groups at a time.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._native.memory import SLACK, with_slack
from ...columns.blobs import Blobs
from ...columns.column import offsets_of, owner
from ...errors import CorruptRecordError, RowError
from ...plan.order import groups
from ...storage import cache
from ...storage.copies import Copies
from ...storage.paths import DataFile
from ...storage.readahead import Ranges, ReadAhead
from .held import FILES, PIECES
from .opening import as_copied, local_path, open_whole
from .package import OpenFile

LARGEST_IN_PLACE = 8
"""The most records in a group that is not unpacked."""
_SMALL_GROUP = 64 << 10
_PIECE_BYTES, _PIECE_RECORDS = 4 << 20, 1 << 16
_PIECE_VERSION = 1
_LOADS_IN_A_LAP = 4  # A piece that is needed more often than this has no room to stay, and is read in place.


def as_blobs(payloads: Sequence[Any]) -> Blobs:
    bounds = offsets_of(np.fromiter(map(len, payloads), np.int64, len(payloads)))
    return Blobs(with_slack(*payloads), bounds[:-1], bounds[1:])


def piece_size(file: DataFile, count: int, group: int) -> int:
    """How many records are good to read together: whole groups, at least one."""
    return max(min(_PIECE_BYTES * count // file.size, _PIECE_RECORDS) // group, 1) * group


class Reader:
    """Thread-safe, and a source's `Fetcher`. `miscounted` makes the error for a file that has another count."""

    def __init__(
        self, files: Sequence[DataFile], counts: np.ndarray, miscounted: Callable[[DataFile, str, int], Exception]
    ) -> None:
        self._files, self._counts, self._firsts, self._miscounted = files, counts, offsets_of(counts), miscounted
        self._means = np.array([file.size for file in files]) / counts.clip(1)
        copied = list(map(as_copied, files))
        unknown = [None] * len(files)
        self._copies = Copies(copied, unknown, [file.size for file in copied], unknown, verify=False)
        self._read_ahead = ReadAhead(len(files), lambda file: local_path(files[file]))
        self._groups: dict[int, int] = {}
        self._loads = Counter[tuple[int, int]]()
        self._owner = object()
        weakref.finalize(self, _release, self._owner)

    def payloads(self, ids: np.ndarray) -> Blobs:
        """Raises `RowError`."""
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._firsts[-1]:
            raise IndexError(f"a record number is outside the {self._firsts[-1]} records")
        wanted, rows, back = np.unique(ids, return_index=True, return_inverse=True)
        files, found = owner(self._firsts, wanted), list[Any]()
        if self._copies.size:
            self._copies.note_read(files, int(self._means[files].sum()))
        edges = np.flatnonzero(np.diff(files, prepend=-1, append=-1)).tolist()
        records = wanted - self._firsts[files]
        for start, stop in itertools.pairwise(edges):
            try:
                found += self._of_file(int(files[start]), records[start:stop], files)
            except RowError as error:
                raise RowError(rows[start + error.row], error.cause, kind=error.kind) from None
        return as_blobs(found)[back]

    def _of_file(self, file: int, records: np.ndarray, in_use: np.ndarray) -> list[Any]:
        described = self._files[file]
        try:
            with contextlib.suppress(RowError, CorruptRecordError):
                return self._read(file, records, in_use)
            # A fault may have spoilt the open file for all threads, or lie in a copy. A fresh one tells the truth.
            FILES.drop(self._owner, file)
            if described.is_remote:
                self._copies.distrust(file)
            return self._open(file, in_use)[0].read(records.tolist())
        finally:
            described.check_unchanged()  # Asked after reading, so that it covers what was read.

    def _read(self, file: int, records: np.ndarray, in_use: np.ndarray) -> list[Any]:
        if file not in self._groups:
            self._opened(file, in_use)
        if (group := self._groups[file]) <= LARGEST_IN_PLACE:
            opened = self._opened(file, in_use)
            return (opened.pick if self._means[file] * group < _SMALL_GROUP else opened.read)(records.tolist())
        found, size = list[Any](), piece_size(self._files[file], int(self._counts[file]), group)
        for number, where in groups(records // size):
            first, own = number * size, records[where] % size
            piece = PIECES.get(self._owner, (file, first), functools.partial(self._piece, file, first, size, in_use))
            if piece is None:
                found += self._opened(file, in_use).read((own + first).tolist())
                continue
            data, bounds = piece
            found += [data[start:stop] for start, stop in zip(bounds[own].tolist(), bounds[own + 1].tolist())]
        return found

    def _piece(self, file: int, first: int, size: int, in_use: np.ndarray) -> tuple[Any, int]:
        """Its bytes and the bounds of its records, or None to read it in place; and the space that it takes."""
        self._loads[file, first] += 1
        if self._loads[file, first] > _LOADS_IN_A_LAP:
            return None, 0

        def unpack() -> tuple[None, Any]:
            payloads = self._opened(file, in_use).read(list(range(first, min(first + size, self._counts[file]))))
            self._files[file].check_unchanged()
            blobs = as_blobs(payloads)
            words = blobs.buffer[: (len(blobs.buffer) - SLACK + 7) // 8 * 8].view(np.int64)
            return None, {"bounds": np.append(0, blobs.stops), "words": words}

        try:
            arrays = cache.arrays(
                cache.entry("unpacked", _PIECE_VERSION, self._files[file], first, size), unpack
            ).arrays
        except RowError:  # In place, the intact groups can still be read.
            return None, 0
        return (arrays["words"].view(np.uint8).data, arrays["bounds"]), sum(a.nbytes for a in arrays.values())

    def _opened(self, file: int, in_use: np.ndarray) -> OpenFile:
        return FILES.get(self._owner, file, lambda: self._open(file, in_use))

    def _open(self, file: int, in_use: np.ndarray) -> tuple[OpenFile, int]:
        """The file, and the space that it takes in the cache."""

        def fetch() -> Path:
            self._copies.refuse_thrashing(file, in_use)
            return self._copies.make(file)

        opened, group, _ = open_whole(described := self._files[file], fetch)
        if opened.count != self._counts[file]:
            raise self._miscounted(described, f"{opened.count} records", int(self._counts[file]))
        self._groups[file] = group
        return opened, described.size * described.is_remote

    def prefetch(self, ids: np.ndarray) -> None:
        if self._copies.size:
            self._copies.expect(owner(self._firsts, ids))
        self._read_ahead.expect(ids, self._rough_ranges)

    def fetch(self, firsts: np.ndarray, stops: np.ndarray, total: int) -> None:
        """Its files are only ever read whole."""
        self.prefetch(np.append(firsts, stops - 1))

    def _rough_ranges(self, ids: np.ndarray) -> Ranges:
        files = owner(self._firsts, ids)
        means = self._means[files]
        return files, ((ids - self._firsts[files]) * means).astype(np.int64), means.astype(np.int64)

    def end_lap(self, last: bool) -> None:
        self._copies.end_lap(last)
        self._loads.clear()
        if last:
            self._read_ahead.stop()
            _release(self._owner)


def _release(holder: object) -> None:
    FILES.drop(holder)
    PIECES.drop(holder)
