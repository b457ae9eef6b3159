"""`FileWriter`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from ..._support.arguments import whole_number
from ...columns.values import check_yields_records
from ...errors import Place, RowError, SchemaError
from ...features import as_names
from ...storage.writer import Writer
from .database import indexable, why_not_indexable
from .encode import Encoder, Row
from .header import DEFAULT_HEADER, DEFAULT_PAGE, MAX_HEADER, MAX_PAGE, MIN_HEADER, MIN_PAGE, PREFIX, Header
from .names import shard_paths
from .output import SetOutput
from .schema import Field, Schema, parse_schema
from .shards import find_shards

Declared: TypeAlias = Mapping[str, Mapping[str, Any]]

_MAX_DESC = 16 << 20


class FileWriter(Writer):
    """Writes a MindRecord set, with the arguments of MindSpore's class of this name.

    The files appear at `commit`, or at the end of a `with` block that does not raise. Until then, and after a crash,
    an earlier set of that name is as it was. Threads may share a writer. In any other process it raises.

    Args:
        shard_num: with more than 1, the files are `file_name` followed by a number.
        overwrite: replace an earlier set of that name, whatever its count of shards.
        skip_invalid: leave out rows that do not fit the schema, count them in `skipped`, and warn at `commit`.

    Example:
        >>> with rio.mindrecord.FileWriter("train.mindrecord") as writer:
        ...     _ = writer.add_schema({"ids": {"type": "int32", "shape": [-1]}, "label": {"type": "int64"}})
        ...     writer.write_raw_data([{"ids": [5, 3, 9], "label": 1}])
        >>> next(iter(rio.MindRecordDataset("train.mindrecord")))["ids"]
        array([5, 3, 9], dtype=int32)
    """

    def __init__(
        self,
        file_name: str | os.PathLike[str],
        shard_num: int = 1,
        overwrite: bool = False,
        *,
        skip_invalid: bool = False,
    ) -> None:
        if not isinstance(overwrite, bool):
            raise TypeError(f"overwrite must be True or False, not {overwrite!r}")
        self._open(shard_paths(file_name, whole_number(shard_num, "shard_num", 1)), overwrite, skip_invalid)

    def _open(self, paths: list[str], overwrite: bool, skip_invalid: bool) -> None:
        self.paths, self.skipped, self.num_records = paths, 0, 0
        self._output = SetOutput(paths, overwrite)
        super().__init__(paths[0], self._output.files)
        self._skip_invalid, self._first_skipped = skip_invalid, ""
        self._schema: Schema = {}
        self._desc, self._untyped = "", set[str]()
        self._index_fields: list[str] | None = None
        self._header_size, self._page_size, self._page_limit = DEFAULT_HEADER, DEFAULT_PAGE, MAX_PAGE

    @classmethod
    def open_for_append(cls, file_name: str | os.PathLike[str], *, skip_invalid: bool = False) -> FileWriter:
        """A writer that adds rows to the set of any one shard. It works on a copy of the set until `commit`."""
        if not os.path.isfile(os.path.expanduser(file_name)):
            raise FileNotFoundError(f"there is no shard {os.fspath(file_name)!r} to append to")
        shards = find_shards(file_name)
        writer, header = cls.__new__(cls), shards[0].header
        if shards[0].file.name != header.addresses[0]:
            raise ValueError(f"{shards[0].file.path!r} was written as {header.addresses[0]!r}; give it that name again")
        writer._open([shard.file.path for shard in shards], True, skip_invalid)
        writer._schema, writer._index_fields = header.schema, list(header.index_fields)
        writer._encode = Encoder(header.schema, header.packs_integers, finite=header.index_fields)
        writer._output.start_from(shards)
        writer._warn_if_dropped()
        return writer

    def add_schema(
        self, schema: Declared | None = None, desc: str | None = None, *, content: Declared | None = None
    ) -> int:
        """Declare the fields, as `{name: {"type": ..., "shape": [...]}}`. `content` is MindSpore's word for `schema`.

        The old type `"number"` becomes int64 if every value is an integer, and otherwise (or with a shape) float64.
        """
        with self._turn:
            self._check_unstarted("add_schema")
            if self._schema:
                raise ValueError("a set has one schema, and add_schema has been called already")
            if not isinstance(desc, str | None) or len((desc or "").encode()) > _MAX_DESC:
                raise ValueError(f"desc must be a str of at most {_MAX_DESC} bytes, not {desc!r:.80}")
            given, old = content if schema is None else schema, []
            if isinstance(given, Mapping):
                old = [
                    name for name, spec in given.items() if isinstance(spec, Mapping) and spec.get("type") == "number"
                ]
                given = {**given, **{name: {**given[name], "type": "float64"} for name in old}}
            self._schema, self._desc = parse_schema(given), desc or ""
            self._untyped = {name for name in old if not self._schema[name].is_blob}
            return 0

    def add_index(self, index_fields: Iterable[str]) -> None:
        """Choose the scalar fields that rows can be looked up by. Without this call, all that can be are indexed."""
        with self._turn:
            self._check_unstarted("add_index")
            chosen = list(self._index_fields or ())
            for name in as_names(index_fields):
                if reason := why_not_indexable(name, self._schema, chosen):
                    hint = "" if self._schema else "; call add_schema first"
                    raise SchemaError(f"cannot be an index field: {reason}{hint}", Place(self.paths[0]), name)
                chosen.append(name)
            self._index_fields = chosen

    def set_header_size(self, header_size: int) -> None:
        """The bytes to reserve for each header. One that turns out too small is enlarged at `commit`."""
        with self._turn:
            self._check_unstarted("set_header_size")
            self._header_size = _checked_size(header_size, "header_size", MIN_HEADER, MAX_HEADER)

    def set_page_size(self, page_size: int) -> None:
        """The bytes of a page, which a row must fit. Without this call, pages are enlarged as rows need."""
        with self._turn:
            self._check_unstarted("set_page_size")
            self._page_size = self._page_limit = _checked_size(page_size, "page_size", MIN_PAGE, MAX_PAGE)

    def write_raw_data(self, raw_data: Iterable[Mapping[str, Any]], parallel_writer: bool = False) -> None:
        """Write all these rows, or raise and write none. The set reads back in the order written, over all calls.

        Keys that are not in the schema are ignored. `parallel_writer` is accepted and changes nothing.
        """
        self._add(None, raw_data)

    def write_to_shard(self, shard: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """`write_raw_data`, with all the rows going to the end of one shard."""
        if whole_number(shard, "shard") >= len(self.paths):
            raise ValueError(f"shard must be below {len(self.paths)}, not {shard}")
        self._add(shard, rows)

    def commit(self) -> None:
        """Finish the set and give its files their names."""
        with self._turn:
            if self._files.is_published:
                return
            self._start()
            encode = self._encode
            schema = {**self._schema, **dict.fromkeys(self._untyped - encode.fractional, Field("int64"))}
            if (indexed := self._index_fields) is None:
                indexed = indexable((name for name in schema if name not in encode.not_finite), schema)
            self._output.commit(schema=schema, index_fields=tuple(indexed))
            if self.skipped:
                warnings.warn(f"left out {self.skipped} row(s); the first: {self._first_skipped}", stacklevel=2)

    def _finish(self) -> None:
        self.commit()

    def _warn_if_dropped(self) -> None:
        warning = f"the writer of {self.paths[0]!r} never committed, so its rows are lost; call commit()"
        self._warnings_if_dropped.append(warning)

    def _check_open(self) -> None:
        if self._files.is_published:
            raise ValueError(f"the writer of {self.paths[0]!r} has committed; use open_for_append to add rows")
        if not self._files.is_open:
            raise ValueError(f"the writer of {self.paths[0]!r} failed earlier, and has changed no file")

    def _check_unstarted(self, method: str) -> None:
        self._check_open()
        if self._output.is_started:
            raise ValueError(f"{method} must come before the first write_raw_data, and cannot change an existing set")

    def _start(self) -> None:
        self._check_open()
        if self._output.is_started:
            return
        if not self._schema:
            raise ValueError("call add_schema first")
        names = tuple(map(os.path.basename, self.paths))
        self._encode = Encoder(self._schema, finite=self._index_fields or (), untyped=self._untyped)
        self._output.start(Header(self._schema, self._desc, (), names, 0, self._header_size, self._page_size))
        self._warn_if_dropped()

    def _encoded(self, given: Iterable[Any]) -> tuple[list[Row], int]:
        """The rows that fit, and the size of their largest record."""
        if not (is_list := type(given) is list):
            check_yields_records(given, "write_raw_data")
            if isinstance(given, Mapping | str | bytes):
                raise TypeError(f"a list of rows is needed, not a {type(given).__name__}")
        self._start()
        encode, rows, faults, largest = self._encode, [], [], 0
        seen = set(encode.fractional), set(encode.not_finite)
        for number, item in enumerate(given):
            try:
                row = encode(item)
                size = PREFIX + max(len(row.raw), row.blob_size)
                if size > self._page_limit:
                    hint = "; raise set_page_size" if self._page_limit < MAX_PAGE else ""
                    raise RowError(0, f"it needs {size} bytes, but a page holds {self._page_limit}{hint}")
            except RowError as error:
                fault = self._explained(error, number)
                if not self._skip_invalid:
                    encode.fractional, encode.not_finite = seen
                    raise fault from None
                faults.append(str(fault))
                continue
            # An iterator may fill the same array again for its next row.
            rows.append(row if is_list else row._replace(blob=list(map(bytes, row.blob))))
            if size > largest:
                largest = size
        if faults:
            self.skipped, self._first_skipped = self.skipped + len(faults), self._first_skipped or faults[0]
        return rows, largest

    def _explained(self, error: RowError, number: int) -> SchemaError:
        place = Place(self.paths[0], self.num_records + self.skipped + number)
        return SchemaError(f"{error.cause} (row {number} of this call)", place, error.feature)

    def _add(self, shard: int | None, given: Iterable[Any]) -> None:
        with self._turn:
            rows, largest = self._encoded(given)
            self._output.add(shard, rows, largest)
            self.num_records += len(rows)


def _checked_size(size: Any, name: str, least: int, most: int) -> int:
    if not least <= whole_number(size, name) <= most or size % 4:
        raise ValueError(f"{name} must be a multiple of 4 from {least} to {most}, not {size}")
    return int(size)
