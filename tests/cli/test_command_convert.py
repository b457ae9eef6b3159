"""`convert`."""

import gzip
import os
import signal
import struct
from pathlib import Path

import numpy as np
from support import framed, write_numbered

import torchrec_io as rio
from torchrec_io.formats.tfrecord.writer import TFRecordWriter


def records(run, *files):
    return run("head", "-n", 100, *files).lines


def test_resharding_and_compressing_keep_every_byte_in_order(run):
    payloads = [b"\xff not an Example %d" % i for i in range(11)]
    Path("a").write_bytes(framed(payloads[:9]))
    Path("b").write_bytes(framed(payloads[9:]))
    (done,) = run("convert", "a", "b", "out/d", "--shards", 3, "--compression", "gzip", "--json").lines
    assert (done["records"], len(done["paths"])) == (11, 3)
    assert b"".join(gzip.decompress(Path(path).read_bytes()) for path in done["paths"]) == framed(payloads)
    assert run("convert", "out/d@3", "one.gz").stdout == "Wrote 11 records to one.gz\n"
    assert gzip.decompress(Path("one.gz").read_bytes()) == framed(payloads)
    assert "pass --overwrite" in run("convert", "a", "b", code=1).stderr


def test_between_formats(run):
    Path("t.csv").write_text("a b,n,x\none,1,0.1\ntwo,9007199254740993,2\n")
    assert "rename" in run("convert", "t.csv", "t.mindrecord", code=1).stderr
    run("convert", "t.csv", "t.mindrecord", "--rename", "a b=word", "--shards", 2)
    run("convert", "t.mindrecord0", "t.tfrecord", "--features", "word,n")
    rows = [{"word": "one", "n": 1}, {"word": "two", "n": 9007199254740993}]
    assert records(run, "t.tfrecord") == rows
    assert records(run, "t.mindrecord1") == [{**row, "x": x} for row, x in zip(rows, [0.1, 2])]
    assert "cannot be compressed" in run("convert", "t.csv", "u.gz", "--to", "mindrecord", code=2).stderr


def test_published_data(run):
    os.makedirs("mnist")
    Path("mnist/t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2, 2, 2) + bytes(range(8)))
    Path("mnist/t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 2) + b"\x07\x03")
    run("convert", "mnist", "m", "--split", "test")
    assert records(run, "m")[1] == {"image": [[4, 5], [6, 7]], "label": 3}

    Path("data_batch_1.bin").write_bytes(b"\x04" + bytes(3072))
    run("convert", "data_batch_1.bin", "c.mindrecord")
    assert [(r["label"], np.shape(r["image"])) for r in records(run, "c.mindrecord")] == [(4, (32, 32, 3))]

    for name in "cat", "dog":
        os.makedirs(f"pets/{name}")
        Path(f"pets/{name}/1.jpg").write_bytes(b"\xff\xd8\xff" + name.encode())
    run("convert", "pets", "p")
    assert [(r["label"], r["class_name"]) for r in records(run, "p")] == [(0, "cat"), (1, "dog")]
    assert "--compression cannot go" in run("convert", "pets", "p.gz", code=2).stderr

    Path("feats.ark").write_text("u1  [\n 1 2\n 3 4 ]\nu2  [\n 5 6 ]\n")
    Path("text").write_text("u2 no\nu1 yes\n")
    assert "k.records, k.txt" in run("convert", "feats.ark", "k.records", "-o", "txt=text").stdout
    assert [record["length"] for record in rio.SequenceRecordDataset("k.records")] == [2, 1]
    assert Path("k.txt").read_text() == "yes\nno\n"


def test_a_terminated_conversion_leaves_no_file(run, monkeypatch):
    write_numbered("data", [5])
    monkeypatch.setattr(TFRecordWriter, "_write_encoded", lambda *_: signal.raise_signal(signal.SIGTERM))
    run("convert", "data", "out", code=143)
    assert os.listdir() == ["data"]
