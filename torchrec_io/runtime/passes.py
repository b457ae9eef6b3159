"""The one owner of a dataset's or a Loader's position. The table in docs/distributed.md has its rules.

Nothing is updated for each item. A pass only counts what it hands out, and whoever asks for a position first catches up
with the passes. Positions only move forward, so the result does not depend on when anyone asked.
"""

from __future__ import annotations

import itertools
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from .._compat.processes import is_spawning
from ..plan.position import LOOK, Position, Terms, successor
from ..plan.state import Saved

_lock = threading.RLock()
clock = itertools.count(1)
"""Puts the making of iterators and the beginning of passes in one order."""


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class Tally(Protocol):
    """What a pass has handed out."""

    @property
    def count(self) -> int: ...
    @property
    def ended(self) -> bool: ...
    @property
    def closed(self) -> bool: ...
    def position(self, back: int = 0) -> Position: ...
    def stop(self, refusal: str) -> None: ...


class Chain(NamedTuple):
    """What a position needs to know of its dataset.

    Attributes:
        family: without a seed, names the records and this rank's share of them.
        run: with seeds, the `Position.run` that they give.
        identity: gives what a loaded position must have been saved from.
        shift: gives a worker another start where the parent's positions alone would replay an order.
    """

    family: str | None
    run: int
    identity: Callable[[], Mapping[str, Any]]
    shift: Callable[[Position], Position] = lambda start: start


@dataclass(eq=False)
class Choice:
    """A call of `set_epoch`, or of `load_state_dict` if it has an `identity`. A real pass from it makes it `spent`."""

    position: Position
    identity: Mapping[str, Any] | None = None
    spent: bool = False
    pid: int = field(default_factory=os.getpid)


@dataclass(eq=False)
class Pass:
    """`is_peek` if it is known to be `next(iter(...))`; it is forgotten if it gives only `forgiven` items."""

    start: Position
    terms: Terms
    tally: Tally
    is_peek: bool = False
    forgiven: int = 0
    choice: Choice | None = None
    time: int = 0

    @property
    def items(self) -> int:
        return self.terms.items(self.tally.count)

    @property
    def is_finished(self) -> bool:
        if self.is_peek:  # Only a wrapper that keeps our iterator from one peek to the next gets to its end.
            return self.tally.ended and self.items > 1
        return self.tally.ended or self.terms.is_met(self.tally.count)

    @property
    def counts(self) -> bool:
        """Whether it has any effect on later passes."""
        return self.is_finished or (not self.is_peek and self.items > self.forgiven)


def _later(one: Position | None, other: Position) -> Position:
    return one if one and one.age >= other.age else other


class Cursor:
    """Where the next pass and the next peek start, and how many passes have begun at `next`."""

    def __init__(self) -> None:
        self.next: Position | None = None
        self.peek: Position | None = None
        self.tries = 0
        self.passes: dict[Pass, tuple[int, bool]] = {}

    def catch_up(self, since: int | None = None) -> list[Pass]:
        """Take account of the passes that have moved, and return them.

        With `since`, a pass is about to begin. It gets no order that another took after that time, or is just taking.
        """
        moved = []
        for found, seen in list(self.passes.items()):
            is_closed, now = found.tally.closed, (found.tally.count, found.tally.ended)
            if now != seen:
                self._follow(found)
                moved.append(found)
            if since and (found.time > since or not now[0]) and not is_closed and not found.is_peek:
                self._move(self._own(found.start).next_turn())
            self.passes[found] = now
            if is_closed:
                del self.passes[found]
        return moved

    def _follow(self, found: Pass) -> None:
        if found.counts:
            self._move(self._after(found))
        elif found.is_peek:
            self.peek = _later(self.peek, self._after(found))

    def _after(self, found: Pass) -> Position:
        terms = found.terms._replace(room=0) if found.is_peek else found.terms
        return successor(self._own(found.start), terms, found.tally.count, found.is_finished)

    def _own(self, start: Position) -> Position:
        return start

    def _move(self, to: Position) -> None:
        if _later(self.next, to) is to:
            self.next, self.tries = to, 0

    def snapshot(self) -> list[Any]:
        return [self.next and astuple(self.next), self.peek and astuple(self.peek), self.tries]

    def restore(self, snapshot: list[Any]) -> None:
        self.next, self.peek = (numbers and Position(*numbers) for numbers in snapshot[:2])
        self.tries, self.passes = snapshot[2], {}


class Family(Cursor):
    """Counts the passes of all chains without a seed over the same records, so that a new one gets a new order."""

    def _own(self, start: Position) -> Position:
        return replace(start, epoch=start.run + start.epoch, turn=start.twin + start.turn, run=0, twin=0)

    def newcomer(self, epoch: int, is_peek: bool) -> Position:
        """A position that no chain has had, under the number `epoch`."""
        at = self.next or Position()
        at = _later(self.peek, at) if is_peek else at
        if at.epoch < epoch:
            return Position(epoch)
        return Position(epoch, run=at.epoch - epoch, twin=at.turn, skip=at.skip, lead=at.lead)


families: dict[str, Family] = {}
owners: weakref.WeakValueDictionary[str, Passes] = weakref.WeakValueDictionary()


def family_of(name: str) -> Family:
    return families.get(name) or families.setdefault(name, Family())


class Passes(Cursor):
    """`next` is None until a pass or a choice of its own fixes it. Until then it follows from `choice` and the family.

    `current` is the pass whose position a checkpoint holds.
    """

    def __init__(self, choice: Choice | None = None) -> None:
        super().__init__()
        self.choice = choice
        self.current: Pass | None = None
        self._reached: Position | None = None
        self.is_lent = False
        """Whether workers or a Loader made the last pass, whose position is then not known here."""
        self.token, self.time, self.pid = uuid.uuid4().hex, next(clock), os.getpid()
        owners[self.token] = self

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        choice, token = self.choice and replace(self.choice), self.token if is_spawning() else None
        return {**vars(self), "passes": {}, "current": None, "choice": choice, "token": token}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker's copy stands for the parent's object. Any other goes on from the same position by itself."""
        vars(self).update(state, token=state["token"] or uuid.uuid4().hex)
        owners[self.token] = self

    # Choices

    def choose(self, choice: Choice, chain_run: int) -> None:
        """Make the next pass start from a choice. A position loaded for the same epoch outlasts `set_epoch`."""
        with _lock:
            self.catch_up()
            start, epoch = choice.position, choice.position.epoch
            if choice.identity is not None:
                for found in self.passes:
                    found.tally.stop("load_state_dict() was called after this iterator began. Make a new iterator.")
            elif self._is_loaded and self.next and self.next.epoch == epoch:
                return
            else:
                start = self._start_of(epoch, chain_run)
            self.choice, self.next, self.peek, self.tries = choice, start, None, 0
            self.current, self.is_lent = None, False

    def _start_of(self, epoch: int, chain_run: int) -> Position:
        """An epoch that was made alone is made again. Any other is the same for all chains, which lets ranks agree."""
        known = self._reached if self._reached and epoch < self._reached.epoch else self.next if chain_run else None
        start = Position(epoch, run=known.run, twin=known.twin) if known else Position(epoch, run=chain_run)
        return replace(start, carried=self.next.carried) if self.next else start

    @property
    def _is_loaded(self) -> bool:
        return bool(self.choice and self.choice.identity is not None and self.next == self.choice.position)

    def load(self, saved: Saved, identity: Mapping[str, Any]) -> None:
        position = saved.position if saved.worker else replace(saved.position, taken=0)
        position = position.next_epoch() if saved.finished else position
        # Torchdata loads a finished pass only after the loop has set the epoch.
        chosen = self.choice if self.choice and self.choice.identity is None and not self.choice.spent else None
        if not (saved.finished and chosen and chosen.position.epoch >= position.epoch):
            self.choose(Choice(position, identity), 0)

    @property
    def is_chosen_here(self) -> bool:
        """Whether this process has made a choice that no pass has used."""
        return bool(self.choice and self.choice.pid == os.getpid() and not self.choice.spent)

    def follow_workers(self, restored: Position, is_first: bool) -> None:
        """Go on from a position that workers have loaded, unless a later epoch has been set since."""
        is_set = self.is_chosen_here and not self._is_loaded
        self.next = restored if is_first and not is_set else _later(self.next, restored)

    @property
    def epoch(self) -> int:
        """That of the pass under way, or of the next one."""
        with _lock:
            self.catch_up()
            if self.current and not self.current.tally.ended:
                return self.current.start.epoch
            return self.next.epoch if self.next else self.choice.position.epoch if self.choice else 0

    # Passes

    def upcoming(self, chain: Chain, is_peek: bool = False, since: int | None = None) -> Position:
        """Where the next pass will start."""
        return chain.shift(self._upcoming(chain, is_peek, since))

    def _upcoming(self, chain: Chain, is_peek: bool, since: int | None) -> Position:
        with _lock:
            self.catch_up(since)
            choice = self.choice
            if not self.next and choice and not choice.spent:
                is_exact = choice.identity is not None and choice.identity == chain.identity()
                self.next = choice.position if is_exact else Position(choice.position.epoch, run=chain.run)
            epoch = choice.position.epoch if choice else 0
            if self.next or not chain.family:
                at = self.next or Position(epoch, run=chain.run)
                return _later(self.peek, at) if is_peek else at
            if is_peek and self.peek and self.peek.world:  # Peeks at an endless Loader go on from each other.
                return self.peek
            family = family_of(chain.family)
            family.catch_up(since)
            return family.newcomer(epoch, is_peek)

    def begin(self, chain: Chain, tally: Tally, terms: Callable[[Position], Terms], since: int, is_peek: bool) -> Pass:
        """Begin the pass of an iterator that was made at the time `since`."""
        start = self.upcoming(chain, is_peek, since)
        found = Pass(start, terms(start), tally, is_peek)  # This may scan the data, so it is not done under the lock.
        with _lock:
            if self.upcoming(chain, is_peek, since) != start:
                return self.begin(chain, tally, terms, since, is_peek)
            self.add(found, chain.family)
            self.is_lent = self.is_lent and is_peek
        return found

    def add(self, found: Pass, family: str | None) -> None:
        with _lock:
            self.next = self.next or (None if family else found.start)
            cursor = family_of(family) if family and not self.next else self
            # It may be a look at a loaded state, or on one rank. A loop of such looks must still get somewhere.
            if self._is_loaded:
                found.forgiven = int(cursor.tries < LOOK) if cursor.tries or found.terms.goes_on else LOOK
            else:
                found.forgiven = int(found.terms.forgives and not (cursor.tries or found.start.skip))
            found.choice, found.time = self.choice, next(clock)
            cursor.tries += not found.is_peek
            for cursor in (self, family_of(family)) if family else (self,):
                cursor.passes[found] = 0, False

    def catch_up(self, since: int | None = None) -> list[Pass]:
        with _lock:
            moved = super().catch_up(since)
            for found in moved:
                if not self._is_a_look(found):
                    self.current = found
            return moved

    def _is_a_look(self, found: Pass) -> bool:
        """Whether a pass leaves the position to the current one, which is unfinished and has come further."""
        if found.is_finished:
            return False
        current, is_closed = self.current, found.tally.closed
        if current is None or current is found or current.tally.closed:
            is_short = bool(current and not current.is_finished and found.items == 1 < current.items)
            return is_closed and (found.is_peek or is_short)
        if found.is_peek or not is_closed:
            return found.is_peek or found.items == 1 < current.items
        return found.items <= min(current.items, LOOK)

    def _follow(self, found: Pass) -> None:
        if found.choice is self.choice:
            if found.counts and self.choice:
                self.choice.spent = True
            if found.is_finished and not found.terms.forgives:
                self._reached = _later(self._reached, found.start.next_epoch())
            # A chain that has only been looked at stays with its family, whose next chain is to have other orders.
            if self.next or not found.counts or not self._after(found).lead or found.terms.goes_on:
                super()._follow(found)

    def _after(self, found: Pass) -> Position:
        if found.terms.goes_on and not found.tally.ended:
            return replace(found.tally.position(), taken=0)
        return super()._after(found)

    def live(self) -> Pass | None:
        """The current pass, if its iterator can still be asked for more."""
        self.catch_up()
        found = self.current
        return found if found and not (found.tally.closed or found.is_peek) else None

    def defer(self, start: Position) -> None:
        """Make the pass after the live one start here."""
        with _lock:
            self._move(start)

    def under_way(self) -> Position | None:
        """The start of the current pass, if it has more to give."""
        return found.start if (found := self.live()) and not found.is_finished else None

    def saved(self, chain: Callable[[], Chain], back: int = 0) -> Saved:
        """The position after the last item, or `back` items before it."""
        with _lock:
            self.catch_up()
            current = self.current
        return Saved(current.tally.position(back), current.tally.ended) if current else Saved(self.upcoming(chain()))
