"""Reading ahead in threads."""

from __future__ import annotations

import atexit
import collections
import contextvars
import os
import threading
from collections.abc import Callable, Generator, Iterable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_NAME = "torchrec_io-read"


def map_ahead(
    fn: Callable[[T], R], tasks: Iterable[T], room: Callable[[], tuple[int, int, bool]]
) -> Generator[R, None, None]:
    """`map`, with results made before they are asked for. Closing the generator ends its threads.

    `room` gives the number of threads, which may grow, and of tasks to have under way, and whether the caller runs
    tasks too when it would otherwise wait.
    """
    if not room()[0]:
        yield from (fn(task) for task in tasks)
        return
    # A ThreadPoolExecutor's futures cost the consumer about as much as all else it does for a batch.
    inbox: SimpleQueue[Any] = SimpleQueue()
    pending: collections.deque[SimpleQueue[Any]] = collections.deque()
    pool: list[threading.Thread] = []
    closed, pid = threading.Event(), os.getpid()

    def serve() -> None:
        while (job := inbox.get()) and not closed.is_set():
            try:
                job[1].put((fn(job[0]), None))
            except BaseException as error:
                job[1].put((None, error))

    def close() -> None:
        closed.set()
        for _ in pool:
            inbox.put(None)
        for thread in pool if pid == os.getpid() and threading.current_thread() not in pool else ():
            if thread.is_alive():  # An interrupt may have come while it was being started.
                thread.join()

    def next_result() -> R:
        while helps and pending[0].empty():
            try:
                task, outbox = inbox.get_nowait()
            except Empty:
                break
            try:
                outbox.put((fn(task), None))
            except Exception as failure:
                outbox.put((None, failure))
        result, error = pending.popleft().get()
        if error:
            raise error
        return result

    atexit.register(close)  # No thread may be inside torch or a kernel while the interpreter shuts down.
    try:
        for task in tasks:
            threads, ahead, helps = room()
            if len(pool) < threads:
                pool.append(
                    threading.Thread(target=contextvars.copy_context().run, args=(serve,), name=_NAME, daemon=True)
                )
                pool[-1].start()
            pending.append(SimpleQueue())
            inbox.put((task, pending[-1]))
            while len(pending) > ahead:
                yield next_result()
        while pending:
            yield next_result()
    finally:
        atexit.unregister(close)
        close()
