"""The index of a set of files: where each record lies, and what a format notes about each file."""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from .._native.jit import I64, I64Out, kernel
from .._native.memory import address_of, bytes_at, load64, prefetch
from .._native.search import find_cell
from .._support.threads import REQUESTS, in_threads
from ..columns.blobs import Blobs
from ..columns.column import cut, offsets_of, owner
from ..errors import CorruptRecordError, Place
from . import building, saved
from .compression import inflated
from .datafile import DataFile
from .entries import CRC_PAGE, OFFSETS, Entry, FileScan, note_of, runs_of
from .gather import NO_CHECKSUMS, Checksums, Reader
from .mirror import Mirror
from .pages import Packing
from .readahead import Ranges
from .scratch import Scratch
from .staging import Tee, open_with_start, staged_path
from .stored import Stored
from .tables import Tables

_QUICK_BYTES = 32 << 20
_QUICK_FILES = 256
_PREFETCHED = 32
_FOUND, _OUTSIDE, _NOT_LOADED, _OUT_OF_ORDER = range(4)
_STALE = "the file is not the one that its saved index was made from; call save_index() again"


class Format(ABC):
    """The part of `FileSource` that tells how to index its files."""

    files: Sequence[DataFile]

    scratch: Scratch
    """Where a process and its workers unpack the pages of the index."""

    index_at: saved.Where | None = None
    """Where the saved index is, if not beside the data."""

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
        """The `index_key`s whose saved indexes will do, best first. An index is saved under the first."""
        return [self.index_key]

    @property
    def parts(self) -> Sequence[int]:
        """The parts of a record that `decode` reads."""
        return range(self.width)

    @property
    def used_bytes(self) -> int:
        """The stored bytes that a scan has to cover."""
        return sum(file.size for file in self.files)

    def find_saved(self) -> saved.Saved:
        return saved.Saved(self.saved_keys, self.files, self.width, self.index_at)

    def saved_entries(self) -> dict[DataFile, Entry]:
        found = self.find_saved().entries()
        return {file: entry for file, entry in found.items() if self.accepts_saved(file, entry.note["digest"])}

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
        stored: the files' entries, if they have any.
    """

    def __init__(
        self,
        form: Format,
        notes: list[Any],
        offsets: np.ndarray | Mirror | Callable[[int], np.ndarray],
        held: Sequence[bytes | None] = (),
        stored: Stored | None = None,
    ) -> None:
        self.files = files = form.files[: len(notes)]
        self._notes, self._offsets, self._stored = notes, offsets, stored
        self._bias = int(isinstance(offsets, Mirror))
        self._width, self._parts = form.width, np.array(form.parts or [0], np.int64)
        self.compressions: list[str | None] = [note["compression"] for note in notes]
        self.counts = np.array([note["count"] for note in notes], np.int64)
        self.sizes = np.array([note["size"] for note in notes], np.int64)
        self.firsts = offsets_of(self.counts)
        self.fingerprint = hashlib.sha256(" ".join(note["digest"] for note in notes).encode()).hexdigest()[:16]

        runs = list(map(runs_of, notes))
        self._run_files = np.arange(len(files)).repeat(list(map(len, runs)))
        self._run_firsts = offsets_of(list(itertools.chain(*runs)))
        self._tables = Tables(len(self._run_files))
        if not callable(offsets):
            edges = (self._run_firsts + np.arange(len(self._run_firsts))) * self._width
            start = address_of(offsets.values if isinstance(offsets, Mirror) else offsets)
            self._tables.places[:] = np.column_stack([start + 8 * edges[:-1], np.diff(edges)])

        mean_range = (form.used_bytes if form.seeks else self.sizes.sum()) / max(len(self) * self._width, 1)
        crcs, verify = [note.get("crc") for note in notes], not form.has_checksums
        self.reader = Reader(files, self.compressions, self.sizes.tolist(), mean_range, crcs, verify, held)
        self.reader.extents.page_crcs = functools.partial(_page_crcs, stored)

    @classmethod
    def of(cls, form: Format, use_saved: bool = True) -> Index:
        """Files that no saved index serves are scanned, and again when they change. A saved one is read as needed."""
        path = building.cached_path(form, form.files)
        return cls.of_entries(form, form.saved_entries() if use_saved and not path.exists() else {})

    @classmethod
    def of_entries(cls, form: Format, known: dict[DataFile, Entry]) -> Index:
        others = [file for file in form.files if file not in known]
        entries, offsets = building.build(form, others) if others or not known else ([], np.empty(0))
        if known:
            entries = list(map({**known, **dict(zip(others, entries))}.__getitem__, form.files))
        stored = Stored(form, entries)
        found = stored.mirror(OFFSETS, [Packing(*e.note["offsets"]) for e in entries], np.int64) if known else offsets
        return cls(form, [entry.note for entry in entries], found, stored=stored)

    @classmethod
    def of_start(cls, form: Format, count: int) -> Index:
        """The index of at least the first `count` records. It caches nothing, and holds what it reads through."""
        notes, offsets, held = [], [], []
        for file in form.files:
            with open_with_start(file, whole=False) as (file, stored):
                compression, start = form.compression(file), io.BytesIO()
                tee = Tee(inflated(stored, file.path, compression), start.write)
                found = form.scan(file, stored if form.seeks else io.BufferedReader(tee), count)
            notes.append(note_of(found, compression, start.tell()))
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
        return (json.loads(note["summary"] or "null") for note in self._notes)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def ranges(self, ids: np.ndarray, parts: Sequence[int] | None = None) -> Ranges:
        """The file, start and size of each record, for each of `parts` in turn: by default, those that are read."""
        ids, wanted = np.ascontiguousarray(ids, np.int64), np.array(parts, np.int64) if parts else self._parts
        files, starts, sizes = np.empty((3, len(wanted) * len(ids)), np.int64)
        runs = self._run_firsts, self._run_files, self._tables.places.reshape(-1), self._width, self._bias
        while (status := _look_up(*runs, ids, wanted, files, starts, sizes)) != _FOUND:
            if status == _OUTSIDE:
                raise IndexError(f"a record number is outside the {len(self)} records")
            if status == _OUT_OF_ORDER:
                raise CorruptRecordError(_STALE, Place(self.files[files[sizes.argmin()]].path))
            if isinstance(self._offsets, Mirror):
                firsts = (ids + owner(self._run_firsts, ids)) * self._width
                self._offsets.load(np.concatenate([firsts + k for k in range(2 * self._width)]))
            else:
                assert callable(self._offsets)
                self._tables.of(files[: len(ids)], self._offsets)
        return files, starts, sizes

    def column(self, name: str, ids: np.ndarray) -> np.ndarray | int | None:
        """These records' values in a column of `FileScan`: one number if all have it, or None if some lack it."""
        found = self._stored.column(name) if self._stored else None
        return found.take(ids) if isinstance(found, Mirror) else found

    def page_crcs(self, file: int, first_page: int, stop_page: int) -> np.ndarray | None:
        """The CRC-32 of each of these pages of a file's plain bytes. All but its last have `entries.CRC_PAGE` bytes.

        None if there is nothing to check: the index was made from this very file, or the format has checksums.
        """
        return _page_crcs(self._stored, file, first_page, stop_page)

    def gather(self, ids: np.ndarray, checksums: Checksums = NO_CHECKSUMS) -> Blobs:
        """The bytes of each record, as `Reader.gather` gives them."""
        return self.reader.gather(*self.ranges(ids), checksums)

    def prefetch(self, ids: np.ndarray) -> None:
        self.reader.prefetch(ids, self._rough_ranges if callable(self._offsets) else self.ranges)

    def fetch(self, firsts: np.ndarray, stops: np.ndarray, total: int) -> None:
        if not self.reader.staged.any():
            return
        _, _, firsts, stops = cut(firsts, stops, self._run_firsts)
        ends = [each.reshape(-1, 2, len(firsts)) for each in self.ranges(np.append(firsts, stops - 1))]
        files, starts, stops = ends[0][:, 0].ravel(), ends[1][:, 0].ravel(), (ends[1] + ends[2])[:, 1].ravel()
        if self._stored:
            is_paged = np.array([self.page_crcs(file, 0, 0) is not None for file in files.tolist()])
            page = np.where(is_paged, CRC_PAGE, 1)
            starts, stops = starts - starts % page, np.minimum(stops + -stops % page, self.sizes[files])
        self.reader.fetch(files, starts, stops, total)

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

    @property
    def is_scanned(self) -> bool:
        """Whether all of it comes from a scan of the whole files."""
        return bool(self._stored) and not self._bias

    def save(self, form: Format, where: saved.Where | None) -> list[str]:
        """Write it at `where`, or else beside the files, and return the paths written."""
        assert self._stored and self.is_scanned
        pairs = list(zip(self.files, self._stored.entries))
        entries = in_threads(lambda pair: building.with_sums(form, *pair), pairs, REQUESTS)
        return saved.save(form.saved_keys[0], dict(zip(self.files, entries)), where)


def _page_crcs(stored: Stored | None, file: int, first_page: int, stop_page: int) -> np.ndarray | None:
    return stored.page_crcs(file, first_page, stop_page) if stored and stored.entries[file].is_doubted else None


def is_quick_to_open(form: Format) -> bool:
    """Whether the index, and then any record, can be had without scanning much or fetching anything."""
    small = len(form.files) <= _QUICK_FILES and form.used_bytes <= _QUICK_BYTES
    if not is_at_hand(form.files):
        return False
    return small or building.cached_path(form, form.files).exists() or form.find_saved().vouches_for_all()


def is_at_hand(files: Sequence[DataFile]) -> bool:
    """Whether the files are local or in the cache."""
    return all(not file.is_remote or staged_path(file).exists() for file in files)


@kernel
def _look_up(
    firsts: I64,
    owners: I64,
    places: I64,
    width: int,
    bias: int,
    ids: I64,
    parts: I64,
    files: I64Out,
    starts: I64Out,
    sizes: I64Out,
) -> int:
    """`firsts`, `owners` and `places` describe the runs. If one is not loaded, `files` is left with each id's run.

    With a `bias` of 1, the offsets are those of a `Mirror`.
    """
    status = _FOUND
    for i in range(len(ids)):
        if not 0 <= ids[i] < firsts[-1]:
            return _OUTSIDE
        files[i] = find_cell(firsts, ids[i])
        if not places[2 * files[i]]:
            status = _NOT_LOADED
    if status != _FOUND:
        return status
    start_signs = size_signs = 0
    for i in range(len(ids)):  # A loop of its own lets the cache misses overlap.
        run, later = files[i], min(i + _PREFETCHED, len(ids) - 1)
        prefetch(places[2 * files[later]] + 8 * width * (ids[later] - firsts[files[later]]))
        offsets = bytes_at(places[2 * run] + 8 * width * (ids[i] - firsts[run]), 16 * width)
        for k in range(len(parts)):
            to, start = k * len(ids) + i, load64(offsets, 8 * parts[k]) - bias
            stop = load64(offsets, 8 * (width + parts[k])) - bias
            files[to], starts[to], sizes[to] = owners[run], start, stop - start
            start_signs, size_signs = start_signs | start | stop, size_signs | (stop - start)
    return _NOT_LOADED if bias and start_signs < 0 else _OUT_OF_ORDER if size_signs < 0 else _FOUND
