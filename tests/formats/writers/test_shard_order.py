"""Shards are evenly filled, and read back in the order written."""

import gzip
import os
import tracemalloc
import zlib

import numpy as np
import pytest
from writers_support import MINDRECORD, TFRECORD, each_format, numbers, record

import torchrec_io as rio
from torchrec_io.mindrecord import FileWriter
from torchrec_io.storage import backlog


@each_format
@pytest.mark.parametrize(("count", "shards", "size"), [(0, 2, 1), (3, 5, 1), (1001, 4, 1), (250, 3, 10_000)])
def test_calls_of_any_size_keep_their_order(format, count, shards, size, tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "_WORTH_GIVING_BACK", 1 << 20)
    with format.open(tmp_path / "x", shards) as writer:
        for first in range(0, count, 70):
            format.put(writer, record(first, size))
            format.put_many(writer, [record(n, size) for n in range(first + 1, min(first + 70, count))])
        assert all(name.startswith(".") for name in os.listdir(tmp_path))
    runs = [run.tolist() for run in np.array_split(np.arange(count), shards)]
    assert [numbers(format.dataset([path])) for path in writer.paths] == runs
    assert not any(name.startswith(".") for name in os.listdir(tmp_path))


@pytest.mark.parametrize("expected", [None, 0, 2, 200, 900])
@pytest.mark.parametrize(
    ("compression", "inflate"), [(None, bytes), ("gzip", gzip.decompress), ("zlib", zlib.decompress)]
)
def test_shards_end_to_end_are_the_unsharded_file(compression, inflate, expected, tmp_path):
    for name, options in [("one", {}), ("x", {"shards": 3, "compression": compression, "expected_records": expected})]:
        with rio.TFRecordWriter(tmp_path / name, **options) as writer:
            writer.write(b"")
            writer.write_batch({"n": np.arange(198)})
            writer.write({"n": 198})
    assert (
        b"".join(inflate(path.read_bytes()) for path in sorted(tmp_path.glob("x-*"))) == (tmp_path / "one").read_bytes()
    )
    if expected in (None, 200):
        assert [rio.TFRecordDataset([path], raw=True).num_records for path in writer.paths] == [67, 67, 66]


@each_format
def test_waiting_records_are_not_held_in_memory(format, tmp_path):
    format.write(tmp_path / "warm", 5, 2)
    tracemalloc.start()
    try:
        with format.open(tmp_path / "x", 2) as writer:
            for n in range(1000):
                format.put(writer, record(n, 25_000))
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@each_format
def test_waiting_records_go_with_a_block_that_raises(format, tmp_path):
    with pytest.raises(KeyError), format.open(tmp_path / "x", 2) as writer:
        format.put(writer, record(0, 1 << 20))
        raise KeyError
    assert not os.listdir(tmp_path)


def test_sets_of_either_format_and_any_shard_count_pair_up(tmp_path):
    first = rio.TFRecordDataset(TFRECORD.write(tmp_path / "t", 100, 4), ["n"]).rename({"n": "m"})
    with FileWriter.open_for_append(MINDRECORD.write(tmp_path / "m", 60, 3)[0]) as writer:
        writer.write_raw_data([record(n) for n in range(60, 100)])
    pairs = rio.zip(first, rio.MindRecordDataset(writer.paths))
    assert [(row["m"], row["n"]) for row in pairs] == [(n, n) for n in range(100)]


def test_rows_for_one_shard_follow_those_written_before(tmp_path):
    with MINDRECORD.open(tmp_path / "x", 2) as writer:
        writer.write_raw_data(map(record, range(4)))
        writer.write_to_shard(0, [record(9)])
        writer.write_raw_data(map(record, range(4, 6)))
    with FileWriter.open_for_append(writer.paths[0]) as writer:
        writer.write_to_shard(1, [record(8)])
    assert [numbers(rio.MindRecordDataset([path])) for path in writer.paths] == [[0, 1, 9, 4], [2, 3, 5, 8]]
