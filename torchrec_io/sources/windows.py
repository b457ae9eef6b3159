"""Windows of an episode's steps as records."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._support.arguments import whole_number
from .._support.lazy import lazy
from ..columns.column import Column, Columns, objects, offsets_of, owner, side_name
from ..columns.cuts import Cut, take_steps
from ..columns.typed import typed
from ..errors import SchemaError, nearest
from ..features import Feature, as_names
from ..plan.order import Layout
from .base import Derived, Origin, Source, digest
from .reading import Ask, Staged
from .subsets import Slice

MAX_SIZE = 1 << 24
_PADS = (None, "start", "end", "both")
_WORTH_MERGING = 0.06  # Overlapping windows are read together if that spares this share of a feature's steps.

Ranges = Mapping[str, tuple[int, int]]


class Windowing(NamedTuple):
    """The arguments of `windows`. With `ranges`, `over` has the step features that none of them names."""

    size: int | None
    ranges: Ranges
    stride: int
    over: tuple[str, ...]
    pad: str | None
    goal: tuple[str, ...]

    @classmethod
    def parse(cls, size: Any, stride: int, over: Iterable[str], pad: str | None, goal: Iterable[str] | None) -> Self:
        if pad not in _PADS:
            raise ValueError(f"pad must be one of {_PADS}, not {pad!r}")
        stride, over = whole_number(stride, "stride", 1), _prefixes(over, "over")
        goal = () if goal is None else _prefixes(goal, "goal")
        if isinstance(size, Mapping):
            ranges = {prefix: _range(prefix, size[prefix]) for prefix in _prefixes(size, "each key of the ranges")}
            size, most = None, max(max(last, 0) - min(first, 0) + 1 for first, last in ranges.values())
        else:
            ranges, size = {}, (most := whole_number(size, "size", 1))
        if max(most, stride) > MAX_SIZE:
            raise ValueError(f"size and stride may be at most {MAX_SIZE}, but they are {most} and {stride}")
        return cls(size, ranges, stride, over, pad, goal)


def _prefixes(given: Any, title: str) -> tuple[str, ...]:
    found = as_names(given) if isinstance(given, Iterable) else ()
    if not found or not all(isinstance(prefix, str) for prefix in found):
        raise TypeError(f"{title} must be the prefix of some features' names, or a list of prefixes, not {given!r}")
    return found


def _range(prefix: str, given: Any) -> tuple[int, int]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"the range of {prefix!r} must be its first and last step, such as (-1, 0), not {given!r}")
    first = whole_number(given[0], f"the first step of {prefix!r}", None)
    return first, whole_number(given[1], f"the last step of {prefix!r}", first)


class _Take(NamedTuple):
    """What a window has of the parent's feature `name`: the steps `first` to `last` round its own step or its goal."""

    name: str
    first: int = 0
    last: int = 0
    has_axis: bool = True
    is_goal: bool = False


class Windows(Derived):
    """Windows are numbered episode by episode. Steps past an edge repeat the step at that edge.

    Each window has its own step, round which the ranges lie. With a size, that is its last, and may be past the edge.
    """

    method = "windows"

    def __init__(self, parent: Source, how: Windowing) -> None:
        super().__init__(parent)
        if any(isinstance(source, Windows) for source in parent.lineage()):
            raise ValueError(
                "windows() cannot come after windows(): it would take each window for an episode, and so repeat the "
                "steps. Call it once, on the episodes, with every prefix of steps in `over`"
            )
        self._how, self._ranges = how, dict.fromkeys(how.over, (1 - how.size, 0)) if how.size else how.ranges
        back = max(0, *(-first for first, _ in self._ranges.values()))
        ahead = max(0, *(last for _, last in self._ranges.values()))
        # The own step of an episode's first window, and how far before the episode's last step they end.
        self._start, self._spare = back * (how.pad not in ("start", "both")), ahead
        if how.pad in ("end", "both"):
            self._spare = -back if how.size else 0

    @lazy
    def _takes(self) -> dict[str, _Take]:
        """For each feature here that is made of steps. The longest prefix of a name decides."""
        features, takes = self.parent.features, {}
        for name, feature in features.items():
            prefix = max(filter(name.startswith, self._ranges), key=len, default=None)
            if prefix or (prefix is not None and feature.shape != ()):
                takes[name] = _Take(name, *self._ranges[prefix])
            elif name.startswith(self._how.over) and _has_steps(feature):
                takes[name] = _Take(name, has_axis=False)
        prefixes = {"over=" if self._how.size else "the prefix ": self._ranges, "goal=": self._how.goal}
        for title, given in prefixes.items() if len(self.parent) else ():
            for prefix in (prefix for prefix in given if not any(name.startswith(prefix) for name in takes)):
                raise SchemaError(f"{title}{prefix!r} starts the name of no step feature; {nearest(prefix, features)}")
        for name in takes:
            if not _has_steps(features[name]):
                cause = f"is {features[name]}, which has no axis of steps; give it one in `features`, or rename it"
                raise SchemaError(cause, feature=name)
        for name in [name for name in takes if name.startswith(self._how.goal)]:
            takes[side_name(name, "goal", {*features, *takes})] = _Take(name, has_axis=False, is_goal=True)
        return takes

    @lazy
    def _stepped(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(take.name for take in self._takes.values()))

    @lazy
    def _added(self) -> dict[str, _Take]:
        """The masks, which have an axis, and the numbers of steps. No feature of the parent's is behind them."""
        how, wanted = self._how, []
        for prefix in how.ranges or how.over[: bool(how.pad)]:
            wanted.append((f"{prefix.rstrip('/_.') or 'steps'}_mask", _Take("", *self._ranges[prefix])))
        wanted += [("step", _Take("", has_axis=False))] * bool(how.ranges)
        wanted += [("goal_step", _Take("", has_axis=False, is_goal=True))] * bool(how.goal)
        added: dict[str, _Take] = {}
        for name, take in wanted:
            while name in added or name in self._takes or name in self.parent.features:
                name += "_"
            added[name] = take
        return added

    @lazy
    def features(self) -> dict[str, Feature]:
        features = dict(self.parent.features)
        for name, take in self._takes.items():
            features[name] = _feature_of(take, self.parent.features[take.name])
        for name, take in self._added.items():
            features[name] = Feature("bool", (take.last - take.first + 1,)) if take.has_axis else Feature("int64")
        return features

    @lazy
    def randomness(self) -> frozenset[str]:
        return self.parent.randomness | ({"transform"} if self._how.goal else set())

    def trace(self, name: str) -> frozenset[str]:
        return super().trace(self._takes[name].name if name in self._takes else name)

    @property
    def class_names(self) -> dict[str, list[str]]:
        known = self.parent.class_names
        return known and {**known, **{name: known[t.name] for name, t in self._takes.items() if t.name in known}}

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
            none = np.zeros((len(ids), len(checked)), np.int64)
            self.parent.answer(Ask(ids, ids, checked, Cut(checked, none, none, lengths[ids])))
        return lengths

    def _measure(self, name: str) -> np.ndarray:
        return self.parent.lengths(name)

    @lazy
    def _firsts(self) -> np.ndarray:
        room = self._lengths - 1 - self._spare - self._start
        return offsets_of((room // self._how.stride + 1).clip(0) * (self._lengths > 0))

    @lazy
    def layout(self) -> Layout:
        self._warn_of_short_episodes()
        return self.parent.layout.with_counts(np.diff(self._firsts[self.parent.layout.firsts]))

    def _warn_of_short_episodes(self) -> None:
        if short := np.count_nonzero((np.diff(self._firsts) == 0) & (self._lengths > 0)):
            least = self._start + self._spare + 1
            cause = f"{short} of {len(self._lengths)} episodes have fewer than {least} steps and give no window"
            warnings.warn(f"{cause}; use pad= to keep them, or filter_length to leave them out", stacklevel=2)

    @property
    def fingerprint(self) -> str:
        size, ranges, stride, over, pad, goal = self._how
        extent = size or sorted(ranges.items())
        return digest(self.parent.fingerprint, "windows", extent, stride, over, pad, *([goal] if goal else []))

    def parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return owner(self._firsts, ids)

    def origins(self, ids: np.ndarray) -> Iterator[tuple[Origin, np.ndarray]]:
        episodes = self.parent_ids(ids)
        return self.parent.origins(episodes[np.sort(np.unique(episodes, return_index=True)[1])])

    def preview(self, count: int) -> Source:
        episodes = 1
        while "layout" not in vars(self):
            start = Slice(self.parent.preview(episodes), slice(episodes))
            windows = _FirstWindows(start, self._how)
            if len(windows) >= count or len(start) < episodes:
                return windows
            episodes *= 4
        return self

    def stage(self, ask: Ask) -> Staged:
        ids, wanted = ask.ids, list(self.features if ask.names is None else ask.names)
        if not len(ids):
            return Staged.ready({name: Column(np.empty(0, object), loose=True) for name in wanted}, 0)
        if not 0 <= ids.min() <= ids.max() < self._firsts[-1]:
            raise IndexError(f"a record number is outside the {self._firsts[-1]} windows")
        episodes = self.parent_ids(ids)
        own, ends = (ids - self._firsts[episodes]) * self._how.stride + self._start, self._lengths[episodes] - 1
        goals = _later(np.minimum(own, ends), ends, ask.seeds) if self._how.goal else own

        @functools.cache
        def steps(first: int, last: int, is_goal: bool) -> np.ndarray:
            return ((goals if is_goal else own)[:, None] + np.arange(first, last + 1)).clip(0, ends[:, None])

        added = {}
        for name, take in self._added.items():
            if take.has_axis:
                reached = own[:, None] + np.arange(take.first, take.last + 1)
                added[name] = Column(reached == steps(take.first, take.last, False))
            else:
                added[name] = Column(goals if take.is_goal else own)
        near = [name for name in wanted if name not in added and name not in self._apart]
        far = [name for name in wanted if name in self._apart]
        parts = [self._stage(ask._replace(ids=episodes), names, steps) for names in (near, far) if names]

        def windows(start: int, stop: int) -> Columns:
            columns = {name: column.slice(start, stop) for name, column in added.items()}
            columns.update(item for part in parts for item in part(start, stop).items())
            return {name: columns[name] for name in wanted}

        return Staged(windows) if self.has_maps else Staged.ready(windows(0, len(ids)), len(ids))

    @lazy
    def _apart(self) -> set[str]:
        """The goals that are read by themselves. Those that a map makes come from the same call as the window."""
        return {name for name, take in self._takes.items() if take.is_goal and "mapped" not in self.trace(name)}

    def _stage(
        self, ask: Ask, names: list[str], steps: Callable[[int, int, bool], np.ndarray]
    ) -> Callable[[int, int], Columns]:
        """One read of the episodes in `ask`, with a run of each feature's steps that covers all that is taken of it."""
        takes = {name: self._takes[name] for name in names if name in self._takes}
        picks = {name: steps(take.first, take.last, take.is_goal) for name, take in takes.items()}
        stepped = tuple(dict.fromkeys(take.name for take in takes.values()))
        starts, stops = np.zeros((2, len(stepped), len(ask.ids)), np.int64)
        starts[:] = self._lengths[ask.ids]
        for name, take in takes.items():
            j = stepped.index(take.name)
            starts[j], stops[j] = np.minimum(starts[j], picks[name][:, 0]), np.maximum(stops[j], picks[name][:, -1] + 1)
        heads = runs = np.arange(len(ask.ids))
        # Maps and random transforms may give each window something else.
        if not (self.has_maps or self.parent.randomness) and (merged := _merged(ask.ids, starts, stops)):
            runs, heads, tails = merged
            starts, stops = starts[:, heads], stops[:, tails]
        cut = Cut(stepped, starts.T, (stops - starts).T, self._lengths[ask.ids[heads]])
        read = list(dict.fromkeys(takes[name].name if name in takes else name for name in names))
        staged = self.parent.stage(Ask(ask.ids[heads], ask.seeds[heads], read, cut, kept=ask.kept))

        def windows(start: int, stop: int) -> Columns:
            found, columns, rows = staged.columns(start, min(stop, len(heads))), {}, runs[start:stop]
            for name in names:
                if name not in takes:
                    columns[name] = self._repeated(name, found[name], rows - start)
                    continue
                (firsts, counts), own = cut.span(takes[name].name), picks[name][start:stop]
                column, bounds = found[takes[name].name], np.arange(len(own) + 1) * own.shape[1]
                is_shared = len(heads) < len(runs) or len(read) < len(names)
                if is_shared or (counts[rows] != own.shape[1]).any():
                    column = take_steps(column, rows - start, (own - firsts[rows, None]).ravel(), bounds)
                columns[name] = self._shaped(name, column, own.shape[1])
            return columns

        return windows

    def _repeated(self, name: str, column: Column, rows: np.ndarray) -> Column:
        if len(column) < len(rows):
            column = column.take(rows)
            if self.features[name].is_irregular:  # Its arrays would be shared among the windows.
                column.values = objects([array.copy() for array in column.values])
        return column

    def _shaped(self, name: str, column: Column, size: int) -> Column:
        """From a column that has been cut to `size` steps a row, one as the feature describes it."""
        feature = self.features[name]
        if self._takes[name].has_axis:
            if column.offsets and not feature.is_ragged:
                return Column(column.values.reshape(len(column), size, *column.values.shape[1:]), (), column.present)
            return column
        if column.offsets:
            return Column(column.values, column.offsets[1:], column.present)
        rows = [row[0] for row in column.values]
        if column.loose or feature.is_irregular:
            return replace(column, values=objects(rows))
        return replace(typed(rows, feature, name), present=column.present)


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


def _has_steps(feature: Feature) -> bool:
    return len(feature.shape) > 3 * (feature.encoding == "image")


def _feature_of(take: _Take, whole: Feature) -> Feature:
    if isinstance(whole.shape, str) or (take.has_axis and whole.is_ragged):
        return whole
    return replace(whole, shape=(take.last - take.first + 1,) * take.has_axis + whole.shape[1:], default=None)


def _later(steps: np.ndarray, ends: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """For each step one of those after it, all equally likely, or itself if it is the last."""
    drawn = seeds.astype(np.uint64)
    for factor in (0xD6E8FEB86659FD93, 0x9FB21C651E98DF25, 0xD6E8FEB86659FD93):  # Neighbours' seeds differ by just 1.
        drawn = (drawn ^ drawn >> np.uint64(32)) * np.uint64(factor)
    return np.minimum(steps + 1 + (drawn >> np.uint64(24)).astype(np.int64) % np.maximum(ends - steps, 1), ends)


def _merged(episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """Joins windows that overlap into runs, so that their steps are decoded once, if that is worth a copy of them all.

    `starts` and `stops` are `[features, windows]`. Returns each window's run, and each run's first and last window.
    """
    order = np.lexsort(((starts + stops).sum(axis=0), episodes))
    shared = stops[:, order[:-1]] - starts[:, order[1:]]
    joins = (np.diff(episodes[order]) == 0) & (shared >= 0).all(axis=0)
    spared = (shared * joins).sum(axis=1) / (stops - starts).sum(axis=1)
    if not (spared.max() > _WORTH_MERGING if len(spared) else joins.any()):
        return None
    runs = np.empty_like(order)
    runs[order] = offsets_of(~joins)
    return runs, order[np.append(True, ~joins)], order[np.append(~joins, True)]
