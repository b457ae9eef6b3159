"""Reading some steps of an Example without the rest of it.

A record's CRC covers all of it, so it cannot vouch for a part. Each file is therefore read once, with its CRCs checked,
into a table of where each step of each feature lies and the CRC of those bytes. An excerpt is a small Example put
together from the wanted steps, each checked against the table, and the usual decoder takes it from there. The
steps of an array that is stored in one bytes value need no decoder: they are checked and handed over as they are read.

A table has a mark, `offset << 32 | CRC`, for each piece of each feature of each record, and one after the last piece.
It ends in a head for each feature of each record: the index of the first mark, and `pieces << 8 | flags`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._native.crc import crc32c
from ..._native.jit import I64, U8, I64Out, U8Out, gil_kernel, helper, kernel
from ..._native.memory import SLACK, address_of, bytes_at, copy, load8, load32, load64, shift_right
from ..._native.wire import FIELD_1, FIELD_2, FIELD_3, field_size, read_field, write_field
from ...columns.blobs import Blobs
from ...columns.codecs import tensor_proto
from ...columns.cuts import Cut
from ...errors import CorruptRecordError, RowError
from ...features import Feature
from .locate import ANY_KIND, BYTES, FLOAT, IN_CONTEXT, IN_LISTS, Keys, count_values, locate, open_feature

# More flags: each piece is a step; the offsets are not those of the stored record; the first piece is an array's
# header, and each other is a step. With neither the first flag nor the last, there is one piece.
_STEPPED, _REWRITTEN, _SLICED = 32, 64, 128
_FRAMING = 48  # The most that the fields around one feature take.


class Excerpts(NamedTuple):
    """Examples, in which the features `done` have just the wanted steps and the others are whole.

    They lack the features in `arrays`, which has the raw bytes of their wanted steps, end to end.
    """

    payloads: Blobs
    done: tuple[str, ...]
    arrays: dict[str, np.ndarray]


class Excerpter:
    """`step_sizes` has, for each feature, how many stored values make a step, or 0 to keep it whole.

    `arrays` are those among them that are raw or a TensorProto, and are cut by their bytes instead.
    """

    def __init__(self, step_sizes: Mapping[str, int], arrays: Mapping[str, Feature]) -> None:
        self._names, self._sizes = list(step_sizes), np.array(list(step_sizes.values()), np.int64)
        self._arrays = {self._names.index(name): feature for name, feature in arrays.items()}
        self._widths = np.zeros_like(self._sizes)
        for i, feature in self._arrays.items():
            self._widths[i] = math.prod(feature.shape[1:]) * tensor_proto.item_size(feature.dtype)
            self._sizes[i] = feature.encoding == "raw"  # Such an array may have a bytes value for each step.
        self._keys = Keys.for_names(self._names)
        self._spelled = Blobs.of([key.encode() for key, _ in self._keys.queries])

    def table(self, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
        """A file's table, in pieces, from what `measure` gave for each block of its records."""
        all_heads, count = [], 0
        for marks, heads in blocks:
            heads[::2] += count
            count += len(marks)
            all_heads.append(heads)
            yield marks
        yield from all_heads

    def measure(self, payloads: Blobs) -> tuple[np.ndarray, np.ndarray]:
        """The marks and heads of some records, with offsets that count from each payload. Raises `RowError`."""
        buffer, marks, heads = self._measure(payloads, payloads.starts)
        if buffer is not payloads.buffer:
            heads[1::2] |= _REWRITTEN
        return marks, heads

    def _measure(self, payloads: Blobs, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        buffer, spans, _ = locate(payloads, self._keys)
        most = ((spans[:, :, 1] & 0xFFFFFFFF) // self._sizes.clip(1) * (self._sizes > 0) + 2).sum()
        contents = np.zeros(spans.shape[:2], np.int64)
        for i, feature in self._arrays.items():
            contents[:, i] = _contents(buffer, spans[:, i], feature, self._widths[i])
            most += (spans[:, i, 1] >> 32).sum() // self._widths[i]
        marks, heads = np.empty(most, np.int64), np.empty(spans.size, np.int64)
        used = _mark(buffer, bases, spans.reshape(-1), contents.reshape(-1), self._sizes, self._widths, marks, heads)
        return buffer, marks[:used], heads

    def from_payloads(self, payloads: Blobs, names: Sequence[str], cut: Cut) -> Excerpts:
        """Excerpts of records that have been read whole. Raises `RowError`."""
        buffer, *parts = self._measure(payloads, np.zeros(len(payloads), np.int64))
        table = np.concatenate(parts)

        def gather(starts: np.ndarray, sizes: np.ndarray) -> Blobs:
            return Blobs(buffer, starts.ravel(), (starts + sizes).ravel())

        tables = np.tile([address_of(table), len(table)], (len(payloads), 1))
        found = self.from_tables(tables, np.arange(len(payloads), 0, -1), names, cut, gather)
        assert found
        return found

    def from_tables(
        self,
        tables: np.ndarray,
        from_end: np.ndarray,
        names: Sequence[str],
        cut: Cut,
        gather: Callable[[np.ndarray, np.ndarray], Blobs],
    ) -> Excerpts | None:
        """None if a record is stored in a form that has to be read whole. Raises `RowError`.

        Args:
            tables: the address and length of each row's table.
            from_end: each row's place in its table, where the last record is 1.
            gather: reads ranges of each row's payload, given their starts and sizes as `[rows, names]`.
        """
        chosen, tables = np.array([self._names.index(name) for name in names], np.int64), tables.reshape(-1)
        places = np.array([cut.names.index(name) if name in cut.names else -1 for name in names], np.int64)
        modes, plan = np.where(places < 0, 0, _STEPPED | _SLICED), np.empty((4, len(from_end), len(names)), np.int64)
        firsts, counts = ((part.take(places, 1) if cut.names else plan[0]).ravel() for part in (cut.starts, cut.counts))
        heads = from_end * 2 * len(self._names)
        row, feature, steps = _plan(tables, heads, chosen, modes, firsts, counts, cut.lengths, *plan.reshape(4, -1))
        if row >= 0:
            if steps < 0:
                return None
            raise cut.misfit(row, steps, names[feature])

        def read(features: np.ndarray) -> tuple[Blobs, np.ndarray]:
            starts, sizes, picks, kinds = plan if len(features) == len(names) else plan.take(features, 2)
            pieces = gather(starts, sizes)
            if (
                cell := _first_damaged(tables, picks.reshape(-1), kinds.reshape(-1), pieces.buffer, pieces.starts)
            ) >= 0:
                row, feature = divmod(cell, len(features))
                raise RowError(row, "does not match its CRC", names[features[feature]], CorruptRecordError)
            return pieces, kinds

        arrays = {names[i]: _end_to_end(read(np.array([i]))[0]) for i in np.flatnonzero(modes == _SLICED).tolist()}
        others = np.flatnonzero(modes != _SLICED)
        payloads = _examples(*read(others), self._spelled[chosen[others]]) if len(others) else Blobs.of([])
        return Excerpts(payloads, tuple(name for name, mode in zip(names, modes) if mode == _STEPPED), arrays)


def _end_to_end(pieces: Blobs) -> np.ndarray:
    """A buffer that holds just these pieces was read for them, so it need not be copied."""
    is_whole = len(pieces) and not pieces.starts[0] and (pieces.starts[1:] == pieces.stops[:-1]).all()
    return pieces.buffer[: pieces.stops[-1]] if is_whole else pieces.join()[0]


def _examples(pieces: Blobs, kinds: np.ndarray, keys: Blobs) -> Blobs:
    size = (pieces.stops - pieces.starts).sum() + len(kinds) * (len(keys.buffer) + _FRAMING * len(keys))
    out, bounds = np.empty(size + SLACK, np.uint8), np.zeros(len(kinds) + 1, np.int64)
    parts = pieces.buffer, pieces.starts, pieces.stops, keys.buffer, keys.starts, keys.stops
    _assemble(kinds.reshape(-1), *parts, out, bounds)
    return Blobs(out, bounds[:-1], bounds[1:])


def _contents(buffer: np.ndarray, spans: np.ndarray, feature: Feature, width: int) -> np.ndarray:
    """Where each record's numbers start, or 0 unless they are whole steps in one bytes value, as `feature` says."""
    rows = np.flatnonzero((spans[:, 0] & 0xFF == IN_CONTEXT | BYTES) & (spans[:, 1] & 0xFFFFFFFF == 1))
    starts = spans[rows, 0] >> 8
    stops = starts + (spans[rows, 1] >> 32)
    _enter_fields(buffer, starts, stops)
    fits = (stops - starts) % width == 0
    if feature.encoding == "tensor":
        codes, ranks, dims, contents = tensor_proto.read_headers(Blobs(buffer, starts, stops))
        starts, inner = contents.starts, feature.shape[1 : tensor_proto.MAX_AXES]
        fits = (codes == tensor_proto.CODES[feature.dtype]) & (ranks == len(feature.shape))
        fits &= (dims[:, 1 : len(inner) + 1] == inner).all(axis=1) & (stops - starts == dims[:, 0] * width)
    found = np.zeros(len(spans), np.int64)
    found[rows[fits]] = starts[fits]
    return found


@gil_kernel
def _enter_fields(buffer: U8, starts: I64Out, stops: I64) -> None:
    for i in range(len(starts)):
        starts[i] = read_field(buffer, starts[i], stops[i])[1]


@helper
def _raw_step_end(buffer: U8, flags: int, width: int, at: int, end: int) -> int:
    """Where the step at `at` ends, or -1 if it is not one bytes value of this width."""
    kind, first, last, stop = flags & ANY_KIND, at, end, -1
    if flags & IN_LISTS:
        _, first, stop = read_field(buffer, at, end)
        kind, first, last = open_feature(buffer, first, stop)
    if kind != BYTES or first == last:
        return -1
    _, start, after = read_field(buffer, first, last)
    return after if after - start == width and (stop < 0 or after == stop) else -1


@helper
def _step_end(buffer: U8, flags: int, size: int, at: int, end: int) -> int:
    """Where the `size` values at `at` end, or -1 if they are not one step of a feature list."""
    if flags & IN_LISTS:
        _, first, at = read_field(buffer, at, end)
        kind, first, last = open_feature(buffer, first, at)
        return at if count_values(buffer, kind, first, last) == size else -1
    if flags & FLOAT:
        return at + 4 * size
    while size:
        if flags & BYTES:
            _, _, at = read_field(buffer, at, end)
            size -= 1
        else:
            size -= load8(buffer, at) < 0x80
            at += 1
    return at


@kernel
def _mark(
    buffer: U8, bases: I64, spans: I64, contents: I64, sizes: I64, widths: I64, marks: I64Out, heads: I64Out
) -> int:
    used = 0
    for cell in range(len(spans) // 2):
        base, size, width = bases[cell // len(sizes)], sizes[cell % len(sizes)], widths[cell % len(sizes)]
        flags, count = spans[2 * cell] & 0xFF, spans[2 * cell + 1] & 0xFFFFFFFF
        start = spans[2 * cell] >> 8 if flags else base
        end, at, pieces = start + (spans[2 * cell + 1] >> 32), start, 0
        while at >= 0 and (at < end if contents[cell] else size > 0 and (pieces + 1) * size <= count):
            if contents[cell]:
                stop = at + width if pieces else contents[cell]
            else:
                stop = (
                    _raw_step_end(buffer, flags, width, at, end) if width else _step_end(buffer, flags, size, at, end)
                )
            marks[used + pieces] = (at - base) << 32 | crc32c(buffer, at, max(stop, at))
            at, pieces = stop, pieces + 1
        if contents[cell]:
            flags |= _SLICED
        elif size and at == end:
            flags |= _STEPPED
        else:
            marks[used], pieces = (start - base) << 32 | crc32c(buffer, start, end), 1
        marks[used + pieces] = (end - base) << 32
        heads[2 * cell], heads[2 * cell + 1] = used, pieces << 8 | flags
        used += pieces + 1
    return used


@gil_kernel
def _plan(
    tables: I64,
    from_end: I64,
    chosen: I64,
    modes: I64Out,
    firsts: I64,
    counts: I64,
    lengths: I64,
    starts: I64Out,
    sizes: I64Out,
    picks: I64Out,
    kinds: I64Out,
) -> tuple[int, int, int]:
    """Find each row's range of each feature, with its first mark and `pieces << 8 | flags`.

    Of its `modes`, a feature keeps the flag that it has in every row, and without one it is taken whole. Returns the
    row, feature and steps (-1 for a rewritten record) at which it failed, or a row of -1.
    """
    for sweep in range(2):
        for row in range(len(from_end)):
            table = bytes_at(tables[2 * row], 8 * tables[2 * row + 1])
            for i in range(len(chosen)):
                head = len(table) - 8 * from_end[row] + 16 * chosen[i]
                mark, pieces, flags = load64(table, head), load64(table, head + 8) >> 8, load8(table, head + 8)
                if flags & _REWRITTEN:
                    return row, i, -1
                modes[i] &= flags
                if not sweep:
                    continue
                cell = row * len(chosen) + i
                if modes[i]:
                    header = 1 if modes[i] == _SLICED else 0
                    if pieces - header != lengths[row]:
                        return row, i, pieces - header
                    mark, pieces = mark + header + firsts[cell], counts[cell]
                starts[cell] = shift_right(load64(table, 8 * mark), 32)
                sizes[cell] = shift_right(load64(table, 8 * (mark + pieces)), 32) - starts[cell]
                picks[cell], kinds[cell] = mark, pieces << 8 | flags
    return -1, -1, 0


@kernel
def _first_damaged(tables: I64, picks: I64, kinds: I64, buffer: U8, starts: I64) -> int:
    """The first range with a piece that does not match its CRC, or -1. Each row has equally many ranges."""
    each = 2 * len(picks) // max(len(tables), 1)
    for cell in range(len(picks)):
        row, at = cell // each, starts[cell]
        table = bytes_at(tables[2 * row], 8 * tables[2 * row + 1])
        for mark in range(picks[cell], picks[cell] + (kinds[cell] >> 8)):
            stop = at + load32(table, 8 * mark + 12) - load32(table, 8 * mark + 4)
            if crc32c(buffer, at, stop) != load32(table, 8 * mark):
                return cell
            at = stop
    return -1


@kernel
def _assemble(
    kinds: I64,
    buffer: U8,
    starts: I64,
    stops: I64,
    text: U8,
    key_starts: I64,
    key_stops: I64,
    out: U8Out,
    bounds: I64Out,
) -> None:
    """Wrap each range as a feature."""
    to = 0
    for row in range(len(bounds) - 1):
        for i in range(len(key_starts)):
            cell = row * len(key_starts) + i
            flags, size = kinds[cell] & 0xFF, stops[cell] - starts[cell]
            if not flags & (IN_CONTEXT | IN_LISTS):
                continue
            kind, key = flags & ANY_KIND if flags & IN_CONTEXT else 0, key_stops[i] - key_starts[i]
            values = field_size(size) if kind > BYTES else size
            feature = field_size(values) if kind else size
            entry = field_size(key) + field_size(feature)
            to = write_field(out, to, FIELD_1 if flags & IN_CONTEXT else FIELD_2, field_size(entry))
            to = write_field(out, write_field(out, to, FIELD_1, entry), FIELD_1, key)
            copy(out, to, text, key_starts[i], key)
            to = write_field(out, to + key, FIELD_2, feature)
            if kind:
                to = write_field(out, to, FIELD_1 if kind == BYTES else FIELD_2 if kind == FLOAT else FIELD_3, values)
            if kind > BYTES:
                to = write_field(out, to, FIELD_1, size)
            copy(out, to, buffer, starts[cell], size)
            to += size
        bounds[row + 1] = to
