"""The cases of the remote suite. The server runs in this process, on the same cores as the reader."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from torchrec_io.formats.tfrecord.source import TFRecordSource

from .. import environments
from ..tfrecord.suite import folder_of
from ..tfrecord.workloads import files_in
from .server import Server

LINK, DELAY = 125e6, 0.02  # A gigabit link, and the time that an object store takes to answer.


def seconds(*arguments: Any) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.remote.jobs", *map(str, arguments)]
        variables = environments.variables(TORCHREC_IO_CACHE=cache, TQDM_DISABLE="1")
        return float(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)


def show(title: str, folder: Path, times: dict[str, float]) -> None:
    size, (base, *_) = sum(map(os.path.getsize, files_in(folder))) / 1e6, times.values()
    print(f"\n{title}, {size:,.0f} MB")
    for name, taken in times.items():
        print(f"  {name:28}{taken:>8.2f}s{size / taken:>8,.0f} MB/s{base / taken:>7.0%}", flush=True)


def first_epoch(name: str, rate: float | None = LINK) -> None:
    """A shuffled first epoch over HTTP beside a plain download of the same files."""
    folder = folder_of(name)
    with tempfile.TemporaryDirectory() as served, Server(served, rate=rate, delay=DELAY) as server:
        for path in files_in(folder):
            Path(served, Path(path).name).symlink_to(path)
        times = {"download": seconds("download", name, server.url, folder)}
        times["first epoch"] = seconds("first_epoch", name, server.url, folder)
        TFRecordSource.open(served).save_index()
        times["first epoch, saved index"] = seconds("first_epoch", name, server.url, folder)
    show(f"{name} over HTTP at {f'{rate / 1e6:.0f} MB/s' if rate else 'any speed'}", folder, times)


def cold(name: str) -> None:
    folder = folder_of(name)
    times = {order: seconds("cold_epoch", name, order, folder) for order in ("unshuffled", "shuffled")}
    show(f"{name}, not in the page cache", folder, times)


CASES = {
    **{name: functools.partial(first_epoch, name) for name in ("tokens", "images", "tokens_x10")},
    "images_unlimited": functools.partial(first_epoch, "images", None),
    **{f"cold_{name}": functools.partial(cold, name) for name in ("tokens", "images", "tokens_x10", "images_x10")},
}
