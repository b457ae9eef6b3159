"""From the features of an Example to the features of a TFDS record."""

from __future__ import annotations

import math
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from ...columns.blobs import Blobs
from ...columns.column import Column, Columns, objects, offsets_of, outer_row
from ...columns.conform import conform
from ...columns.cuts import Cut
from ...errors import RowError, SchemaError
from ...features import Feature, inferred
from .schema import Leaf

_MOST_EMPTY_ROWS = 1 << 20


class _WholeArray(Feature):
    """Raw bytes whose shape TFDS stores beside them, so that they are one array however many axes vary."""

    is_shaped_by_steps = False
    __hash__ = Feature.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Feature) and astuple(self) == astuple(other)


class Field:
    """A leaf that is one stored feature, as most are."""

    def __init__(self, leaf: Leaf, feature: Feature | None = None) -> None:
        self.name = leaf.name
        self.feature = feature or _feature(leaf, (*leaf.lengths, *leaf.shape))
        self.stored = {self.name: self.feature}
        """What the decoder is asked for."""
        self.is_plain = True
        """Whether the steps of the feature are those of the stored feature of the same name."""
        # An Example has no uint64, nor a PNG float32, so TFDS stores their bits.
        self._bits = None
        if leaf.dtype == self.feature.dtype == ("float32" if leaf.encoding == "image" else "uint64"):
            if leaf.encoding == "image":
                self.stored[self.name] = replace(self.feature, dtype="uint8", shape=(*self.feature.shape[:-1], 4))
                self._bits = self.feature.numpy_dtype
            elif not leaf.encoding:
                self.stored[self.name], self._bits = replace(self.feature, dtype="int64"), self.feature.numpy_dtype

    def make(self, columns: Columns, cut: Cut | None) -> Column:
        """The column, from the stored ones. A plain field's have been cut already. Raises `RowError`."""
        column = columns[self.name]
        if self._bits is None:
            return column
        if column.values.dtype == object:
            return replace(column, values=objects([array.view(self._bits) for array in column.values]))
        return replace(column, values=column.values.view(self._bits))


class _Converted(Field):
    """An encoded tensor, as another dtype or shape."""

    def __init__(self, leaf: Leaf, given: Feature) -> None:
        super().__init__(leaf)
        self.feature, self.is_plain = replace(given, encoding=None), False

    def make(self, columns: Columns, cut: Cut | None) -> Column:
        return _cut(conform(columns[self.name].flattened(), self.feature, self.name), self.name, cut)


class _Shaped(Field):
    """A tensor with several axes that vary, whose shape is stored beside it."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.stored = {f"{self.name}/value": replace(self.feature, shape=f"{self.name}/shape")}
        self.is_plain = False

    def make(self, columns: Columns, cut: Cut | None) -> Column:
        column, shape = columns[f"{self.name}/value"], self.feature.shape
        for row, array in enumerate(column.values):
            if column.present is not None and not column.present[row]:
                column.values[row] = array.reshape([n or 0 for n in shape])
            else:
                _check_shape(row, array, shape, self.name)
        return _cut(column, self.name, cut)


class _Nested(Field):
    """Sequences of sequences, or of tensors that vary. Every axis up to the last that varies becomes a level."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf, self._item = leaf, Field(leaf._replace(lengths=()))
        axes = (*leaf.lengths, *leaf.shape)
        self._depth = max((axis + 1 for axis, n in enumerate(axes) if n is None), default=0)
        super().__init__(Leaf(leaf.name), Feature(leaf.dtype, (None,) * self._depth + axes[self._depth :]))
        self.is_plain, self._has_shapes = False, _stores_shape(leaf)

        stem = f"{self.name}/value" if self._has_shapes else self.name
        suffix = "/ragged_flat_values" if len(leaf.lengths) > 1 else ""
        self._values, self._shapes = stem + suffix, f"{self.name}/shape{suffix}"
        self._rows = [f"{stem}/ragged_row_lengths_{level}" for level in range(len(leaf.lengths) - 1)]
        item = Feature("bytes") if leaf.encoding else self._item.stored[self.name]
        self.stored = {self._values: replace(item, shape=(None, *item.shape))}
        self.stored.update(dict.fromkeys(self._rows, Feature("int64", (None,))))
        if self._has_shapes:
            self.stored[self._shapes] = Feature("int64", (None, len(leaf.shape)))

    def make(self, columns: Columns, cut: Cut | None) -> Column:
        flat = columns[self._values]
        shapes = columns[self._shapes] if self._has_shapes else flat
        self._check(np.diff(shapes.offsets[0]) != np.diff(flat.offsets[0]), "does not have a shape for each value")
        numbers = _cut(Column(np.arange(len(flat.values)), self._levels(columns)), self.name, cut)
        try:
            items = self._items(flat.values[numbers.values], shapes.values[numbers.values])
        except RowError as error:
            raise RowError(outer_row(numbers.offsets, error.row), error.cause, self.name, error.kind) from None
        values, levels = items.values, [*numbers.offsets, *items.offsets]
        while len(levels) > max(self._depth, bool(cut and self.name in cut.names)):
            size = self._leaf.lengths[len(levels) - 1]
            if (wrong := np.diff(level := levels.pop()) != size).any():
                raise RowError(outer_row(levels, wrong.argmax()), f"has a sequence without its {size} items", self.name)
            values = values.reshape(len(level) - 1, size, *values.shape[1:])
        return Column(values, tuple(levels))

    def _levels(self, columns: Columns) -> tuple[np.ndarray, ...]:
        levels, inner = [], columns[self._values].offsets[0]
        for key in reversed(self._rows):
            sizes, bounds = columns[key].values, columns[key].offsets[0]
            levels.append(offsets_of(np.where(sizes < 0, inner[-1] + 1, sizes.clip(max=inner[-1] + 1))))
            self._check(levels[-1][bounds[1:]] != inner[1:], f"does not have as many items as {key!r} adds up to")
            inner = bounds
        return inner, *reversed(levels)

    def _check(self, wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            raise RowError(wrong.argmax(), cause, self.name)

    def _items(self, values: np.ndarray, shapes: np.ndarray) -> Column:
        """A row for each item."""
        column, feature = Column(values), self._item.stored[self.name]
        if self._leaf.encoding:
            encoded = Column(Blobs.of(values.tolist()), (np.arange(len(values) + 1),))
            feature = replace(feature, shape=self._shapes) if self._has_shapes else feature
            column = conform(encoded, feature, self.name, Column(shapes) if self._has_shapes else None)
        column = self._item.make({self.name: column}, None)
        return self._as_levels(column.values) if feature.is_irregular else column

    def _as_levels(self, arrays: Any) -> Column:
        shape, depth = self._leaf.shape, self._depth - len(self._leaf.lengths)
        for row, array in enumerate(arrays):
            _check_shape(row, array, shape, self.name)
        sizes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), len(shape))
        levels = tuple(offsets_of(sizes[:, axis].repeat(sizes[:, :axis].prod(axis=1))) for axis in range(depth))
        values = np.concatenate([*arrays, np.empty(0, self.feature.numpy_dtype)], axis=None)
        return Column(values.reshape(levels[-1][-1], *self.feature.shape[self._depth :]), levels)


def field_for(leaf: Leaf, given: Feature | None, decode_images: bool) -> Field:
    """How to read a leaf, as `features.json` has it unless a `Feature` is given."""
    if leaf.encoding == "image":
        if given and given.encoding == "image":
            leaf = leaf._replace(shape=given.shape[-3:], resize=given.resize)
            return _native(leaf if leaf.dtype == "float32" else leaf._replace(dtype=given.dtype), given)
        if given.is_text if given else not decode_images:
            leaf = leaf._replace(dtype="bytes", shape=(), encoding=None)
    is_flat = len(leaf.lengths) < 2 and not _stores_shape(leaf)
    if given and (leaf.unreadable or (is_flat and (given.is_text or not leaf.encoding))):
        return Field(leaf, given)
    if leaf.unreadable:
        cause = f"{leaf.unreadable}; leave it out of `features`, or give a Feature that says how it is stored"
        raise SchemaError(cause, feature=leaf.name)
    native = _native(leaf._replace(dtype=given.dtype) if given and not leaf.encoding else leaf, given=None)
    if given is None or replace(native.feature, encoding=given.encoding) == given or native.feature == given:
        return native
    if native.is_plain and not (native.feature.is_irregular or given.is_irregular or given.is_ragged):
        return _Converted(leaf, given)
    raise _cannot_give(native, given)


def _native(leaf: Leaf, given: Feature | None) -> Field:
    varies = None in leaf.shape and leaf.encoding != "image"
    if len(leaf.lengths) > 1 or (leaf.lengths and varies):
        found: Field = _Nested(leaf)
    else:
        found = _Shaped(leaf) if _stores_shape(leaf) else Field(leaf)
    if given and given.dtype != leaf.dtype:
        raise _cannot_give(found, given)
    return found


def _cannot_give(native: Field, given: Feature) -> SchemaError:
    return SchemaError(f"is stored as {native.feature} and cannot be read as {given}; use a map", feature=native.name)


def _feature(leaf: Leaf, shape: Any) -> Feature:
    kind = _WholeArray if _stores_shape(leaf) else Feature
    return inferred(kind(leaf.dtype, shape, encoding=leaf.encoding, optional=leaf.optional, resize=leaf.resize))


def _stores_shape(leaf: Leaf) -> bool:
    return leaf.encoding in ("raw", "zlib") and leaf.shape.count(None) > 1


def _cut(column: Column, name: str, cut: Cut | None) -> Column:
    return cut.apply({name: column})[name] if cut else column


def _check_shape(row: int, array: np.ndarray, shape: Any, name: str) -> None:
    fits = array.ndim == len(shape) and all(wanted in (None, n) for wanted, n in zip(shape, array.shape))
    if not fits or (not array.size and math.prod(filter(None, array.shape)) > _MOST_EMPTY_ROWS):
        raise RowError(row, f"has shape {array.shape}, but {shape} is expected", name)
