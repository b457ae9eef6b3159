"""Columns that a decoder writes straight into the arrays of their batches, which spares padding its copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from .column import Column


@dataclass(slots=True)
class Batching:
    """`edges` will cut the records that are being read into batches, which `padding` will pad.

    If every value then goes straight into its own batch, `placed` is set to roughly the bytes of their arrays.
    `last` is the last large array or `bytes` that was made for them.
    """

    edges: np.ndarray
    padding: Any
    placed: int = 0
    last: np.ndarray | bytes | None = None


upcoming: ContextVar[Batching | None] = ContextVar("upcoming", default=None)
"""A hint to decoders. No result depends on it, even if the records are reordered or changed before they are batched."""


@contextlib.contextmanager
def hinting(batching: Batching | None) -> Iterator[None]:
    token = upcoming.set(batching)
    try:
        yield
    finally:
        upcoming.reset(token)


class Placed(Column):
    """A column whose rows lie in one array for each batch, padded if it has offsets.

    It is a column like any other: `values` are put together when they are first used, and the arrays are then dropped.
    """

    __slots__ = ("_arrays", "_batching", "_name", "_values", "lengths_of_rows")
    _arrays: list[np.ndarray]
    _batching: Batching
    _name: str
    lengths_of_rows: Any

    @classmethod
    def of(
        cls, arrays: list[np.ndarray], batching: Batching, name: str, lengths: Any = None, *offsets: np.ndarray
    ) -> Placed:
        column = cls(None, offsets)
        column._arrays, column._batching, column._name, column.lengths_of_rows = arrays, batching, name, lengths
        return column

    def __len__(self) -> int:
        return int(self._batching.edges[-1]) if self._arrays else super().__len__()

    @property
    def values(self) -> Any:
        if arrays := self._arrays:
            if self.offsets:
                lengths = np.split(self.lengths_of_rows, self._batching.edges[1:-1])
                arrays = [a[self._batching.padding.mask(own, a.shape[1])] for a, own in zip(arrays, lengths)]
            self.values, self._batching.placed = np.concatenate(arrays), 0
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        self._values, self._arrays = values, []

    def arrays_for(self, edges: np.ndarray, name: str, padding: Any) -> list[np.ndarray]:
        """The arrays, if they were made for just these batches and this padding, or else none."""
        fits = self._arrays and self._batching.edges is edges and self._batching.padding is padding
        return self._arrays if fits and (name == self._name or not padding.names) else []
