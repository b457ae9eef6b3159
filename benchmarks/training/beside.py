"""What reading costs a training loop that runs beside it."""

from __future__ import annotations

import itertools
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from .. import environments
from ..harness import compare
from ..tfrecord import suite, workloads
from .timing import batches, drain, python_bound_step, share_kept, table

KEPT = {"tokens": 0.95, "clicks": 0.90, "speech": 0.95, "images": 0.95}
_SAMPLES_A_SECOND, _SAMPLED_SECONDS = 500, 4


def step() -> None:
    threads, train = torch.get_num_threads(), python_bound_step()

    def row(name: str) -> list[str]:
        drain(batches(name))
        fed = iter(DataLoader(batches(name).repeat(), batch_size=None))
        alone, kept = share_kept(train, itertools.repeat(None), fed, rounds=15)
        return [name, f"{alone * 1000:.1f} ms", f"{kept:.1%}", f"{KEPT[name]:.0%}"]

    torch.set_num_threads(1)
    table("A step that is bound by Python", ["Workload", "Step", "Speed kept", "Target"], map(row, KEPT))
    torch.set_num_threads(threads)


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
    """The default path in an empty loop. The targets are 6x tf.data, and 3x DALI on images."""
    for name in workloads.MAIN:
        found = {"tf.data": suite.tf_data(name), **({"DALI": suite.dali(name)} if name == "images" else {})}
        compare(name, {"batches": suite.ours(name)}, found)


if __name__ == "__main__":
    _read_for_py_spy(*sys.argv[1:])
