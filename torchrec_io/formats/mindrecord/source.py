"""MindRecord sets as a source."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._support.lazy import lazy
from ...columns.column import Column, Columns
from ...columns.conform import conform
from ...errors import CorruptRecordError, Place, RowError, SchemaError, unknown_feature
from ...features import Feature, FeatureSpec, Request
from ...plan.order import Layout
from ...sources.base import Fetcher, Origin, Source, digest
from ...sources.combined import Concatenated
from ...sources.reading import Names
from ...storage import cache
from ...storage.gather import FileSet
from ...storage.index import is_at_hand
from ...storage.paths import Files
from .decode import BlobDecoder, RawDecoder
from .index import BLOB, RAW, Pages, Requests, RowIndex
from .shards import Shard, find_shards
from .storing import Stored, as_declared, from_desc

_SAMPLED_ROWS, _SAMPLED_BYTES = 64, 4096


class _Decoders(NamedTuple):
    raw: RawDecoder
    blob: BlobDecoder
    kinds: list[int]


class MindRecordSource(Origin):
    """With `declared`, features are the schema's fields even where a converter left a recipe for richer ones."""

    format, is_self_describing = "MindRecord", True

    def __init__(
        self, shards: Sequence[Shard], request: Request, declared: bool = False, partial: bool = False
    ) -> None:
        super().__init__()
        self.shards, self.request = list(shards), request
        self.files = [shard.file for shard in shards]
        self._declared, self._partial = declared, partial

    @classmethod
    def open(cls, files: Files, features: FeatureSpec = None, storage_options: Any = None) -> Source:
        """Sets whose numbers are of different types are decoded apart, and each is cast to the `Feature` given."""
        request = Request.parse(features)
        shards = find_shards(files, storage_options, [name for name, given in request.named.items() if given])
        parts = [cls(list(run), request) for _, run in itertools.groupby(shards, lambda shard: shard.header.schema)]
        return Concatenated(*parts) if parts[1:] else parts[0]

    @lazy
    def _pages(self) -> Pages:
        return Pages(self.shards, self._partial)

    @lazy
    def _index(self) -> RowIndex:
        return RowIndex(self._pages)

    @lazy
    def layout(self) -> Layout:
        return Layout(np.diff(self._pages.shard_firsts), self._pages.sizes, self._pages.is_remote)

    @lazy
    def fingerprint(self) -> str:
        """From the schema, the size of every page and the start of some records."""
        ids = np.unique(np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_ROWS)).astype(np.int64))
        files, starts, sizes = self._index.all_ranges(ids)
        reader = self._index.reader if is_at_hand(self.files) else Requests(self.files)
        sample, _ = reader.gather(files, starts, np.minimum(sizes, _SAMPLED_BYTES)).join()
        return digest(self.shards[0].header.schema, [shard.header.groups for shard in self.shards], sample)

    @lazy
    def _stored(self) -> dict[str, Stored]:
        schema = self.shards[0].header.schema
        if self._declared:
            return as_declared(schema)
        found: dict[str, dict[str, Stored]] = {}
        for file, header in self.shards:
            try:
                found[header.desc] = found.get(header.desc) or from_desc(header.desc, schema)
            except ValueError as error:
                cause = f"the description of the features in the header is damaged ({error})"
                raise CorruptRecordError(cause, Place(file.path)) from None
            if found[header.desc] != found[self.shards[0].header.desc]:
                cause = f"it was converted from other features than {self.files[0].path!r} was"
                raise SchemaError(cause, Place(file.path))
        return found[self.shards[0].header.desc]

    @lazy
    def features(self) -> dict[str, Feature]:
        features = {}
        for name in self.request.names(self._stored):
            given, stored = self.request.named.get(name), self._stored.get(name)
            feature = features[name] = given or (stored.feature if stored else Feature("int64"))
            if not stored and feature.default is None and not feature.optional:
                raise unknown_feature(name, self._stored, Place(self.files[0].path))
            if isinstance(feature.shape, str) and feature.shape not in self.shards[0].header.schema:
                raise unknown_feature(feature.shape, self._stored, Place(self.files[0].path))
        return features

    @lazy
    def _decoders(self) -> dict[tuple[str, ...], _Decoders]:
        return {}

    @lazy
    def _packed(self) -> np.ndarray:
        return np.array([shard.header.packs_integers for shard in self.shards], np.uint8)

    def _decoders_for(self, chosen: Names) -> _Decoders:
        names = tuple(self.features if chosen is None else chosen)
        if names in self._decoders:
            return self._decoders[names]
        wanted = {*names, *(self.features[name].shape for name in names)}
        wanted.update(extra for name in names if name in self._stored for extra in self._stored[name].extras)
        schema = self.shards[0].header.schema
        raw, blob = RawDecoder(schema, wanted), BlobDecoder(schema, wanted)
        kinds = [RAW] * bool(raw.names) + [BLOB] * bool(blob.names)
        return self._decoders.setdefault(names, _Decoders(raw, blob, kinds))

    def load(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        raw, blob, kinds = self._decoders_for(names)
        fields: Columns = {}
        kind = RAW
        try:
            shards, records = self._index.gather(ids, kinds or [RAW])
            for kind, found in zip(kinds, records):
                fields.update(raw(found) if kind == RAW else blob(found, self._packed[shards]))
            return {name: self._column(name, fields, len(ids)) for name in names}
        except RowError as error:
            if field := self.shards[0].header.schema.get(error.feature or ""):
                kind = BLOB if field.is_blob else RAW
            raise error.at(self._index.place(int(ids[error.row]), kind)) from None

    def _column(self, name: str, fields: Columns, count: int) -> Column:
        if stored := self._stored.get(name):
            return stored.join(name, fields, self.features[name])
        return conform(Column(np.empty(0), (np.zeros(count + 1, np.int64),)), self.features[name], name)

    def place(self, record: int) -> Place:
        has_blobs = any(field.is_blob for field in self.shards[0].header.schema.values())
        return self._index.place(record, BLOB if has_blobs else RAW)

    def save_index(self) -> list[str]:
        return self._pages.save()

    @property
    def fetcher(self) -> Fetcher:
        return self

    def prefetch(self, ids: np.ndarray) -> None:
        if isinstance(reader := self._index.reader, FileSet) and (kinds := self._decoders_for(None).kinds):
            reader.prefetch(ids, lambda some: self._index.all_ranges(some, kinds))

    def end_lap(self, last: bool) -> None:
        if "_index" in vars(self) and isinstance(reader := self._index.reader, FileSet):
            reader.end_lap(last)

    def preview(self, count: int) -> Source:
        """Unless the index is there or quick to build, just the row groups that hold the first `count` rows."""
        if self._partial or (is_at_hand(self.files) and ("_index" in vars(self) or self._pages.is_quick_to_index)):
            return self
        groups = int(self._pages.firsts.searchsorted(max(count, 1)))
        shards = []
        for file, header in self.shards:
            shards.append(Shard(file, replace(header, groups=header.groups[:groups])))
            if (groups := groups - len(header.groups)) <= 0:
                break
        return MindRecordSource(shards, self.request, self._declared, partial=True)

    def scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        """Kept in the cache beside the index, so they are scanned once for all runs."""
        scan = super().scan_lengths
        if self._partial:
            return scan(name)
        path = cache.entry("lengths", "mindrecord", self.files, name, self.features.get(name))
        return iter([cache.arrays(path, lambda: (None, {"n": scan(name)})).arrays["n"]])
