"""Threads for work on many files: some that the caller waits for, and some that it does not."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS = 8
"""How many requests a process has under way at a time."""
_PARTING_SECONDS = 2


def in_threads(fn: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`map`. The first error drops what has not begun, and no thread outlives the call."""
    if min(threads, len(items)) < 2:
        return list(map(fn, items))
    pool = ThreadPoolExecutor(threads, "torchrec_io-files")
    try:
        return list(pool.map(fn, items))
    finally:
        pool.shutdown(cancel_futures=True)


class Background:
    """Jobs that are only hints, run in order by threads that end when there are none. A job must not raise."""

    def __init__(self, threads: int) -> None:
        self._most, self.pid, self.stopped = threads, os.getpid(), False
        self._jobs: collections.deque[Callable[[], object]] = collections.deque()
        self._threads: set[threading.Thread] = set()
        self.lock = threading.RLock()

    @property
    def is_live(self) -> bool:
        """False once stopped, and in a forked child, which has none of its threads."""
        return not self.stopped and self.pid == os.getpid()

    def submit(self, job: Callable[[], object]) -> None:
        with self.lock:
            self._jobs.append(job)
            if len(self._threads) < self._most and not self.stopped:
                thread = threading.Thread(target=self._work, name="torchrec_io-ahead", daemon=True)
                thread.start()
                self._threads.add(thread)

    def stop(self) -> None:
        """Drop the jobs that have not begun. One that has should look at `stopped`; it is not waited for long."""
        if self.is_live:
            self.stopped, deadline = True, time.monotonic() + _PARTING_SECONDS
            for thread in self._threads - {threading.current_thread()}:
                thread.join(max(deadline - time.monotonic(), 0))

    def _work(self) -> None:
        while True:
            with self.lock:
                if self.stopped or not self._jobs:
                    self._threads.discard(threading.current_thread())
                    return
                job = self._jobs.popleft()
            job()
