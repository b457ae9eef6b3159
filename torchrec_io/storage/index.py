"""The index of a set of files: where each record lies, and what a format notes about each file."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._native.jit import I64, I64Out, kernel
from .._native.memory import address_of, bytes_at, load64
from .._native.search import find_cell
from .._support.machine import usable_cores
from .._support.progress import progress_bar
from .._support.threads import REQUESTS, in_threads
from ..columns.blobs import Blobs
from ..columns.column import cut, offsets_of, owner
from ..errors import Place
from . import cache, saved
from .arrays import Arrays
from .compression import inflated
from .datafile import DataFile
from .gather import NO_CHECKSUMS, Checksums, Reader
from .readahead import Ranges
from .staging import Tee, open_for_scan, open_with_start, staged_path
from .tables import Tables

_OWN_ENTRY = 1 << 20  # A smaller local file is scanned again sooner than its own cache entry is written.
_HELD_OFFSETS = 1 << 25
_QUICK_BYTES = 32 << 20
_QUICK_FILES = 256
_FOUND, _OUTSIDE, _NOT_LOADED = range(3)


class FileScan(NamedTuple):
    """Where every record of a file lies, as one pass over it found.

    Attributes:
        offsets: where each record starts in the plain bytes, and then where the last one ends.
        digest: a hash of the content, the same for any copy of the file.
        summary: anything else that the format wants to keep, as JSON values.
        runs: if there are gaps between records, how many are in each run without one. `offsets` then has those of
            each run in turn, and a column for each part if a record is in several.

    >>> found = rio.formats.FileScan(np.array([0, 8, 20]), digest="5f3a")
    >>> np.diff(found.offsets).tolist()  # The size of each record.
    [8, 12]
    """

    offsets: np.ndarray
    digest: str
    summary: object = None
    runs: Sequence[int] | None = None


class Format(ABC):
    """The part of `FileSource` that tells how to index its files."""

    files: Sequence[DataFile]

    has_checksums = False
    """Whether `decode` notices any damage. If not, a copy in the cache is checked before it is first used."""

    seeks = False
    """Whether `scan` jumps about in its stream. The files are then never compressed."""

    width = 1
    """How many parts, which may lie apart, make a record."""

    @property
    @abstractmethod
    def index_key(self) -> object:
        """The format, its version and every option that `scan` depends on."""

    @property
    def saved_keys(self) -> Sequence[object]:
        """The `index_key`s whose saved indexes will do, best first."""
        return [self.index_key]

    @property
    def parts(self) -> Sequence[int]:
        """The parts of a record that `decode` reads."""
        return range(self.width)

    @property
    def used_bytes(self) -> int:
        """The stored bytes that a scan has to cover."""
        return sum(file.size for file in self.files)

    def accepts_saved(self, file: DataFile, saved: str) -> bool:
        """False if the format can tell at once that the digest of a saved scan is that of another file."""
        return True

    def known_scan(self, file: DataFile) -> FileScan | None:
        """What `scan` would give for an uncompressed file, if the format can tell without reading it through."""
        return None

    @abstractmethod
    def compression(self, file: DataFile) -> str | None:
        """`"gzip"`, `"zlib"` or None, by the file's content."""

    @abstractmethod
    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        """One pass over a file's plain bytes. It runs in a thread, and its result is cached.

        For a preview, it may stop once it has `most` records.
        """


class Index:
    """Finds records by number. Those that lie end to end are a run, and most files are one run.

    Args:
        notes: one for each of the format's files, or for just the first few.
        offsets: those of each file in turn, or a function that gives those of one when it is first reached.
        held: as `Reader` takes it.
    """

    def __init__(
        self,
        form: Format,
        notes: list[Any],
        offsets: np.ndarray | Callable[[int], np.ndarray],
        held: Sequence[bytes | None] = (),
    ) -> None:
        self.files = files = form.files[: len(notes)]
        self._notes, self._offsets = notes, offsets
        self._width, self._parts = form.width, np.array(form.parts or [0], np.int64)
        self.compressions: list[str | None] = [note["compression"] for note in notes]
        self.counts = np.array([note["count"] for note in notes], np.int64)
        self.sizes = np.array([note["size"] for note in notes], np.int64)
        self.firsts = offsets_of(self.counts)
        self.fingerprint = hashlib.sha256(" ".join(note["digest"] for note in notes).encode()).hexdigest()[:16]

        runs = list(map(saved.runs_of, notes))
        self._run_files = np.arange(len(files)).repeat(list(map(len, runs)))
        self._run_firsts = offsets_of(list(itertools.chain(*runs)))
        self._tables = Tables(len(self._run_files))
        if not callable(offsets):
            edges = (self._run_firsts + np.arange(len(self._run_firsts))) * self._width
            self._tables.places[:] = np.column_stack([address_of(offsets) + 8 * edges[:-1], np.diff(edges)])

        mean_range = (form.used_bytes if form.seeks else self.sizes.sum()) / max(len(self) * self._width, 1)
        crcs, verify = [note.get("crc") for note in notes], not form.has_checksums
        self.reader = Reader(files, self.compressions, self.sizes.tolist(), mean_range, crcs, verify, held)

    @classmethod
    def of(cls, form: Format, use_saved: bool = True) -> Index:
        """Built in parallel, once for all processes that share the cache, and again when a file changes."""
        notes, arrays = _Build(form, use_saved).run()
        return cls(form, notes, arrays["offsets"])

    @classmethod
    def of_start(cls, form: Format, count: int) -> Index:
        """The index of at least the first `count` records. It caches nothing, and holds what it reads through."""
        notes, offsets, held = [], [], []
        for file in form.files:
            with open_with_start(file, whole=False) as (file, stored):
                compression, start = form.compression(file), io.BytesIO()
                tee = Tee(inflated(stored, file.path, compression), start.write)
                found = form.scan(file, stored if form.seeks else io.BufferedReader(tee), count)
            notes.append(_note(found, compression, start.tell(), None))
            offsets.append(found.offsets.reshape(-1))
            held.append(None if form.seeks else start.getvalue())
            if (count := count - notes[-1]["count"]) <= 0:
                break
        return cls(form, notes, np.concatenate(offsets, dtype=np.int64), held)

    @classmethod
    def of_counts(cls, form: Format, counts: Sequence[int], load: Callable[[int], np.ndarray]) -> Index:
        """For uncompressed files of known counts, none of which is opened until it is reached."""
        note = {"compression": None, "digest": "", "summary": None}
        return cls(form, [{**note, "count": n, "size": file.size} for file, n in zip(form.files, counts)], load)

    def each_summary(self) -> Iterator[Any]:
        """They are kept as text: as objects, those of many files would keep the garbage collector busy."""
        return (json.loads(note["summary"] or "null") for note in self._notes)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def ranges(self, ids: np.ndarray, parts: Sequence[int] | None = None) -> Ranges:
        """The file, start and size of each record, for each of `parts` in turn: by default, those that are read."""
        ids, wanted = np.ascontiguousarray(ids, np.int64), np.array(parts, np.int64) if parts else self._parts
        files, starts, sizes = np.empty((3, len(wanted) * len(ids)), np.int64)
        runs = self._run_firsts, self._run_files, self._tables.places.reshape(-1), self._width
        while (status := _look_up(*runs, ids, wanted, files, starts, sizes)) == _NOT_LOADED:
            assert callable(self._offsets)
            self._tables.of(files[: len(ids)], self._offsets)
        if status == _OUTSIDE:
            raise IndexError(f"a record number is outside the {len(self)} records")
        return files, starts, sizes

    def gather(self, ids: np.ndarray, checksums: Checksums = NO_CHECKSUMS) -> Blobs:
        """The bytes of each record, as `Reader.gather` gives them."""
        return self.reader.gather(*self.ranges(ids), checksums)

    def prefetch(self, ids: np.ndarray) -> None:
        self.reader.prefetch(ids, self._rough_ranges if callable(self._offsets) else self.ranges)

    def fetch(self, firsts: np.ndarray, stops: np.ndarray, fits: bool) -> None:
        if self.reader.staged.any():
            _, _, firsts, stops = cut(firsts, stops, self._run_firsts)
            files, starts, sizes = (
                found.reshape(-1, 2, len(firsts)) for found in self.ranges(np.append(firsts, stops - 1))
            )
            self.reader.fetch(files[:, 0].ravel(), starts[:, 0].ravel(), (starts + sizes)[:, 1].ravel(), fits)

    def _rough_ranges(self, ids: np.ndarray) -> Ranges:
        """As if each file's records were equally long, which needs no offsets."""
        files = owner(self.firsts, ids)
        means = (self.sizes / self.counts.clip(1))[files]
        return files, ((ids - self.firsts[files]) * means).astype(np.int64), means.astype(np.int64)

    def end_lap(self, last: bool) -> None:
        self.reader.end_lap(last)

    def place(self, record: int, part: int = 0) -> Place:
        (file,), (start,), _ = self.ranges(np.array([record]), [part])
        return Place(self.files[file].path, int(record - self.firsts[file]), int(start))

    def save(self, key: Any) -> list[str]:
        """Write it beside the files, and return the paths written."""
        assert not callable(self._offsets)
        edges = (self.firsts + self._run_files.searchsorted(np.arange(len(self.firsts)))) * self._width
        return saved.save(key, self.files, self._notes, np.split(self._offsets, edges[1:-1]), self._width)


def is_quick_to_open(form: Format) -> bool:
    """Whether the index, and then any record, can be had without scanning much or fetching anything."""
    small = len(form.files) <= _QUICK_FILES and form.used_bytes <= _QUICK_BYTES
    return is_at_hand(form.files) and (small or _entry(form).exists())


def is_at_hand(files: Sequence[DataFile]) -> bool:
    """Whether the files are local or in the cache."""
    return all(not file.is_remote or staged_path(file).exists() for file in files)


def _entry(form: Format, *more: Any) -> Path:
    return cache.entry("index", form.index_key, list(form.files), *more)


def _note(found: FileScan, compression: str | None, size: int, crc: int | None) -> dict[str, Any]:
    note: dict[str, Any] = {"count": len(found.offsets) - 1, "size": size, "compression": compression, "crc": crc}
    if found.runs is not None:
        note.update(count=sum(found.runs), runs=found.runs)
    return {**note, "digest": found.digest, "summary": json.dumps(found.summary)}


class _Build:
    """Processes claim the large files one by one, and then one of them joins all the files' indexes."""

    def __init__(self, form: Format, use_saved: bool) -> None:
        self._files, self._form, self._use_saved = form.files, form, use_saved
        self._claimed: dict[DataFile, Arrays] = {}  # In case a small cache drops them before they are joined.
        self._held = 0

    def run(self) -> Arrays:
        path = _entry(self._form)
        keys = self._form.saved_keys if self._use_saved and not path.exists() else ()
        self._saved = saved.Saved(keys, self._files, self._form.width)
        if self._saved.sources:  # Another saved index gives another entry.
            path = _entry(self._form, self._saved.sources)
        with progress_bar("Indexing", sum(file.size for file in self._files), "B") as self._progress:
            if not path.exists():
                threads = REQUESTS if any(file.is_remote for file in self._files) else min(usable_cores(), 16)
                in_threads(self._claim, list(filter(_has_own_entry, self._files)), threads)
            return cache.arrays(path, self._joined)

    def _claim(self, file: DataFile) -> None:
        with contextlib.suppress(BlockingIOError):
            found = self._from_saved(file) or self._cached(file, wait=False)
            if self._held < _HELD_OFFSETS:
                self._claimed[file], self._held = found, self._held + found.note["count"]

    def _from_saved(self, file: DataFile) -> Arrays | None:
        found = self._saved.get(file)
        return found if found and self._form.accepts_saved(file, found.note["digest"]) else None

    def _cached(self, file: DataFile, wait: bool) -> Arrays:
        return cache.arrays(cache.entry("file", self._form.index_key, file), lambda: self._scanned(file), wait)

    def _scanned(self, file: DataFile) -> Arrays:
        if found := self._form.known_scan(file):
            note = _note(found, None, file.size, None)
        else:
            with open_for_scan(file, self._form.compression, self._form.seeks) as scanning:
                found = self._form.scan(file, scanning.stream, None)
            note = _note(found, scanning.compression, scanning.size, scanning.crc)
        self._progress.update(file.size)
        return Arrays(note, {"offsets": found.offsets.reshape(-1)})

    def _joined(self) -> tuple[Any, Any]:
        notes: list[Any] = []  # They are written after the offsets, so the list can fill while those stream past.

        def pieces() -> Iterator[np.ndarray]:
            for file in self._files:
                found = self._claimed.get(file) or self._from_saved(file)
                note, arrays = found or (self._cached(file, True) if _has_own_entry(file) else self._scanned(file))
                notes.append(note)
                yield arrays["offsets"]

        return notes, {"offsets": pieces()}


def _has_own_entry(file: DataFile) -> bool:
    return file.is_remote or file.size >= _OWN_ENTRY


@kernel
def _look_up(
    firsts: I64,
    owners: I64,
    places: I64,
    width: int,
    ids: I64,
    parts: I64,
    files: I64Out,
    starts: I64Out,
    sizes: I64Out,
) -> int:
    """`firsts`, `owners` and `places` describe the runs. If one is not loaded, `files` is left with each id's run."""
    status = _FOUND
    for i in range(len(ids)):
        if not 0 <= ids[i] < firsts[-1]:
            return _OUTSIDE
        files[i] = find_cell(firsts, ids[i])
        if not places[2 * files[i]]:
            status = _NOT_LOADED
    for i in range(len(ids) if status == _FOUND else 0):  # A loop of its own lets the cache misses overlap.
        run = files[i]
        offsets = bytes_at(places[2 * run] + 8 * width * (ids[i] - firsts[run]), 16 * width)
        for k in range(len(parts)):
            to, start = k * len(ids) + i, load64(offsets, 8 * parts[k])
            files[to], starts[to], sizes[to] = owners[run], start, load64(offsets, 8 * (width + parts[k])) - start
    return status
