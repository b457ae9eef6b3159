"""Grain's packing. Its documents are slices of a mapped array, so it reads no record file and decodes nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np
from absl import flags

from ..job import Job
from .workloads import BATCH, ROW, tally

flags.FLAGS.mark_as_parsed()


class _Documents:
    def __init__(self, folder: str) -> None:
        self._folder, self.offsets = folder, np.load(f"{folder}/offsets.npy").tolist()
        self._tokens = np.asarray(np.load(f"{folder}/tokens.npy", mmap_mode="r"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Documents, (self._folder,)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"ids": self._tokens[self.offsets[index] : self.offsets[index + 1]]}


def rows(folder: str, method: str, workers: int, bins: int = 0) -> Job:
    """One endless iterator serves every pass, so workers start once. Threads would only slow such a source."""
    source = _Documents(folder)
    ds = grain.MapDataset.source(source).shuffle(seed=0).repeat().to_iter_dataset(grain.ReadOptions(0, 0))
    if method == "chunk":
        ds = grain.experimental.ConcatThenSplitIterDataset(ds, length_struct={"ids": ROW})
    else:
        ds = grain.experimental.FirstFitPackIterDataset(ds, length_struct={"ids": ROW}, num_packing_bins=bins)
    ds = ds.batch(BATCH)
    if workers:
        ds = ds.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=8))
    endless = iter(ds)

    def run() -> Iterator[Any]:
        return itertools.islice(endless, source.offsets[-1] // (ROW * BATCH))

    return Job(run, tally)
