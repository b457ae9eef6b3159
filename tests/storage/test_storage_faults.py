"""Each fault ends in the right data or a clear error."""

import errno
import gzip
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from storage_support import FEATURES, in_child, our_threads, read, start_child, wait_until, write_files
from support import ROOT, example, framed, ints, masked

import torchrec_io as rio
from torchrec_io.formats.tfrecord.source import TFRecordSource
from torchrec_io.storage import cache as store
from torchrec_io.storage import compression, readahead


def shrink(path, other):
    os.truncate(path, path.stat().st_size // 3)


def overwrite(path, other):
    path.write_bytes(other.read_bytes())


def replace(path, other):
    other.replace(path)


def remove(path, other):
    path.unlink()


def replace_by_pipe(path, other):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("harm", [shrink, overwrite, replace, remove, replace_by_pipe])
@pytest.mark.parametrize(("each", "size"), [(1500, 20), (200, 10_000)])
def test_a_file_that_changes_in_mid_epoch_raises(data, tmp_path, harm, each, size):
    (tmp_path / "new").mkdir()
    write_files(data, 2, each, size)
    write_files(tmp_path / "new", 2, each, size, salt=1)
    name, items = "x-00001-of-00002", iter(rio.TFRecordDataset(data).shuffle().batch(50).repeat(200).threads(2))
    read(next(items) for _ in range(12))
    assert our_threads()
    harm(data / name, tmp_path / "new" / name)
    for _ in range(2):
        with pytest.raises(rio.CorruptRecordError, match=rf"{name}: the file has (changed|vanished)"):
            read(items)


def damage(path, way):
    before = path.stat()
    if way == "cut":
        os.truncate(path, before.st_size // 2)
    elif way == "removed":
        path.unlink()
    else:
        with open(path, "r+b") as file:
            file.seek(before.st_size // 2)
            file.write(b"9999")
        if way == "rotten":
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def copied_dataset(kind, data):
    """A function that opens compressed data, and one that gives its numbers."""
    if kind == "text":  # It has no checksums of its own.
        (data / "lines.gz").write_bytes(gzip.compress(b"".join(b"%d\n" % i for i in range(2000))))
        return lambda: rio.TextLineDataset(data), lambda ds: [int(record["text"]) for record in ds]
    write_files(data, 2, 1000, size=20, compress=True)
    return lambda: rio.TFRecordDataset(data), lambda ds: read(ds.batch(100))


@pytest.mark.parametrize("kind", ["tfrecord", "text"])
@pytest.mark.parametrize("way", ["cut", "overwritten", "rotten"])
def test_a_damaged_cache_is_made_again(data, cache, kind, way):
    make, numbers = copied_dataset(kind, data)
    assert in_child(lambda: numbers(make())) == list(range(2000))
    for entries in ("plain-*", "index-*", "*-*"):
        for path in cache.glob(entries):
            damage(path, way)
        (cache / "locks" / "ledger").write_bytes(b"\xff" * 30)
        assert in_child(lambda: numbers(make())) == list(range(2000))


@pytest.mark.parametrize("kind", ["tfrecord", "text"])
@pytest.mark.parametrize("way", ["cut", "overwritten", "removed"])
def test_a_copy_damaged_while_in_use_is_made_again(data, cache, kind, way):
    make, numbers = copied_dataset(kind, data)
    ds = make()
    for _ in range(3):
        assert numbers(ds) == list(range(2000))
        time.sleep(0.02)  # File times are coarse.
        for path in cache.glob("plain-*"):
            damage(path, way)


def test_clear_removes_only_entries(data, cache):
    write_files(data, 2, 10, compress=True)
    ds = rio.TFRecordDataset(data).batch(4)
    read(ds)
    (cache / "notes.txt").write_text("mine")
    assert store.clear() > 20_000 and not store.entries() and (cache / "notes.txt").exists()
    assert read(ds) == list(range(20))


def with_limit(kind, most, fn):
    resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))
    return fn()


@pytest.mark.parametrize("compress", [False, True])
def test_a_full_disk_under_the_cache_is_named_and_leaves_nothing(data, cache, compress):
    write_files(data, 1, 3000, size=10, compress=compress)

    def run():
        return read(rio.TFRecordDataset(data).batch(100))

    run()
    store.clear()
    error = in_child(with_limit, resource.RLIMIT_FSIZE, 10_000, run)
    assert error.errno == errno.EFBIG and f"the cache in {cache} is out of room" in str(error)
    assert not store.entries()
    assert run() == list(range(3000))
    assert in_child(with_limit, resource.RLIMIT_FSIZE, 10_000, run) == list(range(3000))


def write_some(path, compression=None, then=lambda: None):
    with rio.TFRecordWriter(path, compression=compression, overwrite=True) as writer:
        for _ in range(40):
            writer.write({"pad": os.urandom(500_000)})
        then()


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_full_disk_under_the_writer_is_named_and_keeps_the_old_file(data, compression):
    (data / "out").write_bytes(old := framed([example(id=ints(1))]))
    error = in_child(with_limit, resource.RLIMIT_FSIZE, 1_000_000, lambda: write_some(data / "out", compression))
    assert (error.errno, error.filename) == (errno.EFBIG, str(data / "out"))
    assert [path.read_bytes() for path in data.iterdir()] == [old]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_writer_leaves_the_old_file(data):
    (data / "out").write_bytes(framed([example(id=ints(1))]))
    process, _ = start_child(write_some, data / "out", None, die)
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(os.listdir(data)) == 2
    assert [record["id"] for record in rio.TFRecordDataset(data)] == [1]


def test_a_process_killed_while_indexing_leaves_no_index(data, cache):
    write_files(data, 3, 10)

    def index_and_die():
        scan = TFRecordSource.scan
        TFRecordSource.scan = lambda self, file, *rest: die() if "00002-" in file.name else scan(self, file, *rest)
        len(rio.TFRecordDataset(data))

    start_child(index_and_die)[0].join()
    assert [path.suffix for path, _ in store.entries()] == [".part"]
    assert read(rio.TFRecordDataset(data).batch(8)) == list(range(30))
    assert [path.suffix for path, _ in store.entries()] == [""]


def test_a_process_killed_while_fetching_holds_no_room(data, cache, server, monkeypatch):
    size = write_files(data, 2, 20, size=100_000)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", str(size * 3 // 4))
    first, second = (f"{server.url}/{path.name}" for path in sorted(data.iterdir()))
    server.rate = 2e6
    process, _ = start_child(lambda: len(rio.TFRecordDataset(first)))
    wait_until(lambda: any(path.stat().st_size for path in cache.glob("plain-*.part")))
    process.kill()
    process.join()
    server.rate = None
    assert read(rio.TFRecordDataset([second, first]).batch(1).threads(0)) == [*range(20, 40), *range(20)]
    assert not list(cache.glob("*.part"))


@pytest.mark.parametrize("source", ["small files", "large files", "remote"])
def test_eight_processes_on_an_empty_cache_scan_each_file_once(data, tmp_path, server, monkeypatch, source):
    size, scan = write_files(data, 6, 20, size=100 if source == "small files" else 60_000), TFRecordSource.scan

    def logged(self, file, *rest):
        with open(tmp_path / "scans", "a") as log:
            print(file.name, file=log)
        time.sleep(0.02)
        return scan(self, file, *rest)

    read(rio.TFRecordDataset(data).batch(8))
    store.clear()
    monkeypatch.setattr(TFRecordSource, "scan", logged)
    files = server.url if source == "remote" else data
    children = [start_child(lambda: read(rio.TFRecordDataset(files).batch(8))) for _ in range(8)]
    assert [result() for _, result in children] == [list(range(120))] * 8
    assert sorted((tmp_path / "scans").read_text().split()) == sorted(os.listdir(data))
    assert server.take_count() == (size if source == "remote" else 0)


READ_ONLY = """
import os, sys, numba, numpy as np
from torchrec_io.storage import cache
from torchrec_io.formats.tfrecord.source import TFRecordSource
if os.getuid() == 0:  # Root may write anywhere, so keep only its right to read.
    import ctypes
    libc, read_anything = ctypes.CDLL(None), 1 << 2
    assert libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(read_anything, read_anything)) == 0
assert not os.access(os.environ["HOME"], os.W_OK) and cache.__file__.startswith(os.environ["HOME"])
source = TFRecordSource.open(sys.argv[1], raw=True)
print(len(source.read(np.arange(20))["record"]), cache.directory())
"""


def test_a_read_only_home_install_and_data_folder(tmp_path):
    home = tmp_path / "home"
    shutil.copytree(ROOT / "torchrec_io", home / "torchrec_io", ignore=shutil.ignore_patterns("__pycache__"))
    (home / "data").mkdir()
    write_files(home / "data", 2, 10, compress=True)
    folders = [home, *(path for path in home.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    variables = {"HOME": str(home), "TMPDIR": str(tmp_path), "NUMBA_OPT": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", READ_ONLY, home / "data"]
    done = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)
    for folder in folders:
        folder.chmod(0o755)
    assert done.stdout.split() == ["20", str(tmp_path / f"torchrec_io-{os.getuid()}")], done.stderr


def test_an_unusable_cache_setting_is_named(data, monkeypatch):
    write_files(data, 1, 5)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "lots")
    with pytest.raises(ValueError, match="TORCHREC_IO_CACHE_LIMIT must be a size"):
        len(rio.TFRecordDataset(data))
    monkeypatch.setenv("TORCHREC_IO_CACHE", str(next(data.iterdir())))
    with pytest.raises(PermissionError, match="not a writable directory"):
        len(rio.TFRecordDataset(data))


@pytest.mark.parametrize(("files", "size", "compress"), [(10_000, 10, False), (600, 5000, False), (600, 10, True)])
@pytest.mark.slow
def test_many_files_under_a_low_limit_of_descriptors(data, files, size, compress):
    write_files(data, files, 1, size, compress)

    def run():
        return sorted(read(rio.TFRecordDataset(data, FEATURES).shuffle().batch(500)))

    assert in_child(with_limit, resource.RLIMIT_NOFILE, 256, run) == list(range(files))


@pytest.mark.slow
def test_a_file_over_4_gib():
    length, small_records = 64 << 20, 1_100_000  # So many that small records are read through a map.
    header, footer = struct.pack("<Q", length) + masked(struct.pack("<Q", length)), masked(bytes(length))
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "big"), "wb") as out:
        for _ in range(65):
            out.write(header)
            out.seek(length, os.SEEK_CUR)
            out.write(footer)
        out.write(framed([b""]) * small_records + framed([b"next to last", b"last"]))
        out.flush()
        ds = rio.TFRecordDataset(folder, raw=True).indexed()
        assert len(ds) == 67 + small_records and ds.source.place(len(ds) - 1).offset > 1 << 32
        assert [record["record"] for record in ds.__getitems__([-1, -2])] == [b"last", b"next to last"]
        assert ds[64]["record"] == bytes(length)


def bomb(data, unit):
    """It would inflate to 1 TB."""
    member = gzip.compress(unit * ((16 << 20) // len(unit)))
    with open(data / "bomb", "wb") as out:
        out.write(member * 40)
        out.truncate(len(member) << 16)


def test_a_gzip_stream_of_rubbish_is_refused_at_once(data):
    bomb(data, b"\0")
    with pytest.raises(rio.CorruptRecordError, match="not a TFRecord file"):
        len(rio.TFRecordDataset(data))


@pytest.mark.parametrize("limit", ["1G", "8M"])
def test_a_gzip_stream_of_records_without_end_is_refused(data, monkeypatch, limit):
    bomb(data, framed([bytes(16_368)]))
    monkeypatch.setattr(compression, "_ANY_RATIO_BYTES", 32 << 20)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", limit)
    with pytest.raises(rio.RecordError, match=r"bomb.*inflates more than"):
        len(rio.TFRecordDataset(data, raw=True))
    assert not store.entries()


def test_read_ahead_asks_for_every_piece_of_cold_records_only(data, monkeypatch):
    write_files(data, 2, 10, size=300_000)
    source, asked = TFRecordSource.open(data), []
    monkeypatch.setattr(readahead, "_advise", lambda paths, starts, size: asked.extend(zip(paths, starts)))
    ids = np.array([17, 2, 3])
    monkeypatch.setattr(readahead, "_any_absent", lambda *_: False)
    source.fetcher.prefetch(ids)
    assert not asked and not our_threads()
    monkeypatch.setattr(readahead, "_any_absent", lambda *_: True)
    source.fetcher.prefetch(ids)
    wait_until(lambda: not our_threads())
    assert [start >> 17 for _, start in asked] == [*range(4, 10), *range(16, 19)]
