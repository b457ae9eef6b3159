"""Joining the records that a plan packed together into rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._native.jit import I64, U8, I64Out, U8Out, kernel
from .._native.memory import as_bytes, copy, set_item
from ..errors import RowError
from ..features import Feature, cast
from .column import Column, Columns, concatenate, objects, offsets_of, ranges, side_name
from .memory import empty
from .padding import Padding

_feature = functools.lru_cache(256)(Feature)  # Its checks would take a tenth of a short task.


@dataclass(frozen=True)
class Packing:
    """Features of equal length to pack, the size of a row, and whether a longer sequence is cut into several.

    With `joins`, all sequences are put end to end, each followed by `eos`, and cut into full rows. With `labels`,
    rows are a causal model's arguments, and `masks` are the features that choose the labels, if the user named them.
    """

    names: tuple[str, ...]
    size: int
    split: bool = False
    pad_value: float = 0
    joins: bool = False
    eos: int | None = None
    labels: bool = False
    masks: tuple[str, ...] | None = None


class Pieces(NamedTuple):
    """Piece i is `lengths[i]` steps from `starts[i]` of a record `totals[i]` long; `rows` cuts them into rows."""

    starts: np.ndarray
    lengths: np.ndarray
    totals: np.ndarray
    rows: np.ndarray


class Part(NamedTuple):
    """Some records. Piece `pieces[i]` is of the one in row `records[i]` of `columns`."""

    columns: Columns
    pieces: np.ndarray
    records: np.ndarray


class Rows:
    """Where each piece lies in the flattened rows, and the arrays that follow from that."""

    def __init__(self, pieces: Pieces, size: int) -> None:
        self.pieces, self.shape = pieces, (len(pieces.rows) - 1, size)
        bounds, firsts = offsets_of(pieces.lengths), np.arange(self.shape[0]) * size
        edges = bounds[pieces.rows]
        self.lengths = edges[1:] - edges[:-1]
        self.targets = bounds[:-1] + (firsts - edges[:-1]).repeat(pieces.rows[1:] - pieces.rows[:-1])
        self.starts = self.targets[pieces.lengths > 0]
        """Of the pieces that are not empty."""
        short = self.lengths < size
        self._gaps = (firsts + self.lengths)[short]
        self._padding = ranges(self._gaps, size - self.lengths[short])[0] if len(self._gaps) else self._gaps

    def joined(self, parts: Sequence[Part], name: str, fill: float) -> np.ndarray:
        """The values of a column from `as_sequences`, padded. A piece that passes its end repeats the last value."""
        arrays = [part.columns[name].values for part in parts]
        arrays = [array for array in arrays if len(array)] or arrays
        dtype, inner = np.result_type(*{array.dtype for array in arrays}), arrays[0].shape[1:]
        out = empty((*self.shape, *inner), dtype)
        for columns, pieces, records in parts:
            values, offsets = columns[name].values, columns[name].offsets[0]
            if len(values) and values.shape[1:] != inner:
                raise RowError(pieces[0], "cannot be packed, because only its first axis may vary", name)
            starts, lengths, totals = self.pieces[:3]
            wrong = _copy_pieces(
                out.reshape(-1).view(np.uint8), self.targets, as_bytes(values.astype(dtype, copy=False)), offsets,
                pieces, records, starts, lengths, totals, dtype.itemsize * math.prod(inner),
            )  # fmt: skip
            if wrong >= 0:
                found, planned = np.diff(offsets)[records[wrong]], totals[pieces[wrong]]
                cause = f"has length {found}, but {planned} was planned for; packed features must be equally long"
                raise RowError(pieces[wrong], f"{cause}, and a map must not change lengths at random", name)
        value, changed = cast(np.array([fill]), dtype) if fill else (0, -1)
        if changed >= 0:
            raise ValueError(f"pad_value {fill!r} does not fit {name!r}, which is {dtype}; give one for each feature")
        _flat(out)[self._padding] = value
        return out

    def ends(self) -> np.ndarray:
        """The place of each `eos`."""
        starts, lengths, totals, _ = self.pieces
        return (self.targets + lengths - 1)[starts + lengths > totals]

    def counted(self, step: int) -> np.ndarray:
        """With a `step` of 1, each value's position in its piece. With 0, its piece's number in the row, from 1."""
        out = empty(self.shape, np.dtype(np.int64))
        _count(out.reshape(-1), self.pieces.lengths, self.pieces.rows, self.shape[1], step)
        return out

    def cumulative_lengths(self, edges: np.ndarray) -> list[tuple[np.ndarray, int]]:
        """For each run of rows that `edges` cut, where its sequences start and the last ends, and the longest's length.

        A row's padding counts as a sequence.
        """
        bounds = np.concatenate([self.starts, self._gaps, [math.prod(self.shape)]])
        bounds.sort(kind="stable")
        cuts = bounds.searchsorted(edges * self.shape[1])
        longest = np.maximum.reduceat(bounds[1:] - bounds[:-1], cuts[:-1]).tolist()
        places = cuts.tolist()
        return [((bounds[a : b + 1] - bounds[a]).astype(np.int32), n) for a, b, n in zip(places, places[1:], longest)]


def as_sequences(column: Column, name: str) -> Column:
    """A column of numbers with one offsets array, whatever form a map or the schema gave it. Raises `RowError`."""
    if len(column.offsets) != 1:
        arrays = [np.asarray(row) for row in column.rows()]
        full = [array for array in arrays if array.size] or arrays[:1]  # An empty list has neither type nor shape.
        for row, array in enumerate(arrays):
            if column.offsets or not array.ndim or (array.size and array.shape[1:] != full[0].shape[1:]):
                raise RowError(row, "cannot be packed, because only its first axis may vary", name)
        column = Column(np.concatenate(full), (offsets_of(list(map(len, arrays))),), column.present, column.loose)
    if column.values.dtype.kind not in "biufc":
        raise RowError(0, "cannot be packed, because it is not numeric", name)
    return column


def pack_rows(
    parts: Sequence[Part], features: Mapping[str, Feature], layout: Rows, packing: Packing, padding: Padding
) -> tuple[Columns, dict[str, Feature]]:
    """One row for each group of pieces, with the features that describe the rows.

    Packed features are joined and padded to the row's size. Any other feature gains an axis, with an entry for each
    sequence of the row. Raises `RowError` with the number of a piece.
    """
    columns, first, groups = parts[0].columns, packing.names[0], layout.pieces.rows
    rows: Columns = {}
    described: dict[str, Feature] = {}

    def add(name: str, column: Column, dtype: Any) -> None:
        shape = (None,) * len(column.offsets) or column.values.shape[1:]
        rows[name], described[name] = column, _feature(dtype, shape)

    for name, column in columns.items():
        if name in packing.names:
            values = layout.joined(parts, name, padding.value_for(name) or packing.pad_value)
            if name == first and packing.eos is not None:
                if cast(np.array([packing.eos]), values.dtype)[1] >= 0:
                    raise RowError(0, f"is {values.dtype}, which cannot hold eos={packing.eos}", name)
                _flat(values)[layout.ends()] = packing.eos
            add(name, Column(values), values.dtype if column.loose else features[name].dtype)
            continue
        column = _for_each_piece(parts, name)
        if column.loose or features[name].is_irregular:
            rows[name] = Column(objects(Column(column.values, (groups,)).rows()), loose=True)
        else:
            add(name, Column(column.values, (groups, *column.offsets)), features[name].dtype)
            if column.present is not None:
                add(side_name(name, "present", columns), Column(column.present, (groups,)), bool)
    add(side_name(first, "length", columns), Column(layout.lengths), np.int64)
    add(side_name(first, "segment_ids", columns), Column(layout.counted(0)), np.int64)
    add(side_name(first, "positions", columns), Column(layout.counted(1)), np.int64)
    return rows, described


def _flat(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])


def _for_each_piece(parts: Sequence[Part], name: str) -> Column:
    taken = [part.columns[name].take(part.records) for part in parts]
    if len(parts) == 1:
        return taken[0]
    return concatenate(taken).take(np.concatenate([part.pieces for part in parts]).argsort())


@kernel
def _copy_pieces(
    out: U8Out, targets: I64, values: U8, offsets: I64, pieces: I64, records: I64,
    starts: I64, lengths: I64, totals: I64, step: int,
) -> int:  # fmt: skip
    """Returns the first of `pieces` whose record has not the planned length, or -1."""
    for i in range(len(pieces)):
        piece, first, stop = pieces[i], offsets[records[i]], offsets[records[i] + 1]
        if stop - first != totals[piece]:
            return i
        count = min(lengths[piece], totals[piece] - starts[piece])
        copy(out, targets[piece] * step, values, (first + starts[piece]) * step, count * step)
        if count < lengths[piece]:
            for byte in range(step):
                out[(targets[piece] + count) * step + byte] = values[(stop - 1) * step + byte] if stop > first else 0
    return -1


@kernel
def _count(out: I64Out, lengths: I64, rows: I64, size: int, step: int) -> None:
    for row in range(len(rows) - 1):
        at = row * size
        for piece in range(rows[row], rows[row + 1]):
            first = 0 if step else piece - rows[row] + 1
            for i in range(lengths[piece]):
                set_item(out, at + i, first + i * step)
            at += lengths[piece]
        for i in range(at, (row + 1) * size):
            set_item(out, i, 0)
