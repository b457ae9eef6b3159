"""Payloads into TFRecord files that stay hidden until all are complete, a consecutive run in each."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from isal import isal_zlib

from ...columns.blobs import Blobs
from ...storage.compression import WINDOW_BITS, open_plain
from ...storage.datafile import DataFile
from ...storage.paths import is_url
from ...storage.remote import RemoteFile
from ...storage.replacing import PendingSet
from ...storage.runs import Runs
from ...storage.spool import Extent, Spool
from ...storage.stores import locate
from ...storage.uploading import PendingUploads
from . import framing


class Output:
    """
    Args:
        names: the paths whose older files, sharded or not, the new ones replace.
        total: about how many records will come. If it is None, they wait in a backlog until `finish`.
    """

    def __init__(
        self,
        paths: Sequence[str],
        names: Sequence[str],
        compression: str | None,
        overwrite: bool,
        total: int | None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        self.files: PendingSet
        if is_url(paths[0]):
            find_older = functools.partial(_older_files, names, paths, options=storage_options)
            self.files = PendingUploads(paths, overwrite, find_older, storage_options)
        else:
            paths, names = (list(map(os.path.abspath, given)) for given in (paths, names))
            self.files = PendingSet(paths, overwrite, functools.partial(_older_files, names, paths))
        self._spool, self._compression, self._runs = Spool(self.files), compression, Runs(total or 0, len(paths))
        self._backlog = self.files.new_backlog() if total is None and len(paths) > 1 else None
        self._start(0)

    def add(self, payloads: Blobs) -> None:
        if not self._backlog:
            return self._deal(payloads)
        bounds = np.concatenate([payloads.starts, payloads.stops])
        self._backlog.add(len(payloads), bounds.view(np.uint8).data, payloads.buffer[: bounds.max()].data)

    def finish(self) -> None:
        """Complete the files and give them their names."""
        count = len(self.files.paths)
        with self.files.writing():
            if self._backlog:
                self._runs, pieces = Runs(self._backlog.records, count), self._backlog.take()
                for bounds, data in zip(pieces, pieces):
                    self._deal(Blobs(data, *bounds.view(np.int64).reshape(2, -1)))
            self._go_on_to(count)
            self._spool.wait()
        self.files.publish()

    def _deal(self, payloads: Blobs) -> None:
        for shard, own in self._runs.cut(len(payloads)):
            self._go_on_to(shard)
            data = framing.frame(payloads[own]).data
            self._append(self._stream.compress(data) if self._stream else data)

    def _go_on_to(self, shard: int) -> None:
        while self._shard < shard:
            if self._stream:
                self._append(self._stream.flush())
            if isinstance(self.files, PendingUploads):
                self._spool.wait()
                self.files.send(self._shard)
            self._start(self._shard + 1)

    def _start(self, shard: int) -> None:
        self._shard, self._size = shard, 0
        self._stream = isal_zlib.compressobj(wbits=WINDOW_BITS[self._compression]) if self._compression else None

    def _append(self, data: Any) -> None:
        self._spool.submit([Extent(self._shard, self._size, [data])])
        self._size += len(data)


def would_replace(path: str, other: str) -> bool:
    """Whether overwriting `path` with one file would remove another, be that one of its older shards."""
    folder, name = os.path.split(path := os.path.abspath(os.path.expanduser(path)))
    other = os.path.realpath(other)
    older = _older_files([path], [path], {name, os.path.basename(other)})
    return other in {os.path.realpath(os.path.join(folder, name)) for name in older}


def _older_files(names: Sequence[str], paths: Sequence[str], listed: set[str], options: Any = None) -> set[str]:
    """A bare name, unless it is to be written, may be another kind of file, such as the text that is converted."""
    stems = {os.path.basename(name): name for name in names}
    is_shard = re.compile(rf"(?:{'|'.join(map(re.escape, stems))})-[0-9]{{5,}}-of-[0-9]{{5,}}").fullmatch
    whole = {stem for stem in listed & stems.keys() if stems[stem] in paths or _is_tfrecord(stems[stem], options)}
    return whole.union(filter(is_shard, listed))


def _is_tfrecord(path: str, options: Any) -> bool:
    try:
        file = RemoteFile.of(locate(path, options or {})) if is_url(path) else DataFile.at(path)
        with open_plain(file, framing.detect_compression(file)) as stream:
            start = stream.read(framing.HEADER)
    except (OSError, ValueError):
        return False
    return not start or framing.starts_a_record(start)
