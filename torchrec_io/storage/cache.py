"""The one bounded cache, shared by a user's processes, for indexes and plain copies of files."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import platformdirs

from .arrays import Arrays, read_arrays, write_arrays
from .scratch import user_temp_directory

VERSION = 1
DEFAULT_LIMIT = 32 << 30
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{32}(\.part)?")

_unswept: dict[Path, int] = {}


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


def lock(path: Path, wait: bool = True) -> filelock.BaseFileLock:
    """The lock for making an entry. Entries of a kind share 256 lock files, so never nest two of one kind."""
    kind, digest = path.name.split("-")
    return filelock.FileLock(path.parent / "locks" / f"{kind}-{digest[:2]}", timeout=-1 if wait else 0)


def touch(path: Path) -> bool:
    """Mark an entry as used, and say whether it is there."""
    try:
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    except FileNotFoundError:
        return False
    except PermissionError:  # Another user made it.
        pass
    return True


def make_room(size: int) -> None:
    """Remove the least recently used entries until `size` more bytes fit.

    Listing the directory is slow, so a sweep frees a little extra and the next waits until that is used up.
    """
    root, allowed = directory(), limit()
    _unswept[root] = _unswept.get(root, allowed) + size
    if _unswept[root] <= allowed // 64:
        return
    _unswept[root] = 0
    found = entries()
    excess = sum(status.st_size for _, status in found) + size + allowed // 64 - allowed
    for path, status in found:
        if excess > 0 and (path.suffix != ".part" or status.st_mtime < time.time() - 3600):
            path.unlink(missing_ok=True)
            excess -= status.st_size


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[BinaryIO]:
    """Write an entry, which appears only when it is whole. Hold its lock."""
    part = path.with_suffix(".part")
    try:
        with open(part, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
            yield out
        part.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            advice = "free some space, or set TORCHREC_IO_CACHE to another directory"
            raise OSError(
                error.errno, f"the cache in {path.parent} is out of room ({error.strerror}); {advice}"
            ) from None
        raise
    finally:
        part.unlink(missing_ok=True)


def arrays(path: Path, build: Callable[[], tuple[Any, Any]], wait: bool = True) -> Arrays:
    """The entry's content, which one process builds if it is absent or damaged.

    Without `wait`, raises `filelock.Timeout` if another process is building it.
    """
    while not (touch(path) and (found := read_arrays(path))):
        with lock(path, wait):
            if found := read_arrays(path):
                break
            note, content = build()
            with publishing(path) as out:
                write_arrays(out, note, content)
                make_room(out.tell())
            if found := read_arrays(path):
                break
    return found
