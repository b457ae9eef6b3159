"""Lengths come from the index, and a saved index is read a page at a time."""

import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import all_ids, entry, example, field, floats, ints, strings, write_payloads
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.storage import cache, pages, saved
from torchrec_io.storage.gather import Reader

LENGTHS = [(7 * i) % 11 for i in range(40)]


def record(i, n):
    context = example(
        id=ints(i),
        tokens=ints(*range(n)),
        pairs=floats(*range(2 * n)),
        raw=strings(bytes(2 * n)),
        **({"rare": ints(*range(n))} if i > 30 else {}),
    )
    steps = {"frames": [floats(1, 2, 3)] * n, "words": [ints(*range(k + 1)) for k in range(n)]}
    return context + field(2, *(entry(name, b"".join(field(1, s) for s in each)) for name, each in steps.items()))


@pytest.fixture
def varied(data):
    for file in range(2):
        write_payloads(data / f"{file}", [record(i, LENGTHS[i]) for i in range(20 * file, 20 * file + 20)])
    return data


@pytest.fixture
def no_reading(monkeypatch):
    return lambda: monkeypatch.delattr(Reader, "gather")


GIVEN = {
    "tokens": Feature("int32", (None,)),
    "pairs": Feature("float32", (None, 2)),
    "raw": Feature("uint16", (None,), encoding="raw"),
    "frames": Feature("float32", (None, 3)),
    "words": Feature("int64", (None, None)),
    "rare": Feature("int64", (None,)),
}


@pytest.mark.parametrize("saved_with", [None, GIVEN])
@pytest.mark.parametrize("features", [GIVEN, {**GIVEN, ...: ...}, ["tokens", "frames", "words", "rare"]])
def test_lengths_of_given_and_inferred_features_read_no_data(varied, server, no_reading, features, saved_with):
    rio.TFRecordDataset(varied, saved_with and features).save_index()
    no_reading()
    source = rio.TFRecordDataset(server.url, features).source
    for name in GIVEN.keys() & source.features.keys():
        expected = [n * (i > 30 or name != "rare") for i, n in enumerate(LENGTHS)]
        assert source.lengths_of(name, np.arange(40)[::-1]).tolist() == expected[::-1], name
    assert set(server.sent) == {path.name for path in varied.glob(".*")}


@pytest.mark.parametrize("given", [False, True])
def test_lengths_of_arrays_from_our_writer_read_no_data(data, no_reading, given):
    with rio.TFRecordWriter(data / "x", shards=2) as writer:
        for n in LENGTHS:
            writer.write({"a": np.zeros((n, 3), np.float16), "b": np.zeros((2, n + 1), np.uint8)})
    features = rio.TFRecordDataset(data).features
    no_reading()
    source = rio.TFRecordDataset(data, features if given else None).source
    assert source.lengths("a").tolist() == LENGTHS and (source.lengths("b") - 1).tolist() == LENGTHS


@pytest.mark.parametrize("features", [None, {"seq_len": Feature("int32"), "duration": Feature("float32")}])
def test_numbers_that_stand_for_lengths_read_no_data(data, no_reading, features):
    write_payloads(data / "x", [example(seq_len=ints(300 * n), duration=floats(n / 4)) for n in LENGTHS])
    no_reading()
    source = rio.TFRecordDataset(data, features).slice(1, None).source
    assert source.scalars("seq_len").tolist() == [300 * n for n in LENGTHS[1:]]
    assert source.scalars("duration").tolist() == [n / 4 for n in LENGTHS[1:]]


def test_lengths_that_decoding_would_change_or_refuse_are_measured(varied):
    def lengths(name, feature):
        return rio.TFRecordDataset(varied, {name: feature}).source.lengths(name).tolist()

    rio.TFRecordDataset(varied).save_index()
    assert lengths("tokens", Feature("int64", (None,), default=[1, 2, 3])) == [n or 3 for n in LENGTHS]
    with pytest.raises(rio.SchemaError, match="do not fit"):
        lengths("tokens", Feature("int64", (None, 2)))
    with pytest.raises(rio.SchemaError, match="tokens"):
        lengths("tokns", Feature("int64", (None,)))


def test_a_damaged_record_is_not_filtered_out_for_its_length(varied):
    content = bytearray((varied / "0").read_bytes())
    content[content.index(b"tokens", 200)] ^= 1
    (varied / "0").write_bytes(content)
    with pytest.raises(rio.CorruptRecordError):
        len(rio.TFRecordDataset(varied, GIVEN).filter_length("tokens", min=1))


def test_lengths_pass_through_chains_without_being_gathered(varied, no_reading):
    ds = rio.TFRecordDataset(varied, ["id", "tokens"])
    other = ds.slice(5, None, 2).map(lambda r: {"id": r["id"]}, only=["id"], features={"id": Feature("int64")})
    both = rio.concat(*[ds, other] * 400).rename({"tokens": "t"}).enumerate()
    zipped = rio.zip(both, both.rename({"id": "a", "t": "u", "index": "b"})).filter_length("u", min=1)
    no_reading()
    expected = np.array([n for n in (LENGTHS + LENGTHS[5::2]) * 400 if n])
    ids = np.random.default_rng(0).integers(len(expected), size=500)
    assert zipped.source.lengths_of("t", ids).tolist() == expected[ids].tolist()
    assert not any(vars(source).get("_all_lengths") for source in zipped.source.lineage())


@pytest.fixture
def paged(data, monkeypatch):
    """Files of 3 pages each, with a saved index of which only the table comes with the first request."""
    monkeypatch.setattr(saved, "_LEAST_END", 16)
    monkeypatch.setattr(saved, "_END_SHARE", 1 << 30)
    lengths = np.random.default_rng(0).integers(1, 9, 4 * 3 * pages.PAGE)
    with rio.TFRecordWriter(data / "x", shards=4) as writer:
        writer.write_batch({"id": np.arange(len(lengths)), "tokens": [[1] * n for n in lengths.tolist()]})
    (path,) = rio.TFRecordDataset(data).save_index()
    cache.clear()
    return Path(path), lengths


def test_only_the_pages_asked_for_are_fetched_and_neighbours_together(data, server, paged):
    path, lengths = paged
    assert path.stat().st_size < 2.1 * len(lengths)
    source = rio.TFRecordDataset(server.url).source
    assert len(source) == len(lengths) and server.take_count() < 1000
    before, ids = server.requests, np.r_[4000:4200, 30_000:30_100]
    for _ in range(2):
        assert source.lengths_of("tokens", ids).tolist() == lengths[ids].tolist()
    assert server.requests - before == 2 and server.take_count() == 3 * (pages.PAGE + 4)
    everything = np.arange(len(lengths))
    np.testing.assert_array_equal(
        source.index.ranges(everything), rio.TFRecordDataset(data).source.index.ranges(everything)
    )


def test_workers_fetch_each_page_once(server, paged):
    path, lengths = paged
    batches = rio.TFRecordDataset(server.url).shuffle().batch(max_tokens=20_000, by="tokens")
    assert sorted(all_ids(DataLoader(batches, None, num_workers=2))) == list(range(len(lengths)))
    assert server.sent[path.name] < 1.2 * path.stat().st_size


@pytest.mark.parametrize("fault", ["damaged", "removed", "saved again"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_pages_that_are_lost_after_opening_are_made_up_for(data, server, paged, fault, is_remote):
    path, lengths = paged
    if fault == "damaged":
        content = bytearray(path.read_bytes())
        content[100] ^= 1
        content[20_000] ^= 1
        path.write_bytes(content)
    ds = rio.TFRecordDataset(server.url if is_remote else data)
    assert len(ds) == len(lengths)
    if fault == "removed":
        path.unlink()
    elif fault == "saved again":
        rio.TFRecordDataset(data).save_index()
    assert ds.source.lengths("tokens").tolist() == lengths.tolist()
    assert fault != "saved again" or set(server.sent) <= {path.name}
    assert all_ids(ds.batch(4096)) == list(range(len(lengths)))


def test_a_small_index_comes_in_one_request(varied, server):
    rio.TFRecordDataset(varied).save_index()
    source = rio.TFRecordDataset(server.url).source
    before = server.requests
    source.lengths("tokens"), source.index.ranges(np.arange(40))
    assert server.requests - before == 2  # The first asks whether it is there.


def test_a_copy_of_text_has_a_checksum_for_each_page(data, server, tmp_path):
    text = b"".join(b"line %d\n" % i for i in range(20_000))
    (data / "t.txt").write_bytes(text)
    rio.TextLineDataset(data).save_index()
    crcs = [zlib.crc32(text[at : at + 65536]) for at in range(0, len(text), 65536)]
    index = rio.TextLineDataset(server.url).source.index
    assert index.page_crcs(0, 0, 99).tolist() == crcs and index.page_crcs(0, 1, 3).tolist() == crcs[1:3]
    assert rio.TextLineDataset(data).source.index.page_crcs(0, 0, 1) is None
    shutil.copytree(data, tmp_path / "copy")
    os.utime(tmp_path / "copy" / "t.txt")
    assert list(rio.TextLineDataset(tmp_path / "copy").slice(19_999, None)) == [{"text": "line 19999"}]
