"""The cases of the text suite."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

from ..harness import DATA, Result, best, compare, each_interface, generated, measure
from . import workloads

HERE = "benchmarks.text"
LARGE = [name for name in workloads.WORKLOADS if name.endswith("_3gb")]


def folder_of(name: str) -> Path:
    return generated(name, functools.partial(workloads.write, name))


def ours(name: str, interface: str = "batches", workers: int = 0) -> Result:
    return measure(None, f"{HERE}.ours:read", name=name, folder=folder_of(name), interface=interface, workers=workers)


def peer(name: str) -> dict[str, Result]:
    folder = folder_of(name)
    if name.startswith("libsvm"):
        return {"scikit-learn": measure(None, f"{HERE}.with_sklearn:read", folder=folder)}
    setups = [{}, {"readers": 2}, *[{"readers": 2, "whole_rows": True}] * name.startswith("csv")]
    target = f"{HERE}.with_tensorflow:read"
    return {"tf.data": best(*(measure("tensorflow", target, name=name, folder=folder, **setup) for setup in setups))}


def main(name: str) -> None:
    compare(name, {"batches": ours(name)}, peer(name))


def interfaces(name: str) -> None:
    """Every interface, also beside an IterableDataset of a few lines that does not shuffle."""
    peers, where = peer(name), {"name": name, "folder": folder_of(name)}
    for workers in (0, 2):
        peers[f"Python, {workers} workers"] = measure(None, f"{HERE}.with_python:read", workers=workers, **where)
    compare(name, each_interface(functools.partial(ours, name)), peers)


def large(name: str) -> None:
    """Memory on one file of 3 GB, which is removed afterwards."""
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        workloads.write(name, Path(folder))
        compare(name, {"batches": measure(None, f"{HERE}.ours:read", name=name, folder=folder)}, {})


CASES = {
    **{name: functools.partial(large if name in LARGE else main, name) for name in workloads.WORKLOADS},
    **{name: functools.partial(interfaces, name) for name in ("lines", "csv", "libsvm")},
}
