import os

import numpy as np
import pytest
import torch

import torchrec_io as rio
from torchrec_io import Feature, MindRecordDataset, SchemaError, TFRecordDataset, TFRecordWriter, convert
from torchrec_io.mindrecord import FileReader
from torchrec_io.storage.backlog import Backlog

FORMATS = [(convert.to_tfrecord, TFRecordDataset), (convert.to_mindrecord, MindRecordDataset)]
DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "complex64",
]


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    assert type(found) is type(expected)
    if isinstance(expected, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def awkward(folder, count=23):
    rng = np.random.default_rng(0)
    with TFRecordWriter(folder / "in.tfrecord") as writer:
        for n in range(count):
            record = {
                "n": n,
                "n_present": 5,
                "maybe": None if n % 3 else -n,
                "maybe_bytes": None if n % 2 else b"" if n % 4 else b"\0",
                "maybe_array": None if n % 5 == 1 else np.full((2, 2), n, "uint8"),
                "text": "é" * n,
                "words": [b"w" * k for k in range(n % 4)],
                "pair": [b"a", b"b" * n],
                "ids": np.arange(n % 7) - 3,
                "frames": list(rng.random((n % 3 + 1, 4), "float32")),
                "ragged": [np.arange(k) for k in range(n % 4 + 1)],
                "sentences": [[b"s" * n] * k for k in range(n % 3 + 1)],
                "image": rng.integers(0, 256, (n % 3 + 1, n % 2, 3), "uint8"),
                "wide": rng.random((2, n % 3)),
                "dims": [1, n % 2 + 1],
                "shaped": np.arange(n % 2 + 1),
            }
            for dtype in DTYPES:
                top = np.iinfo(dtype).max if "int" in dtype else 1 / 3
                record |= {
                    f"{dtype}_scalar": np.array(top, dtype),
                    f"{dtype}_matrix": np.full((n % 2 + 1, 2), top, dtype),
                }
            writer.write(record)
    given = {"text": Feature("str"), "ids": Feature("int16", (None,)), "shaped": Feature("int32", "dims"), ...: ...}
    given |= {f"{dtype}_scalar": Feature(dtype) for dtype in ("bool", "uint8", "int8", "float16", "uint32")}
    return TFRecordDataset(folder / "in.tfrecord", given)


@pytest.mark.parametrize("shards", [1, 4, 30])
def test_mindrecord_gives_back_every_kind_of_feature_unasked(shards, tmp_path):
    data = awkward(tmp_path)
    made = convert.to_mindrecord(data, tmp_path / "out", shards)
    back = MindRecordDataset(made.paths[-1])
    assert (made.num_records, made.features) == (23, back.features)
    assert_same(list(back), list(data))
    assert_same(list(MindRecordDataset(made.paths, ["ragged"])), [{"ragged": row["ragged"]} for row in data])
    for ours, theirs in zip(back.batch(8), data.batch(8), strict=True):
        assert_same(ours, theirs)
    again = convert.to_mindrecord(back, made.paths[0].rstrip("0"), shards, overwrite=True)
    assert_same(list(MindRecordDataset(again.paths, made.features)), list(data))


@pytest.mark.parametrize(("shards", "compression"), [(1, None), (4, "gzip"), (30, None)])
def test_tfrecord_gives_back_every_kind_of_feature(shards, compression, tmp_path):
    data = awkward(tmp_path)
    made = convert.to_tfrecord(data, tmp_path / "out", shards, compression)
    assert_same(list(TFRecordDataset(made.paths, made.features)), list(data))
    inferred = TFRecordDataset(made.paths).features
    assert inferred == TFRecordDataset(tmp_path / "in.tfrecord").features | {"shaped": inferred["shaped"]}


def test_the_extra_fields_are_plain_to_other_readers(tmp_path):
    (path,) = convert.to_mindrecord(awkward(tmp_path), tmp_path / "out").paths
    row = list(FileReader(path, columns=["maybe", "maybe_present", "ragged", "ragged_steps"]).get_next())[3]
    assert [np.asarray(value).tolist() for value in row.values()] == [-3, 1, [0, 0, 1, 0, 1, 2], [0, 1, 2, 3]]


def test_examples_are_copied_byte_for_byte(tmp_path):
    awkward(tmp_path)
    data, payloads = (TFRecordDataset(tmp_path / "in.tfrecord", raw=raw) for raw in (False, True))
    convert.to_tfrecord(data.source, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "in.tfrecord").read_bytes()
    made = convert.to_tfrecord(data.slice(1, None, 2).filter(lambda row: row["n"] > 4), tmp_path / "some", 3)
    assert list(TFRecordDataset(made.paths, raw=True)) == list(payloads)[5::2]
    convert.to_tfrecord(MindRecordDataset(convert.to_mindrecord(payloads, tmp_path / "m").paths), tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == (tmp_path / "in.tfrecord").read_bytes()


@pytest.mark.parametrize(("write", "dataset"), FORMATS)
def test_results_of_maps(write, dataset, tmp_path):
    def change(row):
        n = int(row["n"])
        return {"third": n / 3, "grid": torch.ones(n % 2 + 1, 2, dtype=torch.int16), "tags": ["a"] * (n % 3 + 1)}

    made = write(awkward(tmp_path).map(change), tmp_path / "out")
    expected = [change({"n": n}) for n in range(23)]
    stored = np.float32 if write is convert.to_tfrecord else np.float64
    expected = [row | {"third": stored(row["third"]), "grid": row["grid"].numpy()} for row in expected]
    assert_same(list(dataset(made.paths, made.features)), expected)


@pytest.mark.parametrize(("write", "_"), FORMATS)
@pytest.mark.parametrize("later", [{"v": 0.5}, {"v": "a"}, {"w": 1}, (1,)])
def test_a_map_that_changes_its_results_raises(write, _, later, tmp_path):
    data = awkward(tmp_path).map(lambda row: later if row["n"] > 9 else {"v": 1})
    with pytest.raises(SchemaError):
        write(data, tmp_path / "out" / "x")
    assert not os.listdir(tmp_path / "out")


def numbers(folder, count=10):
    with TFRecordWriter(folder / "numbers") as writer:
        writer.write_batch([{"n": n, "ids": [1, 2]} for n in range(count)])
    return TFRecordDataset(writer.paths)


def loosely_typed(row):
    n = int(row["n"])
    return {
        "float": n / 3,
        "floats": (n / 3, 0.5),
        "whole_first": [1, n / 3],
        "late_floats": [0.1] * n,
        "late_ints": list(range(n // 9)),
        "late_words": ["é"] * (n % 2),
        "late_steps": [[n, 1]] * (n % 3),
        "late_inside": [[], [0.5] * n],
        "never": [],
    }


def test_a_maps_results_are_stored_as_the_writer_stores_them(tmp_path):
    data = numbers(tmp_path).map(lambda row: loosely_typed(row) | {"late": row["n"] / 2 if row["n"] % 2 else None})
    with TFRecordWriter(tmp_path / "direct") as writer:
        writer.write_batch(data)
    made = convert.to_tfrecord(data, tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "direct").read_bytes()
    assert made.features["late"] == Feature("float64", encoding="tensor", optional=True)
    assert [row["late_present"] for row in TFRecordDataset(made.paths, made.features)] == [False, True] * 5


@pytest.mark.parametrize(("write", "dataset"), FORMATS)
def test_an_empty_first_list_has_the_type_of_later_ones(write, dataset, tmp_path):
    made = write(numbers(tmp_path).map(loosely_typed), tmp_path / "out")
    floats = "float32" if write is convert.to_tfrecord else "float64"
    dtypes = [*[floats] * 4, "int64", "str", "int64", floats, "bytes"]
    assert [feature.dtype for feature in made.features.values()] == dtypes
    for n, row in enumerate(dataset(made.paths, made.features)):
        for name, expected in loosely_typed({"n": n}).items():
            if name == "late_inside":
                assert [step.tolist() for step in row[name]] == expected
            else:
                np.testing.assert_array_equal(row[name], np.array(expected, made.features[name].numpy_dtype))


@pytest.mark.parametrize(("write", "dataset"), FORMATS)
def test_stages_that_keep_the_records_are_passed_over_and_nothing_waits(write, dataset, tmp_path, monkeypatch):
    monkeypatch.delattr(Backlog, "__init__")
    data = numbers(tmp_path).shard(0, 1).repeat(1).batch(5, drop_last=True)
    paths = write(data, tmp_path / "out", 3).paths
    assert [[row["n"] for row in dataset([path])] for path in paths] == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]


def test_forbidden_names_point_to_rename(tmp_path):
    data = awkward(tmp_path).rename({"image": "image/encoded"})
    with pytest.raises(SchemaError, match=r"dataset.rename\(\{'image/encoded': 'image_encoded'\}\)"):
        convert.to_mindrecord(data, tmp_path / "out")
    with pytest.raises(TypeError, match="a dataset or an iterable of dicts"):
        convert.to_tfrecord({"a": 1}, tmp_path / "out")


@pytest.mark.parametrize(("write", "dataset"), FORMATS)
def test_csv(write, dataset, tmp_path):
    (tmp_path / "in.csv").write_text("a,b,c\n1,0.1,x\n,2.5,é\n3,,z\n", encoding="utf-8")
    data = rio.CsvDataset(tmp_path / "in.csv")
    made = write(data, tmp_path / "out", 2)
    assert_same(list(dataset(made.paths, made.features)), list(data))
    with pytest.raises(FileExistsError):
        write(data, tmp_path / "out", 2)
    assert len(dataset(write(data.slice(0, 0), tmp_path / "none").paths)) == 0


@pytest.mark.parametrize(
    "name",
    [
        *("detection_missing_boxes", "scio_varying_keys", "sequence_gzip_no_kind", "sequence_ragged_gdmix"),
        *("sequence_autodl_images", "tfds_rlds_bridge", "tokens_bert_pretraining"),
    ],
)
def test_real_files_there_and_back(name, shared, tmp_path):
    data = TFRecordDataset(shared / "tfrecord" / name)
    data = data.slice(0, 50).rename({name: f"f{number}" for number, name in enumerate(data.features)})
    there = MindRecordDataset(convert.to_mindrecord(data, tmp_path / "m", 2).paths[0])
    back = convert.to_tfrecord(there, tmp_path / "t", 3)
    assert_same(list(there), list(data))
    assert_same(list(TFRecordDataset(back.paths, back.features)), list(data))


@pytest.mark.filterwarnings("ignore:left out")
def test_a_skipped_stretch_of_many_records_is_left_out_of_the_copy(tmp_path):
    with TFRecordWriter(tmp_path / "in") as writer:
        writer.write_batch({"n": np.arange(20)})
    data = (tmp_path / "in").read_bytes()
    size = len(data) // 20
    (tmp_path / "in").write_bytes(data[: 5 * size] + b"x" * 3 * size + data[8 * size :])
    made = convert.to_tfrecord(TFRecordDataset(tmp_path / "in", skip_damaged=3), tmp_path / "out")
    assert [record["n"] for record in TFRecordDataset(made.paths)] == [*range(5), *range(8, 20)]
