"""The fields of a set, as MindSpore declares them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from ...errors import SchemaError
from ...features import Feature

NUMBERS = ("int32", "int64", "float32", "float64")
TYPES = (*NUMBERS, "string", "bytes")
NAME = re.compile(r"[0-9A-Za-z_]+")

MAX_AXES = 32
MAX_ELEMENTS = 1 << 28


class Field(NamedTuple):
    """`shape` is None for a scalar, and has -1 for an axis that varies."""

    type: str
    shape: tuple[int, ...] | None = None

    @property
    def is_blob(self) -> bool:
        """Whether values are in a row's blob record, and not in its raw record."""
        return self.type == "bytes" or self.shape is not None

    @property
    def feature(self) -> Feature:
        return Feature("str" if self.type == "string" else self.type, self.shape or ())

    @property
    def as_stored(self) -> Feature:
        """A raw record holds any number in up to 64 bits, whatever its field's type."""
        wider = {"int32": "int64", "float32": "float64"}
        return self.feature if self.is_blob or self.type not in wider else Feature(wider[self.type])


Schema: TypeAlias = dict[str, Field]
"""Sorted by name, which is the order of the values in a record."""


def parse_schema(content: Any) -> Schema:
    if not isinstance(content, Mapping) or not content:
        raise SchemaError(f"a schema is a dict such as {{'label': {{'type': 'int64'}}}}, not {content!r:.80}")
    for name in content:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise SchemaError("MindRecord allows only ASCII letters, digits and _ in a name", feature=name)
    return {name: _parse_field(name, content[name]) for name in sorted(content)}


def _parse_field(name: str, spec: Any) -> Field:
    if not isinstance(spec, Mapping) or spec.get("type") not in TYPES or not spec.keys() <= {"type", "shape"}:
        raise SchemaError(f"needs a 'type' among {TYPES} and at most a 'shape', but has {spec!r:.80}", feature=name)
    if "shape" not in spec:
        return Field(spec["type"])
    if spec["type"] not in NUMBERS:
        raise SchemaError(f"has a shape, which only the types {NUMBERS} may have", feature=name)
    shape = spec["shape"]
    if isinstance(shape, list | tuple) and 0 < len(shape) <= MAX_AXES and all(hasattr(n, "__index__") for n in shape):
        axes = tuple(map(int, shape))
        if all(n > 0 or n == -1 for n in axes) and axes.count(-1) <= 1 and abs(math.prod(axes)) <= MAX_ELEMENTS:
            return Field(spec["type"], axes)
    cause = f"has shape {shape!r:.80}; a shape is a list of positive sizes that fit a page, of which one may be -1"
    raise SchemaError(cause, feature=name)


def schema_as_json(schema: Schema) -> dict[str, Any]:
    return {name: {**({"shape": list(f.shape)} if f.shape else {}), "type": f.type} for name, f in schema.items()}
