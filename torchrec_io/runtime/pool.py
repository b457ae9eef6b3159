"""A Loader's worker processes, which stay from one pass to the next."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from .._compat.dataloader import end_workers, end_workers_with, seed_on_cpu
from .._support.generators import seed_generators
from ..plan.permute import key_of
from ..plan.plan import Turns
from ..plan.position import Position
from ..plan.steps import Share
from ..storage.scratch import Scratch
from . import working  # noqa: F401  A spawned worker finds its parent's files through it.
from .iterator import Block, Blocks, Progress, items_of, read_blocks
from .pipeline import Pipeline
from .transport import seal_results
from .watching import Unwatched


class Pool:
    """Makes one pass at a time. After an error or an interrupt it is not `is_usable`, and its workers have ended."""

    def __init__(self, pipeline: Pipeline, workers: int, context: Any) -> None:
        self.pipeline, self.pid, self.is_usable = pipeline, os.getpid(), True
        self._feed = _Feed(pipeline)
        options = {"multiprocessing_context": context, "generator": torch.Generator(), "persistent_workers": True}
        self._loader = DataLoader(self._feed, None, num_workers=workers, collate_fn=tuple, **options)
        self._is_started = False

    def blocks(self, start: Position, share: Share) -> Blocks:
        def received(parcel: tuple[Any, Any]) -> Block:
            position = Position(*parcel[1])
            return Block([parcel[0]], lambda _: position)

        # As under a DataLoader, unless every map has random numbers of its own.
        drawn = int(torch.randint(1 << 62, (), device="cpu")) if self.pipeline.has_plain_maps else torch.initial_seed()
        seed = key_of(start, share.rank, self.pipeline.settings.seed, drawn)
        self._feed.tell([astuple(start), share, seed])
        self.is_usable, parcels = False, None
        try:
            with seed_on_cpu():
                parcels = iter(self._loader)
            if not self._is_started:
                self._is_started = True
                end_workers_with(self, parcels)
            yield from map(received, parcels)
            self.is_usable = True
        except GeneratorExit:
            self.is_usable = True
            raise
        finally:
            if not self.is_usable:  # A notebook keeps a traceback, and with it the iterator.
                end_workers(parcels)


class _Feed(Unwatched):
    """Each item travels with the position after it. A worker reads where to start as it makes its first."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._scratch = pipeline, Scratch()

    def tell(self, orders: list[Any]) -> None:
        with self._scratch.locked("orders") as path:
            path.write_text(json.dumps(orders))

    def __iter__(self) -> Iterator[Any]:
        info, progress = get_worker_info(), Progress()
        assert info
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The Loader ends its workers; an interrupted one can keep a lock.
        with self._scratch.locked("orders") as path:
            start, share, seed = json.loads(path.read_text())
        progress.start = Position(*start)
        seal_results()
        seed_generators(seed, info.id)
        blocks = read_blocks(self._pipeline, progress.start, Share(*share), Turns(info.id, info.num_workers))
        for item in items_of(blocks, progress):
            yield item, tuple(vars(progress.position()).values())
