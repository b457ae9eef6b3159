"""From a block of Examples to columns: locate, fill and conform."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from ..._native.crc import HAS_INSTRUCTION
from ..._native.memory import address_of
from ...columns.blobs import Blobs
from ...columns.column import Column, Columns
from ...columns.conform import conform
from ...columns.placed import Placed
from ...errors import RowError, nearest
from ...features import Feature
from ...storage.gather import View
from ...storage.index import Index
from .framing import FOOTER, HEADER
from .locate import (
    ALL_MEMORY,
    ANY_KIND,
    BYTES,
    FLAGS,
    FLOAT,
    IN_CONTEXT,
    IN_LISTS,
    INT64,
    KINDS,
    STEPS,
    VALUES,
    Keys,
    Located,
    copy_and_locate,
    keys_in,
    locate,
    locate_in_maps,
)
from .targets import LARGE, Form, Targets, direct_form

_NUMBERS: dict[int, np.dtype] = {FLOAT: np.dtype(np.float32), INT64: np.dtype(np.int64)}
_NONE = np.empty(0, np.int64)


class Decoder:
    """Decodes some features of Examples, and nothing else."""

    def __init__(self, features: Mapping[str, Feature], names: Sequence[str]) -> None:
        self._names = list(names)
        shapes = [features[name].shape for name in names if isinstance(features[name].shape, str)]
        self._queries = {name: query for query, name in enumerate(dict.fromkeys([*shapes, *names]))}
        self._features = [features.get(name) or Feature("int64", (None,)) for name in self._queries]
        self._keys = Keys.for_names(list(self._queries))
        self._shape_names = set(shapes)
        self._forms = list(map(direct_form, self._features))
        fixed = {name: form for name, form in zip(self._queries, self._forms) if form and form.is_fixed}
        self._fixed = fixed if len(fixed) == len(self._forms) else {}
        self._uses_maps = HAS_INSTRUCTION
        self._skips_copy = all(
            form or not (feature.is_text or feature.encoding) for form, feature in zip(self._forms, self._features)
        )

    def __call__(self, payloads: Blobs) -> Columns:
        """Raises `RowError`."""
        return self._decode(locate(payloads, self._keys), payloads)

    def _decode(self, located: Located, payloads: Blobs) -> Columns:
        for forms in (self._forms, [None] * len(self._forms)):  # `conform` tells what is wrong, or fills in a default.
            targets, parsed, floats = self._lay_out(located, forms)
            row, query = targets.fill(
                address_of(located.buffer), len(located.buffer), payloads.starts, payloads.stops, _NONE
            )
            if row < 0:
                return self._finish(parsed, floats, located, payloads)
        raise RowError(row, "holds an integer of more than ten bytes", list(self._queries)[query])

    def from_maps(self, index: Index, ids: np.ndarray) -> Columns | None:
        """The same in fewer calls, for records of mapped files. None if any is not mapped, unusual or damaged."""
        is_likely = self._uses_maps and len(ids) and index.reader.has_maps
        if not is_likely or not (view := index.reader.view(*index.ranges(ids), HEADER, FOOTER)):
            return None
        if self._skips_copy and view.size >= LARGE * len(ids):
            if columns := self._in_place(view):
                return columns if view.is_sound() else None
            self._skips_copy = False  # Other records are likely to be as unusual.
        elif fixed := self._fixed:
            if columns := Targets.read_fixed(view, self._keys, fixed):
                return columns if view.is_sound() else None
            self._fixed = {}
        if not (located := copy_and_locate(view, self._keys)):
            self._uses_maps = False
            return None
        return self._decode(located, Blobs(located.buffer, view.starts, view.stops)) if view.is_sound() else None

    def _in_place(self, view: View) -> Columns | None:
        """Each payload is checked after it is decoded, against the CRC that it had before.

        So a file that is written to meanwhile cannot give a mix of old and new.
        """
        if located := locate_in_maps(view, self._keys, seals := np.empty(len(view.ends), np.int64)):
            with contextlib.suppress(RowError):
                targets, parsed, floats = self._lay_out(located, self._forms)
                if not targets.has_ranges and targets.fill(0, ALL_MEMORY, view.addresses, view.ends, seals)[0] < 0:
                    return self._finish(parsed, floats, located, None)
        return None

    def _lay_out(
        self, located: Located, forms: Sequence[Form | None]
    ) -> tuple[Targets, list[Column], dict[int, np.ndarray]]:
        """A column for each query, yet to be filled, and the floats of those that have integers too."""
        count, parsed, floats = len(located.spans), list[Column](), dict[int, np.ndarray]()
        targets = Targets(count, located.spans)
        for (name, query), total, form in zip(self._queries.items(), located.totals.tolist(), forms):
            if form and (column := targets.add_direct(query, total, form, name)) is not None:
                parsed.append(column)
                continue
            flags, size, feature = total[FLAGS], total[VALUES], self._features[query]
            kind = flags & ANY_KIND
            if kind & (kind - 1) or (kind == FLOAT and feature.numpy_dtype.kind in "biu"):
                kind = self._one_kind(located, query)
            if kind == FLOAT | INT64:
                values, floats[query] = np.zeros(size, np.int64), np.zeros(size, np.float32)
            else:
                values = np.empty(size, _NUMBERS[kind]) if kind in _NUMBERS else np.empty((2, size), np.int64)
            # A feature that is a list in some records only has one step in the others.
            steps = total[STEPS] + (count if flags & IN_CONTEXT else 0)
            offsets = [np.empty(count + 1, np.int64), *([np.empty(steps + 1, np.int64)] if flags & IN_LISTS else ())]
            targets.add_flat(kind, size, values, floats.get(query, values), *offsets)
            parsed.append(Column(values if values.ndim == 1 else Blobs(located.buffer, *values), tuple(offsets)))
        return targets, parsed, floats

    def _finish(
        self, parsed: list[Column], floats: dict[int, np.ndarray], located: Located, payloads: Blobs | None
    ) -> Columns:
        for query, others in floats.items():
            _merge(parsed[query], others, self._features[query], list(self._queries)[query])
        columns: Columns = {}
        for (name, query), column in zip(self._queries.items(), parsed):
            is_done = not column.offsets or isinstance(column, Placed)
            columns[name] = column if is_done else self._conform(name, query, column, columns, located, payloads)
        return {name: columns[name] for name in self._names} if self._shape_names else columns

    def _conform(
        self, name: str, query: int, column: Column, done: Columns, located: Located, payloads: Blobs | None
    ) -> Column:
        feature = self._features[query]
        if len(column.offsets) > 1:
            rows, steps = column.offsets
            is_mixed = located.totals[query, FLAGS] & IN_CONTEXT and (feature.encoding or not feature.is_ragged)
            column.offsets = (steps[rows],) if is_mixed else (rows, steps[: rows[-1] + 1])
        try:
            return conform(column, feature, name, done[feature.shape] if isinstance(feature.shape, str) else None)
        except RowError as error:
            if payloads is None or located.spans[error.row, query, 0]:
                raise
            hint = nearest(name, [key for key, _ in keys_in(payloads.view(error.row), error.row)])
            cause = f"is missing from this record ({hint}); give the Feature a default, or optional=True"
            raise RowError(error.row, cause, name) from None

    def _one_kind(self, located: Located, query: int) -> int:
        """Raise for the first record with values of an unwanted kind. Empty lists of any kind do no harm."""
        feature, spans = self._features[query], located.spans[:, query]
        kinds = np.where(spans[:, 1] & 0xFFFFFFFF, spans[:, 0] & ANY_KIND, 0)
        numbers = INT64 if feature.numpy_dtype.kind in "biu" else INT64 | FLOAT
        wanted = BYTES if feature.is_text or feature.encoding else numbers
        used = int(np.bitwise_or.reduce(kinds))
        if not used & ~wanted or (not used & (used - 1) and not (used == FLOAT and wanted == INT64)):
            return used
        row = int((kinds & ~wanted != 0).argmax())
        found = " and ".join(name for kind, name in KINDS.items() if kind & kinds[row])
        raise RowError(row, f"holds {found}, but {feature.dtype} is expected", list(self._queries)[query])


def _merge(integers: Column, floats: np.ndarray, feature: Feature, name: str) -> None:
    """Each array is 0 where the other has a value. The integers are cast alone, so that none changes unnoticed."""
    rows, *steps = integers.offsets
    flat = Column(integers.values, (steps[0][rows] if steps else rows,))
    exact = conform(flat, Feature(feature.dtype, (None,)), name).values
    integers.values = np.where(integers.values != 0, exact, floats)
