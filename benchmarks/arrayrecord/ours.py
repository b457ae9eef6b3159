"""Our contender. Like Grain, it has the `array_record` package check every group's hash."""

from __future__ import annotations

from torchrec_io import TFDSDataset

from ..interfaces import loader
from ..job import Job
from .workloads import BATCH, tally


def batches(folder: str, interface: str, workers: int) -> Job:
    made = loader(TFDSDataset(folder, decode_images=True), BATCH, interface, workers)
    return Job(lambda: made, tally)
