"""Records that wait to be encoded together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._native.memory import SLACK
from ...columns.blobs import Blobs
from ...columns.column import Column
from ...columns.values import advice_on_record
from ...errors import RowError
from .encode import PAYLOAD, Cells, encode_columns, encode_rows
from .framing import MAX_PAYLOAD
from .reduce import MISFITS, SCALARS, reduce, reduce_column

_BLOCK_BYTES = 2 << 20
_RECORD_OVERHEAD = 256
_UNKNOWN = None, 0, None, None


class RecordBuffer:
    """Sees that a feature has one type in all records. A `RowError` has the record's number among those that wait."""

    def __init__(self) -> None:
        self._types: dict[str, str] = {}
        self._clear()

    def _clear(self) -> None:
        self.is_full, self._size = False, 0
        # A key stands for a name and a form. The lists are flat, or the garbage collector would be kept busy.
        self._keys: dict[tuple[str, int], int] = {("", PAYLOAD): 0}
        self._cell_keys: list[int] = []
        self._parts: list[bytes] = []
        self._bounds = [0]
        self._last: dict[str, tuple[Any, int, Any, Any]] = {}
        """By name: the last value's class if it is among `SCALARS`, its key, its form or packer, and its type."""

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def add(self, record: Any) -> None:
        """Add a dict, bytes or a protobuf message, or raise and add nothing."""
        parts, keys, size = self._parts, self._cell_keys, self._size + _RECORD_OVERHEAD
        if type(record) is not dict and (type(record) is bytes or not isinstance(record, Mapping)):
            parts.append(data := record if type(record) is bytes else _payload(record))
            keys.append(0)
            size += len(data)
        else:
            last, types, name, value = self._last, len(self._types), None, None
            try:
                for name, value in record.items():
                    kind, key, how, known = last.get(name, _UNKNOWN)
                    if type(value) is kind:
                        data = how(value)
                    else:
                        form, data, found = reduce(value)
                        if form != how or found != known:
                            key = self._learn(name, type(value), form, found)
                    parts.append(data)
                    keys.append(key)
                    size += len(data) + 32
            except BaseException as error:
                self._go_back(len(self), types)
                if isinstance(error, (ValueError, *MISFITS)):
                    raise RowError(len(self), _cause(value, error), name) from None
                raise
        self._bounds.append(len(parts))
        self._size, self.is_full = size, size > _BLOCK_BYTES

    def add_all(self, records: Any) -> int:
        """Add all the records and count them, or raise and add none."""
        before, types = len(self), len(self._types)
        try:
            for record in records:
                self.add(record)
        except BaseException:
            self._go_back(before, types)
            raise
        return len(self) - before

    def encode_columns(self, columns: Mapping[str, Any]) -> Blobs | None:
        """The payloads of equally long columns, at once, or None if they have to be added as records."""
        reduced = {}
        for name, column in columns.items():
            found = reduce_column(column)
            if not (found and _is_name(name) and self._types.get(name, found[1]) == found[1]):
                return None
            reduced[name] = found
        self._types.update({name: kind for name, (_, kind) in reduced.items()})
        return encode_columns({name: cells for name, (cells, _) in reduced.items()})

    def learn_types(self, types: Mapping[str, str]) -> None:
        """Those of records that were encoded elsewhere."""
        for name, found in types.items():
            self._learn_type(name, found)

    def take(self) -> Iterator[Blobs]:
        """The payloads of the records that wait, a block at a time."""
        names, forms = zip(*self._keys)
        keys, parts, bounds = np.array(self._cell_keys, np.int64), self._parts, np.array(self._bounds, np.int64)
        step = len(self) // max(self._size // _BLOCK_BYTES, 1) or 1
        self._clear()
        for first in range(0, len(bounds) - 1, step):
            edges = bounds[first : first + step + 1]
            own = slice(edges[0], edges[-1])
            cells = Cells.of(np.take(forms, keys[own]), parts[own])
            yield encode_rows(names, keys[own], cells, edges - edges[0])

    def _learn(self, name: str, kind: type, form: int, found: str | None) -> int:
        """Check a value that is unlike the last of its name, and give its key."""
        if not _is_name(name):
            raise RowError(len(self), f"feature names must be str that UTF-8 can spell, not {name!r}")
        self._learn_type(name, found)
        key = self._keys.setdefault((name, form), len(self._keys))
        self._last[name] = (kind, key, SCALARS[kind], found) if kind in SCALARS else (None, key, form, found)
        return key

    def _learn_type(self, name: str, found: str | None) -> None:
        if found and (known := self._types.setdefault(name, found)) != found:
            cause = f"is {found} here but {known} in earlier records, and no reader could give it one type"
            raise RowError(len(self), cause, name)

    def _go_back(self, records: int, types: int) -> None:
        del self._bounds[records + 1 :], self._parts[self._bounds[-1] :], self._cell_keys[self._bounds[-1] :]
        self._types = dict(itertools.islice(self._types.items(), types))
        self._last.clear()


def encode_block(given: Mapping[str, Any] | list[Any]) -> tuple[list[Blobs], dict[str, str]]:
    """The payloads of some columns or records, in no more memory than they need, and the type of each feature."""
    rows = RecordBuffer()
    if isinstance(given, Mapping) and given and (whole := rows.encode_columns(given)):
        blocks = [whole]
    else:
        if isinstance(given, Mapping):
            lists = (column.rows() if isinstance(column, Column) else column for column in given.values())
            given = [dict(zip(given, row)) for row in zip(*lists)]
        rows.add_all(given)
        blocks = list(rows.take())
    for row in np.flatnonzero(np.concatenate([[], *(b.stops - b.starts for b in blocks)]) > MAX_PAYLOAD)[:1]:
        raise RowError(row, f"the record has more than the {MAX_PAYLOAD} bytes that are allowed")
    return [Blobs(block.buffer[: block.stops[-1] + SLACK], block.starts, block.stops) for block in blocks], rows._types


def _payload(record: Any) -> bytes:
    if isinstance(record, bytes | bytearray | memoryview):
        return bytes(record)
    if hasattr(record, "SerializeToString"):
        return record.SerializeToString()
    advice = advice_on_record(record, "write_batch")
    raise TypeError(f"a record must be a dict, bytes or a protobuf message, not {type(record).__name__}{advice}")


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and (name.isascii() or name.encode(errors="replace").decode() == name)


def _cause(value: Any, error: BaseException) -> str:
    """A packer's own message would not say what to do."""
    try:
        reduce(value)
    except ValueError as explained:
        return str(explained)
    return str(error)
