"""Saving and restoring positions."""

import collections
import itertools
import json
import shutil
from pathlib import Path

import pytest
import stored_states
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import all_ids, numbered, plain, steps_of
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchrec_io as rio

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


def noise(item, rng):
    return {**item, "noise": rng.random()}


CHAINS = {
    "records": lambda ds: ds.map(noise, rng=True).shuffle(seed=0),
    "batches": lambda ds: ds.shuffle(seed=0, window_bytes=500).batch(4).map(noise, rng=True),
    "tokens": lambda ds: ds.shuffle(seed=0).batch(max_tokens=50, by="x"),
    "packed": lambda ds: ds.shuffle(seed=0).pack("x", 30).batch(2),
    "repeated": lambda ds: ds.shuffle(seed=0).repeat(2).batch(5),
    "mixed": lambda ds: rio.mix([ds.slice(0, 5), ds.slice(5)], [1, 1], 0).batch(max_tokens=60, by="x").repeat(2),
}


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), [11, 12])


def saved(owner):
    text = json.dumps(owner.state_dict())
    assert len(text) < 2048
    return json.loads(text)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("owner", [rio.Loader, lambda dataset: dataset])
def test_resume_from_every_position_and_on_through_later_epochs(ds, chain, owner):
    def make(rank):
        return owner(CHAINS[chain](ds).shard(rank, 2))

    first, other = make(0), make(1)
    epochs, states = [plain(list(other)) for _ in range(4)], []
    for epoch in range(2):
        states.append((saved(first), epoch, 0))
        states += [(saved(first), epoch, done) for done, _ in enumerate(first, 1)]
    for state, epoch, done in states:
        resumed = make(1)
        resumed.load_state_dict(state)
        assert saved(resumed)["step"] == state["step"] or state["finished"]
        assert len(resumed) == len(epochs[epoch])
        assert [plain(list(resumed)) for _ in range(2)] == [epochs[epoch][done:], epochs[epoch + 1]]


@settings(max_examples=40)
@given(
    st.sampled_from(list(CHAINS)[:4]), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 6)), min_size=2, max_size=2)
)
def test_loader_sees_each_record_once_over_two_changes_of_world_size(ds, chain, runs):
    state, seen = None, collections.Counter()
    for world, stop in [*runs, (3, None)]:
        loaders = [rio.Loader(CHAINS[chain](ds).shard(rank, world, "uneven")) for rank in range(world)]
        left = []
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        for loader in loaders:
            probe = rio.Loader(loader.dataset)
            probe.load_state_dict(loader.state_dict())
            left.append(len(list(probe)))
        for loader in loaders:
            seen.update(all_ids(itertools.islice(loader, None if stop is None else min(stop, *left))))
        state = saved(loaders[0])
    assert seen == dict.fromkeys(range(23), 1)


@pytest.mark.parametrize("chain", ["batches", "mixed"])
def test_loader_resumes_on_other_worker_counts_several_times_in_an_epoch(ds, chain):
    whole, found, state = plain(list(rio.Loader(CHAINS[chain](ds)))), [], None
    for workers, count in ((2, 1), (0, 2), (3, 1), (1, None)):
        loader = rio.Loader(CHAINS[chain](ds), num_workers=workers)
        if state:
            loader.load_state_dict(state)
        before = torch.get_rng_state()
        found += plain(list(itertools.islice(loader, count)))
        assert torch.get_rng_state().equal(before)
        state = saved(loader)
    assert found == whole
    assert loader.epoch == 1


def test_loader_forgets_a_peek_but_not_a_pass_that_was_cut_short(ds):
    loader = rio.Loader(ds.shuffle(seed=0).batch(3))
    whole = steps_of(rio.Loader(ds.shuffle(seed=0).batch(3)))
    next(iter(loader))
    assert steps_of(itertools.islice(loader, 3)) == whole[:3]
    state = saved(loader)
    assert steps_of(itertools.islice(loader, 3)) != whole[:3]
    loader.load_state_dict(state)
    next(iter(loader))
    loader.set_epoch(0)
    assert steps_of(loader) == whole[3:]


def test_loader_moves_on_when_len_items_were_taken_and_obeys_set_epoch_on_either_object(ds):
    reference = rio.Loader(ds.shuffle(seed=0).batch(3))
    epochs = [all_ids(reference) for _ in range(4)]
    assert len(set(map(tuple, epochs))) == 4
    loader = rio.Loader(ds.shuffle(seed=0).batch(3))
    assert [all_ids(itertools.islice(loader, len(loader))) for _ in range(2)] == epochs[:2]
    loader.dataset.set_epoch(3)
    assert all_ids(loader) == epochs[3]
    late = iter(loader)
    loader.sampler.set_epoch(1)
    assert all_ids(late) == epochs[1]


def test_a_resume_reads_nothing_that_was_consumed(ds):
    read = []
    loader = rio.Loader(ds.map(lambda record: read.append(int(record["id"])) or record).shuffle(seed=0).batch(4))
    consumed = all_ids(itertools.islice(loader, 3))
    loader.load_state_dict(loader.state_dict())
    read.clear()
    list(loader)
    assert sorted(read + consumed) == list(range(23))


def test_a_state_fits_a_copy_of_the_data_and_nothing_else(tmp_path):
    ds = numbered(tmp_path / "a", [5, 5])
    state = rio.Loader(ds.shuffle(seed=0).batch(2)).state_dict()
    copied = rio.TFRecordDataset(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    rio.Loader(copied.shuffle(seed=0).batch(2)).load_state_dict(state)
    for other, named in [
        (ds.shuffle(seed=1).batch(2), "seed was 0 and is now 1"),
        (ds.shuffle(seed=0).batch(3), "batch_size was 2 and is now 3"),
        (ds.slice(1).shuffle(seed=0).batch(2), "num_records was 10 and is now 9"),
        (numbered(tmp_path / "c", [5, 5], first=23).shuffle(seed=0).batch(2), "fingerprint"),
    ]:
        with pytest.raises(ValueError, match=named):
            rio.Loader(other).load_state_dict(state)
    for broken, named in [
        ({**state, "version": 99}, "version 99"),
        ({**state, "step": -1}, "step"),
        ({}, "not a state"),
    ]:
        with pytest.raises(ValueError, match=named):
            ds.shuffle(seed=0).batch(2).load_state_dict(broken)


@pytest.mark.parametrize("chain", stored_states.CHAINS)
def test_a_state_of_version_1_resumes_as_it_did_when_it_was_saved(tmp_path, chain):
    ds, found = stored_states.data(tmp_path), json.loads(Path(__file__).with_name("states_v1.json").read_text())[chain]
    passes = 1 if found["state"]["dataset"]["mix"] else 2  # A mix's next epoch has today's order.
    assert stored_states.resumed(ds, chain, found["state"], 1, 2)[:passes] == found["on 2"][:passes]
    assert stored_states.resumed(ds, chain, found["state"], 2, 3)[:passes] == found["on 3"][:passes]


def test_a_dataset_refuses_to_guess_where_its_workers_are(ds):
    batches = ds.shuffle(seed=0).batch(3)
    whole = steps_of(ds.shuffle(seed=0).batch(3))
    list(itertools.islice(batches, 1))
    batches.load_state_dict(batches.state_dict())
    assert steps_of(DataLoader(batches, batch_size=None, num_workers=2)) == whole[1:]
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        batches.state_dict()


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("size", [None, 5])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.slow
def test_stateful_dataloader(ds, options, size, set_epoch):
    def make():
        dataset = ds.shuffle(seed=0) if size else ds.shuffle(seed=0).batch(5)
        return StatefulDataLoader(dataset, size, collate_fn=rio.pad_collate if size else None, **options)

    def run(loader, epoch):
        if set_epoch:
            loader.dataset.set_epoch(epoch)
        return loader

    loader, epochs, states = make(), [], []
    for epoch in range(4):
        epochs.append([])
        for batch in run(loader, epoch):
            epochs[-1] += steps_of([batch])
            states.append((loader.state_dict(), epoch, len(epochs[-1])))
        states.append((loader.state_dict(), epoch + 1, 0))
    for state, epoch, done in (states[i] for i in (0, 5, 7, 10)):
        loader = make()
        loader.load_state_dict(state)
        assert [steps_of(run(loader, epoch + k)) for k in (0, 1)] == [epochs[epoch][done:], epochs[epoch + 1]]


def test_a_peek_at_the_only_batch_does_not_move_the_epoch_on(ds):
    loader = rio.Loader(ds.shuffle(seed=0).batch(50).shard(0, 2))
    assert steps_of([next(iter(loader))]) == steps_of(loader) != steps_of(loader)
