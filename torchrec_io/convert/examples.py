"""From a task's columns to the payloads of Examples: the work that a worker does for `to_tfrecord` and `cache`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..columns.blobs import Blobs
from ..columns.column import Column, Columns
from ..columns.typed import typed
from ..errors import RowError
from ..features import Feature
from ..formats.tfrecord.reduce import is_listed
from ..formats.tfrecord.rows import encode_block
from .inputs import Reader
from .results import Guess, Guesses, missing_in, values_of

PAYLOADS = {"record": Feature("bytes")}

_PLAIN_STEPS = 2
_RAW_STEPS = 3


class Encoded(NamedTuple):
    """What became of one task.

    Attributes:
        size, first: how many records it read, and for `AsWritten` the number of the first.
        types: as the writer tells them apart.
        features: how each is stored.
        missing: the features that some row lacks, though no schema said that it might.
    """

    payloads: list[Blobs]
    size: int
    first: int
    types: dict[str, str]
    features: Guesses
    missing: set[str]


@dataclass(frozen=True)
class AsWritten:
    """Stores what no schema describes as `TFRecordWriter` does. `keeps_steps` keeps feature lists what they are."""

    reader: Reader
    keeps_steps: bool

    def __call__(self, task: Any) -> Encoded:
        columns = self.reader.read(task)
        found = Guesses.of(columns, known := self.reader.known(columns), "float32")
        for name, guess in found.items():
            feature = in_example(shaped(guess, columns[name]), self.keeps_steps)
            found[name] = guess._replace(feature=feature)
        with self.reader.placing(task, columns):
            given = {name: _for_example(column, found[name].feature) for name, column in columns.items()}
            is_raw = bool(columns) and known == PAYLOADS and not columns["record"].loose
            payloads, types = encode_block(columns["record"].rows() if is_raw else given)
        return Encoded(payloads, self.reader.size(task), self.reader.number(task), types, found, missing_in(columns))


@dataclass(frozen=True)
class AsDeclared:
    """Stores every value as its feature says, or raises."""

    reader: Reader
    features: Mapping[str, Feature]

    def __call__(self, task: Any) -> Encoded:
        return self.encoded(task, self.reader.read(task))

    def encoded(self, task: Any, columns: Columns) -> Encoded:
        missing, given = missing_in(columns), {}
        with self.reader.placing(task, columns):
            check_keys(columns, self.features)
            for name, feature in self.features.items() if columns else ():
                if (column := columns[name]).loose:
                    column = _typed(column, replace(feature, optional=name in missing), name)
                given[name] = _for_example(column, feature)
            payloads, types = encode_block(given)
        return Encoded(payloads, self.reader.size(task), 0, types, Guesses(), missing)


def _typed(column: Column, feature: Feature, name: str) -> Column:
    try:
        found = Guesses.of({name: column}, {}, "float64")[name].feature.numpy_dtype
        if found.kind == feature.numpy_dtype.kind == "f" and found.itemsize > feature.numpy_dtype.itemsize:
            raise RowError(0, f"holds {found}, but {feature.dtype} is expected")
        values = values_of(column)
        for row, value in enumerate(values) if np.ma.MaskedArray in set(map(type, values)) else ():
            if np.ma.is_masked(value):
                raise RowError(row, "is an array with masked values, which cannot be stored")
        return typed(values, feature, name)
    except RowError as error:
        advice = "A map's result has the type of its first value, which must be numbers, strings, or lists or arrays"
        raise RowError(error.row, f"{error.cause}. {advice} of those; map(features=...) sets another", name) from None


def check_keys(found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if found and expected and found.keys() != expected.keys():
        raise RowError(0, f"it or a record near it has the keys {list(found)}, but the first has {list(expected)}")


def shaped(guess: Guess, column: Column) -> Feature:
    """The feature, with its shape spelled out where another feature holds it or where arrays are to be stacked."""
    feature = guess.feature
    if isinstance(feature.shape, str):
        return replace(feature, shape=(None,) * np.ndim(column.rows()[0]), encoding="tensor")
    is_stack = guess.lists and len(feature.shape) > guess.lists + 1 and not feature.is_text
    return replace(feature, encoding="tensor") if is_stack else feature


def in_example(feature: Feature, keeps_steps: bool = False) -> Feature:
    """How a feature is stored: as a plain list where one holds it exactly, and as a feature list if it was one."""
    shape = feature.shape
    is_steps = keeps_steps and len(shape) == 2 and shape[0] is None and shape[1] and not feature.encoding
    is_plain = (
        feature.is_text or feature.is_ragged or (is_listed(feature.numpy_dtype) and (len(shape) <= 1 or is_steps))
    )
    default, encoding = feature.default if feature.optional else None, None if is_plain else "tensor"
    return Feature(feature.dtype, shape, default, encoding, feature.optional, length=feature.length)


def in_cache(feature: Feature) -> Feature:
    """As `in_example`, but with raw bytes where those are quicker to read, or where only they hold the values."""
    stored = in_example(feature)
    if stored.is_ragged and not stored.is_text:
        if stored.depth > _RAW_STEPS:
            return replace(stored, encoding="tensor")
        is_raw = stored.depth > _PLAIN_STEPS or not is_listed(stored.numpy_dtype)
    else:
        is_raw = stored.dtype == "uint8" and stored.shape != () and not stored.is_irregular and stored.unit > 0
    return replace(stored, encoding="raw") if is_raw else stored


def _for_example(column: Column, feature: Feature) -> Any:
    if column.loose:
        return values_of(column)
    if feature.encoding == "raw":
        values = [_raw(value) for value in column.rows()]
    elif column.present is None and not column.offsets and column.values.dtype != object:
        return column.values
    elif column.present is None and feature.shape == (None,) and column.offsets and column.values.dtype != object:
        return column
    elif feature.encoding or feature.is_text or len(feature.shape) < 2:
        values = column.rows()
    else:
        values = [[np.ravel(step) for step in steps] for steps in column.rows()]
    if column.present is not None:
        values = [value if present else None for value, present in zip(values, column.present)]
    return values


def _raw(value: Any) -> Any:
    """An array's bytes. Each step of a list is a list of such, so that they make a feature list."""
    if not isinstance(value, list):
        return value.tobytes()
    return [[part.tobytes() for part in step] if isinstance(step, list) else [step.tobytes()] for step in value]
