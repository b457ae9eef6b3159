"""A source as an Arrow table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..columns.column import Column
from ..columns.values import as_array, is_tensor
from ..errors import SchemaError
from ..features import Feature
from ..sources.base import Source
from .gathering import gathered

try:
    import pyarrow as pa
except ImportError as error:
    raise ImportError("to_arrow() needs pyarrow; run `pip install 'torchrec_io[tables]'`") from error

_TEXTS = {"str": pa.large_string(), "bytes": pa.large_binary()}


def to_arrow(source: Source) -> pa.Table:
    arrays = {}
    for name, column in gathered(source).items():
        try:
            arrays[str(name)] = _inferred(column.values) if column.loose else _described(column, source.features[name])
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, TypeError, OverflowError) as error:
            cause = f"has values that fit no one Arrow type ({error}); to_pandas() takes any"
            raise SchemaError(cause, feature=name) from None
    return pa.table(arrays)


def _described(column: Column, feature: Feature) -> pa.Array:
    present = None if column.present is None or column.present.all() else column.present
    if present is not None:
        column = column.take(np.flatnonzero(present))
    kind = _TEXTS.get(feature.dtype)
    if feature.is_irregular and column.values.dtype == object:
        sizes = () if isinstance(feature.shape, str) else feature.shape
        rows = [_nested(np.asarray(row, feature.numpy_dtype)[None], sizes, kind) for row in column.values]
        array = pa.concat_arrays(
            rows or [_nested(np.empty([0, *(n or 0 for n in sizes)], feature.numpy_dtype), sizes, kind)]
        )
    else:
        sizes = column.values.shape[1:]
        if feature.optional and not column.offsets:  # Parquet and pandas mishandle a null among lists of a fixed size.
            sizes = (None, *sizes[1:])
        array = _nested(column.values, sizes, kind)
    for offsets in reversed(column.offsets):
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array if present is None else array.take(pa.array(present.cumsum() - 1, mask=~present))


def _nested(values: np.ndarray, sizes: Sequence[int | None] = (), kind: pa.DataType | None = None) -> pa.Array:
    """An item for each row of `values`. Further axes are lists, of a fixed size where `sizes` gives one."""
    flat = values.reshape(-1)
    if flat.dtype.kind == "c":
        array = pa.StructArray.from_arrays([flat.real, flat.imag], ["real", "imag"])
    else:
        array = pa.array(flat, kind)
    for axis in range(values.ndim - 1, 0, -1):
        size = values.shape[axis]
        if axis <= len(sizes) and sizes[axis - 1]:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            array = pa.LargeListArray.from_arrays(np.arange(math.prod(values.shape[:axis]) + 1) * size, array)
    return array


def _inferred(values: np.ndarray) -> pa.Array:
    return pa.array(list(map(_plain, values)))


def _plain(value: Any) -> Any:
    """A map's value in a form whose type pyarrow infers."""
    if is_tensor(value) or isinstance(value, complex | np.complexfloating):
        value = as_array(value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufc":
            return _plain(value.tolist())
        return _nested(value[None])[0] if value.ndim > 1 or value.dtype.kind == "c" else value[()]
    if isinstance(value, tuple):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | range) and not (type(value) is list and set(map(type, value)) <= {int, float, str}):
        return list(map(_plain, value))
    return value
