"""`TFRecordWriter`."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

from isal import isal_zlib

from ..arguments import whole_number
from ..blobs import Blobs
from ..errors import Place, RecordError, RowError, SchemaError
from ..storage.atomic import PendingFiles
from ..storage.compression import WINDOW_BITS
from ..storage.paths import shard_names
from ..storage.spool import Extent, Spool
from . import framing
from .rows import Rows

_FEW_RECORDS = 40  # So few are written sooner one by one than as columns.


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
        self.num_records = self._flushed = 0
        self._rows, self._spool, self._sizes = Rows(), Spool(self._files), [0] * len(self.paths)
        self._is_open = True

    def __enter__(self) -> TFRecordWriter:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if kind is None:
            self.close()
        elif self._is_open:
            self._end()
            self._files.discard()

    def write(self, record: Any) -> None:
        """Write a dict, a protobuf message or bytes. A record that is refused leaves the writer as it was."""
        if not self._is_open:
            raise self._not_open()
        try:
            self._rows.add(record)
        except RowError as error:
            raise self._refusal(error) from None
        self.num_records += 1
        if self._rows.is_full:
            self._flush()

    def write_batch(self, columns: Any) -> None:
        """Write many records, as a dict of equally long arrays or lists, or as a list of records. All or none."""
        if not self._is_open:
            raise self._not_open()
        if isinstance(columns, str | bytes):
            raise TypeError("write_batch takes a dict of columns or a list of records; use write for one record")
        if isinstance(columns, Mapping):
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
        if not self._is_open:
            if self._files.parts:
                raise self._not_open()
            return
        self._flush()
        with self._writing():
            self._spool.submit([self._extent(shard, stream.flush()) for shard, stream in enumerate(self._streams)])
            self._spool.wait()
            self._files.publish()
        self._end()
        self._files.parts = []
        for path in self._stale:
            os.unlink(path)

    def _end(self) -> None:
        self._is_open = False
        self._unclosed.detach()

    def _not_open(self) -> ValueError:
        outcome = "failed earlier and made no file" if self._files.parts else "is closed"
        return ValueError(f"the writer of {self.path!r} {outcome}")

    def _refusal(self, error: RowError) -> RecordError:
        return error.at(Place(self.path, self._flushed + error.row))

    def _common_length(self, columns: Mapping[str, Any]) -> int:
        for name, column in columns.items():
            if isinstance(column, str | bytes) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
                raise SchemaError("is not a column with a value for each record", Place(self.path), name)
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise SchemaError(f"the columns differ in length: {lengths}", Place(self.path))
        return max(lengths.values(), default=0)

    def _flush(self, *more: Blobs) -> None:
        """Write the records that wait, and then these payloads."""
        shards = len(self.paths)
        with self._writing():
            for payloads in itertools.chain(self._rows.take(), more):
                sizes, extents = payloads.stops - payloads.starts, []
                if sizes.max() > framing.MAX_PAYLOAD:
                    cause = f"the record has {sizes.max()} bytes, and the limit is {framing.MAX_PAYLOAD}"
                    raise self._refusal(RowError(sizes.argmax(), cause))
                for first in range(min(shards, len(payloads))):
                    shard, data = (self._flushed + first) % shards, framing.frame(payloads[first::shards]).data
                    extents.append(self._extent(shard, self._streams[shard].compress(data) if self._streams else data))
                self._spool.submit(extents)
                self._flushed += len(payloads)

    def _extent(self, shard: int, data: Any) -> Extent:
        self._sizes[shard] += len(data)
        return Extent(shard, self._sizes[shard] - len(data), [data])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """After a failure, part of a block may be written, so the files can never be completed."""
        try:
            yield
        except BaseException as error:
            self._end()
            if not isinstance(error, FileExistsError):  # Its message says where what was written is kept.
                self._files.discard()
            raise


def _abandon(files: PendingFiles, pid: int) -> None:
    if pid == os.getpid():
        warnings.warn(
            f"the writer of {files.paths[0]!r} was never closed, so the file was not made; use it in a `with` block",
            RuntimeWarning,
            stacklevel=1,
        )
        files.discard()
