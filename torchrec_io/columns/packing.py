"""Joining the records that a plan packed together into rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import RowError
from ..features import Feature
from .column import Column, Columns, objects, offsets_of, ranges, side_name
from .padding import Padding, pad

_AS_BEFORE = object()  # Beside the first feature's `eos`, the others repeat their last value.


@dataclass(frozen=True)
class Packing:
    """Features of equal length to pack, the size of a row, and whether a longer sequence is cut into several.

    With `joins`, all sequences are put end to end, each followed by `eos`, and cut into full rows.
    """

    names: tuple[str, ...]
    size: int
    split: bool = False
    pad_value: float = 0
    joins: bool = False
    eos: int | None = None


class Pieces(NamedTuple):
    """Piece i is `lengths[i]` steps from `starts[i]` of a record `totals[i]` long; `rows` cuts them into rows."""

    starts: np.ndarray
    lengths: np.ndarray
    totals: np.ndarray
    rows: np.ndarray


def pack_rows(
    columns: Columns,
    features: Mapping[str, Feature],
    pieces: Pieces,
    packing: Packing,
    padding: Padding,
) -> tuple[Columns, dict[str, Feature]]:
    """One row for each group of pieces, with the features that describe the rows.

    Packed features are joined and padded to the row's size. Any other feature gains an axis, with an entry for each
    sequence of the row. Raises `RowError` with the number of a piece.
    """
    positions, bounds = ranges(np.zeros_like(pieces.lengths), pieces.lengths)
    row_offsets = bounds[pieces.rows]
    rows: Columns = {}
    described: dict[str, Feature] = {}

    def add_filled(name: str, values: np.ndarray, dtype: Any, fill: float) -> None:
        filled = pad(Column(values, (row_offsets,)), name, Padding(fill, pad_to=packing.size))[""]
        rows[name], described[name] = Column(filled), Feature(dtype, filled.shape[1:])

    def add(name: str, column: Column, dtype: Any) -> None:
        rows[name], described[name] = column, Feature(dtype, (None,) * len(column.offsets))

    for name, column in columns.items():
        if name in packing.names:
            eos = None if packing.eos is None else packing.eos if name == packing.names[0] else _AS_BEFORE
            values = _cut(column, name, pieces, positions, eos)
            dtype = values.dtype if column.loose else features[name].dtype
            add_filled(name, values, dtype, padding.value_for(name) or packing.pad_value)
        elif column.loose or features[name].is_irregular:
            rows[name] = Column(objects(Column(column.values, (pieces.rows,)).rows()), loose=True)
        else:
            add(name, Column(column.values, (pieces.rows, *column.offsets)), features[name].dtype)
            if column.present is not None:
                add(side_name(name, "present", columns), Column(column.present, (pieces.rows,)), bool)
    first = packing.names[0]
    numbers = ranges(np.ones(len(row_offsets) - 1, np.int64), np.diff(pieces.rows))[0]
    add(side_name(first, "length", columns), Column(np.diff(row_offsets)), np.int64)
    add_filled(side_name(first, "segment_ids", columns), numbers.repeat(pieces.lengths), np.int64, 0)
    add_filled(side_name(first, "positions", columns), positions, np.int64, 0)
    return rows, described


def cumulative_lengths(segment_ids: np.ndarray) -> np.ndarray:
    """Where each sequence of the flattened rows starts, and their end. A row's padding counts as a sequence."""
    starts = np.ones(segment_ids.shape, bool)
    starts[..., 1:] = segment_ids[..., 1:] != segment_ids[..., :-1]
    return np.append(np.flatnonzero(starts), starts.size).astype(np.int32)


def _cut(column: Column, name: str, pieces: Pieces, positions: np.ndarray, eos: Any) -> np.ndarray:
    """The values of each piece, end to end. One that reaches past its sequence ends in `eos`."""
    if len(column.offsets) == 1:
        values, offsets = column.values, column.offsets[0]
    else:
        arrays = [np.asarray(row) for row in column.rows()]
        if column.offsets or any(not a.ndim or a.shape[1:] != arrays[0].shape[1:] for a in arrays):
            raise RowError(0, "cannot be packed, because only its first axis may vary", name)
        values, offsets = np.concatenate([a for a in arrays if len(a)] or arrays), offsets_of(list(map(len, arrays)))
    if values.dtype.kind not in "biufc":
        raise RowError(0, "cannot be packed, because it is not numeric", name)
    wrong = np.diff(offsets) != pieces.totals
    if wrong.any():
        i = wrong.argmax()
        cause = f"has length {offsets[i + 1] - offsets[i]}, but {pieces.totals[i]} was planned for; packed features"
        raise RowError(i, f"{cause} must be equally long, and a map must not change lengths at random", name)
    if eos is None and len(values) == len(positions):
        return values
    places = positions + (offsets[:-1] + pieces.starts).repeat(pieces.lengths)
    if eos is None:
        return values[places]
    ends = (pieces.lengths.cumsum() - 1)[pieces.starts + pieces.lengths > pieces.totals]
    places[ends] -= 1
    found = (
        values.take(places, axis=0, mode="clip")
        if len(values)
        else np.zeros((len(places), *values.shape[1:]), values.dtype)
    )
    if eos is _AS_BEFORE:
        found[ends[pieces.totals[pieces.starts + pieces.lengths > pieces.totals] == 0]] = 0
    elif found.dtype.type(np.array(eos).astype(found.dtype)) != eos:
        raise RowError(0, f"is {found.dtype}, which cannot hold eos={eos}", name)
    else:
        found[ends] = eos
    return found
