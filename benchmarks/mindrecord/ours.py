"""Our contenders."""

from __future__ import annotations

import itertools

from torchrec_io import MindRecordDataset, convert
from torchrec_io.mindrecord import FileReader, FileWriter

from .. import interfaces
from ..job import Job
from . import workloads


def batches(name: str, path: str, interface: str, workers: int) -> Job:
    loader = interfaces.loader(MindRecordDataset(path), workloads.BATCH[name], interface, workers)
    return Job(lambda: loader, workloads.tally)


def read(path: str) -> Job:
    return workloads.reading(FileReader, path)


def write(name: str, path: str, at_once: int, count: int | None = None) -> Job:
    return workloads.writing(FileWriter, FileReader, name, path, at_once, count)


def write_3gb(name: str, path: str, count: int) -> Job:
    some = list(workloads.rows(name, 100))

    def run() -> list[None]:
        return [workloads.write_set(FileWriter, name, path, itertools.islice(itertools.cycle(some), count), 100)]

    return Job(run, lambda _: (FileReader(f"{path}0").len(), 0))


def converted(path: str, output: str, format: str) -> Job:
    write = convert.to_tfrecord if format == "tfrecord" else convert.to_mindrecord
    return Job(lambda: [write(MindRecordDataset(path), output, 4, overwrite=True)], lambda made: (made.num_records, 0))
