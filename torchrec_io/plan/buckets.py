"""Token batches.

Records are sorted into buckets of nearly equal cost, and the sorted list is cut into batches once. An epoch only swaps
records within their bucket and reorders the steps, so their number never changes. The batches of one step are
neighbours in the list, so all ranks have about the same work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..columns.column import offsets_of, owner
from .order import Access, Draw, Layout, Order
from .permute import permute_within
from .steps import split_batches

_BUCKET_RATIO = 1.03


@dataclass(frozen=True)
class TokenBudget:
    """The most tokens, padding included, of each feature in a batch; row counts are multiples where they can be."""

    limits: tuple[tuple[str, int], ...]
    rows_multiple_of: int = 1


def sort_into_buckets(
    regions: Iterable[np.ndarray], lengths: Callable[[str, np.ndarray], np.ndarray], budget: TokenBudget
) -> dict[str, np.ndarray]:
    """Sort each region's records, costliest first. Gives them with each bucket's size, row limit and region."""
    found: dict[str, list[np.ndarray]] = {"members": [], "sizes": [], "rows": [], "regions": []}
    for region, members in enumerate(regions):
        each = [_graded(lengths(name, members), limit) for name, limit in budget.limits]
        buckets, rows = functools.reduce(lambda a, b: (np.maximum(a[0], b[0]), np.minimum(a[1], b[1])), each)
        order = np.argsort(-buckets, kind="stable")
        starts = np.flatnonzero(np.diff(buckets[order], prepend=-1))
        found["members"].append(members[order])
        found["sizes"].append(np.diff(starts, append=len(members)))
        found["rows"].append(np.minimum.reduceat(rows[order], starts).clip(1) if len(starts) else starts)
        found["regions"].append(np.full(len(starts), region))
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _graded(tokens: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Each record's bucket, and how many like it fit in a batch. Stored numbers come as floats."""
    if tokens.dtype.kind == "i" and (most := int(tokens.max(initial=0))) < len(tokens) // 2:
        buckets, rows = _graded(np.arange(most + 1), limit)
        return buckets.take(tokens), rows.take(tokens)
    tokens = np.where(tokens > 0, tokens, 1)
    return _GRADES.searchsorted(tokens / limit).astype(np.int16), (limit // tokens).clip(max=1 << 53).astype(np.int64)


# Products round the same on every machine, which logarithms do not.
_GRADES = np.cumprod(np.full(1000, 1 / _BUCKET_RATIO))[::-1].copy()


class Buckets:
    def __init__(self, arrays: Mapping[str, np.ndarray], multiple: int, shuffled: bool) -> None:
        self._members, self._rows, self._regions = arrays["members"], arrays["rows"], arrays["regions"]
        self._bounds = offsets_of(arrays["sizes"])
        self._multiple, self._shuffled = multiple, shuffled
        self._cuts: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def members(self, places: np.ndarray, draw: Draw) -> np.ndarray:
        """The records at these places of the sorted list."""
        return self._members[permute_within(places, self._bounds, draw.shared_key) if self._shuffled else places]

    def cuts(self) -> np.ndarray:
        """The start of every batch in the sorted list, and the end of the last."""
        return np.append(self._cut(0, 1.0), self._bounds[-1])

    def batches(self, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        """The start and size of every batch of the lap, in order."""
        lanes = draw.lanes
        if lanes not in self._cuts:
            self._cuts[lanes] = self._even_cuts(lanes)
        starts, sizes = self._cuts[lanes]
        steps = len(starts) // lanes
        if not self._shuffled or not steps:
            return starts, sizes
        counts = np.bincount(self._regions[owner(self._bounds, starts[: steps * lanes : lanes])])
        by_region = Order(Layout(counts, np.full(len(counts), steps), Access.WHOLE), True, steps)
        order = by_region.ids(np.arange(steps), draw._replace(lanes=1))
        order = np.append(order[:, None] * lanes + np.arange(lanes), np.arange(steps * lanes, len(starts)))
        return starts[order], sizes[order]

    def _even_cuts(self, lanes: int) -> tuple[np.ndarray, np.ndarray]:
        """Cut the list, then cut its last two steps again under the lowest budget that needs no further step."""
        starts = self._cut(0, 1.0)
        if lanes > 1 and len(starts):
            steps = -(-len(starts) // lanes)
            kept = max(steps - 2, 0) * lanes
            low, high = 0.0, 1.0
            for _ in range(16):
                middle = (low + high) / 2
                fits = kept + len(self._cut(starts[kept], middle)) <= steps * lanes
                low, high = (low, middle) if fits else (middle, high)
            starts = np.append(starts[:kept], self._cut(starts[kept], high))
        return split_batches(starts, np.diff(starts, append=self._bounds[-1]), lanes, self._multiple)

    def _cut(self, at: int, scale: float) -> np.ndarray:
        """The starts of batches from `at` on. A batch may run on into cheaper buckets, but not into the next region."""
        starts = [np.empty(0, np.int64)]
        first = int(owner(self._bounds, at))
        for bucket in range(first, len(self._rows)):
            if bucket > first and self._regions[bucket] != self._regions[bucket - 1]:
                at = int(self._bounds[bucket])
            limit = int(self._rows[bucket])
            rows = max(int(limit * scale), 1)
            if limit >= self._multiple:
                rows = max(rows - rows % self._multiple, self._multiple)
            starts.append(np.arange(at, self._bounds[bucket + 1], rows))
            at += len(starts[-1]) * rows
        return np.concatenate(starts)
