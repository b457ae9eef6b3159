"""Chunks, mixes and steering, as properties over world sizes and resumes."""

import collections
import itertools
import json
import random
import warnings

import numpy as np
import pytest
from support import all_ids, ids_of, length_of, numbered, plain, steps_of

import torchrec_io as rio

EOS = 9999


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Three datasets, whose ids start at 0, 1000 and 2000."""
    folder = tmp_path_factory.mktemp("sets")
    return [numbered(folder / str(n), counts, 1000 * n) for n, counts in enumerate([[200, 201], [37], [150, 0, 160]])]


def loaders(chain, world, state=None, strict=True, tail=None, **options):
    found = [rio.Loader(chain.shard(rank, world, tail), **options) for rank in range(world)]
    for loader in found if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)), strict=strict)
    return found


def run(chain, world, steps=None, state=None, strict=True):
    """The items of some steps of all the ranks, step by step, and rank 0's state after them."""
    ranks = loaders(chain, world, state, strict)
    each = [list(itertools.islice(loader, steps)) for loader in ranks]
    assert len(set(map(len, each))) == 1
    return [item for step in zip(*each) for item in step], ranks[0].state_dict()


def tokens_of(items):
    return [token for item in items for token in np.asarray(item["x"]).ravel().tolist()]


def assert_used_up_before_repeats(ids, sets, slack=0):
    """`slack` is how many records of a step may come out of turn."""
    for number, ds in enumerate(sets):
        own, counts = [i for i in ids if i // 1000 == number], collections.Counter()
        for drawn, i in enumerate(own):
            counts[i] += 1
            assert counts[i] <= (drawn + slack) // len(ds) + 1
        counts = collections.Counter(own)
        assert len(counts) >= min(len(own) - slack, len(ds))


def test_chunks_are_the_documents_end_to_end(sets):
    rows = list(sets[1].chunk("x", 16, eos=EOS))
    joined = [token for i in range(1000, 1037) for token in [*[i] * length_of(i), EOS]]
    assert tokens_of(rows) == joined[: len(joined) // 16 * 16]
    for row in rows:
        starts = [0, *(np.flatnonzero(row["x"][:-1] == EOS) + 1)]
        assert row["x_cu_seqlens"].tolist() == [*starts, 16]
        assert np.flatnonzero(row["x_positions"] == 0).tolist() == starts
        assert row["x_segment_ids"].max() == len(starts) == len(row["id"])


@pytest.mark.parametrize("seed", range(12))
def test_chunks_drop_under_a_row_a_rank_and_resume_on_any_world(sets, seed):
    rng = random.Random(seed)
    size, eos, world = rng.choice([7, 64]), rng.choice([None, EOS]), rng.randint(1, 4)
    chain = sets[0].shuffle(seed=seed, window_bytes=rng.choice([None, 2000])).chunk("x", size, eos).batch(3)
    whole, _ = run(chain, world)
    wanted = collections.Counter({i: length_of(i) for i in range(401)} | ({EOS: 401} if eos else {}))
    seen = collections.Counter(tokens_of(whole))
    assert not seen - wanted
    assert (wanted - seen).total() < world * size
    assert all(item["x"].shape[1] == size and item["x_segment_ids"].all() for item in whole)
    assert {len(loader) for loader in loaders(chain, world)} == {len(whole) // world}

    first, state = run(chain, world, steps := rng.randint(1, len(whole) // world - 1))
    assert plain(run(chain, world, None, state)[0]) == plain(whole[steps * world :])
    second, state = run(chain, other := rng.randint(1, 5), 1, state)
    rest = [item for loader in loaders(chain, 1, state) for item in loader]
    assert collections.Counter(tokens_of(first + second + rest)) == seen or len(tokens_of(rest)) < other * size


def test_chunks_are_cut_elsewhere_in_each_epoch_and_the_same_with_workers(sets):
    chain = sets[0].shuffle(seed=0).chunk("x", 32, EOS).batch(4)
    loader = rio.Loader(chain)
    first, second = plain(list(loader)), plain(list(loader))
    assert len(first) == len(second) and first != second
    assert plain(list(rio.Loader(chain, num_workers=2))) == first


@pytest.mark.parametrize("seed", range(12))
def test_a_dataset_of_a_mix_repeats_nothing_until_it_is_used_up(sets, seed):
    rng = random.Random(seed)
    mix = rio.mix(sets, [rng.randint(1, 5) for _ in sets], seed, rng.choice([None, 100]))
    chain, ids, state = mix.shuffle(seed=seed, window_bytes=rng.choice([None, 3000])).batch(2), [], None
    for _ in range(12):
        world = rng.randint(1, 3)
        items, state = run(chain, world, rng.choice([None, 17]), state)
        ids += all_ids(items)
    assert_used_up_before_repeats(ids, sets, slack=40 if chain._pipeline.settings.window_bytes else 6)


def test_weights_by_a_feature_count_its_values(tmp_path):
    parts = []
    for number, length in enumerate([100, 20, 4]):
        with rio.TFRecordWriter(tmp_path / str(number)) as writer:
            writer.write_batch({"x": [np.full(length + i % 3 - 1, number) for i in range(900)]})
        parts.append(rio.TFRecordDataset(writer.paths))
    tokens = np.array(tokens_of(rio.mix(parts, [1, 1, 2], by="x").chunk("x", 50)))
    assert np.abs(np.bincount(tokens) / len(tokens) - [0.25, 0.25, 0.5]).max() < 0.01

    chain = rio.mix(parts, {0: [1, 0, 0], 30_000: [0, 1, 1]}, by="x", num_records=900).repeat().chunk("x", 50)
    tokens = np.array(tokens_of(itertools.islice(chain, 1500)))
    assert set(tokens[:29_500]) == {0}
    assert abs((tokens[30_500:] == 1).mean() - 0.5) < 0.02 and tokens[30_500:].all()


@pytest.mark.parametrize("world", [1, 3])
def test_a_schedule_runs_on_over_epochs_and_resumes(sets, world):
    chain = rio.mix(sets, {0: [1, 0, 0], 150: [0, 1, 1], 450: [0, 0, 1]}, seed=0, num_records=300).batch(5)
    first, state = run(chain, world, 35 // world)
    rest, state = run(chain, world, None, state)
    drawn = np.array(all_ids(first + rest + run(chain, world, None, state)[0])) // 1000
    assert [np.bincount(part, minlength=3).tolist() for part in np.split(drawn, [150, 450])] == [
        [150, 0, 0],
        [0, 150, 150],
        [0, 0, 150],
    ]


@pytest.mark.parametrize(
    ("weights", "message"), [({5: [1, 1, 1]}, "starts at 0"), ({0: [1, 1, 1], 9: [1, 1]}, "each of 3")]
)
def test_bad_schedules_are_refused(sets, weights, message):
    with pytest.raises(ValueError, match=message):
        rio.mix(sets, weights)


CHAINS = {
    "batches": lambda sets: sets[0].shuffle(seed=1).batch(7),
    "tokens": lambda sets: rio.mix(sets, [1, 1, 1], seed=1, by="x").batch(max_tokens=90, by="x"),
    "laps": lambda sets: sets[1].shuffle(seed=1).pack("x", 30).batch(2).repeat(20),
    "chunks": lambda sets: rio.mix(sets, {0: [1, 1, 0], 200: [0, 1, 1]}, seed=1).chunk("x", 20).batch(3).repeat(),
    "stream": lambda sets: sets[2].stream(seed=1, window_bytes=3000).batch(7),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", CHAINS)
def test_skip_and_records_at_agree_with_the_steps_of_a_plain_loop(sets, name, workers):
    chain = CHAINS[name](sets).shard(1, 2)
    whole = steps_of(itertools.islice(rio.Loader(chain), 26))
    loader, seen = rio.Loader(chain, num_workers=workers), []
    loader.skip(2)
    for item in itertools.islice(loader, 9):
        seen.append(ids_of(item))
        if len(seen) in (1, 4):
            loader.skip(5)
            loader.skip(1)
            state = loader.state_dict()
            numbers = [loader.records_at(step) for step in (0, 9, 25)]
    assert seen == [whole[step] for step in (2, 9, 10, 11, *range(18, 23))]
    assert [chain.source.read(np.array(own))["id"].values.tolist() for own in numbers] == [
        whole[0],
        whole[9],
        whole[25],
    ]
    resumed = rio.Loader(chain)
    resumed.load_state_dict(state)
    assert steps_of(itertools.islice(resumed, 8)) == whole[18:]


def test_skip_reads_nothing_and_goes_on_into_the_next_epoch(sets):
    mapped = []
    chain = sets[1].map(lambda record: mapped.append(1) or record).shuffle(seed=0).batch(10)
    reference = rio.Loader(chain)
    whole = steps_of(reference) + steps_of(reference) + steps_of(reference)
    loader = rio.Loader(chain)
    mapped.clear()
    loader.skip(6)
    assert not mapped and loader.epoch == 1
    seen = [(ids_of(item), loader.skip(2))[0] for item in loader]
    assert seen + steps_of(loader) == [whole[6], *whole[9:]]


def test_a_records_number_leads_to_its_file_and_offset(sets):
    chain = rio.mix(sets, [1, 1, 1]).batch(4)
    loader = rio.Loader(chain)
    for number, wanted in zip(loader.records_at(0), ids_of(next(iter(loader)))):
        place = chain.place(number)
        assert rio.TFRecordDataset(place.path).indexed()[place.record]["id"] == wanted
        assert (place.offset == 0) == (place.record == 0)
    with pytest.raises(IndexError, match="no step 1000"):
        loader.records_at(1000)


@pytest.mark.parametrize("seed", range(16))
def test_a_loose_resume_goes_on_in_each_dataset(sets, seed):
    rng, ids, state = random.Random(seed), [], None
    window, repeats, count = rng.choice([None, 3000]), rng.random() < 0.5, rng.choice([None, 240])
    for change in range(6):
        own = sets[:2] if change < 2 else [sets[2], *sets[:2]]
        chain = rio.mix(own, [rng.randint(change < 2, 4) + (ds is sets[0]) for ds in own], 3, count)
        chain = chain.shuffle(seed=3, window_bytes=window)
        chain = (chain.repeat() if repeats else chain).batch(rng.randint(2, 5))
        items, state = run(chain, rng.randint(1, 3), rng.choice([3, 20]), state, strict=False)
        ids += all_ids(items)
    assert_used_up_before_repeats(ids, sets, slack=15)


@pytest.mark.parametrize("make", [lambda ds: ds, lambda ds: ds.pack("x", 40), lambda ds: ds.chunk("x", 1)])
def test_a_loose_resume_with_another_batch_size_gives_the_rest(sets, make):
    chain = make(sets[0].shuffle(seed=0))
    first, state = run(chain.batch(5), 2, 6)
    with pytest.raises(ValueError, match="batch_size was 5 and is now 8"):
        loaders(chain.batch(8), 2, state)
    assert sorted(all_ids(first + run(chain.batch(8), 3, None, state, False)[0])) == sorted(
        all_ids(run(chain.batch(5), 2)[0])
    )


@pytest.mark.parametrize("world", [1, 2])
def test_chunks_of_a_changed_mix_repeat_no_document(sets, world):
    first, state = run(rio.mix(sets[::2], [1, 1], seed=0).chunk("x", 24).batch(2), world, 20)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        rest, _ = run(rio.mix(sets[::2], [5, 4], seed=0).chunk("x", 24).batch(3), 3, 20, state, False)
    assert not set(all_ids(first)) & set(all_ids(rest))
    assert world > 1 or not heard


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda sets: rio.mix(sets[:1], [1], seed=0).pack("x", 30).batch(2), "dataset 1 of the mix is gone"),
        (lambda sets: rio.mix(sets[:2], [1, 1], seed=1).pack("x", 30).batch(2), "seed was 0 and is now 1"),
        (lambda sets: rio.mix(sets[:2], [1, 1], seed=0).pack("x", 31).batch(2), "packing was"),
        (lambda sets: rio.mix(sets[:2], [2, 1], seed=0).pack("x", 30).batch(2), "records would be passed over"),
    ],
)
def test_what_a_loose_resume_cannot_honour_is_refused_by_name(sets, changed, message):
    _, state = run(rio.mix(sets[:2], [1, 1], seed=0).pack("x", 30).batch(2), 1, 3)
    with pytest.raises(ValueError, match=message):
        loaders(changed(sets), 1, state, strict=False)
