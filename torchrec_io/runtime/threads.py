"""Reading ahead in threads."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..cores import usable_cores

T = TypeVar("T")
R = TypeVar("R")

_NAME = "torchrec_io-read"
_MOST_THREADS = 4


def default_threads(workers: int, has_maps: bool) -> int:
    """Threads for the main process, or for each of its workers. With 0, reading happens in the caller."""
    if chosen := os.environ.get("TORCHREC_IO_THREADS"):
        if not chosen.isdigit():
            raise ValueError(f"TORCHREC_IO_THREADS must be a whole number, not {chosen!r}")
        return min(int(chosen), 1) if has_maps else int(chosen)
    if workers:  # They read ahead already.
        return 0
    return 1 if has_maps else min(usable_cores(), _MOST_THREADS)


def map_ahead(fn: Callable[[T], R], tasks: Iterable[T], threads: int, ahead: int) -> Generator[R, None, None]:
    """`map`, with up to `ahead` results made before they are asked for. Closing the generator ends its threads."""
    if not threads:
        yield from (fn(task) for task in tasks)
        return
    pool, pid = ThreadPoolExecutor(threads, _NAME), os.getpid()
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for task in tasks:
            pending.append(pool.submit(fn, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if pid == os.getpid():  # A forked child has none of the threads.
            pool.shutdown(wait=not threading.current_thread().name.startswith(_NAME), cancel_futures=True)
