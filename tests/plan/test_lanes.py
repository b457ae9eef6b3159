"""Mixes, chunks and windows of token batches and rows, with every rank in one process."""

import collections
import itertools
import os
import random
import tracemalloc

import numpy as np
import pytest

from torchrec_io.columns.packing import Packing
from torchrec_io.plan.buckets import TokenBudget
from torchrec_io.plan.mixing import Mix
from torchrec_io.plan.order import Access, Layout
from torchrec_io.plan.plan import Plan, Settings, Turns
from torchrec_io.plan.position import Position
from torchrec_io.plan.settings import Facts
from torchrec_io.plan.steps import Share


class Made(Facts):
    """Lengths rise along the data, so that lanes come out unequal."""

    def __init__(self, parts, size=100):
        self._layouts = [Layout(np.array(counts), np.array(counts) * size, access) for counts, access in parts]
        self.asked = 0

    def layouts(self):
        return self._layouts

    def lengths(self, name, ids):
        self.asked += len(ids)
        return ids * 7919 % 13 + ids // 40 % 30


def contents(plan, share, at, turns=None):
    """Each step's records, or the (record, place) of its tokens if they are packed, with the position after it."""
    for work in plan.walk(at, share, turns or Turns()):
        for i in range(len(work.steps)):
            part = work.part(i, i + 1)
            ids = part.ids.tolist()
            if pieces := part.pieces:
                ids = [
                    (i, a + k)
                    for i, a, n in zip(ids, pieces.starts.tolist(), pieces.lengths.tolist())
                    for k in range(n)
                ]
            yield ids, work.after(i)


def random_plan(rng):
    parts = [
        ([rng.randint(1, 90) for _ in range(rng.randint(1, 4))], Access(rng.randrange(4)))
        for _ in range(rng.randint(1, 3))
    ]
    weights = [tuple(rng.randint(1, 4) for _ in parts) for _ in range(2)]
    mix = Mix(weights[0], rng.choice([None, 150]), rng.choice([None, "x"]), rng.choice([(), ((70, weights[1]),)]))
    batching = rng.choice([
        {"batch_size": 3},
        {"budget": TokenBudget((("x", 120),))},
        {"packing": Packing(("x",), 25, split=True), "batch_size": 2},
        {"packing": Packing(("x",), 25, joins=True, eos=rng.choice([None, 0])), "batch_size": 2},
    ])  # fmt: skip
    chosen = {"mix": mix if len(parts) > 1 else None, "window_bytes": rng.choice([None, 1500, 7000]), **batching}
    return Plan(Settings(len(parts) > 1 or rng.random() < 0.8, rng.randrange(9), **chosen), Made(parts))


def total(ranks):
    return collections.Counter(unit for own in ranks for units, _ in own for unit in units)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 60))))
def test_looks_workers_and_changes_of_world_size_leave_what_a_pass_gives(seed):
    rng = random.Random(seed)
    plan, world, start = random_plan(rng), rng.randint(1, 5), Position(rng.randrange(3))
    ranks = [list(contents(plan, Share(rank, world, "uneven"), start)) for rank in range(world)]
    wanted = total(ranks)
    assert plan.settings.mix or set(wanted.values()) <= {1}
    for rank, own in enumerate(ranks):
        assert len(own) == plan.length(Share(rank, world, "uneven"), start)
        parts = [
            [units for units, _ in contents(plan, Share(rank, world, "uneven"), start, Turns(w, 2))] for w in (0, 1)
        ]
        assert [units for pair in itertools.zip_longest(*parts) for units in pair if units is not None] == [
            units for units, _ in own
        ]
    assert len({len(list(contents(plan, Share(rank, world), start))) for rank in range(world)}) == 1

    if world > 1:
        looked = [Position(start.epoch, turn=rng.randrange(3)) for _ in range(world)]
        assert total(contents(plan, Share(rank, world, "uneven"), looked[rank]) for rank in range(world)) == wanted

    seen, at = collections.Counter(), start
    for stop in (rng.randint(1, 6), rng.randint(1, 6), None):
        ranks = [list(contents(plan, Share(rank, world, "uneven"), at)) for rank in range(world)]
        ranks = [own[: stop and min(stop, *map(len, ranks))] for own in ranks]
        seen += total(ranks)
        if not ranks[0]:
            continue
        at, world = ranks[0][-1][1], rng.randint(1, 5)
    assert seen == wanted


@pytest.mark.parametrize("batching", [{"budget": TokenBudget((("x", 8192),))}, {"packing": Packing(("x",), 512)}])
@pytest.mark.parametrize("access", [Access.IN_PLACE, Access.FROM_THE_START])
def test_the_first_step_of_400_million_records_needs_few_lengths_and_little_memory(batching, access):
    list(contents(Plan(Settings(True, **batching), Made([([9], access)])), Share(), Position()))
    facts = Made([([390_625] * 1024, access)], 2000)
    tracemalloc.start()
    plan, share = Plan(Settings(True, **batching), facts), Share(5, 64)
    assert not plan.is_quick_to_count(Position(), share) and plan.room(Position(), share)
    assert len(next(plan.walk(Position(), share, Turns())).ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert facts.asked < 4_000_000 and peak < 150 << 20


def test_todays_orders_are_pinned_because_saved_states_rely_on_them():
    found = [next(contents(random_plan(random.Random(seed)), Share(1, 2), Position(1)))[0][-1] for seed in range(24)]
    assert [np.ravel(unit)[0] for unit in found] == PINNED


PINNED = [270, 24, 5, 70, 92, 427, 63, 94, 51, 6, 65, 117, 187, 229, 3, 26, 76, 140, 50, 24, 24, 102, 44, 174]
