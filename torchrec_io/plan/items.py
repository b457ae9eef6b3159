"""What the items of a lap are: records, or else packed rows and token batches that are laid out all at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from ..columns.packing import Pieces
from .buckets import Buckets, sort_into_buckets
from .far import redealt
from .first_mixing import FirstMixture
from .mixing import Mixture
from .order import Access, Draw, Layout, Order, Ordering, groups
from .packing import PackedRows, lay_out_rows
from .position import Position
from .settings import Facts, Settings
from .steps import FixedSteps, ListedSteps, Share, Steps

Contents = tuple[np.ndarray, np.ndarray, Pieces | None]
"""Records, their seeds, and how they are packed."""


class Items(Protocol):
    def steps(self, at: Position, share: Share, upto: int | None = None) -> Steps:
        """If the lap goes on well past step `upto`, it may be given as one without an end."""

    def contents(self, at: Position, items: np.ndarray) -> Contents: ...

    def deal(self, at: Position, origin: int) -> int | None:
        """The position from which the lap is dealt anew when the world size changes at `origin`, if it is."""


class Records:
    """`size` is the positions of a whole lap. With `redeals`, a rank reads few lanes on any world size."""

    def __init__(self, settings: Settings, ordering: Ordering, size: int, redeals: bool = False) -> None:
        self._settings, self._ordering, self._size, self._redeals = settings, ordering, size, redeals
        self._spans = settings.spanning and not settings.streams

    def _passed(self, draw: Draw) -> int:
        lap, position = self._ordering.passed(draw) if isinstance(self._ordering, Mixture) else (0, 0)
        return lap * self._size + position

    def steps(self, at: Position, share: Share, upto: int | None = None) -> Steps:
        settings, draw = self._settings, self._settings.draw(at)
        total = self._ordering.count(draw)
        if self._spans and self._size:
            total = None if settings.laps is None else max(self._size * settings.laps - self._passed(draw), 0)
        return FixedSteps(total, at.origin, share, settings.batch_size or 1, settings.drop_last)

    def lap_of(self, at: Position, origin: int) -> tuple[int, int]:
        """The lap in which a position of the pass lies, and the position in that."""
        if not self._spans or not self._size:
            return at.lap, origin
        passed = self._passed(self._settings.draw(at))
        lap, position = divmod(origin + passed, self._size)
        return lap, min(position, origin)

    def deal(self, at: Position, origin: int) -> int | None:
        return self.lap_of(at, origin)[1] if self._redeals else None

    def contents(self, at: Position, items: np.ndarray) -> Contents:
        draw = self._settings.draw(at)
        if not self._spans:
            return *self._records(items, draw, at.deals), None
        ids, seeds = np.empty((2, len(items)), np.int64)
        laps, positions = np.divmod(items + self._passed(draw), self._size)
        for lap, where in groups(laps):
            is_begun = lap == self.lap_of(at, at.origin)[0]
            own = draw._replace(lap=lap, lanes=at.lanes if is_begun else at.world)
            places = np.minimum(positions[where], items[where])
            ids[where], seeds[where] = self._records(places, own, at.deals * is_begun)
        return ids, seeds, None

    def _records(self, positions: np.ndarray, draw: Draw, deals: str) -> tuple[np.ndarray, np.ndarray]:
        ids, seats = self._ordering.records(redealt(positions, self._size, draw.lanes, deals), draw)
        return ids, seats + draw.own_key


class Sorted:
    """All ranks work through the same region of the data at a time."""

    def __init__(self, settings: Settings, facts: Facts, order: Order, mixture: FirstMixture | None = None) -> None:
        self._settings, self._facts, self._order, self._mixture = settings, facts, order, mixture
        self._template: tuple[Any, Any] = (None, None)

    def steps(self, at: Position, share: Share, upto: int | None = None) -> Steps:
        settings, draw = self._settings, self._settings.draw(at)
        if settings.budget:
            return ListedSteps(*self._buckets(draw).batches(draw), at.origin, share, settings.budget.rows_multiple_of)
        total = int(self._rows(draw).region_counts.sum())
        return FixedSteps(total, at.origin, share, settings.batch_size or 1, settings.drop_last)

    def deal(self, at: Position, origin: int) -> None:
        return None

    def contents(self, at: Position, items: np.ndarray) -> Contents:
        settings, draw = self._settings, self._settings.draw(at)
        if not settings.packing:
            seats = self._buckets(draw).members(items, draw)
            return self._records(seats, draw), seats + draw.own_key, None
        rows = self._rows(draw)
        counts = rows.region_counts
        order = Order(Layout(counts, np.full(len(counts), counts.max()), Access.WHOLE), settings.shuffled, counts.max())
        seats, starts, edges = rows.pieces(order.ids(items, draw), draw.shared_key if settings.shuffled else None)
        ids = self._records(seats, draw)
        totals = self._facts.lengths(settings.packing.names[0], ids)
        lengths = np.minimum(totals - starts, settings.packing.size)
        return ids, seats + draw.own_key, Pieces(starts, lengths, totals, edges)

    def _records(self, seats: np.ndarray, draw: Draw) -> np.ndarray:
        # Which records are drawn decides the count of steps, so it must not depend on a rank's own turn.
        return self._mixture.seated(seats, draw.agreed) if self._mixture else seats

    def _regions(self) -> Iterator[np.ndarray]:
        """The seats in parts that can each be read together."""
        for first, stop in itertools.pairwise(self._order.regions().tolist()):
            seats = np.arange(first, stop)
            scattered = self._settings.shuffled and self._order.is_windowed
            yield np.sort(self._order.spread(seats, self._settings.seed)) if scattered else seats

    def _templated(self, draw: Draw, compute: Callable[[], Any], wrap: Callable[[Any], Any]) -> Any:
        """The buckets or rows of a lap. They are the same for every lap unless a mix draws its records."""
        key = (draw.shared_key, draw.lanes == 1) if self._mixture else "fixed"
        known, template = self._template
        if known != key:
            template = wrap(compute() if self._mixture else self._facts.remember("template", compute))
            self._template = key, template
        return template

    def _buckets(self, draw: Draw) -> Buckets:
        budget = self._settings.budget
        assert budget

        def lengths(name: str, seats: np.ndarray) -> np.ndarray:
            return self._facts.lengths(name, self._records(seats, draw))

        return self._templated(
            draw,
            lambda: sort_into_buckets(self._regions(), lengths, budget),
            lambda arrays: Buckets(arrays, budget.rows_multiple_of, self._settings.shuffled),
        )

    def _rows(self, draw: Draw) -> PackedRows:
        packing = self._settings.packing
        assert packing

        def lengths(seats: np.ndarray) -> np.ndarray:
            return self._facts.lengths(packing.names[0], self._records(seats, draw))

        return self._templated(draw, lambda: lay_out_rows(self._regions(), lengths, packing.size), PackedRows)
