import errno
import itertools
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fuzz_mindrecord import fuzz
from mindrecord_support import plain, read, rows, small_writer, write

from benchmarks.remote.server import Server
from torchrec_io import CorruptRecordError, MindRecordDataset, RecordError
from torchrec_io.mindrecord import FileReader, FileWriter


def in_child(work):
    """The exit code of a forked process that does the work."""
    if not (pid := os.fork()):
        code = 1
        try:
            code = work() or 0
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def change(folder, way, data):
    if way == "append":
        writer = FileWriter.open_for_append(folder / "x1")
    else:
        writer = small_writer(folder / "x", 2, overwrite=True)
    with writer:
        writer.write_raw_data(data)


def numbers(folder):
    found = sorted(row["n"] for row in read(folder / "x0"))
    assert found == sorted(int(row["n"]) for row in MindRecordDataset(folder))
    assert [row["n"] for row in FileReader(folder / "x1").find("n", found[-1])] == found[-1:]
    return found


@pytest.mark.parametrize("way", ["append", "overwrite"])
@pytest.mark.parametrize("fault", ["kill", "raise"])
@pytest.mark.slow
def test_a_crash_at_any_step_leaves_the_old_set_or_the_new(way, fault, tmp_path):
    old, new = list(range(6)), list(range(0 if way == "append" else 6, 10))

    def crash(folder, step):
        calls = itertools.count()

        def failing(real):
            def call(*arguments):
                if next(calls) != step:
                    return real(*arguments)
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.EIO, "Input/output error")

            return call

        os.replace, os.fsync = failing(os.replace), failing(os.fsync)
        change(folder, way, rows(4, 6))
        return 2 if next(calls) <= step else 0

    outcomes = set()
    for step in itertools.count():
        write((folder := tmp_path / str(step)) / "x", rows(6), 3 if way == "overwrite" else 2)
        code = in_child(lambda: crash(folder, step))  # noqa: B023
        outcomes.add(found := numbers(folder) == new)
        assert found or numbers(folder) == old
        assert code == -signal.SIGKILL or found == (code != 1)
        change(folder, "append", rows(1, 99))
        assert numbers(folder) == [*(new if found else old), 99]
        if code == 2:
            break
    assert outcomes == {False, True}


def test_overwriting_where_links_cannot_be_made(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    write(tmp_path / "x", rows(6), 3)
    monkeypatch.setattr(os, "symlink", refuse)
    change(tmp_path, "overwrite", rows(4, 6))
    assert numbers(tmp_path) == [6, 7, 8, 9] and len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("way", ["append", "overwrite"])
def test_sigkill_while_rows_are_written(way, tmp_path):
    def work():
        writer = FileWriter.open_for_append(tmp_path / "x0") if way == "append" else None
        writer = writer or small_writer(tmp_path / "x", 2, overwrite=True)
        writer.write_raw_data([row | {"data": bytes(30000)} for row in rows(300)])
        os.kill(os.getpid(), signal.SIGKILL)

    write(tmp_path / "x", rows(6), 2)
    assert in_child(work) == -signal.SIGKILL
    assert read(tmp_path / "x0") == plain(MindRecordDataset(tmp_path)) == plain(rows(6))


@pytest.mark.parametrize("way", ["append", "overwrite"])
@pytest.mark.parametrize(("limit", "count", "text"), [(20_000, 9, 0), (200_000, 9000, 1000), (700_000, 30_000, 0)])
def test_a_full_disk(way, limit, count, text, tmp_path):
    """The limits are met in the first pages, in the middle of a call, and at the commit."""

    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(OSError, match=r"/x[01]"):
            change(tmp_path, way, [rows(1)[0] | {"text": "t" * text}] * count)

    write(tmp_path / "x", rows(6), 2)
    assert in_child(work) == 0
    assert numbers(tmp_path) == list(range(6)) and len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("size", [10, 20000])
@pytest.mark.parametrize("fault", ["shrinks", "vanishes", "is replaced"])
def test_a_file_that_changes_in_mid_epoch(size, fault, tmp_path):
    data = [row | {"data": bytes(size)} for row in rows(400)]
    (path,) = write(tmp_path / "x", data)
    source = MindRecordDataset(path).source
    assert len(source.read(np.arange(10))["n"]) == 10
    batches = iter(MindRecordDataset(path).threads(0).batch(100))
    next(batches)
    if fault == "is replaced":
        write(path, data[::-1], overwrite=True)
    else:
        os.truncate(path, 20000) if fault == "shrinks" else os.unlink(path)
    with pytest.raises(CorruptRecordError, match=r"x: the file has (changed|vanished)"):
        source.read(np.arange(300, 400))
    try:
        rest = [n for batch in batches for n in batch["n"].tolist()]
    except CorruptRecordError:
        return
    assert rest == list(range(100, 400))  # They had been read ahead.


@pytest.mark.parametrize(
    ("offset", "patch", "cause"),
    [
        (16384 + 7, b"\x40", "record 0, byte offset 16384: the blob record's length runs past"),
        (49152, b"\x02", "raw record"),
        (16384 + 8 + 7, b"\x70", "record 0, byte offset 16384, feature 'data': the stored length runs past"),
        (16384 + 24, b"\xff", "feature 'ids': the packed integers"),
        (49152 + 10, b"m", "record 0, byte offset 49152: the raw record has a key"),
        (49152 + 11, b"\xc0", "feature 'n': the stored value is not"),
    ],
)
def test_damage_is_placed(offset, patch, cause, tmp_path):
    (path,) = write(tmp_path / "x", rows(3))
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(patch)
    with pytest.raises(CorruptRecordError, match=cause):
        list(MindRecordDataset(path))


def spoil(path, old, new):
    data = Path(path).read_bytes()
    assert data.count(old) == 1
    Path(path).write_bytes(data.replace(old, new))


def test_rows_that_do_not_decode_are_left_out(tmp_path, cache):
    data = rows(3000)
    data[1700]["data"] = b"marked"
    paths = write(tmp_path / "data" / "x", data, 2)
    whole = MindRecordDataset(paths[0]).source.fingerprint
    spoil(paths[0], b"\xa5row 0", b"\xc0row 0")
    spoil(paths[0], b"row 1000", b"\xffow 1000")
    spoil(paths[0], b"row 1001", b"\xffow 1001")
    spoil(paths[1], b"\0\6marked", b"\x7f\6marked")
    spoil(paths[1], b"row 2999", b"\xffow 2999")
    intact = [row for row in data if row["n"] not in (0, 1000, 1001, 1700, 2999)]
    ds = MindRecordDataset(paths[0], skip_damaged=5)
    with pytest.warns(UserWarning, match="left out 5 damaged"):
        assert len(ds) == 2995
    assert plain(ds) == plain(intact) and ds.source.fingerprint != whole
    places = [re.search(r"x\d, record \d+", message)[0] for message in ds.damaged]
    assert places == ["x0, record 0", "x0, record 1000", "x0, record 1001", "x1, record 200", "x1, record 1499"]
    with pytest.raises(RecordError, match=r"x1, record 1499.*skip_damaged=4"):
        len(MindRecordDataset(paths[0], skip_damaged=4))

    ds.save_index()
    shutil.rmtree(cache)
    with Server(tmp_path / "data") as server, pytest.warns(UserWarning, match="left out"):
        remote = MindRecordDataset(f"{server.url}/x0", skip_damaged=5)
        assert plain(remote.head(2)) == plain(intact[:2])
        assert remote.source.fingerprint == ds.source.fingerprint and not list(cache.glob("plain-*"))
        assert plain(remote) == plain(intact)


def test_a_damaged_length_costs_its_group(tmp_path):
    (path,) = write(tmp_path / "x", rows(3000))
    lost = MindRecordDataset(path).source.shards[0].header.groups[0].rows
    with open(path, "r+b") as file:
        file.seek(16384 + 7)
        file.write(b"\x40")
    with pytest.warns(UserWarning, match=f"left out {lost} .*records 0 to {lost - 1} left out"):
        assert plain(MindRecordDataset(path, skip_damaged=lost)) == plain(rows(3000)[lost:])
    with pytest.raises(CorruptRecordError, match=f"runs past.*skip_damaged={lost - 1}"):
        len(MindRecordDataset(path, skip_damaged=lost - 1))


def test_a_cut_file(tmp_path):
    (path,) = write(tmp_path / "x", rows(3))
    os.truncate(path, os.path.getsize(path) - 1)
    with pytest.raises(CorruptRecordError, match="cut short"):
        MindRecordDataset(path)


@pytest.mark.filterwarnings("ignore:left out")
def test_fuzz(tmp_path):
    counts = fuzz(tmp_path, seed=0, inputs=1200)
    assert counts["read"] > 50 and counts["refused"] > 300


def test_neither_reader_nor_writer_imports_torch():
    code = "import sys, torchrec_io.mindrecord, torchrec_io.convert; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
