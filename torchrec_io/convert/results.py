"""The features of what a map or an iterable gives, which no schema describes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..columns.column import Column, Columns
from ..columns.values import as_array, is_bfloat16, is_tensor
from ..features import Feature, feature_like

_LISTS = (list, tuple, range)
_PYTHONS = {bool, int, float, str, bytes}


class Guess(NamedTuple):
    """What some values suggest. It is not sure while they are all None or empty lists.

    Attributes:
        lists: how many of the feature's axes are nested lists.
    """

    is_sure: bool
    lists: int
    feature: Feature


class Guesses(dict[str, Guess]):
    """A feature has the type of its first value that shows one."""

    @classmethod
    def of(cls, columns: Columns, known: Mapping[str, Feature], floats: str) -> Guesses:
        """`known` describes the columns that are not loose. Python's floats count as `floats`."""
        found = cls()
        for name, column in columns.items():
            if not column.loose:
                found[name] = Guess(True, 0, known[name])
            for value in column.values if column.loose else ():
                found.add({name: _guess(value, floats)})
                if found[name].is_sure:
                    break
        return found

    @classmethod
    def first(cls, each: Iterable[Guesses]) -> Guesses:
        """Those of as few blocks as it takes to be sure."""
        found = cls()
        for guesses in each:
            found.add(guesses)
            if found and all(guess.is_sure for guess in found.values()):
                break
        return found

    def add(self, later: Mapping[str, Guess]) -> None:
        for name, guess in later.items():
            if name not in self or (not self[name].is_sure and guess[:2] > self[name][:2]):
                self[name] = guess


def values_of(column: Column) -> list[Any]:
    return [_plain(value) for value in column.values] if column.loose else column.rows()


def missing_in(columns: Columns) -> set[str]:
    """The features that no schema describes and that some row lacks."""
    return {name for name, column in columns.items() if column.loose and any(v is None for v in column.values)}


def _plain(value: Any) -> Any:
    if type(value) is list and value and type(value[0]) in _PYTHONS:
        return value
    if isinstance(value, _LISTS):
        return [_plain(item) for item in value]
    return as_array(value) if is_tensor(value) else value


def _guess(value: Any, floats: str) -> Guess:
    items, lists = [] if value is None else [value], 0
    while items and all(isinstance(item, _LISTS) for item in items):
        items, lists = [inner for item in items for inner in item], lists + 1
    if not items:
        return Guess(False, lists, Feature("bytes", (None,) * lists))  # As a reader takes a list that is always empty.
    first = items[0]
    like = feature_like(first.ravel().tolist() if _holds_strings(first) else first)
    dtype, axes = "bfloat16" if is_bfloat16(first) else like.dtype, getattr(first, "ndim", len(like.shape))
    if type(first) in (bool, int, float) and any(isinstance(item, float) for item in items):
        dtype = floats
    is_array = axes > 1 and not lists and not like.is_text
    return Guess(True, lists, Feature(dtype, (None,) * (lists + axes), encoding="tensor" if is_array else None))


def _holds_strings(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OSUT"
