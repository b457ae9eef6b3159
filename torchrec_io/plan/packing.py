"""Packing sequences into rows.

The rows are laid out once, by length alone. An epoch only swaps sequences of equal length, so the number of rows never
changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .._native.jit import I64, I64Out, helper, kernel
from ..columns.column import offsets_of, ranges
from .permute import permute_within


def lay_out_rows(
    regions: Iterable[np.ndarray], lengths: Callable[[np.ndarray], np.ndarray], size: int
) -> dict[str, np.ndarray]:
    """Sort each region's pieces by length, and list the places in that order that each row takes."""
    found: dict[str, list[np.ndarray]] = {
        name: [np.empty(0, np.int64)] for name in ("members", "starts", "cells", "places", "row_sizes", "region_rows")
    }
    base = 0
    for members in regions:
        totals = lengths(members)
        counts = np.maximum(-(-totals // size), 1)
        starts = ranges(np.zeros(len(members), np.int64), counts)[0] * size
        room = (totals.repeat(counts) - starts).clip(1, size)  # An empty sequence still needs a place.
        order = np.argsort(room.astype(np.min_scalar_type(size)), kind="stable")
        distinct, cells = _histogram(room)
        places, row_sizes = np.empty((2, len(room)), np.int64)
        rows = _fill_rows(distinct, cells.copy(), size, base + offsets_of(cells), _room(distinct), places, row_sizes)
        found["places"].append(places)
        found["row_sizes"].append(row_sizes[:rows])
        found["members"].append(members.repeat(counts)[order])
        found["starts"].append(starts[order])
        found["cells"].append(cells)
        found["region_rows"].append(np.array([rows]))
        base += len(room)
    arrays = {name: np.concatenate(parts) for name, parts in found.items()}
    return {**arrays, "cells": offsets_of(arrays["cells"]), "row_sizes": offsets_of(arrays["row_sizes"])}


def count_rows(totals: np.ndarray, size: int) -> int:
    """How many rows `lay_out_rows` makes of one region."""
    whole = 0
    if totals.max(initial=0) > size:
        cut = (totals - 1).clip(0) // size
        whole, totals = int(cut.sum()), totals - cut * size
    distinct, cells = _histogram(totals.clip(1))
    return whole + _fill_rows(distinct, cells, size, np.empty_like(cells), _room(distinct), cells[:0], cells[:0])


def _histogram(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if lengths.max(initial=0) > 1 << 20:
        return np.unique(lengths, return_counts=True)
    counts = np.bincount(lengths)
    return (distinct := np.flatnonzero(counts)), counts[distinct]


def _room(distinct: np.ndarray) -> np.ndarray:
    return np.empty(3 * len(distinct), np.int64)


@helper
def _at_most(lengths: I64, stop: int, most: int) -> int:
    """How many of the first `stop` lengths are at most `most`."""
    low = 0
    while low < stop:
        middle = (low + stop) >> 1
        low, stop = (middle + 1, stop) if lengths[middle] <= most else (low, middle)
    return low


@helper
def _live(lower: I64Out, cell: int) -> int:
    """The nearest cell from this one down that has pieces left, or -1."""
    found = cell
    while found >= 0 and lower[found] != found:
        found = lower[found]
    while cell > found:
        lower[cell], cell = found, lower[cell]
    return found


@kernel
def _fill_rows(
    lengths: I64, left: I64Out, size: int, cursors: I64Out, work: I64Out, places: I64Out, row_sizes: I64Out
) -> int:
    """The longest piece that fits goes in next, and a row repeats while its pieces last. Returns the rows.

    `left` has the pieces of each length, and `cursors` the first place of those. `places` may be empty.
    """
    count = len(lengths)
    lower, cells, copies_of = work[:count], work[count : 2 * count], work[2 * count :]
    for cell in range(count):
        lower[cell] = cell
    rows = filled = least = 0
    while least < count:
        room, below, used, pieces, times = size, count, 0, 0, 1 << 62
        while True:
            below = _live(lower, _at_most(lengths, below, room) - 1)
            if below < 0:
                break
            length, shortest = lengths[below], lengths[least]
            copies = min(room // length, left[below])
            # A gap that nothing fits is lost, so leave one that the shortest piece and one other fill instead.
            other = room - (copies - 1) * length - shortest
            if 0 < room - copies * length < shortest < other < length and (used > 0 or copies > 1):
                match = _at_most(lengths, count, other) - 1
                if lengths[match] == other and left[match] > 0:
                    copies -= 1
            if copies:
                cells[used], copies_of[used] = below, copies
                used, pieces, room = used + 1, pieces + copies, room - copies * length
                times = min(times, left[below] // copies)
        for row in range(rows, rows + times if len(places) else rows):
            row_sizes[row] = pieces
            for i in range(used):
                for _ in range(copies_of[i]):
                    places[filled] = cursors[cells[i]]
                    cursors[cells[i]] += 1
                    filled += 1
        for i in range(used):
            left[cells[i]] -= times * copies_of[i]
            if not left[cells[i]]:
                lower[cells[i]] = cells[i] - 1
        while least < count and not left[least]:
            least += 1
        rows += times
    return rows


class PackedRows:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self.region_counts = arrays["region_rows"]

    def pieces(self, rows: np.ndarray, key: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The record and start of each piece of these rows, and the offset of each row among them."""
        arrays = self._arrays
        firsts = arrays["row_sizes"][rows]
        picks, offsets = ranges(firsts, arrays["row_sizes"][rows + 1] - firsts)
        places = arrays["places"][picks]
        if key is not None:
            places = permute_within(places, arrays["cells"], key)
        return arrays["members"][places], arrays["starts"][places], offsets
