"""What lets threads share a writer, and keeps other processes from using it."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, NoReturn

_LIVE: weakref.WeakSet[Exclusive] = weakref.WeakSet()


class Exclusive:
    """The base of writers, whose public methods hold the lock `_turn`. In a forked process, taking it raises."""

    def __init__(self, path: str) -> None:
        self._elsewhere = _Elsewhere(path, os.getpid())
        # A signal handler or a generator of records may call the writer from the thread that is in it.
        self._turn: Any = threading.RLock()
        _LIVE.add(self)

    def __reduce__(self) -> NoReturn:
        self._elsewhere.refuse("pickled or copied")

    @property
    def _is_inherited(self) -> bool:
        return self._turn is self._elsewhere


class _Elsewhere:
    """Takes the lock's place after a fork. So a write need not ask for the process id, nor wait for a lost thread."""

    def __init__(self, path: str, pid: int) -> None:
        self._path, self._pid = path, pid

    def __enter__(self) -> NoReturn:
        self.refuse(f"used in process {os.getpid()}")

    acquire = __enter__

    def __exit__(self, *error: object) -> None:
        pass

    def refuse(self, what: str) -> NoReturn:
        raise RuntimeError(
            f"the writer of {self._path!r} cannot be {what}: only process {self._pid}, which opened it, can store "
            "records. Return the records to that process and write them there, use threads, or open a writer with "
            "a name of its own in each process"
        )


def _disown() -> None:
    for writer in _LIVE:
        writer._turn = writer._elsewhere


os.register_at_fork(after_in_child=_disown)
