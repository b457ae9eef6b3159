"""Directories that the real TFDS has built read back equal to what it reads."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import plain

import torchrec_io as rio


@pytest.fixture(scope="module")
def built(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    oracle("tensorflow", Path(__file__).with_name("build_with_tfds.py").read_text(), folder)
    return folder


@pytest.fixture(scope="module")
def expected(built):
    return pickle.loads((built / "read.pickle").read_bytes())


def comparable(value):
    """TFDS gives all text as bytes."""
    value = plain(value)
    return (
        [comparable(part) for part in value]
        if isinstance(value, list)
        else value.encode()
        if type(value) is str
        else value
    )


def assert_same(ds, expected):
    records = list(ds)
    assert len(records) == len(expected) == 5
    for record, theirs in zip(records, expected):
        assert record.keys() == theirs.keys()
        for name, value in theirs.items():
            if name == "jpeg":  # TensorFlow decodes with a faster and rougher transform.
                assert np.abs(record[name].astype(int) - value).mean() < 1.5
                continue
            if name == "depth" or name == "steps/depth":  # TFDS's own reading adds an axis.
                value = np.reshape(value, record[name].shape)
            assert comparable(record[name]) == comparable(value), name
            if isinstance(value, np.ndarray | np.generic) and not isinstance(record[name], list | bytes | str):
                assert (record[name].dtype, record[name].shape) == (value.dtype, value.shape), name


@pytest.mark.parametrize("name", ["tensors", "media", "sequences", "episodes"])
def test_every_feature_type_reads_as_in_tfds(built, expected, name, tmp_path):
    ds = rio.TFDSDataset(built / name / "1.0.0", decode_images=True)
    assert_same(ds, expected[name])
    assert_same(rio.TFDSDataset(built / name / "1.0.0", features=ds.features), expected[name])

    shutil.copytree(built / name / "1.0.0", tmp_path / "mixed")
    (tmp_path / "mixed" / "mixed.json").replace(tmp_path / "mixed" / "features.json")
    assert rio.TFDSDataset(tmp_path / "mixed", decode_images=True).features == ds.features


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("name", ["tensors", "media", "sequences", "episodes"])
def test_batches_are_the_collated_records(built, name, decode):
    ds = rio.TFDSDataset(built / name / "1.0.0", decode_images=decode)
    ds = rio.TFDSDataset(built / name / "1.0.0", features={k: f for k, f in ds.features.items() if k != "any_channels"})
    assert plain(next(iter(ds.batch(5)))) == plain(rio.PadCollate(ds.features)(list(ds)))


@pytest.mark.parametrize("pad", [None, "both"])
@pytest.mark.filterwarnings("ignore:1 of 5 episodes")
def test_windows_of_every_kind_of_step(built, expected, pad):
    ds = rio.TFDSDataset(built / "episodes" / "1.0.0", decode_images=True).windows(3, pad=pad)
    wanted = []
    for episode in expected["episodes"]:
        count = len(episode["steps/action"])
        for start in range(-2, count) if pad else range(count - 2):
            steps = np.arange(start, start + 3).clip(0, count - 1)
            wanted.append({k: [v[t] for t in steps] for k, v in episode.items() if k not in ("meta/id", "steps/depth")})
    alone = [ds.indexed()[i] for i in range(len(ds))]
    for records in (list(ds), alone):
        assert [{k: comparable(r[k]) for k in wanted[0]} for r in records] == [
            {k: comparable(v) for k, v in window.items()} for window in wanted
        ]
    assert plain(next(iter(ds.batch(50)))) == plain(rio.PadCollate(ds.features)(alone))


def test_splits_choose_the_records_that_tfds_does(built, expected):
    for split, numbers in expected["splits"].items():
        ds = rio.TFDSDataset(built / "counted" / "1.0.0", split)
        found = [int(record["n"]) for record in ds]
        assert len(ds) == len(numbers) and [record["n"] for record in ds.head(3)] == found[:3]
        assert (sorted(found) == sorted(numbers)) if split == "all" else (found == numbers), split


def test_class_names(built):
    assert rio.TFDSDataset(built / "media" / "1.0.0").class_names == {
        "label": ["cat", "a dog", "émeu"],
        "mask": ["sky", "road"],
        "numbered": ["0", "1", "2", "3", "4"],
        "objects/kind/name": ["cup", "fork"],
    }


def test_what_tfds_itself_cannot_read_back(built):
    with pytest.raises(rio.SchemaError, match=r"'unsized'.*whose sizes TFDS does not store"):
        rio.TFDSDataset(built / "unusual" / "1.0.0")
    ds = rio.TFDSDataset(built / "unusual" / "1.0.0", features={"unsized": rio.Feature("int32", (None, 2)), ...: ...})
    assert ds.features["pairs"] == rio.Feature("int32", (None, 2))
    for record in ds:
        i = int(record["number"])
        pairs, maybe = [[i, k] for k in range(i + 1)], {"maybe": [i if i % 2 else -1] * 2, "maybe_present": bool(i % 2)}
        assert plain(record) == {"number": i, "pairs": pairs, "unsized": [[i, i]], **maybe}


def test_features_read_in_another_way(built, expected):
    features = {"steps/state": rio.Feature("float32", (None, 2)), "steps/contacts": rio.Feature("int8", (None, None))}
    features["steps/views"] = rio.Feature("uint8", (4, 4, 3), encoding="image", resize="nearest")
    features["steps/instruction"] = rio.Feature("bytes", (None,))
    record, theirs = (
        rio.TFDSDataset(built / "episodes" / "1.0.0", features=features).head(1)[0],
        expected["episodes"][0],
    )
    assert plain(record["steps/state"]) == plain(np.float32(theirs["steps/state"]))
    assert plain(record["steps/contacts"]) == plain(theirs["steps/contacts"])
    assert record["steps/contacts"][0].dtype == np.int8
    assert plain(record["steps/views"]) == [plain(v.repeat(2, 1).repeat(2, 2)) for v in theirs["steps/views"]]
    assert record["steps/instruction"] == theirs["steps/instruction"]
    with pytest.raises(rio.SchemaError, match="cannot be read as"):
        rio.TFDSDataset(built / "episodes" / "1.0.0", features={"steps/grid": rio.Feature("int64")})


@pytest.mark.parametrize("name", ["sequences", "episodes"])
def test_array_record_directories_hold_the_same_records(built, expected, name):
    assert not list((built / "array_record").rglob("*tfrecord*"))
    assert_same(rio.TFDSDataset(built / "array_record" / name / "1.0.0", decode_images=True), expected[name])


@pytest.mark.filterwarnings("ignore:1 of 4 episodes")
def test_array_record_directories_have_the_same_splits_and_windows(built, expected):
    for split, numbers in expected["splits"].items():
        assert [record["n"] for record in rio.TFDSDataset(built / "array_record/counted/1.0.0", split)] == numbers
    ours, theirs = (
        rio.TFDSDataset(folder / "episodes/1.0.0", "train[1:]", decode_images=True).windows(2).shuffle(seed=1)
        for folder in (built / "array_record", built)
    )
    assert len(ours) > 10 and plain(list(ours)) == plain(list(theirs))


def test_c4(shared):
    folder = shared / "tfrecord" / "tfds_c4_text"
    stored = rio.TFRecordDataset(folder / "*validation.tfrecord*")
    ds = rio.TFDSDataset(folder, "validation", {"url": rio.Feature("bytes"), ...: ...})
    assert list(ds) == [{"url": r["url"], "text": r["text"].decode()} for r in stored]
    assert len(ds) == json.loads((folder / "expected.json").read_text())["records"]
    with pytest.raises(FileNotFoundError, match=r"train\.tfrecord-00000-of-00008"):
        rio.TFDSDataset(folder)


def test_bridge(shared):
    folder = shared / "tfrecord" / "tfds_rlds_bridge"
    stored = list(rio.TFRecordDataset(folder / "*.tfrecord*"))
    windows = list(rio.TFDSDataset(folder, "train+val", decode_images=True).windows(4))
    assert len(windows) == 70 and windows[0]["steps/observation/image_0"].shape == (4, 64, 64, 3)
    for number, window in enumerate(windows):
        episode, start = divmod(number, 7)
        assert plain(window["steps/action"]) == plain(stored[episode]["steps/action"].reshape(10, 7)[start : start + 4])
