"""The base of sources whose records are byte ranges of files."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import BinaryIO, Self, TypeVar

import numpy as np

from .._support.arguments import whole_number
from .._support.lazy import lazy
from ..columns.column import Columns, owner
from ..errors import CorruptRecordError, Place, RecordError, RowError
from ..plan.order import Layout
from ..sources.base import Fetcher, Origin, Source
from ..storage import cache
from ..storage.index import FileScan, Index, is_at_hand, is_quick_to_open
from ..storage.paths import DataFile

T = TypeVar("T")


class FileSource(Origin):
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

    has_checksums = False
    """Whether `decode` notices any damage. If not, a copy in the cache is checked before it is first used."""

    skip_damaged = 0
    """How many records `scan` may leave out. Its summary then lists `[message, records]` under `"damaged"`."""

    seeks = False
    """Whether `scan` jumps about in its stream. The files are then never compressed."""

    width = 1
    """How many parts, which may lie apart, make a record."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        super().__init__()
        self.files = list(files)
        self.sampled: int | None = None
        """For a preview, how many records it was asked to have."""

    @property
    @abstractmethod
    def index_key(self) -> object:
        """The format, its version and every option that `scan` depends on."""

    @property
    def saved_keys(self) -> Sequence[object]:
        """The `index_key`s whose saved indexes will do, best first."""
        return [self.index_key]

    @property
    def parts(self) -> Sequence[int]:
        """The parts of a record that `decode` reads."""
        return range(self.width)

    @property
    def used_bytes(self) -> int:
        """The stored bytes that a scan has to cover."""
        return sum(file.size for file in self.files)

    def accepts_saved(self, file: DataFile, saved: str) -> bool:
        """False if the format can tell at once that the digest of a saved scan is that of another file."""
        return True

    def known_scan(self, file: DataFile) -> FileScan | None:
        """What `scan` would give for an uncompressed file, if the format can tell without reading it through."""
        return None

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
        """`load`, except that a fault is raised as a `RowError`."""

    def skipping(self, most: int) -> Self:
        """Set `skip_damaged` on a source that has not been used yet."""
        self.skip_damaged = whole_number(most, "skip_damaged")
        return self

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

    @lazy
    def index(self) -> Index:
        return Index.of(self.files, self) if self.sampled is None else Index.of_start(self.files, self, self.sampled)

    def preview(self, count: int) -> Source:
        """Unless the index is there or quick to build, the start of the data, with features inferred from it alone."""
        if self.sampled is not None and count <= self.sampled:
            return self
        if ("index" in vars(self) and is_at_hand(self.files)) or is_quick_to_open(self.files, self):
            return self
        start = self.remade(sampled=count)
        if "index" in vars(self):
            vars(start)["features"] = self.features
        return start

    def save_index(self) -> list[str]:
        """Write the index beside the data, where other machines will find it, and return the paths written."""
        return Index.of(self.files, self, use_saved=False).save(self.index_key)

    @property
    def fetcher(self) -> Fetcher:
        return self.index

    @property
    def compressions(self) -> Sequence[str | None]:
        return self.index.compressions

    @lazy
    def layout(self) -> Layout:
        _ = self.damaged
        return Layout(self.index.counts, self.index.sizes, bool(self.index.reader.staged.any()))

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
