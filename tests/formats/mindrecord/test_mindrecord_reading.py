import json
import os
import pickle
import shutil
import tarfile

import fsspec
import numpy as np
import pytest
from mindrecord_support import SCHEMA, plain, read, rows, write
from torch.utils.data import DataLoader

from benchmarks.remote.server import Server
from torchrec_io import CorruptRecordError, Feature, MindRecordDataset, SchemaError
from torchrec_io.formats.mindrecord import index
from torchrec_io.formats.mindrecord.source import MindRecordSource
from torchrec_io.mindrecord import FileReader

SETS = [
    "basic",
    "default_sizes",
    "no_blob",
    "blob_only",
    "single_int_array",
    "all_dtypes",
    "shapes",
    "extreme_ints",
    "special_floats",
    "empty_values",
    "unicode",
    "shards_4",
    "shards_11",
    "shards_4_one_row",
    "no_rows",
    "no_rows_shards_4",
    "appended",
    "multi_page_blob",
    "multi_page_raw",
    "index_fields",
    "mindspore_1_0_0",
    "public/v2_int_arrays",
    "public/graph",
]


@pytest.mark.parametrize("name", SETS)
def test_reference_sets(name, shared, tmp_path):
    folder = shared / "mindrecord" / name
    with open(folder / "expected.jsonl", encoding="utf-8") as lines:
        expected = list(map(json.loads, lines))
    if name == "default_sizes":
        with tarfile.open(folder / "data.tar.gz") as archive:
            archive.extractall(folder := tmp_path, filter="data")
    last = str(max(folder.rglob("*.db")))[:-3]
    schema = FileReader(last).schema()
    narrow = [name for name, spec in schema.items() if spec == {"type": "float32"}]

    def rounded(records):
        return [record | {name: float(np.float32(record[name])) for name in narrow} for record in records]

    np.testing.assert_equal(
        *(map(rounded, [read(last), expected]) if name == "special_floats" else [read(last), expected])
    )
    for files in (last, os.path.dirname(last), os.path.dirname(last) + "/*"):
        records = list(MindRecordDataset(files))
        np.testing.assert_equal(plain(records), rounded(expected))
        for field, spec in schema.items() if records else ():
            assert spec["type"] in ("string", "bytes") or records[0][field].dtype == spec["type"]


@pytest.mark.parametrize(
    ("name", "cause"), [("encrypted", r"encrypted \(AES-GCM\)"), ("public/prerelease_schema", "pre-release")]
)
def test_refused_by_name(name, cause, shared):
    with pytest.raises(CorruptRecordError, match=cause):
        MindRecordDataset(shared / "mindrecord" / name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (bytes(100), "never called commit"),
        (b"SQLite format 3\0", "SQLite index"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (b"a,b\n1,2\n", "not a MindRecord"),
        (b'\xff\0\0\0\0\0\0\0{"head', "cut short"),
        (b"\2\0\0\0\0\0\0\0{}", "lacks 'version'"),
    ],
)
def test_other_files_are_named_for_what_they_are(content, cause, tmp_path):
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(CorruptRecordError, match=cause):
        MindRecordDataset(tmp_path / "x")


def numbers(files, **options):
    return [int(record["n"]) for record in MindRecordDataset(files, **options)]


def test_spellings_of_a_set(tmp_path):
    paths = write(tmp_path / "a", rows(8), 4)
    write(tmp_path / "b", rows(4, 8), 2)
    for path in tmp_path.glob("*.db"):
        path.unlink()
    assert numbers(paths[2]) == numbers(paths) == numbers(f"{tmp_path}/a*") == list(range(8))
    assert numbers(tmp_path) == numbers(f"{tmp_path}/*0") == list(range(12))
    assert numbers([paths[3], paths[1]]) == [6, 7, 2, 3]
    with pytest.raises(ValueError, match="matches 2 of the 4 shards"):
        numbers(f"{tmp_path}/a[01]")


def test_missing_renamed_and_foreign_shards(tmp_path):
    paths = write(tmp_path / "a", rows(8), 4)
    shutil.copy(paths[1], tmp_path / "copy")
    for files in (tmp_path / "copy", tmp_path):
        with pytest.raises(CorruptRecordError, match=r"copy.*written as 'a1'"):
            numbers(files)
    assert numbers([tmp_path / "copy"]) == [2, 3]
    os.replace(tmp_path / "copy", paths[2])
    with pytest.raises(CorruptRecordError, match=r"a2.*not shard 2"):
        numbers(paths[0])
    os.unlink(paths[2])
    for files in (paths[0], f"{tmp_path}/a*"):
        with pytest.raises(FileNotFoundError, match="'a2' is missing"):
            numbers(files)


def test_a_renamed_single_file_is_itself_read(tmp_path):
    write(tmp_path / "a", rows(3))
    os.rename(tmp_path / "a", tmp_path / "old")
    write(tmp_path / "a", rows(2, 10), overwrite=True)
    assert numbers(tmp_path / "old") == [0, 1, 2]


def test_sets_with_other_fields_are_refused(tmp_path):
    write(tmp_path / "a", rows(1))
    write(tmp_path / "b", rows(1), schema=SCHEMA | {"n": {"type": "int32"}})
    with pytest.raises(SchemaError, match=r"feature 'n'.*int32.*int64"):
        numbers(tmp_path)


def test_features(tmp_path):
    schema = {"raw": {"type": "bytes"}, "dims": {"type": "int32", "shape": [2]}, "n": {"type": "int64"}}
    path = write(tmp_path / "a", [{"raw": np.arange(6, dtype="<u2").tobytes(), "dims": [2, 3], "n": 300}], 1, schema)
    assert list(MindRecordDataset(path, ["n", "dims"]).head()[0]) == ["n", "dims"]
    asked = {"raw": Feature("uint16", "dims", encoding="raw"), "other": Feature("int8", default=7)}
    assert plain(MindRecordDataset(path, asked)) == [{"raw": [[0, 1, 2], [3, 4, 5]], "other": 7}]
    assert plain(MindRecordDataset(path, {"other": asked["other"]})) == [{"other": 7}]
    with pytest.raises(SchemaError, match=r"'dim'.*nearest names are 'dims'"):
        MindRecordDataset(path, ["dim"]).head()
    with pytest.raises(SchemaError, match=r"record 0, byte offset 49152, feature 'n'.*300"):
        MindRecordDataset(path, {"n": Feature("int8"), ...: ...}).head()


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_batches_on_two_ranks(workers, tmp_path):
    data = rows(3000)
    dataset = pickle.loads(pickle.dumps(MindRecordDataset(write(tmp_path / "a", data, 3)[1]))).shuffle()
    seen = []
    for rank in range(2):
        for batch in DataLoader(dataset.shard(rank, 2).batch(max_tokens=999, by="ids"), None, num_workers=workers):
            for n, ids, length, text in zip(batch["n"].tolist(), batch["ids"], batch["ids_length"], batch["text"]):
                assert (ids[:length].tolist(), text) == (data[n]["ids"].tolist(), data[n]["text"])
                seen.append(n)
    assert sorted(seen) == list(range(3000)) != seen


def test_only_features_that_are_not_stored(tmp_path):
    ds = MindRecordDataset(write(tmp_path / "a", rows(3000))[0], {"other": Feature("int64", default=7)})
    assert [batch["other"].tolist() for batch in ds.shuffle().batch(3000)] == [[7] * 3000]


def test_fingerprint_follows_content(tmp_path):
    paths = [write(tmp_path / name / "a", rows(9, start))[0] for name, start in zip("xyz", (450, 450, 900))]
    first, copy, other = (MindRecordSource.open(path).fingerprint for path in paths)
    assert first == copy != other


@pytest.mark.parametrize("skip_damaged", [0, 5])
def test_the_fingerprint_and_layout_that_stored_states_hold(tmp_path, skip_damaged):
    source = MindRecordSource.open(write(tmp_path / "a", rows(3000), 2)[0], skip_damaged=skip_damaged)
    assert source.fingerprint == "ed716cdebdb4a267"
    assert (source.layout.counts.tolist(), source.layout.sizes.tolist()) == ([1500, 1500], [131714, 133417])


def test_a_preview_indexes_only_the_first_group(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("torchrec_io.storage.index._QUICK_BYTES", 0)
    dataset = MindRecordDataset(write(tmp_path / "a", rows(3000), 2)[0])
    assert plain(dataset.head(5)) == plain(rows(5))
    assert len(dataset.source.preview(5)) < 1000 and plain(dataset.head(2000)) == plain(rows(2000))
    assert not list(cache.glob("index-*"))


def test_urls(tmp_path, cache):
    write(tmp_path / "a", rows(900), 3)
    memory, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for path in tmp_path.glob("a*"):
        memory.pipe(f"{url}/{path.name}", path.read_bytes())
    assert plain(MindRecordDataset(f"{url}/a1").head(3)) == plain(rows(3))
    assert not list(cache.glob("plain-*"))
    assert numbers(f"{url}/a1") == numbers(f"{url}/a*") == list(range(900))
    assert numbers([f"{url}/a1"]) == list(range(300, 600))
    memory.rm(url, recursive=True)


def numbered(count):
    return [row | {"data": bytes([row["n"] % 256]) * (row["n"] % 900)} for row in rows(count)]


@pytest.mark.parametrize("count", [2, 900])
def test_a_saved_index_serves_copies_and_urls(tmp_path, cache, monkeypatch, count):
    paths = write(tmp_path / "data" / "a", numbered(count), 3)
    state = MindRecordDataset(paths[0]).state_dict()
    assert MindRecordDataset(paths[:1]).save_index() == MindRecordDataset(paths[1:]).batch(2).save_index()
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(cache)
    monkeypatch.delattr(index.Pages, "walk")
    with Server(tmp_path / "data") as server:
        for files in (tmp_path / "data", tmp_path / "copy", f"{server.url}/a0"):
            ds = MindRecordDataset(files)
            assert ds.state_dict() == state and not list(cache.glob("plain-*"))
            assert plain(ds) == plain(numbered(count))


def test_a_saved_index_is_never_used_for_other_rows(tmp_path, cache):
    """Reversed rows fill their pages just as far, so only the checksum tells the files apart."""
    (path,) = write(tmp_path / "data" / "a", numbered(30))
    MindRecordDataset(path).save_index()
    write(path, numbered(30)[::-1], overwrite=True)
    assert numbers(path) == list(range(30))[::-1]
    with Server(tmp_path / "data") as server:
        with pytest.raises(CorruptRecordError, match=r"save_index\(\) again"):
            numbers(f"{server.url}/a")
        MindRecordDataset(path).save_index()
        assert numbers(f"{server.url}/a") == numbers(path)


def test_a_saved_index_of_other_pages_is_passed_over(tmp_path, cache):
    (path,) = write(tmp_path / "data" / "a", [rows(1)[0] | {"text": "t" * 50}] * 2)
    MindRecordDataset(path).save_index()
    size = os.path.getsize(path)
    write(path, [rows(1)[0] | {"text": "t" * 5}] * 3, overwrite=True)
    os.truncate(path, size)
    with Server(tmp_path / "data") as server:
        assert numbers(f"{server.url}/a") == [0, 0, 0]


def test_file_reader(tmp_path):
    paths = write(tmp_path / "a", rows(10), 4)
    with FileReader(paths[3], columns=["text", "ids", "n"]) as reader:
        assert (reader.len(), reader.schema()) == (10, SCHEMA)
        first = next(reader.get_next())
        assert list(first) == ["text", "ids", "n"] and type(first["n"]) is int and first["ids"].flags.writeable
        assert len(list(reader.get_next())) == 9 and not list(reader.get_next())
    reader = FileReader(paths[0])
    started = reader.get_next()
    next(started)
    reader.close()
    assert not list(started) and not list(reader.get_next())
    with pytest.raises(SchemaError, match="'nope'"):
        FileReader(paths[0], columns=["nope"])
    with pytest.raises(FileNotFoundError):
        FileReader(tmp_path / "nothing")
    os.unlink(paths[2] + ".db")
    with pytest.raises(FileNotFoundError, match=r"a2\.db"):
        FileReader(paths[0])


def test_lookup(tmp_path):
    data = rows(40)
    data[7]["text"] = data[33]["text"] = "x' OR '1'='1"
    paths = write(tmp_path / "a b#%", data, 4)
    before = sorted(tmp_path.iterdir())
    reader = FileReader(paths[0])
    assert plain(reader.find("text", "x' OR '1'='1")) == plain([data[7], data[33]])
    assert [row["text"] for row in reader.find("n", np.int64(21))] == ["row 21"] and not list(reader.find("n", -1))
    assert sorted(tmp_path.iterdir()) == before
    with pytest.raises(SchemaError, match="not among the index fields"):
        reader.find("n_0 = 1 --", 1)
    shutil.copy(paths[1] + ".db", paths[0] + ".db")
    with pytest.raises(CorruptRecordError, match="disagrees"):
        list(reader.find("n", 12))


def test_lookup_in_a_reference_set(shared):
    path = shared / "mindrecord/index_fields/data.mindrecord1"
    everything = read(path)
    for field in MindRecordSource.open(path).shards[0].header.index_fields:
        value = everything[5][field]
        assert plain(FileReader(path).find(field, value)) == [row for row in everything if row[field] == value]
