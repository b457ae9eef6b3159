"""The one bounded cache, shared by a user's processes, for indexes and plain copies of files.

Locks only spare work and keep the count of bytes exact. What is read is right without them: each writer has a file of
its own, which gets the entry's name when it is whole.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from .arrays import Arrays, made_once, write_arrays
from .locks import NoLocks, flock, locked
from .scratch import user_temp_directory

VERSION = 3
DEFAULT_LIMIT = 32 << 30
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}((\.[0-9a-f]{24})?\.part)?")
_ABANDONED_SECONDS = 3600
_RECOUNTS = 16  # For each filling of the cache.
COPY = "plain"
"""The kind of the entries that are copies of files."""

_uncounted: dict[tuple[int, Path], int] = {}  # The room that a process has taken in a cache since it swept that.


def directory() -> Path:
    """`TORCHREC_IO_CACHE`, else the user's cache directory, else (if that is read-only) a temporary one."""
    chosen = os.environ.get("TORCHREC_IO_CACHE")
    root = Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("torchrec_io")
    with contextlib.suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
    if os.access(root, os.W_OK | os.X_OK) and root.is_dir():
        return root
    if chosen:
        raise PermissionError(f"TORCHREC_IO_CACHE is {chosen!r}, which is not a writable directory")
    return user_temp_directory()


def limit() -> int:
    """`TORCHREC_IO_CACHE_LIMIT` in bytes. It may end in K, M, G or T."""
    spelled = os.environ.get("TORCHREC_IO_CACHE_LIMIT")
    if not spelled:
        return DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", spelled.strip().upper())):
        raise ValueError(f"TORCHREC_IO_CACHE_LIMIT must be a size such as 100G, not {spelled!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def entry(kind: str, *key: Any) -> Path:
    """The path for an entry. Only a hash of the key's `repr` is in its name."""
    return directory() / f"{kind}-{hashlib.sha256(repr((VERSION, key)).encode()).hexdigest()[:32]}"


def entries() -> list[tuple[Path, os.stat_result]]:
    """Every entry, least recently used first. Other files in the directory are not ours."""
    root = directory()
    return [(root / name, status) for name, status in _listing(root)]


def _listing(root: Path) -> list[tuple[str, os.stat_result]]:
    found = []
    with os.scandir(root) as listing:
        for item in listing:
            if _ENTRY.fullmatch(item.name):
                try:
                    found.append((item.name, item.stat()))
                except FileNotFoundError:
                    continue
    return sorted(found, key=lambda pair: max(pair[1].st_atime_ns, pair[1].st_mtime_ns))


def lock(path: Path, wait: bool = True) -> contextlib.AbstractContextManager[int]:
    """The lock for making an entry. Entries of a kind share 256 lock files, so never nest two of one kind."""
    kind, digest = path.name.split("-")
    return _locked(path.parent, f"{kind}-{digest[:2]}", wait)


@contextlib.contextmanager
def _locked(root: Path, name: str, wait: bool = True) -> Iterator[int]:
    """The descriptor of a lock file. Where that cannot be locked, one on this machine is, or else none."""
    with contextlib.ExitStack() as held:
        try:
            descriptor = held.enter_context(locked(root / "locks" / name, wait))
        except NoLocks:
            with contextlib.suppress(NoLocks):
                held.enter_context(locked(user_temp_directory() / "cache-locks" / name, wait))
            descriptor = os.open(root / "locks" / name, os.O_RDWR | os.O_CREAT, 0o600)
            held.callback(os.close, descriptor)
        yield descriptor


def touch(path: Path) -> bool:
    """Mark an entry as used, and say whether it is there."""
    try:
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    except FileNotFoundError:
        return False
    except PermissionError:  # Another user made it.
        pass
    return True


def clear() -> int:
    """Remove every entry that is not being written, and return the bytes freed. Running readers make theirs again."""
    with _ledger(directory()):
        return sum(status.st_size for path, status in entries() if _remove(path))


class Part:
    """An entry while it is written. Its length on the disk is the room that it has taken, so all processes count it."""

    def __init__(self, path: Path) -> None:
        self._entry, self._room, self.size = path, 0, 0
        self._path = path.with_suffix(f".{_machine()}{uuid.uuid4().hex[:16]}.part")
        with _ledger(path.parent), _explained(path):
            self._descriptor = self._create()

    def _create(self) -> int:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        with contextlib.suppress(NoLocks):
            flock(descriptor, fcntl.LOCK_EX)  # Tells it from what a killed process has left.
        return descriptor

    def reserve(self, size: int) -> bool:
        """Take room for `size` bytes in all. False if that has to wait for other copies that are being written.

        A copy must not wait while it holds room. Only indexes that are larger than the limit can exceed it.
        """
        if size <= self._room:
            return True
        size = max(size, min(self._room + self._room // 8, self._room + limit() // 64))
        with _explained(self._path), _ledger(self._path.parent) as ledger:
            counted, more = os.pread(ledger, 24, 0), size - self._room
            used = int(counted) if counted.strip().isdigit() else limit()
            # Machines that share a cache lose one another's counts, and a killed process leaves its parts.
            own = os.getpid(), self._path.parent
            _uncounted[own] = _uncounted.get(own, limit()) + more
            if used + more > limit() or _uncounted[own] > limit() // _RECOUNTS:
                _uncounted[own] = 0
                used, busy = _sweep(limit() - more, self._path)
                if busy and used + more > limit():
                    return False
            os.pwrite(ledger, b"%24d" % (used + more), 0)
            os.ftruncate(self._descriptor, size)
        self._room = size
        return True

    def write(self, data: Any) -> None:
        rest = memoryview(data)
        if rest.nbytes:
            rest = rest.cast("B")
            while not self.reserve(self.size + len(rest)):
                time.sleep(0.02)
            with _explained(self._path):
                while rest:
                    written = os.write(self._descriptor, rest)
                    self.size, rest = self.size + written, rest[written:]

    def publish(self) -> None:
        with _ledger(self._path.parent), _explained(self._path):  # A sweep must see it under one name or the other.
            os.ftruncate(self._descriptor, self.size)
            while True:
                os.close(os.dup(self._descriptor))  # On NFS, other machines see the bytes only after a close.
                try:
                    self._path.replace(self._entry)
                    return
                except FileNotFoundError:
                    self._restore()

    def _restore(self) -> None:
        """Write the file again, which a process that could not see its lock has removed."""
        with open(self._descriptor, "rb") as lost:
            self._descriptor = -1
            self._descriptor = self._create()
            lost.seek(0)
            with open(self._descriptor, "wb", closefd=False) as out:
                shutil.copyfileobj(lost, out)

    def close(self) -> None:
        """Drop it, unless it has been published."""
        if self._descriptor >= 0:
            self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = -1


def writing(path: Path) -> contextlib.closing[Part]:
    """Write an entry, which appears only when it is published. Hold its lock."""
    return contextlib.closing(Part(path))


def _ledger(root: Path) -> contextlib.AbstractContextManager[int]:
    """The locked file that counts the bytes in use. It may count too many, which the next sweep puts right."""
    return _locked(root, "ledger")


def _sweep(allowed: int, own: Path) -> tuple[int, bool]:
    """Remove entries until `allowed` bytes are left. Returns the bytes left, and whether others are writing copies.

    An index costs a pass over all its files, so the recent ones go last. Listing is slow, so a little extra is freed.
    """
    found, spared, busy = _listing(own.parent), set(), False
    used, room = sum(status.st_size for _, status in found), limit() // 4
    target = allowed - limit() // 32 if used > allowed else allowed
    for name, status in reversed(found):
        if room > 0 and not name.startswith(COPY):
            spared.add(name)
            room -= status.st_size
    for name, status in sorted(found, key=lambda pair: (not pair[0].endswith(".part"), pair[0] in spared)):
        if name.endswith(".part"):
            wanted = name != own.name
        else:
            wanted = used > (allowed if name in spared else target) and not (name in spared and busy)
        if wanted and (removed := _remove(own.parent / name)):
            used -= status.st_size
        elif wanted and removed is not None and name.startswith(COPY):
            busy = True
    return used, busy


def _remove(path: Path) -> bool | None:
    """Whether it is gone. None for a part that may be in use or not, so that nobody should wait for it."""
    try:
        if path.suffix == ".part":
            with open(path, "rb") as part:
                is_ours = path.suffixes[0].startswith((f".{_machine()}", ".part"))
                try:
                    flock(part.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
                except NoLocks:
                    is_ours = False
                if not is_ours and time.time() - os.fstat(part.fileno()).st_mtime < _ABANDONED_SECONDS:
                    return None
        path.unlink()
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


@functools.cache
def _machine() -> str:
    """The same for processes that surely see one another's locks: those under one kernel."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        name = socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:8]


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        advice = "free some space, lower TORCHREC_IO_CACHE_LIMIT, or set TORCHREC_IO_CACHE to another directory"
        raise OSError(error.errno, f"the cache in {path.parent} is out of room ({error.strerror}); {advice}") from None


def arrays(path: Path, build: Callable[[], tuple[Any, Any]], wait: bool = True) -> Arrays:
    """The entry's content, which one process builds if it is absent or damaged.

    Without `wait`, raises `BlockingIOError` if another process is building it.
    """

    def make() -> None:
        note, content = build()
        with writing(path) as out:
            write_arrays(out, note, content)
            out.publish()

    touch(path)
    return made_once(path, lock(path, wait), make)
