"""A dataset as one flat record, and the making of its items from planned work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from ..collate import PLAIN, PadCollate
from ..columns import Columns, side_name, to_records
from ..errors import RowError, SchemaError
from ..lazy import lazy, without_lazy
from ..packed import cumulative_lengths, pack_rows
from ..plan.order import Layout
from ..plan.permute import key_of
from ..plan.plan import Plan, Settings, Work
from ..plan.steps import Tail
from ..sources.base import Source
from ..sources.transforms import Map, named
from ..storage.scratch import Memo


@dataclass(frozen=True, eq=False)
class Pipeline:
    """`parts` are the sources of a mix, `collate` is set by `batch`, and `maps` follow `pack` or `batch`."""

    source: Source
    settings: Settings = field(default_factory=Settings)
    parts: tuple[Source, ...] = ()
    collate: PadCollate | None = None
    maps: tuple[Map, ...] = ()
    rank: tuple[int, int] | None = None
    tail: Tail = "repeat"
    threads: int | None = None
    memo: Memo = field(default_factory=Memo, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return without_lazy(self)

    @lazy
    def plan(self) -> Plan:
        return Plan(self.settings, _Facts(self.source, self.parts, self.settings, self.collate, self.memo))

    @property
    def has_maps(self) -> bool:
        return bool(self.maps) or self.source.has_maps

    @lazy
    def identity(self) -> dict[str, Any]:
        """What must not change between saving a position and loading it."""
        settings = asdict(self.settings)
        if self.settings.packing:
            del settings["packing"]["pad_value"]
        if self.settings.mix:  # Its weights may be many.
            settings["mix"] = f"{key_of(self.settings.mix):x}"
        by_length = (
            self.settings.budget and self.collate and (self.collate.padding.multiple_of, self.collate.padding.pad_to)
        )
        return {
            "num_records": len(self.source),
            "fingerprint": self.source.fingerprint,
            "shuffled_by_file": self.settings.shuffled and self.plan.order.by_file,
            **settings,
            "budget_padding": by_length or None,
            "tail": self.tail,
        }

    def make(self, work: Work) -> list[Any]:
        """The item of each step."""
        columns = self.source.draw(work.ids, None, work.seeds)
        features = {} if all(column.loose for column in columns.values()) else self.source.features
        packing, padding = self.settings.packing, (self.collate or PLAIN).padding
        try:
            if self.settings.budget and self.source.has_maps:
                self._check_lengths(columns, work.ids)
            if packing and work.pieces:
                segments = side_name(packing.names[0], "segment_ids", columns)
                columns, features = pack_rows(named(columns, "pack"), features, work.pieces, packing, padding)
            items = self.collate.batches(columns, features, work.bounds) if self.collate else to_records(columns)
        except RowError as error:
            raise error.at(self.source.place(int(work.ids[error.row]))) from None
        if packing:
            for item in items:
                _add_cumulative_lengths(item, packing.names[0], segments)
        if self.maps:
            firsts = work.bounds[:-1] if work.pieces is None else work.pieces.rows[work.bounds[:-1]]
            seeds = work.seeds[firsts].tolist()
            for fn in self.maps:
                items = [fn(item, seed) for item, seed in zip(items, seeds)]
        return items

    def _check_lengths(self, columns: Columns, ids: np.ndarray) -> None:
        assert self.settings.budget
        for name, _ in self.settings.budget.limits:
            if named(columns, "batch(max_tokens=...)")[name].loose:
                longer = columns[name].lengths() > self.source.lengths(name)[ids]
                if longer.any():
                    cause = "is longer than when it was measured, which would break max_tokens; a map before token"
                    raise RowError(longer.argmax(), f"{cause} batches must not change lengths at random", name)


def _add_cumulative_lengths(item: dict[str, Any], name: str, segments: str) -> None:
    bounds = cumulative_lengths(np.asarray(item[segments]))
    is_batch = isinstance(item[segments], torch.Tensor)
    item[side_name(name, "cu_seqlens", item)] = torch.from_numpy(bounds) if is_batch else bounds
    item[side_name(name, "max_seqlen", item)] = int(np.diff(bounds).max())


@dataclass
class _Facts:
    source: Source
    parts: tuple[Source, ...]
    settings: Settings
    collate: PadCollate | None
    memo: Memo

    def layouts(self) -> Sequence[Layout]:
        return [part.layout for part in self.parts or (self.source,)]

    def lengths(self, name: str, ids: np.ndarray) -> np.ndarray:
        lengths, packing = self.source.lengths(name)[ids], self.settings.packing
        if not packing:
            return (self.collate or PLAIN).padding.width(name, lengths)
        self.source.check_names(packing.names)
        if not packing.split and len(ids) and lengths.max() > packing.size:
            cause = f"has length {lengths.max()}, but a row holds {packing.size}; pass split=True, or use filter_length"
            raise SchemaError(cause, self.source.place(int(ids[lengths.argmax()])), name)
        return lengths

    def remember(self, key: Any, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        return self.memo.get(key, compute)
