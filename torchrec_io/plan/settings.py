"""What a plan is made from: a dataset's settings, and facts about its data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from ..columns.packing import Packing
from .buckets import TokenBudget
from .mixing import Mix
from .order import DEFAULT_WINDOW, Draw, Layout
from .permute import key_of
from .position import Position
from .streams import Stream


@dataclass(frozen=True)
class Settings:
    """Everything that decides which records make up which step.

    Attributes:
        seed: that of the last `shuffle` or `mix`, or 0 if it was given none.
        seeds: every seed that was given, anywhere in the chain.
        spanning: batches run on from one lap into the next, as when `repeat` comes before `batch`.
        streams: some of the data has no index, so the pass is one lap without an end.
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
    streams: bool = False

    @property
    def first_run(self) -> int:
        """`Position.run` for a chain with seeds, through which the others count beside `seed`."""
        return 0 if self.seeds in ((), (self.seed,)) else key_of("seeds", self.seeds) >> 14

    def draw(self, at: Position) -> Draw:
        return Draw(self.seed, at.epoch, at.turn, at.lap, at.lanes, at.run, at.twin, at.carried)


class Facts(Protocol):
    """What a plan asks about the data."""

    def layouts(self) -> Sequence[Layout]:
        """The layout of the data, or of each part of a mix."""

    def lengths(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The length of a feature in these records, as it will count in a batch or a row."""

    def remember(self, key: Any, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """The result of `compute`, which need not run again."""
        return dict(compute())

    def mean_lengths(self, name: str) -> Sequence[float]:
        """The mean length of a feature in each part."""
        firsts = np.cumsum([0, *(layout.count for layout in self.layouts())])
        return [float(self.lengths(name, np.arange(a, b)).sum() / max(b - a, 1)) for a, b in pairwise(firsts)]

    def streams(self) -> Sequence[Stream | None]:
        """The files of each part that has no index."""
        return [None] * len(self.layouts())
