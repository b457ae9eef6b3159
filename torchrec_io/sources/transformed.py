"""Transforms: steps that work on columns in the reading threads, and know the schema of what they make."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._support.lazy import lazy
from ..columns.column import Column, Columns
from ..columns.typed import typed
from ..errors import SchemaError
from ..features import Feature
from .base import Source
from .image_files import with_files
from .maps import Merging
from .reading import Ask, Staged


class Transform(ABC):
    """A step for `map` that runs ahead in the reading threads, many records at a time, and resumes exactly.

    A subclass sets `inputs`, and supplies `features` and `apply`. What it makes is merged into the records. It must be
    thread-safe, and each row's result must depend on that row and its seed alone.

    Example:
        >>> class Double(rio.transforms.Transform):
        ...     inputs = ["label"]
        ...     def features(self, given):
        ...         return {"twice": given["label"]}
        ...     def apply(self, columns, seeds):
        ...         return {"twice": 2 * columns["label"].values}
        >>> next(iter(ds.map(Double()).batch(3)))["twice"].tolist()
        [0, 2, 4]
    """

    inputs: Sequence[str]
    """The features that it reads."""

    is_random = False
    """Whether it uses its seeds."""

    is_stepwise = False
    """Whether it treats each step of an episode alone, so that `windows` need read only the steps that it uses."""

    images: Sequence[str] = ()
    """The inputs that it takes as image files. `skip_damaged` covers them. One with `encoding="image"` that it
    replaces may come as bytes, so that it can decode only what it needs."""

    def given(self, features: Mapping[str, Feature]) -> Transform:
        """What to `apply` to inputs of this schema. One that needs to know the schema returns a copy that does."""
        return self

    @abstractmethod
    def features(self, given: Mapping[str, Feature]) -> Mapping[str, Feature]:
        """The schema of what `apply` returns, from that of `inputs`."""

    @abstractmethod
    def apply(self, columns: Mapping[str, Column], seeds: np.ndarray) -> Mapping[str, Any]:
        """For each feature that it makes, a list or an array with a value for each row, or a `Column`.

        `column.rows()` lists an input's values; for numbers of a fixed shape, `column.values` is one array of them.
        `seeds` has an int64 for each row, new in each pass. Raise `RowError` for a bad row, to have its place named.
        """


class Transformed(Merging):
    method = "map"

    def __init__(self, parent: Source, transform: Transform) -> None:
        super().__init__(parent)
        self.transform, self.inputs = transform, list(transform.inputs)
        self._salt = len(list(parent.lineage())) << 48

    @lazy
    def randomness(self) -> frozenset[str]:
        return self.parent.randomness | ({"transform"} if self.transform.is_random else set())

    def trace(self, name: str) -> frozenset[str]:
        if self.keeps(name):
            return self.parent.trace(name)
        return frozenset[str]().union(*map(self.parent.trace, self.transform.inputs)) - {"loose"}

    def scalars(self, name: str) -> np.ndarray | None:
        return self.parent.scalars(name) if self.keeps(name) else self.scan_scalars(name)

    @lazy
    def outputs(self) -> dict[str, Feature]:
        self.parent.check_names(self.transform.inputs)
        known = self.parent.features
        is_known = all(name in known for name in self.transform.inputs)  # An empty dataset may have no features.
        return dict(self.transform.features({name: known[name] for name in self.transform.inputs})) if is_known else {}

    @lazy
    def _applied(self) -> Transform:
        return self.transform.given({name: self.parent.features[name] for name in self.inputs or ()})

    @lazy
    def _from_files(self) -> Transformed | None:
        """The same, over a parent that leaves the transform's images undecoded."""
        parent, known = self.parent, {"outputs": self.outputs, "features": self.features, "_from_files": None}
        for name in self.outputs.keys() & set(self.transform.images):
            parent = with_files(parent, name) or parent
        return None if parent is self.parent else self.remade(parents=(parent,), _applied=self._applied, **known)

    def stage(self, ask: Ask) -> Staged:
        return self._from_files.stage(ask) if self._from_files else super().stage(ask)

    def stage_outputs(self, ask: Ask, given: Staged) -> Staged:
        def columns(start: int, stop: int) -> Columns:
            found = given.columns(start, stop)
            inputs = {name: found[name] for name in self.transform.inputs}
            count = len(next(iter(inputs.values()), ask.ids[start:stop]))
            rows = np.arange(count).clip(max=stop - start - 1) + start  # A map before it may have changed the rows.
            with self.placing_rows(ask.ids[rows]):
                made = self._applied.apply(inputs, ask.seeds[rows] ^ self._salt)
                if {name: len(values) for name, values in made.items()} != dict.fromkeys(self.outputs, count):
                    told = {name: len(values) for name, values in made.items()}
                    cause = f"{type(self.transform).__name__} returns the rows {told}"
                    raise SchemaError(f"{cause}, but {count} each of {list(self.outputs)} are expected")
                return {n: v if isinstance(v, Column) else typed(v, self.outputs[n], n) for n, v in made.items()}

        return Staged(columns)

    def stage_cut(self, ask: Ask) -> Staged:
        assert ask.cut
        inputs = list(self.transform.inputs)
        if not (self.transform.is_stepwise and set(inputs) == set(self.outputs) and ask.cut.is_even(inputs)):
            return super().stage_cut(ask)
        return self.stage_outputs(ask, self.parent.stage(ask._replace(names=inputs)))

    def lengths_of(self, name: str, ids: np.ndarray) -> np.ndarray:
        is_steps = self.transform.is_stepwise and name in self.transform.inputs and len(self.features[name].shape) > 3
        return self.parent.lengths_of(name, ids) if is_steps else super().lengths_of(name, ids)
