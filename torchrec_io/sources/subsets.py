"""Some of a source's records."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .._support.lazy import lazy
from ..columns.column import Columns, to_records
from ..errors import SchemaError
from ..plan.order import Layout
from ..plan.permute import key_of, permute
from .base import Derived, Source, digest
from .maps import Map, Merging
from .reading import Ask, Staged

_AT_ONCE = 1 << 20
_MOST_SKIPPED = 1000  # A preview holds the records before its own in memory too.


def runs(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _AT_ONCE, count)) for start in range(0, count, _AT_ONCE))


class Subset(Derived):
    """Some of the parent's records, unchanged."""

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self.parent.lengths_of(name, self.parent_ids(ids))

    def stored_numbers(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        return self.parent.stored_numbers(name, self.parent_ids(ids))


class Slice(Subset):
    method = "slice"

    def __init__(self, parent: Source, chosen: slice) -> None:
        super().__init__(parent)
        range(0)[chosen]  # Raises for a step of 0 or for bounds that are not integers.
        self._chosen = chosen

    @lazy
    def _range(self) -> range:
        return range(len(self.parent))[self._chosen]

    @lazy
    def layout(self) -> Layout:
        whole, direction = self.parent.layout, 1 if self._range.step > 0 else -1
        rising = self._range[::direction]
        before = (-((rising.start - whole.firsts) // rising.step)).clip(0, len(rising))
        found = whole.with_counts(np.diff(before))
        return Layout(found.counts[::direction], found.sizes[::direction], found.access)

    @property
    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint, self._range)

    def parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return ids * self._range.step + self._range.start

    def parent_count(self, count: int) -> int | None:
        first, stop, step = self._chosen.start or 0, self._chosen.stop or 0, self._chosen.step or 1
        is_near = min(first, stop, step) >= 0 and first + count * step <= count + _MOST_SKIPPED
        return first + count * step if is_near else None


class Chosen(Subset):
    """Records that are picked once, and keep their order."""

    @abstractmethod
    def _choose(self) -> Iterator[np.ndarray]: ...

    @lazy
    def _ids(self) -> np.ndarray:
        chosen = self._choose()  # What it does at once, it does outside the memo's lock.
        return self.memo.get("ids", lambda: {"ids": chosen})["ids"]

    @lazy
    def layout(self) -> Layout:
        return self.parent.layout.with_counts(np.diff(self._ids.searchsorted(self.parent.layout.firsts)))

    @lazy
    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint, self._ids)

    def parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return self._ids[ids]

    def parent_count(self, count: int) -> None:
        return None


class Split(Chosen):
    """The records that a seeded permutation sends between two fractions of the whole."""

    method = "split"

    def __init__(self, parent: Source, low: float, high: float, seed: int) -> None:
        super().__init__(parent)
        self._low, self._high, self._seed = low, high, seed

    def _choose(self) -> Iterator[np.ndarray]:
        count = len(self.parent)
        for ids in runs(count):
            places = permute(ids, count, key_of("split", self._seed))
            yield ids[(places >= round(self._low * count)) & (places < round(self._high * count))]


class _Filtered(Chosen):
    """Records that pass a test. A map before it may give them other values in a pass, so they are tested again."""

    @abstractmethod
    def _failures(self, columns: Columns) -> Sequence[bool] | np.ndarray: ...

    def stage(self, ask: Ask) -> Staged:
        staged = super().stage(ask)

        def tested(start: int, stop: int) -> Columns:
            columns = staged.columns(start, stop)
            for row in np.flatnonzero(self._failures(columns))[:1]:
                cause = "the record passed the filter when it was scanned and fails it now, as a map before the filter"
                raise SchemaError(
                    f"{cause} is random. Filter first, and then map", self.place(int(ask.ids[start + row]))
                )
            return columns

        return Staged(tested) if self.has_maps and ask.names is None else staged


class Filter(_Filtered):
    method = "filter"

    def __init__(self, parent: Source, keep: Callable[[Any], Any], names: Sequence[str] | None) -> None:
        super().__init__(parent)
        if "transform" in parent.randomness and not parent.has_maps and names is None:
            raise ValueError("filter() cannot come after a random transform. Write ds.filter(...).map(transform)")
        self._keep, self._names = Map(keep), names

    def _choose(self) -> Iterator[np.ndarray]:
        self.parent.check_names(self._names or ())
        for ids in self.parent.blocks("Filtering"):
            yield ids[self._verdicts(self.parent.read(ids, self._names))]

    def _verdicts(self, columns: Columns) -> list[bool]:
        try:
            return [bool(self._keep(record, 0)) for record in to_records(columns)]
        except KeyError as error:
            if self._names is None or not error.args or error.args[0] not in self.parent.features:
                raise
            cause = f"the filter asks for it, but is given only features={list(self._names)}; add it there"
            raise SchemaError(cause, feature=error.args[0]) from None

    def _failures(self, columns: Columns) -> Sequence[bool]:
        seen = columns if self._names is None else {name: columns[name] for name in self._names}
        return [not kept for kept in self._verdicts(seen)] if self.randomness else []


def _may_be_mapped(source: Source, name: str) -> bool:
    """It runs no map, unless they all say which features they take."""
    is_whole = any(isinstance(step, Merging) and step.inputs is None for step in source.lineage())
    return is_whole or "mapped" in source.trace(name)


class LengthFilter(_Filtered):
    method = "filter_length"

    def __init__(self, parent: Source, name: str, least: float, most: float) -> None:
        super().__init__(parent)
        if parent.randomness - {"transform"} and _may_be_mapped(parent, name):
            raise ValueError(
                "filter_length() cannot come after map(rng=True), whose lengths may differ in each pass. Write "
                "ds.filter_length(...).map(fn, rng=True), or have the map cut what is too long."
            )
        self._name, self._least, self._most = name, least, most

    def _choose(self) -> Iterator[np.ndarray]:
        self.parent.lengths_of(self._name, np.arange(0))
        return (ids[self._fits(self.parent.lengths_of(self._name, ids))] for ids in runs(len(self.parent)))

    def _failures(self, columns: Columns) -> Sequence[bool] | np.ndarray:
        column = columns.get(self._name)
        return ~self._fits(column.lengths()) if column is not None and "mapped" in self.trace(self._name) else []

    def _fits(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths >= self._least) & (lengths <= self._most)
