"""Inferring features from every record: a summary for each file, and the schema that summaries add up to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._native.jit import I64, U8, I64Out, gil_kernel, kernel
from ..._native.memory import load64
from ..._native.wire import read_field
from ...columns.blobs import Blobs
from ...columns.codecs import tensor_proto
from ...columns.codecs.tensor_proto import MARK_WORD
from ...errors import NotExampleError, Place, RowError, SchemaError
from ...features import Feature, inferred
from . import locate as at
from .locate import Keys, Located, keys_in, locate

MAX_FEATURES = 20_000
_SPANS_AT_ONCE = 1 << 18


@dataclass
class Seen:
    """What was seen of one key in one section. Each range is [least, most].

    Attributes:
        kinds: for each kind that holds values, the file, record and offset where it first does.
        tensors: how many values are arrays from our writer, their [dtype code, rank] pairs, and the range of each axis.
    """

    present: int = 0
    flags: int = 0
    values: int = 0
    counts: list[int] = field(default_factory=lambda: [at.UNSET, 0])
    steps: list[int] = field(default_factory=lambda: [at.UNSET, 0])
    widths: list[int] = field(default_factory=lambda: [at.UNSET, 0])
    kinds: dict[str, list[Any]] = field(default_factory=dict)
    tensors: int = 0
    tensor_types: list[list[int]] = field(default_factory=list)
    axes: list[list[int]] = field(default_factory=list)

    def add(self, other: Seen) -> None:
        self.present += other.present
        self.flags |= other.flags
        self.values += other.values
        self.tensors += other.tensors
        self.counts, self.steps = _hull(self.counts, other.counts), _hull(self.steps, other.steps)
        self.widths = _hull(self.widths, other.widths)
        self.kinds = {**other.kinds, **self.kinds}
        if other.tensors:
            self.tensor_types += [pair for pair in other.tensor_types if pair not in self.tensor_types]
            self.axes = list(map(_hull, self.axes, other.axes)) or self.axes or other.axes


def _add(known: dict[Any, Seen], key: Any, seen: Seen) -> None:
    if known.setdefault(key, seen) is not seen:
        known[key].add(seen)


def _hull(a: list[int], b: list[int]) -> list[int]:
    return a if a == b else [min(a[0], b[0]), max(a[1], b[1])]


class Summarizer:
    """Sums up the records of one file: all their keys, or only the `wanted` ones."""

    def __init__(self, path: str, wanted: Sequence[str] | None, keys: Keys | None = None) -> None:
        self._path, self._discover = path, wanted is None
        names = dict.fromkeys(at.split_name(name)[0] for name in wanted or ())
        self.keys = keys or Keys([(name, section) for name in names for section in (0, 1)])
        self._seen: dict[tuple[str, Any], Seen] = {}
        self.show: Callable[[Located, Keys, int], None] = lambda located, keys, row: None
        """Is given each block of an `add` once it is located, and the row at which it starts."""

    def add(self, payloads: Blobs, first: int, offsets: np.ndarray) -> None:
        """Take in some records, all or none. Raises `RowError`."""
        done, found = 0, list[tuple[Any, Seen]]()
        while done < len(payloads):
            block = payloads[done : done + max(_SPANS_AT_ONCE // max(len(self.keys.queries), 1), 1)]
            try:
                located = locate(block, self.keys, self._discover)
                count = len(located.spans)
                if count < len(block):
                    self._learn_keys(block, count)
                    # Its known keys were counted before the unknown one was met, so count again without it.
                    located = locate(block[:count], self.keys)
            except RowError as error:
                raise RowError(done + error.row, error.cause, error.feature, error.kind) from None
            found += self._sum_up(located, first + done, offsets[done:])
            self.show(located, self.keys, done)
            done += count
        for key, seen in found:
            _add(self._seen, key, seen)

    def summary(self) -> list[Any]:
        return [[key, section, vars(seen)] for (key, section), seen in self._seen.items()]

    def _learn_keys(self, block: Blobs, row: int) -> None:
        known = dict.fromkeys(self.keys.queries)
        for ahead in range(row, min(row + 16, len(block))):
            known.update(dict.fromkeys(keys_in(block.view(ahead), ahead)))
        if len(known) > MAX_FEATURES:
            raise RowError(row, f"the records have over {MAX_FEATURES} features; name those to read in `features`")
        if len(known) == len(self.keys.queries):  # The unknown key is one that protobuf does not keep.
            cause = "the payload has a key that protobuf cannot read; pass raw=True to read it as bytes"
            raise RowError(row, cause, kind=NotExampleError)
        self.keys = Keys(list(known))

    def _sum_up(self, located: Located, first: int, offsets: np.ndarray) -> Iterable[tuple[tuple[str, Any], Seen]]:
        for query in located.totals[:, at.PRESENT].nonzero()[0].tolist():
            total, key = located.totals[query].tolist(), self.keys.queries[query]
            ranges = (total[low : low + 2] for low in (at.MIN_COUNT, at.MIN_STEPS, at.MIN_WIDTH))
            seen = Seen(total[at.PRESENT], total[at.FLAGS], total[at.VALUES], *ranges)
            known = self._seen.get(key)
            for kind, name in at.KINDS.items():
                if seen.flags & kind and not (known and name in known.kinds):
                    if (row := _first_holding(located.spans.reshape(-1), len(located.totals), query, kind)) >= 0:
                        seen.kinds[name] = [self._path, first + row, int(offsets[row])]
            if seen.flags == at.BYTES | at.IN_CONTEXT:
                _note_tensors(seen, located, query)
            yield key, seen


def _note_tensors(seen: Seen, located: Located, query: int) -> None:
    starts, stops = np.empty((2, len(located.spans)), np.int64)
    seen.tensors = _find_marked(located.buffer, located.spans.reshape(-1), len(located.totals), query, starts, stops)
    if seen.tensors:
        headers = tensor_proto.read_headers(Blobs(located.buffer, starts[: seen.tensors], stops[: seen.tensors]))
        seen.tensor_types = np.unique(np.column_stack([headers.codes, headers.ranks]), axis=0).tolist()
        seen.axes = np.column_stack([headers.dims.min(axis=0), headers.dims.max(axis=0)]).tolist()


@gil_kernel
def _first_holding(spans: I64, queries: int, query: int, kind: int) -> int:
    for record in range(len(spans) // (2 * queries)):
        span = 2 * (record * queries + query)
        if spans[span] & kind and spans[span + 1] & 0xFFFFFFFF:
            return record
    return -1


@kernel
def _find_marked(buffer: U8, spans: I64, queries: int, query: int, starts: I64Out, stops: I64Out) -> int:
    count = 0
    for record in range(len(starts)):
        span = 2 * (record * queries + query)
        if spans[span + 1] & 0xFFFFFFFF == 1:
            _, start, stop = read_field(buffer, spans[span] >> 8, (spans[span] >> 8) + (spans[span + 1] >> 32))
            if stop - start >= 8 and load64(buffer, start) == MARK_WORD:
                starts[count], stops[count] = start, stop
                count += 1
    return count


def merge(summaries: Iterable[list[Any]]) -> dict[str, Seen]:
    """What all files together hold, by feature name. A key that is in both sections gives two names."""
    merged: dict[tuple[str, int], Seen] = {}
    for summary in summaries:
        for key, section, seen in summary:
            _add(merged, (key, section), Seen(**seen))
    for key, section in list(merged):
        # A writer cannot tell that an empty list was meant as a feature list, and puts it in the context.
        if section == 0 and (key, 1) in merged and merged[key, 0].flags == at.IN_CONTEXT:
            del merged[key, 0]
    return {
        key + at.SECTION_SUFFIXES[section] * ((key, 1 - section) in merged or at.split_name(key)[1] is not None): seen
        for (key, section), seen in sorted(merged.items())
    }


def infer(name: str, seen: Seen, records: int) -> Feature:
    if len(seen.kinds) > 1:
        (kind, place), (other, other_place) = sorted(seen.kinds.items(), key=lambda item: item[1])[:2]
        way = "" if "bytes" in seen.kinds else "give it Feature('float32') to read both, or "
        cause = f"holds {other} here but {kind} in {Place(*place)}; {way}leave it out of `features`"
        raise SchemaError(cause, Place(*other_place), name)
    dtype = next(iter(seen.kinds), None) or next((n for kind, n in at.KINDS.items() if seen.flags & kind), "bytes")
    everywhere = seen.present == records
    absent = None if everywhere else ()
    if seen.flags & at.IN_LISTS:
        steps = seen.steps[0] if everywhere and seen.steps[0] == seen.steps[1] > 0 else None
        if seen.widths[0] < seen.widths[1] or seen.widths[0] == 0:
            return Feature(dtype, (None, None), absent)
        return Feature(dtype, (steps,) if seen.widths[1] <= 1 else (steps, seen.widths[1]), absent)
    least, most = seen.counts[0] if everywhere else 0, seen.counts[1]
    if (
        seen.tensors == seen.values > 0
        and len(seen.tensor_types) == 1
        and seen.tensor_types[0][0] in tensor_proto.DTYPES
    ):
        code, rank = seen.tensor_types[0]
        shape = tuple(low if low == high else None for low, high in seen.axes[:rank])
        return inferred(Feature(tensor_proto.DTYPES[code][0], shape, encoding="tensor", optional=not least))
    if most <= 1:
        return inferred(Feature(dtype, optional=not least))
    return Feature(dtype, (most,)) if least == most else Feature(dtype, (None,), absent)
