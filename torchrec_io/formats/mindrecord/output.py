"""Laying rows out in pages, in files that stay hidden until the whole set is complete."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...errors import Place, RecordError
from ...storage.datafile import DataFile
from ...storage.replacing import PendingSet
from ...storage.runs import Runs
from ...storage.spool import Extent, Spool
from .database import write_database
from .encode import Row
from .header import MAX_HEADER, MAX_PAGE, PREFIX, Group, Header
from .names import older_files
from .shards import Shard
from .waiting import WaitingRows, stored_rows

_BUFFER_BYTES = 4 << 20
_LARGE_PART = 16 << 10  # From this size, `bytes` are written from where they are.
_HEADER_BYTES_PER_GROUP = 450  # At most, for its blob page and a raw page of its own.


class _ShardOutput:
    """One data file. A group ends when its blob page or its raw page is full, so no record is ever moved."""

    def __init__(self, path: str, header: Header) -> None:
        self.path, self._header = path, header
        used = header.used()
        self._pages = max(used, default=-1) + 1
        self._closed = list(header.groups)
        self._rows = self._blob_page = self._raw_page = self._raw_start = 0
        self._blob_stop = self._raw_stop = MAX_PAGE  # With no page to go on in, the first row opens both.
        if self._closed and (last := self._closed[-1]).raw_stop == used[last.raw_page]:
            self._rows, self._blob_page, self._blob_stop, self._raw_page, self._raw_start, self._raw_stop = last
            self._closed.pop()
        self._raw = bytearray()
        self._blob: list[Any] = [bytearray()]
        self._pending: list[Extent] = []

    @property
    def group_count(self) -> int:
        return len(self._closed) + 1

    @property
    def _open(self) -> list[Group]:
        """The group that is being filled, unless it has no row yet."""
        last = Group(self._rows, self._blob_page, self._blob_stop, self._raw_page, self._raw_start, self._raw_stop)
        return [last] if self._rows else []

    @property
    def header(self) -> Header:
        return replace(self._header, groups=(*self._closed, *self._open))

    def add(self, row: Row) -> int:
        """Buffer a row, and give its size."""
        raw, parts, size = row
        raw_size, blob_size, page_size = PREFIX + len(raw), PREFIX + size, self._header.page_size
        if self._raw_stop + raw_size > page_size or self._blob_stop + blob_size > page_size:
            self._open_group(self._raw_stop + raw_size > page_size)
        self._raw += len(raw).to_bytes(PREFIX, "little") + raw
        small = self._blob[-1]
        small += size.to_bytes(PREFIX, "little")
        for part in parts:
            if len(part) < _LARGE_PART:
                small += part
            else:
                self._blob += bytes(part), (small := bytearray())
        self._rows += 1
        self._raw_stop += raw_size
        self._blob_stop += blob_size
        return raw_size + blob_size

    def _open_group(self, with_raw_page: bool) -> None:
        self._set_aside()
        self._closed += self._open
        self._rows, self._blob_page, self._blob_stop = 0, self._pages, 0
        if with_raw_page:
            self._raw_page, self._raw_stop = self._pages + 1, 0
        self._raw_start = self._raw_stop
        self._pages += 1 + with_raw_page

    def _set_aside(self) -> None:
        runs = (self._blob_page, self._blob_stop, self._blob), (self._raw_page, self._raw_stop, [self._raw])
        for page, stop, pieces in runs:
            if size := sum(map(len, pieces)):
                self._pending.append(Extent(self._header.shard, self._header.start_of(page) + stop - size, pieces))
        self._raw, self._blob = bytearray(), [bytearray()]

    def take_buffered(self) -> list[Extent]:
        self._set_aside()
        pending, self._pending = self._pending, []
        return pending

    def resize(self, header_size: int, page_size: int) -> None:
        """Move the pages apart. Going from the last byte to the first, nothing is overwritten before it has moved."""
        old = self.header
        self._header = new = replace(self._header, header_size=header_size, page_size=page_size)
        with open(self.path, "r+b") as file:
            for page, used in sorted(old.used().items(), reverse=True):
                for start in reversed(range(0, used, _BUFFER_BYTES)):
                    file.seek(old.start_of(page) + start)
                    data = file.read(min(_BUFFER_BYTES, used - start))
                    file.seek(-len(data), os.SEEK_CUR)
                    file.write(bytes(len(data)))
                    file.seek(new.start_of(page) + start)
                    file.write(data)

    def finish(self, header: Header) -> None:
        with open(self.path, "r+b") as out:
            out.write(header.to_bytes())
            out.seek(-len(b"ENCRYPT"), os.SEEK_END)
            if out.read() == b"ENCRYPT":  # MindSpore would take the file for an encrypted one.
                out.write(b"\0")


class SetOutput:
    """All the files of a set. After any failure they are gone, and an earlier set of that name is as it was."""

    def __init__(self, paths: Sequence[str], overwrite: bool) -> None:
        self.paths = list(paths)
        self._earlier: Sequence[Shard] = ()
        self.files = PendingSet([*paths, *(f"{path}.db" for path in paths)], overwrite, self._older)
        self._buffered, self._spool = 0, Spool(self.files)
        self._shards: list[_ShardOutput] = []
        self._uncopied: Sequence[Shard] = ()
        self._waiting: WaitingRows | None = None

    @property
    def is_started(self) -> bool:
        return bool(self._shards)

    def start(self, header: Header) -> None:
        self._begin([replace(header, shard=shard) for shard in range(len(self.paths))])

    def start_from(self, shards: Sequence[Shard]) -> None:
        """Go on from a copy of a set, which leaves the set itself untouched until `commit`."""
        self._earlier = self._uncopied = shards
        self._begin([replace(shard.header, groups=()) for shard in shards])

    def _copy_pages(self) -> None:
        for number, (file, header) in enumerate(self._uncopied):
            with self.files.writing(number), file.open() as source, open(self.files.parts[number], "r+b") as out:
                for page, used in header.used().items():
                    source.seek(out.seek(header.start_of(page)))
                    for start in range(0, used, _BUFFER_BYTES):
                        out.write(source.read(min(_BUFFER_BYTES, used - start)))
        self._begin([shard.header for shard in self._uncopied])

    def _begin(self, headers: list[Header]) -> None:
        self._shards = [_ShardOutput(part, header) for part, header in zip(self.files.parts, headers)]
        self._header_size, self.page_size = headers[0].header_size, headers[0].page_size
        bare = len(replace(headers[-1], groups=()).to_bytes()) + 64 * len(headers[0].schema)
        self._most_groups = (MAX_HEADER - bare) // _HEADER_BYTES_PER_GROUP

    def add(self, shard: int | None, rows: Sequence[Row], largest: int) -> None:
        """Add rows, whose largest record has `largest` bytes, to the end of one shard or, for None, of the set."""
        if shard is not None or len(self.paths) == 1:
            self._settle()
            self._put(shard or 0, rows, largest)
        elif rows:
            # Unless rows differ widely in size, a header that would overflow is found while a commit can still succeed.
            self._check_room(0, rows, largest, self._waiting, len(self.paths))
            with self.files.writing():
                self._waiting = self._waiting or WaitingRows(self.files.new_backlog())
                self._waiting.add(rows, largest)

    def _settle(self) -> None:
        """Share out the rows that wait. Those of an earlier set come first, so they are shared out again."""
        if not (self._waiting or self._uncopied):
            return
        with self.files.writing():
            self._check_unchanged()
            if waiting := self._waiting:
                total = sum(shard.header.rows for shard in self._uncopied) + waiting.backlog.records
                runs = Runs(total, len(self.paths))
                for rows in itertools.chain(stored_rows(self._uncopied), waiting.take()):
                    for shard, own in runs.cut(len(rows)):
                        self._put(shard, rows[own], waiting.largest)
            else:
                self._copy_pages()
        self._waiting, self._uncopied = None, ()

    def _put(self, shard: int, rows: Sequence[Row], largest: int) -> None:
        if largest > self.page_size:
            self._resize(self._header_size, min(1 << (largest - 1).bit_length(), MAX_PAGE))
        self._check_room(shard, rows, largest)
        add = self._shards[shard].add
        with self.files.writing(shard):
            for row in rows:
                self._buffered += add(row)
                if self._buffered > _BUFFER_BYTES:
                    self._flush()

    def _check_room(
        self, shard: int, rows: Sequence[Row], largest: int, waiting: WaitingRows | None = None, shares: int = 1
    ) -> None:
        """See that the header can list the pages for a share of these rows and of those that wait."""
        room = shares * (self._most_groups - self._shards[shard].group_count)
        count, size = (waiting.backlog.records, waiting.backlog.size) if waiting else (0, 0)
        if count + len(rows) > room:  # Two groups in a row hold more than a page, unless a raw page ends between them.
            size += sum(2 * PREFIX + len(row.raw) + row.blob_size for row in rows)
            if 2 * size // max(self.page_size, largest) + 4 * shares - 2 > room:
                cause = "the shard has as many pages as a header can list; commit, and use larger pages or more shards"
                raise RecordError(cause, Place(self.paths[shard]))

    def _flush(self) -> None:
        self._spool.submit([extent for shard in self._shards for extent in shard.take_buffered()])
        self._buffered = 0

    def _drain(self) -> None:
        with self.files.writing():
            self._flush()
            self._spool.wait()

    def _resize(self, header_size: int, page_size: int) -> None:
        self._drain()
        for number, shard in enumerate(self._shards):
            with self.files.writing(number):
                shard.resize(header_size, page_size)
        self._header_size, self.page_size = header_size, page_size

    def commit(self, **settled: Any) -> None:
        """`settled` are header fields that were not known at the start."""

        def header_of(shard: _ShardOutput) -> Header:
            return replace(shard.header, **settled)

        with self.files.writing():
            self._settle()
            self._drain()
            needed = max(len(header_of(shard).to_bytes()) for shard in self._shards)
            if needed > self._header_size:
                self._resize(min(1 << (needed + 16).bit_length(), MAX_HEADER), self.page_size)
            for number, shard in enumerate(self._shards):
                with self.files.naming(number):
                    shard.finish(header := header_of(shard))
                with self.files.naming(index := len(self.paths) + number):
                    write_database(Shard(DataFile.at(shard.path), header), self.files.parts[index])
        self.files.publish(self._take_over)

    def _take_over(self) -> None:
        """An append keeps the permissions of the files that it replaces."""
        self._check_unchanged()
        for part, path in zip(self.files.parts, self.files.paths) if self._earlier else ():
            if os.path.exists(path):
                shutil.copymode(path, part)

    def _older(self, listed: set[str]) -> set[str]:
        """An append replaces its own files and no other set."""
        if self._earlier:
            return listed.intersection(map(os.path.basename, self.files.paths))
        return older_files(self.paths, listed)

    def _check_unchanged(self) -> None:
        for file, _ in self._earlier:
            if DataFile.at(file.path) != file:
                raise RecordError("another writer has changed the set, so nothing was appended", Place(file.path))
