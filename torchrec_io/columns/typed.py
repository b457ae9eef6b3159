"""From the values that users' code returns to a column that a `Feature` describes."""

from __future__ import annotations

import contextlib
import itertools
from array import ArrayType
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import RowError
from ..features import Feature, cast
from .column import Column, objects, offsets_of, outer_row
from .values import as_array, is_tensor

_PLAIN = {list, np.ndarray, bool, int, float, str, bytes, *np.sctypeDict.values()}


def typed(values: Any, feature: Feature, name: str) -> Column:
    """A value for each row, in a list or along an array's first axis. Raises `RowError` for one that does not fit."""
    try:
        if isinstance(values, np.ndarray) and values.dtype != object and feature.is_fixed and not feature.is_text:
            column = Column(_array(values, feature, (len(values), *feature.shape), 0))
            return replace(column, present=np.ones(len(column), bool)) if feature.optional else column
        return _from_rows(list(values), feature)
    except RowError as error:
        raise RowError(error.row, error.cause, name) from None


def _from_rows(rows: list[Any], feature: Feature) -> Column:
    present = np.array([row is not None for row in rows], bool)
    if not present.all():
        if not feature.optional and feature.default is None:
            raise RowError(present.argmin(), "is None; give the Feature a default, or optional=True")
        is_open = feature.is_ragged or feature.is_irregular
        filler: Any = (
            [] if is_open else feature.filler.reshape(feature.shape if feature.is_fixed else (-1, *feature.shape[1:]))
        )
        if feature.is_irregular and not isinstance(feature.shape, str):
            filler = np.empty([n or 0 for n in feature.shape], feature.numpy_dtype)
        rows = [filler if row is None else row for row in rows]
    levels: list[np.ndarray] = []
    for _ in range(feature.depth - 1 if feature.is_ragged else 0):
        levels.append(offsets_of([len(row) for row in rows]))
        rows = [step for row in rows for step in row]
    shape = None if isinstance(feature.shape, str) else feature.shape[len(levels) :]
    if shape is not None and not feature.is_irregular and (whole := _at_once(rows, feature, shape)) is not None:
        return Column(whole.values, (*levels, *whole.offsets), present if feature.optional else None)
    try:
        arrays = [_array(row, feature, shape, number) for number, row in enumerate(rows)]
    except RowError as error:
        raise RowError(outer_row(levels, error.row), error.cause) from None
    if feature.is_irregular or shape is None:
        values = objects(arrays)
    elif feature.is_fixed:
        values = np.stack(arrays) if arrays else np.empty((0, *shape), feature.numpy_dtype)
    else:
        levels.append(offsets_of([len(array) for array in arrays]))
        values = np.concatenate([np.empty((0, *shape[1:]), feature.numpy_dtype), *arrays])
    return Column(values, tuple(levels), present if feature.optional else None)


def _at_once(rows: list[Any], feature: Feature, shape: tuple[int | None, ...]) -> Column | None:
    """The rows in one conversion, or None if each has to be looked at, as it has for an error that names it."""
    kinds, dtype = set(map(type, rows)), object if feature.is_text else None
    try:
        if feature.is_fixed and kinds <= _PLAIN:
            values = np.array(rows, dtype)
        elif kinds == {list}:
            values = _chained(rows, feature)
        elif kinds == {np.ndarray}:
            values = np.concatenate(rows)
        else:
            return None
        if values.dtype.kind in "fc" and feature.numpy_dtype.kind not in "fc":
            return None  # One row's floats may have rounded another's integers.
        values = _array(values, feature, (None, *(shape if feature.is_fixed else shape[1:])), 0)
    except (ValueError, TypeError, RowError):
        return None
    return Column(values, () if feature.is_fixed else (offsets_of(list(map(len, rows))),))


def _chained(rows: list[list[Any]], feature: Feature) -> np.ndarray:
    """Lists end to end. The standard library takes integers, such as a tokenizer's, twice as fast as NumPy does."""
    if feature.numpy_dtype.kind in "iu":
        with contextlib.suppress(TypeError, OverflowError):
            integers = ArrayType("q")
            for row in rows:
                integers.fromlist(row)
            return np.frombuffer(integers, np.int64)
    return np.array(list(itertools.chain.from_iterable(rows)), object if feature.is_text else None)


def _array(value: Any, feature: Feature, shape: tuple[int | None, ...] | None, row: int) -> np.ndarray:
    try:
        array = np.asarray(as_array(value) if is_tensor(value) else value, object if feature.is_text else None)
    except ValueError:
        raise RowError(row, f"has steps of several sizes, which do not fit shape {feature.shape}") from None
    if shape and array.shape == (0,) and not shape[0]:  # An empty list has neither a type nor further axes.
        return np.empty([n or 0 for n in shape], feature.numpy_dtype)
    if shape is not None and (array.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, array.shape))):
        raise RowError(row, f"has shape {array.shape}, but {shape} is expected")
    kind = {"str": str, "bytes": bytes}.get(feature.dtype)
    if not (all(isinstance(item, kind) for item in array.flat) if kind else array.dtype.kind in "biufc"):
        raise RowError(row, f"holds a {type(next(array.flat, None)).__name__}, but {feature.dtype} is expected")
    result, changed = cast(array, feature.numpy_dtype)
    if changed >= 0:
        raise RowError(row, feature.cannot_hold(array.flat[changed]))
    return result
