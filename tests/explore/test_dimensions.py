"""`describe` gives NumPy's statistics for each dimension."""

import numpy as np
import pytest
import torch

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.explore import dimensions
from torchrec_io.sources import base


def expected(values):
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    return np.nanmean(values, 0), np.nanstd(values, 0), *np.nanquantile(values, [0.01, 0.99], axis=0)


@pytest.mark.parametrize("derive", [lambda ds: ds, lambda ds: ds.map(dict)], ids=["stored", "mapped"])
def test_they_equal_numpys(tmp_path, monkeypatch, derive):
    monkeypatch.setattr(base, "_BLOCK_RECORDS", 7)
    rng = np.random.default_rng(0)
    actions = [np.float32(rng.normal([0, 1e5, 3], [1, 0.1, 0], (n, 3))) for n in rng.integers(0, 30, 50)]
    actions[3][:2, 0] = np.nan, np.inf
    pixels = rng.integers(0, 256, (50, 4, 5, 3), np.uint8)
    with rio.TFRecordWriter(tmp_path / "d") as writer:
        for i, action in enumerate(actions):
            writer.write({"action": action.ravel(), "flat": action[:, 0], "pixels": pixels[i], "n": i, "word": "a"})
    found = derive(rio.TFRecordDataset(writer.paths, {"action": Feature("float32", (None, 3)), ...: ...})).describe()
    wanted = {"action": np.concatenate(actions), "pixels": pixels.reshape(-1, 3), "n": np.arange(50)}
    for name, values in wanted.items():
        for ours, theirs in zip(found[name].per_dimension, expected(values), strict=True):
            assert ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6)
    assert found["word"].per_dimension is None
    flat = found["flat"].per_dimension
    assert flat is None or np.allclose(flat, expected(wanted["action"][:, 0]))
    mean, std, *_ = found["pixels"].per_dimension
    assert ((torch.from_numpy(pixels) - torch.from_numpy(mean)) / torch.from_numpy(std)).dtype == torch.float32


def test_quantiles_of_much_data_come_from_a_bounded_even_sample(monkeypatch):
    monkeypatch.setattr(dimensions, "_MOST_KEPT_ROWS", 20_000)
    values, totals = np.linspace([0, 5], [1, 3], 300_000), dimensions.Dimensions()
    for part in np.split(values, 100):
        totals.add(part, (2,))
        assert sum(map(len, totals._kept)) <= 20_000
    assert np.allclose(totals.result()[:2], expected(values)[:2], rtol=1e-12)
    assert np.allclose(totals.result()[2:], expected(values)[2:], atol=0.006)
