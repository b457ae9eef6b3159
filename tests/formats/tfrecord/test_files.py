"""Finding files, compression, damage, and the index."""

import gzip
import os
import struct
import zlib

import pytest
from support import all_ids, example, framed, ints, masked, write_numbered, write_payloads

import torchrec_io as rio

PAYLOADS = [example(id=ints(i)) for i in range(5)]
DATA = framed(PAYLOADS)
SIZE = len(DATA) // 5
GIVEN = {"id": rio.Feature("int64")}


def read(tmp_path, data, *arguments, **options):
    path = tmp_path / f"data{len(os.listdir(tmp_path))}"
    path.write_bytes(data)
    return rio.TFRecordDataset(path, *arguments, **options)


def test_spellings_of_files(tmp_path):
    for shard in range(2):
        write_payloads(tmp_path / f"a[1]-0000{shard}-of-00002", PAYLOADS[2 * shard : 2 * shard + 2])
    for name in ("_SUCCESS", ".hidden", "a.idx", "dataset_info.json", "README.md", "labels.txt"):
        (tmp_path / name).write_text("not records")
    (tmp_path / "folder").mkdir()
    first, second = sorted(tmp_path.glob("a*-of-*"))
    for files in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/a[1]@2", [first, str(second)], tmp_path / "**" / "*-of-*"):
        assert all_ids(rio.TFRecordDataset(files)) == [0, 1, 2, 3]
    assert all_ids(rio.TFRecordDataset([second, first])) == [2, 3, 0, 1]
    second.unlink()
    for files, cause in [("nothing*", "no file matches"), ("a[1]@2", "00001-of-00002"), ("folder", "no file|no data")]:
        with pytest.raises(FileNotFoundError, match=cause):
            rio.TFRecordDataset(tmp_path / files)
    with pytest.raises(TypeError):
        rio.TFRecordDataset([3])


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(DATA),
        zlib.compress(DATA),
        zlib.compress(DATA, 1),
        gzip.compress(b"") + gzip.compress(DATA[:50]) + gzip.compress(b"") + gzip.compress(DATA[50:]),
        zlib.compress(DATA[:SIZE]) + zlib.compress(DATA[SIZE:]),
    ],
    ids=["gzip", "zlib", "quick zlib", "members", "streams"],
)
def test_compression_is_found_by_content(tmp_path, data):
    assert all_ids(read(tmp_path, data)) == list(range(5))


@pytest.mark.parametrize("size", [35_615, 40_056, 0x088B1F])
def test_a_plain_file_may_start_like_a_compressed_one(tmp_path, size):
    assert list(read(tmp_path, framed([bytes(size)]), raw=True)) == [{"record": bytes(size)}]


@pytest.mark.parametrize("data", [b"", gzip.compress(b""), zlib.compress(b"")], ids=["plain", "gzip", "zlib"])
def test_empty_files(tmp_path, data):
    ds = read(tmp_path, data)
    assert (len(ds), ds.features, ds.head(), list(ds), list(ds.shuffle().batch(2))) == (0, {}, [], [], [])


@pytest.mark.parametrize("features", [None, GIVEN])
def test_every_flipped_byte_and_every_cut_is_loud(tmp_path, features):
    for at in range(2 * SIZE, 3 * SIZE):
        flipped = DATA[:at] + bytes([DATA[at] ^ 0x10]) + DATA[at + 1 :]
        for data, cause in ((flipped, "CRC"), (DATA[: at + 1], "cut short"))[: 1 + (at + 1 < 3 * SIZE)]:
            with pytest.raises(rio.CorruptRecordError, match=rf"data\d+, record 2, byte offset {2 * SIZE}: .*{cause}"):
                list(read(tmp_path, data, features))


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_every_cut_of_a_compressed_file_is_loud(tmp_path, compress):
    data = compress(DATA)
    for damaged in [data[:size] for size in range(1, len(data))] + [data + b"junk", data[:-5] + b"\xaa" + data[-4:]]:
        with pytest.raises(rio.CorruptRecordError, match=r"data\d+, record \d"):
            list(read(tmp_path, damaged))


def test_batches_before_the_damage_arrive_and_the_failure_lasts(tmp_path):
    iterator = iter(read(tmp_path, DATA[:-5] + b"\xff" + DATA[-4:], GIVEN).batch(2))
    assert all_ids([next(iterator), next(iterator)]) == [0, 1, 2, 3]
    for _ in range(2):
        with pytest.raises(rio.CorruptRecordError, match="record 4"):
            next(iterator)


def lying(length):
    return (packed := struct.pack("<Q", length)) + masked(packed) + b"abc"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"id,label\n1,2\n3,4\n", "not a TFRecord file"),
        (gzip.compress(b"id,label\n1,2\n3,4\n"), "not a TFRecord file"),
        (b"PAR1" + bytes(30), "Parquet"),
        (DATA + bytes(64), "record 5.*CRC"),
        (lying(1 << 62), "limit"),
        (lying(1 << 30), "cut short"),
    ],
    ids=range(7),
)
def test_other_files_are_named_and_never_passed_over(tmp_path, data, cause):
    (write_numbered(tmp_path / "set", [3]) / "part-001.tfrecord").write_bytes(data)
    with pytest.raises(rio.CorruptRecordError, match=f"part-001.tfrecord.*{cause}"):
        list(rio.TFRecordDataset(tmp_path / "set"))


def test_the_index_is_reused_until_a_file_changes(tmp_path, cache):
    path = write_payloads(tmp_path / "data", PAYLOADS)
    assert len(rio.TFRecordDataset(path)) == 5
    made = {entry: entry.stat().st_mtime_ns for entry in cache.glob("index-*")}
    assert len(rio.TFRecordDataset(path)) == 5
    assert made == {entry: entry.stat().st_mtime_ns for entry in cache.glob("index-*")} != {}
    before = path.stat()
    write_payloads(path, [example(di=ints(i)) for i in range(5)])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(rio.TFRecordDataset(path).features) == ["di"]


@pytest.mark.parametrize("features", [None, GIVEN])
def test_damage_can_be_skipped_up_to_a_cap_with_ranks_in_step(tmp_path, features):
    data = bytearray(framed([example(id=ints(i)) for i in range(20)])[:-3])
    data[3 * SIZE + 2] ^= 1
    data[7 * SIZE + 15] ^= 1
    del data[10 * SIZE + 14]
    ds = read(tmp_path, data, features, skip_damaged=4)
    with pytest.warns(UserWarning, match="left out 4"):
        ranks = [list(ds.shuffle().batch(2).shard(rank, 3)) for rank in range(3)]
    assert {len(rank) for rank in ranks} == {3}
    assert sorted(i for rank in ranks for i in all_ids(rank)) == sorted(set(range(20)) - {3, 7, 10, 19})
    assert [f"record {i}," in text for i, text in zip((3, 7, 10, 19), ds.damaged)] == [True] * 4
    with pytest.raises(rio.CorruptRecordError, match="skip_damaged=3"):
        len(read(tmp_path, data, features, skip_damaged=3))


def test_a_wiped_stretch_counts_as_all_its_records(tmp_path):
    data = DATA + bytes(30 * SIZE) + DATA
    with pytest.raises(rio.CorruptRecordError, match=f"{30 * SIZE} bytes left out.*skip_damaged=29"):
        list(read(tmp_path, data, skip_damaged=29))
    with pytest.warns(UserWarning, match="left out 30"):
        assert len(list(read(tmp_path, data, skip_damaged=30))) == 10
