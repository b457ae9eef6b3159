"""`TFRecordWriter`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from ..._support.arguments import whole_number
from ...columns.blobs import Blobs
from ...columns.unpadding import Side, Unpadder
from ...columns.values import check_yields_records
from ...errors import Place, RecordError, RowError, SchemaError
from ...storage.compression import WINDOW_BITS
from ...storage.folders import spelling
from ...storage.paths import is_url, shard_names
from ...storage.retries import shown
from ...storage.writer import Writer
from . import framing
from .output import Output
from .rows import RecordBuffer

if TYPE_CHECKING:
    from google.protobuf.message import Message

Record: TypeAlias = "Mapping[str, Any] | bytes | bytearray | memoryview | Message"

_FEW_RECORDS = 40  # So few are written sooner one by one than as columns.


class TFRecordWriter(Writer):
    """Writes Examples, or any other payloads, to one file or to shards. Use it in a `with` block.

    The files appear when the writer closes, and not at all if the block raises. Integers, float32 and bytes in at most
    one axis are stored as plain lists; other arrays as TensorProtos, which `TFRecordDataset` gives back with their
    dtype and shape. Python floats become float32. A list of lists or of vectors becomes a feature list.

    Threads may share a writer. In any other process it raises.

    Args:
        path: a path or a URL.
        shards: with more than 1, `path-00000-of-0000N` and so on each get a consecutive run of the records, so that
            `path@N` reads them in the order written.
        compression: None, `"gzip"` or `"zlib"`.
        overwrite: replace the files of an earlier run, whatever its count of shards, all at once.
        expected_records: lets records go straight to their shards, where otherwise they wait in an uncompressed hidden
            file until `close`. A wrong count only makes the shards uneven.
        storage_options: for fsspec, if `path` is a URL.

    Example:
        >>> with rio.TFRecordWriter("new.tfrecord") as writer:
        ...     writer.write({"ids": [5, 3, 9], "label": 1})
        >>> next(iter(rio.TFRecordDataset("new.tfrecord")))["ids"]
        array([5, 3, 9])
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        shards: int = 1,
        compression: str | None = None,
        *,
        overwrite: bool = False,
        expected_records: int | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        self.path = spelling(path)
        self._title = shown(self.path) if is_url(self.path) else self.path
        compression = compression.lower() if isinstance(compression, str) else compression
        if compression not in (None, "", *WINDOW_BITS):
            raise ValueError(f"compression must be None, 'gzip' or 'zlib', not {compression!r}")
        self.paths = [self.path] if whole_number(shards, "shards", 1) == 1 else shard_names(self.path, shards)
        total = None if expected_records is None else whole_number(expected_records, "expected_records")
        self._output = Output(self.paths, self._names(), compression, overwrite, total, storage_options)
        super().__init__(self._title, self._output.files)
        first = shown(self.paths[0]) if is_url(self.path) else self._files.paths[0]
        warning = f"the writer of {first!r} was never closed, so the file was not made"
        self._warnings_if_dropped.append(f"{warning}; use it in a `with` block")
        self.num_records = self._flushed = 0
        self._rows, self._unpadded = RecordBuffer(), Unpadder()

    def write(self, record: Record) -> None:
        """Write a dict, a protobuf message or bytes. A record that is refused leaves the writer as it was."""
        self._turn.acquire()  # A `with` block would add another tenth to the time of a small record.
        try:
            if not self._files.is_open:
                raise self._not_open()
            self._rows.add(record)
            self.num_records += 1
            if self._rows.is_full:
                self._flush()
        except RowError as error:
            raise self._refusal(error) from None
        finally:
            self._turn.release()

    def write_batch(self, columns: Mapping[str, Any] | Iterable[Record], *, padding: Side | None = "auto") -> None:
        """Write many records, as a dict of equally long arrays or lists, or as a list of records. All or none.

        One of our padded batches is written as its records: without the padding, and without the keys that batching
        added. It is known by a tensor `x_length` beside `x`.

        Args:
            padding: the side on which the batch is padded, if its values may not tell. None stores every key as it is.
        """
        if padding not in ("auto", "right", "left", None):
            raise ValueError(f"padding must be 'auto', 'right', 'left' or None, not {padding!r}")
        with self._turn:
            if not self._files.is_open:
                raise self._not_open()
            if isinstance(columns, str | bytes):
                raise TypeError("write_batch takes a dict of columns or a list of records; use write for one record")
            check_yields_records(columns, "write_batch")
            if isinstance(columns, Mapping):
                try:
                    columns = self._unpadded(columns, padding) if padding else columns
                except RowError as error:
                    raise error.at(Place(self._title, self.num_records)) from None
                if self._common_length(columns) > _FEW_RECORDS and (payloads := self._rows.encode_columns(columns)):
                    self._flush(payloads)
                    self.num_records += len(payloads)
                    return
                columns = [dict(zip(columns, row)) for row in zip(*columns.values())]
            try:
                self.num_records += self._rows.add_all(columns)
            except RowError as error:
                raise self._refusal(error) from None
            if self._rows.is_full:
                self._flush()

    def close(self) -> None:
        """Finish the files and give them their names."""
        with self._turn:
            if self._files.is_open:
                self._flush()
                self._output.finish()
            elif not self._files.is_published:
                raise self._not_open()

    def _write_encoded(self, payloads: list[Blobs], types: Mapping[str, str]) -> None:
        """Write what `encode_block` gave. Raises `RowError` if a feature had another type before."""
        with self._turn:
            self._rows.learn_types(types)
            self._flush(*payloads)
            self.num_records += sum(map(len, payloads))

    def _finish(self) -> None:
        self.close()

    def _names(self) -> list[str]:
        """The paths under which an earlier run may have written."""
        return [self.path]

    def _not_open(self) -> ValueError:
        outcome = "is closed" if self._files.is_published else "failed earlier and made no file"
        return ValueError(f"the writer of {self._title!r} {outcome}")

    def _refusal(self, error: RowError) -> RecordError:
        return error.at(Place(self._title, self._flushed + error.row))

    def _common_length(self, columns: Mapping[str, Any]) -> int:
        for name, column in columns.items():
            if isinstance(column, str | bytes) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
                raise SchemaError("is not a column with a value for each record", Place(self._title), name)
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"the columns differ in length: {lengths}", Place(self._title))
        return max(lengths.values(), default=0)

    def _flush(self, *more: Blobs) -> None:
        """Write the records that wait, and then these payloads."""
        with self._files.writing():
            for payloads in itertools.chain(self._rows.take(), more):
                sizes = payloads.stops - payloads.starts
                if sizes.max() > framing.MAX_PAYLOAD:
                    cause = f"the record has {sizes.max()} bytes, and the limit is {framing.MAX_PAYLOAD}"
                    raise self._refusal(RowError(sizes.argmax(), cause))
                self._output.add(payloads)
                self._flushed += len(payloads)
