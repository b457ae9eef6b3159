"""The base of writers: how one ends, and who may use it."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from typing import Any, NoReturn, Self

from .atomic import PendingFiles

_LIVE: weakref.WeakSet[Writer] = weakref.WeakSet()


class Writer(ABC):
    """Its files are discarded if a `with` block raises, or if it is dropped before it has finished.

    Threads may share it, since public methods hold the lock `_turn`. In a forked process, taking that raises.
    """

    def __init__(self, path: str, files: PendingFiles) -> None:
        self._files, self._elsewhere = files, _Elsewhere(path, os.getpid())
        # A signal handler or a generator of records may call the writer from the thread that is in it.
        self._turn: Any = threading.RLock()
        self._warnings_if_dropped: list[str] = []
        weakref.finalize(self, _abandon, files, os.getpid(), self._warnings_if_dropped)
        _LIVE.add(self)

    def __reduce__(self) -> NoReturn:
        self._elsewhere.refuse("pickled or copied")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        if kind is None:
            self._finish()
        elif self._turn is not self._elsewhere:
            with self._turn:
                if self._files.is_open:
                    self._files.discard()

    @abstractmethod
    def _finish(self) -> None:
        """Complete the files and publish them."""


def _abandon(files: PendingFiles, pid: int, messages: list[str]) -> None:
    if pid == os.getpid() and files.is_open:
        files.discard()
        for message in messages:
            warnings.warn(message, RuntimeWarning, stacklevel=1)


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
