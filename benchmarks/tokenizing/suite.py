"""The cases of the tokenizing suite."""

from __future__ import annotations

import os
import tempfile
from typing import Any

from ..harness import DATA, Result, best, compare, generated, measure
from . import workloads

HERE = "benchmarks.tokenizing"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def run(peer: str | None, case: str, scratch: str, **options: Any) -> Result:
    folder, module = generated("tokenizing", workloads.write), f"with_{peer}" if peer else "ours"
    return measure(peer, f"{HERE}.{module}:{case}", folder=folder, scratch=scratch, **options)


def write() -> None:
    """Each side runs with the tokenizer's own threads, and with a process for each core."""
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        ours = {f"cache, {n} workers": run(None, "write", scratch, workers=n) for n in (0, CORES)}
        peer = best(*(run("datasets", "write", scratch, workers=n) for n in (0, CORES)))
    compare("tokenizing into a cache", ours, {"datasets": peer})


def read() -> None:
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        ours = {"batches": run(None, "read", scratch)}
        peers = {
            "datasets": run("datasets", "read", scratch, way="collator", workers=CORES),
            "datasets, from Arrow": best(
                *(run("datasets", "read", scratch, way="arrow", workers=n) for n in (0, CORES))
            ),
        }
    compare("reading tokens, shuffled and padded", ours, peers)


CASES = {"write": write, "read": read}
