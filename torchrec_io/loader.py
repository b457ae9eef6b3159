"""`Loader`: a dataset with its epoch, its position and its way to the device."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.context import BaseContext
from typing import Any

import torch

from ._compat.stack import held_by_lightning, is_peek
from ._support.arguments import whole_number
from .dataset.base import Dataset
from .features import as_names
from .plan.plan import Turns
from .plan.position import Position
from .plan.state import Saved
from .plan.steps import Share
from .runtime.device import Transfer
from .runtime.iterator import Blocks, Progress, items_of, read_blocks
from .runtime.passes import Choice, Passes
from .runtime.pool import Pool
from .runtime.starting import Start, chain_of, length_of, own_position, saved_of, share_of
from .runtime.steering import saved_in, state_of


class Loader:
    """Iterates over a dataset epoch after epoch, and can save and restore its exact position.

    A pass that reaches its end moves on to the next epoch, and an endless one goes on where it was left. A peek,
    `next(iter(loader))`, changes nothing. This is no DataLoader, so Accelerate and Lightning do not shard it again.

    Args:
        device: batches are copied there through pinned memory, without waiting for the copy.
        num_workers: worker processes, for maps that hold the GIL. They stay from one epoch to the next.
        keep_on_cpu: keys that are not moved, such as the lengths that `pack_padded_sequence` takes.
        multiprocessing_context: how workers start, as for DataLoader.

    Example:
        >>> loader = rio.Loader(ds.shuffle(seed=0).batch(2))
        >>> states = [loader.state_dict() for batch in loader]
        >>> loader.load_state_dict(states[0])
        >>> len(list(loader)), loader.epoch
        (2, 1)
    """

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        *,
        keep_on_cpu: Iterable[str] = (),
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"Loader takes a torchrec_io dataset, not {type(dataset).__name__}; use a DataLoader")
        if isinstance(device, int) and device >= max(torch.cuda.device_count(), torch.xpu.device_count(), 1):
            raise ValueError(f"there is no device {device}. If that is a batch size, write Loader(ds.batch({device}))")
        self.dataset = dataset
        self.device = None if device is None else torch.device(device)
        self.num_workers = whole_number(num_workers, "num_workers")
        self._keep_on_cpu, self._context = as_names(keep_on_cpu), multiprocessing_context
        self._heard = dataset._passes.choice
        self._own_passes = Passes(self._heard)
        self._idle: list[Pool] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": []}

    @property
    def sampler(self) -> Loader | None:
        """Lightning looks here for `set_epoch`. An endless loader goes on through its epochs instead."""
        return None if self.dataset._pipeline.settings.laps is None else self

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or of the next one."""
        return self._passes.epoch

    def __len__(self) -> int:
        """The items of a whole pass on this rank, also after a resume."""
        return length_of(self.dataset._pipeline, self._passes)

    def __iter__(self) -> Iterator[Any]:
        transfer = None if self.device is None else Transfer(self.device, self._keep_on_cpu)
        start = Start(self.dataset._pipeline, self._passes, is_loader=True)
        return items_of(self._blocks(start), start.progress, transfer)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position loaded for that epoch is kept."""
        self._passes.choose(Choice(Position(whole_number(epoch, "epoch"))), self.dataset._pipeline.settings.first_run)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item handed out, as JSON values. Rank 0's serves every rank."""
        pipeline, passes = self.dataset._pipeline, self._passes
        saved = saved_of(pipeline, passes, back=held_by_lightning() if pipeline.settings.laps is None else 0)
        saved = Saved(passes.upcoming(chain_of(pipeline, passes))) if saved.finished else saved
        return state_of(pipeline, saved)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved position, on any number of workers and ranks. An iterator under way then raises.

        With `strict=False`, the batch size and the weights of a mix may have changed, and the mix may have gained
        datasets. Each dataset goes on from where it was, and nothing is seen twice. Any other change raises.
        """
        identity = self.dataset._pipeline.identity
        saved = saved_in(self.dataset._pipeline, state, strict)
        if saved.worker:
            raise ValueError("this is the state of one DataLoader worker; load it into a StatefulDataLoader")
        self._passes.load(own_position(self.dataset._pipeline, saved), identity)

    def skip(self, n: int) -> None:
        """Pass over the next `n` items without reading them, also inside a loop. Call it on every rank.

        Those that the pass no longer has are taken from the next one.

        >>> loader = rio.Loader(ds.batch(2))
        >>> loader.skip(2)
        >>> [batch["label"].tolist() for batch in loader]
        [[4, 5]]
        """
        pipeline, passes, left = self.dataset._pipeline, self._passes, whole_number(n, "n")
        share, live = share_of(pipeline), passes.live()
        if not left:
            return
        with pipeline.kept_generators():
            at = live.tally.position() if live else passes.upcoming(chain_of(pipeline, passes))
            at, over = pipeline.plan.advanced(at, share, left)
            if live and isinstance(live.tally, Progress):
                live.tally.pass_over(left - (over or 0), replace(at, taken=0))
            while over and pipeline.plan.length(share, at.next_epoch()):
                at, over = pipeline.plan.advanced(at.next_epoch(), share, over)
        if not live:
            passes.load(Saved(at), pipeline.identity)
        elif at.epoch > live.start.epoch:
            passes.defer(replace(at, taken=0))

    def records_at(self, step: int) -> list[int]:
        """The numbers of the records in this rank's item at a step of the current pass, counted from 0.

        Nothing is read but lengths. `Dataset.place` gives a number's file and offset. In a pass that was resumed on
        another world size or batch size, steps count from there.

        >>> rio.Loader(ds.batch(4)).records_at(1)
        [4, 5]
        """
        pipeline, passes = self.dataset._pipeline, self._passes
        passes.catch_up()
        share, current = share_of(pipeline), passes.current
        is_current = current and not current.tally.ended and not current.is_peek
        with pipeline.kept_generators():
            start = current.start if current and is_current else passes.upcoming(chain_of(pipeline, passes))
            start = pipeline.plan.rebase(start, share)
            at, over = pipeline.plan.advanced(
                replace(start, step=0, lap=start.lap * bool(start.origin)), share, whole_number(step, "step")
            )
            if over is not None:
                raise IndexError(f"the pass has {step - over} steps, so there is no step {step}")
            return pipeline.plan.work_at(at, share).ids.tolist()

    @property
    def _passes(self) -> Passes:
        """Honours `set_epoch` and `load_state_dict` on the dataset too, which is where some users call them."""
        if (choice := self.dataset._passes.choice) is not self._heard and choice:
            self._heard = choice
            self._own_passes.choose(choice, self.dataset._pipeline.settings.first_run)
        return self._own_passes

    def _blocks(self, start: Start) -> Blocks:
        _ = self._passes
        yield from start.blocks(self._read)

    def _read(self, start: Position, share: Share, turns: Turns) -> Blocks:
        pipeline = self.dataset._pipeline
        self.dataset._passes.is_lent = self.dataset._passes.is_lent or not is_peek()
        if not self.num_workers:
            yield from read_blocks(pipeline, start, share, turns)
            return
        self._idle = [pool for pool in self._idle if pool.pid == os.getpid() and pool.pipeline is pipeline]
        pool = self._idle.pop() if self._idle else Pool(pipeline, self.num_workers, self._context)
        try:
            yield from pool.blocks(start, share)
        finally:
            if pool.is_usable:
                self._idle = [pool]
