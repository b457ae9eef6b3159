"""Data, and ways to watch the cache, for the storage tests."""

import contextlib
import gzip
import multiprocessing
import os
import random
import threading
import time

from support import example, framed, ints, strings

import torchrec_io as rio

FEATURES = {"id": rio.Feature("int64"), "pad": rio.Feature("bytes")}


def pad_of(i, size, salt=0):
    return random.Random(i + salt).randbytes(size)


def write_files(folder, files, each, size=1000, compress=False, salt=0):
    """Records numbered by `id`, each with `size` bytes that follow from it. Returns the plain bytes in all."""
    total = 0
    for file in range(files):
        ids = range(file * each, (file + 1) * each)
        plain = framed([example(id=ints(i), pad=strings(pad_of(i, size, salt))) for i in ids])
        (folder / f"x-{file:05}-of-{files:05}").write_bytes(gzip.compress(plain, 1) if compress else plain)
        total += len(plain)
    return total


def read(batches, salt=0):
    """The ids of one pass, after checking the bytes of each record."""
    ids = []
    for batch in batches:
        for i, pad in zip(batch["id"].tolist(), batch["pad"]):
            assert pad == pad_of(i, len(pad), salt)
            ids.append(i)
    return ids


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("torchrec_io")]


@contextlib.contextmanager
def peak_size(cache):
    """Yields a list whose one item becomes the most bytes that the cache held at any look."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            with contextlib.suppress(FileNotFoundError), rio.storage.cache._ledger(cache):
                peak[0] = max(peak[0], sum(item.stat().st_size for item in os.scandir(cache) if item.is_file()))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def start_child(fn, *arguments):
    """Runs `fn` in a forked process. Returns that, and a function that waits for its result or exception."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(False)

    def run():
        try:
            sender.send(fn(*arguments))
        except Exception as error:
            sender.send(error)

    process = context.Process(target=run)
    process.start()
    sender.close()

    def result():
        assert receiver.poll(100), "the child hangs"
        found = receiver.recv()
        process.join()
        return found

    return process, result


def in_child(fn, *arguments):
    return start_child(fn, *arguments)[1]()


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
