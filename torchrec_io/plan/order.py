"""The order of one lap over the data.

A lap is dealt into lanes, one for each rank: position `p` is item `p // lanes` of lane `p % lanes`. A lane is a
contiguous share of the data after a first shuffle that all ranks agree on, and is read in an order of its own. So
ranks that disagree on the second key still never overlap, and the first `k` positions are all that `k / lanes` records
on each rank have used up.

Data larger than the window is shuffled in two levels: blocks (or files, if they must be fetched whole), and then the
records within each window. `far.py` has the orders for data that is fetched or inflated in parts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from .._support.lazy import lazy
from ..columns.column import offsets_of, owner
from .permute import key_of, permute, permute_blocks, permute_within

DEFAULT_WINDOW = 1 << 30
_BLOCKS_PER_WINDOW = 1024
_MIN_BLOCKS_PER_LANE = 64


class Access(IntEnum):
    """How files are cheap to read, from the freest way to the least free."""

    IN_PLACE = 0
    IN_RANGES = 1
    FROM_THE_START = 2
    WHOLE = 3


@dataclass(frozen=True, eq=False)
class Layout:
    """The records and bytes of each file."""

    counts: np.ndarray
    sizes: np.ndarray
    access: Access = Access.IN_PLACE

    @staticmethod
    def joined(parts: Sequence[Layout]) -> Layout:
        counts, sizes = np.concatenate([p.counts for p in parts]), np.concatenate([p.sizes for p in parts])
        return Layout(counts, sizes, max(part.access for part in parts))

    @lazy
    def firsts(self) -> np.ndarray:
        return offsets_of(self.counts)

    @lazy
    def count(self) -> int:
        return int(self.firsts[-1])

    @lazy
    def size(self) -> int:
        return int(self.sizes.sum())

    @property
    def record_size(self) -> float:
        return max(self.size / max(self.count, 1), 1)

    def with_counts(self, counts: np.ndarray) -> Layout:
        """The same files with other numbers of records."""
        return replace(self, counts=counts, sizes=self.sizes * (counts > 0))


class Draw(NamedTuple):
    """Everything that chooses the order of one lap. `Position` explains the counts."""

    seed: int
    epoch: int
    turn: int
    lap: int
    lanes: int
    run: int = 0
    twin: int = 0
    carried: str = ""

    @property
    def agreed(self) -> Draw:
        """Without what ranks may differ in."""
        return self if self.lanes == 1 else self._replace(turn=0, twin=0)

    @property
    def shared_key(self) -> int:
        """For choices that decide which rank gets a record."""
        return self.agreed._key("shared")

    @property
    def own_key(self) -> int:
        """For choices within a rank's share."""
        return self._key("own")

    def _key(self, purpose: str) -> int:
        chain = (self.run, self.twin) if self.run or self.twin else ()
        return key_of(purpose, self.seed, self.epoch, self.turn, self.lap, *chain)


class Ordering(Protocol):
    """Which record each position of a lap has."""

    def count(self, draw: Draw) -> int | None:
        """The lap's positions, or None if it has no end."""

    def records(self, positions: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """The record at each position, and its seat: a number that no other position of the lap has."""


def lane_of(total: int, lanes: int, lane: int) -> tuple[int, int]:
    """The start and size of a lane's share."""
    each, extra = divmod(total, lanes)
    return lane * each + min(lane, extra), each + (lane < extra)


def groups(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each distinct label, with where it occurs."""
    if len(labels) and (labels == labels[0]).all():
        yield int(labels[0]), slice(None)
    elif len(labels):
        is_narrow = labels.min() >= 0 and labels.max() < 1 << 16  # NumPy sorts those by radix.
        order = (labels.astype(np.uint16) if is_narrow else labels).argsort(kind="stable")
        for where in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            yield int(labels[where[0]]), where


class Order:
    def __init__(self, layout: Layout, shuffled: bool, window_bytes: int | None) -> None:
        self.layout, self.shuffled = layout, shuffled
        self.is_windowed = window_bytes is not None and layout.size > window_bytes
        self.by_file = self.is_windowed and layout.access != Access.IN_PLACE
        self._window_bytes = window_bytes or 1
        self.window = max(int(self._window_bytes / layout.record_size) if self.is_windowed else layout.count, 1)

    def count(self, draw: Draw) -> int:
        return self.layout.count

    def records(self, positions: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        return (ids := self.ids(positions, draw)), ids

    def ids(self, positions: np.ndarray, draw: Draw) -> np.ndarray:
        """The record at each position of the lap."""
        if draw.lanes == 1:
            return self._lane(positions, 0, draw)
        items, lanes = np.divmod(positions, draw.lanes)
        out = np.empty(len(positions), np.int64)
        for lane, where in groups(lanes):
            out[where] = self._lane(items[where], lane, draw)
        return out

    def spread(self, positions: np.ndarray, seed: int) -> np.ndarray:
        """A fixed permutation under which any window's worth of positions is cheap to read together."""
        if not self.is_windowed:
            return permute(positions, self.layout.count, key_of("spread", seed))
        return self.ids(positions, Draw(seed, -1, 0, 0, 1))

    def regions(self) -> np.ndarray:
        """Bounds that cut the lap into equal parts no larger than the window."""
        return even_bounds(self.layout.count, self.window)

    def _lane(self, items: np.ndarray, lane: int, draw: Draw) -> np.ndarray:
        total = self.layout.count
        each, (start, count) = total // draw.lanes, lane_of(total, draw.lanes, lane)
        if not self.shuffled:
            return items + start
        key = key_of(draw.own_key, lane)
        if self.by_file:
            return self._among_files(items, start, count, draw.shared_key, key)
        block = max(1, min(self.window // _BLOCKS_PER_WINDOW, each // _MIN_BLOCKS_PER_LANE)) if self.is_windowed else 1
        places = self._shuffle(items, count, block, key) + start
        return places if draw.lanes == 1 else permute_blocks(places, total, block, draw.shared_key)

    def _shuffle(self, items: np.ndarray, count: int, block: int, key: int) -> np.ndarray:
        places = permute_within(items, even_bounds(count, self.window), key)
        return places if count <= self.window else permute_blocks(places, count, block, key_of(key))

    def _among_files(self, items: np.ndarray, start: int, count: int, shared_key: int, key: int) -> np.ndarray:
        """Take the lane's share of the permuted files, and shuffle within groups of them that fill a window."""
        layout = self.layout
        files = permute(np.arange(len(layout.counts)), len(layout.counts), shared_key)
        edges = offsets_of(layout.counts[files])
        clipped = edges.clip(start, start + count)
        own = np.flatnonzero(np.diff(clipped))
        own = own[permute(np.arange(len(own)), len(own), key)]
        firsts = layout.firsts[files[own]] + clipped[own] - edges[own]
        pieces = offsets_of(np.diff(clipped)[own])
        windows = offsets_of(layout.sizes[files[own]])[:-1] // self._window_bytes
        bounds = pieces[np.flatnonzero(np.diff(windows, prepend=-1, append=-1))]
        places = np.empty(len(items), np.int64)
        for group, where in groups(owner(bounds, items)):
            first, size = int(bounds[group]), int(bounds[group + 1] - bounds[group])
            inside, group_key = items[where] - first, key_of(key, group)
            if size <= 2 * self.window:
                places[where] = first + permute(inside, size, group_key)
            else:
                block = max(1, self.window // _BLOCKS_PER_WINDOW)
                places[where] = first + self._shuffle(inside, size, block, group_key)
        piece = owner(pieces, places)
        return firsts[piece] + places - pieces[piece]


def even_bounds(count: int, most: int) -> np.ndarray:
    parts = max(-(-count // most), 1)
    return np.minimum(np.arange(parts + 1, dtype=np.int64) * -(-count // parts), count)
