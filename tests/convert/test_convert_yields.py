"""Converters write what they are given yields, with any workers and to any store."""

import multiprocessing
import os
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from support import all_ids, numbered, plain
from test_convert_datasets import FORMATS, assert_same, awkward

import torchrec_io as rio
from torchrec_io import TFRecordDataset, TFRecordWriter, convert


def added(record):
    return {"id": record["id"], "x": record["x"] + 1}


@pytest.mark.parametrize(("write", "dataset"), FORMATS)
@pytest.mark.parametrize(
    "chain",
    [
        lambda ds: ds.shuffle(seed=3),
        lambda ds: ds.map(added).shuffle(seed=3).pack("x", 32),
        lambda ds: ds.pack("x", 8, split=True).map(lambda row: {"x": row["x"][1:]}),
        lambda ds: rio.mix([ds.slice(0, 9), ds.slice(9)], [3, 1], seed=1),
        lambda ds: rio.mix([ds.slice(0, 9).map(added), ds.slice(9)], [3, 1], seed=1),
        lambda ds: ds.shuffle(seed=1).repeat(2),
        lambda ds: ds.shard(1, 4),
    ],
)
def test_the_records_are_those_of_a_loop(write, dataset, chain, tmp_path):
    data = numbered(tmp_path / "in", [30, 10])
    made = write(chain(data), tmp_path / "out", 2)
    assert plain(list(dataset(made.paths, made.features))) == plain(list(chain(data)))


@pytest.mark.parametrize(("write", "dataset"), FORMATS)
def test_batches_are_written_as_their_rows(write, dataset, tmp_path):
    data = numbered(tmp_path / "in", 10)

    def back(chain):
        made = write(chain, tmp_path / "out", overwrite=True)
        return plain(list(dataset(made.paths, made.features)))

    assert back(data.batch(4, drop_last=True)) == plain(list(data))[:8]
    assert back(data.batch(max_tokens=40, by="x")) == plain(list(data))
    assert back(data.batch(4, side="left").map(lambda b: b | {"x": b["x"] + 1})) == plain(list(data.map(added)))
    assert back(data.pack("x", 32).batch(2)) == plain(list(data.pack("x", 32)))
    parts = [record["id"] for rank in range(4) for record in back(data.shard(rank, 4))]
    assert sorted(parts) == list(range(10))
    with pytest.raises(ValueError, match="without end"):
        back(data.repeat())


@pytest.mark.parametrize(("write", "dataset"), FORMATS)
def test_an_iterable_may_reuse_its_array(write, dataset, tmp_path):
    def records():
        array = np.zeros((2, 2), "int16")
        for n in range(1100):
            array[:] = n
            yield {"grid": array, "words": ["a"] * (n // 1050)}

    made = write(records(), tmp_path / "out", 3)
    back = list(dataset(made.paths, made.features))
    assert [record["grid"][1, 1] for record in back] == list(range(1100)) and list(back[-1]["words"]) == ["a"]
    with pytest.raises(rio.SchemaError, match="record 1: a record must be a dict"):
        write([{"a": 1}, (1,)], tmp_path / "other")


def test_a_key_that_some_dicts_lack_is_optional(tmp_path):
    made = convert.to_tfrecord([{"a": 1}] * 1000 + [{"a": 2, "b": 0.5}], tmp_path / "out")
    assert [record["b_present"] for record in TFRecordDataset(made.paths, made.features)] == [False] * 1000 + [True]


def content(made):
    return [Path(path).read_bytes() for path in made.paths]


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_workers_take_closures_and_write_the_same_files(start, tmp_path, forking):
    multiprocessing.set_start_method(start, force=True)
    least = 5
    data = numbered(tmp_path / "in", 100).map(lambda record: record if record["id"] >= least else None)
    made = convert.to_tfrecord(data, tmp_path / "many", 3, num_workers=2 if start == "fork" else 1)
    assert content(made) == content(convert.to_tfrecord(data, tmp_path / "one", 3))
    assert all_ids(TFRecordDataset(made.paths)) == list(range(5, 100))


def test_an_error_in_a_worker_names_its_record_and_leaves_no_file(tmp_path, forking):
    data = numbered(tmp_path / "in", 100).map(lambda record: {"v": 1 // (int(record["id"]) - 70)})
    with pytest.raises(ZeroDivisionError, match="record 70"):
        convert.to_tfrecord(data, tmp_path / "out" / "x", num_workers=2)
    assert not os.listdir(tmp_path / "out")


def test_a_dask_cluster(tmp_path):
    from distributed import Client, LocalCluster

    step = 3
    data = numbered(tmp_path / "in", 100).map(lambda record: {"id": record["id"] * step, "pid": os.getpid() > 0})
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options |= {"worker_dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path / "dask")}
    with LocalCluster(n_workers=2, processes=False, protocol="tcp", **options) as cluster, Client(cluster) as client:
        executor = client.get_executor()
        found = [data.cache(tmp_path / "kept", executor=executor)]
        for write, dataset in FORMATS:
            found.append(dataset(write(data, tmp_path / write.__name__, 2, executor=executor).paths))
        with pytest.raises(TypeError, match="get_executor"):
            data.cache(tmp_path / "kept", executor=client)
    assert [all_ids(ds) for ds in found] == [list(range(0, 300, step))] * 3


def test_writing_to_s3(tmp_path, bucket, s3_options):
    store, data, options = fsspec.filesystem("s3", **s3_options), awkward(tmp_path), {"storage_options": s3_options}

    def names():
        return sorted(name.rpartition("/")[2] for name in store.ls(bucket, refresh=True))

    made = convert.to_tfrecord(data, f"{bucket}/train", 3, "gzip", **options)
    assert_same(list(TFRecordDataset(made.paths, made.features, **options)), list(data))
    old = names()
    assert old == [f"train-0000{n}-of-00003" for n in range(3)]
    with pytest.raises(FileExistsError):
        TFRecordWriter(f"{bucket}/train", **options)
    with (
        pytest.raises(KeyError),
        TFRecordWriter(made.paths[0][:-15], 2, overwrite=True, expected_records=90, **options) as w,
    ):
        w.write_batch({"n": np.arange(60)})
        assert len(names()) == 4 and [name for name in names() if name[0] != "."] == old
        raise KeyError
    assert names() == old
    with TFRecordWriter(f"{bucket}/train", overwrite=True, **options) as writer:
        writer.write({"n": 7})
    assert names() == ["train"] and list(TFRecordDataset(bucket, **options)) == [{"n": 7}]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_value": 1, "multiple_of": 8},
        {"side": "left", "masks": True},
        {"side": "left", "pad_to": 9},
        {"layout": "jagged"},
    ],
)
def test_a_padded_batch_is_written_as_its_records(options, tmp_path):
    data = awkward(tmp_path)
    with TFRecordWriter(tmp_path / "records") as writer:
        for record in data:
            flags = [name for name in record if name.endswith("_present") and name != "n_present"]
            absent = {name.removesuffix("_present"): None for name in flags if not record[name]}
            writer.write({name: value for name, value in record.items() if name not in flags} | absent)
    with TFRecordWriter(tmp_path / "batches") as writer:
        for batch in data.batch(8, **options):
            writer.write_batch(batch)
    assert_same(list(TFRecordDataset(tmp_path / "batches")), list(TFRecordDataset(tmp_path / "records")))


def test_packed_batches_keep_their_rows_and_fillers_are_left_out(tmp_path):
    data = numbered(tmp_path / "in", 9)
    with TFRecordWriter(tmp_path / "packed") as writer:
        for batch in data.pack("x", 32).batch(2):
            writer.write_batch(batch)
    rows = [{n: v for n, v in row.items() if "seqlen" not in n} for row in plain(list(data.pack("x", 32)))]
    assert plain(list(TFRecordDataset(tmp_path / "packed"))) == rows
    with TFRecordWriter(tmp_path / "masked") as writer:
        for batch in (batch for rank in range(2) for batch in data.shard(rank, 2, "mask").batch(1)):
            writer.write_batch(batch)
    assert sorted(all_ids(TFRecordDataset(tmp_path / "masked"))) == list(range(9))


@pytest.mark.parametrize(("row", "fill"), [([5, 0], 0), ([0], -1)])
def test_a_batch_that_fits_either_side_is_refused_unless_another_feature_shows_the_side(row, fill, tmp_path):
    collate = rio.PadCollate(side="left", pad_value=fill)
    records = [{"x": row, "y": [1, 2]}, {"x": [*row, 3], "y": [1, 2, 3, 4]}]
    with TFRecordWriter(tmp_path / "out") as writer:
        with pytest.raises(rio.SchemaError, match="either side"):
            writer.write_batch(collate([{"x": record["x"]} for record in records]))
        writer.write_batch(collate(records))
    assert plain(list(TFRecordDataset(tmp_path / "out"))) == records


def test_lengths_that_are_data_are_kept(tmp_path):
    own = {"x": torch.tensor([[1, 2, 3], [4, 5, 6]]), "x_length": torch.tensor([1, 2])}
    padded = {"x": torch.tensor([[1, 0], [4, 5]]), "x_length": torch.tensor([1, 2])}
    for batch, padding in (own, "auto"), (padded, None), ({n: v.numpy() for n, v in padded.items()}, "auto"):
        with TFRecordWriter(tmp_path / "out", overwrite=True) as writer:
            writer.write_batch(batch, padding=padding)
        assert plain(next(iter(TFRecordDataset(tmp_path / "out").batch(2)))) == plain(batch)
