"""A split of a TFDS directory as a source."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from ..._native.search import placed
from ..._support.lazy import lazy
from ...columns.column import Columns
from ...errors import Place, RowError, SchemaError, nearest
from ...features import Feature, FeatureSpec, Request
from ...plan.order import Layout
from ...sources.base import Derived, IndexPath, Source, digest
from ...sources.reading import Ask, Staged
from ...storage.paths import DataFile
from .fields import Field, field_for
from .finding import find_info, find_shards
from .metadata import read_json, read_text, understanding
from .schema import Leaf, leaves
from .shards import ArrayRecordShards, Shards, TFRecordShards
from .splits import choose, read_splits

_MOST_SKIPPED = 1000  # A preview holds the records before its own in memory too.
_MOST_CLASSES = 1 << 24


class TFDSSource(Derived):
    """The parent has whole shards as they are stored, and `spans` has the start and stop of those wanted in each."""

    format, is_self_describing = "TFDS", True

    def __init__(
        self, shards: Shards, spans: np.ndarray, fields: dict[str, Field], schema: dict[str, Leaf], info: DataFile
    ) -> None:
        super().__init__(shards)
        self._declared, self._fields, self._schema, self._info_file = spans, fields, schema, info

    @classmethod
    def open(
        cls,
        directory: str | os.PathLike[str],
        split: str = "train",
        features: FeatureSpec = None,
        decode_images: bool = False,
        *,
        skip_damaged: int = 0,
        index: IndexPath | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> TFDSSource:
        request, info = Request.parse(features), find_info(os.fsdecode(directory), storage_options)
        content = read_json(info)
        choose(read_splits(content, info), split)  # A mistyped split is the likeliest fault, so it is named first.
        try:
            described = info.sibling("features.json")
        except FileNotFoundError:
            cause = f"{os.path.dirname(info.path)!r} has no features.json, which TFDS writes from version 4 on"
            raise FileNotFoundError(f"{cause}; read its shards with TFRecordDataset") from None
        nodes = read_json(described)
        with understanding(described):
            schema = {leaf.name: leaf for leaf in leaves(nodes)}
            fields = {name: _field(name, schema, request, decode_images, described) for name in request.names(schema)}
        if not fields:
            raise SchemaError("the dataset has no features", Place(described.path))

        stored_as, chosen, files = find_shards(info, content, split)
        stored = {key: feature for field in fields.values() for key, feature in field.stored.items()}
        declared = {key for name, field in fields.items() if name in schema for key in field.stored}
        sequences = {
            name for name, field in fields.items() if name in schema and schema[name].lengths and schema[name].encoding
        }
        kind = TFRecordShards if stored_as == "tfrecord" else ArrayRecordShards
        shards = kind(files, [shard.records for shard in chosen], stored, declared, sequences, skip_damaged)
        shards.indexed_at(index, storage_options)
        spans = np.array([(shard.start, shard.stop) for shard in chosen], np.int64).reshape(-1, 2)
        return cls(shards, spans, fields, schema, info)

    @lazy
    def features(self) -> dict[str, Feature]:
        return {name: field.feature for name, field in self._fields.items()}

    @lazy
    def info(self) -> dict[str, Any]:
        return read_json(self._info_file)

    @lazy
    def class_names(self) -> dict[str, list[str]]:
        found = {}
        for name, leaf in self._schema.items():
            if leaf.classes is not None:
                try:
                    lines = read_text(self._info_file.sibling(f"{leaf.labels}.labels.txt")).split("\n")
                except FileNotFoundError:
                    if leaf.classes > _MOST_CLASSES:
                        raise SchemaError(f"has over {_MOST_CLASSES} classes, and no names", feature=name) from None
                    lines = list(map(str, range(leaf.classes)))
                found[name] = [line.strip() for line in lines if line.strip()]
                if leaf.classes not in (0, len(found[name])):
                    cause = f"has {leaf.classes} classes, but {leaf.labels}.labels.txt names {len(found[name])}"
                    raise SchemaError(cause, Place(os.path.dirname(self._info_file.path)), name)
        return found

    @property
    def _shards(self) -> Shards:
        return cast(Shards, self.parent)

    @lazy
    def _spans(self) -> np.ndarray:
        """Among the records that the parent has, which are fewer in a preview or after damage."""
        if self.is_stream:
            return np.column_stack([np.zeros_like(self.parent.layout.counts), self.parent.layout.counts])
        return self._shards.intact_before(self._declared)

    @lazy
    def layout(self) -> Layout:
        return self.parent.layout.with_counts(self._spans[:, 1] - self._spans[:, 0])

    @property
    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint, self._declared)

    @lazy
    def _shifts(self) -> np.ndarray | None:
        """What to add to the number of a record in each shard, unless it is nothing."""
        shifts = self.parent.layout.firsts[:-1] + self._spans[:, 0] - self.layout.firsts[:-1]
        return shifts if shifts.any() else None

    def streamed(self) -> Source:
        """A split that takes only part of a shard is read by its counts, as without `stream`."""
        is_whole = not self._declared[:, 0].any() and (self._declared[:, 1] == self._shards.counts).all()
        return super().streamed() if is_whole else self

    def parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._shifts is None else ids + self._shifts[placed(self.layout.firsts, ids)[0]]

    def reading_as(self, name: str, feature: Feature) -> TFDSSource | None:
        if not self._fields[name].is_plain:
            return None
        fields = {**self._fields, name: Field(Leaf(name), feature)}
        return self.remade(parents=(self._shards.reading_as(name, feature),), _fields=fields)

    def stage(self, ask: Ask) -> Staged:
        return self.staged_with(self._read, ask)

    def _read(self, ask: Ask) -> Columns:
        ids, names, cut = ask.ids, ask.names, ask.cut
        fields, own = [self._fields[name] for name in (self._fields if names is None else names)], self.parent_ids(ids)
        plain = cut and cut.among([name for name in cut.names if self._fields[name].is_plain])
        columns = self.parent.answer(Ask(own, own, [key for field in fields for key in field.stored], plain))
        try:
            return {field.name: field.make(columns, cut) for field in fields}
        except RowError as error:
            raise error.at(self.place(int(ids[error.row]))) from None

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        if name not in self._fields or not self._fields[name].is_plain:
            return super().lengths_of(name, ids)
        return self.parent.lengths_of(name, self.parent_ids(ids))

    def stored_numbers(self, name: str, ids: np.ndarray) -> np.ndarray | None:
        return self.parent.stored_numbers(name, self.parent_ids(ids)) if self._fields[name].is_plain else None

    def parent_count(self, count: int) -> int | None:
        """Only for records that the first shard is sure to have."""
        starts, stops = self._declared.T
        first, stop = self._declared[0].tolist() if len(starts) else (0, 0)
        needed = first + min(count, int((stops - starts).sum()))
        if self.is_stream:
            return needed
        at_risk = self._shards.skip_damaged if (stops - starts < self._shards.counts).any() else 0
        return needed if first <= _MOST_SKIPPED and first < needed <= stop - at_risk else None


def _field(name: str, schema: dict[str, Leaf], request: Request, decode_images: bool, file: DataFile) -> Field:
    given = request.named.get(name)
    if name in schema:
        return field_for(schema[name], given, decode_images)
    if given:  # Records may hold more than features.json tells of.
        return Field(Leaf(name), given)
    raise SchemaError(f"the dataset has no such feature; {nearest(name, schema)}", Place(file.path), name)
