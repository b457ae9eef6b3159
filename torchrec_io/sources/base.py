"""The protocol that every format and every record-level transformation implements."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self, final

import numpy as np

from .._support.lazy import lazy, without_lazy
from .._support.progress import progress_bar
from ..columns.column import WHOLE, Columns
from ..columns.cuts import joined
from ..errors import Place, RowError, SchemaError, unknown_feature
from ..features import Feature
from ..plan.order import Layout
from ..storage.datafile import DataFile
from ..storage.scratch import Memo
from .reading import Ask, Names, Staged

_BLOCK_BYTES = 4 << 20
_BLOCK_RECORDS = 8192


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
        is_new = np.append(True, (ask.ids[1:] != ask.ids[:-1]) | self.has_maps)
        heads, rows = np.flatnonzero(is_new), is_new.cumsum() - 1
        parts = []
        for span in self.spans(len(heads)):
            columns = self.answer(ask._replace(cut=None).of(heads[span]))
            where = slice(*rows.searchsorted([span.start, span.stop]))
            try:
                parts.append(ask.cut.of(where).apply(columns, rows[where] - span.start))
            except RowError as error:
                raise error.at(self.place(int(ask.ids[where][error.row]))) from None
        return joined(parts)

    def preview(self, count: int) -> Source:
        """A source that starts with the same `count` records, and is quick to open if this one is not."""
        return self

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

    def leaves(self) -> list[Origin]:
        return [source for source in self.lineage() if isinstance(source, Origin)]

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
                if not self.has_maps:
                    raise unknown_feature(name, self.features)
                gives = f"has the keys {list(self.features)}" if self.features else "is not a dict"
                cause = f"the result of the map before this step {gives}. Have the map return the feature, as in"
                raise SchemaError(f"{cause} {{**record, ...}}, or filter before the map", feature=name)


class Fetcher(Protocol):
    """Gets files ready before their records are read. Unlike a source it has state, which a pass steers."""

    def prefetch(self, ids: np.ndarray) -> None:
        """A hint that records near these will be read soon. It must not wait."""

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
    def compressions(self) -> Sequence[str | None]:
        return ()

    def save_index(self) -> list[str]:
        """Write the index beside the files, and return the paths written."""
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
