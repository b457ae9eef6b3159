"""Sources that run users' functions on records."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .._support.generators import kept_generators, seed_generators
from .._support.lazy import lazy
from ..columns.column import WHOLE, Column, Columns, from_records, objects, to_records, with_presence
from ..columns.cuts import joined
from ..columns.typed import typed
from ..errors import RowError, SchemaError
from ..features import Feature, Request, feature_like
from ..storage import sharing
from .base import Derived, Source, digest
from .reading import Ask, Records, Staged

_RESIZING = "only cache() and the converters let a map drop records or change their number"
_SAMPLED = 16

Results = list[Any] | dict[Any, list[Any]]
"""What a map returned: a result for each row, or from a batched map a list for each key, of at least one row."""

_built = collections.Counter[str]()


class Map(NamedTuple):
    """A user's function. `salt` keeps the random numbers of one map from being another's."""

    fn: Callable[..., Any]
    rng: bool | Literal["global"] = False
    salt: int = 0

    def __call__(self, item: Any, seed: int) -> Any:
        if self.rng == "global":
            seed_generators(seed, self.salt)
            return self.fn(item)
        return self.fn(item, np.random.default_rng([seed, self.salt])) if self.rng else self.fn(item)

    def calling(self) -> contextlib.AbstractContextManager[None]:
        """Goes round one or more calls."""
        return kept_generators() if self.rng == "global" else contextlib.nullcontext()


class Merging(Derived):
    """Makes some features from the parent's `inputs`. The others are the parent's own, and are read as before."""

    inputs: Sequence[str] | None
    """None if it takes whole records, and so keeps no feature of the parent's."""

    @property
    def outputs(self) -> Mapping[str, Feature]:
        raise NotImplementedError

    @lazy
    def features(self) -> dict[str, Feature]:
        return {**({} if self.inputs is None else self.parent.features), **self.outputs}

    def keeps(self, name: str) -> bool:
        return self.inputs is not None and name not in self.outputs

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self.parent.lengths_of(name, ids) if self.keeps(name) else super().lengths_of(name, ids)

    def stage_outputs(self, ask: Ask, given: Staged) -> Staged:
        """`given` has the inputs of the records asked for. Under `ask.resizes` the result has `ROWS` too."""
        raise NotImplementedError

    def stage(self, ask: Ask) -> Staged:
        assert self.inputs is not None
        wanted = list(self.features if ask.names is None else ask.names)
        kept = [name for name in wanted if self.keeps(name)]
        if kept == wanted and not ask.resizes:
            return self.parent.stage(ask._replace(names=wanted))
        if ask.cut:
            made = self.stage_cut(ask.among([name for name in wanted if name not in kept]))
            rest = self.parent.stage(ask.among(kept)) if kept else None
        elif self.has_maps and not ask.resizes and not any("mapped" in self.trace(name) for name in self.outputs):
            made = self.stage_outputs(ask, self.parent.stage(ask._replace(names=self.inputs)))
            made = Staged.ready(
                made.columns(0, len(ask.ids)), len(ask.ids)
            )  # It need not wait for maps of other features.
            rest = self.parent.stage(ask._replace(names=kept)) if kept else None
        else:
            rest = self.parent.stage(ask._replace(names=list(dict.fromkeys([*kept, *self.inputs]))))
            rest = Staged(functools.lru_cache(1)(rest.columns))  # Maps before this one run once for both.
            made = self.stage_outputs(ask, rest)

        def merged(start: int, stop: int) -> Columns:
            columns, others = dict(made.columns(start, stop)), rest.columns(start, stop) if rest else {}
            rows = columns.pop(ROWS, None)
            columns.update({name: others[name] if rows is None else others[name].take(rows.values) for name in kept})
            return {name: columns[name] for name in wanted}

        return Staged(merged) if self.has_maps else Staged.ready(merged(0, len(ask.ids)), len(ask.ids))

    def stage_cut(self, ask: Ask) -> Staged:
        return self.staged_with(self.cut_afterwards, ask)


ROWS = "\0rows"
"""Where rows were dropped, the column that has the number of each that is left."""


class Mapped(Merging):
    """With `batched`, the function takes and gives a dict of lists. `request` describes some or all of its results."""

    method = "map"

    def __init__(
        self,
        parent: Source,
        fn: Map,
        batched: bool = False,
        only: Sequence[str] | None = None,
        request: Request | None = None,
    ) -> None:
        super().__init__(parent)
        self._map, self._is_batched, self.inputs = fn._replace(salt=len(list(parent.lineage()))), batched, only
        self._request = request or Request({}, True)
        self._declared = {name: feature for name, feature in self._request.named.items() if feature}
        # Ranks run one script, so the n-th map of a name is the same map on each.
        name = getattr(fn.fn, "__qualname__", type(fn.fn).__qualname__)
        _built[name] += 1
        self._name = name, _built[name]

    @lazy
    def has_maps(self) -> bool:
        return True

    @lazy
    def randomness(self) -> frozenset[str]:
        return self.parent.randomness | ({"global" if self._map.rng == "global" else "map"} if self._map.rng else set())

    def trace(self, name: str) -> frozenset[str]:
        if self.keeps(name):
            return self.parent.trace(name)
        return frozenset({"mapped"} if name in self._declared else {"mapped", "loose"})

    @lazy
    def outputs(self) -> dict[str, Feature]:
        """What is not declared is guessed from the first result."""
        first: Any = None
        self.parent.check_names(self.inputs or ())
        if self._request.rest or len(self._declared) < len(self._request.named):
            for ids in self.growing_blocks():
                ask = Ask(ids, ids, self.inputs, resizes=True)
                if results := self._results(ask, self.parent.stage(ask))(0, len(ids))[0]:
                    first = _first(results)
                    break
        guessed = {name: feature_like(value) for name, value in first.items()} if isinstance(first, Mapping) else {}
        return {**guessed, **self._declared}

    def scalars(self, name: str) -> np.ndarray | None:
        """What is stored under that name, if anything is, so that no map runs."""
        stored = self.parent.scalars(name)
        return self.scan_scalars(name) if stored is None else stored

    def scan_lengths(self, name: str) -> Iterator[np.ndarray]:
        """The ranks and workers of a machine share this scan, once a sample has shown that their maps agree."""
        self.check_names([name])
        spans = list(self.spans(len(self), sharing.PARTS))
        sample = np.unique(np.linspace(0, len(self) - 1, min(len(self) // _SAMPLED**2, _SAMPLED)).astype(np.int64))
        key = digest(self.fingerprint, self._name, name, self.measure(sample, name) if len(sample) else None)
        return sharing.shared(key, len(spans), lambda i: self.measure(np.r_[spans[i]], name), f"Measuring {name!r}")

    def stage(self, ask: Ask) -> Staged:
        if self.inputs is not None:
            return super().stage(ask)
        if ask.cut:
            return self.staged_with(self.cut_afterwards, ask)
        return self.stage_outputs(ask, self.parent.stage(ask._replace(names=None)))

    def stage_cut(self, ask: Ask) -> Staged:
        """An episode is mapped once, and its result is kept for the pass's other windows."""
        kept = ask.kept
        if kept is None or self.randomness:
            return super().stage_cut(ask)

        def episode(number: int) -> Columns:
            ids = np.array([number])
            return kept.get((id(self), number), lambda: self.answer(Ask(ids, ids, list(self.outputs))))

        def columns(start: int, stop: int) -> Columns:
            own = ask.of(slice(start, stop))
            assert own.cut and own.names
            episodes, rows = np.unique(own.ids, return_inverse=True)
            whole = joined([{name: found[name] for name in own.names} for found in map(episode, episodes.tolist())])
            with self.placing_rows(own.ids):
                return own.cut.apply(whole, rows)

        return Staged(columns)

    def stage_outputs(self, ask: Ask, given: Staged) -> Staged:
        results, names = self._results(ask, given), ask.names if self.inputs is None else None
        if self.inputs is None and not self._declared and self._request.rest and names is None:
            if self._is_batched:
                return Staged(lambda start, stop: _loose(results(start, stop)[0]))
            return Staged.of_records(lambda start, stop: list(results(start, stop)[0]))

        def columns(start: int, stop: int) -> Columns:
            made, rows = results(start, stop)
            ids = ask.ids[start:stop]
            with self.placing_rows(ids[np.minimum(rows, len(ids) - 1)] if rows is not None else ids):
                found = self._columns(made, names)
            return found if rows is None or self.inputs is None else {**found, ROWS: Column(rows)}

        return Staged(columns)

    def _columns(self, results: Results, names: Sequence[str] | None) -> Columns:
        keys = self.outputs.keys()
        is_strict = self.inputs is not None or self._declared or not self._request.rest
        for row, record in enumerate([results] if isinstance(results, dict) else results):
            if not isinstance(record, Mapping):
                advice = f"; {_RESIZING}" if record is None else ""
                raise RowError(row, f"the map returns {type(record).__name__} where a dict is needed{advice}")
            if (record.keys() != keys) if is_strict else not record.keys() >= set(names or ()):
                raise RowError(row, f"the map returns the keys {list(record)}, but {list(keys)} are expected")
        if surplus := [name for name in keys if not self._request.rest and name not in self._request.named]:
            raise RowError(0, f"the map returns {surplus}, which `features` does not name; add them, or `...: ...`")
        found = {}
        for name in keys if names is None else names:
            values = results[name] if isinstance(results, dict) else [record[name] for record in results]
            feature = self._declared.get(name)
            found[name] = typed(values, feature, name) if feature else Column(objects(values), loose=True)
        return found

    def _results(self, ask: Ask, given: Staged) -> Callable[[int, int], tuple[Results, np.ndarray | None]]:
        """Gives the results for some rows and, if there are not as many as those, the row that each came from."""
        inputs, seeds = self.inputs, ask.seeds.tolist()

        def seen(start: int, stop: int) -> Columns:
            columns = given.columns(start, stop)
            return columns if inputs is None else {name: columns[name] for name in inputs}

        if self._is_batched:
            return lambda start, stop: self._call_batched(ask.of(slice(start, stop)), seen(start, stop))
        records: Records = given.records() if inputs is None else lambda start, stop: to_records(seen(start, stop))
        fn, is_global = self._map, self._map.rng == "global"

        def call(start: int, stop: int) -> tuple[list[Any], np.ndarray | None]:
            results, found = [], records(start, stop)
            is_aligned = len(found) == stop - start
            for row, record in enumerate(found, start):
                try:
                    results.append(fn(record, seeds[row] if is_aligned else seeds[start] + row))
                except Exception as error:
                    near = "" if is_aligned else "a record from or after "
                    error.add_note(f"while mapping {near}{self.place(int(ask.ids[row if is_aligned else start]))}")
                    raise
            if ask.resizes and len(rows := np.flatnonzero([result is not None for result in results])) < len(results):
                return [results[row] for row in rows], rows
            return results, None

        return kept_generators()(call) if is_global else call

    def _call_batched(self, ask: Ask, columns: Columns) -> tuple[Results, np.ndarray | None]:
        lists = {name: column.rows() for name, column in with_presence(named(columns, "map(batched=True)")).items()}
        count, place = len(next(iter(lists.values()), ())), lambda: self.place(int(ask.ids[0]))
        if not count:
            return [], None
        try:
            with self._map.calling():
                result = self._map(lists, int(ask.seeds[0]))
        except Exception as error:
            error.add_note(f"while mapping {count} record(s), the first of them {place()}")
            raise
        if not isinstance(result, Mapping) or not all(map(_is_a_list, result.values())):
            raise SchemaError("a map with batched=True must return a dict with a list for each key", place())
        counts = {name: len(values) for name, values in result.items()}
        if len(set(counts.values())) > 1 or (
            set(counts.values()) != {count} and not (ask.resizes and self.inputs is None)
        ):
            advice = "with `only`, the number of rows must stay" if self.inputs is not None else _RESIZING
            raise SchemaError(f"the map was given {count} row(s) and returns {counts}; {advice}", place())
        made = next(iter(counts.values()), 0)
        results: Results = {name: list(values) for name, values in result.items()} if made else []
        return results, None if made == count else np.zeros(made, np.int64)


def _first(results: Results) -> Any:
    return {name: values[0] for name, values in results.items()} if isinstance(results, dict) else results[0]


def _loose(results: Results) -> Columns:
    if isinstance(results, list):
        return from_records(results)
    return {name: Column(objects(values), loose=True) for name, values in results.items()}


def _is_a_list(values: Any) -> bool:
    return (
        hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping) and getattr(values, "ndim", 1) > 0
    )


def named(columns: Columns, method: str) -> Columns:
    if WHOLE in columns and not len(columns[WHOLE]):
        return {}
    if WHOLE in columns:
        raise SchemaError(f"{method} needs the map before it to return dicts with the same keys")
    return columns
