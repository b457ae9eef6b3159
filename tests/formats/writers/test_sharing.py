"""Threads may share a writer, and other processes may not."""

import copy
import itertools
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from writers_support import each_format, numbers, record

import torchrec_io as rio


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@each_format
@pytest.mark.parametrize("shards", [1, 3])
def test_threads_store_every_record_and_keep_their_own_order(format, shards, tmp_path):
    def work(thread):
        for first in range(3000 * thread, 3000 * thread + 3000, 100):
            for n in range(first, first + 50):
                format.put(writer, record(n, 200))
            format.put_many(writer, (record(n, 200) for n in range(first + 50, first + 100)))

    with format.open(tmp_path / "x", shards) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    found = numbers(format.dataset(writer.paths))
    assert sorted(found, key=lambda n: n // 3000) == list(range(12000)) and writer.num_records == 12000


def test_threads_write_sequence_records(tmp_path):
    with rio.TFRecordWriter(tmp_path / "x") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: rio.write_sequence_record(np.full((5, 80), n), writer), range(3000)))
    assert sorted(row["tensor"].mean() for row in rio.SequenceRecordDataset(writer.paths)) == list(range(3000))


@each_format
def test_a_write_that_races_with_close_is_stored_or_raises(format, tmp_path):
    writer, counter, stored, busy = format.open(tmp_path / "x", 2), itertools.count(), [], threading.Event()

    def work():
        with pytest.raises(ValueError, match=r"is closed|has committed"):
            for n in counter:
                format.put(writer, record(n))
                stored.append(n)
                if n > 2000:
                    busy.set()

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work) for _ in range(3)]
        busy.wait(60)
        jobs.append(pool.submit(format.close, writer))
        format.close(writer)
        for job in jobs:
            job.result()
    assert sorted(numbers(format.dataset(writer.paths))) == sorted(stored)


@each_format
@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_writer_cannot_be_sent(format, duplicate, tmp_path):
    with format.open(tmp_path / "x") as writer, pytest.raises(RuntimeError, match="a name of its own in each process"):
        duplicate(writer)


FORKS = """
import gc, os, sys, threading
from writers_support import MINDRECORD, TFRECORD, numbers, record

def refused(call, *arguments):
    try:
        call(writer, *arguments)
    except RuntimeError as error:
        return f"only process {os.getppid()}" in str(error)

def hold():
    yield record(1)
    held.set()
    forked.wait()

for name, format in [("t", TFRECORD), ("m", MINDRECORD)]:
    for way in ("exits", "collects", "uses"):
        held, forked, path = threading.Event(), threading.Event(), f"{sys.argv[1]}/{name}/{way}/x"
        writer = format.open(path, 2)
        format.put(writer, record(0, 1 << 20))
        thread = threading.Thread(target=format.put_many, args=(writer, hold()))
        thread.start()
        held.wait()
        if way == "collects":
            forked.set()
            thread.join()
        before = sorted(os.listdir(os.path.dirname(path)))
        if not (pid := os.fork()):
            if way == "collects":
                del writer, thread
                gc.collect()
                sys.exit()
            with writer:
                calls = [(format.put, record(9)), (format.put_many, [record(9)]), (format.close,)]
                sys.exit(way == "uses" and not all(refused(*call) for call in calls))
        forked.set()
        thread.join()
        assert os.waitpid(pid, 0)[1] == 0 and sorted(os.listdir(os.path.dirname(path))) == before
        format.put(writer, record(2))
        format.close(writer)
        assert numbers(format.dataset(writer.paths).threads(0)) == [0, 1, 2]
"""


@pytest.mark.slow
def test_a_forked_child_raises_and_leaves_the_parents_files_alone(tmp_path):
    """Also if another thread was in the writer at the fork."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path])}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS, tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
