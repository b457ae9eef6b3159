"""Cutting a lap into steps, so that every rank takes the same number of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import numpy as np

from ..columns.column import ranges

Tail = Literal["repeat", "mask", "drop", "uneven"]
TAILS = ("repeat", "mask", "drop", "uneven")
_FILLED = ("repeat", "mask")


class Share(NamedTuple):
    """One rank's place among all, and what to do when the ranks cannot be evened out."""

    rank: int = 0
    world: int = 1
    tail: Tail = "repeat"


class Steps(Protocol):
    """One rank's steps over what is left of a lap after its first `origin` items."""

    count: int | None
    """None if there is no end."""
    repeated: int
    """How many items all ranks together take twice. Each is the last step of one of the last ranks."""

    def take(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The items of these steps end to end, and the offset of each step among them."""

    def used(self, step: int) -> int:
        """How many items of the lap all ranks together have had before this step."""


class FixedSteps:
    """Steps of `size` positions. Rank `r` of `W` takes positions `r`, `r + W` and so on.

    Nine records on two ranks in batches of four: rank 0 has five and rank 1 four, so both cut their last full batch.

        rank 0: [0 2] [4 6 8]
        rank 1: [1 3] [5 7]
    """

    def __init__(self, total: int | None, origin: int, share: Share, size: int, drop_last: bool) -> None:
        self._total, self._origin, self._share, self._size = total, origin, share, size
        self._shortened = self.repeated = 0
        self.count: int | None = None
        if total is None:
            return
        least, extra = divmod(total - origin, share.world)
        self._own = least + (share.rank < extra)
        steps = -(-(least + (extra > 0)) // size)
        if drop_last:
            self._own = least - least % size
        elif least >= steps:
            self._shortened = size - size // 2 if extra and least % size == 0 else 0
        elif share.tail in _FILLED:
            self._own, self.repeated = least + 1, share.world - extra
        elif share.tail == "drop":
            self._own = least
        self.count = steps if self._shortened else -(-self._own // size)

    def _starts(self, steps: np.ndarray) -> np.ndarray:
        starts = steps * self._size
        if self.count is None:
            return starts
        return np.where(steps >= self.count, self._own, starts - self._shortened * (steps == self.count - 1))

    def take(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self._starts(steps)
        items, bounds = ranges(starts, self._starts(steps + 1) - starts)
        positions = items * self._share.world + self._share.rank
        if self.repeated and self._total:
            positions %= self._total - self._origin
        return positions + self._origin, bounds

    def used(self, step: int) -> int:
        if self._total is not None and self.count is not None and step >= self.count:
            return self._total
        return self._origin + int(self._starts(np.array(step))) * self._share.world


class ListedSteps:
    """Steps from a list of batches, each a range of items. Rank `r` of `W` takes batches `r`, `r + W` and so on."""

    def __init__(self, starts: np.ndarray, sizes: np.ndarray, origin: int, share: Share, multiple: int) -> None:
        self._origin, self._share = origin, share
        left = np.minimum(sizes, np.cumsum(sizes) - origin)
        starts, sizes = (starts + sizes - left)[left > 0], left[left > 0]
        self._starts, self._sizes = split_batches(starts, sizes, share.world, multiple)
        least, extra = divmod(len(self._sizes), share.world)
        self.repeated = share.world - extra if extra and share.tail in _FILLED else 0
        self.count: int | None = least + (self.repeated > 0 or (share.tail == "uneven" and share.rank < extra))

    def take(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ranges(*self.batches(steps))

    def batches(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and size of each."""
        batches = steps * self._share.world + self._share.rank
        spare = batches >= len(self._sizes)
        batches %= len(self._sizes)
        return self._starts[batches], np.where(spare, 1, self._sizes[batches])

    def used(self, step: int) -> int:
        return self._origin + int(self._sizes[: step * self._share.world].sum())


class SplitSteps:
    """Steps of one batch each, of which `sizes` tells the rows. Only the last `tail` are listed, to be evened out.

    An item is a batch's position times `ROWS`, and a row of it.
    """

    ROWS = 1 << 22

    def __init__(
        self,
        total: int | None,
        tail: int,
        origin: int,
        share: Share,
        multiple: int,
        sizes: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._total, self._origin, self._share, self._sizes = total, origin, share, sizes
        self._first, self._regular, self.repeated = origin // self.ROWS, 1 << 62, 0
        self.count: int | None = None
        if total is not None:
            self._regular = max(total - self._first - tail, 0) // share.world
            last = self._batches(np.arange(self._first + self._regular * share.world, total))
            self._last = ListedSteps(*last, 0, share, multiple)
            self.count, self.repeated = self._regular + (self._last.count or 0), self._last.repeated

    def _batches(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.maximum(positions * self.ROWS, self._origin)
        return starts, self._sizes(positions) - starts % self.ROWS

    def take(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, sizes = np.empty((2, len(steps)), np.int64)
        early = steps < self._regular
        starts[early], sizes[early] = self._batches(self._first + steps[early] * self._share.world + self._share.rank)
        if not early.all():
            starts[~early], sizes[~early] = self._last.batches(steps[~early] - self._regular)
        return ranges(starts, sizes)

    def used(self, step: int) -> int:
        if self._total is None or step <= self._regular:
            return max((self._first + step * self._share.world) * self.ROWS, self._origin)
        starts = self._last._starts[(step - self._regular) * self._share.world :]
        return int(starts[0]) if len(starts) else self._total * self.ROWS


def split_batches(starts: np.ndarray, sizes: np.ndarray, world: int, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Halve the last batches until `world` divides their count. If there are too few items for that, halve none."""
    wanted = -len(sizes) % world
    if len(sizes) + wanted > sizes.sum():
        return starts, sizes
    while wanted:
        roomy = sizes >= 2 * multiple
        chosen = np.flatnonzero(roomy if roomy.any() else sizes > 1)[-wanted:]
        halves = sizes[chosen] // 2
        halves -= halves % multiple * roomy[chosen]
        starts = np.insert(starts, chosen + 1, starts[chosen] + halves)
        sizes = np.insert(sizes, chosen + 1, sizes[chosen] - halves)
        sizes[chosen + np.arange(len(chosen))] = halves
        wanted -= len(chosen)
    return starts, sizes
