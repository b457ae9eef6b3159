"""Where each row's two records lie, found by stepping through the lengths in the pages. The `.db` is not used."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._native.jit import I64, U8, I64Out, gil_kernel
from ..._native.memory import load64, with_slack
from ..._native.search import find_cell
from ..._support.machine import usable_cores
from ..._support.progress import progress_bar
from ...columns.blobs import Blobs
from ...columns.column import offsets_of, owner
from ...errors import CorruptRecordError, Place
from ...storage import cache, saved
from ...storage.arrays import Arrays
from ...storage.datafile import DataFile
from ...storage.gather import FileSet
from ...storage.parallel import in_threads
from ...storage.readahead import Ranges
from .header import PREFIX
from .shards import Shard

RAW, BLOB = 0, 1

_KEY = "mindrecord", 1
_WINDOW = 1 << 20
_LARGE_RECORD = 32 << 10  # From this mean size, reading only the lengths beats reading the page.
_QUICK_BYTES = 32 << 20


class Requests:
    """Stands in for a `FileSet`, and fetches just the ranges asked for, where that would fetch whole files."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._files = files

    def gather(self, files: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> Blobs:
        parts = [b""] * len(files)
        for file in np.unique(files).tolist():
            with self._files[file].open() as stream:
                for i in np.flatnonzero(files == file).tolist():
                    stream.seek(int(starts[i]))
                    parts[i] = stream.read(int(sizes[i]))
        bounds = offsets_of(list(map(len, parts)))
        return Blobs(with_slack(*parts), bounds[:-1], bounds[1:])


class Pages:
    """The row groups of some shards, in order. Nothing is cached for a preview, which has only the first groups."""

    def __init__(self, shards: Sequence[Shard], preview: bool = False) -> None:
        self.shards, self._preview = shards, preview
        self.data_files = [shard.file for shard in shards]
        self.is_remote = any(shard.file.is_remote for shard in shards)
        self.groups = [(number, group) for number, shard in enumerate(shards) for group in shard.header.groups]
        self.files = np.array([number for number, _ in self.groups], np.int64)
        self.firsts = offsets_of([group.rows for _, group in self.groups])
        self.shard_firsts = offsets_of([shard.header.rows for shard in shards])
        self.sizes = np.array([sum(shard.header.used().values()) for shard in shards], np.int64)

    def reader(self, mean_range: float = _WINDOW, crcs: Sequence[int | None] | None = None) -> FileSet | Requests:
        files = self.data_files
        if self._preview and self.is_remote:
            return Requests(files)
        return FileSet(files, [None] * len(files), [file.size for file in files], mean_range, crcs)

    def _regions(self, number: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The start and stop in the file of a group's raw records, and of its blob records."""
        shard, group = self.groups[number]
        raw, blob = map(self.shards[shard].header.start_of, (group.raw_page, group.blob_page))
        return (raw + group.raw_start, raw + group.raw_stop), (blob, blob + group.blob_stop)

    def walk(self, reader: FileSet | Requests, number: int) -> np.ndarray:
        """`[rows + 1, 2]`: the file offsets of a group's raw and blob records, and of the end of each kind."""
        shard = self.groups[number][0]
        file, regions = self.data_files[shard], zip(("raw", "blob"), self._regions(number))
        with file.open() as stream:

            def fetch(at: int, size: int) -> np.ndarray:
                if file.is_remote:
                    return reader.gather(*np.array([[shard], [at], [size]], np.int64)).buffer
                if len(data := os.pread(stream.fileno(), size, at)) < size:
                    raise file.changed(os.fstat(stream.fileno()).st_size)
                return np.frombuffer(data, np.uint8)

            offsets = np.column_stack([self._records(fetch, number, kind, *region) for kind, region in regions])
        file.check_unchanged()
        return offsets

    def _records(self, fetch: Callable[..., np.ndarray], number: int, kind: str, start: int, stop: int) -> np.ndarray:
        group = self.groups[number][1]
        offsets, done = np.full(group.rows + 1, start, np.int64), 0
        window = PREFIX if stop - start > _LARGE_RECORD * group.rows and not self.is_remote else _WINDOW
        while done < group.rows and (size := min(window, stop - (at := int(offsets[done])))) >= PREFIX:
            done = _step(fetch(at, size), size, stop, offsets, done)
            if done < 0:
                cause = f"the {kind} record's length runs past the end of its page"
                raise CorruptRecordError(cause, self._place(number, ~done, offsets))
        if done < group.rows or offsets[-1] != stop:
            cause = f"the lengths of the {kind} records up to here do not add up to the size of their page"
            raise CorruptRecordError(cause, self._place(number, max(min(done, group.rows - 1), 0), offsets))
        return offsets

    def _place(self, number: int, row: int, offsets: np.ndarray) -> Place:
        shard = self.groups[number][0]
        record = self.firsts[number] - self.shard_firsts[shard] + row
        return Place(self.shards[shard].file.path, int(record), int(offsets[row]))

    def _restore(self, number: int, totals: np.ndarray) -> np.ndarray | None:
        """What `walk` would give, from what `save` kept for the group's shard, unless that does not fit the header."""
        first, stop = 2 * (self.firsts[number : number + 2] - self.shard_firsts[self.groups[number][0]])
        sizes, (starts, stops) = np.diff(totals[first : stop + 1]), zip(*self._regions(number))
        if len(sizes) != stop - first or (sizes < PREFIX).any():
            return None
        offsets = np.vstack([starts, sizes.reshape(-1, 2)]).cumsum(axis=0)
        return offsets if (offsets[-1] == stops).all() else None

    def _walk_all(self, known: Sequence[Arrays | None] = ()) -> Iterator[np.ndarray]:
        reader, threads = self.reader(), min(usable_cores(), 16)

        def offsets_in(number: int) -> np.ndarray:
            kept = known[self.groups[number][0]] if known else None
            restored = self._restore(number, kept.arrays["offsets"]) if kept else None
            return self.walk(reader, number) if restored is None else restored

        with progress_bar("Indexing", int(self.firsts[-1]), " records") as progress:
            for start in range(0, len(self.groups), 4 * threads):
                numbers = range(start, min(start + 4 * threads, len(self.groups)))
                for offsets in in_threads(offsets_in, numbers, threads):
                    progress.update(len(offsets) - 1)
                    yield offsets.reshape(-1)

    @property
    def is_quick_to_index(self) -> bool:
        return self.sizes.sum() <= _QUICK_BYTES or self._entry().exists()

    def index(self) -> Arrays:
        """`offsets` is every group's `walk`, end to end. The note has the checksums that a saved index gave."""
        if self._preview:
            return Arrays(None, {"offsets": np.concatenate([np.empty(0, np.int64), *self._walk_all()])})
        beside = saved.Saved([] if self._entry().exists() else [_KEY], self.data_files)

        def build() -> tuple[Any, Any]:
            known = list(map(beside.get, self.data_files))
            return [kept and kept.note["crc"] for kept in known], {"offsets": self._walk_all(known)}

        return cache.arrays(self._entry(*beside.sources), build)

    def save(self) -> list[str]:
        """Write beside the shards the running total of the sizes of each row's raw and blob record."""
        sizes: list[list[np.ndarray]] = [[np.empty(0, np.int64)] for _ in self.shards]
        for offsets, (shard, _) in zip(self._walk_all(), self.groups):
            sizes[shard].append(offsets[2:] - offsets[:-2])
        note = {"compression": None, "crc": None, "digest": "", "summary": ""}
        notes = [{**note, "count": 2 * header.rows, "size": file.size} for file, header in self.shards]
        return saved.save(_KEY, self.data_files, notes, [offsets_of(np.concatenate(own)) for own in sizes])

    def _entry(self, *sources: DataFile) -> Path:
        return cache.entry("index", *_KEY, self.data_files, *sources)


class RowIndex:
    """Reads the records of rows by number."""

    def __init__(self, pages: Pages) -> None:
        crcs, arrays = pages.index()
        self._pages, self._offsets = pages, arrays["offsets"]
        self.reader = pages.reader(pages.sizes.sum() / max(2 * pages.firsts[-1], 1), crcs)

    def ranges(self, ids: np.ndarray, kind: int) -> np.ndarray:
        """`[3, len(ids)]`: the shard, start and size of each row's `RAW` or `BLOB` record."""
        found = np.empty((3, len(ids)), np.int64)
        ids = np.ascontiguousarray(ids, np.int64)
        if not _look_up(self._pages.firsts, self._pages.files, self._offsets, ids, kind, found.reshape(-1)):
            raise IndexError(f"a record number is outside the {self._pages.firsts[-1]} records")
        return found

    def all_ranges(self, ids: np.ndarray, kinds: Sequence[int] = (RAW, BLOB)) -> Ranges:
        """`ranges` for each of the kinds in turn."""
        files, starts, sizes = np.concatenate([self.ranges(ids, kind) for kind in kinds], axis=1)
        return files, starts, sizes

    def gather(self, ids: np.ndarray, kinds: Sequence[int]) -> tuple[np.ndarray, list[Blobs]]:
        """Each row's shard, and its records of each kind, lengths included."""
        found = self.all_ranges(ids, kinds)
        records, count = self.reader.gather(*found), len(ids)
        return found[0][:count], [records[i * count : (i + 1) * count] for i in range(len(kinds))]

    def place(self, record: int, kind: int) -> Place:
        shard = int(owner(self._pages.shard_firsts, record))
        offset = int(self.ranges(np.array([record]), kind)[1, 0])
        return Place(self._pages.shards[shard].file.path, record - int(self._pages.shard_firsts[shard]), offset)


@gil_kernel
def _step(window: U8, size: int, stop: int, offsets: I64Out, done: int) -> int:
    """Step over the records whose lengths lie in a window that starts at `offsets[done]`. A bad row gives `~row`."""
    start = at = offsets[done]
    while done < len(offsets) - 1 and at - start + PREFIX <= size:
        length = load64(window, at - start)
        if not 0 <= length <= stop - at - PREFIX:
            return ~done
        at += PREFIX + length
        done += 1
        offsets[done] = at
    return done


@gil_kernel
def _look_up(firsts: I64, files: I64, offsets: I64, ids: I64, kind: int, out: I64Out) -> bool:
    count = len(ids)
    for i in range(count):
        if not 0 <= ids[i] < firsts[-1]:
            return False
        out[i] = find_cell(firsts, ids[i])
    for i in range(count):
        at = 2 * (ids[i] + out[i]) + kind
        out[i], out[count + i], out[2 * count + i] = files[out[i]], offsets[at], offsets[at + 2] - offsets[at]
    return True
