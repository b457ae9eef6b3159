"""`describe`: statistics for each feature, gathered a block at a time in bounded memory."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._support.arguments import whole_number
from ..columns.column import Column, objects
from ..features import Feature, feature_like
from ..plan.buckets import TokenBudget
from ..plan.order import Layout
from ..plan.plan import Plan, Position, Settings, Turns
from ..plan.settings import Facts
from ..plan.steps import Share
from ..sources.base import Source
from .description import Description, Padding, Statistics
from .dimensions import Dimensions
from .gathering import by_name
from .overview import start_of
from .values import as_numbers

_MOST_SAMPLED_BYTES = 256 << 20
_MOST_DISTINCT = {"i": 1_000_000, "u": 1_000_000, "O": 100_000}
_MOST_DISTINCT_FLOATS = 1000
_LONGEST_COUNTED_TEXT = 200
_MOST_SIMULATED = 200_000
_PERCENTILES = (0, 50, 90, 99, 100)
_COMMONEST = 5
_BINS = 16


def describe(source: Source, sample: int | None, batch_size: int = 32, max_tokens: int | None = None) -> Description:
    """`sample` records drawn at random, or the first ones if there is no index yet; with None, all records."""
    whole_number(batch_size, "batch_size", 1)
    max_tokens = None if max_tokens is None else whole_number(max_tokens, "max_tokens", 1)
    whole, chosen = source, None
    if sample is not None:
        affordable = max(int(_MOST_SAMPLED_BYTES / start_of(source, 1).layout.record_size), 1)
        source = start_of(source, count := min(whole_number(sample, "sample", 1), affordable))
        if count < len(source):
            among = len(source) if source is whole else count
            chosen = np.sort(np.random.default_rng(0).choice(among, count, replace=False))
    count, tallies = 0, defaultdict[str, _Tally](_Tally)
    for ids in source.blocks("Describing", None if chosen is None else len(chosen)):
        columns = source.read(ids if chosen is None else chosen[ids])
        for name, column in by_name(columns).items():
            tallies[name].add(column, None if column.loose else source.features[name])
        count += len(ids)
    features = {name: tally.result(count, batch_size, max_tokens) for name, tally in tallies.items()}
    return Description(features, count, len(source) if source is whole else None)


def _has_length(value: Any) -> bool:
    return isinstance(value, str | bytes | list | tuple) or getattr(value, "ndim", 0) > 0


def _leaves(value: Any) -> Iterator[np.ndarray]:
    """The numbers and strings in any value, as flat arrays."""
    if isinstance(value, str | bytes):
        yield objects([value])
    elif (array := as_numbers(value)) is not None:
        yield array.ravel()
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            yield from _leaves(item)


class _Counts:
    """How often each number occurs."""

    def __init__(self) -> None:
        self.values, self.counts = np.empty(0, bool), np.empty(0, np.int64)

    def add(self, values: np.ndarray) -> None:
        new, counts = np.unique(values, return_counts=True)
        self.values, places = np.unique(np.concatenate([self.values, new]), return_inverse=True)
        self.counts = np.bincount(places, np.concatenate([self.counts, counts])).astype(np.int64)

    def at(self, shares: np.ndarray) -> np.ndarray:
        """The least values that these shares of all do not exceed."""
        return self.values[self.counts.cumsum().searchsorted(shares * self.counts.sum())]


class _Tally:
    """One feature's running totals."""

    def __init__(self) -> None:
        self._feature = Feature("bytes")
        self._present = self._finite = self._not_finite = 0
        self._sum = 0.0
        self._range: tuple[Any, Any] | tuple[()] = ()
        self._lengths = _Counts()
        self._numbers: _Counts | None = _Counts()
        self._texts: Counter[Any] | None = Counter()
        self._skipped_texts = False
        self._dimensions = Dimensions()

    def add(self, column: Column, feature: Feature | None) -> None:
        if column.present is not None:
            column = column.take(np.flatnonzero(column.present))
        if feature is None or feature.is_irregular:
            rows = [row for row in column.rows() if row is not None]
            if feature or (rows and not self._present):
                self._feature = feature or feature_like(rows[0])
            count, shape = len(rows), self._feature.shape
            axis = shape.index(None) if feature and not isinstance(shape, str) else 0
            sized = (row for row in rows if _has_length(row))
            lengths = np.array([row.shape[axis] if axis else len(row) for row in sized], np.int64)
            parts = [part for row in rows for part in _leaves(row) if len(part)]
            self._add_vectors(rows, feature)
        else:
            self._feature, count, parts = feature, len(column), [column.values.ravel()]
            lengths = column.lengths() if feature.shape or feature.is_text else np.empty(0, np.int64)
            self._dimensions.add(column.values, column.values.shape[1:][-1:])
        self._present += count - (int((lengths == 0).sum()) if self._feature.shape else 0)
        self._lengths.add(lengths)
        for add, kinds in ((self._add_texts, "O"), (self._add_numbers, "biuf")):
            if chosen := [part for part in parts if part.dtype.kind in kinds and len(part)]:
                add(np.concatenate(chosen) if chosen[1:] else chosen[0])

    def _add_vectors(self, rows: list[Any], feature: Feature | None) -> None:
        """Without a schema, the last axis counts as fixed for as long as the rows agree on it."""
        is_open = feature is not None and not isinstance(feature.shape, str) and feature.shape[-1] is None
        arrays = [array for array in map(as_numbers, rows) if array is not None and array.size]
        for shape, alike in itertools.groupby(arrays, lambda array: () if is_open else array.shape[-1:]):
            self._dimensions.add(np.concatenate(list(alike), axis=None), shape)

    def _add_texts(self, values: np.ndarray) -> None:
        if self._texts is not None:
            brief = [value for value in values.tolist() if len(value) <= _LONGEST_COUNTED_TEXT]
            self._skipped_texts |= len(brief) < len(values)
            self._texts.update(brief)
            if len(self._texts) > _MOST_DISTINCT["O"]:
                self._texts = None

    def _add_numbers(self, values: np.ndarray) -> None:
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            self._not_finite += len(values) - int(finite.sum())
            values = values[finite]
        if not len(values):
            return
        ends = [*self._range, values.min(), values.max()]
        self._range = min(ends), max(ends)
        self._finite += len(values)
        with np.errstate(over="ignore"):
            self._sum += float(values.sum(dtype=np.float64))
        if self._numbers is not None:
            self._numbers.add(values)
            if len(self._numbers.values) > _MOST_DISTINCT.get(values.dtype.kind, _MOST_DISTINCT_FLOATS):
                self._numbers = None

    def result(self, records: int, batch_size: int, max_tokens: int | None) -> Statistics:
        found, lengths = Statistics(self._feature, self._present / records, not_finite=self._not_finite), self._lengths
        found.per_dimension = self._dimensions.result()
        if self._range:
            found.min, found.max, found.mean = self._range[0].item(), self._range[1].item(), self._sum / self._finite
        if self._numbers is not None and len(self._numbers.values):
            top = np.argsort(-self._numbers.counts, kind="stable")[:_COMMONEST]
            found.commonest = list(zip(self._numbers.values[top].tolist(), self._numbers.counts[top].tolist()))
            found.distinct = len(self._numbers.values)
        elif self._texts:
            found.commonest = self._texts.most_common(_COMMONEST)
            found.distinct = None if self._skipped_texts else len(self._texts)
        if len(lengths.values):
            found.lengths = dict(zip(_PERCENTILES, lengths.at(np.divide(_PERCENTILES, 100)).tolist()))
        if len(lengths.values) > 1:
            step = -(-(found.lengths[99] - found.lengths[0] + 1) // _BINS)
            bins = np.bincount(((lengths.values - found.lengths[0]) // step).clip(0, _BINS), lengths.counts)
            found.histogram = {found.lengths[0] + i * step: int(count) for i, count in enumerate(bins)}
            if self._feature.shape and not self._feature.is_text:
                size = min(int(lengths.counts.sum()), _MOST_SIMULATED)
                found.padding = _padding(lengths.at((np.arange(size) + 0.5) / size), batch_size, max_tokens)
        return found


def _padding(lengths: np.ndarray, batch_size: int, max_tokens: int | None) -> Padding:
    """By default, token batches get the power of two that holds about as many records."""
    max_tokens = max_tokens or 2 ** math.ceil(math.log2(max(batch_size * lengths.mean(), 1)))
    plain, budgeted = Settings(True, batch_size=batch_size), Settings(True, budget=TokenBudget((("", max_tokens),)))
    return Padding(batch_size, _padded_share(plain, lengths), max_tokens, _padded_share(budgeted, lengths))


def _padded_share(settings: Settings, lengths: np.ndarray) -> float:
    """Over one pass of the plan that a dataset of records with these lengths would follow."""
    cells = 0
    for work in Plan(settings, _Lengths(lengths)).walk(Position(), Share(), Turns()):
        cells += int(np.maximum.reduceat(lengths[work.ids], work.bounds[:-1]) @ np.diff(work.bounds))
    return 1 - int(lengths.sum()) / cells if cells else 0.0


class _Lengths(Facts):
    """The `Facts` of records that are only their lengths."""

    def __init__(self, lengths: np.ndarray) -> None:
        self._lengths = lengths

    def layouts(self) -> list[Layout]:
        return [Layout(np.array([len(self._lengths)]), np.array([len(self._lengths)]))]

    def lengths(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self._lengths[ids]
