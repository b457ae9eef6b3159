"""Windows of an episode's steps as records."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from .._support.lazy import lazy
from ..columns.column import Column, Columns, objects, offsets_of, owner, side_name
from ..columns.cuts import Cut, take_steps
from ..errors import SchemaError, nearest
from ..features import Feature, as_names
from ..plan.order import Layout
from .base import Derived, Origin, Source, digest
from .reading import Ask, Staged
from .subsets import Slice

MAX_SIZE = 1 << 24
_PADS = (None, "start", "end", "both")


class Windows(Derived):
    """Windows are numbered episode by episode. Steps past an edge repeat the step at that edge."""

    method = "windows"

    def __init__(self, parent: Source, size: int, stride: int, over: str | Iterable[str], pad: str | None) -> None:
        super().__init__(parent)
        self._size, self._stride, self._over, self._pad = size, stride, as_names(over), pad
        if any(isinstance(source, Windows) for source in parent.lineage()):
            raise ValueError(
                "windows() cannot come after windows(): it would take each window for an episode, and so repeat the "
                "steps. Call it once, on the episodes, with every prefix of steps in `over`"
            )
        if pad not in _PADS:
            raise ValueError(f"pad must be one of {_PADS}, not {pad!r}")
        if not self._over or not all(isinstance(prefix, str) for prefix in self._over):
            raise TypeError(f"over must be the prefix of some features' names, or a list of prefixes, not {over!r}")
        if max(size, stride) > MAX_SIZE:
            raise ValueError(f"size and stride may be at most {MAX_SIZE}, but they are {size} and {stride}")
        self._before, self._after = ((size - 1) * (pad in (edge, "both")) for edge in ("start", "end"))

    @lazy
    def _stepped(self) -> tuple[str, ...]:
        features = self.parent.features
        names = [name for name in features if name.startswith(self._over)]
        if "" in self._over:
            names = [name for name in names if features[name].shape != ()]
        for prefix in self._over if len(self.parent) else ():
            if not any(name.startswith(prefix) for name in names):
                raise SchemaError(f"over={prefix!r} starts the name of no step feature; {nearest(prefix, features)}")
        for name in names:
            if len(features[name].shape) <= 3 * (features[name].encoding == "image"):
                cause = f"is {features[name]}, which has no axis of steps; give it one in `features`, or rename it"
                raise SchemaError(cause, feature=name)
        return tuple(names)

    @lazy
    def _mask_name(self) -> str:
        return side_name(self._over[0].rstrip("/_.") or "steps", "mask", self.parent.features)

    @lazy
    def features(self) -> dict[str, Feature]:
        features = dict(self.parent.features)
        for name in self._stepped:
            if not (features[name].is_ragged or isinstance(features[name].shape, str)):
                features[name] = replace(features[name], shape=(self._size, *features[name].shape[1:]), default=None)
        return {**features, self._mask_name: Feature("bool", (self._size,))} if self._pad else features

    @lazy
    def _lengths(self) -> np.ndarray:
        """Each episode's steps, from the feature that tells them most cheaply. Reading checks the others against it."""
        if not len(self.parent):
            return np.zeros(0, np.int64)
        features = self.parent.features
        name = min(self._stepped, key=lambda name: (bool(self.parent.trace(name)), *_cost(features[name])))
        if isinstance(fixed := features[name].shape[0], int):
            lengths, doubtful = np.full(len(self.parent), fixed), np.zeros(1, np.int64)
        else:  # An episode that lacks this one feature must not pass for empty.
            lengths = self._measure(name)
            doubtful = np.flatnonzero(lengths == 0)
        checked = tuple(other for other in self._stepped if self.parent.trace(other) == self.parent.trace(name))
        for ids in (doubtful[span] for span in self.parent.spans(len(doubtful))):
            self.parent.answer(Ask(ids, ids, checked, Cut(checked, 0 * ids, 0 * ids, lengths[ids])))
        return lengths

    def _measure(self, name: str) -> np.ndarray:
        return self.parent.lengths(name)

    @lazy
    def _firsts(self) -> np.ndarray:
        spare = self._lengths + self._before + self._after - self._size
        return offsets_of((spare // self._stride + 1).clip(0) * (self._lengths > 0))

    @lazy
    def layout(self) -> Layout:
        self._warn_of_short_episodes()
        return self.parent.layout.with_counts(np.diff(self._firsts[self.parent.layout.firsts]))

    def _warn_of_short_episodes(self) -> None:
        if short := np.count_nonzero((np.diff(self._firsts) == 0) & (self._lengths > 0)):
            cause = f"{short} of {len(self._lengths)} episodes have fewer than {self._size} steps and give no window"
            warnings.warn(f"{cause}; use pad= to keep them, or filter_length to leave them out", stacklevel=2)

    @property
    def fingerprint(self) -> str:
        return digest(self.parent.fingerprint, "windows", self._size, self._stride, self._over, self._pad)

    def parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return owner(self._firsts, ids)

    def origins(self, ids: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        episodes = self.parent_ids(ids)
        return self.parent.origins(episodes[np.sort(np.unique(episodes, return_index=True)[1])])

    def preview(self, count: int) -> Source:
        episodes = 1
        while "layout" not in vars(self):
            start = Slice(self.parent.preview(episodes), slice(episodes))
            windows = _FirstWindows(start, self._size, self._stride, self._over, self._pad)
            if len(windows) >= count or len(start) < episodes:
                return windows
            episodes *= 4
        return self

    def stage(self, ask: Ask) -> Staged:
        """Windows that overlap are read as one run, so that their steps are decoded once."""
        ids, wanted = ask.ids, list(self.features if ask.names is None else ask.names)
        if not len(ids):
            return Staged.ready({name: Column(np.empty(0, object), loose=True) for name in wanted}, 0)
        if not 0 <= ids.min() <= ids.max() < self._firsts[-1]:
            raise IndexError(f"a record number is outside the {self._firsts[-1]} windows")
        episodes = self.parent_ids(ids)
        steps = ((ids - self._firsts[episodes]) * self._stride - self._before)[:, None] + np.arange(self._size)
        inside = steps.clip(0, self._lengths[episodes][:, None] - 1)
        heads = runs = np.arange(len(ids))
        starts, stops = inside[:, 0].copy(), inside[:, -1] + 1
        if not (self.has_maps or self.randomness):  # Those may give each window something else.
            order = ids.argsort()
            apart = (np.diff(episodes[order]) != 0) | (starts[order[1:]] >= stops[order[:-1]])
            if not apart.all():
                runs = np.empty_like(order)
                runs[order] = offsets_of(apart)
                heads = order[np.append(True, apart)]
                starts, stops = starts[heads], stops[order[np.append(apart, True)]]
        cut = Cut(self._stepped, starts, stops - starts, self._lengths[episodes[heads]])
        own = [name for name in wanted if name in self.parent.features]
        staged = own and self.parent.stage(Ask(episodes[heads], ask.seeds[heads], own, cut, kept=ask.kept))

        def windows(start: int, stop: int) -> Columns:
            rows, count = slice(start, stop), min(stop, len(heads)) - start
            is_ready = len(heads) == len(ids) and bool((cut.counts[rows] == self._size).all())
            within = inside[rows] - starts[runs[rows], None]
            read = staged.columns(start, start + count) if staged else {}
            columns = {name: self._windows(name, read[name], runs[rows] - start, within, is_ready) for name in read}
            if self._pad:
                columns[self._mask_name] = Column(steps[rows] == inside[rows])
            return {name: columns[name] for name in wanted}

        return Staged(windows) if self.has_maps else Staged.ready(windows(0, len(ids)), len(ids))

    def _windows(self, name: str, column: Column, runs: np.ndarray, within: np.ndarray, is_ready: bool) -> Column:
        """Window i has the steps `within[i]` of the row `runs[i]`. If it `is_ready`, each row is just its window."""
        if name in self._stepped:
            bounds = np.arange(len(runs) + 1) * self._size
            column = column if is_ready else take_steps(column, runs, within.ravel(), bounds)
            if column.offsets and not self.features[name].is_ragged:
                values = column.values.reshape(len(runs), self._size, *column.values.shape[1:])
                column = Column(values, (), column.present)
        elif len(column) < len(runs):
            column = column.take(runs)
            if self.features[name].is_irregular:  # Its arrays would be shared among the windows.
                column.values = objects([array.copy() for array in column.values])
        return column


class _FirstWindows(Windows):
    """The windows of a few episodes, which are measured without measuring the rest."""

    def _measure(self, name: str) -> np.ndarray:
        return np.concatenate(list(Source.scan_lengths(self.parent, name)))

    def _warn_of_short_episodes(self) -> None:
        pass


def _cost(feature: Feature) -> tuple[bool, ...]:
    """Sorts a fixed count of steps first, then plain numbers, and what has to be decoded last."""
    varies = not isinstance(feature.shape[0], int)
    return varies, feature.is_irregular or feature.is_ragged, bool(feature.encoding), feature.is_text, feature.unit > 1
