"""Encoded rows whose shard is not known until the set is complete."""

from __future__ import annotations

import marshal
from collections.abc import Iterator, Sequence

import numpy as np

from ...storage.backlog import Backlog
from .encode import Row
from .header import PREFIX
from .index import Pages
from .shards import Shard

_LEAST_BYTES, _BLOCK_BYTES, _BLOCK_ROWS = 64 << 10, 256 << 10, 4096


class WaitingRows:
    """`largest` is the size of the largest record among them."""

    def __init__(self, backlog: Backlog) -> None:
        self.backlog, self.largest = backlog, 0

    def add(self, rows: Sequence[Row], largest: int) -> None:
        self.largest = max(self.largest, largest)
        for block in _blocks(len(rows), largest):
            own = list(map(tuple, rows[block]))
            self.backlog.add(len(own), marshal.dumps(own, 2))  # Later versions spend time looking for repeats.

    def take(self) -> Iterator[list[Row]]:
        """The rows in blocks, which are large even if the calls were small."""
        rows, size = list[Row](), 0
        for piece in self.backlog.take():
            rows += map(Row._make, marshal.loads(piece.data))
            size += len(piece)
            if size > _LEAST_BYTES:
                yield rows
                rows, size = [], 0
        yield rows


def stored_rows(shards: Sequence[Shard]) -> Iterator[list[Row]]:
    """The rows of a set as they are stored, a block at a time."""
    for shard in shards:
        with shard.file.open() as stream:
            pages = Pages(shard, stream)
            for offsets in map(pages.walk, range(len(shard.header.groups))):
                for block in _blocks(len(offsets) - 1, int(np.diff(offsets, axis=0).max(initial=PREFIX))):
                    raws, blobs = (pages.records(kind).objects() for kind in offsets[block.start : block.stop + 1].T)
                    yield [Row(raw[PREFIX:], [blob[PREFIX:]], len(blob) - PREFIX) for raw, blob in zip(raws, blobs)]


def _blocks(count: int, largest: int) -> Iterator[slice]:
    step = min(_BLOCK_BYTES // largest + 1, _BLOCK_ROWS)
    return (slice(start, start + step) for start in range(0, count, step))
