"""Runs of steps from the records of a TFRecord source, at the cost of those steps alone."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...columns.blobs import Blobs
from ...columns.codecs import tensor_proto
from ...columns.column import Column, Columns, offsets_of
from ...columns.cuts import Cut, joined
from ...errors import RowError
from ...features import Feature
from ...storage import cache
from ...storage.tables import Tables
from ..files import FileSource
from . import framing
from .decode import Decoder
from .excerpts import Excerpter, Excerpts

_TABLE_VERSION = 2


class Episodes:
    """`step_sizes` has, for the features that can be cut before they are decoded, the stored values of one step."""

    def __init__(self, features: Mapping[str, Feature], step_sizes: Mapping[str, int], files: int) -> None:
        self._features = features
        self._step_sizes = {name: step_sizes.get(name, 0) for name in self._stored(list(features))}
        self._arrays = {
            name: features[name] for name in step_sizes if not step_sizes[name] and _is_array(features[name])
        }
        self._excerpter, self._tables = Excerpter(self._step_sizes, self._arrays), Tables(files)
        self._decoders: dict[tuple[tuple[str, ...], ...], Decoder] = {}

    def _stored(self, names: Sequence[str]) -> list[str]:
        shapes = [shape for name in names if isinstance(shape := self._features[name].shape, str)]
        return list(dict.fromkeys([*names, *shapes]))

    def read(self, source: FileSource, ids: np.ndarray, names: Sequence[str], cut: Cut) -> Columns:
        if source.sampled is None:
            if found := source.placing(ids, lambda: self._by_table(source, ids, names, cut)):
                return found
        parts = [
            source.placing(ids[where], functools.partial(self._whole, source, ids[where], names, cut.of(where)))
            for where in source.spans(len(ids))
        ]
        return joined(parts)

    def _by_table(self, source: FileSource, ids: np.ndarray, names: Sequence[str], cut: Cut) -> Columns | None:
        index = source.index
        files, firsts, _ = index.ranges(ids)

        def gather(starts: np.ndarray, sizes: np.ndarray) -> Blobs:
            starts = starts + firsts[:, None] + framing.HEADER
            return index.reader.gather(files.repeat(starts.shape[1]), starts.ravel(), sizes.ravel())

        tables = self._tables.of(files, functools.partial(self._table, source))
        found = self._excerpter.from_tables(tables, index.firsts[files + 1] - ids, self._stored(names), cut, gather)
        return None if found is None else self._decode(found, names, cut)

    def _whole(self, source: FileSource, ids: np.ndarray, names: Sequence[str], cut: Cut) -> Columns:
        payloads = framing.gather_payloads(source.index, ids)[1]
        return self._decode(self._excerpter.from_payloads(payloads, self._stored(names), cut), names, cut)

    def _decode(self, excerpts: Excerpts, names: Sequence[str], cut: Cut) -> Columns:
        columns = {}
        for name, data in excerpts.arrays.items():
            values = tensor_proto.from_raw(data, (feature := self._features[name]).dtype)
            columns[name] = Column(values.reshape(-1, *feature.shape[1:]), (offsets_of(cut.span(name)[1]),))
        if rest := [name for name in names if name not in columns]:
            columns.update(self._parse(excerpts, rest, cut))
        return {name: columns[name] for name in names}

    def _parse(self, excerpts: Excerpts, names: Sequence[str], cut: Cut) -> Columns:
        key = tuple(names), excerpts.done
        if key not in self._decoders:
            shorter = {n: replace(f, shape=(None, *f.shape[1:])) for n, f in self._features.items() if n in key[1]}
            self._decoders[key] = Decoder({**self._features, **shorter}, names)
        columns = self._decoders[key](excerpts.payloads)
        for name in excerpts.done:
            if self._features[name].encoding and (wrong := columns[name].lengths() != cut.span(name)[1]).any():
                raise RowError(wrong.argmax(), f"has a step that does not fit shape {self._features[name].shape}", name)
        return cut.among(set(names).difference(excerpts.done)).apply(columns)

    def _table(self, source: FileSource, file: int) -> np.ndarray:
        index = source.index

        def measure(where: slice) -> tuple[np.ndarray, np.ndarray]:
            ids = np.arange(where.start, where.stop) + index.firsts[file]
            return source.placing(ids, lambda: self._excerpter.measure(framing.gather_payloads(index, ids)[1]))

        def build() -> tuple[None, Any]:
            return None, {"table": self._excerpter.table(map(measure, source.spans(int(index.counts[file]))))}

        path = cache.entry("steps", _TABLE_VERSION, source.index_key, index.files[file], self._step_sizes, self._arrays)
        return cache.arrays(path, build).arrays["table"]


def _is_array(feature: Feature) -> bool:
    """Whether its steps are equally many bytes, which can be taken as they lie."""
    if feature.encoding not in ("raw", "tensor") or feature.is_text or feature.is_irregular or feature.is_ragged:
        return False
    return all(feature.shape[1:]) and not feature.optional and feature.default is None
