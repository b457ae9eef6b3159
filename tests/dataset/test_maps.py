"""The options of `map`, transforms of users' own, and batches by a stored length or a function."""

import gc
import itertools
import multiprocessing
import os
import random
import threading

import numpy as np
import pytest
import torch
from support import all_ids, length_of, numbered, plain
from torch.utils.data import DataLoader

import torchrec_io as rio
from torchrec_io import Feature
from torchrec_io.sources.reading import Ask


@pytest.fixture
def ds(tmp_path):
    return numbered(tmp_path / "data", [40, 20])


def counted(fn, calls):
    return lambda *given: calls.append(given[0]) or fn(*given)


def written(path, records):
    with rio.TFRecordWriter(path) as writer:
        writer.write_batch(records)
    return path


def test_a_batched_map_takes_and_gives_lists(ds):
    calls = []
    mapped = ds.map(counted(lambda b: {"id": b["id"], "y": [[1] * len(x) for x in b["x"]]}, calls), batched=True)
    batches = list(mapped.batch(16))
    assert [len(call["id"]) for call in calls] == [16, 16, 16, 12]
    assert plain(batches) == plain(list(ds.map(lambda r: {"id": r["id"], "y": [1] * len(r["x"])}).batch(16)))
    with pytest.raises(rio.SchemaError, match=r"record 0.*given 4 row.*cache\(\)"):
        list(ds.map(lambda b: {"id": b["id"][:1]}, batched=True).batch(4))
    with pytest.raises(rio.SchemaError, match="a list for each key"):
        list(ds.map(lambda b: {"id": "text"}, batched=True).batch(4))


@pytest.mark.parametrize("batched", [False, True])
def test_only_leaves_other_features_their_schema_and_lengths(ds, batched):
    calls = []
    mapped = ds.map(counted(lambda r: {"twice": np.multiply(r["id"], 2)}, calls), batched=batched, only=["id"])
    tokens = mapped.filter_length("x", max=20).shuffle().batch(max_tokens=60, by="x")
    assert len(tokens) and len(calls) == 1
    assert mapped.features == {**ds.features, "twice": Feature("int64")}
    for batch in rio.mix([mapped, mapped], [1, 1]).batch(8):
        assert list(batch) == ["id", "x", "x_length", "twice"]
        assert batch["twice"].equal(2 * batch["id"])
    assert {tuple(call) for call in calls} == {("id",)}


def test_only_before_windows_runs_once_an_episode_and_reads_only_its_features(tmp_path):
    episodes = [{"steps/a": np.arange(9.0, dtype="f4") + e, "steps/b": np.arange(9) + e} for e in range(5)]
    ds, calls = rio.TFRecordDataset(written(tmp_path / "a", episodes)), []
    scaled = ds.map(counted(lambda e: {"steps/a": e["steps/a"] * 2}, calls), only=["steps/a"])
    windows = scaled.windows(3, pad="end").shuffle().batch(4)
    assert len(windows) == 12
    calls.clear()
    for batch in windows:
        assert batch["steps/a"].equal(batch["steps/b"] * 2.0)
    assert len(calls) == 5


@pytest.mark.usefixtures("forking")
def test_global_generators_follow_the_position_and_leave_the_models_alone(ds):
    def draw(item):
        return {"id": item["id"], "noise": [torch.rand(1).item(), np.random.rand(), random.random()]}

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    for chain in (ds.map(draw, "global").shuffle(seed=1).batch(4), ds.shuffle(seed=1).batch(4).map(draw, "global")):
        before, loader = states(), rio.Loader(chain.threads(3))
        whole = [(plain(batch), loader.state_dict()) for batch in loader]
        assert states() == before
        resumed = rio.Loader(chain, num_workers=2)
        resumed.load_state_dict(whole[4][1])
        assert plain(list(resumed)) == [batch for batch, _ in whole[5:]]
        noise = np.ravel([batch["noise"] for batch in [*(batch for batch, _ in whole), *plain(list(loader))]])
        assert len(set(noise)) == len(noise)


FEATURES = {
    "scalar": (Feature("float32"), 1.5),
    "fixed": (Feature("uint8", (2, 3)), torch.ones(2, 3, dtype=torch.int64)),
    "frames": (Feature("float32", (None, 2)), [[1, 2]]),
    "ragged": (Feature("int64", (None, None)), [[1], [], [2, 3]]),
    "sideways": (Feature("int64", (2, None)), np.ones((2, 4), int)),
    "text": (Feature(str), "a"),
    "words": (Feature(bytes, (None,)), [b"a", b"b"]),
    "maybe": (Feature("int64", optional=True, default=-1), None),
}


def test_features_give_a_maps_result_a_schema(ds):
    schema = {name: feature for name, (feature, _) in FEATURES.items()}
    mapped = ds.map(lambda _: {name: value for name, (_, value) in FEATURES.items()}, features=schema)
    assert mapped.features == schema
    batch = next(iter(rio.concat(mapped, mapped).shuffle().batch(2)))
    extra = {"frames_length", "ragged_length", "ragged_step_length", "sideways_length", "words_length", "maybe_present"}
    assert set(batch) - set(schema) - {"sideways_shape", "ragged_shape"} == extra
    assert (batch["fixed"].dtype, batch["fixed"].shape, batch["maybe"].tolist()) == (torch.uint8, (2, 2, 3), [-1, -1])
    assert batch["ragged"][0].tolist() == [[1, 0], [0, 0], [2, 3]]


@pytest.mark.parametrize(
    ("result", "told"),
    [
        ({"y": np.ones((3, 2))}, r"'y'.*shape \(3, 2\)"),
        ({"y": np.full((2, 3), 300)}, "'y'.*300"),
        ({"y": [["a"] * 3] * 2}, "'y'.*uint8 is expected"),
        ({"z": 1}, r"keys \['z'\]"),
        (None, r"NoneType.*cache\(\)"),
    ],
)
def test_a_result_that_does_not_fit_its_features_names_the_record(ds, result, told):
    fn = lambda r: result if r["id"] == 43 else {"y": np.ones((2, 3), int)}  # noqa: E731
    with pytest.raises(rio.SchemaError, match=rf"part-001.tfrecord, record 3\b.*{told}"):
        list(ds.map(fn, features={"y": Feature("uint8", (2, 3))}).batch(8))


def test_a_read_for_writing_lets_maps_drop_and_multiply_rows(ds):
    odd = ds.map(lambda r: {"y": r["id"]} if r["id"] % 2 else None, only=["id"])
    twice = odd.map(lambda b: {"z": b["id"] + b["y"]}, batched=True).rename({"z": "id"})
    none = ds.map(lambda r: {"id": r["id"]} if r["id"] > 58 else None)
    source = rio.concat(none, twice, none).map(dict).source
    records = source.stage(Ask(ids := np.arange(180), ids, resizes=True)).records()(0, 180)
    assert all_ids(records) == [59, *range(1, 60, 2), *range(1, 60, 2), 59]


class Jitter(rio.transforms.Transform):
    inputs, is_random = ("id",), True

    def __init__(self):
        self.threads = set()

    def features(self, given):
        return {"noise": Feature("int64", (2,))}

    def apply(self, columns, seeds):
        self.threads.add(threading.get_ident())
        return {"noise": np.stack([columns["id"].values, seeds], 1)}


@pytest.mark.usefixtures("forking")
def test_a_transform_runs_ahead_keeps_the_schema_and_resumes(tmp_path):
    ds, jitter = numbered(tmp_path, 3000), Jitter()
    chain = ds.map(lambda r: {"x": r["x"][:1]}, only=["x"]).map(jitter).shuffle(seed=1).batch(10)
    loader = rio.Loader(chain)
    whole = [(plain(batch), loader.state_dict()) for batch in loader]
    assert list(whole[0][0]) == ["id", "x", "x_length", "noise"]
    assert jitter.threads - {threading.get_ident()}
    resumed = rio.Loader(chain, num_workers=2)
    resumed.load_state_dict(whole[290][1])
    assert plain(list(resumed)) == [batch for batch, _ in whole[291:]]
    unshuffled = [{int(record["noise"][1]) for record in ds.map(jitter)} for _ in range(2)]
    assert len(unshuffled[0] | unshuffled[1]) == 6000
    with pytest.raises(ValueError, match=r"ds.map\(transform\).batch"):
        ds.batch(2).map(jitter)


def test_a_stored_number_stands_for_the_length_and_no_map_runs_to_find_it(tmp_path):
    seconds = np.random.default_rng(0).uniform(0.2, 5, 400).astype("f4")
    ds, calls = rio.TFRecordDataset(written(tmp_path / "a", {"id": np.arange(400), "seconds": seconds})), []
    mapped = ds.map(counted(lambda r: {"id": r["id"]}, calls)).slice(0, 390)
    batches = rio.concat(mapped, mapped).shuffle().batch(max_tokens=12, by="seconds")
    assert (len(batches) > 0, calls) == (True, [])
    costs = [len(batch["id"]) * seconds[batch["id"].numpy()].max() for batch in batches]
    assert max(costs) <= 12 and np.mean(costs) > 10
    assert sorted(all_ids(batches)) == sorted([*range(390)] * 2)


def test_workers_share_the_scan_of_lengths_after_a_map(tmp_path):
    barrier, met = multiprocessing.get_context("fork").Barrier(2), []

    def note(record):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(f"{os.getpid()}\n")
        if record["id"] and not met:  # Each waits in its first part until the other is in one too.
            met.append(barrier.wait(60))
        return record

    ds = numbered(tmp_path / "data", 200).map(note).filter_length("x", max=1).batch(max_tokens=40, by="x")
    found = all_ids(DataLoader(ds, None, num_workers=2, multiprocessing_context="fork"))
    assert sorted(found) == [i for i in range(200) if length_of(i) == 1]
    assert len((tmp_path / "calls").read_text().split()) <= 200 + len(found) + 4


def test_collate_fn_is_given_each_batchs_records(ds):
    batches = ds.shuffle(seed=1).batch(8, collate_fn=lambda records: [record["x"] for record in records])
    assert [[int(x[0]) for x in batch] for batch in batches] == plain([b["id"] for b in ds.shuffle(seed=1).batch(8)])
    assert [len(rows) for rows in ds.slice(0, 9).pack("x", 23).batch(2, collate_fn=list)][:2] == [2, 2]
    with pytest.raises(ValueError, match="padding"):
        ds.batch(2, collate_fn=list, masks=True)


def with_pid(batch):
    return {**batch, "pid": os.getpid()}


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_a_loader_keeps_its_workers_and_they_end_with_it(ds, context):
    before = set(multiprocessing.active_children())
    loader = rio.Loader(ds.shuffle().batch(5).map(with_pid), num_workers=2, multiprocessing_context=context)
    pids = set()
    for stop in (None, 3, None):
        batches = list(itertools.islice(loader, stop))
        assert stop or sorted(all_ids(batches)) == list(range(60))
        pids |= {batch["pid"] for batch in batches}
    assert len(pids) == 2
    loader.cycle = loader
    del loader
    gc.collect()
    assert set(multiprocessing.active_children()) <= before
