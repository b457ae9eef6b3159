"""Sources that change each record and keep them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._support.lazy import lazy
from ..columns.column import WHOLE, Column, Columns, to_records
from ..errors import SchemaError
from ..features import Feature, feature_like
from .base import Derived, Source
from .reading import Ask, Staged


class Map(NamedTuple):
    """A user's function. `salt` keeps the random numbers of one map from being another's."""

    fn: Callable[..., Any]
    rng: bool
    salt: int

    def __call__(self, item: Any, seed: int) -> Any:
        return self.fn(item, np.random.default_rng([seed, self.salt])) if self.rng else self.fn(item)


class Mapped(Derived):
    method = "map"

    def __init__(self, parent: Source, fn: Callable[..., Any], rng: bool) -> None:
        super().__init__(parent)
        self._map = Map(fn, rng, len(list(parent.lineage())))

    @lazy
    def has_maps(self) -> bool:
        return True

    @lazy
    def has_random_maps(self) -> bool:
        return self._map.rng or self.parent.has_random_maps

    @lazy
    def features(self) -> dict[str, Feature]:
        """A guess from the first record, since a map has no schema."""
        first = to_records(self.read(np.zeros(1, np.int64)))[0] if len(self) else None
        return {name: feature_like(value) for name, value in first.items()} if isinstance(first, Mapping) else {}

    def stage(self, ask: Ask) -> Staged:
        if ask.cut:
            return self.staged_with(self.cut_afterwards, ask)
        records, seeds, names = self.parent.stage(ask._replace(names=None)).records(), ask.seeds.tolist(), ask.names

        def mapped(start: int, stop: int) -> list[Any]:
            results = []
            for row, record in enumerate(records(start, stop), start):
                try:
                    result = self._map(record, seeds[row])
                    results.append(result if names is None else {name: result[name] for name in names})
                except Exception as error:
                    error.add_note(f"while mapping {self.place(int(ask.ids[row]))}")
                    raise
            return results

        return Staged.of_records(mapped)


class Renamed(Derived):
    method = "rename"

    def __init__(self, parent: Source, mapping: Mapping[str, str]) -> None:
        super().__init__(parent)
        self._mapping = dict(mapping)

    @lazy
    def _old_names(self) -> dict[str, str]:
        self.parent.check_names(list(self._mapping))
        old_names: dict[str, str] = {}
        for old in self.parent.features:
            new = self._mapping.get(old, old)
            if old_names.setdefault(new, old) != old:
                raise SchemaError(f"rename would give both {old_names[new]!r} and {old!r} this name", feature=new)
        return old_names

    @lazy
    def features(self) -> dict[str, Feature]:
        return {new: self.parent.features[old] for new, old in self._old_names.items()}

    def stage(self, ask: Ask) -> Staged:
        old_names, cut = self._old_names, ask.cut
        cut = cut and cut._replace(names=tuple(old_names[name] for name in cut.names))
        staged = self.parent.stage(ask._replace(names=ask.names and [old_names[name] for name in ask.names], cut=cut))

        def renamed(start: int, stop: int) -> Columns:
            columns = named(staged.columns(start, stop), "rename")
            return {self._mapping.get(name, name): column for name, column in columns.items()}

        return Staged(renamed)

    @property
    def class_names(self) -> dict[str, list[str]]:
        return {self._mapping.get(name, name): classes for name, classes in self.parent.class_names.items()}

    def lengths(self, name: str) -> np.ndarray:
        self.check_names([name])
        return self.parent.lengths(self._old_names.get(name, name))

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
        staged = None if others == [] else self.parent.stage(ask._replace(names=others))

        def numbered(start: int, stop: int) -> Columns:
            columns = named(staged.columns(start, stop), "enumerate") if staged else {}
            numbers = Column(np.array(ask.ids[start:stop], np.int64))
            return {**columns, self._name: numbers} if self._name in wanted else columns

        return Staged(numbered)

    def lengths(self, name: str) -> np.ndarray:
        return super().lengths(name) if name == self._name else self.parent.lengths(name)


def named(columns: Columns, method: str) -> Columns:
    if WHOLE in columns:
        raise SchemaError(f"{method} needs the map before it to return dicts with the same keys")
    return columns
