"""Orders under which a lane reads a few large ranges at a time, and no other lane reads them.

Files that can be read at any offset are cut into blocks, which stay the same in every epoch, and a window takes blocks
from all over the data. Compressed files can only be read from their start, so a window takes the next slice of each of
many. A lane's first windows are small, which lets a pass begin before much has been fetched.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ..columns.column import offsets_of, owner, ranges
from .order import Access, Draw, Layout, even_bounds, groups, lane_of
from .permute import key_of, permute, permute_within

OPEN_FILES = 32
"""The fewest files that a window draws on, where each is read from its start."""

_BLOCKS, _FEWEST_BLOCKS, _BLOCKS_IN_PLACE = 256, 32, 1024  # In a window.
_GOOD_REQUEST = 1 << 20
_STRATA = 64
_MOST_SLICES = 4096


class Members(NamedTuple):
    """A fixed order of all the records, of which a lap may take a span. It moves blocks, or files if `block` is 0."""

    key: int
    block: int


class Span(NamedTuple):
    """A lap over the `Members` from `start` to `stop`. `window` and `block` count records."""

    start: int
    stop: int
    window: int
    block: int


class Grid(NamedTuple):
    """The blocks in which records are fetched. With `behind`, they count from the start of each file, and a block
    comes after up to so many before it.
    """

    layout: Layout
    block: int
    behind: int = 0

    def starts(self, ids: np.ndarray) -> np.ndarray:
        """The first record of each block that these need, in ascending order."""
        if not self.behind:
            return np.unique(ids // self.block) * self.block
        firsts = self.layout.firsts[owner(self.layout.firsts, ids)]
        found = np.unique(ids - (ids - firsts) % self.block)
        counts = np.minimum((found - self.layout.firsts[owner(self.layout.firsts, found)]) // self.block, self.behind)
        return np.unique(found.repeat(counts + 1) - ranges(np.zeros_like(counts), counts + 1)[0] * self.block)

    def stops(self, starts: np.ndarray) -> np.ndarray:
        ends = self.layout.firsts[owner(self.layout.firsts, starts) + 1] if self.behind else self.layout.count
        return np.minimum(starts + self.block, ends)


def block_bytes(access: Access, window_bytes: int) -> int:
    if access == Access.IN_PLACE:
        return window_bytes // _BLOCKS_IN_PLACE
    fewest = _FEWEST_BLOCKS if access == Access.IN_RANGES else 2 * OPEN_FILES
    return min(max(window_bytes // _BLOCKS, _GOOD_REQUEST), window_bytes // fewest)


def power_of_two(most: float) -> int:
    """The largest that is at most `most`, or 1. Blocks of such sizes nest."""
    return 1 << max(int(most).bit_length() - 1, 0)


class FarOrder:
    """The order of some data, or of one dataset of a mix. Without `window_bytes` it is a perfect shuffle.

    Args:
        blocks: the fewest blocks that a lane is made of.
        ramps: whether a lane's first windows are small.
    """

    def __init__(
        self,
        layout: Layout,
        window_bytes: int | None,
        key: int = 0,
        *,
        block_size: int | None = None,
        blocks: int = _FEWEST_BLOCKS,
        ramps: bool = True,
        members: Members | None = None,
    ) -> None:
        self.layout, self._blocks, self._ramps = layout, blocks, ramps
        self.window = max(int(window_bytes / layout.record_size) if window_bytes else layout.count, 1)
        size = block_bytes(layout.access, window_bytes or 0) if block_size is None else block_size
        self._block = power_of_two(size / layout.record_size) if window_bytes else 1
        self._is_windowed = bool(window_bytes)
        by_file = self._is_windowed and layout.access >= Access.FROM_THE_START
        self.members = members or Members(key, 0 if by_file else self._block)
        self._slices = functools.lru_cache(64)(self._cut_into_slices)

    def span(self, start: int, stop: int, lanes: int, usual: int | None = None) -> Span:
        """`usual` is the size of most spans, so that all have the same blocks."""
        each = (stop - start if usual is None else usual) / lanes
        return Span(start, stop, self.window, min(self.members.block or self._block, power_of_two(each / self._blocks)))

    def grid(self, lanes: int, usual: int | None = None) -> Grid | None:
        """None unless it is fetched in blocks."""
        if not self._is_windowed or self.layout.access in (Access.IN_PLACE, Access.WHOLE):
            return None
        block = self.span(0, self.layout.count, lanes, usual).block
        if self.members.block:
            return Grid(self.layout, block)
        files = min(OPEN_FILES, max(len(self.layout.counts) // lanes, 1))
        return Grid(self.layout, block, min(self.window // files // block + 1, _BLOCKS))

    def count(self, draw: Draw) -> int:
        return self.layout.count

    def records(self, positions: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        return (ids := self.ids(positions, draw, self.span(0, self.layout.count, draw.lanes))), ids

    def ids(self, positions: np.ndarray, draw: Draw, span: Span) -> np.ndarray:
        """The record at each position of a lap over the span."""
        items, lanes = np.divmod(positions, draw.lanes)
        out = np.empty(len(positions), np.int64)
        for lane, where in groups(lanes):
            own, key = items[where], key_of(draw.own_key, lane)
            if span.block > 1 or not self.members.block:
                own = permute_within(own, self.windows(lane, draw, span), key)
            out[where] = self.unmixed(own, lane, draw, span)
        return out

    def windows(self, lane: int, draw: Draw, span: Span) -> np.ndarray:
        """The bounds of a lane's windows."""
        if not self.members.block:
            return self._slices(lane, draw, span)[2]
        bounds = even_bounds(lane_of(span.stop - span.start, draw.lanes, lane)[1], span.window)
        sizes = (span.window // 4, span.window // 2) if self._ramps else ()
        early = [
            size for size in sizes if size >= _FEWEST_BLOCKS * span.block and 2 * size <= bounds[1] + span.window // 2
        ]
        return np.unique(np.append(bounds, early).astype(np.int64)) if early else bounds

    def unmixed(self, items: np.ndarray, lane: int, draw: Draw, span: Span) -> np.ndarray:
        """Some of a lane's records, before those of each window are shuffled."""
        if not self.members.block:
            firsts, edges, _ = self._slices(lane, draw, span)
            cells = owner(edges, items)
            return firsts[cells] + items - edges[cells]
        total, key = span.stop - span.start, draw.shared_key
        start, count = lane_of(total, draw.lanes, lane)
        if draw != draw.agreed:
            items = (items + key_of(draw.own_key, lane) % count) % count
        places = span.start + (items + start + key % total) % total
        places = _scattered(places, span.start, span.stop, span.block, key)
        if total == self.layout.count:
            return places
        return _scattered(places, 0, self.layout.count, self.members.block, self.members.key)

    def _cut_into_slices(self, lane: int, draw: Draw, span: Span) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first record of each of a lane's slices, their bounds in the lane, and those of its windows."""
        layout, total = self.layout, span.stop - span.start
        found = _between(*_shuffled(layout.firsts[:-1], layout.counts, self.members.key), span.start, span.stop)
        each, extra = divmod(total, draw.lanes)
        turn = permute(np.arange(draw.lanes), draw.lanes, draw.shared_key)
        start = int(turn[lane]) * each + int((turn[:extra] < turn[lane]).sum())
        found = _between(*_shuffled(*found, draw.shared_key), start, start + each + (lane < extra))
        firsts, counts = _shuffled(*found, key_of(draw.own_key, lane))

        in_sequence = layout.access != Access.WHOLE
        sets = max(min(len(counts) // (OPEN_FILES if in_sequence else 1), int(counts.sum()) // span.window), 1)
        starts, sizes, windows = [], [], []
        for number, own in enumerate(np.array_split(np.arange(len(counts)), sets)):
            parts = int(counts[own].sum()) / span.window
            parts = min(max(int(-(-parts // 1) if in_sequence else parts), 1), _MOST_SLICES)
            eighths = np.arange(0, 8 * parts + 1, 8)
            if in_sequence and self._ramps and not number and counts[own].sum() * 2 > span.window:
                eighths = np.append([0, 1, 2, 4], eighths[1:])
            cuts = eighths[:, None] * counts[own] // (8 * parts)
            starts.append((firsts[own] + cuts[:-1]).ravel())
            sizes.append(np.diff(cuts, axis=0).ravel())
            windows.append(np.diff(cuts.sum(axis=1)))
        return np.concatenate(starts), offsets_of(np.concatenate(sizes)), np.unique(offsets_of(np.concatenate(windows)))


def _shuffled(firsts: np.ndarray, counts: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
    order = permute(np.arange(len(counts)), len(counts), key)
    return firsts[order], counts[order]


def _between(firsts: np.ndarray, counts: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """What lies from `start` to `stop` of some runs of records that are put end to end."""
    edges = offsets_of(counts)
    clipped = edges.clip(start, stop)
    kept = np.flatnonzero(np.diff(clipped))
    return (firsts + clipped[:-1] - edges[:-1])[kept], np.diff(clipped)[kept]


def _scattered(places: np.ndarray, start: int, stop: int, block: int, key: int) -> np.ndarray:
    """A permutation of the whole blocks from `start` to `stop`. Any few in a row go to places that lie evenly apart."""
    if block == 1:
        return start + permute(places - start, stop - start, key)
    first = -(-start // block)
    if (count := stop // block - first) < 2:
        return places
    strata = min(_STRATA, count)
    order = ((np.arange(strata) * 40503 + key % 65536) % 65536).argsort()  # Steps of the golden ratio.
    bounds = offsets_of(count // strata + (order < count % strata))
    blocks = places // block - first
    low, high = np.clip([blocks.min(initial=count), blocks.max(initial=0)], 0, count - 1).tolist()
    is_few = high - low < len(places)
    numbers, slots = np.divmod(np.arange(low, high + 1) if is_few else blocks.clip(low, high), strata)
    moved = permute_within(bounds[order.argsort()[slots]] + numbers, bounds, key)
    moved = moved[blocks.clip(low, high) - low] if is_few else moved
    return places + (moved - blocks) * block * ((blocks >= 0) & (blocks < count))


def redealt(positions: np.ndarray, total: int, lanes: int, deals: str) -> np.ndarray:
    """Where the world size changes, what is left of the lanes is put end to end and dealt anew. So a rank goes on to
    read few lanes, not a little of each.
    """
    stages = [(0, lanes), *(tuple(map(int, deal.split(":"))) for deal in deals.split())]
    for (before, old), (origin, new) in reversed(list(itertools.pairwise(stages))):
        if origin >= total:
            continue
        items, own = np.divmod((positions - origin).clip(0), new)
        places = offsets_of(_shares(total - origin, new))[own] + items
        used = _shares(origin - before, old)
        bounds = offsets_of(_shares(total - before, old) - used)
        found = owner(bounds, places)
        moved = before + (used[found] + places - bounds[found]) * old + found
        positions = np.where(positions < origin, positions, moved)
    return positions


def _shares(total: int, lanes: int) -> np.ndarray:
    return total // lanes + (np.arange(lanes) < total % lanes)
