"""Our contenders, which read and decode TFRecord files."""

from __future__ import annotations

import torchrec_io as rio

from ..job import Job
from .workloads import BATCH, ROW, SETS, tally


def rows(folder: str, method: str, labels: bool = False, weights: list[float] | None = None) -> Job:
    """With `weights`, the files are mixed by tokens. Without, they are one source."""
    files = [f"{folder}/set-{number}.tfrecord" for number in range(SETS)]
    if weights:
        documents = rio.mix(map(rio.TFRecordDataset, files), weights, by="ids")
    else:
        documents = rio.TFRecordDataset(files).shuffle()
    loader = rio.Loader(getattr(documents, method)("ids", ROW, labels=labels).batch(BATCH))
    return Job(lambda: loader, tally)
