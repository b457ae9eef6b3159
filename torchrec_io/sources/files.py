"""The base of sources whose records are byte ranges of files."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from ..columns import Columns, owner
from ..errors import CorruptRecordError, Place, RowError
from ..lazy import lazy, without_lazy
from ..plan.order import Layout
from ..storage import cache
from ..storage.index import FileScan, Index, is_quick_to_open
from ..storage.paths import DataFile
from ..storage.scratch import Memo
from .base import Names, Source


class FileSource(Source):
    """A format supplies `index_key`, `compression`, `scan`, `features` and `decode`."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        super().__init__()
        self.files = list(files)
        self.sampled: int | None = None
        """For a preview, how many records it was asked to have."""

    @property
    @abstractmethod
    def index_key(self) -> Any:
        """The format, its version and every option that `scan` depends on."""

    @abstractmethod
    def compression(self, file: DataFile) -> str | None:
        """`"gzip"`, `"zlib"` or None, by the file's content."""

    @abstractmethod
    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        """One pass over a file's plain bytes. It runs in a thread, and its result is cached.

        For a preview, it may stop once it has `most` records.
        """

    @abstractmethod
    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        """`read`, except that a fault is raised as a `RowError`."""

    @lazy
    def index(self) -> Index:
        return Index.of(self.files, self) if self.sampled is None else Index.of_start(self.files, self, self.sampled)

    def preview(self, count: int) -> Source:
        """Unless the index is there or quick to build, the start of the data, with features inferred from it alone."""
        if "index" in vars(self) or is_quick_to_open(self.files, self):
            return self
        start = object.__new__(type(self))
        vars(start).update(without_lazy(self), sampled=count, memo=Memo())
        return start

    @lazy
    def layout(self) -> Layout:
        return Layout(self.index.counts, self.index.sizes, self.index.is_staged)

    @property
    def fingerprint(self) -> str:
        return self.index.fingerprint

    def place(self, record: int) -> Place:
        return self.index.place(record)

    def read(self, ids: np.ndarray, names: Names = None) -> Columns:
        restaged: set[int] = set()
        while True:
            try:
                return self.decode(ids, list(self.features) if names is None else names)
            except RowError as error:
                file = int(owner(self.index.firsts, ids[error.row]))
                if error.kind is not CorruptRecordError or file in restaged or not self.index.reader.restage(file):
                    raise error.at(self.place(int(ids[error.row]))) from None
                restaged.add(file)

    def lengths(self, name: str) -> np.ndarray:
        """Kept in the cache beside the index, so they are scanned once for all runs."""
        if self.sampled is not None:
            return super().lengths(name)
        if name not in self._lengths:
            self.check_names([name])
            path = cache.entry("lengths", self.index_key, self.files, name, self.features.get(name))
            self._lengths[name] = cache.arrays(path, lambda: (None, {"n": self.scan_lengths(name)})).arrays["n"]
        return self._lengths[name]

    @lazy
    def _lengths(self) -> dict[str, np.ndarray]:
        return {}
