"""Beginning a pass: whose share it reads, where it starts, and the checks that go with it."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from torch.utils.data import IterableDataset, get_worker_info

from .._compat import dataloader, stack
from ..plan.permute import key_of
from ..plan.plan import Turns
from ..plan.position import LOOK, Position, Terms
from ..plan.state import Saved
from ..plan.steps import Share
from ..sources.base import digest
from ..sources.maps import Map
from . import working
from .agreement import Agreement, can_compare
from .iterator import Blocks, Progress, following_jumps, with_calls
from .passes import Chain, Pass, Passes, clock
from .pipeline import Pipeline
from .ranks import find_rank
from .watching import SPLIT_ADVICE

Read = Callable[[Position, Share, Turns], Blocks]


def share_of(pipeline: Pipeline) -> Share:
    """A pass that a map or a `__getitem__` makes for its own use is not split among ranks."""
    return Share(*(pipeline.rank or ((0, 1) if _is_private(pipeline) else own_rank())), pipeline.tail)


def _single_call() -> FrameType | None:
    return dataloader.single_call(Map.__call__.__code__)


def _is_private(pipeline: Pipeline) -> bool:
    info = get_worker_info()
    return not pipeline.workers and bool(_single_call() or (info and not isinstance(info.dataset, IterableDataset)))


def note_restored(pipeline: Pipeline, passes: Passes, position: Position) -> None:
    """Tell the parent what a worker has loaded. If that pass was over, torchdata drops the workers unasked."""
    is_over = pipeline.plan.left(position, Share(*(pipeline.rank or own_rank()), pipeline.tail)) == 0
    working.Visit().note(passes.token, position.next_epoch() if is_over else position.beginning(), restored=True)


def saved_of(pipeline: Pipeline, passes: Passes, back: int = 0) -> Saved:
    """The position after the last item, with that of any rank that a look at the data has given another order."""
    saved = passes.saved(lambda: chain_of(pipeline, passes), back)
    agreement = getattr(passes.current and passes.current.tally, "agreement", None)
    if not agreement or saved.finished:
        return saved
    at = (
        replace(saved.position, marks=agreement.with_marks(saved.position.marks))
        if pipeline.settings.streams
        else saved.position
    )
    each = [at if order is None else at.in_order(order) for order in agreement.orders()]
    usual = collections.Counter(each).most_common(1)[0][0]
    return Saved(usual, others={rank: position.order for rank, position in enumerate(each) if position != usual})


def own_position(pipeline: Pipeline, saved: Saved) -> Saved:
    if not saved.others:
        return saved
    share, at = share_of(pipeline), saved.position
    if share.world != at.world:
        raise ValueError(
            f"rank {min(saved.others)} had looked at the data alone and so had another order, so the state resumes "
            f"only on {at.world} ranks. Use a state from the end of an epoch, or call set_epoch() after a look."
        )
    return Saved(at.in_order(saved.others.get(share.rank, at.order)))


def refuse_second_sharding(pipeline: Pipeline) -> None:
    """Accelerate keeps one rank's part of whatever it is given, and each of our ranks has only its part already."""
    if stack.is_under_accelerate() and (world := share_of(pipeline).world) > 1:
        raise RuntimeError(
            f"Accelerate is sharding a dataset that shards itself, so training would see 1/{world} of the data. "
            "Use torchrec_io.Loader(dataset) in place of the DataLoader. In place of the Hugging Face Trainer, use "
            "torchrec_io.huggingface.Trainer, which takes the same arguments."
        )


def refuse_second_batching(pipeline: Pipeline) -> None:
    """A model's arguments hold flags and bounds that no stock `collate_fn` can join."""
    if pipeline.settings.packing and pipeline.settings.packing.labels and not pipeline.maps:
        if dataloader.loader_batch_size() > 1:
            raise RuntimeError(
                "a DataLoader cannot batch what labels=True gives. Write dataset.batch(size), with batch_size=None for "
                "the DataLoader. In place of the Hugging Face Trainer, use torchrec_io.huggingface.Trainer."
            )


def own_rank() -> tuple[int, int]:
    return find_rank(working.launch.rank if working.launch and get_worker_info() else None)


def chain_of(pipeline: Pipeline, passes: Passes) -> Chain:
    chain, info = pipeline.chain(share_of(pipeline)), get_worker_info()
    if info and (visit := working.visit()):
        return chain._replace(shift=lambda start: visit.shift(passes, start, pipeline.location, pipeline.is_unseeded))
    if info and (pipeline.is_unseeded or not _is_private(pipeline)):
        # The parent hears nothing of this pass, but torch's seed is new in each epoch.
        twin = key_of(info.seed - info.id * (not _is_private(pipeline))) >> 14
        return chain._replace(shift=lambda start: start if start.world else replace(start, twin=twin))
    return chain


def length_of(pipeline: Pipeline, passes: Passes) -> int:
    """The items of a whole pass on this rank: of the one under way, or else of the next."""
    with pipeline.kept_generators():
        start = Position()
        if pipeline.plan.varies or (passes.choice and passes.choice.position.earlier):
            start = working.up_to_date(passes).under_way() or passes.upcoming(chain_of(pipeline, passes))
        length = pipeline.plan.length(share_of(pipeline), start)
    if length is None:
        raise TypeError("a dataset that repeats without end has no len()")
    return length


def _posting(blocks: Blocks, agreement: Agreement) -> Blocks:
    with contextlib.closing(blocks):
        for block in blocks:
            agreement.post_marks(block.after(block.first).marks)
            yield block


class Start:
    """Made with an iterator. The pass begins only at its first item, since Lightning sets the epoch after `iter`, and
    since an error in `iter` would kill a persistent worker.

    Args:
        is_direct: a DataLoader reads this very iterator, with no wrapper in between.
        is_loader: it is a `Loader`'s.
    """

    def __init__(self, pipeline: Pipeline, passes: Passes, is_direct: bool = False, is_loader: bool = False) -> None:
        self._pipeline, self._passes, self._is_direct, self._is_loader = pipeline, passes, is_direct, is_loader
        self._since, self.progress = next(clock), Progress()
        self._dealer = None
        if visit := working.visit():
            self._dealer = dataloader.dealing_wrapper(bool(working.launch))
            visit.refresh(passes)

    def blocks(self, read: Read) -> Blocks:
        pipeline, passes, progress = self._pipeline, working.up_to_date(self._passes), self.progress
        refuse_second_sharding(pipeline)
        if not self._is_loader:
            refuse_second_batching(pipeline)
        call = None if pipeline.workers else _single_call()
        share, visit = share_of(pipeline), None if call else working.visit()
        turns = self._turns(_is_private(pipeline))
        goes_on = self._is_loader and pipeline.settings.laps is None

        def terms(start: Position) -> Terms:
            progress.start = start
            if get_worker_info():  # Workers take different numbers of items, and must still come to the same next pass.
                return Terms(forgives=True, size=turns.size)
            return pipeline.terms(share, start, turns.size, goes_on)

        with pipeline.kept_generators():
            chain = chain_of(pipeline, passes)
        is_own_peek = stack.is_peek()
        found = passes.begin(chain, progress, terms, self._since, is_own_peek or bool(visit and visit.is_peek))
        progress.on_close.append(passes.catch_up)
        blocks = following_jumps(lambda at: read(at, share, turns), found.start, progress)
        is_shared = share.world > 1 and not found.is_peek and (pipeline.peers or not pipeline.rank)
        if call:
            yield from self._within(call, blocks)
        elif visit and not is_own_peek:
            yield from self._noted(visit, found, chain, share, turns, bool(is_shared and visit.compares), blocks)
        elif is_shared and can_compare():
            yield from self._compared(found, blocks)
        else:
            yield from blocks

    def _turns(self, is_private: bool) -> Turns:
        info, pipeline = get_worker_info(), self._pipeline
        size = 1 if self._is_loader or is_private else dataloader.loader_batch_size()
        if not info or info.num_workers == 1 or is_private or pipeline.workers is False:
            return Turns(size=size)
        if self._is_loader:
            raise RuntimeError(
                f"a Loader is being read in a DataLoader worker. Read the dataset itself. {SPLIT_ADVICE}"
            )
        if (
            pipeline.workers is None
            and not self._is_direct
            and (dealer := self._dealer or dataloader.dealing_wrapper(bool(working.launch)))
        ):
            raise RuntimeError(
                f"{dealer} seems to deal data out to workers, and a dataset splits itself among them too, so only "
                f"1/{info.num_workers} of the records would be read. {SPLIT_ADVICE}"
            )
        # If a batch's size cannot be seen, the first worker makes them all, so that they are as many as `len` says.
        return Turns(info.id, info.num_workers, size if dataloader.shows_batch_size() else 1 << 48)

    def _within(self, call: FrameType, blocks: Blocks) -> Blocks:
        """A pass that was taken for one call's own must end in it, or all workers and ranks would train on the same."""
        info, pipeline = get_worker_info(), self._pipeline

        def check(item: int) -> int:
            if not stack.is_running(call) and ((info and info.num_workers > 1) or (pipeline.rank or own_rank())[1] > 1):
                raise RuntimeError(
                    "an iterator that began in a map, a __getitem__ or a worker_init_fn is still being read after it, "
                    f"so every worker and rank would get the same records. {SPLIT_ADVICE}"
                )
            return 2 * item

        return with_calls(blocks, check) if pipeline.workers is None else blocks

    def _compared(self, found: Pass, blocks: Blocks) -> Blocks:
        agreement, terms = (
            Agreement(self._pipeline.about(found.start), self._pipeline.peers, found.start.order),
            found.terms,
        )
        self.progress.agreement = agreement
        self.progress.on_close.append(lambda: agreement.leave(found.items))

        def check(step: int) -> int | None:
            if terms.is_met(step):
                agreement.finish()
                return None
            agreement.advance(terms.items(step))
            later = sys.maxsize if agreement.is_settled else step + LOOK * terms.size
            return later if terms.need is None else max(min(later, terms.need - terms.size + 1), step + 1)

        yield from with_calls(_posting(blocks, agreement) if self._pipeline.settings.streams else blocks, check)
        agreement.finish()

    def _noted(
        self,
        visit: working.Visit,
        found: Pass,
        chain: Chain,
        share: Share,
        turns: Turns,
        compares: bool,
        blocks: Blocks,
    ) -> Blocks:
        """Tell the parent of the pass, and again just before this worker's last item of it."""
        pipeline, start, fetch = self._pipeline, found.start, dataloader.worker_fetch()
        terms, is_guessed = pipeline.terms(share, start, turns.size), turns.workers > 1 and not self._is_direct
        is_guessed &= pipeline.workers is None
        is_known = visit.is_known(self._passes)
        name = self._passes.token if is_known else digest(pipeline.location, pipeline.identity, share)
        facts = {
            "terms": terms,
            "family": chain.family,
            "direct": self._is_direct,
            "split": turns.workers > 1,
            "guessed": pipeline.title if is_guessed else None,
            "about": pipeline.about(start) if compares else None,
            "peers": pipeline.peers,
        }
        visit.note(name, start, made=False, **facts)
        last = turns.among(start.taken + (terms.need or 0)) - turns.among(start.taken)

        def note(item: int) -> int | None:
            if item == last:
                visit.note(name, start, made=True, **facts)
            return last if item < last else None

        visit.sites[name] = dataloader.call_site()
        visit.check_tables()
        yield from with_calls(blocks, note)
        if not last:
            visit.note(name, start, made=True, **facts)
        if is_guessed and self.progress.count and fetch is dataloader.worker_fetch():
            if collector := dataloader.collecting_wrapper(self.progress.count > turns.size):
                visit.tables[name] = (
                    f"{collector[0]} reads {pipeline.title} to its end, as for a side table, and in this worker would "
                    f"get only 1/{turns.workers} of the records. {SPLIT_ADVICE}"
                )
                visit.check_tables(has_other_data=collector[1])
