"""Metadata in each spelling, shards that are indexed when reached, and directories that are wrong."""

import json
import pickle
import shutil

import pytest
from made_up import CLASSES, named, node, sequence, shape, tensor, write_counted, write_directory
from support import all_ids, example, floats, ints, plain, strings
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io import Feature


def old(class_name, content):
    return {"type": f"{CLASSES}.{class_name}", "content": content}


def edit_info(folder, change):
    info = json.loads((folder / "dataset_info.json").read_text())
    change(info)
    (folder / "dataset_info.json").write_text(json.dumps(info))


def test_the_old_spelling_and_content_in_strings(tmp_path):
    box = old("BBoxFeature", {"shape": [4], "dtype": "float32"})
    tokens = {"shape": shape(None), "dtype": "int32"}
    content = {
        "audio": old("Audio", {"file_format": None, "shape": [None], "dtype": "int64", "sample_rate": None}),
        "image": old("Image", {"shape": [None, None, 3], "dtype": "uint8", "encoding_format": None}),
        "label": old("ClassLabel", {"num_classes": 2}),
        "many": old("TranslationVariableLanguages", {"languages": ["en"]}),
        "objects": old("Sequence", {"feature": old("FeaturesDict", {"box": box}), "length": None}),
        "pair": old("Translation", {"languages": ["de"]}),
        "text": old("Text", {}),
        "tokens": {**old("Tensor", json.dumps(tokens)), "proto_cls": "tensorflow_datasets.TensorFeature"},
        "type": old("feature.Tensor", {"shape": [], "dtype": "string"}),
        "video": old("Video", {"shape": [None, 4, 4, 3], "encoding_format": "png", "ffmpeg_extra_args": []}),
    }
    assert rio.TFDSDataset(
        write_directory(tmp_path, old("FeaturesDict", content), []), decode_images=True
    ).features == {
        "audio": Feature("int64", (None,)),
        "image": Feature("uint8", (None, None, 3), encoding="image"),
        "label": Feature("int64"),
        "many/language": Feature("str", (None,)),
        "many/translation": Feature("str", (None,)),
        "objects/box": Feature("float32", (None, 4)),
        "pair/de": Feature("str"),
        "text": Feature("str"),
        "tokens": Feature("int32", (None,)),
        "type": Feature("bytes"),
        "video": Feature("uint8", (None, 4, 4, 3), encoding="image"),
    }


@pytest.mark.slow
def test_lazy_audio_is_its_file_and_a_custom_class_can_be_left_out(tmp_path):
    audio = node("Audio", audio={"shape": shape(None), "dtype": "int64", "encoding": "NONE", "lazyDecode": True})
    features = named({"sound": audio, "own": {"pythonClassName": "mine.Graph", "jsonFeature": {"json": "{}"}}})
    folder = write_directory(tmp_path, features, [[example(sound=strings(b"RIFF"), own=ints(3))]])
    with pytest.raises(rio.SchemaError, match=r"'own'.*'Graph'"):
        rio.TFDSDataset(folder)
    assert list(rio.TFDSDataset(folder, features=["sound"])) == [{"sound": b"RIFF"}]
    assert list(rio.TFDSDataset(folder, features={"own": Feature("int64")})) == [{"own": 3}]
    with pytest.raises(rio.SchemaError, match="nearest names are 'sound'"):
        rio.TFDSDataset(folder, features=["sounds"])


@pytest.mark.parametrize("count", [9, 11])
def test_a_shard_that_disagrees_raises_when_it_is_reached(tmp_path, count):
    folder = write_counted(tmp_path, 3, 10)
    edit_info(folder, lambda info: info["splits"][0].update(shardLengths=["10", "10", str(count)]))
    ds, seen = rio.TFDSDataset(folder), []
    assert len(ds) == 20 + count
    with pytest.raises(rio.CorruptRecordError, match=rf"00002-of-00003: .* 10 records, but .* gives it {count}"):
        seen.extend(int(record["id"]) for record in ds)
    assert seen == list(range(20))


@pytest.mark.parametrize("skip_damaged", [0, 5])
def test_the_fingerprint_and_layout_that_stored_states_hold(tmp_path, skip_damaged):
    source = rio.TFDSDataset(write_counted(tmp_path, 3, 10), "train[5:25]", skip_damaged=skip_damaged).source
    assert source.fingerprint == "00a5a63ac19f6185"
    assert (source.layout.counts.tolist(), source.layout.sizes.tolist(), source.layout.access.name) == (
        [5, 10, 5],
        [310] * 3,
        "WHOLE",
    )


def damaged_directory(folder):
    """Of 40 records of 31 bytes: a bad payload, three without framing, a cut end and an emptied shard."""
    shards = sorted(write_counted(folder, 4, 10).glob("*tfrecord*"))
    first, second, third = (bytearray(shard.read_bytes()) for shard in shards[:3])
    first[2 * 31 + 20] ^= 1
    second[31 : 4 * 31] = bytes(3 * 31)
    for shard, data in zip(shards, [first, second, third[: 8 * 31], b""]):
        shard.write_bytes(data)
    return folder, {2, 11, 12, 13, *range(28, 40)}


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize(("start", "stop"), [(0, 40), (0, 2), (2, 3), (3, 12), (5, 15), (13, 29), (27, 35), (30, 40)])
def test_a_slice_loses_just_its_damaged_records(tmp_path, monkeypatch, start, stop):
    monkeypatch.setattr("torchrec_io.storage.index._QUICK_BYTES", 0)
    folder, lost = damaged_directory(tmp_path)
    ds = rio.TFDSDataset(folder, f"train[{start}:{stop}]", skip_damaged=16)
    intact = [n for n in range(start, stop) if n not in lost]
    assert all_ids(ds.head(9)) == intact[:9]
    assert len(ds) == len(intact) and all_ids(ds) == sorted(all_ids(ds.shuffle().batch(3))) == intact


def test_damage_is_counted_and_named(tmp_path):
    folder, _ = damaged_directory(tmp_path)
    ds = rio.TFDSDataset(folder, skip_damaged=16)
    with pytest.warns(UserWarning, match="left out 16 damaged.*00000-of-00004, record 2,"):
        assert len(ds.damaged) == 4
    assert "has 8 records, but dataset_info.json gives it 10" in ds.damaged[2]
    with pytest.raises(rio.CorruptRecordError, match=r"00003-of-00004.*skip_damaged=15"):
        len(rio.TFDSDataset(folder, skip_damaged=15))


def test_a_shuffled_run_starts_with_one_window_of_shards(tmp_path, cache):
    folder = write_counted(tmp_path / "data", 40, 100)
    ds = rio.TFDSDataset(folder).shuffle(window_bytes=10_000).batch(64)
    assert len(ds) == 63 and ds.state_dict() and not list(cache.glob("shard-*"))
    next(iter(ds))
    assert 0 < len(list(cache.glob("shard-*"))) <= 4
    assert sorted(all_ids(ds)) == list(range(4000))


def test_slices_among_ranks_and_workers_and_after_a_resume(tmp_path):
    folder = write_counted(tmp_path / "data", 5, 20)
    ds = pickle.loads(pickle.dumps(rio.TFDSDataset(folder, "train[10:45]+train[90%:]"))).shuffle().batch(4)
    ranks = [DataLoader(ds.shard(rank, 2), batch_size=None, num_workers=2 * rank) for rank in range(2)]
    assert sorted(all_ids(ranks[0]) + all_ids(ranks[1])) == [*range(10, 45), *range(90, 100)]

    batches = iter(ds)
    next(batches)
    state, copy = ds.state_dict(), shutil.copytree(folder, tmp_path / "copy")
    resumed = rio.TFDSDataset(copy, "train[10:45]+train[90%:]").shuffle().batch(4)
    resumed.load_state_dict(state)
    assert all_ids(resumed) == all_ids(batches)
    with pytest.raises(ValueError, match="fingerprint"):
        rio.TFDSDataset(copy, "train[11:46]+train[90%:]").shuffle().batch(4).load_state_dict(state)


def test_a_directory_behind_a_url(tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", write_counted(tmp_path / "made" / "1.0.0", 3, 50).parent)
    ds = rio.TFDSDataset(f"zip://1.0.0/::{archive}", "train[40:]")
    assert all_ids(ds.head(2)) == [40, 41]
    assert sorted(all_ids(ds.shuffle().batch(7))) == list(range(40, 150))


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("validation", r"no split 'validation'; its splits are \['train'\]"),
        ("train[:101]", "reaches past"),
        ("train[:120%]", "reaches past"),
        ("train[5shard]", "reaches past"),
        ("train[1:50%]x", "is not like"),
        ("train[1.5:]", "whole numbers"),
        ("train[1shard:50%]", "one unit"),
    ],
)
def test_bad_splits(tmp_path, split, message):
    with pytest.raises(ValueError, match=message):
        rio.TFDSDataset(write_counted(tmp_path, 5, 20), split)


def test_an_empty_slice(tmp_path):
    ds = rio.TFDSDataset(write_counted(tmp_path, 2, 3), "train[:1%]")
    assert (len(ds), list(ds.shuffle().batch(2)), ds.head(), list(ds.features)) == (0, [], [], ["id"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: info.update(fileFormat="parquet"), "stored as Parquet"),
        (lambda info: info.pop("name"), "dataset_info.json: .*'name' is missing"),
        (lambda info: info["splits"][0].update(shardLengths=["many"]), "dataset_info.json: .*'many'"),
        (lambda info: info["splits"][0].update(shardLengths=[str(10**12)]), "only 93 bytes"),
        (lambda info: info["splits"][0].update(filepathTemplate="../{SPLIT}"), "not the name of a file in"),
    ],
)
def test_bad_metadata(tmp_path, change, message):
    edit_info(write_counted(tmp_path, 1, 3), change)
    with pytest.raises(rio.RecordError, match=message):
        rio.TFDSDataset(tmp_path)


def test_missing_and_cut_metadata(tmp_path):
    folder = write_counted(tmp_path / "made" / "1.0.0", 1, 3)
    with pytest.raises(FileNotFoundError, match=r"one version.*made/1\.0\.0"):
        rio.TFDSDataset(folder.parent)
    (folder / "features.json").write_text('{"featuresDict": {')
    with pytest.raises(rio.CorruptRecordError, match=r"features\.json: this is not what TFDS writes"):
        rio.TFDSDataset(folder)
    (folder / "features.json").unlink()
    with pytest.raises(FileNotFoundError, match="TFRecordDataset"):
        rio.TFDSDataset(folder)


@pytest.mark.parametrize("lengths", [(2, 2), (4, -1), (2**62, 2**62, 2**62, 2**62 + 3), ()])
def test_row_lengths_must_add_up(tmp_path, lengths):
    def record(*sizes):
        return example(**{"x/ragged_flat_values": floats(1, 2, 3), "x/ragged_row_lengths_0": ints(*sizes)})

    features = named({"x": sequence(sequence(tensor("float32")))})
    records = iter(rio.TFDSDataset(write_directory(tmp_path, features, [[record(2, 0, 1), record(*lengths)]])))
    assert plain(next(records)) == {"x": [[1, 2], [], [3]]}
    with pytest.raises(rio.SchemaError, match=r"record 1, .*'x'.*adds up to"):
        next(records)
