"""Where records wait until their count says which shard each belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._native.memory import SLACK
from .atomic import PendingFiles
from .spool import Extent, Spool, give_back

_PREFIX = 8
_BUFFER_BYTES, _BUFFER_PIECES = 2 << 20, 4096
_WORTH_GIVING_BACK = 1 << 30  # Freeing a range may first write it out, which a small backlog is spared.


class Backlog:
    """A queue of byte strings in a hidden file beside `path`. `records` and `size` count what they hold."""

    def __init__(self, path: str) -> None:
        self._file = PendingFiles([path], overwrite=True)
        self._spool = Spool(self._file, lasting=False)
        self._pieces: list[Any] = []
        self.records = self.size = self._stored = 0

    def add(self, records: int, *pieces: bytes | memoryview) -> None:
        """Add pieces that together hold so many records, and that nothing changes any more."""
        for piece in pieces:
            self._pieces += len(piece).to_bytes(_PREFIX, "little"), piece
            self.size += _PREFIX + len(piece)
        self.records += records
        if self.size - self._stored > _BUFFER_BYTES or len(self._pieces) > _BUFFER_PIECES:
            self._flush()

    def take(self) -> Iterator[np.ndarray]:
        """Each piece in turn, once. The file's space is freed on the way."""
        self._flush()
        self._spool.wait()
        with open(self._file.parts[0], "r+b") as file:
            at = freed = 0
            while at < self.size:
                piece = np.empty(int.from_bytes(file.read(_PREFIX), "little") + SLACK, np.uint8)[:-SLACK]
                at += _PREFIX + len(piece)
                file.readinto(piece.data)
                if file.tell() != at:
                    raise OSError(f"{self._file.parts[0]!r} was cut short while records waited in it")
                if at - freed > _WORTH_GIVING_BACK:
                    give_back(file.fileno(), freed := at)
                yield piece
        self.discard()

    def discard(self) -> None:
        self._file.discard()

    def _flush(self) -> None:
        self._spool.submit([Extent(0, self._stored, self._pieces)])
        self._pieces, self._stored = [], self.size
