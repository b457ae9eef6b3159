"""The plan alone, with every rank in one process."""

import collections
import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrec_io.columns.packing import Packing
from torchrec_io.plan.buckets import TokenBudget
from torchrec_io.plan.mixing import Mix
from torchrec_io.plan.order import Access, Layout
from torchrec_io.plan.permute import key_of, permute
from torchrec_io.plan.plan import Plan, Settings, Turns
from torchrec_io.plan.position import Position
from torchrec_io.plan.settings import Facts as AnyFacts
from torchrec_io.plan.steps import Share


class Facts(AnyFacts):
    def __init__(self, *parts, whole=False, lengths=None):
        self._layouts = [
            Layout(np.array(counts), np.array(counts) * 100, Access(3 if whole is True else whole)) for counts in parts
        ]
        self._lengths = lengths

    def layouts(self):
        return self._layouts

    def lengths(self, name, ids):
        return 1 + ids * 7919 % 40 if self._lengths is None else self._lengths[ids]


def walk(plan, share, at=None, turns=None):
    """Each step's records, with the position after it."""
    for work in plan.walk(at or Position(), share, turns or Turns()):
        for i in range(len(work.steps)):
            yield work.part(i, i + 1).ids.tolist(), work.after(i)


def steps(*arguments):
    return [ids for ids, _ in walk(*arguments)]


def flat(nested):
    return list(itertools.chain.from_iterable(nested))


BATCHINGS = st.one_of(
    st.just({}),
    st.builds(dict, batch_size=st.integers(1, 9)),
    st.builds(
        dict, budget=st.builds(TokenBudget, st.tuples(st.tuples(st.just("x"), st.integers(20, 300))), st.integers(1, 4))
    ),
    st.builds(dict, packing=st.just(Packing(("x",), 50)), batch_size=st.integers(1, 3)),
)


@st.composite
def plans(draw, laps=(1,)):
    counts = draw(st.lists(st.integers(0, 60), min_size=1, max_size=5))
    chosen = Settings(
        shuffled=draw(st.booleans()),
        seed=draw(st.integers(0, 3)),
        window_bytes=draw(st.sampled_from([None, 150, 1000, 4000, 1 << 30])),
        laps=draw(st.sampled_from(laps)),
        spanning=draw(st.booleans()),
        **draw(BATCHINGS),
    )
    return Plan(chosen, Facts(counts, whole=draw(st.integers(0, 3)))), sum(counts)


@settings(max_examples=400)
@given(plans(laps=(1, 1, 3)), st.integers(1, 7), st.integers(1, 4), st.integers(0, 2), st.data())
def test_each_record_once_in_step_with_exact_length_on_any_workers(made, world, workers, epoch, data):
    plan, count = made
    laps, seen, lengths = plan.settings.laps, collections.Counter(), set()
    for rank in range(world):
        # Ranks may disagree on how many passes they have made.
        share, at = Share(rank, world), Position(epoch, turn=data.draw(st.integers(0, 2)))
        own = steps(plan, share, at)
        assert all(own)
        assert len(own) == plan.length(share, at) == plan.length(share, Position(9))
        parts = [steps(plan, share, at, Turns(worker, workers)) for worker in range(workers)]
        assert [step for step in flat(itertools.zip_longest(*parts)) if step] == own
        lengths.add(len(own))
        seen.update(flat(own))
    assert len(lengths) == 1
    assert set(seen) == set(range(count))
    assert min(seen.values(), default=laps) >= laps
    repeated = plan.steps(plan.rebase(Position(), Share(0, world)), Share(0, world)).repeated
    assert repeated < world
    if not repeated:
        assert set(seen.values()) <= {laps}
    elif not plan.settings.packing:
        assert seen.total() - laps * count <= laps * repeated
        assert count * (laps if plan.settings.spanning and not plan.settings.budget else 1) < lengths.pop() * world


@settings(max_examples=200)
@given(plans(), st.integers(2, 7), st.sampled_from(["drop", "uneven"]))
def test_other_tails_never_repeat(made, world, tail):
    plan, count = made
    ranks = [steps(plan, Share(rank, world, tail)) for rank in range(world)]
    seen = flat(flat(ranks))
    assert len(seen) == len(set(seen))
    assert [len(own) for own in ranks] == [plan.length(Share(r, world, tail), Position()) for r in range(world)]
    assert len(seen) == count if tail == "uneven" else len({len(own) for own in ranks}) == 1


@settings(max_examples=80)
@given(plans(laps=(1, 2)), st.integers(1, 4))
def test_rank_0s_position_resumes_every_rank_at_every_step(made, world):
    plan, _ = made
    positions = [after for _, after in walk(plan, Share(0, world), Position(1))]
    for rank in {0, world - 1}:
        whole = steps(plan, Share(rank, world), Position(1))
        for done, at in list(enumerate(positions, 1))[:: 1 + len(positions) // 25]:
            assert steps(plan, Share(rank, world), at) == whole[done:]


@settings(max_examples=400)
@given(plans(laps=(1, 1, 3)), st.lists(st.tuples(st.integers(1, 6), st.integers(0, 25)), min_size=3, max_size=3))
def test_each_record_once_over_two_changes_of_world_size(made, runs):
    plan, count = made
    at, seen = Position(2), collections.Counter()
    for run, (world, stop) in enumerate(runs):
        # "uneven" leaves out the repeats that would blur the count; a run then stops only where all ranks can.
        ranks = [list(walk(plan, Share(rank, world, "uneven"), at)) for rank in range(world)]
        even = next(
            (
                i
                for i, row in enumerate(itertools.zip_longest(*ranks))
                if None in row or len({a.lap for _, a in row}) > 1
            ),
            len(ranks[0]),
        )
        ranks = [own if run == 2 else own[: min(stop, even)] for own in ranks]
        seen.update(i for own in ranks for ids, _ in own for i in ids)
        at = ranks[0][-1][1] if ranks[0] else at
    assert seen == dict.fromkeys(range(count), plan.settings.laps)


def test_the_last_steps_are_evened_out():
    plan = Plan(Settings(batch_size=4), Facts([9]))
    assert [steps(plan, Share(rank, 2)) for rank in (0, 1)] == [[[0, 1], [2, 3, 4]], [[5, 6], [7, 8]]]
    plan = Plan(Settings(batch_size=4, drop_last=True), Facts([19]))
    assert [[len(step) for step in steps(plan, Share(rank, 2))] for rank in (0, 1)] == [[4, 4], [4, 4]]


def test_the_order_of_a_seed_is_pinned_because_saved_states_rely_on_it():
    def first(world=1, parts=([40, 40, 40],), whole=False, earlier=0, **chosen):
        plan = Plan(Settings(shuffled=True, seed=1, **chosen), Facts(*parts, whole=whole))
        return flat(steps(plan, Share(0, world), Position(1, earlier=earlier)))[:8]

    found = [
        first(),
        first(world=3),
        first(world=2, parts=([9000],), window_bytes=400_000),
        first(world=2, whole=True, window_bytes=5000),
        first(world=2, budget=TokenBudget((("x", 100),))),
        first(world=2, packing=Packing(("x",), 50)),
        first(world=2, parts=([40], [80]), mix=Mix((3, 1)), earlier=1),
    ]
    assert found == PINNED


@pytest.mark.parametrize("count", [3, 5, 40])
def test_permutations_are_unbiased(count):
    trials = 300 * count
    orders = np.array([permute(np.arange(count), count, key_of(trial)) for trial in range(trials)])
    assert (np.sort(orders) == np.arange(count)).all()
    for values in (orders[:, 0], orders[:, -1]):
        assert np.abs(np.bincount(values) - 300).max() < 75
    gaps = np.bincount((orders[:, 1] - orders[:, 0]) % count)[1:]
    assert np.abs(gaps / gaps.mean() - 1).max() < 0.25


def test_a_window_draws_from_all_over_the_data_in_runs():
    plan = Plan(Settings(shuffled=True, window_bytes=10_000_000, batch_size=100_000), Facts([1_000_000]))
    window = np.sort(next(walk(plan, Share()))[0])
    assert np.bincount(window // 100_000).min() > 5000
    assert (np.diff(window) > 1).sum() < 1100


def test_files_that_are_read_whole_are_visited_once_and_by_few_ranks():
    plan = Plan(Settings(shuffled=True, window_bytes=40_000, batch_size=10), Facts([100] * 40, whole=True))
    for rank in range(2):
        files = np.array(flat(steps(plan, Share(rank, 2)))) // 100
        assert len(set(files)) <= 21
        assert all(np.ptp(np.flatnonzero(files == file)) < 400 for file in set(files))


@pytest.fixture(scope="module")
def tokens():
    return np.random.default_rng(0).lognormal(4.6, 0.72, 100_000).astype(int).clip(4, 512)


@pytest.mark.parametrize("window_bytes", [None, 3_000_000])
def test_token_batches_hold_little_padding_and_cost_the_same_on_8_ranks(tokens, window_bytes):
    chosen = Settings(shuffled=True, window_bytes=window_bytes, budget=TokenBudget((("x", 8192),)))
    plan = Plan(chosen, Facts([len(tokens)], lengths=tokens))
    costs = np.array([[len(ids) * tokens[ids].max() for ids in steps(plan, Share(r, 8))] for r in range(8)])
    assert costs.max() <= 8192
    assert 1 - tokens.sum() / costs.sum() < 0.05
    assert np.quantile(costs.min(axis=0) / costs.max(axis=0), 0.03) > 0.8
    assert {plan.length(Share(3, 8), Position(epoch)) for epoch in range(3)} == {costs.shape[1]}


@pytest.mark.parametrize("size", [512, 2048])
def test_packed_rows_hold_under_one_percent_padding(tokens, size):
    plan = Plan(Settings(shuffled=True, packing=Packing(("x",), size)), Facts([len(tokens)], lengths=tokens))
    filled = [tokens[ids].sum() for ids in steps(plan, Share())]
    assert max(filled) <= size
    assert 1 - tokens.sum() / (len(filled) * size) < 0.01


@pytest.mark.parametrize(("world", "counter"), [(1, "epoch"), (3, "epoch"), (1, "turn")])
@pytest.mark.parametrize("window_bytes", [None, 3000])
def test_a_mix_keeps_its_weights_and_reaches_every_record(world, counter, window_bytes):
    chosen = Settings(shuffled=True, window_bytes=window_bytes, mix=Mix((1, 1), 120))
    plan, ever = Plan(chosen, Facts([25], [100, 100])), set()
    for lap in range(4):
        seen = flat(flat(steps(plan, Share(rank, world), Position(**{counter: lap})) for rank in range(world)))
        small, large = collections.Counter(i for i in seen if i < 25), [i for i in seen if i >= 25]
        assert small.total() == len(large) == len(set(large)) == 60
        assert len(small) == 25
        assert set(small.values()) == {2, 3}
        ever.update(seen)
    assert ever == set(range(225))


@pytest.mark.parametrize("whole", [False, True])
def test_a_plan_for_two_billion_records_is_small(whole):
    permute(np.arange(1), 1, 0)
    tracemalloc.start()
    plan = Plan(Settings(shuffled=True, batch_size=256), Facts([200_000] * 10_000, whole=whole))
    ids, at = next(walk(plan, Share(1000, 1024)))
    later, _ = next(walk(plan, Share(5, 1000), replace(at, step=7000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(ids + later)) == 512
    assert peak < 50 << 20


PINNED = [
    [117, 21, 32, 103, 112, 14, 119, 46],
    [31, 20, 88, 36, 42, 59, 108, 113],
    [8730, 8810, 7128, 5576, 5911, 2867, 8243, 1260],
    [69, 59, 58, 54, 76, 82, 86, 98],
    [2, 42, 97, 58, 18, 98, 100, 60],
    [9, 103, 2, 70, 11, 21, 3, 69],
    [11, 18, 35, 9, 35, 38, 12, 75],
]
