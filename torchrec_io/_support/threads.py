"""The one way that the package runs threads: `Background`, and two kinds of `map` over it."""

from __future__ import annotations

import atexit
import collections
import contextvars
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar

REQUESTS = 8
"""How many requests to a store to have under way at once."""

LOOKUPS = 32
"""The same, for those with small replies."""

T = TypeVar("T")
R = TypeVar("R")


class Job(Generic[R]):
    """A call whose result is taken once. A `Future` costs the consumer about as much as all else in a batch."""

    def __init__(self, fn: Callable[..., R], arguments: tuple[Any, ...]) -> None:
        self._fn, self._arguments = fn, arguments
        self.outcome: SimpleQueue[Any] = SimpleQueue()

    def run(self, caught: type[BaseException]) -> None:
        try:
            self.outcome.put((self._fn(*self._arguments), None))
        except caught as error:
            self.outcome.put((None, error))

    def result(self) -> R:
        result, error = self.outcome.get()
        if error:
            raise error
        return result


class Background:
    """Runs jobs in order in up to `threads` threads, which end when there is no job.

    In a `with` block they wait for more instead, and its end stops them and waits for them.
    Unlike an executor, it takes jobs from a thread that outlives the main one.
    """

    def __init__(self, threads: int) -> None:
        self.threads, self.pid, self.stopped, self._stays = threads, os.getpid(), False, False
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._running: set[threading.Thread] = set()
        self.lock = threading.RLock()

    def __enter__(self) -> Self:
        self._stays = True
        return self

    def __exit__(self, *error: object) -> None:
        self.stop(None)

    @property
    def is_live(self) -> bool:
        """False once stopped, and in a forked child, which has none of its threads."""
        return not self.stopped and self.pid == os.getpid()

    def submit(self, fn: Callable[..., R], *arguments: Any) -> Job[R]:
        with self.lock:
            self._jobs.put(job := Job(fn, arguments))
            if len(self._running) < self.threads and not self.stopped:
                context = contextvars.copy_context()
                thread = threading.Thread(target=context.run, args=(self._serve,), name="torchrec_io", daemon=True)
                self._running.add(thread)
                thread.start()
        return job

    def help_until(self, job: Job[Any]) -> None:
        """In a `with` block, run jobs in the calling thread until this one is done or all have begun."""
        while job.outcome.empty():
            try:
                other = self._jobs.get_nowait()
            except Empty:
                return
            other.run(Exception)  # An interrupt is meant for the caller.

    def stop(self, seconds: float | None = 2) -> None:
        """Drop the jobs that have not begun, and wait so long for the others, which may look at `stopped`."""
        if not self.is_live:
            return
        self.stopped = True
        for _ in self._running.copy():
            self._jobs.put(None)
        self.join(seconds)

    def join(self, seconds: float | None) -> None:
        """Wait so long for the threads to end."""
        running, began = self._running.copy(), time.monotonic()
        for thread in () if threading.current_thread() in running else running:
            if thread.is_alive():  # An interrupt may have come while it was being started.
                thread.join(seconds and max(began + seconds - time.monotonic(), 0))

    def _serve(self) -> None:
        take = self._jobs.get if self._stays else self._take_or_leave
        while (job := take()) and not self.stopped:
            job.run(BaseException)

    def _take_or_leave(self) -> Job[Any] | None:
        with self.lock:
            if not self._jobs.empty():
                return self._jobs.get()
            self._running.discard(threading.current_thread())
            return None


def in_threads(fn: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`map`. The first error drops what has not begun, and no thread outlives the call."""
    if min(threads, len(items)) < 2:
        return list(map(fn, items))
    with Background(threads) as background:
        jobs = [background.submit(fn, item) for item in items]
        return [job.result() for job in jobs]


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
    pending: collections.deque[Job[R]] = collections.deque()

    def next_result() -> R:
        if helps:
            background.help_until(pending[0])
        return pending.popleft().result()

    with Background(0) as background:
        atexit.register(background.stop, None)  # No thread may be inside torch or a kernel as the interpreter ends.
        try:
            for task in tasks:
                background.threads, ahead, helps = room()
                pending.append(background.submit(fn, task))
                while len(pending) > ahead:
                    yield next_result()
            while pending:
                yield next_result()
        finally:
            atexit.unregister(background.stop)
