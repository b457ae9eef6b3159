"""The cases of the ArrayRecord suite."""

from __future__ import annotations

import functools
import subprocess
from pathlib import Path

from .. import environments
from ..harness import best, compare, generated, measure
from .workloads import BATCH, RECORDS

OURS, THEIRS = "benchmarks.arrayrecord.ours:batches", "benchmarks.arrayrecord.with_grain:batches"


def folder_of(name: str) -> Path:
    def build(folder: Path) -> None:
        command = [environments.python("tensorflow"), "-m", "benchmarks.arrayrecord.build", name, str(folder)]
        subprocess.run(command, check=True, capture_output=True, env=environments.variables())

    return generated(f"arrayrecord-{name}", build) / "workload" / "1.0.0"


def shuffled(name: str) -> None:
    """Grain gets the best of no threads, a thread for each core, and a worker for each core."""
    folder = folder_of(name)
    ways = {"batches": ("batches", 0), "batches, 2 workers": ("persistent", 2)}
    found = {title: measure(None, OURS, folder=folder, interface=way, workers=n) for title, (way, n) in ways.items()}
    setups = [measure("grain", THEIRS, folder=folder, threads=t, workers=w) for t, w in ((0, 0), (2, 0), (0, 2))]
    compare(f"ArrayRecord {name}, shuffled batches of {BATCH}", found, {"Grain": best(*setups)})


CASES = {name: functools.partial(shuffled, name) for name in RECORDS}
