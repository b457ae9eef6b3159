"""The second pass over a block of Examples: copy the located values to where they are wanted, in one call."""

from __future__ import annotations

from ..._native.jit import I64, U8, I64Out, U8Out, gil_kernel, helper, kernel
from ..._native.memory import (
    address,
    bytes_at,
    clear,
    copy,
    copy_inline,
    data_of,
    fence,
    item,
    load32,
    prefetch,
    prefetch_range,
    set_item,
    shift_right,
    store8,
    store32,
    store64,
    stream,
    stream_zeros,
)
from ..._native.wire import field_size, read_field, read_varints, short_varint
from .framing import BLOCK_BYTES, BLOCK_RECORDS, HEADER, is_intact
from .locate import (
    ALL_MEMORY,
    ANY_KIND,
    BYTES,
    FLOAT,
    IN_LISTS,
    INT64,
    count_values,
    like_steps,
    looks_even,
    open_feature,
)

# How a query's values are laid out. All but `FLAT` are final, and take the content of a record's one bytes value.
FLAT, FIXED, PADDED, OBJECTS = range(4)

# What the kernel is told of each query. Arrays are given by their `id`.
# - `FLAT`: `SIZE` values go end to end to `ARRAY`, floats among integers to `_FLOATS`, and the offsets of rows and
#   of `_STEP_COUNT` steps to `_ROWS` and `_STEPS`.
# - `FIXED`: `ARRAY` is the place in a list of the first batch's array, or of one for all of them if `_JOINT`. A row is
#   `SIZE` bytes.
# - `PADDED`: the same, but `_ROWS` has each row's length and `_STEPS` each batch's width, in steps of `SIZE` bytes.
#   The rest of a row is filled with the word `_PAD`, on the left if `_LEFT`.
# - `OBJECTS`: `ARRAY` has the address of each row, and `_ROWS` its size.
LAYOUT, KIND, SIZE, ARRAY, _FLOATS, _ROWS, _STEPS, _STEP_COUNT, _PAD, _LEFT = range(10)
_JOINT, _NEXT_VALUE, _NEXT_STEP, FIELDS = range(10, 14)

_FEW, _SHORT_ROW, _STREAMED = 4, 8 << 10, 1024


@gil_kernel
def measure(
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
def _pad(out: U8Out, word: int, streams: bool) -> None:
    if not word and streams:
        stream_zeros(out, 0, len(out))
        return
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
    layout, kinds, unit = target[LAYOUT], target[KIND], target[SIZE]
    values, floats, size, done, step = to, to, unit, target[_NEXT_VALUE], target[_NEXT_STEP]
    in_maps = len(buffer) == ALL_MEMORY
    streams = in_maps and layout != FLAT and (layout != PADDED or room > _SHORT_ROW)
    has_steps = layout == FLAT and target[_STEPS] != 0
    rows = bytes_at(data_of(target[_ROWS]) if target[_ROWS] else 0, 8 * stop + 8)
    steps = bytes_at(data_of(target[_STEPS]) if has_steps else 0, 8 * target[_STEP_COUNT] + 8)
    if layout == FLAT:
        floats = data_of(target[_FLOATS])
    elif layout == PADDED and room <= _SHORT_ROW:  # One call is quicker than one for each row.
        _pad(bytes_at(to, room * (stop - first)), target[_PAD], False)
    for record in range(first, stop):
        place, extent = item(spans, span), item(spans, span + 1)
        span, at, end = span + stride, place >> 8, (place >> 8) + (extent >> 32)
        if layout != FLAT:
            used = unit if layout == FIXED else unit * item(rows, record)
            values = item(bytes_at(to, 8 * stop), record) if layout == OBJECTS else to + room * (record - first)
            if layout == PADDED:
                if room > _SHORT_ROW:
                    _pad(bytes_at(values if target[_LEFT] else values + used, room - used), target[_PAD], True)
                values += (room - used) * target[_LEFT]
            floats, size, done = values, used >> (0 if kinds == BYTES else 2 if kinds == FLOAT else 3), 0
        if place & IN_LISTS:
            is_first = in_maps
            while at < end:
                _, start, after = read_field(buffer, at, end)
                kind, start, _ = open_feature(buffer, start, after)
                width, header, length = count_values(buffer, kind, start, after), start - at, after - at
                run, out = like_steps(buffer, kind, at, start, after, end), floats if kind == FLOAT else values
                if width < 0 or (width and not kind & kinds) or done + run * width > size:
                    return record
                if has_steps and step + run > target[_STEP_COUNT]:
                    return record
                if is_first and at + run * length < end and looks_even(buffer, kind, at, start, after, end):
                    return record
                is_first = False
                for _ in range(run):
                    if kind == FLOAT and streams and not width & 3:
                        stream(bytes_at(out, 4 * size), 4 * done, buffer, at + header, 4 * width)
                    elif kind == FLOAT and width >= 16:
                        copy_inline(bytes_at(out, 4 * size), 4 * done, buffer, at + header, 4 * width)
                    elif not _copy_values(buffer, kind, at + header, at + length, width, out, size, done):
                        return record
                    at, done = at + length, done + width
                    if has_steps:
                        step += 1
                        set_item(steps, step, done)
        elif layout != FLAT and kinds == BYTES:
            at = read_field(buffer, at, end)[1]
            if end - at != size:
                return record
            if streams and size >= _STREAMED:
                stream(bytes_at(values, size), 0, buffer, at, size)
            else:
                copy(bytes_at(values, size), 0, buffer, at, size)
        elif place & ANY_KIND:
            count, out = extent & 0xFFFFFFFF, floats if place & FLOAT else values
            if done + count > size or (has_steps and step == target[_STEP_COUNT]):
                return record
            if streams and place & FLOAT and 4 * count >= _STREAMED:
                stream(bytes_at(out, 4 * size), 4 * done, buffer, at, 4 * count)
            elif not _copy_values(buffer, place & ANY_KIND, at, end, count, out, size, done):
                return record
            done += count
            if has_steps:
                step += 1
                set_item(steps, step, done)
        if layout == FLAT:
            set_item(rows, record + 1, step if has_steps else done)
    target[_NEXT_VALUE], target[_NEXT_STEP] = done, step
    return -1


@helper
def address_of_row(target: I64, arrays: I64, room: int, edges: I64, batch: int, record: int) -> int:
    batch = 0 if target[_JOINT] else batch
    return data_of(arrays[target[ARRAY] + batch]) + room * (record - edges[batch])


@helper
def fill_queries(
    buffer: U8, spans: I64, first: int, stop: int, targets: I64Out, arrays: I64, edges: I64, batch: int, record: int
) -> tuple[int, int]:
    """Copy each query in turn of some spans' records, which are in this batch from this record on."""
    queries = len(targets) // FIELDS
    for query in range(queries):
        target = targets[query * FIELDS : (query + 1) * FIELDS]
        layout, kind, room, span = target[LAYOUT], target[KIND], target[SIZE], 2 * (first * queries + query)
        if layout == PADDED:
            room *= item(bytes_at(data_of(target[_STEPS]), 8 * batch + 8), batch)
        if layout == FIXED or layout == PADDED:
            to = address_of_row(target, arrays, room, edges, batch, record)
        else:
            to = data_of(target[ARRAY])
        if layout == FIXED and kind != BYTES and room == (4 if kind == FLOAT else 8):
            if _copy_scalars(buffer, spans, span, 2 * queries, kind == FLOAT, bytes_at(to, room * (stop - first))):
                continue
        wrong = _fill_block(buffer, spans, span, 2 * queries, first, stop, target, to, room)
        if wrong >= 0:
            return wrong, query
    return -1, -1


@kernel
def fill(
    base: int, size: int, spans: I64, edges: I64, targets: I64Out, arrays: I64, starts: I64, stops: I64, seals: I64
) -> tuple[int, int]:
    """Returns the record and query of a varint that is too long, a raw value of another size or a bad CRC, or -1."""
    buffer, queries = bytes_at(base, size), len(targets) // FIELDS
    for at in range(0, len(targets), FIELDS):
        for offsets in (targets[at + _ROWS], targets[at + _STEPS]):
            if offsets and targets[at + LAYOUT] == FLAT:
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
            wrong, query = fill_queries(buffer, spans, first, stop, targets, arrays, edges, batch, first)
            if wrong >= 0:
                return wrong, query
            for record in range(first, stop if len(seals) else first):
                later = min(record + stop - first, len(seals) - 1)  # It will be in the next block.
                prefetch_range(starts[later] - HEADER, stops[later])
                if not is_intact(buffer, starts[record], stops[record], seals[record], starts[later] + 1024):
                    return record, 0
    fence()
    return -1, -1
