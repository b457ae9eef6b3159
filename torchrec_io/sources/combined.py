"""Sources made of several: side by side, or one after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from .._native.search import placed
from .._support.lazy import lazy
from .._support.threads import REQUESTS, in_threads
from ..columns.column import WHOLE, Column, Columns, concatenate, from_records, objects, offsets_of, owner, to_records
from ..columns.conform import conform
from ..columns.cuts import joined
from ..errors import SchemaError
from ..features import Feature, unify
from ..plan.order import Layout, groups
from .base import Derived, Origin, Source, digest
from .maps import named
from .reading import Ask, Records, Staged
from .subsets import Slice


class Zipped(Derived):
    method = "zip"

    @lazy
    def layout(self) -> Layout:
        counts = [len(part) for part in self.parents]
        if len(set(counts)) > 1:
            raise ValueError(f"zip needs datasets with equal numbers of records, but they have {counts}")
        lead = max((part.layout for part in self.parents), key=lambda layout: (layout.access, layout.size))
        total = sum(part.layout.size for part in self.parents)
        return Layout(lead.counts, (lead.sizes * (total / max(lead.size, 1))).astype(np.int64), lead.access)

    @lazy
    def features(self) -> dict[str, Feature]:
        features: dict[str, Feature] = {}
        for part in self.parents:
            for name in part.features.keys() & features.keys():
                cause = f"two datasets of the zip have this feature; use .rename({{{name!r}: ...}}) on one"
                raise SchemaError(cause, feature=name)
            features.update(part.features)
        return features

    @property
    def fingerprint(self) -> str:
        return digest("zip", *(part.fingerprint for part in self.parents))

    def stage(self, ask: Ask) -> Staged:
        wanted, parts = list(self.features if ask.names is None else ask.names), []
        for number, part in enumerate(self.parents):
            own = ask if ask.names is None else ask.among([name for name in wanted if name in part.features])
            if own.names != []:
                parts.append(part.stage(own._replace(seeds=ask.seeds ^ number << 56, resizes=False)).columns)
        return Staged(lambda *rows: dict(item for part in parts for item in named(part(*rows), "zip").items()))

    def preview(self, count: int) -> Source:
        start = super().preview(count)
        return self if start is self else Zipped(*(Slice(part, slice(count)) for part in start.parents))

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        self.check_names([name])
        return next((part for part in self.parents if name in part.features), self.parent).lengths_of(name, ids)


class Concatenated(Derived):
    method = "concat"

    @lazy
    def _firsts(self) -> np.ndarray:
        return offsets_of([layout.count for layout in self._layouts])

    @lazy
    def _layouts(self) -> list[Layout]:
        """Opening a remote dataset takes several requests, one after the other."""
        remote = {id(leaf): leaf for leaf in self.leaves() if leaf.files and leaf.files[0].is_remote}
        in_threads(len, list(remote.values()), REQUESTS)
        return [part.layout for part in self.parents]

    @lazy
    def layout(self) -> Layout:
        return Layout.joined(self._layouts)

    @lazy
    def features(self) -> dict[str, Feature]:
        parts = [(number, part) for number, part in enumerate(self.parents) if len(part)] or [(0, self.parent)]
        features = dict(parts[0][1].features)
        for number, part in parts[1:]:
            for name in {**features, **part.features}:
                ours, theirs = features.get(name), part.features.get(name)
                both = ours and theirs and (unify(ours, theirs) or (ours if "loose" in self.trace(name) else None))
                if not both:
                    cause = f"dataset {number} has {theirs or 'nothing'} where those before it have {ours or 'nothing'}"
                    raise SchemaError(f"{cause}; give them the same `features`", feature=name)
                features[name] = both
        return features

    @property
    def fingerprint(self) -> str:
        return digest("concat", *(part.fingerprint for part in self.parents))

    def stage(self, ask: Ask) -> Staged:
        _ = self.features  # Guessing them runs maps, which is not left to the middle of a pass.
        parts = [(part, rows, part.stage(ask.of(rows)._replace(ids=own))) for part, own, rows in self._by_part(ask.ids)]

        def within(start: int, stop: int) -> Iterator[tuple[Source, np.ndarray, Columns]]:
            for part, rows, staged in parts:
                first, last = rows.searchsorted([start, stop]).tolist()
                if first < last:
                    yield part, rows[first:last], staged.columns(first, last)

        def records() -> Records:
            """After a map no schema has to be met, so each record can come straight from its part."""
            homes: list[Any] = [None] * len(ask.ids)
            for _, rows, staged in parts:
                own = staged.records()
                for number, row in enumerate(rows.tolist()):
                    homes[row] = own, number
            return lambda start, stop: [own(number, number + 1)[0] for own, number in homes[start:stop]]

        if ask.resizes:  # Rows cannot be put back in order then, so the records must have been asked for in order.
            return Staged(lambda start, stop: self._joined(within(start, stop), is_ordered=True))
        return Staged(lambda start, stop: self._joined(within(start, stop)), records if self._is_loose else None)

    def apart(self, ask: Ask) -> Iterator[tuple[np.ndarray, Columns]]:
        """Each part's rows among those asked for, and their columns, for a reader that copies them anyway."""
        for part, own, rows in self._by_part(ask.ids):
            yield rows, self._joined([(part, rows, part.answer(ask.of(rows)._replace(ids=own)))])

    def _by_part(self, ids: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        """Each part that has some of the records, with its own numbers for them and their rows among `ids`."""
        for number, where in groups(owner(self._firsts, ids)):
            yield self.parents[number], ids[where] - self._firsts[number], np.arange(len(ids))[where]

    @lazy
    def _loose(self) -> set[str]:
        return {name for name in self.features if "loose" in self.trace(name)} if self.has_maps else set()

    @lazy
    def _is_loose(self) -> bool:
        return self.has_maps and len(self._loose) == len(self.features)

    def _fitted(self, part: Source, name: str, column: Column) -> Column:
        if name in self._loose:
            column = Column(objects(column.rows()), (), column.present, loose=True)
            return _widened(column, self.features[name], self.features[name], name)
        return _widened(column, part.features[name], self.features[name], name)

    def _joined(self, parts: Iterable[tuple[Source, np.ndarray, Columns]], is_ordered: bool = False) -> Columns:
        features, found, places = self.features, [], []
        for part, rows, columns in parts:
            if self._is_loose:
                columns = from_records(to_records(columns))
            else:
                columns = {name: self._fitted(part, name, column) for name, column in named(columns, "concat").items()}
            found.append(columns)
            places.append(rows)
        found = [columns for columns in found if any(map(len, columns.values()))] or found[:1]
        if any(columns.keys() != found[0].keys() for columns in found):
            found = [{WHOLE: concatenate([Column(objects(to_records(c)), loose=True) for c in found])}]
        order = [name for name in features if name in found[0]] if found[0].keys() <= features.keys() else found[0]
        if len(found) == 1 or is_ordered:
            return joined([{name: columns[name] for name in order} for columns in found])
        back = np.concatenate(places).argsort()
        return {name: concatenate([columns[name] for columns in found]).take(back) for name in order}

    def origins(self, ids: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        return (found for part, own, _ in self._by_part(ids) for found in part.origins(own))

    def preview(self, count: int) -> Source:
        start = super().preview(count)
        return start.parents[0] if start is not self and len(start.parents[0]) >= count else self

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        """A dataset that is there several times is asked once."""
        parts, numbers = self._distinct
        if any(name in part.features and part.features[name].shape == () for part in parts):
            return super().lengths_of(name, ids)
        for part in () if len(ids) else parts:
            part.lengths_of(name, ids)
        places, own = placed(self._firsts, ids)
        if len(parts) == 1:
            return parts[0].lengths_of(name, own)
        found = np.empty(len(ids), np.int64)
        for number, where in groups(numbers.take(places)):
            found[where] = parts[number].lengths_of(name, own[where])
        return found

    @lazy
    def _distinct(self) -> tuple[list[Source], np.ndarray]:
        """The parts that have records, each once, and where each of `parents` is among them."""
        parts = {id(part): part for part in self.parents if len(part)}
        numbers = {key: number for number, key in enumerate(parts)}
        each = [numbers.get(id(part), 0) for part in self.parents]
        return list(parts.values()), np.array(each, np.min_scalar_type(len(parts)))  # Narrow ones sort fastest.

    def scalars(self, name: str) -> np.ndarray | None:
        found = [part.scalars(name) for part in self.parents if len(part)]
        return np.concatenate(found) if found and all(values is not None for values in found) else None  # type: ignore[arg-type]


def _widened(column: Column, own: Feature, common: Feature, name: str) -> Column:
    """A part's column as the feature that all parts share describes it."""
    if own.shape != common.shape:
        return conform(column.flattened(), common, name)
    if common.optional and column.present is None:
        return replace(column, present=np.ones(len(column), bool))
    return column
