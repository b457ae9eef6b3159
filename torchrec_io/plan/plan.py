"""The plan that leads from a dataset's settings and a position to records."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._support.lazy import lazy
from ..columns.packing import Pieces
from .far import FarOrder, Grid, block_bytes, power_of_two
from .first_mixing import FirstMixture
from .items import Items, Records, Sorted
from .mixing import Mixture
from .order import DEFAULT_WINDOW, Access, Layout, Order, Ordering
from .permute import key_of
from .position import Position
from .settings import Facts, Settings
from .steps import Share, Steps, Tail
from .streams import StreamOrder
from .windowed import Batches, Chunks, Rows, Windowed
from .windows import FixedWindows, RunningWindows, Windows

__all__ = ["Plan", "Settings", "Turns", "Work"]

_PLANNED_FIRST, _PLANNED_AT_ONCE, _PLAIN_AT_ONCE = 1 << 8, 1 << 15, 1 << 17  # Records.
_SORTED_AT_ONCE, _IN_A_WINDOW, _CHUNKED_AT_ONCE, _QUICK_TO_COUNT = 1 << 21, 1 << 19, 1 << 15, 1 << 23
_ITEMS_IN_A_WINDOW = 256  # Of a mix or a stream: enough rows or batches that few of them are part empty.
_ENDLESS = 1 << 32
_ROOM = 64
_SMALL = 1 << 20  # Bytes.


class Work(NamedTuple):
    """Some steps of one rank. `bounds` cuts `ids` (or the rows of `pieces`) into steps.

    `seeds` has one number for each id, which differs from place to place and from pass to pass. `fillers` is true for
    a step that only repeats an item to keep the ranks in step.
    """

    start: Position
    steps: np.ndarray
    ids: np.ndarray
    seeds: np.ndarray
    bounds: np.ndarray
    pieces: Pieces | None
    fillers: np.ndarray

    @property
    def edges(self) -> np.ndarray:
        """Cuts `ids` into steps."""
        return self.bounds if self.pieces is None else self.pieces.rows[self.bounds]

    def after(self, i: int) -> Position:
        """The position once step i of these is done."""
        return self.start.moved_to(int(self.steps[i]) + 1)

    def cut(self, steps: Callable[[float], int]) -> Iterator[Work]:
        """Parts in turn. `steps` is given the records of a step, and says how many the next part may have."""
        first, count = 0, len(self.steps)
        while first < count:
            parts = -((first - count) // max(steps(len(self.ids) / count), 1))
            stop = first - (first - count) // parts  # The last is not left much shorter than the others.
            yield self.part(first, stop)
            first = stop

    def part(self, first: int, stop: int) -> Work:
        if stop - first == len(self.steps):
            return self
        bounds, pieces = self.bounds[first : stop + 1], self.pieces
        a, b = bounds[0], bounds[-1]
        if pieces is not None:
            rows = pieces.rows[a : b + 1]
            a, b = rows[0], rows[-1]
            pieces = Pieces(pieces.starts[a:b], pieces.lengths[a:b], pieces.totals[a:b], rows - a)
        steps, fillers = self.steps[first:stop], self.fillers[first:stop]
        return Work(self.start, steps, self.ids[a:b], self.seeds[a:b], bounds - bounds[0], pieces, fillers)


class Turns(NamedTuple):
    """Workers take `size` steps each in turn, which is the DataLoader's own rotation."""

    worker: int = 0
    workers: int = 1
    size: int = 1

    def among(self, steps: int) -> int:
        """How many of the first `steps` are this worker's."""
        rounds, rest = divmod(steps, self.workers * self.size)
        return rounds * self.size + min(max(rest - self.worker * self.size, 0), self.size)


class Plan:
    """`order` tells the size of a lap, of a record and of a window. It is also the order of data that is in place."""

    def __init__(self, settings: Settings, facts: Facts) -> None:
        self.settings, self._facts, self.layouts = settings, facts, facts.layouts()
        self._by_length = bool(settings.budget or settings.packing)
        self._spanning = settings.spanning and not self._by_length
        self._laps = 1 if self._spanning or settings.streams else settings.laps
        window, layout = settings.window_bytes, self.layouts[0]
        self._streams = [
            StreamOrder(stream, window or DEFAULT_WINDOW, key_of(part)) if stream else None
            for part, stream in enumerate(facts.streams())
        ]
        self.mixture = None
        if mix := settings.mix:
            units = facts.mean_lengths(mix.by) if mix.by else [1] * len(self.layouts)
            self.mixture = Mixture(mix, self.layouts, units, self._streams, settings.seed, window, settings.laps)
        if drawn := self.mixture or self._streams[0]:
            count = self.mixture.size if self.mixture and not settings.streams else _ENDLESS
            access = max(part.access for part in self.layouts)
            layout = Layout(np.array([count]), np.array([int(count * drawn.record_size)]), access)
        self.order = Order(layout, settings.shuffled, window)
        self.varies = bool(self.mixture) and self._by_length
        """Whether the number of steps differs from lap to lap."""
        self._far: FarOrder | None = None
        self._items = self._make_items()

    def _make_items(self) -> Items:
        settings, order, layout = self.settings, self.order, self.order.layout
        drawn: Ordering | None = self.mixture or self._streams[0]
        is_chunked, window = bool(settings.packing and settings.packing.joins), settings.window_bytes
        is_sorted = self._by_length and not is_chunked
        if not drawn and is_sorted and not order.by_file and (layout.count <= _SORTED_AT_ONCE or not window):
            return Sorted(settings, self._facts, order)
        if not drawn and window and settings.shuffled:
            if is_sorted:
                window = min(window, int(_IN_A_WINDOW * layout.record_size))
                self._far = FarOrder(layout, window, ramps=layout.access == Access.FROM_THE_START)
            elif order.by_file and layout.access != Access.WHOLE:
                self._far = FarOrder(layout, window)
        ordering, redeals = drawn or self._far or order, order.by_file or (is_sorted and not drawn)
        redeals &= not (self.mixture and self.mixture.has_schedule)
        if not self._by_length:
            return Records(settings, ordering, layout.count, redeals)
        size = min(order.window if order.is_windowed else _IN_A_WINDOW, self._running_window())
        windows: Windows = RunningWindows(ordering, size, self.mixture.bounds if self.mixture else lambda draw: ())
        if self._far and is_sorted:
            windows = FixedWindows(self._far, settings.seed)
        kind = Chunks if is_chunked else Rows if settings.packing else Batches
        return kind(settings, self._facts, windows, redeals, bool(self.mixture and self.mixture.has_schedule))

    def _running_window(self) -> int:
        packing, budget = self.settings.packing, self.settings.budget
        if not self.settings.streams and (not self.mixture or (packing and packing.joins)):
            return _CHUNKED_AT_ONCE if packing and packing.joins else _IN_A_WINDOW
        name, limit = (packing.names[0], packing.size) if packing else budget.limits[0]  # type: ignore[union-attr]
        shares = self.mixture.most if self.mixture else [1]
        mean = sum(each * share for each, share in zip(self._facts.mean_lengths(name), shares)) / sum(shares)
        return min(2 * power_of_two(max(_ITEMS_IN_A_WINDOW * limit / (mean or 1), 512)), _IN_A_WINDOW)

    @lazy
    def _first_edition(self) -> tuple[Order, Items]:
        settings = self.settings
        mix = settings.mix
        mixture = FirstMixture(mix, self.layouts, settings.seed, settings.window_bytes) if mix else None
        order = mixture.order if mixture else self.order
        if self._by_length:
            return order, Sorted(settings, self._facts, order, mixture)
        return order, Records(settings, mixture or order, order.layout.count)

    def items(self, at: Position) -> Items:
        return self._first_edition[1] if at.earlier else self._items

    @property
    def is_by_file(self) -> bool:
        """Whether the first edition shuffles files. States hold it, since local and remote data differ in it."""
        return self.settings.shuffled and not self.settings.streams and self._first_edition[0].by_file

    @property
    def access(self) -> str | None:
        """What the order depends on of how the files are read."""
        if not (self.settings.shuffled or self._by_length) or self.settings.streams:
            return None
        is_windowed = (
            self.settings.window_bytes and sum(part.size for part in self.layouts) > self.settings.window_bytes
        )
        kinds = sorted({layout.access.name.lower() for layout in self.layouts if layout.access and is_windowed})
        return " ".join(kinds) or None

    def grids(self, at: Position, ahead: int) -> list[Grid | None]:
        """For each part, the blocks in which its records are best fetched, if that is not file by file.

        `ahead` is how many bytes are fetched before they are needed, where the order does not decide that.
        """
        layout, draw = self.order.layout, self.settings.draw(at)
        if at.earlier or (self.settings.streams and not self.mixture):
            return [None] * len(self.layouts)
        if self.mixture:
            return self.mixture.grids(draw)
        if self._far:
            return [self._far.grid(at.lanes)]
        if (
            self.settings.shuffled
            or isinstance(self._items, Sorted)
            or layout.access in (Access.IN_PLACE, Access.WHOLE)
        ):
            return [None]
        if layout.size <= ahead and (layout.access == Access.FROM_THE_START or layout.size < _SMALL):
            return [None]
        size = min(block_bytes(layout.access, DEFAULT_WINDOW), ahead // 8) / layout.record_size
        block = power_of_two(min(size, layout.count / at.lanes / 16))
        return [Grid(layout, block, int(layout.access == Access.FROM_THE_START))]

    def is_quick_to_count(self, at: Position, share: Share) -> bool:
        """Whether `left` needs little that the first steps do not."""
        if not isinstance(items := self.items(at), Windowed):
            return not self.varies or self._laps == 1
        is_small = self.order.layout.count <= _QUICK_TO_COUNT or items.lanes(self.rebase(at, share)).is_counted
        return self.settings.streams or (is_small and (not self.varies or self._laps == 1))

    def room(self, start: Position, share: Share) -> int:
        """How many of its first steps every rank is sure to have."""
        at, most = (
            self.rebase(start.beginning(), share),
            _ROOM if isinstance(self.items(start), Windowed) else sys.maxsize,
        )
        count = self.steps(at, share._replace(rank=share.world - 1), _ROOM).count
        return most if count is None else min(count, most)

    def length(self, share: Share, start: Position) -> int | None:
        """The steps of a whole pass on one rank, or None if it has no end."""
        return self.left(start.beginning(), share)

    def left(self, at: Position, share: Share) -> int | None:
        """The steps from `at` to the end of the pass, or None if it has none."""
        at = self.rebase(at, share)
        if self._laps is None or (count := self.steps(at, share).count) is None:
            return None
        laps = range(at.lap + 1, self._laps)
        if self.varies:
            later = sum(self._lap_steps(at, lap, share) for lap in laps)
        else:
            later = len(laps) and len(laps) * self._lap_steps(at, at.lap + 1, share)
        return later + max(count - at.step, 0) * (at.lap < self._laps)

    def rebase(self, at: Position, share: Share) -> Position:
        """The same point of the pass, counted for this rank and world size."""
        owner = share.rank + 1 if share.tail == "uneven" else 0
        if at.world == share.world:
            if at.owner in (0, owner) or at.origin or self._laps == 1:
                return at if at.owner == owner else replace(at, owner=owner)
            return replace(self._in_step_with(at, share), owner=owner)
        if not at.step and not at.origin:
            return replace(at, lanes=share.world, world=share.world, owner=owner)
        if self.settings.streams:
            raise ValueError(
                f"the state of a stream resumes only on as many ranks as saved it, {at.world}, and there are now "
                f"{share.world}. With an index in place of stream(), a state resumes on any number."
            )
        at = self.settled(at, share.tail)
        origin, deals = self.items(at).deal(at, at.origin), at.deals
        if origin is not None:
            deals = f"{deals} {origin}:{share.world}".strip()
        return replace(at, world=share.world, owner=owner, deals=deals)

    def settled(self, at: Position, tail: Tail) -> Position:
        """The same point, told by the items that are used up instead of by steps."""
        if at.lead:
            raise ValueError(
                f"the state was saved among the first {at.skip + at.lead} steps, which earlier looks at the data had "
                f"reordered, so it resumes only on {at.world} ranks. Use a later state, or set_epoch({at.epoch + 1})."
            )
        items, origin = self.items(at), self.steps(at, Share(0, at.world, tail), at.step + 1).used(at.step)
        if isinstance(items, Records) and items.lap_of(at, origin)[0] > items.lap_of(at, at.origin)[0]:
            at = replace(at, lanes=at.world, deals="")
        return replace(at, origin=origin, step=0)

    def _in_step_with(self, at: Position, share: Share) -> Position:
        """Where this rank is after as many steps as the position's owner has taken. Their laps differ in length."""
        other, lap = share._replace(rank=at.owner - 1), 0
        if not self.varies:
            steps, own = at.lap * self._lap_steps(at, 0, other) + at.step, self._lap_steps(at, 0, share)
            return replace(at, lap=steps // own, step=steps % own) if own else at
        steps = at.step + sum(self._lap_steps(at, lap, other) for lap in range(at.lap))
        while 0 < (own := self._lap_steps(at, lap, share)) <= steps:
            lap, steps = lap + 1, steps - own
        return replace(at, lap=lap, step=steps)

    def _lap_steps(self, at: Position, lap: int, share: Share) -> int:
        return self.steps(replace(at.beginning(), lap=lap, lanes=share.world, world=share.world), share).count or 0

    def steps(self, at: Position, share: Share, upto: int | None = None) -> Steps:
        """If the lap goes on well past step `upto`, it may be given as one without an end."""
        return self.items(at).steps(at, share, upto and max(upto, at.skip + at.lead))

    def advanced(self, at: Position, share: Share, count: int) -> tuple[Position, int | None]:
        """The position after `count` more steps and, if the pass ends by then, how many of those it did not have."""
        at = self.rebase(at, share)
        while True:
            steps = self.steps(at, share, at.step + count + 1).count
            if steps is None or at.step + count < steps:
                return at.moved_to(at.step + count), None
            count -= (left := max(steps - at.step, 0))
            if (self._laps is not None and at.lap + 1 >= self._laps) or self._is_empty(at, steps):
                return at.moved_to(at.step + left), count
            at = at.next_lap(share.world, left)

    def _is_empty(self, at: Position, steps: int | None) -> bool:
        return (
            steps == 0
            and not at.origin
            and not (self.mixture and at.lap <= self.mixture.passed(self.settings.draw(at))[0] and at.carried)
        )

    def walk(self, at: Position, share: Share, turns: Turns) -> Iterator[Work]:
        """One worker's steps from `at` to the end of the pass, many at a time."""
        at = self.rebase(at, share)
        marked = self._marked(at, share)
        for name, found in marked.items():
            found.resume([mark for own, *mark in json.loads(at.marks or "[]") if own == name])
        most = _PLANNED_AT_ONCE if self._by_length or self.settings.streams else _PLAIN_AT_ONCE
        most = min(most, 64 * self.order.layout.count)
        if self.order.is_windowed and self.order.layout.access:
            most = min(most, max(self.order.window // 4 // turns.workers, 16))
        records, per_step = (
            min(_PLANNED_FIRST, most),
            float(_PLANNED_FIRST if self._by_length else self.settings.batch_size or 1),
        )
        while self._laps is None or at.lap < self._laps:
            first, steps = at.step, None
            while True:
                stop = first + max(int(records / per_step), 1) * turns.workers
                steps = self.steps(at, share, stop) if steps is None or steps.count is None else steps
                if steps.count is not None and first >= (stop := min(stop, steps.count)):
                    break
                if records == _PLAIN_AT_ONCE and steps.count is not None and steps.count - stop < (stop - first) // 4:
                    stop = steps.count
                numbers, first = np.arange(first, stop), stop
                numbers = numbers[(at.taken + numbers - at.step) // turns.size % turns.workers == turns.worker]
                if len(numbers):
                    marks = [[name, *found.mark] for name, found in marked.items() if any(found.mark)]
                    start = replace(at, marks=json.dumps(marks, separators=(",", ":"))) if marks else at
                    yield (work := self._work(start, share, steps, numbers))
                    records, per_step = min(16 * records, most), len(work.ids) / len(numbers)
            if self._is_empty(at, steps.count):
                return
            at = at.next_lap(share.world, max(steps.count - at.step, 0))

    def work_at(self, at: Position, share: Share) -> Work:
        """The next step alone."""
        return self._work(at, share, self.steps(at, share, at.step + 1), np.array([at.step]))

    def without_loans(self, work: Work, share: Share, most: int) -> np.ndarray:
        """The records of some steps, less those of other lanes that end this one, if those are at most so many."""
        items, at = self.items(work.start), work.start
        if not isinstance(items, Windowed) or at.origin or not (lanes := items.lanes(at)).is_counted:
            return work.ids
        size = self.settings.batch_size or 1
        own = min(lanes.items_of(share.rank), lanes.total // lanes.count) // size - bool(self.settings.budget)
        is_few = (lanes.total / lanes.count / size + 1 - own) * len(work.ids) / len(work.steps) <= most
        return work.ids[: work.edges[work.steps.searchsorted(own)]] if is_few else work.ids

    def _marked(self, at: Position, share: Share) -> dict[str, Any]:
        """What has a `mark` and can `resume` from one, by a name that no other rank has."""
        draw, items = self.settings.draw(at), self.items(at)
        found: dict[str, Any] = {
            f"{share.rank}/{part}": stream.lane(draw, share.rank) for part, stream in enumerate(self._streams) if stream
        }
        if found and isinstance(items, Windowed):
            found[f"{share.rank}"] = items.lanes(at).ledger(share.rank)
        return found

    def _work(self, at: Position, share: Share, steps: Steps, numbers: np.ndarray) -> Work:
        chosen = at.reordered(numbers, steps.count)
        fillers = chosen == (steps.count or 0) - 1 if share.rank >= share.world - steps.repeated else chosen < 0
        items, bounds = steps.take(chosen)
        ids, seeds, pieces = self.items(at).contents(at, items)
        return Work(at, numbers, ids, seeds, bounds, pieces, fillers)
