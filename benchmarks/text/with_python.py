"""What PyTorch users write themselves: an `IterableDataset` over the files, unshuffled, batched by the DataLoader."""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..job import Job
from .workloads import BATCH, WORKLOADS, tally, tally_pairs


class Records(IterableDataset[Any]):
    def __init__(self, name: str, folder: str) -> None:
        self.name, self.files = name, sorted(Path(folder).iterdir())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Workers share out the files, or the lines if there is only one."""
        info = get_worker_info()
        share = (info.id, None, info.num_workers) if info else (None,)
        for path in itertools.islice(self.files, *share) if self.files[1:] else self.files:
            with open(path, encoding="utf-8") as file:
                if columns := WORKLOADS[self.name].columns:
                    next(file)
                lines = file if self.files[1:] else itertools.islice(file, *share)
                if columns:
                    yield from (dict(zip(columns, map(float, row))) for row in csv.reader(lines))
                elif self.name.startswith("libsvm"):
                    yield from map(_pairs, lines)
                else:
                    yield from ({"text": line.rstrip("\n")} for line in lines)


def _pairs(line: str) -> dict[str, Any]:
    numbers = torch.from_numpy(np.array(line.replace(":", " ").split(), np.float32))
    return {"label": numbers[0], "indices": numbers[1::2], "values": numbers[2::2]}


def _padded(records: list[dict[str, Any]]) -> dict[str, Any]:
    """The default collation cannot take rows of several lengths."""
    indices, values = (pad_sequence([record[name] for record in records], True) for name in ("indices", "values"))
    return {"label": torch.stack([record["label"] for record in records]), "indices": indices.long(), "values": values}


def read(name: str, folder: str, workers: int = 0) -> Job:
    is_sparse = name.startswith("libsvm")
    loader = DataLoader(Records(name, folder), BATCH, collate_fn=_padded if is_sparse else None, num_workers=workers)
    return Job(lambda: loader, tally_pairs if is_sparse else tally)
