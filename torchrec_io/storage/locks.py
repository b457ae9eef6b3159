"""A lock on a file, for taking turns among threads and processes. It ends with a process that is killed."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


class NoLocks(OSError):
    """The file system has none, as Lustre without its `flock` option."""


def flock(descriptor: int, how: int) -> None:
    try:
        fcntl.flock(descriptor, how)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise NoLocks(error.errno, f"the file system does not lock files ({error.strerror})") from None
        raise


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[int]:
    """The descriptor of the file, which is made if need be, for the caller alone while the context lasts.

    Without `wait`, raises `BlockingIOError` if another has it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield descriptor
        finally:
            flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a forked child has the descriptor too.
    finally:
        os.close(descriptor)
