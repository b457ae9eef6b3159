"""The position under loops as users write them: rebuilt, peeked at, broken off and reloaded."""

import collections
import itertools
import json
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import all_ids, ids_of, numbered, plain, steps_of
from torch.utils.data import ChainDataset, DataLoader

import torchrec_io as rio

WAYS = {
    "dataset": lambda ds: ds,
    "Loader": rio.Loader,
    "DataLoader": lambda ds: DataLoader(ds, None),
    "workers": lambda ds: DataLoader(ds, None, num_workers=2),
    "persistent": lambda ds: DataLoader(ds, None, num_workers=2, persistent_workers=True),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
def ds(tmp_path):
    return numbered(tmp_path / "data", [120, 80])


def noise(record, rng):
    return {"id": rng.integers(1 << 60)}


def restored(owner, state):
    owner.load_state_dict(json.loads(json.dumps(state)))
    return owner


@ways
@pytest.mark.parametrize("stop", [None, 3])
@pytest.mark.parametrize("world", [1, 2])
def test_a_chain_without_a_seed_goes_on_however_it_is_rebuilt(ds, tmp_path, way, stop, world):
    kept = ds.shuffle().batch(5).shard(0, world)
    chains = [kept, ds.shuffle().batch(5 if stop else 10).shard(0, world), kept, kept]
    chains.append(rio.TFRecordDataset(tmp_path / "data").shuffle().batch(5).shard(0, world))
    orders = [tuple(all_ids(itertools.islice(way(chain), stop))[:15]) for chain in chains]
    assert len(set(orders)) == 5
    assert list(orders[0]) == all_ids(ds.shuffle(seed=0).shard(0, world))[:15]


def test_a_rebuilt_mix_reaches_every_record_and_a_rebuilt_map_draws_anew(ds):
    parts = [ds.slice(0, 100), ds.slice(100)]
    assert len({i for _ in range(5) for i in all_ids(rio.mix(parts, [1, 1], num_records=40).batch(8))}) == 200
    assert len({i for _ in range(3) for i in all_ids(rio.Loader(ds.map(noise, rng=True).batch(8)))}) == 600


def test_a_new_loader_counts_its_epochs_from_0_and_an_epoch_set_once_is_not_replayed(ds):
    orders = []
    for _ in range(2):
        loader = rio.Loader(ds.shuffle().batch(50))
        while loader.epoch < 2:
            orders.append(tuple(all_ids(loader)))
    ds.set_epoch(7)
    orders += [tuple(all_ids(ds.shuffle())) for _ in range(3)]
    assert len(set(orders)) == 7


def test_every_seed_counts_and_replays(ds):
    chains = [
        lambda seed: ds.shuffle(seed=seed),
        lambda seed: ds.shuffle(seed=seed).shuffle(),
        lambda seed: ds.shuffle(seed=seed).shuffle(seed=9),
        lambda seed: rio.mix([ds, ds], [1, 1], seed=seed).shuffle(),
        lambda seed: rio.mix([ds.shuffle(seed=seed), ds], [1, 1]),
    ]
    for chain in chains:
        assert all_ids(chain(1)) == all_ids(chain(1)) != all_ids(chain(2))
        with pytest.raises(ValueError, match="seed"):
            chain(2).load_state_dict(chain(1).state_dict())


@ways
@pytest.mark.parametrize("size", [5, 25])
def test_a_finished_pass_deals_anew_even_after_a_peek_on_one_rank(ds, way, size):
    ranks = [way(ds.shuffle(seed=3).batch(size).shard(rank, 4)) for rank in range(4)]
    reference = rio.Loader(ds.shuffle(seed=3).batch(size).shard(0, 4))
    for epoch in range(3):
        next(iter(ranks[epoch]))
        shares = [all_ids(itertools.islice(rank, len(rank) if epoch % 2 else None)) for rank in ranks]
        assert sorted(itertools.chain(*shares)) == list(range(200))
        assert shares[0] == all_ids(reference)


@ways
@pytest.mark.parametrize("world", [1, 2])
def test_peeks_differ_and_leave_the_next_pass_alone(ds, way, world):
    loader = way(ds.shuffle(seed=1).batch(5).shard(0, world))
    assert len({tuple(ids_of(next(iter(loader)))) for _ in range(4)}) == 4
    assert len({tuple(ids_of(next(iter(way(ds.shuffle().batch(5).shard(0, world)))))) for _ in range(4)}) == 4
    assert all_ids(loader) == all_ids(ds.shuffle(seed=1).shard(0, world))


def held(loader):
    held.iterator = iter(loader)
    next(held.iterator)


LOOKS = {
    "peek": lambda loader: next(iter(loader)),
    "held": held,
    "one": lambda loader: list(itertools.islice(loader, 1)),
    "three": lambda loader: list(itertools.islice(loader, 3)),
    "several": lambda loader: [list(itertools.islice(loader, 1)) for _ in range(3)],
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
@pytest.mark.parametrize("looker", [0, 1])
@pytest.mark.parametrize("when", [0, 4, 8])
def test_a_look_on_one_rank_leaves_rank_0s_state_good_for_all(ds, look, looker, when):
    def make(rank):
        return rio.Loader(ds.shuffle().batch(5).shard(rank, 2))

    seen, states = [], []
    for rank, loader in enumerate([make(0), make(1)]):
        if rank == looker and not when:
            look(loader)
        for step, batch in enumerate(loader, 1):
            seen += ids_of(batch) * (step <= 8)
            if rank == looker and step == when:
                look(loader)
            states += [loader.state_dict()] * (step == 8)
        assert loader.epoch == 1
    assert sorted(seen + all_ids(restored(make(0), states[0])) + all_ids(restored(make(1), states[0]))) == [*range(200)]


def test_a_peek_changes_no_state_but_one_step_of_a_loop_does(ds):
    loader = rio.Loader(ds.shuffle().batch(5))
    list(loader)
    before = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict() == before
    for _ in loader:
        break
    assert len(list(restored(rio.Loader(loader.dataset), loader.state_dict()))) == 39


def test_a_whole_pass_in_the_middle_of_another_leaves_it_its_position(ds):
    loader = rio.Loader(ds.shuffle().batch(5))
    for step, _ in enumerate(loader, 1):
        if step == 10:
            assert sorted(all_ids(loader)) == list(range(200))
        if step == 30:
            assert len(list(restored(rio.Loader(loader.dataset), loader.state_dict()))) == 10


@ways
def test_a_loaded_state_outlasts_peeks_and_is_used_once(ds, way):
    first = rio.Loader(ds.shuffle(seed=1).batch(5))
    whole = steps_of(itertools.islice(first, 7))
    loader = way(restored(ds.shuffle(seed=1).batch(5), first.state_dict()))
    list(itertools.islice(loader, 3))
    for _ in range(2):
        next(iter(loader))
    assert whole + steps_of(loader) == steps_of(ds.shuffle(seed=1).batch(5))
    assert len(list(loader)) == 40


@ways
def test_loading_under_a_live_iterator_stops_it(ds, way):
    loader = way(ds.shuffle(seed=1).batch(5))
    owner = loader.dataset if isinstance(loader, DataLoader) else loader
    state, iterator = owner.state_dict(), iter(loader)
    first = steps_of(itertools.islice(iterator, 4))
    owner.load_state_dict(state)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        next(iterator)
    assert steps_of(loader)[:4] == first


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_loader_goes_on_where_it_was_left(ds, workers):
    stream = steps_of(itertools.islice(ds.shuffle(seed=1).batch(30).repeat(), 12))
    loader = rio.Loader(ds.shuffle(seed=1).batch(30).repeat(), num_workers=workers)
    found = steps_of(itertools.islice(loader, 5))
    assert [ids_of(next(iter(loader))) for _ in range(3)] == stream[5:8]
    assert found + steps_of(itertools.islice(loader, 1)) + steps_of(itertools.islice(loader, 6)) == stream


@ways
@pytest.mark.parametrize("world", [1, 2])
def test_loaders_that_are_read_together_have_different_orders(ds, way, world):
    one, other = (way(ds.shuffle().batch(5).shard(0, world)) for _ in range(2))
    for _ in range(2):
        assert not any(ids_of(a) == ids_of(b) for a, b in zip(one, other))


def test_threads_that_share_a_loader_each_get_a_whole_pass(ds):
    loader, found = rio.Loader(ds.shuffle().batch(5)), []
    threads = [threading.Thread(target=lambda: found.append(tuple(all_ids(loader)))) for _ in range(40)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(set(found)) == 40
    assert all(sorted(order) == list(range(200)) for order in found)


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_persistent_workers_agree_after_a_break_anywhere_in_a_chain(ds, context):
    chain = ChainDataset([ds.slice(0, 45).shuffle().batch(5), ds.slice(45).shuffle().batch(5)])
    loader = DataLoader(chain, None, num_workers=2, persistent_workers=True, multiprocessing_context=context)
    orders = set()
    for stop in range(1, 13):
        list(itertools.islice(loader, stop))
        orders.add(order := tuple(all_ids(loader)))
        assert sorted(order) == list(range(200))
    assert len(orders) == 12


@pytest.mark.parametrize("tail", ["repeat", "mask", "drop", "uneven"])
@pytest.mark.parametrize(
    "chain",
    [
        lambda ds: ds.shuffle(seed=1),
        lambda ds: ds.shuffle(seed=1).batch(1).repeat(3),
        lambda ds: ds.shuffle(seed=1).repeat(2).batch(1),
        lambda ds: ds.shuffle(seed=1).batch(max_tokens=1, by="x").repeat(2),
        lambda ds: rio.mix([ds.slice(0, 2), ds.slice(2)], [1, 1], 1).pack("x", 24).repeat(3),
    ],
)
def test_rank_0s_state_resumes_every_rank_under_every_tail(ds, tail, chain):
    def make(rank):
        return rio.Loader(chain(ds.slice(0, 7)).shard(rank, 3, tail))

    first = make(0)
    states = [first.state_dict() for _ in first]
    for rank in range(3):
        loader = make(rank)
        epochs = [plain(list(loader)) for _ in range(2)]
        for done, state in enumerate(states, 1):
            resumed = restored(make(rank), state)
            assert [plain(list(resumed)) for _ in range(2)] == [epochs[0][done:], epochs[1]]


def test_uneven_ranks_that_stop_together_go_on_together(ds):
    ranks = [rio.Loader(ds.shuffle().shard(rank, 3, "uneven")) for rank in range(3)]
    for _ in range(3):
        assert len({i for rank in ranks for i in all_ids(itertools.islice(rank, 66))}) == 198


@pytest.mark.parametrize(
    "chain",
    [
        lambda ds: DataLoader(ds, 2, collate_fn=rio.pad_collate),
        lambda ds: ds.map(dict),
        lambda ds: ds.batch(1),
        lambda ds: ds.map(dict).batch(max_tokens=1, by="x"),
        lambda ds: ds.pack("x", 23).batch(1),
    ],
)
def test_masked_fillers_keep_ranks_in_step_and_count_each_record_once(ds, chain):
    ranks = [list(chain(ds.slice(0, 9).shard(rank, 4, "mask"))) for rank in range(4)]
    assert len(set(map(len, ranks))) == 1
    real = collections.Counter()
    for item in itertools.chain(*ranks):
        mask = np.ravel(item["row_mask"])
        assert mask.dtype == bool
        real.update(np.compress(mask, ids_of(item)).tolist() if len(mask) > 1 else ids_of(item) * int(mask[0]))
    assert real == dict.fromkeys(range(9), 1)


class Model:
    """Two ranks, and what a user knows of them: which records each has had in this epoch."""

    def __init__(self, ds, rng):
        self.ds, self.rng, self.seed = ds, rng, rng.choice([None, 5])
        self.size = rng.choice([2, 7])
        self.orders, self.saves = set(), []
        self.rebuild()

    def rebuild(self):
        self.ranks = [rio.Loader(self.ds.shuffle(seed=self.seed).batch(self.size).shard(r, 2)) for r in range(2)]
        self.left, self.may_replay, self.is_loaded = set(range(200)), self.seed is not None, False

    def peek(self):
        loader = self.rng.choice(self.ranks)
        before = loader.state_dict()
        next(iter(loader), None)
        assert loader.state_dict() == before

    def set_epoch(self):
        epoch = self.rng.randrange(1000, 1 << 30)
        for loader in self.ranks:
            loader.set_epoch(epoch)
        self.left, self.may_replay, self.is_loaded = set(range(200)), False, False

    def load(self):
        if self.saves:
            state, left = self.rng.choice(self.saves)
            self.rng.choice([self.rebuild, list])()
            for loader in self.ranks:
                restored(loader, state)
            self.left, self.may_replay, self.is_loaded = set(left), True, True

    def run(self, stop=None):
        order, before, is_look = [], set(self.left), False
        for step, batches in enumerate(zip(*self.ranks, strict=True), 1):
            order += all_ids(batches)
            assert self.left >= set(all_ids(batches))
            self.left -= set(all_ids(batches))
            if self.rng.random() < 0.1:
                self.peek()
            if self.rng.random() < 0.1:
                self.saves.append((self.ranks[0].state_dict(), frozenset(self.left)))
            if step == stop:
                is_look = self.is_loaded and stop <= 16 and self.left
                break
        else:
            assert not self.left
        assert len(order) == len(set(order))
        assert self.may_replay or tuple(order) not in self.orders
        self.orders.add(tuple(order))
        self.left, self.is_loaded = before if is_look else set(range(200)), False

    def break_off(self):
        self.run(self.rng.choice([2, 3, 20]))


@pytest.mark.parametrize("seed", range(30))
def test_any_run_of_habits_gives_each_record_once_and_replays_nothing(ds, seed):
    rng = random.Random(seed)
    model = Model(ds, rng)
    for _ in range(25):
        rng.choice([model.run, model.run, model.break_off, model.peek, model.rebuild, model.set_epoch, model.load])()
    model.run()


@pytest.mark.parametrize(
    "loader",
    [
        "rio.Loader(ds.map(dict).batch(2), 'cpu')",
        "rio.Loader(ds.batch(2), 'cpu', 2)",
        "DataLoader(ds.batch(2), None, num_workers=2, persistent_workers=True)",
    ],
)
@pytest.mark.slow
def test_an_exit_with_a_live_iterator_prints_nothing(ds, tmp_path, loader):
    code = f"""
import sys
sys.excepthook = lambda *error: None
import torchrec_io as rio
from torch.utils.data import DataLoader
ds = rio.TFRecordDataset({str(tmp_path / "data")!r}).shuffle()
iterator = iter({loader})
[next(iterator) for _ in range(20)]
cycle = [iter(ds)]
cycle.append(cycle)
next(cycle[0])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr or "Exception" in done.stderr) == (0, False), done.stderr


MAPPED = {
    "records": lambda ds, fn: ds.map(fn).map(fn),
    "batches": lambda ds, fn: ds.map(fn).enumerate().shuffle(seed=1).batch(4).map(fn),
    "tokens": lambda ds, fn: ds.map(fn).filter_length("x", max=20).batch(max_tokens=60, by="x"),
    "mixed": lambda ds, fn: rio.mix([ds.map(fn), ds.map(fn).slice(5)], [1, 1], seed=1).batch(4),
}


@pytest.mark.parametrize("chain", MAPPED.values(), ids=MAPPED)
def test_maps_run_in_the_callers_thread_with_its_generators_and_modes(ds, chain):
    calls = set()

    def draw(item):
        calls.add((threading.get_ident(), torch.is_grad_enabled()))
        return {**item, "noise": torch.rand(1).item() + np.random.rand() + random.random()}

    def run():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        with torch.no_grad():
            return [(plain(item), torch.rand(1).item()) for item in rio.Loader(mapped)]

    mapped = chain(ds, draw)
    assert run() == run() == run()
    assert calls == {(threading.get_ident(), False)}


def test_a_map_runs_only_for_what_is_asked_for_unless_it_is_given_threads(ds):
    threads = []
    mapped = ds.map(lambda record: threads.append(threading.get_ident()) or record).batch(4)
    list(itertools.islice(mapped, 9))
    assert len(threads) == 36
    list(rio.concat(ds, ds.map(lambda record: threads.append(threading.get_ident()) or record).threads(1)).batch(4))
    assert len(set(threads)) == 2


@pytest.mark.usefixtures("forking")
def test_a_loaders_workers_follow_torchs_seed(ds):
    def run(seed):
        torch.manual_seed(seed)
        return plain(list(rio.Loader(ds.batch(50).map(lambda _: torch.rand(1)), num_workers=2)))

    assert run(1) == run(1) != run(2)
    noisy = ds.batch(50).map(lambda _: torch.rand(1))
    assert plain(list(rio.Loader(noisy, num_workers=1))) != plain(list(rio.Loader(noisy, num_workers=1)))


def test_a_filter_after_a_random_map_raises(ds):
    with pytest.raises(ValueError, match=r"filter_length\(...\).map"):
        ds.map(noise, rng=True).filter_length("id", max=3)
    with pytest.raises(rio.SchemaError, match="Filter first"):
        list(ds.map(lambda _: {"x": np.ones(random.randrange(9))}).filter_length("x", max=3))
    with pytest.raises(rio.SchemaError, match="Filter first"):
        list(ds.map(noise, rng=True).filter(lambda record: record["id"] % 2))
    assert len(list(ds.map(lambda r, _: r, rng=True).filter(lambda record: record["id"] % 2))) == 100


def test_derived_datasets_keep_what_was_damaged_and_the_tail(ds, tmp_path):
    data = bytearray((path := tmp_path / "data/part-001.tfrecord").read_bytes())
    data[20] ^= 1
    path.write_bytes(data)
    damaged = rio.TFRecordDataset(tmp_path / "data", skip_damaged=1)
    with pytest.warns(UserWarning, match="left out 1"):
        assert rio.concat(damaged.map(dict), damaged).shuffle().batch(2).damaged == damaged.damaged != []
    assert len(damaged.shard(tail="drop").shard(0, 2)) == 99
