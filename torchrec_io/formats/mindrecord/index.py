"""Where each row's two records lie, found by stepping through the lengths in the pages. The `.db` is not used."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from ..._native.jit import U8, I64Out, gil_kernel
from ..._native.memory import load64, with_slack
from ...columns.blobs import Blobs
from ...columns.column import offsets_of
from ...columns.conform import conform
from ...errors import CorruptRecordError, Place, RecordError, RowError
from .decode import BlobDecoder, RawDecoder
from .header import PREFIX
from .shards import Shard

RAW, BLOB = 0, 1
"""The parts of a row."""

_WINDOW = 1 << 20
_LARGE_RECORD = 32 << 10  # From this mean size, reading only the lengths beats reading the page.


class Pages:
    """The row groups of an open shard. `firsts` has the first row of each. Threads may share a local one."""

    def __init__(self, shard: Shard, stream: BinaryIO) -> None:
        self._file, self._header, self._stream = *shard, stream
        self.firsts: list[int] = offsets_of([group.rows for group in shard.header.groups]).tolist()

    def walk(self, number: int) -> np.ndarray:
        """`[rows + 1, 2]`: the file offsets of a group's raw and blob records, and of the end of each kind."""
        group = self._header.groups[number]
        raw, blob = map(self._header.start_of, (group.raw_page, group.blob_page))
        regions = ("raw", raw + group.raw_start, raw + group.raw_stop), ("blob", blob, blob + group.blob_stop)
        return np.column_stack([self._offsets(number, *region) for region in regions])

    def records(self, offsets: np.ndarray) -> Blobs:
        """The records between consecutive offsets of one kind, lengths included."""
        bounds = offsets - offsets[0]
        return Blobs(with_slack(self._read(int(offsets[0]), int(bounds[-1]))), bounds[:-1], bounds[1:])

    def intact_runs(self, leave_out: Callable[[RecordError, int], None]) -> Iterator[np.ndarray]:
        """Each group's `walk`, cut around the rows that do not decode. `leave_out` is told each fault and its rows.

        Nothing shows which of a page's lengths is the wrong one, so then all of the group is left out.
        """
        for number, (first, stop) in enumerate(itertools.pairwise(self.firsts)):
            try:
                offsets = self.walk(number)
            except CorruptRecordError as error:
                if error.record is None:  # The file has changed.
                    raise
                error.args = (f"{error} (records {first} to {stop - 1} left out)",)
                leave_out(error, stop - first)
                continue
            start, step = 0, _WINDOW * (stop - first) // int((offsets[-1] - offsets[0]).sum() + 1) + 1
            for at in range(0, stop - first, step):
                for row, fault in self._faults(offsets[at : at + step + 1], first + at):
                    leave_out(fault, 1)
                    yield offsets[start : row - first + 1]
                    start = row - first + 1
            yield offsets[start:]

    def _faults(self, offsets: np.ndarray, first: int) -> Iterator[tuple[int, RecordError]]:
        """In order, the rows from `first` on that do not hold what the schema declares."""
        schema, count, part = self._header.schema, len(offsets) - 1, RAW
        raw, blob = RawDecoder(schema, schema), BlobDecoder(schema, schema)
        try:
            for part in [RAW] * bool(raw.names) + [BLOB] * bool(blob.names) if count else ():
                records, packed = self.records(offsets[:, part]), np.full(count, self._header.packs_integers, np.uint8)
                for name, column in (raw(records) if part == RAW else blob(records, packed)).items():
                    conform(column, schema[name].as_stored, name)
        except RowError as error:
            row, middle = error.row, (error.row + 1 + count) // 2  # In halves, or many faults take square time.
            yield from self._faults(offsets[: row + 1], first)
            yield first + row, error.at(Place(self._file.path, first + row, int(offsets[row, part])))
            yield from self._faults(offsets[row + 1 : middle + 1], first + row + 1)
            yield from self._faults(offsets[middle:], first + middle)

    def _read(self, at: int, size: int) -> bytes:
        if self._file.is_remote:
            self._stream.seek(at)
        data = self._stream.read(size) if self._file.is_remote else os.pread(self._stream.fileno(), size, at)
        if len(data) < size:
            raise self._file.changed(self._stream.seek(0, os.SEEK_END))
        return data

    def _offsets(self, number: int, kind: str, start: int, stop: int) -> np.ndarray:
        rows = self._header.groups[number].rows
        offsets, done = np.full(rows + 1, start, np.int64), 0
        window = PREFIX if stop - start > _LARGE_RECORD * rows and not self._file.is_remote else _WINDOW
        while 0 <= done < rows and (size := min(window, stop - (at := int(offsets[done])))) >= PREFIX:
            done = _step(np.frombuffer(self._read(at, size), np.uint8), size, stop, offsets, done)
        if done == rows and offsets[-1] == stop:
            return offsets
        if done < 0:
            row, cause = ~done, f"the {kind} record's length runs past the end of its page"
        else:
            row = max(min(done, rows - 1), 0)
            cause = f"the lengths of the {kind} records up to here do not add up to the size of their page"
        raise CorruptRecordError(cause, Place(self._file.path, self.firsts[number] + row, int(offsets[row])))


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
