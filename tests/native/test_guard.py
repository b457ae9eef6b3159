"""The SIGBUS guard and shared memory, each in a process of its own."""

import signal
import subprocess
import sys

import pytest
from support import write_numbered

from torchrec_io._native import guard

pytestmark = pytest.mark.skipif(not guard.AVAILABLE, reason="only Linux reads from maps")

START = """
import faulthandler, mmap, os, signal, sys
import numpy as np
from torchrec_io.errors import CorruptRecordError
from torchrec_io.formats.tfrecord.source import TFRecordSource
path = sys.argv[1] + "/part-000.tfrecord"
source = TFRecordSource.open(path)
source.read(np.arange(5000))
faulthandler.enable()  # Replaces our handler, as torch does in each worker.
source.read(np.arange(5000))
"""


def run(tmp_path, code, *prefix):
    command = [*prefix, sys.executable, "-c", code, write_numbered(tmp_path, [5000])]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_mapped_file_that_shrinks_raises_and_others_still_read(tmp_path):
    code = """
data = open(path, "rb").read()
os.truncate(path, 100)
try:
    source.read(np.arange(5000))
except CorruptRecordError as error:
    print(error)
open(path, "wb").write(data)
print(TFRecordSource.open(path).read(np.arange(5000))["id"].values.sum())
"""
    lines = run(tmp_path, START + code).stdout.splitlines()
    assert "has changed" in lines[0]
    assert lines[1] == str(sum(range(5000)))


@pytest.mark.parametrize(
    "code",
    [
        "mapped = mmap.mmap(os.open(path, os.O_RDWR), 0); os.truncate(path, 0); mapped[5000]",
        "os.kill(os.getpid(), signal.SIGBUS)",
    ],
)
def test_any_other_bus_error_goes_to_the_earlier_handler(tmp_path, code):
    done = run(tmp_path, START + code)
    assert done.returncode == -signal.SIGBUS
    assert "Fatal Python error: Bus error" in done.stderr


@pytest.mark.slow
def test_workers_need_no_room_in_dev_shm(tmp_path):
    prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=256k tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private /dev/shm")
    code = """
import sys, torchrec_io as rio
from torch.utils.data import DataLoader
ds = rio.TFRecordDataset(sys.argv[1])
batches = DataLoader(ds.batch(500, pad_to=1024), batch_size=None, num_workers=2)
collated = DataLoader(ds, 500, collate_fn=rio.PadCollate(pad_to=1024), num_workers=2)
print([sum(len(batch["x"]) for batch in list(loader)) for loader in (batches, collated)])
"""
    done = run(tmp_path, code, *prefix)
    assert done.stdout.strip() == "[5000, 5000]", done.stderr
