"""The index of a set of files: where each record lies, and what a format notes about each file."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from .._native.jit import I64, I64Out, kernel
from .._native.search import find_cell
from .._support.machine import usable_cores
from .._support.progress import progress_bar
from ..columns.blobs import Blobs
from ..columns.column import offsets_of, owner
from ..errors import Place
from . import cache, saved
from .arrays import Arrays
from .compression import inflated
from .datafile import DataFile
from .gather import NO_CHECKSUMS, Checksums, FileSet, HeldBytes
from .parallel import REQUESTS, in_threads
from .staging import Tee, needs_staging, open_for_scan, open_with_start, staged_path

_OWN_ENTRY = 1 << 20  # A smaller local file is scanned again sooner than its own cache entry is written.
_HELD_OFFSETS = 1 << 25
_QUICK_BYTES = 32 << 20
_QUICK_FILES = 256


class FileScan(NamedTuple):
    """What one pass over a file found.

    Attributes:
        offsets: where each record starts in the plain bytes, and then where the last one ends.
        digest: a hash of the content, the same for any copy of the file.
        summary: anything else that the format wants to keep, as JSON values.
    """

    offsets: np.ndarray
    digest: str
    summary: Any = None


class Format(Protocol):
    """The part of `FileSource` that builds an index."""

    @property
    def has_checksums(self) -> bool: ...

    @property
    def index_key(self) -> Any: ...

    @property
    def saved_keys(self) -> Sequence[Any]: ...

    def known_scan(self, file: DataFile) -> FileScan | None: ...

    def compression(self, file: DataFile) -> str | None: ...

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan: ...


class Index:
    """`notes` has an entry for each file, and `offsets` has each file's offsets in turn."""

    def __init__(
        self, files: Sequence[DataFile], notes: list[Any], offsets: np.ndarray, held: Any = None, verify: bool = True
    ) -> None:
        self.files, self._notes, self._offsets = files, notes, offsets
        self.compressions: list[str | None] = [note["compression"] for note in notes]
        self.counts = np.array([note["count"] for note in notes], np.int64)
        self.sizes = np.array([note["size"] for note in notes], np.int64)
        self.firsts = offsets_of(self.counts)
        self.fingerprint = hashlib.sha256(" ".join(note["digest"] for note in notes).encode()).hexdigest()[:16]
        self.is_staged = any(map(needs_staging, files, self.compressions))
        mean_size = self.sizes.sum() / max(len(self), 1)
        crcs = [note.get("crc") for note in notes]
        self.reader: FileSet | HeldBytes = held or FileSet(
            files, self.compressions, self.sizes.tolist(), mean_size, crcs, verify
        )

    @classmethod
    def of(cls, files: Sequence[DataFile], form: Format, use_saved: bool = True) -> Index:
        """Built in parallel, once for all processes that share the cache, and again when a file changes."""
        notes, arrays = _Build(files, form, use_saved).run()
        return cls(files, notes, arrays["offsets"], verify=not form.has_checksums)

    @classmethod
    def of_start(cls, files: Sequence[DataFile], form: Format, count: int) -> Index:
        """The index of at least the first `count` records, which are held in memory. It caches nothing."""
        notes, offsets, starts = [], [], []
        for file in files:
            with open_with_start(file, whole=False) as (file, stored):
                compression, start = form.compression(file), io.BytesIO()
                tee = Tee(inflated(stored, file.path, compression), start.write)
                found = form.scan(file, io.BufferedReader(tee), count)
            notes.append(_note(found, compression, start.tell(), None))
            offsets.append(found.offsets)
            starts.append(start.getvalue())
            if (count := count - notes[-1]["count"]) <= 0:
                break
        return cls(files[: len(notes)], notes, np.concatenate(offsets), HeldBytes(starts))

    def each_summary(self) -> Iterator[Any]:
        """They are kept as text: as objects, those of many files would keep the garbage collector busy."""
        return (json.loads(note["summary"] or "null") for note in self._notes)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def ranges(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The file, start and size of each record."""
        files, starts, sizes = np.empty((3, len(ids)), np.int64)
        if not _look_up(self.firsts, self._offsets, np.ascontiguousarray(ids, np.int64), files, starts, sizes):
            raise IndexError(f"a record number is outside the {len(self)} records")
        return files, starts, sizes

    def gather(self, ids: np.ndarray, checksums: Checksums = NO_CHECKSUMS) -> Blobs:
        """The bytes of each record, as `FileSet.gather` gives them."""
        return self.reader.gather(*self.ranges(ids), checksums)

    def prefetch(self, ids: np.ndarray) -> None:
        self.reader.prefetch(ids, self.ranges)

    def end_lap(self, last: bool) -> None:
        self.reader.end_lap(last)

    def place(self, record: int) -> Place:
        file = int(owner(self.firsts, record))
        return Place(self.files[file].path, int(record - self.firsts[file]), int(self._offsets[record + file]))

    def save(self, key: Any) -> list[str]:
        """Write it beside the files, and return the paths written."""
        edges = (self.firsts + np.arange(len(self.firsts))).tolist()
        offsets = [self._offsets[first:stop] for first, stop in itertools.pairwise(edges)]
        return saved.save(key, self.files, self._notes, offsets)


def is_quick_to_open(files: Sequence[DataFile], form: Format) -> bool:
    """Whether the index, and then any record, can be had without scanning much or fetching anything."""
    if not is_at_hand(files):
        return False
    small = len(files) <= _QUICK_FILES and sum(file.size for file in files) <= _QUICK_BYTES
    return small or _entry(files, form).exists()


def is_at_hand(files: Sequence[DataFile]) -> bool:
    """Whether the files are local or in the cache."""
    return all(not file.is_remote or staged_path(file).exists() for file in files)


def _entry(files: Sequence[DataFile], form: Format, *more: Any) -> Path:
    return cache.entry("index", form.index_key, list(files), *more)


def _note(found: FileScan, compression: str | None, size: int, crc: int | None) -> dict[str, Any]:
    note = {"count": len(found.offsets) - 1, "size": size, "compression": compression, "crc": crc}
    return {**note, "digest": found.digest, "summary": json.dumps(found.summary)}


class _Build:
    """Processes claim the large files one by one, and then one of them joins all the files' indexes."""

    def __init__(self, files: Sequence[DataFile], form: Format, use_saved: bool) -> None:
        self._files, self._form, self._use_saved = files, form, use_saved
        self._claimed: dict[DataFile, Arrays] = {}  # In case a small cache drops them before they are joined.
        self._held = 0

    def run(self) -> Arrays:
        path = _entry(self._files, self._form)
        self._saved = saved.Saved(self._form.saved_keys if self._use_saved and not path.exists() else (), self._files)
        if self._saved.sources:  # Another saved index gives another entry.
            path = _entry(self._files, self._form, self._saved.sources)
        with progress_bar("Indexing", sum(file.size for file in self._files), "B") as self._progress:
            if not path.exists():
                threads = REQUESTS if any(file.is_remote for file in self._files) else min(usable_cores(), 16)
                in_threads(self._claim, list(filter(_has_own_entry, self._files)), threads)
            return cache.arrays(path, self._joined)

    def _claim(self, file: DataFile) -> None:
        with contextlib.suppress(BlockingIOError):
            found = self._saved.get(file) or self._cached(file, wait=False)
            if self._held < _HELD_OFFSETS:
                self._claimed[file], self._held = found, self._held + found.note["count"]

    def _cached(self, file: DataFile, wait: bool) -> Arrays:
        return cache.arrays(cache.entry("file", self._form.index_key, file), lambda: self._scanned(file), wait)

    def _scanned(self, file: DataFile) -> Arrays:
        if found := self._form.known_scan(file):
            note = _note(found, None, file.size, None)
        else:
            with open_for_scan(file, self._form.compression) as scanning:
                found = self._form.scan(file, scanning.stream, None)
            note = _note(found, scanning.compression, scanning.size, scanning.crc)
        self._progress.update(file.size)
        return Arrays(note, {"offsets": found.offsets})

    def _joined(self) -> tuple[Any, Any]:
        notes: list[Any] = []  # They are written after the offsets, so the list can fill while those stream past.

        def pieces() -> Iterator[np.ndarray]:
            for file in self._files:
                found = self._claimed.get(file) or self._saved.get(file)
                note, arrays = found or (self._cached(file, True) if _has_own_entry(file) else self._scanned(file))
                notes.append(note)
                yield arrays["offsets"]

        return notes, {"offsets": pieces()}


def _has_own_entry(file: DataFile) -> bool:
    return file.is_remote or file.size >= _OWN_ENTRY


@kernel
def _look_up(firsts: I64, offsets: I64, ids: I64, files: I64Out, starts: I64Out, sizes: I64Out) -> bool:
    for i in range(len(ids)):
        if not 0 <= ids[i] < firsts[-1]:
            return False
        files[i] = find_cell(firsts, ids[i])
    for i in range(len(ids)):  # A loop of its own lets the cache misses overlap.
        starts[i] = offsets[ids[i] + files[i]]
        sizes[i] = offsets[ids[i] + files[i] + 1] - starts[i]
    return True
