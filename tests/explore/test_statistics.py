"""`describe`, against NumPy and against real batches."""

from collections import Counter

import numpy as np
import pytest
import torch
from support import write_numbered

import torchrec_io as rio
from torchrec_io.explore import statistics
from torchrec_io.storage import index

COUNT = 9000  # More than one block.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(0)
    records = [
        {
            "ids": rng.zipf(1.5, int(rng.lognormal(2.5, 0.7))).clip(0, 500),
            "word": ["a", "bb", "a", "cccc"][i % 4],
            **({"score": np.nan if i % 30 == 0 else rng.normal()} if i % 3 == 0 else {}),
        }
        for i in range(COUNT)
    ]
    with rio.TFRecordWriter(tmp_path_factory.mktemp("data") / "d") as writer:
        writer.write_batch(records)
    return rio.TFRecordDataset(writer.path), records


def test_statistics_agree_with_numpy(data):
    ds, records = data
    found = ds.describe(None)
    assert (found.records, found.num_records) == (COUNT, COUNT)
    ids, lengths = np.concatenate([r["ids"] for r in records]), np.array([len(r["ids"]) for r in records])
    assert found["ids"].lengths == {p: np.percentile(lengths, p, method="inverted_cdf") for p in (0, 50, 90, 99, 100)}
    assert list(found["ids"].histogram.values()) == np.histogram(lengths, [*found["ids"].histogram, 1e9])[0].tolist()
    assert (found["ids"].min, found["ids"].max, found["ids"].mean) == (ids.min(), ids.max(), pytest.approx(ids.mean()))
    assert found["ids"].commonest == Counter(ids.tolist()).most_common(5)
    assert (found["ids"].distinct, found["ids"].present) == (len(set(ids)), (lengths > 0).mean())
    scores = np.array([r["score"] for r in records if "score" in r], np.float32)
    assert (found["score"].present, found["score"].not_finite) == (pytest.approx(1 / 3), 300)
    assert (found["score"].min, found["score"].distinct) == (np.nanmin(scores), None)
    assert found["word"].commonest == [(b"a", 4500), (b"bb", 2250), (b"cccc", 2250)]
    assert found["word"].padding is None
    for view in repr(found), found._repr_html_():
        assert "of all 9,000 records" in view and "33.3%" in view and "300 NaN" in view and "in batches of 32" in view


def test_the_share_of_padding_is_that_of_real_batches(data):
    def share(batches):
        sizes = np.array([(int(batch["ids_length"].sum()), batch["ids"].numel()) for batch in batches])
        return 1 - sizes[:, 0].sum() / sizes[:, 1].sum()

    ds = data[0]
    found = ds.describe(None, batch_size=16, max_tokens=2000)["ids"].padding
    assert found.in_batches == pytest.approx(share(ds.shuffle().batch(16)), abs=0.01)
    assert found.in_token_batches == pytest.approx(share(ds.shuffle().batch(max_tokens=2000, by="ids")), abs=0.005)


def test_a_sample_is_the_start_until_there_is_an_index(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(index, "_QUICK_BYTES", 0)
    ds = rio.TFRecordDataset(write_numbered(tmp_path / "data", [200] * 5))
    start = ds.describe(50)
    assert (start.records, start.num_records, start["id"].max) == (50, None, 49)
    assert "the first 50 records" in repr(start) and not list(cache.glob("index-*"))
    assert ds.num_records == 1000
    drawn = ds.describe(50)
    assert (drawn.records, drawn["id"].distinct) == (50, 50) and drawn["id"].max > 800
    monkeypatch.setattr(statistics, "_MOST_SAMPLED_BYTES", 2000)
    assert 10 < ds.describe().records < 50


def test_it_describes_what_maps_return(tmp_path):
    ds = rio.TFRecordDataset(write_numbered(tmp_path, [20]))
    plain, mapped = ds.describe(), ds.map(lambda r: {"id": int(r["id"]), "x": torch.tensor(r["x"])}).describe()
    assert dict(plain) == dict(mapped)
    varying = ds.map(lambda r: {"odd": "yes", "thing": object()} if r["id"] % 2 else {}).describe()
    assert (varying["odd"].present, varying["odd"].commonest) == (0.5, [("yes", 10)])
    assert ds.map(lambda r: (r["id"], 100)).describe()["(record)"].max == 100


def test_arrays_that_vary_in_a_later_axis(tmp_path):
    with rio.TFRecordWriter(tmp_path / "d") as writer:
        writer.write_batch([{"x": np.full((4, n), n, np.float64), "big": np.uint64(2**64 - n)} for n in (2, 3, 9)])
    found = rio.TFRecordDataset(tmp_path / "d").describe()
    assert (found["x"].lengths[0], found["x"].lengths[100], found["x"].max) == (2, 9, 9)
    assert found["big"].commonest[0] == (2**64 - 9, 1)


def test_no_records_and_bad_arguments(tmp_path):
    ds = rio.TFRecordDataset(write_numbered(tmp_path, [0]))
    assert repr(ds.describe()) == "Statistics of all 0 records"
    with pytest.raises(ValueError, match="sample"):
        ds.describe(0)
