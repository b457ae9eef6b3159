"""From a Python value to the form and bytes in which `encode` takes it. A value is stored as it is, or refused."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._native.memory import as_bytes, with_slack
from ...columns.codecs import tensor_proto
from ...columns.column import Column, offsets_of
from ...columns.values import as_array, is_bfloat16, is_tensor
from .encode import ABSENT, BYTES, FIELDS, FLOATS, INTEGERS, NO_KIND, STEPS, Cells, encode_steps
from .strings import bytes_lists

Value: TypeAlias = tuple[int, bytes, str | None]
"""A form, its bytes, and the type that a reader would infer, which must be the same in all records or None."""

_TEXT = (bytes, str, bytearray, memoryview)
_LARGE_VALUE = 4096
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_pack_integer, _pack_float = struct.Struct("<q").pack, struct.Struct("<f").pack

SCALARS: dict[type, Callable[[Any], bytes]] = {
    **dict.fromkeys([int, bool, np.int64, np.int32], _pack_integer),
    **dict.fromkeys([float, np.float32], _pack_float),
    bytes: bytes,
    str: str.encode,
}
"""The classes whose values all have one form and type, with a quick way to their bytes. It may raise `MISFITS`."""
MISFITS = (struct.error, OverflowError)


class Matrix:
    """A float32 array of `[steps, depth]` that is to be stored as a feature list."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def reduce(value: Any) -> Value:
    """Raises `ValueError` with the cause if the value cannot be stored."""
    kind = type(value)
    if kind is np.ndarray:
        if value.ndim == 1 and value.dtype is _INT64:
            return INTEGERS, value.tobytes(), "int64"
        if value.ndim == 1 and value.dtype is _FLOAT32:
            return FLOATS, value.tobytes(), "float32"
        return _array(value)
    if kind is list or isinstance(value, list | tuple | range):
        return _sequence(value) if len(value) else (NO_KIND, b"", None)
    if value is None:
        return ABSENT, b"", None
    if isinstance(value, _TEXT):
        return BYTES, _as_text(value), "bytes"
    if hasattr(value, "__array__"):
        if is_bfloat16(value) and value.ndim > 1:
            return _tensor(as_array(value.view(sys.modules["torch"].int16)), "bfloat16")
        return _array(as_array(value))
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError(f"is {value}, which does not fit int64")
        return INTEGERS, _pack_integer(value), "int64"
    if isinstance(value, float):
        return _narrowed([value])
    if kind is Matrix:
        steps, depth = value.array.shape
        cells = Cells(np.full(steps, FLOATS), with_slack(value.array.tobytes()), np.arange(steps + 1) * 4 * depth)
        return STEPS, encode_steps(cells), "float32 feature list"
    raise ValueError(f"is a {kind.__name__}; give numbers, arrays, tensors, str, bytes, or lists of those")


def _as_text(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _narrowed(floats: Sequence[float]) -> Value:
    """Python floats as float32, as in torch."""
    try:
        return FLOATS, struct.pack(f"<{len(floats)}f", *floats), "float32"
    except OverflowError:
        raise ValueError("has a float too large for float32; give it as a NumPy float64") from None


def _list_form(dtype: np.dtype, ndim: int) -> tuple[int, np.dtype, str] | None:
    """The list that holds such an array exactly, if one does."""
    if ndim <= 1 and (dtype.kind in "bi" or (dtype.kind == "u" and dtype.itemsize < 8)):
        return INTEGERS, _INT64, "int64"
    return (FLOATS, _FLOAT32, "float32") if ndim <= 1 and dtype.kind == "f" and dtype.itemsize <= 4 else None


def is_listed(dtype: np.dtype) -> bool:
    """Whether a vector of this dtype is stored as a plain list."""
    return bool(_list_form(dtype, 1))


def _array(array: np.ndarray) -> Value:
    if array.dtype.kind in "OSUT":
        return reduce(array.tolist())
    if listed := _list_form(array.dtype, array.ndim):
        return listed[0], array.astype(listed[1], copy=False).tobytes(), listed[2]
    return _tensor(array.astype(array.dtype.newbyteorder("<"), copy=False), array.dtype.name)


def _tensor(array: np.ndarray, dtype: str) -> Value:
    if dtype not in tensor_proto.CODES:
        raise ValueError(f"has dtype {dtype}, which a TensorProto cannot hold")
    return BYTES, tensor_proto.header(dtype, array.shape) + array.tobytes(), f"{array.ndim}-axis {dtype} array"


def _sequence(items: Sequence[Any]) -> Value:
    first = items[0]
    if isinstance(first, _TEXT):
        return _strings(items)
    try:
        if type(first) is int:
            return INTEGERS, struct.pack(f"<{len(items)}q", *items), "int64"
        if type(first) is float and type(sum(items)) is float:  # The quickest way to see that all are Python's.
            return _narrowed(items)
    except (struct.error, TypeError, OverflowError):  # Some item is of another kind; what follows deals with that.
        pass
    if isinstance(first, list | tuple) or getattr(first, "ndim", 0) == 1:
        return _steps(items)
    arrays = list(map(as_array, items)) if hasattr(first, "ndim") else items
    try:
        array = np.array(arrays)
    except ValueError:
        raise ValueError("is a list whose items differ in shape") from None
    if array.dtype.kind not in "biufc" or (array.dtype.kind in "uf" and all(type(item) is int for item in items)):
        raise ValueError("is a list with something other than numbers, or with an integer that does not fit int64")
    return _narrowed(array.tolist()) if array.dtype.kind == "f" and arrays is items else _array(array)


def _strings(items: Sequence[Any]) -> Value:
    if not (found := bytes_lists([items if type(items) is list else list(items)])):
        if not all(isinstance(item, _TEXT) for item in items):
            raise ValueError("mixes strings with other values")
        return _strings(list(map(_as_text, items)))
    return FIELDS, found[0].tobytes(), "bytes"


def _steps(items: Sequence[Any]) -> Value:
    forms, parts, types = zip(*map(reduce, items))
    known = set(types) - {None}
    if len(known) > 1 or not {ABSENT, BYTES, STEPS}.isdisjoint(forms):
        raise ValueError(
            "is a list of lists, which is stored as steps of int64, float32 or bytes, all of one type; "
            "for anything else give one NumPy array"
        )
    return STEPS, encode_steps(Cells.of(forms, parts)), f"{known.pop()} feature list" if known else None


def reduce_column(column: Any) -> tuple[Cells, str] | None:
    """A whole column's cells and type, if it is simple enough not to go value by value."""
    if is_tensor(column) and not is_bfloat16(column):
        column = as_array(column)
    if isinstance(column, Column):
        values, ndim, lengths = column.values, column.values.ndim, column.lengths()
    elif isinstance(column, np.ndarray) and column.dtype != object and not np.ma.is_masked(column):
        values, ndim, lengths = np.asarray(column), column.ndim - 1, np.full(len(column), column.size // len(column))
    elif (kinds := set(map(type, column))) in ({bytes}, {str}):
        # As records, large ones are encoded a block at a time, which stays in cache.
        if len(next(iter(column))) > _LARGE_VALUE:
            return None
        try:
            return Cells.of(np.full(len(column), BYTES), list(map(SCALARS[kinds.pop()], column))), "bytes"
        except UnicodeError:  # Going value by value finds its place.
            return None
    elif kinds == {list} and type(next(iter(next(iter(column))), None)) in (bytes, str):
        lists = bytes_lists(list(column))
        return lists and (Cells(np.full(len(column), FIELDS), *lists), "bytes")
    elif kinds == {np.ndarray} and len(found := {(a.dtype, a.ndim) for a in column}) == 1 and found.pop()[1] == 1:
        values, ndim, lengths = np.concatenate(list(column)), 1, np.fromiter(map(len, column), np.int64)
    else:
        return None
    if not (listed := _list_form(values.dtype, ndim)):
        return None
    form, dtype, name = listed
    data = as_bytes(values.astype(dtype, copy=False))
    return Cells(np.full(len(column), form), data, offsets_of(lengths) * dtype.itemsize), name
