"""The cases of the packing suite. Their "records" are tokens, padding not counted."""

from __future__ import annotations

import math
import os
from typing import Any

from ..harness import Result, best, compare, generated, measure
from . import workloads

HERE = "benchmarks.packing"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def run(peer: str | None, method: str, **options: Any) -> Result:
    folder, module = generated("packing", workloads.write), f"with_{peer}" if peer else "ours"
    return measure(peer, f"{HERE}.{module}:rows", folder=folder, method=method, **options)


def against_grain(method: str, name: str, setups: list[dict[str, int]]) -> None:
    """A pass of Grain's is as many rows of an endless iterator, so the two agree only roughly on the tokens."""
    ours = {method: run(None, method), f"{method}, labels=True": run(None, method, labels=True)}
    peer = best(*(run("grain", method, **setup) for setup in setups))
    for result in ours.values():
        if not math.isclose(result.checksum, peer.checksum, rel_tol=0.1):
            raise RuntimeError(f"{method} delivered {result[:2]}, but Grain delivered {peer[:2]}")
    compare(f"{method}, in tokens", ours, {f"Grain's {name}": peer}, same_data=False)


def chunk() -> None:
    against_grain("chunk", "ConcatThenSplit", [{"workers": n} for n in (0, CORES)])


def pack() -> None:
    against_grain("pack", "FirstFit", [{"workers": n, "bins": bins} for n in (0, CORES) for bins in (32, 256)])


def mix() -> None:
    """Weights like the sets' own shares of the tokens give documents as long as the one source's."""
    ours = {f"mix by tokens, {':'.join(map(str, w))}": run(None, "chunk", weights=w) for w in ([2, 5, 9], [1, 1, 1])}
    compare("a token mix, chunked, in tokens", ours, {"one source": run(None, "chunk")}, same_data=False)


CASES = {"chunk": chunk, "pack": pack, "mix": mix}
