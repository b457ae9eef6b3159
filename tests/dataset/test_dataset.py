"""The methods of a dataset, in one process."""

import collections
import copy
import gc
import itertools
import os
import pickle
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import all_ids, example, floats, ids_of, ints, length_of, numbered, plain, steps_of, write_payloads
from torch.utils.data import DataLoader, random_split

import torchrec_io as rio


@pytest.fixture
def ds(tmp_path):
    return numbered(tmp_path / "data", [30, 0, 7, 13])


def test_records_are_plain_writable_and_not_overwritten(ds):
    records = list(ds)
    records[0]["x"][:] = -1
    list(ds.shuffle())
    assert all(type(record) is dict for record in records)
    assert plain(records[1:]) == [{"id": i, "x": [i] * length_of(i)} for i in range(1, 50)]
    assert plain(ds.shuffle().batch(3).head(2)) == plain(list(ds)[:2])


def test_batches_are_padded_and_have_lengths(ds):
    batch = next(iter(ds.batch(3)))
    assert type(batch) is dict
    assert batch["x"].tolist() == [([i] * length_of(i) + [0] * 15)[:15] for i in range(3)]
    assert batch["x_length"].tolist() == [1, 8, 15]
    assert {value.dtype for value in batch.values()} == {torch.int64}


@pytest.mark.parametrize(
    "chosen", [slice(5, 45, 3), slice(None, None, -2), slice(-4, None), slice(9, 2), slice(0, 999)]
)
def test_slice_is_as_for_a_list(ds, chosen):
    part = ds.slice(chosen.start, chosen.stop, chosen.step)
    assert all_ids(part) == list(range(50))[chosen] == sorted(all_ids(part.shuffle()), reverse=chosen.step == -2)


def test_split_is_disjoint_complete_and_stable(ds):
    parts = [all_ids(part) for part in ds.split([0.7, 0.2, 0.1], seed=3)]
    assert [len(part) for part in parts] == [35, 10, 5]
    assert sorted(itertools.chain(*parts)) == list(range(50))
    assert parts == [all_ids(part) for part in ds.split([0.7, 0.2, 0.1], seed=3)]
    assert parts != [all_ids(part) for part in ds.split([0.7, 0.2, 0.1])]
    with pytest.raises(ValueError, match="add up to 1"):
        ds.split([0.8, 0.1])


def test_filters_run_once_and_keep_the_length_known(ds):
    calls = []
    even = ds.filter(lambda record: calls.append(list(record)) or record["id"] % 2 == 0, ["id"])
    assert len(even) == 25
    assert sorted(all_ids(even.shuffle().batch(4))) == all_ids(even) == list(range(0, 50, 2))
    assert calls == [["id"]] * 50
    assert all_ids(ds.filter_length("x", min=3, max=5)) == [i for i in range(50) if 3 <= length_of(i) <= 5]
    doubled = ds.map(lambda record: {**record, "x": record["x"].repeat(2)})
    assert all_ids(doubled.filter_length("x", max=6)) == [i for i in range(50) if length_of(i) <= 3]
    assert list(ds.filter(lambda _: False).shuffle().batch(2).repeat()) == []
    with pytest.raises(rio.SchemaError, match="nearest names are 'x'"):
        len(ds.filter_length("xs", max=3))
    with pytest.raises(rio.SchemaError, match="scalar"):
        len(ds.filter_length("id", max=3))


def test_rename_and_enumerate(ds):
    renamed = ds.slice(10, 20).rename({"x": "tokens"}).enumerate()
    for batch in renamed.shuffle().batch(max_tokens=40, by="tokens"):
        assert list(batch) == ["id", "tokens", "tokens_length", "index"]
        assert (batch["index"] + 10).equal(batch["id"])
    with pytest.raises(rio.SchemaError, match="both"):
        ds.rename({"x": "id"}).head()


def test_maps_apply_to_records_before_batch_and_to_batches_after(ds):
    batches = ds.map(lambda r: {"id": r["id"], "pair": np.ones(2), "text": str(r["id"])}).batch(2).map(plain)
    assert next(iter(batches)) == {"id": [0, 1], "pair": [[1, 1]] * 2, "pair_length": [2, 2], "text": ["0", "1"]}
    pairs = ds.map(lambda r: (r["x"][:2], int(r["id"])))
    assert plain(next(iter(pairs.batch(2)))) == [[[0, 0], [1, 1]], [0, 1]]
    assert type(next(iter(pairs))) is tuple
    assert ds.map(lambda r: {"y": r["x"] / 2}).features == {"y": rio.Feature("float64", (None,))}


def test_random_maps_differ_by_record_and_pass_and_repeat_by_epoch(ds):
    def noise(item, rng):
        return {**item, "noise": [*np.ravel(item.get("noise", [])), rng.random()]}

    for noisy in (ds.map(noise, rng=True).map(noise, rng=True), ds.batch(2).map(noise, rng=True)):
        first, second = ([value for item in noisy for value in item["noise"]] for _ in range(2))
        assert len(set(first + second)) == 2 * len(first)
        noisy.set_epoch(0)
        assert [value for item in noisy for value in item["noise"]] == first


def test_a_failing_map_names_its_record_and_the_iterator_keeps_failing(ds):
    iterator = iter(ds.map(lambda r: r if r["id"] != 33 else next(iter(()))))
    assert all_ids(itertools.islice(iterator, 33)) == list(range(33))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="StopIteration") as caught:
            next(iterator)
    assert "part-002.tfrecord, record 3" in caught.value.__cause__.__notes__[0]


def test_repeat_reshuffles_and_fills_batches_if_it_comes_first(ds):
    assert [len(step) for step in steps_of(ds.repeat(2).batch(40))] == [40, 40, 20]
    assert [len(step) for step in steps_of(ds.batch(40).repeat(2))] == [40, 10, 40, 10]
    endless = ds.shuffle().repeat().batch(25)
    laps = np.reshape(all_ids(itertools.islice(endless, 400)), (200, 50))
    assert (np.sort(laps) == np.arange(50)).all()
    assert len(np.unique(laps, axis=0)) == 200
    assert len(ds.repeat(0)) == 0
    with pytest.raises(TypeError, match="no len"):
        len(endless)


def test_indexed(ds):
    indexed = ds.slice(10).map(lambda r: {"id": r["id"] * 2}).indexed()
    assert (len(indexed), indexed[0], indexed[-1]) == (40, {"id": 20}, {"id": 98})
    loader = DataLoader(indexed, 16, shuffle=True, collate_fn=rio.pad_collate)
    assert sorted(all_ids(loader)) == list(range(20, 100, 2))
    with pytest.raises(IndexError):
        indexed[40]
    with pytest.raises(TypeError, match=r"indexed.*split"):
        random_split(ds, [0.5, 0.5])[0][0]


@pytest.mark.parametrize(
    ("chain", "right"),
    [
        (lambda ds: ds.shuffle().split([0.5, 0.5]), r"ds.split\(...\).shuffle"),
        (lambda ds: ds.shuffle().slice(0, 5), r"ds.slice\(...\).shuffle"),
        (lambda ds: ds.shuffle().enumerate(), r"ds.enumerate\(...\).shuffle"),
        (lambda ds: ds.batch(2).shuffle(), r"ds.shuffle\(...\).batch"),
        (lambda ds: ds.batch(2).filter(bool), r"ds.filter\(...\).batch"),
        (lambda ds: ds.batch(2).pack("x", 9), r"ds.pack\(...\).batch"),
        (lambda ds: ds.batch(2).indexed(), r"ds.indexed\(\)"),
        (lambda ds: ds.repeat().shuffle(), r"ds.shuffle\(...\).repeat"),
        (lambda ds: ds.shard(1, 2).slice(0, 5), r"ds.slice\(...\).shard"),
        (lambda ds: rio.zip(ds.shuffle(), ds), r"zip\(...\).shuffle"),
        (lambda ds: rio.concat(ds.batch(2), ds), r"concat\(...\).batch"),
        (lambda ds: rio.mix([ds], [1]).split([1]), r"mix\(\[ds.split"),
    ],
)
def test_a_misleading_order_raises_and_shows_the_right_one(ds, chain, right):
    with pytest.raises(ValueError, match=right):
        chain(ds)


def test_zip_aligns_records_however_the_files_are_cut(ds, tmp_path):
    other = numbered(tmp_path / "other", [1, 49]).rename({"id": "id2", "x": "x2"})
    for batch in rio.zip(ds, other).shuffle().batch(max_tokens={"x": 60, "x2": 50}):
        assert batch["id"].equal(batch["id2"])
        assert batch["x2"].numel() <= 50
    with pytest.raises(ValueError, match=r"\[50, 49\]"):
        len(rio.zip(ds, other.slice(1)))
    with pytest.raises(rio.SchemaError, match="rename"):
        rio.zip(ds, ds).head()


def test_concat_widens_schemas_that_were_inferred_apart(tmp_path):
    a = write_payloads(tmp_path / "a", [example(x=ints(1, 2), y=floats(1))] * 2)
    b = write_payloads(tmp_path / "b", [example(x=ints(3), y=floats(2)), example(x=ints(4))])
    both = rio.concat(rio.TFRecordDataset(a), rio.TFRecordDataset(b))
    assert [plain({k: b[k] for k in ("x", "x_length", "y_present")}) for b in both.slice(1).batch(2)] == [
        {"x": [[1, 2], [3, 0]], "x_length": [2, 1], "y_present": [True, True]},
        {"x": [[4]], "x_length": [1], "y_present": [False]},
    ]
    assert len(both.filter_length("x", max=1)) == 2
    with pytest.raises(rio.SchemaError, match="'y'"):
        rio.concat(rio.TFRecordDataset(a), rio.TFRecordDataset(b, ["x"])).head()


def test_mix(ds, tmp_path):
    other = numbered(tmp_path / "other", 10, first=100).map(lambda r: r)
    mixed = rio.mix([ds, other], [1, 2], seed=4)
    assert len(mixed) == mixed.num_records == 60
    for made in (mixed, mixed.batch(7), mixed.batch(max_tokens=60, by="x"), mixed.pack("x", 30).batch(2)):
        length, steps = len(made), steps_of(made)
        seen = collections.Counter(itertools.chain(*steps))
        assert length == len(steps)
        assert [seen[i] for i in range(100, 110)] == [4] * 10
        assert seen.total() == 60


@pytest.mark.parametrize("multiple", [1, 4])
def test_token_batches_keep_to_the_budget_with_padding_counted(tmp_path, multiple):
    ds = numbered(tmp_path, 500).shuffle()
    batches = list(ds.batch(max_tokens=200, by="x", multiple_of=8, rows_multiple_of=multiple))
    assert sorted(all_ids(batches)) == list(range(500))
    assert all(batch["x"].numel() <= 200 and batch["x"].shape[1] % 8 == 0 for batch in batches)
    assert sum(len(batch["x"]) % multiple > 0 for batch in batches) <= 1
    assert all(len(batch["x"]) == 1 or batch["x"].numel() <= 10 for batch in ds.batch(max_tokens=10, by="x"))


@pytest.mark.parametrize("mapped", [False, True])
def test_packed_rows(ds, mapped):
    ds = ds.map(lambda record: record) if mapped else ds
    batches = list(ds.shuffle().pack("x", 32, pad_value=-1).batch(4))
    assert sorted(all_ids(batches)) == list(range(50))
    for batch in batches:
        bounds = batch["x_cu_seqlens"]
        assert (bounds.dtype, bounds[-1], bounds.diff().max()) == (
            torch.int32,
            batch["x"].numel(),
            batch["x_max_seqlen"],
        )
        pieces = [batch[key].flatten().split(bounds.diff().tolist()) for key in ("x", "x_positions", "x_segment_ids")]
        real = [(x.tolist(), at.tolist()) for x, at, segment in zip(*pieces) if segment[0]]
        assert real == [([i] * length_of(i), list(range(length_of(i)))) for i in ids_of(batch)]
        assert (batch["x"] == -1).equal(batch["x_segment_ids"] == 0)
        assert batch["x_length"].equal((batch["x"] >= 0).sum(1))


def test_a_sequence_longer_than_a_row_raises_unless_it_may_be_split(ds):
    with pytest.raises(rio.SchemaError, match=r"record \d+.*'x'.*length 23.*split=True"):
        len(ds.pack("x", 8))
    counting = ds.map(lambda r: {"x": r["x"] * 100 + np.arange(len(r["x"])) + 1, "y": r["x"] * 1.0})
    rows = list(counting.shuffle().pack(["x", "y"], 8, split=True))
    assert sorted(x for row in rows for x in row["x"] if x) == [
        100 * i + k + 1 for i in range(50) for k in range(length_of(i))
    ]
    assert all((row["x"] // 100 == row["y"]).all() for row in rows)


def test_a_map_that_lengthens_records_at_random_cannot_break_a_budget(ds):
    grown = ds.map(lambda r, rng: {"x": np.ones(rng.integers(1, 20))}, rng=True)
    for made in (grown.batch(max_tokens=40, by="x"), grown.pack("x", 40)):
        with pytest.raises(rio.SchemaError, match="at random"):
            list(made)


def test_an_unshuffled_pass_warns_when_it_repeats(ds):
    with pytest.warns(UserWarning, match="repeats 1 record"):
        assert len(list(ds.shard(2, 3))) == 17


def test_the_rank_comes_from_the_environment_when_iteration_starts(ds, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="no RANK"):
        list(ds)
    monkeypatch.setenv("RANK", "1")
    assert (all_ids(ds), len(ds), ds.num_records) == (list(range(25, 50)), 25, 50)
    assert len(list(ds.shard(0, 1))) == len(ds.indexed()) == 50


@pytest.mark.parametrize(
    ("module", "calls"),
    [
        ("torch_xla.runtime", {"global_ordinal": 1, "world_size": 2}),
        ("horovod.torch", {"is_initialized": True, "rank": 1, "size": 2}),
    ],
)
def test_the_rank_comes_from_xla_or_horovod_if_imported(ds, monkeypatch, module, calls):
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{k: lambda v=v: v for k, v in calls.items()}))
    assert all_ids(ds) == all_ids(DataLoader(ds, None, num_workers=2)) == list(range(25, 50))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda ds: pickle.loads(pickle.dumps(ds))])
def test_a_copy_carries_on_from_the_same_pass_by_itself(ds, clone):
    ds = ds.split([0.5, 0.5])[0].shuffle().batch(4)
    ds.set_epoch(3)
    list(ds)
    other = clone(ds)
    assert [all_ids(other), all_ids(other)] == [all_ids(ds), all_ids(ds)]


def test_threads_do_not_change_batches(tmp_path):
    ds = numbered(tmp_path, [3000, 3000]).shuffle(seed=0).batch(7)
    assert plain(list(ds.threads(0))) == plain(list(ds.threads(1))) == plain(list(ds.threads(5)))


def test_threads_files_and_memory_are_flat_over_200_epochs_and_abandoned_iterators(tmp_path):
    from benchmarks.job import private_megabytes

    def held():
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    ds = numbered(tmp_path, [2000, 2000]).shuffle().batch(100)
    list(ds)
    gc.collect()
    gc.disable()
    try:
        before = held()
        for epoch in range(200):
            assert len(list(ds if epoch % 2 else itertools.islice(ds, 20))) == (40 if epoch % 2 else 20)
            if epoch == 20:
                memory = private_megabytes()
        assert held() == before
        assert private_megabytes() - memory < 20
    finally:
        gc.enable()
    assert sorted(os.listdir(tmp_path)) == ["part-000.tfrecord", "part-001.tfrecord"]


@pytest.mark.parametrize(
    ("use", "told"),
    [
        (lambda ds: ds.shuffle(1000), r"no buffer size.*shuffle\(seed=1000\)"),
        (lambda ds: ds.batch(2, pad_values=1), r"batch\(\) got an unexpected keyword argument 'pad_values'"),
        (lambda ds: len(ds.filter(lambda r: len(r["x"]), ["id"])), r"'x'.*only features=\['id'\]"),
        (lambda ds: len(ds.map(lambda r: {"y": 1}).filter(bool, ["x"])), r"'x'.*the map.*has the keys \['y'\]"),
        (lambda ds: len(ds.map(lambda r: (r["x"], 1)).batch(max_tokens=9, by="x")), r"the map.*is not a dict"),
    ],
)
def test_an_error_names_the_real_cause(ds, use, told):
    with pytest.raises((TypeError, rio.SchemaError), match=told):
        use(ds)


def test_the_warning_of_repeats_does_not_advise_batches_that_are_there(ds):
    with pytest.warns(UserWarning, match=r"evaluation\. Use \.shard\(tail='mask'\)"):
        list(ds.batch(1).shard(2, 3))
