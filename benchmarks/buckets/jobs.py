"""One timing in a fresh process: `python -m benchmarks.buckets.jobs function argument...` prints it as JSON."""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from typing import Any

import fsspec
import numpy as np

import torchrec_io as rio

from .workloads import CLASSES, HUGE_FILES, SETS, documents

BATCHINGS = {
    "batch": lambda ds: ds.batch(64),
    "token batches": lambda ds: ds.batch(max_tokens=65536, by="ids"),
    "pack": lambda ds: ds.pack("ids", 2048).batch(32),
    "chunk": lambda ds: ds.chunk("ids", 2048, eos=0).batch(32),
}


def _warm_up() -> None:
    """Load the compiled code and the HTTP client's, as a second run of a script finds them."""
    small = rio.TFRecordDataset(documents()).slice(0, 20_000).shuffle(window_bytes=1 << 22)
    for batching in BATCHINGS.values():
        next(iter(batching(small)))
    import aiohttp  # noqa: F401


def download(url: str) -> float:
    urls = [f"{url}/d-{n:05}-of-{SETS:05}" for n in range(SETS)]
    with tempfile.TemporaryDirectory() as target:
        began = time.perf_counter()
        fsspec.filesystem("http").get(urls, [f"{target}/{n}" for n in range(SETS)])
        return time.perf_counter() - began


def _rank(url: str, name: str, window: int, rank: int, world: int) -> int:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHREC_IO_CACHE"] = cache
        if name == "mix":
            sets = [rio.TFRecordDataset([f"{url}/d-{n:05}-of-{SETS:05}"]) for n in range(SETS)]
            ds = rio.mix(sets, [1] * SETS).shuffle(window_bytes=window).batch(64)
        else:
            ds = BATCHINGS[name](rio.TFRecordDataset(f"{url}/d@{SETS}").shuffle(window_bytes=window))
        return sum(int(batch["ids_length"].sum()) for batch in ds.shard(rank, world))


def epoch(url: str, name: str, window: str, world: str) -> list[float]:
    """Seconds and tokens. Each rank is a process with an empty cache of its own."""
    _warm_up()
    ranks = [(url, name, int(window), rank, int(world)) for rank in range(int(world))]
    with multiprocessing.get_context("fork").Pool(len(ranks)) as pool:
        began = time.perf_counter()
        tokens = sum(pool.starmap(_rank, ranks, 1))
        return [time.perf_counter() - began, tokens]


def first_batch(place: str, name: str, start: str) -> list[Any]:
    """Seconds from opening to the first and to the 200th batch of rank 3 of 8, and the peak memory."""
    _warm_up()
    with open("/proc/self/clear_refs", "w") as refs:
        refs.write("5")  # Forget the peak so far.
    before, began = _megabytes("VmRSS"), time.perf_counter()
    ds = rio.TFRecordDataset(f"{place}/d@{HUGE_FILES}")
    batches = iter(rio.Loader(BATCHINGS[name](ds.stream() if start == "stream" else ds.shuffle()).shard(3, 8)))
    next(batches)
    first, peak = time.perf_counter() - began, _megabytes("VmHWM")
    for _ in itertools.islice(batches, 199):
        pass
    return [first, time.perf_counter() - began, peak - before, peak]


def _megabytes(key: str) -> float:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(key)) * 1024 / 1e6


def classes(place: str, window: str, steps: str) -> list[float]:
    ds = rio.TFRecordDataset(f"{place}/c@{CLASSES}").shuffle(window_bytes=int(window)).batch(256)
    each = (itertools.islice(ds.shard(0, world), int(steps)) for world in (1, 8, 64))
    return [float(np.mean([len(batch["label"].unique()) for batch in batches])) for batches in each]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
