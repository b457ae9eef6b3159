"""Collating records into padded batches. `Dataset.batch` runs the same code on columns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, Literal

import numpy as np
import torch

from .columns.column import WHOLE, Column, Columns, objects, offsets_of, side_name, with_presence
from .columns.padding import Padded, Padding, pad, pad_arrays, pad_each
from .columns.placed import Placed
from .errors import RowError, SchemaError, nearest
from .features import Feature

__all__ = ["PadCollate", "pad_collate"]

_ARRAYS = (np.ndarray, torch.Tensor)
_NUMBERS = (Number, np.bool_)


class PadCollate:
    """A `collate_fn` that pads what varies in length and adds the lengths.

    A variable-length `x` becomes `[B, longest, ...]` and gains `x_length`. Without `features`, every array counts as
    variable, and one of several axes gains `x_shape` too, so the keys never depend on the rows. Dicts and tuples keep
    their structure; only dicts have room for the lengths.

    Args:
        features: a dataset's `features`, to get exactly what its `batch` gives.
        pad_value: one value, or a dict of them by feature.
        side: `"right"` or `"left"`.
        multiple_of: round the padded length up to a multiple of this.
        pad_to: pad to this length (one, or a dict by feature). A longer row raises unless `truncate` is set.
        masks: add `x_mask`, which is true where `x` is not padding.
        layout: `"jagged"` gives the values end to end and `x_offsets`, `[B + 1]`, instead of padding.

    Example:
        >>> rio.PadCollate(pad_value=-1, side="left")([{"x": [1]}, {"x": [2, 3]}])["x"].tolist()
        [[-1, 1], [2, 3]]
    """

    def __init__(
        self,
        features: Mapping[str, Feature] | None = None,
        pad_value: float | Mapping[str, float] = 0,
        side: Literal["right", "left"] = "right",
        multiple_of: int = 1,
        pad_to: int | Mapping[str, int] | None = None,
        truncate: bool = False,
        masks: bool = False,
        layout: Literal["padded", "jagged"] = "padded",
    ) -> None:
        self.features = dict(features or {})
        self.padding = Padding(pad_value, side, multiple_of, pad_to, truncate, masks, layout)
        self._named = self.padding.names

    def __call__(self, records: Sequence[Any]) -> Any:
        if not len(records):
            raise ValueError("cannot collate an empty batch")
        with _rows_of_a_batch():
            return self._collate(list(records), self.features)

    def as_records(self, columns: Columns, stack: bool = False) -> dict[str, Any]:
        """What a call with the records of these columns gives, mostly without making them.

        With `stack`, arrays of a fixed shape get no length, even if `features` does not name them.
        """
        columns, batch = with_presence(columns), dict[str, Any]()
        self._check_names(columns)
        with _rows_of_a_batch():
            for name, column in columns.items():
                feature, values = self.features.get(name), column.values
                if values.dtype == object:
                    is_plain = is_stacked(column)
                elif feature:
                    is_plain = not (feature.is_text or feature.is_ragged or feature.is_irregular)
                    is_plain &= len(column.offsets) == (not feature.is_fixed)
                else:
                    is_plain = stack or values.ndim + len(column.offsets) <= 2
                    column = column.flattened() if is_plain and not stack and values.ndim == 2 else column
                if is_plain:
                    padded = self._column(column, np.array([0, len(column)]), name, feature)[0]
                else:
                    padded = self._values(column.rows(), name, feature)
                _add(batch, name, padded, columns)
        return batch

    def batches(self, columns: Columns, features: Mapping[str, Feature], edges: np.ndarray) -> list[Any]:
        """The batches that `edges` cut some columns into. Raises `RowError`."""
        spans = list(itertools.pairwise(edges.tolist()))
        if WHOLE in columns:
            return _each(columns[WHOLE].rows(), spans, lambda rows: self._collate(rows, {}))
        self._check_names(columns)
        batches: list[dict[str, Any]] = [{} for _ in spans]
        slices = list(itertools.starmap(slice, spans))

        def add(key: str, values: Iterable[Any]) -> None:
            for batch, value in zip(batches, values):
                batch[key] = value

        def add_slices(key: str, values: np.ndarray) -> None:
            add(key, map(torch.from_numpy, map(values.__getitem__, slices)))

        for name, column in columns.items():
            feature, padded = None if column.loose else features[name], []
            if not feature:
                padded = _each(column.rows(), spans, functools.partial(self._values, name=name, feature=None))
            elif feature.is_fixed and not feature.is_text and feature.dtype != "bfloat16":
                if isinstance(column, Placed) and (arrays := column.arrays_for(edges, name, self.padding)):
                    add(name, map(torch.from_numpy, arrays))
                else:
                    add_slices(name, column.values)
            elif column.offsets and spans:  # Each batch has the same keys then.
                alike = self._column(column, edges, name, feature)
                for suffix, first in alike[0].items():
                    values = map(operator.itemgetter(suffix), alike)
                    is_numbers = type(first) is np.ndarray and first.dtype.kind in "biufc"
                    key = side_name(name, suffix, columns) if suffix else name
                    add(key, map(torch.from_numpy if is_numbers else _tensor, values))
            else:
                padded = self._column(column, edges, name, feature)
            for batch, own in zip(batches, padded):
                _add(batch, name, own, columns)
            if column.present is not None:
                add_slices(side_name(name, "present", columns), column.present)
        return batches

    def _check_names(self, known: Mapping[str, Any]) -> None:
        for name in self._named:
            if name not in known:
                hint = nearest(name, map(str, known))
                raise SchemaError(f"has a padding option but is not in the batch; {hint}", feature=name)

    def _collate(self, records: list[Any], features: Mapping[str, Feature]) -> Any:
        first = records[0]
        if isinstance(first, Mapping):
            self._check_names(first)
            return self._mappings(records, features)
        if isinstance(first, list) and len({_category(item) for item in first}) > 1:
            return list(self._tuples(records))
        return _tensor(self._values(records, "", None)[""])

    def _mappings(self, records: list[Any], features: Mapping[str, Feature]) -> dict[Any, Any]:
        keys = records[0].keys()
        for row, record in enumerate(records):
            if not isinstance(record, Mapping) or record.keys() != keys:
                found = list(record) if isinstance(record, Mapping) else type(record).__name__
                raise RowError(row, f"has {found}, but the first row has the keys {list(keys)}")
        batch: dict[Any, Any] = {}
        for name in keys:
            _add(batch, name, self._values([r[name] for r in records], name, features.get(name)), keys)
        return batch

    def _tuples(self, records: list[Any]) -> tuple[Any, ...]:
        for row, record in enumerate(records):
            if len(record) != len(records[0]):
                raise RowError(row, f"has {len(record)} items, but the first row has {len(records[0])}")
        parts = [_tensor(self._values(list(part), "", None)[""]) for part in zip(*records)]
        return type(records[0])(*parts) if hasattr(records[0], "_fields") else tuple(parts)

    def _values(self, values: list[Any], name: str, feature: Feature | None) -> Padded:
        """Collate one value from each row, whatever they are."""
        first = values[0]
        if len(set(map(type, values))) > 1:
            for row, value in enumerate(values):
                if _category(value) != _category(first):
                    cause = f"is a {type(value).__name__}, but the first row has a {type(first).__name__}"
                    raise RowError(row, cause, name)
        if isinstance(first, Mapping):
            return {"": self._mappings(values, {})}
        if isinstance(first, tuple):
            return {"": self._tuples(values)}
        if _category(first) is None:
            return {"": values}

        # Open up lists, level by level, until what is left is numbers, arrays or other objects.
        offsets, leaves = [], values
        while leaves and isinstance(leaves[0], list) and all(isinstance(leaf, list) for leaf in leaves):
            offsets.append(offsets_of([len(leaf) for leaf in leaves]))
            leaves = [item for leaf in leaves for item in leaf]
        if feature and not leaves and feature.is_ragged:
            offsets += [offsets_of([])] * (feature.shape.count(None) - len(offsets))
        if (feature and feature.is_text) or (leaves and _category(leaves[0]) not in ("number", "sequence")):
            if feature and feature.is_fixed:
                return {"": values}
            return pad(Column(objects(leaves), tuple(offsets)), name, self.padding)

        model = leaves[0] if leaves and isinstance(leaves[0], torch.Tensor) else None
        if model is not None:
            leaves = [_numpy(leaf) for leaf in leaves]
        padded = self._arrays(leaves, offsets, name, feature)
        if model is not None and (model.dtype == torch.bfloat16 or model.device.type != "cpu"):
            padded[""] = _tensor(padded[""]).to(model.device, model.dtype)
        return padded

    def _arrays(self, leaves: list[Any], offsets: list[np.ndarray], name: str, feature: Feature | None) -> Padded:
        if not leaves:
            inner = [n for n in feature.shape if n is not None] if feature else []
            column = Column(np.empty((0, *inner), feature.numpy_dtype if feature else np.int64), tuple(offsets))
        elif feature and feature.is_irregular:
            column = Column(objects(leaves))
        elif _category(leaves[0]) == "number" or (feature and feature.is_fixed):
            try:
                column = Column(np.array(leaves), tuple(offsets))
            except ValueError:
                row = next(i for i, leaf in enumerate(leaves) if np.shape(leaf) != np.shape(leaves[0]))
                raise RowError(row, f"has shape {np.shape(leaves[row])}, unlike the first row", name) from None
            if column.values.dtype.kind not in "biufc":
                raise RowError(0, "starts a batch of values that fit no tensor", name)
        else:
            arrays = [np.asarray(leaf) for leaf in leaves]
            if not feature and not offsets and any(array.ndim != 1 for array in arrays):
                return pad_arrays(arrays, 0, name, self.padding)
            for row, array in enumerate(arrays):
                if array.shape[1:] != arrays[0].shape[1:] or not array.ndim:
                    raise RowError(row, f"has shape {array.shape}, but the first row has {arrays[0].shape}", name)
            # An empty list has no type, so it must not turn the other rows into floats.
            values = np.concatenate([array for array in arrays if len(array)] or arrays[:1])
            column = Column(values, (*offsets, offsets_of([len(array) for array in arrays])))
        return self._column(column, np.array([0, len(column)]), name, feature)[0]

    def _column(self, column: Column, edges: np.ndarray, name: str, feature: Feature | None) -> list[Padded]:
        spans = itertools.pairwise(edges.tolist())
        if column.offsets:
            batches = pad_each(column, edges, name, self.padding)
        elif feature and feature.is_irregular:
            axis = 0 if isinstance(feature.shape, str) else feature.shape.index(None)
            batches = _each(column.rows(), spans, lambda rows: pad_arrays(rows, axis, name, self.padding))
        else:
            batches = [{"": column.values[first:stop]} for first, stop in spans]
        for padded in batches if feature and feature.length and not self.padding.truncate else ():
            padded.pop("length", None)
        for padded in batches if feature and feature.dtype == "bfloat16" else ():
            padded[""] = _tensor(padded[""]).bfloat16()
        return batches


def is_stacked(column: Column) -> bool:
    """Whether each row is one string, or numbers of one shape, so that the column needs no padding."""
    return not column.offsets and (column.values.dtype != object or isinstance(column.values[0], str | bytes))


@contextlib.contextmanager
def _rows_of_a_batch() -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise SchemaError(f"row {error.row} of the batch {error.cause}", feature=error.feature) from None


def _each(rows: list[Any], spans: Iterable[tuple[int, int]], make: Callable[[list[Any]], Any]) -> list[Any]:
    """`make` for the rows of each span. A `RowError` is given its row among them all."""
    made = []
    for first, stop in spans:
        try:
            made.append(make(rows[first:stop]))
        except RowError as error:
            raise RowError(first + error.row, error.cause, error.feature, error.kind) from None
    return made


def _category(value: Any) -> str | None:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        return None
    if isinstance(value, _NUMBERS) or (isinstance(value, _ARRAYS) and not value.ndim):
        return "number"
    if isinstance(value, (list, *_ARRAYS)):
        return "sequence"
    return "mapping" if isinstance(value, Mapping) else "tuple" if isinstance(value, tuple) else None


def _numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value.tolist() if value.dtype.kind in "OSU" else torch.from_numpy(value)


def _add(batch: dict[Any, Any], name: Any, padded: Padded, taken: Any) -> None:
    for suffix, value in padded.items():
        batch[side_name(name, suffix, taken) if suffix else name] = _tensor(value)


PLAIN = PadCollate()


def pad_collate(records: Sequence[Any]) -> Any:
    """`PadCollate` with its defaults: pads what varies in length, and adds the lengths.

    >>> rio.pad_collate([{"x": [1]}, {"x": [2, 3]}])
    {'x': tensor([[1, 0], [2, 3]]), 'x_length': tensor([1, 2])}
    """
    return PLAIN(records)
