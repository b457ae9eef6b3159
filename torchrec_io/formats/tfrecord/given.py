"""The index files of DALI's `tfrecord2idx` and of the `tfrecord` package: a line `offset size` for each record."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import CorruptRecordError, Place, printable
from ...storage.index import FileScan
from ...storage.paths import DataFile, Files, find_files
from . import framing

_NOT_INDEX = (".*", "*.tfrecord", "*.tfrecords")
_START = 32 << 10


class GivenIndexes:
    """An index file for each data file. `key` changes when any of them does."""

    def __init__(self, index: Files, files: Sequence[DataFile], storage_options: Any) -> None:
        data = set(files)
        found = [file for file in find_files(index, _NOT_INDEX, storage_options, whole=False) if file not in data]
        if len(found) != len(files):
            raise ValueError(f"`index` needs one file for each of the {len(files)} data files, but has {len(found)}")
        self._of = dict(zip(files, found))
        self.key = hashlib.sha256(repr(found).encode()).hexdigest()

    def in_place_of_scan(self, file: DataFile) -> FileScan | None:
        """None for a compressed file. Only the first record is checked here, and each other one when it is read."""
        with file.open() as stream:
            start = stream.read(_START)
        if start and not framing.starts_a_record(start):
            return None
        offsets = self.offsets(file, file.size)
        if start and offsets[1] != int.from_bytes(start[:8], "little") + framing.HEADER + framing.FOOTER:
            raise self.mismatch(file, "the first record has another size")
        digest = hashlib.sha256(start + offsets.tobytes()).hexdigest()[:16]
        return FileScan(offsets, digest, {"features": [], "damaged": []})

    def check(self, file: DataFile, scanned: np.ndarray) -> None:
        if not np.array_equal(self.offsets(file, int(scanned[-1])), scanned):
            raise self.mismatch(file, "the records start at other offsets")

    def offsets(self, file: DataFile, size: int) -> np.ndarray:
        """Where each record starts and the last one ends. Together they must cover the `size` bytes of the data."""
        if self._of[file].size > 4 * size + 64:
            raise self.mismatch(file, "it is far larger than the data")
        with self._of[file].open(whole=True) as stream, warnings.catch_warnings(action="ignore"):
            try:
                table = np.loadtxt(stream, np.int64, comments=None, ndmin=2, encoding="utf-8-sig")
            except CorruptRecordError:
                raise
            except ValueError as error:
                raise self.mismatch(file, f"its lines are not `offset size` ({printable(str(error)[:100])})") from None
        if table.size and table.shape[1] != 2:
            raise self.mismatch(file, "its lines are not `offset size`")
        starts, sizes = table.reshape(-1, 2).T
        offsets = np.concatenate([[0], sizes.cumsum()])
        wrong = (starts != offsets[:-1]) | (sizes < framing.HEADER + framing.FOOTER) | (sizes > size)
        if wrong.any():
            raise self.mismatch(file, f"line {wrong.argmax() + 1} is not a record that follows the one before")
        if offsets[-1] != size:
            raise self.mismatch(file, f"it covers {offsets[-1]} bytes, and the data has {size}")
        return offsets

    def mismatch(self, file: DataFile, cause: str) -> CorruptRecordError:
        return CorruptRecordError(f"the index {self._of[file].path!r} does not fit it: {cause}", Place(file.path))
