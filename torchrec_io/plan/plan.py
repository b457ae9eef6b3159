"""A dataset's settings, and the plan that leads from them and a position to records."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..columns.packing import Packing, Pieces
from .buckets import Buckets, TokenBudget, sort_into_buckets
from .mixing import Mix, Mixture
from .order import DEFAULT_WINDOW, Draw, Layout, Order, groups
from .packing import PackedRows, lay_out_rows
from .permute import key_of
from .position import Position
from .steps import FixedSteps, ListedSteps, Share, Steps

_PLANNED_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Settings:
    """Everything that decides which records make up which step.

    Attributes:
        seed: that of the last `shuffle` or `mix`, or 0 if it was given none.
        seeds: every seed that was given, anywhere in the chain.
        spanning: batches run on from one lap into the next, as when `repeat` comes before `batch`.
    """

    shuffled: bool = False
    seed: int = 0
    window_bytes: int | None = DEFAULT_WINDOW
    mix: Mix | None = None
    packing: Packing | None = None
    batch_size: int | None = None
    drop_last: bool = False
    budget: TokenBudget | None = None
    laps: int | None = 1
    spanning: bool = False
    seeds: tuple[int, ...] = ()

    @property
    def first_run(self) -> int:
        """`Position.run` for a chain with seeds, through which the others count beside `seed`."""
        return 0 if self.seeds in ((), (self.seed,)) else key_of("seeds", self.seeds) >> 14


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
        """Parts in turn. `steps` is given the records of a step, and says how many steps the next part has."""
        first, count = 0, len(self.steps)
        while first < count:
            stop = min(first + max(steps(len(self.ids) / count), 1), count)
            yield self.part(first, stop)
            first = stop

    def part(self, first: int, stop: int) -> Work:
        bounds, pieces = self.bounds[first : stop + 1], self.pieces
        a, b = bounds[0], bounds[-1]
        if pieces is not None:
            rows = pieces.rows[a : b + 1]
            a, b = rows[0], rows[-1]
            pieces = Pieces(pieces.starts[a:b], pieces.lengths[a:b], pieces.totals[a:b], rows - a)
        steps, fillers = self.steps[first:stop], self.fillers[first:stop]
        return Work(self.start, steps, self.ids[a:b], self.seeds[a:b], bounds - bounds[0], pieces, fillers)


class Facts(Protocol):
    """What a plan asks about the data."""

    def layouts(self) -> Sequence[Layout]:
        """The layout of the data, or of each part of a mix."""

    def lengths(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The length of a feature in these records, as it will count in a batch or a row."""

    def remember(self, key: Any, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """The result of `compute`, which need not run again."""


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
    def __init__(self, settings: Settings, facts: Facts) -> None:
        self.settings, self._facts = settings, facts
        layouts = facts.layouts()
        self._mixture = settings.mix and Mixture(settings.mix, layouts, settings.seed, settings.window_bytes)
        layout = self._mixture.layout if self._mixture else layouts[0]
        self.order = Order(layout, settings.shuffled, settings.window_bytes)
        self._by_length = bool(settings.budget or settings.packing)
        self._spanning = settings.spanning and not self._by_length
        self._laps = 1 if self._spanning else settings.laps
        self.varies = bool(self._mixture) and self._by_length
        """Whether the number of steps differs from lap to lap."""
        self._template: tuple[Any, Any] = (None, None)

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
            later = len(laps) and len(laps) * self._lap_steps(at, 0, share)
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
        if at.lead:
            raise ValueError(
                f"the state was saved among the first {at.skip + at.lead} steps, which earlier looks at the data had "
                f"reordered, so it resumes only on {at.world} ranks. Use a later state, or set_epoch({at.epoch + 1})."
            )
        origin, lanes = self.steps(at, Share(0, at.world, share.tail)).used(at.step), at.lanes
        if self._spanning and origin // self.order.layout.count > at.origin // self.order.layout.count:
            lanes = at.world
        return replace(at, lanes=lanes, world=share.world, origin=origin, step=0, owner=owner)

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

    def steps(self, at: Position, share: Share) -> Steps:
        settings, draw = self.settings, self._draw(at)
        if settings.budget:
            return ListedSteps(*self._buckets(draw).batches(draw), at.origin, share, settings.budget.rows_multiple_of)
        total: int | None = int(self._rows(draw).region_counts.sum()) if settings.packing else self.order.layout.count
        if self._spanning and total:
            total = None if settings.laps is None else total * settings.laps
        return FixedSteps(total, at.origin, share, settings.batch_size or 1, settings.drop_last)

    def walk(self, at: Position, share: Share, turns: Turns) -> Iterator[Work]:
        """One worker's steps from `at` to the end of the pass, many at a time."""
        at = self.rebase(at, share)
        while self._laps is None or at.lap < self._laps:
            steps = self.steps(at, share)
            if steps.count == 0 and not at.origin:
                return
            per_step = len(steps.take(np.zeros(1, np.int64))[0]) if steps.count != 0 else 1
            stride = max(min(_PLANNED_AT_ONCE, 64 * self.order.layout.count) // per_step, 1) * turns.workers
            for first in itertools.count(at.step, stride):
                if steps.count is not None and first >= steps.count:
                    break
                numbers = np.arange(first, first + stride if steps.count is None else min(first + stride, steps.count))
                numbers = numbers[(at.taken + numbers - at.step) // turns.size % turns.workers == turns.worker]
                if len(numbers):
                    yield self._work(at, share, steps, numbers)
            taken = at.taken + max((steps.count or 0) - at.step, 0)
            at = replace(at, lap=at.lap + 1, lanes=share.world, origin=0, step=0, taken=taken, skip=0, lead=0)

    def _work(self, at: Position, share: Share, steps: Steps, numbers: np.ndarray) -> Work:
        chosen = at.reordered(numbers, steps.count)
        fillers = chosen == (steps.count or 0) - 1 if share.rank >= share.world - steps.repeated else chosen < 0
        items, bounds = steps.take(chosen)
        ids, seeds, pieces = self._contents(at, items)
        return Work(at, numbers, ids, seeds, bounds, pieces, fillers)

    def _contents(self, at: Position, items: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pieces | None]:
        """The records of some items of the lap, their seeds, and how they are packed."""
        settings, draw = self.settings, self._draw(at)
        if self._spanning:
            ids, seeds = np.empty((2, len(items)), np.int64)
            laps, positions = np.divmod(items, self.order.layout.count)
            for lap, where in groups(laps):
                draw = draw._replace(
                    lap=lap, lanes=at.lanes if lap == at.origin // self.order.layout.count else at.world
                )
                seats = self.order.ids(positions[where], draw)
                ids[where], seeds[where] = self._records(seats, draw), seats + draw.own_key
            return ids, seeds, None
        if settings.packing:
            rows = self._rows(draw)
            counts = rows.region_counts
            order = Order(Layout(counts, np.full(len(counts), counts.max()), True), settings.shuffled, counts.max())
            seats, starts, edges = rows.pieces(order.ids(items, draw), draw.shared_key if settings.shuffled else None)
            ids = self._records(seats, draw)
            totals = self._facts.lengths(settings.packing.names[0], ids)
            lengths = np.minimum(totals - starts, settings.packing.size)
            return ids, seats + draw.own_key, Pieces(starts, lengths, totals, edges)
        seats = self._buckets(draw).members(items, draw) if settings.budget else self.order.ids(items, draw)
        return self._records(seats, draw), seats + draw.own_key, None

    def _draw(self, at: Position) -> Draw:
        return Draw(self.settings.seed, at.epoch, at.turn, at.lap, at.lanes, at.run, at.twin)

    def _records(self, seats: np.ndarray, draw: Draw) -> np.ndarray:
        if not self._mixture:
            return seats
        # Which records are drawn decides the count of steps here, so it must not depend on a rank's own turn.
        return self._mixture.records(seats, draw.agreed if self._by_length else draw)

    def _regions(self) -> Iterator[np.ndarray]:
        """The seats in parts that can each be read together."""
        for first, stop in itertools.pairwise(self.order.regions().tolist()):
            seats = np.arange(first, stop)
            scattered = self.settings.shuffled and self.order.is_windowed
            yield np.sort(self.order.spread(seats, self.settings.seed)) if scattered else seats

    def _templated(self, draw: Draw, compute: Callable[[], Any], wrap: Callable[[Any], Any]) -> Any:
        """The buckets or rows of a lap. They are the same for every lap unless a mix draws its records."""
        key = (draw.shared_key, draw.lanes == 1) if self._mixture else "fixed"
        known, template = self._template
        if known != key:
            template = wrap(compute() if self._mixture else self._facts.remember("template", compute))
            self._template = key, template
        return template

    def _buckets(self, draw: Draw) -> Buckets:
        budget = self.settings.budget
        assert budget

        def lengths(name: str, seats: np.ndarray) -> np.ndarray:
            return self._facts.lengths(name, self._records(seats, draw))

        return self._templated(
            draw,
            lambda: sort_into_buckets(self._regions(), lengths, budget),
            lambda arrays: Buckets(arrays, budget.rows_multiple_of, self.settings.shuffled),
        )

    def _rows(self, draw: Draw) -> PackedRows:
        packing = self.settings.packing
        assert packing

        def lengths(seats: np.ndarray) -> np.ndarray:
            return self._facts.lengths(packing.names[0], self._records(seats, draw))

        return self._templated(draw, lambda: lay_out_rows(self._regions(), lengths, packing.size), PackedRows)
