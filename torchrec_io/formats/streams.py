"""A format's files as a source that needs no index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._support.lazy import lazy
from ..columns.column import Columns
from ..errors import Place
from ..features import Feature
from ..plan.far import block_bytes
from ..plan.order import Access, Layout
from ..sources.base import Fetcher, Origin, Source, digest
from ..storage.growing import FILE_BITS, GrowingIndex

if TYPE_CHECKING:
    from .files import FileSource

_SAMPLES = (4096, 1 << 19), (16, 8 << 20)  # So many records, unless that is over so many bytes.
_AVERAGED = 1024
_LEAST_EXTENT = 4096


class Streamed(Origin):
    """Each file stands for as many records as it could have. Which of those exist, the plan finds out by `reach`."""

    is_stream = True

    def __init__(self, stored: FileSource) -> None:
        super().__init__()
        self._stored, self.files = stored, stored.files

    @property
    def format(self) -> str:  # type: ignore[override]
        return self._stored.format

    def preview(self, count: int) -> Source:
        return self._stored.preview(count)

    @lazy
    def _start(self) -> FileSource:
        """The first records, which are the same whatever is in the cache."""
        first = self._stored.remade(sampled=1)
        size = first.layout.record_size
        count = int(max(min(records, most / size) for records, most in _SAMPLES))
        start = first if count <= len(first) else self._stored.remade(sampled=count)
        if not len(start):
            raise ValueError(f"a stream needs records, and {len(self.files)} file(s) have none")
        return start

    @lazy
    def _reading(self) -> FileSource:
        return self._stored.reading_from(self._index, self._start)

    @lazy
    def _index(self) -> GrowingIndex:
        stored = self._stored
        walk, verify = stored.walker(self._start), not stored.has_checksums
        return GrowingIndex(self.files, stored.compression, walk, stored.index_key, verify, stored.known_counts)

    @property
    def features(self) -> dict[str, Feature]:
        return self._start.features

    @lazy
    def layout(self) -> Layout:
        return Layout(np.full(len(self.files), 1 << FILE_BITS), self.sizes, Access.FROM_THE_START)

    @lazy
    def fingerprint(self) -> str:
        return digest("stream", self.sizes, self._start.fingerprint)

    @property
    def fetcher(self) -> Fetcher:
        return self._index

    def place(self, record: int) -> Place | None:
        return self._reading.place(record)

    def load(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        return self._reading.load(ids, names)

    def confirm(self) -> None:
        if "_reading" in vars(self):
            self._reading.confirm()

    # What the plan asks.

    @lazy
    def sizes(self) -> np.ndarray:
        return np.array([file.size for file in self.files], np.int64)

    @lazy
    def record_size(self) -> float:
        return int(self._start.index.ranges(np.arange(len(self._start)))[2].sum()) / len(self._start)

    @property
    def sample(self) -> np.ndarray:
        each = enumerate(self._start.index.counts)
        return np.concatenate([np.arange(count) + (file << FILE_BITS) for file, count in each])[:_AVERAGED]

    def expect_window(self, size: int) -> None:
        reader = self._index.reader
        if not reader.extents.most_bytes:
            reader.grid = max(block_bytes(Access.IN_RANGES, size), _LEAST_EXTENT)
            reader.extents.most_bytes = 4 * size + 1024 * reader.grid

    def reach(self, files: Sequence[int], stop: int, then: tuple[Sequence[int], int]) -> list[tuple[int, bool]]:
        return self._index.reach(files, stop, then)

    def known_count(self, file: int) -> int | None:
        return self._index.known_count(file)
