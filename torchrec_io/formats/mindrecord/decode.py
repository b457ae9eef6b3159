"""From raw and blob records to columns, a block at a time. There are no checksums, so every length is checked."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ..._native.jit import I64, U8, F64Out, I64Out, U8Out, gil_kernel, helper, kernel
from ..._native.memory import copy, load8, load64, shift_right, store32, store64, swap_bytes
from ...columns.blobs import Blobs
from ...columns.column import Column, Columns
from ...errors import CorruptRecordError, RowError
from .header import PREFIX
from .schema import Schema

_INTEGER, _FLOAT, _STRING = range(3)
_KINDS = {"int32": _INTEGER, "int64": _INTEGER, "float32": _FLOAT, "float64": _FLOAT, "string": _STRING}

# A kernel returns 0, or a fault that `_fault` makes of one of these, a field and a row.
_LENGTH, _NO_MAP, _KEY, _VALUE, _SIZE, _OVERRUN, _PACKING, _ODD, _WIDE = range(1, 10)
_CAUSES = {
    _LENGTH: "the record's length has changed since the file was indexed",
    _NO_MAP: "the raw record is not a MessagePack map of the schema's scalar fields",
    _KEY: "the raw record has a key that is repeated or is not in the schema",
    _VALUE: "the stored value is not of the field's type",
    _SIZE: "the record's content does not end where the record does",
    _OVERRUN: "the stored length runs past the end of the record",
    _PACKING: "the packed integers do not fill their bytes exactly",
    _ODD: "the bytes are no whole number of elements",
    _WIDE: "a packed integer does not fit int32",
}
_NO_FIELD = (1 << 24) - 1


def _raise_for(fault: int, names: list[str]) -> None:
    if fault:
        field = fault >> 4 & _NO_FIELD
        raise RowError(
            fault >> 28, _CAUSES[fault & 15], names[field] if field < len(names) else None, CorruptRecordError
        )


class _Decoder:
    def __init__(self, schema: Schema, wanted: Collection[str], blobs: bool) -> None:
        self._fields = {name: field for name, field in schema.items() if field.is_blob == blobs}
        self._all = list(self._fields)
        self.names = [name for name in self._all if name in wanted]
        outputs = {name: output for output, name in enumerate(self.names)}
        # For each field, its place among `names`, or -1 if it is not wanted.
        self._outputs = np.array([outputs.get(name, -1) for name in self._all], np.int64)


class RawDecoder(_Decoder):
    """Gives the wanted scalars as int64, float64 or `Blobs`, in columns as `conform` takes them."""

    def __init__(self, schema: Schema, wanted: Collection[str]) -> None:
        super().__init__(schema, wanted, blobs=False)
        self._keys = Blobs.of([name.encode() for name in self._all])
        self._kinds = np.array([_KINDS[field.type] for field in self._fields.values()], np.int64)

    def __call__(self, records: Blobs) -> Columns:
        count, keys = len(records), self._keys
        words, seen = np.empty((len(self.names), 2, count), np.int64), np.full(len(self._all), -1, np.int64)
        flat, bounds = words.reshape(-1), np.arange(count + 1)
        fields = keys.buffer, keys.starts, keys.stops, self._kinds, self._outputs, seen
        _raise_for(
            _maps(records.buffer, records.starts, records.stops, *fields, flat, flat.view(np.float64)), self._all
        )
        columns = {}
        for name, (first, second) in zip(self.names, words):
            kind = _KINDS[self._fields[name].type]
            if kind == _STRING:
                columns[name] = Column(Blobs(records.buffer, first, second), (bounds,))
            else:
                columns[name] = Column(first.view(np.float64) if kind == _FLOAT else first, (bounds,))
        return columns


class BlobDecoder(_Decoder):
    """Gives the wanted arrays, flat, and bytes as `Blobs`, in columns as `conform` takes them."""

    def __init__(self, schema: Schema, wanted: Collection[str]) -> None:
        super().__init__(schema, wanted, blobs=True)

    def __call__(self, records: Blobs, packed: np.ndarray) -> Columns:
        """`packed` is uint8, and says of each row whether its integers are."""
        count, buffer = len(records), records.buffer
        spans = np.empty((len(self.names), 2, count), np.int64)
        _raise_for(_split(buffer, records.starts, records.stops, self._outputs, spans.reshape(-1)), self._all)
        columns = {}
        for name, (starts, stops) in zip(self.names, spans):
            if self._fields[name].type == "bytes":
                columns[name] = Column(Blobs(buffer, starts, stops), (np.arange(count + 1),))
                continue
            dtype, bounds = np.dtype(self._fields[name].type), np.empty(count + 1, np.int64)
            arguments = buffer, starts, stops, packed, dtype.kind == "i", dtype.itemsize, bounds
            _raise_for(_count(*arguments), [name])
            values = np.empty(bounds[-1], dtype)
            _raise_for(_elements(*arguments, values.view(np.uint8)), [name])
            columns[name] = Column(values, (bounds,))
        return columns


@helper
def _big_endian(buffer: U8, at: int, size: int) -> int:
    return shift_right(swap_bytes(load64(buffer, at)), 64 - 8 * size)


@helper
def _fault(cause: int, field: int, row: int) -> int:
    return row << 28 | field << 4 | cause


@helper
def _string(buffer: U8, at: int) -> tuple[int, int]:
    """The start and stop of the MessagePack string at `at`. The start is -1 if there is none."""
    tag = load8(buffer, at)
    if tag & 0xE0 == 0xA0:
        return at + 1, at + 1 + (tag & 31)
    if 0xD9 <= tag <= 0xDB:
        size = 1 << (tag - 0xD9)
        return at + 1 + size, at + 1 + size + _big_endian(buffer, at + 1, size)
    return -1, at


@helper
def _integer(buffer: U8, at: int) -> tuple[int, int]:
    """The MessagePack integer at `at`, and where it stops: -1 if there is none that fits int64."""
    tag = load8(buffer, at)
    if tag < 0x80 or tag >= 0xE0:
        return tag - (tag >> 7 << 8), at + 1
    if not 0xCC <= tag <= 0xD3:
        return 0, -1
    size = 1 << (tag & 3)
    if tag >= 0xD0:
        return swap_bytes(load64(buffer, at + 1)) >> (64 - 8 * size), at + 1 + size
    value = _big_endian(buffer, at + 1, size)
    return value, at + 1 + size if value >= 0 else -1


@helper
def _same(a: U8, a_start: int, a_stop: int, b: U8, b_start: int, b_stop: int) -> bool:
    if a_stop - a_start != b_stop - b_start:
        return False
    different = 0
    for i in range(a_stop - a_start):
        different |= load8(a, a_start + i) ^ load8(b, b_start + i)
    return different == 0


@kernel
def _maps(
    buffer: U8,
    starts: I64,
    stops: I64,
    keys: U8,
    key_starts: I64,
    key_stops: I64,
    kinds: I64,
    outputs: I64,
    seen: I64Out,
    words: I64Out,
    floats: F64Out,
) -> int:
    """Parse raw records into `words`, which is `[outputs, 2, rows]`. `floats` is the same memory."""
    rows, fields = len(starts), len(kinds)
    for row in range(rows):
        at, stop = starts[row] + PREFIX, stops[row]
        if load64(buffer, starts[row]) != stop - at:
            return _fault(_LENGTH, _NO_FIELD, row)
        tag = load8(buffer, at)
        size = 2 if tag == 0xDE else 4 if tag == 0xDF else 0
        if (_big_endian(buffer, at + 1, size) if size else tag - 0x80 if tag < 0x90 else -1) != fields:
            return _fault(_NO_MAP, _NO_FIELD, row)
        at += 1 + size
        for position in range(fields):
            start, at = _string(buffer, at)
            if start < 0 or at >= stop:
                return _fault(_NO_MAP, _NO_FIELD, row)
            field = position  # Keys are sorted as a rule, so the first guess is right.
            for _ in range(fields):
                if _same(buffer, start, at, keys, key_starts[field], key_stops[field]):
                    break
                field = (field + 1) % fields
            else:
                return _fault(_KEY, _NO_FIELD, row)
            if seen[field] == row:
                return _fault(_KEY, _NO_FIELD, row)
            seen[field] = row
            to, tag = 2 * rows * outputs[field] + row, load8(buffer, at)
            if kinds[field] == _STRING:
                start, at = _string(buffer, at)
                if start < 0:
                    return _fault(_VALUE, field, row)
                if outputs[field] >= 0:
                    words[to], words[to + rows] = start, at
            elif kinds[field] == _FLOAT and tag == 0xCB:
                if outputs[field] >= 0:
                    words[to] = _big_endian(buffer, at + 1, 8)
                at += 9
            elif kinds[field] == _FLOAT and tag == 0xCA:
                if outputs[field] >= 0:
                    floats[to] = np.uint32(_big_endian(buffer, at + 1, 4)).view(np.float32)
                at += 5
            else:
                value, at = _integer(buffer, at)
                if at < 0:
                    return _fault(_VALUE, field, row)
                if outputs[field] >= 0 and kinds[field] == _FLOAT:
                    floats[to] = value
                elif outputs[field] >= 0:
                    words[to] = value
            if at > stop:
                return _fault(_OVERRUN, field, row)
        if at != stop:
            return _fault(_SIZE, _NO_FIELD, row)
    return 0


@gil_kernel
def _split(buffer: U8, starts: I64, stops: I64, outputs: I64, spans: I64Out) -> int:
    """Find the fields of blob records. `spans` is `[outputs, 2, rows]`. A lone field has no length in front."""
    rows = len(starts)
    for row in range(rows):
        at, stop = starts[row] + PREFIX, stops[row]
        size = stop - at
        if size < 0 or load64(buffer, starts[row]) != size:
            return _fault(_LENGTH, _NO_FIELD, row)
        for field in range(len(outputs)):
            if len(outputs) > 1:
                size = _big_endian(buffer, at, 8)
                at += 8
                if not 0 <= size <= stop - at:
                    return _fault(_OVERRUN, field, row)
            if outputs[field] >= 0:
                to = 2 * rows * outputs[field] + row
                spans[to], spans[to + rows] = at, at + size
            at += size
        if at != stop:
            return _fault(_SIZE, _NO_FIELD, row)
    return 0


@gil_kernel
def _count(buffer: U8, starts: I64, stops: I64, packed: U8, integers: bool, item: int, bounds: I64Out) -> int:
    bounds[0] = 0
    for row in range(len(starts)):
        size = stops[row] - starts[row]
        if integers and packed[row]:
            count = _big_endian(buffer, starts[row], 4)
            if 4 + (count + 3) // 4 + count > size:
                return _fault(_PACKING, 0, row)
        else:
            count = size // item
            if count * item != size:
                return _fault(_ODD, 0, row)
        bounds[row + 1] = bounds[row] + count
    return 0


@helper
def _unpack_one(buffer: U8, at: int, code: int, out: U8Out, to: int, item: int) -> tuple[int, int]:
    """Store the integer at `at`. Gives where the next one starts, and bits that are set if it does not fit int32."""
    spare = 64 - (8 << code)
    value = load64(buffer, at) << spare >> spare
    if item == 8:
        store64(out, to, value)
    else:
        store32(out, to, value)
    return at + (1 << code), (value + (1 << 31)) >> 32


@helper
def _unpack(buffer: U8, start: int, stop: int, count: int, out: U8Out, to: int, item: int) -> int:
    """Four elements share a byte of width codes. They take at most 32 bytes, which the buffer's slack covers."""
    at, wide = start + 4 + (count + 3) // 4, 0
    for quad in range(count // 4):
        codes = load8(buffer, start + 4 + quad)
        for i in range(4):
            at, high = _unpack_one(buffer, at, codes >> (6 - 2 * i) & 3, out, to + (4 * quad + i) * item, item)
            wide |= high
        if at > stop:
            return _PACKING
    codes = load8(buffer, start + 4 + count // 4)
    for i in range(count % 4):
        at, high = _unpack_one(buffer, at, codes >> (6 - 2 * i) & 3, out, to + (count // 4 * 4 + i) * item, item)
        wide |= high
    return _PACKING if at != stop else _WIDE if item == 4 and wide else 0


@kernel
def _elements(
    buffer: U8, starts: I64, stops: I64, packed: U8, integers: bool, item: int, bounds: I64, out: U8Out
) -> int:
    for row in range(len(starts)):
        start, stop, count, to = starts[row], stops[row], bounds[row + 1] - bounds[row], bounds[row] * item
        cause = 0
        if not (integers and packed[row]):
            copy(out, to, buffer, start, stop - start)
        elif item == 8:  # With a constant size, each call compiles to a loop of its own.
            cause = _unpack(buffer, start, stop, count, out, to, 8)
        else:
            cause = _unpack(buffer, start, stop, count, out, to, 4)
        if cause:
            return _fault(cause, 0, row)
    return 0
