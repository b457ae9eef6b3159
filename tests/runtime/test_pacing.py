"""The size of tasks, against a made-up clock."""

import types

import numpy as np
import pytest

from torchrec_io.plan.order import Layout, Order
from torchrec_io.runtime import pacing

BATCH, RECORD = 64, 100_000


def tasks(monkeypatch, step_seconds, threads=2, count=400, direct=True, **options):
    """The steps of each task, and the bytes that are in memory with it."""
    clock, found = [0.0], []
    monkeypatch.setattr(pacing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    order = Order(Layout(np.array([10**7]), np.array([RECORD * 10**7])), True, None)
    pacer = pacing.Pacer(order, **{"has_maps": False, "threads": threads, "in_worker": False, **options})
    for _ in range(count):
        steps = max(pacer.steps(BATCH), 1)
        seconds, size = steps * BATCH * 1e-5, steps * BATCH * RECORD
        clock[0] += max(steps * step_seconds, seconds / (2 if threads is None else max(threads, 1)))
        pacer.note(steps * BATCH, steps, seconds, size * direct)
        found.append((steps, size * (pacer.room()[1] + 1)))
    return found


def test_a_quick_loop_gets_many_steps_from_a_task_and_a_slow_one_holds_few(monkeypatch):
    assert tasks(monkeypatch, 0.003)[-1][0] >= 16
    assert max(steps for steps, _ in tasks(monkeypatch, 0.2)[3:]) == 1


def test_small_batches_for_a_very_quick_loop_do_not_fill_all_the_room(monkeypatch):
    monkeypatch.setitem(globals(), "BATCH", 4)
    assert tasks(monkeypatch, 0.0002, direct=True)[-1][0] <= 32


def test_a_short_pass_keeps_its_tasks_short(monkeypatch):
    assert max(steps for steps, _ in tasks(monkeypatch, 0, count=50)) <= 2


def test_on_few_cores_a_loop_that_waits_holds_no_more_in_a_long_pass(monkeypatch):
    monkeypatch.delenv("TORCHREC_IO_THREADS", raising=False)
    monkeypatch.setattr(pacing, "usable_cores", lambda: 2)
    found = tasks(monkeypatch, 0, None, 3000)
    assert found[-1] == found[20]


@pytest.mark.parametrize("threads", [1, 2, 4, 16])
@pytest.mark.parametrize("step_seconds", [0, 0.0005, 0.003, 0.02])
@pytest.mark.parametrize("direct", [False, True])
def test_memory_stays_bounded_and_a_waiting_loop_has_all_threads_at_work(monkeypatch, threads, step_seconds, direct):
    found = tasks(monkeypatch, step_seconds, threads, 3000, direct=direct)
    assert max(size for _, size in found) <= 400 << 20
    steps, size = found[-1]
    assert step_seconds or size // (steps * BATCH * RECORD) > threads


@pytest.mark.parametrize("options", [{"has_maps": True}, {"in_worker": True}, {"threads": 0}])
def test_tasks_grow_only_in_our_threads_and_without_users_code(monkeypatch, options):
    assert max(steps for steps, _ in tasks(monkeypatch, 0.003, **options)) == 1
