"""The cases of the training suite."""

from __future__ import annotations

import itertools
import json
import time
import tracemalloc
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io._support.machine import usable_cores
from torchrec_io.plan.order import Layout
from torchrec_io.plan.plan import Plan, Position, Settings, Turns
from torchrec_io.plan.steps import Share

from ..harness import generated
from ..tfrecord import ours, workloads
from ..tfrecord.suite import folder_of


def seconds(run: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times)


def drain(items: Iterable[Any]) -> None:
    for _ in items:
        pass


def resume() -> None:
    def write(folder: Path) -> None:
        with rio.TFRecordWriter(folder / "data", shards=8) as writer:
            for start in range(0, 10_000_000, 1_000_000):
                writer.write_batch({"id": np.arange(start, start + 1_000_000)})

    def make(state: Any = None) -> rio.Loader:
        loader = rio.Loader(rio.TFRecordDataset(generated("ten_million", write)).shuffle().batch(1000))
        if state:
            loader.load_state_dict(state)
        return loader

    loader = make()
    drain(itertools.islice(loader, 9000))
    state = loader.state_dict()
    fresh, resumed = seconds(lambda: next(iter(make()))), seconds(lambda: next(iter(make(state))))
    print(f"\n10 million records: first batch after {fresh:.3f} s at 0% and {resumed:.3f} s at 90%")
    print(f"  the state is {len(json.dumps(state))} bytes")


def plan() -> None:
    class Facts:
        def layouts(self) -> list[Layout]:
            return [Layout(np.full(10_000, 200_000), np.full(10_000, 100 << 20))]

    def first_step() -> None:
        next(Plan(Settings(shuffled=True, batch_size=256), Facts()).walk(Position(), Share(1000, 1024), Turns()))

    first = seconds(first_step, 1)
    tracemalloc.start()
    first_step()
    megabytes = tracemalloc.get_traced_memory()[1] >> 20
    print(f"\n2 billion records on 1,024 ranks: first step in {first:.3f} s, {megabytes} MB")
    tracemalloc.stop()


def padding() -> None:
    ds = ours.dataset("tokens", str(folder_of("tokens"))).shuffle()
    print("\nPadding on tokens, 8 ranks")
    for name, batches in {
        "batch(256)": ds.batch(256),
        "batch(max_tokens=32768)": ds.batch(max_tokens=32768, by="ids"),
        "pack(512)": ds.pack("ids", 512).batch(64),
        "pack(2048)": ds.pack("ids", 2048).batch(16),
    }.items():
        ranks = [batches.shard(rank, 8) for rank in range(8)]
        real, padded = np.sum([(int(b["ids_length"].sum()), b["ids"].numel()) for rank in ranks for b in rank], axis=0)
        print(f"  {name:26}{1 - real / padded:7.2%}, lengths {sorted(set(map(len, ranks)))}")


def threads() -> None:
    counts = [count for count in (1, 2, 4, 8, 16) if count <= usable_cores()]
    print(
        f"\nThousands of records a second by threads\n  {'':8}"
        + "".join(f"{count:>8}" for count in [*counts, "default"])
    )
    for name, workload in workloads.MAIN.items():
        ds = ours.dataset(name, str(folder_of(name))).shuffle().batch(workload.batch).repeat(2)
        loaders = [DataLoader(chosen, batch_size=None) for chosen in (*map(ds.threads, counts), ds)]
        rates = [2 * workload.records / seconds(lambda loader=loader: drain(loader), 3) for loader in loaders]
        print(f"  {name:8}" + "".join(f"{rate / 1000:8.0f}" for rate in rates), flush=True)


def gpu() -> None:
    if not torch.cuda.is_available():
        print("\nNo GPU, so the GPU case is left out")
        return
    print(f"\nSteps a second on {torch.cuda.get_device_name()}")
    ds = ours.dataset("tokens", str(folder_of("tokens"))).slice(0, 100_000).shuffle().batch(256, multiple_of=64)
    for width, layers in ((64, 1), (128, 2), (256, 4)):
        blocks = [m for _ in range(layers) for m in (torch.nn.Linear(width, width), torch.nn.GELU())]
        model = torch.nn.Sequential(torch.nn.Embedding(32000, width), *blocks, torch.nn.Linear(width, 10)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def train(batches: Iterable[Any], model: Any = model, optimizer: Any = optimizer) -> None:
            for batch in batches:
                scores = model(batch["ids"]).sum(1) / batch["ids_length"][:, None]
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores, batch["label"]).backward()
                optimizer.step()
            torch.cuda.synchronize()

        loader = rio.Loader(ds, "cuda")
        resident = list(loader)
        times = [
            [seconds(lambda batches=batches: train(batches), 1) for batches in (resident, loader)] for _ in range(5)
        ]
        ready, fed = len(resident) / np.min(times, axis=0)
        print(
            f"  {layers} layers of {width}: {ready:.0f} on resident batches, {fed:.0f} from Loader ({fed / ready:.1%})"
        )


CASES = {"resume": resume, "plan": plan, "padding": padding, "threads": threads, "gpu": gpu}
