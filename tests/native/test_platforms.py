"""The portable switch, and Pythons and systems that lack something. Each runs in a process of its own."""

import json
import os
import platform
import subprocess
import sys

import pytest
from support import write_numbered

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look in /proc")

REPORT = """
import json, os, re, signal, sys
vars(os).pop("memfd_create", None)  # As in conda's Pythons.
import numba, numpy as np, torchrec_io as rio
from torch.utils.data import DataLoader
from torchrec_io._native import crc, wire

ds = rio.TFRecordDataset(sys.argv[1]).shuffle(seed=0).batch(4000, pad_to=32)
sums = [int(batch["x"].sum()) for batch in ds]
kept = list(DataLoader(ds, None, num_workers=1, multiprocessing_context="fork"))
maps, status = open("/proc/self/maps").read(), open("/proc/self/status").read()

@numba.njit
def use(data, out):
    return crc.crc32c(data, 0, 9), wire.read_varints(data, 0, 9, out, 0)

print(json.dumps({
    "values": [sums, [int(batch["x"].sum()) for batch in kept], use(np.arange(99, dtype="u1"), np.empty(99, "u1"))],
    "data mapped": ".tfrecord" in maps,
    "index mapped": os.environ["TORCHREC_IO_CACHE"] in maps,
    "memory lent": "memfd:torchrec_io" in maps,
    "handler set": bool(int(re.search(r"SigCgt:\\s*(\\w+)", status)[1], 16) >> signal.SIGBUS - 1 & 1),
    "instructions": bool(re.search(r"llvm\\.(x86|aarch64)\\.(?!atomic)", use.inspect_llvm(use.signatures[0]))),
}))
"""


def run(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **variables})


@pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="other processors have no fast paths")
@pytest.mark.slow
def test_the_portable_switch_turns_each_fast_path_off_and_changes_no_value(tmp_path):
    write_numbered(tmp_path, [40_000])
    runs = [run(REPORT, tmp_path, TORCHREC_IO_PORTABLE=switch) for switch in "01"]
    assert [done.returncode for done in runs] == [0, 0], [done.stderr for done in runs]
    fast, portable = (json.loads(done.stdout) for done in runs)
    assert fast.pop("values") == portable.pop("values")
    assert fast == dict.fromkeys(fast, True)
    assert portable == dict.fromkeys(fast, False)


def test_windows_gets_one_clear_message():
    last = run("import sys; sys.platform = 'win32'; import torchrec_io").stderr.splitlines()[-1]
    assert last.startswith("ImportError") and "WSL" in last
