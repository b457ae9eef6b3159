"""Runs of steps out of records, for features whose first axis is the steps of an episode."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import RowError
from .column import Column, Columns, concatenate, objects, ranges


class Cut(NamedTuple):
    """Of the feature `names[j]`, row i wants `counts[i, j]` steps from `starts[i, j]` on, of `lengths[i]` in all."""

    names: tuple[str, ...]
    starts: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray

    def of(self, rows: Any) -> Cut:
        return Cut(self.names, self.starts[rows], self.counts[rows], self.lengths[rows])

    def among(self, names: Collection[str]) -> Cut:
        kept = [j for j, name in enumerate(self.names) if name in names]
        if len(kept) == len(self.names):
            return self
        return Cut(tuple(self.names[j] for j in kept), self.starts[:, kept], self.counts[:, kept], self.lengths)

    def span(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The starts and counts of one feature."""
        return self.starts[:, (j := self.names.index(name))], self.counts[:, j]

    def is_even(self, names: Collection[str]) -> bool:
        """Whether it takes the same steps of all these features, or leaves them all whole."""
        own = self.among(names)
        is_same = all((part == part[:, :1]).all() for part in (own.starts, own.counts))
        return is_same and len(own.names) in (0, len(names))

    def apply(self, columns: Columns, rows: np.ndarray | None = None) -> Columns:
        """The wanted parts of whole records, whose rows in `columns` are `rows` if given. Raises `RowError`.

        A column that has been cut is laid out as if its first axis varied.
        """
        found = {}
        picked = np.arange(len(self.starts)) if rows is None else rows
        for name, column in columns.items():
            if name not in self.names:
                found[name] = column if rows is None else column.take(rows)
                continue
            try:
                lengths = column.lengths()[picked]
            except TypeError:
                raise RowError(0, "is a scalar in some records, so it has no steps", name) from None
            if (wrong := lengths != self.lengths).any():
                raise self.misfit(int(wrong.argmax()), int(lengths[wrong.argmax()]), name)
            found[name] = take_steps(column, picked, *ranges(*self.span(name)))
        return found

    def misfit(self, row: int, steps: int, name: str) -> RowError:
        cause = f"has {steps} steps in an episode of {self.lengths[row]}"
        return RowError(row, f"{cause}; if a step has several values, give the Feature a shape such as (None, 7)", name)


def take_steps(column: Column, rows: np.ndarray, steps: np.ndarray, bounds: np.ndarray) -> Column:
    """Row i of the result has the steps `steps[bounds[i]:bounds[i + 1]]` of row `rows[i]`."""
    values, present = column.values, None if column.present is None else column.present[rows]
    if column.offsets:
        inner, firsts = Column(values, column.offsets[1:]), column.offsets[0][rows]
    elif values.ndim > 1:
        inner, firsts = Column(values.reshape(len(values) * values.shape[1], *values.shape[2:])), rows * values.shape[1]
    else:
        taken = [
            whole[own] if hasattr(whole, "shape") else [whole[step] for step in own.tolist()]
            for whole, own in zip(values[rows], np.split(steps, bounds[1:-1]))
        ]
        return Column(objects(taken), (), present, column.loose)
    inner = inner.take(firsts.repeat(np.diff(bounds)) + steps)
    return Column(inner.values, (bounds, *inner.offsets), present)


def joined(parts: Sequence[Columns]) -> Columns:
    """The rows of several reads of the same features, end to end."""
    return parts[0] if len(parts) == 1 else {name: concatenate([part[name] for part in parts]) for name in parts[0]}
