"""`verify` and `salvage`."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from support import framed, write_numbered

from torchrec_io import TFRecordWriter


def test_every_damaged_record_is_reported(run):
    whole = framed([b"x" * 84] * 10)  # A record has 100 bytes.
    data = bytearray(whole[:-7])
    data[250] ^= 1
    data[501] ^= 1
    Path("a.tfrecord").write_bytes(data)
    Path("b.tfrecord").write_bytes(whole)
    Path("c.tfrecord").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    (found,) = run("verify", ".", "--json", code=1).lines
    places = [(os.path.basename(d["path"])[0], d["record"], d["offset"], d["bytes"]) for d in found["damage"]]
    assert places == [("a", 2, 200, 100), ("a", 5, 500, 100), ("a", 9, 900, 93), ("c", 0, 0, None)]
    assert (found["ok"], found["intact_records"], found["files"]) == (False, 17, 3)
    assert "a.tfrecord, record 2, byte offset 200: the payload does not" in run("verify", ".", code=1).stdout
    assert run("verify", "b.tfrecord", "--json").lines[0]["ok"]


def test_a_damaged_start_does_not_pass_for_text(run):
    Path("part-0").write_bytes(b"some words\n" * 3 + framed([b"some more"] * 3)[20:])
    assert run("verify", "part-0", "--json", code=1).lines[0]["intact_records"] == 2


def test_salvage_keeps_exactly_the_untouched_records(run):
    rng = np.random.default_rng(0)
    for _ in range(60):
        payloads = [rng.bytes(size) for size in rng.integers(8, 200, 30)]
        records = [bytearray(framed([payload])) for payload in payloads]
        hit = set(rng.choice(30, rng.integers(1, 6)).tolist())
        for number in hit:
            at, how = int(rng.integers(1, len(records[number]) - 5)), rng.integers(3)
            records[number][at : at + 1] = [[records[number][at] ^ 255], [], rng.bytes(40)][how]
        Path("in.tfrecord").write_bytes(b"".join(records))
        (found,) = run("salvage", "in.tfrecord", "out", "--overwrite", "--json").lines
        assert Path("out").read_bytes() == framed(p for number, p in enumerate(payloads) if number not in hit)
        assert sum(damage["bytes"] for damage in found["damage"]) == sum(len(records[number]) for number in hit)
        assert run("verify", "in.tfrecord", "--json", code=1).lines[0]["damage"] == found["damage"]


def test_salvage_of_a_cut_gzip_file(run):
    whole = framed(np.random.default_rng(0).bytes(1000 + i) for i in range(300))
    Path("in.gz").write_bytes(gzip.compress(whole, 0)[:200_000])
    assert "nothing after this can be read" in run("salvage", "in.gz", "out.gz").stdout
    kept = gzip.decompress(Path("out.gz").read_bytes())
    assert whole.startswith(kept) and len(kept) > 198_000


def test_salvage_loses_no_file(run):
    write_numbered(".", [3, 3])
    path = "part-000.tfrecord"
    Path("junk").write_bytes(b"\0" * 99)
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    assert "another name" in run("salvage", path, f"./{path}", "--overwrite", code=1).stderr
    assert "pass --overwrite" in run("salvage", path, "junk", code=1).stderr
    assert "no record is intact" in run("salvage", "junk", path, "--overwrite", code=1).stderr
    assert "one file" in run("salvage", "part-*", "out", code=1).stderr
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.parametrize("given", ["x-00000-of-00002", "link"])
def test_salvage_refuses_a_name_whose_older_shard_is_its_input(given, run):
    with TFRecordWriter("x", 2) as writer:
        writer.write_batch([b"a", b"b"])
    os.symlink("x-00000-of-00002", "link")
    assert "would replace" in run("salvage", given, "x", "--overwrite", code=1).stderr
    assert sorted(os.listdir()) == ["link", "x-00000-of-00002", "x-00001-of-00002"]
    assert run("salvage", given, "other/x", "--overwrite", "--json").lines[0]["intact_records"] == 1


def test_verify_decodes_the_formats_that_have_no_checksum(run):
    Path("a.csv").write_text("x,y\n1,2\n3\n")
    Path("b.csv").write_text("x,y\n1,2\n")
    Path("c.csv").write_text("x,y\n1,2\n3,4\n5,6,7\n")
    (found,) = run("verify", ".", "--json", code=1).lines
    assert [(os.path.basename(d["path"]), d["line"]) for d in found["damage"]] == [("a.csv", 3), ("c.csv", 4)]

    Path("words.txt").write_text("".join(f"word{i:02}\n" for i in range(40)))
    run("convert", "words.txt", "d.mindrecord")
    data = Path("d.mindrecord").read_bytes()
    Path("d.mindrecord").write_bytes(data.replace(b"word07", b"\xfford07").replace(b"word31", b"\xfford31"))
    (found,) = run("verify", "d.mindrecord", "--json", code=1).lines
    assert ([damage["record"] for damage in found["damage"]], found["intact_records"]) == ([7, 31], 38)


def test_damage_is_left_out_of_a_conversion_but_never_out_of_verify(run):
    Path("a.csv").write_text("x,y\n1,2\n3\n4,5\n")
    assert "left out 1" in run("convert", "a.csv", "a.tfrecord", "-o", "skip_damaged=1").stderr
    assert run("count", "a.tfrecord").stdout == "2\n"
    run("verify", "a.csv", "-o", "skip_damaged=1", code=2)
