"""From CSV rows to columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...columns.blobs import Blobs
from ...columns.column import Column, Columns, offsets_of
from ...errors import RowError
from ...features import Feature
from .csv_header import Options
from .csv_rows import Cells, Dialect, matches, split, texts_of
from .numbers import MISSING, parse_numbers


class Decoder:
    """Decodes some columns. Those of one numeric dtype get neighbouring picks, and are converted together.

    The first picks go to the `extra` columns, which are only split. The methods raise `RowError`.
    """

    def __init__(
        self, features: dict[str, Feature], summaries: list[Any], options: Options, extra: Sequence[str] = ()
    ) -> None:
        self._features, self._options = features, options
        self._groups: dict[np.dtype, list[str]] = {}
        for name, feature in features.items():
            self._groups.setdefault(feature.numpy_dtype, []).append(name)
        order = [*extra, *(name for names in self._groups.values() for name in names)]
        self.picks = {name: pick for pick, name in enumerate(order)}
        self._required = np.array([name in features and not may_be_missing(features[name]) for name in order])
        forms = [(Dialect(*s["dialect"]), tuple(s["names"])) if s else (Dialect(",", None), ()) for s in summaries]
        layouts = {f: f[0].layout([self.picks.get(name, -1) for name in f[1]]) for f in dict.fromkeys(forms)}
        firsts = dict(zip(layouts, offsets_of([len(layout) for layout in layouts.values()])))
        self._layouts, self._which = np.concatenate(list(layouts.values())), np.array([firsts[f] for f in forms])
        self.points = np.array([ord(dialect.decimal) for dialect, _ in forms], np.uint8)

    def __call__(self, records: Blobs, files: np.ndarray) -> Columns:
        cells, points, columns = self.cells(records, files), self.points[files], {}
        for dtype, names in self._groups.items():
            values, missing = self._parsed(cells, dtype, points)
            each = [self.texts(cells, name) for name in names] if values is None else np.ascontiguousarray(values)
            has_gaps = np.count_nonzero(missing)
            for name, column, absent in zip(names, each, missing):
                if has_gaps:
                    column[absent] = self._features[name].filler
                columns[name] = Column(column, present=~absent if self._features[name].optional else None)
        return {name: columns[name] for name in self._features}

    def cells(self, records: Blobs, files: np.ndarray) -> Cells:
        cells = split(records, self._layouts, self._which[files], len(self.picks))
        for word in self._options.na_values:
            found = matches(cells.blobs(), [word.strip(" ").encode(self._options.encoding)])
            np.copyto(cells.stops, cells.starts, where=found.reshape(cells.stops.shape))
        return cells

    def check(self, cells: Cells) -> None:
        """Refuse the numbers and gaps that decoding would, in rows of the first file."""
        for dtype in self._groups:
            self._parsed(cells, dtype, self.points[:1])

    def texts(self, cells: Cells, name: str) -> np.ndarray:
        is_bytes = name in self._features and self._features[name].dtype == "bytes"
        try:
            return texts_of(cells, (..., self.picks[name]), None if is_bytes else self._options.encoding)
        except RowError as error:
            raise RowError(error.row, error.cause, name, error.kind) from None

    def _parsed(self, cells: Cells, dtype: np.dtype, points: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The values of one group, unless they are text, and which are missing, as `[columns, rows]`."""
        names = self._groups[dtype]
        picks = slice(self.picks[names[0]], self.picks[names[-1]] + 1)
        if dtype.kind == "O":
            values, missing = None, np.equal(cells.stops.T[picks], cells.starts.T[picks], order="C")
        else:
            numbers = parse_numbers(cells.blobs(picks), points)
            missing = (numbers.kinds & MISSING).reshape(-1, len(names)).T.astype(bool, order="C")
            try:
                values = numbers._replace(kinds=numbers.kinds & 255 - MISSING).values(dtype).reshape(-1, len(names)).T
            except RowError as error:
                has_comma = b"," in bytes(numbers.fields.view(error.row))
                hint = "decimal=',' if that is a decimal comma" if has_comma else "na_value= if it marks a missing one"
                row, pick = divmod(error.row, len(names))
                raise RowError(row, f"{error.cause}; pass {hint}, or give another Feature", names[pick]) from None
        if np.count_nonzero(lacking := missing & self._required[picks, None]):
            row, pick = np.argwhere(lacking.T)[0]
            raise RowError(row, "is missing or empty; give the Feature a default, or optional=True", names[pick])
        return values, missing


def may_be_missing(feature: Feature | None) -> bool:
    return bool(feature and (feature.optional or feature.default is not None))
