"""Making a parsed column fit its `Feature`: encoding, cast, default and shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .blobs import Blobs, UndecodableError
from .columns import Column, first_uneven, objects, offsets_of, outer_row, owner, ranges
from .encodings import DECODERS
from .errors import RowError
from .features import Feature, cast


def conform(column: Column, feature: Feature, name: str, shapes: Column | None = None) -> Column:
    """The column as `feature` describes it, sharing no memory with a read buffer. Raises `RowError`.

    Args:
        column: values in one axis (numbers, strings or `Blobs`) with an offsets array for the rows, and more for the
            steps if there are any. A row without values is missing.
        shapes: the column that `feature.shape` names, if it names one.
    """
    try:
        return _conform(column, feature, shapes)
    except RowError as error:
        raise RowError(error.row, error.cause, name, error.kind) from None


def _conform(column: Column, feature: Feature, shapes: Column | None) -> Column:
    values, bounds = column.values, column.offsets[0]
    for level in column.offsets[1:]:
        bounds = level[bounds]
    stored = bounds
    dims: Any = None
    if feature.encoding:
        values, bounds, dims = _decode(values, bounds, feature)
    elif len(column.offsets) > 1:
        _check_steps(column, feature)
    values = _typed(values, bounds, feature)
    if feature.is_ragged:
        return _ragged(values, column.offsets, feature)

    present = None
    if feature.optional or feature.default is not None:
        present = stored[1:] > stored[:-1]
        if len(feature.filler) and not present.all():
            values, bounds = _fill(values, bounds, present, feature.filler)
    if feature.is_irregular:
        result = _irregular(values, bounds, dims if shapes is None else shapes.rows(), feature)
    else:
        result = _regular(values, bounds, feature)
    result.present = present if feature.optional else None
    return result


def _decode(values: Any, bounds: np.ndarray, feature: Feature) -> tuple[np.ndarray, np.ndarray, Any]:
    """The numbers in each row's bytes values, their bounds, and each row's shape if the encoding stores one."""
    if not isinstance(values, Blobs):
        if len(values):
            raise RowError(owner(bounds, 0), f"holds {values.dtype}, but encoding {feature.encoding!r} needs bytes")
        values = Blobs.of([])
    try:
        decoded = DECODERS[str(feature.encoding)](values, feature)
    except RowError as error:
        raise RowError(owner(bounds, error.row), error.cause, kind=error.kind) from None
    dims = None if decoded.shapes is None else _row_shapes(decoded.shapes, bounds, feature)
    return decoded.values, decoded.offsets[bounds], dims


def _row_shapes(shapes: np.ndarray, bounds: np.ndarray, feature: Feature) -> Any:
    """Check stored shapes against the feature's. A row is one array, or one array a step with an axis fewer."""
    if isinstance(feature.shape, str):
        return None
    counts = np.diff(bounds)
    dims = shapes[np.minimum(bounds[:-1], len(shapes) - 1)]
    unequal = (shapes != dims.repeat(counts, axis=0)).any(axis=1)
    if unequal.any():
        raise RowError(owner(bounds, unequal.argmax()), "holds arrays of different shapes, which cannot be stacked")
    if shapes.shape[1] + 1 == len(feature.shape) or (counts > 1).any():
        dims = np.column_stack([counts, dims])
    wrong = counts > 0
    if dims.shape[1] == len(feature.shape):
        wanted = np.array([-1 if n is None else n for n in feature.shape], np.int64)
        wrong &= ((dims != wanted) & (wanted >= 0)).any(axis=1)
    if wrong.any():
        row = wrong.argmax()
        raise RowError(row, f"has shape {tuple(dims[row].tolist())}, but {feature.shape} is expected")
    return [shape if count else None for shape, count in zip(dims.tolist(), counts)] if feature.is_irregular else None


def _check_steps(column: Column, feature: Feature) -> None:
    """Reshaping steps of the wrong width would move values from one step to the next."""
    if isinstance(feature.shape, str) or len(feature.shape) < 2 or None in feature.shape[1:]:
        return
    wanted = math.prod(feature.shape[1:])
    if (step := first_uneven(column.offsets[-1], wanted)) >= 0:
        row, widths = outer_row(column.offsets[:-1], step), np.diff(column.offsets[-1])
        raise RowError(row, f"has a step of {widths[step]} values, but shape {feature.shape} needs {wanted}")


def _typed(values: Any, bounds: np.ndarray, feature: Feature) -> np.ndarray:
    if not len(values):
        return np.empty(0, feature.numpy_dtype)
    stored_text = isinstance(values, Blobs) or values.dtype == object
    if stored_text != feature.is_text:
        found = "bytes" if stored_text else values.dtype
        hint = "; if they are an array, give an encoding such as 'raw'" if stored_text else ""
        raise RowError(owner(bounds, 0), f"holds {found}, but {feature.dtype} is expected{hint}")
    if stored_text:
        if not isinstance(values, Blobs):
            if feature.dtype == "bytes" or isinstance(values[0], str):
                return values
            values = Blobs.of(values.tolist())
        try:
            return values.objects(text=feature.dtype == "str")
        except UndecodableError as error:
            raise RowError(owner(bounds, error.index), error.cause) from None
    result, changed = cast(values, feature.numpy_dtype)
    if changed >= 0:
        cause = f"holds the {values.dtype} value {values[changed]}, which {feature.dtype} cannot hold"
        raise RowError(owner(bounds, changed), cause)
    return result


def _fill(values: np.ndarray, bounds: np.ndarray, present: np.ndarray, filler: np.ndarray) -> tuple[Any, np.ndarray]:
    starts = np.where(present, bounds[:-1], len(values))
    picks, bounds = ranges(starts, np.where(present, np.diff(bounds), len(filler)))
    return np.concatenate([values, filler])[picks], bounds


def _misfit(row: Any, count: int, shape: Any) -> RowError:
    if count == 0:
        return RowError(row, "is missing or empty; give the Feature a default, or optional=True")
    return RowError(row, f"has {count} values, which do not fit shape {shape}")


def _regular(values: np.ndarray, bounds: np.ndarray, feature: Feature) -> Column:
    unit, shape = feature.unit, feature.shape
    if shape == (None,):
        return Column(values, (bounds,))
    if feature.is_fixed and first_uneven(bounds, unit) < 0:
        return Column(values.reshape(len(bounds) - 1, *shape))
    counts = bounds[1:] - bounds[:-1]
    wrong = counts != unit if feature.is_fixed or not unit else counts % unit != 0
    if wrong.any():
        raise _misfit(wrong.argmax(), counts[wrong.argmax()], shape)
    return Column(values.reshape(len(values) // max(unit, 1), *shape[1:]), (bounds // max(unit, 1),))


def _ragged(values: np.ndarray, offsets: tuple[np.ndarray, ...], feature: Feature) -> Column:
    depth = feature.depth
    present = np.diff(offsets[0]) > 0 if feature.optional else None
    if len(offsets) != depth:
        if len(values):
            cause = f"is not stored with the {depth} levels of steps that shape {feature.shape} needs"
            raise RowError(np.diff(offsets[0]).argmax(), cause)
        offsets = (np.zeros_like(offsets[0]), *[offsets_of([])] * (depth - 1))
    try:
        steps = _regular(values, offsets[-1], Feature(feature.dtype, feature.shape[depth - 1 :]))
    except RowError as error:
        raise RowError(outer_row(offsets[:-1], error.row), f"has a step that {error.cause}") from None
    return Column(steps.values, (*offsets[:-1], *steps.offsets), present)


def _irregular(values: np.ndarray, bounds: np.ndarray, dims: Any, feature: Feature) -> Column:
    """One array a row, shaped by `dims`, or else by the one axis of the feature that varies."""
    arrays = []
    edges = bounds.tolist()
    for row in range(len(edges) - 1):
        flat = values[edges[row] : edges[row + 1]]
        shape = None if dims is None else dims[row]
        if shape is not None and len(shape):
            shape = tuple(map(int, shape))
        elif isinstance(feature.shape, str):
            shape = () if len(flat) == 1 else (0,)
        elif len(flat) and feature.shape.count(None) > 1:
            raise RowError(row, f"does not store its shape, so only one axis of {feature.shape} may vary")
        else:
            shape = tuple(len(flat) // max(feature.unit, 1) if n is None else n for n in feature.shape)
        if math.prod(shape) != len(flat) or not all(0 <= n < 1 << 31 for n in shape):
            raise _misfit(row, len(flat), shape if dims is not None else feature.shape)
        arrays.append(flat.reshape(shape))
    return Column(objects(arrays))
