"""One timing in a fresh process: `python -m benchmarks.remote.jobs function argument...` prints its seconds."""

from __future__ import annotations

import gc
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import fsspec

from torchrec_io import TFRecordDataset

from ..tfrecord.ours import dataset
from ..tfrecord.workloads import WORKLOADS, files_in


def download(name: str, url: str, folder: str) -> float:
    """All the files at once, to the disk, by fsspec."""
    urls = [f"{url}/{Path(path).name}" for path in files_in(folder)]
    with tempfile.TemporaryDirectory() as target:
        began = time.perf_counter()
        fsspec.filesystem("http").get(urls, [f"{target}/{n}" for n in range(len(urls))])
        return time.perf_counter() - began


def first_epoch(name: str, url: str, folder: str) -> float:
    """From making the dataset to the last batch, with an empty cache. The compiled code is loaded beforehand."""
    batch = WORKLOADS[name].batch
    for _ in TFRecordDataset(files_in(folder)[0]).shuffle().batch(batch):
        pass
    fsspec.filesystem("http")
    began = time.perf_counter()
    records = sum(len(item["label"]) for item in TFRecordDataset(url + "/").shuffle().batch(batch))
    assert records == WORKLOADS[name].records
    return time.perf_counter() - began


def cold_epoch(name: str, order: str, folder: str) -> float:
    """The best of three epochs, each with the index at hand and the files dropped from the page cache."""
    times = []
    for _ in range(4):  # The first builds the index and loads the compiled code.
        ds = dataset(name, folder)  # A new one has no maps, which would hold pages in the cache.
        ds = (ds.shuffle() if order == "shuffled" else ds).batch(WORKLOADS[name].batch)
        len(ds)
        gc.collect()
        for path in files_in(folder):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began, blocks = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        for _ in ds:
            pass
        times.append(time.perf_counter() - began)
        from_disk = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks)
        if from_disk < 0.9 * sum(map(os.path.getsize, files_in(folder))):
            raise RuntimeError(f"only {from_disk} bytes came from the disk, so the files were not dropped")
    return min(times[1:])


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
