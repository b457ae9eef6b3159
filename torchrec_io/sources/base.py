"""The protocol that every format and every record-level transformation implements."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..columns import WHOLE, Columns, slice_columns, to_records
from ..cuts import Cut, joined
from ..errors import Place, RowError, SchemaError, unknown_feature
from ..features import Feature
from ..lazy import lazy, without_lazy
from ..plan.order import Layout
from ..progress import progress_bar
from ..storage.scratch import Memo

Names = Sequence[str] | None
Staged = Callable[[int, int], Columns]
"""Gives the rows from a start to a stop, and runs users' maps on just those."""

_BLOCK_BYTES = 4 << 20
_BLOCK_RECORDS = 8192


class Source(ABC):
    """Records by number. A source is immutable, picklable and thread-safe, and opens nothing until it is asked."""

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
    def read(self, ids: np.ndarray, names: Names = None) -> Columns:
        """These features (or all) of these records, in this order. The columns share memory with no other read."""

    @abstractmethod
    def place(self, record: int) -> Place | None:
        """Where a record is stored, for an error message."""

    def draw(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Columns:
        """`read`, with a seed for each record in case a map wants random numbers."""
        return self.read(ids, names)

    def stage(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Staged:
        """`draw` in two halves: all that needs no code of users' now, and the rest when rows are asked for."""
        if self.has_maps:
            return lambda start, stop: self.draw(ids[start:stop], names, seeds[start:stop])
        columns = self.draw(ids, names, seeds)
        return lambda start, stop: columns if stop - start == len(ids) else slice_columns(columns, start, stop)

    def stage_records(self, ids: np.ndarray, seeds: np.ndarray) -> Callable[[int, int], list[Any]]:
        """`stage`, for whole records."""
        if self.has_maps:
            staged = self.stage(ids, None, seeds)
            return lambda start, stop: to_records(staged(start, stop))
        records = to_records(self.draw(ids, None, seeds))
        return lambda start, stop: records[start:stop]

    def draw_cut(self, ids: np.ndarray, names: Sequence[str], seeds: np.ndarray, cut: Cut) -> Columns:
        """`draw`, with only some steps of some features. A source that can avoid reading the others overrides it."""
        is_new = np.append(True, (ids[1:] != ids[:-1]) | self.has_maps)
        heads, rows = np.flatnonzero(is_new), is_new.cumsum() - 1
        parts = []
        for span in self.spans(len(heads)):
            columns = self.draw(ids[heads[span]], names, seeds[heads[span]])
            where = slice(*rows.searchsorted([span.start, span.stop]))
            try:
                parts.append(cut.of(where).apply(columns, rows[where] - span.start))
            except RowError as error:
                raise error.at(self.place(int(ids[where][error.row]))) from None
        return joined(parts)

    def prefetch(self, ids: np.ndarray) -> None:  # noqa: B027
        """A hint that records near these will be read soon. It must not wait."""

    def save_index(self) -> list[str]:
        """Write the index of each set of files beside it, and return the paths written."""
        if not self.parents:
            raise ValueError("this format has no index to save")
        return [path for parent in self.parents for path in parent.save_index()]

    def end_lap(self, last: bool) -> None:
        """An iterator has been once round the data. After its last lap, or if it is dropped, prefetching stops."""
        for parent in self.parents:
            parent.end_lap(last)

    def preview(self, count: int) -> Source:
        """A source that starts with the same `count` records, and is quick to open if this one is not."""
        return self

    @lazy
    def has_maps(self) -> bool:
        """Whether reading runs users' code."""
        return any(parent.has_maps for parent in self.parents)

    @lazy
    def has_random_maps(self) -> bool:
        return any(parent.has_random_maps for parent in self.parents)

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each class label, the name of each class, where the data says."""
        return {name: classes for parent in self.parents[::-1] for name, classes in parent.class_names.items()}

    def lineage(self) -> Iterator[Source]:
        """This source and all that it is made of, nearest first."""
        yield self
        for parent in self.parents:
            yield from parent.lineage()

    def lengths(self, name: str) -> np.ndarray:
        """The size of the first axis that varies of a feature in every record."""
        return self.memo.get(("lengths", name), lambda: {"lengths": self.scan_lengths(name)})["lengths"]

    def scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        self.check_names([name])
        for ids in self.blocks(f"Measuring {name!r}"):
            columns = self.read(ids, [name])
            if WHOLE in columns:
                raise SchemaError("lengths need a map that returns dicts with the same keys", feature=name)
            column = columns[name]
            shape: Any = () if column.loose else self.features[name].shape
            if not isinstance(shape, str) and None in shape and shape[0] is not None:
                yield np.array([array.shape[shape.index(None)] for array in column.values], np.int64)
                continue
            try:
                yield column.lengths()
            except TypeError:
                raise SchemaError("is a scalar, so it has no length", feature=name) from None

    def blocks(self, title: str, count: int | None = None) -> Iterator[np.ndarray]:
        """Every record number (or the first `count`), as many at a time as are good to read together, under a bar."""
        count = len(self) if count is None else count
        with progress_bar(title, count, " records") as progress:
            for span in self.spans(count):
                yield np.arange(span.start, span.stop)
                progress.update(span.stop - span.start)

    def spans(self, count: int) -> Iterator[slice]:
        """`count` records, cut into as many at a time as are good to read together."""
        size = int(min(max(_BLOCK_BYTES / self.layout.record_size, 1), _BLOCK_RECORDS))
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def check_names(self, names: Sequence[str]) -> None:
        for name in names:
            if len(self) and name not in self.features:
                raise unknown_feature(name, self.features)


class Derived(Source):
    """A source over another. By default it has the same records, and a subclass overrides what differs."""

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

    def read(self, ids: np.ndarray, names: Names = None) -> Columns:
        return self.draw(ids, names, ids)

    def draw(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Columns:
        return self.parent.draw(self.parent_ids(ids), names, seeds)

    def place(self, record: int) -> Place | None:
        return self.parent.place(int(self.parent_ids(np.array([record]))[0]))

    def prefetch(self, ids: np.ndarray) -> None:
        self.parent.prefetch(self.parent_ids(ids))


class Staging(Derived):
    """A source that reads its parents ahead even if they have maps, and so defines `stage` in place of `draw`."""

    @abstractmethod
    def stage(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Staged: ...

    def draw(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Columns:
        return self.stage(ids, names, seeds)(0, len(ids))


def digest(*parts: Any) -> str:
    """A fingerprint made of others, of settings and of arrays."""
    found = hashlib.sha256()
    for part in parts:
        found.update(part.data if isinstance(part, np.ndarray) else repr(part).encode())
    return found.hexdigest()[:16]
