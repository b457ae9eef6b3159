"""ArrayRecord files as a source."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from ..._support.lazy import lazy
from ...columns.blobs import Blobs
from ...columns.column import owner
from ...errors import Place, RowError
from ...features import FeatureSpec
from ...plan.order import Access, Layout
from ...sources.base import Fetcher, IndexPath, Source, digest
from ...storage.index import FileScan, Index, is_quick_to_open
from ...storage.paths import DataFile, Files, find_files
from ...storage.sides import NOT_RECORDS
from ..tfrecord.examples import ExampleSource, request_for
from ..tfrecord.infer import Seen, Summarizer, merge
from . import package
from .chunks import is_arrayrecord
from .episodes import WholeEpisodes
from .opening import Opened, offset_of, open_ends, open_whole
from .reader import LARGEST_IN_PLACE, Reader, as_blobs, piece_size

T = TypeVar("T")

_INDEX_VERSION = 1
_OPEN_AT_ONCE = 128


class _Start(NamedTuple):
    """What a preview holds: the first payloads, and each file's summary of its own."""

    payloads: Blobs
    summaries: list[Any]


class ArrayRecordSource(ExampleSource):
    """A file knows where its records lie, so to the `index` all of it is one record, and its count is in the summary.

    The counts come from the files' ends. Only features that have to be inferred take a pass over the data.
    """

    format = "ArrayRecord"
    has_checksums = True
    episodes_class = WholeEpisodes

    @classmethod
    def open(
        cls,
        files: Files,
        features: FeatureSpec = None,
        raw: bool = False,
        *,
        index: IndexPath | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> ArrayRecordSource:
        request = request_for(features, raw)
        package.module()
        found = find_files(files, (*NOT_RECORDS, "*.tfrecord*"), storage_options, is_arrayrecord)
        return cls(found, request).indexed_at(index, storage_options)

    @property
    def index_key(self) -> object:
        return "arrayrecord", _INDEX_VERSION, self._to_infer

    @property
    def saved_keys(self) -> Sequence[object]:
        """An index that has inferred every feature serves any request, and the counts alone are quicker to fetch."""
        return [] if self._to_infer == [] else [self.index_key, ("arrayrecord", _INDEX_VERSION, None)]

    def save_index(self, path: IndexPath | None = None, storage_options: Mapping[str, Any] | None = None) -> list[str]:
        """The counts are in the files already, so only inferred features leave anything to write."""
        return [] if self._to_infer == [] else super().save_index(path, storage_options)

    def compression(self, file: DataFile) -> str | None:
        return None

    def known_scan(self, file: DataFile) -> FileScan:
        opened = open_ends(file) if self._to_infer == [] else open_whole(file)
        summary = self._summary(file, opened, opened.records.count)
        return FileScan(np.array([0, file.size]), opened.digest, summary)

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        return self.known_scan(file)

    def _summary(self, file: DataFile, opened: Opened, count: int, keep: list[bytes] | None = None) -> dict[str, Any]:
        """Of the first `count` records, whose payloads are added to the list `keep` if there is one."""
        summarizer = None if self._to_infer == [] else Summarizer(file.path, self._to_infer)
        size = piece_size(file, opened.records.count, opened.group)
        for first in range(0, count, size) if summarizer or keep is not None else ():
            try:
                payloads = opened.records.read(list(range(first, min(first + size, count))))
                if summarizer:
                    summarizer.add(as_blobs(payloads), first, np.zeros(len(payloads), np.int64))
            except RowError as error:
                raise error.at(_place(file, first + error.row)) from None
            finally:
                file.check_unchanged()
            if keep is not None:
                keep += payloads
        features = summarizer.summary() if summarizer else []
        for place in (place for _, _, seen in features for place in seen["kinds"].values()):
            place[:] = _place(file, place[1])[:3]
        return {"count": count, "group": opened.group, "digest": opened.digest, "features": features}

    @lazy
    def _start(self) -> _Start:
        assert self.sampled is not None
        payloads, summaries = list[bytes](), []
        for file in self.files:
            opened = open_ends(file, missing := self.sampled - len(payloads))
            summaries.append(self._summary(file, opened, min(missing, opened.records.count), payloads))
            if len(payloads) >= self.sampled:
                break
        return _Start(as_blobs(payloads), summaries)

    @lazy
    def _outlines(self) -> list[Any]:
        """Each file's summary, with no features inferred."""
        if self.sampled is not None:
            return self._start.summaries
        return list(Index.of(ArrayRecordSource(self.files, None)).each_summary())

    @lazy
    def seen(self) -> dict[str, Seen]:
        if self._to_infer == []:
            return {}
        return super().seen if self.sampled is None else merge(s["features"] for s in self._start.summaries)

    @lazy
    def layout(self) -> Layout:
        counts = np.array([outline["count"] for outline in self._outlines], np.int64)
        files = self.files[: len(counts)]
        # Opening a file means reading its index, so a window of the shuffle must not draw on more than can stay open.
        is_costly = len(files) > _OPEN_AT_ONCE or any(outline["group"] > LARGEST_IN_PLACE for outline in self._outlines)
        sizes = np.array([file.size for file in files], np.int64)
        if self.sampled is not None:
            sizes = np.diff(np.append(0, self._start.payloads.stops)[np.append(0, counts.cumsum())])
        is_whole = is_costly or any(file.is_remote for file in files)
        return Layout(counts, sizes, Access.WHOLE if is_whole else Access.IN_PLACE)

    @lazy
    def fingerprint(self) -> str:
        """Of each file's index, which has the sizes of all its groups, and of its first group."""
        return digest(*(outline["digest"] for outline in self._outlines))

    def preview(self, count: int) -> Source:
        if count <= self.sampled if self.sampled is not None else self._is_quick_to_open():
            return self
        start = self.remade(sampled=count)
        if "features" in vars(self) and self.sampled is None:
            vars(start)["features"] = self.features
        return start

    def _is_quick_to_open(self) -> bool:
        if any(file.is_remote for file in self.files):
            return False
        is_counted = "layout" in vars(self) or len(self.files) <= _OPEN_AT_ONCE
        return (is_counted and (self._to_infer == [] or "seen" in vars(self))) or is_quick_to_open(self)

    def undecoded(self) -> Source | None:
        return ArrayRecordSource(self.files, None) if self.gives_examples else None

    @lazy
    def _reader(self) -> Reader:
        return Reader(self.files, self.layout.counts, lambda file, found, count: file.changed(file.size))

    @property
    def fetcher(self) -> Fetcher | None:  # type: ignore[override]
        return self._reader if self.sampled is None else None

    @property
    def compressions(self) -> Sequence[str | None]:
        return ()

    def _payloads(self, ids: np.ndarray) -> Blobs:
        return self._reader.payloads(ids) if self.sampled is None else self._start.payloads[ids]

    def place(self, record: int) -> Place:
        file = int(owner(self.layout.firsts, record))
        return _place(self.files[file], record - int(self.layout.firsts[file]))

    def placing(self, ids: np.ndarray, read: Callable[[], T]) -> T:
        with self.placing_rows(ids):
            return read()


def _place(file: DataFile, record: int) -> Place:
    return Place(file.path, record, offset_of(file, record))
