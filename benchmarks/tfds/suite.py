"""The cases of the TFDS suite."""

from __future__ import annotations

import functools
import subprocess
import tempfile
from pathlib import Path

from .. import environments
from ..harness import DATA, compare, generated, measure
from .workloads import ROBOTS

OURS, THEIRS = "benchmarks.tfds.ours", "benchmarks.tfds.with_tfds"


def folder_of(name: str) -> Path:
    def build(folder: Path) -> None:
        command = [environments.python("tensorflow"), "-m", "benchmarks.tfds.build", name, str(folder)]
        subprocess.run(command, check=True, capture_output=True, env=environments.variables())

    return generated(f"tfds-{name}", build) / "workload" / "1.0.0"


def windows(name: str) -> None:
    """Shuffled windows. Ours are shuffled perfectly, and tf.data's within a buffer of about 50 episodes."""
    where = {"name": name, "folder": folder_of(name)}
    found = {"windows": measure(None, f"{OURS}:windows", **where)}
    if ROBOTS[name].side:
        with tempfile.TemporaryDirectory(dir=DATA) as scratch:
            found["windows, from a cache"] = measure(None, f"{OURS}:windows", cache=Path(scratch, "cache"), **where)
    setups = {"TFDS": False, "TFDS, pixels in buffer": True} if ROBOTS[name].side else {"TFDS": False}
    peers = {k: measure("tensorflow", f"{THEIRS}:windows", decode_first=way, **where) for k, way in setups.items()}
    compare(f"{name}, shuffled windows of {ROBOTS[name].window}", found, peers)


def in_order() -> None:
    where = {"name": "rlds", "folder": folder_of("rlds"), "shuffled": False}
    peer = measure("tensorflow", f"{THEIRS}:windows", decode_first=True, **where)
    compare("rlds, windows in order", {"windows": measure(None, f"{OURS}:windows", **where)}, {"TFDS": peer})


def jpeg() -> None:
    """We always antialias; tf.data by default does not."""
    folder, setups = folder_of("jpeg"), {"tf.data": False, "tf.data, antialiased": True}
    found = {"batches": measure(None, f"{OURS}:photos", folder=folder)}
    peers = {k: measure("tensorflow", f"{THEIRS}:photos", folder=folder, antialias=way) for k, way in setups.items()}
    compare("JPEG, decoded and resized to 224", found, peers)


CASES = {**{name: functools.partial(windows, name) for name in ROBOTS}, "rlds_in_order": in_order, "jpeg": jpeg}
