"""Sparing a DataLoader work, by standing in for the `collate_fn` of the fetcher that reads our dataset.

What comes out is what that `collate_fn` would have made. Nothing is done if other code lies between the two.
"""

from __future__ import annotations

import itertools
from typing import Any

from torch.utils.data import default_collate, default_convert

from .._compat import dataloader
from ..collate import PLAIN, PadCollate, is_stacked, pad_collate
from ..columns.column import Columns, concatenate, slice_columns, to_records
from .transport import seal_results

_ROW_BITS = 32


class StandIn:
    """If it `takes_rows`, the dataset hands over what `rows` gives, in order, and no record is ever made."""

    def __init__(self, collate: Any, is_batching: bool, is_finished: bool, has_columns: bool) -> None:
        self._collate = PLAIN if collate is pad_collate else collate
        is_known = type(self._collate) is PadCollate or (
            collate is default_collate and dataloader.has_stock_collation()
        )
        self.takes_rows = is_batching and has_columns and is_known
        # Looking for NumPy arrays in a finished batch is slow for lists of strings.
        self._is_idle = is_finished and collate is default_convert
        self._blocks: dict[int, tuple[Columns, int]] = {}
        self._numbers = itertools.count()

    def __call__(self, data: Any) -> Any:
        return self._from_rows(data) if self.takes_rows else data if self._is_idle else self._collate(data)

    def rows(self, columns: Columns, count: int) -> list[int]:
        """A number for each row. Unlike other objects, numbers give the garbage collector no work."""
        self._blocks[block := next(self._numbers)] = columns, count
        return list(range(block << _ROW_BITS, (block << _ROW_BITS) + count))

    def _from_rows(self, rows: list[int]) -> Any:
        parts, done = [], 0
        while done < len(rows):
            block, first = divmod(rows[done], 1 << _ROW_BITS)
            columns, count = self._blocks[block]
            if (stop := min(count, first + len(rows) - done)) == count:
                del self._blocks[block]
            parts.append(columns if stop - first == count else slice_columns(columns, first, stop))
            done += stop - first
        if not parts:
            return self._collate([])
        columns = {name: concatenate([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]
        if self._collate is not default_collate:
            return self._collate.as_records(columns)
        if all(map(is_stacked, columns.values())):
            return PLAIN.as_records(columns, stack=True)
        return default_collate(to_records(columns))


def stand_in(dataset: object, is_finished: bool = False, has_columns: bool = False) -> StandIn | None:
    """The stand-in, if the dataset's method that calls this was itself called by a fetcher of that dataset.

    Args:
        is_finished: the items are batches of our own making.
        has_columns: the items are records as a format decodes them.
    """
    fetcher = dataloader.calling_fetcher(dataset, 2)

    def make() -> StandIn | None:
        found = fetcher and StandIn(fetcher.collate_fn, fetcher.auto_collation, is_finished, has_columns)
        if fetcher and found:
            fetcher.collate_fn = found
        seal_results()
        return found or None

    return dataloader.kept_on(fetcher, "stand_in", make) if fetcher else make()
