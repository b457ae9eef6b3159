"""The cases that need a GPU or many cores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io._support.machine import usable_cores

from ..tfrecord import workloads
from .timing import batches, drain, python_bound_step, seconds, share_kept, table


def threads() -> None:
    counts = [count for count in (1, 2, 4, 8, 16) if count <= usable_cores()]

    def row(name: str) -> list[str]:
        ds = batches(name).repeat(4)
        loaders = [DataLoader(chosen, batch_size=None) for chosen in (*map(ds.threads, counts), ds)]
        rates = [4 * workloads.MAIN[name].records / seconds(lambda each=each: drain(each), 3) for each in loaders]
        return [name, *(f"{rate / 1000:,.0f}k" for rate in rates), f"{rates[-2] / rates[0]:.1f}x"]

    header = ["Workload", *counts, "Default", f"{counts[-1]} against 1"]
    table(f"Records a second by threads, on {usable_cores()} cores", header, map(row, workloads.MAIN))


def gpu() -> None:
    if not torch.cuda.is_available():
        print("\nThere is no GPU, so the GPU tests and the GPU benchmarks are not run.")
        return
    steps_on("cuda", torch.cuda.get_device_name(), torch.cuda.synchronize)


def steps_on(device: str, title: str, wait: Callable[[], Any], rounds: int = 3) -> None:
    matrix = torch.ones(2048, 2048, device=device)

    def multiply(times: int) -> None:
        for _ in range(times):
            matrix @ matrix

    times = max(round(0.002 * 10 / seconds(lambda: (multiply(10), wait()), 3)), 1)
    steps = {"Python": python_bound_step(device), "the GPU": lambda batch: multiply(times)}

    def stock(ds: Any) -> Iterator[Any]:
        for batch in DataLoader(ds, batch_size=None, num_workers=2, pin_memory=True):
            yield {key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()}

    def row(name: str, bound: str) -> list[str]:
        ds, ready = batches(name).repeat(), itertools.repeat(None)
        alone, kept = share_kept(steps[bound], ready, iter(rio.Loader(ds, device)), rounds, wait)
        pinned = share_kept(steps[bound], ready, stock(ds), rounds, wait)[1]
        return [name, bound, f"{alone * 1000:.1f} ms", f"{kept:.1%}", f"{pinned:.1%}"]

    header = ["Workload", "Step bound by", "Step", "`Loader`", "2 workers, `pin_memory=True`"]
    rows = itertools.starmap(row, itertools.product(("tokens", "clicks", "raw", "speech"), steps))
    table(f"The share of its speed that a step keeps, on {title} (target: 95%)", header, rows)
