"""Packing sequences into rows.

The rows are laid out once, by length alone. An epoch only swaps sequences of equal length, so the number of rows never
changes.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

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
        distinct, cells = np.unique(room, return_counts=True)
        cursor = dict(zip(distinct.tolist(), (base + offsets_of(cells)).tolist()))
        rows = 0
        for pattern, times in _patterns(dict(zip(distinct.tolist(), cells.tolist())), size):
            blocks = []
            for length, copies in pattern:
                blocks.append(cursor[length] + np.arange(times * copies).reshape(times, copies))
                cursor[length] += times * copies
            found["places"].append(np.hstack(blocks).ravel())
            found["row_sizes"].append(np.full(times, sum(copies for _, copies in pattern)))
            rows += times
        found["members"].append(members.repeat(counts)[order])
        found["starts"].append(starts[order])
        found["cells"].append(cells)
        found["region_rows"].append(np.array([rows]))
        base += len(room)
    arrays = {name: np.concatenate(parts) for name, parts in found.items()}
    return {**arrays, "cells": offsets_of(arrays["cells"]), "row_sizes": offsets_of(arrays["row_sizes"])}


def _patterns(left: dict[int, int], size: int) -> Iterator[tuple[list[tuple[int, int]], int]]:
    """Rows as (length, copies) pairs, each with how often it repeats. The longest piece that fits goes in next."""
    lengths = sorted(left)
    while lengths:
        pattern: list[tuple[int, int]] = []
        room, below = size, len(lengths)
        while below := bisect.bisect_right(lengths, room, hi=below):
            below -= 1
            length = lengths[below]
            copies = min(room // length, left[length])
            # A gap that nothing fits is lost, so leave one that two shorter pieces may fill instead.
            if 0 < room - copies * length < lengths[0] and room - (copies - 1) * length >= 2 * lengths[0]:
                if (pattern or copies > 1) and _fills(left, lengths, below, room - (copies - 1) * length):
                    copies -= 1
            if copies:
                pattern.append((length, copies))
                room -= copies * length
        times = min(left[length] // copies for length, copies in pattern)
        for length, copies in pattern:
            left[length] -= times * copies
            if not left[length]:
                del lengths[bisect.bisect_left(lengths, length)]
        yield pattern, times


def _fills(left: dict[int, int], lengths: list[int], below: int, room: int) -> bool:
    """Whether the shortest piece and one other, shorter than `lengths[below]`, make exactly `room`."""
    other = room - lengths[0]
    return lengths[0] < other < lengths[below] and left.get(other, 0) > 0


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
