"""The cases of the MindRecord suite. Both sides read files that MindSpore wrote."""

from __future__ import annotations

import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from .. import environments
from ..harness import DATA, Result, best, compare, each_interface, generated, measure
from . import workloads

OURS, THEIRS = "benchmarks.mindrecord.ours", "benchmarks.mindrecord.with_mindspore"


def path_of(name: str) -> Path:
    def write(folder: Path) -> None:
        code = f"import sys; from {THEIRS} import make; make(*sys.argv[1:])"
        command = [environments.python("mindspore"), "-c", code, name, folder / name]
        subprocess.run(command, check=True, env=environments.variables())

    return generated(f"mindrecord-{name}", write) / f"{name}0"


def writing(environment: str | None, target: str, key: str = "path", **arguments: Any) -> Result:
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        return measure(environment, target, **{key: f"{folder}/set"}, **arguments)


def batches(name: str) -> None:
    where = {"name": name, "path": path_of(name)}
    found = each_interface(lambda way, n: measure(None, f"{OURS}:batches", interface=way, workers=n, **where))
    peer = best(*(measure("mindspore", f"{THEIRS}:batches", **where, workers=n) for n in (1, 2)))
    compare(f"MindRecord {name}, shuffled batches", found, {"MindDataset": peer})


def read(name: str) -> None:
    found = measure(None, f"{OURS}:read", path=path_of(name))
    peer = best(*(measure("mindspore", f"{THEIRS}:read", path=path_of(name), consumers=n) for n in (1, 2)))
    compare(f"MindRecord {name}, FileReader", {"FileReader": found}, {"MindSpore": peer})


def write(name: str, sizes: tuple[int, ...] = (100, 10_000), count: int | None = None) -> None:
    """Ours is timed with the fewest rows a call, and waits for the disk; MindSpore gets its best, and does not."""
    found = writing(None, f"{OURS}:write", name=name, at_once=sizes[0], count=count)
    peer = best(*(writing("mindspore", f"{THEIRS}:write", name=name, at_once=n, count=count) for n in sizes))
    compare(f"MindRecord {name}, FileWriter, rows a call: {sizes}", {"FileWriter": found}, {"MindSpore": peer})


def write_3gb() -> None:
    found = writing(None, f"{OURS}:write_3gb", name="blobs", count=27_300)
    compare("MindRecord, writing 3 GB", {"FileWriter": found}, {})


def convert() -> None:
    for name in ("tokens", "clicks", "blobs"):
        run = functools.partial(writing, None, f"{OURS}:converted", "output", path=path_of(name))
        compare(f"converting {name}", {f"to_{kind}": run(format=kind) for kind in ("tfrecord", "mindrecord")}, {})


CASES = {
    **{name: functools.partial(batches, name) for name in workloads.SCHEMAS},
    **{f"{name}_read": functools.partial(read, name) for name in workloads.SCHEMAS},
    **{f"{name}_write": functools.partial(write, name) for name in workloads.SCHEMAS},
    "clicks_write": functools.partial(write, "clicks", count=5000),  # MindSpore takes 20 s for all the rows.
    "row_a_call": functools.partial(write, "tokens", (1,), 5000),
    "write_3gb": write_3gb,
    "convert": convert,
}
