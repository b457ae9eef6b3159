"""What is asked of a source, and what it gives."""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import Column, Columns, from_records, slice_columns, to_records
from ..columns.cuts import Cut

_KEPT_BYTES, _ENTRY_BYTES = 512 << 20, 500

Names = Sequence[str] | None
Records = Callable[[int, int], list[Any]]


class Kept:
    """The results that were used last, up to a bound on their bytes."""

    def __init__(self) -> None:
        self._found: collections.OrderedDict[Hashable, tuple[Columns, int]] = collections.OrderedDict()
        self._size, self._lock = 0, threading.RLock()

    def get(self, key: Hashable, make: Callable[[], Columns]) -> Columns:
        with self._lock:
            if key not in self._found:
                columns = make()
                self._found[key] = columns, sum(map(_size, columns.values()))
                self._size += self._found[key][1]
            self._found.move_to_end(key)
            while self._size > _KEPT_BYTES and len(self._found) > 1:
                self._size -= self._found.popitem(last=False)[1][1]
            return self._found[key][0]

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._size -= self._found.pop(key, (None, 0))[1]


def _size(column: Column) -> int:
    values = column.values if column.values.dtype == object else [column.values]
    return _ENTRY_BYTES + sum(getattr(value, "nbytes", None) or sys.getsizeof(value) for value in values)


class Ask(NamedTuple):
    """Some records in some order.

    Attributes:
        seeds: one for each record, in case a map wants random numbers.
        names: the features wanted, or None for all.
        cut: the only steps wanted of some features.
        resizes: maps may drop records or change their number, so all rows are taken at once.
        kept: where results may be kept for later reads of the same pass.
    """

    ids: np.ndarray
    seeds: np.ndarray
    names: Names = None
    cut: Cut | None = None
    resizes: bool = False
    kept: Kept | None = None

    def of(self, rows: Any) -> Ask:
        return self._replace(ids=self.ids[rows], seeds=self.seeds[rows], cut=self.cut and self.cut.of(rows))

    def among(self, names: Sequence[str]) -> Ask:
        return self._replace(names=names, cut=self.cut and self.cut.among(names))


class Staged(NamedTuple):
    """A read that lacks only users' maps. Given a start and a stop, `columns` runs those for just these rows.

    `shortcut` gives the same rows as records, where that is quicker than by way of columns.
    """

    columns: Callable[[int, int], Columns]
    shortcut: Callable[[], Records] | None = None

    @staticmethod
    def ready(columns: Columns, count: int) -> Staged:
        def records() -> Records:
            made = to_records(columns)
            return lambda start, stop: made[start:stop]

        return Staged(lambda a, b: columns if b - a == count else slice_columns(columns, a, b), records)

    @staticmethod
    def of_records(records: Records) -> Staged:
        return Staged(lambda start, stop: from_records(records(start, stop)), lambda: records)

    def records(self) -> Records:
        return self.shortcut() if self.shortcut else lambda start, stop: to_records(self.columns(start, stop))
