"""Parts of a scan that the ranks of a process group claim and post, on a board that all can reach.

No rank depends on another: a part whose rank has stopped making progress is taken over, and a board that fails is left.
"""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Protocol

from .._support.lazy import lazy

OURS, POSTED, THEIRS = range(3)
WORTH_FREEING = 4 << 20
PATIENCE = 10.0
"""Seconds for which a rank may read nothing before its parts are taken over."""

_BEAT_SECONDS = 0.25
_PIECE = 4 << 20
_DONE, _GIVEN_UP = b"done ", b"given up"


class Board(Protocol):
    """A key-value store, none of whose calls waits for a key. If it cannot be reached, they raise `ConnectionError`."""

    rank: int
    world: int

    def get(self, key: str) -> bytes:
        """Empty if there is no such key."""

    def set(self, key: str, value: bytes) -> None: ...

    def swap(self, key: str, old: bytes, new: bytes) -> bool:
        """Set the key if it has the `old` value, and say whether it now has the `new` one."""

    def add(self, key: str, amount: int) -> int: ...

    def delete(self, key: str) -> None: ...


def _no_board() -> Board | None:
    return None


find_board: Callable[[], Board | None] = _no_board
"""The runtime, which knows of process groups, replaces it."""


class Parts:
    """One process's part in the work called `name`, which has `count` parts. Thread-safe."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count, self._own = name, count, uuid.uuid4().hex.encode()
        self._lock = threading.Lock()
        self._heard: dict[bytes, tuple[bytes, float]] = {}  # Each rank's last beat, and when it was first seen.
        self._unsent, self._total, self._due = 0, 0, 0.0

    @lazy
    def _board(self) -> Board | None:
        return find_board() if self._count else None

    @property
    def is_shared(self) -> bool:
        return self._board is not None

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            self._board = None

    def _key(self, *parts: object) -> str:
        return "/".join([self._name, *map(str, parts)])

    def take(self, part: int) -> int:
        """Whether the part is now `OURS` to do, has been `POSTED`, or is `THEIRS`: another rank is at it."""
        with self._reaching():
            if board := self._board:
                owner = board.get(self._key(part))
                if owner.startswith(_DONE):
                    return POSTED
                is_free = owner in (b"", _GIVEN_UP) or self._has_stalled(board, owner)
                return OURS if is_free and board.swap(self._key(part), owner, self._own) else THEIRS
        return OURS

    def _has_stalled(self, board: Board, owner: bytes) -> bool:
        beat, now = board.get(self._key("beat", owner.decode())), time.monotonic()
        if self._heard.setdefault(owner, (beat, now))[0] != beat:
            self._heard[owner] = beat, now
        return now - self._heard[owner][1] > PATIENCE

    @contextlib.contextmanager
    def working_on(self, part: int) -> Iterator[None]:
        """After an error others take the part at once, and so meet the error themselves if it lies in the data."""
        try:
            yield
        except BaseException:
            with self._reaching():
                if board := self._board:
                    board.swap(self._key(part), self._own, _GIVEN_UP)
            raise

    def beat(self, more: int) -> int:
        """Note that so many more bytes have been read, and return about how many all ranks have."""
        with self._lock, self._reaching():
            self._unsent += more
            if (board := self._board) and (now := time.monotonic()) >= self._due:
                if self._unsent:
                    board.add(self._key("beat", self._own.decode()), self._unsent)
                self._total, self._unsent = board.add(self._key("total"), self._unsent), 0
                self._due = now + _BEAT_SECONDS
        return self._total + self._unsent

    def post(self, part: int, content: bytes) -> None:
        with self._reaching():
            if board := self._board:
                starts = range(0, len(content), _PIECE)
                for piece, start in enumerate(starts):
                    board.set(self._key(part, self._own.decode(), piece), content[start : start + _PIECE])
                board.set(self._key(part), b"%s%s %d" % (_DONE, self._own, len(starts)))

    def posted(self, part: int) -> bytes | None:
        with self._reaching():
            if board := self._board:
                pieces = list(map(board.get, self._pieces(board, part)))
                return b"".join(pieces) if all(pieces) else None
        return None

    def _pieces(self, board: Board, part: int) -> list[str]:
        if not (state := board.get(self._key(part))).startswith(_DONE):
            return []
        owner, count = state.removeprefix(_DONE).decode().split()
        return [self._key(part, owner, piece) for piece in range(int(count))]

    def leave(self) -> None:
        """This rank needs no more. The last to say so clears the board."""
        with self._reaching():
            board = self._board
            if not board or not board.swap(self._key("left", board.rank), b"", self._own):
                return
            if board.add(self._key("left"), 1) == board.world:
                for part in range(self._count):
                    for key in [*self._pieces(board, part), self._key(part)][::-1]:
                        board.delete(key)
                for key in [self._key("total"), self._key("left"), *(self._key("left", r) for r in range(board.world))]:
                    board.delete(key)
