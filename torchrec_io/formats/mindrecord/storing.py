"""How features are kept in MindRecord's six types, and given back as they were.

A feature that the format cannot declare (another dtype, optional, lists of strings, several axes that vary) is stored
as flat values under its own name, with extra fields for what that leaves out. MindSpore reads all of those as ordinary
fields. The header's `desc` holds the recipe as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...columns.blobs import Blobs
from ...columns.column import Column, Columns, offsets_of, side_name
from ...columns.conform import conform, shape_is_open
from ...errors import CorruptRecordError, RowError
from ...features import Feature, cast
from .schema import MAX_AXES, MAX_ELEMENTS, NUMBERS, Field, Schema

_MARK = '{"torchrec_io":'
_RECIPE = ("dtype", "shape", "optional", "length")
_WIDER = {
    **dict.fromkeys(["bool", "int8", "int16", "uint16"], "int32"),
    **dict.fromkeys(["float16", "bfloat16"], "float32"),
    **{"uint32": "int64", **{name: name for name in NUMBERS}},
}
_COUNTS = Field("int64", (-1,))


class Stored(NamedTuple):
    """One feature, and the names of its extra fields.

    Attributes:
        present: 1 in rows that have the feature, else 0.
        shape: the array's shape.
        steps: for each level of a list of lists, outermost first, the length of every list in it.
        sizes: the bytes of each string in a list of strings.
    """

    feature: Feature
    present: str | None = None
    shape: str | None = None
    steps: tuple[str, ...] = ()
    sizes: str | None = None

    @classmethod
    def plan(cls, name: str, feature: Feature, taken: set[str]) -> Stored:
        """Chooses names that are not in `taken`, and adds them to it."""

        def extra(suffix: str) -> str:
            taken.add(chosen := side_name(name, suffix, taken))
            return chosen

        axes = feature.shape
        is_shaped = not feature.is_ragged and (isinstance(axes, str) or axes.count(None) > 1 or 0 in axes)
        shape = extra("shape") if is_shaped else None
        levels = feature.depth - 1 if feature.is_ragged else 0
        default = feature.default if feature.optional and feature.numpy_dtype.kind == "i" and not shape else None
        return cls(
            Feature(feature.dtype, shape or axes, default, optional=feature.optional, length=feature.length),
            extra("present") if feature.optional else None,
            shape,
            tuple(extra(f"steps{level or ''}") for level in range(levels)),
            extra("sizes") if feature.is_text and axes != () else None,
        )

    @property
    def extras(self) -> Schema:
        counts = {name: _COUNTS for name in (self.shape, *self.steps, self.sizes) if name}
        return {**counts, self.present: Field("int32")} if self.present else counts

    @property
    def field(self) -> Field:
        dtype, shape = self.feature.dtype, self.feature.shape
        if shape == () and dtype in ("str", "uint8"):
            return Field("string" if dtype == "str" else "int32")
        if dtype not in _WIDER:  # Widening would make pixels four times as slow to read.
            return Field("bytes")
        if self.shape or self.steps:
            return Field(_WIDER[dtype], (-1,))
        return Field(_WIDER[dtype], tuple(n or -1 for n in shape) or None)

    @property
    def is_plain(self) -> bool:
        """Whether the writer takes a record's value as it is, without `split`."""
        is_bytes = self.field.type == "bytes" and self.feature.dtype != "bytes"
        return not (self.shape or self.steps or self.sizes or is_bytes)

    def split(self, name: str, value: Any) -> dict[str, Any]:
        """The fields for a record's value, but for `present`. Raises `ValueError` or `TypeError` for a misfit."""
        feature, parts, row = self.feature, [value], dict[str, Any]()
        for level in self.steps:
            parts = [item for part in parts for item in part]
            row[level] = np.fromiter(map(len, parts), np.int64, len(parts))
        arrays = [np.asarray(part, object if feature.is_text else None) for part in parts]
        if self.shape:
            row[self.shape] = np.array(arrays[0].shape, np.int64)
        else:
            axes = feature.shape[len(self.steps) :]
            for array in arrays:
                fits = array.ndim == len(axes) and all(n in (None, size) for n, size in zip(axes, array.shape))
                if not fits and array.shape != (0,):
                    raise ValueError(f"has shape {array.shape}, but {axes} is expected")
        flat = np.concatenate(
            [array for array in arrays if array.size] or [np.empty(0, feature.numpy_dtype)], axis=None
        )
        if feature.is_text:
            items = flat.tolist()
            if not all(isinstance(item, str if feature.dtype == "str" else bytes) for item in items):
                raise TypeError(f"holds something other than {feature.dtype}")
            if self.sizes:
                items = [item.encode() for item in items] if feature.dtype == "str" else items
                row[self.sizes] = np.fromiter(map(len, items), np.int64, len(items))
            row[name] = b"".join(items) if self.sizes else items[0]
            return row
        if flat.dtype != feature.numpy_dtype:
            narrow = flat.dtype.kind in "biufc" and cast(flat, feature.numpy_dtype)[0]
            if narrow is False or not np.array_equal(narrow, flat, equal_nan=True):
                raise ValueError(f"holds {flat.dtype} values that {feature.dtype} cannot hold")
            flat = narrow
        field = self.field
        row[name] = flat.tobytes() if field.type == "bytes" else flat if field.shape else flat.item()
        return row

    def join(self, name: str, fields: Columns, wanted: Feature) -> Column:
        """The feature, as `wanted`, from the decoded fields. `wanted` may take its shape from another field."""
        column = fields[name]
        if wanted.is_shaped_by_steps and self.field.type == "bytes" and not self.sizes:
            raise RowError(0, shape_is_open(wanted), name)
        if self.sizes:
            column = _strings(column.values, fields[self.sizes], name)
        elif self.feature.dtype != "bytes" and not wanted.encoding and self.field.type == "bytes":
            column = conform(column, Feature(self.feature.dtype, (None,), encoding="raw"), name)
        if self.steps:
            column = _nested(column, [fields[level] for level in self.steps], self.feature, name)
        shapes = None
        if isinstance(wanted.shape, str):
            shapes = conform(fields[wanted.shape], _COUNTS.feature, wanted.shape)
        result = conform(column, wanted, name, shapes)
        if self.present and wanted.optional:
            result.present = fields[self.present].values != 0
        return result


def _checked_offsets(counts: Column, unit: int, totals: np.ndarray, name: str) -> np.ndarray:
    """The offsets for counts of `unit` items, which in each row must add up to what the offsets `totals` give it."""
    offsets = offsets_of(counts.values.clip(-1, MAX_ELEMENTS + 1) * unit)
    wrong = offsets[counts.offsets[0]][1:] != totals[1:]
    wrong |= np.diff(offsets_of(counts.values < 0)[counts.offsets[0]]) > 0
    if wrong.any():
        raise RowError(wrong.argmax(), "its stored lengths do not add up", name, CorruptRecordError)
    return offsets


def _strings(joined: Blobs, sizes: Column, name: str) -> Column:
    totals = offsets_of(joined.stops - joined.starts)
    offsets = _checked_offsets(sizes, 1, totals, name)
    shifts = np.repeat(joined.starts - totals[:-1], sizes.lengths())
    return Column(Blobs(joined.buffer, offsets[:-1] + shifts, offsets[1:] + shifts), sizes.offsets)


def _nested(flat: Column, steps: list[Column], feature: Feature, name: str) -> Column:
    units = [1] * (len(steps) - 1) + [feature.unit]
    inner = [*(level.offsets[0] for level in steps[1:]), flat.offsets[0]]
    levels = [_checked_offsets(*parts, name) for parts in zip(steps, units, inner)]
    return Column(flat.values, (steps[0].offsets[0], *levels))


def as_declared(schema: Schema) -> dict[str, Stored]:
    return {name: Stored(field.feature) for name, field in schema.items()}


def schema_for(features: Mapping[str, Stored]) -> Schema:
    fields = {name: stored.field for name, stored in features.items()}
    for stored in features.values():
        fields.update(stored.extras)
    return dict(sorted(fields.items()))


def to_desc(features: Mapping[str, Stored]) -> str:
    recipes = {name: {key: getattr(s.feature, key) for key in _RECIPE} for name, s in features.items()}
    for name, stored in features.items():
        if stored.feature.default is not None:
            recipes[name]["default"] = stored.feature.default
    return json.dumps({"torchrec_io": recipes}, separators=(",", ":"))


def from_desc(desc: str, schema: Schema) -> dict[str, Stored]:
    """The features of a set. Raises `ValueError` if `desc` has a recipe that does not give this schema."""
    if not desc.startswith(_MARK):
        return as_declared(schema)
    try:
        recipes = json.loads(desc)["torchrec_io"].items()
        features = plan_all({name: _feature_of(recipe) for name, recipe in recipes})
        sound = schema_for(features) == schema and all(_is_modest(s.feature) for s in features.values())
    except (TypeError, KeyError, AttributeError, RecursionError, SyntaxError):
        sound = False
    if not sound:
        raise ValueError("it does not match the schema")
    return features


def _feature_of(recipe: Mapping[str, Any]) -> Feature:
    """A default is spread over the shape, so it waits until that is known to be modest."""
    feature = Feature(**{key: recipe[key] for key in _RECIPE})
    return replace(feature, default=recipe.get("default")) if _is_modest(feature) else feature


def _is_modest(feature: Feature) -> bool:
    return feature.unit <= MAX_ELEMENTS and (isinstance(feature.shape, str) or len(feature.shape) <= MAX_AXES)


def plan_all(features: Mapping[str, Feature]) -> dict[str, Stored]:
    taken = set(features)
    return {name: Stored.plan(name, feature, taken) for name, feature in features.items()}
