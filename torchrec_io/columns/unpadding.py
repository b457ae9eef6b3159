"""From a padded batch back to its rows, so that a writer stores neither the padding nor the keys that describe it."""

from __future__ import annotations

import itertools
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from ..errors import RowError
from .values import as_array, is_tensor

Side: TypeAlias = Literal["auto", "right", "left"]

_OF_A_PACKED_BATCH = ("cu_seqlens", "max_seqlen")


class _Unclear(Exception):
    """A feature could be padded on either side, and the two would give other rows."""


class Unpadder:
    """A batch is a plain dict, so it is known by its keys: `x` is padded if a tensor `x_length` fits it.

    What it has found out about a feature holds for later batches too.
    """

    def __init__(self) -> None:
        self._sides: dict[str, str | None] = {}
        """None for a feature whose length turned out to be data."""

    def __call__(self, batch: Mapping[str, Any], side: Side = "auto") -> Mapping[str, Any]:
        """The columns, with a list of rows for each that was padded. Raises `RowError`."""
        keys = _Keys(batch, side != "auto")
        if not keys.are_any:
            return batch
        columns, unclear = dict(batch), []
        for name in batch:
            if name not in columns or not isinstance(name, str):
                continue
            if keys.find(name, "segment_ids") and keys.find(name, "cu_seqlens"):  # A packed row keeps its size.
                for suffix in _OF_A_PACKED_BATCH:
                    columns.pop(keys.find(name, suffix, is_checked=False), None)
                self._sides[name] = "right"
            elif length := keys.find(name, "length"):
                try:
                    self._unpad(columns, name, length, keys, side)
                except _Unclear:
                    unclear.append((name, length))
        for name, length in unclear:  # Batching pads all features on one side, which another may have shown.
            shown = set(filter(None, self._sides.values()))
            if len(shown) != 1:
                raise RowError(0, "may be padded on either side; pass padding='right' or padding='left'", name)
            self._unpad(columns, name, length, keys, typing.cast(Side, shown.pop()))
        for name in list(columns):
            if name in columns and (flags := keys.flags(name, "present", 1)) in columns:
                if _count(columns[flags]) == _count(columns[name]):
                    rows, present = columns[name], as_array(columns.pop(flags))
                    columns[name] = [row if has else None for row, has in zip(rows, present)]
        if (marks := keys.flags("row", "mask", 1)) and marks in columns and "row" not in batch:
            real = as_array(columns.pop(marks))
            columns = columns if real.all() else {n: list(itertools.compress(c, real)) for n, c in columns.items()}
        return columns

    def _unpad(self, columns: dict[str, Any], name: str, length: str, keys: _Keys, side: Side) -> None:
        values, lengths = columns[name], as_array(columns[length])
        if lengths.ndim != 1 or lengths.dtype != np.int64 or not len(lengths) or self._sides.get(name, "") is None:
            return
        used = {suffix: key for suffix in ("shape", "step_length", "offsets") if (key := keys.find(name, suffix))}
        used |= {"mask": key} if (key := keys.flags(name, "mask", 2)) else {}
        sides = {suffix: as_array(columns[key]) for suffix, key in used.items()}
        rows: list[Any] | None = None
        if isinstance(values, list):  # Strings are not padded.
            fits = all(isinstance(row, list) for row in values) and list(map(len, values)) == lengths.tolist()
            rows, used = values if fits else None, {}
        elif "offsets" in sides and np.array_equal(np.diff(sides["offsets"]), lengths):
            levels = [used["offsets"]]
            while key := keys.find(name, "step_" * len(levels) + "offsets"):
                levels.append(used.setdefault(key, key))
            rows = values
            for level in reversed(levels):
                rows = [rows[a:b] for a, b in itertools.pairwise(columns[level].tolist())]
            if "shape" in sides and len(levels) == 1:
                axis, shapes = int((sides["shape"] == lengths[:, None]).all(axis=0).argmax()), sides["shape"].tolist()
                moved = (np.moveaxis(as_array(row), 0, axis) for row in rows or ())
                rows = [row[tuple(map(slice, shape))] for row, shape in zip(moved, shapes)]
        elif getattr(values, "ndim", 0) > 1 and len(values) == len(lengths):
            used.pop("offsets", None)
            rows = self._cut(name, values, lengths, sides, side)
        if rows is not None:
            self._sides.setdefault(name, "")
            columns[name] = rows
            for key in (length, *used.values()):
                del columns[key]
        elif name in self._sides:
            raise RowError(0, f"was padded in earlier batches, but {length!r} does not fit it in this one", name)
        else:
            self._sides[name] = None

    def _cut(self, name: str, values: Any, lengths: np.ndarray, sides: dict[str, Any], side: Side) -> list[Any] | None:
        array, shapes = as_array(values), sides.get("shape")
        if shapes is None or shapes.shape != (len(array), array.ndim - 1):
            shapes = np.column_stack([lengths, np.tile(array.shape[2:], (len(array), 1))]).astype(np.int64)
        axes = np.flatnonzero((shapes == lengths[:, None]).all(axis=0))
        if not len(axes) or shapes.min() < 0 or (shapes > array.shape[1:]).any():
            return None
        axis, width = int(axes[0]), array.shape[axes[0] + 1]
        if side == "auto" and lengths.min() < width:
            if not (found := self._side(name, np.moveaxis(array, axis + 1, 1), lengths, sides.get("mask"))):
                return None
            side = found
        starts = (width - lengths) * (side == "left")
        rows = []
        for row, shape, start in zip(values if array.ndim > 2 else array, shapes.tolist(), starts.tolist()):
            rows.append(row[tuple(slice(start * (a == axis), start * (a == axis) + n) for a, n in enumerate(shape))])
        if "step_length" in sides:
            widths = (own[start : start + n] for own, start, n in zip(sides["step_length"].tolist(), starts, lengths))
            rows = [[step[:n] for step, n in zip(row, own)] for row, own in zip(rows, widths)]
        return rows

    def _side(self, name: str, array: np.ndarray, lengths: np.ndarray, mask: np.ndarray | None) -> Any:
        """The side on which all that lies beyond the lengths is one value, or None if there is no such side."""
        beyond = np.arange(array.shape[1]) >= lengths[:, None]
        sides = []
        for side, where in (("right", beyond), ("left", beyond[:, ::-1])):
            if mask is not None and np.array_equal(mask, ~where):
                return side
            if len(np.unique(array[where])) <= 1:
                sides.append(side)
        if not sides:
            return None
        if len(sides) == 1:
            (self._sides[name],) = sides
        if known := self._sides.get(name):
            return known
        if not np.array_equal(array[~beyond], array[~beyond[:, ::-1]], equal_nan=True):
            raise _Unclear
        return "right"


class _Keys:
    """Finds the keys that batching adds. Theirs are tensors, unless the caller has said that the batch is padded."""

    def __init__(self, batch: Mapping[str, Any], takes_arrays: bool) -> None:
        self._batch, self._takes_arrays = batch, takes_arrays
        self.are_any = takes_arrays or any(map(is_tensor, batch.values()))

    def find(self, name: str, suffix: str, is_checked: bool = True) -> Any:
        """The last of `x_length`, `x_length_` and so on, since the data's own keys keep their names."""
        key, found = f"{name}_{suffix}", None
        while key in self._batch:
            key, found = f"{key}_", key
        value = self._batch.get(found)  # type: ignore[arg-type]
        is_ours = not is_checked or is_tensor(value) or (self._takes_arrays and isinstance(value, np.ndarray))
        return found if is_ours else None

    def flags(self, name: str, suffix: str, axes: int) -> Any:
        key = self.find(name, suffix)
        return key if key and self._batch[key].ndim == axes and as_array(self._batch[key]).dtype == bool else None


def _count(column: Any) -> int | None:
    return len(column) if isinstance(column, list) or np.ndim(column) else None
