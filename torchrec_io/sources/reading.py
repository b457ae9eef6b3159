"""What is asked of a source, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import Columns, from_records, slice_columns, to_records
from ..columns.cuts import Cut

Names = Sequence[str] | None
Records = Callable[[int, int], list[Any]]


class Ask(NamedTuple):
    """Some records in some order.

    Attributes:
        seeds: one for each record, in case a map wants random numbers.
        names: the features wanted, or None for all.
        cut: the only steps wanted of some features.
    """

    ids: np.ndarray
    seeds: np.ndarray
    names: Names = None
    cut: Cut | None = None

    def of(self, rows: Any) -> Ask:
        return Ask(self.ids[rows], self.seeds[rows], self.names, self.cut and self.cut.of(rows))

    def among(self, names: Sequence[str]) -> Ask:
        return self._replace(names=names, cut=self.cut and self.cut.among(names))


class Staged(NamedTuple):
    """A read that lacks only users' maps. Given a start and a stop, `columns` runs those for just these rows.

    `shortcut` gives the same rows as records, where that is quicker than by way of columns.
    """

    columns: Callable[[int, int], Columns]
    shortcut: Callable[[], Records] | None = None

    @staticmethod
    def ready(columns: Columns, count: int) -> Staged:
        def records() -> Records:
            made = to_records(columns)
            return lambda start, stop: made[start:stop]

        return Staged(lambda a, b: columns if b - a == count else slice_columns(columns, a, b), records)

    @staticmethod
    def of_records(records: Records) -> Staged:
        return Staged(lambda start, stop: from_records(records(start, stop)), lambda: records)

    def records(self) -> Records:
        return self.shortcut() if self.shortcut else lambda start, stop: to_records(self.columns(start, stop))
