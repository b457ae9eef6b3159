"""The features of what a map returns, which no schema describes."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

import numpy as np

from ..columns.column import WHOLE, Column, Columns
from ..columns.values import as_array, is_tensor
from ..errors import SchemaError
from ..features import Feature, feature_like
from ..sources.base import Source

_LISTS = (list, tuple, range)


def features_of(source: Source, floats: str) -> dict[str, Feature]:
    """The schema. A map's results have the type of the first value that shows one, with Python's floats as `floats`."""
    features = dict(source.features)
    if source.has_maps and len(source):
        features.update({name: _feature(name, value, floats) for name, value in first_values(source).items()})
    return features


def first_values(source: Source) -> dict[str, Any]:
    """For each result of a map, the first value that is neither None nor an empty list, if there is one."""
    found: dict[str, Any] = {}
    for span in itertools.chain([slice(0, 1)], source.spans(len(source))):
        for name, column in read(source, np.arange(span.start, span.stop), source.features).items():
            for value in values_of(column) if column.loose else ():
                if name in found and _leaves(found[name])[0]:
                    break
                if name not in found or _leaves(value)[0] or _leaves(value)[1] > _leaves(found[name])[1]:
                    found[name] = value
        if all(_leaves(value)[0] for value in found.values()):
            break
    return found


def read(source: Source, ids: np.ndarray, names: Collection[str]) -> Columns:
    columns = source.read(ids)
    if WHOLE in columns or columns.keys() != set(names):
        cause = "this record or one near it is not a dict with the keys that the first has"
        raise SchemaError(cause, source.place(int(ids[0])))
    return columns


def values_of(column: Column) -> list[Any]:
    return [_plain(value) for value in column.values] if column.loose else column.rows()


def _plain(value: Any) -> Any:
    if isinstance(value, _LISTS):
        return [_plain(item) for item in value]
    return as_array(value) if is_tensor(value) else value


def _leaves(value: Any) -> tuple[list[Any], int]:
    """What nested lists hold, and how deep."""
    items, depth = [] if value is None else [value], 0
    while items and all(isinstance(item, list) for item in items):
        items, depth = [inner for item in items for inner in item], depth + 1
    return items, depth


def _feature(name: str, value: Any, floats: str) -> Feature:
    items, depth = _leaves(value)
    feature = feature_like(items[0] if items else b"")  # As a reader takes a list that is always empty.
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return Feature(feature.dtype, f"{name}_shape")
    has_floats = items and type(items[0]) in (bool, int, float) and any(isinstance(item, float) for item in items)
    return Feature(floats if has_floats else feature.dtype, (None,) * (depth + len(feature.shape)))
