"""Doing the same for many files at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 8
"""How many requests a process has under way at a time."""


def in_threads(fn: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`map`. The first error drops what has not begun, and no thread outlives the call."""
    if min(threads, len(items)) < 2:
        return list(map(fn, items))
    pool = ThreadPoolExecutor(threads, "torchrec_io-files")
    try:
        return list(pool.map(fn, items))
    finally:
        pool.shutdown(cancel_futures=True)
