"""A cache on a file system whose locks fail, or hold on one machine only."""

import errno
import fcntl
import os

import pytest
from storage_support import read, write_files

import torchrec_io as rio
from torchrec_io.storage import cache as store


@pytest.fixture
def unseen_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def test_a_writer_publishes_its_own_bytes_while_another_is_half_done(unseen_locks):
    path = store.entry(store.COPY, "key")
    with store.writing(path) as first:
        first.write(b"a" * 50)
        with store.writing(path) as second:
            assert second.reserve(100)
            second.write(b"a" * 10)
            first.write(b"a" * 50)
            first.publish()
            first.close()
            assert path.read_bytes() == b"a" * 100
            second.write(b"a" * 90)
            second.publish()
    assert [found.read_bytes() for found, _ in store.entries()] == [b"a" * 100]


def test_a_part_that_is_removed_under_its_writer_is_still_published(unseen_locks):
    with store.writing(path := store.entry(store.COPY, "key")) as out:
        out.write(b"one")
        store.clear()
        assert not store.entries()
        out.write(b"two")
        out.publish()
    assert path.read_bytes() == b"onetwo"


def test_another_machines_part_is_not_removed_or_waited_for_until_it_is_old(unseen_locks, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "1000")
    with store.writing(store.entry(store.COPY, "theirs")) as theirs:
        theirs.write(bytes(900))
        ((part, _),) = store.entries()
        monkeypatch.setattr(store, "_machine", lambda: "0" * 8)
        with store.writing(store.entry(store.COPY, "ours")) as ours:
            assert ours.reserve(900) and part.exists()
        os.utime(part, (1, 1))
        assert store.clear() == 900


def test_the_limit_holds_when_the_count_of_bytes_is_lost(cache, monkeypatch):
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "32000")
    for key in range(100):
        with store.writing(store.entry(store.COPY, key)) as out:
            out.write(bytes(1000))
            out.publish()
        (cache / "locks" / "ledger").write_bytes(b"%24d" % 0)
        assert sum(status.st_size for _, status in store.entries()) <= 34_000


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_data_is_fetched_once_where_the_cache_cannot_be_locked(data, server, cache, monkeypatch, code):
    size, flock = write_files(data, 6, 50), fcntl.flock

    def failing(descriptor, how):
        if any(os.path.samestat(os.fstat(descriptor), status) for status in statuses()):
            raise OSError(code, os.strerror(code))
        flock(descriptor, how)

    def statuses():
        return [*(path.stat() for path in cache.glob("locks/*")), *(status for _, status in store.entries())]

    monkeypatch.setattr(fcntl, "flock", failing)
    ds = rio.TFRecordDataset(server.url).batch(16)
    for _ in range(2):
        assert read(ds) == list(range(300)) and server.take_count() == size
        for path in cache.glob("plain-*"):
            path.unlink()
