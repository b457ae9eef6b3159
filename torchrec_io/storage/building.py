"""Scanning files for their index, once for all processes that share the cache and all ranks of a process group."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from .._support.machine import usable_cores
from .._support.progress import progress_bar
from .._support.threads import REQUESTS, in_threads
from . import board, cache
from .compression import open_plain
from .datafile import DataFile
from .entries import Entry, Sums
from .pages import Holder, Packing
from .saved import VERSION
from .staging import open_for_scan, open_local, staged_path

if TYPE_CHECKING:
    from .index import Format

_OWN_ENTRY = 1 << 20  # A smaller local file is scanned again sooner than its own cache entry is written.
_HELD_BYTES = 128 << 20
_CHUNK = 1 << 20
_PAGES_AT_ONCE = 256
_JUDGED_AFTER, _LONG_SECONDS = 2.0, 10.0


def cached_path(form: Format, files: Sequence[DataFile]) -> Path:
    return cache.entry("index", VERSION, form.index_key, list(files))


def build(form: Format, files: Sequence[DataFile]) -> tuple[list[Entry], np.ndarray]:
    """The entry of each file, and the offsets of each in turn, from the cache or else from a scan."""
    notes, arrays = _Build(form, files).run()
    holder, starts = Holder(arrays["packed"]), itertools.accumulate((note["packed"] for note in notes), initial=0)
    return [Entry(note, holder, at) for note, at in zip(notes, starts)], arrays["offsets"]


def with_sums(form: Format, file: DataFile, entry: Entry) -> Entry:
    """With the checksums that a saved index needs. Only a scan that did not read the file in order lacks them."""
    if entry.note["crc"] is not None:
        return entry
    sums, compression = Sums(not form.has_checksums), entry.note["compression"]
    has_copy = not compression and staged_path(file).exists()
    with open_local(file, verify=True) if has_copy else open_plain(file, compression, whole=True) as stream:
        while data := stream.read(min(_CHUNK, entry.note["size"] - sums.size)):
            sums.add(data)
    return entry.with_sums(sums)


class _Build:
    """Processes claim the large files one by one, and then one of each machine joins all the files' entries."""

    def __init__(self, form: Format, files: Sequence[DataFile]) -> None:
        self._form, self._files = form, files
        self._held: dict[DataFile, Entry] = {}  # In case a small cache drops them before they are joined.
        self._held_bytes = 0

    def run(self) -> tuple[Any, dict[str, np.ndarray]]:
        path = cached_path(self._form, self._files)
        large = list(dict.fromkeys(filter(_has_own_entry, self._files)))
        self._parts = board.Parts(path.name, len(large))
        with _Progress(sum(file.size for file in set(self._files))) as self._progress:
            if is_new := not path.exists():
                self._share(large)
            with tempfile.SpooledTemporaryFile(16 * _CHUNK, dir=str(path.parent)) as spool:
                found = cache.arrays(path, functools.partial(self._joined, spool))
        if is_new or found.arrays["packed"].nbytes > board.WORTH_FREEING:
            self._parts.leave()
        return found

    def _share(self, files: list[DataFile]) -> None:
        """No lock is held while waiting for another rank, which might need that lock to go on."""
        threads = REQUESTS if any(file.is_remote for file in files) else min(usable_cores(), 16)
        _ = self._parts.is_shared  # It connects once, before the threads begin.
        left, pause = list(enumerate(files)), 0.01
        while left := list(itertools.compress(left, in_threads(self._attempt, left, threads))):
            self._progress.note(0, self._parts.beat(0))
            time.sleep(pause := min(2 * pause, 0.5))

    def _attempt(self, numbered: tuple[int, DataFile]) -> bool:
        """Whether the file has to wait for another rank."""
        number, file = numbered
        if not self._parts.is_shared:
            with contextlib.suppress(BlockingIOError):
                self._hold(file, self._cached(file, wait=False))
        elif (state := self._parts.take(number)) == board.OURS:
            with self._parts.working_on(number):
                self._hold(file, entry := self._cached(file))
                self._parts.post(number, json.dumps(entry.note).encode() + b"\n" + entry.packed())
        elif state == board.POSTED:
            self._hold(file, self._cached(file, posted=functools.partial(self._parts.posted, number)))
        else:
            return not self._path(file).exists()
        return False

    def _hold(self, file: DataFile, entry: Entry) -> None:
        if self._held_bytes < _HELD_BYTES:
            self._held[file], self._held_bytes = entry, self._held_bytes + entry.note["packed"]

    def _path(self, file: DataFile) -> Path:
        return cache.entry("file", VERSION, self._form.index_key, file)

    def _cached(self, file: DataFile, wait: bool = True, posted: Callable[[], bytes | None] = lambda: None) -> Entry:
        def make() -> tuple[Any, Any]:
            if content := posted():
                text, _, packed = content.partition(b"\n")
                return json.loads(text), {"packed": np.frombuffer(packed, np.int64)}
            entry = self._scanned(file)
            return entry.note, {"packed": np.frombuffer(entry.packed(), np.int64)}

        note, arrays = cache.arrays(self._path(file), make, wait)
        return Entry(note, Holder(arrays["packed"]))

    def _scanned(self, file: DataFile) -> Entry:
        form, sums, done = self._form, Sums(not self._form.has_checksums), 0

        def watch(stored: int) -> None:
            nonlocal done
            more, done = max(stored - done, 0), max(stored, done)
            if more or _has_own_entry(file):
                self._progress.note(more, self._parts.beat(more))

        if found := form.known_scan(file):
            entry = Entry.of(found, None, file.size, form.width)
        else:
            with open_for_scan(file, form.compression, form.seeks, sums.add, watch) as scanning:
                found = form.scan(file, scanning.stream, None)
            entry = Entry.of(found, scanning.compression, scanning.size, form.width)
            entry = entry.with_sums(sums) if sums.size == scanning.size else entry
        watch(file.size)
        return entry

    def _joined(self, spool: Any) -> tuple[Any, Any]:
        notes: list[Any] = []  # They are written after the arrays, so the list can fill while those stream past.

        def offsets() -> Iterator[np.ndarray]:
            spool.seek(0)
            spool.truncate()
            for file in self._files:
                entry = self._held.get(file) or (self._cached(file) if _has_own_entry(file) else self._scanned(file))
                notes.append(entry.note)
                spool.write(entry.packed())
                packing = Packing(*entry.note["offsets"])
                for first in range(0, packing.pages, _PAGES_AT_ONCE):
                    values = entry.values(packing, first, min(first + _PAGES_AT_ONCE, packing.pages))
                    if values is None:
                        raise ValueError(f"the scan of {file.path!r} gave a negative offset")
                    yield values

        def packed() -> Iterator[np.ndarray]:
            spool.seek(0)
            while data := spool.read(_CHUNK):
                yield np.frombuffer(data, np.int64)

        return notes, {"offsets": offsets(), "packed": packed()}


def _has_own_entry(file: DataFile) -> bool:
    return file.is_remote or file.size >= _OWN_ENTRY


class _Progress:
    """A bar and, once the pace is known, a word on a scan that will be long. Thread-safe."""

    def __init__(self, total: int) -> None:
        self._total, self._own, self._lock = total, 0, threading.Lock()
        self._bar = progress_bar("Indexing", total, "B")
        self._first: tuple[float, int] | None = None
        self._has_told = False

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def note(self, more: int, by_all_ranks: int) -> None:
        with self._lock:
            self._own += more
            done = min(max(self._own, by_all_ranks), self._total)
            self._bar.update(max(done - self._bar.n, 0))
            began, before = self._first = self._first or (time.monotonic(), done)
            seconds = self._bar.format_dict["elapsed"]  # Unlike the clock, it leaves out compiling.
            if self._has_told or seconds < _JUDGED_AFTER or done <= before:
                return
            left = (self._total - done) * min(seconds, time.monotonic() - began) / (done - before)
            if left + _JUDGED_AFTER > _LONG_SECONDS:
                self._has_told = True
                self._bar.write(_advice(self._total, left), file=sys.stderr)


def _advice(total: int, seconds: float) -> str:
    size, unit = next(((s, unit) for s, unit in ((3600, "hours"), (60, "minutes")) if seconds >= 2 * s), (1, "seconds"))
    return (
        f"torchrec_io: indexing reads all {tqdm.format_sizeof(total, 'B')} of the data, which will take about "
        f"{seconds / size:.0f} more {unit}. To do it only once, call ds.save_index(), or for read-only data "
        "ds.save_index(path) and pass index=path from then on. To start at once with no index, use ds.stream()."
    )
