"""The `tfrecord` package under a DataLoader, unshuffled, with the files split among the workers. It checks no CRC."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tfrecord.reader import tfrecord_loader
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..job import Job
from .workloads import WORKLOADS, files_in, tally

_KINDS = {"int64": "int", "float32": "float", "bytes": "byte", "raw": "byte"}


class _Records(IterableDataset):
    def __init__(self, name: str, folder: str) -> None:
        self.workload, self.files = WORKLOADS[name], files_in(folder)

    def __iter__(self) -> Iterator[Any]:
        info, compression = get_worker_info(), self.workload.compression
        kinds = {key: _KINDS[kind] for key, (kind, _) in self.workload.spec.items()}
        for path in self.files[info.id :: info.num_workers] if info else self.files:
            if self.workload.is_sequence:
                yield from (lists for _, lists in tfrecord_loader(path, None, {}, None, kinds, compression))
            else:
                yield from tfrecord_loader(path, None, kinds, compression_type=compression)

    def collate(self, records: list[Any]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for key, (kind, shape) in self.workload.spec.items():
            values = [record[key] for record in records]
            if kind == "bytes":
                batch[key] = values
            elif kind == "raw":
                batch[key] = torch.from_numpy(np.stack([np.frombuffer(value, np.float32) for value in values]))
            elif None in shape:
                rows = [torch.from_numpy(np.asarray(value)) for value in values]
                batch[key] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            else:
                batch[key] = torch.from_numpy(np.concatenate(values))
        return batch


def read(name: str, folder: str, workers: int) -> Job:
    records = _Records(name, folder)
    loader = DataLoader(records, WORKLOADS[name].batch, collate_fn=records.collate, num_workers=workers)
    return Job(lambda: loader, tally(name))
