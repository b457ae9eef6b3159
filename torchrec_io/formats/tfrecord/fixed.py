"""Both passes in one call, for small Examples whose features all have fixed shapes."""

from __future__ import annotations

from ..._native.jit import I64, U8, I64Out, U8Out, helper, kernel
from ..._native.memory import (
    SLACK,
    address,
    bytes_at,
    item,
    load32,
    set_item,
    store32,
    store64,
)
from ..._native.wire import FIELD_1, read_field, short_varint
from .fill import (
    FIELDS,
    KIND,
    SIZE,
    address_of_row,
    fill_queries,
)
from .framing import BLOCK_RECORDS, FOOTER, HEADER, copy_checked
from .locate import (
    BYTES,
    COLUMNS,
    FLAGS,
    FLOAT,
    IN_CONTEXT,
    MAX_COUNT,
    MIN_COUNT,
    PATTERN,
    PRESENT,
    locate_records,
    match,
    pattern_at,
)


@helper
def _fill_alike(
    buffer: U8,
    starts: I64,
    stops: I64,
    patterns: I64,
    cursors: I64Out,
    targets: I64,
    arrays: I64,
    edges: I64,
    batch: int,
    first: int,
) -> bool:
    """Walk some records side by side, if each has just the numbers of the patterns, in their order."""
    for record in range(len(starts)):
        tag, cursors[record], end = read_field(buffer, starts[record], stops[record])
        if tag != FIELD_1 or end != stops[record]:
            return False
    for at in range(0, len(targets) // FIELDS * PATTERN, PATTERN):
        pattern = pattern_at(patterns, at)
        if not pattern[0]:
            return False
        query, flags, _, _ = match(buffer, starts[0], starts[0], pattern)
        to = address_of_row(targets[query * FIELDS :], arrays, 4 if flags & FLOAT else 8, edges, batch, first)
        for record in range(len(starts)):
            _, _, start, size = match(buffer, item(cursors, record), item(stops, record), pattern)
            if not size:
                return False
            if flags & FLOAT:
                store32(bytes_at(to + 4 * record, 4), 0, load32(buffer, start))
            else:
                store64(bytes_at(to + 8 * record, 8), 0, short_varint(buffer, start, size))
            set_item(cursors, record, start + size)
    for record in range(len(starts)):
        if cursors[record] != stops[record]:
            return False
    return True


@kernel
def read_fixed(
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
    none, patterns, is_learnt = status[:0], table[len(table) >> 1 :], False
    for batch in range(len(edges) - 1):
        stop = edges[batch]
        while stop < edges[batch + 1]:
            first, before = stop, starts[stop] - HEADER
            if is_learnt:
                last = min(first + min(BLOCK_RECORDS, len(status)), edges[batch + 1])
                if stops[last - 1] - before + FOOTER + SLACK <= len(scratch):
                    buffer = bytes_at(address(scratch, 0, 0) - before, before + len(scratch))
                    if not copy_checked(buffer, starts, stops, origins, first, last):
                        return False
                    own = starts[first:last], stops[first:last]
                    if _fill_alike(buffer, *own, patterns, status, targets, arrays, edges, batch, first):
                        stop = last
                        continue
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
            for query in range(len(targets) // FIELDS):
                kind, total = targets[query * FIELDS + KIND], totals[query * COLUMNS :]
                each = 1 if kind == BYTES else targets[query * FIELDS + SIZE] // (4 if kind == FLOAT else 8)
                is_even = total[PRESENT] == count and total[MIN_COUNT] == each and total[MAX_COUNT] == each
                if faults or total[FLAGS] != IN_CONTEXT | kind or not is_even:
                    return False
            is_learnt = patterns[PATTERN * (len(targets) // FIELDS - 1)] != 0
            for at in range(0, count, BLOCK_RECORDS):
                end, buffer = min(at + BLOCK_RECORDS, count), bytes_at(base, size)
                if fill_queries(buffer, spans, at, end, targets, arrays, edges, batch, first + at)[0] >= 0:
                    return False
    return True
