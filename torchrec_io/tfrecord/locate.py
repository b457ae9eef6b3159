"""The first of two passes over a block of Examples: find each wanted feature and count its values.

The kernel takes only the canonical wire form, which is what protobuf's own serialiser writes. Any other record is
rewritten by the protobuf library first, so the result is always what that library would give.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import protos
from ..blobs import Blobs
from ..columns import offsets_of
from ..errors import RowError
from ..native.jit import I64, U8, I64Out, helper, kernel
from ..native.memory import load8, load64, multiply, shift_right, with_slack
from ..native.wire import FIELD_1, FIELD_2, FIELD_3, count_varints, read_field

# What a span holds: a mask of these. The kinds are numbered as their fields are.
BYTES, FLOAT, INT64, IN_CONTEXT, IN_LISTS = 1, 2, 4, 8, 16
KINDS = {BYTES: "bytes", FLOAT: "float32", INT64: "int64"}
ANY_KIND = BYTES | FLOAT | INT64
_IRREGULAR = 32

# The columns of the totals. A count is a record's values, and a width is a step's.
FLAGS, PRESENT, VALUES, STEPS, MIN_COUNT, MAX_COUNT, MIN_STEPS, MAX_STEPS, MIN_WIDTH, MAX_WIDTH, COLUMNS = range(11)
UNSET = 1 << 62

SECTION_SUFFIXES = ("@context", "@feature_lists")
"""Added to a name to pick one of two features that share it."""

_FINE, _REWRITE, _UNKNOWN_KEY, _IN_BOTH = range(4)
_NOT_AN_EXAMPLE = "the payload is not an Example or a SequenceExample; pass raw=True to read it as bytes"


class Keys:
    """The keys to look for. Each slot takes a key from the context, from the feature lists, or from either."""

    def __init__(self, slots: Sequence[tuple[str, int | None]]) -> None:
        self.slots = list(slots)
        numbers = {key: number for number, key in enumerate(dict.fromkeys(key for key, _ in slots))}
        encoded = [key.encode() for key in numbers]
        self.text, self.bounds = with_slack(*encoded), offsets_of([len(key) for key in encoded])
        self.slot_of = np.full(2 * len(numbers), -1, np.int64)
        for slot, (key, section) in enumerate(slots):
            for where in (0, 1) if section is None else (section,):
                self.slot_of[2 * numbers[key] + where] = slot

    @classmethod
    def for_names(cls, names: Sequence[str]) -> Keys:
        return cls([split_name(name) for name in names])


def split_name(name: str) -> tuple[str, int | None]:
    for section, suffix in enumerate(SECTION_SUFFIXES):
        if name.endswith(suffix):
            return name.removesuffix(suffix), section
    return name, None


class Located(NamedTuple):
    """`spans[record, slot]` is (start << 8 | flags, size << 32 | count), or zeros; `totals[slot]` sums them up."""

    buffer: np.ndarray
    spans: np.ndarray
    totals: np.ndarray


def locate(payloads: Blobs, keys: Keys, stop_at_unknown: bool = False) -> Located:
    """Find the keys in every payload, or in those before the first that has another key. Raises `RowError`."""
    count, slots = len(payloads), len(keys.slots)
    spans, totals = np.empty(count * slots * 2, np.int64), np.empty(slots * COLUMNS, np.int64)
    status, table = np.empty(count, np.int64), np.empty(4 << len(keys.bounds).bit_length(), np.int64)
    for rewritten in (False, True):
        records = payloads.buffer, payloads.starts, payloads.stops
        done, faults = _locate(
            *records, keys.text, keys.bounds, keys.slot_of, stop_at_unknown, table, spans, totals, status
        )
        if not faults:
            break
        rows = np.flatnonzero(status[:done])
        if rewritten:
            raise _explain(int(rows[0]), int(status[rows[0]]), payloads, keys)
        payloads = _rewritten(payloads, rows)
    return Located(payloads.buffer, spans.reshape(count, slots, 2)[:done], totals.reshape(slots, COLUMNS))


def parse_example(payload: memoryview, row: int) -> Any:
    """The payload as protobuf reads it. Other messages often parse too, but only as unknown fields or nonsense keys."""
    example = protos.parse("SequenceExample", payload)
    if example is None or (len(payload) and not example.ListFields()):
        raise RowError(row, _NOT_AN_EXAMPLE)
    for key, feature in example.context.feature.items():
        if not feature.WhichOneof("kind") and any(character < " " for character in key):
            raise RowError(row, _NOT_AN_EXAMPLE)
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() < size and not (example.context.feature or example.feature_lists.feature_list):
        raise RowError(row, _NOT_AN_EXAMPLE)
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
    for key, section in keys.slots:
        if status == _IN_BOTH and section is None and (key, 0) in found and (key, 1) in found:
            names = " or ".join(repr(key + suffix) for suffix in SECTION_SUFFIXES)
            return RowError(row, f"is both in the context and a feature list; ask for {names}", key)
    return RowError(row, _NOT_AN_EXAMPLE)


@helper
def _word(buffer: U8, at: int, end: int) -> int:
    """Up to eight bytes before `end`, of which there is at least one."""
    return load64(buffer, at) & shift_right(-1, max(64 - 8 * (end - at), 0))


@helper
def _hash(buffer: U8, at: int, end: int) -> int:
    value = 0
    while at < end:
        value = multiply(value ^ shift_right(value, 29) ^ _word(buffer, at, end), 0x2545F4914F6CDD1D)
        at += 8
    return shift_right(value, 44)


@helper
def _find_key(buffer: U8, at: int, end: int, text: U8, bounds: I64, table: I64) -> int:
    place = _hash(buffer, at, end)
    while True:
        key = table[place & (len(table) - 1)]
        if key < 0:
            return -1
        if bounds[key + 1] - bounds[key] == end - at:
            k, p = bounds[key], at
            while p < end and _word(buffer, p, end) == _word(text, k, k + end - p):
                k, p = k + 8, p + 8
            if p >= end:
                return key
        place += 1


@helper
def open_feature(buffer: U8, at: int, end: int) -> tuple[int, int, int]:
    """The kind of a Feature message and the range of its values: packed numbers, or a field for each bytes value."""
    if at == end:
        return 0, end, end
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


@kernel
def _locate(
    buffer: U8,
    starts: I64,
    stops: I64,
    text: U8,
    bounds: I64,
    slot_of: I64,
    stop_at_unknown: bool,
    table: I64Out,
    spans: I64Out,
    totals: I64Out,
    status: I64Out,
) -> tuple[int, int]:
    """Returns how many records were done, and how many of those have a status other than `_FINE`."""
    for place in range(len(table)):
        table[place] = -1
    for key in range(len(bounds) - 1):
        place = _hash(text, bounds[key], bounds[key + 1])
        while table[place & (len(table) - 1)] >= 0:
            place += 1
        table[place & (len(table) - 1)] = key
    slots, faults = len(totals) // COLUMNS, 0
    for i in range(len(totals)):
        column = i % COLUMNS
        totals[i] = UNSET if column == MIN_COUNT or column == MIN_STEPS or column == MIN_WIDTH else 0

    for record in range(len(starts)):
        row = 2 * slots * record
        for i in range(row, row + 2 * slots):
            spans[i] = 0
        at, fault = starts[record], _FINE
        while at < stops[record] and not fault:
            section, entry, at = read_field(buffer, at, stops[record])
            if section != FIELD_1 and section != FIELD_2:
                fault = _REWRITE
            is_list = section == FIELD_2
            while entry < at and not fault:
                entry_tag, inside, entry = read_field(buffer, entry, at)
                key_tag, key_start, key_stop = read_field(buffer, inside, entry)
                value_tag, start, stop = read_field(buffer, key_stop, entry)
                if entry_tag != FIELD_1 or key_tag != FIELD_1 or value_tag != FIELD_2 or stop != entry:
                    fault = _REWRITE
                    break
                key = _find_key(buffer, key_start, key_stop, text, bounds, table)
                slot = -1 if key < 0 else slot_of[2 * key + is_list]
                if slot < 0:
                    fault = _UNKNOWN_KEY if stop_at_unknown else _FINE
                    continue
                if spans[row + 2 * slot]:
                    fault = _IN_BOTH if bool(spans[row + 2 * slot] & IN_LISTS) != is_list else _REWRITE
                    break

                total, step = slot * COLUMNS, start
                flags, count, steps = IN_LISTS if is_list else IN_CONTEXT, 0, 0
                while not (is_list and step == stop):
                    tag, first, step = read_field(buffer, step, stop) if is_list else (FIELD_1, start, stop)
                    kind, first, last = open_feature(buffer, first, step)
                    width = count_values(buffer, kind, first, last)
                    if tag != FIELD_1 or kind == _IRREGULAR or width < 0:
                        fault = _REWRITE
                        break
                    flags, count = flags | kind, count + width
                    if not is_list:
                        start = first
                        break
                    steps += 1
                    totals[total + MIN_WIDTH] = min(totals[total + MIN_WIDTH], width)
                    totals[total + MAX_WIDTH] = max(totals[total + MAX_WIDTH], width)
                if is_list:
                    totals[total + STEPS] += steps
                    totals[total + MIN_STEPS] = min(totals[total + MIN_STEPS], steps)
                    totals[total + MAX_STEPS] = max(totals[total + MAX_STEPS], steps)
                spans[row + 2 * slot], spans[row + 2 * slot + 1] = start << 8 | flags, (stop - start) << 32 | count
                totals[total + FLAGS] |= flags
                totals[total + PRESENT] += 1
                totals[total + VALUES] += count
                totals[total + MIN_COUNT] = min(totals[total + MIN_COUNT], count)
                totals[total + MAX_COUNT] = max(totals[total + MAX_COUNT], count)
        if fault == _UNKNOWN_KEY:
            return record, faults
        status[record] = fault
        faults += fault != _FINE
    return len(starts), faults
