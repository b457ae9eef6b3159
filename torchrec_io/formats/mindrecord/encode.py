"""From a row of Python values to its raw and blob records. A value is stored as it is, or refused."""

from __future__ import annotations

import math
import numbers
import struct
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np

from ..._native.jit import I64, U8Out, gil_kernel
from ..._native.memory import store8, store64
from ...columns.values import advice_on_record, as_array
from ...errors import RowError
from ...features import cast
from .schema import Field, Schema

_NO_SCALARS, _NO_BLOBS = msgpack.packb({"id": 0}), bytes(4)
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # The least double that rounds to infinity.
_INT64 = np.dtype(np.int64)
_field_length = struct.Struct(">Q").pack


class Row(NamedTuple):
    """The payloads of a row's two records. The blob's parts may share memory with the values that were given."""

    raw: bytes
    blob: list[Any]
    blob_size: int


class Encoder:
    """
    Args:
        finite: float fields in which NaN and infinity are refused.
        untyped: scalar fields of the old type "number", which take integers and floats as they come.
    """

    def __init__(
        self, schema: Schema, packs_integers: bool = True, finite: Collection[str] = (), untyped: Collection[str] = ()
    ) -> None:
        self._finite, self._pack = finite, msgpack.Packer().pack
        self.not_finite: set[str] = set()
        """The float fields that have held NaN or infinity."""
        self.fractional: set[str] = set()
        """The untyped fields that have held a float."""
        self._scalars = [
            (name, self._number(name) if name in untyped else self._scalar(name, field.type))
            for name, field in schema.items()
            if not field.is_blob
        ]
        self._blobs = [
            (name, _array(field, packs_integers) if field.shape else _bytes)
            for name, field in schema.items()
            if field.is_blob
        ]

    def __call__(self, row: Any) -> Row:
        """Raises `RowError`, whose row number means nothing."""
        if type(row) is not dict and not isinstance(row, Mapping):
            advice = advice_on_record(row, "write_raw_data")
            raise RowError(0, f"a row must be a dict, not {type(row).__name__}{advice}")
        scalars, parts, size, name = {}, [], 0, None
        try:
            for name, convert in self._scalars:
                scalars[name] = convert(row[name])
            for name, convert in self._blobs:
                part = convert(row[name])
                size += len(part)
                if len(self._blobs) > 1:
                    parts.append(_field_length(len(part)))
                    size += 8
                parts.append(part)
        except KeyError:
            raise RowError(0, "is missing", name) from None
        except (TypeError, ValueError, OverflowError) as error:
            raise RowError(0, str(error), name) from None
        raw = self._pack(scalars) if scalars else _NO_SCALARS
        return Row(raw, parts, size) if parts else Row(raw, [_NO_BLOBS], len(_NO_BLOBS))

    def _scalar(self, name: str, kind: str) -> Callable[[Any], Any]:
        if kind == "string":
            return _string
        if kind.startswith("int"):
            return _integer(kind)
        limit = _FLOAT32_LIMIT if kind == "float32" else math.inf

        def convert(value: Any) -> float:
            if type(value) is not float:
                given = _plain(value, kind)
                if (value := float(given)) != given and value == value:
                    raise ValueError(f"is {given}, which {kind} cannot hold")
            if not -limit < value < limit:
                if math.isfinite(value):
                    raise ValueError(f"is {value}, which {kind} cannot hold")
                if name in self._finite:
                    raise ValueError(f"is {value}, which an index field cannot hold; leave the field out of add_index")
                self.not_finite.add(name)
            return value

        return convert

    def _number(self, name: str) -> Callable[[Any], Any]:
        as_float = self._scalar(name, "float64")

        def convert(value: Any) -> int | float:
            value = _plain(value, "a number")
            if isinstance(value, int) and abs(value) <= 1 << 53:
                return int(value)
            if isinstance(value, int):
                raise ValueError(f"is {value}, which is too large for the type 'number'; declare it as int64")
            self.fractional.add(name)
            return as_float(value)

        return convert


def _plain(value: Any, expected: str) -> Any:
    """A Python number, from one or from a NumPy or torch scalar."""
    plain = value
    if getattr(value, "ndim", None) == 0:
        plain = (value if isinstance(value, np.generic) else as_array(value)).item()
    if not isinstance(plain, numbers.Real):
        raise _mistyped(value, expected)
    return plain


def _mistyped(value: Any, expected: str) -> TypeError:
    return TypeError(f"is {'None' if value is None else f'of type {type(value).__name__}'}, but {expected} is expected")


def _integer(kind: str) -> Callable[[Any], int]:
    limit = int(np.iinfo(kind).max)

    def convert(value: Any) -> int:
        if type(value) is not int:
            value = _plain(value, kind)
            value = int(value) if -limit - 1 <= value <= limit and value == int(value) else value
        if type(value) is not int or not -limit - 1 <= value <= limit:
            raise ValueError(f"is {value}, which {kind} cannot hold")
        return value

    return convert


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise _mistyped(value, "str")
    if not value.isascii():
        value.encode()  # Raises here, where the field is known, for a lone surrogate.
    return value


def _bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise _mistyped(value, "bytes")
    return bytes(value)


def _array(field: Field, packs_integers: bool) -> Callable[[Any], Any]:
    dtype, shape = np.dtype(field.type), field.shape or ()
    unit, varies, packs = abs(math.prod(shape)), -1 in shape, packs_integers and dtype.kind == "i"

    def convert(value: Any) -> Any:
        array = value if type(value) is np.ndarray else _as_array(value)
        if array.dtype != dtype:
            if array.dtype.kind not in "biuf":
                raise TypeError(f"holds {array.dtype.name} values, but {dtype} is expected")
            given = array
            array, changed = cast(given, dtype)
            if changed >= 0:
                raise ValueError(f"holds the value {given.flat[changed]}, which {dtype} cannot hold")
        if (array.size % unit if varies else array.size != unit) or (array.ndim != 1 and not _fits(array.shape, shape)):
            raise ValueError(f"has shape {array.shape}, which does not fit {list(shape)}")
        flat = array.ravel()
        if not packs:
            return flat.view(np.uint8).data
        out = np.empty(16 + 9 * len(flat), np.uint8)
        return out.data[: _pack(flat if dtype is _INT64 else flat.astype(np.int64), out)].tobytes()

    return convert


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, str | bytes) or not hasattr(value, "__len__"):
        raise _mistyped(value, "an array")
    return as_array(value)


def _fits(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """An array may be flattened, or gain or lose axes of size 1. Any other reshaping would scramble it."""
    if not given:
        return False
    if len(given) == len(shape) and all(n in (-1, size) for n, size in zip(shape, given)):
        return True
    filled = [math.prod(given) // abs(math.prod(shape)) if n == -1 else n for n in shape]
    ours, theirs = ([n for n in axes if n != 1] for axes in (given, filled))
    return ours == theirs or len(ours) <= 1 or sum(n != 1 for n in shape) <= 1


@gil_kernel
def _pack(values: I64, out: U8Out) -> int:
    """The count, two bits of width for each value, then each value in the fewest of 1, 2, 4 or 8 bytes."""
    count = len(values)
    for i in range(4):
        store8(out, i, count >> (24 - 8 * i))
    to, codes = 4 + (count + 3) // 4, 0
    for i in range(count):
        value = values[i]
        magnitude = value ^ (value >> 63)
        code = (magnitude > 0x7F) + (magnitude > 0x7FFF) + (magnitude > 0x7FFFFFFF)
        codes = codes << 2 | code
        store8(out, 4 + (i >> 2), codes << (6 - 2 * (i & 3)))
        store64(out, to, value)
        to += 1 << code
    return to
