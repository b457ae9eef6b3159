"""Packed rows, chunks and token batches that each lane makes from windows of its own."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._support.lazy import lazy
from ..columns.column import cut, offsets_of, ranges
from ..columns.packing import Pieces
from .buckets import Buckets, sort_into_buckets
from .far import redealt
from .items import Contents
from .lanes import Found, Lanes, Ledger
from .order import Draw, groups
from .packing import PackedRows, count_rows, lay_out_rows
from .permute import key_of, permute, uniform
from .position import Position
from .settings import Facts, Settings
from .steps import FixedSteps, Share, SplitSteps, Steps
from .windows import Window, Windows

_LAID_OUT, _HELD = 3, 1 << 19  # Windows, or if they are small, records.
_COUNTED, _SUMMED = 1 << 15, 1 << 19


class _Laid(NamedTuple):
    """A window's records and seats, the units that they make, and how."""

    ids: np.ndarray
    seats: np.ndarray
    size: int
    how: Any


class Windowed(ABC):
    """With `redeals`, a rank reads few lanes on any world size. With `keeps_start`, a look never moves a lane's start
    past its first window.
    """

    _unit, _drops = 1, False
    _units: Callable[[], int] | None = None

    def __init__(self, settings: Settings, facts: Facts, windows: Windows, redeals: bool, keeps_start: bool) -> None:
        self._settings, self._facts, self._windows = settings, facts, windows
        self._redeals, self._keeps_start = redeals, keeps_start
        self._laid = functools.lru_cache(max(_LAID_OUT, _HELD // windows.size))(
            lambda window: self._lay_out(*windows.records(window))
        )
        self._size = functools.lru_cache(_COUNTED)(self._count)
        self._windows_of = functools.lru_cache(_COUNTED >> 3)(windows.of)
        self._lanes = functools.lru_cache(4)(self._make_lanes)

    @abstractmethod
    def _lay_out(self, ids: np.ndarray, seats: np.ndarray) -> _Laid: ...

    def _count(self, window: Window) -> int:
        return self._laid(window).size

    def _make_lanes(self, draw: Draw) -> Lanes:
        def ledger(lane: int) -> Ledger:
            count, window = self._windows_of(draw, lane)
            return Ledger(lambda number: self._size(window(number)), count)

        return Lanes(ledger, draw.lanes, self._unit, self._drops, self._units)

    def _draw(self, at: Position) -> Draw:
        """Lanes that lend each other items must agree on them. Endless ones never do."""
        return self._settings.draw(at) if self._settings.streams else self._settings.draw(at).agreed

    def lanes(self, at: Position) -> Lanes:
        return self._lanes(self._draw(at))

    def deal(self, at: Position, origin: int) -> int | None:
        return origin if self._redeals else None

    def steps(self, at: Position, share: Share, upto: int | None = None) -> Steps:
        size = self._settings.batch_size or 1
        total = self._total(at, share, upto and at.origin + (upto + 2) * size * share.world)
        return FixedSteps(total, at.origin, share, size, self._settings.drop_last)

    def _total(self, at: Position, share: Share, enough: int | None) -> int | None:
        lanes = self.lanes(at)
        is_far = enough is not None and not lanes.is_counted and lanes.has(enough, share.rank)
        return None if self._settings.streams or is_far else lanes.total

    def _turning(self, at: Position) -> int:
        """How many of a lane's first items may change places."""
        return self.lanes(at).total // at.lanes

    def _found(self, at: Position, positions: np.ndarray) -> Iterator[tuple[Found, Window, int]]:
        """Where the items at these positions lie, with each window and a key for the order in it."""
        lanes, draw, own = self.lanes(at), self._draw(at), self._settings.draw(at)
        items, numbers = np.divmod(
            redealt(positions, lanes.total, at.lanes, at.deals) if at.deals else positions, at.lanes
        )
        for lane, where in groups(numbers):
            wanted, rows = items[where], np.arange(len(items))[where]
            if own != draw and self._settings.shuffled:
                count, ledger = self._turning(at), lanes.ledger(lane)
                count = min(count, ledger.start_of(1) // self._unit) if self._keeps_start and ledger.count else count
                wanted = np.where(wanted < count, (wanted + own.own_key % max(count, 1)) % max(count, 1), wanted)
            for found in lanes.find(lane, wanted):
                window = self._windows_of(draw, found.lane)[1](found.window)
                key = key_of(draw.shared_key, found.lane, found.window)
                yield found._replace(intervals=rows[found.intervals]), window, key

    def _pieces(self, at: Position, count: int, parts: Sequence[tuple[np.ndarray, ...]]) -> Contents:
        """From the row, place in it, record, seat, start, length and total of some pieces."""
        rows, places, *rest = map(np.concatenate, zip(*parts))
        if len(parts) > 1:
            order = np.lexsort((places, rows)) if (np.diff(rows) < 0).any() or self._drops else slice(None)
            rest = [each[order] for each in rest]
        ids, seats, starts, lengths, totals = rest
        pieces = Pieces(starts, lengths, totals, offsets_of(np.bincount(rows, minlength=count)))
        return ids, seats + self._settings.draw(at).own_key, pieces

    def records_begun(self, at: Position, origin: int) -> tuple[int, int]:
        """The first positions of the lap that hold every record of the items before `origin`, and about how many other
        records they hold.
        """
        lanes, draw = self.lanes(at), self._draw(at)
        reached, used = [0] * at.lanes, 0.0
        for lane in range(at.lanes if origin else 0):
            count, ledger = -(-origin // at.lanes) * self._unit, lanes.ledger(lane)
            # Near the end of a lap, and after a look, a lane's items may be any.
            if not ledger.covers(count + 1) or self._settings.draw(at) != draw:
                return 1 << 62, 0 if origin >= lanes.total else 1 << 62
            number, bounds = ledger.bounds(count - 1, count)
            window = self._windows_of(draw, lane)[1](number)
            reached[lane], share = self._records_begun(window, count - int(bounds[0]))
            used += window.start + share
        return max(reached) * at.lanes, round(max(reached) * at.lanes - used)

    def _records_begun(self, window: Window, units: int) -> tuple[int, float]:
        return window.stop, (window.stop - window.start) * units / self._size(window)


class Rows(Windowed):
    """Whole sequences, packed."""

    def _lengths(self, ids: np.ndarray) -> tuple[np.ndarray, int]:
        assert self._settings.packing
        return self._facts.lengths(self._settings.packing.names[0], ids), self._settings.packing.size

    def _lay_out(self, ids: np.ndarray, seats: np.ndarray) -> _Laid:
        totals, size = self._lengths(ids)
        rows = PackedRows(lay_out_rows([np.arange(len(ids))], totals.take, size))
        return _Laid(ids, seats, int(rows.region_counts[0]), (rows, totals, size))

    def _count(self, window: Window) -> int:
        if self._settings.streams:  # Lengths cost a reading there.
            return super()._count(window)
        return count_rows(*self._lengths(self._windows.records(window)[0]))

    def contents(self, at: Position, items: np.ndarray) -> Contents:
        parts, shuffled = [], self._settings.shuffled
        for found, window, key in self._found(at, items):
            ids, seats, count, (rows, totals, size) = self._laid(window)
            chosen = permute(found.starts, count, key) if shuffled else found.starts
            members, starts, edges = rows.pieces(chosen, key if shuffled else None)
            owners, own = found.intervals.repeat(np.diff(edges)), totals[members]
            lengths = np.minimum(own - starts, size)
            parts.append((owners, np.arange(len(owners)), ids[members], seats[members], starts, lengths, own))
        return self._pieces(at, len(items), parts)


class Chunks(Windowed):
    """Sequences end to end, cut into full rows."""

    _drops = True

    def __init__(self, settings: Settings, *arguments: Any) -> None:
        super().__init__(settings, *arguments)
        assert settings.packing
        self._packing, self._unit = settings.packing, settings.packing.size
        self._units = None if settings.mix else functools.cache(self._all_tokens)

    def _all_tokens(self) -> int:
        count, name = self._facts.layouts()[0].count, self._packing.names[0]
        runs = (np.arange(start, min(start + _SUMMED, count)) for start in range(0, count, _SUMMED))
        return sum(int(self._facts.lengths(name, ids).sum()) for ids in runs) + count * (self._packing.eos is not None)

    def _lay_out(self, ids: np.ndarray, seats: np.ndarray) -> _Laid:
        totals = self._facts.lengths(self._packing.names[0], ids)
        edges = offsets_of(totals + (self._packing.eos is not None))
        return _Laid(ids, seats, int(edges[-1]), (edges, totals))

    def contents(self, at: Position, items: np.ndarray) -> Contents:
        parts = []
        for found, window, _ in self._found(at, items):
            ids, seats, _, (edges, totals) = self._laid(window)
            intervals, members, low, high = cut(found.starts, found.stops, edges)
            places, starts = (found.places - found.starts)[intervals] + low, low - edges[members]
            rows = found.intervals[intervals]
            parts.append((rows, places, ids[members], seats[members], starts, high - low, totals[members]))
        return self._pieces(at, len(items), parts)

    def _records_begun(self, window: Window, units: int) -> tuple[int, float]:
        count = int(self._laid(window).how[0].searchsorted(units))
        return window.start + count, count


class Batches(Windowed):
    """Token batches. An item is a row of one: the batch's position times `SplitSteps.ROWS`, and the row."""

    def _lay_out(self, ids: np.ndarray, seats: np.ndarray) -> _Laid:
        budget = self._settings.budget
        assert budget
        found = sort_into_buckets([np.arange(len(ids))], lambda name, _: self._facts.lengths(name, ids), budget)
        buckets = Buckets(found, budget.rows_multiple_of, self._settings.shuffled)
        cuts = buckets.cuts()
        return _Laid(ids, seats, len(cuts) - 1, (buckets, cuts))

    @lazy
    def _rows(self) -> Callable[[Window], np.ndarray]:
        """Those of each of a window's batches."""
        return functools.lru_cache(1024)(lambda window: np.diff(self._laid(window).how[1]).astype(np.int32))

    def _count(self, window: Window) -> int:
        return len(self._rows(window))

    def deal(self, at: Position, origin: int) -> int | None:
        return super().deal(at, -(-origin // SplitSteps.ROWS))

    def records_begun(self, at: Position, origin: int) -> tuple[int, int]:
        return super().records_begun(at, -(-origin // SplitSteps.ROWS))

    def steps(self, at: Position, share: Share, upto: int | None = None) -> Steps:
        assert self._settings.budget
        margin = _longest_tail(max(at.lanes, share.world))
        total = self._total(at, share, upto and at.origin // SplitSteps.ROWS + (upto + 1) * share.world + margin)
        tail, multiple = 0 if total is None else self._tail(at, share.world), self._settings.budget.rows_multiple_of
        return SplitSteps(total, tail, at.origin, share, multiple, functools.partial(self._sizes, at))

    def _tail(self, at: Position, world: int) -> int:
        """How many of the last batches may be halved. The others may change places, so it is no more than is needed."""
        total = self.lanes(at).total
        most = min(_longest_tail(world), total)
        if (half := min(most, total // 2)) < most:
            sizes = self._sizes(replace(at, turn=0, twin=0), np.arange(total - half, total))
            return half if sizes.sum() >= half + world else most
        return most

    def _turning(self, at: Position) -> int:
        return (self.lanes(at).total - self._tail(at, at.lanes)) // at.lanes

    def _batches(self, at: Position, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Window, np.ndarray, int]]:
        """Each window's batches among these. At any step, all lanes take one that is about as costly."""
        for found, window, key in self._found(at, positions):
            chosen = found.starts
            if self._settings.shuffled:
                first = self.lanes(at).ledger(found.lane).start_of(found.window)
                chosen = _ranks(self._draw(at).shared_key, first, self._size(window))[chosen]
            yield found.intervals, window, chosen, key

    def _sizes(self, at: Position, positions: np.ndarray) -> np.ndarray:
        sizes = np.empty(len(positions), np.int64)
        for where, window, chosen, _ in self._batches(at, positions):
            sizes[where] = self._rows(window)[chosen]
        return sizes

    def contents(self, at: Position, items: np.ndarray) -> Contents:
        positions, rows = np.divmod(items, SplitSteps.ROWS)
        heads = np.flatnonzero(np.diff(positions, prepend=-1))
        counts = np.diff(heads, append=len(items))
        ids, seats = np.empty((2, len(items)), np.int64)
        for where, window, chosen, key in self._batches(at, positions[heads]):
            laid = self._laid(window)
            (buckets, cuts), own = laid.how, ranges(heads[where], counts[where])[0]
            members = buckets.members(cuts[chosen].repeat(counts[where]) + rows[own], Draw(key, 0, 0, 0, 1))
            ids[own], seats[own] = laid.ids[members], laid.seats[members]
        return ids, seats + self._settings.draw(at).own_key, None


def _longest_tail(world: int) -> int:
    return max(8 * world, 1024) if world > 1 else 0


@functools.lru_cache(_LAID_OUT)
def _ranks(key: int, first: int, count: int) -> np.ndarray:
    return uniform(key, first, count).argsort().argsort()
