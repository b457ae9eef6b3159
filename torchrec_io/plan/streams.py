"""The order of files that have no index.

Each lap deals the files to the lanes anew, and a lane goes on to its next lap when it has read its own. It reads many
files at once, a slice of each for a window. How many records that is, only reading tells, so a position is found by
going on from a mark: a set of files, and the number of the lane's records before it.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..columns.column import offsets_of, owner
from ..storage.growing import FILE_BITS
from .far import OPEN_FILES
from .order import Draw, groups
from .permute import key_of, permute, permute_within

_MOST_EMPTY_LAPS = 64


class Stream(Protocol):
    """What the order asks of the files."""

    @property
    def sizes(self) -> np.ndarray:
        """As they are stored."""

    @property
    def record_size(self) -> float: ...

    @property
    def sample(self) -> np.ndarray:
        """The numbers of some records that surely exist."""

    def reach(self, files: Sequence[int], stop: int, then: tuple[Sequence[int], int]) -> list[tuple[int, bool]]:
        """For each file, the records that start before a plain byte, and whether they are all. `then` is asked next."""

    def expect_window(self, size: int) -> None:
        """Windows will have this many bytes."""

    def known_count(self, file: int) -> int | None:
        """A file's records, if it has been read before."""


class _Window(NamedTuple):
    """The `number`-th slices of a lap's `files`-th set, which follow `before` records of the lane."""

    before: int
    lap: int
    files: int
    number: int = 0


class StreamOrder:
    def __init__(self, stream: Stream, window_bytes: int, key: int = 0) -> None:
        self._stream, self._window_bytes, self._key = stream, window_bytes, key
        self.record_size = stream.record_size
        stream.expect_window(window_bytes)
        self.lane = functools.lru_cache(64)(functools.partial(_Lane, self))

    def narrow(self, share: float) -> None:
        """Take only a share of the window, as one dataset of a mix."""
        self._window_bytes = max(int(self._window_bytes * share), self._window_bytes // 64, 1)

    def count(self, draw: Draw) -> None:
        return None

    def records(self, positions: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        items, lanes = np.divmod(positions, draw.lanes)
        out = np.empty(len(positions), np.int64)
        for lane, where in groups(lanes):
            out[where] = self.lane(draw, lane).ids(items[where])
        return out, positions


class _Lane:
    def __init__(self, order: StreamOrder, draw: Draw, lane: int) -> None:
        self._stream, self._window_bytes, self._draw, self._lane = order._stream, order._window_bytes, draw, lane
        self._key = order._key
        self._known = [_Window(0, 0, 0)]
        self.mark: Sequence[int] = (0, 0, 0)
        """One from which the records that were asked for last can be found."""
        self._sets, self._cells = functools.lru_cache(4)(self._deal), functools.lru_cache(4)(self._read)

    def resume(self, marks: Sequence[Sequence[int]]) -> None:
        for mark in marks:
            self._note(_Window(*mark))
        self.mark = min(map(tuple, marks), default=self.mark)

    def ids(self, items: np.ndarray) -> np.ndarray:
        out, left = np.empty(len(items), np.int64), np.arange(len(items))
        while len(left):
            window = self._find(int(items[left].min()))
            if len(left) == len(items):
                starts = (w for w in reversed(self._known) if not w.number and w <= window)
                self.mark = next(starts)[:3]
            firsts, edges, stride, _ = self._cells(window)
            is_inside = items[left] < window.before + edges[-1]
            key = key_of(self._draw.own_key, self._key, self._lane, window)
            places = permute_within(items[left[is_inside]] - window.before, edges[[0, -1]], key)
            cells = owner(edges, places)
            out[left[is_inside]], left = firsts[cells] + (places - edges[cells]) * stride, left[~is_inside]
        return out

    def _note(self, window: _Window) -> None:
        if window not in self._known[bisect.bisect_left(self._known, window) :][:1]:
            bisect.insort(self._known, window)

    def _find(self, item: int) -> _Window:
        window = self._known[bisect.bisect_right(self._known, item, key=lambda known: known.before) - 1]
        fruitful = window.lap
        while True:
            size = None if window.number else self._known_size(window)
            if size is not None and window.before + size <= item:
                is_last = True
            else:
                _, edges, _, is_last = self._cells(window)
                if item < window.before + (size := int(edges[-1])):
                    return window
            fruitful = window.lap if size else fruitful
            if window.lap - fruitful > _MOST_EMPTY_LAPS:
                raise ValueError(f"the stream has too few records for {self._draw.lanes} rank(s)")
            window = window._replace(before=window.before + size, number=window.number + 1)
            self._note(window := self._next_set(window) if is_last else window)

    def _next_set(self, window: _Window) -> _Window:
        is_last = window.files + 1 == len(self._sets(window.lap)[0])
        return _Window(window.before, window.lap + is_last, 0 if is_last else window.files + 1)

    def _known_size(self, window: _Window) -> int | None:
        sets, phase, stride = self._sets(window.lap)
        size = 0
        for file in sets[window.files]:
            if (count := self._stream.known_count(file)) is None:
                return None
            size += len(range(phase, count, stride))
        return size

    def _deal(self, lap: int) -> tuple[list[list[int]], int, int]:
        """The lane's sets of files. Where there are fewer files than lanes, it takes every so many records of one."""
        sizes, draw = self._stream.sizes, self._draw._replace(lap=lap)
        files = permute(np.arange(len(sizes)), len(sizes), key_of(draw.shared_key, self._key))
        lane = (self._lane + lap * len(sizes)) % draw.lanes
        if len(sizes) < draw.lanes:
            lane = (self._lane + lap) % draw.lanes
            phase, file = divmod(lane, len(sizes))
            return [[int(files[file])]], phase, len(range(file, draw.lanes, len(sizes)))
        own = files[lane :: draw.lanes]
        own = own[permute(np.arange(len(own)), len(own), draw.own_key)]
        count = max(min(len(own) // OPEN_FILES, int(sizes[own].sum()) // self._window_bytes), 1)
        return [part.tolist() for part in np.array_split(own, count)], 0, 1

    def _slice(self, window: _Window) -> tuple[list[int], int]:
        """The files that a window reads, and the byte up to which it does. A lane's first windows are small."""
        files = self._sets(window.lap)[0][window.files]
        sixteenths = 16 * (window.number + 1)
        if not window.lap and not window.files:
            sixteenths = 1 << window.number if window.number < 4 else sixteenths - 64
        return files, -(-self._window_bytes * sixteenths // (16 * len(files)))

    def _read(self, window: _Window) -> tuple[np.ndarray, np.ndarray, int, bool]:
        """The first record and the bounds of each slice, the step between records, and whether the files are done."""
        _, phase, stride = self._sets(window.lap)
        files, stop = self._slice(window)
        then = self._slice(window._replace(number=window.number + 1))
        stops, ended = np.array(self._stream.reach(files, stop, then), np.int64).T
        if ended.all():
            self._stream.reach([], 0, self._slice(self._next_set(window)))
        starts = np.zeros_like(stops)
        if window.number:
            earlier = self._slice(window._replace(number=window.number - 1))[1]
            starts = np.array(self._stream.reach(files, earlier, ([], 0)), np.int64)[:, 0]
        starts, stops = (-((phase - edge) // stride) for edge in (starts, stops))
        firsts = (np.array(files, np.int64) << FILE_BITS) + phase + starts * stride
        return firsts, offsets_of(stops - starts), stride, bool(ended.all())
