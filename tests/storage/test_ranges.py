"""What a pass fetches of data that is larger than the cache, and how well it is mixed."""

import gzip
import itertools
import json
import random
import zlib

import numpy as np
import pytest
from storage_support import FEATURES, our_threads, peak_size, read, wait_until, write_files
from support import all_ids, example, framed, ints, strings

import torchrec_io as rio
from torchrec_io.storage.datafile import DataFile
from torchrec_io.storage.inflating import Inflater

WINDOW = 1 << 19
CHAINS = {
    "batch": lambda ds: ds.shuffle(window_bytes=WINDOW).batch(32),
    "in order": lambda ds: ds.batch(32),
    "tokens": lambda ds: ds.shuffle(window_bytes=WINDOW).batch(max_tokens=300, by="x"),
    "pack": lambda ds: ds.shuffle(window_bytes=WINDOW).pack("x", 64).batch(4),
    "chunk": lambda ds: ds.shuffle(window_bytes=WINDOW).chunk("x", 1).batch(200),
    "mix": lambda ds: rio.mix([ds.slice(0, 400), ds.slice(400)], [1, 2]).shuffle(window_bytes=WINDOW).batch(32),
}


@pytest.mark.parametrize("name", CHAINS)
def test_each_rank_fetches_its_share_of_files_larger_than_the_cache(server, data, tmp_path, monkeypatch, name):
    rng = random.Random(0)
    for file in range(2):
        records = [
            example(id=ints(i), x=ints(*[1] * (1 + i % 19)), pad=strings(rng.randbytes(5000)))
            for i in range(600 * file, 600 * file + 600)
        ]
        (data / f"x-{file:05}-of-00002").write_bytes(framed(records))
    rio.TFRecordDataset(data).save_index()
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "2M")
    ids = []
    for rank in range(3):
        monkeypatch.setenv("TORCHREC_IO_CACHE", str(tmp_path / f"machine{rank}"))
        ids += all_ids(CHAINS[name](rio.TFRecordDataset(f"{server.url}/x@2")).shard(rank, 3))
    assert set(ids) >= set(range(1200)) or (name == "chunk" and len(set(ids)) > 1196)
    assert server.take_count() < 1.2 * 1200 * 5060


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_compressed_files_larger_than_the_cache_are_fetched_once(server, data, cache, monkeypatch, workers):
    total = write_files(data, 2, 1000, size=4000, compress=True)
    rio.TFRecordDataset(data, FEATURES).save_index()
    rio.storage.cache.clear()
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "3M")
    ds = rio.TFRecordDataset(f"{server.url}/x@2", FEATURES).shuffle(window_bytes=WINDOW).batch(16)
    with peak_size(cache) if not workers else np.errstate() as peak:
        assert sorted(read(rio.Loader(ds, num_workers=workers))) == list(range(2000))
    assert workers or peak[0] <= 3 << 20
    assert server.take_count() < 1.2 * total
    wait_until(lambda: not our_threads())


def test_data_that_fits_the_cache_is_fetched_once_for_all_epochs(server, data):
    total = write_files(data, 3, 300, size=4000)
    rio.TFRecordDataset(data, FEATURES).save_index()
    loader = rio.Loader(rio.TFRecordDataset(f"{server.url}/x@3", FEATURES).shuffle(window_bytes=WINDOW).batch(16))
    assert [sorted(read(loader)) for _ in range(3)] == [list(range(900))] * 3
    assert server.take_count() < 1.1 * total


def test_a_rank_of_another_world_size_fetches_only_its_share(server, data, tmp_path, monkeypatch):
    total = write_files(data, 3, 500, size=4000)
    rio.TFRecordDataset(data, FEATURES).save_index()
    chain = rio.TFRecordDataset(f"{server.url}/x@3", FEATURES).shuffle(window_bytes=WINDOW).batch(10)
    before = rio.Loader(chain.shard(0, 4))
    before.skip(3)
    server.take_count()
    after = rio.Loader(chain.shard(1, 3))
    after.load_state_dict(before.state_dict())
    assert len(read(after)) == 460
    assert server.take_count() < 0.45 * total


def test_a_remote_copy_of_other_text_than_was_indexed_is_refused(server, data):
    lines = [f"{i:09}" for i in range(60_000)]
    (data / "a.txt").write_text("\n".join(lines))
    rio.TextLineDataset(data).save_index()
    chain = lambda: rio.TextLineDataset(f"{server.url}/a.txt").shuffle(window_bytes=1 << 17).batch(500)  # noqa: E731
    assert sorted(line for batch in chain() for line in batch["text"]) == lines
    (data / "a.txt").write_text("\n".join(lines).replace("000030000\n0", "00003000\n00"))
    with pytest.raises(rio.CorruptRecordError, match="not the one that its index was made from"):
        list(chain())


@pytest.mark.parametrize("world", [1, 8, 64])
@pytest.mark.parametrize("access", [0, 1, 2])
def test_class_sorted_shards_are_better_mixed_than_by_interleaving_16(world, access):
    from torchrec_io.plan.order import Access, Layout
    from torchrec_io.plan.plan import Plan, Position, Settings, Share, Turns
    from torchrec_io.plan.settings import Facts

    class Sorted(Facts):
        def layouts(self):
            return [Layout(np.full(1024, 2000), np.full(1024, 256 << 20), Access(access))]

    works = Plan(Settings(shuffled=True, batch_size=256), Sorted()).walk(Position(), Share(world // 2, world), Turns())
    batches = [ids for work in itertools.islice(works, 8) for ids in np.split(work.ids, work.bounds[1:-1])]
    assert min(len(set(ids // 2000)) for ids in batches if len(ids) == 256) >= 16


@pytest.mark.parametrize("kind", ["gzip", "members", "zlib", "stored"])
def test_any_process_goes_on_inflating_where_another_stopped(tmp_path, kind):
    rng = random.Random(0)
    plain = b"".join(rng.choice([rng.randbytes(40), b"some words " * 9]) for _ in range(30_000))
    stored = {
        "gzip": lambda: gzip.compress(plain),
        "members": lambda: b"".join(gzip.compress(plain[at : at + 700_001], 1) for at in range(0, len(plain), 700_001)),
        "zlib": lambda: zlib.compress(plain),
        "stored": lambda: gzip.compress(plain, 0),
    }[kind]()
    (tmp_path / "file").write_bytes(stored)
    file, pieces = DataFile.at(str(tmp_path / "file")), []
    for start in [*range(0, len(plain) + 1, 150_000), 400_000]:
        inflater = Inflater(file, "zlib" if kind == "zlib" else "gzip", zlib.crc32(plain))
        inflater.read(start, start + 150_000, lambda data: pieces.append(bytes(data)))
    assert b"".join(pieces) == plain + plain[400_000:550_000]

    (tmp_path / "cut").write_bytes(stored[:-20])
    with pytest.raises(rio.CorruptRecordError, match="cut short"):
        Inflater(DataFile.at(str(tmp_path / "cut")), "zlib" if kind == "zlib" else "gzip", None).read(0, 1 << 30, len)


# Streams


def take(loader, steps):
    return [batch["id"].tolist() for batch in itertools.islice(loader, steps)]


@pytest.mark.parametrize("compress", [False, True])
def test_a_stream_starts_early_and_fetches_each_byte_once_a_lap(server, data, monkeypatch, compress):
    total = write_files(data, 4, 500, size=4000, compress=compress)
    monkeypatch.setenv("TORCHREC_IO_CACHE_LIMIT", "3M")
    batches = iter(rio.TFRecordDataset(f"{server.url}/x@4").stream(window_bytes=WINDOW).batch(10))
    ids = read(itertools.islice(batches, 1))
    assert server.sent.total() < 0.4 * total
    assert len({i // 500 for i in ids}) > 2
    server.take_count()
    assert sorted(ids + read(itertools.islice(batches, 199))) == list(range(2000))
    assert server.take_count() < 1.2 * total


@pytest.mark.parametrize(("files", "world"), [(6, 1), (6, 3), (1, 3), (2, 4), (66, 1)])
def test_ranks_share_each_lap_of_a_stream_anew(data, files, world):
    write_files(data, files, 12, size=10)
    chain, each = rio.TFRecordDataset(data).stream(seed=1, window_bytes=50 * files + 250).batch(1), files * 12 // world
    ranks = [all_ids(itertools.islice(chain.shard(rank, world), 3 * each)) for rank in range(world)]
    laps = [[own[lap * each : (lap + 1) * each] for own in ranks] for lap in range(3)]
    assert all(sorted(itertools.chain(*lap)) == list(range(files * 12)) for lap in laps)
    assert laps[0][0] != laps[1][0]
    assert world == 1 or len({frozenset(lap[0]) for lap in laps}) > 1


STREAMS = {
    "batch": lambda ds: ds.stream(3, 8000).batch(5),
    "mapped": lambda ds: ds.map(double).stream(3, 8000).batch(max_tokens=90, by="x"),
    "pack": lambda ds: ds.stream(3, 8000).pack("x", 40).batch(2),
    "mix": lambda ds: rio.mix([ds.stream(3, 8000), ds.slice(0, 9)], [3, 1], by="x").chunk("x", 30).batch(2),
    "mix first": lambda ds: rio.mix([ds, ds.map(double)], [1, 1]).stream(3, 8000).batch(5),
}


def double(record):
    return {**record, "x": np.repeat(record["x"], 2)}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_exactly_from_any_ranks_state_with_any_workers(data, tmp_path, monkeypatch, name):
    from support import numbered, steps_of

    chain = STREAMS[name](numbered(data, [9] * 70))
    whole = [steps_of(itertools.islice(rio.Loader(chain.shard(rank, 2)), 130)) for rank in range(2)]
    loader = rio.Loader(chain.shard(0, 2), num_workers=2)
    assert steps_of(itertools.islice(loader, 100)) == whole[0][:100]
    state = json.loads(json.dumps(loader.state_dict()))
    for rank in range(2):
        monkeypatch.setenv("TORCHREC_IO_CACHE", str(tmp_path / f"machine{rank}"))
        resumed = rio.Loader(STREAMS[name](rio.TFRecordDataset(data, chain.features)).shard(rank, 2))
        resumed.load_state_dict(state)
        assert steps_of(itertools.islice(resumed, 30)) == whole[rank][100:]
    with pytest.raises(TypeError, match="no len"):
        len(resumed)
    resumed = rio.Loader(chain.shard(0, 3))
    resumed.load_state_dict(state)
    with pytest.raises(ValueError, match="only on as many ranks as saved it, 2"):
        next(iter(resumed))


def test_a_record_that_does_not_fit_a_streams_schema_raises(data):
    (data / "a").write_bytes(framed([example(id=ints(i)) for i in range(5000)]))
    (data / "b").write_bytes(framed([example(id=ints(1), more=ints(2))]))
    with pytest.raises(rio.SchemaError, match=r"b.*record 0.*'more'.*first records"):
        take(rio.TFRecordDataset(data).stream().batch(100), 60)
    assert len(take(rio.TFRecordDataset(data, ["id"]).stream().batch(100), 60)) == 60
    (data / "b").write_bytes(framed([example(id=ints(1, 2))]))
    with pytest.raises(rio.SchemaError, match=r"b.*record 0.*'id'"):
        take(rio.TFRecordDataset(data).stream().batch(100), 60)


def test_lines_stream_too_and_steps_that_need_an_index_are_refused(server, data):
    for file in range(3):
        text = "\ufeffheader\r\n" + "".join(f"{file} {i}\r\n# no\r\n" for i in range(3000))
        (data / f"{file}.txt.gz").write_bytes(gzip.compress(text.encode()))
    ds = rio.TextLineDataset([f"{server.url}/{file}.txt.gz" for file in range(3)], skip=1, comment="#")
    stream = ds.stream(window_bytes=20_000)
    assert "stream()" in repr(stream) and stream.head(1) == [{"text": "0 0"}]
    lines = [line for batch in itertools.islice(stream.batch(100), 90) for line in batch["text"]]
    assert sorted(lines) == sorted(f"{file} {i}" for file in range(3) for i in range(3000))
    for refused in (lambda: stream.filter(bool), lambda: ds.slice(5).stream(), lambda: rio.concat(stream, ds)):
        with pytest.raises(ValueError, match=r"shuffle\(\)\.repeat\(\)"):
            refused()
