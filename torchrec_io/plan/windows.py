"""The records that a lane lays out together, where rows or token batches are made a window at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from .far import FarOrder
from .order import Draw, Ordering, even_bounds, lane_of
from .permute import key_of, permute


class Window(NamedTuple):
    """Two windows with the same `draw`, `lane`, `start` and `stop` have the same records."""

    draw: Draw
    lane: int
    start: int
    stop: int


class Windows(Protocol):
    size: int
    """The most records of one."""

    def of(self, draw: Draw, lane: int) -> tuple[int | None, Callable[[int], Window]]:
        """How many windows a lane has, or None if there is no end, and a way to get each."""

    def records(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """The records and their seats."""


class FixedWindows:
    """The same in every epoch, so that the number of steps is too. An epoch deals them in another order."""

    def __init__(self, order: FarOrder, seed: int) -> None:
        self._order, self._seed, self.size = order, seed, order.window

    def of(self, draw: Draw, lane: int) -> tuple[int, Callable[[int], Window]]:
        fixed, lane = Draw(self._seed, -1, 0, 0, draw.lanes), (lane + draw.shared_key) % draw.lanes
        bounds = self._order.windows(lane, fixed, self._order.span(0, self._order.layout.count, draw.lanes)).tolist()
        order = np.arange(count := len(bounds) - 1)
        if self._order.members.block or not self._order.grid(draw.lanes):  # Slices of files must come in turn.
            order = permute(order, count, key_of(draw.shared_key, lane))
        return count, lambda number: Window(fixed, lane, *bounds[order[number] : order[number] + 2])

    def records(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        span = self._order.span(0, self._order.layout.count, window.draw.lanes)
        return (ids := self._order.unmixed(np.arange(window.start, window.stop), window.lane, window.draw, span)), ids


class RunningWindows:
    """Runs of up to `size` records of a lane. None reaches across the positions that `breaks` gives."""

    def __init__(
        self, ordering: Ordering, size: int, breaks: Callable[[Draw], Sequence[int]] = lambda draw: ()
    ) -> None:
        self._ordering, self.size, self._breaks = ordering, size, breaks

    def of(self, draw: Draw, lane: int) -> tuple[int | None, Callable[[int], Window]]:
        total = self._ordering.count(draw)
        edges = [0, *self._breaks(draw), *([] if total is None else [total])]
        edges = sorted({lane_of(edge, draw.lanes, lane)[1] for edge in edges})
        bounds = [edges[0]]
        for start, stop in pairwise(edges):
            bounds += (start + np.unique(even_bounds(stop - start, self.size))[1:]).tolist()

        def window(number: int) -> Window:
            if number + 1 < len(bounds):
                return Window(draw, lane, *bounds[number : number + 2])
            start = bounds[-1] + (number + 1 - len(bounds)) * self.size
            return Window(draw, lane, start, start + self.size)

        return None if total is None else len(bounds) - 1, window

    def records(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        return self._ordering.records(
            np.arange(window.start, window.stop) * window.draw.lanes + window.lane, window.draw
        )
