"""From CSV rows to columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..blobs import Blobs
from ..columns import Column, Columns, offsets_of
from ..conform import conform
from ..errors import RowError
from ..features import Feature
from .csv_header import Options
from .csv_rows import Cells, Dialect, split
from .decoding import decoded
from .numbers import MISSING, Numbers, parse_numbers


class Decoder:
    """Decodes some columns. Those of one numeric dtype get neighbouring slots, and are converted together."""

    def __init__(self, features: dict[str, Feature], summaries: list[Any], options: Options) -> None:
        self._features, self._options = features, options
        groups: dict[np.dtype, list[str]] = {}
        for name, feature in features.items():
            groups.setdefault(feature.numpy_dtype, []).append(name)
        self._texts = groups.pop(np.dtype(object), [])
        self._groups = groups
        order = [*(name for names in groups.values() for name in names), *self._texts]
        self._slots = {name: slot for slot, name in enumerate(order)}
        forms = [(Dialect(*s["dialect"]), tuple(s["names"])) if s else (Dialect(",", None), ()) for s in summaries]
        layouts = {f: f[0].layout([self._slots.get(name, -1) for name in f[1]]) for f in dict.fromkeys(forms)}
        firsts = dict(zip(layouts, offsets_of([len(layout) for layout in layouts.values()])))
        self._layouts, self._which = np.concatenate(list(layouts.values())), np.array([firsts[f] for f in forms])
        self._points = np.concatenate([dialect.point for dialect, _ in forms])

    def __call__(self, records: Blobs, files: np.ndarray) -> Columns:
        """Raises `RowError`."""
        cells = cells_of(records, self._layouts, self._which[files], len(self._slots), self._options)
        columns, points = {}, self._points[files]
        for dtype, names in self._groups.items():
            first = self._slots[names[0]]
            numbers = parse_numbers(cells.blobs(slice(first, first + len(names))), points)
            columns.update(self._numbers(numbers, names, dtype))
        for name in self._texts:
            slot, feature = self._slots[name], self._features[name]
            texts = texts_of(cells, slot, name, self._options, feature.dtype)
            columns[name] = _completed(texts, cells.stops[:, slot] == cells.starts[:, slot], feature, name)
        return {name: columns[name] for name in self._features}

    def _numbers(self, numbers: Numbers, names: list[str], dtype: np.dtype) -> Columns:
        missing = (numbers.kinds & MISSING).astype(bool)
        try:
            values = numbers._replace(kinds=numbers.kinds & (255 - MISSING)).values(dtype)
        except RowError as error:
            row, slot = divmod(error.row, len(names))
            has_comma = b"," in bytes(numbers.fields.view(error.row))
            hint = "; pass decimal=',' if that is a decimal comma" * has_comma
            raise RowError(row, error.cause + hint, names[slot]) from None
        by_column = np.ascontiguousarray(values.reshape(-1, len(names)).T)
        if not missing.any():
            return {name: _completed(row, None, self._features[name], name) for name, row in zip(names, by_column)}
        parts = zip(names, by_column, missing.reshape(-1, len(names)).T)
        return {name: _completed(row, absent, self._features[name], name) for name, row, absent in parts}


def cells_of(records: Blobs, layouts: np.ndarray, which: np.ndarray, slots: int, options: Options) -> Cells:
    cells = split(records, layouts, which, slots)
    for word in options.na_values:
        cells.blank_out(word.encode(options.encoding))
    return cells


def texts_of(cells: Cells, slot: int, name: str, options: Options, dtype: str) -> np.ndarray:
    try:
        texts = decoded(cells.blobs(slot), options.encoding if dtype == "str" else None)
    except RowError as error:
        raise RowError(error.row, error.cause, name, error.kind) from None
    for row in np.flatnonzero(cells.escaped[:, slot]).tolist():
        quote: Any = options.quote if dtype == "str" else str(options.quote).encode()
        texts[row] = texts[row].replace(2 * quote, quote)
    return texts


def _completed(values: np.ndarray, missing: np.ndarray | None, feature: Feature, name: str) -> Column:
    """The column, with the feature's default in the rows that are missing."""
    if missing is None or not missing.any():
        return Column(values, present=np.ones(len(values), bool) if feature.optional else None)
    if not may_be_missing(feature):
        return conform(Column(values[~missing], (offsets_of(~missing),)), feature, name)
    values[missing] = feature.filler
    return Column(values, present=~missing if feature.optional else None)


def may_be_missing(feature: Feature | None) -> bool:
    return bool(feature and (feature.optional or feature.default is not None))
