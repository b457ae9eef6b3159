"""What reading costs a training loop that runs beside it."""

from __future__ import annotations

import collections
import itertools
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from .. import environments
from ..harness import compare
from ..tfrecord import suite, workloads
from .timing import batches, drain, python_bound_step, share_kept, table

KEPT = {"tokens": 0.95, "clicks": 0.90, "speech": 0.95, "images": 0.95}
_SAMPLES_A_SECOND, _SAMPLED_SECONDS = 500, 8


def step() -> None:
    """The last two rows show what any reader costs: the DataLoader, and a second core at work on as many bytes."""
    threads, train = torch.get_num_threads(), python_bound_step()

    def row(name: str, items: Any, target: str = "") -> list[str]:
        alone, kept = share_kept(train, itertools.repeat(None), iter(DataLoader(items, batch_size=None)), rounds=15)
        return [name, f"{alone * 1000:.1f} ms", f"{kept:.1%}", target]

    def rows() -> Iterator[list[str]]:
        for name, target in KEPT.items():
            drain(batches(name))
            yield row(name, batches(name).repeat(), f"{target:.0%}")
        yield row("nothing", _Copying(0))
        yield row("a plain copy of images' bytes", _Copying(7_040_000))

    torch.set_num_threads(1)
    table("A step that is bound by Python", ["Workload", "Step", "Speed kept", "Target"], rows())
    torch.set_num_threads(threads)


class _Copying(IterableDataset):
    """Gives zeros, while a thread copies `size` bytes for each, 16 at a time."""

    def __init__(self, size: int) -> None:
        self._source, self._target = np.ones((2, 16 * size), np.uint8)

    def __iter__(self) -> Iterator[int]:
        with ThreadPoolExecutor(1) as pool:
            while True:
                if len(self._source):
                    pool.submit(np.copyto, self._target, self._source)
                yield from [0] * 16


def gil() -> None:
    header = ["Workload", "Reading thread (target: under 5%)", "Loop's thread", "A batch, both"]
    table("Time with the GIL, as a share of the reading thread's time", header, map(_gil, workloads.MAIN))


def _gil(name: str) -> list[str]:
    """py-spy counts the samples in which each thread holds the GIL, while one thread reads without a pause."""
    with tempfile.TemporaryDirectory() as folder:
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--threads", "--nonblocking", "--format", "raw"]
        spy += ["--gil", "--rate", str(_SAMPLES_A_SECOND), "--output", stacks := Path(folder, "stacks"), "--"]
        command = [*spy, sys.executable, "-m", __name__, name, report := Path(folder, "report")]
        done = subprocess.run(command, env=environments.variables(), capture_output=True, text=True)
        if not (stacks.exists() and report.exists()):
            return [name, f"py-spy failed: {done.stderr[-200:]!r}", "", ""]
        reader, count = map(int, report.read_text().split())
        held = stacks.read_text().splitlines()
    ours, loop = (
        sum(int(line.rpartition(" ")[2]) for line in held if mark in line) / _SAMPLES_A_SECOND
        for mark in (f"thread ({reader})", "_sampled (")
    )
    shares = [f"{seconds / _SAMPLED_SECONDS:.1%}" for seconds in (ours, loop)]
    return [name, *shares, f"{(ours + loop) / count * 1e6:.0f} µs"]


def _sampled(fed: Iterator[object]) -> int:
    end = time.perf_counter() + _SAMPLED_SECONDS
    return next(count for count, _ in enumerate(fed) if time.perf_counter() > end)


def _read_for_py_spy(name: str, report: str) -> None:
    drain(batches(name).threads(0))
    fed = iter(batches(name).threads(1).repeat())
    drain(itertools.islice(fed, 64))
    count = _sampled(fed)
    reader = next(thread for thread in threading.enumerate() if thread.name == "torchrec_io")
    Path(report).write_text(f"{reader.native_id} {count}")


def peers() -> None:
    """The default path in an empty loop, in three rounds, since a machine's speed drifts."""
    ratios = collections.defaultdict[str, list[float]](list)
    for _, name in itertools.product(range(3), workloads.MAIN):
        found = {"tf.data": suite.tf_data(name)}
        ours = suite.ours(name)
        found |= {"DALI": suite.dali(name)} if name == "images" else {}
        compare(name, {"batches": ours}, found)
        for peer, result in found.items():
            ratios[f"{name} to {peer}"].append(ours.rate / result.rate)
    rows = ([title, *(f"{ratio:.2f}x" for ratio in sorted(own))] for title, own in ratios.items())
    table("The targets are 6x tf.data, and 3x DALI", ["Ratio", "Least", "Median", "Most"], rows)


if __name__ == "__main__":
    _read_for_py_spy(*sys.argv[1:])
