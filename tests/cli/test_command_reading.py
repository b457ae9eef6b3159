"""`inspect`, `head`, `count`, `index` and `cache`, and how the program behaves."""

import base64
import functools
import gzip
import http.server
import json
import os
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from support import example, floats, framed, ints, real_files, strings, write_numbered, write_payloads

import torchrec_io as rio
from torchrec_io.storage import index

COMMAND = [sys.executable, "-m", "torchrec_io.cli"]

FILES = {
    "plain": ("tfrecord", framed([example(a=ints(1))] * 2)),
    "misnamed.csv": ("tfrecord", gzip.compress(framed([example(a=ints(1))] * 2))),
    "t.csv": ("csv", b"a;b\n1;x\n2;y\n"),
    "t.tsv.gz": ("csv", gzip.compress(b"a\tb\n1\tx\n2\ty\n")),
    "train": ("libsvm", b"# made up\n1 qid:1 3:0.5\n-1 qid:1 1:2e3\n"),
    "corpus.de": ("text", "x^ größe, 3:1\nzwei\n".encode()),
    "feats": ("kaldi", b"u1  [\n 1 2\n 3 4 ]\nu2  [\n 5 6 ]\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_finds_the_format(run, name):
    kind, content = FILES[name]
    Path(name).write_bytes(content)
    (facts,) = run("inspect", "--json", "--stats", name).lines
    assert (facts["format"], facts["records"], facts["bytes"]) == (kind, 2, len(content))
    assert [list(record) for record in run("head", name).lines] == [list(facts["features"])] * 2
    assert list(facts["statistics"]["features"]) == list(facts["features"])
    assert run("count", name).stdout == "2\n"
    assert "No damage; 2 intact records" in run("verify", name).stdout
    assert "2 records" in run("inspect", "--stats", name).stdout


def test_options_reach_the_reader(run):
    Path("t.txt").write_bytes("title\nnom|n\ncafé|NaN\nthé|2\n".encode("latin-1"))
    options = ["--format", "csv", "-o", "skip=1", "-o", "encoding=latin-1", "-o", "delimiter=|", "-o", "na_value=NaN"]
    assert run("head", "t.txt", *options, "--features", "nom").lines == [{"nom": "café"}, {"nom": "thé"}]
    assert [record["n_present"] for record in run("head", "t.txt", *options).lines] == [False, True]
    assert "takes no 'colour'" in run("head", "t.txt", "-o", "colour=1", code=2).stderr
    assert "NAME=VALUE" in run("head", "t.txt", "-o", "skip", code=2).stderr


def test_head_is_strict_json_that_loses_nothing(run):
    values = [b"caf\xc3\xa9", b"\xff\xd8", b"\x00\x01", "\x1b[2J\x9b\u2028".encode()]
    write_payloads("d", [example(f=floats(0.1, np.nan, -np.inf), i=ints(2**63 - 1), b=strings(*values))] * 9)
    result = run("head", "-n", 2, "d")
    shown = ["café", {"base64": "/9g="}, {"base64": "AAE="}, values[3].decode()]
    assert result.lines == [{"b": shown, "f": [0.1, "NaN", "-Infinity"], "i": 2**63 - 1}] * 2
    assert result.stdout.replace("\n", "").isprintable()
    assert [base64.b64decode(item["base64"]) for item in run("head", "--base64", "d").lines[0]["b"]] == values
    assert run("head", "-n", 0, "d").stdout == ""
    with rio.TFRecordWriter("typed") as writer:
        writer.write({"c": np.array([1 + 2j]), "h": np.array([[0.1]], np.float16), "d": np.array([1 / 3])})
    assert run("head", "typed").lines == [{"c": [{"real": 1, "imag": 2}], "d": [1 / 3], "h": [[0.1]]}]


def test_payloads_that_are_not_examples(run):
    write_payloads("d", [b"\x08\x01", b"\xff"])
    result = run("head", "d")
    assert result.lines[1] == {"record": {"base64": "/w=="}}
    assert result.stderr == "Warning: the payloads are not Examples, so they are taken as bytes\n"
    assert run("count", "d").stdout == "2\n" and "{1: 1}" in run("inspect", "--stats", "d").stdout
    assert run("index", "d", "--json").lines[0]["records"] == 2


def test_index_count_and_cache(run, monkeypatch):
    monkeypatch.setattr(index, "_QUICK_BYTES", 0)
    write_numbered("data", [3, 0, 4])
    assert run("inspect", "data", "--json").lines[0]["records"] is None and len(run("head", "data").lines) == 5
    assert run("cache", "--json").lines[0]["entries"] == 0
    assert "Indexed 7 records in 3 files" in run("index", "data").stdout
    assert len(os.listdir("data")) == 3 and "7 records" in repr(rio.TFRecordDataset("data"))
    used = run("cache", "show", "--json").lines[0]["bytes"]
    assert [file["records"] for file in run("count", "data/*", "--json").lines[0]["files"]] == [3, 0, 4]
    assert used > 0 and "Used" in run("cache").stdout
    assert run("cache", "clear", "--json").lines[0]["freed_bytes"] == used
    saved = run("index", "data", "--save", "--json").lines[0]["saved"]
    assert saved and all(Path(path).parent == Path("data").absolute() and Path(path).exists() for path in saved)


@pytest.mark.parametrize("command", ["inspect", "head", "count", "index"])
def test_errors_are_one_line(run, command):
    Path("cut").write_bytes(framed([example(a=ints(1))])[:-1])
    Path("page\x1b").write_bytes(b"<!DOCTYPE html><p>Not found")
    Path("lfs.tfrecord").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with tarfile.open("all.tar.gz", "w:gz") as archive:
        archive.add("cut")
    causes = {"cut": "cut short", "page\x1b": "web page", "lfs.tfrecord": "git lfs", "all.tar.gz": "unpack"}
    for name, cause in {**causes, "absent": "no file matches"}.items():
        result = run(command, name, code=1)
        assert cause in result.stderr and result.stderr[:-1].isprintable() and not result.stdout
    with pytest.raises(rio.CorruptRecordError):
        run("--traceback", command, "cut")


def test_urls(run):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    write_numbered("data", [6])
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/part-000.tfrecord?token=secret"
            results = [run(command, url, "--json") for command in ("inspect", "head", "verify", "count", "index")]
            results += [
                run("convert", url, "a"),
                run("salvage", url, "b"),
                run("head", url.replace("000.", "9."), code=1),
            ]
        finally:
            server.shutdown()
    assert results[1].lines == run("head", "data").lines and results[3].lines[0]["records"] == 6
    assert Path("a").read_bytes() == Path("b").read_bytes() == Path("data/part-000.tfrecord").read_bytes()
    assert not any("secret" in result.output for result in results)


def imported(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_it_imports_no_torch_and_help_imports_nothing_heavy(run):
    assert not imported("convert", "--help") & {"torch", "numpy", "numba", "fsspec", "tqdm"}
    write_numbered("data", [3])
    for arguments in ["inspect", "--stats", "data"], ["convert", "data", "out.mindrecord"]:
        assert imported(*arguments) & {"torch", "numba"} == {"numba"}


def test_a_closed_pipe_is_quiet(run):
    write_numbered("data", [9000])
    with subprocess.Popen(
        [*COMMAND, "head", "-n9000", "data"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert json.loads(child.stdout.readline())["id"] == 0
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


def test_every_real_case(run, shared):
    for expected in sorted(shared.glob("mindrecord/**/expected.jsonl")):
        if expected.parent.name not in ("encrypted", "default_sizes"):
            (facts,) = run("inspect", expected.parent, "--json").lines
            assert (facts["format"], facts["records"]) == ("mindrecord", expected.read_bytes().count(b"\n"))
    for expected in sorted(shared.glob("tfrecord/*/expected.json")):
        files = real_files(expected.parent)
        (facts,) = run("inspect", files, "--json").lines
        assert facts["format"] == ("tfds" if "tfds" in expected.parent.name else "tfrecord")
        assert len(run("head", files, "-n", 2).lines) == 2
        (checked,) = run("verify", files, "--json", code=expected.parent.name == "tfds_c4_text").lines
        assert checked["intact_records"] == facts["records"]
    for path in (shared / "other").iterdir():
        assert run("inspect", path, "--json").lines[0]["format"] == ("kaldi" if path.suffix == ".ark" else "libsvm")
    assert "encrypted" in run("inspect", shared / "mindrecord/encrypted", code=1).stderr
    bridge = shared / "tfrecord/tfds_rlds_bridge"
    assert run("count", bridge, "--split", "val").stdout == "3\n"
    assert "choose a --split" in run("convert", bridge, "out", code=2).stderr


def test_the_depth_of_an_archive_that_starts_with_an_empty_matrix(run):
    Path("a.ark").write_text("u1 [ ]\nu2 [\n 1 2 3 ]\n")
    assert run("inspect", "--json", "a.ark").lines[0]["features"]["tensor"]["shape"] == [None, 3]
