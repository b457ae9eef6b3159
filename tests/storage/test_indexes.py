"""Indexes saved beside the data, and those of other tools."""

import os
import shutil
import struct

import pytest
from fuzz_index import fuzz
from storage_support import FEATURES, read, write_files

import torchrec_io as rio
from torchrec_io.formats.tfrecord.source import TFRecordSource
from torchrec_io.storage import cache


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that are scanned."""
    names, scan = [], TFRecordSource.scan
    monkeypatch.setattr(TFRecordSource, "scan", lambda self, *given: names.append(given[0].name) or scan(self, *given))
    return names


def test_reading_writes_nothing_beside_the_data(data):
    write_files(data, 2, 20, compress=True)
    assert read(rio.TFRecordDataset(data).batch(8)) == list(range(40))
    assert len(os.listdir(data)) == 2


@pytest.mark.parametrize("compress", [False, True])
def test_a_saved_index_serves_copies_subsets_and_other_features(data, tmp_path, server, scans, compress):
    write_files(data, 3, 20, compress=compress)
    first, *others = sorted(data.iterdir())
    state = rio.TFRecordDataset(data).state_dict()
    assert rio.TFRecordDataset(first).shuffle().batch(2).save_index() == rio.TFRecordDataset(others).save_index()
    shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copyfile)
    cache.clear()
    scans.clear()
    for files in (data, tmp_path / "copy", server.url):
        ds = rio.TFRecordDataset(files)
        assert ds.features == FEATURES and ds.state_dict() == state
        assert read(ds.batch(8)) == list(range(60))
    assert read(rio.TFRecordDataset(others, FEATURES).batch(8)) == list(range(20, 60))
    assert not scans


def test_a_saved_index_is_not_used_for_a_file_that_has_changed(data, scans):
    write_files(data, 3, 20)
    first, second, third = sorted(data.iterdir())
    rio.TFRecordDataset(data).save_index()
    second.write_bytes(first.read_bytes())  # The same size.
    third.write_bytes(first.read_bytes() * 2)
    scans.clear()
    assert read(rio.TFRecordDataset(data).batch(8)) == list(range(20)) * 4
    assert scans == [second.name, third.name]


def test_a_published_index_that_is_out_of_date_raises_until_it_is_saved_again(data, server):
    write_files(data, 2, 20)
    rio.TFRecordDataset(data).save_index()
    write_files(data, 2, 20, salt=1)
    with pytest.raises(rio.CorruptRecordError, match=r"x-00000-of-00002: .*save_index\(\) again"):
        read(rio.TFRecordDataset(server.url).batch(8), 1)
    rio.TFRecordDataset(data).save_index()
    assert read(rio.TFRecordDataset(server.url).batch(8), 1) == list(range(40))
    with pytest.raises(PermissionError, match="HTTP is read-only"):
        rio.TFRecordDataset(server.url).save_index()


def write_indexes(data, folder):
    """As `tfrecord2idx` does."""
    folder.mkdir(exist_ok=True)
    for path in list(data.iterdir()):
        content, at, lines = path.read_bytes(), 0, []
        while at < len(content):
            size = struct.unpack_from("<Q", content, at)[0] + 16
            lines.append(f"{at} {size}\n")
            at += size
        (folder / f"{path.name}.idx").write_text("".join(lines))
    return folder


def test_given_indexes_save_the_scan(data, server, scans):
    size = write_files(data, 3, 1000)
    (data / "y-empty").touch()
    write_indexes(data, data)
    for files in (str(data), server.url):
        ds = rio.TFRecordDataset(files, FEATURES, index=f"{files}/*.idx")
        assert len(ds) == 3000 and server.take_count() < size / 10
        assert read(ds.batch(64)) == list(range(3000))
    assert len(rio.TFRecordDataset(data, raw=True, index=data)) == 3000
    assert not scans
    assert rio.TFRecordDataset(data, index=data).features == FEATURES


def merged(lines):
    return [*lines[:3], f"{lines[3].split()[0]} {2 * int(lines[3].split()[1])}", *lines[5:]]


@pytest.mark.parametrize("features", [FEATURES, None])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: lines[:-1],
        lambda lines: lines[1:],
        lambda lines: lines[::-1],
        lambda lines: [],
        lambda lines: [*lines, lines[-1]],
        lambda lines: ["offset size", *lines],
        lambda lines: [f"{line} 0" for line in lines],
        lambda lines: ["0 " + "9" * 30],
        merged,
    ],
)
def test_an_index_that_does_not_fit_is_refused(data, tmp_path, features, spoil):
    write_files(data, 1, 10)
    (index,) = write_indexes(data, tmp_path / "indexes").iterdir()
    assert len(rio.TFRecordDataset(data, features, index=index)) == 10
    index.write_text("\n".join(spoil(index.read_text().splitlines())))
    with pytest.raises(rio.CorruptRecordError, match=r"x-00000-of-00001.*index.* does not fit"):
        list(rio.TFRecordDataset(data, features, index=index))


def test_each_file_needs_its_index(data, tmp_path):
    write_files(data, 2, 10)
    index = next(write_indexes(data, tmp_path / "indexes").iterdir())
    with pytest.raises(ValueError, match="one file for each of the 2"):
        rio.TFRecordDataset(data, index=index)


def test_fuzzed_indexes_give_the_data_or_an_error(tmp_path):
    outcomes = fuzz(tmp_path, seed=0, count=300)
    assert outcomes["read"] > 50 and outcomes["refused"] > 50
