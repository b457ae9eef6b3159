"""A point in a pass, and the rules for where the pass after it starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

LOOK = 16
"""A pass that is left after at most this many items may have been a look at the data on one rank alone."""


@dataclass(frozen=True)
class Position:
    """A point in a pass, the same on every rank.

    Attributes:
        epoch: with the seed and `run`, it decides which rank gets a record.
        turn: passes of this epoch that were broken off. It only reorders a rank's own share, as `twin` does.
        lap: which time round the data this is, under `repeat`.
        lanes: the world size that this lap was dealt for; 0 before any step is taken.
        world: the world size that `step` is counted in.
        origin: items of the lap used up under earlier world sizes.
        taken: steps since the iterator began, which is what workers take turns over.
        run, twin: tell a chain's orders from those of other chains. Without a seed, they are the epoch and the turn
            that earlier chains over the same records had reached.
        skip, lead: the pass begins with the `lead` steps after the first `skip`, and then takes those.
        owner: 1 + the rank whose steps are counted, where ranks are uneven; else 0.
        earlier: 1 if the pass was saved in the first edition of the order, and so goes on in that.
        deals: `origin:world` for each change of the world size in this lap.
        carried: where each dataset of a mix stood when the mix was changed, as JSON.
        marks: places in a stream from which reading can go on without going over what came before, as JSON.
    """

    epoch: int = 0
    turn: int = 0
    lap: int = 0
    lanes: int = 0
    world: int = 0
    origin: int = 0
    step: int = 0
    taken: int = 0
    run: int = 0
    twin: int = 0
    skip: int = 0
    lead: int = 0
    owner: int = 0
    earlier: int = field(default=0, repr=False)
    deals: str = field(default="", repr=False)
    carried: str = field(default="", repr=False)
    marks: str = field(default="", repr=False, compare=False)

    @property
    def age(self) -> tuple[int, ...]:
        """Sorts the positions of one chain from earlier to later."""
        return self.epoch, self.turn, self.lap, self.origin, self.step, self.skip

    @property
    def order(self) -> tuple[int, ...]:
        """What a look at the data can change on one rank alone."""
        return self.turn, self.twin, self.skip, self.lead

    def in_order(self, order: Sequence[int]) -> Position:
        turn, twin, skip, lead = order if not self.lap else (*order[:2], 0, 0)
        return replace(self, turn=turn, twin=twin, skip=skip, lead=lead).moved_to(self.step)

    def beginning(self) -> Position:
        return replace(self.next_turn(0), earlier=self.earlier)

    def next_epoch(self) -> Position:
        return Position(self.epoch + 1, run=self.run, twin=self.twin, carried=self.carried)

    def next_turn(self, turns: int = 1) -> Position:
        return Position(self.epoch, self.turn + turns, run=self.run, twin=self.twin, carried=self.carried)

    def next_lap(self, lanes: int, steps: int = 0) -> Position:
        """`steps` were left of this one."""
        fresh = {"origin": 0, "step": 0, "skip": 0, "lead": 0, "deals": ""}
        return replace(self, lap=self.lap + 1, lanes=lanes, taken=self.taken + steps, **fresh)  # type: ignore[arg-type]

    def moved_to(self, step: int) -> Position:
        moved = replace(self, step=step, taken=self.taken + step - self.step)
        return replace(moved, skip=0, lead=0) if self.lead and step >= self.skip + self.lead else moved

    def reordered(self, steps: np.ndarray, count: int | None) -> np.ndarray:
        """Which of a lap's `count` steps are taken as these."""
        if not self.lead or (count is not None and self.skip + self.lead > count):
            return steps
        return np.where(steps < self.skip + self.lead, (steps + self.skip) % (self.skip + self.lead), steps)


class Terms(NamedTuple):
    """What the rules need to know of a pass.

    Attributes:
        need: the steps that every rank has in it, if that is known.
        room: how many of its first steps may change places; 0 unless it is shuffled and split among ranks.
        forgives: a pass of one item may have been a look on this rank or worker alone.
        size: the steps that make one item, if a DataLoader does the batching.
        goes_on: it is a Loader's, and endless.
    """

    need: int | None = None
    room: int = 0
    forgives: bool = False
    size: int = 1
    goes_on: bool = False

    def items(self, steps: int) -> int:
        return -(-steps // self.size)

    def is_met(self, steps: int) -> bool:
        """Whether these steps finish the pass. Lightning takes `len` items, and never asks for another."""
        return self.need is not None and steps > self.need - self.size and self.items(steps) != 1


def successor(start: Position, terms: Terms, steps: int, finished: bool) -> Position:
    """Where the next pass starts, after one that began at `start` has given this many steps.

    Ranks cannot tell each other of a look. So what follows one has the same batches as on the ranks that did not look,
    and soon the same order, which lets one rank's position serve all.
    """
    if finished:
        return start.next_epoch()
    if terms.items(steps) <= LOOK and not start.world and start.skip + 2 * steps <= terms.room:
        return replace(start, skip=start.skip + steps, lead=steps)
    return start.next_turn()
