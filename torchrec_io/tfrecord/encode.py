"""From Python values to Example payloads.

Each value is first reduced to a kind and some bytes. A kernel then lays out many records from those at once.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import protos, tensor_proto
from ..blobs import Blobs
from ..columns import offsets_of
from ..native.jit import I64, U8, I64Out, U8Out, helper, kernel
from ..native.memory import SLACK, as_bytes, copy, load64, with_slack
from ..native.wire import FIELD_1, FIELD_2, FIELD_3, field_size, varint_size, write_field, write_varint

# How the kernel treats a value's bytes. `_FIELDS` is a list of bytes values that is in wire form already.
_ABSENT, _NO_KIND, _BYTES, _FLOATS, _INTEGERS, _FIELDS = range(-1, 5)
_TEXT = (bytes, str, bytearray, memoryview)
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_pack_integer = struct.Struct("<q").pack
_new: Any = tuple.__new__  # A named tuple's own constructor would be a fifth of the time that `write` takes.


class Value(NamedTuple):
    """One feature of one record. `type` must be the same in all records for a schema to be inferred, or None."""

    form: int
    data: bytes
    type: str | None


class Steps(NamedTuple):
    """One feature list of one record."""

    steps: list[Value]
    type: str | None


def reduce(value: Any) -> Value | Steps:
    """Raises `ValueError` with the cause if the value cannot be stored."""
    kind = type(value)
    if kind is np.ndarray:
        if value.dtype is _INT64 and value.ndim == 1:
            return _new(Value, (_INTEGERS, value.tobytes(), "int64"))
        return _array(value)
    if kind is int or kind is np.int64 or (kind is list and value and type(value[0]) is int):
        try:
            data = struct.pack(f"<{len(value)}q", *value) if kind is list else _pack_integer(value)
            return _new(Value, (_INTEGERS, data, "int64"))
        except struct.error:  # Something is no int64; what follows deals with that.
            pass
    if isinstance(value, _TEXT):
        return Value(_BYTES, _as_text(value), "bytes")
    if isinstance(value, np.generic):
        return _array(np.asarray(value))
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 63:
            raise ValueError(f"is {value}, which does not fit int64")
        return Value(_INTEGERS, value.to_bytes(8, "little", signed=True), "int64")
    if isinstance(value, float):
        return _array(_narrowed(np.array(value)))
    if value is None:
        return Value(_ABSENT, b"", None)
    if isinstance(value, list | tuple | range):
        return _sequence(value)
    if _is_tensor(value) and str(value.dtype) == "torch.bfloat16":
        if value.ndim <= 1:
            return _array(value.float().numpy(force=True))
        return _tensor(value.view(sys.modules["torch"].int16).numpy(force=True), "bfloat16")
    if _is_tensor(value) or hasattr(value, "__array__"):
        return _array(as_array(value))
    raise ValueError(f"is a {kind.__name__}; give numbers, arrays, tensors, str, bytes, or lists of those")


def as_array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if _is_tensor(value) else np.asarray(value)


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _as_text(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _narrowed(floats: np.ndarray) -> np.ndarray:
    """Python floats as float32, as in torch."""
    with np.errstate(over="ignore"):
        narrow = floats.astype(np.float32)
    if (np.isinf(narrow) & ~np.isinf(floats)).any():
        raise ValueError("has a float too large for float32; give it as a NumPy float64")
    return narrow


def _list_form(dtype: np.dtype, ndim: int) -> tuple[int, np.dtype] | None:
    """The list that holds such an array exactly, if one does."""
    if ndim <= 1 and (dtype.kind in "bi" or (dtype.kind == "u" and dtype.itemsize < 8)):
        return _INTEGERS, _INT64
    return (_FLOATS, _FLOAT32) if ndim <= 1 and dtype.kind == "f" and dtype.itemsize <= 4 else None


def _array(array: np.ndarray) -> Value | Steps:
    if array.dtype.kind in "OSUT":
        return reduce(array.tolist())
    if form := _list_form(array.dtype, array.ndim):
        return Value(
            form[0], array.astype(form[1], copy=False).tobytes(), "int64" if form[0] == _INTEGERS else "float32"
        )
    return _tensor(array.astype(array.dtype.newbyteorder("<"), copy=False), array.dtype.name)


def _tensor(array: np.ndarray, dtype: str) -> Value:
    if dtype not in tensor_proto.CODES:
        raise ValueError(f"has dtype {dtype}, which a TensorProto cannot hold")
    return Value(_BYTES, tensor_proto.header(dtype, array.shape) + array.tobytes(), f"{array.ndim}-axis {dtype} array")


def _sequence(items: Sequence[Any]) -> Value | Steps:
    if not len(items):
        return Value(_NO_KIND, b"", None)
    first = items[0]
    if isinstance(first, _TEXT):
        if not all(isinstance(item, _TEXT) for item in items):
            raise ValueError("mixes strings with other values")
        listed = protos.message("BytesList")
        listed.value.extend(map(_as_text, items))
        return Value(_FIELDS, listed.SerializeToString(), "bytes")
    if isinstance(first, list | tuple) or getattr(first, "ndim", 0) == 1:
        return _steps(items)
    try:
        array = np.array([as_array(item) for item in items] if hasattr(first, "ndim") else items)
    except ValueError:
        raise ValueError("is a list whose items differ in shape") from None
    if array.dtype.kind not in "biufc" or (array.dtype.kind in "uf" and all(type(item) is int for item in items)):
        raise ValueError("is a list with something other than numbers, or with an integer that does not fit int64")
    return _array(_narrowed(array) if array.dtype.kind == "f" and not hasattr(first, "ndim") else array)


def _steps(items: Sequence[Any]) -> Steps:
    steps = [reduce(item) for item in items]
    types = {step.type for step in steps} - {None}
    if any(isinstance(step, Steps) or step.form in (_ABSENT, _BYTES) for step in steps) or len(types) > 1:
        raise ValueError(
            "is a list of lists, which is stored as steps of int64, float32 or bytes, all of one type; "
            "for anything else give one NumPy array"
        )
    return Steps(steps, f"{types.pop()} feature list" if types else None)  # type: ignore[arg-type]


def reduce_column(column: Any) -> tuple[int, np.ndarray, np.ndarray, str] | None:
    """A whole column's form, bytes, offsets and type, if it is simple enough not to go value by value."""
    if _is_tensor(column) and str(column.dtype) != "torch.bfloat16":
        column = as_array(column)
    if isinstance(column, np.ndarray) and column.dtype != object:
        values, ndim, lengths = column, column.ndim - 1, np.full(len(column), column.size // max(len(column), 1))
    elif (kinds := set(map(type, column))) == {np.ndarray} and len({(a.dtype, a.ndim) for a in column}) == 1:
        if column[0].ndim != 1:
            return None
        values, ndim, lengths = np.concatenate(list(column)), 1, np.fromiter(map(len, column), np.int64)
    elif kinds == {bytes} or kinds == {str}:
        blobs = Blobs.of(list(map(_as_text, column)))
        return _BYTES, blobs.buffer, np.append(blobs.starts, blobs.stops[-1]), "bytes"
    else:
        return None
    if not (form := _list_form(values.dtype, ndim)):
        return None
    data, offsets = as_bytes(values.astype(form[1], copy=False)), offsets_of(lengths) * form[1].itemsize
    return form[0], data, offsets, form[1].name


def encode_columns(columns: Mapping[str, tuple[Any, np.ndarray, np.ndarray]]) -> Blobs:
    """The payloads for columns of (form or forms, bytes, offsets)."""
    count = len(next(iter(columns.values()))[2]) - 1
    entries = np.empty((count, len(columns), 4), np.int64)
    base = 0
    for key, (forms, data, offsets) in enumerate(columns.values()):
        entries[:, key, 0], entries[:, key, 1] = key, forms
        entries[:, key, 2], entries[:, key, 3] = offsets[:-1] + base, offsets[1:] + base
        base += len(data)
    data = with_slack(*(data.data for _, data, _ in columns.values()))
    return _encode(list(columns), entries.reshape(-1), np.arange(count + 1) * len(columns), data)


def encode_rows(names: list[str], fields: list[Any], bounds: list[int]) -> Blobs:
    """The payloads of records, each the names between two `bounds`; `fields` has the items of each name's `Value`."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    keys, forms = np.fromiter(map(numbers.get, names), np.int64), np.fromiter(fields[::3], np.int64)
    parts = fields[1::3]
    offsets = offsets_of(np.fromiter(map(len, parts), np.int64, len(parts)))
    entries = np.column_stack([keys, forms, offsets[:-1], offsets[1:]]).astype(np.int64)
    return _encode(list(numbers), entries.reshape(-1), np.array(bounds, np.int64), with_slack(*parts))


def encode_sequence_example(record: Mapping[str, Value | Steps]) -> bytes:
    example = protos.message("SequenceExample")
    for name, value in record.items():
        if isinstance(value, Steps):
            feature_list = example.feature_lists.feature_list[name]
            for step in value.steps:
                _set(feature_list.feature.add(), step)
        elif value.form != _ABSENT:
            _set(example.context.feature[name], value)
    return example.SerializeToString(deterministic=True)


def _set(feature: Any, value: Value) -> None:
    if value.form == _FIELDS:
        feature.bytes_list.MergeFromString(value.data)
    elif value.form == _BYTES:
        feature.bytes_list.value.append(value.data)
    elif value.form != _NO_KIND:
        listed, dtype = (feature.float_list, _FLOAT32) if value.form == _FLOATS else (feature.int64_list, _INT64)
        listed.SetInParent()
        listed.value.extend(np.frombuffer(value.data, dtype).tolist())


def _encode(names: Sequence[str], entries: np.ndarray, bounds: np.ndarray, data: np.ndarray) -> Blobs:
    keys = Blobs.of([name.encode() for name in names])
    sizes, offsets = np.empty(len(entries) // 4, np.int64), np.empty(len(bounds), np.int64)
    arguments = keys.buffer, keys.starts, keys.stops, entries, bounds, data, sizes, offsets
    out = np.empty(_lay_out(*arguments, np.empty(0, np.uint8)) + SLACK, np.uint8)
    _lay_out(*arguments, out)
    return Blobs(out, offsets[:-1], offsets[1:])


@helper
def _sizes(form: int, content: int, key: int) -> tuple[int, int, int]:
    """The sizes of the list, the Feature and the map entry around `content` bytes of values."""
    listed = content if form == _FIELDS or (form != _BYTES and not content) else field_size(content)
    feature = 0 if form == _NO_KIND else field_size(listed)
    return listed, feature, field_size(key) + field_size(feature)


@kernel
def _lay_out(
    keys: U8,
    key_starts: I64,
    key_stops: I64,
    entries: I64,
    bounds: I64,
    data: U8,
    sizes: I64Out,
    offsets: I64Out,
    out: U8Out,
) -> int:
    """With an empty `out`, measure each value and return the total. Called again with room, write the payloads."""
    to = offsets[0] = 0
    for record in range(len(bounds) - 1):
        body = 0
        for i in range(bounds[record], bounds[record + 1]):
            key, form, start, stop = entries[4 * i], entries[4 * i + 1], entries[4 * i + 2], entries[4 * i + 3]
            if not len(out):
                size = 0 if form == _INTEGERS else stop - start
                for at in range(start, stop if form == _INTEGERS else start, 8):
                    size += varint_size(load64(data, at))
                sizes[i] = size
            if form != _ABSENT:
                body += field_size(_sizes(form, sizes[i], key_stops[key] - key_starts[key])[2])
        offsets[record + 1] = offsets[record] + field_size(body)
        if not len(out):
            continue
        to = write_field(out, to, FIELD_1, body)
        for i in range(bounds[record], bounds[record + 1]):
            key, form, start, stop = entries[4 * i], entries[4 * i + 1], entries[4 * i + 2], entries[4 * i + 3]
            if form == _ABSENT:
                continue
            key_size = key_stops[key] - key_starts[key]
            listed, feature, entry = _sizes(form, sizes[i], key_size)
            to = write_field(out, write_field(out, to, FIELD_1, entry), FIELD_1, key_size)
            copy(out, to, keys, key_starts[key], key_size)
            to = write_field(out, to + key_size, FIELD_2, feature)
            if form != _NO_KIND:
                to = write_field(
                    out, to, FIELD_3 if form == _INTEGERS else FIELD_2 if form == _FLOATS else FIELD_1, listed
                )
            if listed > sizes[i]:
                to = write_field(out, to, FIELD_1, sizes[i])
            if form == _INTEGERS:
                for at in range(start, stop, 8):
                    to = write_varint(out, to, load64(data, at))
            else:
                copy(out, to, data, start, stop - start)
                to += stop - start
    return offsets[len(bounds) - 1]
