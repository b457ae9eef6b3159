"""TFRecord files whose counts of records are known beforehand, so that each is indexed only when it is reached."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._native.jit import I64, I64Out, gil_kernel
from ..._native.memory import bytes_at, load64
from ..._support.lazy import lazy
from ...columns.column import owner
from ...errors import CorruptRecordError, Place
from ...features import Feature, Request
from ...plan.order import Layout
from ...sources.base import digest
from ...storage import cache
from ...storage.index import Index
from ...storage.paths import DataFile, refuse_lfs_pointer
from ..tfrecord import framing
from ..tfrecord.source import TFRecordSource
from ..tfrecord.tables import Tables

_SAMPLED_BYTES = 4096


class Shards(TFRecordSource):
    """The metadata vouches for the features `declared`, and says that `sequences` are encoded step by step."""

    def __init__(
        self,
        files: Sequence[DataFile],
        counts: Sequence[int],
        features: Mapping[str, Feature],
        declared: set[str],
        sequences: set[str],
    ) -> None:
        super().__init__(files, Request({name: f for name, f in features.items() if name not in declared}, False))
        self._counts, self._features = np.array(counts, np.int64), dict(features)
        self._sequences = sequences
        for file, count in zip(files, counts):
            if count * (framing.HEADER + framing.FOOTER) > file.size:
                framing.detect_compression(file)  # It raises for a Git LFS pointer.
                raise _miscounted(file, f"only {file.size} bytes", count)

    @property
    def features(self) -> dict[str, Feature]:
        return self._features

    @property
    def index_key(self) -> Any:
        return "tfds", super().index_key, digest(self._counts)

    @lazy
    def index(self) -> Index:
        if self.sampled is None:
            return _LazyIndex(self.files, self._counts)
        return Index.of_start(self.files, self, self.sampled)

    @lazy
    def layout(self) -> Layout:
        if self.sampled is not None:
            return Layout(self.index.counts, self.index.sizes)
        # Shuffling file by file keeps the first batches from reaching, and so indexing, every shard.
        return Layout(self._counts, np.array([file.size for file in self.files], np.int64), whole=True)

    @lazy
    def fingerprint(self) -> str:
        """The counts, the sizes and the start of the data."""
        start = b""
        for file in self.files[:1]:
            with file.open() as stream:
                start = stream.read(_SAMPLED_BYTES)
        return digest(self._counts, self.layout.sizes, start)

    def save_index(self) -> list[str]:
        """There is nothing to write: the counts are beside the data already."""
        return []

    def step_size(self, name: str) -> int:
        return 1 if name in self._sequences and self._features[name].encoding else super().step_size(name)


class _LazyIndex(Index):
    def __init__(self, files: Sequence[DataFile], counts: np.ndarray) -> None:
        note = {"compression": None, "digest": "", "summary": None}
        notes = [{**note, "count": count, "size": file.size} for file, count in zip(files, counts)]
        super().__init__(files, notes, np.empty(0, np.int64), verify=False)
        self._tables = Tables(len(files))

    def ranges(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(self):
            raise IndexError(f"a record number is outside the {len(self)} records")
        files, (starts, sizes) = owner(self.firsts, ids), np.empty((2, len(ids)), np.int64)
        _look_up(self._tables.of(files, self._offsets_of).reshape(-1), ids - self.firsts[files], starts, sizes)
        return files, starts, sizes

    def prefetch(self, ids: np.ndarray) -> None:
        self.reader.prefetch(ids, self.rough_ranges)

    def place(self, record: int) -> Place:
        (file,), (start,), _ = self.ranges(np.array([record]))
        return Place(self.files[file].path, int(record - self.firsts[file]), int(start))

    def rough_ranges(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As if each shard's records were equally long, which needs no shard to be indexed."""
        files = owner(self.firsts, ids)
        means = (self.sizes / self.counts.clip(1))[files]
        return files, ((ids - self.firsts[files]) * means).astype(np.int64), means.astype(np.int64)

    def _offsets_of(self, number: int) -> np.ndarray:
        file, form = self.files[number], TFRecordSource([], None)

        def scan() -> tuple[None, Any]:
            # A remote shard comes from its copy, which may have been fetched ahead of need.
            with io.BufferedReader(_Gathered(self, number)) if file.is_remote else file.open() as stream:
                refuse_lfs_pointer(file, stream.peek(64))  # type: ignore[attr-defined]
                offsets = form.scan(file, stream, None).offsets
            file.check_unchanged()
            return None, {"offsets": offsets}

        offsets = cache.arrays(cache.entry("shard", form.index_key, file), scan).arrays["offsets"]
        if len(offsets) - 1 != self.counts[number]:
            raise _miscounted(file, f"{len(offsets) - 1} records", self.counts[number])
        return offsets


class _Gathered(io.RawIOBase):
    """One of an index's files as a stream."""

    def __init__(self, index: Index, file: int) -> None:
        self._index, self._file, self._position = index, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), int(self._index.sizes[self._file]) - self._position)
        buffer[:size] = self._index.reader.gather(*np.array([[self._file], [self._position], [size]])).view(0)
        self._position += size
        return size


def _miscounted(file: DataFile, found: str, count: int) -> CorruptRecordError:
    return CorruptRecordError(
        f"the shard has {found}, but dataset_info.json gives it {count} records", Place(file.path)
    )


@gil_kernel
def _look_up(tables: I64, records: I64, starts: I64Out, sizes: I64Out) -> None:
    for i in range(len(records)):
        offsets = bytes_at(tables[2 * i], 8 * tables[2 * i + 1])
        starts[i] = load64(offsets, 8 * records[i])
        sizes[i] = load64(offsets, 8 * records[i] + 8) - starts[i]
