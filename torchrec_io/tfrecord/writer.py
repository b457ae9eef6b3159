"""`TFRecordWriter`."""

from __future__ import annotations

import glob
import os
import warnings
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import numpy as np
from isal import isal_zlib

from ..arguments import whole_number
from ..blobs import Blobs
from ..errors import Place, SchemaError
from ..storage.atomic import PendingFiles
from ..storage.compression import WINDOW_BITS
from ..storage.paths import shard_names
from . import encode, framing
from .encode import Steps, Value

_BUFFER_BYTES = 4 << 20
_VALUE_OVERHEAD = 128


class TFRecordWriter:
    """Writes Examples, or any other payloads, to one file or to shards. Use it in a `with` block.

    The files appear when the writer closes, and not at all if the block raises. Integers, float32 and bytes in at most
    one axis are stored as plain lists; other arrays as TensorProtos, which `TFRecordDataset` gives back with their
    dtype and shape. Python floats become float32. A list of lists or of vectors becomes a feature list.

    Args:
        shards: with more than 1, records go in turn to `path-00000-of-0000N` and so on; read them as `path@N`.
        compression: None, `"gzip"` or `"zlib"`.
        overwrite: replace existing files, and remove shards of `path` from a run with another count.

    Example:
        >>> with TFRecordWriter("train.tfrecord") as writer:  # doctest: +SKIP
        ...     writer.write({"ids": [5, 3, 9], "label": 1})
    """

    def __init__(
        self, path: str | os.PathLike[str], shards: int = 1, compression: str | None = None, *, overwrite: bool = False
    ) -> None:
        self.path = os.path.expanduser(os.fspath(path))
        compression = compression.lower() if isinstance(compression, str) else compression
        if compression not in (None, "", *WINDOW_BITS):
            raise ValueError(f"compression must be None, 'gzip' or 'zlib', not {compression!r}")
        if "://" in self.path:
            raise ValueError("records are written to local files; copy them to the store afterwards")
        self.paths = [self.path] if whole_number(shards, "shards", 1) == 1 else shard_names(self.path, shards)
        others = set(glob.glob(glob.escape(self.path) + f"-{'[0-9]' * 5}-of-{'[0-9]' * 5}")).difference(self.paths)
        if others and not overwrite:
            raise FileExistsError(f"{min(others)!r} exists; pass overwrite=True to replace that set of shards")
        self._stale = [os.path.abspath(other) for other in others]
        self._files = PendingFiles([os.path.abspath(path) for path in self.paths], overwrite)
        self._unclosed = weakref.finalize(self, _abandon, self._files, os.getpid())
        self._streams = (
            [isal_zlib.compressobj(wbits=WINDOW_BITS[compression]) for _ in self.paths] if compression else []
        )
        self.num_records = 0
        self._flushed = self._buffered = 0
        self._types: dict[str, str] = {}
        self._payloads: list[bytes] = []
        self._names: list[str] = []
        self._fields: list[Any] = []  # Flat, because many small tuples would keep the garbage collector busy.
        self._row_bounds = [0]

    def __enter__(self) -> TFRecordWriter:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if kind is None:
            self.close()
        else:
            self._abort()

    def write(self, record: Any) -> None:
        """Write a dict, a protobuf message or bytes. A record that is refused leaves the writer as it was."""
        self._check_open()
        types: dict[str, str] = {}
        self._add(self._reduced(record, self.num_records, types))
        self._types.update(types)

    def write_batch(self, columns: Any) -> None:
        """Write many records, as a dict of equally long arrays or lists, or as a list of records. All or none."""
        self._check_open()
        types: dict[str, str] = {}
        if isinstance(columns, Mapping):
            count = self._common_length(columns)
            simple = {name: encode.reduce_column(column) for name, column in columns.items()} if count else {}
            if simple and all(simple.values()):
                for name, found in simple.items():
                    self._check_type(name, found and found[3], self.num_records, types)
                self._flush()
                self._emit(encode.encode_columns({name: found[:3] for name, found in simple.items() if found}))
                self.num_records += count
                self._types.update(types)
                return
            columns = [dict(zip(columns, row)) for row in zip(*columns.values())]
        elif isinstance(columns, str | bytes):
            raise TypeError("write_batch takes a dict of columns or a list of records; use write for one record")
        for record in [self._reduced(record, self.num_records + i, types) for i, record in enumerate(columns)]:
            self._add(record)
        self._types.update(types)

    def close(self) -> None:
        """Finish the files and give them their names."""
        if not self._unclosed.alive:
            if self._files.parts:
                self._check_open()
            return
        try:
            self._flush()
            for shard, stream in enumerate(self._streams):
                self._files.append(shard, stream.flush())
            self._files.publish()
        except FileExistsError:
            self._unclosed.detach()
            raise
        except BaseException:
            self._abort()
            raise
        self._unclosed.detach()
        self._files.parts = []
        for path in self._stale:
            os.unlink(path)

    def _abort(self) -> None:
        if self._unclosed.detach():
            self._files.discard()

    def _check_open(self) -> None:
        if not self._unclosed.alive:
            outcome = "failed earlier and made no file" if self._files.parts else "is closed"
            raise ValueError(f"the writer of {self.path!r} {outcome}")

    def _common_length(self, columns: Mapping[str, Any]) -> int:
        for name, column in columns.items():
            if isinstance(column, str | bytes) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
                raise SchemaError("is not a column with a value for each record", Place(self.path), name)
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"the columns differ in length: {lengths}", Place(self.path))
        return max(lengths.values(), default=0)

    def _reduced(self, record: Any, number: int, types: dict[str, str]) -> bytes | dict[str, Any]:
        if type(record) is not dict and not isinstance(record, Mapping):
            if isinstance(record, bytes | bytearray | memoryview):
                return bytes(record)
            if hasattr(record, "SerializeToString"):
                return record.SerializeToString()
            raise TypeError(f"a record must be a dict, bytes or a protobuf message, not {type(record).__name__}")
        values, has_steps = {}, False
        for name, given in record.items():
            try:
                value = values[name] = encode.reduce(given)
            except ValueError as error:
                raise SchemaError(str(error), Place(self.path, number), name) from None
            if self._types.get(name, "") != value.type:
                self._check_type(name, value.type, number, types)
            has_steps |= type(value) is Steps
        return encode.encode_sequence_example(values) if has_steps else values

    def _check_type(self, name: str, found: str | None, number: int, types: dict[str, str]) -> None:
        if not isinstance(name, str):
            raise SchemaError(f"feature names must be str, not {name!r}", Place(self.path, number))
        if found and (known := self._types.get(name) or types.setdefault(name, found)) != found:
            cause = f"is {found} here but {known} in earlier records, and no reader could give it one type"
            raise SchemaError(cause, Place(self.path, number), name)

    def _add(self, record: bytes | dict[str, Value]) -> None:
        if isinstance(record, bytes):
            if len(self._row_bounds) > 1:
                self._flush()
            self._payloads.append(record)
            self._buffered += len(record) + _VALUE_OVERHEAD
        else:
            if self._payloads:
                self._flush()
            for value in record.values():
                self._fields += value
                self._buffered += len(value.data) + _VALUE_OVERHEAD
            self._names += record
            self._row_bounds.append(len(self._names))
        self.num_records += 1
        if self._buffered > _BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._payloads:
            self._emit(Blobs.of(self._payloads))
        elif len(self._row_bounds) > 1:
            self._emit(encode.encode_rows(self._names, self._fields, self._row_bounds))
        self._payloads, self._names, self._fields, self._row_bounds = [], [], [], [0]
        self._buffered = 0

    def _emit(self, payloads: Blobs) -> None:
        shards = len(self.paths)
        try:
            sizes = payloads.stops - payloads.starts
            if sizes.max() > framing.MAX_PAYLOAD:
                cause = f"the record has {sizes.max()} bytes, and the limit is {framing.MAX_PAYLOAD}"
                raise SchemaError(cause, Place(self.path, self._flushed + int(np.argmax(sizes))))
            for first in range(min(shards, len(payloads))):
                shard, data = (self._flushed + first) % shards, framing.frame(payloads[first::shards]).data
                self._files.append(shard, self._streams[shard].compress(data) if self._streams else data)
        except BaseException:  # Part of the block may be written, so the files can never be completed.
            self._abort()
            raise
        self._flushed += len(payloads)


def _abandon(files: PendingFiles, pid: int) -> None:
    if pid == os.getpid():
        warnings.warn(
            f"the writer of {files.paths[0]!r} was never closed, so the file was not made; use it in a `with` block",
            RuntimeWarning,
            stacklevel=1,
        )
        files.discard()
