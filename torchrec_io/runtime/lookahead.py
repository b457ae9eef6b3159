"""Telling the files' fetchers which records are coming, early enough for them to be fetched."""

from __future__ import annotations

import collections
import itertools
import math
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from .._support.machine import local_ranks
from .._support.threads import REQUESTS, Background, in_threads
from ..columns.column import offsets_of, owner
from ..plan.far import Grid
from ..plan.order import DEFAULT_WINDOW, Access, groups
from ..plan.plan import Plan, Turns, Work
from ..plan.position import Position
from ..plan.steps import Share
from ..sources.base import Fetcher, Source
from ..storage import cache

_LOCAL_BYTES = 600 << 20
_MOST_RECORDS = 1 << 19
_HINTS = 4  # How many hints make up the whole look ahead.
_SAMPLES = 24  # Of each block, in the steps that the scout looks at.
_PARTS = 16  # Of a window.
_LEAD, _SHORT_LEAD = 1.1, 0.75  # In windows. The first keeps the link busy, but has three in the cache at times.
_QUICK_WINDOW, _FEW_REQUESTS = 64 << 20, 1024
_WORTH_SKIPPING = 256 << 10


class Lookahead:
    """One pass's. Whole files are announced by the very steps that follow. Blocks are needed a window earlier, so a
    scout finds them in a thread, from a sample of the steps.
    """

    def __init__(self, source: Source, plan: Plan, start: Position, share: Share, workers: int) -> None:
        self._source, self._plan, self._order, self._workers = source, plan, plan.order, workers
        self._start, self._share = plan.rebase(start, share), share
        self._window, room = plan.settings.window_bytes or DEFAULT_WINDOW, cache.limit() // local_ranks()
        self._size = sum(layout.size for layout in plan.layouts if layout.access)
        if not plan.settings.shuffled:
            self._window = min(self._window, room // 4)
        self._has_room = self._size < cache.limit() // 2 or 2.5 * self._window <= room
        # Slices of compressed files are rounded up to blocks, so their windows take more room.
        needed = (3.5 if plan.order.layout.access == Access.IN_RANGES else 6) * self._window
        self._lead = _LEAD if needed <= room else _SHORT_LEAD
        self._records = max(self._window / plan.order.layout.record_size, 1)  # Of a window.
        self._grids = plan.grids(self._start, self._window)
        is_checked = all(getattr(leaf, "has_checksums", True) for leaf in source.leaves())
        self._takes_requests = is_checked and plan.order.layout.access == Access.IN_RANGES
        self._firsts = offsets_of([layout.count for layout in plan.layouts])
        self._told: dict[int, Fetcher] = {
            id(leaf.fetcher): leaf.fetcher for leaf in source.leaves() if leaf.is_stream and leaf.fetcher
        }
        self._blocks: list[set[int]] = [set(), set()]  # Those announced lately, and those before them.
        self._lock, self._scout = threading.Lock(), Background(1)
        self._lately = self._scouted = self._done = 0

    def announced(self, works: Iterator[Work], first: float) -> Iterator[Work]:
        """The same steps, each after the fetchers have heard of it, except those of the `first` records.

        So a peek starts nothing, and the look ahead then grows step by step.
        """
        layout, readers = self._order.layout, self._share.world * self._workers
        reach = min(
            (min(self._window, DEFAULT_WINDOW) if layout.access else _LOCAL_BYTES) / layout.record_size, _MOST_RECORDS
        )
        for work in itertools.islice(works, 1):
            stop = min(max(round(first * len(work.steps) / len(work.ids)), 1), len(work.steps))
            head = work.part(0, stop)
            # A few records come sooner by a request each than their large blocks would.
            is_quick = min(self._window, layout.size) <= _QUICK_WINDOW or len(head.ids) > _FEW_REQUESTS
            if is_quick or not self._takes_requests:
                self._announce_blocks(head)
            yield head
            if stop < len(work.steps):
                works = itertools.chain([work.part(stop, len(work.steps))], works)
        most = min(reach / _HINTS, layout.count / readers) if layout.access else reach / _HINTS
        most = min(most, self._records / _PARTS / self._workers) if any(self._grids) else most
        reach *= not (all(self._grids) or self._plan.settings.streams)
        parts = (part for work in works for part in work.cut(lambda per_step: int(most / per_step)))
        waiting, ahead, in_lap, sample = collections.deque[Work](), 0, 0, self._sample()
        while True:
            for part in itertools.islice(parts, 2 if ahead < reach else 0 if waiting else 1):
                self._announce_files(part.ids)
                waiting.append(part)
                ahead += len(part.ids)
            if not waiting:
                return
            self._announce_blocks(part := waiting.popleft())
            self._done += len(part.ids) * self._workers
            if sample and self._scouted < (stop := self._done + int(self._lead * self._records)):
                self._scout.submit(self._explore, *sample, stop)
            yield part
            ahead, in_lap = ahead - len(part.ids), in_lap + len(part.ids)
            if in_lap * readers >= layout.count:
                self.end_lap(last=False)
                in_lap = 0

    def _sample(self) -> tuple[Iterator[Work], int] | None:
        """Every so many of the rank's steps. None if there are no blocks, or no room in the cache for more."""
        grids = [grid for grid in self._grids if grid]
        if not grids or self._plan.settings.streams or not self._has_room:
            return None
        settings = self._plan.settings
        every = 1 if not settings.shuffled else max(min(grid.block for grid in grids) // _SAMPLES, 1)
        every = min(every, max(int(self._records) // 64 // (settings.batch_size or 64), 1))
        works = self._plan.walk(self._start, self._share, Turns(0, every))
        size = self._records / _PARTS / every
        return (part for work in works for part in work.cut(lambda per_step: int(size / per_step))), every

    def _explore(self, works: Iterator[Work], every: int, stop: int) -> None:
        """Reading will meet any fault again, and raise it in its place."""
        while self._scouted < stop and not self._scout.stopped and (work := next(works, None)):
            self._scouted += len(work.ids) * every
            if self._scouted > self._done:  # A scout that has fallen behind would have old blocks fetched again.
                self._announce_blocks(work)

    def _parts(self, ids: np.ndarray) -> Iterator[tuple[Grid | None, int, np.ndarray]]:
        if len(self._grids) == 1 or not any(self._grids):
            yield self._grids[0], 0, ids
            return
        for part, where in groups(owner(self._firsts, ids)):
            yield self._grids[part], int(self._firsts[part]), ids[where]

    def _announce_files(self, ids: np.ndarray) -> None:
        for grid, _, own in self._parts(ids):
            for origin, stored in () if grid else self._source.origins(own):
                if (fetcher := origin.fetcher) is not None:
                    self._told[id(fetcher)] = fetcher
                    fetcher.prefetch(stored)

    def _announce_blocks(self, work: Work) -> None:
        ids = work.ids
        if self._takes_requests:  # A few records from all over another lane's window are not worth all its blocks.
            ids = self._plan.without_loans(work, self._share, 4 * _FEW_REQUESTS)
        blocks: dict[int, tuple[int, float]] = {}  # For each start, the stop and the bytes.
        for grid, first, own in self._parts(ids) if any(self._grids) else ():
            if grid and (starts := self._unheard((grid.starts(own - first) + first).tolist())):
                stops = (grid.stops(np.array(starts) - first) + first).tolist()
                blocks.update((a, (b, (b - a) * grid.layout.record_size)) for a, b in zip(starts, stops))
        if blocks:
            with self._lock:
                self._fetch({start: blocks[start] for start in self._unheard(blocks)})

    def _unheard(self, starts: Iterable[int]) -> list[int]:
        recent, older = self._blocks
        return [start for start in starts if start not in recent and start not in older]

    def _fetch(self, blocks: dict[int, tuple[int, float]]) -> None:
        runs: dict[int, list[np.ndarray]] = {}
        for start, (stop, _) in blocks.items():
            for origin, ids in self._source.origins(np.arange(start, stop)):
                if (fetcher := origin.fetcher) is not None and len(ids):
                    self._told[id(fetcher)] = fetcher
                    runs.setdefault(id(fetcher), []).append(_runs(ids, _WORTH_SKIPPING / origin.layout.record_size))

        def fetch(key: int) -> None:
            firsts, stops = np.concatenate(runs[key], axis=1)
            self._told[key].fetch(firsts, stops, self._size)

        in_threads(fetch, list(runs), REQUESTS)  # Each may have to fetch pages of its index first.
        self._lately += math.ceil(sum(size for _, size in blocks.values()))
        self._blocks[0].update(blocks)
        if self._lately > 3 * self._window:  # A block that is needed again much later may have left the cache.
            self._blocks, self._lately = [set(), self._blocks[0]], 0

    def end_lap(self, last: bool) -> None:
        if last:
            self._scout.stop()
        for fetcher in list(self._told.values()):
            fetcher.end_lap(last)


def _runs(ids: np.ndarray, gap: float) -> np.ndarray:
    """The first and the stop of each run of these records, where runs are more than `gap` apart."""
    if (steps := np.diff(ids)).min(initial=0) < 0:
        steps = np.diff(ids := np.sort(ids))
    breaks = np.flatnonzero(steps > gap + 1)
    return np.array([ids[np.append(0, breaks + 1)], ids[np.append(breaks, -1)] + 1])
