"""The plain copies of one set of files: made on demand or ahead of need, and never over and over."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .._support.machine import local_ranks, usable_cores
from .._support.threads import REQUESTS, Background
from ..errors import Place, RecordError
from . import cache
from .datafile import DataFile
from .staging import is_sound, needs_staging, stage, staged_path

_COPIES_IN_A_LAP = 4
_MOST_WASTE = 32
_GRACE_SECONDS = 0.05


class Copies:
    """Thread-safe. `staged` says which files have a copy, and `size` is that of all the copies."""

    def __init__(
        self,
        files: Sequence[DataFile],
        compressions: Sequence[str | None],
        sizes: Sequence[int],
        crcs: Sequence[int | None],
        verify: bool,
    ) -> None:
        self._files, self._compressions, self._crcs, self._verify = files, compressions, crcs, verify
        self.staged = np.array(list(map(needs_staging, files, compressions)), bool)
        self._sizes = np.array(sizes, np.int64) * self.staged
        self.size = int(self._sizes.sum())
        self.threads = REQUESTS if any(file.is_remote for file in files) else min(usable_cores(), 4)
        self._made, self._read = np.zeros(len(files), np.int64), 0  # In this lap.
        self._distrusted: set[int] = set()
        self._ahead: _Ahead | None = None

    def make(self, file: int, check: Callable[[], None] = lambda: None) -> Path:
        """The path of the file's copy. `check` runs now and then while one is made."""

        def watch(done: int) -> None:
            self._made[file] += not done
            check()

        size = int(self._sizes[file])
        return stage(self._files[file], self._compressions[file], size, self._crcs[file], self._verify, watch)

    def distrust(self, file: int) -> None:
        """Remove a copy that is damaged. One that seems intact may have arrived damaged, so it goes too, but once."""
        path = staged_path(self._files[file])
        if file not in self._distrusted or not is_sound(path, int(self._sizes[file]), self._crcs[file], verify=True):
            self._distrusted.add(file)
            path.unlink(missing_ok=True)

    def absent(self, files: np.ndarray) -> int:
        """The bytes of the copies that these files still need."""
        return sum(int(self._sizes[f]) for f in files.tolist() if self.staged[f] and not self._path(f).exists())

    def is_best_whole(self, file: int, total: int) -> bool:
        """Rather than in extents, where a pass fetches or inflates `total` bytes."""
        described, share = self._files[file], total / cache.limit()
        is_kept = share < 0.9 and self._path(file).exists()
        return not described.has_ranges or is_kept or (share < 0.5 and not described.is_remote)

    def _path(self, file: int) -> Path:
        return staged_path(self._files[file])

    def next_few(self, files: np.ndarray) -> np.ndarray:
        """The files to read next: those that are there, or as many as can be made without evicting one another."""
        there = np.array([not self.staged[file] or staged_path(self._files[file]).exists() for file in files])
        if there.any():
            return files[there]
        if self._sizes[files[0]] > self._budget():  # It may push out a file that other readers have nearly finished.
            time.sleep(_GRACE_SECONDS)
        return files[: max(int(self._sizes[files].cumsum().searchsorted(self._budget())), 1)]

    def refuse_thrashing(self, file: int, in_use: np.ndarray) -> None:
        if self._made[file] < _COPIES_IN_A_LAP or staged_path(self._files[file]).exists():
            return
        needed, limit = int(self._sizes[np.unique(in_use)].sum()), cache.limit()
        if needed > limit or self._made @ self._sizes > _MOST_WASTE * self._read:
            raise RecordError(
                f"the cache's limit of {limit} bytes is too small for the files in use: this one was fetched or "
                f"inflated {self._made[file]} times in one pass. Raise TORCHREC_IO_CACHE_LIMIT (all the files take "
                f"{self.size} bytes), or use shuffle(window_bytes={self._budget()}) or less, to read a few files at "
                "a time. indexed() in a random order needs room for all of them",
                Place(self._files[file].path),
            )

    def expect(self, files: np.ndarray) -> None:
        """Records of these files will be read in this order, after those expected before."""
        if not (self._ahead and self._ahead.background.is_live):
            budget = self.size if self.size < cache.limit() * 3 // 4 else self._budget()
            self._ahead = _Ahead(self._sizes, budget, self.threads, self.make)
        first = np.full(len(self._sizes), len(files))
        first[files[::-1]] = np.arange(len(files))[::-1]
        wanted = np.flatnonzero((first < len(files)) & self.staged)
        self._ahead.add(wanted[first[wanted].argsort()])

    def note_read(self, files: np.ndarray, size: int) -> None:
        self._read += size
        if (ahead := self._ahead) and ahead.background.is_live:
            ahead.reach(files)

    def end_lap(self, last: bool) -> None:
        self._made[:], self._read = 0, 0
        if last and (ahead := self._ahead):
            self._ahead = None
            ahead.background.stop()

    @staticmethod
    def _budget() -> int:
        return cache.limit() // 4 // local_ranks()


class _Ahead:
    """Makes copies in the order of need, as long as those that reading has not reached fit in the budget.

    A copy that is there already is only marked as used, which keeps the files in use at the young end of the cache.
    """

    def __init__(self, sizes: np.ndarray, budget: int, threads: int, make: Callable[..., object]) -> None:
        self._sizes, self._budget, self._make = sizes, budget, make
        self.background = Background(threads)
        self._queue: collections.deque[int] = collections.deque()
        self._unreached, self._begun = np.zeros((2, len(sizes)), bool)

    def add(self, files: np.ndarray) -> None:
        with self.background.lock:
            self._queue += files[~self._unreached[files]].tolist()
            self._unreached[files] = True
            self._advance()

    def reach(self, files: np.ndarray) -> None:
        if self._unreached[files].any():
            with self.background.lock:
                self._unreached[files] = self._begun[files] = False
                self._advance()

    def _advance(self) -> None:
        taken = self._sizes[self._begun].sum()
        while self._queue:
            file = self._queue[0]
            if self._unreached[file] and not self._begun[file]:
                if (taken := taken + self._sizes[file]) > self._budget:
                    return
                self._begun[file] = True
                self.background.submit(functools.partial(self._fetch, file))
            self._queue.popleft()

    def _fetch(self, file: int) -> None:
        with contextlib.suppress(Exception):  # Reading will meet the same fault, and raise it in its place.
            if self._unreached[file]:
                self._make(file, self._check)

    def _check(self) -> None:
        if self.background.stopped:
            raise InterruptedError
