"""Remote files, against an HTTP server and an S3 server on 127.0.0.1."""

import gc
import json
import os
import random
import re
import runpy
import traceback
import uuid
import zipfile

import fsspec
import pytest
from botocore.exceptions import NoCredentialsError
from moto.server import ThreadedMotoServer
from storage_support import FEATURES, our_threads, peak_size, read, wait_until, write_files
from support import ROOT, free_port
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io._native.zlib import Inflation
from torchrec_io.storage import staging
from torchrec_io.storage.paths import find_files
from torchrec_io.storage.remote import retrying, shown
from torchrec_io.storage.stores import Location

SECRET = "s3cr3t-t0ken"


@pytest.fixture(scope="module")
def s3_options():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": "testing", "secret": SECRET}
    server.stop()


@pytest.fixture
def bucket(s3_options, data):
    """Uploads the folder, and returns its URL."""
    client, name = fsspec.filesystem("s3", **s3_options), uuid.uuid4().hex
    client.mkdir(name)

    def upload():
        for path in data.iterdir():
            client.pipe(f"{name}/set/{path.name}", path.read_bytes())
        return f"s3://{name}/set"

    return upload


def dataset(files, **options):
    return rio.TFRecordDataset(files, FEATURES, **options)


@pytest.mark.parametrize("store", ["http", "s3", "memory"])
def test_every_spelling_finds_the_same_files(store, data, request):
    write_files(data, 3, 5)
    (data / "README.md").write_text("about")
    options = {}
    if store == "http":
        (data / "folder").mkdir()
        url = request.getfixturevalue("server").url
    elif store == "s3":
        url, options = request.getfixturevalue("bucket")(), request.getfixturevalue("s3_options")
    else:
        fsspec.filesystem("memory").put(str(data), url := f"memory://{uuid.uuid4().hex}", recursive=True)
    names = [f"{url}/x-0000{i}-of-00003" for i in range(3)]
    for spelled in (url, f"{url}/", f"{url}/*", f"{url}/x-0000[0-2]-*", f"{url}/x@3", names):
        assert [file.path for file in find_files(spelled, storage_options=options)] == names
    assert find_files(url, storage_options=options) == find_files(names, storage_options=options)
    assert read(dataset(url, storage_options=options).batch(4)) == list(range(15))
    first = find_files(url, storage_options=options)[0]
    assert first.sibling("README.md").open().read() == b"about"
    for absent in (
        lambda: first.sibling("none"),
        *(lambda s=s: find_files(url + s, (), options) for s in ("/y", "/y*")),
    ):
        with pytest.raises(FileNotFoundError):
            absent()
    with pytest.raises(FileNotFoundError, match="lacks 4 of its 4"):
        find_files(f"{url}/x@4", storage_options=options)


@pytest.mark.parametrize("store", ["http", "memory"])
def test_patterns_match_as_they_do_locally_even_if_listings_fail(store, data, server):
    for name in ("top.rec", "a/1.rec", "a/2.txt", "a/deep/3.rec", "b c/4.rec", ".hidden/5.rec"):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_text(name)
    fsspec.filesystem("memory").put(str(data), url := f"memory://{uuid.uuid4().hex}", recursive=True)
    server.failing, url = 0.3, server.url if store == "http" else url
    for pattern in ("*", "*/*.rec", "**/*.rec", "**", "a/**", "*/deep/*", "b c/*", "[ab]*/[14].rec"):
        expected = [file.name for file in find_files(f"{data}/{pattern}")]
        assert [file.name for file in find_files(f"{url}/{pattern}")] == expected


def test_a_password_with_a_slash_is_hidden():
    assert shown("s3://key:se/cret@bucket/x@4") == "s3://bucket/x@4"
    assert shown("http://127.0.0.1:80/x@4?token=1") == "http://127.0.0.1:80/x@4"


def test_file_urls_archives_and_mixed_lists(data, server, tmp_path):
    write_files(data, 2, 5)
    first, second = sorted(data.iterdir())
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(first, first.name)
    assert find_files(f"file://{data}") == find_files(data)
    assert read(dataset([f"zip://x-*::{tmp_path}/all.zip", second]).batch(3)) == list(range(10))
    assert read(dataset([first, f"{server.url}/{second.name}"]).batch(3)) == list(range(10))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("lengths", [True, False])
def test_seeking_reads_like_a_local_file(data, server, ranges, lengths):
    rng = random.Random(0)
    (data / "a file").write_bytes(content := rng.randbytes(700_000))
    server.ranges, server.lengths = ranges, lengths
    (file,) = find_files(server.url)
    assert file.name == "a file"
    server.failing = 0.2
    with file.open() as stream:
        for _ in range(25):
            at, size = rng.randrange(710_000), rng.choice([1, 5000, 300_000])
            stream.seek(at)
            assert stream.read(size) == content[at : at + size]
        assert stream.seek(-5, os.SEEK_END) and stream.read() == content[-5:]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("compress", [False, True])
def test_data_that_fits_is_fetched_once_for_all_epochs_and_runs(data, server, ranges, compress):
    write_files(data, 6, 200, compress=compress)
    server.ranges = ranges
    ds = rio.TFRecordDataset(server.url).shuffle().batch(32)
    for epoch in (ds, ds, rio.TFRecordDataset(server.url).batch(32)):
        assert sorted(read(epoch)) == list(range(1200))
    assert server.take_count() == sum(path.stat().st_size for path in data.iterdir())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffled", [True, False])
@pytest.mark.slow
def test_data_four_times_the_cache_is_fetched_once_an_epoch(data, server, cache, monkeypatch, workers, shuffled):
    size = write_files(data, 48, 80)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", str(size // 4))
    ds = dataset(server.url)
    ds = (ds.shuffle(window_bytes=size // 14) if shuffled else ds).batch(8)
    with peak_size(cache) as peak:
        len(ds)
        assert server.take_count() == size
        for _ in range(1 if shuffled else 2):
            assert sorted(read(DataLoader(ds, batch_size=None, num_workers=workers))) == list(range(3840))
            assert server.take_count() <= 1.2 * size
    assert size // 8 < peak[0] <= size // 4


def test_a_cache_with_room_for_one_file_fetches_each_once(data, server, monkeypatch):
    size = write_files(data, 4, 500)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", str(size // 2))
    ds = dataset(server.url).shuffle(window_bytes=size // 8).batch(32).threads(0)
    len(ds)
    server.take_count()
    assert sorted(read(ds)) == list(range(2000))
    assert server.take_count() <= 1.05 * size


@pytest.mark.slow
def test_gzip_four_times_the_cache_is_inflated_once_an_epoch(data, cache, monkeypatch):
    size, inflated, run = write_files(data, 48, 150, compress=True), [], Inflation.run
    monkeypatch.setattr(Inflation, "run", lambda *given: inflated.append((done := run(*given))[1]) or done)
    roomy = read(dataset(data).shuffle(seed=0, window_bytes=size // 16).batch(16))
    rio.storage.cache.clear()
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", str(size // 4))
    with peak_size(cache) as peak:
        assert read(dataset(data).shuffle(seed=0, window_bytes=size // 16).batch(16)) == roomy
    assert sorted(roomy) == list(range(7200))
    assert size // 2 < sum(inflated) <= 1.2 * size and peak[0] <= size // 4


@pytest.mark.slow
def test_two_ranks_with_separate_caches_fetch_their_own_halves(data, server, tmp_path, monkeypatch):
    size, ids = write_files(data, 41, 100), []
    rio.TFRecordDataset(data).save_index()
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", str(size // 4))
    for rank in (0, 1):
        monkeypatch.setenv("TORCHREC_IO_CACHE", str(tmp_path / f"rank{rank}"))
        ids += read(dataset(server.url).shuffle(window_bytes=size // 16).batch(16).shard(rank, 2))
    assert sorted(ids) == list(range(4100))
    assert server.take_count() <= 1.1 * size


@pytest.mark.parametrize("way", ["shuffle", "indexed"])
@pytest.mark.slow
def test_a_cache_too_small_for_the_files_in_use_raises(data, server, monkeypatch, way):
    size = write_files(data, 16, 400)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", str(size // 4))
    ds = dataset(server.url)
    items = ds.shuffle().batch(8).repeat() if way == "shuffle" else DataLoader(ds.indexed(), shuffle=True)
    with pytest.raises(rio.RecordError, match=rf"limit of {size // 4} bytes is too small.*window_bytes="):
        for _ in items:
            pass
    assert server.take_count() < 7 * size


def test_many_laps_over_a_thin_subset_are_not_taken_for_thrashing(data, server, monkeypatch):
    size = write_files(data, 12, 400, size=200)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", str(size // 2))
    ds = dataset(server.url).slice(0, None, 50).shuffle(window_bytes=size // 8).repeat(8).batch(1).threads(0)
    assert sorted(read(ds)) == sorted(list(range(0, 4800, 50)) * 8)


def test_a_file_larger_than_the_cache_is_scanned_without_a_copy(data, server, monkeypatch):
    size = write_files(data, 1, 20, size=100_000)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "1M")
    assert len(dataset(server.url)) == 20 and server.take_count() < 1.1 * size
    assert sum(status.st_size for _, status in rio.storage.cache.entries()) < 10_000


def test_files_are_fetched_ahead_and_a_dropped_iterator_stops_that(data, server):
    write_files(data, 30, 300)
    dataset(data).save_index()
    gc.collect()
    server.rate, items = 4e6, iter(dataset(server.url).batch(100).threads(0))
    for _ in range(12):
        next(items)
    wait_until(lambda: server.sent["x-00008-of-00030"])
    assert our_threads()
    del items
    assert not our_threads()
    assert not [path for path, _ in rio.storage.cache.entries() if path.suffix == ".part"]
    assert not server.sent["x-00029-of-00030"]


@pytest.mark.parametrize("ranges", [True, False])
def test_failing_requests_leave_the_batches_the_same(data, server, ranges):
    write_files(data, 40, 100)
    server.ranges, server.failing = ranges, 0.1
    assert read(dataset(server.url).shuffle().batch(32)) == read(dataset(data).shuffle().batch(32))
    assert server.faults > 3


def test_cut_replies_are_resumed_and_never_count_as_a_file(data, server):
    size = write_files(data, 1, 500)
    server.cut_after, server.ranges = 30_000, False
    with pytest.raises(ConnectionError, match=r"x-00000-of-00001: gave up after 9 tries"):
        len(dataset(server.url))
    assert not rio.storage.cache.entries()
    server.ranges = True
    server.take_count()
    assert read(dataset(server.url).batch(32)) == list(range(500))
    assert server.take_count() < 3 * size


@pytest.mark.parametrize("store", ["http", "http without ETags", "s3"])
def test_a_changed_object_is_fetched_again(store, data, server, request):
    server.stamps = store == "http"
    options = request.getfixturevalue("s3_options") if store == "s3" else {}
    publish = request.getfixturevalue("bucket") if store == "s3" else lambda: server.url
    for salt in (0, 1):
        write_files(data, 2, 20, salt=salt)
        assert read(dataset(publish(), storage_options=options).batch(8), salt) == list(range(40))


@pytest.mark.parametrize("store", ["http", "s3"])
def test_an_object_that_changes_under_a_dataset_raises(store, data, server, request):
    options = request.getfixturevalue("s3_options") if store == "s3" else {}
    publish = request.getfixturevalue("bucket") if store == "s3" else lambda: server.url
    write_files(data, 2, 20)
    ds = dataset(publish(), storage_options=options).batch(8)
    len(ds)
    rio.storage.cache.clear()
    for each in (20, 5):
        write_files(data, 2, each, salt=1)
        publish()
        with pytest.raises(rio.CorruptRecordError, match=r"x-00000-of-00002.*has changed"):
            read(ds)


def test_an_object_that_vanishes_raises(data, server):
    write_files(data, 1, 20)
    ds = dataset(server.url).batch(8)
    next(data.iterdir()).unlink()
    with pytest.raises(rio.CorruptRecordError, match="has vanished"):
        read(ds)


def test_urls_that_differ_only_in_their_query_are_different_files(data, server):
    write_files(data, 1, 5)
    one, other = find_files([f"{server.url}/x-00000-of-00001?id={i}" for i in (1, 2)])
    assert staging.staged_path(one) != staging.staged_path(other)


@pytest.mark.parametrize("way", ["query", "header", "user"])
def test_credentials_are_never_shown(data, server, cache, way):
    write_files(data, 1, 20)
    url, options = f"{server.url}/x-00000-of-00001", {}
    if way == "query":
        url, server.secret = f"{url}?signature={SECRET}", SECRET
    elif way == "header":
        options, server.secret = {"headers": {"Authorization": f"Bearer {SECRET}"}}, SECRET
    else:
        url = url.replace("://", f"://me:{SECRET}@")
    ds = dataset(url, storage_options=options)
    assert read(ds.batch(8)) == list(range(20))
    seen = [
        repr(ds),
        ds._repr_html_(),
        json.dumps(ds.state_dict()),
        repr(ds.source.files),
        repr(list(cache.rglob("*"))),
    ]
    seen += [str(path.read_bytes()) for path in cache.rglob("*") if path.is_file()]
    rio.storage.cache.clear()

    def fail(call):
        with pytest.raises((OSError, ValueError)) as caught:
            call()
        seen.extend([*traceback.format_exception(caught.value), repr(caught.value.__context__)])

    fail(lambda: dataset(url.replace("x-0", "y-0"), storage_options=options))
    fail(lambda: dataset(url.replace("x-00000-of-00001", "x@2"), storage_options=options))
    fail(lambda: dataset(re.sub(r":\d+/", f":{free_port()}/", url), storage_options=options))
    server.failing = 1
    fail(lambda: read(ds.batch(8)))
    server.failing, server.secret = 0, "another"
    fail(lambda: read(ds.batch(8)))
    assert "PermissionError" in seen[-2] and "403" in seen[-2]
    assert SECRET not in "".join(seen)


def test_the_cache_is_private(data, server, cache):
    write_files(data, 1, 20)
    read(dataset(server.url).batch(8))
    assert not any(path.stat().st_mode & 0o077 for path in [cache, *(path for path, _ in rio.storage.cache.entries())])


@pytest.mark.parametrize("compress", [False, True])
def test_head_reads_only_the_start_of_one_file(data, server, compress):
    write_files(data, 2, 100, size=100_000, compress=compress)
    ds = rio.TFRecordDataset(server.url)
    for _ in ("before the index is there", "and after"):
        assert [record["id"] for record in ds.head(3)] == [0, 1, 2]
        assert list(server.sent) == ["x-00000-of-00002"] and server.take_count() < 2_000_000
        len(ds)
        rio.storage.cache.clear()
        server.take_count()


@pytest.mark.parametrize(("store", "start"), [("http", "fork"), ("s3", "fork"), ("s3", "spawn")])
def test_workers_fetch_with_clients_of_their_own(store, start, data, server, request):
    write_files(data, 6, 50)
    options = request.getfixturevalue("s3_options") if store == "s3" else {}
    url = request.getfixturevalue("bucket")() if store == "s3" else server.url
    ds = dataset(url, storage_options=options).shuffle().batch(16)
    len(ds)
    for workers in (2 if start == "fork" else 1, 0):  # The parent's client must outlive its workers.
        rio.storage.cache.clear()
        loader = DataLoader(ds, None, num_workers=workers, multiprocessing_context=start if workers else None)
        assert sorted(read(loader)) == list(range(300))


def test_an_index_saved_in_a_bucket_serves_another_machine(data, bucket, s3_options, monkeypatch):
    write_files(data, 3, 50, compress=True)
    url = bucket()
    (path,) = rio.TFRecordDataset(url, storage_options=s3_options).save_index()
    assert path.startswith(f"{url}/.torchrec_io-")
    rio.storage.cache.clear()
    with monkeypatch.context() as patch:
        patch.setattr("torchrec_io.formats.tfrecord.source.TFRecordSource.scan", None)
        assert read(rio.TFRecordDataset(url, storage_options=s3_options).batch(8)) == list(range(150))
    write_files(data, 3, 50, compress=True, salt=1)
    assert read(rio.TFRecordDataset(bucket(), storage_options=s3_options).batch(8), 1) == list(range(150))


def test_a_url_may_name_an_old_version(data, bucket, s3_options):
    client = fsspec.filesystem("s3", **s3_options)
    client.make_bucket_versioned(bucket().split("/")[2])
    write_files(data, 1, 5)
    url = f"{bucket()}/x-00000-of-00001"
    version = client.info(url, refresh=True)["VersionId"]
    write_files(data, 1, 7, salt=1)
    bucket()
    assert read(dataset(f"{url}?versionId={version}", storage_options=s3_options).batch(8)) == list(range(5))


def test_text_files_read_from_a_url(data, server):
    (data / "a.txt").write_text("one\ntwo\n")
    assert [record["text"] for record in rio.TextLineDataset(f"{server.url}/a.txt")] == ["one", "two"]


def test_the_image_classification_example_learns_from_a_bucket(bucket, s3_options):
    main = runpy.run_path(str(ROOT / "examples" / "image_classification.py"))["main"]
    assert main(["--images", "192", "--url", bucket(), "--storage-options", json.dumps(s3_options)]) > 0.9


def test_missing_credentials_are_not_tried_again():
    tries = []

    def request():
        tries.append(None)
        raise NoCredentialsError

    with pytest.raises(PermissionError, match="memory://data: NoCredentialsError"):
        retrying(Location("memory://data", {}), request)
    assert len(tries) == 1
