"""MindRecord sets as a source."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..._support.lazy import lazy
from ..._support.machine import usable_cores
from ..._support.threads import in_threads
from ...columns.column import Column, Columns
from ...columns.conform import conform
from ...errors import CorruptRecordError, Place, RecordError, RowError, SchemaError, unknown_feature
from ...features import Feature, FeatureSpec, Request
from ...plan.order import Access, Layout
from ...sources.base import IndexPath, Source, digest
from ...sources.combined import Concatenated
from ...storage.index import FileScan, is_at_hand
from ...storage.paths import DataFile, Files
from ..files import FileSource
from .decode import BlobDecoder, RawDecoder
from .index import BLOB, RAW, Pages
from .shards import Shard, find_shards
from .storing import Stored, as_declared, from_desc

_INDEX_VERSION = 2
_SAMPLED_ROWS, _SAMPLED_BYTES = 64, 4096


class _Decoders(NamedTuple):
    raw: RawDecoder
    blob: BlobDecoder
    parts: list[int]


class MindRecordSource(FileSource):
    """With `declared`, features are the schema's fields even where a converter left a recipe for richer ones."""

    format, is_self_describing = "MindRecord", True
    seeks, width = True, 2

    def __init__(self, shards: Sequence[Shard], request: Request, declared: bool = False) -> None:
        super().__init__([shard.file for shard in shards])
        self._headers, self._schema = dict(shards), shards[0].header.schema
        self.request, self._declared = request, declared

    @classmethod
    def open(
        cls,
        files: Files,
        features: FeatureSpec = None,
        *,
        skip_damaged: int = 0,
        index: IndexPath | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> Source:
        """Sets whose numbers are of different types are decoded apart, and each is cast to the `Feature` given."""
        request = Request.parse(features)
        shards = find_shards(files, storage_options, [name for name, given in request.named.items() if given])
        alike = itertools.groupby(shards, lambda shard: shard.header.schema)
        sets = [cls(list(run), request).skipping(skip_damaged).indexed_at(index, storage_options) for _, run in alike]
        return Concatenated(*sets) if sets[1:] else sets[0]

    @lazy
    def shards(self) -> list[Shard]:
        return [Shard(file, self._headers[file]) for file in self.files]

    @property
    def index_key(self) -> object:
        return "mindrecord", _INDEX_VERSION, self.skip_damaged

    @property
    def parts(self) -> Sequence[int]:
        return self._decoders_for(tuple(self.features)).parts

    @lazy
    def _sizes(self) -> list[int]:
        """Without the header and the unused ends of pages."""
        return [sum(header.used().values()) for _, header in self.shards]

    @property
    def used_bytes(self) -> int:
        return sum(self._sizes)

    def accepts_saved(self, file: DataFile, saved: str) -> bool:
        return saved.startswith(digest(self._headers[file].groups))

    def compression(self, file: DataFile) -> None:
        return None

    def scan(self, file: DataFile, stream: BinaryIO, most: int | None) -> FileScan:
        header, damaged, lost = self._headers[file], list[Any](), 0
        pages, groups = Pages(Shard(file, header), stream), range(len(header.groups))

        def leave_out(error: RecordError, rows: int) -> None:
            nonlocal lost
            self.check_damage(lost := lost + rows, error)
            damaged.append([str(error), rows, error.record])

        runs: Iterable[np.ndarray] = pages.intact_runs(leave_out) if self.skip_damaged else map(pages.walk, groups)
        if most is None and not (self.skip_damaged or file.is_remote):
            runs = in_threads(pages.walk, groups, min(usable_cores(), 16) // len(self.files))
        offsets, counts, count = [np.empty((0, 2), np.int64)], [], 0
        for run in runs:
            offsets.append(run)
            counts.append(len(run) - 1)
            if most is not None and (count := count + counts[-1]) >= most:
                break
        found = digest(header.groups) + "".join(f"-{record}+{rows}" for _, rows, record in damaged)
        return FileScan(np.concatenate(offsets), found, {"damaged": [fault[:2] for fault in damaged]}, counts)

    @lazy
    def layout(self) -> Layout:
        """The headers tell it, unless only some of the rows are indexed."""
        rows = [header.rows for _, header in self.shards]
        counts = self.index.counts.tolist() if self.damaged or self.sampled is not None else rows
        sizes = [size * count // whole if whole else size for size, count, whole in zip(self._sizes, counts, rows)]
        access = Access.IN_RANGES if any(file.is_remote for file in self.files) else Access.IN_PLACE
        return Layout(np.array(counts, np.int64), np.array(sizes, np.int64), access)

    @lazy
    def fingerprint(self) -> str:
        """From the schema, the size of every page, the start of some records and the rows left out."""
        ids = np.unique(np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_ROWS)).astype(np.int64))
        files, starts, sizes = self.index.ranges(ids, [RAW, BLOB])
        read = self.index.reader.gather if is_at_hand(self.files) else self.index.reader.request
        sample, _ = read(files, starts, np.minimum(sizes, _SAMPLED_BYTES)).join()
        left_out = [self.index.fingerprint] if self.damaged else []
        return digest(self._schema, [header.groups for _, header in self.shards], sample, *left_out)

    @lazy
    def _stored(self) -> dict[str, Stored]:
        if self._declared:
            return as_declared(self._schema)
        found: dict[str, dict[str, Stored]] = {}
        for file, header in self.shards:
            try:
                found[header.desc] = found.get(header.desc) or from_desc(header.desc, self._schema)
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
            if isinstance(feature.shape, str) and feature.shape not in self._schema:
                raise unknown_feature(feature.shape, self._stored, Place(self.files[0].path))
        return features

    @lazy
    def _decoders(self) -> dict[tuple[str, ...], _Decoders]:
        return {}

    @lazy
    def _packed(self) -> np.ndarray:
        return np.array([shard.header.packs_integers for shard in self.shards], np.uint8)

    def _decoders_for(self, names: tuple[str, ...]) -> _Decoders:
        if names in self._decoders:
            return self._decoders[names]
        wanted = {*names, *(self.features[name].shape for name in names)}
        wanted.update(extra for name in names if name in self._stored for extra in self._stored[name].extras)
        raw, blob = RawDecoder(self._schema, wanted), BlobDecoder(self._schema, wanted)
        parts = [RAW] * bool(raw.names) + [BLOB] * bool(blob.names)
        return self._decoders.setdefault(names, _Decoders(raw, blob, parts))

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        """A fault is placed here, at the part of the row that has it."""
        raw, blob, parts = self._decoders_for(tuple(names))
        fields: Columns = {}
        count, part = len(ids), RAW
        shards, starts, sizes = self.index.ranges(ids, parts or [RAW])
        records = self.index.reader.gather(shards, starts, sizes)
        try:
            for i, part in enumerate(parts):
                own = records[i * count : (i + 1) * count]
                fields.update(raw(own) if part == RAW else blob(own, self._packed[shards[:count]]))
            return {name: self._column(name, fields, count) for name in names}
        except RowError as error:
            if field := self._schema.get(error.feature or ""):
                part = BLOB if field.is_blob else RAW
            raise error.at(self.index.place(int(ids[error.row]), part)) from None

    def _column(self, name: str, fields: Columns, count: int) -> Column:
        if stored := self._stored.get(name):
            return stored.join(name, fields, self.features[name])
        return conform(Column(np.empty(0), (np.zeros(count + 1, np.int64),)), self.features[name], name)

    def place(self, record: int) -> Place:
        return self.index.place(record, BLOB if any(field.is_blob for field in self._schema.values()) else RAW)
