"""A name has one set of files."""

import itertools
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
from writers_support import MINDRECORD, TFRECORD, each_format, numbers, record

import torchrec_io as rio
from torchrec_io.mindrecord import FileWriter


def contents(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


@each_format
@pytest.mark.parametrize(("old", "new"), list(itertools.product([1, 2, 11], repeat=2)))
def test_an_older_layout_is_refused_or_replaced_whole(format, old, new, tmp_path):
    folder = tmp_path / "data"
    format.dataset(format.write(folder / "x", 30, old)).save_index()
    before = contents(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        format.open(folder / "x", new)
    with pytest.raises(KeyError), format.open(folder / "x", new, overwrite=True):
        raise KeyError
    assert contents(folder) == before
    format.write(folder / "x", 20, new, overwrite=True)
    fresh = format.write(tmp_path / "fresh" / "x", 20, new)
    if old == new:  # The saved index names files that are still there.
        format.dataset(fresh).save_index()
    assert contents(folder).keys() == contents(tmp_path / "fresh").keys()
    assert numbers(format.dataset(folder)) == list(range(20))


@each_format
def test_a_layout_that_appears_during_the_writing_counts_too(format, tmp_path):
    polite, forceful = format.open(tmp_path / "x", 2), format.open(tmp_path / "x", 11, overwrite=True)
    format.write(tmp_path / "x", 3)
    with pytest.raises(FileExistsError, match="what was written is kept"):
        format.close(polite)
    format.put(forceful, record(7))
    format.close(forceful)
    assert numbers(format.dataset(tmp_path)) == [7]


@each_format
def test_other_files_are_kept_with_their_saved_indexes(format, tmp_path):
    others = [*format.write(tmp_path / "x7", 3), *format.write(tmp_path / "x2", 4, 2)]
    others += format.write(tmp_path / "x_more", 5, 2)
    for name in ["x", "x.txt", "x.db", "x5", "x5.db", "x-notes", "x.idx", "x-00000-of-00002.bak"]:
        (tmp_path / name).write_text("not records")
    kept = contents(tmp_path)
    (index,) = format.dataset([*format.write(tmp_path / "x", 9, 2), *others]).save_index()
    paths = format.write(tmp_path / "x", 2, 11, overwrite=True)
    assert kept.items() <= contents(tmp_path).items() and numbers(format.dataset(paths)) == [0, 1]
    thinned = Path(index).read_bytes()
    os.unlink(index)
    format.dataset(others).save_index()
    assert thinned == Path(index).read_bytes()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_checksums_and_indexes_of_the_older_files_go_with_them(compression, tmp_path):
    TFRECORD.write(tmp_path / "x", 3, compression=compression)
    for name, text in [("x.idx", "0 50\n50 50\n"), ("x.tfindex", ""), (".x.crc", "crc"), ("x.index", "a search index")]:
        (tmp_path / name).write_text(text)
    TFRECORD.write(tmp_path / "x", 3, 2, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["x-00000-of-00002", "x-00001-of-00002", "x.index"]


def test_an_older_set_goes_even_if_shards_are_lost_or_damaged(tmp_path):
    paths = MINDRECORD.write(tmp_path / "x", 9, 4)
    os.unlink(paths[0])
    os.truncate(paths[3], 5)
    MINDRECORD.write(tmp_path / "x", 2, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["x", "x.db"]


def test_an_append_removes_no_other_layout(tmp_path):
    MINDRECORD.write(tmp_path / "a" / "x", 3)
    MINDRECORD.write(tmp_path / "b" / "x", 4, 2)
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with FileWriter.open_for_append(tmp_path / "a" / "x") as writer:
        writer.write_raw_data([record(3)])
    assert numbers(rio.MindRecordDataset(tmp_path / "a")) == [0, 1, 2, 3] * 2


@pytest.mark.parametrize(("old", "new"), [(None, "gzip"), ("gzip", None)])
def test_sequence_records_are_plain_or_compressed_but_not_both(old, new, tmp_path):
    rio.create_sequence_records([[[1]]], tmp_path / "x", old)
    with pytest.raises(FileExistsError):
        rio.create_sequence_records([[[2]]], tmp_path / "x", new)
    path = rio.create_sequence_records([[[2]]], tmp_path / "x", new, overwrite=True)
    assert os.listdir(tmp_path) == [os.path.basename(path)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("old", "new"), [(2, 2), (3, 2), (1, 2), (2, 1)])
def test_a_kill_at_any_rename_leaves_the_old_tfrecord_shards_or_the_new(old, new, tmp_path):
    def overwrite(folder, step):
        calls, replace = itertools.count(), os.replace
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == step else replace(*paths)
        TFRECORD.write(folder / "x", 9, new, overwrite=True)

    counts = []
    for step in itertools.count():
        TFRECORD.write((folder := tmp_path / str(step)) / "x", 6, old)
        child = multiprocessing.get_context("fork").Process(target=overwrite, args=(folder, step))
        child.start()
        child.join()
        found = numbers(rio.TFRecordDataset(folder))
        assert found in (list(range(6)), list(range(9))) and numbers(rio.TFRecordDataset(folder / "x*")) == found
        counts.append(len(found))
        TFRECORD.write(folder / "x", 4, new, overwrite=True)
        assert numbers(rio.TFRecordDataset(folder)) == list(range(4))
        if child.exitcode != -signal.SIGKILL:
            break
    assert child.exitcode == 0 and counts == sorted(counts) and set(counts) == {6, 9}
