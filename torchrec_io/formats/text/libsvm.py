"""LibSVM (SVMlight) files as a source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._native.delimiters import find_any
from ..._native.jit import I64, U8, I64Out, helper, kernel
from ..._native.memory import load8, load32
from ..._support.arguments import whole_number
from ..._support.lazy import lazy
from ...columns.blobs import Blobs
from ...columns.column import Column, Columns, offsets_of, owner
from ...columns.values import DType
from ...errors import CorruptRecordError, RowError, SchemaError
from ...features import Feature, cast, inferred
from ...sources.base import IndexPath
from ...storage.paths import Files, find_files
from .decoding import excerpt
from .numbers import FLOAT, Numbers, parse_numbers
from .scanning import CR, LF, SPACE, TAB, Chunk, Scanner, TextSource, whole_lines

_INDEX_VERSION = 1
_HASH, _COLON, _COMMA, _ZERO = b"#:,0"
_QID = int.from_bytes(b"qid:", "little")
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


class LibSVMSource(TextSource):
    format = "LibSVM"

    def __init__(
        self,
        files: Files,
        num_features: int | None,
        dtype: DType = "float32",
        label_dtype: DType | None = None,
        *,
        dense: bool = False,
        zero_based: bool = True,
        multilabel: bool = False,
        skip_damaged: int = 0,
        index: IndexPath | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if zero_based not in (True, False):
            raise ValueError(f"zero_based must be True or False, not {zero_based!r}; a guess could differ by split")
        if dense or num_features is not None:
            num_features = whole_number(num_features, "num_features", 1)
        self._num_features, self._dense, self._multilabel = num_features, dense, multilabel
        self._first_index = 0 if zero_based else 1
        self._value = Feature(dtype, (num_features if dense else None,))
        self._label_dtype = Feature(label_dtype).dtype if label_dtype else None
        if self._value.is_text or self._label_dtype in ("str", "bytes"):
            raise TypeError(f"dtype and label_dtype must be numeric, not {dtype!r} and {label_dtype!r}")
        super().__init__(find_files(files, storage_options=storage_options))
        self.skipping(skip_damaged).indexed_at(index, storage_options)

    @property
    def scanner_key(self) -> Any:
        return "libsvm", _INDEX_VERSION, self._multilabel

    def scanner(self) -> Scanner:
        return _LibSVMScanner(self._multilabel)

    @lazy
    def features(self) -> dict[str, Feature]:
        summaries = self.summaries
        for first, summary in zip(self.index.firsts.tolist(), summaries):
            for index, record in summary["extremes"]:
                if cause := self._outside(index):
                    raise SchemaError(cause, self.place(first + record), "indices")
        fractions = "float64" if self._value.dtype == "float64" else "float32"
        label = self._label_dtype or (fractions if any(summary["fractions"] for summary in summaries) else "int64")
        features = {"label": Feature(label, (None,) if self._multilabel else ())}
        if queries := sum(summary["queries"] for summary in summaries):
            features["qid"] = inferred(Feature("int64", optional=queries < len(self)))
        if not self._dense:
            features["indices"] = Feature("int64", (None,))
        return {**features, "values": self._value}

    def _outside(self, index: int) -> str | None:
        if index < self._first_index:
            return "has the index 0, but zero_based=False says that indices start at 1"
        if self._num_features is None or index - self._first_index < self._num_features:
            return None
        hint = "; if indices start at 1, pass zero_based=False" if index == self._num_features else ""
        return f"has the index {index}, which is beyond num_features={self._num_features}{hint}"

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        features, rows = self.features, _parse(self.index.gather(ids), self._multilabel)
        labels = rows.labels.typed(features["label"].numpy_dtype)
        columns = {"label": Column(labels, (rows.labels.bounds,) if self._multilabel else ())}
        if "qid" in features:
            present, queries = np.diff(rows.queries.bounds) > 0, features["qid"].filler.repeat(len(ids))
            queries[present] = rows.queries.typed(_INT64)
            columns["qid"] = Column(queries, present=present if features["qid"].optional else None)
        indices, bounds = rows.indices - self._first_index, rows.values.bounds
        values = rows.values.typed(self._value.numpy_dtype)
        if not rows.is_sorted:
            indices, values, bounds = _coalesced(indices, values, bounds)
        if self._dense:
            matrix = np.zeros((len(ids), self._value.unit), values.dtype)
            matrix[np.arange(len(ids)).repeat(np.diff(bounds)), indices] = values
            columns["values"] = Column(matrix)
        else:
            columns.update(indices=Column(indices, (bounds,)), values=Column(values, (bounds.copy(),)))
        return {name: columns[name] for name in names}


class _LibSVMScanner(Scanner):
    """Parses every line, so that a fault shows before training starts."""

    def __init__(self, multilabel: bool) -> None:
        self._multilabel, self._fractions = multilabel, False
        self._count = self._queries = 0
        self._extremes: list[tuple[int, int]] = []

    def find(self, chunk: Chunk) -> tuple[np.ndarray, int]:
        starts, used = whole_lines(chunk)
        return starts[: _keep_records(chunk.buffer, used, starts)], used

    def inspect(self, records: Blobs, base: int) -> None:
        rows = _parse(records, self._multilabel)
        for part in rows.labels, rows.values:
            part.typed(_FLOAT64)
        self._queries += len(rows.queries.typed(_INT64))
        self._fractions |= bool((rows.labels.numbers.kinds & FLOAT).any())
        if len(rows.indices):
            for at in (rows.indices.argmin(), rows.indices.argmax()):
                self._extremes.append((int(rows.indices[at]), self._count + int(owner(rows.values.bounds, at))))
            self._extremes = [choose(self._extremes, key=lambda pair: pair[0]) for choose in (min, max)]
        self._count += len(records)

    def summary(self) -> Any:
        return {"fractions": self._fractions, "queries": self._queries, "extremes": self._extremes}


class _Part(NamedTuple):
    """One feature's numbers in some lines, and the offset of each line among them."""

    name: str
    numbers: Numbers
    bounds: np.ndarray

    def typed(self, dtype: np.dtype) -> np.ndarray:
        try:
            return self.numbers.values(dtype)
        except RowError as error:
            hint = ""
            if b"," in bytes(self.numbers.fields.view(error.row)):
                hint = "; write decimals with a point, not a comma, and put spaces between pairs"
                hint += ", or pass multilabel=True for lists of labels" if self.name == "label" else ""
            raise RowError(owner(self.bounds, error.row), error.cause + hint, self.name) from None


class _Lines(NamedTuple):
    labels: _Part
    queries: _Part
    values: _Part
    indices: np.ndarray
    is_sorted: bool


def _parse(records: Blobs, multilabel: bool) -> _Lines:
    """The first line of each record. Raises `RowError`."""
    count, text = len(records), records.buffer[records.starts[0] : records.stops[-1]] if len(records) else b""
    pairs = np.count_nonzero(text == _COLON)
    labels = count + (np.count_nonzero(text == _COMMA) if multilabel else 0)
    # The fields of labels, queries and values each have their own stretch of `starts` and `stops`.
    bounds = np.empty((3, count + 1), np.int64)
    bounds[:, 0] = 0, labels, labels + count
    starts, stops, indices = np.empty((3, labels + count + pairs), np.int64)
    row, at, is_sorted = _split(
        records.buffer, records.starts, records.stops, multilabel, bounds.reshape(-1), starts, stops, indices
    )
    if row >= 0:
        word = excerpt(Blobs.of(bytes(records.buffer[at : min(at + 60, records.stops[row])]).split() or [b""]), 0)
        cause = f"has {word} where index:value is expected; a line is a label and then such pairs, between spaces"
        raise RowError(row, cause, kind=CorruptRecordError)
    fields = Blobs(records.buffer, starts, stops)
    parts = [
        _Part(name, parse_numbers(fields[edges[0] : edges[-1]]), edges - edges[0])
        for name, edges in zip(("label", "qid", "values"), bounds)
    ]
    return _Lines(parts[0], parts[1], parts[2], indices[bounds[2, 0] : bounds[2, -1]], is_sorted)


def _coalesced(indices: np.ndarray, values: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row sorted by index, with the values of a repeated index added up."""
    count, span = len(bounds) - 1, int(indices.max()) + 1
    rows = np.arange(count).repeat(np.diff(bounds))
    order = (rows * span + indices).argsort() if count * span < 1 << 63 else np.lexsort((indices, rows))
    indices, values = indices[order], values[order]
    firsts = np.flatnonzero(np.append(True, (indices[1:] != indices[:-1]) | (rows[1:] != rows[:-1])))
    if len(firsts) == len(indices):
        return indices, values, bounds
    wide = np.result_type(values.dtype, np.float64) if values.dtype.kind in "fc" else object
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(values.astype(wide), firsts)
    if wide is object:
        sums = np.array(sums.tolist(), np.longdouble) if abs(sums).max() >= 1 << 63 else sums.astype(np.int64)
    values, changed = cast(sums, values.dtype)
    if changed >= 0:
        raise RowError(rows[firsts[changed]], f"repeats an index, and {values.dtype} cannot hold the sum", "values")
    return indices[firsts], values, offsets_of(np.bincount(rows[firsts], minlength=count))


@helper
def _skip_blanks(buffer: U8, at: int, end: int) -> int:
    while at < end and (load8(buffer, at) == SPACE or load8(buffer, at) == TAB or load8(buffer, at) == CR):
        at += 1
    return at


@kernel
def _keep_records(buffer: U8, end: int, starts: I64Out) -> int:
    """Move the lines that are neither blank nor comments to the front, and count them."""
    count = 0
    for start in starts:
        at = _skip_blanks(buffer, start, end)
        if at < end and load8(buffer, at) != LF and load8(buffer, at) != _HASH:
            starts[count] = start
            count += 1
    return count


@kernel
def _split(
    buffer: U8, firsts: I64, ends: I64, multilabel: bool, bounds: I64Out, starts: I64Out, stops: I64Out, indices: I64Out
) -> tuple[int, int, bool]:
    """The row and offset of the first malformed pair (or -1), and whether all rows' indices ascend."""
    size, is_sorted = len(firsts) + 1, True
    label, query, value = bounds[0], bounds[size], bounds[2 * size]
    for row in range(len(firsts)):
        end = find_any(buffer, firsts[row], ends[row], LF, _HASH, _HASH)
        at = _skip_blanks(buffer, firsts[row], end)
        stop = find_any(buffer, at, end, SPACE, TAB, CR)
        if not multilabel or find_any(buffer, at, stop, _COLON, _COLON, _COLON) == stop:  # A list may be empty.
            while at <= stop:
                starts[label] = at
                stops[label] = find_any(buffer, at, stop, _COMMA, _COMMA, _COMMA) if multilabel else stop
                at, label = stops[label] + 1, label + 1
            at = _skip_blanks(buffer, stop, end)
        if at + 4 <= end and load32(buffer, at) == _QID:
            starts[query], stops[query] = at + 4, find_any(buffer, at, end, SPACE, TAB, CR)
            at, query = _skip_blanks(buffer, stops[query], end), query + 1
        previous = -1
        while at < end:
            stop, colon, index = find_any(buffer, at, end, SPACE, TAB, CR), at, 0
            while colon < min(stop, at + 18) and 0 <= load8(buffer, colon) - _ZERO <= 9:
                index, colon = 10 * index + load8(buffer, colon) - _ZERO, colon + 1
            if colon == at or colon == stop or load8(buffer, colon) != _COLON:
                return row, at, False
            indices[value], starts[value], stops[value] = index, colon + 1, stop
            is_sorted &= index > previous
            at, previous, value = _skip_blanks(buffer, stop, end), index, value + 1
        bounds[row + 1], bounds[size + row + 1], bounds[2 * size + row + 1] = label, query, value
    return -1, 0, is_sorted
