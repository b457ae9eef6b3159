"""Filters that follow maps, applied as the records are written. A filter's own scan would run those maps twice."""

from __future__ import annotations

import numpy as np

from ..columns.column import WHOLE, Columns, from_records
from ..sources.base import Derived, Source, digest
from ..sources.maps import Merging, named
from ..sources.naming import Renamed
from ..sources.reading import Ask, Staged
from ..sources.subsets import Filter, LengthFilter


def sifted(source: Source) -> Source:
    """The same rows for reads with `resizes`. A filter stays as it is if a later step needs its records' numbers."""
    if not (source.has_maps and isinstance(source, Merging | Renamed | Filter | LengthFilter)):
        return source
    parent = sifted(source.parent)
    step = source if parent is source.parent else source.remade(parents=(parent,))
    return _Sieve(step) if isinstance(step, Filter | LengthFilter) else step


class _Sieve(Derived):
    def __init__(self, test: Filter | LengthFilter) -> None:
        super().__init__(test.parent)
        self._test = test

    @property
    def fingerprint(self) -> str:
        test = self._test
        bounds = (test._name, test._least, test._most) if isinstance(test, LengthFilter) else None
        return digest(self.parent.fingerprint, "filter", bounds)

    def stage(self, ask: Ask) -> Staged:
        staged = self.parent.stage(ask._replace(names=None))

        def passed(start: int, stop: int) -> Columns:
            columns = staged.columns(start, stop)
            rows = np.flatnonzero(self._passes(columns) if any(map(len, columns.values())) else [])
            names = columns if ask.names is None or WHOLE in columns else ask.names
            return {name: columns[name].take(rows) for name in names}

        return Staged(passed)

    def _passes(self, columns: Columns) -> list[bool] | np.ndarray:
        test = self._test
        names = test._names if isinstance(test, Filter) else [test._name]
        if names is not None:
            self.parent.check_names(names)
            columns = from_records(list(map(dict, columns[WHOLE].rows()))) if WHOLE in columns else columns
            columns = {name: named(columns, str(test.method))[name] for name in names}
        if isinstance(test, Filter):
            return test._verdicts(columns)
        return test._fits(_Held(self.parent, columns).measure(np.empty(0, np.int64), test._name))


class _Held(Derived):
    """Columns that have been read, to be measured as their source would measure them."""

    def __init__(self, parent: Source, columns: Columns) -> None:
        super().__init__(parent)
        self._columns = columns

    def stage(self, ask: Ask) -> Staged:
        return Staged(lambda start, stop: self._columns)
