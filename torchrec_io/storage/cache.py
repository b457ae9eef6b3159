"""The one bounded cache, shared by a user's processes, for indexes and plain copies of files."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from .arrays import Arrays, made_once, write_arrays
from .locks import locked
from .scratch import user_temp_directory

VERSION = 3
DEFAULT_LIMIT = 32 << 30
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}(\.part)?")
COPY = "plain"
"""The kind of the entries that are copies of files."""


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
    found = []
    with os.scandir(directory()) as listing:
        for item in listing:
            if _ENTRY.fullmatch(item.name):
                with contextlib.suppress(FileNotFoundError):
                    found.append((Path(item.path), item.stat()))
    return sorted(found, key=lambda pair: max(pair[1].st_atime_ns, pair[1].st_mtime_ns))


def lock(path: Path, wait: bool = True) -> contextlib.AbstractContextManager[int]:
    """The lock for making an entry. Entries of a kind share 256 lock files, so never nest two of one kind."""
    kind, digest = path.name.split("-")
    return locked(path.parent / "locks" / f"{kind}-{digest[:2]}", wait)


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
        self._path, self._room, self.size = path, 0, 0
        with _ledger(path.parent), _explained(path):
            path.unlink(missing_ok=True)
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)  # Tells it from what a killed process has left.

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
            if used + more > limit():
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
            self._path.replace(self._path.with_suffix(""))

    def close(self) -> None:
        """Drop it, unless it has been published."""
        if self._descriptor >= 0:
            self._path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = -1


def writing(path: Path) -> contextlib.closing[Part]:
    """Write an entry, which appears only when it is published. Hold its lock."""
    return contextlib.closing(Part(path.with_suffix(".part")))


def _ledger(root: Path) -> contextlib.AbstractContextManager[int]:
    """The locked file that counts the bytes in use. It may count too many, which the next sweep puts right."""
    return locked(root / "locks" / "ledger")


def _sweep(allowed: int, own: Path) -> tuple[int, bool]:
    """Remove entries until `allowed` bytes are left. Returns the bytes left, and whether others are writing copies.

    An index costs a pass over all its files, so the recent ones go last. Listing is slow, so a little extra is freed.
    """
    found, spared, busy = entries(), {}, False
    used, room = sum(status.st_size for _, status in found), limit() // 4
    target = allowed - limit() // 64 if used > allowed else allowed
    for path, status in reversed(found):
        if room > 0 and not path.name.startswith(COPY):
            spared[path], room = True, room - status.st_size
    for path, status in sorted(found, key=lambda pair: (pair[0].suffix != ".part", pair[0] in spared)):
        if path.suffix == ".part":
            wanted = path != own
        else:
            wanted = used > (allowed if path in spared else target) and not (path in spared and busy)
        if wanted and _remove(path):
            used -= status.st_size
        elif wanted and path.name.startswith(COPY):
            busy = True
    return used, busy


def _remove(path: Path) -> bool:
    try:
        if path.suffix == ".part":
            with open(path, "rb") as part:
                fcntl.flock(part, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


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
