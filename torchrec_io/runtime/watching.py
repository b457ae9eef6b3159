"""Passes under a DataLoader's workers, as the parent sees them.

The parent keeps every position. When a DataLoader starts a pass, the parent writes them all to a file, so that each
worker works out the same start. Workers note what they begin and finish in a second file. Since they read ahead, only
the parent knows how much the training loop took, so it counts that on the DataLoader's iterator.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import os
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from .._compat.dataloader import watch_launching
from .._compat.stack import is_peek
from ..plan.position import LOOK, Position, Terms
from ..storage.scratch import Scratch
from ..storage.sharing import own_folder
from .agreement import Agreement, can_compare, machine_folder
from .passes import Choice, Pass, Passes, families, owners
from .ranks import live_rank

_PATIENCE = 256

SPLIT_ADVICE = (
    "Add .shard(workers=False) to read this rank's whole share in each worker, .shard(0, 1, workers=False) to read "
    "everything, or .shard(workers=True) if every worker makes the same passes and is to have its own part of each."
)


class Launch(NamedTuple):
    """What a worker is told as it starts: where the files are, the parent's rank, and the folder of all local ranks."""

    folder: str
    rank: tuple[int, int] | None
    shared: str


class Unwatched(IterableDataset[Any]):
    """A dataset of our own that brings its position with it."""


class _Reported:
    """The tally of one pass, from its workers' notes and the count of the DataLoader's items."""

    def __init__(self, watch: _Round, note: dict[str, Any]) -> None:
        self._round, self.note = watch, note
        self.began, self.made = set[int](), set[int]()
        self.agreement = Agreement(note["about"], note["peers"]) if note["about"] and can_compare() else None
        self.need: int | None = note["terms"][0]

    @property
    def count(self) -> int:
        return self._round.taken * self.note["terms"][3]

    @property
    def ended(self) -> bool:
        taken, is_met = self._round.taken, Terms(self.need, size=self.note["terms"][3]).is_met(self.count)
        if self.note["direct"]:
            return self._round.ended or is_met
        # A wrapper's items are not ours, so the count only tells a look from a pass.
        is_made = self.made == (set(range(self._round.workers)) if self.note["split"] else self.began)
        return is_made and (self._round.ended or is_met or taken > LOOK)

    @property
    def closed(self) -> bool:
        return self._round.closed

    def position(self, back: int = 0) -> Position:
        raise RuntimeError("the position of a pass in workers is not known")

    def stop(self, refusal: str) -> None:
        self._round.refusal = refusal


class _Round:
    """One pass of a DataLoader, in which workers may make any number of passes over our datasets."""

    def __init__(self, folder: str, workers: int, rival: tuple[str, str] | None, number: int) -> None:
        self.workers, self.taken, self.ended, self.closed = workers, 0, False, False
        self.refusal: str | None = None
        self.pid, self._is_peek = os.getpid(), is_peek()
        self._path, self._read, self._due = os.path.join(folder, f"{number}.notes"), 0, 0.0
        self._passes: dict[Any, _Reported] = {}
        self._latest: dict[Any, _Reported] = {}
        self._laps: collections.Counter[str] = collections.Counter()
        self._restored, self._lock = set[str](), threading.RLock()
        self.rival = rival
        catch_up()
        for cursor in (*families.values(), *owners.values()):
            cursor.catch_up()
        self._choices = {token: owner.choice for token, owner in list(owners.items())}
        brief = {
            "number": number,
            "is_peek": self._is_peek,
            "compares": can_compare(),
            "rivals": [other.rival for other in _own_rounds() if other.rival and not (other.taken or other._restored)],
            "families": {name: family.snapshot() for name, family in list(families.items())},
            "owners": {token: [owner.snapshot(), _spelled(owner.choice)] for token, owner in list(owners.items())},
        }
        os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.path.join(folder, "brief.new"), "w") as file:
            json.dump(brief, file)
        os.rename(file.name, os.path.join(folder, f"{number}.brief"))
        _rounds.add(self)

    def read_notes(self) -> None:
        with self._lock, contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._read)
            for line in file.read().split(b"\n")[:-1]:
                self._read += len(line) + 1
                self._take(json.loads(line))

    def _take(self, note: dict[str, Any]) -> None:
        start = Position(*note["start"])
        if "restored" in note:
            if owner := owners.get(note["name"]):
                owner.follow_workers(start, note["name"] not in self._restored)
            self._restored.add(note["name"])
            return
        key = note["name"], start.beginning()
        if key not in self._passes:
            self._passes[key] = _Reported(self, note)
            self._add(note, start, self._passes[key])
        tally = self._latest[note["name"], note["worker"]] = self._passes[key]
        (tally.made if note["made"] else tally.began).add(note["worker"])
        self._laps[note["name"]] += not note["made"]
        if tally.need is not None and note["terms"][0] is not None:  # Restored workers are at different steps.
            tally.need = min(tally.need, note["terms"][0])

    def _add(self, note: dict[str, Any], start: Position, tally: _Reported) -> None:
        owner = owners.get(note["name"]) or Passes()
        is_current = owner.choice is self._choices.get(note["name"])
        terms = Terms(*note["terms"])._replace(need=None)
        found = Pass(start, terms if note["direct"] else terms._replace(room=0), tally, self._is_peek)
        owner.add(found, note["family"])
        if not is_current:  # `set_epoch` came while the pass was under way.
            found.choice = Choice(start)
        owner.is_lent = owner.is_lent or (is_current and not self._is_peek)

    def check(self, step: Callable[[], None]) -> None:
        """A pass that is refused is no pass, and must not move this rank's epoch on."""
        try:
            step()
        except RuntimeError as error:
            self.taken, self.ended, self.refusal = 0, False, str(error)
            raise

    def hand_out(self) -> None:
        self.taken += 1
        if self.taken >= _PATIENCE and not self.taken & (self.taken - 1):
            self.read_notes()
            self._check_endless_workers()
        if self.taken > LOOK and can_compare() and (now := time.monotonic()) >= self._due:
            self._due = now + min(self.taken / 1000, 1.0)
            self.read_notes()
            self._advance_agreements()
        elif 1 < self.taken <= LOOK and can_compare():
            self._finish_agreements()
            self._advance_agreements()

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self._finish_agreements()
            for (name, _), tally in self._passes.items():
                self._check_workers(name, tally)

    def _advance_agreements(self) -> None:
        for tally in list(self._passes.values()):
            if tally.agreement:
                tally.agreement.advance(self.taken)

    def _finish_agreements(self) -> None:
        self.read_notes()
        for tally in list(self._passes.values()):
            if tally.agreement and tally.ended:
                tally.agreement.finish()

    def _check_workers(self, name: str, tally: _Reported) -> None:
        """A worker may miss a pass only because it was still in an earlier one."""
        for worker in range(self.workers) if tally.note["guessed"] and tally.made else ():
            latest = self._latest.get((name, worker))
            if worker not in tally.began and (latest is None or worker in latest.made):
                raise self._lost(tally, min(tally.made), worker)

    def _check_endless_workers(self) -> None:
        """A loop without end is dealing if two workers each go round a dataset that the other has never begun."""
        lonely = {}
        for (name, _), tally in self._passes.items():
            readers = {worker for worker in range(self.workers) if (name, worker) in self._latest}
            if tally.note["guessed"] and len(readers) == 1 and (self._laps[name] > 1 or tally.need is None):
                lonely[min(readers)] = tally
        if len(lonely) > 1:
            (worker, tally), (other, _), *_ = lonely.items()
            raise self._lost(tally, worker, other)

    def _lost(self, tally: _Reported, reader: int, absent: int) -> RuntimeError:
        return RuntimeError(
            f"worker {reader} read 1/{self.workers} of {tally.note['guessed']}, and worker {absent} never joined that "
            f"pass, so records were lost. {SPLIT_ADVICE}"
        )

    def close(self) -> None:
        if self.pid == os.getpid() and not self.closed:
            self.read_notes()
            self.closed = True
            _rounds.discard(self)
            for cursor in (*families.values(), *owners.values()) if self._passes else ():
                cursor.catch_up()
            for tally in self._passes.values():
                if tally.agreement:
                    tally.agreement.leave(self.taken)
            self._passes, self._latest = {}, {}


def _spelled(choice: Choice | None) -> list[Any] | None:
    return [astuple(choice.position), choice.identity, choice.spent] if choice else None


_rounds: set[_Round] = set()


def _own_rounds() -> list[_Round]:
    return [found for found in list(_rounds) if found.pid == os.getpid()]


def catch_up() -> None:
    """Learn of the passes that workers have begun."""
    for found in _own_rounds():
        found.read_notes()


class _Watcher:
    """Belongs to one DataLoader iterator, which persistent workers use for many passes."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._scratch, self._numbers = Scratch(), itertools.count()
        self.launch = Launch(str(self._scratch.path("rounds")), live_rank(), machine_folder() or str(own_folder()))
        self._begin = functools.partial(_Round, self.launch.folder, workers, getattr(dataset, "_rival", None))
        self._round = self._begin(next(self._numbers))

    def take(self, get: Callable[[], Any]) -> Any:
        if self._round.refusal:
            raise RuntimeError(self._round.refusal)
        try:
            item = get()
        except StopIteration:
            self._round.check(self._round.end)
            raise
        self._round.check(self._round.hand_out)
        return item

    def restart(self) -> None:
        self.close()
        shutil.rmtree(self.launch.folder, ignore_errors=True)
        self._round = self._begin(next(self._numbers))

    def close(self) -> None:
        self._round.close()


def watch_launch() -> Launch | None:
    """If a DataLoader over an iterable is starting a worker just now, watch it, and return what to tell the worker."""

    def make(dataset: Any, workers: int) -> _Watcher | None:
        is_wanted = isinstance(dataset, IterableDataset) and not isinstance(dataset, Unwatched)
        return _Watcher(dataset, workers) if is_wanted else None

    return watcher.launch if (watcher := watch_launching(make)) else None
