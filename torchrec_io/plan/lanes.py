"""Lanes whose sizes are worked out a window at a time.

A lane's windows make some number of units: rows, batches or tokens. A lap still has an even share for each lane, so one
that comes out short ends with what others have to spare. Nothing is worked out before it is needed, and a unit that
surely lies within a lane's share needs only that lane's windows up to it.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._support.lazy import lazy
from .._support.progress import progress_bar
from ..columns.column import cut, offsets_of
from .order import groups


class Ledger:
    """The bounds of a lane's `count` windows (None if there is no end), as far as they are known. Thread-safe."""

    def __init__(self, size_of: Callable[[int], int], count: int | None) -> None:
        self._size_of, self.count = size_of, count
        self._known = 0, [0]  # The first window that is known, and the bounds from there on.
        self.mark: Sequence[int] = (0, 0)
        """A window and its start, from which the units that were asked for last can be found."""

    @property
    def known(self) -> int:
        return self._known[1][-1]

    def resume(self, marks: Sequence[Sequence[int]]) -> None:
        if marks:
            self.mark = window, start = min(map(tuple, marks))
            self._known = self._known if self._known[1][0] <= start < self.known else (window, [start])

    def extend(self) -> bool:
        """Work out one more window, if there is one."""
        first, bounds = self._known
        done = len(bounds) - 1
        if first + done == self.count:
            return False
        bounds[done + 1 : done + 2] = [bounds[done] + self._size_of(first + done)]
        return True

    def covers(self, stop: int) -> bool:
        while self.known < stop and self.extend():
            pass
        return self.known >= stop

    def start_of(self, window: int) -> int:
        return self._known[1][window - self._known[0]]

    def bounds(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """The first window that has some of these units, and the bounds from there on."""
        if start < self._known[1][0]:
            self._known = 0, [0]
        self.covers(stop)
        first, bounds = self._known
        low = bisect.bisect_right(bounds, start) - 1
        self.mark = first + low, bounds[low]
        return first + low, np.array(bounds[low : bisect.bisect_left(bounds, stop) + 1], np.int64)


class Found(NamedTuple):
    """Parts of some `intervals`, from `starts` to `stops` of one window."""

    lane: int
    window: int
    intervals: np.ndarray
    places: np.ndarray
    """Where each part starts in the lane that asked for it."""
    starts: np.ndarray
    stops: np.ndarray


class Lanes:
    """An item is `size` units. With `drops`, the units that do not make an item for every lane are left out.

    `units` gives those of all lanes, where that takes less than working out their windows.
    """

    def __init__(
        self,
        ledger_of: Callable[[int], Ledger],
        count: int,
        size: int = 1,
        drops: bool = False,
        units: Callable[[], int] | None = None,
    ) -> None:
        self._ledger_of, self.count, self._size, self._drops = ledger_of, count, size, drops
        self._units = units
        self._ledgers: dict[int, Ledger] = {}

    def ledger(self, lane: int) -> Ledger:
        return self._ledgers.get(lane) or self._ledgers.setdefault(lane, self._ledger_of(lane))

    def _items(self, units: int) -> int:
        return units // (self._size * self.count) * self.count if self._drops else units // self._size

    def has(self, items: int, lane: int = 0) -> bool:
        """Whether the lap has so many items. The windows of `lane` are tried first, as they will be needed anyway."""
        if self.ledger(lane % self.count).count is None:
            return True
        ledgers = [self.ledger(other % self.count) for other in range(lane, lane + self.count)]
        while self._items(sum(ledger.known for ledger in ledgers)) < items:
            if not any(ledger.extend() for ledger in sorted(ledgers, key=lambda ledger: ledger.known)):
                return self.total >= items
        return True

    @lazy
    def _sizes(self) -> np.ndarray:
        ledgers = list(map(self.ledger, range(self.count)))
        with progress_bar("Counting the steps", sum(ledger.count or 0 for ledger in ledgers), " windows") as progress:
            for ledger in ledgers:
                while ledger.extend():
                    progress.update(1)
        return np.array([ledger.known for ledger in ledgers], np.int64)

    @property
    def is_counted(self) -> bool:
        return "_sizes" in vars(self)

    @property
    def total(self) -> int:
        return self._items(self._units() if self._units else int(self._sizes.sum()))

    def items_of(self, lane: int) -> int:
        """Those that a lane's own windows make."""
        return int(self._sizes[lane]) // self._size

    def find(self, lane: int, items: np.ndarray) -> list[Found]:
        """The windows that hold some items of a lane's share."""
        intervals, starts = np.arange(len(items)), items * self._size
        stops = starts + self._size
        if self.ledger(lane).covers(int(stops.max())):
            return self._in_windows(lane, intervals, starts, starts, stops)
        shares = (self.total // self.count + (np.arange(self.count) < self.total % self.count)) * self._size
        spare, lacking = offsets_of((self._sizes - shares).clip(0)), offsets_of((shares - self._sizes).clip(0))
        # The lane's own units, and then all that lanes have to spare, less what earlier lanes have taken of that.
        own = int(self._sizes[lane])
        edges = np.append(0, (spare - lacking[lane]).clip(0) + own)
        shifts = np.append(0, shares - spare[:-1] + lacking[lane] - own)
        intervals, cells, starts, stops = cut(starts, stops, edges)
        found = []
        for cell, where in groups(cells):
            moved = starts[where] + shifts[cell], stops[where] + shifts[cell]
            found += self._in_windows(cell - 1 if cell else lane, intervals[where], starts[where], *moved)
        return found

    def _in_windows(
        self, lane: int, intervals: np.ndarray, places: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> list[Found]:
        first, bounds = self.ledger(lane).bounds(int(starts.min()), int(stops.max()))
        parts, cells, low, high = cut(starts, stops, bounds)
        intervals, places = intervals[parts], (places - starts)[parts] + low
        return [
            Found(lane, first + cell, intervals[at], places[at], low[at] - bounds[cell], high[at] - bounds[cell])
            for cell, at in groups(cells)
        ]
