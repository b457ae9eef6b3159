"""Our contenders. All are shuffled and check both CRCs."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from torchrec_io import Feature, Loader, TFRecordDataset, TFRecordWriter, pad_collate

from ..job import Job
from .workloads import REAL, WORKLOADS, tally, token_columns


def dataset(name: str, folder: str) -> Any:
    spec = WORKLOADS[name].spec
    if any(kind == "raw" for kind, _ in spec.values()):
        return TFRecordDataset(folder, {k: Feature("float32", shape, encoding="raw") for k, (_, shape) in spec.items()})
    return TFRecordDataset(folder, list(spec) if name == "wide" or name in REAL else None)


def read(name: str, folder: str, interface: str = "batches", workers: int = 0) -> Job:
    ds, size = dataset(name, folder), WORKLOADS[name].batch
    make: Any = {
        "batches": lambda: DataLoader(ds.shuffle().batch(size), batch_size=None, num_workers=workers),
        "persistent": lambda: DataLoader(ds.shuffle().batch(size), None, num_workers=workers, persistent_workers=True),
        "records": lambda: DataLoader(ds.shuffle(), size, collate_fn=pad_collate, num_workers=workers),
        "indexed": lambda: DataLoader(ds.indexed(), size, shuffle=True, collate_fn=pad_collate, num_workers=workers),
        "Loader": lambda: Loader(ds.shuffle().batch(size), num_workers=workers),
        "max_tokens": lambda: DataLoader(ds.shuffle().batch(max_tokens=32768, by="ids"), batch_size=None),
    }
    loader = make[interface]()
    return Job(lambda: loader, tally(name))


def packed(folder: str) -> Job:
    loader = DataLoader(dataset("tokens", folder).shuffle().pack("ids", 2048).batch(16), batch_size=None)
    return Job(lambda: loader, lambda b: (int(b["label_length"].sum()), int(b["ids"].sum() + b["label"].sum())))


def write(path: str, records: int, at_once: int) -> Job:
    columns = token_columns(np.random.default_rng(0), records)
    ids, labels = columns["ids"], columns["label"].tolist()

    def run() -> list[int]:
        with TFRecordWriter(path, overwrite=True) as writer:
            for start in range(0, records, at_once):
                if at_once == 1:
                    writer.write({"ids": ids[start], "label": labels[start]})
                else:
                    writer.write_batch({name: column[start : start + at_once] for name, column in columns.items()})
        return [writer.num_records]

    return Job(run, lambda count: (count, sum(int(record["ids"].sum()) for record in TFRecordDataset(path))))
