"""Work that the ranks and workers of one machine share, a part at a time. None waits for another that has not begun."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from .._support.progress import progress_bar
from .arrays import read_arrays, write_arrays
from .locks import locked
from .scratch import Scratch

PARTS = 64
"""The fewest parts to cut work into."""

_KEPT = 32
_own = Scratch()


def own_folder() -> Path:
    """That of this process and its workers."""
    return _own.path("shared")


job_folder: Callable[[], Path] = own_folder
"""The runtime, which knows of ranks, replaces it."""


def shared(key: str, count: int, compute: Callable[[int], np.ndarray], title: str) -> Iterator[np.ndarray]:
    """`compute` of each number below `count`, which runs in whichever process with this key comes to it first."""
    folder = job_folder() / key
    with contextlib.suppress(OSError):  # A chain that is built anew in each epoch must not fill the disk.
        for old in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
            shutil.rmtree(old, ignore_errors=True)

    def part(number: int, wait: bool) -> np.ndarray:
        path = folder / str(number)
        with locked(path.with_suffix(".lock"), wait):
            if found := read_arrays(path):
                return found.arrays["part"]
            made = compute(number)
            with contextlib.suppress(FileNotFoundError), open(path, "wb") as out:  # Its owner may have finished.
                write_arrays(out, None, {"part": made})
            return made

    with progress_bar(title, count, " parts") as progress:
        for number in range(count):
            with contextlib.suppress(BlockingIOError):
                part(number, wait=False)
            progress.update(1)
    return (part(number, wait=True) for number in range(count))
