"""Datasets under real DataLoader workers."""

import gc
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import all_ids, numbered, plain, steps_of
from torch.utils.data import DataLoader

import torchrec_io as rio


@pytest.fixture
def ds(tmp_path):
    return numbered(tmp_path, [60, 3, 37])


@settings(max_examples=20)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 3), st.integers(1, 9))
def test_promises_1_to_4(tmp_path_factory, counts, world, workers, size):
    ds, count = numbered(tmp_path_factory.mktemp("data"), counts).shuffle(seed=0), sum(counts)
    ranks = []
    for rank in range(world):
        loader = DataLoader(ds.batch(size).shard(rank, world), batch_size=None, num_workers=workers)
        ranks.append(list(loader))
        assert plain(ranks[-1]) == plain(list(ds.batch(size).shard(rank, world)))
        assert len(ranks[-1]) == len(loader) == len(ranks[0])
    seen = all_ids(itertools.chain(*ranks))
    assert set(seen) == set(range(count))
    assert len(seen) == max(count, len(ranks[0]) * world) < count + world


@pytest.mark.parametrize(("size", "drop_last"), [(7, False), (7, True), (None, False)])
def test_a_dataloader_that_batches_has_its_length_and_order_on_any_workers(ds, size, drop_last):
    def loader(workers):
        collate = rio.pad_collate if size else None
        return DataLoader(ds.shuffle(seed=0), size, collate_fn=collate, num_workers=workers, drop_last=drop_last)

    found = list(loader(3))
    assert len(found) == len(loader(3))
    assert plain(found) == plain(list(loader(0)))
    assert {type(item) for item in found} == {dict}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "forkserver"},
    ],
)
@pytest.mark.slow
def test_every_pass_is_new_and_set_epoch_reproduces(ds, options):
    loader, reference = DataLoader(ds.shuffle(seed=0).batch(8), batch_size=None, **options), ds.shuffle(seed=0).batch(8)
    passes = []
    for action in ("pass", "peek", "pass", 5, "pass", "pass", 5, "pass"):
        torch.manual_seed(0)  # Gives fresh workers the same base seed each time.
        if action == "peek":
            assert steps_of([next(iter(loader))]) == steps_of([next(iter(reference))])
        elif action == "pass":
            passes.append(all_ids(loader))
            assert passes[-1] == all_ids(reference)
        else:
            loader.dataset.set_epoch(action)
            reference.set_epoch(action)
    assert len(set(map(tuple, passes))) == 4
    assert passes[2] == passes[4]


@pytest.mark.usefixtures("forking")
def test_a_filter_runs_once_for_all_workers_and_epochs(ds, tmp_path):
    def keep(record):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        return record["id"] < 10

    loader = DataLoader(ds.filter(keep).batch(2), batch_size=None, num_workers=2)
    assert all_ids(loader) == all_ids(loader) == list(range(10))
    assert (tmp_path / "calls").read_text() == "." * 100


def test_an_error_keeps_its_type_and_message_and_the_worker_survives(ds, tmp_path):
    data = bytearray((tmp_path / "part-001.tfrecord").read_bytes())
    data[20] ^= 1
    (tmp_path / "part-001.tfrecord").write_bytes(data)
    damaged = rio.TFRecordDataset(tmp_path, ds.features).batch(10)
    loader = DataLoader(damaged, batch_size=None, num_workers=2, persistent_workers=True)
    for _ in range(2):
        with pytest.raises(rio.CorruptRecordError, match=r"part-001.tfrecord, record 0, byte offset 0: .*CRC"):
            list(loader)
    loader._iterator._shutdown_workers()  # Left to the garbage collector, torch waits five seconds for each.


def test_a_forked_worker_never_collects_its_parents_heap(ds):
    frozen = ds.map(lambda record: gc.get_freeze_count())
    assert next(iter(DataLoader(frozen, None, num_workers=1, multiprocessing_context="fork"))) > 10_000
    assert next(iter(frozen)) < 10_000
