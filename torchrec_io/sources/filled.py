"""Sources of unlike schemas, each filled out to the schema that covers them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._support.lazy import lazy
from ..columns.column import Column, Columns, objects, side_name
from ..columns.typed import typed
from ..errors import SchemaError
from ..features import Feature
from .base import Derived, Source
from .combined import Concatenated
from .maps import named
from .reading import Ask, Staged


def concatenated_with_fill(*sources: Source) -> Concatenated:
    union = _Union(sources)
    return Concatenated(*(Filled(source, union) for source in sources))


class _Union:
    """The schema that covers some sources."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources

    @lazy
    def _known(self) -> list[Source]:
        return [source for source in self._sources if len(source)] or [self._sources[0]]

    @lazy
    def loose(self) -> set[str]:
        return {name for source in self._known for name in source.features if "loose" in source.trace(name)}

    @lazy
    def _found(self) -> dict[str, list[Feature]]:
        names = dict.fromkeys(name for source in self._known for name in source.features)
        return {name: [source.features[name] for source in self._known if name in source.features] for name in names}

    @lazy
    def widths(self) -> dict[str, str]:
        """The keys that tell a record's own width, each with the feature that is padded."""
        found = {name: {_width(own) for own in each} for name, each in self._found.items() if name not in self.loose}
        padded = [name for name, widths in found.items() if len(widths) > 1 and None not in widths]
        return {side_name(name, "width", self._found): name for name in padded}

    @lazy
    def features(self) -> dict[str, Feature]:
        features = {}
        for name, each in self._found.items():
            features[name] = feature = each[0] if name in self.loose else _covering(each, name)
            if len(each) < len(self._known) or any(own.optional for own in each):
                # A NaN would get through a mask that multiplies.
                is_zero = feature.is_fixed and not feature.is_text and feature.numpy_dtype.kind in "fc"
                default = 0 if is_zero else -1 if feature.shape == () and feature.numpy_dtype.kind == "i" else None
                default = default if feature.default is None else feature.default
                features[name] = replace(feature, optional=True, default=default)
        return {**features, **dict.fromkeys(self.widths, Feature("int64"))}


def _width(feature: Feature) -> int | None:
    return None if isinstance(feature.shape, str) or not feature.shape else feature.shape[-1]


def _covering(each: Sequence[Feature], name: str) -> Feature:
    """It has the widest dtype and last axis, and lets other axes vary if they differ."""
    first = each[0]
    if all(own.dtype == first.dtype and own.shape == first.shape for own in each):
        return first
    forms = {(own.dtype if own.is_text else own.numpy_dtype.kind, len(own.shape)) for own in each}
    is_named = any(isinstance(own.shape, str) for own in each)
    if len(forms) > 1 or is_named:
        cause = f"the datasets have {' and '.join(dict.fromkeys(map(repr, each)))}, which padding cannot make alike"
        raise SchemaError(f"{cause}; give them the same `features`, or rename one", feature=name)
    dtype = first.dtype if len({own.dtype for own in each}) == 1 else np.result_type(*(own.numpy_dtype for own in each))
    axes = list(zip(*(own.shape for own in each)))
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    if axes and None not in axes[-1]:
        shape[-1] = max(axes[-1])
    is_one_array = None in shape[1:] and not any(own.is_ragged for own in each)
    return Feature(dtype, shape, encoding="tensor" if is_one_array else None)


class Filled(Derived):
    """The parent's records, with the features that only other sources have, and as wide as the widest."""

    def __init__(self, parent: Source, union: _Union) -> None:
        super().__init__(parent)
        self._union = union

    @property
    def features(self) -> dict[str, Feature]:
        return self._union.features

    def preview(self, count: int) -> Source:
        return self

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        own = self.parent.features.get(name)
        is_same = own and own.shape == self.features[name].shape
        return self.parent.lengths_of(name, ids) if is_same else super().lengths_of(name, ids)

    def stage(self, ask: Ask) -> Staged:
        wanted, known = list(self.features if ask.names is None else ask.names), self.parent.features
        own = None if ask.names is None else [name for name in wanted if name in known]
        staged = None if own == [] else self.parent.stage(ask._replace(names=own, resizes=False))

        def filled(start: int, stop: int) -> Columns:
            columns, count = named(staged.columns(start, stop), "mix(fill=True)") if staged else {}, stop - start
            if strays := columns.keys() ^ (known.keys() if own is None else set(own)):
                cause = "mix(fill=True) needs the map before it to return dicts with the same keys"
                raise SchemaError(cause, self.place(int(ask.ids[start])), str(strays.pop()))
            with self.placing_rows(ask.ids[start:stop]):
                return {n: self._fitted(n, columns[n]) if n in known else self._made_up(n, count) for n in wanted}

        return Staged(filled) if self.has_maps else Staged.ready(filled(0, len(ask.ids)), len(ask.ids))

    def _made_up(self, name: str, count: int) -> Column:
        feature = self.features[name]
        if padded := self._union.widths.get(name):
            own = self.parent.features.get(padded)
            return Column(np.full(count, _width(own) if own else 0, np.int64))
        if name in self._union.loose and feature.shape and not feature.is_text:
            empties = [np.zeros([0] * len(feature.shape), feature.numpy_dtype) for _ in range(count)]
            return Column(objects(empties), (), np.zeros(count, bool), loose=True)
        if feature.is_fixed:
            values = np.tile(feature.filler, count).reshape(count, *feature.shape)
            return Column(values, (), np.zeros(count, bool))
        return typed([None] * count, feature, name)

    def _fitted(self, name: str, column: Column) -> Column:
        own, common, present = self.parent.features[name], self.features[name], column.present
        if common.optional and present is None:
            present = np.ones(len(column), bool)
        if name not in self._union.loose:
            if width := _width(common):
                extra = width - (_width(own) or width)
                column = replace(column, values=_padded(column.values, own, extra)) if extra else column
            if own.shape[:-1] != common.shape[:-1] or (_width(own) is None) != (width is None):
                column = typed(column.rows(), common, name)
            elif own.dtype != common.dtype:
                column = typed(column.rows(), common, name) if own.is_irregular else _cast(column, common)
        return replace(column, present=present)


def _cast(column: Column, feature: Feature) -> Column:
    return replace(column, values=column.values.astype(feature.numpy_dtype))


def _padded(values: np.ndarray, feature: Feature, extra: int) -> np.ndarray:
    """With so many more places at the end of the last axis."""

    def pad(array: np.ndarray) -> np.ndarray:
        blank = {"str": "", "bytes": b""}.get(feature.dtype, 0)
        return np.concatenate([array, np.full((*array.shape[:-1], extra), blank, array.dtype)], axis=-1)

    return objects(list(map(pad, values))) if feature.is_irregular else pad(values)
