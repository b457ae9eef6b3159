"""Each store's real client, against a stand-in for its server on 127.0.0.1."""

import email.utils
import gzip
import io
import json
import os
import pickle
import random
import tarfile
import time
import traceback
import types
import zipfile

import fsspec
import pytest
import stand_ins
from storage_support import FEATURES, pad_of, read
from support import example, framed, ints, strings
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io.storage import retries
from torchrec_io.storage.paths import find_files
from torchrec_io.storage.stores import locate

BUCKETS = ["S3", "Gcs", "Azure"]
STORES = [*BUCKETS, "Hub", "Http"]
NOISE = random.Random(0).randbytes(3 << 20)


def on(names):
    return pytest.mark.parametrize("store", names, indirect=True)


@pytest.fixture(scope="module")
def servers():
    made = {name: getattr(stand_ins, name)() for name in STORES}
    yield made
    for server in made.values():
        server.shutdown()
        server.server_close()


@pytest.fixture
def store(request, servers, monkeypatch):
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    if request.param == "Hub":
        for name, value in [("HF_HUB_DISABLE_TELEMETRY", True), ("HF_HUB_OFFLINE", False)]:
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", servers["Hub"].endpoint)
    for server in servers.values():
        server.reset()
    return servers[request.param]


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which take no time."""
    found = []
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(sleep=found.append, time=time.time))
    return found


def records(ids, size=10):
    return framed([example(id=ints(i), pad=strings(pad_of(i, size))) for i in ids])


def dataset(store, path):
    return rio.TFRecordDataset(f"{store.url}/{path}", FEATURES, storage_options=store.options)


def ids(store, path):
    return read(dataset(store, path).batch(50))


def files(store, path):
    return find_files(f"{store.url}/{path}", storage_options=store.options)


def fetched(file, start, stop):
    return b"".join(file.pieces(start, stop))


@on(STORES)
def test_every_spelling_finds_the_same_files_over_several_pages(store):
    store.page_size = 1000 if isinstance(store, stand_ins.Http) else 2
    for i in range(5):
        store.put(f"a set/x+y-0000{i}-of-00005", records([i]))
    store.put("a set/below/z", records([5]))
    for path in ("a set", "a set/", "a set/x*", "a set/x+y@5", "*/x+y-0000[0-4]*"):
        assert ids(store, path) == list(range(5))
    assert ids(store, "a set/**") == [5, *range(5)]
    assert files(store, "a set")[0].version == files(store, "a set/x+y-00000-of-00005")[0].version
    for path in ("none", "none/", "a set/y*", "a set/x+y@4"):
        with pytest.raises(FileNotFoundError):
            files(store, path)


@on(STORES)
def test_a_range_costs_one_request_and_no_other_byte(store):
    store.put("x", NOISE)
    (file,) = files(store, "x")
    for start, stop in [(5, 6), (0, 1000), (70_000, 2_500_000), (len(NOISE) - 9, len(NOISE)), (0, len(NOISE))]:
        store.log, store.sent = [], 0
        assert fetched(pickle.loads(pickle.dumps(file)), start, stop) == NOISE[start:stop]
        assert (len(store.log), store.sent) == (1, stop - start)
    assert fetched(file, 7, 7) == fetched(file, len(NOISE), len(NOISE) + 1) == b""


@on([*BUCKETS, "Http"])
def test_no_range_comes_from_another_version(store):
    store.put("x", records(range(100), 3000))
    ds, (file,) = dataset(store, "x"), files(store, "x")
    for other in (records(range(1, 101), 3000), b"short"):
        store.put("x", other)
        for look in (lambda: fetched(file, 1000, 2000), lambda: ds.head(2)):
            with pytest.raises(rio.CorruptRecordError, match=rf"has changed.*and has {len(other)}\)"):
                look()
    del store.objects["x"]
    with pytest.raises(rio.CorruptRecordError, match="has vanished"):
        fetched(file, 1000, 2000)


def test_no_range_comes_from_another_version_in_any_other_store(tmp_path):
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/x", bytes(100))
    (file,) = find_files(url)
    fsspec.filesystem("memory").pipe(url, b"1" * 100)
    with pytest.raises(rio.CorruptRecordError, match="has changed"):
        fetched(file, 10, 20)


@on(["S3", "Gcs", "Hub", "Http"])
def test_a_cut_range_is_completed(store):
    store.put("x", NOISE)
    store.cuts = 2
    assert fetched(files(store, "x")[0], 100, 3_000_000) == NOISE[100:3_000_000] and not store.cuts


@on(STORES)
def test_forked_workers_read_after_their_parent_has(store):
    for i in range(4):
        store.put(f"set/x-{i}", records(range(10 * i, 10 * i + 10)))
    ds = dataset(store, "set").batch(5)
    for workers in (0, 2, 0):
        loader = DataLoader(ds, None, num_workers=workers, multiprocessing_context="fork" if workers else None)
        assert read(loader) == list(range(40))
        rio.storage.cache.clear()


@on(["Gcs"])
def test_gcs_never_makes_the_client_that_starts_grpc(store, monkeypatch):
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    monkeypatch.setattr(ExtendedGcsFileSystem, "__init__", None)
    store.put("x", records([1]))
    store.put("a.zip", archive("zip", {"x": records([1])}))
    for url in ("gs://box/x", "gcs://box/x", "simplecache::gs://box/x", "zip://x::gs://box/a.zip"):
        options = {"gs": store.options} if "::" in url else store.options
        assert read(rio.TFRecordDataset(url, storage_options=options).batch(1)) == [1]


@on(["Gcs"])
def test_an_edit_of_metadata_is_no_change(store):
    store.put("x", records([1, 2]))
    before, ds = files(store, "x"), dataset(store, "x")
    store.objects["x"] = store.objects["x"]._replace(edits=1)
    assert read(ds.batch(2)) == [1, 2] and files(store, "x") == before


@on([*BUCKETS, "Hub"])
def test_many_shards_cost_a_listing_however_they_are_named(store):
    names = [f"set/r-train.tfrecord-{i:05}-of-00200" for i in range(200)]
    for name in names:
        store.put(name, records([0]))
    info = {"name": "r", "splits": [{"name": "train", "shardLengths": ["1"] * len(names)}]}
    store.put("set/dataset_info.json", json.dumps(info).encode())
    features = {"featuresDict": {"features": {"id": {"tensor": {"shape": {}, "dtype": "int64"}}}}}
    store.put("set/features.json", json.dumps(features).encode())
    url, options, is_hub = f"{store.url}/set", store.options, isinstance(store, stand_ins.Hub)
    for most, find in [
        (3, lambda: files(store, "set")),
        (2, lambda: files(store, "set/r-*")),
        (17, lambda: files(store, "set/r-train.tfrecord@200")),
        (17, lambda: find_files([f"{store.url}/{name}" for name in names], storage_options=options)),
        (25, lambda: rio.TFDSDataset(url, storage_options=options)),
    ]:
        store.log = []
        assert len(find()) == len(names)
        assert len([path for path in store.log if "/resolve/" not in path]) <= (3 if is_hub else most)


@on(["Hub"])
def test_a_dataset_on_the_hub_stays_at_its_commit(store):
    store.put("set/x", records([1]))
    store.put("set/y", records([2]))
    ds, (x, y) = dataset(store, "set").batch(2), files(store, "set")
    store.put("set/y", records([3]))
    assert read(ds) == read(pickle.loads(pickle.dumps(ds))) == [1, 2] and ids(store, "set") == [1, 3]
    assert fetched(x.sibling("y"), 0, y.size) == records([2])
    assert files(store, "set")[0] == x  # So what is cached of it is still used.
    find_files("hf://datasets/owner/box@refs/pr/1/set/x", storage_options=store.options)
    assert any("/revision/refs%2Fpr%2F1?" in path for path in store.log)


@on(["Hub"])
def test_the_hub_is_asked_for_a_files_address_only_when_that_has_expired(store, servers):
    store.cdn = servers["Http"]
    for server in (store, store.cdn):
        server.put("x", NOISE)
    (file,) = files(store, "x")
    store.log = []
    for at in range(6):
        if at == 3:
            store.cdn.fault = lambda path: (403, {}) if path.endswith("signed=1") else None
        assert fetched(file, at, at + 100) == NOISE[at : at + 100]
    assert len(store.log) == 2


@on(["Hub"])
def test_a_gated_repository_is_refused_in_the_hubs_words(store):
    with pytest.raises(PermissionError, match="401 Access to the dataset is restricted"):
        find_files(store.url, storage_options=store.options | {"token": False})


@on(BUCKETS)
def test_an_empty_object_does_not_hide_the_folder_of_its_name(store):
    for marker in ("r", "r/b", "r/b/", "r/c_$folder$", "empty"):
        store.put(marker, b"")
    store.put("r/a/x", records([1]))
    store.put("r/b/x", records([2]))
    assert ids(store, "r/b") == ids(store, "r/b/") == [2]
    assert ids(store, "r/*/x") == ids(store, "r/**") == ids(store, "**/x") == [1, 2]
    assert [file.size for file in files(store, "empty")] == [0]
    store.put("r/b", records([3]))
    assert (ids(store, "r/b"), ids(store, "r/b/"), ids(store, "r/**")) == ([3], [2], [1, 3, 2])


@on([*BUCKETS, "Http"])
def test_objects_with_content_encoding_gzip_are_fetched_once_as_they_are_stored(store):
    store.put("set/x", records(range(300), 1000), encoded=True)
    assert ids(store, "set") == list(range(300)) and store.sent == len(store.objects["set/x"].data)
    rio.storage.cache.clear()
    assert [record["id"] for record in dataset(store, "set/x").head(2)] == [0, 1]
    assert fetched(files(store, "set/x")[0], 100, 200) == store.objects["set/x"].data[100:200]


@on(STORES)
@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_tried_again(store, status, pauses):
    store.put("x", records([1]))
    (file,) = files(store, "x")
    store.fault = lambda path: (status, {})
    for call in (lambda: files(store, "x"), lambda: files(store, "x*"), lambda: fetched(file, 0, 5)):
        store.log = []
        with pytest.raises(PermissionError, match="/"):
            call()
        assert len(store.log) <= 2 and not pauses


@on(BUCKETS)
def test_named_objects_need_no_right_to_list(store):
    for i in range(20):
        store.put(f"x-{i:05}-of-00020", records([i]))
    store.fault = lambda path: (403, {}) if "prefix=" in path or ".index" in path else None
    assert ids(store, "x@20") == list(range(20))


@on(STORES)
def test_tries_do_not_multiply_with_the_clients(store, pauses):
    store.put("x", records([1]))
    (file,) = files(store, "x")
    store.fault = lambda path: (503, {})
    for call in (lambda: files(store, "x*"), lambda: fetched(file, 0, 5)):
        store.log = []
        with pytest.raises(ConnectionError, match="gave up after 9 tries") as caught:
            call()
        assert len(store.log) == 9 and stand_ins.TOKEN not in "".join(traceback.format_exception(caught.value))


@on(STORES)
def test_a_wait_that_the_server_asks_for_is_kept(store, pauses):
    store.put("x", records([1]))
    (file,) = files(store, "x")
    soon = email.utils.formatdate(time.time() + 20, usegmt=True)
    faults = [(429, {"Retry-After": 7}), (503, {"Retry-After": soon}), (429, {"RateLimit": '"api";r=0;t=280'})]
    store.fault = lambda path: faults.pop(0) if faults else None
    with pytest.warns(UserWarning, match="waiting 280 s"):
        assert fetched(file, 0, 5) == records([1])[:5]
    assert 7 <= pauses[0] < 8 and 10 < pauses[1] < 21 and 280 <= pauses[2] < 281
    store.fault = lambda path: (429, {"Retry-After": 3600})
    with pytest.raises(ConnectionError, match="asks for a wait of 3600 s"):
        files(store, "x")
    assert len(pauses) == 3


@on([*BUCKETS, "Http"])
def test_a_failed_look_for_a_saved_index_is_not_fatal(store, pauses):
    store.put("x", records([1]))
    store.fault = lambda path: (500, {}) if ".index" in path else None
    with pytest.warns(UserWarning, match="without a saved index"):
        assert ids(store, "x") == [1]
    assert len(pauses) == 8


@pytest.mark.parametrize("kind", [AttributeError, KeyError, RuntimeError, TypeError])
def test_a_programming_error_is_raised_at_once_with_its_traceback_and_no_credentials(kind, pauses):
    def mistaken():
        raise kind(f"{stand_ins.TOKEN} is not right")

    with pytest.raises(kind, match="is not right") as caught:
        retries.retrying(locate("memory://x", {"secret": stand_ins.TOKEN}), mistaken)
    told = "".join(traceback.format_exception(caught.value))
    assert "in mistaken" in told and stand_ins.TOKEN not in told and not caught.value.__context__ and not pauses


def test_azure_containers_are_not_taken_for_users():
    assert retries.shown(url := "abfss://train@account.dfs.core.windows.net/x") == url
    assert retries.shown("abfs://me:secret@account/x") == "abfs://account/x"


@on(["Http"])
def test_a_page_gives_every_file_that_it_links_to(store):
    names = ["a", "b-12:00", "c-12:00", "d-12:00", "e&f", "g", "h", "i::j"]
    links = ["a", "./a", "./b-12:00", "c-12%3A00", "d-12:00", "e&amp;f", "/set/g", f"{store.url}/set/h", "i::j"]
    links += ["../", "?C=N;O=D", "#top", "mailto:me@localhost", "/other/x", "below/", "http://[bad"]
    store.put("set/", "".join(f'<A class="x" HREF="{link}">x</A>' for link in links).encode())
    for i, name in enumerate(names):
        store.put(f"set/{name}", records([i]))
    store.fault = lambda path: None if path.endswith("?t=1") else (403, {})
    assert ids(store, "set/?t=1") == ids(store, "set/*?t=1") == list(range(len(names)))


@on(["Http"])
@pytest.mark.parametrize("layer", ["simplecache", "filecache", "blockcache"])
def test_a_cache_of_fsspec_gives_no_old_bytes(store, layer, tmp_path):
    kept = {"cache_storage": str(tmp_path / "kept")}
    for i, options in enumerate([{layer: kept}, {layer: kept}, kept]):
        store.put("x", records([i]))
        assert read(rio.TFRecordDataset(f"{layer}::{store.url}/x", storage_options=options).batch(1)) == [i]


def archive(kind, members):
    out = io.BytesIO()
    if kind.endswith("zip"):
        with zipfile.ZipFile(out, "w", zipfile.ZIP_STORED if kind == "zip" else zipfile.ZIP_DEFLATED) as made:
            for name, data in members.items():
                made.writestr(name, data)
        return out.getvalue()
    with tarfile.open(fileobj=out, mode="w") as made:
        for name, data in members.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            made.addfile(entry, io.BytesIO(data))
    return gzip.compress(out.getvalue(), 1) if kind == "tar.gz" else out.getvalue()


ARCHIVES = {"zip": "zip", "deflated.zip": "zip", "tar": "tar", "tar.gz": "tar"}


@on(["Http"])
@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_is_fetched_about_once(store, kind):
    members = {f"set/x-{i}": records(range(10 * i, 10 * i + 10), 60_000) for i in range(8)}
    store.put(f"a.{kind}", packed := archive(kind, members))
    url = f"{ARCHIVES[kind]}://{{}}::{store.url}/a.{kind}".format
    assert read(rio.TFRecordDataset(url("set/x-*"), FEATURES).batch(7)) == list(range(80))
    assert store.sent < 1.2 * len(packed)
    assert find_files(url("set")) == find_files(url("**")) == find_files(url("*/x-?"))
    (file,) = pickle.loads(pickle.dumps(find_files(url("set/x-3"))))
    assert fetched(file, 500_000, 500_100) == members["set/x-3"][500_000:500_100]
    assert file.has_ranges == (kind in ("zip", "tar"))
    with pytest.raises(FileNotFoundError):
        find_files(url("set/y"))
    rio.storage.cache.clear()
    store.put(f"a.{kind}", packed)
    with pytest.raises(rio.CorruptRecordError, match="has changed"):
        fetched(file, 10, 20)


@on(["Http"])
@pytest.mark.parametrize("kind", ARCHIVES)
def test_a_damaged_archive_is_told_from_a_failing_server(store, kind, pauses):
    url = f"{ARCHIVES[kind]}://*::{store.url}/a.{kind}"
    for content in (archive(kind, {"x": NOISE[:50_000]})[:30_000], b"no"):
        store.put(f"a.{kind}", content)
        with pytest.raises(ValueError, match=rf"a\.{kind}.*the archive is damaged"):
            find_files(url)
    store.put(f"a.{kind}", archive(kind, {"x": b"1"}))
    store.log, store.fault = [], lambda path: (503, {}) if len(store.log) > 1 else None
    with pytest.raises(ConnectionError, match="gave up"):
        find_files(url)
    assert len(pauses) == 8


@pytest.mark.parametrize("limit", ["1G", "400K"])
def test_a_compressed_tar_is_read_right_whatever_becomes_of_its_copy(tmp_path, cache, monkeypatch, limit):
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", limit)
    members = {f"{i}.txt": b"%d\n" % i * 50_000 for i in range(4)}
    (tmp_path / "a.tar.gz").write_bytes(archive("tar.gz", members))
    found = find_files(f"tar://::{tmp_path}/a.tar.gz")
    for _ in range(2):
        assert {file.name: fetched(file, 0, file.size) for file in found} == members
        copies = list(cache.glob("plain*"))
        assert len(copies) == (limit == "1G")
        for copy in copies:
            copy.write_bytes(copy.read_bytes().replace(b"2\n", b"7\n"))
            os.utime(copy, (1, 1))


def test_links_in_a_tar_lead_to_their_files(data, tmp_path):
    (data / "a").write_bytes(records([1]))
    os.link(data / "a", data / "b")
    os.symlink("b", data / "c")
    with tarfile.open(tmp_path / "a.tar", "w") as made:
        made.add(data, "set")
    assert read(rio.TFRecordDataset(f"tar://set::{tmp_path}/a.tar").batch(3)) == [1, 1, 1]
