"""Sources that rename features or add each record's number."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .._support.lazy import lazy
from ..columns.column import Column, Columns
from ..errors import SchemaError
from ..features import Feature
from .base import Derived, Source
from .maps import named
from .reading import Ask, Staged


class Renamed(Derived):
    method = "rename"

    def __init__(self, parent: Source, mapping: Mapping[str, str]) -> None:
        super().__init__(parent)
        self._mapping = dict(mapping)

    @lazy
    def old_names(self) -> dict[str, str]:
        self.parent.check_names(list(self._mapping))
        old_names: dict[str, str] = {}
        for old in self.parent.features:
            new = self._mapping.get(old, old)
            if old_names.setdefault(new, old) != old:
                raise SchemaError(f"rename would give both {old_names[new]!r} and {old!r} this name", feature=new)
        return old_names

    @lazy
    def features(self) -> dict[str, Feature]:
        return {new: self.parent.features[old] for new, old in self.old_names.items()}

    def stage(self, ask: Ask) -> Staged:
        old_names, cut = self.old_names, ask.cut
        cut = cut and cut._replace(names=tuple(old_names[name] for name in cut.names))
        staged = self.parent.stage(ask._replace(names=ask.names and [old_names[name] for name in ask.names], cut=cut))

        def renamed(start: int, stop: int) -> Columns:
            columns = named(staged.columns(start, stop), "rename")
            return {self._mapping.get(name, name): column for name, column in columns.items()}

        return Staged(renamed)

    @property
    def class_names(self) -> dict[str, list[str]]:
        return {self._mapping.get(name, name): classes for name, classes in self.parent.class_names.items()}

    def trace(self, name: str) -> frozenset[str]:
        return self.parent.trace(self.old_names[name])

    def scalars(self, name: str) -> np.ndarray | None:
        old = next((old for old, new in self._mapping.items() if new == name), None)
        return None if old is None and name in self._mapping else self.parent.scalars(old or name)

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        self.check_names([name])
        return self.parent.lengths_of(self.old_names.get(name, name), ids)

    def preview(self, count: int) -> Source:
        start = super().preview(count)
        return start if start is self or self._mapping.keys() <= start.parents[0].features.keys() else self


class Enumerated(Derived):
    method = "enumerate"

    def __init__(self, parent: Source, name: str) -> None:
        super().__init__(parent)
        self._name = name

    @lazy
    def features(self) -> dict[str, Feature]:
        if self._name in self.parent.features:
            raise SchemaError("the records have this feature already; give enumerate another name", feature=self._name)
        return {**self.parent.features, self._name: Feature("int64")}

    def stage(self, ask: Ask) -> Staged:
        wanted = list(self.features if ask.names is None else ask.names)
        others = None if ask.names is None else [name for name in wanted if name != self._name]
        staged = None if others == [] else self.parent.stage(ask._replace(names=others, resizes=False))

        def numbered(start: int, stop: int) -> Columns:
            columns = named(staged.columns(start, stop), "enumerate") if staged else {}
            numbers = Column(np.array(ask.ids[start:stop], np.int64))
            return {**columns, self._name: numbers} if self._name in wanted else columns

        return Staged(numbered)

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        return super().lengths_of(name, ids) if name == self._name else self.parent.lengths_of(name, ids)
