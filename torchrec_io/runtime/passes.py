"""Counting a dataset's passes, so that all the workers of one pass start from the same position.

The count lives in a small locked file. The first worker to arrive fixes the pass's position, and the others join it.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

from ..plan.plan import Position
from ..plan.state import Saved
from ..storage.scratch import Scratch

_REMEMBERED = 32


@dataclass
class _Book:
    """`epoch` and `turn` are those of the next fresh pass, and `chosen` if `set_epoch` has just set them."""

    epoch: int = 0
    turn: int = 0
    chosen: bool = False
    resume: Any = None
    workers_ran: bool = False
    recent: list[dict[str, Any]] = field(default_factory=list)

    def upcoming(self) -> Position:
        return Position(*self.resume) if self.resume else Position(self.epoch, self.turn)

    def begin(self) -> Position:
        start = self.upcoming()
        if not self.resume:
            self.turn, self.chosen = self.turn + 1, False
        self.resume = None
        return start

    def follow(self, position: Position, keep_chosen: bool) -> None:
        """Make the next fresh pass the one after `position`'s, unless a later epoch has been chosen."""
        if not (keep_chosen and self.chosen and self.epoch > position.epoch):
            self.epoch, self.turn, self.chosen = position.epoch, position.turn + 1, False


class Passes:
    def __init__(self, epoch: int = 0) -> None:
        self._scratch = Scratch()
        self._known = _Book(epoch)  # Stands in until the file exists, as in a copy or in another rank's process.
        self._begun_here = 0
        self._restored: Position | None = None

    def __getstate__(self) -> dict[str, Any]:
        with self._book() as book:
            return {**vars(self), "_known": replace(book, recent=[])}

    @property
    def epoch(self) -> int:
        return self._known.epoch

    @contextlib.contextmanager
    def _book(self) -> Iterator[_Book]:
        with self._scratch.locked("passes") as path:
            before = path.read_text() if path.exists() else None
            book = _Book(**json.loads(before)) if before else replace(self._known, recent=[])
            yield book
            self._known = book
            if (after := json.dumps(asdict(book))) != before:
                path.with_suffix(".new").write_text(after)
                path.unlink(missing_ok=True)  # Renaming over a file makes ext4 wait for the disk.
                path.with_suffix(".new").rename(path)

    def set_epoch(self, epoch: int) -> None:
        with self._book() as book:
            book.workers_ran = False
            if not book.resume or book.resume[0] != epoch:
                book.epoch, book.turn, book.chosen, book.resume = epoch, 0, True, None

    def load(self, saved: Saved) -> None:
        with self._book() as book:
            book.follow(saved.position, keep_chosen=saved.finished or saved.worker is not None)
            if saved.worker:
                self._restored, book.workers_ran = saved.position, True
            else:
                book.resume, book.workers_ran = None if saved.finished else astuple(saved.position), False

    def upcoming(self) -> tuple[Position, bool]:
        """Where the next pass will start, and whether the last one ran in workers."""
        with self._book() as book:
            return book.upcoming(), book.workers_ran

    def hand_over(self) -> tuple[int | None, Position | None]:
        """The epoch that was set and the position that was loaded, if any, for a `Loader` to take on."""
        with self._book() as book:
            found = book.epoch if book.chosen else None, book.upcoming() if book.resume else None
            book.chosen, book.resume, book.workers_ran = False, None, True
        return found

    def begin(self) -> Position:
        """The start of a pass in the main process."""
        with self._book() as book:
            book.workers_ran = False
            return book.begin()

    def join(self, worker: int, workers: int, base_seed: int) -> Position:
        """The start of the pass that this worker is part of."""
        self._begun_here += 1
        if restored := self._restored:
            self._restored = None
            return restored
        # Workers of one pass have one base seed and were launched together. Seeds repeat if the user reseeds torch.
        token = [base_seed, workers, self._begun_here]
        launch = (multiprocessing.current_process()._identity or (0,))[-1] - worker
        with self._book() as book:
            fitting = [e for e in book.recent if e["token"] == token and abs(e["launch"] - launch) < workers]
            entry = next((entry for entry in reversed(fitting) if worker not in entry["arrived"]), None)
            if entry is None:
                entry = {"token": token, "launch": launch, "arrived": [], "start": astuple(book.begin())}
                book.recent, book.workers_ran = [*book.recent[-_REMEMBERED:], entry], True
            entry["arrived"].append(worker)
            if len(entry["arrived"]) == workers:
                book.recent.remove(entry)
        return replace(Position(*entry["start"]), taken=0)
