"""Running one function on many tasks: here, in threads, in processes of our own, or in a user's executor."""

from __future__ import annotations

import collections
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

import cloudpickle

from .._support.arguments import whole_number
from .._support.generators import seed_generators

R = TypeVar("R")
Spread = Callable[[Iterable[Any]], Iterator[R]]
"""`map` with the function given. It takes tasks only a little ahead of the results that are asked for."""

_UNKNOWN_WORKERS = 16

_inherited: Any = None
_unpickled = threading.local()


class Workers:
    """The options of a converter. `threads` are used if neither of the others is given."""

    def __init__(self, count: int, executor: Executor | None, threads: int = 0) -> None:
        if not (executor is None or isinstance(executor, Executor)):
            hint = "; for a Dask client, pass client.get_executor()" * hasattr(executor, "get_executor")
            raise TypeError(f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}{hint}")
        self._count, self._executor, self._threads = whole_number(count, "num_workers"), executor, threads

    @contextlib.contextmanager
    def running(self, fn: Callable[[Any], R]) -> Iterator[Spread[R]]:
        """Workers that this starts end with the context. A user's executor stays open."""
        count, executor = self._count, self._executor
        if executor is not None:
            sent = fn if isinstance(executor, ThreadPoolExecutor) else _Pickled(fn)
            yield functools.partial(_in_order, executor, sent, count or getattr(executor, "_max_workers", 0))
            return
        if count:
            context = multiprocessing.get_context(multiprocessing.get_start_method(allow_none=True) or _usual_start())
            given = fn if context.get_start_method() == "fork" else _Pickled(fn)
            executor, fn = ProcessPoolExecutor(count, context, _start_worker, (given,)), _call_inherited
        elif (count := self._threads) > 1:
            executor = ThreadPoolExecutor(count, "torchrec_io")
        else:
            yield functools.partial(map, fn)
            return
        try:
            yield functools.partial(_in_order, executor, fn, count)
        finally:
            executor.shutdown(cancel_futures=True)


def _usual_start() -> str:
    """Asking for the default context would keep the user from choosing another later."""
    return multiprocessing.get_all_start_methods()[0]


def _in_order(executor: Executor, fn: Callable[[Any], R], workers: int, tasks: Iterable[Any]) -> Iterator[R]:
    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for task in tasks:
            pending.append(executor.submit(fn, task))
            if len(pending) > 2 * (workers or _UNKNOWN_WORKERS):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


class _Pickled:
    """A function, with any lambdas and closures, that each thread of a worker unpickles once for all its tasks."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        try:
            self._token, self._code = uuid.uuid4().hex, cloudpickle.dumps(fn)
        except (TypeError, pickle.PicklingError) as error:
            error.add_note("while sending the maps to workers; make that object in the map, or use no workers")
            raise

    def __call__(self, task: Any) -> Any:
        if getattr(_unpickled, "token", None) != self._token:
            _unpickled.fn, _unpickled.token = pickle.loads(self._code), self._token
        return _unpickled.fn(task)


def _start_worker(fn: Callable[[Any], Any]) -> None:
    global _inherited
    _inherited = fn
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if "torch" in sys.modules:  # As in a DataLoader's worker.
        sys.modules["torch"].set_num_threads(1)
        seed_generators(uuid.uuid4().int)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _call_inherited(task: Any) -> Any:
    return _inherited(task)
