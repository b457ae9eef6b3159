"""Mixing datasets by weight.

A lap has a fixed number of seats for each part. Where a part has more records than seats, each seat owns a run of them
and takes the next one on each lap, so all are seen in time and no two seats ever take the same one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ..columns.column import offsets_of, owner
from .order import Draw, Layout, Order, groups


@dataclass(frozen=True)
class Mix:
    weights: tuple[float, ...]
    num_records: int | None = None

    def quotas(self, counts: Sequence[int]) -> list[int]:
        """Each part's seats: its exact share, with the largest remainders rounded up."""
        total = sum(counts) if self.num_records is None else self.num_records
        shares = [total * Fraction(weight) / sum(map(Fraction, self.weights)) for weight in self.weights]
        quotas = [int(share) for share in shares]
        for part in sorted(range(len(shares)), key=lambda i: quotas[i] - shares[i])[: total - sum(quotas)]:
            quotas[part] += 1
        for part, (quota, count) in enumerate(zip(quotas, counts)):
            if quota and not count:
                raise ValueError(f"dataset {part} of the mix has weight {self.weights[part]} but no records")
        return quotas


class Mixture:
    """Seats, grouped into strata that each fill a window and hold every part in proportion."""

    def __init__(self, mix: Mix, parts: Sequence[Layout], seed: int, window_bytes: int | None) -> None:
        self._counts = [part.count for part in parts]
        self._quotas = mix.quotas(self._counts)
        self._firsts, self._seed = offsets_of(self._counts), seed
        # Whole files are fetched even if few of their records are used.
        size = sum(
            p.size if p.whole and q else int(p.record_size * min(q, p.count)) for p, q in zip(parts, self._quotas)
        )
        strata = max(1, min(-(-size // window_bytes) if window_bytes else 1, sum(self._quotas)))
        self._orders = [Order(part, True, max(part.size // strata, 1) if strata > 1 else None) for part in parts]
        self._edges = np.array([[quota * s // strata for quota in self._quotas] for s in range(strata + 1)], np.int64)
        cells = np.diff(self._edges, axis=0)
        self._cells = offsets_of(cells.ravel())
        self.layout = Layout(cells.sum(axis=1), np.full(strata, window_bytes if strata > 1 else size), whole=True)

    def records(self, seats: np.ndarray, draw: Draw) -> np.ndarray:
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
