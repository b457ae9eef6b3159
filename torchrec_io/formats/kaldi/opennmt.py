"""OpenNMT-tf's sequence records: one float32 matrix of `[steps, depth]` each.

Version 2 stores it as the feature list `values`. Version 1 stores a flat `values` beside a `shape`.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..._support.lazy import lazy
from ...columns.column import Column, Columns
from ...columns.values import Array, as_array
from ...errors import Place, RowError, SchemaError, unknown_feature
from ...features import Feature, Request, cast
from ...storage.paths import Files
from ..tfrecord.decode import Decoder
from ..tfrecord.finding import find_tfrecords
from ..tfrecord.locate import IN_LISTS, SECTION_SUFFIXES
from ..tfrecord.reduce import Matrix
from ..tfrecord.rows import RecordBuffer
from ..tfrecord.source import TFRecordSource
from ..tfrecord.writer import TFRecordWriter

_FLOAT32 = np.dtype(np.float32)


class SequenceRecordSource(TFRecordSource):
    format, gives_examples = "SequenceRecord", False

    def __init__(
        self,
        files: Files,
        *,
        with_ids: bool = False,
        skip_damaged: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(find_tfrecords(files, storage_options), Request.parse(None))
        self._with_ids = with_ids
        self.skipping(skip_damaged)

    @lazy
    def _stored(self) -> dict[str, Feature]:
        """The features that hold the matrix."""
        place, seen = Place(self.files[0].path), self.seen
        if "values" + SECTION_SUFFIXES[1] in seen:
            cause = "the files mix records of OpenNMT-tf 1 and 2; make a dataset of each kind, and concat them"
            raise SchemaError(cause, place)
        if "values" in seen and seen["values"].flags & IN_LISTS:
            least, most = seen["values"].widths
            if least < most:
                raise SchemaError(f"has steps of {least} to {most} values, but the depth must be one", place, "values")
            return {"values": Feature("float32", (None, most))}
        for name in ("values", "shape"):
            if len(self) and name not in seen:
                raise unknown_feature(name, seen, place)
        return {"values": Feature("float32", (None,)), "shape": Feature("int64", (2,))}

    @lazy
    def _depth(self) -> int:
        if "shape" not in self._stored:
            return self._stored["values"].unit
        decoder = Decoder(self._stored, ["shape"])
        for record in range(len(self)):
            try:
                steps, depth = decoder(self._payloads(np.array([record])))["shape"].values[0].tolist()
            except RowError as error:
                raise error.at(self.place(record)) from None
            if steps > 0 and 0 < depth < 1 << 31:
                return depth
        return 0

    @lazy
    def features(self) -> dict[str, Feature]:
        if self._with_ids and len(self) and "id" not in self.seen:
            raise unknown_feature("id", self.seen, Place(self.files[0].path))
        features = {"tensor": Feature("float32", (None, self._depth), length="length"), "length": Feature("int64")}
        return {**features, "id": Feature("str")} if self._with_ids else features

    @lazy
    def _decoder(self) -> Decoder:
        stored = {**self._stored, "id": Feature("str")} if self._with_ids else self._stored
        return Decoder(stored, list(stored))

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        columns, depth = self._decoder(self._payloads(ids)), self._depth
        tensor = columns["values"]
        if "shape" in columns:
            shapes, counts = columns["shape"].values, tensor.lengths()
            steps = counts // max(depth, 1)
            wrong = (shapes[:, 0] != steps) | (steps * depth != counts) | ((shapes[:, 1] != depth) & (steps > 0))
            if wrong.any():
                row = wrong.argmax()
                cause = f"has {counts[row]} values and the shape {shapes[row].tolist()}, but the depth is {depth}"
                raise RowError(row, cause, "values")
            tensor = Column(tensor.values.reshape(steps.sum(), depth), (tensor.offsets[0] // max(depth, 1),))
        columns.update(tensor=tensor, length=Column(tensor.lengths()))
        return {name: columns[name] for name in names}


class PayloadWriter(Protocol):
    def write(self, record: bytes, /) -> object: ...


def write_sequence_record(vector: Array, writer: PayloadWriter) -> None:
    """Write a `[steps, depth]` array, tensor or nested list as float32, to our `TFRecordWriter` or TensorFlow's.

    Example:
        >>> with rio.TFRecordWriter("speech.records") as writer:
        ...     rio.write_sequence_record([[1, 2], [3, 4]], writer)
        >>> next(iter(rio.SequenceRecordDataset("speech.records")))["tensor"].tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """
    record: Any = as_record(as_matrix(vector))
    if not isinstance(writer, TFRecordWriter):
        (rows := RecordBuffer()).add(record)
        record = next(rows.take()).view(0).tobytes()
    writer.write(record)


def create_sequence_records(
    vectors: Iterable[Array], path: str | os.PathLike[str], compression: str | None = None, *, overwrite: bool = False
) -> str:
    """Write `[steps, depth]` vectors of one depth to a file that OpenNMT-tf 2 reads, and return its path.

    With `compression="gzip"` the path gains `.gz` if it lacks it, since OpenNMT-tf goes by the name.

    Example:
        >>> rio.create_sequence_records([np.ones((3, 2)), np.ones((5, 2))], "speech.records", "gzip")
        'speech.records.gz'
    """
    depth = 0
    with open_writer(path, compression, overwrite) as writer:
        for vector in vectors:
            try:
                matrix = as_matrix(vector, depth)
            except SchemaError as error:
                raise SchemaError(error.cause, Place(writer.path, writer.num_records)) from None
            depth = matrix.shape[1] if len(matrix) else depth
            writer.write(as_record(matrix))
    return writer.path


def open_writer(path: str | os.PathLike[str], compression: str | None, overwrite: bool) -> TFRecordWriter:
    """A writer whose file is gzip exactly if its name ends in `.gz`."""
    if compression and str(compression).lower() != "gzip":
        raise ValueError(f"compression must be None or 'gzip', which is all that OpenNMT-tf reads, not {compression!r}")
    name = os.fspath(path)
    if name.endswith(".gz"):
        return TFRecordWriter(name, compression="gzip", overwrite=overwrite)
    return _PlainOrGzip(
        name + ".gz" * bool(compression), compression="gzip" if compression else None, overwrite=overwrite
    )


class _PlainOrGzip(TFRecordWriter):
    """Where `compression` chose the name's ending, an earlier run may have chosen the other."""

    def _names(self) -> list[str]:
        plain = self.path.removesuffix(".gz")
        return [plain, f"{plain}.gz"]


def as_matrix(vector: Array, depth: int = 0) -> np.ndarray:
    """As float32. Unless `depth` is 0, steps must have that many values."""
    try:
        array = as_array(vector)
    except ValueError as error:
        raise SchemaError(f"a vector must be numbers of shape [steps, depth] ({error})") from None
    if array.shape == (0,):
        array = array.reshape(0, 0)
    if array.ndim != 2 or array.dtype.kind not in "biuf" or (len(array) and not array.shape[1]):
        raise SchemaError(f"a vector must be numbers of shape [steps, depth], not {array.dtype} of {list(array.shape)}")
    if len(array) and depth not in (0, array.shape[1]):
        raise SchemaError(f"the depth is {array.shape[1]} here but {depth} in earlier records")
    matrix, changed = cast(array, _FLOAT32)
    if changed >= 0:
        raise SchemaError(f"float32 cannot hold the value {array.flat[changed]}")
    return matrix


def as_record(matrix: np.ndarray, key: str | None = None) -> dict[str, Any]:
    """The record for a float32 matrix, with `key` as the context feature `id`."""
    return {"id": key, "values": Matrix(matrix)}
