"""The iterator that datasets and `Loader` share: plan, read ahead, and keep the position."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from .._support.threads import map_ahead
from ..columns.memory import Anchors
from ..columns.placed import hinting
from ..plan.plan import Turns, Work
from ..plan.position import Position
from ..plan.steps import Share
from ..sources.reading import Kept
from .agreement import Agreement
from .lookahead import Lookahead
from .pacing import Pacer
from .pipeline import FromColumns, Make, Pipeline


class Block(NamedTuple):
    """Items, and a way to tell the position after each: that of item i is `after(first + i)`."""

    items: list[Any]
    after: Callable[[int], Position]
    first: int = 0


Blocks = Generator[Block, None, None]


class Progress:
    """How far an iterator has come. It outlives the iterator without keeping it or its items alive.

    It has `ended` once it was asked for an item after the last, and is `closed` once it can give no more.
    """

    def __init__(self) -> None:
        self.start: Position | None = None
        self.ended = self.closed = False
        self.refusal: str | None = None
        self.jump: Position | None = None
        """Where reading has yet to start again. Until it has, items are dropped."""
        self.agreement: Agreement | None = None
        self.on_close: list[Callable[[], Any]] = []
        self._entered = 0
        self._left: Iterator[int] = iter(())
        self._spans: collections.deque[tuple[Callable[[int], Position], int, int]] = collections.deque(maxlen=2)

    def enter(self, block: Block) -> Iterator[int]:
        """Begin a block. Taking one of the results counts as handing out one of its items."""
        self._spans.append((block.after, block.first, self._entered))
        self._left = itertools.repeat(-1, len(block.items))
        self._entered += len(block.items)
        return self._left

    def stop(self, refusal: str) -> None:
        """Make the iterator raise instead of giving another item."""
        self.refusal = refusal
        self._entered -= sum(1 for _ in self._left)

    def pass_over(self, count: int, to: Position) -> None:
        """Count some items as handed out, and go on from the position after them."""
        self._entered -= sum(1 for _ in self._left)
        self._spans.append((lambda _: to, 0, self._entered))
        self._entered, self.jump = self._entered + count, to

    @property
    def count(self) -> int:
        return self._entered - operator.length_hint(self._left)

    def position(self, back: int = 0) -> Position:
        """The position after the last item, or `back` items (at most one) before that."""
        assert self.start
        count = self.count - back
        spans = reversed(list(self._spans))
        return next((after(first + count - before - 1) for after, first, before in spans if count > before), self.start)


def items_of(blocks: Blocks, progress: Progress, deliver: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    """The items of some blocks. Once it has failed it keeps failing, so that no loop takes a failure for the end.

    It is made of C iterators, since Python code for each item would take longer than reading a short record does.
    """
    failures: list[Exception] = []
    is_finalizing = sys.is_finalizing  # By then, modules may have lost their names.

    def runs() -> Iterator[Iterator[Any]]:
        try:
            for block in blocks:
                if (items := block.items) and not progress.jump:
                    items.reverse()
                    yield map(items.pop, progress.enter(block))
                if progress.refusal:
                    raise RuntimeError(progress.refusal)
            progress.ended = True
        except Exception as error:
            failures.append(error)
            raise
        finally:
            progress.closed = True
            blocks.close()
            while progress.on_close and not is_finalizing():
                progress.on_close.pop()()

    def end() -> bool:
        if not progress.ended:
            raise failures[0] if failures else RuntimeError("the iterator was interrupted")
        return True

    items = itertools.chain(itertools.chain.from_iterable(runs()), iter(end, True))
    return map(deliver, items) if deliver else items


def with_calls(blocks: Blocks, call: Callable[[int], int | None]) -> Blocks:
    """The same items. `call(n)` runs just before the n-th: for 1, and then for each number that it returns."""
    given = 0
    due: int | None = 1
    with contextlib.closing(blocks):
        for items, after, first in blocks:
            while due is not None and due <= given + len(items):
                early = due - 1 - given
                yield Block(items[:early], after, first)
                items, first, given = items[early:], first + early, given + early
                due = call(due)
            given += len(items)
            yield Block(items, after, first)


def following_jumps(read: Callable[[Position], Blocks], start: Position, progress: Progress) -> Blocks:
    """The blocks from `start` on, and again from wherever `progress` jumps to."""
    at: Position | None = start
    while at:
        with contextlib.closing(read(at)) as blocks:
            for block in blocks:
                yield block
                if progress.jump:
                    break
        at, progress.jump = progress.jump, None


def read_blocks(
    pipeline: Pipeline,
    start: Position,
    share: Share,
    turns: Turns,
    rows: FromColumns | None = None,
) -> Blocks:
    """One worker's part of a pass.

    If `rows` is given, it makes the items from the records' columns and their count.
    """
    with pipeline.kept_generators():
        plan, source = pipeline.plan, pipeline.source
        repeated = 0
        if not pipeline.settings.shuffled and plan.is_quick_to_count(start, share):
            repeated = plan.steps(plan.rebase(start, share), share).repeated
    if not source.has_maps:
        _ = source.features  # Settled before threads would each work it out.
    if repeated and turns.worker == 0 and share.tail == "repeat":
        _warn_of_repeats(repeated, share, pipeline.has_records)
    waits, kept, anchors = pipeline.waits, Kept(), Anchors()
    packs, parts = bool(pipeline.settings.packing), max(len(pipeline.parts), len(set(map(id, source.leaves()))))
    pacer = Pacer(
        plan.order, pipeline.has_maps and not waits, pipeline.threads, get_worker_info() is not None, packs, parts
    )

    def made(make: Make, first: int, stop: int) -> list[Any]:
        try:
            return make(first, stop)
        except StopIteration as error:  # It would end the user's loop as if the pass were complete.
            raise RuntimeError("a map raised StopIteration") from error

    def prepare(work: Work) -> Iterator[Block]:
        make, count, after = pipeline.stage(work, kept, rows), len(work.steps), work.after
        if waits:
            return (Block(made(make, step, step + 1), after, step) for step in range(count))
        return iter([Block(made(make, 0, count), after)])

    def step_by_step(work: Work, error: Exception) -> Iterator[Block]:
        """The steps before a fault, so that it shows at the same step however they were grouped."""
        for step in range(len(work.steps) - 1):
            yield from prepare(work.part(step, step + 1))
        raise error

    def run(work: Work) -> Iterator[Block]:
        began = time.thread_time()
        try:
            with hinting(batching := pipeline.batching(work)):
                blocks = prepare(work)
        except Exception as error:
            return step_by_step(work, error)
        pacer.note(len(work.ids), len(work.steps), time.thread_time() - began, batching.placed if batching else 0)
        if batching and batching.last is not None and pacer.is_large:
            anchors.hold(batching.last)
        return blocks

    lookahead = Lookahead(source, plan, start, share, turns.workers)
    works = lookahead.announced(plan.walk(start, share, turns), pacer.least)
    queue = (part for work in works for part in work.cut(pacer.steps))
    try:
        for work in itertools.islice(queue, 1):  # A peek, or a pass of one step, needs no threads.
            with pipeline.kept_generators() if waits else contextlib.nullcontext():
                blocks = run(work)
            yield from blocks
            with contextlib.closing(map_ahead(run, queue, pacer.room)) as results:
                for blocks in results:
                    yield from blocks
        for leaf in source.leaves():
            leaf.confirm()
    finally:
        lookahead.end_lap(last=True)


def _warn_of_repeats(repeated: int, share: Share, has_records: bool) -> None:
    batching = "Use .batch(size), which evens the ranks out with smaller batches, or use" if has_records else "Use"
    warnings.warn(
        f"to keep {share.world} ranks in step, this pass repeats {repeated} record(s), which would bias an "
        f"evaluation. {batching} .shard(tail='mask'), which marks the repeats.",
        stacklevel=2,
    )
