"""The base of sources whose records are byte ranges of files."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from .._support.arguments import whole_number
from .._support.lazy import lazy
from ..columns.column import Columns, owner
from ..errors import CorruptRecordError, Place, RecordError, RowError
from ..features import Feature
from ..plan.order import Access, Layout
from ..sources.base import Fetcher, IndexPath, Origin, Source
from ..storage import cache
from ..storage.growing import GrowingIndex, Walk
from ..storage.index import Format, Index, is_at_hand, is_quick_to_open
from ..storage.paths import DataFile
from ..storage.saved import Where
from ..storage.scratch import Scratch
from .streams import Streamed

T = TypeVar("T")


class FileSource(Origin, Format):
    """Gives a format sharding, shuffling, resume, compression, URLs and previews, if it can find its records.

    A format supplies `index_key`, `compression`, `scan`, `features` and `decode`.

    >>> from torchrec_io.formats import Column, FileScan, FileSource, find_files
    >>> class Words(FileSource):
    ...     index_key, features = ("words", 1), {"word": rio.Feature("int64")}
    ...     def compression(self, file):
    ...         return None
    ...     def scan(self, file, stream, most):
    ...         data = stream.read()
    ...         return FileScan(np.arange(0, len(data) + 1, 8), data.hex())
    ...     def decode(self, ids, names):
    ...         return {"word": Column(self.index.gather(ids).join()[0].view(np.int64))}
    >>> np.array([7, 8, 9]).tofile("words")
    >>> next(iter(rio.Dataset(Words(find_files("words"))).batch(3)))
    {'word': tensor([7, 8, 9])}
    """

    skip_damaged = 0
    """How many records `scan` may leave out. Its summary then lists `[message, records]` under `"damaged"`."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        super().__init__()
        self.files, self.scratch = list(files), Scratch()
        self._storage_options: Mapping[str, Any] | None = None
        self.sampled: int | None = None
        """For a preview, how many records it was asked to have."""

    @abstractmethod
    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        """`load`, except that a fault is raised as a `RowError`."""

    def skipping(self, most: int) -> Self:
        """Set `skip_damaged` on a source that has not been used yet."""
        self.skip_damaged = whole_number(most, "skip_damaged")
        return self

    def indexed_at(self, index: IndexPath | None, storage_options: Mapping[str, Any] | None) -> Self:
        """Take `index` and `storage_options` as a dataset does, on a source that has not been used yet."""
        self._storage_options = storage_options
        if index is not None:
            self.index_at = self._where(index)
            if self.saved_keys:
                self.index_at.require(self.saved_keys)
        return self

    def _where(self, path: IndexPath, storage_options: Mapping[str, Any] | None = None) -> Where:
        """Options for the data's store would be refused by another kind of store."""
        stores = {file.path.partition("://")[0] for file in self.files if file.is_remote}
        is_alike = not stores or str(path).partition("://")[0] in stores
        return Where(path, self._storage_options if storage_options is None and is_alike else storage_options)

    def check_damage(self, count: int, error: RecordError) -> None:
        """Raise `error` if it brings the damaged records to more than are allowed."""
        if count > self.skip_damaged:
            if self.skip_damaged:
                error.args = (f"{error}; that is more damage than skip_damaged={self.skip_damaged} allows",)
            raise error

    @lazy
    def damaged(self) -> list[str]:
        """The place and cause of what was left out. Each file was scanned alone, so their total is checked here."""
        found, count = [], 0
        for summary in self.index.each_summary() if self.skip_damaged else ():
            for message, records in summary["damaged"]:
                self.check_damage(count := count + records, CorruptRecordError(message))
                found.append(message)
        if found:
            warnings.warn(f"left out {count} damaged record(s); the first: {found[0]}", stacklevel=2)
        return found

    def check_more_damage(self, count: int, error: RecordError) -> None:
        """`check_damage` for records that are found to be damaged after the scan has left others out."""
        summaries = self.index.each_summary() if self.damaged else ()
        self.check_damage(count + sum(records for summary in summaries for _, records in summary["damaged"]), error)

    def reading_as(self, name: str, feature: Feature) -> Self:
        known = {key: getattr(self, key) for key in ("index", "damaged", "layout")}
        return self.remade(features={**self.features, name: feature}, **known)

    @lazy
    def index(self) -> Index:
        return Index.of(self) if self.sampled is None else Index.of_start(self, self.sampled)

    def preview(self, count: int) -> Source:
        """Unless the index is there or quick to build, the start of the data, with features inferred from it alone."""
        if self.sampled is not None and count <= self.sampled:
            return self
        if ("index" in vars(self) and is_at_hand(self.files)) or is_quick_to_open(self):
            return self
        start = self.remade(sampled=count)
        if "index" in vars(self):
            vars(start)["features"] = self.features
        return start

    def streamed(self) -> Source:
        return Streamed(self) if self.can_stream and self.files else self

    @property
    def can_stream(self) -> bool:
        """Whether it has a `walker`."""
        return False

    @property
    def known_counts(self) -> Sequence[int] | None:
        """The records of each file, if they are known without reading it."""
        return None

    def walker(self, start: Self) -> Walk:
        """Finds a stream's records, which must fit the features of the first ones, in `start`."""
        raise NotImplementedError

    def reading_from(self, index: GrowingIndex, start: Self) -> Self:
        """A copy that decodes a stream's records as `start` does the first ones."""
        other = self.remade()
        vars(other).update(index=index, features=start.features)
        return other

    def save_index(self, path: IndexPath | None = None, storage_options: Mapping[str, Any] | None = None) -> list[str]:
        where = None if path is None else self._where(path, storage_options)
        if where:
            where.target(self.saved_keys[0])  # A path that will not do is refused before the scan.
        index = vars(self).get("index")
        return (index if index is not None and index.is_scanned else Index.of(self, use_saved=False)).save(self, where)

    @property
    def fetcher(self) -> Fetcher:
        return self.index

    @property
    def compressions(self) -> Sequence[str | None]:
        return self.index.compressions

    @lazy
    def layout(self) -> Layout:
        _ = self.damaged
        access = Access.IN_RANGES if self.index.reader.staged.any() else Access.IN_PLACE
        access = Access.FROM_THE_START if any(self.compressions) else access
        access = access if all(file.has_ranges for file in self.files) else Access.WHOLE
        return Layout(self.index.counts, self.index.sizes, access)

    @property
    def fingerprint(self) -> str:
        return self.index.fingerprint

    def place(self, record: int) -> Place:
        return self.index.place(record)

    def load(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        return self.placing(ids, lambda: self.decode(ids, names))

    def placing(self, ids: np.ndarray, read: Callable[[], T]) -> T:
        """Run `read`, which reads these records, and give a `RowError` its place."""
        restaged: set[int] = set()
        while True:
            try:
                return read()
            except RowError as error:
                file = int(owner(self.index.firsts, ids[error.row]))
                if error.kind is not CorruptRecordError or file in restaged or not self.index.reader.restage(file):
                    raise error.at(self.place(int(ids[error.row]))) from None
                restaged.add(file)

    def stored_lengths(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        """`lengths_of`, if it can be told without reading the records. A format may work it out from `Index.column`."""
        feature = self.features.get(name)
        return np.full(len(ids), feature.shape[0], np.int64) if feature and feature.is_fixed and feature.shape else None

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        found = None if name in self._measured or self.sampled is not None else self.stored_lengths(name, ids)
        return super().lengths_of(name, ids) if found is None else found

    def measured(self, name: str) -> np.ndarray:
        """Kept in the cache beside the index, so they are scanned once for all runs."""
        if self.sampled is not None:
            return super().measured(name)
        if name not in self._measured:
            self.check_names([name])
            path = cache.entry("lengths", self.index_key, self.files, name, self.features.get(name))
            self._measured[name] = cache.arrays(path, lambda: (None, {"n": self.scan_lengths(name)})).arrays["n"]
        return self._measured[name]

    @lazy
    def _measured(self) -> dict[str, np.ndarray]:
        return {}
