"""The SQLite index beside each shard. MindSpore needs it; we use it only to look rows up by value."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ...columns.blobs import Blobs
from ...errors import CorruptRecordError, Place, RowError
from .decode import RawDecoder
from .index import Pages
from .schema import Schema
from .shards import Shard

MAX_INDEX_FIELDS = 996

_PLACES = (
    *("ROW_ID", "PAGE_ID_RAW", "PAGE_OFFSET_RAW", "PAGE_OFFSET_RAW_END"),
    *("ROW_GROUP_ID", "PAGE_ID_BLOB", "PAGE_OFFSET_BLOB", "PAGE_OFFSET_BLOB_END"),
)
_SQL_TYPES = {"int32": "INTEGER", "int64": "INTEGER", "float32": "REAL", "float64": "REAL", "string": "TEXT"}
_VALUES_AT_ONCE, _BYTES_AT_ONCE = 1 << 17, 4 << 20


def why_not_indexable(name: Any, schema: Schema, others: Sequence[str]) -> str | None:
    """What keeps a field from being indexed after `others`, if anything does."""
    if not isinstance(name, str) or name not in schema:
        return "it is not in the schema"
    if schema[name].is_blob:
        return "it is bytes or an array"
    if name[0].isdigit() or name.upper() == "INC":
        return "MindSpore cannot query a column of that name"
    if len(others) >= MAX_INDEX_FIELDS:
        return f"there may be at most {MAX_INDEX_FIELDS} index fields"
    return "it is indexed already (case does not count)" if name.lower() in map(str.lower, others) else None


def indexable(names: Iterable[str], schema: Schema) -> list[str]:
    """Those of these fields that can be indexed together."""
    chosen: list[str] = []
    for name in names:
        if not why_not_indexable(name, schema, chosen):
            chosen.append(name)
    return chosen


def write_database(shard: Shard, path: str) -> None:
    """Make the index from the finished data file, which checks all its lengths too."""
    header = shard.header
    columns = [f"{name} INT NOT NULL" for name in _PLACES]
    for k, name in enumerate(header.index_fields):
        columns += [f"INC_{k} INT", f'"{name}_0" {_SQL_TYPES[header.schema[name].type]}']
    key = ", ".join(["ROW_ID", *(f"INC_{k}" for k in range(len(header.index_fields)))])
    insert = f"INSERT INTO INDEXES VALUES ({', '.join(['?'] * len(_PLACES) + ['0, ?'] * len(header.index_fields))})"
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN")
            database.execute("CREATE TABLE SHARD_NAME (NAME TEXT NOT NULL)")
            database.execute("INSERT INTO SHARD_NAME VALUES (?)", [header.addresses[header.shard]])
            database.execute(f"CREATE TABLE INDEXES ({', '.join(columns)}, PRIMARY KEY ({key}))")
            with shard.file.open() as stream:
                for entries in _entries(shard, stream):
                    database.executemany(insert, entries)
            database.commit()
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
        name = os.path.join(os.path.dirname(path), f"{header.addresses[header.shard]}.db")
        raise OSError(code, f"the index could not be written ({error})", name) from None


def _entries(shard: Shard, stream: BinaryIO) -> Iterator[Iterator[tuple[Any, ...]]]:
    header, pages = shard.header, Pages(shard, stream)
    decoder = RawDecoder(header.schema, header.index_fields)
    for number, group in enumerate(header.groups):
        offsets, first = pages.walk(number), pages.firsts[number]
        origins = header.start_of(group.raw_page), header.start_of(group.blob_page)
        fitting = _BYTES_AT_ONCE * group.rows // max(group.raw_stop - group.raw_start, 1)
        step = max(min(_VALUES_AT_ONCE // (len(_PLACES) + len(header.index_fields)), fitting), 1)
        for start in range(0, group.rows, step):
            part, values = offsets[start : start + step + 1], {}
            if header.index_fields:
                records = pages.records(part[:, 0])
                try:
                    values = {name: _listed(column.values) for name, column in decoder(records).items()}
                except RowError as error:
                    raise error.at(Place(shard.file.path, first + start + error.row)) from None
            raw, blob = (part - origins).T.tolist()
            yield zip(
                itertools.count(first + start),
                *(itertools.repeat(group.raw_page), raw, raw[1:]),
                *(itertools.repeat(number), itertools.repeat(group.blob_page), blob, blob[1:]),
                *(values[name] for name in header.index_fields),
            )


def _listed(values: Any) -> list[Any]:
    return (values.objects(text=True) if isinstance(values, Blobs) else values).tolist()


def find_rows(shard: Shard, field: str, value: Any) -> list[int]:
    """The numbers of the shard's rows whose entry for one of its index fields equals `value`."""
    path = f"{shard.file.path}.db"
    try:
        with contextlib.closing(sqlite3.connect(f"{Path(path).as_uri()}?immutable=1", uri=True)) as database:
            (count,) = database.execute("SELECT COUNT(*) FROM INDEXES").fetchone()
            query = f"SELECT ROW_ID FROM INDEXES WHERE [{field}_0] = ? ORDER BY ROW_ID"
            rows = [row for (row,) in database.execute(query, [value])]
    except sqlite3.DatabaseError as error:
        raise CorruptRecordError(f"the index cannot be read ({error})", Place(path)) from None
    if count != shard.header.rows or not all(type(row) is int and 0 <= row < count for row in rows):
        raise CorruptRecordError(f"the index is not of the {shard.header.rows} rows in its data file", Place(path))
    return rows
