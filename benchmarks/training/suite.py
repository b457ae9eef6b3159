"""The cases of the training suite."""

from __future__ import annotations

import itertools
import json
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np

import torchrec_io as rio
from torchrec_io.plan.order import Layout
from torchrec_io.plan.plan import Plan, Position, Settings, Turns
from torchrec_io.plan.settings import Facts
from torchrec_io.plan.steps import Share

from ..harness import generated
from ..tfrecord import ours
from ..tfrecord.suite import folder_of
from . import beside, hardware
from .timing import drain, seconds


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
    class Huge(Facts):
        def layouts(self) -> list[Layout]:
            return [Layout(np.full(10_000, 200_000), np.full(10_000, 100 << 20))]

    def first_step() -> None:
        next(Plan(Settings(shuffled=True, batch_size=256), Huge()).walk(Position(), Share(1000, 1024), Turns()))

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


CASES = {
    "resume": resume,
    "plan": plan,
    "padding": padding,
    "step": beside.step,
    "gil": beside.gil,
    "peers": beside.peers,
    "threads": hardware.threads,
    "gpu": hardware.gpu,
}
