"""Both formats' writers behind one face."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import torchrec_io as rio
from torchrec_io.mindrecord import FileWriter


def record(n, size=4):
    return {"n": n, "x": np.full(size, n, np.float32)}


def numbers(dataset):
    """The numbers of the records, each of which must be whole."""
    rows = list(dataset)
    assert all((row["x"] == row["n"]).all() for row in rows)
    return [int(row["n"]) for row in rows]


def _mindrecord(path, shards=1, overwrite=False):
    writer = FileWriter(path, shards, overwrite)
    writer.add_schema({"n": {"type": "int64"}, "x": {"type": "float32", "shape": [-1]}})
    return writer


class Format(NamedTuple):
    open: Any
    put: Any
    put_many: Any
    close: Any
    dataset: Any

    def write(self, path, count, shards=1, **options):
        with self.open(path, shards, **options) as writer:
            self.put_many(writer, [record(n) for n in range(count)])
        return writer.paths


_TF = rio.TFRecordWriter
TFRECORD = Format(_TF, _TF.write, _TF.write_batch, _TF.close, rio.TFRecordDataset)
MINDRECORD = Format(
    _mindrecord,
    lambda writer, row: writer.write_raw_data([row]),
    FileWriter.write_raw_data,
    FileWriter.commit,
    rio.MindRecordDataset,
)
each_format = pytest.mark.parametrize("format", [TFRECORD, MINDRECORD], ids=["tfrecord", "mindrecord"])
