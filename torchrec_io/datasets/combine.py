"""Datasets made of several."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ..arguments import whole_number
from ..plan.mixing import Mix
from ..plan.plan import Settings
from ..runtime.pipeline import Pipeline
from ..sources.combined import Concatenated, Zipped
from .base import Dataset


def zip(*datasets: Dataset) -> Dataset:
    """Record i has the features of record i of each dataset, however their files are cut. Unequal counts raise."""
    return _combined(datasets, "zip", Zipped)


def concat(*datasets: Dataset) -> Dataset:
    """The records of each dataset in turn. They must have the same features."""
    return _combined(datasets, "concat", Concatenated)


def mix(
    datasets: Iterable[Dataset], weights: Sequence[float], seed: int = 0, num_records: int | None = None
) -> Dataset:
    """A shuffled pass of `num_records` (by default, as many as there are) drawn from the datasets by weight.

    Each dataset's share of a pass is exact. One with too few records repeats them evenly, and one with too many gives
    others in each epoch.
    """
    parts = tuple(datasets)
    joined = _combined(parts, "mix", Concatenated, allowed={"shuffle"})._pipeline
    if len(weights) != len(parts) or not all(0 <= weight < math.inf for weight in weights) or not sum(weights):
        raise ValueError(f"mix needs a weight of 0 or more for each of {len(parts)} datasets, not all 0: {weights}")
    count = None if num_records is None else whole_number(num_records, "num_records")
    settings = Settings(True, whole_number(seed, "seed", None), mix=Mix(tuple(map(float, weights)), count))
    return Dataset(Pipeline(joined.source, settings, joined.source.parents, rank=joined.rank, tail=joined.tail))


def _combined(datasets: Sequence[Dataset], method: str, kind: type, allowed: Iterable[str] = ()) -> Dataset:
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise TypeError(f"{method} takes torchrec_io datasets, not {[type(dataset).__name__ for dataset in datasets]}")
    for dataset in datasets:
        for stage in sorted(dataset._stages().difference(allowed)):
            right = "one mix of all the datasets" if stage == "mix" else f"{method}(...).{stage}(...)"
            raise ValueError(f"{method}() cannot come after {stage}(). Write {right}")
    sharding = {(dataset._pipeline.rank, dataset._pipeline.tail) for dataset in datasets}
    if len(sharding) > 1:
        raise ValueError(f"{method}() cannot come after shard(). Write {method}(...).shard(...)")
    rank, tail = sharding.pop()
    return Dataset(Pipeline(kind(*(dataset.source for dataset in datasets)), rank=rank, tail=tail))
