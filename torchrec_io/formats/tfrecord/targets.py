"""The arrays that the values of a block of Examples go to, and the table that tells the kernels of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...columns.blobs import blank_bytes
from ...columns.column import Column, Columns
from ...columns.memory import allocator
from ...columns.padding import fill_of
from ...columns.placed import Placed, upcoming
from ...features import Feature
from ...storage.gather import View
from .fill import (
    FIELDS,
    FIXED,
    FLAT,
    LAYOUT,
    OBJECTS,
    PADDED,
    fill,
    measure,
)
from .fixed import read_fixed
from .locate import (
    BYTES,
    FLAGS,
    FLOAT,
    IN_CONTEXT,
    IN_LISTS,
    INT64,
    MAX_COUNT,
    MAX_WIDTH,
    MIN_COUNT,
    MIN_WIDTH,
    PRESENT,
    Keys,
    outputs_for,
)

LARGE = 2048
"""Smaller records are copied together sooner than they are visited twice in their maps."""
_SCRATCH = 192 << 10
_SMALL_ARRAY = 64 << 10  # Those of many batches are made as one, which a batch that is kept then holds on to.
_LONGEST_BYTES = 32 << 20  # `Blobs` asks for huge pages from here on.


class Form(NamedTuple):
    """How values that are stored as `kind` can be copied into their final place. A step has `size` bytes."""

    layout: int
    kind: int
    size: int
    feature: Feature

    @property
    def is_fixed(self) -> bool:
        return self.layout == FIXED


def direct_form(feature: Feature) -> Form | None:
    if feature.optional or isinstance(feature.shape, str) or None in feature.shape[1:] or not feature.unit:
        return None
    if feature.dtype == "bytes":
        return None if feature.shape or feature.encoding else Form(OBJECTS, BYTES, 1, feature)
    if feature.encoding == "raw" and feature.dtype not in ("bool", "bfloat16", "str"):
        kind = BYTES
    elif not feature.encoding and feature.dtype in ("float32", "int64"):
        kind = FLOAT if feature.dtype == "float32" else INT64
    else:
        return None
    return Form(FIXED if feature.is_fixed else PADDED, kind, feature.unit * feature.numpy_dtype.itemsize, feature)


class Targets:
    """Where the values of each query are to go. Queries are added in order, and the caller keeps their columns."""

    def __init__(self, count: int, spans: np.ndarray) -> None:
        self._count, self._bytes, self.has_ranges = count, 1, False
        hint = upcoming.get()
        self._batching = hint if hint and hint.edges[-1] == self._count > 0 else None
        self._edges = self._batching.edges if self._batching else np.array([0, self._count])
        self._rows = [stop - first for first, stop in itertools.pairwise(self._edges.tolist())]
        self._spans, self._queries, self._empty = spans.reshape(-1), spans.shape[1], allocator.get()
        self._table, self._arrays, self._held = list[int](), list[np.ndarray](), list[np.ndarray]()

    def add_flat(self, kind: int, size: int, values: np.ndarray, floats: np.ndarray, *offsets: np.ndarray) -> None:
        """Bytes values are not copied: `values` takes all their starts and then all their stops."""
        steps = (id(offsets[1]), len(offsets[1]) - 1) if offsets[1:] else (0, 0)
        self._table += FLAT, kind, size, id(values), id(floats), id(offsets[0]), *steps, 0, 0, 0, 0, 0
        self.has_ranges |= values.ndim > 1 and size > 0

    def add_direct(self, query: int, total: list[int], form: Form, name: str) -> Column | None:
        """The final column, unless the records are not all stored as `form` expects."""
        layout, kind, _, feature = form
        each = 1 if kind == BYTES else feature.unit
        is_even = total[PRESENT] == self._count and total[MIN_COUNT] == total[MAX_COUNT] == each
        if total[FLAGS] == IN_CONTEXT | kind:
            fits = is_even or (layout == PADDED and kind != BYTES)
        else:
            fits = layout == PADDED and kind != BYTES and total[FLAGS] == IN_LISTS | kind
            fits = fits and total[MIN_WIDTH] == total[MAX_WIDTH] == each
        if not fits:
            return None
        if layout != FIXED:
            return self._add_padded(query, form, name) if layout == PADDED else self._add_objects(query)
        return self.add_fixed(form, name)

    def add_fixed(self, form: Form, name: str) -> Column:
        _, kind, size, feature = form
        empty, shape, dtype = self._empty, feature.shape, feature.numpy_dtype
        batching = self._batching if size * self._rows[0] > _SMALL_ARRAY else None
        self._table += FIXED, kind, size, len(self._arrays), 0, 0, 0, 0, 0, 0, not batching, 0, 0
        self._bytes += size * self._count
        if not batching:
            self._arrays.append(values := empty((self._count, *shape), dtype))
            return Column(values)
        self._arrays += (arrays := [empty((rows, *shape), dtype) for rows in self._rows])
        batching.last = arrays[-1]
        return Placed.of(arrays, batching, name)

    def _add_padded(self, query: int, form: Form, name: str) -> Column | None:
        _, kind, size, feature = form
        dtype, batching = feature.numpy_dtype, self._batching
        if not batching or batching.padding.layout != "padded" or feature.default is not None or dtype.itemsize > 8:
            return None
        padding, limit = batching.padding, batching.padding.limit_for(name)
        lengths, offsets, widths, most = self._measure(query, kind, size if kind == BYTES else feature.unit)
        if not 0 <= most <= (math.inf if limit is None else limit):
            return None
        try:
            fill = fill_of(padding, name, dtype)
        except ValueError:  # The feature may never be padded, or by another name.
            return None
        word = 0 if fill is None else int(fill.repeat(8 // dtype.itemsize).view(np.int64)[0])
        if limit is not None or padding.multiple_of > 1:
            widths = np.asarray(padding.width(name, widths), np.int64)
        empty, inner = self._empty, feature.shape[1:]
        arrays = [empty((rows, width, *inner), dtype) for rows, width in zip(self._rows, widths.tolist())]
        left = padding.side == "left"
        self._table += PADDED, kind, size, len(self._arrays), 0, id(lengths), id(widths), 0, word, left, 0, 0, 0
        self._arrays += arrays
        self._held.append(widths)
        batching.last = arrays[-1]
        self._bytes += size * self._count * most if limit is None else len(arrays) * arrays[0].nbytes
        return Placed.of(arrays, batching, name, lengths, offsets)

    def _add_objects(self, query: int) -> Column | None:
        sizes, _, _, most = self._measure(query, BYTES, 1)
        if not 0 <= most < _LONGEST_BYTES:
            return None
        values, contents = blank_bytes(sizes)
        self._table += OBJECTS, BYTES, 1, id(contents), 0, id(sizes), 0, 0, 0, 0, 0, 0, 0
        self._held += contents, sizes
        if self._batching and most >= LARGE:
            self._batching.last = values[-1]
        return Column(values)

    def _measure(self, query: int, kind: int, unit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        found = (
            np.empty(self._count, np.int64),
            np.empty(self._count + 1, np.int64),
            np.empty(len(self._rows), np.int64),
        )
        return *found, measure(self._spans, query, self._queries, kind == BYTES, unit, self._edges, *found)

    def fill(self, base: int, size: int, starts: np.ndarray, stops: np.ndarray, seals: np.ndarray) -> tuple[int, int]:
        """Copy from the buffer at `base`, and check any payloads that have `seals`. Returns what `fill` does."""
        listed = self._listed(len(seals) > 0 or size < LARGE * self._count)
        return fill(base, size, self._spans, self._edges, *listed, starts, stops, seals)

    def _listed(self, may_be_direct: bool) -> tuple[np.ndarray, np.ndarray]:
        if self._batching and may_be_direct and FLAT not in self._table[LAYOUT::FIELDS]:
            self._batching.placed = self._bytes
        return np.array(self._table, np.int64), np.fromiter(map(id, self._arrays), np.int64, len(self._arrays))

    @classmethod
    def read_fixed(cls, view: View, keys: Keys, forms: Mapping[str, Form]) -> Columns | None:
        """Features of fixed shapes, whose arrays can be made before any record is seen. None for any misfit."""
        targets = cls(len(view.starts), np.empty((0, len(forms)), np.int64))
        columns = {name: targets.add_fixed(form, name) for name, form in forms.items()}
        spans, totals, status, table = outputs_for(min(len(view.starts), _SCRATCH // 16 // len(forms) + 1), keys)
        records, wanted = (view.addresses, view.starts, view.stops), (keys.text, keys.bounds, keys.query_of)
        work = np.empty(_SCRATCH, np.uint8), spans, totals, status, table
        listed = targets._listed(True)
        return columns if read_fixed(*records, *wanted, *work, targets._edges, *listed) else None
