"""`Loader`: a dataset with its epoch, its position and its way to the device."""

from __future__ import annotations

import signal
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .arguments import whole_number
from .datasets.base import Dataset
from .features import as_names
from .plan.permute import key_of
from .plan.plan import Position, Turns
from .plan.state import Saved, from_state, to_state
from .plan.steps import Share
from .runtime.callers import is_lightning_saving
from .runtime.device import Transfer
from .runtime.iterator import Block, Progress, from_start, items_of, read_blocks
from .runtime.pipeline import Pipeline
from .runtime.threads import map_ahead
from .runtime.transport import sealed


class Loader:
    """Iterates over a dataset epoch after epoch, and can save and restore its exact position.

    A pass that reaches its end moves on to the next epoch. One that is abandoned after at most one item is a peek and
    is forgotten. This is no DataLoader, so Accelerate and Lightning do not shard it again.

    Args:
        device: batches are copied there through pinned memory while earlier steps run.
        num_workers: worker processes, for maps that hold the GIL. Without maps, 0 is fastest.
        keep_on_cpu: keys that are not moved, such as the lengths that `pack_padded_sequence` takes.
        multiprocessing_context: how workers start, as for DataLoader.

    Example:
        >>> loader = Loader(ds.shuffle().batch(32), device="cuda")  # doctest: +SKIP
        >>> loader.load_state_dict(checkpoint["data"])  # doctest: +SKIP
    """

    def __init__(
        self,
        dataset: Dataset,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        *,
        keep_on_cpu: Iterable[str] = (),
        multiprocessing_context: Any = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"Loader takes a torchrec_io dataset, not {type(dataset).__name__}; use a DataLoader")
        self.dataset = dataset
        self.device = None if device is None else torch.device(device)
        self.num_workers = whole_number(num_workers, "num_workers")
        self._keep_on_cpu, self._context = as_names(keep_on_cpu), multiprocessing_context
        self._next = Position(dataset._passes.epoch)
        self._current = Progress()

    @property
    def sampler(self) -> Loader:
        """Lightning looks here for `set_epoch`."""
        return self

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or of the next one."""
        return self._saved().position.epoch

    def __len__(self) -> int:
        """The items of a whole pass on this rank, also after a resume."""
        return self.dataset._length(self._saved().position)

    def __iter__(self) -> Iterator[Any]:
        self._settle()
        transfer = None if self.device is None else Transfer(self.device, self._keep_on_cpu)
        return items_of(self._blocks(self._current, transfer), self._current, transfer.complete if transfer else None)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position loaded for that epoch is kept."""
        epoch = whole_number(epoch, "epoch")
        position = self._current.position
        # Lightning reads one item of an endless loader before it sets the epoch, and goes on with that pass.
        if not (position and position.epoch == epoch and position.taken == 1 and self._is_endless):
            self._settle()
        if epoch != self._next.epoch or not self._next.world:
            self._next = Position(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item handed out, as JSON values. Rank 0's serves every rank."""
        saved = self._saved()
        if self._is_endless and is_lightning_saving():  # It holds one item that it has not trained on.
            saved = Saved(self._current.previous or saved.position)
        return to_state(saved, self.dataset._pipeline.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, on any number of workers and ranks."""
        saved = from_state(state, self.dataset._pipeline.identity)
        if saved.worker:
            raise ValueError("this is the state of one DataLoader worker; load it into a StatefulDataLoader")
        self._settle()
        self._next = Position(saved.position.epoch + 1) if saved.finished else saved.position

    @property
    def _is_endless(self) -> bool:
        return self.dataset._pipeline.settings.laps is None

    def _saved(self) -> Saved:
        position = self._current.position
        if position is None:
            self._take_over()
            return Saved(self._next)
        return Saved(Position(position.epoch + 1) if self._current.finished else position)

    def _take_over(self) -> None:
        """Honour `set_epoch` and `load_state_dict` on the dataset, which is where some users call them."""
        epoch, position = self.dataset._passes.hand_over()
        if position:
            self._next = position
        elif epoch is not None and (epoch != self._next.epoch or not self._next.world):
            self._next = Position(epoch)

    def _settle(self) -> None:
        """End the pass under way, and work out where the next starts."""
        start, position = self._current.start, self._current.position
        if start is None or position is None:
            return
        # Lightning takes `len` items and never asks for another, so the end may not have been seen.
        plan, share = self.dataset._pipeline.plan, self.dataset._share()
        if self._current.finished or (position.taken > 1 and plan.is_at_end(position, share)):
            self._next = Position(start.epoch + 1)
        elif position.taken > 1:
            # Other ranks may not have made this pass, so only the order within our own share moves on.
            self._next = Position(start.epoch, start.turn + 1)
        self._current = Progress()

    def _blocks(self, progress: Progress, transfer: Transfer | None) -> Generator[Block, None, None]:
        # This runs at the first item, because Lightning calls `set_epoch` after `iter`.
        if progress is not self._current or progress.start:
            raise RuntimeError("a Loader makes one pass at a time, and another has begun since this iterator was made")
        self._take_over()
        pipeline, share = self.dataset._pipeline, self.dataset._share()
        start = progress.start = from_start(self._next)
        if not self.num_workers:
            yield from read_blocks(pipeline, start, share, Turns(), finish=transfer.begin if transfer else None)
            return
        pipeline.plan.length(share, start)  # Built once here, so that forked workers inherit it.
        workers = DataLoader(
            _Feed(pipeline, start, share),
            batch_size=None,
            num_workers=self.num_workers,
            collate_fn=sealed,
            multiprocessing_context=self._context,
            generator=torch.Generator().manual_seed(key_of(start, share.rank, pipeline.settings.seed)),
        )

        def received(parcel: tuple[Any, Any]) -> Block:
            position, items = Position(*parcel[1]), [parcel[0]]
            return Block(transfer.begin(items) if transfer else items, lambda _: position)

        parcels: Any = iter(workers)
        try:
            yield from map_ahead(received, parcels, lambda: (1 if transfer else 0, 2, False))
        finally:  # A notebook keeps an interrupt's traceback, and with it the iterator, so it would not be collected.
            parcels._shutdown_workers()


class _Feed(IterableDataset[Any]):
    """One pass, for workers. Each item travels with the position after it."""

    def __init__(self, pipeline: Pipeline, start: Position, share: Share) -> None:
        self._pipeline, self._start, self._share = pipeline, start, share

    def __iter__(self) -> Iterator[Any]:
        info, progress = get_worker_info(), Progress()
        assert info
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The Loader ends its workers; an interrupted one can keep a lock.
        blocks = read_blocks(self._pipeline, self._start, self._share, Turns(info.id, info.num_workers))
        for item in items_of(blocks, progress):
            assert progress.position
            yield item, tuple(vars(progress.position).values())
