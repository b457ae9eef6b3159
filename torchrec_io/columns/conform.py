"""Making a parsed column fit its `Feature`: encoding, cast, default and shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import RowError
from ..features import Feature, cast
from .blobs import Blobs, UndecodableError
from .codecs.encodings import DECODERS, Decoded
from .column import Column, first_uneven, objects, offsets_of, outer_row, owner, ranges

_AS_LIST = "a shape that starts with (None, None) reads a list of steps of any size"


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
    stored, levels = bounds, column.offsets
    dims: Any = None
    if feature.encoding:
        decoded = _decode(values, bounds, feature)
        values, bounds = decoded.values, decoded.offsets[bounds]
        if decoded.shapes is not None:
            dims, levels = _row_shapes(decoded.shapes, stored, feature), (bounds,)
        elif len(levels) == 1 or len(levels) < feature.depth:  # Each bytes value is a step.
            levels = (*levels, decoded.offsets)
        else:
            levels = (*levels[:-1], decoded.offsets[levels[-1]])
    if len(levels) > 1 and len(feature.shape) > 1 and not (feature.is_ragged or isinstance(feature.shape, str)):
        check = _step_shapes if None in feature.shape[1:] else _check_steps
        dims = check(levels, feature, is_listed=len(column.offsets) > 1)
    values = _typed(values, bounds, feature)
    if feature.is_ragged:
        return _ragged(values, levels, feature)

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


def _decode(values: Any, bounds: np.ndarray, feature: Feature) -> Decoded:
    if not isinstance(values, Blobs):
        if len(values):
            raise RowError(owner(bounds, 0), f"holds {values.dtype}, but encoding {feature.encoding!r} needs bytes")
        values = Blobs.of([])
    try:
        return DECODERS[str(feature.encoding)](values, feature)
    except RowError as error:
        raise RowError(owner(bounds, error.row), error.cause, kind=error.kind) from None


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


def _check_steps(levels: tuple[np.ndarray, ...], feature: Feature, is_listed: bool) -> None:
    """Reshaping steps of the wrong width would move values from one step to the next.

    A bytes value may hold several steps. Outside a feature list, equal ones may also be pieces of a step.
    """
    wanted = math.prod(feature.shape[1:])
    if first_uneven(levels[-1], wanted) < 0 or (not is_listed and first_uneven(levels[0], 1) < 0):
        return
    widths = np.diff(levels[-1])
    wrong = widths % wanted != 0 if feature.encoding and wanted else widths != wanted
    if not is_listed:
        wrong &= _is_uneven(levels[0], widths).repeat(np.diff(levels[0]))
    if wrong.any():
        cause = f"has a step of {widths[wrong.argmax()]} values, but shape {feature.shape} needs {wanted}"
        raise RowError(outer_row(levels[:-1], wrong.argmax()), f"{cause}; {_AS_LIST}")


def _step_shapes(levels: tuple[np.ndarray, ...], feature: Feature, is_listed: bool) -> list[Any] | None:
    """The shape of each row that has steps, for a feature whose steps vary from row to row but not within one."""
    first, *inner = feature.shape
    if inner.count(None) > 1 or len(levels) > 2:
        return None
    rows, counts, widths = levels[0], np.diff(levels[0]), np.diff(levels[1])
    stepped = counts > 0 if first is None else counts == first
    if is_listed and (wrong := ~stepped & (counts > 1)).any():
        raise RowError(wrong.argmax(), f"has {counts[wrong.argmax()]} steps, which do not fit shape {feature.shape}")
    if not stepped.any():
        return None
    if (wrong := stepped & _is_uneven(rows, widths)).any():
        raise RowError(wrong.argmax(), f"has steps of several sizes, which {feature.shape} cannot stack; {_AS_LIST}")
    sizes = widths[rows[:-1].clip(max=len(widths) - 1)] // math.prod(filter(None, inner))
    return [
        [count, *(size if n is None else n for n in inner)] if has_steps else None
        for count, size, has_steps in zip(counts.tolist(), sizes.tolist(), stepped.tolist())
    ]


def _is_uneven(rows: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Whether each row has steps of several widths."""
    return np.diff(offsets_of(widths != widths[rows[:-1].repeat(np.diff(rows))])[rows]) > 0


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
        raise RowError(owner(bounds, changed), feature.cannot_hold(values[changed]))
    return result


def _fill(values: np.ndarray, bounds: np.ndarray, present: np.ndarray, filler: np.ndarray) -> tuple[Any, np.ndarray]:
    starts = np.where(present, bounds[:-1], len(values))
    picks, bounds = ranges(starts, np.where(present, np.diff(bounds), len(filler)))
    return np.concatenate([values, filler])[picks], bounds


def shape_is_open(feature: Feature) -> str:
    """The cause of an error for bytes that are one array, not steps."""
    way = "fix the others, or give as `shape` the name of a feature that holds it"
    return f"does not store its shape, so only one axis of {feature.shape} may vary; {way}"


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
            raise RowError(row, shape_is_open(feature))
        else:
            shape = tuple(len(flat) // max(feature.unit, 1) if n is None else n for n in feature.shape)
        if math.prod(shape) != len(flat) or not all(0 <= n < 1 << 31 for n in shape):
            raise _misfit(row, len(flat), shape if dims is not None else feature.shape)
        arrays.append(flat.reshape(shape))
    return Column(objects(arrays))
