"""Missing integers, numbers of several kinds, and raw steps of several sizes."""

import zlib

import numpy as np
import pytest
from support import example, floats, ints, plain, strings, write_payloads
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io import Feature


@pytest.fixture
def make(tmp_path):
    def dataset(values, feature=None):
        payloads = [example(other=ints(0), **({} if v is None else {"v": v})) for v in values]
        path = write_payloads(tmp_path / f"{len(list(tmp_path.iterdir()))}", payloads)
        return rio.TFRecordDataset(path, {"v": feature or ...})

    return dataset


def read(ds, name="v"):
    return [plain(record[name]) for record in ds]


def test_an_inferred_missing_integer_is_minus_one(make, tmp_path):
    values = [ints(0), None, ints()]
    ds = make(values)
    assert ds.features["v"] == Feature("int64", default=-1, optional=True)
    assert plain(next(iter(ds.batch(3)))) == {"v": [0, -1, -1], "v_present": [True, False, False]}
    assert read(make(values, Feature("int64", default=7, optional=True))) == [0, 7, 7]
    assert read(make(values, Feature("uint8", optional=True))) == [0, 0, 0]
    both = rio.concat(make([ints(3)]), ds)
    assert both.features == ds.features and read(both) == [3, 0, -1, -1]
    converted = rio.MindRecordDataset(rio.convert.to_mindrecord(ds, tmp_path / "set").paths)
    assert converted.features == ds.features and read(converted) == [0, -1, -1]
    assert read(make([ints(1, 2), None])) == [[1, 2], []]


@pytest.mark.parametrize(("dtype", "missing"), [("int8", -1), ("uint8", 0), ("bool", False)])
def test_a_missing_tensor_is_minus_one_where_its_type_allows(tmp_path, dtype, missing):
    with rio.TFRecordWriter(tmp_path / "a") as writer:
        writer.write_batch([{"id": 0, "v": np.ones((1, 2), dtype)}, {"id": 1}])
    assert read(rio.TFRecordDataset(tmp_path / "a")) == [[[1, 1]], [[missing] * 2]]


def test_a_missing_qid_is_minus_one(tmp_path):
    (tmp_path / "a").write_text("1 qid:0 1:1\n1 1:1\n")
    assert read(rio.LibSVMDataset(tmp_path / "a", 2), "qid") == [0, -1]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_integers_and_floats_are_read_as_floats(make, dtype):
    ds = make([ints(1), floats(2.5), None, ints(0), ints(-3), floats(-0.0)], Feature(dtype, default=9))
    assert read(ds) == [1, 2.5, 9, 0, -3, 0] and np.signbit(read(ds)[-1])
    assert {record["v"].dtype for record in ds} == {np.dtype(dtype)}
    assert read(make([ints(1, 2), floats(), floats(0.5)], Feature(dtype, (None,)))) == [[1, 2], [], [0.5]]
    steps = make([[ints(*range(16)), floats(*[0.5] * 16)], [ints(*[3] * 16)]], Feature(dtype, (None, 16)))
    expected = [[list(range(16)), [0.5] * 16], [[3] * 16]]
    assert read(steps) == expected
    assert read(steps.windows(1, over="v")) == [[step] for episode in expected for step in episode]


def test_mixed_kinds_raise_where_a_value_would_change(make):
    with pytest.raises(rio.SchemaError, match=r"record 1.*16777217, which float32 cannot hold"):
        read(make([floats(0.5), ints(16777217)], Feature("float32")))
    with pytest.raises(rio.SchemaError, match=r"record 2.*holds bytes"):
        read(make([ints(1), floats(0.5), strings(b"x")], Feature("float32")))
    with pytest.raises(rio.SchemaError, match=r"give it Feature\('float32'\)"):
        read(make([ints(1), floats(0.5)]))


def test_tensors_and_mindrecord_sets_of_integers_and_floats_are_read_as_floats(tmp_path):
    for name, value in (("a", np.full((1, 1), 1)), ("b", np.full((1, 1), 2.5))):
        with rio.TFRecordWriter(tmp_path / "tf" / name) as writer:
            writer.write({"v": value})
        rio.convert.to_mindrecord(rio.TFRecordDataset(writer.paths), tmp_path / "ms" / name)
    tensors = rio.TFRecordDataset(tmp_path / "tf", {"v": Feature("float32", (1, 1), encoding="tensor")})
    sets = rio.MindRecordDataset(tmp_path / "ms", {"v": Feature("float32", (1, 1))})
    assert read(tensors) == read(sets) == [[[1]], [[2.5]]]
    with pytest.raises(rio.SchemaError, match="give it a Feature that holds both"):
        rio.MindRecordDataset(tmp_path / "ms")


def raw(steps, listed, pack=bytes):
    values = [pack(np.array(step, np.int16).tobytes()) for step in steps]
    return list(map(strings, values)) if listed else strings(*values)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(("encoding", "pack"), [("raw", bytes), ("zlib", zlib.compress)])
def test_raw_steps_of_any_size_are_a_list(make, tmp_path, listed, encoding, pack):
    episodes = [[[[1, 2]]], [[[3, 4], [5, 6]], [], [[7, 8]]], []]
    ds = make([raw(e, listed, pack) for e in episodes], Feature("int16", (None, None, 2), encoding=encoding))
    assert read(ds) == plain([ds.indexed()[i]["v"] for i in range(3)]) == episodes
    batch = next(iter(ds.batch(3)))
    assert batch["v"].shape == (3, 3, 2, 2) and plain(batch["v_step_length"]) == [[1, 0, 0], [2, 0, 1], [0, 0, 0]]
    assert plain(next(iter(DataLoader(ds, 3, collate_fn=rio.PadCollate())))["v"]) == plain(batch["v"])
    assert read(ds.windows(1, over="v")) == [[step] for episode in episodes for step in episode]
    copy = rio.convert.to_tfrecord(ds, tmp_path / "copy")
    assert read(rio.TFRecordDataset(copy.paths, copy.features)) == episodes
    assert read(rio.MindRecordDataset(rio.convert.to_mindrecord(ds, tmp_path / "set").paths)) == episodes


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("shape", [(None, 2, None), (2, 2, None), (2, None, 1)])
def test_raw_steps_that_are_equal_within_a_record_are_an_array(make, listed, shape):
    arrays = [np.arange(size).reshape(2, *(n or -1 for n in shape[1:])) for size in (4, 12)]
    assert read(make([raw(a, listed) for a in arrays], Feature("int16", shape, encoding="raw"))) == plain(arrays)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("shape", [(None, 2), (2, 2), (2, None)])
def test_values_never_move_from_one_raw_step_to_the_next(make, listed, shape):
    ds = make([raw([[1, 2], [3, 4]], listed), raw([[1], [2, 3, 4]], listed)], Feature("int16", shape, encoding="raw"))
    with pytest.raises(rio.SchemaError, match=r"record 1.*step.*\(None, None\)"):
        read(ds)


def test_values_never_move_from_one_plain_step_to_the_next(make):
    for steps in ([ints(1), ints(2, 3, 4)], [ints(1, 2)] * 3):
        with pytest.raises(rio.SchemaError, match="steps"):
            read(make([steps], Feature("int64", (2, None))))


def test_one_raw_value_a_record_is_not_taken_for_one_step(make):
    with pytest.raises(rio.SchemaError, match="does not store its shape"):
        read(make([raw([range(12)], False)] * 2, Feature("int16", (None, None, 3), encoding="raw")))


def test_an_inferred_optional_integer_equals_both_of_its_spellings_and_keeps_its_default(tmp_path):
    path = write_payloads(tmp_path / "data", [example(label=ints(1), x=ints(1)), example(x=ints(2))])
    features = rio.TFRecordDataset(path).features
    assert features["label"] == Feature("int64", optional=True) != Feature("int64", optional=True, default=-1)
    assert features["label"] == Feature("int64", optional=True, default=-1)
    assert [record["label"] for record in rio.TFRecordDataset(path, features)] == [1, -1]
