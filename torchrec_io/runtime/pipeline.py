"""A dataset as one flat record, and the making of its items from planned work."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, cast

import numpy as np

from .._support.generators import kept_generators
from .._support.lazy import lazy, without_lazy
from ..collate import PLAIN, PadCollate
from ..columns.column import Column, Columns, ranges, side_name, to_records
from ..columns.placed import Batching
from ..errors import RowError, SchemaError, printable
from ..features import Feature
from ..plan.order import Layout
from ..plan.plan import Plan, Settings, Work
from ..plan.position import Position, Terms
from ..plan.settings import Facts
from ..plan.steps import Share, Tail
from ..plan.streams import Stream
from ..sources.base import Source, digest
from ..sources.maps import Map, Mapped, named
from ..sources.reading import Ask, Kept
from ..storage.scratch import Memo
from .packed import Packer
from .passes import Chain

FromColumns = Callable[[Columns, int], list[Any]]
Make = Callable[[int, int], list[Any]]
"""Gives the items of the steps from a first to a stop, and runs users' maps for just those."""

_PLANNED = ("names", "size", "joins", "eos")
_AVERAGED, _RUNS_AVERAGED = 1 << 22, 64


@dataclass(frozen=True, eq=False)
class Pipeline:
    """All that the methods of a dataset have set.

    Attributes:
        parts: the sources of a mix.
        collate: set by `batch`. If that was given a `collate_fn`, items are `listed` records, and it is the first map.
        maps: those that follow `pack` or `batch`.
        is_streamed: `stream` was called, whether or not the format can do without an index.
        rank, peers, tail, workers: set by `shard`. `peers` are the global ranks of a process group that it was given.
    """

    source: Source
    settings: Settings = field(default_factory=Settings)
    parts: tuple[Source, ...] = ()
    collate: PadCollate | None = None
    listed: bool = False
    maps: tuple[Map, ...] = ()
    rank: tuple[int, int] | None = None
    peers: tuple[int, ...] = ()
    tail: Tail = "repeat"
    workers: bool | None = None
    threads: int | None = None
    is_streamed: bool = False
    memo: Memo = field(default_factory=Memo, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return without_lazy(self)

    @lazy
    def plan(self) -> Plan:
        return Plan(
            self.settings, _Facts(self.source, self.parts, self.settings, self.collate, self.memo, self._scalars)
        )

    @lazy
    def _scalars(self) -> dict[str, np.ndarray]:
        """The stored numbers that stand for lengths. Lengths that need maps are measured now, with others' help."""
        if self.settings.streams:
            return {}
        budget, packing = self.settings.budget, self.settings.packing
        found = {name: self.source.scalars(name) for name, _ in (budget.limits if budget else ())}
        for name in [*(name for name in found if found[name] is None), *(packing.names[:1] if packing else ())]:
            if self.source.has_maps:
                self.source.lengths_of(name, np.arange(0))
        return {name: values for name, values in found.items() if values is not None}

    @property
    def has_maps(self) -> bool:
        return bool(self.maps) or self.source.has_maps

    @property
    def has_plain_maps(self) -> bool:
        """Whether a map takes no random numbers from the pass, and so may draw on the global generators."""
        before = (step._map for step in self.source.lineage() if isinstance(step, Mapped))
        return any(not fn.rng for fn in (*before, *self.maps))

    @property
    def has_records(self) -> bool:
        """Whether the items are single records."""
        return not (self.collate or self.settings.packing)

    @lazy
    def is_unseeded(self) -> bool:
        """Whether something in it is random, and no seed was given."""
        is_random = self.settings.shuffled or bool(self.source.randomness) or any(fn.rng for fn in self.maps)
        return is_random and not self.settings.seeds

    @lazy
    def location(self) -> str:
        """Names the files, without reading them."""
        return digest(list(self._paths()))

    @property
    def title(self) -> str:
        return f"the dataset of {printable(next(self._paths(), 'no file'))}"

    def _paths(self) -> Iterator[str]:
        return (file.path for leaf in self.source.leaves() for file in leaf.files)

    def chain(self, share: Share) -> Chain:
        family = digest(self.location, self.source.fingerprint, share.rank, share.world) if self.is_unseeded else None
        return Chain(family, self.settings.first_run, lambda: self.identity)

    def terms(self, share: Share, start: Position, size: int = 1, goes_on: bool = False) -> Terms:
        """Those of a pass from `start`, in items of `size` steps."""
        poorest = share._replace(rank=share.world - 1)
        is_split = self.settings.shuffled and share.world > 1
        with self.kept_generators():
            plan = self.plan
            need = plan.left(start, poorest) if plan.is_quick_to_count(start, poorest) else None
            room = plan.room(start, share) if is_split else 0
        return Terms(need, room, is_split, size, goes_on)

    def about(self, start: Position) -> dict[str, Any]:
        """What ranks must agree on to share a pass."""
        return {**self.identity, "epoch": start.epoch, "run": start.run} if self.settings.shuffled else self.identity

    def kept_generators(self) -> contextlib.AbstractContextManager[None]:
        """Maps also run once to find lengths and features. That must not make a first pass draw other numbers."""
        return kept_generators() if self.source.has_maps else contextlib.nullcontext()

    @property
    def waits(self) -> bool:
        """Whether each item is finished only when the caller asks for it, so that maps run as in a plain loop."""
        is_global = "global" in self.source.randomness or any(fn.rng == "global" for fn in self.maps)
        return self.has_maps and (is_global or not self.threads)

    @lazy
    def identity(self) -> dict[str, Any]:
        """What must not change between saving a position and loading it."""
        settings = asdict(self.settings)
        if settings.pop("seeds") and self.settings.first_run:
            settings["other_seeds"] = f"{self.settings.first_run:x}"
        if self.settings.packing:
            chosen = {
                name: value for name, value in settings["packing"].items() if value is not None and value is not False
            }
            settings["packing"] = {
                **{name: chosen[name] for name in chosen if name in _PLANNED},
                "split": "split" in chosen,
            }
        if self.settings.mix:  # Its weights may be many.
            settings["mix"] = self.settings.mix.key
        by_length = (
            self.settings.budget and self.collate and (self.collate.padding.multiple_of, self.collate.padding.pad_to)
        )
        return {
            "num_records": len(self.source),
            "fingerprint": self.source.fingerprint,
            "shuffled_by_file": self.plan.is_by_file,
            "access": self.plan.access,
            **settings,
            "streams": self.settings.streams or None,
            "budget_padding": by_length or None,
            "tail": self.tail,
        }

    def batching(self, work: Work) -> Batching | None:
        """How the records of these steps become batches, if they are likely to be padded just as they are read."""
        if not self.collate or self.listed or self.source.has_maps or self.settings.packing:
            return None
        return Batching(work.bounds, self.collate.padding)

    def stage(self, work: Work, kept: Kept, rows: FromColumns | None = None) -> Make:
        """Do all for these steps that needs no code of users'. `rows` makes the items from columns, if it is given."""
        if self.settings.packing:
            return self._stage_rows(work, kept)
        staged = self.source.stage(Ask(work.ids, work.seeds, kept=kept))
        if not self.source.has_maps:
            columns = staged.columns(0, len(work.ids))
            items = rows(self._marked(columns, work), len(work.ids)) if rows else self._items(columns, work)
            return lambda first, stop: self._mapped(
                items if stop - first == len(items) else items[first:stop], work, first
            )
        if self.has_records and self.tail != "mask":
            return staged.records()
        edges = work.edges.tolist()

        def make(first: int, stop: int) -> list[Any]:
            items = self._items(staged.columns(edges[first], edges[stop]), work.part(first, stop))
            return self._mapped(items, work, first)

        return make

    def _stage_rows(self, work: Work, kept: Kept) -> Make:
        assert self.settings.packing
        collate = None if self.listed else self.collate
        make = Packer(self.source, self.settings.packing, collate, self.tail == "mask").stage(work, kept)

        def items(first: int, stop: int) -> list[Any]:
            made, bounds = make(first, stop), work.bounds[first : stop + 1] - work.bounds[first]
            return [made[a:b] for a, b in itertools.pairwise(bounds.tolist())] if self.listed else made

        if self.source.has_maps:
            return lambda first, stop: self._mapped(items(first, stop), work, first)
        ready = items(0, len(work.steps))
        return lambda first, stop: self._mapped(ready[first:stop], work, first)

    def _items(self, columns: Columns, work: Work) -> list[Any]:
        """The item of each step, before any map over batches."""
        features = {} if all(column.loose for column in columns.values()) else self.source.features
        try:
            if self.settings.budget and self.source.has_maps and (self.source.randomness or not self.settings.streams):
                self._check_lengths(columns, work.ids)
            if self.tail == "mask":
                columns = self._marked(columns, work)
                features = {**features, next(reversed(columns)): Feature("bool")}
            is_padded = self.collate and not self.listed
            items = (
                self.collate.batches(columns, features, work.bounds)
                if self.collate and is_padded
                else to_records(columns)
            )
        except RowError as error:
            raise error.at(self.source.place(int(work.ids[error.row]))) from None
        return [items[a:b] for a, b in itertools.pairwise(work.bounds.tolist())] if self.listed else items

    def _marked(self, columns: Columns, work: Work) -> Columns:
        if self.tail != "mask":
            return columns
        real = Column((~work.fillers).repeat(np.diff(work.bounds)))
        return {**named(columns, "shard(tail='mask')"), side_name("row", "mask", columns): real}

    def _mapped(self, items: list[Any], work: Work, first: int) -> list[Any]:
        for fn in self.maps:
            with fn.calling():
                items = [fn(item, int(work.seeds[edge])) for item, edge in zip(items, work.edges[first:])]
        return items

    def _check_lengths(self, columns: Columns, ids: np.ndarray) -> None:
        assert self.settings.budget
        for name, _ in self.settings.budget.limits:
            if name in self._scalars:
                if name in columns and columns[name].loose and np.ndim(columns[name].values[0]):
                    raise RowError(
                        0, "is stored as a number, which a map makes a sequence; give that another name", name
                    )
            elif name in named(columns, "batch(max_tokens=...)") and "mapped" in self.source.trace(name):
                longer = columns[name].lengths() > self.source.lengths_of(name, ids)
                if longer.any():
                    cause = "is longer than when it was measured, which would break max_tokens; a map before token"
                    raise RowError(longer.argmax(), f"{cause} batches must not change lengths at random", name)


@dataclass
class _Facts(Facts):
    source: Source
    parts: tuple[Source, ...]
    settings: Settings
    collate: PadCollate | None
    memo: Memo
    scalars: Mapping[str, np.ndarray]

    def layouts(self) -> Sequence[Layout]:
        len(self.source)  # It opens the parts of a mix together.
        return [part.layout for part in self.parts or (self.source,)]

    def lengths(self, name: str, ids: np.ndarray) -> np.ndarray:
        if name in self.scalars:
            return self.scalars[name][ids]
        lengths, packing = self.source.lengths_of(name, ids), self.settings.packing
        if not packing:
            return (self.collate or PLAIN).padding.width(name, lengths)
        self.source.check_names(packing.names)
        if not (packing.split or packing.joins) and len(ids) and lengths.max() > packing.size:
            cause = f"has length {lengths.max()}, but a row holds {packing.size}; pass split=True, or use filter_length"
            raise SchemaError(cause, self.source.place(int(ids[lengths.argmax()])), name)
        return lengths

    def mean_lengths(self, name: str) -> Sequence[float]:
        return [_mean_length(part, name) for part in self.parts or (self.source,)]

    def streams(self) -> Sequence[Stream | None]:
        return [cast(Stream, part.leaves()[0]) if part.is_stream else None for part in self.parts or (self.source,)]

    def remember(self, key: Any, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        return self.memo.get(key, compute)


def _mean_length(source: Source, name: str) -> float:
    """Of very many records, that of some runs of them."""
    if not len(source):
        return 0
    if source.is_stream:
        return math.fsum(source.lengths_of(name, sample := cast(Stream, source.leaves()[0]).sample)) / len(sample)
    ids, run = np.arange(min(len(source), _AVERAGED)), _AVERAGED // _RUNS_AVERAGED // 16
    if len(source) > _AVERAGED:
        ids = ranges(np.arange(_RUNS_AVERAGED) * (len(source) // _RUNS_AVERAGED), np.full(_RUNS_AVERAGED, run))[0]
    if (numbers := source.scalars(name)) is not None:
        return math.fsum(numbers[ids]) / len(ids)
    return int(source.lengths_of(name, ids).sum()) / len(ids)
