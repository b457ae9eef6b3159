"""The source that a converter makes of what it has read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.column import Column, Columns, objects
from ..errors import Place
from ..features import Feature, feature_like
from ..plan.order import Layout
from ..sources.base import Origin, digest


class Table(Origin):
    """Arrays with a row for each record. `loaders` turn a row of theirs into `bytes` only when it is read.

    Args:
        size: the bytes of all records together.
    """

    def __init__(
        self, path: str, arrays: Mapping[str, np.ndarray], size: int, **loaders: Callable[[Any], bytes]
    ) -> None:
        super().__init__()
        self._path, self._arrays, self._loaders = path, arrays, loaders
        self._layout = Layout(np.array([len(next(iter(arrays.values())))]), np.array([size]))

    @property
    def features(self) -> dict[str, Feature]:
        return {name: self._feature(name, array) for name, array in self._arrays.items()}

    def _feature(self, name: str, array: np.ndarray) -> Feature:
        if name in self._loaders:
            return Feature("bytes")
        return feature_like(array[0]) if array.dtype == object else Feature(array.dtype, array.shape[1:])

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def fingerprint(self) -> str:
        return digest(self.features, self._layout.count, self._layout.size)

    def load(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        columns = {}
        for name in names:
            values, load = self._arrays[name][ids], self._loaders.get(name)
            columns[name] = Column(objects(list(map(load, values))) if load else values)
        return columns

    def place(self, record: int) -> Place:
        return Place(self._path, record)
