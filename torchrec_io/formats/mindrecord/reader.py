"""`FileReader`."""

from __future__ import annotations

import collections
import errno
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..._support.arguments import whole_number
from ...columns.column import owner
from ...errors import CorruptRecordError, Place, SchemaError, unknown_feature
from ...features import Request, as_names
from ...storage.paths import Files
from .database import find_rows
from .schema import schema_as_json
from .shards import find_shards
from .source import MindRecordSource

_BLOCK_BYTES, _BLOCK_ROWS = 1 << 20, 1024


class FileReader:
    """Yields each row of a set once, in the order stored, with the arguments of MindSpore's class of this name.

    Scalars are Python values, and arrays have their declared type and shape.

    Args:
        file_name: one shard's path, for its whole set, or a list of paths, for those shards alone.
        num_consumer: accepted for MindSpore's sake; it changes nothing.
        columns: the fields to read, or None for all.

    >>> _ = rio.convert.to_mindrecord(ds, "train.mindrecord")
    >>> with rio.mindrecord.FileReader("train.mindrecord") as reader:
    ...     reader.len(), reader.schema()["label"], next(reader.get_next())
    (6, {'type': 'int64'}, {'ids': array([1]), 'label': 0})
    >>> [row["ids"] for row in rio.mindrecord.FileReader("train.mindrecord").find("label", 4)]
    [array([1, 2])]
    """

    def __init__(self, file_name: Files, num_consumer: int = 4, columns: Iterable[str] | None = None) -> None:
        whole_number(num_consumer, "num_consumer", 1)
        shards = find_shards(file_name)
        for shard in shards:
            if not os.path.isfile(f"{shard.file.path}.db"):
                cause = "the shard's index is missing or not local; MindRecordDataset reads sets without it"
                raise FileNotFoundError(errno.ENOENT, cause, f"{shard.file.path}.db")
        self._schema = shards[0].header.schema
        self._names = list(dict.fromkeys(as_names(columns or self._schema)))
        for name in self._names:
            if name not in self._schema:
                raise unknown_feature(str(name), self._schema, Place(shards[0].file.path))
        request = Request({name: field.as_stored for name, field in self._schema.items()}, rest=False)
        self._source = MindRecordSource(shards, request, declared=True)
        self._step = int(min(max(_BLOCK_BYTES / self._source.layout.record_size, 1), _BLOCK_ROWS))
        self._next, self._ready = 0, collections.deque[dict[str, Any]]()

    def __enter__(self) -> FileReader:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def get_next(self) -> Iterator[dict[str, Any]]:
        """The rows that have not been yielded yet, shard by shard."""
        ready = self._ready
        while ready or self._next < self.len():
            if not ready:
                ready.extend(self._rows(np.arange(self._next, min(self._next + self._step, self.len()))))
                self._next += len(ready)
            yield ready.popleft()

    def find(self, field: str, value: str | float | np.generic) -> Iterator[dict[str, Any]]:
        """The rows in which an index field equals `value`, looked up in the `.db` files. `get_next` is not moved."""
        source = self._source
        for file, header in source.shards:
            if field not in header.index_fields:
                raise SchemaError(f"is not among the index fields {list(header.index_fields)}", Place(file.path), field)
        value = value.item() if isinstance(value, np.generic) else value
        is_text = self._schema[field].type == "string"
        if not isinstance(value, str if is_text else int | float):
            raise TypeError(f"the field {field!r} is {self._schema[field].type}, so it cannot equal {value!r}")
        firsts = source.layout.firsts.tolist()
        found = [first + row for first, shard in zip(firsts, source.shards) for row in find_rows(shard, field, value)]
        return self._found(np.array(found, np.int64), field, value)

    def _found(self, ids: np.ndarray, field: str, value: object) -> Iterator[dict[str, Any]]:
        for start in range(0, len(ids), self._step):
            block = ids[start : start + self._step]
            for record, held in zip(block, self._source.read(block, [field])[field].values.tolist()):
                if held != value:
                    path = self._source.files[owner(self._source.layout.firsts, record)].path
                    raise CorruptRecordError("the index disagrees with its data file", Place(f"{path}.db"), field)
            yield from self._rows(block)

    def _rows(self, ids: np.ndarray) -> list[dict[str, Any]]:
        columns = self._source.read(ids, self._names)
        lists = [
            column.rows() if self._schema[name].shape else column.values.tolist() for name, column in columns.items()
        ]
        return [dict(zip(self._names, row)) for row in zip(*lists)]

    def len(self) -> int:
        """The rows in all."""
        return self._source.layout.count

    def schema(self) -> dict[str, dict[str, str | list[int]]]:
        """Every field, as `FileWriter.add_schema` takes them."""
        return schema_as_json(self._schema)

    def close(self) -> None:
        """End the pass. No file is held open between rows."""
        self._next = self.len()
        self._ready.clear()
