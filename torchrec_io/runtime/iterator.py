"""The iterator that datasets and `Loader` share: plan, read ahead, and keep the position."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..plan.plan import Position, Turns, Work
from ..plan.steps import Share
from .lookahead import announced
from .pacing import Pacer
from .pipeline import Pipeline
from .threads import map_ahead

_STEPS_TO_A_DEVICE = 8


class Block(NamedTuple):
    """Items, a way to tell the position after each, and the error that follows them if there is one."""

    items: list[Any]
    after: Callable[[int], Position]
    error: Exception | None = None


class Progress:
    """How far an iterator has come. It outlives the iterator without keeping it alive."""

    def __init__(self) -> None:
        self.start: Position | None = None
        self.after: Callable[[int], Position] | None = None
        self.index = 0
        self.before_block: Position | None = None
        self.finished = False

    @property
    def position(self) -> Position | None:
        return self.after(self.index - 1) if self.after else self.start

    @property
    def previous(self) -> Position | None:
        """The position before the last item."""
        return self.after(self.index - 2) if self.after and self.index > 1 else self.before_block or self.start


class Items(Iterator[Any]):
    """The items of some blocks. Once it has failed it keeps failing, so that no loop takes a failure for the end."""

    def __init__(
        self, blocks: Iterator[Block], progress: Progress, deliver: Callable[[Any], Any] | None = None
    ) -> None:
        self._blocks, self._progress, self._deliver = blocks, progress, deliver
        self._items: list[Any] = []
        self._index = 0
        self._error: BaseException | None = None

    def __next__(self) -> Any:
        index = self._index
        if index == len(self._items):
            self._advance()
            index = 0
        item, self._items[index] = self._items[index], None
        self._index = self._progress.index = index + 1
        return self._deliver(item) if self._deliver else item

    def _advance(self) -> None:
        try:
            while self._error is None:
                block = next(self._blocks, None)
                if block is None:
                    break
                self._error = block.error
                if block.items:
                    self._progress.before_block = self._progress.position
                    self._items, self._progress.after = block.items, block.after
                    return
        except BaseException as error:
            self._error = error if isinstance(error, Exception) else RuntimeError("the iterator was interrupted")
            raise
        finally:
            if self._error is not None:
                self._blocks = iter(())
        if self._error is not None:
            raise self._error
        self._progress.finished = True
        raise StopIteration


def read_blocks(
    pipeline: Pipeline,
    start: Position,
    share: Share,
    turns: Turns,
    workers: int = 0,
    finish: Callable[[list[Any]], list[Any]] | None = None,
) -> Generator[Block, None, None]:
    """One worker's part of a pass. `finish` runs on each task's items in the thread that made them."""
    plan, source = pipeline.plan, pipeline.source
    if not source.has_maps:
        _ = source.features  # Settled before threads would each work it out.
    if not pipeline.settings.shuffled and turns.worker == 0:
        _warn_of_repeats(plan.steps(plan.rebase(start, share), share).repeated, share)
    pacer = Pacer(plan.order, pipeline.has_maps, pipeline.threads, workers, _STEPS_TO_A_DEVICE if finish else 1)

    def tasks() -> Iterator[Work]:
        for work in announced(
            plan.walk(start, share, turns), source, plan.order, share.world * turns.workers, pacer.least
        ):
            first, per_step = 0, len(work.ids) / len(work.steps)
            while first < len(work.steps):
                stop = min(first + pacer.steps(per_step), len(work.steps))
                yield work.part(first, stop)
                first = stop

    def make(work: Work) -> list[Any]:
        try:
            items = pipeline.make(work)
        except StopIteration as error:  # It would end the user's loop as if the pass were complete.
            raise RuntimeError("a map raised StopIteration") from error
        return finish(items) if finish else items

    def run(work: Work) -> Block:
        began, items = time.thread_time(), []
        try:
            items = make(work)
        except Exception as error:
            # Deliver the steps before the fault, so that it shows at the same step however they were grouped.
            for step in range(len(work.steps) - 1):
                try:
                    items += make(work.part(step, step + 1))
                except Exception as own_error:
                    return Block(items, work.after, own_error)
            return Block(items, work.after, error)
        pacer.note(len(work.ids), len(work.steps), time.thread_time() - began)
        return Block(items, work.after)

    queue = tasks()
    for work in itertools.islice(queue, 1):  # A peek, or a pass of one step, needs no threads.
        yield run(work)
        try:
            yield from map_ahead(run, queue, pacer.room)
        finally:
            source.end_lap(last=True)


def from_start(position: Position) -> Position:
    """The position as the start of a new iterator, whose first step goes to worker 0."""
    return replace(position, taken=0)


def _warn_of_repeats(repeated: int, share: Share) -> None:
    if repeated:
        warnings.warn(
            f"to keep {share.world} ranks in step, this pass repeats {repeated} record(s), which would bias an "
            "evaluation. Use .batch(size), which evens the ranks out without repeats where it can, or "
            ".shard(tail='drop') or .shard(tail='uneven').",
            stacklevel=5,
        )
