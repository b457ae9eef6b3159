"""The index of a set of files: where each record lies, and what a format notes about each file."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import filelock
import numpy as np

from ..blobs import Blobs
from ..columns import offsets_of, owner
from ..cores import usable_cores
from ..errors import Place
from ..native.jit import I64, I64Out, gil_kernel
from ..native.search import find_cell
from ..progress import progress_bar
from . import cache
from .compression import open_plain
from .gather import FileSet, HeldBytes
from .paths import DataFile
from .staging import Tee, needs_staging, open_for_scan

_OWN_ENTRY = 1 << 20  # A smaller file is scanned again sooner than its own cache entry is written.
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
    def index_key(self) -> Any: ...

    def compression(self, file: DataFile) -> str | None: ...

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan: ...


class Index:
    """`notes` has an entry for each file, and `offsets` has each file's offsets in turn."""

    def __init__(self, files: Sequence[DataFile], notes: list[Any], offsets: np.ndarray, held: Any = None) -> None:
        self.files, self._offsets = files, offsets
        self.summaries: list[Any] = [note["summary"] for note in notes]
        self.compressions: list[str | None] = [note["compression"] for note in notes]
        self.counts = np.array([note["count"] for note in notes], np.int64)
        self.sizes = np.array([note["size"] for note in notes], np.int64)
        self.firsts = offsets_of(self.counts)
        self.fingerprint = hashlib.sha256(" ".join(note["digest"] for note in notes).encode()).hexdigest()[:16]
        self.is_staged = any(map(needs_staging, files, self.compressions))
        mean_size = self.sizes.sum() / max(len(self), 1)
        self.reader: FileSet | HeldBytes = held or FileSet(files, self.compressions, self.sizes.tolist(), mean_size)

    @classmethod
    def of(cls, files: Sequence[DataFile], form: Format) -> Index:
        """Built in parallel, once for all processes that share the cache, and again when a file changes."""
        notes, arrays = _Build(files, form).run()
        return cls(files, notes, arrays["offsets"])

    @classmethod
    def of_start(cls, files: Sequence[DataFile], form: Format, count: int) -> Index:
        """The index of at least the first `count` records, which are held in memory. It caches nothing."""
        notes, offsets, starts = [], [], []
        for file in files:
            compression, start = form.compression(file), io.BytesIO()
            with open_plain(file, compression) as stream:
                found = form.scan(file, io.BufferedReader(Tee(stream, start.write)), count)
            notes.append(_note(found, compression, start.tell()))
            offsets.append(found.offsets)
            starts.append(start.getvalue())
            if (count := count - notes[-1]["count"]) <= 0:
                break
        return cls(files[: len(notes)], notes, np.concatenate(offsets), HeldBytes(starts))

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def ranges(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The file, start and size of each record."""
        files, starts, sizes = np.empty((3, len(ids)), np.int64)
        if not _look_up(self.firsts, self._offsets, np.ascontiguousarray(ids, np.int64), files, starts, sizes):
            raise IndexError(f"a record number is outside the {len(self)} records")
        return files, starts, sizes

    def gather(self, ids: np.ndarray) -> Blobs:
        """The bytes of each record, as `FileSet.gather` gives them."""
        return self.reader.gather(*self.ranges(ids))

    def place(self, record: int) -> Place:
        file = int(owner(self.firsts, record))
        return Place(self.files[file].path, int(record - self.firsts[file]), int(self._offsets[record + file]))


def is_quick_to_open(files: Sequence[DataFile], form: Format) -> bool:
    small = len(files) <= _QUICK_FILES and sum(file.size for file in files) <= _QUICK_BYTES
    return small or _entry(files, form).exists()


def _entry(files: Sequence[DataFile], form: Format) -> Path:
    return cache.entry("index", form.index_key, list(files))


def _note(found: FileScan, compression: str | None, size: int) -> dict[str, Any]:
    count = len(found.offsets) - 1
    return {"count": count, "size": size, "compression": compression, "digest": found.digest, "summary": found.summary}


class _Build:
    """Processes claim the large files one by one, and then one of them joins all the files' indexes."""

    def __init__(self, files: Sequence[DataFile], form: Format) -> None:
        self._files, self._form = files, form

    def run(self) -> Any:
        path = _entry(self._files, self._form)
        with progress_bar("Indexing", sum(file.size for file in self._files), "B") as self._progress:
            if not path.exists():
                pool = ThreadPoolExecutor(min(usable_cores(), 16), "torchrec_io-index")
                try:
                    list(pool.map(self._claim, [file for file in self._files if file.size >= _OWN_ENTRY]))
                finally:
                    pool.shutdown(cancel_futures=True)
            return cache.arrays(path, self._joined)

    def _claim(self, file: DataFile) -> None:
        try:
            self._cached(file, wait=False)
        except filelock.Timeout:
            return

    def _cached(self, file: DataFile, wait: bool) -> tuple[Any, Any]:
        return cache.arrays(cache.entry("file", self._form.index_key, file), lambda: self._scanned(file), wait)

    def _scanned(self, file: DataFile) -> tuple[Any, Any]:
        compression = self._form.compression(file)
        with open_for_scan(file, compression) as stream:
            found = self._form.scan(file, stream, None)
            size = stream.tell() if needs_staging(file, compression) else file.size
        file.check_unchanged()
        self._progress.update(file.size)
        return _note(found, compression, size), {"offsets": found.offsets}

    def _joined(self) -> tuple[Any, Any]:
        notes: list[Any] = []  # They are written after the offsets, so the list can fill while those stream past.

        def pieces() -> Iterator[np.ndarray]:
            for file in self._files:
                note, arrays = self._cached(file, wait=True) if file.size >= _OWN_ENTRY else self._scanned(file)
                notes.append(note)
                yield arrays["offsets"]

        return notes, {"offsets": pieces()}


@gil_kernel
def _look_up(firsts: I64, offsets: I64, ids: I64, files: I64Out, starts: I64Out, sizes: I64Out) -> bool:
    for i in range(len(ids)):
        if not 0 <= ids[i] < firsts[-1]:
            return False
        files[i] = find_cell(firsts, ids[i])
    for i in range(len(ids)):  # A loop of its own lets the cache misses overlap.
        starts[i] = offsets[ids[i] + files[i]]
        sizes[i] = offsets[ids[i] + files[i] + 1] - starts[i]
    return True
