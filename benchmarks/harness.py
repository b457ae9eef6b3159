"""Running contenders one at a time, and comparing them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import environments
from .job import private_megabytes

DATA = Path(os.environ.get("BENCH_DATA", environments.ROOT / ".bench"))


class Result(NamedTuple):
    """`seconds` is the best warm pass. The first pass and first item count from opening, with an empty cache."""

    records: int
    checksum: float
    seconds: float
    first_pass: float
    first_item: float
    megabytes: float

    @property
    def rate(self) -> float:
        return self.records / self.seconds


def generated(name: str, write: Callable[[Path], Any]) -> Path:
    """The folder of a workload, which `write` fills the first time. Its files are read into the page cache."""
    folder, done = DATA / name, DATA / f"{name}.done"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write(folder)
        done.touch()
    with open(os.devnull, "wb") as nowhere:
        for path in filter(Path.is_file, folder.rglob("*")):
            with open(path, "rb") as file:
                shutil.copyfileobj(file, nowhere, 1 << 20)
    return folder


def measure(environment: str | None, target: str, **arguments: Any) -> Result:
    """Time `module:function`, which takes the arguments and returns a `Job`, in a process of its own."""
    command = [environments.python(environment), "-m", "benchmarks.job", target, json.dumps(arguments, default=str)]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log, env=environments.variables(TORCHREC_IO_CACHE=cache))
        peak = 0.0
        while child.poll() is None:
            with contextlib.suppress(OSError):
                peak = max(peak, private_megabytes(child.pid))
            time.sleep(0.05)
        log.seek(0)
        output = log.read()
    if child.returncode:
        raise RuntimeError(f"{target} failed:\n{output[-4000:]}")
    found = json.loads(next(line for line in reversed(output.splitlines()) if line.startswith('{"baseline')))
    return Result(megabytes=max(peak - found.pop("baseline_megabytes"), 0), **found)


def each_interface(run: Callable[[str, int], Result]) -> dict[str, Result]:
    """One row of the matrix. `run` takes the name of an interface and a number of workers."""
    found = {way: run(way, 0) for way in ("batches", "Loader", "records", "indexed")}
    return found | {f"{way}, 2 workers": run(way, 2) for way in ("batches", "persistent", "records", "indexed")}


def best(*results: Result) -> Result:
    """The fastest of a peer's setups."""
    return max(results, key=lambda result: result.rate)


def compare(title: str, ours: Mapping[str, Result], peers: Mapping[str, Result], same_data: bool = True) -> None:
    """Print a table of all the results, with our ratio to each peer, after checking that they agree on the data."""
    results = {**ours, **peers}
    first = next(iter(results.values()))
    for name, result in results.items():
        if same_data and (
            result.records != first.records or not math.isclose(result.checksum, first.checksum, rel_tol=1e-6)
        ):
            raise RuntimeError(f"{title}: {name} delivered {result[:2]}, but the first contender delivered {first[:2]}")
    print(f"\n{title}\n  {'':28}{'records/s':>11}{'first pass':>12}{'first item':>12}{'memory':>9}  ratio")
    for name, result in results.items():
        ratios = ", ".join(f"{result.rate / peer.rate:.1f}x {label}" for label, peer in peers.items() if name in ours)
        times = f"{result.first_pass:>11.2f}s{result.first_item:>11.2f}s"
        print(f"  {name:28}{result.rate:>11,.0f}{times}{result.megabytes:>6.0f} MB  {ratios}", flush=True)
    with open(DATA / "results.jsonl", "a") as out:
        print(json.dumps({"title": title, **{name: result._asdict() for name, result in results.items()}}), file=out)
