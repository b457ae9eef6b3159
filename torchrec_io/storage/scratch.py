"""Small files that a process shares with its DataLoader workers, and that end with it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import socket
import stat
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._compat.processes import is_spawning
from .arrays import made_once, write_arrays
from .locks import locked


def user_temp_directory() -> Path:
    root = Path(tempfile.gettempdir(), f"torchrec_io-{os.getuid()}")
    root.mkdir(0o700, exist_ok=True)
    found = root.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(f"{root} belongs to another user; set TMPDIR to a directory of your own")
    return root


main_pid: Callable[[], int] = os.getpid
"""This process, or the one that it works for. The runtime, which knows of workers, replaces it."""


@functools.cache
def _host() -> str:
    """Names the space in which process ids mean something; containers may share a temporary directory."""
    space = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    return hashlib.sha256(f"{socket.gethostname()} {space}".encode()).hexdigest()[:8]


def _process_directory() -> Path:
    root = user_temp_directory()
    own = root / f"run-{_host()}-{main_pid()}"
    if not own.exists():
        for other in root.glob(f"run-{_host()}-*"):
            try:
                os.kill(int(other.name.rpartition("-")[2]), 0)
            except (ProcessLookupError, PermissionError):
                shutil.rmtree(other, ignore_errors=True)
    return own


def _remove(token: str, pid: int) -> None:
    if pid == os.getpid() == main_pid():
        with contextlib.suppress(OSError):
            own = user_temp_directory() / f"run-{_host()}-{pid}"
            shutil.rmtree(own / token, ignore_errors=True)
            own.rmdir()


class Scratch:
    """A directory that is the same in this process and its workers. A copy of the object gets another."""

    def __init__(self, token: str | None = None) -> None:
        self._token = token or uuid.uuid4().hex
        weakref.finalize(self, _remove, self._token, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self._token if is_spawning() else None,)

    def path(self, name: str) -> Path:
        """The path of a file in the directory, which may not exist yet."""
        return _process_directory() / self._token / name

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[Path]:
        """The path of a file in the directory, for the caller alone while the context lasts."""
        path = self.path(name)
        with locked(path.with_suffix(".lock")):
            yield path


class Memo:
    """Arrays that are worked out once, by whichever of a process and its workers needs them first."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._known: dict[Any, dict[str, np.ndarray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_scratch": self._scratch, "_known": {}}

    @property
    def token(self) -> str:
        """The same in a process and its workers."""
        return self._scratch._token

    def __contains__(self, key: Any) -> bool:
        return key in self._known

    def get(self, key: Any, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """`compute` gives int64 arrays by name, each whole or in pieces."""
        if key not in self._known:
            path = self._scratch.path(hashlib.sha256(repr(key).encode()).hexdigest()[:16])

            def make() -> None:
                arrays = compute()
                with open(path, "wb") as out:
                    write_arrays(out, None, arrays)

            self._known[key] = made_once(path, self._scratch.locked(path.name), make).arrays
        return self._known[key]
