"""Columns: one feature of many records, and the few operations that everything else is built from."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .._native.jit import I64, U8, U8Out, gil_kernel, kernel
from .._native.memory import copy

WHOLE = "\0whole"
"""The name of the one column of records that are not dicts with the same keys, as a map may return."""


@dataclass(slots=True)
class Column:
    """`values`, cut into rows by one offsets array for each leading axis that varies.

    Attributes:
        values: `[n, *fixed axes]`. Strings, and arrays that vary beyond their first axis, are held as objects.
        offsets: outermost first. Each is int64, starts at 0, and indexes the next, or `values` if it is the last.
        present: for an optional feature, which rows have it.
        loose: the values are whatever a map returned, one object a row, and no schema describes them.

    Example:
        >>> rio.transforms.Column(np.arange(3), (np.array([0, 1, 3]),)).rows()
        [array([0]), array([1, 2])]
    """

    values: Any
    offsets: tuple[np.ndarray, ...] = ()
    present: np.ndarray | None = None
    loose: bool = False

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1 if self.offsets else len(self.values)

    def slice(self, start: int, stop: int) -> Column:
        """A run of rows, which shares their values."""
        present = None if self.present is None else self.present[start:stop]
        offsets = []
        for level in self.offsets:
            part = level[start : stop + 1]
            start, stop = part[0], part[-1]
            offsets.append(part - start)
        return Column(self.values[start:stop], tuple(offsets), present, self.loose)

    def take(self, rows: np.ndarray) -> Column:
        """A copy of these rows."""
        present = None if self.present is None else self.present[rows]
        offsets: list[np.ndarray] = []
        for depth, level in enumerate(self.offsets, 1):
            starts = level[rows]
            counts = level[rows + 1] - starts
            if depth == len(self.offsets) and _is_plain(values := self.values):
                out = np.empty(((bounds := offsets_of(counts))[-1], *values.shape[1:]), values.dtype)
                source, target = values.reshape(-1).view(np.uint8), out.reshape(-1).view(np.uint8)
                _copy_runs(source, target, starts, bounds, values[0].nbytes)
                return Column(out, (*offsets, bounds), present, self.loose)
            rows, bounds = ranges(starts, counts)
            offsets.append(bounds)
        return Column(self.values[rows], tuple(offsets), present, self.loose)

    def lengths(self) -> np.ndarray:
        """The size of each row's first axis. Rows of scalars raise `TypeError`."""
        if self.offsets:
            return np.diff(self.offsets[0])
        if self.values.ndim > 1:
            return np.full(len(self), self.values.shape[1], np.int64)
        return np.fromiter(map(len, self.values), np.int64, len(self))

    def rows(self) -> list[Any]:
        """Each row as a record holds it: an array, a scalar, a string or a list of those."""
        items = self.values.tolist() if self.values.dtype == object else self.values
        for level in reversed(self.offsets):
            items = [items[start:stop] for start, stop in itertools.pairwise(level.tolist())]
        return items if isinstance(items, list) else list(items)

    def flattened(self) -> Column:
        """The values in one axis with one offsets array, as a parser gives them. Missing rows are empty."""
        values, bounds = self.values, np.arange(len(self) + 1)
        if self.present is not None and not self.offsets:
            values, bounds = values[self.present], offsets_of(self.present)
        for level in self.offsets:
            bounds = level[bounds]
        return Column(values.reshape(-1), (bounds * int(np.prod(values.shape[1:])),))


Columns: TypeAlias = dict[str, Column]


def _is_plain(values: Any) -> bool:
    return (
        isinstance(values, np.ndarray) and values.size > 0 and values.dtype.kind in "biuf" and values.flags.c_contiguous
    )


@kernel
def _copy_runs(values: U8, out: U8Out, starts: I64, bounds: I64, size: int) -> None:
    for i in range(len(starts)):
        copy(out, bounds[i] * size, values, starts[i] * size, (bounds[i + 1] - bounds[i]) * size)


def offsets_of(lengths: Any) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The integers of several ranges end to end, and the offset of each range among them."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths), offsets


def cut(starts: np.ndarray, stops: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, ...]:
    """Cut intervals at edges. Gives the interval, the cell, the start and the stop of each part that is not empty."""
    firsts = edges.searchsorted(starts, "right") - 1
    counts = edges.searchsorted(stops, "left") - firsts
    cells, intervals = ranges(firsts, counts)[0], np.arange(len(starts)).repeat(counts)
    low, high = np.maximum(starts[intervals], edges[cells]), np.minimum(stops[intervals], edges[cells + 1])
    found = intervals, cells, low, high
    return found if (kept := high > low).all() else tuple(each[kept] for each in found)


def first_uneven(offsets: np.ndarray, size: int) -> int:
    """The first row that does not have `size` items, or -1."""
    return _first_uneven(np.ascontiguousarray(offsets, np.int64), size)


@gil_kernel
def _first_uneven(offsets: I64, size: int) -> int:
    for row in range(len(offsets) - 1):
        if offsets[row + 1] - offsets[row] != size:
            return row
    return -1


def owner(offsets: np.ndarray, index: Any) -> Any:
    """The row (or rows) of `offsets` that hold the item (or items) at `index`."""
    return offsets.searchsorted(index, "right") - 1


def outer_row(levels: Sequence[np.ndarray], index: Any) -> int:
    """The row that holds the item at `index`, through several levels of offsets."""
    for level in reversed(levels):
        index = owner(level, index)
    return int(index)


def objects(items: Collection[Any]) -> np.ndarray:
    """An object array with one element for each item, whatever the items are."""
    return np.fromiter(items, object, len(items))


def concatenate(parts: Sequence[Column]) -> Column:
    """The rows of columns of one feature, end to end."""
    present = None
    if any(part.present is not None for part in parts):
        present = np.concatenate([np.ones(len(p), bool) if p.present is None else p.present for p in parts])
    if any(part.loose for part in parts):
        return Column(objects([row for part in parts for row in part.rows()]), (), present, loose=True)
    levels = zip(*(part.offsets for part in parts))
    offsets = tuple(offsets_of(np.concatenate([np.diff(bounds) for bounds in level])) for level in levels)
    return Column(np.concatenate([part.values for part in parts]), offsets, present)


def side_name(name: str, suffix: str, taken: Collection[Any]) -> str:
    """The key for a value that we add beside `name`. The data's own keys keep theirs."""
    key = f"{name}_{suffix}"
    while key in taken:
        key += "_"
    return key


def with_presence(columns: Columns) -> Columns:
    """The columns, with each `present` as a column of its own."""
    result = {}
    for name, column in columns.items():
        result[name] = column if column.present is None else Column(column.values, column.offsets, None, column.loose)
        if column.present is not None:
            result[side_name(name, "present", columns)] = Column(column.present)
    return result


def to_records(columns: Columns) -> list[Any]:
    if WHOLE in columns:
        return columns[WHOLE].rows()
    rows = {name: column.rows() for name, column in with_presence(columns).items()}
    return list(map(dict, map(zip, itertools.repeat(tuple(rows)), zip(*rows.values()))))


def from_records(records: Sequence[Any]) -> Columns:
    """Loose columns that give these very records back."""
    first = records[0] if records else None
    if type(first) is dict and first and all(type(r) is dict and r.keys() == first.keys() for r in records):
        return {name: Column(objects([record[name] for record in records]), loose=True) for name in first}
    return {WHOLE: Column(objects(records), loose=True)}


def slice_columns(columns: Mapping[str, Column], start: int, stop: int) -> Columns:
    return {name: column.slice(start, stop) for name, column in columns.items()}
