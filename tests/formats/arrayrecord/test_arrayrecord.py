"""Files of the real `array_record` writer: their records, the promises of a pass, damage, and URLs."""

import json
import os
import pickle
import random
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from array_record.python.array_record_module import ArrayRecordReader
from made_up import EPISODE, episode, named, tensor, write_array_records, write_directory, write_episodes
from support import all_ids, drain, example, floats, ints, plain, steps_of, strings, write_payloads
from torch.utils.data import DataLoader

import torchrec_io as rio
from benchmarks.remote.server import Server
from torchrec_io.formats.arrayrecord import package

FEATURES = {"id": rio.Feature("int64")}


def payload(i, size=20):
    return example(id=ints(i), x=ints(*range(i % 5)), pad=strings(random.Random(i).randbytes(size)))


def write_set(folder, counts, options="group_size:1", size=20):
    folder.mkdir(exist_ok=True)
    for file in range(len(counts)):
        ids = range(sum(counts[:file]), sum(counts[: file + 1]))
        path = folder / f"x.array_record-{file:05}-of-{len(counts):05}"
        write_array_records(path, [payload(i, size) for i in ids], options)
    return folder


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize(
    "options",
    [
        "",
        "group_size:3,uncompressed",
        "group_size:16,brotli:2",
        "group_size:65536,snappy",
        "group_size:20,transpose:true",
        "group_size:30,pad_to_block_boundary:true",
    ],
)
def test_every_way_of_writing_reads_as_the_same_examples_in_a_tfrecord(tmp_path, options):
    ds = rio.ArrayRecordDataset(write_set(tmp_path / "data", [70, 0, 1, 29], options))
    theirs = rio.TFRecordDataset(write_payloads(tmp_path / "same.tfrecord", map(payload, range(100))))
    assert (len(ds), ds.features) == (100, theirs.features)
    assert plain(list(ds)) == plain(list(theirs))
    for use in (lambda d: d.batch(7), lambda d: d.batch(max_tokens=16, by="x")):
        assert plain(list(use(ds.shuffle(seed=3)))) == plain(list(use(theirs.shuffle(seed=3))))
    assert all_ids(ds.indexed().__getitems__([99, 3, 70, 3])) == [99, 3, 70, 3]


def test_raw_payloads_are_those_of_the_package(tmp_path):
    payloads = [b"", b"\xff" * 200_000, b"no example"]
    path = write_array_records(tmp_path / "any name", payloads)
    assert [r["record"] for r in rio.ArrayRecordDataset(path, None, True)] == ArrayRecordReader(str(path)).read_all()
    with pytest.raises(rio.SchemaError, match=r"any name, record 1, .*raw=True"):
        list(rio.ArrayRecordDataset(path))
    with pytest.raises(ValueError, match="takes no features"):
        rio.ArrayRecordDataset(path, ["id"], raw=True)


def test_c4(shared):
    (path,) = (shared / "tfrecord" / "tfds_c4_text").glob("*.array_record*")
    assert [r["record"] for r in rio.ArrayRecordDataset(path, raw=True)] == ArrayRecordReader(str(path)).read_all()
    assert "text" in rio.ArrayRecordDataset(path).features


def test_the_package_is_asked_for_by_its_extra(tmp_path, monkeypatch):
    folder = write_counted(tmp_path / "tfds", [2])
    monkeypatch.setitem(sys.modules, "array_record.python", None)
    for make in (rio.ArrayRecordDataset, rio.TFDSDataset):
        with pytest.raises(ImportError, match=r"torchrec_io\[arrayrecord\]"):
            make(folder)


@pytest.mark.parametrize(("group", "start"), [(1, "fork"), (50, "fork"), (50, "spawn")])
def test_workers_give_the_same_batches(tmp_path, group, start):
    ds = rio.ArrayRecordDataset(write_set(tmp_path, [120, 80], f"group_size:{group}"), FEATURES)
    expected = steps_of(ds.shuffle(seed=1).batch(16))
    assert ds.indexed()[5]["id"] == 5  # The workers inherit an open file, and none of the package's threads.
    workers = {"num_workers": 1 + (start == "fork"), "multiprocessing_context": start, "timeout": 120}
    assert steps_of(drain(DataLoader(ds.shuffle(seed=1).batch(16), None, **workers))) == expected


def test_threads_share_few_descriptors_over_many_files(tmp_path):
    first = write_array_records(tmp_path / "0", [payload(0), payload(1)])
    for file in range(1, 300):
        os.link(first, tmp_path / str(file))
    records, before = rio.ArrayRecordDataset(tmp_path, FEATURES).indexed(), descriptors()
    ids, limits = random.Random(0).choices(range(600), k=600), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * before + 64, limits[1]))
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all_ids(pool.map(records.__getitem__, ids)) == [i % 2 for i in ids]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(all_ids(rio.ArrayRecordDataset(tmp_path, FEATURES).shuffle().batch(64))) == 600
    assert descriptors() <= before + (2 * before + 64) // 4


def test_a_shuffled_pass_decompresses_a_large_group_once(tmp_path, cache, monkeypatch):
    ds, reads = rio.ArrayRecordDataset(write_set(tmp_path / "data", [1500], "group_size:500"), FEATURES), []
    read = package.OpenFile.read
    monkeypatch.setattr(package.OpenFile, "read", lambda self, ids: reads.extend(ids) or read(self, ids))
    monkeypatch.setattr("torchrec_io.formats.arrayrecord.reader._PIECE_BYTES", 1)
    records, ids = ds.indexed(), random.Random(0).sample(range(1500), 300)
    assert [records[i]["id"] for i in ids] == ids and sorted(all_ids(ds.shuffle().batch(9))) == list(range(1500))
    assert sorted(reads) == list(range(1500)) and len(list(cache.glob("unpacked-*"))) == 3


def test_large_groups_are_read_in_place_if_the_cache_has_no_room_for_them(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "20K")
    records = rio.ArrayRecordDataset(write_set(tmp_path / "data", [100] * 3, "group_size:50", 100), FEATURES).indexed()
    ids, writes, write = [0, 100, 200] * 20, [], rio.storage.cache.write_arrays
    assert len(records) == 300
    monkeypatch.setattr("torchrec_io.storage.cache.write_arrays", lambda *given: writes.append(write(*given)))
    assert [records[i]["id"] for i in ids] == ids and 3 < len(writes) <= 12


def test_a_state_resumes_on_a_copy_and_not_on_other_data(tmp_path):
    folder = write_set(tmp_path / "data", [30, 20])
    ds = pickle.loads(pickle.dumps(rio.ArrayRecordDataset(folder))).shuffle().batch(4)
    batches = iter(ds)
    next(batches)
    state = ds.state_dict()
    resumed = rio.ArrayRecordDataset(shutil.copytree(folder, tmp_path / "copy"), FEATURES).shuffle().batch(4)
    resumed.load_state_dict(state)
    assert all_ids(resumed) == all_ids(batches)
    with pytest.raises(ValueError, match="fingerprint"):
        other = rio.ArrayRecordDataset(write_set(tmp_path / "other", [30, 20], size=21))
        other.shuffle().batch(4).load_state_dict(state)


@pytest.mark.parametrize("group", [1, 10])
def test_damage_names_the_file_the_record_and_its_group(tmp_path, group):
    (path,) = write_set(tmp_path, [100], f"group_size:{group},uncompressed", size=2000).iterdir()
    flip(path, at := path.read_bytes().index(random.Random(70).randbytes(16)))
    records = rio.ArrayRecordDataset(path, FEATURES).indexed()
    for read in (lambda: records.__getitems__([99, 70, 3]), lambda: rio.ArrayRecordDataset(path).features):
        with pytest.raises(rio.CorruptRecordError, match="hash mismatch") as caught:
            read()
        assert (caught.value.path, caught.value.record) == (str(path), 70)
        assert 0 < at - caught.value.offset < 150
    assert all_ids(records.__getitems__([69, 70 + group])) == [69, 70 + group]


def test_a_record_that_does_not_fit_is_named(tmp_path):
    path = write_array_records(tmp_path / "a", [payload(0), payload(1)])
    other = write_array_records(tmp_path / "b", [example(), example(id=floats(1))])
    with pytest.raises(
        rio.SchemaError, match=r"b, record 1, byte offset \d+, feature 'id'.*a, record 0, byte offset 64"
    ):
        list(rio.ArrayRecordDataset([path, other]))
    with pytest.raises(rio.SchemaError, match=r"b, record 0, byte offset 64, feature 'id'"):
        list(rio.ArrayRecordDataset([path, other], FEATURES))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "not an ArrayRecord file: it is empty"),
        (lambda data: b"hello", "not an ArrayRecord file"),
        (lambda data: b"version https://git-lfs.github.com", "Git LFS"),
        (lambda data: data[:64] + bytes(65536 - 64) + data[65536:], "index is damaged"),
    ],
)
def test_a_file_that_cannot_be_opened(tmp_path, change, message):
    path = write_array_records(tmp_path / "a", [payload(0)])
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(rio.CorruptRecordError, match=f"/a[:,].*{message}"):
        len(rio.ArrayRecordDataset(path, raw=True))


@pytest.mark.parametrize("group", [1, 10])
def test_a_changed_file_raises_although_it_is_open(tmp_path, group):
    (path,) = write_set(tmp_path, [20], f"group_size:{group}").iterdir()
    records = rio.ArrayRecordDataset(path, FEATURES).indexed()
    assert records[1]["id"] == 1
    write_array_records(path, map(payload, range(5, 25)))
    os.utime(path, (1, 1))
    with pytest.raises(rio.CorruptRecordError, match="has changed"):
        records[2]
    assert rio.ArrayRecordDataset(path, FEATURES).indexed()[2]["id"] == 7
    path.unlink()
    with pytest.raises(rio.CorruptRecordError, match="vanished"):
        records[2]


def test_the_two_formats_in_one_folder_are_told_apart(tmp_path):
    write_set(tmp_path, [3])
    other = write_payloads(tmp_path / "x.tfrecord", [payload(9)])
    assert (all_ids(rio.ArrayRecordDataset(tmp_path)), all_ids(rio.TFRecordDataset(tmp_path))) == ([0, 1, 2], [9])
    with pytest.raises(rio.CorruptRecordError, match="read it with TFRecordDataset"):
        len(rio.ArrayRecordDataset(other))


@pytest.mark.parametrize("group", [1, 20])
def test_urls_are_counted_by_their_ends_and_fetched_once(tmp_path, cache, group):
    folder = write_set(tmp_path / "data", [100] * 3, f"group_size:{group}", size=30_000)
    size = sum(path.stat().st_size for path in folder.iterdir())
    with Server(folder) as server:
        ds = rio.ArrayRecordDataset(f"{server.url}/x.array_record@3")
        assert all_ids(ds.head(3)) == [0, 1, 2] and "ArrayRecord" in repr(ds)
        server.take_count()
        assert len(ds) == 300 and server.take_count() < size / 10 and not list(cache.glob("plain-*"))
        assert ds.source.fingerprint == rio.ArrayRecordDataset(folder).source.fingerprint
        assert sorted(all_ids(ds.shuffle().batch(32))) == list(range(300))
        assert server.take_count() < 1.05 * size


def test_a_damaged_copy_is_fetched_again_and_a_small_cache_will_do(tmp_path, cache, monkeypatch):
    folder = write_set(tmp_path / "data", [20] * 8, size=5000)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "1M")
    with Server(folder) as server:
        ds = rio.ArrayRecordDataset(f"{server.url}/x.array_record@8", FEATURES)
        assert sorted(all_ids(ds.shuffle(window_bytes=200_000).batch(8))) == list(range(160))
        copies = list(cache.glob("plain-*"))
        assert len(copies) < 8
        for copy in copies:
            flip(copy, 200)
        assert all_ids(ds.indexed().__getitems__(list(range(0, 160, 20)))) == list(range(0, 160, 20))


def test_a_saved_index_spares_the_scan(tmp_path, cache):
    folder = write_set(tmp_path / "data", [100], size=10_000)
    with Server(folder) as server:
        features = rio.ArrayRecordDataset(folder).features
        assert len(rio.ArrayRecordDataset(folder).save_index()) == 1
        assert rio.ArrayRecordDataset(f"{server.url}/x.array_record@1").features == features
        assert server.take_count() < 400_000


def write_counted(folder, counts):
    shards = [[example(id=ints(sum(counts[:k]) + i)) for i in range(count)] for k, count in enumerate(counts)]
    return write_directory(folder, named({"id": tensor("int64")}), shards, fileFormat="array_record")


def test_a_tfds_directory_behind_a_url_opens_no_shard_until_it_is_reached(tmp_path, cache):
    with Server(write_counted(tmp_path / "data", [10, 10, 10])) as server:
        ds = rio.TFDSDataset(server.url, "train[5:25]")
        assert len(ds) == 20 and not [name for name in server.sent if "array_record" in name]
        assert all_ids(ds.head(2)) == [5, 6] and not list(cache.glob("plain-*"))
        assert sorted(all_ids(ds.shuffle().batch(3))) == list(range(5, 25))


def test_a_tfds_directory_that_is_wrong(tmp_path):
    info = json.loads((write_counted(tmp_path, [3, 3]) / "dataset_info.json").read_text())
    with pytest.raises(ValueError, match="skip_damaged is for TFRecord"):
        rio.TFDSDataset(tmp_path, skip_damaged=1)
    info.update(fileFormat="tfrecord", alternativeFileFormats=["array_record"])  # Only the second was downloaded.
    info["splits"][0]["shardLengths"] = ["3", "2"]
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    assert all_ids(rio.TFDSDataset(tmp_path, "train[:3]")) == [0, 1, 2]
    with pytest.raises(rio.CorruptRecordError, match=r"00001-of-00002: .* 3 records, but .* gives it 2"):
        list(rio.TFDSDataset(tmp_path))


@pytest.mark.filterwarnings("ignore:1 of 4 episodes")
def test_windows_are_those_of_tfrecord_shards(tmp_path):
    lengths = [4, 1, 6, 3]
    payloads = [episode(i, steps) for i, steps in enumerate(lengths)]
    folder = write_directory(tmp_path / "a", EPISODE, [payloads[:2], payloads[2:]], fileFormat="array_record")
    ours, theirs = (
        rio.TFDSDataset(one, decode_images=True).windows(3).shuffle(seed=0).batch(4)
        for one in (folder, write_episodes(tmp_path / "b", lengths))
    )
    assert len(ours) == 2 and plain(list(ours)) == plain(list(theirs))
