"""The child process that times one contender. It needs only the standard library."""

from __future__ import annotations

import importlib
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

PASSES, LEAST_SECONDS, SECONDS = 7, 0.5, 3.0


class Job(NamedTuple):
    """`run` makes one pass. `tally` gives an item's count of records and a sum over its values."""

    run: Callable[[], Iterable[Any]]
    tally: Callable[[Any], tuple[int, float]]
    tidy: Callable[[], None] = lambda: None
    """Runs, untimed, before each warm pass."""


def private_megabytes(pid: int | str = "self") -> float:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(fields.get(name, "0").split()[0]) for name in ("RssAnon", "RssShmem")) / 1024


def main(target: str, arguments: dict[str, Any]) -> None:
    module, function = target.split(":")
    make = getattr(importlib.import_module(module), function)
    result: dict[str, float] = {"baseline_megabytes": private_megabytes()}
    began = time.perf_counter()
    job = make(**arguments)
    for _ in job.run():
        result.setdefault("first_item", time.perf_counter() - began)
    result["first_pass"] = time.perf_counter() - began
    began = time.perf_counter()
    tallies = [job.tally(item) for item in job.run()]
    tallied, is_slow = time.perf_counter() - began, result["first_pass"] > 3 * SECONDS
    result["records"], result["checksum"] = int(sum(t[0] for t in tallies)), float(sum(t[1] for t in tallies))
    times = [min(tallied, result["first_pass"])] if is_slow and tallied > 3 * SECONDS else []  # Two passes will do.
    while (len(times) < PASSES or sum(times) < LEAST_SECONDS) and sum(times) < SECONDS:
        job.tidy()
        began = time.perf_counter()
        for _ in job.run():
            pass
        times.append(time.perf_counter() - began)
    print("\n" + json.dumps({**result, "seconds": min(times)}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
