"""The second pass over a block of Examples: copy the located values into columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..._native.jit import I64, U8, I64Out, helper, kernel
from ..._native.memory import address_of, bytes_at, copy, copy_inline, item, load32, set_item, store32, store64
from ..._native.wire import read_field, read_varints, short_varint
from ...columns.blobs import Blobs
from ...columns.column import Column, Columns
from ...columns.conform import conform
from ...columns.memory import empty
from ...errors import RowError, nearest
from ...features import Feature
from .locate import (
    ANY_KIND,
    BYTES,
    FLAGS,
    FLOAT,
    IN_CONTEXT,
    IN_LISTS,
    INT64,
    KINDS,
    MAX_COUNT,
    MIN_COUNT,
    PRESENT,
    STEPS,
    VALUES,
    Keys,
    Located,
    count_values,
    keys_in,
    like_steps,
    locate,
    open_feature,
)

# What the kernel is told of each query: where its values, row offsets and step offsets go, and their sizes.
# With a `_RAW_SIZE`, each record has one bytes value of that size, whose content is what is copied.
# Floats go to `_FLOATS`, which is `_VALUES` unless some records hold integers and others floats.
_VALUES, _FLOATS, _COUNT, _ROWS, _STEPS, _STEP_COUNT, _RAW_SIZE, _NEXT_VALUE, _NEXT_STEP, _COLUMNS = range(10)
_RECORDS_IN_CACHE = 32  # Each feature in turn is copied from this many records.
_NUMBERS: dict[int, np.dtype] = {FLOAT: np.dtype(np.float32), INT64: np.dtype(np.int64)}


class Decoder:
    """Decodes some features of Examples, and nothing else."""

    def __init__(self, features: Mapping[str, Feature], names: Sequence[str]) -> None:
        self._names = list(names)
        shapes = [features[name].shape for name in names if isinstance(features[name].shape, str)]
        self._queries = {name: query for query, name in enumerate(dict.fromkeys([*shapes, *names]))}
        self._features = [features.get(name) or Feature("int64", (None,)) for name in self._queries]
        self._keys = Keys.for_names(list(self._queries))
        self._shape_names = set(shapes)
        self._direct = list(map(_direct_form, self._features))

    def __call__(self, payloads: Blobs, direct: bool = True) -> Columns:
        """Raises `RowError`."""
        located, count = locate(payloads, self._keys), len(payloads)
        targets: list[int] = []
        parsed: list[Column] = []
        floats: dict[int, np.ndarray] = {}
        for query, total in enumerate(located.totals.tolist()):
            flags, size, feature = total[FLAGS], total[VALUES], self._features[query]
            wanted, each, raw_size = self._direct[query]
            if direct and flags == wanted and total[PRESENT] == count and total[MIN_COUNT] == total[MAX_COUNT] == each:
                parsed.append(Column(empty((count, *feature.shape), feature.numpy_dtype)))
                targets += (to := address_of(parsed[-1].values)), to, size, 0, 0, 0, raw_size, 0, 0
                continue
            kind = flags & ANY_KIND
            if kind & (kind - 1) or (kind == FLOAT and feature.numpy_dtype.kind in "biu"):
                kind = self._one_kind(located, query)
            if kind == FLOAT | INT64:
                values, floats[query], kind = np.zeros(size, np.int64), np.zeros(size, np.float32), INT64
            else:
                values = np.empty(size, _NUMBERS[kind]) if kind in _NUMBERS else np.empty((2, size), np.int64)
            to = address_of(values)
            floats_to = address_of(floats[query]) if query in floats else to
            # A feature that is a list in some records only has one step in the others.
            steps = total[STEPS] + (count if flags & IN_CONTEXT else 0)
            offsets = [np.empty(count + 1, np.int64), *([np.empty(steps + 1, np.int64)] if flags & IN_LISTS else ())]
            step_offsets = address_of(offsets[1]) if flags & IN_LISTS else 0
            targets += to, floats_to, size, address_of(offsets[0]), step_offsets, steps, 0, 0, 0
            parsed.append(Column(values if kind in _NUMBERS else Blobs(located.buffer, *values), tuple(offsets)))

        row, query = _fill(located.buffer, located.spans.reshape(-1), count, np.array(targets, np.int64))
        if row >= 0 and targets[query * _COLUMNS + _RAW_SIZE]:
            return self(payloads, direct=False)  # `conform` tells what is wrong, or fills in the default.
        if row >= 0:
            raise RowError(row, "holds an integer of more than ten bytes", list(self._queries)[query])
        for query, others in floats.items():
            _merge(parsed[query], others, self._features[query], list(self._queries)[query])
        columns: Columns = {}
        for (name, query), column in zip(self._queries.items(), parsed):
            columns[name] = self._conform(name, query, column, columns, located, payloads) if column.offsets else column
        return {name: columns[name] for name in self._names} if self._shape_names else columns

    def _conform(
        self, name: str, query: int, column: Column, done: Columns, located: Located, payloads: Blobs
    ) -> Column:
        feature = self._features[query]
        if len(column.offsets) > 1:
            rows, steps = column.offsets
            is_mixed = located.totals[query, FLAGS] & IN_CONTEXT and (feature.encoding or not feature.is_ragged)
            column.offsets = (steps[rows],) if is_mixed else (rows, steps[: rows[-1] + 1])
        try:
            return conform(column, feature, name, done[feature.shape] if isinstance(feature.shape, str) else None)
        except RowError as error:
            if located.spans[error.row, query, 0]:
                raise
            hint = nearest(name, [key for key, _ in keys_in(payloads.view(error.row), error.row)])
            cause = f"is missing from this record ({hint}); give the Feature a default, or optional=True"
            raise RowError(error.row, cause, name) from None

    def _one_kind(self, located: Located, query: int) -> int:
        """Raise for the first record with values of an unwanted kind. Empty lists of any kind do no harm."""
        feature, spans = self._features[query], located.spans[:, query]
        kinds = np.where(spans[:, 1] & 0xFFFFFFFF, spans[:, 0] & ANY_KIND, 0)
        numbers = INT64 if feature.numpy_dtype.kind in "biu" else INT64 | FLOAT
        wanted = BYTES if feature.is_text or feature.encoding else numbers
        used = int(np.bitwise_or.reduce(kinds))
        if not used & ~wanted or (not used & (used - 1) and not (used == FLOAT and wanted == INT64)):
            return used
        row = int((kinds & ~wanted != 0).argmax())
        found = " and ".join(name for kind, name in KINDS.items() if kind & kinds[row])
        raise RowError(row, f"holds {found}, but {feature.dtype} is expected", list(self._queries)[query])


def _merge(integers: Column, floats: np.ndarray, feature: Feature, name: str) -> None:
    """Each array is 0 where the other has a value. The integers are cast alone, so that none changes unnoticed."""
    rows, *steps = integers.offsets
    flat = Column(integers.values, (steps[0][rows] if steps else rows,))
    exact = conform(flat, Feature(feature.dtype, (None,)), name).values
    integers.values = np.where(integers.values != 0, exact, floats)


def _direct_form(feature: Feature) -> tuple[int, int, int]:
    """The flags, count of values and `_RAW_SIZE` with which records can be copied straight into the final array."""
    if feature.is_fixed and feature.unit and not feature.optional:
        if feature.encoding == "raw" and feature.dtype not in ("bool", "bfloat16"):
            return IN_CONTEXT | BYTES, 1, feature.unit * feature.numpy_dtype.itemsize
        if not feature.encoding and feature.dtype in ("float32", "int64"):
            return IN_CONTEXT | (FLOAT if feature.dtype == "float32" else INT64), feature.unit, 0
    return -1, 0, 0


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


@kernel
def _fill(buffer: U8, spans: I64, count: int, targets: I64Out) -> tuple[int, int]:
    """Returns the record and query of a varint that is too long or of a raw value of another size, or -1."""
    features = len(targets) // _COLUMNS
    for first in range(0, max(count, 1), _RECORDS_IN_CACHE):
        for query in range(features):
            target = targets[query * _COLUMNS : (query + 1) * _COLUMNS]
            values, size, done, step = target[_VALUES], target[_COUNT], target[_NEXT_VALUE], target[_NEXT_STEP]
            floats = target[_FLOATS]
            has_rows, has_steps, raw_size = target[_ROWS] != 0, target[_STEPS] != 0, target[_RAW_SIZE]
            rows, steps = bytes_at(target[_ROWS], 8 * count + 8), bytes_at(target[_STEPS], 8 * target[_STEP_COUNT] + 8)
            if has_rows and not first:
                set_item(rows, 0, 0)
            if has_steps and not first:
                set_item(steps, 0, 0)
            for record in range(first, min(first + _RECORDS_IN_CACHE, count)):
                place, extent = (
                    item(spans, 2 * (record * features + query)),
                    item(spans, 2 * (record * features + query) + 1),
                )
                at, end = place >> 8, (place >> 8) + (extent >> 32)
                if place & IN_LISTS:
                    while at < end:
                        _, start, stop = read_field(buffer, at, end)
                        kind, start, _ = open_feature(buffer, start, stop)
                        width, header, stride = count_values(buffer, kind, start, stop), start - at, stop - at
                        to = floats if kind == FLOAT else values
                        for _ in range(like_steps(buffer, kind, at, start, stop, end)):
                            if kind == FLOAT and width >= 16:
                                copy_inline(bytes_at(to, 4 * size), 4 * done, buffer, at + header, 4 * width)
                            elif not _copy_values(buffer, kind, at + header, at + stride, width, to, size, done):
                                return record, query
                            at, done, step = at + stride, done + width, step + 1
                            set_item(steps, step, done)
                elif raw_size:
                    at = read_field(buffer, at, end)[1]
                    if end - at != raw_size:
                        return record, query
                    copy(bytes_at(values, raw_size * count), raw_size * record, buffer, at, raw_size)
                elif place & ANY_KIND:
                    to = floats if place & FLOAT else values
                    if not _copy_values(buffer, place & ANY_KIND, at, end, extent & 0xFFFFFFFF, to, size, done):
                        return record, query
                    done += extent & 0xFFFFFFFF
                    if has_steps:
                        step += 1
                        set_item(steps, step, done)
                if has_rows:
                    set_item(rows, record + 1, step if has_steps else done)
            target[_NEXT_VALUE], target[_NEXT_STEP] = done, step
    return -1, -1
