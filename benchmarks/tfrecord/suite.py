"""The cases of the TFRecord suite."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import numpy as np

from torchrec_io.formats.tfrecord.source import TFRecordSource

from ..harness import DATA, Result, best, compare, each_interface, generated, measure
from . import workloads

HERE = "benchmarks.tfrecord"
WRITTEN = {"tokens": 100_000, "clicks": 30_000, "raw": 20_000, "speech": 500, "images": 2_000, "strings": 50_000}


def folder_of(name: str) -> Path:
    return generated(name, functools.partial(workloads.write, name))


def ours(name: str, interface: str = "batches", workers: int = 0) -> Result:
    return measure(None, f"{HERE}.ours:read", name=name, folder=folder_of(name), interface=interface, workers=workers)


_best_setups: dict[str, dict[str, int]] = {}


def tf_data(name: str) -> Result:
    """Its setups are tried once in a run."""
    # Parallel readers win only with large records; with small ones they are several times slower.
    is_large = sum(path.stat().st_size for path in folder_of(name).iterdir()) > 5000 * workloads.WORKLOADS[name].records
    setups = [{}, {"buffer_size": 4 << 20}, *[{"readers": 2}] * (is_large or name == "many_files")]
    setups, target = [_best_setups[name]] if name in _best_setups else setups, f"{HERE}.with_tensorflow:read"
    results = [measure("tensorflow", target, name=name, folder=folder_of(name), **setup) for setup in setups]
    _best_setups[name] = setups[results.index(best(*results))]
    return best(*results)


def dali(name: str) -> Result:
    def write_indexes(indexes: Path) -> None:
        for path in workloads.files_in(folder_of(name)):
            index = TFRecordSource.open(path, raw=True).index
            np.savetxt(indexes / Path(path).name, np.column_stack(index.ranges(np.arange(len(index)))[1:]), "%d")

    where = {"folder": folder_of(name), "indexes": generated(f"{name}-indexes", write_indexes)}
    return best(*(measure("dali", f"{HERE}.with_dali:read", name=name, threads=n, **where) for n in (1, 2)))


def main(name: str) -> None:
    """Every interface beside tf.data and DALI."""
    found, peers = each_interface(functools.partial(ours, name)), {"tf.data": tf_data(name)}
    if name not in ("speech", "gzip"):
        peers["DALI"] = dali(name)
    compare(name, found, peers)


def records(name: str) -> None:
    """The DataLoader does the batching, as it does for the `tfrecord` package."""
    for workers in (0, 2):
        found = {interface: ours(name, interface, workers) for interface in ("records", "own collate")}
        peer = measure("tfrecord", f"{HERE}.with_tfrecord:read", name=name, folder=folder_of(name), workers=workers)
        compare(f"{name}, single records, {workers} workers", found, {"tfrecord": peer})


def other(name: str) -> None:
    if name in workloads.REAL and not os.environ.get("TORCHREC_IO_TEST_DATA"):
        print(f"\n{name} is left out, because TORCHREC_IO_TEST_DATA is not set")
        return
    compare(name, {"batches": ours(name)}, {"tf.data": tf_data(name)})


def lengths() -> None:
    folder = folder_of("tokens")
    found = {"max_tokens": ours("tokens", "max_tokens"), "pack": measure(None, f"{HERE}.ours:packed", folder=folder)}
    target = f"{HERE}.with_tensorflow:bucketed"
    peer = best(*(measure("tensorflow", target, folder=folder, parse_in_batches=way) for way in (True, False)))
    compare("tokens, by length", found, {"bucket_by_sequence_length": peer})


def write(name: str) -> None:
    """We wait for the disk at the end, and TensorFlow does not."""
    DATA.mkdir(exist_ok=True)
    where = {"name": name, "path": DATA / "written.tfrecord", "records": WRITTEN[name]}
    sizes = {"write": 1, "write_batch": 4 * workloads.WORKLOADS[name].batch}
    found = {way: measure(None, f"{HERE}.ours:write", at_once=size, **where) for way, size in sizes.items()}
    compare(f"writing {name}", found, {"TensorFlow": measure("tensorflow", f"{HERE}.with_tensorflow:write", **where)})


def long_epoch(name: str) -> None:
    """Starting and stopping workers is a large part of the short epochs in `main`."""
    peers = {"tf.data": tf_data(name), **({"DALI": dali(name)} if name.startswith("images") else {})}
    compare(name, {"batches": ours(name), "batches, 2 workers": ours(name, workers=2)}, peers)


def scale() -> None:
    names = ["tokens", "tokens_x10", "tokens_3gb", "images", "images_x10", "images_x20"]
    compare("more data", {name: ours(name) for name in names}, {}, same_data=False)


CASES = {
    **{name: functools.partial(main, name) for name in workloads.MAIN},
    **{f"{name}_records": functools.partial(records, name) for name in workloads.MAIN},
    **{name: functools.partial(other, name) for name in (*workloads.OTHER, *workloads.REAL)},
    **{name: functools.partial(long_epoch, name) for name in ("raw_x10", "speech_x10", "images_x10")},
    "lengths": lengths,
    **{f"{name}_write": functools.partial(write, name) for name in WRITTEN},
    "scale": scale,
}
