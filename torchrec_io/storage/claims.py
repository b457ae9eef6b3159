"""Who makes which file of a folder, among processes on any machines. None waits for another that has not begun.

A claim only saves work: if two processes make one file, the first to finish gives it its name.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Protocol

from .folders import Folder, RemoteFolder

LOCK = ".cache.lock"
LEASE = ".cache.lease-"
RENEWAL_SECONDS, PATIENCE_SECONDS = 3.0, 20.0


class Claims(Protocol):
    pause: float
    """The seconds to wait before asking again for what others hold."""

    def take(self, number: int) -> bool:
        """Whether the file is now this process's to make."""

    def keep(self) -> None:
        """From now on, show that this process is alive. That may start a thread, so workers should be forked first."""

    def release(self, number: int) -> None: ...

    def close(self) -> None:
        """Release all."""


@contextlib.contextmanager
def claims_in(folder: Folder) -> Iterator[Claims]:
    with contextlib.closing(_Leases(folder) if isinstance(folder, RemoteFolder) else _Locks(folder)) as claims:
        yield claims


class _Locks:
    """A byte of one file for each. Unlike `flock`, such a lock ends with its process even if a forked child lives."""

    pause = 0.05

    def __init__(self, folder: Folder) -> None:
        self._descriptor = os.open(folder.path(LOCK), os.O_RDWR | os.O_CREAT, 0o666)

    def take(self, number: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)  # Any other means a file system without locks.
        return True

    def keep(self) -> None:
        pass

    def release(self, number: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, number)

    def close(self) -> None:
        os.close(self._descriptor)


class _Leases:
    """A small object for each, which its holder keeps changing. One that stays as it is may be taken over.

    So the machines' clocks need not agree.
    """

    pause = 0.5

    def __init__(self, folder: RemoteFolder) -> None:
        self._folder, self._lock, self._closed = folder, threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._renew, name="torchrec_io", daemon=True)
        self._held: set[int] = set()
        self._seen: dict[int, tuple[bytes, float]] = {}

    def take(self, number: int) -> bool:
        if (found := self._folder.read(f"{LEASE}{number}")) is not None:
            if number not in self._seen or self._seen[number][0] != found:
                self._seen[number] = found, time.monotonic()
            if time.monotonic() - self._seen[number][1] < PATIENCE_SECONDS:
                return False
        if self._write(number) != self._folder.read(f"{LEASE}{number}"):
            return False
        self._held.add(number)
        return True

    def keep(self) -> None:
        if not self._keeper.ident:
            self._keeper.start()

    def release(self, number: int) -> None:
        with self._lock:
            self._held.discard(number)
        self._folder.remove(f"{LEASE}{number}")

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            for number in list(self._held):
                self.release(number)
        if self._keeper.ident:
            self._keeper.join()

    def _renew(self) -> None:
        while not self._closed.wait(RENEWAL_SECONDS):
            for number in list(self._held):
                with self._lock, contextlib.suppress(OSError):
                    if number in self._held:
                        self._write(number)

    def _write(self, number: int) -> bytes:
        self._folder.write(f"{LEASE}{number}", token := uuid.uuid4().hex.encode())
        return token
