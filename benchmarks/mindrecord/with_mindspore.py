"""MindSpore's contenders."""

from __future__ import annotations

import mindspore.dataset
from mindspore.mindrecord import FileReader, FileWriter

from ..job import Job
from . import workloads


def batches(name: str, path: str, workers: int) -> Job:
    data, size = mindspore.dataset.MindDataset(path, shuffle=True, num_parallel_workers=workers), workloads.BATCH[name]
    padded = {"tokens": {"ids": (None, 0)}, "speech": {"frames": (None, 0)}}.get(name)
    data = data.padded_batch(size, pad_info=padded) if padded else data.batch(size)
    iterator = data.create_dict_iterator(num_epochs=-1, output_numpy=True, do_copy=False)
    return Job(lambda: iterator, workloads.tally)


def read(path: str, consumers: int) -> Job:
    return workloads.reading(lambda name: FileReader(name, consumers), path)


def write(name: str, path: str, at_once: int, count: int | None = None) -> Job:
    return workloads.writing(FileWriter, FileReader, name, path, at_once, count)


def make(name: str, path: str) -> None:
    workloads.write_set(FileWriter, name, path, workloads.rows(name), 1000)
