"""One version of an object as a stream: passing faults are retried, and cut replies are resumed."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Iterator
from typing import Any

from ..retries import Changed, retrying
from .base import Info, Location

FIRST_REQUEST = 64 << 10


class Download(io.RawIOBase):
    """Requests grow while reading is sequential, so a look at the start is cheap and a long read is quick.

    Args:
        changed: makes the error for an object that has another version of this size, or is gone.
        start: first bytes that are at hand.
    """

    def __init__(
        self, location: Location, expected: Info, changed: Callable[[int | None], Exception], start: bytes = b""
    ) -> None:
        self._location, self._expected, self._changed = location, expected, changed
        self._position, self._piece = 0, memoryview(start)
        self._end, self._request_size = expected.size, FIRST_REQUEST
        self._reply: Generator[bytes, None, None] | None = None

    def span(self, start: int, stop: int) -> Download:
        """Go to `start`, and end at `stop`. The bytes between are asked for at once, and no others."""
        self.seek(start)
        self._end, self._request_size = min(stop, self._expected.size), stop - start
        return self

    def pieces(self) -> Iterator[bytes]:
        """The rest, without copying it."""
        with self:
            while piece := self._take(self._end - self._position):
                yield piece

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._position, self._expected.size)[whence]
        if target < 0:
            raise io.UnsupportedOperation(f"cannot seek to {target}")
        if not 0 <= target - self._position <= len(self._piece):
            self._hang_up()
            self._request_size, self._piece = FIRST_REQUEST, memoryview(b"")
        self._position, self._piece = target, self._piece[max(target - self._position, 0) :]
        return target

    def close(self) -> None:
        self._hang_up()
        super().close()

    def readinto(self, buffer: Any) -> int:
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def _take(self, most: int) -> Any:
        """The next bytes, as many as are at hand."""
        if self._position >= self._end:
            return b""
        if not self._piece:
            try:
                self._piece = memoryview(retrying(self._location, lambda: self._next_piece(most)))
            except Changed as change:
                raise self._changed(change.args[0]) from None
            except FileNotFoundError:
                raise self._changed(None) from None
        size = min(most, len(self._piece), self._end - self._position)
        self._position, piece, self._piece = self._position + size, self._piece[:size], self._piece[size:]
        return piece

    def _next_piece(self, wanted: int) -> bytes:
        if self._reply and (piece := next(self._reply, None)):  # A reply that has failed gives nothing more.
            return piece
        stop = min(self._position + max(self._request_size, wanted), self._end)
        self._reply = self._location.read(self._position, stop, self._expected)
        if not (piece := next(self._reply, None)):
            raise ConnectionError(f"the reply ended at byte {self._position} of {self._expected.size}")
        self._request_size = min(4 * self._request_size, self._end)
        return piece

    def _hang_up(self) -> None:
        if self._reply:
            self._reply.close()
        self._reply = None
