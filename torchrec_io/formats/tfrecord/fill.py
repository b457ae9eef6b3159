"""The second pass over a block of Examples: copy the located values to where they are wanted, in one call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..._native.jit import I64, U8, I64Out, U8Out, gil_kernel, helper, kernel
from ..._native.memory import (
    SLACK,
    address,
    bytes_at,
    clear,
    copy,
    copy_inline,
    data_of,
    item,
    load32,
    prefetch,
    prefetch_range,
    set_item,
    shift_right,
    store8,
    store32,
    store64,
)
from ..._native.wire import field_size, read_field, read_varints, short_varint
from ...columns.blobs import blank_bytes
from ...columns.column import Column, Columns
from ...columns.memory import allocator
from ...columns.padding import fill_of
from ...columns.placed import Placed, upcoming
from ...features import Feature
from ...storage.gather import View
from .framing import BLOCK_BYTES, BLOCK_RECORDS, FOOTER, HEADER, is_intact
from .locate import (
    ANY_KIND,
    BYTES,
    COLUMNS,
    FLAGS,
    FLOAT,
    IN_CONTEXT,
    IN_LISTS,
    INT64,
    MAX_COUNT,
    MAX_WIDTH,
    MIN_COUNT,
    MIN_WIDTH,
    PRESENT,
    Keys,
    count_values,
    like_steps,
    locate_records,
    open_feature,
    outputs_for,
)

# How a query's values are laid out. All but `_FLAT` are final, and take the content of a record's one bytes value.
_FLAT, _FIXED, _PADDED, _OBJECTS = range(4)

# What the kernel is told of each query. Arrays are given by their `id`.
# - `_FLAT`: `_SIZE` values go end to end to `_VALUES`, floats among integers to `_FLOATS`, and the offsets of rows and
#   of `_STEP_COUNT` steps to `_ROWS` and `_STEPS`.
# - `_FIXED`: `_VALUES` is the place in a list of the first batch's array. A row is `_SIZE` bytes.
# - `_PADDED`: the same, but `_ROWS` has each row's length and `_STEPS` each batch's width, in steps of `_SIZE` bytes.
#   The rest of a row is filled with the word `_PAD`, on the left if `_LEFT`.
# - `_OBJECTS`: `_VALUES` has the address of each row, and `_ROWS` its size.
_LAYOUT, _KIND, _SIZE, _VALUES, _FLOATS, _ROWS, _STEPS, _STEP_COUNT, _PAD, _LEFT, _NEXT_VALUE, _NEXT_STEP, _COLUMNS = (
    range(13)
)

LARGE = 2048
"""Smaller records are copied together sooner than they are visited twice in their maps."""
_FEW, _SHORT_ROW, _SCRATCH = 4, 8 << 10, 192 << 10
_LONGEST_BYTES = 32 << 20  # `Blobs` asks for huge pages from here on.


class Form(NamedTuple):
    """How values that are stored as `kind` can be copied into their final place. A step has `size` bytes."""

    layout: int
    kind: int
    size: int
    feature: Feature

    @property
    def is_fixed(self) -> bool:
        return self.layout == _FIXED


def direct_form(feature: Feature) -> Form | None:
    if feature.optional or isinstance(feature.shape, str) or None in feature.shape[1:] or not feature.unit:
        return None
    if feature.dtype == "bytes":
        return None if feature.shape or feature.encoding else Form(_OBJECTS, BYTES, 1, feature)
    if feature.encoding == "raw" and feature.dtype not in ("bool", "bfloat16", "str"):
        kind = BYTES
    elif not feature.encoding and feature.dtype in ("float32", "int64"):
        kind = FLOAT if feature.dtype == "float32" else INT64
    else:
        return None
    return Form(_FIXED if feature.is_fixed else _PADDED, kind, feature.unit * feature.numpy_dtype.itemsize, feature)


class Targets:
    """Where the values of each query are to go. Queries are added in order, and the caller keeps their columns."""

    def __init__(self, count: int, spans: np.ndarray) -> None:
        self._count, self.has_ranges = count, False
        hint = upcoming.get()
        self._batching = hint if hint and hint.edges[-1] == self._count > 0 else None
        self._edges = self._batching.edges if self._batching else np.array([0, self._count])
        self._rows = [stop - first for first, stop in itertools.pairwise(self._edges.tolist())]
        self._spans, self._queries, self._empty = spans.reshape(-1), spans.shape[1], allocator.get()
        self._table, self._arrays, self._held = list[int](), list[np.ndarray](), list[np.ndarray]()

    def add_flat(self, kind: int, size: int, values: np.ndarray, floats: np.ndarray, *offsets: np.ndarray) -> None:
        """Bytes values are not copied: `values` takes all their starts and then all their stops."""
        steps = (id(offsets[1]), len(offsets[1]) - 1) if offsets[1:] else (0, 0)
        self._table += _FLAT, kind, size, id(values), id(floats), id(offsets[0]), *steps, 0, 0, 0, 0
        self.has_ranges |= values.ndim > 1 and size > 0

    def add_direct(self, query: int, total: list[int], form: Form, name: str) -> Column | None:
        """The final column, unless the records are not all stored as `form` expects."""
        layout, kind, _, feature = form
        each = 1 if kind == BYTES else feature.unit
        is_even = total[PRESENT] == self._count and total[MIN_COUNT] == total[MAX_COUNT] == each
        if total[FLAGS] == IN_CONTEXT | kind:
            fits = is_even or (layout == _PADDED and kind != BYTES)
        else:
            fits = layout == _PADDED and kind != BYTES and total[FLAGS] == IN_LISTS | kind
            fits = fits and total[MIN_WIDTH] == total[MAX_WIDTH] == each
        if not fits:
            return None
        if layout != _FIXED:
            return self._add_padded(query, form, name) if layout == _PADDED else self._add_objects(query)
        return self.add_fixed(form, name)

    def add_fixed(self, form: Form, name: str) -> Column:
        _, kind, size, feature = form
        empty, shape, dtype = self._empty, feature.shape, feature.numpy_dtype
        arrays = [empty((rows, *shape), dtype) for rows in self._rows]
        self._table += _FIXED, kind, size, len(self._arrays), 0, 0, 0, 0, 0, 0, 0, 0
        self._arrays += arrays
        return Placed.of(arrays, self._batching, name) if self._batching else Column(arrays[0])

    def _add_padded(self, query: int, form: Form, name: str) -> Column | None:
        _, kind, size, feature = form
        dtype, batching = feature.numpy_dtype, self._batching
        if not batching or batching.padding.layout != "padded" or feature.default is not None or dtype.itemsize > 8:
            return None
        padding, limit = batching.padding, batching.padding.limit_for(name)
        lengths, offsets, widths, most = self._measure(query, kind, size if kind == BYTES else feature.unit)
        if not 0 <= most <= (math.inf if limit is None else limit):
            return None
        try:
            fill = fill_of(padding, name, dtype)
        except ValueError:  # The feature may never be padded, or by another name.
            return None
        word = 0 if fill is None else int(fill.repeat(8 // dtype.itemsize).view(np.int64)[0])
        if limit is not None or padding.multiple_of > 1:
            widths = np.asarray(padding.width(name, widths), np.int64)
        empty, inner = self._empty, feature.shape[1:]
        arrays = [empty((rows, width, *inner), dtype) for rows, width in zip(self._rows, widths.tolist())]
        left = padding.side == "left"
        self._table += _PADDED, kind, size, len(self._arrays), 0, id(lengths), id(widths), 0, word, left, 0, 0
        self._arrays += arrays
        self._held.append(widths)
        return Placed.of(arrays, batching, name, lengths, offsets)

    def _add_objects(self, query: int) -> Column | None:
        sizes, _, _, most = self._measure(query, BYTES, 1)
        if not 0 <= most < _LONGEST_BYTES:
            return None
        values, contents = blank_bytes(sizes)
        self._table += _OBJECTS, BYTES, 1, id(contents), 0, id(sizes), 0, 0, 0, 0, 0, 0
        self._held += contents, sizes
        return Column(values)

    def _measure(self, query: int, kind: int, unit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        found = (
            np.empty(self._count, np.int64),
            np.empty(self._count + 1, np.int64),
            np.empty(len(self._rows), np.int64),
        )
        return *found, _measure(self._spans, query, self._queries, kind == BYTES, unit, self._edges, *found)

    def fill(self, base: int, size: int, starts: np.ndarray, stops: np.ndarray, seals: np.ndarray) -> tuple[int, int]:
        """Copy from the buffer at `base`, and check any payloads that have `seals`. Returns what `_fill` does."""
        listed = self._listed(len(seals) > 0 or size < LARGE * self._count)
        return _fill(base, size, self._spans, self._edges, *listed, starts, stops, seals)

    def _listed(self, may_be_direct: bool) -> tuple[np.ndarray, np.ndarray]:
        if self._batching and may_be_direct:
            self._batching.is_direct = _FLAT not in self._table[_LAYOUT::_COLUMNS]
        return np.array(self._table, np.int64), np.fromiter(map(id, self._arrays), np.int64, len(self._arrays))

    @classmethod
    def read_fixed(cls, view: View, keys: Keys, forms: Mapping[str, Form]) -> Columns | None:
        """Features of fixed shapes, whose arrays can be made before any record is seen. None for any misfit."""
        targets = cls(len(view.starts), np.empty((0, len(forms)), np.int64))
        columns = {name: targets.add_fixed(form, name) for name, form in forms.items()}
        spans, totals, status, table = outputs_for(min(len(view.starts), _SCRATCH // 16 // len(forms) + 1), keys)
        records, wanted = (view.addresses, view.starts, view.stops), (keys.text, keys.bounds, keys.query_of)
        work = np.empty(_SCRATCH, np.uint8), spans, totals, status, table
        listed = targets._listed(True)
        return columns if _read_fixed(*records, *wanted, *work, targets._edges, *listed) else None


@gil_kernel
def _measure(
    spans: I64,
    query: int,
    queries: int,
    is_bytes: bool,
    unit: int,
    edges: I64,
    lengths: I64Out,
    offsets: I64Out,
    longest: I64Out,
) -> int:
    """Each row's steps of `unit` values, or bytes of its one value. Returns the most, or -1 if a step is not whole."""
    most = total = offsets[0] = 0
    for batch in range(len(longest)):
        widest = 0
        for row in range(edges[batch], edges[batch + 1]):
            extent = item(spans, 2 * (row * queries + query) + 1)
            length = extent & 0xFFFFFFFF
            if is_bytes:
                length = (extent >> 32) - 2
                while length > 0 and field_size(length) > extent >> 32:
                    length -= 1
            if length < 0 or (unit > 1 and length % unit):
                return -1
            length = length // unit if unit > 1 else length
            total, widest = total + length, max(widest, length)
            set_item(lengths, row, length)
            set_item(offsets, row + 1, total)
        longest[batch], most = widest, max(most, widest)
    return most


@helper
def _copy_values(buffer: U8, kind: int, at: int, end: int, count: int, values: int, size: int, done: int) -> bool:
    """Copy one list's `count` values to after the first `done` of the `size` at address `values`."""
    if kind == INT64:
        out = bytes_at(values, 8 * size)
        if count != 1 or end - at > 8:
            return read_varints(buffer, at, end, out, 8 * done)
        store64(out, 8 * done, short_varint(buffer, at, end - at))
    elif kind == FLOAT and count == 1:
        store32(bytes_at(values, 4 * size), 4 * done, load32(buffer, at))
    elif kind == FLOAT and count:
        copy(bytes_at(values, 4 * size), 4 * done, buffer, at, 4 * count)
    elif kind == BYTES:
        ranges = bytes_at(values, 16 * size)
        for value in range(done, done + count):
            _, start, at = read_field(buffer, at, end)
            store64(ranges, 8 * value, start)
            store64(ranges, 8 * (size + value), at)
    return True


@helper
def _pad(out: U8Out, word: int) -> None:
    if not word:
        clear(out, 0, len(out))
        return
    for at in range(len(out) >> 3):
        store64(out, 8 * at, word)
    for at in range(len(out) & -8, len(out)):
        store8(out, at, shift_right(word, 8 * (at & 7)))


@helper
def _copy_scalars(buffer: U8, spans: I64, span: int, stride: int, is_float: bool, out: U8Out) -> bool:
    """Fill `out` with the one value of each span from `span` on, unless an integer has more than eight bytes."""
    if is_float:
        for row in range(len(out) >> 2):
            store32(out, 4 * row, load32(buffer, item(spans, span + row * stride) >> 8))
        return True
    for row in range(len(out) >> 3):
        size = item(spans, span + row * stride + 1) >> 32
        if size > 8:
            return False
        store64(out, 8 * row, short_varint(buffer, item(spans, span + row * stride) >> 8, size))
    return True


@helper
def _fill_block(
    buffer: U8, spans: I64, span: int, stride: int, first: int, stop: int, target: I64Out, to: int, room: int
) -> int:
    """Copy one query of some records, whose rows of `room` bytes start at the address `to` unless they are flat.

    Returns the record at fault, or -1. A mapped file may have changed since it was located, so no size is trusted.
    """
    layout, kinds, unit = target[_LAYOUT], target[_KIND], target[_SIZE]
    values, floats, size, done, step = to, to, unit, target[_NEXT_VALUE], target[_NEXT_STEP]
    has_steps = layout == _FLAT and target[_STEPS] != 0
    rows = bytes_at(data_of(target[_ROWS]) if target[_ROWS] else 0, 8 * stop + 8)
    steps = bytes_at(data_of(target[_STEPS]) if has_steps else 0, 8 * target[_STEP_COUNT] + 8)
    if layout == _FLAT:
        floats = data_of(target[_FLOATS])
    elif layout == _PADDED and room <= _SHORT_ROW:  # One call is quicker than one for each row.
        _pad(bytes_at(to, room * (stop - first)), target[_PAD])
    for record in range(first, stop):
        place, extent = item(spans, span), item(spans, span + 1)
        span, at, end = span + stride, place >> 8, (place >> 8) + (extent >> 32)
        if layout != _FLAT:
            used = unit if layout == _FIXED else unit * item(rows, record)
            values = item(bytes_at(to, 8 * stop), record) if layout == _OBJECTS else to + room * (record - first)
            if layout == _PADDED:
                if room > _SHORT_ROW:
                    _pad(bytes_at(values if target[_LEFT] else values + used, room - used), target[_PAD])
                values += (room - used) * target[_LEFT]
            floats, size, done = values, used >> (0 if kinds == BYTES else 2 if kinds == FLOAT else 3), 0
        if place & IN_LISTS:
            while at < end:
                _, start, after = read_field(buffer, at, end)
                kind, start, _ = open_feature(buffer, start, after)
                width, header, length = count_values(buffer, kind, start, after), start - at, after - at
                run, out = like_steps(buffer, kind, at, start, after, end), floats if kind == FLOAT else values
                if width < 0 or (width and not kind & kinds) or done + run * width > size:
                    return record
                if has_steps and step + run > target[_STEP_COUNT]:
                    return record
                for _ in range(run):
                    if kind == FLOAT and width >= 16:
                        copy_inline(bytes_at(out, 4 * size), 4 * done, buffer, at + header, 4 * width)
                    elif not _copy_values(buffer, kind, at + header, at + length, width, out, size, done):
                        return record
                    at, done = at + length, done + width
                    if has_steps:
                        step += 1
                        set_item(steps, step, done)
        elif layout != _FLAT and kinds == BYTES:
            at = read_field(buffer, at, end)[1]
            if end - at != size:
                return record
            copy(bytes_at(values, size), 0, buffer, at, size)
        elif place & ANY_KIND:
            count, out = extent & 0xFFFFFFFF, floats if place & FLOAT else values
            if done + count > size or (has_steps and step == target[_STEP_COUNT]):
                return record
            if not _copy_values(buffer, place & ANY_KIND, at, end, count, out, size, done):
                return record
            done += count
            if has_steps:
                step += 1
                set_item(steps, step, done)
        if layout == _FLAT:
            set_item(rows, record + 1, step if has_steps else done)
    target[_NEXT_VALUE], target[_NEXT_STEP] = done, step
    return -1


@helper
def _fill_queries(
    buffer: U8, spans: I64, first: int, stop: int, targets: I64Out, arrays: I64, batch: int, row: int
) -> tuple[int, int]:
    """Copy each query in turn of some records, the first of which is this row of this batch."""
    queries = len(targets) // _COLUMNS
    for query in range(queries):
        target = targets[query * _COLUMNS : (query + 1) * _COLUMNS]
        layout, kind, room, span = target[_LAYOUT], target[_KIND], target[_SIZE], 2 * (first * queries + query)
        if layout == _PADDED:
            room *= item(bytes_at(data_of(target[_STEPS]), 8 * batch + 8), batch)
        if layout == _FIXED or layout == _PADDED:
            to = data_of(arrays[target[_VALUES] + batch]) + room * row
        else:
            to = data_of(target[_VALUES])
        if layout == _FIXED and kind != BYTES and room == (4 if kind == FLOAT else 8):
            if _copy_scalars(buffer, spans, span, 2 * queries, kind == FLOAT, bytes_at(to, room * (stop - first))):
                continue
        wrong = _fill_block(buffer, spans, span, 2 * queries, first, stop, target, to, room)
        if wrong >= 0:
            return wrong, query
    return -1, -1


@kernel
def _fill(
    base: int, size: int, spans: I64, edges: I64, targets: I64Out, arrays: I64, starts: I64, stops: I64, seals: I64
) -> tuple[int, int]:
    """Returns the record and query of a varint that is too long, a raw value of another size or a bad CRC, or -1."""
    buffer, queries = bytes_at(base, size), len(targets) // _COLUMNS
    for at in range(0, len(targets), _COLUMNS):
        for offsets in (targets[at + _ROWS], targets[at + _STEPS]):
            if offsets and targets[at + _LAYOUT] == _FLAT:
                store64(bytes_at(data_of(offsets), 8), 0, 0)
    for batch in range(len(edges) - 1):
        stop = edges[batch]
        while stop < edges[batch + 1]:
            first, read = stop, 0
            while stop < min(first + BLOCK_RECORDS, edges[batch + 1]) and read < BLOCK_BYTES:
                read += stops[stop] - starts[stop]
                stop += 1
            if queries > _FEW:  # Taking them feature by feature would hide from the processor that they come in order.
                for at in range(16 * queries * stop, min(16 * queries * (2 * stop - first), 8 * len(spans)), 64):
                    prefetch(address(spans, at, 0))
                for at in range(
                    stops[stop - 1], stops[min(2 * stop - first, len(stops)) - 1] if not len(seals) else 0, 64
                ):
                    prefetch(base + at)
            wrong, query = _fill_queries(buffer, spans, first, stop, targets, arrays, batch, first - edges[batch])
            if wrong >= 0:
                return wrong, query
            for record in range(first, stop if len(seals) else first):
                later = min(record + stop - first, len(seals) - 1)  # It will be in the next block.
                prefetch_range(starts[later] - HEADER, stops[later])
                if not is_intact(buffer, starts[record], stops[record], seals[record], starts[later] + 1024):
                    return record, 0
    return -1, -1


@kernel
def _read_fixed(
    origins: I64,
    starts: I64,
    stops: I64,
    text: U8,
    bounds: I64,
    query_of: I64,
    scratch: U8Out,
    spans: I64Out,
    totals: I64Out,
    status: I64Out,
    table: I64Out,
    edges: I64,
    targets: I64Out,
    arrays: I64,
) -> bool:
    """Copy, check, locate and fill a few records at a time, in the same scratch space. False for any misfit."""
    none = status[:0]
    for batch in range(len(edges) - 1):
        stop = edges[batch]
        while stop < edges[batch + 1]:
            first, before = stop, starts[stop] - HEADER
            while stop < min(first + len(status), edges[batch + 1]) and stops[stop] - before + FOOTER + SLACK <= len(
                scratch
            ):
                stop += 1
            count, base, size = stop - first, address(scratch, 0, 0) - before, before + len(scratch)
            if not count:
                return False
            _, faults = locate_records(
                base,
                size,
                starts[first:stop],
                stops[first:stop],
                text,
                bounds,
                query_of,
                False,
                table,
                spans,
                totals,
                status,
                origins[first:stop],
                none,
            )
            for query in range(len(targets) // _COLUMNS):
                kind, total = targets[query * _COLUMNS + _KIND], totals[query * COLUMNS :]
                each = 1 if kind == BYTES else targets[query * _COLUMNS + _SIZE] // (4 if kind == FLOAT else 8)
                is_even = total[PRESENT] == count and total[MIN_COUNT] == each and total[MAX_COUNT] == each
                if faults or total[FLAGS] != IN_CONTEXT | kind or not is_even:
                    return False
            for at in range(0, count, BLOCK_RECORDS):
                end, row = min(at + BLOCK_RECORDS, count), first + at - edges[batch]
                if _fill_queries(bytes_at(base, size), spans, at, end, targets, arrays, batch, row)[0] >= 0:
                    return False
    return True
