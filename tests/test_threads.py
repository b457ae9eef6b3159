"""Jobs in threads give their results in order, and leave no thread behind."""

import contextlib
import itertools
import threading

import pytest

from torchrec_io._support.threads import Background, in_threads, map_ahead


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("threads", "helps"), [(0, False), (1, True), (3, False), (3, True)])
def test_map_ahead_gives_the_results_before_an_error_in_order(threads, helps):
    results = map_ahead(lambda n: 840 // (8 - n), itertools.count(), lambda: (threads, 4, helps))
    with contextlib.closing(results):
        assert list(itertools.islice(results, 8)) == [105, 120, 140, 168, 210, 280, 420, 840]
        with pytest.raises(ZeroDivisionError):
            next(results)


def test_in_threads_runs_its_items_together_and_raises_the_first_error():
    together = threading.Barrier(3, timeout=60)
    assert in_threads(lambda n: (together.wait(), n)[1], range(9), 3) == list(range(9))
    with pytest.raises(ValueError, match="'x'"):
        in_threads(int, ["1", "x", "y"], 3)


def test_background_threads_end_when_idle_and_start_again():
    background = Background(2)
    for _ in range(50):
        jobs = [background.submit(threading.current_thread) for _ in range(3)]
        for thread in [job.result() for job in jobs]:
            thread.join(60)
    background.stop()
    for thread in threading.enumerate():
        if thread.name == "torchrec_io":
            thread.join(60)


def test_stopping_drops_the_jobs_that_have_not_begun():
    begun, done = threading.Event(), []

    def wait_for_the_stop():
        begun.set()
        while not background.stopped:
            threading.Event().wait(0.001)
        done.append("first")

    with Background(1) as background:
        background.submit(wait_for_the_stop)
        background.submit(done.append, "second")
        begun.wait(60)
    assert done == ["first"]
