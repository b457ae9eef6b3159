"""The protocol that every format and every record-level transformation implements."""

from __future__ import annotations

import contextlib
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeAlias, final

import numpy as np

from .._support.lazy import lazy, without_lazy
from .._support.progress import progress_bar
from ..columns.column import Columns
from ..columns.cuts import joined
from ..errors import Place, RowError, SchemaError, unknown_feature
from ..features import Feature
from ..plan.order import Layout
from ..storage import sharing
from ..storage.datafile import DataFile
from ..storage.scratch import Memo
from .reading import Ask, Names, Staged

IndexPath: TypeAlias = "str | os.PathLike[str]"

_BLOCK_BYTES = 4 << 20
_BLOCK_RECORDS = 8192
_STORED_AT_ONCE = 1 << 20


class Source(ABC):
    """Records by number. A source is immutable, picklable and thread-safe, and opens nothing until it is asked."""

    method: ClassVar[str | None] = None
    """The method of `Dataset` that makes it, or None if it stands for a format's files."""

    format: ClassVar[str] = "records"
    """What users call that format."""

    is_self_describing: ClassVar[bool] = False
    """Whether that format tells the count and the features without a scan."""

    def __init__(self, *parents: Source) -> None:
        self.parents = parents
        self.memo = Memo()

    def __getstate__(self) -> dict[str, Any]:
        return without_lazy(self)

    def __len__(self) -> int:
        return self.layout.count

    def __bool__(self) -> bool:
        return True

    @property
    @abstractmethod
    def features(self) -> dict[str, Feature]:
        """The schema, in the order that records have their keys."""

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """The records and bytes of each file."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells these records from others, and is the same for a copy of the data."""

    @abstractmethod
    def stage(self, ask: Ask) -> Staged:
        """Do all of a read that needs no code of users'. The columns share memory with no other read."""

    @abstractmethod
    def place(self, record: int) -> Place | None:
        """Where a record is stored, for an error message."""

    @abstractmethod
    def origins(self, ids: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        """Where these records come from, with their numbers there."""

    @final
    def read(self, ids: np.ndarray, names: Names = None) -> Columns:
        return self.answer(Ask(ids, ids, names))

    @final
    def answer(self, ask: Ask) -> Columns:
        return self.stage(ask).columns(0, len(ask.ids))

    @final
    def staged_with(self, read: Callable[[Ask], Columns], ask: Ask) -> Staged:
        """For a read that cannot be done in two halves: all of it now, or all of it later if it runs maps."""
        if self.has_maps:
            return Staged(lambda start, stop: read(ask.of(slice(start, stop))))
        return Staged.ready(read(ask), len(ask.ids))

    @final
    def cut_afterwards(self, ask: Ask) -> Columns:
        """For a source that cannot avoid reading the steps that are not wanted."""
        assert ask.cut
        is_new = np.append(True, (ask.ids[1:] != ask.ids[:-1]) | bool(self.has_maps or self.randomness))
        heads, rows = np.flatnonzero(is_new), is_new.cumsum() - 1
        parts = []
        for span in self.spans(len(heads)):
            columns = self.answer(ask._replace(cut=None).of(heads[span]))
            where = slice(*rows.searchsorted([span.start, span.stop]))
            with self.placing_rows(ask.ids[where]):
                parts.append(ask.cut.of(where).apply(columns, rows[where] - span.start))
        return joined(parts)

    def preview(self, count: int) -> Source:
        """A source that starts with the same `count` records, and is quick to open if this one is not."""
        return self

    def reading_as(self, name: str, feature: Feature) -> Source | None:
        """For a format's source, the same records with one feature read in another way, if that needs no new scan."""
        return None

    def remade(self, **changes: Any) -> Self:
        """A copy with other attributes, which has worked nothing out yet."""
        other = object.__new__(type(self))
        vars(other).update(without_lazy(self), memo=Memo(), **changes)
        return other

    @lazy
    def has_maps(self) -> bool:
        """Whether reading runs users' code."""
        return any(parent.has_maps for parent in self.parents)

    @lazy
    def is_stream(self) -> bool:
        """Whether some of it has no index. Most of its numbers then stand for no record, so it cannot be scanned."""
        return any(parent.is_stream for parent in self.parents)

    def streamed(self) -> Source:
        """The same records without an index, if the format can find them so."""
        if self.method not in (None, "map", "rename"):
            raise ValueError(
                f"stream() cannot come after {self.method}(), which needs an index. Give the files to one dataset, or "
                "mix() the streams, or write shuffle().repeat() to use an index."
            )
        parents = tuple(parent.streamed() for parent in self.parents)
        return self if parents == self.parents else self.remade(parents=parents)

    @lazy
    def randomness(self) -> frozenset[str]:
        """What draws from the pass's seeds: a `"map"` by its generator, one by the `"global"` ones, a `"transform"`."""
        return frozenset[str]().union(*(parent.randomness for parent in self.parents))

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each class label, the name of each class, where the data says."""
        return {name: classes for parent in self.parents[::-1] for name, classes in parent.class_names.items()}

    def lineage(self) -> Iterator[Source]:
        """This source and all that it is made of, nearest first."""
        yield self
        for parent in self.parents:
            yield from parent.lineage()

    def leaves(self) -> list[Origin]:
        return [source for source in self.lineage() if isinstance(source, Origin)]

    def trace(self, name: str) -> frozenset[str]:
        """Has `"mapped"` if a feature comes from users' code, and `"loose"` if no schema describes it."""
        return frozenset[str]().union(*(parent.trace(name) for parent in self.parents if name in parent.features))

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The size of the first axis that varies of a feature in these records.

        Where an index has them, no others are loaded. Elsewhere all are measured once, even for no ids. A stream
        measures just these, and there a feature that is one number stands for a length.
        """
        return self._measured_now(name, ids) if self.is_stream else self.measured(name)[ids]

    def _measured_now(self, name: str, ids: np.ndarray) -> np.ndarray:
        """Where that runs maps, the workers of a rank share it."""
        self.check_names([name])
        is_number = self.features[name].shape == () and not self.features[name].is_text
        sizes = (leaf.record_size for leaf in self.leaves())
        size = int(max(min(_BLOCK_BYTES / max(sizes), max(len(ids) / 16, 256)), 1))
        order = ids.argsort()
        parts = np.split(ids[order], range(size, len(ids), size)) if len(ids) else []

        def measure(part: int) -> np.ndarray:
            if is_number:
                return np.array(self.read(parts[part], [name])[name].values, np.float64).view(np.int64)
            return self.measure(parts[part], name)

        found = map(measure, range(len(parts))) if not self.has_maps else None
        shared = found or sharing.shared(
            digest(self.memo.token, name, ids[order]), len(parts), measure, f"Measuring {name!r}"
        )
        lengths = np.empty(len(ids), np.int64)
        lengths[order] = np.concatenate([lengths[:0], *shared])
        return lengths.view(np.float64) if is_number else lengths

    @final
    def lengths(self, name: str) -> np.ndarray:
        """`lengths_of` every record, which it keeps in memory."""
        if name not in self._all_lengths:
            self._all_lengths[name] = self.lengths_of(name, np.arange(len(self)))
        return self._all_lengths[name]

    @lazy
    def _all_lengths(self) -> dict[str, np.ndarray]:
        return {}

    def measured(self, name: str) -> np.ndarray:
        """Every record's length, from one `scan_lengths`."""
        # Others can help with a scan through maps only if it begins before the memo's lock is taken.
        early = self.scan_lengths(name) if self.has_maps and ("lengths", name) not in self.memo else None
        return self.memo.get(("lengths", name), lambda: {"lengths": early or self.scan_lengths(name)})["lengths"]

    def scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        self.check_names([name])
        return (self.measure(ids, name) for ids in self.blocks(f"Measuring {name!r}"))

    def measure(self, ids: np.ndarray, name: str) -> np.ndarray:
        column = self.read(ids, [name])[name]
        shape: Any = () if column.loose else self.features[name].shape
        if not isinstance(shape, str) and None in shape and shape[0] is not None:
            return np.array([array.shape[shape.index(None)] for array in column.values], np.int64)
        try:
            return column.lengths()
        except TypeError:
            raise SchemaError("is a scalar, so it has no length", feature=name) from None

    def scalars(self, name: str) -> np.ndarray | None:
        """Every record's value, as float64, if a feature is one number. It then stands for a length."""
        return self.scan_scalars(name)

    def stored_numbers(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        """These records' values of a feature that is one number, as float64, if an index has them."""
        return None

    @final
    def scan_scalars(self, name: str) -> np.ndarray | None:
        feature = self.features.get(name)
        if not feature or feature.shape != () or feature.is_text:
            return None

        def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            done = 0
            while len(ids := np.arange(done, min(done + _STORED_AT_ONCE, len(self)))):
                if (values := self.stored_numbers(name, ids)) is None:
                    break
                yield ids, values
                done += len(ids)
            for ids in self.blocks(f"Reading {name!r}", len(self) - done):
                yield ids + done, np.array(self.read(ids + done, [name])[name].values, np.float64)

        def scan() -> Iterator[np.ndarray]:
            for ids, values in blocks():
                for row in np.flatnonzero(~(np.isfinite(values) & (values >= 0)))[:1]:
                    raise SchemaError(f"is {values[row]}, which is no length", self.place(int(ids[row])), name)
                yield values.view(np.int64)

        return self.memo.get(("scalars", name), lambda: {"bits": scan()})["bits"].view(np.float64)

    @contextlib.contextmanager
    def placing_rows(self, ids: np.ndarray) -> Iterator[None]:
        """Gives a `RowError` about these records its place."""
        try:
            yield
        except RowError as error:
            raise error.at(self.place(int(ids[error.row]))) from None

    def growing_blocks(self) -> Iterator[np.ndarray]:
        """Every record number, at first one at a time, for a search that is likely to end early."""
        start = 0
        while start < len(self):
            yield np.arange(start, start := min(start + min(max(start, 1), 64), len(self)))

    def blocks(self, title: str, count: int | None = None) -> Iterator[np.ndarray]:
        """Every record number (or the first `count`), as many at a time as are good to read together, under a bar."""
        if self.is_stream:
            raise ValueError(f"a stream has no index, so it cannot be scanned ({title}); do that without stream()")
        count = len(self) if count is None else count
        with progress_bar(title, count, " records") as progress:
            for span in self.spans(count):
                yield np.arange(span.start, span.stop)
                progress.update(span.stop - span.start)

    def spans(self, count: int, least: int = 1) -> Iterator[slice]:
        """`count` records, cut into as many at a time as are good to read together, in at `least` so many parts."""
        size = int(max(min(_BLOCK_BYTES / self.layout.record_size, _BLOCK_RECORDS, count / least), 1))
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def check_names(self, names: Sequence[str]) -> None:
        for name in names:
            if len(self) and name not in self.features:
                if not self.has_maps:
                    raise unknown_feature(name, self.features)
                gives = f"has the keys {list(self.features)}" if self.features else "is not a dict"
                cause = f"the result of the map before this step {gives}. Have the map return the feature, as in"
                raise SchemaError(f"{cause} {{**record, ...}}, or filter before the map", feature=name)


class Fetcher(Protocol):
    """Gets files ready before their records are read. Unlike a source it has state, which a pass steers."""

    def prefetch(self, ids: np.ndarray) -> None:
        """A hint that records near these will be read soon. It must not wait."""

    def fetch(self, firsts: np.ndarray, stops: np.ndarray, total: int) -> None:
        """These runs of records will be read soon, and are to be fetched without the rest of their files.

        `total` is the bytes of all that the pass fetches or inflates.
        """

    def end_lap(self, last: bool) -> None:
        """A pass has been once round the data. After its last lap, or if it is dropped, prefetching stops."""


class Origin(Source):
    """A source that is made of no other. It supplies `load`, and `load_cut` if it can read some steps alone."""

    files: Sequence[DataFile] = ()

    @abstractmethod
    def load(self, ids: np.ndarray, names: Sequence[str]) -> Columns: ...

    def load_cut(self, ask: Ask) -> Columns:
        return self.cut_afterwards(ask)

    @property
    def fetcher(self) -> Fetcher | None:
        return None

    @property
    def record_size(self) -> float:
        return self.layout.record_size

    @property
    def compressions(self) -> Sequence[str | None]:
        return ()

    def confirm(self) -> None:
        """A pass has reached its end. Raise if what it was given can no longer be trusted."""

    def save_index(self, path: IndexPath | None = None, storage_options: Mapping[str, Any] | None = None) -> list[str]:
        """Write the index at `path`, or else beside the files, and return the paths written."""
        raise ValueError("this format has no index to save")

    def undecoded(self) -> Source | None:
        """The same records as bytes, if the format has a use for that."""
        return None

    def stage(self, ask: Ask) -> Staged:
        names = list(self.features) if ask.names is None else ask.names
        return Staged.ready(self.load_cut(ask.among(names)) if ask.cut else self.load(ask.ids, names), len(ask.ids))

    def origins(self, ids: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        yield self, ids


class Derived(Source):
    """A source over others. By default it has the first one's records, and a subclass overrides what differs."""

    @property
    def parent(self) -> Source:
        return self.parents[0]

    @property
    def features(self) -> dict[str, Feature]:
        return self.parent.features

    @property
    def layout(self) -> Layout:
        return self.parent.layout

    @property
    def fingerprint(self) -> str:
        return self.parent.fingerprint

    def parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return ids

    def parent_count(self, count: int) -> int | None:
        """How many of a parent's first records make the first `count` here, or None if that takes all of them."""
        return count

    def scalars(self, name: str) -> np.ndarray | None:
        if not self.has_maps:
            return self.scan_scalars(name)
        each = (parent.scalars(name) for parent in self.parents)
        found = next((values for values in each if values is not None), None)
        return found if found is None else found[self.parent_ids(np.arange(len(self)))]

    def stage(self, ask: Ask) -> Staged:
        return self.parent.stage(ask._replace(ids=self.parent_ids(ask.ids)))

    def origins(self, ids: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        return (found for parent in self.parents for found in parent.origins(self.parent_ids(ids)))

    def place(self, record: int) -> Place | None:
        origin, ids = next(self.origins(np.array([record])))
        return origin.place(int(ids[0]))

    def preview(self, count: int) -> Source:
        needed = self.parent_count(count)
        starts = self.parents if needed is None else tuple(parent.preview(needed) for parent in self.parents)
        return self if starts == self.parents else self.remade(parents=starts)


def digest(*parts: Any) -> str:
    """A fingerprint made of others, of settings and of arrays."""
    found = hashlib.sha256()
    for part in parts:
        found.update(part.data if isinstance(part, np.ndarray) else repr(part).encode())
    return found.hexdigest()[:16]
