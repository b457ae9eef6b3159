"""The map-style view of a dataset."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..columns.column import to_records
from ..features import Feature
from ..runtime.fetchers import stand_in
from ..sources.base import Source
from ..sources.reading import Ask


class IndexedDataset(Dataset[Any]):
    """All the records by number, on every rank: a sampler does the shuffling and the sharding.

    It has no passes, so `map(rng=True)` takes its seeds from torch's generator, as other map-style datasets do.

    >>> int(ds.indexed()[-1]["label"])
    5
    """

    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    def features(self) -> dict[str, Feature]:
        """The schema."""
        return dict(self.source.features)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Many records, read and decoded together."""
        direct = stand_in(self, has_columns=not self.source.has_maps)
        ids, count = np.frombuffer(array.array("q", list(indices)), np.int64), len(self)
        if not len(ids):
            return []
        if ids.min() < -count or ids.max() >= count:
            raise IndexError(f"record {ids[(ids < -count) | (ids >= count)][0]} is outside the {count} records")
        is_random = self.source.has_maps or self.source.randomness
        seeds = torch.randint(1 << 62, ids.shape, device="cpu").numpy() if is_random else ids
        columns = self.source.answer(Ask(ids % count, seeds))
        return direct.rows(columns, len(ids)) if direct and direct.takes_rows else to_records(columns)
