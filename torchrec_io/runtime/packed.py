"""Making packed rows, or batches of them, from planned work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..collate import PLAIN, PadCollate
from ..columns.column import Column, Columns, side_name, to_records
from ..columns.labels import IGNORED, labelled, model_rows, names_to_read
from ..columns.packing import Packing, Part, Rows, as_sequences, pack_rows
from ..errors import RowError, unknown_feature
from ..features import Feature
from ..plan.plan import Work
from ..sources.base import Source
from ..sources.combined import Concatenated
from ..sources.maps import named
from ..sources.reading import Ask, Kept

_WORTH_KEEPING = 1 << 15  # Values. A shorter record is decoded again in less time than it takes to read it alone.


@dataclass(frozen=True)
class Packer:
    """Without `collate` it makes rows. With `marks`, those that only keep the ranks in step are marked."""

    source: Source
    packing: Packing
    collate: PadCollate | None
    marks: bool

    def stage(self, work: Work, kept: Kept) -> Callable[[int, int], list[Any]]:
        """Read for some steps. The result runs any maps, and gives the items of the steps from a first to a stop.

        A record is read once for all its pieces that follow each other. If it has others too and is long or mapped,
        it is read alone and kept for them.
        """
        assert work.pieces
        source, ids, edges, (starts, lengths, totals, _) = self.source, work.ids, work.edges, work.pieces
        is_new = np.ones(len(ids), bool)
        is_new[1:] = (ids[1:] != ids[:-1]) | (work.seeds[1:] != work.seeds[:-1])
        if source.has_maps:
            is_new[edges[:-1]] = True
        heads = np.flatnonzero(is_new)
        wholes = totals + (self.packing.eos is not None)
        is_cut = np.add.reduceat(lengths, heads) < wholes[heads]
        is_kept = is_cut & (source.has_maps or totals[heads] > _WORTH_KEEPING)
        alone, spans = heads[is_kept], np.append(heads, len(ids))
        stops, together = spans[1:][is_kept], heads[~is_kept]
        others = np.flatnonzero((~is_kept).repeat(spans[1:] - spans[:-1]))
        records = is_new[others].cumsum() - 1

        names = names_to_read(source.features, self.packing) if self.packing.labels and not source.has_maps else None
        ask = Ask(ids, work.seeds, names, kept=kept)
        is_apart = isinstance(source, Concatenated) and not source.has_maps
        staged = source.stage(ask.of(together)) if len(together) and not is_apart else None

        def short_parts(a: int, b: int, pieces: np.ndarray, owners: np.ndarray) -> Iterator[Part]:
            if staged:
                yield Part(self._prepared(staged.columns(a, b), ids[together[a:b]]), pieces, owners)
                return
            assert isinstance(source, Concatenated)
            for rows, columns in source.apart(ask.of(together[a:b])):
                places = rows.searchsorted(owners)
                own = rows.take(places, mode="clip") == owners
                yield Part(self._prepared(columns, ids[together[a + rows]]), pieces[own], places[own])

        def long_part(head: int, stop: int) -> Part:
            own, key = ask.of(slice(head, head + 1)), (Packer, int(ids[head]), int(work.seeds[head]))
            columns = kept.get(key, lambda: self._prepared(source.answer(own), own.ids))
            if self.packing.joins and starts[stop - 1] + lengths[stop - 1] == wholes[head]:
                kept.drop(key)
            return Part(columns, np.arange(head, stop), np.zeros(stop - head, np.int64))

        def make(first: int, stop: int) -> list[Any]:
            span = edges[[first, stop]]
            (a, b), (c, d) = together.searchsorted(span), others.searchsorted(span)
            parts = list(short_parts(a, b, others[c:d], records[c:d] - a)) if a < b else []
            parts += [long_part(alone[i], stops[i]) for i in range(*alone.searchsorted(span))]
            own = work.part(first, stop)
            with source.placing_rows(own.ids):
                return self._items([part._replace(pieces=part.pieces - span[0]) for part in parts], own)

        return make

    def _prepared(self, columns: Columns, ids: np.ndarray) -> Columns:
        """All the work on whole records, which is not to be done again for each piece."""
        columns, packing = named(columns, "pack"), self.packing
        for name in packing.names:
            if name not in columns:
                raise unknown_feature(name, columns)
        with self.source.placing_rows(ids):
            if packing.labels:
                return labelled(columns, packing)
            return {**columns, **{name: as_sequences(columns[name], name) for name in packing.names}}

    def _items(self, parts: list[Part], work: Work) -> list[Any]:
        assert work.pieces
        packing, padding, layout = self.packing, (self.collate or PLAIN).padding, Rows(work.pieces, self.packing.size)
        edges = work.bounds if self.collate else np.arange(layout.shape[0] + 1)
        real = (~work.fillers).repeat(np.diff(work.bounds)) if self.marks else None
        wrap: Callable[[np.ndarray], Any] = torch.from_numpy if self.collate else np.asarray
        if packing.labels:
            rows = model_rows(parts, layout, packing, padding.value_for(packing.names[0]) or packing.pad_value)
            if real is not None:
                rows["labels"][~real] = IGNORED
            spans = itertools.starmap(slice, itertools.pairwise(edges.tolist())) if self.collate else edges[:-1]
            return [
                _arguments({name: values[span] for name, values in rows.items()}, bounds, longest, wrap)
                for span, (bounds, longest) in zip(spans, layout.cumulative_lengths(edges))
            ]

        for part in parts[1:]:
            if part.columns.keys() != parts[0].columns.keys():
                raise RowError(part.pieces[0], "pack needs the map before it to return dicts with the same keys")
        is_loose = all(column.loose for column in parts[0].columns.values())
        columns, features = pack_rows(parts, {} if is_loose else self.source.features, layout, packing, padding)
        if real is not None:
            name = side_name("row", "mask", columns)
            columns[name], features[name] = Column(real), Feature("bool")
        try:
            items = self.collate.batches(columns, features, edges) if self.collate else to_records(columns)
        except RowError as error:
            raise RowError(work.pieces.rows[error.row], error.cause, error.feature, error.kind) from None
        for item, (bounds, longest) in zip(items, layout.cumulative_lengths(edges)):
            item[side_name(packing.names[0], "cu_seqlens", item)] = wrap(bounds)
            item[side_name(packing.names[0], "max_seqlen", item)] = longest
        return items


def _arguments(
    rows: dict[str, np.ndarray], bounds: np.ndarray, longest: int, wrap: Callable[[np.ndarray], Any]
) -> dict[str, Any]:
    """Transformers finds the sequences from `position_ids` only if it has neither an attention mask nor a cache.

    Flash attention needs the bounds too, once there are several rows.
    """
    found = {name: wrap(values) for name, values in rows.items()}
    found["cu_seq_lens_q"] = found["cu_seq_lens_k"] = wrap(bounds)
    found.update(max_length_q=longest, max_length_k=longest, use_cache=False)
    if rows["labels"].item(-1) == IGNORED and rows["labels"].max() == IGNORED:
        found["num_items_in_batch"] = 1  # The loss is then 0, where a mean over no token is NaN.
    return found
