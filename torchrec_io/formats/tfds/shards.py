"""Files whose counts of records are known beforehand, so that each is indexed only when it is reached."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, cast

import numpy as np

from ..._support.lazy import lazy
from ...errors import CorruptRecordError, Place
from ...features import Feature, Request
from ...plan.order import Access, Layout
from ...sources.base import digest
from ...storage import cache
from ...storage.entries import Entry
from ...storage.index import FileScan, Index
from ...storage.paths import DataFile, refuse_lfs_pointer
from ...storage.staging import open_local
from ..arrayrecord import package
from ..arrayrecord.reader import Reader
from ..arrayrecord.source import ArrayRecordSource
from ..tfrecord import framing
from ..tfrecord.examples import ExampleSource
from ..tfrecord.lengths import is_measurable
from ..tfrecord.source import TFRecordSource

_SAMPLED_BYTES = 4096


class Shards(ExampleSource):
    """The metadata vouches for the features `declared`, and says that `sequences` are encoded step by step."""

    gives_examples = False

    def __init__(
        self,
        files: Sequence[DataFile],
        counts: Sequence[int],
        features: Mapping[str, Feature],
        declared: set[str],
        sequences: set[str],
        skip_damaged: int,
    ) -> None:
        super().__init__(files, Request({name: f for name, f in features.items() if name not in declared}, False))
        self.skipping(skip_damaged)
        self.counts, self._features, self._sequences = np.array(counts, np.int64), dict(features), sequences
        self._check()

    @abstractmethod
    def _check(self) -> None:
        """Refuse what can be seen to be wrong without opening a shard."""

    @lazy
    def features(self) -> dict[str, Feature]:
        return self._features

    @property
    def index_key(self) -> object:
        return "tfds", super().index_key, digest(self.counts)  # type: ignore[safe-super]

    def intact_before(self, bounds: np.ndarray) -> np.ndarray:
        """From `[shards, n]` record numbers as the metadata has them, those in the shards that are indexed."""
        counts = self.layout.counts[:, None]
        bounds, lost = bounds[: len(counts)], np.zeros_like(bounds[: len(counts)])
        for shard, summary in enumerate(self.index.each_summary() if self.damaged else ()):
            earlier = 0
            for (intact, _), (_, records) in zip(summary.get("gaps", ()), summary["damaged"]):
                lost[shard] += (bounds[shard] - intact - earlier).clip(0, records)
                earlier += records
        return np.where(bounds < self.counts[: len(counts), None], np.minimum(bounds - lost, counts), counts)

    @lazy
    def layout(self) -> Layout:
        if self.sampled is not None:
            return super().layout
        # Shuffling file by file keeps the first batches from reaching, and so indexing, every shard.
        counts = self.index.counts if self.damaged else self.counts
        return Layout(counts, np.array([file.size for file in self.files], np.int64), Access.WHOLE)

    @lazy
    def fingerprint(self) -> str:
        """The counts, the sizes, the start of the data and what is left out."""
        start = b""
        for file in self.files[:1]:
            with file.open() as stream:
                start = stream.read(_SAMPLED_BYTES)
        return digest(self.counts, self.layout.sizes, start, *([self.index.fingerprint] if self.damaged else []))

    def step_size(self, name: str) -> int:
        return 1 if name in self._sequences and self._features[name].encoding else super().step_size(name)


class TFRecordShards(Shards, TFRecordSource):
    """Damage changes the counts, so with `skip_damaged` all the shards are scanned first, like any TFRecord files."""

    def _check(self) -> None:
        self._count_of = dict(zip(self.files, self.counts.tolist()))
        for file, count in self._count_of.items():
            if count * (framing.HEADER + framing.FOOTER) > file.size and not self.skip_damaged:
                framing.detect_compression(file)  # It raises for a Git LFS pointer.
                raise _miscounted(file, f"only {file.size} bytes", count)

    @property
    def known_counts(self) -> Sequence[int] | None:
        return None if self.skip_damaged else self.counts.tolist()

    @property
    def _to_measure(self) -> dict[str, Feature]:
        return {name: feature for name, feature in self._features.items() if is_measurable(name, feature)}

    @property
    def saved_keys(self) -> Sequence[object]:
        """What is left out depends on the counts. Otherwise one index serves every split."""
        return [("tfds", super().saved_keys[0], digest(self.counts))] if self.skip_damaged else super().saved_keys

    @lazy
    def _saved(self) -> dict[DataFile, Entry] | None:
        """The entries of a saved index. One that lies beside the data counts only if it serves every shard."""
        found = self.saved_entries()
        return found if self.files and (self.index_at or len(found) == len(set(self.files))) else None

    @property
    def _has_saved(self) -> bool:
        return self.sampled is None and not self.skip_damaged and self._saved is not None

    @lazy
    def index(self) -> Index:
        if self.sampled is not None or self.skip_damaged:
            return super().index
        counts = self.counts.tolist()
        if self._saved is None:
            return Index.of_counts(self, counts, functools.partial(_offsets, self.files, counts))
        found = Index.of_entries(self, self._saved)
        for shard in np.flatnonzero(found.counts != self.counts)[:1]:
            raise _miscounted(self.files[shard], f"{found.counts[shard]} records", counts[shard])
        return found

    @lazy
    def layout(self) -> Layout:
        """With a saved index no shard is scanned when it is reached, so they are like any TFRecord files."""
        return super(Shards, self).layout if self._has_saved else super().layout

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        """The metadata's count tells how many records a stretch without framing held, or a cut end."""
        found = super().scan(file, stream, most)
        count, summary = len(found.offsets) - 1, cast(dict[str, Any], found.summary)
        if most is not None and count >= most:
            return found
        damaged, gaps, declared = summary["damaged"], summary.setdefault("gaps", []), self._count_of[file]
        missing = declared - count - sum(records for _, records in damaged)
        stretches = [damage for damage, (_, is_stretch) in zip(damaged, gaps) if is_stretch]
        error = _miscounted(file, f"{declared - missing} records", declared)
        if count > declared:
            raise _miscounted(file, f"{count} records", declared)
        if stretches:
            stretches[-1][1] = max(stretches[-1][1] + missing, 1)
        elif missing > 0:
            self.check_damage(missing, error)
            damaged.append([str(error), missing])
            gaps.append([count, False])
        return found


class ArrayRecordShards(Shards, ArrayRecordSource):
    """A shard's own count is compared with the metadata's when it is opened."""

    def _check(self) -> None:
        if self.skip_damaged:
            raise ValueError("skip_damaged is for TFRecord shards, and this dataset is stored as ArrayRecord")
        package.module()

    @lazy
    def _reader(self) -> Reader:
        return Reader(self.files, self.counts, _miscounted)

    def _is_quick_to_open(self) -> bool:
        return not any(file.is_remote for file in self.files)


def _offsets(files: Sequence[DataFile], counts: Sequence[int], number: int) -> np.ndarray:
    file, form = files[number], TFRecordSource([], None)

    def scan() -> tuple[None, Any]:
        with open_local(file, verify=False) as stream:  # A remote shard's copy may have been fetched ahead of need.
            refuse_lfs_pointer(file, stream.peek(64))  # type: ignore[attr-defined]
            offsets = form.scan(file, stream, None).offsets
        file.check_unchanged()
        return None, {"offsets": offsets}

    offsets = cache.arrays(cache.entry("shard", form.index_key, file), scan).arrays["offsets"]
    if len(offsets) - 1 != counts[number]:
        raise _miscounted(file, f"{len(offsets) - 1} records", counts[number])
    return offsets


def _miscounted(file: DataFile, found: str, count: int) -> CorruptRecordError:
    return CorruptRecordError(
        f"the shard has {found}, but dataset_info.json gives it {count} records", Place(file.path)
    )
