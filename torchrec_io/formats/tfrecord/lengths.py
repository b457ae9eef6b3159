"""The lengths of features in the index: counts that a scan keeps of each key, and what a `Feature` makes of them.

The counts do not depend on the `Feature`, so one index serves any.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._native.jit import I64, U8, I64Out, kernel
from ..._native.memory import load32, load64
from ..._native.wire import read_field, short_varint
from ...columns.blobs import Blobs
from ...columns.codecs import tensor_proto
from ...columns.codecs.tensor_proto import MARK_WORD
from ...errors import RowError
from ...features import Feature
from ...storage.entries import OTHERS
from ...storage.index import Index
from . import framing
from . import locate as at
from .locate import BYTES, FLOAT, IN_LISTS, Keys, Located, locate

_MOST_KEYS = 256
_AXES_OF_UNSEEN = 2
_COUNT = 0xFFFFFFFF
_NO_IDS = np.arange(0)

# What is kept of a key in each section. `_SIZE` is that of a record's only bytes value, and `_RANK` is 1 more than
# the rank of the array in it, whose axes follow under their numbers. Each is 0 for a record that has no such thing.
_VALUES, _STEPS, _SIZE, _RANK = "values", "steps", "size", "rank"

# A record's only integer, or the bits of its only float, plus 1. To keep those of every key would double many an index.
_INTEGER, _FLOAT_BITS = "integer", "float"
_LIKE_A_LENGTH = re.compile(r"length|duration|(?<![a-z])(len|n|num|size|count|frames|tokens|steps)(?![a-z])", re.I)


def is_measurable(name: str, feature: Feature) -> bool:
    """Whether a scan keeps its lengths, or the numbers that may stand for those of another."""
    if feature.shape == ():
        return not (feature.is_text or feature.encoding) and bool(_LIKE_A_LENGTH.search(name))
    return not feature.is_fixed and not isinstance(feature.shape, str)


class Measurer(Mapping[str, np.ndarray]):
    """The columns of one file, by name: for the `given` features, and for those `inferred` (None for all).

    A `Summarizer` locates the latter, and shows them to `note`.
    """

    def __init__(self, given: Mapping[str, Feature], inferred: Sequence[str] | None) -> None:
        self._arrays = {at.split_name(name)[0] for name, feature in given.items() if feature.encoding == "tensor"}
        self._is_complete = inferred is None
        shown = {at.split_name(name)[0] for name in inferred or ()}
        self._given = {at.split_name(name)[0] for name in given}
        self._keys = None
        if own := sorted(() if inferred is None else self._given - shown):
            self._keys = Keys([(key, section) for key in own for section in (0, 1)])
        self._known = set() if inferred is None else self._given | shown
        self._blocks: dict[str, list[tuple[int, int, Any]]] = {}
        self._count = 0

    def note(self, located: Located, keys: Keys, row: int) -> None:
        """Take in a block that starts at this row of the current chunk."""
        if len(keys.queries) > _MOST_KEYS and self._is_complete:
            self._is_complete, self._known = False, self._given
            self._blocks = {name: blocks for name, blocks in self._blocks.items() if _key_of(name) in self._known}
        first, count = self._count + row, len(located.spans)
        for query in located.totals[:, at.PRESENT].nonzero()[0].tolist():
            key, section = keys.queries[query]
            for kind, values in self._counts(located, query, key) if self._is_complete or key in self._known else ():
                low, high = (values, values) if isinstance(values, int) else (values.min(), values.max())
                kept = int(low) if low == high else values.astype(np.min_scalar_type(high))
                self._blocks.setdefault(_name(kind, section, key), []).append((first, first + count, kept))

    def _counts(self, located: Located, query: int, key: str) -> Iterator[tuple[str | int, Any]]:
        total, count = located.totals[query].tolist(), len(located.spans)
        is_even = total[at.PRESENT] == count and total[at.MIN_COUNT] == total[at.MAX_COUNT]
        yield _VALUES, total[at.MAX_COUNT] if is_even else located.spans[:, query, 1] & _COUNT
        if not total[at.FLAGS] & (IN_LISTS | BYTES):
            if total[at.MAX_COUNT] == 1 and _LIKE_A_LENGTH.search(key):
                integers, floats = np.zeros((2, count), np.int64)
                _only_numbers(located.buffer, located.spans.reshape(-1), len(located.totals), query, integers, floats)
                yield from ((_INTEGER, integers), (_FLOAT_BITS, floats))
            return
        found = np.zeros((3, count), np.int64)
        _look_inside(located.buffer, located.spans.reshape(-1), len(located.totals), query, key in self._arrays, *found)
        sizes, starts, stops = found
        yield _STEPS if total[at.FLAGS] & IN_LISTS else _SIZE, sizes
        if len(rows := np.flatnonzero(stops)):
            headers = tensor_proto.read_headers(Blobs(located.buffer, starts[rows], stops[rows]))
            ranks = np.where((headers.codes > 0) & (headers.dims >= 0).all(axis=1), headers.ranks + 1, 0)
            axes: Any = enumerate(headers.dims.T[: max(ranks.max() - 1, 0)].clip(0))
            for kind, values in [(_RANK, ranks), *axes]:
                spread = np.zeros(count, np.int64)
                spread[rows] = values
                yield kind, spread

    def end_chunk(self, payloads: Blobs, is_checked: bool) -> None:
        """Records that cannot be measured are left for reading to find fault with, and the file then has no columns."""
        if self._keys:
            try:
                if not is_checked:
                    records = Blobs(payloads.buffer, payloads.starts - framing.HEADER, payloads.stops + framing.FOOTER)
                    framing.checked_payloads(records, np.full(len(records), -1))
                self.note(locate(payloads, self._keys), self._keys, 0)
            except RowError:
                self._keys, self._known, self._blocks = None, set(), {}
        self._count += len(payloads)

    def __iter__(self) -> Iterator[str]:
        """A key that was looked for and never seen has zeros, so that a file without it does not spoil the others."""
        seen = {_key_of(name) for name in self._blocks}
        kinds = [_VALUES, _STEPS, _SIZE, _RANK, *range(_AXES_OF_UNSEEN)]
        names = [_name(_VALUES, section, key) for key in sorted(self._known) for section in (0, 1)]
        names += [_name(kind, int(kind == _STEPS), key) for key in sorted(self._known - seen) for kind in kinds]
        return iter(dict.fromkeys([*self._blocks, *names, *[OTHERS] * self._is_complete]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> np.ndarray:
        values = np.zeros(self._count, np.int64)
        for start, stop, kept in self._blocks.get(name, ()):
            values[start:stop] = kept
        return values


def _name(kind: str | int, section: int | None, key: str) -> str:
    return f"{kind} {section} {key}"


def _key_of(name: str) -> str:
    return name.split(" ", 2)[2]


class _Counts:
    """What the index has of one feature in some records. Each count is an array, one number for all, or None."""

    def __init__(self, index: Index, name: str, ids: np.ndarray) -> None:
        self._index, self._ids, (self._key, self._section) = index, ids, at.split_name(name)

    def of(self, kind: str | int, section: int) -> Any:
        if self._section not in (None, section):
            return 0
        return self._index.column(_name(kind, section, self._key), self._ids)


def has_values(index: Index, name: str) -> bool:
    """Whether the index shows that some record has values under this name."""
    counts = _Counts(index, name, _NO_IDS)
    return any(not (found is None or _is_zero(found)) for found in (counts.of(_VALUES, 0), counts.of(_VALUES, 1)))


def _is_zero(count: Any) -> bool:
    return isinstance(count, int) and not count


def lengths_in(index: Index, name: str, feature: Feature, by_steps: bool, ids: np.ndarray) -> np.ndarray | None:
    """None if only decoding can tell, or if that would raise. With `by_steps`, each stored value is one step."""
    counts, shape = _Counts(index, name, ids), feature.shape
    if feature.is_fixed or isinstance(shape, str) or not has_values(index, name):
        return None
    context, listed = counts.of(_VALUES, 0), counts.of(_VALUES, 1)
    if context is None or listed is None or not (_is_zero(context) or _is_zero(listed)):
        return None
    values, unit, found = listed if _is_zero(context) else context, feature.unit, None
    is_whole = _is_zero(listed) and bool(np.all(values <= 1)) if feature.encoding else False
    if by_steps:
        found = values if shape[0] is None else None
    elif feature.is_ragged:
        found = counts.of(_STEPS, 1) if _is_zero(context) and not feature.encoding else None
    elif feature.encoding == "tensor":
        if is_whole and (rank := counts.of(_RANK, 0)) is not None and np.all(rank == values * (len(shape) + 1)):
            found = counts.of(shape.index(None), 0)
    elif shape.count(None) > 1:
        pass
    elif not feature.encoding:
        found = _divided(values, unit)
    elif feature.encoding == "raw" and is_whole and not feature.is_text:
        found = _divided(counts.of(_SIZE, 0), unit * tensor_proto.item_size(feature.dtype))
    if found is None or (len(feature.filler) and not np.all(values)):
        return None
    return np.full(len(ids), found, np.int64) if np.ndim(found) == 0 else found


def numbers_in(index: Index, name: str, feature: Feature, ids: np.ndarray) -> np.ndarray | None:
    """As float64. None unless every record has one number that the feature takes as it is."""
    counts = _Counts(index, name, ids)
    if feature.encoding or not _is_zero(counts.of(_VALUES, 1)):
        return None
    if feature.numpy_dtype.kind in "iu" and (found := counts.of(_INTEGER, 0)) is not None:
        values = np.broadcast_to(found, len(ids)) - 1
        fits = values.min(initial=0) >= 0 and values.max(initial=0) <= np.iinfo(feature.numpy_dtype).max
        return values.astype(np.float64) if fits else None
    if feature.dtype in ("float32", "float64") and (found := counts.of(_FLOAT_BITS, 0)) is not None and np.all(found):
        return (np.broadcast_to(found, len(ids)) - 1).astype(np.uint32).view(np.float32).astype(np.float64)
    return None


def _divided(counts: Any, unit: int) -> Any:
    if unit == 1 or counts is None:
        return counts
    whole = counts // max(unit, 1)
    return whole if np.all(whole * unit == counts) else None


@kernel
def _look_inside(
    buffer: U8, spans: I64, queries: int, query: int, is_array: bool, sizes: I64Out, starts: I64Out, stops: I64Out
) -> None:
    """Each record's steps, or else the size of its only bytes value, and where that lies if it is an array."""
    for record in range(len(sizes)):
        place, extent = spans[2 * (record * queries + query)], spans[2 * (record * queries + query) + 1]
        start, end = place >> 8, (place >> 8) + (extent >> 32)
        if place & IN_LISTS:
            while start < end:
                start = read_field(buffer, start, end)[2]
                sizes[record] += 1
        elif place & BYTES and extent & _COUNT == 1:
            _, start, stop = read_field(buffer, start, end)
            sizes[record] = stop - start
            if is_array or (stop - start >= 8 and load64(buffer, start) == MARK_WORD):
                starts[record], stops[record] = start, stop


@kernel
def _only_numbers(buffer: U8, spans: I64, queries: int, query: int, integers: I64Out, floats: I64Out) -> None:
    for record in range(len(integers)):
        place, extent = spans[2 * (record * queries + query)], spans[2 * (record * queries + query) + 1]
        if extent & _COUNT == 1 and place & FLOAT:
            floats[record] = load32(buffer, place >> 8) + 1
        elif extent & _COUNT == 1 and extent >> 32 <= 8:
            integers[record] = short_varint(buffer, place >> 8, extent >> 32) + 1
