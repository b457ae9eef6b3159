"""How the first edition of the order mixes datasets. Only a pass that was saved in it still runs this way.

A lap has a fixed number of seats for each part. Where a part has more records than seats, each seat owns a run of them
and takes the next one on each lap.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ..columns.column import offsets_of, owner
from .mixing import Mix, quotas
from .order import Access, Draw, Layout, Order, groups


class FirstMixture:
    """Seats, grouped into strata that each fill a window and hold every part in proportion."""

    def __init__(self, mix: Mix, parts: Sequence[Layout], seed: int, window_bytes: int | None) -> None:
        self._counts = [part.count for part in parts]
        total = sum(self._counts) if mix.num_records is None else mix.num_records
        self._quotas = quotas(total, list(map(Fraction, mix.weights)))
        self._firsts, self._seed = offsets_of(self._counts), seed
        # Whole files are fetched even if few of their records are used.
        size = sum(
            p.size if p.access and q else int(p.record_size * min(q, p.count)) for p, q in zip(parts, self._quotas)
        )
        strata = max(1, min(-(-size // window_bytes) if window_bytes else 1, sum(self._quotas)))
        self._orders = [Order(part, True, max(part.size // strata, 1) if strata > 1 else None) for part in parts]
        self._edges = np.array([[quota * s // strata for quota in self._quotas] for s in range(strata + 1)], np.int64)
        cells = np.diff(self._edges, axis=0)
        self._cells = offsets_of(cells.ravel())
        layout = Layout(cells.sum(axis=1), np.full(strata, window_bytes if strata > 1 else size), Access.WHOLE)
        self.order = Order(layout, True, window_bytes)

    def count(self, draw: Draw) -> int:
        return self.order.layout.count

    def records(self, positions: np.ndarray, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        return self.seated(seats := self.order.ids(positions, draw), draw), seats

    def seated(self, seats: np.ndarray, draw: Draw) -> np.ndarray:
        """The record, counted over all the parts, that each seat takes on this lap."""
        cells = owner(self._cells, seats)
        numbers = self._edges.ravel()[cells] + seats - self._cells[cells]
        out = np.empty(len(seats), np.int64)
        for part, where in groups(cells % len(self._counts)):
            count, quota = self._counts[part], self._quotas[part]
            first, stop = (_scaled(numbers[where] + k, count, quota) for k in (0, 1))
            # Ranks may disagree on the turn, so it only moves a seat within the run that the seat owns.
            shift, turn = (draw.run + draw.epoch) % count, draw.twin + draw.turn
            shift, turn = (shift + turn, 0) if draw.lanes == 1 else (shift, turn)
            places = (first + turn % np.maximum(stop - first, 1) + shift + draw.lap) % count
            out[where] = self._firsts[part] + self._orders[part].spread(places, self._seed + part)
        return out


def _scaled(numbers: np.ndarray, count: int, quota: int) -> np.ndarray:
    if count * (quota + 1) < 1 << 63:
        return numbers * count // quota
    return (numbers.astype(object) * count // quota).astype(np.int64)
