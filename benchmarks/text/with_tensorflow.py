"""tf.data, unshuffled: a shuffle buffer would only slow it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorflow as tf

from ..job import Job
from .workloads import BATCH, WORKLOADS, tally


def read(name: str, folder: str, readers: int | None = None, whole_rows: bool = False) -> Job:
    """CSV is parsed either by `decode_csv` on batches of lines, or with `whole_rows` by `CsvDataset`."""
    files, columns = sorted(map(str, Path(folder).iterdir())), WORKLOADS[name].columns
    defaults = [tf.constant("") if dtype == "str" else tf.constant(0, dtype) for dtype in (columns or {}).values()]

    def batches(file: Any) -> Any:
        if whole_rows:
            return tf.data.experimental.CsvDataset(file, defaults, header=True).batch(BATCH)
        lines = tf.data.TextLineDataset(file)
        return (lines.skip(1) if columns else lines).batch(BATCH)

    ds = tf.data.Dataset.from_tensor_slices(files)
    ds = ds.interleave(batches, readers, 1, readers, deterministic=False) if readers else ds.flat_map(batches)
    if columns and not whole_rows:
        ds = ds.map(lambda lines: tuple(tf.io.decode_csv(lines, defaults)), tf.data.AUTOTUNE, deterministic=False)
    run = ds.prefetch(tf.data.AUTOTUNE).as_numpy_iterator
    return Job(run, lambda batch: tally(dict(zip(columns, batch)) if columns else {"text": batch}))
