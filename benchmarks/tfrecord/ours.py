"""Our contenders. All are shuffled and check both CRCs."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from torchrec_io import Feature, TFRecordDataset, TFRecordWriter

from .. import interfaces
from ..job import Job
from .workloads import REAL, WORKLOADS, tally, to_write


def dataset(name: str, folder: str) -> Any:
    spec = WORKLOADS[name].spec
    if any(kind == "raw" for kind, _ in spec.values()):
        return TFRecordDataset(folder, {k: Feature("float32", shape, encoding="raw") for k, (_, shape) in spec.items()})
    return TFRecordDataset(folder, list(spec) if name == "wide" or name in REAL else None)


def read(name: str, folder: str, interface: str = "batches", workers: int = 0) -> Job:
    loader = interfaces.loader(dataset(name, folder), WORKLOADS[name].batch, interface, workers)
    return Job(lambda: loader, tally(name))


def packed(folder: str) -> Job:
    loader = DataLoader(dataset("tokens", folder).shuffle().pack("ids", 2048).batch(16), batch_size=None)
    return Job(lambda: loader, lambda b: (int(b["label_length"].sum()), int(b["ids"].sum() + b["label"].sum())))


def write(name: str, path: str, records: int, at_once: int) -> Job:
    columns, rows = to_write(name, records)

    def run() -> list[int]:
        with TFRecordWriter(path, overwrite=True) as writer:
            if at_once == 1:
                for row in rows:
                    writer.write(row)
            else:
                for start in range(0, records, at_once):
                    writer.write_batch({key: column[start : start + at_once] for key, column in columns.items()})
        return [writer.num_records]

    return Job(run, lambda count: (count, sum(tally(name)(batch)[1] for batch in dataset(name, path).batch(64))))
