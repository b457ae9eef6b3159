"""Which files a glob or a folder gives, locally and from a server, and which sets of them it refuses."""

import gzip
import os
import re
import struct

import pytest
from support import all_ids, example, framed, ints

import torchrec_io as rio
from torchrec_io.storage import cache


@pytest.fixture(params=["local", "remote"])
def root(request, data):
    return str(data) if request.param == "local" else request.getfixturevalue("server").url


def put(data, files):
    for name, content in files.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_bytes(record(content) if isinstance(content, int) else content)


def record(i):
    return framed([example(id=ints(i))])


def ids(files):
    return all_ids(rio.TFRecordDataset(files))


def lines(files):
    return [row["text"] for row in rio.TextLineDataset(files)]


@pytest.mark.parametrize("name", ["t-{:05}-of-00004", "t.tfrecord-{:03}-of-004.gz", "t-{}-of-4.tfrecord"])
@pytest.mark.parametrize("lost", [0, 2, 3])
def test_a_missing_shard_is_named_unless_the_files_are_listed(data, root, name, lost):
    kept = [i for i in range(4) if i != lost]
    put(data, {name.format(i): i for i in kept})
    for files in (root, f"{root}/t*", f"{root}/**", [f"{root}/t*"]):
        with pytest.raises(FileNotFoundError, match=f"lacks 1 of its 4 shards.*{name.format(lost)}.*a list"):
            ids(files)
    assert ids([f"{root}/{name.format(i)}" for i in kept]) == kept


@pytest.mark.parametrize("kind", [rio.TextLineDataset, rio.CsvDataset, rio.MindRecordDataset])
def test_every_format_notices_a_missing_shard(data, kind):
    put(data, {"t-00000-of-00002": b"1\n"})
    with pytest.raises(FileNotFoundError, match="t-00001-of-00002"):
        kind(data)


@pytest.mark.parametrize("first", [0, 1])
def test_a_glob_may_pick_some_shards(data, root, first):
    put(data, {f"t-{i:05}-of-00006": i for i in range(first, first + 6) if i != 4})
    assert ids(f"{root}/t-0000[0-3]-*") == list(range(first, 4))
    with pytest.raises(FileNotFoundError, match=r"lacks 1 of.*t-00004-of"):
        ids(f"{root}/t-0000[0-4]-*")


@pytest.mark.parametrize(
    "names",
    [
        ["t-00001-of-00002", "t-00002-of-00002"],
        ["t-00000-of-00002-0123456789abcdef.tfrecord", "t-00001-of-00002-fedcba9876543210.tfrecord"],
        ["t-00000-of-00002", "t-00001-of-00002.gz"],
        ["t-00000-of-00001.de", "t-00000-of-00001.en"],
        ["test-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"],
        ["disk0/t-00000-of-00002", "disk1/t-00001-of-00002"],
        ["day0/t-00000-of-00001", "day1/t-00000-of-00002", "day1/t-00001-of-00002"],
        ["top-10-of-50"],
    ],
)
def test_whole_sets_are_read(data, root, names):
    put(data, {name: i for i, name in enumerate(names)})
    assert ids(f"{root}/**") == list(range(len(names)))


def test_a_set_in_another_folder_does_not_fill_a_gap(data):
    put(data, {"a/t-00000-of-00002": 0, "a/t-00001-of-00002": 1, "b/t-00000-of-00002": 2})
    for files in (f"{data}/*/t-*", [data / "a", data / "b"]):
        with pytest.raises(FileNotFoundError, match="b/t-00001-of-00002"):
            ids(files)
    (data / "a/t-00000-of-00002").unlink()
    assert ids([data / "b", data / "a"]) == [2, 1]


@pytest.mark.parametrize("stale", ["t-00000-of-00001", "t-00000-of-00002.gz", "t-00000-of-00001.tfrecord"])
def test_two_sets_of_one_name_are_refused(data, root, stale):
    put(data, {"t-00000-of-00002": 0, "t-00001-of-00002": 1, stale: 0})
    for files in (root, f"{root}/t-*"):
        with pytest.raises(ValueError, match="two sets of shards"):
            ids(files)
    assert ids(f"{root}/t-*-of-00002") == [0, 1]


@pytest.mark.parametrize("names", [["t-00000-of-00002", "t-00001-of-00002"], ["a.gz", "b1.gz"], ["a", "b"]])
def test_an_empty_file_among_compressed_ones_is_refused(data, root, names):
    for read, content in ((ids, record(0)), (lines, b"line\n")):
        put(data, {names[0]: gzip.compress(content), names[1]: b""})
        for files in (root, [f"{root}/{name}" for name in names]):
            with pytest.raises(rio.CorruptRecordError, match=f"{names[1]}: the file is empty"):
                read(files)


def test_other_empty_files_have_no_records(data):
    put(data, {"z-0": gzip.compress(b"zip\n"), "z-1": gzip.compress(b""), "DONE": b"", "p-0": b"80\n", "p-1": b""})
    assert lines(data) == ["80", "zip"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_records_are_read_whatever_their_name(data, root, compress):
    names = ["LICENSE_PLATES.tfrecord", "README_pages", "_SUCCESSES", "a.pb", "b.txt", "c.index", "mel.spec", "z"]
    put(data, {name: compress(record(i)) for i, name in enumerate(names)})
    put(data, {"LICENSE": b"MIT", "README_first": b"hello", "labels.txt": b"cat", "_DONE": b"ok"})
    assert ids(root) == ids(f"{root}/*") == list(range(len(names)))


def test_a_damaged_file_is_not_taken_for_a_side_file(data):
    put(data, {"a.tfrecord": 0, "LICENSE_PLATES.tfrecord": bytes(20)})
    with pytest.raises(rio.CorruptRecordError, match="LICENSE_PLATES"):
        ids(data)


def test_text_is_read_whatever_its_name(data, root):
    put(data, {"LICENSE_PLATES.txt": b"a", "README_texts": b"b", "c.json": b"[1]\n[2]\n", "part-00000.json": b"{}\n"})
    put(data, {"LICENSE.txt": b"MIT", "README.md": b"hello", "info.json": b'{\n"a": 1}\n', "one.json": b"{}\n"})
    assert lines(root) == ["a", "b", "[1]", "[2]", "{}"]


def test_mindrecord_is_read_whatever_its_name(data):
    put(data, {"a": 7})
    for name in ("LICENSE_PLATES", "b.log"):
        rio.convert.to_mindrecord(rio.TFRecordDataset(data / "a"), data / "set" / name)
    assert all_ids(rio.MindRecordDataset(data / "set")) == [7, 7]


def test_the_side_files_of_producers_are_passed_over(data, root):
    spec = framed([b"\xaa\x03\x00"])
    put(
        data,
        {
            "out/a.tfrecord": 0,
            "out/a.tfrecord.spec": 9,
            "out/all.spec": spec,
            "out/all.pb": spec,
            "out/stats_tfrecord": 9,
        },
    )
    for name in ("_SUCCESS", "_committed_12", "_started_12", "FeatureStats.pb", "schema.pbtxt", ".a.tfrecord.crc"):
        put(data, {f"out/{name}": b"side"})
    put(data, {"out/_temporary/0/a.tfrecord": 8, "out/beam-temp-a-12/a.tfrecord": 9, "out/_spark_metadata/0": b"v1"})
    for files in ("out", "out/*", "out/a.tfrecord*", "**", "**/*.tfrecord"):
        assert ids(f"{root}/{files}") == [0]
    assert ids(f"{root}/out/_temporary/*/*") == [8] and ids(f"{root}/out/beam-temp-*/*") == [9]


@pytest.mark.parametrize("beside", ["_SUCCESS", "part-0"])
def test_the_error_for_partitions_names_a_glob_that_reads_them(data, root, beside):
    put(data, {"t/date=1/hour=0/part-0": 0, "t/date=2/hour=0/part-0": 1, f"t/{beside}": b""})
    for files in (f"{root}/t", f"{root}/t/*"):
        with pytest.raises(FileNotFoundError, match="partitioned into folders such as 'date") as caught:
            ids(files)
        assert ids(re.search(r"read '(.*?)'", str(caught.value))[1]) == [0, 1]


def hadoop(block):
    return struct.pack(">II", 20, len(block)) + block


@pytest.mark.parametrize(
    ("name", "content", "codec"),
    [
        ("a.snappy", hadoop(b"\x14\x4c" + b"x" * 20), "Hadoop's Snappy"),
        ("a.snappy", bytes(4), "Hadoop's Snappy"),
        ("a.lz4", hadoop(b"\xf0\x05" + b"x" * 20), "Hadoop's LZ4"),
        ("a", hadoop(b"\xf0\x05" + b"x" * 20) * 2, "Hadoop's Snappy or LZ4"),
        ("a", b"\x04\x22\x4d\x18" + bytes(20), "LZ4"),
        ("a", b"\xff\x06\0\0sNaPpY" + bytes(20), "Snappy"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("kind", [rio.TFRecordDataset, rio.TextLineDataset, rio.CsvDataset])
def test_other_codecs_are_named(data, name, content, codec, kind):
    put(data, {name: content})
    with pytest.raises(rio.CorruptRecordError, match=f"compressed with {codec}, .*with gzip"):
        len(kind(data, skip_damaged=5))


def test_plain_data_is_not_taken_for_another_codec(data):
    put(data, {"a.snappy": 0, "b.lz4": b"text\n", "c": ("ab\n" * 50).encode("utf-32-be")})
    assert ids(data / "a.snappy") == [0] and lines(data / "b.lz4") == ["text"]
    assert len(rio.TextLineDataset(data / "c", encoding="utf-32-be")) == 50


@pytest.mark.parametrize("compress", [bytes, lambda text: gzip.compress(text, 0)], ids=["plain", "gzip"])
def test_a_saved_index_is_not_used_for_text_rewritten_with_its_size_and_time(data, root, compress):
    def rewrite(text):
        put(data, {"t.txt": compress(text)})
        os.utime(data / "t.txt", (1, 1))

    rewrite(b"x\nyyyyyyyy\nzzz\n")
    rio.TextLineDataset(data).save_index()
    rewrite(b"aaaa\nbb\ncccccc\n")
    cache.clear()
    if compress is not bytes or "://" in root:
        with pytest.raises(rio.CorruptRecordError, match=r"save_index\(\) again"):
            lines(root)
        rio.TextLineDataset(data).save_index()
    assert lines(root) == ["aaaa", "bb", "cccccc"]
