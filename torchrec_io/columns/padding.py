"""From columns to padded arrays, with their lengths, shapes and masks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from .._native.jit import I64, U8, I64Out, gil_kernel, kernel
from .._native.memory import address_of, as_bytes, bytes_at, clear, copy
from ..errors import RowError
from ..features import cast
from .column import Column, offsets_of, ranges
from .memory import empty
from .placed import Placed

Padded: TypeAlias = dict[str, Any]
"""The array under "", and what goes beside it under its suffix."""


@dataclass(frozen=True)
class Padding:
    """The options of `PadCollate`."""

    pad_value: float | Mapping[str, float] = 0
    side: Literal["right", "left"] = "right"
    multiple_of: int = 1
    pad_to: int | Mapping[str, int] | None = None
    truncate: bool = False
    masks: bool = False
    layout: Literal["padded", "jagged"] = "padded"

    def __post_init__(self) -> None:
        if self.side not in ("right", "left"):
            raise ValueError(f"side must be 'right' or 'left', not {self.side!r}")
        if self.layout not in ("padded", "jagged"):
            raise ValueError(f"layout must be 'padded' or 'jagged', not {self.layout!r}")
        if self.multiple_of is None:
            object.__setattr__(self, "multiple_of", 1)
        sizes = (
            self.pad_to.values() if isinstance(self.pad_to, Mapping) else [] if self.pad_to is None else [self.pad_to]
        )
        for size in (self.multiple_of, *sizes):
            if not isinstance(size, int | np.integer) or size < 1:
                raise ValueError(f"multiple_of and pad_to must be positive integers, not {size!r}")
        if self.truncate and self.pad_to is None:
            raise ValueError("truncate=True needs pad_to, the length to cut at")
        if self.layout == "jagged" and self.masks:
            raise ValueError("layout='jagged' has no padding to mask")

    @property
    def names(self) -> list[str]:
        """The features that have options of their own."""
        return [name for option in (self.pad_value, self.pad_to) if isinstance(option, Mapping) for name in option]

    def value_for(self, name: str) -> float:
        return self.pad_value.get(name, 0) if isinstance(self.pad_value, Mapping) else self.pad_value

    def limit_for(self, name: str) -> int | None:
        return self.pad_to.get(name) if isinstance(self.pad_to, Mapping) else self.pad_to

    def width(self, name: str, longest: Any) -> Any:
        """The padded length of a batch (or of several) whose longest row is this."""
        limit = self.limit_for(name)
        return -(-(longest if limit is None else longest * 0 + limit) // self.multiple_of) * self.multiple_of

    def mask(self, lengths: np.ndarray, width: int) -> np.ndarray:
        """True where rows of these lengths are not padding."""
        return (np.arange(width)[::-1] if self.side == "left" else np.arange(width)) < lengths[:, None]


def pad(column: Column, name: str, options: Padding) -> Padded:
    """Pad a column that has offsets. Raises `RowError` for a row over `pad_to`."""
    return pad_each(column, np.array([0, len(column)]), name, options)[0]


def pad_each(column: Column, edges: np.ndarray, name: str, options: Padding) -> list[Padded]:
    """`pad` for each batch that `edges` cut the column into. One call copies them all, to spare the GIL."""
    spans = list(itertools.pairwise(edges.tolist()))
    if isinstance(column, Placed) and (arrays := column.arrays_for(edges, name, options)):
        lengths = column.lengths_of_rows
        return _masked([{"": array, "length": lengths[a:b]} for array, (a, b) in zip(arrays, spans)], options)
    lengths, longest = np.empty(len(column), np.int64), np.empty(len(edges) - 1, np.int64)
    most, limit = _lengths(column.offsets[0], edges, lengths, longest), options.limit_for(name)
    if limit is not None and most > limit:
        if not options.truncate:
            cause = f"has length {most}, but pad_to is {limit}; raise it, filter by length or pass truncate=True"
            raise RowError(lengths.argmax(), cause, name)
        lengths = lengths.clip(max=limit)
        kept, offsets = ranges(column.offsets[0][:-1], lengths)
        inner = Column(column.values, column.offsets[1:]).take(kept)
        column = Column(inner.values, (offsets, *inner.offsets))
    if column.values.dtype == object:
        rows = column.rows()
        return [{"": rows[a:b], "length": lengths[a:b]} for a, b in spans]
    if options.layout == "jagged":
        return [_jagged(column.slice(a, b), lengths[a:b]) for a, b in spans]

    widths, left = [options.width(name, n) for n in longest.tolist()], options.side == "left"
    if len(column.offsets) > 1:
        padded = [_steps(column.slice(a, b), lengths[a:b], n, name, options) for (a, b), n in zip(spans, widths)]
    else:
        arrays = _place(
            column.values, column.offsets[0], spans, widths, left, fill_of(options, name, column.values.dtype)
        )
        padded = [{"": array, "length": lengths[a:b]} for array, (a, b) in zip(arrays, spans)]
    return _masked(padded, options)


def _masked(padded: list[Padded], options: Padding) -> list[Padded]:
    for batch in padded if options.masks else ():
        batch["mask"] = options.mask(batch["length"], batch[""].shape[1])
    return padded


def _jagged(column: Column, lengths: np.ndarray) -> Padded:
    levels = {"step_" * depth + "offsets": level for depth, level in enumerate(column.offsets)}
    return {"": column.values, "length": lengths, **levels}


def _steps(column: Column, lengths: np.ndarray, width: int, name: str, options: Padding) -> Padded:
    """Pad one batch whose steps vary too."""

    def place(values: np.ndarray, fill: np.ndarray | None = None) -> np.ndarray:
        return _place(values, column.offsets[0], [(0, len(column))], [width], options.side == "left", fill)[0]

    step = pad(Column(column.values, column.offsets[1:]), name, Padding(pad_value=options.value_for(name)))
    steps = step[""]
    shapes = step.get("shape", np.column_stack([step["length"], np.tile(steps.shape[2:], (len(steps), 1))]))
    shape = np.column_stack([lengths, place(shapes.astype(np.int64)).max(axis=1, initial=0)])
    padded = place(steps, fill_of(options, name, steps.dtype))
    return {"": padded, "length": lengths, "step_length": place(step["length"]), "shape": shape}


def pad_arrays(arrays: list[np.ndarray], axis: int, name: str, options: Padding) -> Padded:
    """Pad arrays that may differ in every axis. The options and the length apply to `axis`."""
    for row, array in enumerate(arrays):
        if array.ndim != arrays[0].ndim:
            raise RowError(row, f"has shape {array.shape}, but the batch's first row has {arrays[0].shape}", name)
    shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), -1)
    if not shapes.shape[1]:
        return {"": np.array(arrays), "length": np.ones(len(arrays), np.int64), "shape": shapes}
    arrays = [np.moveaxis(array, axis, 0) for array in arrays] if axis else arrays
    offsets, others = offsets_of(shapes[:, axis]), np.delete(shapes, axis, 1)
    if (others == others[0]).all():
        values = np.concatenate(arrays)
    else:
        dtype = np.result_type(*{array.dtype for array in arrays})
        values = _filled((int(offsets[-1]), *others.max(axis=0).tolist()), dtype, fill_of(options, name, dtype))
        for array, start in zip(arrays, offsets.tolist()):
            values[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
    padded = pad(Column(values, (offsets,)), name, options)
    if axis and options.layout == "padded":
        padded[""] = np.ascontiguousarray(np.moveaxis(padded[""], 1, axis + 1))
    shapes[:, axis] = padded["length"]
    return {**padded, "shape": shapes}


def fill_of(options: Padding, name: str, dtype: np.dtype) -> np.ndarray | None:
    """The pad value in this dtype, or None if it is all zero bytes."""
    value = options.value_for(name)
    if value == 0:
        return None
    fill, changed = cast(np.array([value]), dtype)
    if changed >= 0:
        raise ValueError(f"pad_value {value!r} does not fit {name!r}, which is {dtype}; give one for each feature")
    return fill


def _filled(shape: tuple[int, ...], dtype: np.dtype, fill: Any) -> np.ndarray:
    out = empty(shape, dtype)
    out.fill(0 if fill is None else fill[0])
    return out


def _place(
    values: np.ndarray, offsets: np.ndarray, spans: list[tuple[int, int]], widths: list[int], left: bool, fill: Any
) -> list[np.ndarray]:
    inner, arrays, targets = values.shape[1:], [], list[int]()
    for (first, stop), width in zip(spans, widths):
        shape = (stop - first, width, *inner)
        arrays.append(empty(shape, values.dtype) if fill is None else _filled(shape, values.dtype, fill))
        targets += first, stop, width, address_of(arrays[-1])
    _copy_rows(as_bytes(values), offsets, np.array(targets), values.itemsize * math.prod(inner), left, fill is None)
    return arrays


@gil_kernel
def _lengths(offsets: I64, edges: I64, lengths: I64Out, longest: I64Out) -> int:
    most = 0
    for batch in range(len(longest)):
        longest[batch] = 0
        for row in range(edges[batch], edges[batch + 1]):
            lengths[row] = offsets[row + 1] - offsets[row]
            longest[batch] = max(longest[batch], lengths[row])
        most = max(most, longest[batch])
    return most


@kernel
def _copy_rows(values: U8, offsets: I64, targets: I64, step: int, left: bool, zero: bool) -> None:
    """`targets` has the first row, the stop, the width and the address of each batch."""
    for i in range(0, len(targets), 4):
        first, stop, room = targets[i], targets[i + 1], targets[i + 2] * step
        out = bytes_at(targets[i + 3], (stop - first) * room)
        for row in range(first, stop):
            start, size = (row - first) * room, (offsets[row + 1] - offsets[row]) * step
            copy(out, start + (room - size) * left, values, offsets[row] * step, size)
            if zero:
                clear(out, start if left else start + size, room - size)
