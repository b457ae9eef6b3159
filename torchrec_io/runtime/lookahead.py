"""Telling the files' fetchers which records are coming, early enough for them to be fetched."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from ..plan.order import DEFAULT_WINDOW, Order
from ..plan.plan import Work
from ..sources.base import Fetcher, Source

_LOCAL_BYTES = 256 << 20
_MOST_RECORDS = 1 << 19
_HINTS = 4  # How many hints make up the whole look ahead.


class Lookahead:
    """One pass's. `readers` are all ranks' workers."""

    def __init__(self, source: Source, order: Order, readers: int) -> None:
        self._source, self._order, self._readers = source, order, readers
        self._told: dict[int, Fetcher] = {}

    def announced(self, works: Iterator[Work], first: float) -> Iterator[Work]:
        """The same steps, each after the fetchers have heard of it, except those of the `first` records.

        So a peek starts nothing, and the look ahead then grows step by step.
        """
        layout, readers = self._order.layout, self._readers
        reach = min((DEFAULT_WINDOW if layout.whole else _LOCAL_BYTES) / layout.record_size, _MOST_RECORDS)
        for work in itertools.islice(works, 1):
            stop = min(max(round(first * len(work.steps) / len(work.ids)), 1), len(work.steps))
            yield work.part(0, stop)
            if stop < len(work.steps):
                works = itertools.chain([work.part(stop, len(work.steps))], works)
        most = min(reach / _HINTS, layout.count / readers) if layout.whole else reach / _HINTS
        parts = (part for work in works for part in work.cut(lambda per_step: int(most / per_step)))
        waiting, ahead, in_lap = collections.deque[Work](), 0, 0
        while True:
            for part in itertools.islice(parts, 2 if ahead < reach else 0 if waiting else 1):
                self._prefetch(part.ids)
                waiting.append(part)
                ahead += len(part.ids)
            if not waiting:
                return
            yield (part := waiting.popleft())
            ahead, in_lap = ahead - len(part.ids), in_lap + len(part.ids)
            if in_lap * readers >= layout.count:
                self.end_lap(last=False)
                in_lap = 0

    def _prefetch(self, ids: np.ndarray) -> None:
        for origin, own in self._source.origins(ids):
            if (fetcher := origin.fetcher) is not None:
                self._told[id(fetcher)] = fetcher
                fetcher.prefetch(own)

    def end_lap(self, last: bool) -> None:
        for fetcher in self._told.values():
            fetcher.end_lap(last)
