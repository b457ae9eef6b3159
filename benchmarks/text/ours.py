"""Our contenders. All are shuffled, and give `str` where tf.data gives bytes."""

from __future__ import annotations

from typing import Any

from torchrec_io import CsvDataset, Feature, LibSVMDataset, TextLineDataset

from .. import interfaces
from ..job import Job
from .workloads import BATCH, NUM_FEATURES, tally, tally_pairs


def dataset(name: str, folder: str) -> Any:
    if name.startswith("lines"):
        return TextLineDataset(folder)
    if name.startswith("libsvm"):
        return LibSVMDataset(folder, NUM_FEATURES)
    features = {"age": Feature("float32", default=0), ...: ...} if name == "csv_mixed" else None
    return CsvDataset(folder, features, float_dtype="float32")


def read(name: str, folder: str, interface: str = "batches", workers: int = 0) -> Job:
    loader = interfaces.loader(dataset(name, folder), BATCH, interface, workers)
    return Job(lambda: loader, tally_pairs if name.startswith("libsvm") else tally)
