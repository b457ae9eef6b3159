"""Grain over TFDS's data source, which decodes with NumPy and OpenCV."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import grain
import tensorflow_datasets as tfds
from absl import flags
from tensorflow_datasets.core.utils import gcs_utils

from ..job import Job
from .workloads import BATCH, tally

gcs_utils._is_gcs_disabled = True
flags.FLAGS.mark_as_parsed()


def batches(folder: str, threads: int, workers: int) -> Job:
    """One endless iterator serves every pass, so workers start once. Threads and workers make whole batches."""
    source = tfds.builder_from_directory(folder).as_data_source("train")
    lap = grain.MapDataset.source(source).shuffle(seed=0).batch(BATCH)
    ds = lap.repeat().to_iter_dataset(grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads))
    if workers:
        ds = ds.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2))
    endless = iter(ds)

    def run() -> Iterator[Any]:
        return itertools.islice(endless, len(lap))

    return Job(run, tally)
