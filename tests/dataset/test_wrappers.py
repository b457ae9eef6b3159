"""Passes that other code makes inside a DataLoader's workers give each record once, or raise."""

import functools
import itertools
import random

import pytest
import torch
from support import all_ids, drain, numbered
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import torchrec_io as rio

EVERY = list(range(120))


@pytest.fixture
def files(tmp_path):
    numbered(tmp_path, [30] * 4)
    return sorted(map(str, tmp_path.glob("part-*")))


class Wrapper(IterableDataset):
    def __init__(self, make, *arguments):
        self.make, self.arguments = make, arguments

    def __iter__(self):
        return self.make(*self.arguments)


def through(make, *arguments, **options):
    return DataLoader(Wrapper(make, *arguments), None, num_workers=2, **options)


def passes_on(ds, _):
    yield from ds


def builds(_, files):
    for file in files:
        yield from rio.TFRecordDataset(file).shuffle()


def buffers(ds, _):
    waiting = []
    for record in ds:
        waiting.append(record)
        if len(waiting) > 500:
            yield waiting.pop()
    yield from waiting


def seeds_by_worker(ds, _):
    random.seed(get_worker_info().id)
    return (record for record in ds)


def peeks_in_one_worker(ds, _):
    if get_worker_info().id == 0:
        next(iter(ds))
        list(itertools.islice(ds, 1))
    yield from ds


def sorts(ds, _):
    yield from sorted(ds, key=lambda record: -record["id"] // 20)


def nests(ds, _):
    for batch in DataLoader(ds, 4, collate_fn=rio.pad_collate):
        assert type(batch) is dict
        yield batch


@pytest.mark.parametrize("make", [passes_on, builds, buffers, seeds_by_worker, peeks_in_one_worker, sorts, nests])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_a_plain_wrapper_is_split_and_shuffled_anew(files, make, persistent):
    loader = through(make, rio.TFRecordDataset(files).shuffle(), files, persistent_workers=persistent)
    orders = [all_ids(loader) for _ in range(3)]
    assert [sorted(order) for order in orders] == [EVERY] * 3
    assert len(set(map(tuple, orders))) == 3


@pytest.mark.parametrize("persistent", [False, True])
def test_a_spawned_wrapper_that_builds_its_datasets_is_split_and_shuffled_anew(files, persistent):
    loader = through(builds, None, files, persistent_workers=persistent, multiprocessing_context="forkserver")
    orders = [all_ids(loader) for _ in range(2)]
    assert sorted(orders[0]) == sorted(orders[1]) == EVERY
    assert orders[0] != orders[1]


@pytest.mark.usefixtures("forking")
def test_a_wrapper_may_go_round_for_ever(files):
    def cycles(ds):
        while True:
            yield from ds

    found = all_ids(itertools.islice(through(cycles, rio.TFRecordDataset(files).shuffle()), 360))
    laps = [found[start : start + 120] for start in (0, 120, 240)]
    assert [sorted(lap) for lap in laps] == [EVERY] * 3
    assert len(set(map(tuple, laps))) == 3


def own_part(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers]


def deals_files(files, workers):
    info = get_worker_info()
    for file in files[info.id :: info.num_workers]:
        yield from rio.TFRecordDataset(file).shard(workers=workers)


def deals_files_elsewhere(files, workers):
    for file in own_part(files):
        yield from rio.TFRecordDataset(file).shard(workers=workers)


def deals_records(files, workers):
    info = get_worker_info()
    return itertools.islice(
        rio.TFRecordDataset(files).shuffle().shard(workers=workers), info.id, None, info.num_workers
    )


def reads_in_one_worker(files, workers):
    if get_worker_info().id == 0:
        yield from rio.TFRecordDataset(files).shard(workers=workers)


def reads_a_table(files, workers):
    table = {int(record["id"]): record for record in rio.TFRecordDataset(files).shard(workers=workers)}
    for key in own_part(EVERY):
        yield table.get(key, {"id": -1})


@pytest.mark.parametrize(
    "make", [deals_files, deals_files_elsewhere, deals_records, reads_in_one_worker, reads_a_table]
)
def test_a_wrapper_that_would_lose_records_raises_and_the_fix_works(files, make):
    with pytest.raises(RuntimeError, match=r"shard\(workers=False\)"):
        drain(through(make, files, None))
    assert sorted(all_ids(through(make, files, False))) == EVERY


@pytest.mark.usefixtures("forking")
def test_a_side_table_beside_another_dataset_raises_and_the_fix_works(files):
    def joins(table):
        known = {int(record["id"]) for record in table}
        return (record for record in rio.TFRecordDataset(files) if record["id"] in known)

    table = rio.TFRecordDataset(files, ["id"]).slice(0, 100)
    with pytest.raises(RuntimeError, match="side table"):
        drain(through(joins, table))
    assert sorted(all_ids(through(joins, table.shard(0, 1, workers=False)))) == EVERY[:100]


class Parts(IterableDataset):
    """Torch's recipe, in which `worker_init_fn` tells each copy its part."""

    def __iter__(self):
        for _ in range(self.laps):
            yield from rio.TFRecordDataset(self.files).slice(self.first, None, 2)
        assert self.laps == 1, "a loop that is as good as endless must raise long before this"


@pytest.mark.parametrize("laps", [1, 100])
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_workers_that_are_told_their_parts_raise(files, laps, context):
    parts = Parts()
    parts.files, parts.laps = files, laps
    tell = functools.partial(setattr, parts, "first")
    with pytest.raises(RuntimeError, match="never joined"):
        drain(DataLoader(parts, None, num_workers=2, worker_init_fn=tell, multiprocessing_context=context))


def test_a_loader_in_a_wrapper_raises(files):
    with pytest.raises(RuntimeError, match="Read the dataset itself"):
        drain(through(passes_on, rio.Loader(rio.TFRecordDataset(files)), None))


class Items(torch.utils.data.Dataset):
    def __init__(self, get):
        self.get = get

    def __len__(self):
        return 8

    def __getitem__(self, _):
        return self.get()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("forking")
def test_a_side_table_is_whole_in_getitem_and_in_a_map_on_any_rank(files, workers, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    table = rio.TFRecordDataset(files)
    assert list(DataLoader(Items(lambda: len(list(table))), None, num_workers=workers)) == [120] * 8
    mapped = table.slice(0, 8).map(lambda _: len(list(table)))
    assert list(DataLoader(mapped, None, num_workers=workers)) == list(rio.Loader(mapped, None, workers)) == [120] * 4


@pytest.mark.usefixtures("forking")
def test_an_iterator_behind_getitem_raises_unless_it_is_split(files):
    def loader(ds):
        iterator = iter(ds)
        return DataLoader(Items(lambda: next(iterator)), None, num_workers=2)

    with pytest.raises(RuntimeError, match="same records"):
        drain(loader(rio.TFRecordDataset(files)))
    assert all_ids(loader(rio.TFRecordDataset(files).shard(workers=True))) == EVERY[:8]


@pytest.mark.usefixtures("forking")
def test_a_peek_while_one_worker_starts_disturbs_nothing(files):
    def peek(worker):
        return worker or list(itertools.islice(get_worker_info().dataset, 3))

    ds = rio.TFRecordDataset(files).shuffle(seed=1).batch(5)
    assert all_ids(DataLoader(ds, None, num_workers=2, worker_init_fn=peek)) == all_ids(rio.Loader(ds))
