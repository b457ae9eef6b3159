"""Batches on their way from workers, in memory that is lent and used again."""

import collections
import gc
import multiprocessing
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from support import numbered, plain
from torch.utils.data import DataLoader, IterableDataset

import torchrec_io as rio

WIDTH = 9000  # One padded row is large enough to be lent.


@pytest.fixture
def ds(tmp_path):
    return numbered(tmp_path, [160, 3, 137])


def is_right(batch):
    rows = torch.arange(WIDTH) < batch["x_length"][:, None]
    return torch.equal(batch["x"], batch["id"][:, None] * rows)


def mapped_slots():
    return Path("/proc/self/maps").read_text().count("memfd:torchrec_io")


def grow(batch):
    wide = batch["id"][:, None].repeat(1, 600)
    return {**batch, "wide": wide, "turned": wide.T, "text": ["é" * 90], "deep": {"none": torch.empty(0, 3)}}


def odd_types(batch):
    return {"half": batch["x"].bfloat16(), "pid": os.getpid(), "array": np.arange(9000)}


def test_large_and_odd_batches_arrive_whole_and_use_no_dev_shm(ds):
    batches = list(DataLoader(ds.batch(4).map(grow), batch_size=None, num_workers=2))
    assert plain(batches) == plain(list(ds.batch(4).map(grow)))
    assert not any(batch["wide"].is_shared() for batch in batches)
    batches[0]["wide"] += 1
    odd = ds.batch(50).map(odd_types)
    first = next(iter(DataLoader(odd, batch_size=None, num_workers=1)))
    assert (first["half"].dtype, first["array"].sum()) == (torch.bfloat16, 9000 * 8999 / 2)
    assert first["pid"] != os.getpid()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_kept_batches_are_never_overwritten_and_slots_are_bounded(ds, context):
    before = mapped_slots()
    loader = DataLoader(ds.batch(1, pad_to=WIDTH), None, num_workers=1, multiprocessing_context=context)
    batches, most = [], 0
    for batch in loader:
        batches.append(batch)
        most = max(most, mapped_slots() - before)
    assert [batch["id"].item() for batch in batches] == list(range(300))
    assert all(map(is_right, batches))
    assert 0 < most < 100
    del batches, batch
    gc.collect()
    assert mapped_slots() <= before


def test_a_kept_view_holds_its_slot_and_the_others_are_reused(ds):
    before, kept, most = mapped_slots(), {}, 0
    for batch in DataLoader(ds.batch(2, pad_to=WIDTH), None, num_workers=1):
        assert is_right(batch)
        if batch["id"][0] % 100 == 0:
            kept[batch["id"][1].item()] = batch["x"][1, :1].numpy()
        else:
            batch["x"].fill_(-1)
        most = max(most, mapped_slots() - before)
    assert plain(kept) == {1: [1], 101: [101], 201: [201]}
    assert most < 40


def test_a_forked_child_keeps_a_batch_that_its_parent_drops(ds):
    context = multiprocessing.get_context("fork")
    go, batches = context.Event(), iter(DataLoader(ds.batch(1, pad_to=WIDTH), None, num_workers=1))
    next(batches)
    held = [next(batches)]
    child = context.Process(target=lambda: (go.wait(60), os._exit(0 if held[0]["x"].numpy().max() == 1 else 1)))
    child.start()
    held.clear()
    assert all(map(is_right, batches))
    go.set()
    child.join()
    assert child.exitcode == 0


def widen(batch):
    width = int(batch["id"][0]) * 7919 % 60_000 + 1
    return rio.pad_collate([{"x": np.full(width, int(batch["id"][0]))}, {"x": np.zeros(0, np.int64)}])


def test_batches_of_any_sizes_dropped_in_any_order_stay_whole(ds):
    rng, held = np.random.default_rng(0), {}
    for i, batch in enumerate(DataLoader(ds.batch(1).map(widen), None, num_workers=2)):
        held[i] = batch["x"]
        for key in [key for key in held if rng.random() < (1 if i % 100 == 99 else 0.01)]:
            assert (held.pop(key) == torch.tensor([[key], [0]])).all()
    assert not held


class Delayed(IterableDataset):
    """Holds more batches in the worker than it has slots."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        waiting = collections.deque()
        for batch in self.dataset:
            waiting.append(batch)
            if len(waiting) > 150:
                yield waiting.popleft()
        yield from waiting


def test_a_wrapper_may_hold_batches_in_the_worker(ds):
    loader = DataLoader(Delayed(ds.batch(1, pad_to=WIDTH)), None, num_workers=1)
    assert [batch["id"].item() for batch in loader if is_right(batch)] == list(range(300))


def forbid(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_batches_arrive_when_no_slot_can_be_made(ds):
    loader = DataLoader(ds.batch(50, pad_to=WIDTH), None, num_workers=1, worker_init_fn=forbid, timeout=60)
    assert [is_right(batch) for batch in loader] == [True] * 6


def pair(batch):
    return batch["x"], [batch["id"], b"\xff" * 70_000]


@pytest.mark.parametrize("way", ["map", "collate_fn", "Loader"])
def test_items_that_are_not_dicts_go_the_same_way(ds, way):
    batched = ds.batch(50, pad_to=WIDTH)
    loader = {
        "map": DataLoader(batched.map(pair), None, num_workers=2),
        "collate_fn": DataLoader(batched, None, num_workers=2, collate_fn=pair),
        "Loader": rio.Loader(batched.map(pair), num_workers=2),
    }[way]
    found = list(loader)
    assert plain(found) == plain(list(map(pair, batched)))
    assert not any(x.is_shared() for x, _ in found)
