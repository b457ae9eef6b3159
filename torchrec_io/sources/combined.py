"""Sources made of several: side by side, or one after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..columns import WHOLE, Column, Columns, concatenate, from_records, objects, offsets_of, owner, to_records
from ..conform import conform
from ..cuts import Cut
from ..errors import Place, SchemaError
from ..features import Feature, unify
from ..lazy import lazy
from ..plan.order import Layout, groups
from .base import Names, Source, Staged, Staging, digest
from .subsets import Slice
from .transforms import named


class Zipped(Staging):
    @lazy
    def layout(self) -> Layout:
        counts = [len(part) for part in self.parents]
        if len(set(counts)) > 1:
            raise ValueError(f"zip needs datasets with equal numbers of records, but they have {counts}")
        lead = max((part.layout for part in self.parents), key=lambda layout: (layout.whole, layout.size))
        total = sum(part.layout.size for part in self.parents)
        return Layout(lead.counts, (lead.sizes * (total / max(lead.size, 1))).astype(np.int64), lead.whole)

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

    def stage(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Staged:
        wanted, parts = list(self.features if names is None else names), []
        for number, part in enumerate(self.parents):
            own = None if names is None else [name for name in wanted if name in part.features]
            if own != []:
                parts.append(part.stage(ids, own, seeds ^ number << 56))
        return lambda *rows: {name: column for part in parts for name, column in named(part(*rows), "zip").items()}

    def draw_cut(self, ids: np.ndarray, names: Sequence[str], seeds: np.ndarray, cut: Cut) -> Columns:
        columns = {}
        for number, part in enumerate(self.parents):
            if own := [name for name in names if name in part.features]:
                columns.update(part.draw_cut(ids, own, seeds ^ number << 56, cut.among(part.features)))
        return columns

    def prefetch(self, ids: np.ndarray) -> None:
        for part in self.parents:
            part.prefetch(ids)

    def preview(self, count: int) -> Source:
        starts = tuple(part.preview(count) for part in self.parents)
        return self if starts == self.parents else Zipped(*(Slice(start, slice(count)) for start in starts))

    def lengths(self, name: str) -> np.ndarray:
        self.check_names([name])
        return next((part for part in self.parents if name in part.features), self.parent).lengths(name)


class Concatenated(Staging):
    @lazy
    def _firsts(self) -> np.ndarray:
        return offsets_of([len(part) for part in self.parents])

    @lazy
    def layout(self) -> Layout:
        counts, sizes, whole = zip(*((p.layout.counts, p.layout.sizes, p.layout.whole) for p in self.parents))
        return Layout(np.concatenate(counts), np.concatenate(sizes), any(whole))

    @lazy
    def features(self) -> dict[str, Feature]:
        parts = [(number, part) for number, part in enumerate(self.parents) if len(part)] or [(0, self.parent)]
        features = dict(parts[0][1].features)
        for number, part in parts[1:]:
            for name in {**features, **part.features}:
                ours, theirs = features.get(name), part.features.get(name)
                both = ours and theirs and (unify(ours, theirs) or (ours if self.has_maps else None))
                if not both:
                    cause = f"dataset {number} has {theirs or 'nothing'} where those before it have {ours or 'nothing'}"
                    raise SchemaError(f"{cause}; give them the same `features`", feature=name)
                features[name] = both
        return features

    @property
    def fingerprint(self) -> str:
        return digest("concat", *(part.fingerprint for part in self.parents))

    def stage(self, ids: np.ndarray, names: Names, seeds: np.ndarray) -> Staged:
        _ = self.features  # Guessing them runs maps, which is not left to the middle of a pass.
        parts = [(part, rows, part.stage(own, names, seeds[rows])) for part, own, rows in self._by_part(ids)]

        def within(start: int, stop: int) -> Iterator[tuple[Source, np.ndarray, Columns]]:
            for part, rows, staged in parts:
                first, last = rows.searchsorted([start, stop]).tolist()
                if first < last:
                    yield part, rows[first:last], staged(first, last)

        return lambda start, stop: self._joined(within(start, stop))

    def draw_cut(self, ids: np.ndarray, names: Sequence[str], seeds: np.ndarray, cut: Cut) -> Columns:
        parts = self._by_part(ids)
        return self._joined((p, rows, p.draw_cut(own, names, seeds[rows], cut.of(rows))) for p, own, rows in parts)

    def _by_part(self, ids: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        """Each part that has some of the records, with its own numbers for them and their rows among `ids`."""
        for number, where in groups(owner(self._firsts, ids)):
            yield self.parents[number], ids[where] - self._firsts[number], np.arange(len(ids))[where]

    def _joined(self, parts: Iterable[tuple[Source, np.ndarray, Columns]]) -> Columns:
        features, found, places = self.features, [], []
        for part, rows, columns in parts:
            if self.has_maps:
                columns = from_records(to_records(columns))
            else:
                columns = {name: _widened(c, part.features[name], features[name], name) for name, c in columns.items()}
            found.append(columns)
            places.append(rows)
        if any(columns.keys() != found[0].keys() for columns in found):
            found = [{WHOLE: concatenate([Column(objects(to_records(c)), loose=True) for c in found])}]
        order = [name for name in features if name in found[0]] if found[0].keys() <= features.keys() else found[0]
        if len(found) == 1:
            return {name: found[0][name] for name in order}
        back = np.concatenate(places).argsort()
        return {name: concatenate([columns[name] for columns in found]).take(back) for name in order}

    def place(self, record: int) -> Place | None:
        number = owner(self._firsts, record)
        return self.parents[number].place(int(record - self._firsts[number]))

    def prefetch(self, ids: np.ndarray) -> None:
        for part, own, _ in self._by_part(ids):
            part.prefetch(own)

    def preview(self, count: int) -> Source:
        if all(part.preview(count) is part for part in self.parents):
            return self
        start = self.parent.preview(count)
        return start if len(start) >= count else self

    def scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        if any(len(part) and name in part.features and part.features[name].shape == () for part in self.parents):
            return super().scan_lengths(name)
        return (part.lengths(name) for part in self.parents if len(part))


def _widened(column: Column, own: Feature, common: Feature, name: str) -> Column:
    """A part's column as the feature that all parts share describes it."""
    if own.shape != common.shape:
        return conform(column.flattened(), common, name)
    if common.optional and column.present is None:
        return replace(column, present=np.ones(len(column), bool))
    return column
