"""Sources that change each record and keep them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..columns import WHOLE, Column, Columns, from_records, to_records
from ..cuts import Cut
from ..errors import SchemaError, unknown_feature
from ..features import Feature, feature_like
from ..lazy import lazy
from .base import Names, Source, Staged, Staging


class Map(NamedTuple):
    """A user's function. `salt` keeps the random numbers of one map from being another's."""

    fn: Callable[..., Any]
    rng: bool
    salt: int

    def __call__(self, item: Any, seed: int) -> Any:
        return self.fn(item, np.random.default_rng([seed, self.salt])) if self.rng else self.fn(item)


class Mapped(Staging):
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

    def stage(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Staged:
        mapped = self.stage_records(ids, seeds, names)
        return lambda start, stop: from_records(mapped(start, stop))

    def stage_records(self, ids: np.ndarray, seeds: np.ndarray, names: Names = None) -> Callable[[int, int], list[Any]]:
        records, numbers = self.parent.stage_records(ids, seeds), seeds.tolist()

        def mapped(start: int, stop: int) -> list[Any]:
            results = []
            for row, record in enumerate(records(start, stop), start):
                try:
                    result = self._map(record, numbers[row])
                    results.append(result if names is None else {name: result[name] for name in names})
                except Exception as error:
                    error.add_note(f"while mapping {self.place(int(ids[row]))}")
                    raise
            return results

        return mapped

    def preview(self, count: int) -> Source:
        start = self.parent.preview(count)
        return self if start is self.parent else Mapped(start, self._map.fn, self._map.rng)


class Renamed(Staging):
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

    def stage(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Staged:
        old_names = self._old_names
        staged = self.parent.stage(ids, names and [old_names[name] for name in names], seeds)
        return lambda start, stop: self._renamed(staged(start, stop))

    @property
    def class_names(self) -> dict[str, list[str]]:
        return {self._mapping.get(name, name): classes for name, classes in self.parent.class_names.items()}

    def _renamed(self, columns: Columns) -> Columns:
        return {self._mapping.get(name, name): column for name, column in named(columns, "rename").items()}

    def draw_cut(self, ids: np.ndarray, names: Sequence[str], seeds: np.ndarray, cut: Cut) -> Columns:
        old_names = self._old_names
        cut = cut._replace(names=tuple(old_names[name] for name in cut.names))
        return self._renamed(self.parent.draw_cut(ids, [old_names[name] for name in names], seeds, cut))

    def lengths(self, name: str) -> np.ndarray:
        if len(self) and name not in self._old_names:
            raise unknown_feature(name, self._old_names)
        return self.parent.lengths(self._old_names.get(name, name))

    def preview(self, count: int) -> Source:
        start = self.parent.preview(count)
        usable = start is not self.parent and self._mapping.keys() <= start.features.keys()
        return Renamed(start, self._mapping) if usable else self


class Enumerated(Staging):
    def __init__(self, parent: Source, name: str) -> None:
        super().__init__(parent)
        self._name = name

    @lazy
    def features(self) -> dict[str, Feature]:
        if self._name in self.parent.features:
            raise SchemaError("the records have this feature already; give enumerate another name", feature=self._name)
        return {**self.parent.features, self._name: Feature("int64")}

    def stage(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Staged:
        wanted = list(self.features if names is None else names)
        others = None if names is None else [name for name in wanted if name != self._name]
        staged = None if others == [] else self.parent.stage(ids, others, seeds)

        def numbered(start: int, stop: int) -> Columns:
            columns = named(staged(start, stop), "enumerate") if staged else {}
            return (
                {**columns, self._name: Column(np.array(ids[start:stop], np.int64))}
                if self._name in wanted
                else columns
            )

        return numbered

    def draw_cut(self, ids: np.ndarray, names: Sequence[str], seeds: np.ndarray, cut: Cut) -> Columns:
        others = [name for name in names if name != self._name]
        columns = self.parent.draw_cut(ids, others, seeds, cut) if others else {}
        return {**columns, **self.draw(ids, [self._name], seeds)} if self._name in names else columns

    def lengths(self, name: str) -> np.ndarray:
        return super().lengths(name) if name == self._name else self.parent.lengths(name)

    def preview(self, count: int) -> Source:
        start = self.parent.preview(count)
        return self if start is self.parent else Enumerated(start, self._name)


def named(columns: Columns, method: str) -> Columns:
    if WHOLE in columns:
        raise SchemaError(f"{method} needs the map before it to return dicts with the same keys")
    return columns
