"""The iterator that datasets and `Loader` share: plan, read ahead, and keep the position."""

from __future__ import annotations

import itertools
import operator
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ..columns import Columns
from ..plan.plan import Position, Turns, Work
from ..plan.steps import Share
from .lookahead import announced
from .pacing import Pacer
from .pipeline import Pipeline
from .threads import map_ahead

_STEPS_TO_A_DEVICE = 8

Rows = Callable[[Columns, int], list[Any]]


class Block(NamedTuple):
    """Items, a way to tell the position after each, and the error that follows them if there is one."""

    items: list[Any]
    after: Callable[[int], Position]
    error: Exception | None = None


class Progress:
    """How far an iterator has come. It outlives the iterator without keeping it or its items alive."""

    def __init__(self) -> None:
        self.start: Position | None = None
        self.finished = False
        self._block: tuple[Callable[[int], Position], int, Iterator[int], Position | None] | None = None

    def enter(self, after: Callable[[int], Position], count: int) -> Iterator[int]:
        """Begin a block. Taking one of the results counts as handing out one of its items."""
        left = itertools.repeat(-1, count)
        self._block = after, count, left, self.position
        return left

    @property
    def position(self) -> Position | None:
        return self._back(0)

    @property
    def previous(self) -> Position | None:
        """The position before the last item."""
        return self._back(1)

    def _back(self, items: int) -> Position | None:
        if not self._block:
            return self.start
        after, count, left, before = self._block
        taken = count - operator.length_hint(left) - items
        return after(taken - 1) if taken > 0 else before


def items_of(
    blocks: Generator[Block, None, None], progress: Progress, deliver: Callable[[Any], Any] | None = None
) -> Iterator[Any]:
    """The items of some blocks. Once it has failed it keeps failing, so that no loop takes a failure for the end.

    It is made of C iterators, since Python code for each item would take longer than reading a short record does.
    """
    failures: list[Exception] = []

    def runs() -> Iterator[Iterator[Any]]:
        try:
            for items, after, error in blocks:
                if items:
                    items.reverse()
                    yield map(items.pop, progress.enter(after, len(items)))
                if error:
                    raise error
            progress.finished = True
        except Exception as error:
            failures.append(error)
            raise
        finally:
            blocks.close()

    def end() -> bool:
        if not progress.finished:
            raise failures[0] if failures else RuntimeError("the iterator was interrupted")
        return True

    items = itertools.chain(itertools.chain.from_iterable(runs()), iter(end, True))
    return map(deliver, items) if deliver else items


def read_blocks(
    pipeline: Pipeline,
    start: Position,
    share: Share,
    turns: Turns,
    finish: Callable[[list[Any]], list[Any]] | None = None,
    rows: Rows | None = None,
) -> Generator[Block, None, None]:
    """One worker's part of a pass. `finish` runs on each task's items in the thread that made them.

    If `rows` is given, it makes the items from the records' columns and their count.
    """
    plan, source = pipeline.plan, pipeline.source
    if not source.has_maps:
        _ = source.features  # Settled before threads would each work it out.
    if not pipeline.settings.shuffled and turns.worker == 0:
        _warn_of_repeats(plan.steps(plan.rebase(start, share), share).repeated, share)
    in_worker = get_worker_info() is not None
    pacer = Pacer(plan.order, pipeline.has_maps, pipeline.threads, in_worker, _STEPS_TO_A_DEVICE if finish else 1)

    def make(work: Work) -> list[Any]:
        try:
            items = rows(source.draw(work.ids, None, work.seeds), len(work.ids)) if rows else pipeline.make(work)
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

    works = announced(plan.walk(start, share, turns), source, plan.order, share.world * turns.workers, pacer.least)
    queue = (part for work in works for part in work.cut(pacer.steps))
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
