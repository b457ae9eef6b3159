"""The first of two passes over a block of Examples: find each wanted feature and count its values.

The kernel takes only the canonical wire form, which is what protobuf's own serialiser writes. Any other record is
rewritten by the protobuf library first, so the result is always what that library would give.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._native.jit import I64, U8, I64Out, helper, kernel
from ..._native.memory import (
    SLACK,
    address_of,
    bytes_at,
    clear,
    item,
    load8,
    load16,
    load32,
    load64,
    multiply,
    prefetch,
    set_item,
    shift_right,
    trailing_zeros,
    with_slack,
)
from ..._native.wire import FIELD_1, FIELD_2, FIELD_3, count_varints, read_field
from ...columns.blobs import Blobs
from ...columns.codecs import protos
from ...columns.column import offsets_of
from ...errors import NotExampleError, RowError
from ...storage.gather import View
from .framing import copy_some

# What a span holds: a mask of these. The kinds are numbered as their fields are.
BYTES, FLOAT, INT64, IN_CONTEXT, IN_LISTS = 1, 2, 4, 8, 16
KINDS = {BYTES: "bytes", FLOAT: "float32", INT64: "int64"}
ANY_KIND = BYTES | FLOAT | INT64
_IRREGULAR = 32

# The columns of the totals. A count is a record's values, and a width is a step's.
FLAGS, PRESENT, VALUES, STEPS, MIN_COUNT, MAX_COUNT, MIN_STEPS, MAX_STEPS, MIN_WIDTH, MAX_WIDTH, COLUMNS = range(11)
UNSET = 1 << 62

ALL_MEMORY = 1 << 55
"""The size of a buffer at address 0, in which offsets are addresses."""
_NONE = np.empty(0, np.int64)
_PREFETCHED, _GUESSED = 16, 4
PATTERN = 8  # The words that `_learn` notes for each entry of the first record.

SECTION_SUFFIXES = ("@context", "@feature_lists")
"""Added to a name to pick one of two features that share it."""

_FINE, _REWRITE, _UNKNOWN_KEY, _IN_BOTH = range(4)
_NOT_AN_EXAMPLE = "the payload is not an Example or a SequenceExample; pass raw=True to read it as bytes"


class Keys:
    """The keys to look for. A query is a key and its section: 0 for the context, 1 for the lists, None for either."""

    def __init__(self, queries: Sequence[tuple[str, int | None]]) -> None:
        self.queries = list(queries)
        numbers = {key: number for number, key in enumerate(dict.fromkeys(key for key, _ in queries))}
        encoded = [key.encode() for key in numbers]
        self.text, self.bounds = with_slack(*encoded), offsets_of([len(key) for key in encoded])
        self.query_of = np.full(2 * len(numbers), -1, np.int64)
        for query, (key, section) in enumerate(queries):
            for where in (0, 1) if section is None else (section,):
                self.query_of[2 * numbers[key] + where] = query

    @classmethod
    def for_names(cls, names: Sequence[str]) -> Keys:
        return cls([split_name(name) for name in names])


def split_name(name: str) -> tuple[str, int | None]:
    for section, suffix in enumerate(SECTION_SUFFIXES):
        if name.endswith(suffix):
            return name.removesuffix(suffix), section
    return name, None


class Located(NamedTuple):
    """`spans[record, query]` is (start << 8 | flags, size << 32 | count), or zeros; `totals[query]` sums them up."""

    buffer: np.ndarray
    spans: np.ndarray
    totals: np.ndarray


def locate(payloads: Blobs, keys: Keys, stop_at_unknown: bool = False) -> Located:
    """Find the keys in every payload, or in those before the first that has another key. Raises `RowError`."""
    count, queries = len(payloads), len(keys.queries)
    spans, totals, status, table = outputs_for(count, keys)
    wanted = keys.text, keys.bounds, keys.query_of, stop_at_unknown
    for rewritten in (False, True):
        records = address_of(payloads.buffer), len(payloads.buffer), payloads.starts, payloads.stops
        done, faults = _locate(*records, *wanted, table, spans, totals, status, _NONE, _NONE)
        if not faults:
            break
        rows = np.flatnonzero(status[:done])
        if rewritten:
            raise _explain(int(rows[0]), int(status[rows[0]]), payloads, keys)
        payloads = _rewritten(payloads, rows)
    return Located(payloads.buffer, spans.reshape(count, queries, 2)[:done], totals.reshape(queries, COLUMNS))


def locate_in_maps(view: View, keys: Keys, seals: np.ndarray) -> Located | None:
    """`locate` for unchecked payloads where they are mapped, or None unless all are canonical. Spans hold addresses.

    `seals` takes the CRC that was stored after each payload before it was looked at. Steps that `looks_even` are
    counted without being read, so filling has to see that they are.
    """
    return _at_once(keys.text[:0], (0, ALL_MEMORY, view.addresses, view.ends), keys, _NONE, seals)


def copy_and_locate(view: View, keys: Keys) -> Located | None:
    """Copy mapped payloads to a buffer, check them and `locate`. None unless all are intact and canonical."""
    buffer = np.empty(view.size + SLACK, np.uint8)
    records = address_of(buffer), len(buffer), view.starts, view.stops
    return _at_once(buffer, records, keys, view.addresses, _NONE)


def _at_once(
    buffer: np.ndarray,
    records: tuple[int, int, np.ndarray, np.ndarray],
    keys: Keys,
    origins: np.ndarray,
    seals: np.ndarray,
) -> Located | None:
    count, queries = len(records[2]), len(keys.queries)
    spans, totals, status, table = outputs_for(count, keys)
    wanted = keys.text, keys.bounds, keys.query_of, False
    if _locate(*records, *wanted, table, spans, totals, status, origins, seals)[1]:
        return None
    return Located(buffer, spans.reshape(count, queries, 2), totals.reshape(queries, COLUMNS))


def outputs_for(count: int, keys: Keys) -> list[np.ndarray]:
    sizes = count * len(keys.queries) * 2, len(keys.queries) * COLUMNS, count, 32 << len(keys.bounds).bit_length()
    return [np.empty(size, np.int64) for size in sizes]


def parse_example(payload: memoryview, row: int) -> Any:
    """The payload as protobuf reads it. Other messages often parse too, but only as unknown fields or nonsense keys."""
    example = protos.parse("SequenceExample", payload)
    if example is None or (len(payload) and not example.ListFields()):
        raise RowError(row, _NOT_AN_EXAMPLE, kind=NotExampleError)
    for key, feature in example.context.feature.items():
        if not feature.WhichOneof("kind") and any(character < " " for character in key):
            raise RowError(row, _NOT_AN_EXAMPLE, kind=NotExampleError)
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() < size and not (example.context.feature or example.feature_lists.feature_list):
        raise RowError(row, _NOT_AN_EXAMPLE, kind=NotExampleError)
    return example


def keys_in(payload: memoryview, row: int) -> list[tuple[str, int]]:
    example = parse_example(payload, row)
    return [(key, 0) for key in example.context.feature] + [(key, 1) for key in example.feature_lists.feature_list]


def _rewritten(payloads: Blobs, rows: np.ndarray) -> Blobs:
    canonical = [parse_example(payloads.view(row), row).SerializeToString() for row in rows.tolist()]
    kept = payloads.buffer[: payloads.stops.max()]
    bounds = len(kept) + offsets_of([len(payload) for payload in canonical])
    starts, stops = payloads.starts.copy(), payloads.stops.copy()
    starts[rows], stops[rows] = bounds[:-1], bounds[1:]
    return Blobs(with_slack(kept.data, *canonical), starts, stops)


def _explain(row: int, status: int, payloads: Blobs, keys: Keys) -> RowError:
    found = keys_in(payloads.view(row), row)
    for key, section in keys.queries:
        if status == _IN_BOTH and section is None and (key, 0) in found and (key, 1) in found:
            names = " or ".join(repr(key + suffix) for suffix in SECTION_SUFFIXES)
            return RowError(row, f"is both in the context and a feature list; ask for {names}", key)
    return RowError(row, _NOT_AN_EXAMPLE, kind=NotExampleError)


@helper
def _key_words(buffer: U8, at: int, end: int) -> tuple[int, int, int]:
    """The first and last eight bytes of a key, which tell short keys apart, and a hash of all of it."""
    first = load64(buffer, at) & shift_right(-1, max(64 - 8 * (end - at), 0)) if end > at else 0
    last = load64(buffer, max(end - 8, at)) if end - at > 8 else 0
    value = multiply(first, 0x5851F42D4C957F2D) ^ last
    while at + 16 < end:
        at += 8
        value = multiply(value ^ shift_right(value, 29), 0x5851F42D4C957F2D) ^ load64(buffer, at)
    return first, last, shift_right(multiply(value ^ shift_right(value, 29), 0x2545F4914F6CDD1D), 44)


@helper
def _fill_table(text: U8, bounds: I64, table: I64Out) -> None:
    """An open hash table whose rows are a key's number, size, first word and last word."""
    for row in range(0, len(table), 4):
        table[row] = -1
    for key in range(len(bounds) - 1):
        first, last, place = _key_words(text, bounds[key], bounds[key + 1])
        row = 4 * place & (len(table) - 1)
        while table[row] >= 0:
            row = (row + 4) & (len(table) - 1)
        table[row], table[row + 1], table[row + 2], table[row + 3] = key, bounds[key + 1] - bounds[key], first, last


@helper
def _find_key(buffer: U8, at: int, end: int, text: U8, bounds: I64, table: I64) -> int:
    first, last, place = _key_words(buffer, at, end)
    while True:
        row = 4 * place & (len(table) - 1)
        key = item(table, row)
        if key < 0:
            return -1
        if not (item(table, row + 1) ^ (end - at)) | (item(table, row + 2) ^ first) | (item(table, row + 3) ^ last):
            inside = 8
            while at + inside + 8 < end and load64(buffer, at + inside) == load64(text, item(bounds, key) + inside):
                inside += 8
            if at + inside + 8 >= end:
                return key
        place += 1


@helper
def _open_entry(buffer: U8, at: int, end: int) -> tuple[int, int, int, int]:
    """The key's start and stop and the value's start and stop in a map entry. The first is -1 if it is irregular."""
    word = load32(buffer, at)
    if word & 0x80FF80FF == FIELD_1 << 16 | FIELD_1:  # Under 128 bytes, so each size is one byte.
        key_stop, stop = at + 4 + (word >> 24), at + 2 + (word >> 8 & 0xFF)
        if key_stop + 2 <= stop <= end and load16(buffer, key_stop) == (stop - key_stop - 2) << 8 | FIELD_2:
            return at + 4, key_stop, key_stop + 2, stop
    entry_tag, inside, entry_stop = read_field(buffer, at, end)
    key_tag, key_start, key_stop = read_field(buffer, inside, entry_stop)
    value_tag, start, stop = read_field(buffer, key_stop, entry_stop)
    if entry_tag != FIELD_1 or key_tag != FIELD_1 or value_tag != FIELD_2 or stop != entry_stop:
        return -1, end, end, end
    return key_start, key_stop, start, stop


@helper
def open_feature(buffer: U8, at: int, end: int) -> tuple[int, int, int]:
    """The kind of a Feature message and the range of its values: packed numbers, or a field for each bytes value."""
    if at == end:
        return 0, end, end
    word, size = load32(buffer, at), end - at
    if 4 <= size < 128 and word >> 8 == (size - 4) << 16 | FIELD_1 << 8 | (size - 2):
        if word & 0xFF == FIELD_3 or word & 0xFF == FIELD_2:
            return FLOAT if word & 0xFF == FIELD_2 else INT64, at + 4, end
    tag, start, stop = read_field(buffer, at, end)
    if stop != end or not (tag == FIELD_1 or tag == FIELD_2 or tag == FIELD_3):
        return _IRREGULAR, end, end
    kind = 1 << ((tag >> 3) - 1)
    if kind != BYTES and start < end:
        tag, start, stop = read_field(buffer, start, end)
        if tag != FIELD_1 or stop != end:
            return _IRREGULAR, end, end
    return kind, start, end


@helper
def count_values(buffer: U8, kind: int, at: int, end: int) -> int:
    """The values in the range that `open_feature` gave, or -1 if they are malformed."""
    if at == end:
        return 0
    if kind == FLOAT:
        return -1 if (end - at) & 3 else (end - at) >> 2
    if kind == INT64:
        return -1 if load8(buffer, end - 1) & 0x80 else count_varints(buffer, at, end)
    count = 0
    while at < end:
        tag, _, at = read_field(buffer, at, end)
        if tag != FIELD_1:
            return -1
        count += 1
    return count


@helper
def _widen(totals: I64Out, least: int, value: int) -> None:
    """Widen the range at `least` and `least + 1` to take in a value."""
    if value < item(totals, least):
        set_item(totals, least, value)
    if value > item(totals, least + 1):
        set_item(totals, least + 1, value)


@helper
def _has_same_header(buffer: U8, at: int, other: int, size: int) -> bool:
    difference = 0
    for offset in (0, (size - 4) >> 1, size - 4):
        difference |= load32(buffer, at + offset) ^ load32(buffer, other + offset)
    return not difference


@helper
def like_steps(buffer: U8, kind: int, at: int, values: int, stop: int, end: int) -> int:
    """How many steps in a row, from the one at `at`, are floats with the same header and so the same width."""
    run, other = 1, stop
    if kind == FLOAT and 6 <= values - at <= 12:
        while other + stop - at <= end and _has_same_header(buffer, at, other, values - at):
            run, other = run + 1, other + stop - at
    return run


@helper
def looks_even(buffer: U8, kind: int, at: int, values: int, stop: int, end: int) -> bool:
    """Whether all the steps are probably like the first, judging by the last."""
    is_whole = kind == FLOAT and 6 <= values - at <= 12 and not (end - at) % (stop - at)
    return is_whole and _has_same_header(buffer, at, end - (stop - at), values - at)


@helper
def _count_steps(buffer: U8, at: int, end: int, totals: I64Out, total: int, guesses: bool) -> tuple[int, int]:
    """The flags and the count of values of a FeatureList message. Whoever asks for `guesses` must check them."""
    flags, count, steps = IN_LISTS, 0, 0
    while at < end:
        tag, start, stop = read_field(buffer, at, end)
        kind, start, _ = open_feature(buffer, start, stop)
        width = count_values(buffer, kind, start, stop)
        if tag != FIELD_1 or width < 0:
            return _IRREGULAR, -1
        if guesses and not steps and looks_even(buffer, kind, at, start, stop, end):
            run = (end - at) // (stop - at)
        else:
            run = like_steps(buffer, kind, at, start, stop, end)
        flags, count, steps, at = flags | kind, count + run * width, steps + run, at + run * (stop - at)
        _widen(totals, total + MIN_WIDTH, width)
    totals[total + STEPS] += steps
    _widen(totals, total + MIN_STEPS, steps)
    return flags, count


@helper
def _learn(text: U8, key: int, size: int, found: int, patterns: I64Out, at: int) -> None:
    """Note that the first record has one number under this key. Others are likely to, in the same place."""
    if 0 < size <= 24:
        mask, last = shift_right(-1, max(64 - 8 * size, 0)), max(size - 8, 0)
        patterns[at], patterns[at + 1], patterns[at + 2], patterns[at + 3] = size, mask, last, found
        for word in range(3):
            patterns[at + 4 + word] = load64(text, key + (word * last >> 1)) & mask
        patterns[at + 7] = FIELD_1 << 32 | (FIELD_2 if found & FLOAT else FIELD_3) << 16 | FIELD_2 | 2 << 24 | 4 << 8


@helper
def pattern_at(patterns: I64, at: int) -> tuple[int, ...]:
    first = item(patterns, at), item(patterns, at + 1), item(patterns, at + 2), item(patterns, at + 3)
    second = item(patterns, at + 4), item(patterns, at + 5), item(patterns, at + 6), item(patterns, at + 7)
    return first + second


@helper
def match(buffer: U8, at: int, end: int, pattern: tuple[int, ...]) -> tuple[int, int, int, int]:
    """The query, flags, start and size of the number in the entry at `at`. The size is 0 unless it fits the pattern."""
    key, mask, last, found, front, middle, back, tags = pattern
    head, start = load32(buffer, at), at + key + 10
    size = (head >> 8 & 0xFF) - key - 8
    wrong = head & 0xFFFF00FF ^ (key << 24 | FIELD_1 << 16 | FIELD_1)
    wrong |= load64(buffer, at + 4) & mask ^ front
    wrong |= (load64(buffer, at + 4 + (last >> 1)) & mask ^ middle) | (load64(buffer, at + 4 + last) & mask ^ back)
    # After the key come three tags, each with a size that grows with the number's.
    wrong |= load64(buffer, at + 4 + key) & 0xFFFFFFFFFFFF ^ (tags + size * 0x010001000100)
    length = 4 if found & FLOAT else (trailing_zeros(~load64(buffer, start) & ~0x7F7F7F7F7F7F7F7F) >> 3) + 1
    fits = (wrong == 0) & (size == length) & (size <= 8) & (start + size <= end)
    return found >> 8, found & 0xFF, start, size * fits


@helper
def _prefetch_keys(starts: I64, stops: I64, spans: I64, queries: int, first: int, stop: int) -> None:
    """Ask for the ends of some mapped records, and for where the record before them had its first features."""
    for record in range(first, stop):
        prefetch(starts[record])
        prefetch(starts[record] + 64)
        prefetch(stops[record])
        for query in range(min(queries, _GUESSED) if first else 0):
            span = 2 * ((first - 1) * queries + query)
            guess = starts[record] + (spans[span] >> 8) + (spans[span + 1] >> 32) - starts[first - 1]
            prefetch(min(guess, stops[record]))


@helper
def locate_records(
    base: int,
    size: int,
    starts: I64,
    stops: I64,
    text: U8,
    bounds: I64,
    query_of: I64,
    stop_at_unknown: bool,
    table: I64Out,
    spans: I64Out,
    totals: I64Out,
    status: I64Out,
    origins: I64,
    seals: I64Out,
) -> tuple[int, int]:
    """Returns how many records were done, and how many of those have a status other than `_FINE`.

    With `origins`, records are first copied from those addresses and checked. With `seals`, they lie in maps.
    The second half of `table` is left with a pattern for each entry of the first record, or zeros if it is no number.
    """
    buffer, ahead = bytes_at(base, size), 0
    table, patterns = table[: len(table) >> 1], table[len(table) >> 1 :]
    _fill_table(text, bounds, table)
    clear(patterns, 0, 8 * len(patterns))
    queries, faults = len(totals) // COLUMNS, 0
    for i in range(len(totals)):
        column = i % COLUMNS
        totals[i] = UNSET if column == MIN_COUNT or column == MIN_STEPS or column == MIN_WIDTH else 0

    for record in range(len(starts)):
        if record == ahead and len(origins):
            ahead = copy_some(buffer, starts, stops, origins, record)
            if ahead < 0:
                return record, 1
        elif record == ahead and len(seals):
            ahead = min(record + _PREFETCHED, len(starts))
            _prefetch_keys(starts, stops, spans, queries, record, ahead)
        if len(seals):
            seals[record] = load32(buffer, stops[record])
        row = 2 * queries * record
        clear(spans, 8 * row, 16 * queries)
        at, fault, pattern = starts[record], _FINE, -PATTERN
        while at < stops[record] and not fault:
            section, stop, at = read_field(buffer, at, stops[record])
            if section != FIELD_1 and section != FIELD_2:
                fault = _REWRITE
            is_list = section == FIELD_2
            while stop < at and not fault:
                pattern += PATTERN
                if pattern < len(patterns) and item(patterns, pattern) and not is_list:
                    query, flags, start, used = match(buffer, stop, at, pattern_at(patterns, pattern))
                    span, total = row + 2 * query, query * COLUMNS
                    if used and not item(spans, span):  # The first record has settled the other totals.
                        set_item(spans, span, start << 8 | flags)
                        set_item(spans, span + 1, used << 32 | 1)
                        set_item(totals, total + PRESENT, item(totals, total + PRESENT) + 1)
                        set_item(totals, total + VALUES, item(totals, total + VALUES) + 1)
                        stop = start + used
                        continue
                key_start, key_stop, start, stop = _open_entry(buffer, stop, at)
                if key_start < 0:
                    fault = _REWRITE
                    break
                key = _find_key(buffer, key_start, key_stop, text, bounds, table)
                query = -1 if key < 0 else item(query_of, 2 * key + is_list)
                if query < 0:
                    fault = _UNKNOWN_KEY if stop_at_unknown else _FINE
                    continue
                span, total = row + 2 * query, query * COLUMNS
                if item(spans, span):
                    fault = _IN_BOTH if bool(item(spans, span) & IN_LISTS) != is_list else _REWRITE
                    break
                if is_list:
                    flags, count = _count_steps(buffer, start, stop, totals, total, len(seals) > 0)
                else:
                    kind, start, _ = open_feature(buffer, start, stop)
                    flags, count = kind | IN_CONTEXT, count_values(buffer, kind, start, stop)
                if flags & _IRREGULAR or count < 0:
                    fault = _REWRITE
                    break
                set_item(spans, span, start << 8 | flags)
                set_item(spans, span + 1, (stop - start) << 32 | count)
                set_item(totals, total + FLAGS, item(totals, total + FLAGS) | flags)
                set_item(totals, total + PRESENT, item(totals, total + PRESENT) + 1)
                set_item(totals, total + VALUES, item(totals, total + VALUES) + count)
                _widen(totals, total + MIN_COUNT, count)
                if not record and count == 1 and not flags & (BYTES | IN_LISTS) and pattern < len(patterns):
                    _learn(text, bounds[key], bounds[key + 1] - bounds[key], query << 8 | flags, patterns, pattern)
        if fault == _UNKNOWN_KEY:
            return record, faults
        status[record] = fault
        faults += fault != _FINE
    return len(starts), faults


_locate = kernel(locate_records.py_func)  # type: ignore[attr-defined]
