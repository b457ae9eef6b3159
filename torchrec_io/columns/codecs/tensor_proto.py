"""Arrays stored as TensorFlow's TensorProto, which keeps their dtype and shape."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from ..._native.jit import I64, U8, I64Out, gil_kernel
from ..._native.memory import load8, load64
from ..._native.wire import FIELD_2, FIELD_4, read_field, read_size
from ...errors import RowError
from ..blobs import Blobs
from . import protos

MARK = b"\xc2\x3e\x05array"
"""Starts the TensorProtos that we write, so that inference can tell them from a user's own bytes.

It is field 1000, which TensorFlow skips.
"""
MARK_WORD = int.from_bytes(MARK, "little")
MAX_AXES = 12
MAX_REPEATED = 1 << 27  # A TensorProto may repeat its last value to fill its shape; no real one fills this many.

# dtype code: the dtype's name, and the field that holds values when there is no raw content.
DTYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    7: ("bytes", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    14: ("bfloat16", "half_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}
CODES = {name: code for code, (name, _) in DTYPES.items()}


class Headers(NamedTuple):
    """What TensorProtos say of themselves. `codes` is 0 for one that only `parse` can read."""

    codes: np.ndarray
    ranks: np.ndarray
    dims: np.ndarray
    contents: Blobs


def read_headers(blobs: Blobs) -> Headers:
    codes, ranks, starts = np.zeros((3, len(blobs)), np.int64)
    dims = np.ones((len(blobs), MAX_AXES), np.int64)
    _read_headers(blobs.buffer, blobs.starts, blobs.stops, codes, ranks, dims.reshape(-1), starts)
    return Headers(codes, ranks, dims, Blobs(blobs.buffer, starts, blobs.stops))


def item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def from_raw(data: np.ndarray, dtype: str) -> np.ndarray:
    """Little-endian bytes as numbers."""
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data != 0 if dtype == "bool" else data.view(dtype)


def parse(payload: memoryview, row: int) -> np.ndarray:
    """Any TensorProto as an array."""
    proto = protos.parse("TensorProto", payload)
    if proto is None or proto.dtype not in DTYPES:
        raise RowError(row, "holds bytes that are not a TensorProto of a known dtype")
    dtype, field = DTYPES[proto.dtype]
    shape = [dim.size for dim in proto.tensor_shape.dim]
    count = math.prod(shape)
    if len(shape) > MAX_AXES or not all(0 <= n < 1 << 31 for n in shape) or math.prod(n or 1 for n in shape) >> 48:
        raise RowError(row, f"holds a TensorProto of the impossible shape {shape}")
    if proto.tensor_content and dtype != "bytes":
        if len(proto.tensor_content) != count * item_size(dtype):
            raise RowError(row, f"holds a TensorProto of shape {shape} with {len(proto.tensor_content)} bytes")
        return from_raw(np.frombuffer(proto.tensor_content, np.uint8).copy(), dtype).reshape(shape)
    listed = list(getattr(proto, field))
    if field == "half_val":
        values = from_raw(np.array(listed, np.int32).astype(np.uint16).view(np.uint8), dtype)
    elif dtype.startswith("complex"):
        values = np.array([complex(*pair) for pair in zip(listed[::2], listed[1::2])], dtype)
    else:
        values = np.array(listed, object).astype(
            object if dtype == "bytes" else np.int32 if field == "int_val" else dtype
        )
        values = values.astype(dtype) if field == "int_val" else values
    if len(values) > count or count > max(len(values), MAX_REPEATED):
        raise RowError(row, f"holds a TensorProto of shape {shape} with {len(values)} values")
    last = values[-1:] if len(values) else np.array([b""], object) if dtype == "bytes" else np.zeros(1, values.dtype)
    return np.concatenate([values, last.repeat(count - len(values))]).reshape(shape)


@functools.lru_cache(maxsize=4096)
def header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What goes before an array's raw bytes to make them a marked TensorProto."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"has {len(shape)} axes, and at most {MAX_AXES} can be stored")
    proto = protos.message("TensorProto")
    proto.dtype = CODES[dtype]
    proto.tensor_shape.SetInParent()
    for size in shape:
        proto.tensor_shape.dim.add(size=size)
    content = protos.message("Dim")  # Its one field is a varint, which is how the content's size is spelled.
    content.size = math.prod(shape) * item_size(dtype)
    return MARK + proto.SerializeToString() + bytes([FIELD_4]) + (content.SerializeToString()[1:] or b"\0")


@gil_kernel
def _read_headers(
    buffer: U8, starts: I64, stops: I64, codes: I64Out, ranks: I64Out, dims: I64Out, contents: I64Out
) -> None:
    for i in range(len(starts)):
        at, end = starts[i], stops[i]
        contents[i] = end
        if end - at >= 8 and load64(buffer, at) == MARK_WORD:
            at += 8
        if end - at < 4 or load8(buffer, at) != 0x08 or load8(buffer, at + 1) >= 0x80:
            continue
        tag, dim, shape_end = read_field(buffer, at + 2, end)
        plain, rank, count = tag == FIELD_2, 0, 1.0
        while plain and dim < shape_end:
            tag, start, dim = read_field(buffer, dim, shape_end)
            size, after = (0, dim) if start == dim else read_size(buffer, start + 1)
            plain = tag == FIELD_2 and after == dim and rank < MAX_AXES and (start == dim or load8(buffer, start) == 8)
            if plain:
                dims[i * MAX_AXES + rank] = size
                count *= max(size, 1)
                rank += 1
        if plain and shape_end < end and count < 1 << 48:
            tag, start, stop = read_field(buffer, shape_end, end)
            if tag == FIELD_4 and stop == end:
                codes[i], ranks[i], contents[i] = load8(buffer, at + 1), rank, start
