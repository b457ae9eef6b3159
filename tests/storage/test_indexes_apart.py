"""Indexes that are kept apart from the data, and scans that ranks share."""

import json
import os
import re
import shutil
import uuid

import pytest
from click.testing import CliRunner
from made_up import named, tensor, write_directory
from storage_support import FEATURES, read, write_files
from support import ROOT, all_ids, example, ints, plain, torchrun

import torchrec_io as rio
from benchmarks.remote.server import Server
from torchrec_io.cli import main
from torchrec_io.mindrecord import FileWriter
from torchrec_io.storage import building, cache


@pytest.fixture
def no_scans(monkeypatch):
    return lambda: monkeypatch.delattr(building._Build, "_scanned")


@pytest.mark.parametrize("place", ["file", "folder/", "memory://{}/file", "memory://{}/folder/"])
def test_a_read_only_store_has_its_index_elsewhere(data, server, tmp_path, monkeypatch, no_scans, place):
    monkeypatch.chdir(tmp_path)
    size, place = write_files(data, 3, 20), place.format(uuid.uuid4().hex)
    ds = rio.TFRecordDataset(server.url)
    assert len(ds) == 60
    cache.clear()
    no_scans()
    (written,) = ds.save_index(place)
    assert server.take_count() == size and len(os.listdir(data)) == 3
    for index in (place, place.rstrip("/"), written):
        again = rio.TFRecordDataset(server.url, FEATURES, index=index)
        assert len(again) == 60 and server.take_count() == 0
    assert read(again.batch(8)) == read(rio.TFRecordDataset(data, index=place).batch(8)) == list(range(60))


def test_one_file_holds_the_indexes_of_several_formats(data, tmp_path, no_scans):
    (data / "t.csv").write_text("a,b\n1,2\n3,4\n")
    (data / "t.svm").write_text("1 0:1\n0 1:2\n")
    writer = FileWriter(str(data / "m"))
    writer.add_schema({"n": {"type": "int64"}})
    writer.write_raw_data([{"n": 5}, {"n": 6}])
    writer.commit()

    def parts(**options):
        yield rio.CsvDataset(data / "t.csv", **options)
        yield rio.TextLineDataset(data / "t.csv", skip=1, **options)
        yield rio.LibSVMDataset(data / "t.svm", 2, **options)
        yield rio.MindRecordDataset(data / "m", **options)

    expected = plain(list(rio.zip(*parts())))
    assert rio.zip(*parts()).save_index(tmp_path / "all") == [str(tmp_path / "all")]
    cache.clear()
    no_scans()
    assert plain(list(rio.zip(*parts(index=tmp_path / "all")))) == expected and len(expected) == 2


def test_files_of_one_name_and_size_are_told_apart(data, server, tmp_path, no_scans):
    texts = {"train": "a\nbbb\n", "test": "aaa\nb\n", "new": "aa\nbb\n"}
    for folder, text in texts.items():
        (data / folder).mkdir()
        (data / folder / "part").write_text(text)
    for folder in ("train", "test"):
        rio.TextLineDataset(data / folder).save_index(tmp_path / "index")
    shutil.copytree(data / "test", data / "moved")

    def lines(files):
        return [record["text"] for record in rio.TextLineDataset(files, index=tmp_path / "index")]

    with pytest.warns(UserWarning, match="does not serve 1 of the 1 files"):
        assert lines(f"{server.url}/new") == ["aa", "bb"]
    cache.clear()
    no_scans()
    for root in (data, server.url):
        assert lines([f"{root}/{folder}/part" for folder in ("test", "train", "moved")]) == [
            "aaa",
            "b",
            "a",
            "bbb",
            "aaa",
            "b",
        ]


def test_a_wrong_path_is_named_and_never_overwritten(data, tmp_path):
    (data / "t.txt").write_text("a\n")
    with pytest.raises(FileNotFoundError, match=r"no saved index.*absent"):
        rio.TextLineDataset(data, index=tmp_path / "absent")
    with pytest.raises(ValueError, match=r"t\.txt' is not a saved index"):
        rio.TextLineDataset(data, index=data / "t.txt")
    with pytest.raises(FileExistsError, match="not a saved index"):
        rio.TextLineDataset(data).save_index(data / "t.txt")
    assert (data / "t.txt").read_text() == "a\n"


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_tfds_directory_saves_and_uses_an_index(data, server, tmp_path, no_scans, is_apart):
    features = named({"id": tensor("int64"), "tokens": tensor("int64", None)})
    shards = [[example(id=ints(i), tokens=ints(*range(i))) for i in range(first, first + 5)] for first in (0, 5)]
    write_directory(data, features, shards)
    place = tmp_path / "index" if is_apart else None
    fingerprint = rio.TFDSDataset(data, "train[3:]").source.fingerprint
    assert len(rio.TFDSDataset(data).save_index(place)) == 1
    cache.clear()
    no_scans()
    ds = rio.TFDSDataset(server.url, "train[3:]", index=place)
    assert ds.source.lengths("tokens").tolist() == list(range(3, 10)) and not list(cache.directory().glob("plain-*"))
    assert ds.source.fingerprint == fingerprint and all_ids(ds) == list(range(3, 10))


def test_the_command_line_saves_and_takes_a_path(data, tmp_path, no_scans):
    write_files(data, 2, 5)
    place = str(tmp_path / "index")
    done = CliRunner().invoke(main, ["index", str(data), "--save-to", place, "--json"])
    assert json.loads(done.stdout)["saved"] == [place]
    cache.clear()
    no_scans()
    assert (
        json.loads(CliRunner().invoke(main, ["index", str(data), "--index", place, "--json"]).stdout)["records"] == 10
    )


def test_a_long_scan_says_how_long_and_names_the_ways_around(data, server, monkeypatch, capsys):
    server.rate = 2 * write_files(data, 2, 20, size=100_000)
    monkeypatch.setattr(building, "_JUDGED_AFTER", 0.05)
    monkeypatch.setattr(building, "_LONG_SECONDS", 0.06)
    assert len(rio.TFRecordDataset(server.url)) == 40
    assert len(re.findall(r"about \d+ more seconds.*save_index.*index=path.*stream\(\)", capsys.readouterr().err)) == 1


@pytest.mark.slow
def test_ranks_with_separate_caches_scan_the_data_once(data, tmp_path):
    cases = ["len", "stock", "Loader", "spawn", "alone", "stuck", "failing"]
    for case in cases:
        (data / case).mkdir()
        size = write_files(data / case, 12, 8, size=5000)
        for path in list((data / case).iterdir()):
            path.rename(path.with_name(f"{case}{path.name}"))
    with Server(data) as server:
        torchrun(2, ROOT / "tests" / "storage" / "scanning_ranks.py", server.url, *cases, cwd=tmp_path)
    for case in cases:
        sent = sum(count for name, count in server.sent.items() if name.startswith(case))
        assert size <= sent <= (size if case not in ("stuck", "failing") else 2 * size), case
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert found[0] == {**found[1], "alone": 96, "failing": 96} and found[1]["failing"] == "OSError"
    assert found[0]["len"] == found[0]["stuck"] == 96 and found[0]["stock"] == [48]
