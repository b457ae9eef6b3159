"""Whole commands in a process of their own, start-up included, with an empty cache."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .. import environments
from ..tfrecord.suite import folder_of

RUNS = 3

_VIEW = """
import sys, time
from torchrec_io import TFRecordDataset
began = time.perf_counter()
dataset = TFRecordDataset(sys.argv[1])
shown = repr(dataset) + dataset._repr_html_()
assert "A sample" in shown and "fails" not in shown
print(time.perf_counter() - began)
"""


def python(*arguments: object) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        variables, began = environments.variables(TORCHREC_IO_CACHE=cache), time.perf_counter()
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=variables)
        if done.returncode:
            raise RuntimeError(done.stdout[-2000:] + done.stderr[-2000:])
        return time.perf_counter() - began, done.stdout


def seconds(*arguments: object) -> float:
    return min(python("-m", "torchrec_io.cli", *arguments)[0] for _ in range(RUNS))


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e9


def start() -> None:
    print(f"\n--help: {seconds('--help'):.2f} s")
    for command in "inspect", "head", "count", "verify":
        print(f"{command} of a small file: {seconds(command, folder_of('small')):.2f} s")


def verify() -> None:
    start_up = seconds("verify", folder_of("small"))
    print(f"\nverify, of which {start_up:.2f} s is start-up")
    for name in "images", "images_x10", "tokens", "gzip":
        size, took = gigabytes(folder_of(name)), seconds("verify", folder_of(name))
        print(f"  {name:12}{size:6.2f} GB{took:7.2f} s{size / took:7.2f} GB/s")


def view() -> None:
    print("\nthe first view in a process (text and HTML), and inspect, with no index")
    for name in "images_x10", "tokens", "gzip":
        folder = folder_of(name)
        took = min(float(python("-c", _VIEW, folder)[1]) for _ in range(RUNS))
        print(f"  {name:12}{gigabytes(folder):6.2f} GB{took:7.2f} s{seconds('inspect', folder):7.2f} s")


def copy() -> None:
    print("\ncopying")
    with tempfile.TemporaryDirectory() as out:
        for name in "images", "tokens":
            folder = folder_of(name)
            took = seconds("convert", folder, f"{out}/resharded", "--shards", 3, "--overwrite")
            print(f"  {name:12}{gigabytes(folder):6.2f} GB  convert --shards 3{took:7.2f} s")


CASES = {"start": start, "verify": verify, "view": view, "copy": copy}
